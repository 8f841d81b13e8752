//! Starts the decider from the launcher's set-up, serves each role, and stops cleanly.

use std::fs::Permissions;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::thread::{Builder, ScopedJoinHandle};
use std::time::Duration;

use bulkhead_checkpoint::proto::{DeciderSetup, Role, Started, Stop, decider_setup, setup};
use bulkhead_checkpoint::service::{self, Launch, ServiceError};
use bulkhead_checkpoint::{Channel, ChannelError, Endpoint, ProtocolViolation};
use bulkhead_policy::history::{History, Store, SystemClock};
use bulkhead_policy::journal::{Entry, Setting};
use bulkhead_policy::policy::{Policy, large_stack_thread};
use bulkhead_policy::record::Record;
use bulkhead_policy::vocabulary::Vocabulary;

use crate::audit::{Export, Log};
use crate::decider::Decider;
use crate::handler::{MAX_GATEWAYS, MAX_LANES, MAX_LEDGERS, RoleHandler};
use crate::peers::PeerRegistry;
use crate::reload::{InForce, Reloader};
use crate::restart_state::{RestartState, Restored};
use crate::scorer::Scorer;
use crate::tools::Tools;

const MAX_OPERATORS: usize = 16;

/// One start of the decider.
struct Run<'a> {
    setup: &'a DeciderSetup,
    is_restarted: bool,
    log: Arc<Log>,
    export: Option<Export>,
    /// A checkpoint that connects waits until this is set.
    peers: Arc<OnceLock<Arc<PeerRegistry>>>,
}

type Ready = (Decider, Vec<(Role, Endpoint)>, Started, InForce);

pub fn run(launch: Launch) -> Result<(), ServiceError> {
    let Some(setup::Service::Decider(setup)) = &launch.setup.service else {
        return Err("the decider was given another service's set-up".into());
    };
    let descriptors =
        launch.descriptors.try_into().map_err(|_| "the decider needs three descriptors")?;
    let export = setup.exports.then(Export::start).transpose()?;
    let is_restarted = launch.setup.restarts > 0;
    let first = if is_restarted { "box_resumed" } else { "box_started" };
    let log = Log::open(setup, Record::control(first, &setup.box_id, None), export.clone())?;
    let run = Run { setup, is_restarted, log: log.into(), export, peers: Arc::default() };
    let served = std::thread::scope(|scope| {
        join(
            large_stack_thread("control".into())
                .spawn_scoped(scope, || run.serve(descriptors, &launch.control)),
        )?
    });
    let failure = served.as_ref().map_or_else(|error| Some(error.to_string()), Clone::clone);
    run.log.settle_refusals();
    run.log.push(vec![Record::control("box_stopped", &setup.box_id, failure.as_deref())]);
    let closed = run.log.close();
    if let Some(export) = &run.export {
        export.drain();
    }
    served?;
    Ok(closed?)
}

impl Run<'_> {
    /// Returns how the box failed, if it did.
    fn serve(
        &self,
        [launcher, reloads, restart_state]: [OwnedFd; 3],
        control: &Channel,
    ) -> Result<Option<String>, ServiceError> {
        let (restart_state, restored) = RestartState::open(restart_state.into())?;
        let restart_state = Arc::new(restart_state);
        let (decider, endpoints, started, in_force) = self.start(restored, &restart_state)?;
        let decider = Arc::new(decider);
        let peers = PeerRegistry::start(
            Arc::clone(&decider),
            (!self.setup.alone).then(|| launcher.into()),
            self.is_restarted,
        )?;
        self.peers.get_or_init(|| peers);
        let setup = self.setup.clone();
        let reloaded = Arc::clone(&decider);
        let log = Arc::clone(&self.log);
        let at_start = started.clone();
        large_stack_thread("reload".into()).spawn(move || {
            Reloader {
                setup: &setup,
                decider: &reloaded,
                log: &log,
                restart_state: &restart_state,
                at_start: &at_start,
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
            return Err(format!("the home folder {:?} is not an absolute path", setup.home).into());
        }
        let vocabulary = Vocabulary::new(&setup.home, &setup.labels, &setup.fields)?
            .with_scores(&setup.scores)
            .with_servers(&setup.mcp_servers)?;
        // The box's start waits for these, so they run at once. The policy needs the processor, and
        // the rest mostly the disk.
        let (policy, store, endpoints) = std::thread::scope(|scope| {
            let opening = Builder::new().name("open".into()).spawn_scoped(scope, || {
                (
                    Store::open(
                        Path::new(&setup.history_folder),
                        setup.has_history || self.is_restarted,
                    ),
                    self.listen(),
                )
            });
            let policy = self.load_policy(&setup.policy.clone().unwrap_or_default(), &vocabulary);
            join(opening).map(|(store, endpoints)| (policy, store, endpoints))
        })?;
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
        let policy = policy.with_git_objects(&in_force.labels, &vocabulary);
        let ahead = Duration::from_secs(setup.clock_ahead_seconds);
        let clock = SystemClock::new(ahead, &setup.boot_id);
        let (history, gaps) = History::open(store, &policy, Box::new(clock))?;
        started.warnings.extend(policy.gap_warnings(&gaps));
        started.warnings.extend(policy.all_git_notices().map(|it| policy.source().warning(&it)));
        log.push(Vec::from_iter(
            setup.shadow.then(|| Record::control("shadow_started", &setup.box_id, None)),
        ));
        log.push(vec![
            Record::Journal(Entry::Setting(
                Setting::new(setup, &in_force.policy, &in_force.labels).into(),
            )),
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
            sockets
                .map(|folder| folder.join(bulkhead_checkpoint::SCORE_SOCKET))
                .unwrap_or_default(),
        );
        let decider = Decider::new(policy, vocabulary, history, tools, Arc::clone(log), roles);
        Ok((decider.for_content(scorer, setup.placeholders.clone()), endpoints, started, in_force))
    }

    fn load_policy(
        &self,
        file: &decider_setup::Policy,
        vocabulary: &Vocabulary,
    ) -> Result<(Policy, Vec<String>), ServiceError> {
        let loaded = Policy::load(&file.path, &file.text, vocabulary);
        loaded.map(|(policy, warnings)| (policy.for_run(self.setup.shadow), warnings)).map_err(
            |refusal| {
                self.log.push(vec![Record::control(
                    "policy_refused",
                    policy_name(self.setup),
                    Some(&refusal),
                )]);
                refusal.into()
            },
        )
    }

    fn listen(&self) -> Result<Vec<(Role, Endpoint)>, ServiceError> {
        let mut endpoints = Vec::new();
        for endpoint in &self.setup.endpoints {
            let role = endpoint.role();
            // A checkpoint looks for these sockets when it is welcomed.
            if role == Role::Files {
                let lanes = (MAX_LANES, "lanes");
                self.accept(
                    role,
                    &bulkhead_checkpoint::lane_socket(&endpoint.path),
                    lanes,
                    RoleHandler::serve_lane,
                )?;
                let keep = |handler: &RoleHandler, channel| handler.decider().keep_ledger(channel);
                self.accept(
                    role,
                    &bulkhead_checkpoint::ledger_socket(&endpoint.path),
                    (MAX_LEDGERS, "ledgers"),
                    keep,
                )?;
            }
            let attended = self.handler(role);
            let noted = self.handler(role);
            let listening = Endpoint::on_violation(
                &endpoint.path,
                move |channel| attended.attend(channel),
                move |breach| noted.note(breach),
            );
            endpoints.push((
                role,
                listening
                    .map_err(|error| format!("cannot listen on {}: {error}", endpoint.path))?,
            ));
            if role == Role::Egress {
                let socket = bulkhead_checkpoint::telemetry_socket(&endpoint.path);
                self.accept(
                    role,
                    &socket,
                    (MAX_GATEWAYS, "telemetry links"),
                    RoleHandler::exchange_telemetry,
                )?;
            }
        }
        if let Some(folder) = self.setup.endpoints.first().and_then(crate::grpc::folder_of_roles) {
            let socket = folder.join(bulkhead_checkpoint::APPROVALS_SOCKET);
            let answer = |handler: &RoleHandler, channel| {
                crate::approvals::serve(handler.decider().approvals(), &channel)
            };
            self.accept(Role::Unspecified, &socket, (MAX_OPERATORS, "approvals"), answer)?;
            std::fs::set_permissions(socket, Permissions::from_mode(0o600))?;
        }
        crate::grpc::listen(self.setup, |role| self.handler(role))?;
        Ok(endpoints)
    }

    fn handler(&self, role: Role) -> RoleHandler {
        let log = Arc::clone(&self.log);
        let peers = Arc::clone(&self.peers);
        RoleHandler { role, log, export: self.export.clone(), peers }
    }

    /// Serves each channel to `socket` on a thread that can evaluate the policy.
    fn accept(
        &self,
        role: Role,
        socket: &Path,
        (limit, name): (usize, &'static str),
        serve: fn(&RoleHandler, Channel) -> Result<(), ChannelError>,
    ) -> io::Result<()> {
        let listener = bulkhead_checkpoint::bind(socket)?;
        let handler = self.handler(role);
        let noted = self.handler(role);
        let turn_away = move |_: &Channel| noted.note(ProtocolViolation::TooMany(limit, name));
        let serve = move |channel| {
            std::thread::scope(|scope| {
                let served = large_stack_thread(name.into())
                    .spawn_scoped(scope, || serve(&handler, channel))?;
                served.join().unwrap_or(Ok(()))
            })
        };
        Builder::new()
            .name(name.into())
            .spawn(move || service::accept(&listener, limit, turn_away, serve))
            .map(drop)
    }
}

/// The callers that need a network of their own, because traffic is told apart by the network that
/// it comes from.
pub fn separate_callers(setup: &DeciderSetup, policy: &Policy) -> Vec<String> {
    let is_named =
        |caller: &&String| setup.holders.contains(caller) || policy.names_on_the_network(caller);
    setup.callers.iter().filter(is_named).cloned().collect()
}

pub fn policy_name(setup: &DeciderSetup) -> &str {
    let name = setup.policy.as_ref().and_then(|policy| policy.path.rsplit('/').next());
    name.unwrap_or("<no authored policy>")
}

fn join<T>(thread: io::Result<ScopedJoinHandle<'_, T>>) -> Result<T, ServiceError> {
    let thread = thread.map_err(|error| format!("cannot start a thread: {error}"))?;
    thread.join().map_err(|_| "the decider met an internal error".into())
}
