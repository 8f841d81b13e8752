//! Serves `bulkhead policy reload` and `reset`, changes of the grants, and reports of labelled content in git, on
//! a socket that only the operator can reach.

use std::os::unix::net::UnixListener;

use bulkhead_bus::proto::{DeciderSetup, NamedPath, ReloadPolicy, Started, decider_setup};
use bulkhead_bus::{Channel, ChannelError, DEADLINE, VERSION, text};
use bulkhead_policy::history::WriteError;
use bulkhead_policy::journal::Setting;
use bulkhead_policy::policy::LoadError;
use bulkhead_policy::record::Record;
use bulkhead_policy::vocabulary::VocabularyError;

use crate::ahead::{Ahead, AheadError};
use crate::audit::Log;
use crate::decider::{ChangeError, Decider};
use crate::restart_state::RestartState;
use crate::setup::{load_policy, policy_name, separate_callers};

#[derive(Debug, thiserror::Error)]
enum ReloadError {
    #[error("the running box is of another release")]
    OtherRelease,
    #[error(
        "the config does not name the policy file that the box started with\n  \
         fix: edit that file, or restart the box"
    )]
    OtherFile,
    #[error(transparent)]
    Load(#[from] LoadError),
    #[error(
        "a network rule now names the caller {caller}, whose traffic this box cannot tell from the \
         rest\n  fix: restart the box"
    )]
    SharedNetwork { caller: String },
    #[error(transparent)]
    History(#[from] WriteError),
    #[error("the policy cannot be kept: {0}")]
    NotKept(std::io::Error),
    #[error(transparent)]
    Labels(#[from] VocabularyError),
    #[error(transparent)]
    Change(#[from] ChangeError),
    #[error(transparent)]
    Ahead(#[from] AheadError),
}

pub struct Reloader<'a> {
    pub setup: &'a DeciderSetup,
    pub decider: &'a Decider,
    pub log: &'a Log,
    pub restart_state: &'a RestartState,
    /// What the box's view and networks were built from.
    pub at_start: &'a Started,
    pub ahead: Option<&'a Ahead>,
    pub in_force: InForce,
}

/// What the policy in force was loaded from.
pub struct InForce {
    pub policy: decider_setup::Policy,
    /// They have the set-up's names, and perhaps more patterns and `git_objects`.
    pub labels: Vec<decider_setup::Label>,
}

impl Reloader<'_> {
    pub fn serve(&mut self, listener: &UnixListener) {
        for stream in listener.incoming().flatten() {
            if let Err(error) = self.answer(&stream.into()) {
                tracing::warn!(%error, "closing the operator's connection");
            }
        }
    }

    fn answer(&mut self, operator: &Channel) -> Result<(), ChannelError> {
        operator.set_receive_timeout(Some(DEADLINE))?;
        operator.set_send_timeout(Some(DEADLINE))?;
        operator.send(&match self.carry_out(operator.receive()?) {
            Ok(warnings) => Started {
                warnings,
                rule_on_execs: self.decider.policy().rule_on_execs(),
                ..Started::default()
            },
            Err(refusal) => Started { refused: Some(refusal.to_string()), ..Started::default() },
        })
    }

    /// Carries out the request, and returns the warnings.
    fn carry_out(&mut self, request: ReloadPolicy) -> Result<Vec<String>, ReloadError> {
        if request.version != VERSION {
            return Err(ReloadError::OtherRelease);
        }
        if let Some(rule) = &request.reset_rule {
            self.decider.reset(rule)?;
            return Ok(Vec::new());
        }
        let labels = self.grown_by(&request.labels);
        let is_reload =
            request.policy.is_some() || request.labels.is_empty() && request.grants.is_none();
        let grants = request.grants.unwrap_or_else(|| self.in_force.policy.grants.clone());
        if !is_reload && labels == self.in_force.labels && grants == self.in_force.policy.grants {
            return Ok(Vec::new());
        }
        let policy = if is_reload { request.policy } else { Some(self.in_force.policy.clone()) };
        let policy = policy.map(|policy| decider_setup::Policy { grants, ..policy });
        let reloaded = self.reload(policy.as_ref(), &labels, is_reload);
        let name = policy_name(self.setup);
        self.log.push(vec![match &reloaded {
            Ok(_) => Record::control("policy_installed", name, None),
            Err(refusal) => Record::control("policy_refused", name, Some(&refusal.to_string())),
        }]);
        let (notices, warnings) = reloaded?;
        self.in_force = InForce { policy: policy.unwrap_or_default(), labels };
        Ok(if is_reload { [warnings, notices].concat() } else { notices })
    }

    /// The labels in force, with the patterns and the repositories that are new. None is taken away while the box runs.
    fn grown_by(&self, reported: &[decider_setup::Label]) -> Vec<decider_setup::Label> {
        let mut labels = self.in_force.labels.clone();
        for label in &mut labels {
            let own = reported.iter().filter(|new| new.name == label.name);
            for pattern in own.clone().flat_map(|new| &new.patterns) {
                if !label.patterns.contains(pattern) {
                    label.patterns.push(pattern.clone());
                }
            }
            for objects in own.flat_map(|new| &new.git_objects) {
                if label.git_objects.iter().all(|known| known.git_folder != objects.git_folder) {
                    label.git_objects.push(objects.clone());
                }
            }
        }
        labels
    }

    /// Returns the notices about git's objects, and the other warnings.
    fn reload(
        &self,
        new: Option<&decider_setup::Policy>,
        labels: &[decider_setup::Label],
        is_reload: bool,
    ) -> Result<(Vec<String>, Vec<String>), ReloadError> {
        // The hard denies protect only the policy file that the box started with.
        let is_guarded = |new: &&decider_setup::Policy| {
            self.setup.policy.as_ref().is_some_and(|old| old.file == new.file)
        };
        let new = new.filter(is_guarded).ok_or(ReloadError::OtherFile)?;
        let vocabulary = self.decider.vocabulary();
        let (policy, warnings) = load_policy(self.setup, new, vocabulary)?;
        let policy = policy.with_git_objects(labels, vocabulary);
        let notices = policy.source().warnings(&policy.all_git_notices());
        let mut warnings = policy.source().warnings(&warnings);
        warnings.extend(policy.shadow_notice());
        for caller in separate_callers(self.setup, &policy) {
            if !self.at_start.separate_callers.contains(&caller) {
                return Err(ReloadError::SharedNetwork { caller });
            }
        }
        let known =
            self.at_start.named_paths.iter().map(|named| &named.text).chain(&self.setup.roots);
        let is_new = |named: &NamedPath| {
            let path = text::path(named.text.as_bytes());
            !known.clone().any(|old| path.starts_with(old))
                && !new
                    .grants
                    .contains(&vocabulary.home.canonical(named.text.trim_end_matches('/')))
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
        let make_way = |ahead| Ahead::make_way_for(ahead, &policy, &self.setup.home, labels);
        let _no_new_mounts = self.ahead.map(make_way).transpose()?;
        self.restart_state.keep_policy(new, labels).map_err(ReloadError::NotKept)?;
        // A granted folder's files get their labels before any rule permits them.
        vocabulary.replace_labels(labels)?;
        warnings.extend(self.decider.install(
            policy,
            Setting::new(self.setup, new, labels),
            is_reload,
        )?);
        Ok((notices, warnings))
    }
}
