//! The tools for a policy's author. They run as the operator, outside any box. Only `reset` changes anything.
//!
//! What they read from the journal is an agent's text. Each line is escaped as it is printed, and each string that goes
//! into a rule is written by [`bulkhead_policy::policy::Text`].

mod budgets;
mod check;
mod evidence;
mod explain;
mod journal;
mod learn;
mod memory_history;
mod recording;
mod replay;
mod request_text;
mod reset;
mod scenario;
mod simulator;
mod suite;
mod words;

use std::io::{Read, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bulkhead_cli_args::{Describe, Described, Subject, Verb};
use bulkhead_policy::policy::{Origin, Policy, large_stack_thread};
use bulkhead_policy::vocabulary::Vocabulary;
use bulkhead_proto::text::{as_text, printable};

const MAX_FILE_BYTES: u64 = 1 << 20;

type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

/// Whether the verb found all to be well, or why it could not be carried out.
type Outcome = Result<bool>;

/// A policy as it stands in its file, and the box that it is for.
struct Draft {
    described: Described,
    path: String,
    text: String,
    /// What the box's preset would add.
    added: String,
}

pub fn main() -> ExitCode {
    let verb = Verb::of_this_process();
    let describe: Describe = bulkhead_launcher::describe_box;
    let perform = move || match verb {
        Verb::Check(options) => check::run(options, describe),
        Verb::Test(options) => suite::run(&options, describe),
        Verb::Explain(options) => explain::run(&options, describe),
        Verb::Replay(options) => replay::run(&options, describe),
        Verb::Learn(options) => learn::run(&options, describe),
        Verb::Budgets(options) => budgets::run(&options, describe),
        Verb::Reset(options) => reset::run(&options, describe),
    };
    let thread = large_stack_thread("policy".into()).spawn(perform).map_err(Box::from);
    match thread.and_then(|thread| thread.join().unwrap_or(Err("an internal error".into()))) {
        Ok(true) => return ExitCode::SUCCESS,
        Ok(false) => {}
        Err(error) => format!("bulkhead: error: {error}").lines().for_each(remark),
    }
    ExitCode::FAILURE
}

impl Draft {
    /// With `needs_box`, there must be a config even if a policy is named.
    fn open(
        Subject { config, policy }: &Subject,
        describe: Describe,
        needs_box: bool,
    ) -> Result<Self> {
        Self::of(describe(config.as_deref(), policy.is_some() && !needs_box)?, policy.as_deref())
    }

    fn of(described: Described, file: Option<&Path>) -> Result<Self> {
        let own = described.policy.clone();
        let added = described.added.clone();
        let (path, text) = match (file, own) {
            (Some(file), _) => (as_text(file), read_text(file)?),
            (None, Some(own)) => own.map(|own| (own.path, own.text))?,
            (None, None) => {
                return Err("the config names no policy\n  fix: add `policy = \"policy.dw\"`, or pass --policy".into());
            }
        };
        Ok(Self { described, path, text, added })
    }

    fn vocabulary(&self) -> Result<Vocabulary> {
        let Described { home, labels, fields, scores, servers, .. } = &self.described;
        Ok(Vocabulary::new(home, labels, fields)?.with_scores(scores).with_servers(servers)?)
    }

    fn load(&self, added: &str, vocabulary: &Vocabulary) -> Result<Policy> {
        let text =
            self.with_shared_rules() + Origin::Run.part("<flags and preset>", added).as_str();
        Ok(Policy::load(&self.path, &text, vocabulary)?.0)
    }

    fn with_shared_rules(&self) -> String {
        self.text.clone() + self.described.shared.as_str()
    }

    /// Extends the policy's labels to git's objects, as a box that started now would.
    fn with_git_objects(&self, policy: Policy, vocabulary: &Vocabulary) -> Policy {
        let Some(search) = &self.described.search_git else { return policy };
        policy.with_git_objects(&search(&self.with_shared_rules()), vocabulary)
    }
}

/// Reads a text file, without its byte order mark.
fn read_text(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let shown = printable(&as_text(path));
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| format!("cannot read {shown}: {error}"))? as u64 > MAX_FILE_BYTES {
        return Err(format!(
            "{shown} is larger than 1 MiB\n  fix: check that this is the right file, or split it"
        ));
    }
    let text = str::from_utf8(&bytes).map_err(|error| {
        let line =
            bytes.iter().take(error.valid_up_to()).filter(|byte| **byte == b'\n').count() + 1;
        format!("{shown}:{line}: this line is not UTF-8 text\n  fix: save the file as UTF-8")
    })?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text).into())
}

/// Prints one line of the result. Output that is closed early, as by `head`, is no failure.
fn say(line: impl AsRef<str>) {
    let _ = writeln!(std::io::stdout(), "{}", printable(line.as_ref()));
}

/// Prints one line to standard error.
fn remark(line: &str) {
    let _ = writeln!(std::io::stderr(), "{}", printable(line));
}

/// Formats a time in nanoseconds as `bulkhead log` does.
fn moment(time: i64) -> String {
    let time = UNIX_EPOCH + Duration::from_nanos(time.max(0).unsigned_abs());
    humantime::format_rfc3339_seconds(time).to_string()
}

fn nanoseconds(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().try_into().unwrap_or(i64::MAX)
}

/// Formats a duration in whole seconds.
fn span(nanoseconds: i64) -> String {
    match Duration::from_nanos(nanoseconds.max(0).unsigned_abs()).as_secs() {
        seconds @ 1.. if seconds % 3600 == 0 => format!("{}h", seconds / 3600),
        seconds => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
    }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
