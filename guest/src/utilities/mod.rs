//! The utilities that run in this process once they are permitted.
//!
//! Most are bashkit's. One is written here where bashkit's would invent an answer, ignore options
//! that agents use, or need all of an endless input.

mod archives;
mod bundled;
mod chmod;
mod copying;
mod curl;
mod diff;
mod host;
mod launchers;
mod listing;
mod patch;
mod paths;
mod sed;
mod streams;
mod tr;
mod xargs;

use std::io;

use bulkhead_proto::programs::SHELLS;

use crate::job::Job;
use crate::notice::{self, unsupported};
use crate::shell;

type Utility = fn(&Job, &[String]) -> io::Result<i32>;

const WRITTEN_HERE: &[(&str, Utility)] = &[
    ("cat", streams::cat),
    ("chmod", chmod::chmod),
    ("cp", copying::cp),
    ("curl", curl::curl),
    ("diff", diff::diff),
    ("env", launchers::env),
    ("gunzip", archives::gunzip),
    ("gzip", archives::gzip),
    ("head", streams::head),
    ("link", copying::ln),
    ("ln", copying::ln),
    ("ls", listing::ls),
    ("mkdir", copying::mkdir),
    ("mktemp", copying::mktemp),
    ("mv", copying::mv),
    ("nohup", launchers::nohup),
    ("patch", patch::patch),
    ("printenv", launchers::printenv),
    ("readlink", paths::readlink),
    ("realpath", paths::realpath),
    ("rm", copying::rm),
    ("seq", streams::seq),
    ("sleep", launchers::sleep),
    ("stat", listing::stat),
    ("tar", archives::tar),
    ("tee", streams::tee),
    ("timeout", launchers::timeout),
    ("tr", tr::tr),
    ("which", launchers::which),
    ("xargs", xargs::xargs),
    ("yes", streams::yes),
    ("zcat", archives::zcat),
];

/// The checkpoint starts these itself, in Python's sandbox.
const PYTHONS: &[&str] = &["python", "python3"];

pub fn names() -> impl Iterator<Item = &'static str> {
    let own = WRITTEN_HERE.iter().map(|(name, _)| *name);
    own.chain(bundled::names()).chain([SHELLS, PYTHONS, host::REPORTERS].concat())
}

/// Runs an embedded program that has been permitted, and returns its exit status.
pub fn run(job: &Job, name: &str, args: &[String]) -> i32 {
    let result = if SHELLS.contains(&name) {
        Ok(shell::run(job, name, args))
    } else if host::REPORTERS.contains(&name) {
        host::report(job, name, args)
    } else if let Some((_, utility)) = WRITTEN_HERE.iter().find(|(own, _)| *own == name) {
        utility(job, args)
    } else if bundled::names().any(|bundled| bundled == name) {
        bundled::run(job, name, args)
    } else {
        Err(unsupported("running this in the shell's own process"))
    };
    result.unwrap_or_else(|error| job.failure(name, &error))
}

/// Runs `work` on each operand, even after one fails, and returns 1 if any did. `error_prefix`
/// begins the message for a failure.
fn for_each_operand(
    job: &Job,
    error_prefix: &str,
    operands: &[String],
    mut work: impl FnMut(&str) -> io::Result<()>,
) -> io::Result<i32> {
    let mut status = 0;
    for operand in operands {
        job.stop.check()?;
        match work(operand) {
            Ok(()) => {}
            Err(error) if ends_the_command(job, &error) => return Err(error),
            Err(error) => {
                let quote = if error_prefix.ends_with(':') { "" } else { "'" };
                let reason = notice::reason(&error);
                job.print_error(&format!("{error_prefix} {quote}{operand}{quote}: {reason}"));
                status = 1;
            }
        }
    }
    Ok(status)
}

fn ends_the_command(job: &Job, error: &io::Error) -> bool {
    job.stop.signal().is_some()
        || matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::Unsupported)
}

/// Joins a name to a folder as it was typed, which keeps the user's form in messages.
fn join_path(folder: &str, name: &str) -> String {
    format!("{}/{name}", folder.trim_end_matches('/'))
}
