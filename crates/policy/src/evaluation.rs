//! Evaluates one ask against the policy and history. The decider and the policy tools share this
//! code, and so agree.

use std::collections::HashMap;
use std::sync::Arc;

use bulkhead_proto::v1::{Ask, Floor, ask};
use serde::{Deserialize, Serialize};

use crate::action::{Action, Tool};
use crate::decision::{Decision, Hold};
use crate::history::{OpenRequest, Transaction};
use crate::home::Home;
use crate::policy::Policy;
use crate::request::{Exemption, Request};
use crate::subject::clip;
use crate::tool_call::ToolCall;

/// The value of each temporal clause that an evaluation read, by the clause's key.
pub type Values = HashMap<Arc<str>, bool>;

/// An ask that has been evaluated, and whose verdict has yet to be recorded.
pub struct Evaluation<'a> {
    ask: &'a Ask,
    pub request: &'a Request,
    /// The request for a tool's own action.
    pub second: Option<Request>,
    pub decision: Decision,
    /// Set if the decision is that of the tool's own action.
    pub tool: Option<Tool>,
    pub values: Values,
    /// A hard deny refused the ask, which the policy would have let pass.
    is_hard_denied: bool,
    /// One of its requests without the amounts that were refused, which is how history keeps it.
    stripped: Option<Request>,
}

/// Whether a request goes ahead, is refused or waits.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Disposition {
    Allowed,
    Denied,
    /// It will be decided again.
    Waiting,
    /// It goes on with a substitute for the host's file. History has it as denied.
    Diverted,
}

impl Disposition {
    pub fn of(decision: &Decision) -> Self {
        match decision {
            Decision::Held { state: Hold::Waiting(_), .. } => Self::Waiting,
            Decision::Diverted { .. } => Self::Diverted,
            _ if decision.permits() => Self::Allowed,
            _ => Self::Denied,
        }
    }

    /// Whether the operation's next step is decided.
    pub fn goes_on(self) -> bool {
        matches!(self, Self::Allowed | Self::Diverted)
    }
}

impl<'a> Evaluation<'a> {
    /// Evaluates an ask. A tool call's two actions are both evaluated before either's verdict is
    /// recorded. So neither spends a budget that the other then finds spent, and a refusal spends
    /// none.
    pub fn open(
        policy: &Policy,
        home: &Home,
        transaction: &mut Transaction<'_>,
        ask: &'a Ask,
        request: &'a Request,
        call: Option<ToolCall>,
    ) -> Self {
        let mut values = Values::new();
        let mut stripped = None;
        let mut decide = |request: &Request| {
            if request.exemption == Exemption::FreshDelete {
                return Decision::Exempt;
            }
            let refusal = policy.amount_refusal(request);
            let recorded = refusal.as_ref().map_or(request, |refusal| &refusal.recorded);
            if !is_respelled(ask) {
                transaction.begin(recorded);
            }
            let decision = policy.decide_with_exemptions(request, home, |index| {
                let value = if is_respelled(ask) {
                    transaction.holds_unrecorded(recorded, index)?
                } else {
                    transaction.holds(recorded, index)?
                };
                if ask.connection.is_some()
                    && let Some(clause) = policy.clauses().get(index)
                {
                    values.insert(Arc::clone(clause.key()), value);
                }
                Ok(value)
            });
            let Some(refusal) = refusal else { return decision };
            stripped = Some(refusal.recorded);
            // As with a hard deny, the policy's own denial is reported in preference.
            if decision.may_pass() { refusal.decision } else { decision }
        };
        let mut decision = decide(request);
        let mut second = None;
        let mut tool = None;
        // No model is asked about a call that the tool's own action refuses, and that refusal is the one to give.
        let is_unasked = request.unscored.iter().any(|score| score.failure.is_empty());
        let is_refused = |call: &ToolCall| is_unasked && call.is_certain_refusal(policy);
        if let Some(call) = call.filter(|call| decision.may_pass() || is_refused(call)) {
            let mut own = match call.request {
                Ok(request) => decide(second.insert(request)),
                Err(error) => error.into(),
            };
            if let (Decision::Held { rules: earlier, .. }, Decision::Held { rules, .. }) =
                (&decision, &mut own)
            {
                let others: Vec<_> =
                    earlier.iter().filter(|rule| !rules.contains(rule)).cloned().collect();
                rules.extend(others);
            }
            if own != Decision::Exempt && own.severity() >= decision.severity() {
                decision = own;
                tool = Some(call.tool);
            }
        }
        let hard_deny = if decision.may_pass() { ask.floor.as_ref() } else { None };
        if let Some(hard_deny) = hard_deny {
            decision = enforced(hard_deny);
            tool = None;
        }
        Self {
            ask,
            request,
            second,
            decision,
            tool,
            values,
            is_hard_denied: hard_deny.is_some(),
            stripped,
        }
    }

    pub fn requests(&self) -> impl Iterator<Item = &Request> {
        std::iter::once(self.request).chain(&self.second)
    }

    /// Records the verdict in history, and returns the requests whose outcome a clause can match.
    pub fn record(
        &self,
        transaction: &mut Transaction<'_>,
        disposition: Disposition,
        is_last: bool,
    ) -> Vec<OpenRequest> {
        let mut open = Vec::new();
        for request in self.requests().filter(|it| it.exemption != Exemption::FreshDelete) {
            match disposition {
                Disposition::Allowed if is_respelled(self.ask) => {}
                Disposition::Allowed => {
                    // A name is checked before a socket is opened, and again for each later request. Only the
                    // socket spends a budget.
                    if !(request.action == Action::NetConnect && self.ask.intermediate) {
                        transaction.allow(request, is_last);
                    }
                    if !self.ask.no_outcome {
                        open.extend(transaction.await_outcome(request));
                    }
                }
                Disposition::Denied | Disposition::Diverted => {
                    let stripped = self.stripped.as_ref().filter(|it| it.action == request.action);
                    transaction.deny(stripped.unwrap_or(request));
                    if self.is_hard_denied && request.hard_deny_is_an_error() {
                        transaction.fail(request);
                    }
                }
                Disposition::Waiting => {}
            }
        }
        open
    }
}

/// Whether the ask repeats a path in another form. That form can be forbidden, but it is no further
/// operation, and so spends no budget.
pub fn is_respelled(ask: &Ask) -> bool {
    matches!(&ask.input, Some(ask::Input::File(file)) if file.respelled)
}

/// The ask that the operator is shown. For another form of a path it is the later ask with the real
/// path, so that one approval serves for all.
pub fn to_approve<'a>(ask: &'a Ask, later: &'a [Ask]) -> &'a Ask {
    let operation_and_path = |ask: &Ask| match &ask.input {
        Some(ask::Input::File(file)) => Some((file.operation, file.path.to_lowercase())),
        _ => None,
    };
    let real = later.iter().take_while(|_| is_respelled(ask)).find(|it| !is_respelled(it));
    real.filter(|real| {
        real.caller == ask.caller && operation_and_path(real) == operation_and_path(ask)
    })
    .unwrap_or(ask)
}

/// The decision for a hard deny, which the contract calls a floor.
pub fn enforced(hard_deny: &Floor) -> Decision {
    Decision::Enforced { gate: clip(&hard_deny.gate), reason: clip(&hard_deny.reason) }
}
