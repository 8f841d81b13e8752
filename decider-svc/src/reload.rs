//! `bulkhead policy reload`, which arrives on a socket that only the operator can reach.

use std::os::unix::net::UnixListener;

use bulkhead_bus::proto::{DeciderSetup, NamedPath, ReloadPolicy, Started};
use bulkhead_bus::{DEADLINE, Link, LinkError, VERSION, text};

use crate::decider::Decider;
use crate::journal::Setting;
use crate::memory::Memory;
use crate::policy::Policy;
use crate::telemetry::{Log, Record};

pub struct Reloader<'a> {
    pub setup: &'a DeciderSetup,
    pub decider: &'a Decider,
    pub log: &'a Log,
    pub memory: &'a Memory,
    /// What the box's view and networks were built from.
    pub at_start: &'a Started,
}

impl Reloader<'_> {
    pub fn serve(&self, listener: &UnixListener) {
        for stream in listener.incoming().flatten() {
            if let Err(error) = self.answer(&stream.into()) {
                tracing::warn!(%error, "closing the operator's connection");
            }
        }
    }

    fn answer(&self, operator: &Link) -> Result<(), LinkError> {
        operator.set_receive_timeout(Some(DEADLINE))?;
        operator.set_send_timeout(Some(DEADLINE))?;
        let reloaded = self.reload(&operator.receive()?);
        let name = crate::service::policy_name(self.setup);
        self.log.push(vec![match &reloaded {
            Ok(_) => Record::control("policy_installed", name, None),
            Err(refusal) => Record::control("policy_refused", name, Some(refusal)),
        }]);
        operator.send(&match reloaded {
            Ok(warnings) => Started { warnings, ..Started::default() },
            Err(refusal) => Started { refused: Some(refusal), ..Started::default() },
        })
    }

    /// Returns the warnings.
    fn reload(&self, request: &ReloadPolicy) -> Result<Vec<String>, String> {
        if request.version != VERSION {
            return Err("the running box is of another release".into());
        }
        // The floors guard only the file that the box started with.
        let is_guarded = |new: &&bulkhead_bus::proto::decider_setup::Policy| {
            self.setup.policy.as_ref().is_some_and(|old| old.file == new.file)
        };
        let new = request.policy.as_ref().filter(is_guarded).ok_or(
            "the config does not name the policy file that the box started with\n  \
             fix: edit that file, or restart the box",
        )?;
        let vocabulary = self.decider.vocabulary();
        let (policy, mut warnings) = Policy::load(&new.path, &new.text, vocabulary)?;
        let policy = policy.for_run(self.setup.shadow);
        warnings.extend(policy.shadow_notice());
        let separate = crate::service::separate_callers(self.setup, &policy);
        if let Some(caller) =
            separate.iter().find(|new| !self.at_start.separate_callers.contains(new))
        {
            return Err(format!(
                "a network rule now names the caller {caller}, whose traffic this box cannot tell from the rest\n  fix: restart the box"
            ));
        }
        let known =
            self.at_start.named_paths.iter().map(|named| &named.text).chain(&self.setup.roots);
        let is_new = |named: &NamedPath| {
            let path = text::path(named.text.as_bytes());
            !known.clone().any(|old| path.starts_with(old))
        };
        warnings.extend(policy.named_paths(&vocabulary.home).into_iter().filter(is_new).map(
            |named| {
                format!(
                    "a permit now names {}, which the box can reach only after a restart",
                    named.text
                )
            },
        ));
        // A policy that is about to be refused must not be left for the next decider.
        self.decider.history().health()?;
        self.memory
            .keep_policy(new)
            .map_err(|error| format!("the policy cannot be kept: {error}"))?;
        warnings.extend(self.decider.install(policy, Setting::new(self.setup, new))?);
        Ok(warnings)
    }
}
