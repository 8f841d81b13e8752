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

use std::path::PathBuf;
use std::time::Duration;

use bulkhead_canonical::GitUrl;
use bulkhead_config::{Config, HostEnv};
use bulkhead_preset::{GitSetting, TrustedPaths};
use bulkhead_review::{PushedCommits, Reviewer};

use bulkhead_preset::programs::{AccessError, Programs};
use logins::Logins;
use remotes::Remotes;
use settings::{SSH_COMMAND, Settings};

/// What the operator's grants add, at one moment.
#[derive(Default)]
pub struct Granted {
    pub remotes: Vec<GitUrl>,
    pub gh: bool,
    pub writable: Vec<PathBuf>,
}

pub struct GitAccess<'a> {
    config: &'a Config,
    settings: Settings,
    remotes: Remotes,
    programs: Programs<'a>,
    tunnel_program: PathBuf,
    logins: Logins,
    pushed: Option<PushedCommits>,
    granted: Box<dyn Fn() -> Granted + Sync + 'a>,
}

impl<'a> GitAccess<'a> {
    /// Call it before the box can change anything. A box without a preset has no `settings`, and so no remote and no key.
    /// `timeout` bounds each of the user's programs, and `tunnel_program` takes ssh through a proxy.
    pub fn new(
        config: &'a Config,
        host_env: &'a HostEnv,
        settings: &[GitSetting],
        reviewer: &Reviewer,
        timeout: Duration,
        tunnel_program: PathBuf,
        granted: impl Fn() -> Granted + Sync + 'a,
    ) -> Self {
        let trusted_paths = TrustedPaths::new(config, host_env);
        let settings = Settings::new(settings, &trusted_paths);
        Self {
            config,
            remotes: Remotes::find(config, host_env, &settings, reviewer),
            settings,
            programs: Programs { trusted_paths, timeout },
            tunnel_program,
            logins: Logins::default(),
            pushed: reviewer.pushed_commits(),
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
            (SSH_COMMAND, format!("{program} ssh")),
            ("ssh.variant", "ssh".into()),
            ("credential.helper", format!("!{program} credential")),
            ("credential.usehttppath", "true".into()),
        ];
        let own = own.into_iter().map(|(key, value)| (key.into(), value));
        own.chain(self.remotes.rewrites.clone())
            .chain(signing::settings_for_the_box(&self.settings, alias))
            .collect()
    }

    /// Variables that put those settings back where the project's own config would replace one.
    pub fn variables_for_the_box(&self, alias: &str) -> Vec<(String, String)> {
        let is_local = |key: &str| {
            self.settings
                .local
                .iter()
                .any(|it| it.key == key || it.key == key.replace(".openpgp.", "."))
        };
        let mut settings = self.settings_for_the_box(alias);
        settings
            .retain(|(key, _)| (key == SSH_COMMAND || key.ends_with(".program")) && is_local(key));
        let numbered = settings.iter().enumerate().flat_map(|(number, (key, value))| {
            [
                (format!("GIT_CONFIG_KEY_{number}"), key.clone()),
                (format!("GIT_CONFIG_VALUE_{number}"), value.clone()),
            ]
        });
        let count =
            (!settings.is_empty()).then(|| ("GIT_CONFIG_COUNT".into(), settings.len().to_string()));
        numbered.chain(count).collect()
    }

    /// What does not work as it does outside the box.
    pub fn warnings(&self) -> Vec<String> {
        let is_a_program = |key: &str| {
            key == SSH_COMMAND && self.settings.local_identity().is_none()
                || key.starts_with("gpg.") && key.ends_with(".program")
        };
        let ignored = self.settings.local.iter().filter(|it| is_a_program(&it.key)).map(|it| {
            format!("{} in the project's git config is not used, since it would run outside the box; set it in your own config, under an includeIf", it.key)
        });
        let tunnelled = self.remotes.tunnelled.iter().filter(|_| self.config.rules().contains("\"git:push\"")).map(|url| {
            format!("no rule on git:push holds for {url}, which is reached by a tunnel; remove it from `[network] tunnels`")
        });
        ignored.chain(tunnelled).collect()
    }

    /// Refuses a command of the user's settings that names a file which the box can change, now or since the start.
    fn check_command(&self, name: &str, command: &str) -> Result<(), AccessError> {
        let mut trusted_paths = self.programs.trusted_paths.clone();
        trusted_paths.add_writable((self.granted)().writable);
        let files = trusted_paths.files_named_in(command);
        Programs { trusted_paths, ..self.programs }.check(name, &files)
    }

    /// The user's remotes, then the granted ones.
    fn urls(&self) -> Vec<GitUrl> {
        [self.remotes.urls.clone(), (self.granted)().remotes].concat()
    }
}
