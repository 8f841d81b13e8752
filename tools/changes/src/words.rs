//! How runs, steps, paths and sizes are put to a person. None of this text is escaped yet.

use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use bulkhead_changes::{Run, StepId, Timeline};
use bulkhead_proto::text::{as_text, printable};

use crate::Result;

const COMMAND_CHARACTERS: usize = 160;
const SHORT_OBJECT_ID: usize = 7;

pub(crate) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// From the run's workspace, if it lies there.
pub(crate) fn path(path: &Path, run: &Run) -> String {
    match as_text(path.strip_prefix(&*run.record.workspace).unwrap_or(path)) {
        inside if inside.is_empty() => ".".into(),
        other => other,
    }
}

pub(crate) fn time(nanoseconds: u64) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_nanos(nanoseconds)).to_string()
}

pub(crate) fn size(bytes: u64) -> String {
    let units = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")];
    match units.into_iter().find(|(unit, _)| bytes >= *unit) {
        Some((unit, name)) => format!("{:.1} {name}", bytes as f64 / unit as f64),
        None => format!("{bytes} B"),
    }
}

/// The start of an object's id, or the whole name of a ref.
pub(crate) fn ref_value(value: &str) -> &str {
    value.get(..SHORT_OBJECT_ID).filter(|_| !value.contains('/')).unwrap_or(value)
}

/// A command on one short line.
pub(crate) fn brief(command: &str) -> String {
    let line = command.split_whitespace().collect::<Vec<_>>().join(" ");
    match line.char_indices().nth(COMMAND_CHARACTERS) {
        Some((cut, _)) => format!("{}…", line.split_at(cut).0),
        None => line,
    }
}

pub(crate) fn step_id(step: StepId, timeline: &Timeline) -> String {
    format!("{}.{}", timeline.runs.get(step.run).map_or("", Run::short_id), step.number)
}

/// The whole command, or what stands for one.
pub(crate) fn step_command(step: StepId, timeline: &Timeline) -> String {
    match timeline.steps.get(&step).filter(|step| !step.command.is_empty()) {
        Some(step) if step.is_session => format!("(edits by {})", step.command),
        Some(step) => step.command.clone(),
        None => "(a program that was already running)".into(),
    }
}

/// Lines up the columns. The first row is their headings.
pub(crate) fn table<const N: usize>(rows: &[[String; N]]) -> Vec<String> {
    let rows: Vec<_> = rows.iter().map(|row| row.each_ref().map(|cell| printable(cell))).collect();
    let width =
        |column: usize| rows.iter().filter_map(|row| Some(row.get(column)?.chars().count())).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or_default());
    let line = |row: &[String; N]| {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

/// Prints lines on standard output, escaped.
pub(crate) fn print(lines: &[String]) -> Result<()> {
    let text: String = lines.iter().map(|line| printable(line) + "\n").collect();
    Ok(bulkhead_launcher::output::write_stdout(text.as_bytes())?)
}

pub(crate) fn json_line(value: &serde_json::Value) -> String {
    bulkhead_proto::text::printable_json(&value.to_string())
}
