//! Decides as a box would, with no sandbox, no disk and a clock that is set by hand.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use bulkhead_checkpoint::proto::{Ask, Outcome};
use bulkhead_policy_schema::Definitions;
use dogwood_language::Event;

use crate::hearing::{Fate, Hearing, enforced};
use crate::history::{Evidence, OpenRequest, Rehearsal, Step, Store, event};
use crate::policy::Policy;
use crate::request::{Request, called_tool, describe};
use crate::ruling::{Ruling, Waiver};
use crate::telemetry::Subject;
use crate::tools::{self, Gate};
use crate::vocabulary::Vocabulary;
use crate::words;

pub struct Simulator {
    pub policy: Policy,
    pub vocabulary: Vocabulary,
    history: Rehearsal,
    catalogs: BTreeMap<String, Definitions>,
    open: HashMap<String, Vec<OpenRequest>>,
}

/// One step of an operation, judged and not yet recorded.
pub struct Judged<'a, 'b> {
    pub index: usize,
    pub ask: &'a Ask,
    pub subject: &'a Subject,
    pub ruling: &'a Ruling,
    /// `None` if it was refused before the policy was asked.
    pub hearing: Option<&'a Hearing<'a>>,
    pub step: &'a mut Step<'b>,
    pub policy: &'a Policy,
    pub vocabulary: &'a Vocabulary,
    pub past: &'a [(u64, Event)],
}

impl Simulator {
    pub fn new(
        policy: Policy,
        vocabulary: Vocabulary,
        history_folder: &Path,
    ) -> Result<Self, String> {
        let history = Rehearsal::new(&policy)?;
        Ok(Self::with_history(policy, vocabulary, history_folder, history))
    }

    pub fn with_history(
        policy: Policy,
        vocabulary: Vocabulary,
        history_folder: &Path,
        history: Rehearsal,
    ) -> Self {
        let catalogs = tools::stored(history_folder, &vocabulary);
        Self { policy, vocabulary, history, catalogs, open: HashMap::new() }
    }

    /// As in a reload, its clauses see the events so far.
    pub fn install(&mut self, policy: Policy, vocabulary: Vocabulary) -> Result<(), String> {
        self.history.install(&policy)?;
        (self.policy, self.vocabulary) = (policy, vocabulary);
        Ok(())
    }

    pub fn forget(&mut self) -> Result<(), String> {
        self.open.clear();
        self.history = Rehearsal::new(&self.policy)?;
        Ok(())
    }

    /// History's time, in nanoseconds.
    pub fn now(&self) -> i64 {
        self.history.now()
    }

    /// The sticky rule forgets its events up to this time.
    pub fn reset(&self, rule: &str, time: i64) -> Result<(), String> {
        self.history.reset(&self.policy, rule, time)
    }

    /// Takes the events that it lacks from a box's history, except those of the given requests.
    pub fn complete_from(&mut self, store: &Store, except: &[&str]) -> Result<(), String> {
        self.history.complete_from(store, &self.policy, except)
    }

    /// Both are in nanoseconds.
    pub fn set_time(&self, time: i64, ahead: i64) {
        self.history.set_time(time, ahead);
    }

    /// Decides the steps in order, until `steer` gives one a fate other than passing. Returns whether all passed.
    pub fn operation<'a>(
        &mut self,
        asks: impl ExactSizeIterator<Item = &'a Ask>,
        mut steer: impl FnMut(Judged<'_, '_>) -> Fate,
    ) -> bool {
        let Self { policy, vocabulary, history, catalogs, .. } = &*self;
        let (mut step, count, mut opened) = (history.step(policy), asks.len(), Vec::new());
        let past = history.past();
        let passes = asks.enumerate().all(|(index, ask)| {
            let Some(subject) = describe(ask, &vocabulary.home, |_| true) else { return false };
            let mut steer = |ruling, hearing, step: &mut _| {
                steer(Judged {
                    index,
                    ask,
                    subject: &subject,
                    ruling,
                    hearing,
                    step,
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
                .map_err(|field| Ruling::Fault(format!("its {field} is not valid")));
            let floor = ask.floor.as_ref().filter(|floor| floor.before_policy);
            let admitted = floor.map_or(checked, |floor| Err(enforced(floor)));
            let (request, call) = match &admitted {
                Ok(admitted) => admitted,
                Err(refusal) => return steer(refusal, None, &mut step) == Fate::Allowed,
            };
            let gate = call.as_ref().and_then(|(call, tool)| {
                let definition =
                    catalogs.get(&tool.namespace).and_then(|listed| listed.get(&tool.name));
                Gate::lenient(ask, call, tool.clone(), definition.map(String::as_str), policy)
            });
            let hearing = Hearing::open(policy, &vocabulary.home, &mut step, ask, request, gate);
            let fate = steer(&hearing.ruling, Some(&hearing), &mut step);
            opened.extend(hearing.record(&mut step, fate, index + 1 == count));
            fate == Fate::Allowed
        });
        if !passes {
            step.withdraw();
            opened.drain(..).for_each(|open| step.settle(open, None));
        }
        step.conclude();
        drop(step);
        opened
            .into_iter()
            .for_each(|open| self.open.entry(open.request().id.clone()).or_default().push(open));
        self.history.gather(&self.policy);
        passes
    }

    /// How a clause stands for this request. Nothing is recorded.
    pub fn evidence(&self, request: &Request, clause: usize) -> Vec<Evidence> {
        self.history.step(&self.policy).evidence(request, clause, self.history.past()).0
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
        let mut step = self.history.step(&self.policy);
        for open in self.open.remove(id).unwrap_or_default() {
            let ending = ending(open.request());
            step.settle(open, ending);
        }
        step.conclude();
        drop(step);
        self.history.gather(&self.policy);
    }
}

impl Judged<'_, '_> {
    pub fn words(&self) -> String {
        words::of(self.ask, self.subject)
    }

    /// Whether a running box would have worked out a finding or a score that the ask lacks.
    pub fn lacks_a_signal(&mut self) -> bool {
        let Self { ask, hearing, policy, vocabulary, step, .. } = self;
        hearing
            .filter(|hearing| {
                policy.inspects(hearing.request.action)
                    && hearing.tool.is_none()
                    && ask.floor.is_none()
            })
            .is_some_and(|Hearing { request, .. }| {
                ask.findings.is_none() && policy.needs_findings(request)
                    || !policy
                        .wanted_scores(request, &vocabulary.home, |index| {
                            step.holds(request, index)
                        })
                        .is_empty()
            })
    }
}

/// What a scenario can expect, and what `replay` compares.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Permit,
    Shadow,
    Ask,
    Deny,
}

impl Verdict {
    pub const ALL: [Self; 4] = [Self::Permit, Self::Shadow, Self::Ask, Self::Deny];

    pub fn of(ruling: &Ruling) -> Self {
        match ruling {
            Ruling::Permitted(_) | Ruling::Exempt => Self::Permit,
            Ruling::Waived { by: Waiver::Shadow, .. } => Self::Shadow,
            Ruling::Waived { by: Waiver::Approval, .. } | Ruling::Held { .. } => Self::Ask,
            Ruling::Forbidden(_) | Ruling::NoMatch | Ruling::Fault(_) | Ruling::Enforced { .. } => {
                Self::Deny
            }
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Permit => "permit",
            Self::Shadow => "shadow",
            Self::Ask => "ask",
            Self::Deny => "deny",
        }
    }
}

/// The ids of the rules that decided, or the name of what decided in their place.
pub fn deciders(ruling: &Ruling) -> Vec<String> {
    match ruling {
        Ruling::NoMatch => vec!["default-deny".into()],
        Ruling::Exempt => vec!["no-permit-needed".into()],
        Ruling::Fault(cause) => vec![format!("an error: {cause}")],
        Ruling::Enforced { gate, .. } => vec![format!("enforcement:{gate}")],
        _ => ruling.rules().iter().map(|rule| rule.id.clone()).collect(),
    }
}
