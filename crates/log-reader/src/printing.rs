//! The two forms in which a decision is printed. Both escape the agent's text.

use bulkhead_audit_log::names::{HELD_FOR_REVIEW, MASKED};
use bulkhead_audit_log::{Decision, Rename};
use bulkhead_proto::text::{printable, printable_json};

pub(crate) fn json_of(decision: &Decision) -> String {
    printable_json(&serde_json::to_string(decision).unwrap_or_default())
}

/// One line for a person.
pub fn line_of(decision: &Decision) -> String {
    let Decision { verdict, caller, action, rule, .. } = decision;
    let time = humantime::format_rfc3339_seconds(decision.time);
    let subject = subject(decision);
    let mut line = format!("{time}  {verdict:<6}  {caller:<6}  {action:<12}  {subject}  [{rule}]");
    let explanation = match decision.cause.as_str() {
        "forbidden" => decision.description.as_ref(),
        "enforcement" | "internal_fault" | "held" | "approved" | "shadowed" | MASKED
        | HELD_FOR_REVIEW => decision.reason.as_ref(),
        _ => None,
    };
    if let Some(explanation) = explanation {
        line.push_str(&format!(" {explanation}"));
    }
    printable(&line)
}

/// What was asked for, such as `GET example.com:443/` or `/usr/bin/git push`.
fn subject(decision: &Decision) -> String {
    let mut subject = decision.method.as_ref().map(|verb| format!("{verb} ")).unwrap_or_default();
    subject.push_str(&decision.resource);
    for word in &decision.args {
        if word.is_empty() || word.contains(char::is_whitespace) {
            subject.push_str(&format!(" '{word}'"));
        } else {
            subject.push_str(&format!(" {word}"));
        }
    }
    if let Some(operation) = &decision.operation {
        subject = match &decision.rename {
            None => format!("{subject} ({operation})"),
            Some(Rename { moved_from, moved_to }) if *moved_to == decision.resource => {
                format!("{moved_from} -> {subject} ({operation})")
            }
            Some(Rename { moved_from, moved_to }) => {
                format!("{subject} ({operation}, to move {moved_from} -> {moved_to})")
            }
        };
    }
    let scores = decision.scores.iter().map(|(name, value)| format!("{name} {value}"));
    let failures = decision.score_failures.keys().map(|name| format!("{name} unknown"));
    let signals: Vec<_> = decision.findings.iter().cloned().chain(scores).chain(failures).collect();
    if !signals.is_empty() {
        subject.push_str(&format!(" ({})", signals.join(", ")));
    }
    subject
}
