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
mod options;
mod patch;
mod paths;
mod sed;
mod streams;
mod tr;
mod xargs;

use std::io;

use bulkhead_proto::programs::SHELLS;

pub use self::options::Options;
use crate::job::{Job, unsupported};
use crate::{notice, shell};

type Utility = fn(&Job, &[String]) -> io::Result<i32>;

const OWN: &[(&str, Utility)] = &[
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
    let own = OWN.iter().map(|(name, _)| *name);
    own.chain(bundled::names()).chain([SHELLS, PYTHONS, host::REPORTERS].concat())
}

pub fn is_embedded(name: &str) -> bool {
    names().any(|embedded| embedded == name)
}

pub fn run(job: &Job, name: &str, args: &[String]) -> i32 {
    let ran = if SHELLS.contains(&name) {
        Ok(shell::run(job, name, args))
    } else if host::REPORTERS.contains(&name) {
        host::report(job, name, args)
    } else if let Some((_, utility)) = OWN.iter().find(|(own, _)| *own == name) {
        utility(job, args)
    } else if bundled::names().any(|bundled| bundled == name) {
        bundled::run(job, name, args)
    } else {
        Err(unsupported("running this in the shell's own process"))
    };
    ran.unwrap_or_else(|error| job.failure(name, &error))
}

/// Runs on each operand, even after one fails. `doing` begins the message for a failure.
fn each(
    job: &Job,
    doing: &str,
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
                let quote = if doing.ends_with(':') { "" } else { "'" };
                let reason = notice::reason(&error);
                job.complain(&format!("{doing} {quote}{operand}{quote}: {reason}"));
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

/// `name` in the folder that was typed as `folder`.
fn inside(folder: &str, name: &str) -> String {
    format!("{}/{name}", folder.trim_end_matches('/'))
}
