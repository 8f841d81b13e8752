//! Gets the secrets for which a program must run: a secret source's, AWS keys and an agent's log-in.
//!
//! This needs the operator's rights and may take seconds, so the supervisor hands such a request of the gateway's to the
//! launcher. The gateway is trusted only to name a route of the config.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use bulkhead_config::fetch::{self, Answer, Fetched, Request, Wanted, is_about_to_expire};
use bulkhead_config::login::Store;
use bulkhead_config::{Config, Credential, HostEnv, Route, SecretCommand, SecretSource};
use bulkhead_preset::programs::{self, Programs};
use bulkhead_preset::{TrustedPaths, aws};
use bulkhead_proto::Channel;
use bulkhead_proto::v1::{ReadSecret, Secret};

use crate::grants::Grants;
use crate::host::Host;
use crate::{Result, test_switch};

/// An agent that retries makes no program run more often than this.
const FAILURE_KEPT_FOR: Duration = Duration::from_secs(5);
/// Nothing tells of a change in the keychain.
const KEYCHAIN_KEPT_FOR: Duration = Duration::from_secs(60);
/// A box can make a server answer 401, and must not be able to make it renew without end.
const FORCED_RENEWAL_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) struct Fetcher<'a> {
    config: &'a Config,
    programs: Programs<'a>,
    grants: Grants,
    credential_program: PathBuf,
    network: fetch::Network,
    /// By the route's name.
    kept: HashMap<&'a str, Kept>,
    last_forced_renewal: Option<Instant>,
}

struct Kept {
    answer: Answer,
    until: Option<SystemTime>,
    /// The texts of the files that it came from. It is dropped when one changes.
    files: Vec<Option<String>>,
}

pub(crate) fn helper_timeout() -> Duration {
    let shorter = test_switch::read(test_switch::HELPER_TIMEOUT).and_then(|it| it.parse().ok());
    shorter.map_or(programs::TIMEOUT, Duration::from_millis)
}

impl<'a> Fetcher<'a> {
    pub fn new(
        config: &'a Config,
        host_env: &'a HostEnv,
        host: &Host,
        grants: Grants,
    ) -> Result<Self> {
        let proxy = config.read_upstream_proxy()?;
        Ok(Self {
            config,
            programs: Programs {
                trusted_paths: TrustedPaths::new(config, host_env),
                timeout: helper_timeout(),
            },
            grants,
            credential_program: host.credential_program(),
            network: fetch::Network {
                hosts: config.network.hosts.clone(),
                extra_roots_pem: config.network.extra_roots_pem.clone(),
                proxy: proxy.https,
                no_proxy: proxy.except,
            },
            kept: HashMap::new(),
            last_forced_renewal: None,
        })
    }

    /// The credential of each route, for the start.
    pub fn read_all(&mut self) -> Result<Vec<Credential>> {
        Ok(self.config.read_secrets(|route| Ok(self.fetch(&route.name, None)?.text))?)
    }

    /// Answers each request that the supervisor hands over, until it closes the channel.
    pub fn serve(&mut self, supervisor: &Channel) {
        while let Ok((ReadSecret { route, rejected }, gateways)) = supervisor.receive_with() {
            let secret = match self.fetch(&route, rejected) {
                Ok(Fetched { text, aws_key_id, aws_session_token, .. }) => {
                    Secret { text, aws_key_id, aws_session_token, ..Secret::default() }
                }
                Err(cause) => Secret { refused: Some(cause), is_public: true, ..Secret::default() },
            };
            for gateway in gateways {
                // A gateway that has gone needs no answer.
                drop(Channel::from(gateway).send(&secret));
            }
        }
    }

    fn fetch(&mut self, name: &str, rejected: Option<String>) -> Answer {
        let route = self.config.routes.iter().find(|route| route.name == name);
        let route = route.ok_or("the config has no such route")?;
        let files = self.read_files(route);
        let kept = self
            .kept
            .get(name)
            .filter(|it| it.files == files && it.until.is_none_or(|time| SystemTime::now() < time));
        if let Some(Kept { answer, .. }) = kept {
            let is_rejected = answer.as_ref().is_ok_and(|it| Some(&it.text) == rejected.as_ref());
            if !is_rejected {
                return answer.clone();
            }
        }
        let trusted_paths = &mut self.programs.trusted_paths;
        trusted_paths.add_writable(self.grants.now(trusted_paths.host_env).writable());
        let may_force =
            self.last_forced_renewal.is_none_or(|time| time.elapsed() > FORCED_RENEWAL_INTERVAL);
        let rejected = rejected.filter(|_| may_force);
        let is_forced = kept.is_some() && rejected.is_some();
        let (answer, lasts) = match &route.source {
            SecretSource::Command(command) => (self.run_command(command), command.lasts),
            SecretSource::Aws { profile } => (self.read_aws_keys(profile.clone()), None),
            SecretSource::Login(login) => {
                let lasts =
                    matches!(login.store, Store::Keychain { .. }).then_some(KEYCHAIN_KEPT_FOR);
                let name = format!("the renewal of the log-in to {}", login.program);
                (self.ask(Wanted::Login { login: login.clone(), rejected }, &name), lasts)
            }
            _ => return Err("no program gives that route's secret".into()),
        };
        if is_forced && answer.is_ok() {
            self.last_forced_renewal = Some(Instant::now());
        }
        let now = SystemTime::now();
        let until = match &answer {
            Ok(it) if !is_about_to_expire(it.expires) => {
                let expires = it.expires.map(|time| time - fetch::EXPIRY_MARGIN);
                expires.into_iter().chain(lasts.map(|lasts| now + lasts)).min()
            }
            _ => Some(now + FAILURE_KEPT_FOR),
        };
        self.kept.insert(&route.name, Kept { answer: answer.clone(), until, files });
        answer
    }

    fn read_files(&self, route: &Route) -> Vec<Option<String>> {
        let paths = match &route.source {
            SecretSource::Aws { .. } => aws::files(self.programs.trusted_paths.host_env).into(),
            SecretSource::Login(login) if let Store::File(path) = &login.store => {
                vec![path.clone()]
            }
            _ => Vec::new(),
        };
        paths.iter().map(|path| bulkhead_preset::read_text(path)).collect()
    }

    /// No error quotes what the program has printed.
    fn run_command(
        &self,
        SecretCommand { name, words, files, field, variables, .. }: &SecretCommand,
    ) -> Answer {
        let (program, arguments) = words.split_first().ok_or("the command is empty")?;
        self.programs.check(name, files).map_err(|error| error.to_string())?;
        let is_passed = |variable: &str| {
            variables.iter().any(|it| {
                it.strip_suffix('*').map_or(variable == it, |start| variable.starts_with(start))
            })
        };
        let passed = self.programs.trusted_paths.variables().into_iter();
        let passed = passed.filter(|(variable, _)| variable.to_str().is_some_and(is_passed));
        let mut command = self.programs.command(program).map_err(|error| error.to_string())?;
        let output =
            self.programs.run(command.args(arguments).env_clear().envs(passed), name, b"", None);
        let output = output.map_err(|error| error.to_string())?;
        let failed =
            |cause: &str| format!("{name} {cause}; run {program} outside the box to see why");
        if output.status != 0 {
            return Err(failed(&format!("has failed with status {}", output.status)));
        }
        let text = match field {
            Some(field) => {
                let object: serde_json::Value =
                    serde_json::from_str(&output.stdout).unwrap_or_default();
                let text = object.get(field).and_then(|value| value.as_str());
                text.ok_or_else(|| {
                    failed(&format!("printed no JSON object with the string `{field}`"))
                })?
                .to_owned()
            }
            None => output.stdout.trim().to_owned(),
        };
        if text.trim().is_empty() || text.contains(char::is_control) {
            return Err(failed("printed nothing, or several lines"));
        }
        Ok(Fetched { text, ..Fetched::default() })
    }

    fn read_aws_keys(&self, profile: Option<String>) -> Answer {
        let [config, credentials] = aws::read_files(&self.programs.trusted_paths)?;
        let name = profile
            .as_ref()
            .map_or("AWS's default chain".into(), |name| format!("the AWS profile {name}"));
        let trusted_paths = &self.programs.trusted_paths;
        let files = trusted_paths
            .files_named_in(&aws::processes(trusted_paths, profile.as_deref()).join(" "));
        self.programs
            .check(&format!("the credential_process of {name}"), &files)
            .map_err(|error| error.to_string())?;
        self.ask(Wanted::Aws { profile, config, credentials }, &name)
    }

    fn ask(&self, wanted: Wanted, name: &str) -> Answer {
        let ask = || -> Result<Answer> {
            let request = serde_json::to_vec(&Request { wanted, network: self.network.clone() })?;
            let output = self.programs.run(
                &mut self.programs.own_command(&self.credential_program),
                name,
                &request,
                None,
            )?;
            Ok(serde_json::from_str(&output.stdout)
                .map_err(|_| format!("{name} has ended with status {}", output.status))?)
        };
        ask().map_err(|error| error.to_string())?
    }
}
