//! Follows a box's log, and keeps its newest decisions in memory. They are filtered and counted here, so
//! the page is sent at most a hundred at a time.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bulkhead_audit_log::Decision;
use bulkhead_proto::lock;
use serde_json::{Value, json};

const MAX_KEPT: usize = 250_000;
const MAX_TEXT_BYTES: usize = 128 << 20;
const PAGE_ROWS: usize = 100;
const RULES_SHOWN: usize = 8;
const BARS: u64 = 40;
const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);

/// The parameters in a request's URL.
pub type Query = BTreeMap<String, String>;

pub struct Decisions(Arc<Mutex<DecisionBuffer>>);

#[derive(Default)]
struct DecisionBuffer {
    rows: VecDeque<Row>,
    /// How many decisions have been read. It is the number of the newest row.
    total_read: u64,
    text_bytes: usize,
    /// The error for the first line of the log that could not be read.
    log_error: Option<String>,
}

struct Row {
    number: u64,
    decision: Decision,
    /// The decision as `bulkhead log` prints it, in lowercase, for text searches.
    text: String,
}

impl Decisions {
    /// Starts a thread that reads the log in `folder` as it grows.
    pub fn follow(folder: PathBuf) -> std::io::Result<Self> {
        let buffer = Arc::default();
        let reader = Self(Arc::clone(&buffer));
        std::thread::Builder::new()
            .name("log".into())
            .spawn(move || reader.read_forever(&folder))?;
        Ok(Self(buffer))
    }

    /// Returns one page of the decisions that match the query, newest first. With `before`, the
    /// page starts below that number.
    pub fn page(&self, query: &Query) -> Value {
        let parameter =
            |key: &str| query.get(key).map(String::as_str).filter(|value| !value.is_empty());
        let words: Vec<_> = parameter("text")
            .unwrap_or_default()
            .split_whitespace()
            .map(str::to_lowercase)
            .collect();
        let verdict = parameter("verdict");
        let action = parameter("action");
        let caller = parameter("caller");
        let rule = parameter("rule");
        let matches = |Row { decision, text, .. }: &&Row| {
            verdict.is_none_or(|it| it == decision.verdict.as_str() || it == decision.cause)
                && action.is_none_or(|it| decision.action.starts_with(it))
                && caller.is_none_or(|it| decision.caller.starts_with(it))
                && rule.is_none_or(|it| it == decision.rule)
                && words.iter().all(|word| text.contains(word))
        };
        let before = parameter("before").and_then(|it| it.parse().ok()).unwrap_or(u64::MAX);
        let buffer = lock(&self.0);
        let found: Vec<_> = buffer.rows.iter().rev().filter(matches).collect();
        let newer = found.partition_point(|row| row.number >= before);
        let rows: Vec<_> = found
            .iter()
            .skip(newer)
            .take(PAGE_ROWS)
            .map(|row| json!({ "number": row.number, "decision": row.decision }))
            .collect();
        json!({ "kept": buffer.rows.len(), "matching": found.len(), "newer": newer, "rows": rows, "log_error": buffer.log_error })
    }

    /// Counts the denials by rule, and in a histogram from the oldest kept decision until now.
    pub fn denials(&self) -> Value {
        let seconds =
            |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let buffer = lock(&self.0);
        let end = seconds(SystemTime::now()) + 1;
        let oldest = buffer.rows.front().map_or(end, |row| seconds(row.decision.time));
        let width = end.saturating_sub(oldest).div_ceil(BARS).max(1);
        let start = end.saturating_sub(width * BARS);
        let mut bars = [0_u64; BARS as usize];
        let mut by_rule = BTreeMap::<&str, u64>::new();
        for decision in buffer.rows.iter().map(|row| &row.decision).filter(|it| it.is_refusal()) {
            *by_rule.entry(&decision.rule).or_default() += 1;
            let bar = (seconds(decision.time).saturating_sub(start) / width).min(BARS - 1);
            if let Some(count) = bars.get_mut(bar as usize) {
                *count += 1;
            }
        }
        let mut rules: Vec<_> = by_rule.into_iter().collect();
        rules.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        rules.truncate(RULES_SHOWN);
        json!({ "start": start, "width": width, "bars": bars.as_slice(), "rules": rules })
    }

    /// Returns a decision as JSON for `policy explain --decision`. A command's arguments are left
    /// out, since they are not needed and may be too long for a command line.
    pub fn json_for_explain(&self, number: u64) -> Option<String> {
        let buffer = lock(&self.0);
        let row = buffer.rows.get(number.checked_sub(buffer.rows.front()?.number)? as usize)?;
        serde_json::to_string(&Decision { args: Vec::new(), ..row.decision.clone() }).ok()
    }

    fn read_forever(&self, folder: &Path) {
        let mut log = None;
        loop {
            // A box that has not run yet has no log, so opening it is tried again each time.
            log = log.or_else(|| bulkhead_log_reader::decisions(folder).ok());
            for decision in log.iter_mut().flatten() {
                match decision {
                    Ok(decision) => lock(&self.0).add(decision),
                    Err(error) => drop(lock(&self.0).log_error.get_or_insert(error.to_string())),
                }
            }
            std::thread::sleep(FOLLOW_INTERVAL);
        }
    }
}

impl DecisionBuffer {
    fn add(&mut self, decision: Decision) {
        let text = bulkhead_log_reader::line_of(&decision).to_lowercase();
        self.total_read += 1;
        self.text_bytes += text.len();
        self.rows.push_back(Row { number: self.total_read, decision, text });
        while (self.rows.len() > MAX_KEPT || self.text_bytes > MAX_TEXT_BYTES)
            && let Some(oldest) = self.rows.pop_front()
        {
            self.text_bytes -= oldest.text.len();
        }
    }
}
