//! Answers one request from the bus: check, decide and record, make durable, log, reply.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, mpsc};
use std::time::Instant;

use bulkhead_bus::proto::decider_status::Checkpoint;
use bulkhead_bus::proto::{Ask, Floor, Outcome, Recorded, Role, Verdict, Verdicts, reply, request};

use crate::action::{Action, Tool};
use crate::connections::{Connections, Permit, Values};
use crate::history::{History, OpenRequest, Step, event};
use crate::policy::Policy;
use crate::request::{Exemption, MAX_ID_BYTES, Request, called_tool, describe};
use crate::ruling::Ruling;
use crate::session::{Seen, Session, instance_of};
use crate::share::Share;
use crate::telemetry::{Log, Offence, Record, Subject, clip};
use crate::tools::{CATALOG_GATE, Gate, Tools};
use crate::vocabulary::Vocabulary;
use crate::{lock, roles};

/// Locks are taken in this order: a session, the tools, the policy, history, the connections.
pub struct Decider {
    policy: RwLock<Policy>,
    vocabulary: Vocabulary,
    history: History,
    /// Only the MCP role and a reload take this. So while a catalog is checked, no reload is waiting
    /// for the policy and keeping other roles from it.
    tools: Mutex<Tools>,
    connections: Arc<Connections>,
    log: Arc<Log>,
    /// `None` once the box has stopped.
    sessions: BTreeMap<Role, Mutex<Option<Session>>>,
    shares: BTreeMap<Role, Arc<Share>>,
}

/// The answer to one ask, before it is known to be durable.
struct Answer {
    verdict: Verdict,
    subject: Subject,
    /// What to log, if anything.
    ruling: Option<Ruling>,
}

/// What the policy made of an ask.
struct Judgement {
    ruling: Ruling,
    values: Values,
    /// Set if the ruling is that of the tool's own action.
    tool: Option<Tool>,
}

/// One request's progress.
struct Turn<'a> {
    decider: &'a Decider,
    policy: &'a Policy,
    role: Role,
    tools: Option<&'a mut Tools>,
    session: &'a mut Session,
    step: Step<'a>,
    /// The reply rests on an earlier one, which may still be waiting for the disk.
    is_repeat: bool,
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
            log,
            shares: sessions.keys().map(|role| (*role, Share::new().into())).collect(),
            sessions,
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
        let Some(share) = self.shares.get(&role).cloned() else {
            return respond(reply::Body::Refused("this decider does not serve the role".into()));
        };
        // Here no lock is held, and the thread is the role's own.
        let room = match body {
            request::Body::Decide(_) => self.log.wait_for_room(role),
            request::Body::Report(_) | request::Body::Catalog(_) => Ok(()),
        };
        match room.and_then(|()| share.admit(&body, Instant::now())) {
            Ok(place) => self.take_turn(role, body, move |reply| {
                if let reply::Body::Verdicts(Verdicts { verdicts }) = &reply {
                    share.count(verdicts);
                }
                drop(place);
                respond(reply);
            }),
            Err(reason) => respond(reply::Body::Refused(self.refuse(role, Offence::Flood, reason))),
        }
    }

    /// Logs a breach of the contract, and gives the reason back.
    pub fn refuse(&self, role: Role, offence: Offence, reason: String) -> String {
        self.log.refusal(role, offence, &reason);
        reason
    }

    fn take_turn(
        &self,
        role: Role,
        body: request::Body,
        respond: impl FnOnce(reply::Body) + Send + 'static,
    ) {
        let mut session = self.sessions.get(&role).map(lock);
        let Some(session) = session.as_mut().and_then(|session| session.as_mut()) else {
            return respond(reply::Body::Refused("the box has stopped".into()));
        };
        let mut tools = (role == Role::Mcp).then(|| lock(&self.tools));
        let tools = tools.as_deref_mut();
        let policy = self.policy();
        let step = self.history.step(&policy);
        let mut turn =
            Turn { decider: self, policy: &policy, role, tools, session, step, is_repeat: false };
        match body {
            request::Body::Decide(decide) => match turn.decide(&decide.asks) {
                Ok(answers) => {
                    let log = Arc::clone(&self.log);
                    turn.finish(move |durable| respond(publish(role, answers, durable, &log)));
                }
                Err(reason) => {
                    respond(reply::Body::Refused(self.refuse(role, Offence::Malformed, reason)))
                }
            },
            request::Body::Report(report) => {
                // One bad outcome does not keep the others from history.
                let settled = report.outcomes.iter().map(|outcome| turn.settle(outcome));
                let settled = settled.collect::<Vec<_>>().into_iter().collect::<Result<(), _>>();
                let settled = settled.map_err(|reason| self.refuse(role, Offence::Outcome, reason));
                turn.finish(move |durable| match durable.and(settled) {
                    Ok(()) => respond(reply::Body::Recorded(Recorded {})),
                    Err(reason) => respond(reply::Body::Refused(reason)),
                });
            }
            request::Body::Catalog(catalog) => {
                let taken = match turn.tools {
                    Some(tools) => tools.take(catalog, &policy, &self.vocabulary, &self.log),
                    None => Err(self.refuse(
                        role,
                        Offence::Role,
                        "only the mcp checkpoint may send a catalog".into(),
                    )),
                };
                respond(taken.map_or_else(reply::Body::Refused, reply::Body::Catalog));
            }
        }
    }

    /// Returns once the policy is in force, and the connections that it forbids are closed. The
    /// warnings are for its rules that do not fit a listed tool.
    pub fn install(&self, new: Policy) -> Result<Vec<String>, String> {
        let mut tools = lock(&self.tools);
        let fit = tools.fit_to(&new, &self.vocabulary);
        let mut policy = self.policy.write().unwrap_or_else(PoisonError::into_inner);
        self.history.install(&new)?;
        *policy = new;
        let warnings = tools.install(fit);
        self.log.push(self.connections.review(&policy, &mut self.history.step(&policy), None));
        drop((policy, tools));
        let (sender, result) = mpsc::channel();
        self.when_settled(move |settled| drop(sender.send(settled)));
        result.recv().map_err(|_| "the box has stopped")?.map(|()| warnings)
    }

    pub fn arrive(&self, role: Role, instance: &str) -> Result<(), String> {
        let mut session = self.sessions.get(&role).map(lock);
        let session =
            session.as_mut().and_then(|session| session.as_mut()).ok_or("the box has stopped")?;
        if session.present.insert(instance.into()) {
            Ok(())
        } else {
            Err(self.refuse(role, Offence::Malformed, "an instance of that name is present".into()))
        }
    }

    /// A checkpoint has gone, and its connections with it. Its open requests get an indeterminate response.
    pub fn depart(&self, role: Role, instance: &str) {
        let mut session = self.sessions.get(&role).map(lock);
        let Some(session) = session.as_mut().and_then(|session| session.as_mut()) else { return };
        if role == Role::Egress {
            self.connections.release_those_of(instance);
        }
        let open = session.depart(instance);
        if !open.is_empty() {
            self.abandon(open);
            self.history.when_durable(drop);
        }
    }

    /// Blocks while any decision would.
    pub fn probe(&self) {
        self.sessions.values().for_each(|session| drop(lock(session)));
    }

    /// Refuses all later requests, gives the open ones an indeterminate response, and returns when
    /// that is on disk.
    pub fn stop(&self) -> Result<(), String> {
        let sessions = self.sessions.values().filter_map(|session| lock(session).take());
        self.abandon(sessions.flat_map(Session::into_open).collect());
        self.history.close()
    }

    pub fn connections(&self) -> &Connections {
        &self.connections
    }

    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    pub fn checkpoints(&self) -> Vec<Checkpoint> {
        let checkpoint = |((&role, session), share): ((&Role, &Mutex<_>), &Arc<Share>)| {
            let session: &Option<Session> = &lock(session);
            Checkpoint {
                role: role.into(),
                instances: session.as_ref().map_or(0, |session| session.present.len() as u32),
                permits: share.permits(),
                denials: share.denials(),
                refusals: self.log.refusals(role),
                open_requests: session.as_ref().map_or(0, Session::open_count) as u64,
            }
        };
        self.sessions.iter().zip(self.shares.values()).map(checkpoint).collect()
    }

    pub fn policy_digest(&self) -> String {
        self.policy().digest()
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    fn policy(&self) -> RwLockReadGuard<'_, Policy> {
        self.policy.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn abandon(&self, mut open: Vec<OpenRequest>) {
        open.sort_by_key(|open| open.slot());
        let policy = self.policy();
        let mut step = self.history.step(&policy);
        for open in open {
            let response = event::indeterminate(open.request());
            step.settle(open, Some(response));
        }
        if let Some(touched) = step.conclude().filter(|touched| !touched.is_empty()) {
            self.log.push(self.connections.review(&policy, &mut step, Some(&touched)));
        }
    }

    /// Calls `then` once all that has been recorded is on disk, and what it forbids is closed.
    fn when_settled(&self, then: impl FnOnce(Result<(), String>) + Send + 'static) {
        let connections = Arc::clone(&self.connections);
        self.history.when_durable(move |durable| {
            connections.when_closed(|closed| then(durable.and(closed)))
        });
    }
}

impl Turn<'_> {
    fn decide(&mut self, asks: &[Ask]) -> Result<Vec<Answer>, String> {
        let subject = |ask: &Ask| match describe(ask, &self.decider.vocabulary.home, |word| {
            self.policy.spells_out(word)
        }) {
            Some(subject) if (1..=MAX_ID_BYTES).contains(&ask.id.len()) => Ok(subject),
            Some(_) => Err(format!("an ask needs an id of 1 to {MAX_ID_BYTES} bytes")),
            None => Err("an ask selects no action".to_string()),
        };
        let subjects = asks.iter().map(subject).collect::<Result<Vec<_>, _>>()?;
        let mut answers = Vec::with_capacity(asks.len());
        for (ask, subject) in asks.iter().zip(subjects) {
            let answer = self.answer(ask, subject, answers.len() + 1 == asks.len());
            let denied = !answer.verdict.permits();
            answers.push(answer);
            if denied {
                self.step.withdraw();
                break;
            }
        }
        Ok(answers)
    }

    fn answer(&mut self, ask: &Ask, subject: Subject, is_last: bool) -> Answer {
        let ruling = match self.session.seen(ask) {
            Seen::Before(verdict) => {
                self.is_repeat = true;
                return Answer { verdict, subject, ruling: None };
            }
            Seen::Clash => malformed("id"),
            Seen::Never => return self.answer_afresh(ask, subject, is_last),
        };
        let reason = "it gave one id to two asks";
        let is_logged = self.decider.log.refusal(self.role, Offence::Malformed, reason);
        Answer {
            verdict: ruling.verdict(&ask.id, &subject.resource),
            subject,
            ruling: is_logged.then_some(ruling),
        }
    }

    fn answer_afresh(&mut self, ask: &Ask, mut subject: Subject, is_last: bool) -> Answer {
        let (ruling, tool, lookup) = match self.admit(ask, &subject) {
            Ok((request, gate)) => {
                let lookup = matches!(request.exemption, Exemption::OnTheWay(_));
                let Judgement { ruling, values, tool } = self.rule(ask, &request, gate, is_last);
                if let Some(connection) = ask.connection.filter(|_| ruling.permits()) {
                    self.decider
                        .connections
                        .hold(connection, Permit { request, subject: subject.clone(), values });
                }
                (ruling, tool, lookup)
            }
            Err(refusal) => (refusal, None, false),
        };
        let mut verdict = ruling.verdict(&ask.id, &subject.resource);
        if let Some(tool) = tool {
            verdict.tool_action = (!ruling.permits()).then(|| clip(&tool.to_string()));
            verdict.uncatalogued =
                matches!(&ruling, Ruling::Enforced { gate, .. } if gate == CATALOG_GATE);
            if matches!(ruling, Ruling::Permitted(_) | Ruling::Forbidden(_)) {
                subject.attribute_to(&tool);
            }
        }
        let open = self.session.find_open(&ask.id).map(|open| open.request());
        verdict.awaits_outcome = open.is_some();
        if let Some(request) = open.filter(|request| request.action == Action::HttpRequest) {
            let request = event::request(request);
            verdict.awaits_usage =
                self.policy.clauses().iter().any(|clause| clause.needs_usage(&request));
        }
        verdict.ignores_body_bytes = self.role == Role::Egress && !self.policy.reads_body_bytes();
        self.session.remember(ask, &verdict);
        let quiet = match &ruling {
            // It is counted, but a flood of these must not rotate real decisions away.
            Ruling::Enforced { gate, reason } if gate == roles::GATE => {
                let reason = format!("'{}' {reason}", subject.resource);
                !self.decider.log.refusal(self.role, Offence::Role, &reason)
            }
            _ => (ask.intermediate && ruling.permits()) || (lookup && ruling == Ruling::Exempt),
        };
        Answer { verdict, subject, ruling: (!quiet).then_some(ruling) }
    }

    /// Everything that can refuse an ask before the policy sees it and an event is recorded.
    fn admit(&self, ask: &Ask, subject: &Subject) -> Result<(Request, Option<Gate>), Ruling> {
        let Decider { history, log, vocabulary, connections, .. } = self.decider;
        history.health().and_then(|()| log.health()).map_err(Ruling::Fault)?;
        roles::check(self.role, subject.action, ask)
            .map_err(|reason| Ruling::Enforced { gate: roles::GATE.into(), reason })?;
        match &ask.floor {
            Some(floor) if floor.gate.is_empty() => Err(malformed("floor")),
            Some(floor) if floor.before_policy => Err(enforced(floor)),
            // Nobody could be told to close it.
            _ if ask.connection.is_some()
                && !self.session.present.contains(instance_of(&ask.id)) =>
            {
                Err(Ruling::Fault("its id names no instance that is present".into()))
            }
            _ if !self.session.can_open() => {
                Err(Ruling::Fault("too many permitted requests have not ended yet".into()))
            }
            _ if ask.connection.is_some_and(|number| !connections.has_room_for(number)) => {
                Err(Ruling::Fault("too many connections are open".into()))
            }
            _ => {
                let request = Request::check(ask, subject.action, vocabulary).map_err(malformed)?;
                let call = called_tool(ask, vocabulary).map_err(malformed)?;
                let gate = call
                    .zip(self.tools.as_ref())
                    .and_then(|((call, tool), tools)| tools.gate(ask, call, tool, self.policy));
                Ok((request, gate))
            }
        }
    }

    /// A tool call's two actions are both judged before either's verdict is recorded. So neither
    /// spends a budget that the other then finds spent, and a refusal spends none.
    fn rule(
        &mut self,
        ask: &Ask,
        request: &Request,
        gate: Option<Gate>,
        is_last: bool,
    ) -> Judgement {
        let (mut ruling, values) = self.judge(ask, request);
        let (mut second, mut tool) = (None, None);
        if let Some(gate) = gate.filter(|_| ruling.permits()) {
            let own = match gate.request {
                Ok(request) => self.judge(ask, second.insert(request)).0,
                Err(refusal) => refusal,
            };
            if own != Ruling::NoMatch {
                (ruling, tool) = (own, Some(gate.tool));
            }
        }
        let floor = ask.floor.as_ref().filter(|_| ruling.permits());
        for request in std::iter::once(request).chain(&second) {
            if ruling.permits() && floor.is_none() {
                self.allow(ask, request, is_last);
            } else {
                self.step.deny(request);
                if floor.is_some() && request.floor_is_an_error() {
                    self.step.fail(request);
                }
            }
        }
        match floor {
            Some(floor) => Judgement { ruling: enforced(floor), values, tool: None },
            None => Judgement { ruling, values, tool },
        }
    }

    fn judge(&mut self, ask: &Ask, request: &Request) -> (Ruling, Values) {
        let Self { decider, policy, step, .. } = self;
        step.begin(request);
        let mut values = Values::new();
        let mut ruling = policy.judge(request, |index| {
            let value = step.holds(request, index)?;
            let kept = policy.clauses().get(index).filter(|_| ask.connection.is_some());
            values.extend(kept.map(|clause| (Arc::clone(clause.key()), value)));
            Ok(value)
        });
        if ruling == Ruling::NoMatch {
            let exempt = match &request.exemption {
                Exemption::None => false,
                Exemption::Always => true,
                Exemption::OnTheWay(folder) => {
                    policy.permits_below(folder, &decider.vocabulary.home)
                }
            };
            if exempt {
                ruling = Ruling::Exempt;
            }
        }
        (ruling, values)
    }

    fn allow(&mut self, ask: &Ask, request: &Request, is_last: bool) {
        // A name is checked before a socket is opened, and again for each later request. Only the
        // socket spends a budget.
        if !(request.action == Action::NetConnect && ask.intermediate) {
            self.step.allow(request, is_last);
        }
        let open = if ask.no_outcome { None } else { self.step.await_outcome(request) };
        open.into_iter().for_each(|open| self.session.open(open));
    }

    fn settle(&mut self, outcome: &Outcome) -> Result<(), String> {
        let Some(open) = self.session.find_open(&outcome.id) else {
            // It is a repeat, or no rule can match it.
            if self.session.recently_permitted(&outcome.id) {
                self.is_repeat = true;
                return Ok(());
            }
            return Err("an outcome names no request that this role was permitted".into());
        };
        // A bad outcome leaves the request open.
        event::ending(open.request(), outcome)?;
        for open in self.session.close(&outcome.id) {
            let ending = event::ending(open.request(), outcome)?;
            self.step.settle(open, ending);
        }
        Ok(())
    }

    fn finish(mut self, then: impl FnOnce(Result<(), String>) + Send + 'static) {
        let touched = self.step.conclude();
        if let Some(touched) = touched.as_ref().filter(|touched| !touched.is_empty()) {
            let Decider { connections, log, .. } = self.decider;
            log.push(connections.review(self.policy, &mut self.step, Some(touched)));
        }
        // No wait holds history's lock.
        drop(self.step);
        if touched.is_some() || self.is_repeat {
            self.decider.when_settled(then)
        } else {
            then(Ok(()))
        }
    }
}

/// Logs the answers and makes the reply. If they are not durable, or cannot be logged, the
/// operation is denied at its first step instead.
fn publish(
    role: Role,
    mut answers: Vec<Answer>,
    durable: Result<(), String>,
    log: &Log,
) -> reply::Body {
    if let Err(cause) = durable.and_then(|()| log.health()) {
        answers.truncate(1);
        if let Some(first) = answers.first_mut() {
            let ruling = Ruling::Fault(cause);
            first.verdict = ruling.verdict(&first.verdict.id, &first.subject.resource);
            first.ruling = Some(ruling);
        }
    }
    let mut verdicts = Vec::with_capacity(answers.len());
    let mut records = Vec::new();
    for Answer { verdict, subject, ruling } in answers {
        verdicts.push(verdict);
        records.extend(ruling.map(|ruling| Record::Decision { subject, ruling }));
    }
    log.push_for(role, records);
    reply::Body::Verdicts(Verdicts { verdicts })
}

fn enforced(floor: &Floor) -> Ruling {
    Ruling::Enforced { gate: clip(&floor.gate), reason: clip(&floor.reason) }
}

fn malformed(field: &str) -> Ruling {
    Ruling::Fault(format!("its {field} is not valid"))
}
