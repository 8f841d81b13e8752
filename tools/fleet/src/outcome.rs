//! A task's result, which is printed, stored and queued as one line of JSON.

use bulkhead_audit_log::{Decision, Verdict};
use bulkhead_proto::text::printable_json;
use serde::{Deserialize, Serialize};

use crate::VERSION;

pub const BAD_TASK: i32 = 2;
pub const TIMED_OUT: i32 = 124;
pub const BOX_FAILED: i32 = 125;
/// This stays below the 1 MiB that a NATS server accepts by default.
pub const MAX_RESULT_BYTES: usize = 900 << 10;
const MAX_DECISIONS: usize = 2000;
const MAX_ERROR_BYTES: usize = 4096;

#[derive(Default, Serialize)]
pub struct Outcome {
    version: u32,
    task_id: String,
    pub(crate) line: usize,
    pub(crate) exit_code: i32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) error: Option<String>,
    pub(crate) box_ms: u128,
    denied: usize,
    pub(crate) steps: Vec<StepResult>,
    decisions: Vec<Decision>,
    decisions_omitted: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) worker: Option<String>,
}

#[derive(Serialize)]
pub struct StepResult {
    pub step: String,
    pub command: String,
    pub status: i32,
    pub output: String,
    pub truncated: bool,
    pub ms: u128,
}

/// The fields of a result that a job needs for its totals.
#[derive(Deserialize)]
pub struct Summary {
    pub version: u32,
    pub line: usize,
    pub error: Option<String>,
    pub denied: usize,
}

impl Outcome {
    pub(crate) fn new(id: &str, line: usize) -> Self {
        Self { version: VERSION, task_id: id.into(), line, ..Self::default() }
    }

    pub(crate) fn refusal(id: &str, line: usize, cause: &str) -> Self {
        Self::new(id, line).failed(BAD_TASK, &format!("line {line}: {cause}"))
    }

    pub(crate) fn failed(self, exit_code: i32, error: &str) -> Self {
        let error = error.get(..error.floor_char_boundary(MAX_ERROR_BYTES)).map(String::from);
        Self { exit_code, error, ..self }
    }

    /// Records a decision. Beyond `MAX_DECISIONS`, a denial takes the place of the latest permit.
    pub(crate) fn add(&mut self, decision: Decision) {
        let is_denial = decision.verdict == Verdict::Deny;
        self.denied += usize::from(decision.is_refusal());
        if self.decisions.len() < MAX_DECISIONS || is_denial && self.drop_a_permit() {
            self.decisions.push(decision);
        } else {
            self.decisions_omitted += 1;
        }
    }

    /// Returns the result as one line of JSON. Its largest part is halved until it fits in
    /// `limit` bytes, or nothing is left to halve.
    pub fn into_line(mut self, limit: usize) -> String {
        let size = |json: serde_json::Result<Vec<u8>>| json.map_or(0, |json| json.len());
        loop {
            let line = printable_json(&serde_json::to_string(&self).unwrap_or_default());
            let texts = self
                .steps
                .iter()
                .map(|step| step.output.len().max(step.step.len()).max(step.command.len()));
            let longest = texts.max().unwrap_or_default();
            if line.len() <= limit || longest == 0 && self.decisions.is_empty() {
                return line;
            } else if longest == 0
                || size(serde_json::to_vec(&self.decisions)) > size(serde_json::to_vec(&self.steps))
            {
                for _ in 0..self.decisions.len().div_ceil(2) {
                    if !self.drop_a_permit() && self.decisions.pop().is_some() {
                        self.decisions_omitted += 1;
                    }
                }
            } else {
                for step in &mut self.steps {
                    step.cut(longest / 2);
                }
            }
        }
    }

    fn drop_a_permit(&mut self) -> bool {
        let last = self.decisions.iter().rposition(|decision| decision.verdict == Verdict::Permit);
        let Some(index) = last else { return false };
        self.decisions_omitted += 1;
        self.decisions.remove(index);
        true
    }
}

impl StepResult {
    fn cut(&mut self, bytes: usize) {
        for text in [&mut self.output, &mut self.step, &mut self.command] {
            self.truncated |= text.len() > bytes;
            text.truncate(text.floor_char_boundary(bytes));
        }
    }
}
