//! Reads decisions from the log, one line in memory at a time.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use serde::Deserialize;

use crate::files::Lines;
use crate::{Decision, LogError, Verdict, names};

/// Iterates over the log's decisions. It ends at the last whole line, and goes on from there if it
/// is asked again.
pub(crate) struct Reader {
    lines: Lines,
    ready: VecDeque<Decision>,
}

impl Reader {
    pub(crate) fn open(log_folder: &Path) -> Result<Self, LogError> {
        Ok(Self { lines: Lines::open(log_folder)?, ready: VecDeque::new() })
    }
}

impl Iterator for Reader {
    type Item = Result<Decision, LogError>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.ready.is_empty() {
            let line = match self.lines.next().transpose()? {
                Ok(line) => line,
                Err(error) => return Some(Err(error)),
            };
            if let Err(cause) = parse(line, &mut self.ready) {
                let path = self.lines.path.clone();
                let line = self.lines.number;
                let cause = bulkhead_proto::text::printable(&cause);
                return Some(Err(LogError::Damaged { path, line, cause }));
            }
        }
        self.ready.pop_front().map(Ok)
    }
}

/// The decisions in one line of the log, as far as it can be read.
pub fn decisions_in(line: &[u8]) -> VecDeque<Decision> {
    let mut decisions = VecDeque::new();
    let _ = parse(line, &mut decisions);
    decisions
}

fn parse(line: &[u8], decisions: &mut VecDeque<Decision>) -> Result<(), String> {
    // Spans repeat what the log records say.
    if line.starts_with(br#"{"resourceSpans":"#)
        || line.trim_ascii().is_empty()
        || crate::is_agents_line(line)
    {
        return Ok(());
    }
    let export: Export = serde_json::from_slice(line)
        .map_err(|error| format!("it is not OTLP-JSON (column {})", error.column()))?;
    for mut logs in export.resource_logs {
        let run_id = logs.resource.text(names::RUN_ID).unwrap_or_default();
        let scopes = logs.scope_logs.into_iter();
        let scopes = scopes.filter(|logs| logs.scope.name == names::POLICY_SCOPE);
        for record in scopes.flat_map(|logs| logs.log_records) {
            decisions.push_back(record.into_decision(&run_id)?);
        }
    }
    Ok(())
}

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

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Record {
    time_unix_nano: String,
    attributes: Vec<Attribute>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Attribute {
    key: String,
    value: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Value {
    string_value: Option<String>,
    int_value: serde_json::Value,
    array_value: Array,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Array {
    values: Vec<Value>,
}

impl Record {
    fn into_decision(mut self, run_id: &str) -> Result<Decision, String> {
        let nanoseconds = self.time_unix_nano.parse().map_err(|_| "a decision has no time")?;
        let verdict = match self.required(names::VERDICT)?.as_str() {
            "permit" => Verdict::Permit,
            "deny" => Verdict::Deny,
            _ => return Err("a verdict is neither permit nor deny".into()),
        };
        let words = self.take(names::COMMAND_ARGS).unwrap_or_default().array_value.values;
        let findings = self.take(names::FINDINGS).unwrap_or_default().array_value.values;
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
            method: self.text(names::HTTP_METHOD),
            args: words.into_iter().skip(1).filter_map(|word| word.string_value).collect(),
            subcommand: self.text(names::SUBCOMMAND),
            cwd: self.text(names::WORKING_DIRECTORY),
            description: self.text(names::DESCRIPTION),
            reason: self.text(names::REASON),
            findings: findings.into_iter().filter_map(|kind| kind.string_value).collect(),
            scores: self.named(names::SCORE, |value| value.int_value.as_str()?.parse().ok()),
            score_failures: self.named(names::SCORE_FAILURE, |value| value.string_value.clone()),
        })
    }

    /// The attributes whose keys begin with `prefix`, by the rest of the key.
    fn named<T>(&self, prefix: &str, read: impl Fn(&Value) -> Option<T>) -> BTreeMap<String, T> {
        let entry = |Attribute { key, value }: &Attribute| {
            Some((key.strip_prefix(prefix)?.into(), read(value)?))
        };
        self.attributes.iter().filter_map(entry).collect()
    }

    fn required(&mut self, key: &str) -> Result<String, String> {
        self.text(key).ok_or_else(|| format!("a decision has no {key}"))
    }

    fn text(&mut self, key: &str) -> Option<String> {
        self.take(key)?.string_value
    }

    fn take(&mut self, key: &str) -> Option<Value> {
        let attribute = self.attributes.iter_mut().find(|attribute| attribute.key == key)?;
        Some(std::mem::take(&mut attribute.value))
    }
}
