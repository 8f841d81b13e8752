//! Answers one request from the bus: check, decide and record, make durable, log, reply.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bulkhead_bus::proto::{Ask, Floor, Outcome, Recorded, Role, Verdict, Verdicts, reply, request};

use crate::history::{History, event};
use crate::home::Home;
use crate::policy::Policy;
use crate::request::{Exemption, MAX_ID_BYTES, Request, describe};
use crate::ruling::Ruling;
use crate::session::{Seen, Session};
use crate::telemetry::{Log, Record, Subject, clip};
use crate::{lock, roles};

pub struct Decider {
    policy: Policy,
    home: Home,
    history: History,
    log: Arc<Log>,
    /// `None` once the box has stopped.
    sessions: BTreeMap<Role, Mutex<Option<Session>>>,
}

/// The answer to one ask, before it is known to be durable.
struct Answer {
    verdict: Verdict,
    subject: Subject,
    /// What to log, if anything.
    ruling: Option<Ruling>,
}

/// One request's progress.
struct Turn<'a> {
    decider: &'a Decider,
    role: Role,
    session: &'a mut Session,
    /// The reply rests on history, so it waits for whatever is not yet on disk.
    used_history: bool,
}

impl Decider {
    pub fn new(
        policy: Policy,
        home: Home,
        history: History,
        log: Arc<Log>,
        roles: impl IntoIterator<Item = Role>,
    ) -> Self {
        let session = |role| (role, Mutex::new(Some(Session::default())));
        Self { policy, home, history, log, sessions: roles.into_iter().map(session).collect() }
    }

    /// Calls `respond` once: at once, or from another thread when the disk has been synced. So a
    /// request that needs no history never waits behind one that does.
    pub fn serve(
        &self,
        role: Role,
        body: request::Body,
        respond: impl FnOnce(reply::Body) + Send + 'static,
    ) {
        let mut session = self.sessions.get(&role).map(lock);
        let Some(session) = session.as_mut().and_then(|session| session.as_mut()) else {
            return respond(reply::Body::Refused("the box has stopped".into()));
        };
        let mut turn = Turn { decider: self, role, session, used_history: false };
        match body {
            request::Body::Decide(decide) => match turn.decide(&decide.asks) {
                Ok(answers) => {
                    let log = Arc::clone(&self.log);
                    turn.finish(move |durable| respond(publish(answers, durable, &log)));
                }
                Err(reason) => respond(reply::Body::Refused(reason)),
            },
            request::Body::Report(report) => {
                // One bad outcome does not keep the others from history.
                let settled = report.outcomes.iter().map(|outcome| turn.settle(outcome));
                let settled = settled.collect::<Vec<_>>().into_iter().collect::<Result<(), _>>();
                turn.used_history = true;
                turn.finish(move |durable| match durable.and(settled) {
                    Ok(()) => respond(reply::Body::Recorded(Recorded {})),
                    Err(reason) => respond(reply::Body::Refused(reason)),
                });
            }
        }
    }

    /// Refuses all later requests, gives the open ones an indeterminate response, and returns when
    /// every reply has been sent.
    pub fn stop(&self) -> Result<(), String> {
        let sessions = self.sessions.values().filter_map(|session| lock(session).take());
        let open: Vec<_> = sessions.flat_map(Session::into_open).collect();
        self.history.close(open)
    }

    #[cfg(test)]
    pub fn history(&self) -> &History {
        &self.history
    }
}

impl Turn<'_> {
    fn decide(&mut self, asks: &[Ask]) -> Result<Vec<Answer>, String> {
        let subject = |ask: &Ask| match describe(ask, &self.decider.home) {
            Some(subject) if (1..=MAX_ID_BYTES).contains(&ask.id.len()) => Ok(subject),
            Some(_) => Err(format!("an ask needs an id of 1 to {MAX_ID_BYTES} bytes")),
            None => Err("an ask selects no action".to_string()),
        };
        let subjects = asks.iter().map(subject).collect::<Result<Vec<_>, _>>()?;
        let mut answers = Vec::with_capacity(asks.len());
        for (ask, subject) in asks.iter().zip(subjects) {
            let answer = self.answer(ask, subject);
            let denied = !answer.verdict.permits();
            answers.push(answer);
            if denied {
                break;
            }
        }
        Ok(answers)
    }

    fn answer(&mut self, ask: &Ask, subject: Subject) -> Answer {
        let ruling = match self.session.seen(ask) {
            Seen::Before(verdict) => {
                // The first answer may still be waiting for the disk.
                self.used_history = true;
                return Answer { verdict, subject, ruling: None };
            }
            Seen::Clash => malformed("id"),
            Seen::Never => return self.answer_afresh(ask, subject),
        };
        Answer {
            verdict: ruling.verdict(&ask.id, &subject.resource),
            subject,
            ruling: Some(ruling),
        }
    }

    fn answer_afresh(&mut self, ask: &Ask, subject: Subject) -> Answer {
        let (ruling, lookup) = match self.admit(ask, &subject) {
            Ok(request) => {
                let lookup = matches!(request.exemption, Exemption::OnTheWay(_));
                (self.rule(ask, request), lookup)
            }
            Err(refusal) => (refusal, false),
        };
        let mut verdict = ruling.verdict(&ask.id, &subject.resource);
        verdict.awaits_outcome = self.session.find_open(&ask.id).is_some();
        self.session.remember(ask, &verdict);
        let quiet = (ask.intermediate && ruling.permits()) || (lookup && ruling == Ruling::Exempt);
        Answer { verdict, subject, ruling: (!quiet).then_some(ruling) }
    }

    /// Everything that can refuse an ask before the policy sees it and an event is recorded.
    fn admit(&self, ask: &Ask, subject: &Subject) -> Result<Request, Ruling> {
        let Decider { history, log, home, .. } = self.decider;
        history.health().and_then(|()| log.health()).map_err(Ruling::Fault)?;
        roles::check(self.role, subject.action, ask)
            .map_err(|reason| Ruling::Enforced { gate: "role".into(), reason })?;
        match &ask.floor {
            Some(floor) if floor.gate.is_empty() => Err(malformed("floor")),
            Some(floor) if floor.before_policy => Err(enforced(floor)),
            _ if !self.session.can_open() => {
                Err(Ruling::Fault("too many permitted requests have not ended yet".into()))
            }
            _ => Request::check(ask, subject.action, home).map_err(malformed),
        }
    }

    fn rule(&mut self, ask: &Ask, request: Request) -> Ruling {
        let Decider { policy, history, home, .. } = self.decider;
        let mut step = history.begin(&request);
        let mut ruling = policy.judge(&request, |clause| step.holds(clause));
        if ruling == Ruling::NoMatch {
            let exempt = match &request.exemption {
                Exemption::None => false,
                Exemption::Always => true,
                Exemption::OnTheWay(folder) => policy.permits_below(folder, home),
            };
            if exempt {
                ruling = Ruling::Exempt;
            }
        }
        if ruling.permits() {
            if let Some(floor) = &ask.floor {
                if request.floor_is_an_error() {
                    step.fail();
                }
                ruling = enforced(floor);
            } else if !ask.no_outcome
                && let Some(open) = step.await_outcome()
            {
                self.session.open(open);
            }
        }
        self.used_history |= step.used_history();
        ruling
    }

    fn settle(&mut self, outcome: &Outcome) -> Result<(), String> {
        let Some(open) = self.session.find_open(&outcome.id) else {
            // It is a repeat, or no rule can match it.
            if self.session.recently_permitted(&outcome.id) {
                return Ok(());
            }
            return Err("an outcome names no request that this role was permitted".into());
        };
        let ending = event::ending(open.request(), outcome)?;
        if let Some(open) = self.session.close(&outcome.id) {
            self.decider.history.settle(open, ending);
        }
        Ok(())
    }

    fn finish(self, then: impl FnOnce(Result<(), String>) + Send + 'static) {
        if self.used_history { self.decider.history.when_durable(then) } else { then(Ok(())) }
    }
}

/// Logs the answers and makes the reply. If they are not durable, or cannot be logged, the
/// operation is denied at its first step instead.
fn publish(mut answers: Vec<Answer>, durable: Result<(), String>, log: &Log) -> reply::Body {
    if let Err(cause) = durable.and_then(|()| log.wait_for_room()) {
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
    log.push(records);
    reply::Body::Verdicts(Verdicts { verdicts })
}

fn enforced(floor: &Floor) -> Ruling {
    Ruling::Enforced { gate: clip(&floor.gate), reason: clip(&floor.reason) }
}

fn malformed(field: &str) -> Ruling {
    Ruling::Fault(format!("its {field} is not valid"))
}
