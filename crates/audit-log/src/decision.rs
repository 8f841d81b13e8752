//! One logged decision, and its two printed forms.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::time::SystemTime;

use crate::names::{HELD_FOR_REVIEW, MASKED};
use bulkhead_proto::text::{printable, printable_json};
use serde::{Serialize, Serializer};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Permit,
    Deny,
}

impl Verdict {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Permit => "permit",
            Self::Deny => "deny",
        }
    }
}

impl Display for Verdict {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        formatter.pad(self.as_str())
    }
}

/// The fields hold an agent's text unescaped. `Display` is safe for a terminal.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Decision {
    #[serde(serialize_with = "rfc3339")]
    pub time: SystemTime,
    pub verdict: Verdict,
    pub action: String,
    pub resource: String,
    /// The first rule that decided, or a marker such as `<default-deny>`.
    pub rule: String,
    pub caller: String,
    pub cause: String,
    pub run_id: String,
    /// The operation on a file, such as `read_content`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operation: Option<String>,
    #[serde(flatten)]
    pub rename: Option<Rename>,
    /// The method of an HTTP request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    /// For a command: its arguments without the program, some perhaps redacted.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subcommand: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
    /// The `@description` of `rule`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// This is set for a denial, and for a permit that needed an approval or shadow mode.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The kinds of the scanner's findings, if a rule needed them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub findings: Vec<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub scores: BTreeMap<String, u32>,
    /// By its name, why a score that was needed is missing.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub score_failures: BTreeMap<String, String>,
}

/// The two names in a rename. A denial's resource may be either, or a path below one of them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Rename {
    pub moved_from: String,
    pub moved_to: String,
}

impl Decision {
    /// Whether this is a final denial. A request that is held is decided again.
    pub fn is_refusal(&self) -> bool {
        self.verdict == Verdict::Deny && self.cause != "held"
    }

    pub fn to_json(&self) -> String {
        printable_json(&serde_json::to_string(self).unwrap_or_default())
    }

    /// What was asked for, such as `GET example.com:443/` or `/usr/bin/git push`.
    fn subject(&self) -> String {
        let mut subject = self.method.as_ref().map(|verb| format!("{verb} ")).unwrap_or_default();
        subject.push_str(&self.resource);
        for word in &self.args {
            if word.is_empty() || word.contains(char::is_whitespace) {
                subject.push_str(&format!(" '{word}'"));
            } else {
                subject.push_str(&format!(" {word}"));
            }
        }
        if let Some(operation) = &self.operation {
            subject = match &self.rename {
                None => format!("{subject} ({operation})"),
                Some(Rename { moved_from, moved_to }) if *moved_to == self.resource => {
                    format!("{moved_from} -> {subject} ({operation})")
                }
                Some(Rename { moved_from, moved_to }) => {
                    format!("{subject} ({operation}, to move {moved_from} -> {moved_to})")
                }
            };
        }
        let scores = self.scores.iter().map(|(name, value)| format!("{name} {value}"));
        let failures = self.score_failures.keys().map(|name| format!("{name} unknown"));
        let signals: Vec<_> = self.findings.iter().cloned().chain(scores).chain(failures).collect();
        if !signals.is_empty() {
            subject.push_str(&format!(" ({})", signals.join(", ")));
        }
        subject
    }
}

impl Display for Decision {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        let Self { verdict, caller, action, rule, .. } = self;
        let time = humantime::format_rfc3339_seconds(self.time);
        let subject = self.subject();
        let mut line =
            format!("{time}  {verdict:<6}  {caller:<6}  {action:<12}  {subject}  [{rule}]");
        let explanation = match self.cause.as_str() {
            "forbidden" => self.description.as_ref(),
            "enforcement" | "internal_fault" | "held" | "approved" | "shadowed" | MASKED
            | HELD_FOR_REVIEW => self.reason.as_ref(),
            _ => None,
        };
        if let Some(explanation) = explanation {
            line.push_str(&format!(" {explanation}"));
        }
        formatter.write_str(&printable(&line))
    }
}

fn rfc3339<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_rfc3339_millis(*time))
}
