//! Joins a run to the user's git remotes and keys.

use bulkhead_config::{Config, HostEnv};
use bulkhead_git_access::{GitAccess, Granted};
use bulkhead_preset::Preset;
use bulkhead_review::Reviewer;

use crate::grants::{Grant, Grants};
use crate::host::Host;
use crate::secrets::helper_timeout;

pub(crate) fn access<'a>(
    config: &'a Config,
    host_env: &'a HostEnv,
    host: &Host,
    preset: Option<&Preset>,
    reviewer: &Reviewer,
    grants: Grants,
) -> GitAccess<'a> {
    // They are read at each call, so a revocation holds at once.
    let granted = move || {
        let in_force = grants.now(host_env);
        let grants = &in_force.grants;
        Granted {
            writable: in_force.writable(),
            remotes: grants.iter().filter_map(Grant::remote).collect(),
            gh: grants.contains(&Grant::Gh),
        }
    };
    let settings = preset.map_or(&[][..], |preset| &preset.git_settings);
    GitAccess::new(
        config,
        host_env,
        settings,
        reviewer,
        helper_timeout(),
        host.credential_program(),
        granted,
    )
}
