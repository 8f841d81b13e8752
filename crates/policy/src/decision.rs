//! What was decided and why, and the sentence that tells the agent.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_audit_log::Lack;
use bulkhead_audit_log::names::{HELD_FOR_REVIEW, MASKED};
use bulkhead_proto::text::printable;
use bulkhead_proto::v1::{Cause, Verdict};

use crate::action::Action;

const MAX_RESOURCE_BYTES: usize = 1024;
const MAX_DENIAL_BYTES: usize = 4096;
const CUT: &str = "...";
const NEW_HOST: &str = "<new-host>";
const NEW_PUSH: &str = "<new-push>";
const NO_PERMIT_WAIT: Duration = Duration::from_secs(30);

/// How a rule is named in denials and in the log.
#[derive(Debug, Clone, Default)]
pub struct Label {
    pub id: String,
    pub description: Option<String>,
    pub mode: Mode,
    /// It is the machine's or the user's rule, which neither a shadow run nor a grant lifts.
    pub is_binding: bool,
    /// It is the grant of one file, to which `@mask` rules then no longer apply.
    pub unmasks: bool,
}

/// What a `forbid` does when it matches.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Mode {
    #[default]
    Enforce,
    Shadow,
    /// The request waits this long for the operator.
    Ask(Duration),
    /// The box reads a masked copy. A change of the file is held, as under `Review`.
    Mask,
    /// The box keeps the change to itself until the operator accepts it.
    Review,
}

/// How a request goes on without the host's file.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Diversion {
    Masked,
    HeldForReview,
}

/// The rules that a request has matched.
#[derive(Clone, Default)]
pub struct Matches {
    pub permits: Vec<Arc<Label>>,
    pub forbids: Vec<Arc<Label>>,
    /// What the checkpoint can do in place of a refusal.
    pub diversion: Option<Diversion>,
}

/// The result of evaluating a request. Rules are listed in the order of the policy file.
#[derive(Debug, Clone, PartialEq)]
pub enum Decision {
    Permitted(Vec<Arc<Label>>),
    /// No rule matched, and none was needed.
    Exempt,
    Forbidden(Vec<Arc<Label>>),
    NoMatch,
    /// The request could not be evaluated, stored or logged. This is the error's message.
    Fault(String),
    /// Refused whatever the policy says. `reason` completes the sentence "'<resource>' ...".
    Enforced {
        gate: String,
        reason: String,
    },
    /// Only `@ask` rules refuse it. Any `@shadow` rules follow those.
    Held {
        rules: Vec<Arc<Label>>,
        is_exempt: bool,
        state: Hold,
    },
    /// Only `@mask` or `@review` rules refuse it, and the checkpoint can divert it.
    Diverted {
        rules: Vec<Arc<Label>>,
        how: Diversion,
    },
    /// The request passes in spite of these rules or, if there are none, in spite of having no
    /// permit.
    Waived {
        rules: Vec<Arc<Label>>,
        is_exempt: bool,
        by: Waiver,
    },
}

/// The state of the question to the operator. The string is the question's id.
#[derive(Debug, Clone, PartialEq)]
pub enum Hold {
    /// The question was not asked, or was not approved.
    Unapproved,
    Waiting(String),
    /// The request is refused, and an approval admits its retry.
    Retry(String),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Waiver {
    Approval,
    Shadow,
}

/// The description is left out, since it may say why a score is missing.
impl PartialEq for Label {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id && self.mode == other.mode
    }
}

impl Label {
    /// Stands for a rule that asks the person at the terminal about a host or a push which no rule permits. Nobody is
    /// asked about any other action.
    pub fn no_permit(action: Action) -> Option<Arc<Self>> {
        let (id, what) = match action {
            Action::NetConnect | Action::HttpRequest => (NEW_HOST, "host"),
            Action::GitPush => (NEW_PUSH, "push"),
            _ => return None,
        };
        let description = Some(format!("No rule permits this {what} yet."));
        let mode = Mode::Ask(NO_PERMIT_WAIT);
        Some(Arc::new(Self { id: id.into(), description, mode, ..Self::default() }))
    }

    /// Whether this is a [`Self::no_permit`].
    pub fn is_no_permit(&self) -> bool {
        self.is_new_host() || self.id == NEW_PUSH
    }

    pub fn is_new_host(&self) -> bool {
        self.id == NEW_HOST
    }

    /// The label of a rule that counts as matched because a score is missing.
    pub fn with_caveat(&self, caveat: &str) -> Self {
        let description = match &self.description {
            Some(description) => format!("{} {caveat}", sentence(description.clone())),
            None => caveat.into(),
        };
        Self { description: Some(description), ..self.clone() }
    }

    pub fn wait(&self) -> Option<Duration> {
        match self.mode {
            Mode::Ask(wait) => Some(wait),
            Mode::Enforce | Mode::Shadow | Mode::Mask | Mode::Review => None,
        }
    }

    pub fn diverts(&self) -> bool {
        matches!(self.mode, Mode::Mask | Mode::Review)
    }
}

impl Matches {
    /// `needs_no_permit` is asked only if no permit has matched.
    pub fn decision(self, is_shadow_run: bool, needs_no_permit: impl FnOnce() -> bool) -> Decision {
        let Self { permits, forbids, diversion } = self;
        let is_exempt = permits.is_empty() && needs_no_permit();
        let is_shadow_run =
            is_shadow_run && !forbids.iter().any(|it| it.is_binding && it.mode != Mode::Shadow);
        let (enforced, lenient): (Vec<_>, Vec<_>) = forbids
            .into_iter()
            .partition(|rule| rule.mode == Mode::Enforce || rule.diverts() && diversion.is_none());
        let (diverting, mut lenient): (Vec<_>, Vec<_>) =
            lenient.into_iter().partition(|rule| rule.diverts());
        lenient.sort_by_key(|rule| rule.mode == Mode::Shadow);
        let shadowed = |rules| Decision::Waived { rules, is_exempt, by: Waiver::Shadow };
        match lenient.first().map(|rule| rule.mode) {
            _ if !enforced.is_empty() && is_shadow_run => shadowed(enforced),
            _ if !enforced.is_empty() => Decision::Forbidden(enforced),
            _ if permits.is_empty() && !is_exempt && is_shadow_run => shadowed(Vec::new()),
            _ if permits.is_empty() && !is_exempt => Decision::NoMatch,
            _ if !diverting.is_empty() && is_shadow_run => shadowed(diverting),
            // This comes before `@ask`, since an approval must not let the request reach the host's file.
            _ if let Some(how) = diversion.filter(|_| !diverting.is_empty()) => {
                Decision::Diverted { rules: diverting, how }
            }
            Some(Mode::Ask(_)) if !is_shadow_run => {
                Decision::Held { rules: lenient, is_exempt, state: Hold::Unapproved }
            }
            Some(_) => shadowed(lenient),
            None if is_exempt => Decision::Exempt,
            None => Decision::Permitted(permits),
        }
    }
}

impl Decision {
    pub fn fault(error: impl std::fmt::Display) -> Self {
        Self::Fault(error.to_string())
    }

    pub fn permits(&self) -> bool {
        matches!(self, Self::Permitted(_) | Self::Exempt | Self::Waived { .. })
    }

    /// Whether it permits or diverts, or would permit with an approval.
    pub fn may_pass(&self) -> bool {
        self.permits() || matches!(self, Self::Held { .. } | Self::Diverted { .. })
    }

    /// The rules that decided.
    pub fn rules(&self) -> &[Arc<Label>] {
        match self {
            Self::Permitted(rules)
            | Self::Forbidden(rules)
            | Self::Held { rules, .. }
            | Self::Diverted { rules, .. }
            | Self::Waived { rules, .. } => rules,
            Self::Exempt | Self::NoMatch | Self::Fault(_) | Self::Enforced { .. } => &[],
        }
    }

    /// What a grant would have to give for the request to pass, if one can.
    pub fn lack(&self) -> Option<Lack> {
        let can_be_unmasked = |rule: &Arc<Label>| rule.mode == Mode::Mask && !rule.is_binding;
        match self {
            Self::NoMatch => Some(Lack::Permit),
            Self::Enforced { gate, .. } if gate == "tunnel" => Some(Lack::Tunnel),
            Self::Diverted { rules, .. } | Self::Forbidden(rules) => {
                rules.iter().all(can_be_unmasked).then_some(Lack::Unmasking)
            }
            _ => None,
        }
    }

    /// Ranks decisions from the most permissive to the most restrictive.
    pub fn severity(&self) -> u8 {
        match self {
            Self::Exempt => 0,
            Self::Permitted(_) => 1,
            Self::Waived { .. } => 2,
            Self::Held { .. } | Self::Diverted { .. } => 3,
            Self::Forbidden(_) | Self::NoMatch | Self::Fault(_) | Self::Enforced { .. } => 4,
        }
    }

    /// The cause, as the log names it.
    pub fn cause(&self) -> &'static str {
        match self {
            Self::Permitted(_) | Self::Exempt => "permitted",
            Self::Forbidden(_) | Self::Held { state: Hold::Unapproved | Hold::Retry(_), .. } => {
                "forbidden"
            }
            Self::Held { state: Hold::Waiting(_), .. } => "held",
            Self::Diverted { how: Diversion::Masked, .. } => MASKED,
            Self::Diverted { how: Diversion::HeldForReview, .. } => HELD_FOR_REVIEW,
            Self::NoMatch => "no_match",
            Self::Fault(_) => "internal_fault",
            Self::Enforced { .. } => "enforcement",
            Self::Waived { by: Waiver::Approval, .. } => "approved",
            Self::Waived { by: Waiver::Shadow, .. } => "shadowed",
        }
    }

    pub fn verdict(&self, id: &str, resource: &str) -> Verdict {
        let cause = match self {
            Self::Permitted(_) | Self::Waived { is_exempt: false, .. } => Cause::Permitted,
            Self::Exempt | Self::Waived { is_exempt: true, .. } => Cause::Exempt,
            Self::Forbidden(_) | Self::Held { .. } => Cause::Forbidden,
            Self::Diverted { how: Diversion::Masked, .. } => Cause::Masked,
            Self::Diverted { how: Diversion::HeldForReview, .. } => Cause::HeldForReview,
            Self::NoMatch => Cause::NoMatch,
            Self::Fault(_) => Cause::InternalFault,
            Self::Enforced { .. } => Cause::Enforcement,
        };
        let denial = self.denial(resource).unwrap_or_default();
        let hold = match self {
            Self::Held { state: Hold::Waiting(question), .. } => Some(question.clone()),
            _ => None,
        };
        Verdict { id: id.into(), cause: cause.into(), denial, hold, ..Verdict::default() }
    }

    fn denial(&self, resource: &str) -> Option<String> {
        let suffix = match self {
            Self::Permitted(_) | Self::Exempt | Self::Waived { .. } => return None,
            Self::Forbidden(rules) => cite_all(rules),
            Self::Held { rules, state: Hold::Waiting(_), .. }
                if rules.iter().all(|it| it.is_no_permit()) =>
            {
                let what = if rules.iter().all(|it| it.is_new_host()) { "host" } else { "push" };
                return Some(format!(
                    "'{}' is a new {what}, and waits for the user to allow it.",
                    quoted(resource)
                ));
            }
            Self::Held { rules, state, .. } => {
                let rules = cite_all(rules);
                match state {
                    Hold::Unapproved => format!("{rules} It was not approved."),
                    Hold::Retry(id) => format!(
                        "{rules} Try again once the operator has run `bulkhead approve {id}` outside the box."
                    ),
                    Hold::Waiting(id) => {
                        let text = format!(
                            "this operation on '{}' waits for the operator to run `bulkhead approve {id}` outside the box {rules}",
                            quoted(resource)
                        );
                        return Some(cut(text, MAX_DENIAL_BYTES));
                    }
                }
            }
            Self::Diverted { rules, how } => {
                let fate = match how {
                    Diversion::Masked => "is masked, so what you read is not what the host has",
                    Diversion::HeldForReview => {
                        "has changed only in this box, and is held for review"
                    }
                };
                let text = format!("'{}' {fate} {}", quoted(resource), cite_all(rules));
                return Some(cut(text, MAX_DENIAL_BYTES));
            }
            Self::NoMatch => "[default-deny]: No permit policy matched this request.".into(),
            Self::Fault(cause) => {
                format!("because the request could not be evaluated. ({})", printable(cause))
            }
            Self::Enforced { gate, reason } => {
                let gate = escape(gate);
                let reason = escape(reason);
                sentence(format!("[enforcement:{gate}]: '{}' {reason}", quoted(resource)))
            }
        };
        let text = if resource.trim().is_empty() {
            format!("policy denied this operation {suffix}")
        } else {
            format!("policy denied this operation on '{}' {suffix}", quoted(resource))
        };
        Some(cut(text, MAX_DENIAL_BYTES))
    }
}

fn cite_all(rules: &[Arc<Label>]) -> String {
    let refusing = rules.iter().filter(|rule| rule.mode != Mode::Shadow);
    sentence(refusing.map(|rule| cite(rule)).collect::<Vec<_>>().join("; "))
}

fn cite(rule: &Label) -> String {
    match &rule.description {
        Some(description) => format!("[policy: {}]: {}", escape(&rule.id), escape(description)),
        None => format!("[policy: {}]", escape(&rule.id)),
    }
}

fn sentence(text: String) -> String {
    if text.ends_with(['.', '!', '?']) { text } else { text + "." }
}

fn escape(annotation: &str) -> String {
    printable(&annotation.replace('\\', r"\\"))
}

/// The resource as it stands between single quotes, which it cannot close.
fn quoted(resource: &str) -> String {
    cut(resource.chars().flat_map(char::escape_debug).collect(), MAX_RESOURCE_BYTES)
}

fn cut(mut text: String, limit: usize) -> String {
    if text.len() > limit {
        text.truncate(text.floor_char_boundary(limit - CUT.len()));
        text.push_str(CUT);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn forbidden(rules: &[(&str, Option<&str>)]) -> Decision {
        let label = |(id, description): &(&str, Option<&str>)| {
            Arc::new(Label {
                is_binding: false,
                unmasks: false,
                id: id.to_string(),
                description: description.map(Into::into),
                mode: Mode::Enforce,
            })
        };
        Decision::Forbidden(rules.iter().map(label).collect())
    }

    #[test]
    fn each_cause_has_its_sentence() {
        let floor = Decision::Enforced { gate: "reach-floor".into(), reason: "is private".into() };
        let cases = [
            (forbidden(&[("a", None)]), "[policy: a]."),
            (forbidden(&[("a", Some("Why?"))]), "[policy: a]: Why?"),
            (forbidden(&[("a", Some("No")), ("b", None)]), "[policy: a]: No; [policy: b]."),
            (forbidden(&[("a", Some("it's\n\\\u{202e}"))]), r"[policy: a]: it's\n\\\u{202e}."),
            (Decision::NoMatch, "[default-deny]: No permit policy matched this request."),
            (Decision::Fault("why".into()), "because the request could not be evaluated. (why)"),
            (floor, "[enforcement:reach-floor]: '~/x' is private."),
        ];
        for (decision, suffix) in cases {
            let expected = format!("policy denied this operation on '~/x' {suffix}");
            assert_eq!(decision.denial("~/x").unwrap(), expected);
        }
        assert_eq!(Decision::Exempt.denial("~/x"), None);
    }

    #[test]
    fn a_resource_is_escaped_and_a_blank_one_is_dropped() {
        let decision = forbidden(&[("a", None)]);
        let expected = r"policy denied this operation on 'é\'\n\u{1b}' [policy: a].";
        assert_eq!(decision.denial("é'\n\x1b").unwrap(), expected);
        assert_eq!(decision.denial(" ").unwrap(), "policy denied this operation [policy: a].");
    }

    #[test]
    fn a_long_resource_leaves_room_for_the_rule_and_the_whole_is_cut() {
        let long = "é".repeat(5000);
        let text = forbidden(&[("a", Some(&long))]).denial(&long).unwrap();
        let resource = text.split('\'').nth(1).unwrap();
        assert!(resource.len() <= 1024 && resource.ends_with("é..."));
        assert!(text.contains("[policy: a]: é"));
        assert!((4095..=4096).contains(&text.len()) && text.ends_with("é..."));
    }
}
