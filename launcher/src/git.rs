//! Joins a run to the user's git remotes and keys.

use std::time::Duration;

use bulkhead_config::{Config, HostEnv};
use bulkhead_git_access::{GitAccess, Granted};
use bulkhead_preset::Preset;
use bulkhead_review::Reviewer;

use crate::grants::{Grant, Grants};
use crate::test_switch;

/// Time enough to touch a key or to answer a keychain's window.
const HELPER_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) fn helper_timeout() -> Duration {
    let shorter = test_switch::read(test_switch::HELPER_TIMEOUT).and_then(|it| it.parse().ok());
    shorter.map_or(HELPER_TIMEOUT, Duration::from_millis)
}

pub(crate) fn access<'a>(
    config: &'a Config,
    host_env: &'a HostEnv,
    preset: Option<&Preset>,
    reviewer: &Reviewer,
    grants: Grants,
) -> GitAccess<'a> {
    // They are read at each call, so a revocation holds at once. A file that cannot be read grants nothing.
    let granted = move || {
        let in_force = grants.read(host_env).or_else(|_| grants.of_this_run().read(host_env));
        let grants = in_force.unwrap_or_default().grants;
        Granted { remotes: grants.iter().filter_map(Grant::remote).collect(), gh: grants.contains(&Grant::Gh) }
    };
    let settings = preset.map_or(&[][..], |preset| &preset.git_settings);
    GitAccess::new(config, host_env, settings, reviewer, helper_timeout(), granted)
}
