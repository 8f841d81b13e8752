//! Runs the host's own programs, as children in this sandbox. They see no governed file.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use crate::command::SYSTEM_FOLDERS;
use crate::escape;
use crate::job::{FAILED, Job, NOT_FOUND};
use crate::notice::unsupported;
use crate::options::Options;
use crate::poll::POLL_INTERVAL;

/// These programs only report on the machine or, like `bc`, only calculate. bashkit's versions
/// invent or round their answers.
#[rustfmt::skip]
pub const REPORTERS: &[&str] = &[
    "arch", "bc", "date", "df", "groups", "hostid", "id", "logname", "nproc", "sync", "tty", "uname", "users",
    "who", "whoami",
];

pub fn report(job: &Job, name: &str, args: &[String]) -> io::Result<i32> {
    let parsed = Options::parse(args, "dfrv", &["--file:f", "--reference:r"]).unwrap_or_default();
    let is_file = |word: &str| job.files().quietly().stat(&job.path(word), true).is_ok();
    match name {
        // On macOS, `arch` would run its argument as a program.
        "arch" if !args.is_empty() => return Err(unsupported("an argument")),
        // GNU's `date` takes a file after `-f` and `-r`, but BSD's takes a format and a time.
        "date" if parsed.value("fr").is_some_and(is_file) => {
            return Err(unsupported("naming a file"));
        }
        // The host's `df` runs in `/`, so it would answer for the wrong folder.
        "df" if parsed.operands.iter().any(|word| !word.starts_with('/') && is_file(word)) => {
            return Err(unsupported("naming a file by a relative path"));
        }
        _ => {}
    }
    run(job, name, args.iter().map(|word| escape::path(word).into()).collect(), Path::new("/"))
}

pub fn run(job: &Job, name: &str, args: Vec<OsString>, cwd: &Path) -> io::Result<i32> {
    let mut programs = SYSTEM_FOLDERS.iter().map(|folder| Path::new(folder).join(name));
    let Some(program) = programs.find(|program| program.is_file()) else {
        job.print_error(&format!("bash: {name}: command not found"));
        return Ok(NOT_FOUND);
    };
    let mut child = Command::new(program)
        .args(args)
        .current_dir(cwd)
        .env_clear()
        .envs(job.env.iter().map(|(name, value)| (escape::path(name), escape::path(value))))
        .stdin(job.stdin.try_clone()?)
        .stdout(job.stdout.try_clone()?)
        .stderr(job.stderr.try_clone()?)
        .spawn()?;
    let mut pause = Duration::from_micros(250);
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status.code().or(status.signal().map(|it| 128 + it)).unwrap_or(FAILED));
        } else if let Some(signal) = job.stop.signal() {
            child.kill()?;
            child.wait()?;
            return Ok(128 + signal);
        }
        std::thread::sleep(pause);
        pause = POLL_INTERVAL.min(pause * 2);
    }
}
