//! One ask before the policy and history. The running decider and the tools for authors share this, and so agree.

use std::sync::Arc;

use bulkhead_checkpoint::proto::{Ask, Floor, ask};
use serde::{Deserialize, Serialize};

use crate::action::{Action, Tool};
use crate::connections::Values;
use crate::history::{OpenRequest, Step};
use crate::home::Home;
use crate::policy::Policy;
use crate::request::{Exemption, Request};
use crate::ruling::{Hold, Ruling};
use crate::telemetry::clip;
use crate::tools::Gate;

/// An ask that has been judged, and whose verdict has yet to be recorded.
pub struct Hearing<'a> {
    ask: &'a Ask,
    pub request: &'a Request,
    /// The request for a tool's own action.
    pub second: Option<Request>,
    pub ruling: Ruling,
    /// Set if the ruling is that of the tool's own action.
    pub tool: Option<Tool>,
    pub values: Values,
    /// The policy would have let it pass.
    is_floored: bool,
    /// One of its requests without the amounts that were refused, which is how history keeps it.
    stripped: Option<Request>,
}

/// What becomes of a request.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Fate {
    Allowed,
    Denied,
    /// It will be decided again.
    Waiting,
}

impl Fate {
    pub fn of(ruling: &Ruling) -> Self {
        match ruling {
            Ruling::Held { state: Hold::Waiting(_), .. } => Self::Waiting,
            _ if ruling.permits() => Self::Allowed,
            _ => Self::Denied,
        }
    }
}

impl<'a> Hearing<'a> {
    /// A tool call's two actions are both judged before either's verdict is recorded. So neither
    /// spends a budget that the other then finds spent, and a refusal spends none.
    pub fn open(
        policy: &Policy,
        home: &Home,
        step: &mut Step<'_>,
        ask: &'a Ask,
        request: &'a Request,
        gate: Option<Gate>,
    ) -> Self {
        let mut values = Values::new();
        let mut stripped = None;
        let mut judge = |request: &Request| {
            if request.exemption == Exemption::FreshDelete {
                return Ruling::Exempt;
            }
            let refusal = policy.amount_refusal(request);
            let recorded = refusal.as_ref().map_or(request, |refusal| &refusal.recorded);
            if !is_respelled(ask) {
                step.begin(recorded);
            }
            let ruling = policy.rule(request, home, |index| {
                let value = if is_respelled(ask) {
                    step.holds_unrecorded(recorded, index)?
                } else {
                    step.holds(recorded, index)?
                };
                let kept = policy.clauses().get(index).filter(|_| ask.connection.is_some());
                values.extend(kept.map(|clause| (Arc::clone(clause.key()), value)));
                Ok(value)
            });
            let Some(refusal) = refusal else { return ruling };
            stripped = Some(refusal.recorded);
            // As with a floor, a denial by the policy is the one to give.
            if ruling.may_pass() { refusal.ruling } else { ruling }
        };
        let (mut ruling, mut second, mut tool) = (judge(request), None, None);
        // No model is asked about a call that the tool's own action refuses, and that refusal is the one to give.
        let is_unasked = request.unscored.iter().any(|score| score.failure.is_empty());
        let is_refused = |gate: &Gate| is_unasked && gate.is_certain_refusal(policy);
        if let Some(gate) = gate.filter(|gate| ruling.may_pass() || is_refused(gate)) {
            let mut own = match gate.request {
                Ok(request) => judge(second.insert(request)),
                Err(refusal) => refusal,
            };
            if let (Ruling::Held { rules: earlier, .. }, Ruling::Held { rules, .. }) =
                (&ruling, &mut own)
            {
                let others: Vec<_> =
                    earlier.iter().filter(|rule| !rules.contains(rule)).cloned().collect();
                rules.extend(others);
            }
            if own != Ruling::Exempt && own.severity() >= ruling.severity() {
                (ruling, tool) = (own, Some(gate.tool));
            }
        }
        let floor = ask.floor.as_ref().filter(|_| ruling.may_pass());
        if let Some(floor) = floor {
            (ruling, tool) = (enforced(floor), None);
        }
        Self { ask, request, second, ruling, tool, values, is_floored: floor.is_some(), stripped }
    }

    pub fn requests(&self) -> impl Iterator<Item = &Request> {
        std::iter::once(self.request).chain(&self.second)
    }

    /// Gives the requests whose outcome a clause can match.
    pub fn record(&self, step: &mut Step<'_>, fate: Fate, is_last: bool) -> Vec<OpenRequest> {
        let mut open = Vec::new();
        for request in self.requests().filter(|it| it.exemption != Exemption::FreshDelete) {
            match fate {
                Fate::Allowed if is_respelled(self.ask) => {}
                Fate::Allowed => {
                    // A name is checked before a socket is opened, and again for each later request. Only the
                    // socket spends a budget.
                    if !(request.action == Action::NetConnect && self.ask.intermediate) {
                        step.allow(request, is_last);
                    }
                    if !self.ask.no_outcome {
                        open.extend(step.await_outcome(request));
                    }
                }
                Fate::Denied => {
                    let stripped = self.stripped.as_ref().filter(|it| it.action == request.action);
                    step.deny(stripped.unwrap_or(request));
                    if self.is_floored && request.floor_is_an_error() {
                        step.fail(request);
                    }
                }
                Fate::Waiting => {}
            }
        }
        open
    }
}

/// Another spelling of a path can be forbidden, but it is no further operation, and so spends no budget.
pub fn is_respelled(ask: &Ask) -> bool {
    matches!(&ask.input, Some(ask::Input::File(file)) if file.respelled)
}

/// The ask that a person is asked about. For another spelling it is the later one with the path itself, so that one
/// approval serves for all.
pub fn to_approve<'a>(ask: &'a Ask, later: &'a [Ask]) -> &'a Ask {
    let gist = |ask: &Ask| match &ask.input {
        Some(ask::Input::File(file)) => Some((file.operation, file.path.to_lowercase())),
        _ => None,
    };
    let real = later.iter().take_while(|_| is_respelled(ask)).find(|it| !is_respelled(it));
    real.filter(|real| real.caller == ask.caller && gist(real) == gist(ask)).unwrap_or(ask)
}

pub fn enforced(floor: &Floor) -> Ruling {
    Ruling::Enforced { gate: clip(&floor.gate), reason: clip(&floor.reason) }
}
