//! One request's turn: each ask is checked, decided and recorded in a single step of history.

use bulkhead_checkpoint::proto::{Ask, Outcome, Role, Verdict, Verdicts, reply};

use super::Decider;
use crate::action::{Action, Tool};
use crate::connections::{Permit, Values};
use crate::hearing::{Fate, Hearing, enforced, is_respelled, to_approve};
use crate::history::{Step, event};
use crate::journal::{self, Entry, Heard};
use crate::policy::Policy;
use crate::request::{Exemption, MAX_ID_BYTES, Request, called_tool, describe};
use crate::ruling::{Ruling, Waiver};
use crate::session::{Seen, Session, instance_of};
use crate::telemetry::{Log, Offence, Record, Signals, Subject, clip};
use crate::tools::{CATALOG_GATE, Gate, Tools};
use crate::{masking, roles};

/// The answer to one ask, before it is known to be durable.
pub(super) struct Answer {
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
    /// The ask, as the journal may keep it.
    kept: Ask,
}

/// One request's progress.
pub(super) struct Turn<'a> {
    pub decider: &'a Decider,
    pub policy: &'a Policy,
    pub role: Role,
    pub tools: Option<&'a mut Tools>,
    pub session: &'a mut Session,
    pub step: Step<'a>,
    /// The reply rests on an earlier one, which may still be waiting for the disk.
    pub is_repeat: bool,
    /// For the journal.
    pub heard: Vec<Heard>,
    pub outcomes: Vec<Outcome>,
}

impl Turn<'_> {
    pub fn decide(&mut self, asks: &[Ask]) -> Result<Vec<Answer>, String> {
        let subject = |ask: &Ask| match self.describe(ask) {
            Some(subject) if (1..=MAX_ID_BYTES).contains(&ask.id.len()) => Ok(subject),
            Some(_) => Err(format!("an ask needs an id of 1 to {MAX_ID_BYTES} bytes")),
            None => Err("an ask selects no action".to_string()),
        };
        let subjects = asks.iter().map(subject).collect::<Result<Vec<_>, _>>()?;
        let mut completed = Vec::with_capacity(asks.len());
        for (ask, subject) in asks.iter().zip(subjects) {
            let whole = self.complete(ask, &subject);
            match whole.and_then(|whole| self.reserve(ask, whole, &subject)) {
                Ok(whole) => completed.push((ask, whole, subject)),
                Err(verdict) => {
                    let id = asks.first().map(|first| first.id.clone()).unwrap_or_default();
                    return Ok(vec![Answer {
                        verdict: Verdict { id, ..verdict },
                        subject,
                        ruling: None,
                    }]);
                }
            }
        }
        let mut answers = Vec::with_capacity(asks.len());
        for (ask, whole, subject) in completed {
            let later = asks.get(answers.len() + 1..).unwrap_or_default();
            let answer = self.answer(ask, &whole, subject, later);
            let denied = !answer.verdict.permits();
            answers.push(answer);
            if denied {
                self.step.withdraw();
                return Ok(answers);
            }
        }
        if !self.is_repeat {
            self.decider.approvals.spend(asks);
        }
        Ok(answers)
    }

    fn describe(&self, ask: &Ask) -> Option<Subject> {
        let mut subject =
            describe(ask, &self.decider.vocabulary.home, |word| self.policy.spells_out(word))?;
        if self.policy.reads_findings() {
            masking::subject(&mut subject);
        }
        Some(subject)
    }

    /// `whole` is the ask with what the decider has found out. `later` are the operation's further steps.
    fn answer(&mut self, ask: &Ask, whole: &Ask, subject: Subject, later: &[Ask]) -> Answer {
        let ruling = match self.session.seen(ask) {
            Seen::Before(verdict) => {
                self.is_repeat = true;
                return Answer { verdict, subject, ruling: None };
            }
            Seen::Clash => malformed("id"),
            Seen::Never => {
                let answer = self.answer_afresh(whole, subject, later);
                self.session.remember(ask, &answer.verdict);
                return answer;
            }
        };
        let reason = "it gave one id to two asks";
        let is_logged = self.decider.log.refusal(self.role, Offence::Malformed, reason);
        Answer {
            verdict: ruling.verdict(&ask.id, &subject.resource),
            subject,
            ruling: is_logged.then_some(ruling),
        }
    }

    fn answer_afresh(&mut self, ask: &Ask, mut subject: Subject, later: &[Ask]) -> Answer {
        let (ruling, tool, lookup, mut kept) = match self.admit(ask, &subject) {
            Ok((request, gate)) => {
                let findings = ask.findings.as_ref().map(|it| it.kinds.clone()).unwrap_or_default();
                let has_signals = !findings.is_empty() || !ask.scores.is_empty();
                subject.signals =
                    has_signals.then(|| Signals { findings, scores: ask.scores.clone() }.into());
                let lookup = matches!(request.exemption, Exemption::OnTheWay(_));
                let Judgement { ruling, values, tool, kept } =
                    self.rule(ask, &subject, &request, gate, later);
                if let Some(connection) = ask.connection.filter(|_| ruling.permits()) {
                    let (subject, waived) = (subject.clone(), ruling.rules().to_vec());
                    self.decider.connections.hold(
                        connection,
                        Permit {
                            request,
                            subject,
                            values,
                            waived,
                            is_scanned: ask.findings.is_some(),
                        },
                    );
                }
                (ruling, tool, lookup, Some(kept))
            }
            Err(refusal) => {
                let is_floor = ask.floor.as_ref().is_some_and(|floor| enforced(floor) == refusal);
                (refusal, None, false, is_floor.then(|| journal::bare(ask, self.policy)))
            }
        };
        let mut verdict = ruling.verdict(&ask.id, &subject.resource);
        if let Some(tool) = tool {
            verdict.tool_action = (!ruling.permits()).then(|| clip(&tool.to_string()));
            verdict.uncatalogued =
                matches!(&ruling, Ruling::Enforced { gate, .. } if gate == CATALOG_GATE);
            if !ruling.rules().is_empty() {
                subject.attribute_to(&tool);
            }
        }
        let open = self.session.find_open(&ask.id).map(|open| open.request());
        // A rule that is written later may be about how these have ended.
        let is_studied = self.policy.is_shadow_run() && ruling.permits() && !ask.no_outcome;
        let is_http = subject.action == Action::HttpRequest;
        verdict.awaits_outcome =
            open.is_some() || is_studied && (is_http || subject.action.is_process());
        if let Some(request) = open.filter(|request| request.action == Action::HttpRequest) {
            let request = event::request(request);
            verdict.awaits_usage =
                self.policy.clauses().iter().any(|clause| clause.needs_usage(&request));
        }
        verdict.ignores_body_bytes = self.role == Role::Egress && !self.policy.reads_body_bytes();
        kept.iter_mut().filter(|_| self.policy.reads_findings()).for_each(masking::ask);
        self.heard.extend(kept.map(|ask| Heard::new(ask, &ruling, verdict.awaits_outcome)));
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
    pub fn admit(&self, ask: &Ask, subject: &Subject) -> Result<(Request, Option<Gate>), Ruling> {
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
                let mut request =
                    Request::check(ask, subject.action, vocabulary).map_err(malformed)?;
                self.policy.label_git_objects(&mut request);
                let call = called_tool(ask, vocabulary).map_err(malformed)?;
                let gate = call
                    .zip(self.tools.as_ref())
                    .and_then(|((call, tool), tools)| tools.gate(ask, call, tool, self.policy));
                Ok((request, gate))
            }
        }
    }

    fn rule(
        &mut self,
        ask: &Ask,
        subject: &Subject,
        request: &Request,
        gate: Option<Gate>,
        later: &[Ask],
    ) -> Judgement {
        let Decider { vocabulary, approvals, .. } = self.decider;
        let mut hearing =
            Hearing::open(self.policy, &vocabulary.home, &mut self.step, ask, request, gate);
        if let Ruling::Held { rules, is_exempt, .. } = hearing.ruling {
            let asked = to_approve(ask, later);
            let real_subject = is_respelled(ask).then(|| self.describe(asked)).flatten();
            let subject = real_subject.as_ref().unwrap_or(subject);
            hearing.ruling = match approvals.consider(self.role, asked, subject, &rules) {
                None => Ruling::Waived { rules, is_exempt, by: Waiver::Approval },
                Some(state) => Ruling::Held { rules, is_exempt, state },
            };
        }
        let open = hearing.record(&mut self.step, Fate::of(&hearing.ruling), later.is_empty());
        open.into_iter().for_each(|open| self.session.open(open));
        let kept = journal::discreet(ask, &hearing, self.policy);
        let Hearing { ruling, values, tool, .. } = hearing;
        Judgement { ruling, values, tool, kept }
    }

    pub fn settle(&mut self, outcome: &Outcome) -> Result<(), String> {
        let Some(open) = self.session.find_open(&outcome.id) else {
            // A long command outlasts the memory of its verdict.
            if self.policy.is_shadow_run() && outcome.id.len() <= MAX_ID_BYTES {
                self.outcomes.push(outcome.clone());
                self.is_repeat = true;
                return Ok(());
            }
            // It is a repeat, or no rule can match it.
            if self.session.recently_permitted(&outcome.id) {
                self.is_repeat = true;
                return Ok(());
            }
            return Err("an outcome names no request that this role was permitted".into());
        };
        // A bad outcome leaves the request open.
        event::ending(open.request(), outcome)?;
        self.outcomes.push(outcome.clone());
        for open in self.session.close(&outcome.id) {
            let ending = event::ending(open.request(), outcome)?;
            self.step.settle(open, ending);
        }
        Ok(())
    }

    pub fn finish(mut self, then: impl FnOnce(Result<(), String>) + Send + 'static) {
        let touched = self.step.conclude();
        if let Some(touched) = touched.as_ref().filter(|touched| !touched.is_empty()) {
            let Decider { connections, log, .. } = self.decider;
            log.push(connections.review(self.policy, &mut self.step, Some(touched)));
        }
        // While history's lock is held, so that the journal has its order.
        let turn = (!self.heard.is_empty()).then_some(Entry::Turn(self.heard));
        let entries = self.outcomes.into_iter().map(Entry::Outcome).chain(turn);
        self.decider.log.push_for(self.role, entries.map(Record::Journal).collect());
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
pub(super) fn publish(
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

fn malformed(field: &str) -> Ruling {
    Ruling::Fault(format!("its {field} is not valid"))
}
