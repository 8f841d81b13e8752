//! `bulkhead runs`, `diff`, `undo`, `redo`, `accept`, `list` and `clean`.
//!
//! Runs with the operator's rights, on names and content that an agent chose. So it follows no link in a project, writes
//! only in a run's roots, and escapes whatever it prints.

mod accept;
mod boxes;
mod clean;
mod diff;
mod held;
mod report;
mod runs;
mod scratch_git;
mod selection;
mod space;
mod target;
mod undo;
mod words;

use std::process::ExitCode;

use bulkhead_cli_args::changes::Verb;

type Result<T> = bulkhead_launcher::Result<T>;

pub fn main() -> ExitCode {
    let done = match Verb::of_this_process() {
        Verb::Runs(options) => runs::show(&options),
        Verb::Diff(options) => diff::show(&options),
        Verb::Undo(options) => undo::undo(&options),
        Verb::Redo(options) => undo::redo(options),
        Verb::Accept(options) => accept::accept(&options),
        Verb::List(options) => space::list(&options),
        Verb::Clean(options) => clean::clean(&options),
    };
    done.unwrap_or_else(|error| {
        bulkhead_launcher::print_error(&error.to_string());
        ExitCode::FAILURE
    })
}
