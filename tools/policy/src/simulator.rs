//! Decides as a box would, with no sandbox, no disk and a clock that is set by hand.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use bulkhead_policy::decision::{Decision, Diversion, Waiver};
use bulkhead_policy::evaluation::{Disposition, Evaluation, enforced};
use bulkhead_policy::event;
use bulkhead_policy::history::{OpenRequest, Store, Transaction};
use bulkhead_policy::policy::Policy;
use bulkhead_policy::request::{Request, called_tool, describe};
use bulkhead_policy::subject::Subject;
use bulkhead_policy::tool_call::ToolCall;
use bulkhead_policy::vocabulary::Vocabulary;
use bulkhead_policy_schema::{Definitions, read_definitions};
use bulkhead_proto::v1::{Ask, Outcome};
use dogwood_language::Event;

use crate::evidence::{self, Evidence};
use crate::memory_history::MemoryHistory;
use crate::{Result, words};

pub struct Simulator {
    pub policy: Policy,
    pub vocabulary: Vocabulary,
    history: MemoryHistory,
    catalogs: BTreeMap<String, Definitions>,
    open: HashMap<String, Vec<OpenRequest>>,
}

/// One step of an operation, evaluated and not yet recorded.
pub struct Simulated<'a, 'b> {
    pub index: usize,
    pub ask: &'a Ask,
    pub subject: &'a Subject,
    pub decision: &'a Decision,
    /// `None` if it was refused before the policy was asked.
    pub evaluation: Option<&'a Evaluation<'a>>,
    pub transaction: &'a mut Transaction<'b>,
    pub policy: &'a Policy,
    pub vocabulary: &'a Vocabulary,
    pub past: &'a [(u64, Event)],
}

impl Simulator {
    pub fn new(policy: Policy, vocabulary: Vocabulary, history_folder: &Path) -> Result<Self> {
        let history = MemoryHistory::new(&policy)?;
        Ok(Self::with_history(policy, vocabulary, history_folder, history))
    }

    pub fn with_history(
        policy: Policy,
        vocabulary: Vocabulary,
        history_folder: &Path,
        history: MemoryHistory,
    ) -> Self {
        let catalogs = stored_catalogs(history_folder, &vocabulary);
        Self { policy, vocabulary, history, catalogs, open: HashMap::new() }
    }

    /// As in a reload, its clauses see the events so far.
    pub fn install(&mut self, policy: Policy, vocabulary: Vocabulary) -> Result<()> {
        self.history.install(&policy)?;
        self.policy = policy;
        self.vocabulary = vocabulary;
        Ok(())
    }

    pub fn forget(&mut self) -> Result<()> {
        self.open.clear();
        self.history = MemoryHistory::new(&self.policy)?;
        Ok(())
    }

    /// History's time, in nanoseconds.
    pub fn now(&self) -> i64 {
        self.history.now()
    }

    /// The sticky rule forgets its events up to this time.
    pub fn reset(&self, rule: &str, time: i64) -> Result<()> {
        self.history.reset(rule, time)
    }

    /// Takes the events that it lacks from a box's history, except those of the given requests.
    pub fn complete_from(&mut self, store: &Store, except: &[&str]) -> Result<()> {
        self.history.complete_from(store, except)
    }

    /// Sets the manual clock. Both arguments are in nanoseconds.
    pub fn set_time(&self, time: i64, ahead: i64) {
        self.history.set_time(time, ahead);
    }

    /// Decides the steps in order, until `steer` does not allow one. Returns whether all were
    /// allowed.
    pub fn operation<'a>(
        &mut self,
        asks: impl ExactSizeIterator<Item = &'a Ask>,
        mut steer: impl FnMut(Simulated<'_, '_>) -> Disposition,
    ) -> bool {
        let Self { policy, vocabulary, history, catalogs, .. } = &*self;
        let mut transaction = history.transaction(policy);
        let count = asks.len();
        let mut opened = Vec::new();
        let past = history.past();
        let passes = asks.enumerate().all(|(index, ask)| {
            let Some(subject) = describe(ask, &vocabulary.home, |_| true) else { return false };
            let mut steer = |decision, evaluation, transaction: &mut _| {
                steer(Simulated {
                    index,
                    ask,
                    subject: &subject,
                    decision,
                    evaluation,
                    transaction,
                    policy,
                    vocabulary,
                    past,
                })
            };
            let checked = Request::check(ask, subject.action, vocabulary)
                .and_then(|mut request| {
                    policy.label_git_objects(&mut request);
                    Ok((request, called_tool(ask, vocabulary)?))
                })
                .map_err(Decision::fault);
            let hard_deny = ask.floor.as_ref().filter(|floor| floor.before_policy);
            let admitted = hard_deny.map_or(checked, |hard_deny| Err(enforced(hard_deny)));
            let (request, call) = match &admitted {
                Ok(admitted) => admitted,
                Err(refusal) => {
                    return steer(refusal, None, &mut transaction) == Disposition::Allowed;
                }
            };
            let call = call.as_ref().and_then(|(call, tool)| {
                let definition =
                    catalogs.get(&tool.namespace).and_then(|listed| listed.get(&tool.name));
                ToolCall::lenient(ask, call, tool.clone(), definition.map(String::as_str), policy)
            });
            let evaluation =
                Evaluation::open(policy, &vocabulary.home, &mut transaction, ask, request, call);
            let disposition = steer(&evaluation.decision, Some(&evaluation), &mut transaction);
            opened.extend(evaluation.record(&mut transaction, disposition, index + 1 == count));
            disposition.goes_on()
        });
        if !passes {
            transaction.withdraw();
            opened.drain(..).for_each(|open| transaction.settle(open, None));
        }
        transaction.conclude();
        drop(transaction);
        opened
            .into_iter()
            .for_each(|open| self.open.entry(open.request().id.clone()).or_default().push(open));
        self.history.gather(&self.policy);
        passes
    }

    /// How a clause stands for this request. Nothing is recorded.
    pub fn evidence(&self, request: &Request, clause: usize) -> Vec<Evidence> {
        let mut transaction = self.history.transaction(&self.policy);
        evidence::of_clause(&mut transaction, &self.policy, clause, request, self.history.past()).0
    }

    /// Whether a clause can match how this request ends.
    pub fn awaits(&self, id: &str) -> bool {
        self.open.contains_key(id)
    }

    pub fn settle(&mut self, outcome: &Outcome) {
        self.close(&outcome.id, |request| event::ending(request, outcome).ok().flatten());
    }

    pub fn abandon(&mut self, id: &str) {
        self.close(id, |request| Some(event::indeterminate(request)));
    }

    pub fn abandon_all(&mut self) {
        let mut ids: Vec<_> = self
            .open
            .iter()
            .map(|(id, open)| (open.first().map(OpenRequest::slot), id.clone()))
            .collect();
        ids.sort();
        ids.iter().for_each(|(_, id)| self.abandon(id));
    }

    fn close(&mut self, id: &str, ending: impl Fn(&Request) -> Option<Event>) {
        let mut transaction = self.history.transaction(&self.policy);
        for open in self.open.remove(id).unwrap_or_default() {
            let ending = ending(open.request());
            transaction.settle(open, ending);
        }
        transaction.conclude();
        drop(transaction);
        self.history.gather(&self.policy);
    }
}

/// By namespace, the tools that the servers last listed, as far as they can be read.
pub fn stored_catalogs(
    history_folder: &Path,
    vocabulary: &Vocabulary,
) -> BTreeMap<String, Definitions> {
    let read = |server| {
        let definitions = read_definitions(history_folder, server).ok()??;
        Some((vocabulary.namespace(server)?.into(), definitions))
    };
    vocabulary.servers().filter_map(read).collect()
}

impl Simulated<'_, '_> {
    pub fn words(&self) -> String {
        words::of(self.ask, self.subject)
    }

    /// Whether a running box would have worked out a finding or a score that the ask lacks.
    pub fn lacks_a_signal(&mut self) -> bool {
        let Self { ask, evaluation, policy, vocabulary, transaction, .. } = self;
        evaluation
            .filter(|evaluation| {
                policy.inspects(evaluation.request.action)
                    && evaluation.tool.is_none()
                    && ask.floor.is_none()
            })
            .is_some_and(|Evaluation { request, .. }| {
                ask.findings.is_none() && policy.needs_findings(request)
                    || !policy
                        .wanted_scores(request, &vocabulary.home, |index| {
                            transaction.holds(request, index)
                        })
                        .is_empty()
            })
    }
}

/// What a scenario can expect, and what `replay` compares.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Expectation {
    Permit,
    Shadow,
    Ask,
    Mask,
    Review,
    Deny,
}

impl Expectation {
    pub const ALL: [Self; 6] =
        [Self::Permit, Self::Shadow, Self::Ask, Self::Mask, Self::Review, Self::Deny];

    pub fn of(decision: &Decision) -> Self {
        match decision {
            Decision::Permitted(_) | Decision::Exempt => Self::Permit,
            Decision::Waived { by: Waiver::Shadow, .. } => Self::Shadow,
            Decision::Waived { by: Waiver::Approval, .. } | Decision::Held { .. } => Self::Ask,
            Decision::Diverted { how: Diversion::Masked, .. } => Self::Mask,
            Decision::Diverted { how: Diversion::HeldForReview, .. } => Self::Review,
            Decision::Forbidden(_)
            | Decision::NoMatch
            | Decision::Fault(_)
            | Decision::Enforced { .. } => Self::Deny,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Permit => "permit",
            Self::Shadow => "shadow",
            Self::Ask => "ask",
            Self::Mask => "mask",
            Self::Review => "review",
            Self::Deny => "deny",
        }
    }
}

/// The ids of the rules that decided, or the name of what decided in their place.
pub fn deciders(decision: &Decision) -> Vec<String> {
    match decision {
        Decision::NoMatch => vec!["default-deny".into()],
        Decision::Exempt => vec!["no-permit-needed".into()],
        Decision::Fault(cause) => vec![format!("an error: {cause}")],
        Decision::Enforced { gate, .. } => vec![format!("enforcement:{gate}")],
        _ => decision.rules().iter().map(|rule| rule.id.clone()).collect(),
    }
}
