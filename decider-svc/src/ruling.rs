//! What was decided and why, and the sentence that tells the agent.

use std::sync::Arc;

use bulkhead_bus::proto::{Cause, Verdict};
use bulkhead_bus::text::printable;

const MAX_RESOURCE_BYTES: usize = 1024;
const MAX_DENIAL_BYTES: usize = 4096;
const CUT: &str = "...";

/// How a rule is named in denials and in the log.
#[derive(Debug, PartialEq)]
pub struct Label {
    pub id: String,
    pub description: Option<String>,
}

/// Rules are listed in the order of the policy file.
#[derive(Debug, Clone, PartialEq)]
pub enum Ruling {
    Permitted(Vec<Arc<Label>>),
    /// No rule matched, and none was needed.
    Exempt,
    Forbidden(Vec<Arc<Label>>),
    NoMatch,
    Fault(String),
    /// Refused whatever the policy says. `reason` completes the sentence "'<resource>' ...".
    Enforced {
        gate: String,
        reason: String,
    },
}

impl Ruling {
    pub fn permits(&self) -> bool {
        matches!(self, Self::Permitted(_) | Self::Exempt)
    }

    pub fn verdict(&self, id: &str, resource: &str) -> Verdict {
        let cause = match self {
            Self::Permitted(_) => Cause::Permitted,
            Self::Exempt => Cause::Exempt,
            Self::Forbidden(_) => Cause::Forbidden,
            Self::NoMatch => Cause::NoMatch,
            Self::Fault(_) => Cause::InternalFault,
            Self::Enforced { .. } => Cause::Enforcement,
        };
        let denial = self.denial(resource).unwrap_or_default();
        Verdict { id: id.into(), cause: cause.into(), denial, ..Verdict::default() }
    }

    fn denial(&self, resource: &str) -> Option<String> {
        let suffix = match self {
            Self::Permitted(_) | Self::Exempt => return None,
            Self::Forbidden(rules) => {
                sentence(rules.iter().map(|rule| cite(rule)).collect::<Vec<_>>().join("; "))
            }
            Self::NoMatch => "[default-deny]: No permit policy matched this request.".into(),
            Self::Fault(cause) => {
                format!("because the request could not be evaluated. ({})", printable(cause))
            }
            Self::Enforced { gate, reason } => {
                let (gate, reason) = (escape(gate), escape(reason));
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

    fn forbidden(rules: &[(&str, Option<&str>)]) -> Ruling {
        let label = |(id, description): &(&str, Option<&str>)| {
            Arc::new(Label { id: id.to_string(), description: description.map(Into::into) })
        };
        Ruling::Forbidden(rules.iter().map(label).collect())
    }

    #[test]
    fn each_cause_has_its_sentence() {
        let floor = Ruling::Enforced { gate: "reach-floor".into(), reason: "is private".into() };
        let cases = [
            (forbidden(&[("a", None)]), "[policy: a]."),
            (forbidden(&[("a", Some("Why?"))]), "[policy: a]: Why?"),
            (forbidden(&[("a", Some("No")), ("b", None)]), "[policy: a]: No; [policy: b]."),
            (forbidden(&[("a", Some("it's\n\\\u{202e}"))]), r"[policy: a]: it's\n\\\u{202e}."),
            (Ruling::NoMatch, "[default-deny]: No permit policy matched this request."),
            (Ruling::Fault("why".into()), "because the request could not be evaluated. (why)"),
            (floor, "[enforcement:reach-floor]: '~/x' is private."),
        ];
        for (ruling, suffix) in cases {
            let expected = format!("policy denied this operation on '~/x' {suffix}");
            assert_eq!(ruling.denial("~/x").unwrap(), expected);
        }
        assert_eq!(Ruling::Exempt.denial("~/x"), None);
    }

    #[test]
    fn a_resource_is_escaped_and_a_blank_one_is_dropped() {
        let ruling = forbidden(&[("a", None)]);
        let expected = r"policy denied this operation on 'é\'\n\u{1b}' [policy: a].";
        assert_eq!(ruling.denial("é'\n\x1b").unwrap(), expected);
        assert_eq!(ruling.denial(" ").unwrap(), "policy denied this operation [policy: a].");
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
