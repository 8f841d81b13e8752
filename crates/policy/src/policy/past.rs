//! Tells the operator which rules see only a part of the past, and which can be reset.

use std::time::Duration;

use bulkhead_proto::text::printable;

use super::diagnostic::Diagnostic;
use super::{Policy, Rule};

/// A new clause looks further back than the events that it needs were kept.
#[derive(Debug, PartialEq)]
pub struct Gap {
    /// The clause's index in the policy.
    pub clause: usize,
    /// How long ago the gap ended, in nanoseconds.
    pub age: i64,
}

/// A reset has named a rule that is not `@sticky`.
#[derive(Debug, thiserror::Error)]
#[error("the policy has no `@sticky` rule with the id {id:?}\n  fix: {}", self.fix())]
pub struct NotSticky {
    id: String,
    sticky: Vec<String>,
}

impl NotSticky {
    fn fix(&self) -> String {
        if self.sticky.is_empty() {
            "only a forbid with `@sticky` can be reset, and this policy has none".into()
        } else {
            format!("name one of {}", printable(&self.sticky.join(", ")))
        }
    }
}

impl Policy {
    /// Returns a warning for each rule that has a clause with a gap.
    pub fn gap_warnings(&self, gaps: &[Gap]) -> Vec<Diagnostic> {
        let warning = |rule: &Rule| {
            let own = gaps.iter().filter(|gap| rule.clauses().any(|index| index == gap.clause));
            let age = Duration::from_nanos(own.map(|gap| gap.age).min()?.max(0).unsigned_abs());
            let since = match age.as_secs() {
                0 => "from now on".into(),
                seconds => {
                    format!(
                        "for the last {}",
                        humantime::format_duration(Duration::from_secs(seconds))
                    )
                }
            };
            let text =
                format!("{} needs earlier events that history may not have kept", rule.name());
            let effect = format!("it is sure to see them only {since}");
            Some(Diagnostic::new(text, Some(rule.span.start), effect))
        };
        self.rules.iter().filter_map(|rule| warning(rule)).collect()
    }

    pub fn sticky_rules(&self) -> Vec<String> {
        let rules = self.clauses.iter().filter_map(|clause| clause.sticky_rule());
        let mut rules: Vec<_> = rules.map(String::from).collect();
        rules.dedup();
        rules
    }

    /// Fails unless a `@sticky` rule has this id.
    pub fn check_sticky(&self, id: &str) -> Result<(), NotSticky> {
        let sticky = self.sticky_rules();
        if sticky.iter().any(|rule| rule == id) {
            return Ok(());
        }
        Err(NotSticky { id: id.into(), sticky })
    }
}
