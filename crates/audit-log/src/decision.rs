//! One logged decision.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::time::SystemTime;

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
}

fn rfc3339<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_rfc3339_millis(*time))
}
