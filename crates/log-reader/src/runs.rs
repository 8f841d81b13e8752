//! Finds the run that the operator has named.

use std::path::Path;

use bulkhead_audit_log::{is_agents_line, names};
use memchr::memmem;

use crate::error::LogError;
use crate::lines::{Keywords, Lines};

const LAST: &str = "last";
const RUNS_SHOWN: usize = 5;
const DIGITS_SHOWN: usize = 8;

#[derive(Debug, thiserror::Error)]
pub enum RunError {
    #[error(transparent)]
    Log(#[from] LogError),
    #[error(
        "{count} runs have an id that starts with {prefix:?}, such as {some}\n  fix: give more of the id"
    )]
    Ambiguous { prefix: String, count: usize, some: String },
    #[error("the log has no run yet")]
    NoRun,
    #[error(
        "the log has no run {name:?}\n  fix: write `{LAST}`, or the start of a run's id; the latest are {some}"
    )]
    Unknown { name: String, some: String },
}

/// Returns the whole id of the run that `name` stands for: `last`, or the start of just one id.
pub fn find_run(log_folder: &Path, name: &str) -> Result<String, RunError> {
    let runs = runs(log_folder)?;
    let last = runs.last().ok_or(RunError::NoRun)?;
    if name == LAST {
        return Ok(last.clone());
    }
    let prefix = name.to_ascii_lowercase();
    let found: Vec<_> = runs.iter().filter(|id| id.starts_with(&prefix)).cloned().collect();
    match found.as_slice() {
        [] => Err(RunError::Unknown { name: name.into(), some: latest(&runs) }),
        [id] => Ok(id.clone()),
        several => Err(RunError::Ambiguous { prefix, count: several.len(), some: latest(several) }),
    }
}

/// The ids of the runs in the log, oldest first.
fn runs(log_folder: &Path) -> Result<Vec<String>, LogError> {
    let attribute = format!(r#"{{"key":"{}","value":{{"stringValue":""#, names::RUN_ID);
    let finder = memmem::Finder::new(&attribute);
    let reset = Keywords::new(&[names::RULE_RESET]);
    let mut runs = Vec::<String>::new();
    let mut lines = Lines::open(log_folder)?;
    while let Some(line) = lines.next()? {
        let rest = finder.find(line).and_then(|start| line.get(start + attribute.len()..));
        let id = rest.and_then(|rest| rest.split(|byte| *byte == b'"').next()).unwrap_or_default();
        let is_new = !id.is_empty() && !runs.iter().rev().any(|known| known.as_bytes() == id);
        // A reset of a box that is stopped has an id of its own, and is no run.
        if is_new && !is_agents_line(line) && !reset.any_in(line) {
            runs.push(String::from_utf8_lossy(id).into());
        }
    }
    Ok(runs)
}

fn latest(ids: &[String]) -> String {
    let short = |id: &String| id.chars().take(DIGITS_SHOWN).collect::<String>();
    ids.iter().rev().take(RUNS_SHOWN).map(short).collect::<Vec<_>>().join(", ")
}
