//! Finds the decisions in one line of OTLP-JSON.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, UNIX_EPOCH};

use serde::Deserialize;

use crate::chain::is_agents_line;
use crate::decision::{Decision, Rename, Verdict};
use crate::names;
use crate::otlp::{Attribute, Attributes, Value};

/// Why a line of the log cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum LineError {
    #[error("a decision has no {0}")]
    MissingField(&'static str),
    #[error("it is not OTLP-JSON (column {})", .0.column())]
    NotOtlp(#[from] serde_json::Error),
    #[error("a verdict is neither permit nor deny")]
    UnknownVerdict,
}

/// The decisions in one line of the log, as far as it can be read.
pub fn decisions_in(line: &[u8]) -> VecDeque<Decision> {
    let mut decisions = VecDeque::new();
    let _ = parse_line(line, &mut decisions);
    decisions
}

/// Adds the line's decisions, up to the first that cannot be read.
pub fn parse_line(line: &[u8], decisions: &mut VecDeque<Decision>) -> Result<(), LineError> {
    // Spans repeat what the log records say.
    if line.starts_with(br#"{"resourceSpans":"#)
        || line.trim_ascii().is_empty()
        || is_agents_line(line)
    {
        return Ok(());
    }
    for mut logs in serde_json::from_slice::<Export>(line)?.resource_logs {
        let run_id = logs.resource.text(names::RUN_ID).unwrap_or_default();
        let scopes = logs.scope_logs.into_iter();
        let scopes = scopes.filter(|logs| logs.scope.name == names::POLICY_SCOPE);
        for record in scopes.flat_map(|logs| logs.log_records) {
            decisions.push_back(record.into_decision(&run_id)?);
        }
    }
    Ok(())
}

/// One line of the log. These types have only the fields that are read.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Export {
    resource_logs: Vec<ResourceLogs>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ResourceLogs {
    resource: Record,
    scope_logs: Vec<ScopeLogs>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ScopeLogs {
    scope: Scope,
    log_records: Vec<Record>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Scope {
    name: String,
}

/// A log record, or a resource, which has only attributes.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Record {
    time_unix_nano: String,
    attributes: Attributes<'static>,
}

impl Record {
    fn into_decision(mut self, run_id: &str) -> Result<Decision, LineError> {
        let nanoseconds =
            self.time_unix_nano.parse().map_err(|_| LineError::MissingField("time"))?;
        let verdict = match self.required(names::VERDICT)?.as_str() {
            "permit" => Verdict::Permit,
            "deny" => Verdict::Deny,
            _ => return Err(LineError::UnknownVerdict),
        };
        let moved = self.text(names::MOVED_FROM).zip(self.text(names::MOVED_TO));
        Ok(Decision {
            time: UNIX_EPOCH + Duration::from_nanos(nanoseconds),
            verdict,
            action: self.required(names::ACTION)?,
            resource: self.required(names::RESOURCE)?,
            rule: self.required(names::RULE)?,
            caller: self.text(names::CALLER).unwrap_or_default(),
            cause: self.required(names::CAUSE)?,
            run_id: run_id.into(),
            operation: self.text(names::FILE_OPERATION),
            rename: moved.map(|(moved_from, moved_to)| Rename { moved_from, moved_to }),
            method: self.text(names::HTTP_METHOD),
            args: self.texts(names::COMMAND_ARGS).skip(1).collect(),
            subcommand: self.text(names::SUBCOMMAND),
            cwd: self.text(names::WORKING_DIRECTORY),
            description: self.text(names::DESCRIPTION),
            reason: self.text(names::REASON),
            findings: self.texts(names::FINDINGS).collect(),
            scores: self.named(names::SCORE, |it| it.int_value.as_ref()?.as_str()?.parse().ok()),
            score_failures: self
                .named(names::SCORE_FAILURE, |it| Some(it.string_value.as_deref()?.into())),
        })
    }

    /// The attributes whose keys begin with `prefix`, by the rest of the key.
    fn named<T>(&self, prefix: &str, read: impl Fn(&Value) -> Option<T>) -> BTreeMap<String, T> {
        let entry = |Attribute { key, value }: &Attribute| {
            Some((key.strip_prefix(prefix)?.into(), read(value)?))
        };
        self.attributes.0.iter().filter_map(entry).collect()
    }

    fn required(&mut self, key: &'static str) -> Result<String, LineError> {
        self.text(key).ok_or(LineError::MissingField(key))
    }

    fn text(&mut self, key: &str) -> Option<String> {
        self.take(key)?.string_value.map(Cow::into_owned)
    }

    fn texts(&mut self, key: &str) -> impl Iterator<Item = String> {
        let array = self.take(key).and_then(|value| value.array_value).unwrap_or_default();
        array.values.into_iter().filter_map(|value| value.string_value.map(Cow::into_owned))
    }

    fn take(&mut self, key: &str) -> Option<Value<'static>> {
        let attribute = self.attributes.0.iter_mut().find(|attribute| attribute.key == key)?;
        Some(std::mem::take(&mut attribute.value))
    }
}
