//! The utilities that run in this process once they are permitted.
//!
//! The host's own program is used wherever it needs no file (`host`) or can be fed its files (`filters`, `sed`). Those
//! that walk folders or run commands from a program are bashkit's (`bundled`). The rest, which change files, start
//! commands or must stream, are written here.

mod archives;
mod bundled;
mod chmod;
mod copying;
mod curl;
mod diff;
mod filters;
mod find;
mod host;
mod launchers;
mod listing;
mod patch;
mod paths;
mod rg;
mod sed;
mod staging;
mod streams;
mod touch;
mod xargs;

use std::io;
use std::path::PathBuf;

use bulkhead_proto::programs::SHELLS;

use crate::condition::{self, Descriptor, Tester};
use crate::files::attributes;
use crate::job::Job;
use crate::notice::{self, unsupported};
use crate::shell;

type Utility = fn(&Job, &[String]) -> io::Result<i32>;

const WRITTEN_HERE: &[(&str, Utility)] = &[
    ("[", |job, args| test(job, "[", args)),
    ("cat", streams::cat),
    ("chmod", chmod::chmod),
    ("cp", copying::cp),
    ("curl", curl::curl),
    ("env", launchers::env),
    ("gunzip", archives::gunzip),
    ("gzip", archives::gzip),
    ("head", streams::head),
    ("install", copying::install),
    ("link", copying::link),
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
    ("rmdir", copying::rmdir),
    ("sed", sed::sed),
    ("sleep", launchers::sleep),
    ("stat", listing::stat),
    ("tar", archives::tar),
    ("tee", streams::tee),
    ("test", |job, args| test(job, "test", args)),
    ("timeout", launchers::timeout),
    ("touch", touch::touch),
    ("unlink", copying::unlink),
    ("which", launchers::which),
    ("xargs", xargs::xargs),
    ("yes", streams::yes),
    ("zcat", archives::zcat),
];

/// The checkpoint starts these itself, in Python's sandbox.
const PYTHONS: &[&str] = &["python", "python3"];

/// A utility that the host lacks is left out. It is then sought in `PATH` like any program, so `command -v` is right.
pub fn names() -> impl Iterator<Item = &'static str> {
    let own = WRITTEN_HERE.iter().map(|(name, _)| *name);
    let of_the_host = host::WITHOUT_FILES.iter().copied().chain(filters::names());
    let of_the_host = of_the_host.filter(|name| host::find(name).is_some());
    own.chain(bundled::names()).chain([SHELLS, PYTHONS].concat()).chain(of_the_host)
}

/// Runs an embedded program that has been permitted, and returns its exit status.
pub fn run(job: &Job, name: &str, args: &[String]) -> i32 {
    let result = if SHELLS.contains(&name) {
        Ok(shell::run(job, name, args))
    } else if host::WITHOUT_FILES.contains(&name) {
        host::run_without_files(job, name, args)
    } else if let Some((_, utility)) = WRITTEN_HERE.iter().find(|(own, _)| *own == name) {
        utility(job, args)
    } else if filters::names().any(|filter| filter == name) {
        filters::run(job, name, args)
    } else if bundled::names().any(|bundled| bundled == name) {
        bundled::run(job, name, args)
    } else {
        Err(unsupported("running this in the shell's own process"))
    };
    result.unwrap_or_else(|error| job.failure(name, &error))
}

/// `test` as a program, which is how `find` and `xargs` run it.
fn test(job: &Job, name: &str, args: &[String]) -> io::Result<i32> {
    let descriptor = |number| {
        let streams = [&job.stdin, &job.stdout, &job.stderr];
        let file = streams.get(usize::try_from(number).ok()?)?;
        let is_terminal = rustix::termios::isatty(file);
        Some(Descriptor { attributes: attributes(file.metadata().ok()?), is_terminal })
    };
    let tester = Tester { job, cwd: &job.cwd, descriptor: &descriptor };
    let result = condition::expression(name, args)
        .and_then(|words| condition::evaluate(words, |_, primary| tester.answer(primary)));
    Ok(match result {
        Ok(is_true) => i32::from(!is_true),
        Err(error) => job.failure(name, &error).max(condition::INVALID),
    })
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

/// Resolves a word that must name a file. The file calls would ignore a slash at its end.
fn file_path(job: &Job, word: &str) -> io::Result<PathBuf> {
    if word.ends_with('/') || word.ends_with("/.") {
        job.files().stat(&job.path(word), true)?;
        return Err(rustix::io::Errno::ISDIR.into());
    }
    Ok(job.path(word))
}
