//! The decision log's format, its writer, and the reader behind `bulkhead log`.
//!
//! Trusts nothing in the file: paths, hosts and arguments in it came from an agent, and it may be
//! damaged or still being written.

mod chain;
mod decision;
mod files;
pub mod names;
pub mod otlp;
mod reader;
mod rotation;
#[cfg(test)]
mod tests;
mod verify;
mod writer;

use std::collections::VecDeque;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use chain::Mark;
pub use decision::{Decision, Verdict};
use reader::Reader;
pub use reader::{LineError, decisions_in};
pub use rotation::{open_log, rotate_log};
pub use verify::{Verified, verify};
pub use writer::{Rotation, Writer};

/// The log's name inside a box's log folder.
pub const FILE_NAME: &str = "records.jsonl";

const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Default)]
pub struct ShowOptions {
    /// One JSON object for each decision, in place of the line for people.
    pub json: bool,
    /// Keep waiting for new decisions.
    pub follow: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error("the decision log fails verification at {place}: {cause}")]
    Broken { place: String, cause: String },
    #[error("line {line} of the decision log {} is damaged: {cause}", path.display())]
    Damaged { path: PathBuf, line: u64, cause: LineError },
    #[error("this box has no decision log yet: its first run creates {}", path.display())]
    Missing { path: PathBuf },
    #[error("cannot print the decisions: {0}")]
    Output(io::Error),
    #[error("cannot read the decision log {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
}

/// Whether this is a single line whose first attribute says that the agent is its source. Such a
/// line is never read as a decision.
pub fn is_agents_line(line: &[u8]) -> bool {
    let signal = ["Logs", "Spans", "Metrics"].into_iter().find_map(|signal| {
        line.strip_prefix(
            format!(r#"{{"resource{signal}":[{{"resource":{{"attributes":["#).as_bytes(),
        )
    });
    let is_one_line =
        line.iter().position(|byte| *byte == b'\n').is_some_and(|at| at + 1 == line.len());
    let source = format!(r#"{{"key":"{}","value":{{"stringValue":"agent"}}}}"#, names::SOURCE);
    is_one_line
        && signal.is_some_and(|rest| chain::without_stamp(rest).starts_with(source.as_bytes()))
}

/// The logged decisions, oldest first. A damaged line gives one error and the rest follows. An
/// unfinished last line is left out.
pub fn decisions(
    log_folder: &Path,
) -> Result<impl Iterator<Item = Result<Decision, LogError>> + use<>, LogError> {
    Reader::open(log_folder)
}

/// The final denials that are logged from now on, and the requests that only shadow mode lets pass.
/// Whatever cannot be read is left out.
pub fn denials_from_now(log_folder: &Path) -> io::Result<impl Iterator<Item = Decision> + use<>> {
    let mut lines = files::Lines::open_at_end(log_folder)?;
    // A run has very many permits, so only a line with one of these words is parsed.
    let words = [r#""deny""#, r#""shadowed""#].map(memchr::memmem::Finder::new);
    let next_line = move || {
        let line = lines.next().ok()??;
        let may_hold_one = words.iter().any(|word| word.find(line).is_some());
        Some(if may_hold_one { decisions_in(line) } else { VecDeque::new() })
    };
    let is_wanted = |it: &Decision| it.cause == "shadowed" || it.is_refusal();
    Ok(std::iter::from_fn(next_line).flatten().filter(is_wanted))
}

/// Prints every readable decision, then fails if a line was damaged. Output that is closed early,
/// as by `head`, is not a failure.
pub fn show(
    log_folder: &Path,
    options: &ShowOptions,
    out: &mut impl Write,
) -> Result<(), LogError> {
    match print(Reader::open(log_folder)?, options, &mut BufWriter::new(out)) {
        Err(LogError::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

fn print(mut reader: Reader, options: &ShowOptions, out: &mut impl Write) -> Result<(), LogError> {
    loop {
        let mut first_error = None;
        for decision in &mut reader {
            match decision {
                Ok(decision) if options.json => writeln!(out, "{}", decision.to_json()),
                Ok(decision) => writeln!(out, "{decision}"),
                Err(error) => {
                    first_error.get_or_insert(error);
                    Ok(())
                }
            }
            .map_err(LogError::Output)?;
        }
        out.flush().map_err(LogError::Output)?;
        match first_error {
            Some(error) => return Err(error),
            None if options.follow => std::thread::sleep(FOLLOW_INTERVAL),
            None => return Ok(()),
        }
    }
}
