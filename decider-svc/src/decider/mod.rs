//! Answers one request from the bus: check, decide and record, make durable, log, reply.

mod admission;
mod context;
mod enrich;
mod error;
mod leases;
mod reservations;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, mpsc};
use std::time::Instant;

use bulkhead_audit_log::names::RULE_RESET;
use bulkhead_bus::proto::decider_status::Checkpoint;
use bulkhead_bus::proto::{HoldState, Recorded, Role, ToSibling, Verdicts, reply, request};
use bulkhead_bus::{Channel, ChannelError};
use bulkhead_policy::event;
use bulkhead_policy::history::{History, OpenRequest, WriteError};
use bulkhead_policy::journal::{Entry, Series, Setting};
use bulkhead_policy::policy::Policy;
use bulkhead_policy::record::Record;
use bulkhead_policy::vocabulary::Vocabulary;

use self::context::{RequestContext, publish};
use self::error::RequestError;
pub use self::error::{ChangeError, Fault, SessionError};
use self::leases::UseStreams;
use crate::approvals::Approvals;
use crate::audit::{Log, ViolationKind};
use crate::connections::Connections;
use crate::lock;
use crate::quota::Quota;
use crate::scorer::Scorer;
use crate::session::Session;
use crate::siblings::Siblings;
use crate::tools::Tools;

/// Locks are taken in this order: a session, the tools, the lease-use streams, the policy, history,
/// then the connections or the approvals.
pub struct Decider {
    policy: RwLock<Policy>,
    vocabulary: Vocabulary,
    history: History,
    /// Only the MCP role and a reload take this. So while a catalog is checked, no reload is waiting
    /// for the policy and keeping other roles from it.
    tools: Mutex<Tools>,
    connections: Arc<Connections>,
    approvals: Approvals,
    /// It is set for a project's box, which is also the only kind that has `bulkhead allow`.
    siblings: Option<Arc<Siblings>>,
    scorer: Scorer,
    /// The placeholders that the box holds instead of its secrets.
    placeholders: Vec<String>,
    use_streams: UseStreams,
    has_stopped: AtomicBool,
    log: Arc<Log>,
    /// `None` once the box has stopped.
    sessions: BTreeMap<Role, Mutex<Option<Session>>>,
    quotas: BTreeMap<Role, Arc<Quota>>,
}

impl Decider {
    pub fn new(
        policy: Policy,
        vocabulary: Vocabulary,
        history: History,
        tools: Tools,
        log: Arc<Log>,
        roles: impl IntoIterator<Item = Role>,
    ) -> Self {
        let sessions: BTreeMap<_, _> =
            roles.into_iter().map(|role| (role, Mutex::new(Some(Session::default())))).collect();
        Self {
            policy: policy.into(),
            vocabulary,
            history,
            tools: tools.into(),
            connections: Connections::new().into(),
            approvals: Approvals::new(Arc::clone(&log)),
            siblings: None,
            scorer: Scorer::default(),
            placeholders: Vec::new(),
            use_streams: UseStreams::default(),
            has_stopped: false.into(),
            log,
            quotas: sessions.keys().map(|role| (*role, Quota::new().into())).collect(),
            sessions,
        }
    }

    pub fn with_content_checks(self, scorer: Scorer, placeholders: Vec<String>) -> Self {
        Self { scorer, placeholders, ..self }
    }

    pub(crate) fn with_siblings(self, siblings: Option<Arc<Siblings>>) -> Self {
        Self { siblings, ..self }
    }

    /// Serves one request of another run's decider.
    pub fn serve_sibling(&self, sibling: &Channel) -> Result<(), ChannelError> {
        if !sibling.receive::<ToSibling>()?.closes_what_is_forbidden {
            self.history.give_up_turn();
            return Ok(());
        }
        // A connection that is opened from now on is decided in a turn, and so on all that the other has stored.
        if !self.connections.are_none() {
            let policy = self.policy();
            let mut transaction = self.history.transaction(&policy);
            transaction.enter();
            let touched = transaction.conclude();
            self.log.push(self.connections.review(&policy, &mut transaction, touched.as_ref()));
        }
        let (sender, closed) = mpsc::channel();
        self.connections.when_closed(move |closed| drop(sender.send(closed)));
        match closed.recv() {
            Ok(Ok(())) => sibling.send(&ToSibling::default()),
            // The other run must not take this for an answer, and so is left to wait until it gives up.
            _ => sibling.receive::<ToSibling>().map(drop),
        }
    }

    /// Calls `respond` once: at once, or from another thread when the disk has been synced. So a
    /// request that needs no history never waits behind one that does.
    pub fn serve(
        &self,
        role: Role,
        body: request::Body,
        respond: impl FnOnce(reply::Body) + Send + 'static,
    ) {
        let Some(quota) = self.quotas.get(&role).cloned() else {
            return respond(reply::Body::Refused("this decider does not serve the role".into()));
        };
        // No lock is held here and the thread is the role's own, so waiting delays no other role.
        let room = match &body {
            request::Body::Decide(_) => self.log.wait_for_room(role).inspect(|()| self.log_uses()),
            // Each report adds to the journal or the log. The open requests bound their number, except
            // in a shadow run and for counts of tokens.
            request::Body::Report(report)
                if self.policy().is_shadow_run()
                    || report.outcomes.iter().any(|it| it.only_usage) =>
            {
                self.log.wait_for_room(role)
            }
            _ => Ok(()),
        };
        let room = room.map_err(RequestError::LogQueue);
        match room.and_then(|()| Ok(quota.admit(&body, Instant::now())?)) {
            Ok(place) => self.serve_in_order(role, body, move |reply| {
                if let reply::Body::Verdicts(Verdicts { verdicts }) = &reply {
                    quota.count(verdicts);
                }
                drop(place);
                respond(reply);
            }),
            Err(error) => respond(self.refusal(role, &error)),
        }
    }

    /// Logs a protocol violation, and returns the reason.
    pub fn refuse(&self, role: Role, kind: ViolationKind, reason: String) -> String {
        self.log.violation(role, kind, &reason);
        reason
    }

    /// Logs a protocol violation, and returns the reply.
    fn refusal(&self, role: Role, error: &RequestError) -> reply::Body {
        reply::Body::Refused(self.refuse(role, error.kind(), error.to_string()))
    }

    fn serve_in_order(
        &self,
        role: Role,
        body: request::Body,
        respond: impl FnOnce(reply::Body) + Send + 'static,
    ) {
        let mut session = self.sessions.get(&role).map(lock);
        let Some(session) = session.as_mut().and_then(|session| session.as_mut()) else {
            return respond(reply::Body::Refused(Fault::Stopped.to_string()));
        };
        let mut tools = (role == Role::Mcp).then(|| lock(&self.tools));
        let tools = tools.as_deref_mut();
        let policy = self.policy();
        let transaction = self.history.transaction(&policy);
        let mut context = RequestContext {
            decider: self,
            policy: &policy,
            role,
            tools,
            session,
            transaction,
            is_repeat: false,
            journaled: Vec::new(),
            outcome_records: Vec::new(),
        };
        match body {
            request::Body::Decide(decide) => match context.decide(&decide.asks) {
                Ok(answers) => {
                    let log = Arc::clone(&self.log);
                    context.finish(move |durable| respond(publish(role, answers, durable, &log)));
                }
                Err(error) => respond(self.refusal(role, &error)),
            },
            request::Body::Report(report) => {
                // One bad outcome does not keep the others from history.
                let mut first_error = None;
                for outcome in &report.outcomes {
                    first_error = first_error.or(context.settle(outcome).err());
                }
                let reply = match first_error {
                    Some(error) => self.refusal(role, &error),
                    None => reply::Body::Recorded(Recorded {}),
                };
                context.finish(move |durable| match durable {
                    Ok(()) => respond(reply),
                    Err(fault) => respond(reply::Body::Refused(fault.to_string())),
                });
            }
            request::Body::Waiting(id) if id == reservations::HOLD => {
                respond(reply::Body::Hold(HoldState::Released.into()))
            }
            request::Body::Waiting(id) => {
                let state = self.scorer.poll(&id).unwrap_or_else(|| self.approvals.poll(role, &id));
                respond(reply::Body::Hold(state.into()))
            }
            request::Body::Foresee(foresee) => {
                respond(reply::Body::Leases(self.grant_leases(&policy, role, &foresee.asks)))
            }
            request::Body::Catalog(catalog) => {
                let Some(tools) = context.tools else {
                    return respond(self.refusal(role, &RequestError::CatalogFromOtherRole));
                };
                respond(match tools.take(catalog, &policy, &self.vocabulary, &self.log) {
                    Ok(taken) => reply::Body::Catalog(taken),
                    Err(error) => reply::Body::Refused(error.to_string()),
                });
            }
        }
    }

    /// Returns once the policy is in force, and the connections that it forbids are closed. The
    /// warnings are for its rules that do not fit a listed tool, or that need events which were not kept.
    pub fn install(
        &self,
        new: Policy,
        setting: Setting,
        is_reload: bool,
    ) -> Result<Vec<String>, ChangeError> {
        let mut tools = lock(&self.tools);
        let typecheck = tools.typecheck(&new, &self.vocabulary);
        let use_streams = self.end_leases();
        let mut policy = self.policy.write().unwrap_or_else(PoisonError::into_inner);
        let gaps = self.history.install(&new)?;
        *policy = new;
        self.log.push(vec![Record::Journal(Series::Main, Entry::Setting(setting.into()))]);
        self.approvals.start_over(is_reload);
        self.begin_term();
        let mut warnings = tools.install(typecheck, &policy);
        warnings.extend(policy.source().warnings(&policy.gap_warnings(&gaps)));
        self.log.push(self.connections.review(
            &policy,
            &mut self.history.transaction(&policy),
            None,
        ));
        drop((policy, use_streams, tools));
        self.wait_until_settled()?;
        Ok(warnings)
    }

    /// Makes a sticky rule forget the events that it has seen, and returns when that is on disk.
    pub fn reset(&self, rule: &str) -> Result<(), ChangeError> {
        self.policy().check_sticky(rule)?;
        // The record comes first, so that no reset goes unlogged.
        self.log.write_now(Record::control(RULE_RESET, rule, None)).map_err(Fault::Log)?;
        let policy = self.policy.write().unwrap_or_else(PoisonError::into_inner);
        self.history.reset(&policy, rule)?;
        drop(policy);
        Ok(self.wait_until_settled()?)
    }

    fn wait_until_settled(&self) -> Result<(), Fault> {
        let (sender, result) = mpsc::channel();
        self.when_settled(move |settled| drop(sender.send(settled)));
        result.recv().map_err(|_| Fault::Stopped)?
    }

    pub fn register(&self, role: Role, instance: &str) -> Result<(), SessionError> {
        let mut session = self.sessions.get(&role).map(lock);
        let session =
            session.as_mut().and_then(|session| session.as_mut()).ok_or(SessionError::Stopped)?;
        if session.present.insert(instance.into()) { Ok(()) } else { Err(SessionError::NameTaken) }
    }

    /// Forgets a checkpoint that has gone, with its connections. Its open requests get an
    /// indeterminate response.
    pub fn unregister(&self, role: Role, instance: &str) {
        let mut session = self.sessions.get(&role).map(lock);
        let Some(session) = session.as_mut().and_then(|session| session.as_mut()) else { return };
        if role == Role::Egress {
            self.connections.release_those_of(instance);
        }
        let open = session.unregister(instance);
        if !open.is_empty() {
            self.abandon(open);
            self.history.when_durable(drop);
        }
    }

    /// A liveness check: it blocks for as long as a decision would.
    pub fn probe(&self) {
        self.sessions.values().for_each(|session| drop(lock(session)));
    }

    /// Refuses all later requests, gives the open ones an indeterminate response, and returns when
    /// that is on disk.
    pub fn stop(&self) -> Result<(), WriteError> {
        self.has_stopped.store(true, Ordering::SeqCst);
        drop(self.end_leases());
        let sessions = self.sessions.values().filter_map(|session| lock(session).take());
        self.abandon(sessions.flat_map(Session::into_open).collect());
        self.history.close()
    }

    pub fn connections(&self) -> &Connections {
        &self.connections
    }

    pub fn approvals(&self) -> &Approvals {
        &self.approvals
    }

    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    pub fn checkpoints(&self) -> Vec<Checkpoint> {
        let checkpoint = |((&role, session), quota): ((&Role, &Mutex<_>), &Arc<Quota>)| {
            let session: &Option<Session> = &lock(session);
            Checkpoint {
                role: role.into(),
                instances: session.as_ref().map_or(0, |session| session.present.len() as u32),
                permits: quota.permits(),
                denials: quota.denials(),
                refusals: self.log.violation_count(role),
                open_requests: session.as_ref().map_or(0, Session::open_count) as u64,
            }
        };
        self.sessions.iter().zip(self.quotas.values()).map(checkpoint).collect()
    }

    pub fn policy_digest(&self) -> String {
        self.policy().digest()
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    /// Fails if history or the log cannot be written.
    pub fn health(&self) -> Result<(), Fault> {
        self.history.health()?;
        self.log.health().map_err(Fault::Log)
    }

    pub fn policy(&self) -> RwLockReadGuard<'_, Policy> {
        self.policy.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn abandon(&self, mut open: Vec<OpenRequest>) {
        open.sort_by_key(|open| open.slot());
        let policy = self.policy();
        let mut transaction = self.history.transaction(&policy);
        let mut entries = Vec::new();
        for open in open {
            let entry = Entry::Abandoned(open.request().id.clone());
            entries.push(Record::Journal(Series::Main, entry));
            let response = event::indeterminate(open.request());
            transaction.settle(open, Some(response));
        }
        self.log.push(entries);
        if let Some(touched) = transaction.conclude().filter(|touched| !touched.is_empty()) {
            self.log.push(self.connections.review(&policy, &mut transaction, Some(&touched)));
        }
    }

    /// Calls `then` once all that has been recorded is on disk, and what it forbids is closed.
    fn when_settled(&self, then: impl FnOnce(Result<(), Fault>) + Send + 'static) {
        let connections = Arc::clone(&self.connections);
        let siblings = self.siblings.clone().map(|it| (it, self.history.network_events()));
        self.history.when_durable(move |durable| {
            connections.when_closed(move |closed| {
                let own = durable.map_err(Fault::from).and(closed.map_err(Fault::from));
                let Some((siblings, events)) = siblings else { return then(own) };
                siblings.when_told(events, |told| then(own.and(told.map_err(Fault::Sibling))));
            })
        });
    }
}
