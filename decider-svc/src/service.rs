//! Starts the decider from the launcher's set-up, serves each role, and stops cleanly.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::thread::{Builder, ScopedJoinHandle};
use std::time::Duration;

use bulkhead_bus::proto::decider_setup::Label;
use bulkhead_bus::proto::{DeciderSetup, Role, Started, Stop, decider_setup, setup};
use bulkhead_bus::service::{self, Launch, ServiceError};
use bulkhead_bus::{Channel, Endpoint};
use bulkhead_policy::history::{History, Store, SystemClock, Turns};
use bulkhead_policy::journal::{Entry, Series, Setting};
use bulkhead_policy::policy::{LoadError, Policy, large_stack_thread};
use bulkhead_policy::record::Record;
use bulkhead_policy::vocabulary::Vocabulary;

use crate::ahead::Ahead;
use crate::audit::{Export, Log};
use crate::decider::Decider;
use crate::listeners::Listeners;
use crate::peers::PeerRegistry;
use crate::reload::{InForce, Reloader};
use crate::restart_state::{RestartState, Restored};
use crate::scorer::Scorer;
use crate::setup::{load_policy, policy_name, separate_callers};
use crate::siblings::Siblings;
use crate::supervisor::Supervisor;
use crate::tools::Tools;

#[derive(Debug, thiserror::Error)]
enum StartError {
    #[error("the decider was given another service's set-up")]
    OtherService,
    #[error("the decider needs three descriptors")]
    Descriptors,
    #[error("the home folder {0:?} is not an absolute path")]
    RelativeHome(String),
    #[error("cannot start a thread: {0}")]
    Thread(io::Error),
    #[error("the decider met an internal error")]
    Panicked,
}

/// One start of the decider.
struct Run<'a> {
    setup: &'a DeciderSetup,
    is_restarted: bool,
    log: Arc<Log>,
    listeners: Listeners,
    siblings: Option<Arc<Siblings>>,
    /// A standalone decider has none.
    supervisor: Option<Arc<Supervisor>>,
}

/// The decider, each role's end of the bus, the report for the launcher, and the policy's source.
type Ready = (Decider, Vec<(Role, Endpoint)>, Started, InForce);

pub fn run(launch: Launch) -> Result<(), ServiceError> {
    let Some(setup::Service::Decider(setup)) = &launch.setup.service else {
        return Err(StartError::OtherService.into());
    };
    let [launcher, reloads, restart_state]: [OwnedFd; 3] =
        launch.descriptors.try_into().map_err(|_| StartError::Descriptors)?;
    let export = setup.exports.then(Export::start).transpose()?;
    let is_restarted = launch.setup.restarts > 0;
    let first = if is_restarted { "box_resumed" } else { "box_started" };
    let first = Record::control(first, &setup.box_id, None);
    let siblings = Siblings::meet(setup)?;
    let log = Log::open_shared(setup, first, export.clone(), siblings.clone())?;
    let log = Arc::new(log);
    let supervisor = (!setup.alone).then(|| Arc::new(Supervisor::new(launcher.into())));
    let ahead = supervisor.clone().map(|it| Arc::new(Ahead::new(it, Arc::clone(&log))));
    let listeners = Listeners { log: Arc::clone(&log), export, peers: Arc::default(), ahead };
    let run = Run { setup, is_restarted, log, listeners, siblings, supervisor };
    let served = std::thread::scope(|scope| {
        let serve = || run.serve([reloads, restart_state], &launch.control);
        join(large_stack_thread("control".into()).spawn_scoped(scope, serve))?
    });
    let failure = served.as_ref().map_or_else(|error| Some(error.to_string()), Clone::clone);
    run.log.log_final_violation_counts();
    run.log.push(vec![Record::control("box_stopped", &setup.box_id, failure.as_deref())]);
    let closed = run.log.close();
    if let Some(export) = &run.listeners.export {
        export.drain();
    }
    served?;
    Ok(closed?)
}

impl Run<'_> {
    /// Returns how the box failed, if it did.
    fn serve(
        &self,
        [reloads, restart_state]: [OwnedFd; 2],
        control: &Channel,
    ) -> Result<Option<String>, ServiceError> {
        let (restart_state, restored) = RestartState::open(restart_state.into())?;
        let restart_state = Arc::new(restart_state);
        let (decider, endpoints, started, in_force) = self.start(restored, &restart_state)?;
        let decider = Arc::new(decider);
        let peers =
            PeerRegistry::start(Arc::clone(&decider), self.supervisor.clone(), self.is_restarted)?;
        self.listeners.peers.get_or_init(|| peers);
        let setup = self.setup.clone();
        let reloaded = Arc::clone(&decider);
        let log = Arc::clone(&self.log);
        let at_start = started.clone();
        let ahead = self.listeners.ahead.clone();
        large_stack_thread("reload".into()).spawn(move || {
            Reloader {
                setup: &setup,
                decider: &reloaded,
                log: &log,
                restart_state: &restart_state,
                at_start: &at_start,
                ahead: ahead.as_deref(),
                in_force,
            }
            .serve(&reloads.into());
        })?;
        for (role, endpoint) in endpoints {
            let decider = Arc::clone(&decider);
            large_stack_thread(role.as_str_name().to_lowercase()).spawn(move || {
                loop {
                    match endpoint.receive() {
                        Ok((body, responder)) => {
                            decider.serve(role, body, |reply| responder.send(reply))
                        }
                        Err(error) => service::fail(format!("the bus of {role:?}: {error}")),
                    }
                }
            })?;
        }
        let probed = Arc::clone(&decider);
        service::set_probe(move || probed.probe());
        let failure = match control.send(&started).and_then(|()| control.receive()) {
            Ok(Stop { failure }) => failure,
            Err(error) => Some(format!("the launcher ended without stopping the box: {error}")),
        };
        decider.stop()?;
        Ok(failure)
    }

    fn start(
        &self,
        restored: Restored,
        restart_state: &Arc<RestartState>,
    ) -> Result<Ready, ServiceError> {
        let Self { setup, log, .. } = self;
        if !setup.home.starts_with('/') {
            return Err(StartError::RelativeHome(setup.home.clone()).into());
        }
        // Loading the policy needs only the labels' names, so their patterns are compiled meanwhile.
        let name_only = |label: &Label| Label { name: label.name.clone(), ..Label::default() };
        let names: Vec<_> = setup.labels.iter().map(name_only).collect();
        let vocabulary = Vocabulary::new(&setup.home, &names, &setup.fields)?
            .with_scores(&setup.scores)
            .with_servers(&setup.mcp_servers)?;
        // The box's start waits for these, so they run at once. The policy needs the processor, and
        // the rest mostly the disk.
        let (policy, (store, endpoints, labels)) = std::thread::scope(|scope| {
            let opening = Builder::new().name("open".into()).spawn_scoped(scope, || {
                let store = self.open_store();
                (store, self.listeners.listen(setup), vocabulary.replace_labels(&setup.labels))
            });
            let policy = self.load_policy(&setup.policy.clone().unwrap_or_default(), &vocabulary);
            join(opening).map(|opened| (policy, opened))
        })?;
        labels?;
        let (mut policy, mut warnings) = policy?;
        let store = store?;
        let endpoints = endpoints?;
        warnings.extend(policy.shadow_notice());
        // The box was built for the policy that it started with, whichever is in force now.
        let mut started = Started {
            refused: None,
            warnings,
            named_paths: policy.named_paths(&vocabulary.home),
            file_forbids: policy.file_forbids(&vocabulary.home),
            separate_callers: separate_callers(setup, &policy),
            rule_on_execs: policy.rule_on_execs(),
        };
        // A standalone decider has just read the policy's file, which is newer than the stored one.
        let reloaded = if setup.alone { None } else { restored.policy.as_ref() };
        if let Some(reloaded) = reloaded {
            (policy, _) = self.load_policy(reloaded, &vocabulary)?;
        }
        let in_force = InForce {
            policy: reloaded.or(setup.policy.as_ref()).cloned().unwrap_or_default(),
            labels: match restored.labels {
                Some(labels) if !setup.alone => labels,
                _ => setup.labels.clone(),
            },
        };
        if in_force.labels != setup.labels {
            vocabulary.replace_labels(&in_force.labels)?;
        }
        let policy = policy.with_git_objects(&in_force.labels, &vocabulary);
        let ahead = Duration::from_secs(setup.clock_ahead_seconds);
        let clock = SystemClock::new(ahead, &setup.boot_id);
        let turns = self.siblings.clone().map(|siblings| siblings as Arc<dyn Turns>);
        let (history, gaps) = History::open_shared(store, &policy, Box::new(clock), turns)?;
        started.warnings.extend(policy.source().warnings(&policy.gap_warnings(&gaps)));
        started.warnings.extend(policy.source().warnings(&policy.all_git_notices()));
        if setup.shadow {
            log.push(vec![Record::control("shadow_started", &setup.box_id, None)]);
        }
        log.push(vec![
            Record::Journal(
                Series::Main,
                Entry::Setting(Setting::new(setup, &in_force.policy, &in_force.labels).into()),
            ),
            Record::control("policy_installed", policy_name(setup), None),
            Record::control("discovery_complete", &setup.box_id, None),
        ]);
        let mut tools = Tools::new(setup.history_folder.clone().into());
        for catalog in restored.catalogs {
            // A catalog that is refused leaves its tools unlisted, which denies them if a rule
            // needs them.
            drop(tools.take(catalog, &policy, &vocabulary, log));
        }
        tools.restart_state = Some(Arc::clone(restart_state));
        let roles = setup.endpoints.iter().map(|endpoint| endpoint.role());
        let sockets = setup.endpoints.first().and_then(crate::grpc::folder_of_roles);
        let scorer = Scorer::new(
            sockets.map(|folder| folder.join(bulkhead_bus::SCORE_SOCKET)).unwrap_or_default(),
        );
        let decider = Decider::new(policy, vocabulary, history, tools, Arc::clone(log), roles);
        Ok((
            decider
                .with_content_checks(scorer, setup.placeholders.clone())
                .with_siblings(self.siblings.clone()),
            endpoints,
            started,
            in_force,
        ))
    }

    fn open_store(&self) -> Result<Store, ServiceError> {
        if let Some(siblings) = &self.siblings {
            self.listeners.listen_to_siblings(&siblings.own_socket())?;
            siblings.take()?;
        }
        let has_run = self.setup.has_history || self.is_restarted;
        Ok(Store::open(Path::new(&self.setup.history_folder), has_run)?)
    }

    /// Returns the policy with its warnings. A refusal is logged.
    fn load_policy(
        &self,
        file: &decider_setup::Policy,
        vocabulary: &Vocabulary,
    ) -> Result<(Policy, Vec<String>), LoadError> {
        let (policy, warnings) =
            load_policy(self.setup, file, vocabulary).inspect_err(|error| {
                let name = policy_name(self.setup);
                let refusal = error.to_string();
                self.log.push(vec![Record::control("policy_refused", name, Some(&refusal))]);
            })?;
        let warnings = policy.source().warnings(&warnings);
        Ok((policy, warnings))
    }
}

fn join<T>(thread: io::Result<ScopedJoinHandle<'_, T>>) -> Result<T, StartError> {
    thread.map_err(StartError::Thread)?.join().map_err(|_| StartError::Panicked)
}
