//! What the policy was asked, in history's order, so that `policy explain`, `replay` and `learn` can ask again.
//!
//! No verdict rests on it. So it is written after the fact, is never synced, and a failure to write it stops nothing.

mod files;

use std::sync::Arc;

use bulkhead_proto::subcommand;
use bulkhead_proto::v1::ask::Input;
use bulkhead_proto::v1::decider_setup::{GitObjects, Label};
use bulkhead_proto::v1::{Ask, CommandInput, DeciderSetup, Outcome, decider_setup};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::decision::Decision;
use crate::evaluation::{Disposition, Evaluation};
use crate::policy::Policy;
use crate::subject::{MAX_ARGS, REDACTED, redact};
pub use files::{Journal, exists, read};

pub const VERSION: u32 = 1;
const MAX_SUBCOMMAND_BYTES: usize = 20;
const MAX_SUBCOMMAND_DIGITS: usize = 2;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Entry {
    /// Begins each file and each start of the decider, and follows each reload.
    Setting(Arc<Setting>),
    /// The steps of one operation, up to the first that did not pass.
    Turn(Vec<JournaledAsk>),
    Outcome(Outcome),
    /// The id of a request whose checkpoint will never say how it ended.
    Abandoned(String),
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Setting {
    pub version: u32,
    pub run_id: String,
    pub shadow: bool,
    pub policy_path: String,
    /// The policy's text, which ends with `added`.
    pub policy: String,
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
            policy: policy.text.clone(),
            added: policy.added.clone(),
            home: setup.home.clone(),
            roots: setup.roots.clone(),
            labels: setup
                .labels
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

    pub fn labels(&self) -> Vec<Label> {
        let label = |(name, patterns): &(String, Vec<String>)| {
            let own = self.git_objects.iter().filter(|(label, ..)| label == name).cloned();
            let git_objects = own.map(|(_, git_folder, reason)| GitObjects { git_folder, reason });
            Label {
                name: name.clone(),
                patterns: patterns.clone(),
                git_objects: git_objects.collect(),
            }
        };
        self.labels.iter().map(label).collect()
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
            Self::Turn(steps) => {
                steps.iter().map(|step| 256 + prost::Message::encoded_len(&step.ask)).sum()
            }
            Self::Setting(_) | Self::Outcome(_) | Self::Abandoned(_) => 256,
        }
    }
}

/// The ask without the secrets that neither the log nor history would hold. The tool arguments that
/// rules read are kept.
pub fn without_secrets(ask: &Ask, evaluation: &Evaluation<'_>, policy: &Policy) -> Ask {
    match &ask.input {
        Some(Input::Command(_) | Input::Python(_)) if policy.remembers(evaluation.request) => {
            ask.clone()
        }
        Some(Input::Mcp(call)) => {
            let mut call = call.clone();
            call.arguments =
                call.arguments.zip(evaluation.second.as_ref()).and_then(|(all, read)| {
                    let mut all: std::collections::BTreeMap<String, &RawValue> =
                        serde_json::from_str(&all).ok()?;
                    all.retain(|name, _| read.field(name).is_some());
                    serde_json::to_string(&all).ok()
                });
            Ask { input: Some(Input::Mcp(call)), ..without_input(ask) }
        }
        _ => bare(ask, policy),
    }
}

/// The ask with no more than the log would hold.
pub fn bare(ask: &Ask, policy: &Policy) -> Ask {
    let mut ask = ask.clone();
    match &mut ask.input {
        Some(Input::Command(command)) => hide_expanded(command, policy),
        Some(Input::Python(python)) => {
            if let Some(code) = &mut python.code {
                *code = REDACTED.into();
            }
        }
        Some(Input::Mcp(call)) => call.arguments = None,
        _ => {}
    }
    ask
}

fn without_input(ask: &Ask) -> Ask {
    let Ask { needs_no_permit, intermediate, no_outcome, connection, patience, .. } = *ask;
    let id = ask.id.clone();
    let caller = ask.caller.clone();
    let floor = ask.floor.clone();
    Ask {
        id,
        caller,
        floor,
        needs_no_permit,
        intermediate,
        no_outcome,
        connection,
        patience,
        findings: ask.findings.clone(),
        scores: ask.scores.clone(),
        ..Ask::default()
    }
}

fn hide_expanded(command: &mut CommandInput, policy: &Policy) {
    let CommandInput { program, args, expanded_args, subcommand, .. } = command;
    // `policy learn` needs subcommands, and a word of this shape in this place is unlikely to be a
    // secret.
    let is_a_verb = |word: &String| {
        policy.is_shadow_run()
            && subcommand::is_known_for(program)
            && word.len() <= MAX_SUBCOMMAND_BYTES
            && word.starts_with(|first: char| first.is_ascii_lowercase())
            && word.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'-' | b'_' | b'0'..=b'9'))
            && word.bytes().filter(u8::is_ascii_digit).count() <= MAX_SUBCOMMAND_DIGITS
    };
    let verb = subcommand.clone().filter(is_a_verb);
    // The checkpoint does not say whether later arguments were expanded, so they are dropped.
    args.truncate(MAX_ARGS);
    expanded_args.retain(|index| (*index as usize) < MAX_ARGS);
    let has_expanded = !expanded_args.is_empty();
    for (index, word) in (0..).zip(args.iter_mut()) {
        if expanded_args.contains(&index)
            && verb.as_ref() != Some(word)
            && !policy.has_literal(word)
        {
            *word = redact(word);
        }
    }
    let is_hidden =
        |word: &&mut String| has_expanded && !args.contains(word) && !policy.has_literal(word);
    if let Some(word) = subcommand.as_mut().filter(is_hidden) {
        *word = REDACTED.into();
    }
}
