//! Serves one request from a checkpoint. Each of its asks is checked, decided and recorded in a
//! single transaction on history.

use bulkhead_audit_log::allow_command;
use bulkhead_bus::proto::{Ask, Outcome, Role, Verdict, Verdicts, reply};
use bulkhead_policy::action::Action;
use bulkhead_policy::decision::{Decision, Hold, Waiver};
use bulkhead_policy::evaluation::{Disposition, Evaluation, enforced, is_respelled, to_approve};
use bulkhead_policy::event;
use bulkhead_policy::history::Transaction;
use bulkhead_policy::journal::{self, Entry, JournaledAsk, Series};
use bulkhead_policy::policy::Policy;
use bulkhead_policy::record::Record;
use bulkhead_policy::request::{Exemption, InvalidField, MAX_ID_BYTES, Request, describe};
use bulkhead_policy::subject::{ContentSignals, Details, Subject, clip};
use bulkhead_policy::tool_call::{CallError, ToolCall};

use super::Decider;
use super::admission::NotAdmitted;
use super::error::{Fault, RequestError};
use crate::approvals::earlier;
use crate::audit::{Log, ViolationKind};
use crate::connections::Permit;
use crate::session::{Seen, Session};
use crate::tools::Tools;
use crate::{masking, roles};

/// The answer to one ask, before it is known to be durable.
pub(super) struct PendingVerdict {
    verdict: Verdict,
    subject: Subject,
    /// What to log, if anything.
    decision: Option<Decision>,
}

/// The state of one request while it is served.
pub(super) struct RequestContext<'a> {
    pub decider: &'a Decider,
    pub policy: &'a Policy,
    pub role: Role,
    pub tools: Option<&'a mut Tools>,
    pub session: &'a mut Session,
    pub transaction: Transaction<'a>,
    /// The reply rests on an earlier one, which may still be waiting for the disk.
    pub is_repeat: bool,
    /// The asks to write to the journal.
    pub journaled: Vec<JournaledAsk>,
    /// What the journal and the log get of the outcomes.
    pub outcome_records: Vec<Record>,
}

impl RequestContext<'_> {
    pub fn decide(&mut self, asks: &[Ask]) -> Result<Vec<PendingVerdict>, RequestError> {
        let subject = |ask: &Ask| match self.describe(ask) {
            Some(subject) if (1..=MAX_ID_BYTES).contains(&ask.id.len()) => Ok(subject),
            Some(_) => Err(RequestError::BadId),
            None => Err(RequestError::NoAction),
        };
        let subjects = asks.iter().map(subject).collect::<Result<Vec<_>, _>>()?;
        let mut completed = Vec::with_capacity(asks.len());
        for (ask, subject) in asks.iter().zip(subjects) {
            let whole = self.enrich(ask, &subject);
            match whole.and_then(|whole| self.reserve(ask, whole, &subject)) {
                Ok(whole) => completed.push((ask, whole, subject)),
                Err(verdict) => {
                    let id = asks.first().map(|first| first.id.clone()).unwrap_or_default();
                    return Ok(vec![PendingVerdict {
                        verdict: Verdict { id, ..verdict },
                        subject,
                        decision: None,
                    }]);
                }
            }
        }
        let mut answers = Vec::with_capacity(asks.len());
        for (ask, whole, subject) in completed {
            let later = asks.get(answers.len() + 1..).unwrap_or_default();
            let mut answer = self.answer(ask, &whole, subject, later);
            if !answer.verdict.goes_on() {
                if let Some(last) = later.last().and_then(|last| self.describe(last)) {
                    answer.subject.join_rename(&last);
                }
                answers.push(answer);
                self.transaction.withdraw();
                return Ok(answers);
            }
            answers.push(answer);
        }
        if !self.is_repeat {
            self.decider.approvals.spend(asks);
        }
        Ok(answers)
    }

    fn describe(&self, ask: &Ask) -> Option<Subject> {
        let mut subject =
            describe(ask, &self.decider.vocabulary.home, |word| self.policy.has_literal(word))?;
        if self.policy.reads_findings() {
            masking::subject(&mut subject);
        }
        Some(subject)
    }

    /// `whole` is the ask with the findings, scores and estimate that the decider has added.
    /// `later` are the operation's further steps.
    fn answer(
        &mut self,
        ask: &Ask,
        whole: &Ask,
        subject: Subject,
        later: &[Ask],
    ) -> PendingVerdict {
        let decision = match self.session.seen(ask) {
            Seen::Before(verdict) => {
                self.is_repeat = true;
                return PendingVerdict { verdict, subject, decision: None };
            }
            Seen::Clash => Decision::fault(InvalidField("id")),
            Seen::Never => {
                let answer = self.answer_new(whole, subject, later);
                self.session.remember(ask, &answer.verdict);
                return answer;
            }
        };
        let reason = "it gave one id to two asks";
        let is_logged = self.decider.log.violation(self.role, ViolationKind::Malformed, reason);
        PendingVerdict {
            verdict: decision.verdict(&ask.id, &subject.resource),
            subject,
            decision: is_logged.then_some(decision),
        }
    }

    fn answer_new(&mut self, ask: &Ask, subject: Subject, later: &[Ask]) -> PendingVerdict {
        let refusal = match self.admit(ask, &subject) {
            Ok((request, call)) => return self.answer_admitted(ask, subject, request, call, later),
            Err(refusal) => refusal,
        };
        let mut is_logged = true;
        let mut kept = None;
        let decision = match refusal {
            NotAdmitted::Fault(fault) => Decision::fault(fault),
            NotAdmitted::HardDeny(hard_deny) => {
                kept = Some(journal::as_logged(ask, self.policy));
                enforced(hard_deny)
            }
            // A role violation is counted, but a flood of them must not rotate real decisions out
            // of the log.
            NotAdmitted::Role(error) => {
                let reason = error.to_string();
                let violation = format!("'{}' {reason}", subject.resource);
                is_logged = self.decider.log.violation(self.role, ViolationKind::Role, &violation);
                Decision::Enforced { gate: roles::GATE.into(), reason }
            }
        };
        let verdict = self.verdict(ask, &subject, &decision);
        if let Some(kept) = kept {
            self.journal(kept, &decision, &verdict);
        }
        PendingVerdict { verdict, subject, decision: is_logged.then_some(decision) }
    }

    fn answer_admitted(
        &mut self,
        ask: &Ask,
        mut subject: Subject,
        request: Request,
        call: Option<ToolCall>,
        later: &[Ask],
    ) -> PendingVerdict {
        let findings = ask.findings.as_ref().map(|it| it.kinds.clone()).unwrap_or_default();
        if !findings.is_empty() || !ask.scores.is_empty() {
            subject.signals = Some(ContentSignals { findings, scores: ask.scores.clone() }.into());
        }
        let is_unlisted = matches!(call, Some(ToolCall { request: Err(CallError::Unlisted), .. }));
        let evaluation = self.evaluate(ask, &subject, &request, call, later);
        let kept = journal::without_secrets(ask, &evaluation, self.policy);
        let Evaluation { decision, values, tool, .. } = evaluation;
        let is_lookup = matches!(request.exemption, Exemption::OnTheWay(_));
        let is_under_mask = self.policy.is_under_mask(&request);
        if decision.permits()
            && let Some(connection) = ask.connection
        {
            let permit = Permit {
                request,
                subject: subject.clone(),
                values,
                waived: decision.rules().to_vec(),
                is_scanned: ask.findings.is_some(),
            };
            self.decider.connections.hold(connection, permit);
        }
        let mut verdict = self.verdict(ask, &subject, &decision);
        verdict.under_mask = is_under_mask;
        if let Some(tool) = tool {
            verdict.tool_action = (!decision.permits()).then(|| clip(&tool.to_string()));
            verdict.uncatalogued = is_unlisted;
            if !decision.rules().is_empty() {
                subject.attribute_to(&tool);
            }
        }
        self.journal(kept, &decision, &verdict);
        // A permit that a later ask stands for is not logged, and nor is a folder on the way to a path.
        let is_quiet =
            (ask.intermediate && decision.permits()) || (is_lookup && decision == Decision::Exempt);
        PendingVerdict { verdict, subject, decision: (!is_quiet).then_some(decision) }
    }

    /// Makes the verdict, which also tells the checkpoint what to report when the operation ends.
    fn verdict(&self, ask: &Ask, subject: &Subject, decision: &Decision) -> Verdict {
        let mut verdict = decision.verdict(&ask.id, &subject.resource);
        if let Some(lack) = decision.lack().filter(|_| self.decider.siblings.is_some()) {
            let method = if let Details::Network { method, .. } = &subject.details {
                method.as_deref()
            } else {
                None
            };
            let command = allow_command(lack, subject.action.name(), &subject.resource, method);
            verdict.denial.extend(
                command.map(|it| format!(" To allow it, the user can run `{it}` outside the box.")),
            );
        }
        let open = self.session.find_open(&ask.id).map(|open| open.request());
        // A shadow run asks for outcomes, since a rule that is written later may need them.
        let is_learned_from = self.policy.is_shadow_run() && decision.permits() && !ask.no_outcome;
        let is_http = subject.action == Action::HttpRequest;
        verdict.awaits_outcome =
            open.is_some() || is_learned_from && (is_http || subject.action.is_process());
        if let Some(request) = open.filter(|request| request.action == Action::HttpRequest) {
            let request = event::request(request);
            verdict.awaits_usage =
                self.policy.clauses().iter().any(|clause| clause.needs_usage(&request));
        }
        verdict.reads_model = is_http && self.policy.reads_model();
        verdict.ignores_body_bytes = self.role == Role::Egress && !self.policy.reads_body_bytes();
        verdict
    }

    fn journal(&mut self, mut kept: Ask, decision: &Decision, verdict: &Verdict) {
        if self.policy.reads_findings() {
            masking::ask(&mut kept);
        }
        self.journaled.push(JournaledAsk::new(kept, decision, verdict.awaits_outcome));
    }

    /// Evaluates the ask, applies the operator's approvals, and records the verdict in history.
    fn evaluate<'a>(
        &mut self,
        ask: &'a Ask,
        subject: &Subject,
        request: &'a Request,
        call: Option<ToolCall>,
        later: &[Ask],
    ) -> Evaluation<'a> {
        let Decider { vocabulary, approvals, .. } = self.decider;
        let home = &vocabulary.home;
        let mut evaluation =
            Evaluation::open(self.policy, home, &mut self.transaction, ask, request, call);
        if let Decision::Held { rules, is_exempt, .. } = evaluation.decision {
            let asked = to_approve(ask, later);
            let real_subject = is_respelled(ask).then(|| self.describe(asked)).flatten();
            let subject = real_subject.as_ref().unwrap_or(subject);
            let earlier = || earlier(self.policy, &mut self.transaction, &rules);
            evaluation.decision =
                match approvals.consider(self.role, asked, subject, &rules, earlier) {
                    None => Decision::Waived { rules, is_exempt, by: Waiver::Approval },
                    Some(Hold::Unapproved) if rules.iter().any(|it| it.is_no_permit()) => {
                        Decision::NoMatch
                    }
                    Some(state) => Decision::Held { rules, is_exempt, state },
                };
        }
        let open = evaluation.record(
            &mut self.transaction,
            Disposition::of(&evaluation.decision),
            later.is_empty(),
        );
        open.into_iter().for_each(|open| self.session.open(open));
        evaluation
    }

    pub fn settle(&mut self, outcome: &Outcome) -> Result<(), RequestError> {
        if outcome.only_usage {
            if self.role != Role::Egress {
                return Err(RequestError::UsageFromOtherRole);
            }
            self.outcome_records.extend(Record::tokens(outcome));
            return Ok(());
        }
        let journaled = |series| Record::Journal(series, Entry::Outcome(outcome.clone()));
        let Some(open) = self.session.find_open(&outcome.id) else {
            // A long command can end after the session has forgotten its verdict.
            if self.policy.is_shadow_run() && outcome.id.len() <= MAX_ID_BYTES {
                self.outcome_records.push(journaled(Series::Main));
                self.is_repeat = true;
                return Ok(());
            }
            // The outcome is a repeat, or no rule can match it.
            if self.session.recently_permitted(&outcome.id) {
                self.is_repeat = true;
                return Ok(());
            }
            return Err(RequestError::UnknownOutcome);
        };
        // A bad outcome leaves the request open.
        event::ending(open.request(), outcome)?;
        let action = open.request().action;
        let series = if action == Action::FsRead { Series::WatchedReads } else { Series::Main };
        self.outcome_records.push(journaled(series));
        if action == Action::HttpRequest {
            self.outcome_records.extend(Record::tokens(outcome));
        }
        for open in self.session.close(&outcome.id) {
            let ending = event::ending(open.request(), outcome)?;
            self.transaction.settle(open, ending);
        }
        Ok(())
    }

    pub fn finish(mut self, then: impl FnOnce(Result<(), Fault>) + Send + 'static) {
        let touched = self.transaction.conclude();
        let reached = touched.as_ref().filter(|touched| !touched.is_empty());
        if let Some(touched) = reached {
            let Decider { connections, log, .. } = self.decider;
            log.push(connections.review(self.policy, &mut self.transaction, Some(touched)));
        }
        // The entries are queued while history's lock is held, so that the journal has history's
        // order.
        let mut records = self.outcome_records;
        if !self.journaled.is_empty() {
            let series = Series::of(&self.journaled, reached.is_some());
            records.push(Record::Journal(series, Entry::Operation(self.journaled)));
        }
        self.decider.log.push_for(self.role, records);
        // History's lock is released before any wait.
        drop(self.transaction);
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
    mut answers: Vec<PendingVerdict>,
    durable: Result<(), Fault>,
    log: &Log,
) -> reply::Body {
    if let Err(cause) = durable.and_then(|()| log.health().map_err(Fault::Log)) {
        answers.truncate(1);
        if let Some(first) = answers.first_mut() {
            let decision = Decision::fault(cause);
            first.verdict = decision.verdict(&first.verdict.id, &first.subject.resource);
            first.decision = Some(decision);
        }
    }
    let mut verdicts = Vec::with_capacity(answers.len());
    let mut records = Vec::new();
    for PendingVerdict { verdict, subject, decision } in answers {
        verdicts.push(verdict);
        records.extend(decision.map(|decision| Record::Decision { subject, decision }));
    }
    log.push_for(role, records);
    reply::Body::Verdicts(Verdicts { verdicts })
}
