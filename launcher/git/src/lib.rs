//! Uses the user's git credentials for a box: runs ssh, the credential helpers, `gh` and the signing program.
//!
//! Runs in the launcher, with the operator's rights. It trusts the git checkpoint and the gateway to have had a request
//! decided. It trusts neither to choose a remote, a key or a program. Those come from the user's own settings, and a
//! URL in a call only picks among the user's remotes.

mod logins;
mod remotes;
mod serve;
mod settings;
mod signing;
mod ssh;

use std::time::Duration;

use bulkhead_canonical::GitUrl;
use bulkhead_config::{Config, HostEnv};
use bulkhead_preset::{GitSetting, TrustedPaths};
use bulkhead_review::Reviewer;

use bulkhead_preset::programs::Programs;
use logins::Logins;
use remotes::Remotes;
use settings::Settings;

/// What the operator's grants add, at one moment.
#[derive(Default)]
pub struct Granted {
    pub remotes: Vec<GitUrl>,
    pub gh: bool,
}

pub struct GitAccess<'a> {
    config: &'a Config,
    settings: Settings,
    remotes: Remotes,
    programs: Programs<'a>,
    logins: Logins,
    granted: Box<dyn Fn() -> Granted + Sync + 'a>,
}

impl<'a> GitAccess<'a> {
    /// Call it before the box can change anything. A box without a preset has no `settings`, and so no remote and no key.
    /// `timeout` bounds each of the user's programs.
    pub fn new(
        config: &'a Config,
        host_env: &'a HostEnv,
        settings: &[GitSetting],
        reviewer: &Reviewer,
        timeout: Duration,
        granted: impl Fn() -> Granted + Sync + 'a,
    ) -> Self {
        let trusted_paths = TrustedPaths::new(config, host_env);
        let settings = Settings::new(settings, &trusted_paths);
        Self {
            config,
            remotes: Remotes::find(config, host_env, &settings, reviewer),
            settings,
            programs: Programs { trusted_paths, timeout },
            logins: Logins::default(),
            granted: Box::new(granted),
        }
    }

    /// The remotes that the user has set, as the gateway knows them.
    pub fn remote_keys(&self) -> Vec<String> {
        self.remotes.urls.iter().map(GitUrl::https_key).collect()
    }

    /// The settings by which git in the box calls the alias, whose path there is given.
    pub fn settings_for_the_box(&self, alias: &str) -> Vec<(String, String)> {
        let program = shlex::try_quote(alias).unwrap_or_default();
        let own = [
            ("core.sshcommand", format!("{program} ssh")),
            ("ssh.variant", "ssh".into()),
            ("credential.helper", format!("!{program} credential")),
            ("credential.usehttppath", "true".into()),
        ];
        let own = own.into_iter().map(|(key, value)| (key.into(), value));
        own.chain(self.remotes.rewrites.clone())
            .chain(signing::settings_for_the_box(&self.settings, alias))
            .collect()
    }

    /// The user's remotes, then the granted ones.
    fn urls(&self) -> Vec<GitUrl> {
        [self.remotes.urls.clone(), (self.granted)().remotes].concat()
    }
}
