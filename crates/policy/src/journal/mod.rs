//! What the policy was asked, in history's order, so that `policy explain`, `replay` and `learn` can ask again.
//!
//! No verdict rests on it. So it is written after the fact, is never synced, and a failure to write it stops nothing.

mod files;
mod redaction;
mod series;

use std::sync::Arc;

use bulkhead_proto::v1::decider_setup::Label;
use bulkhead_proto::v1::{Ask, DeciderSetup, Outcome, decider_setup};
use serde::{Deserialize, Serialize};

use crate::decision::Decision;
use crate::evaluation::Disposition;
pub use files::{Journal, Limits, Position, ReadsHeader};
pub use redaction::{as_logged, without_secrets};
pub use series::Series;

pub const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Entry {
    /// Begins each file and each start of the decider, and follows each reload.
    Setting(Arc<Setting>),
    /// Other runs have written since this one did. It is the id of a run whose setting is earlier in this file.
    Resumed(String),
    /// The steps of one operation, up to the first that did not pass.
    #[serde(rename = "turn")]
    Operation(Vec<JournaledAsk>),
    Outcome(Outcome),
    /// The id of a request whose checkpoint will never say how it ended.
    Abandoned(String),
}

/// The policy in force, with all of the set-up that is needed to load it again.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Setting {
    pub version: u32,
    pub run_id: String,
    pub shadow: bool,
    /// Other runs may be going, whose requests are then still open.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub beside_others: bool,
    pub policy_path: String,
    /// The policy's whole text.
    pub policy: String,
    /// The rules in it that the run's flags and preset have added.
    pub added: String,
    pub home: String,
    pub roots: Vec<String>,
    pub labels: Vec<(String, Vec<String>)>,
    /// Each with its label, its git folder and its reason.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub git_objects: Vec<(String, String, String)>,
    pub fields: Vec<String>,
    /// Each score's name, with its actions.
    #[serde(default)]
    pub scores: Vec<(String, Vec<String>)>,
    pub servers: Vec<String>,
    pub clock_ahead_seconds: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct JournaledAsk {
    pub ask: Ask,
    #[serde(rename = "fate")]
    pub disposition: Disposition,
    /// The cause, as the log names it.
    pub cause: std::borrow::Cow<'static, str>,
    /// The first rule that decided.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    /// Its outcome was asked for.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaited: bool,
}

impl Setting {
    pub fn new(setup: &DeciderSetup, policy: &decider_setup::Policy, labels: &[Label]) -> Self {
        let git_objects = labels.iter().flat_map(|label| {
            let each = label.git_objects.iter();
            each.map(|it| (label.name.clone(), it.git_folder.clone(), it.reason.clone()))
        });
        Self {
            version: VERSION,
            run_id: setup.run_id.clone(),
            shadow: setup.shadow,
            policy_path: policy.path.clone(),
            policy: format!("{}{}", policy.text, policy.grants),
            beside_others: setup.slot > 1,
            added: policy.added.clone(),
            home: setup.home.clone(),
            roots: setup.roots.clone(),
            labels: labels
                .iter()
                .map(|label| (label.name.clone(), label.patterns.clone()))
                .collect(),
            git_objects: git_objects.collect(),
            fields: setup.fields.clone(),
            scores: setup
                .scores
                .iter()
                .map(|score| (score.name.clone(), score.actions.clone()))
                .collect(),
            servers: setup.mcp_servers.clone(),
            clock_ahead_seconds: setup.clock_ahead_seconds,
        }
    }
}

impl JournaledAsk {
    pub fn new(ask: Ask, decision: &Decision, awaited: bool) -> Self {
        let rule = decision.rules().first().map(|rule| rule.id.clone());
        Self {
            ask,
            disposition: Disposition::of(decision),
            cause: decision.cause().into(),
            rule,
            awaited,
        }
    }
}

impl Entry {
    /// Roughly its size in memory.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Operation(steps) => {
                steps.iter().map(|step| 256 + prost::Message::encoded_len(&step.ask)).sum()
            }
            Self::Setting(_) | Self::Resumed(_) | Self::Outcome(_) | Self::Abandoned(_) => 256,
        }
    }
}
