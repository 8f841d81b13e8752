//! The portable engine's shell and Python: one process for each call, on bashkit and its CPython.
//!
//! Nothing trusts this process. It runs in a sandbox that shows no governed file, has the files
//! checkpoint make each call on one, and asks the shell checkpoint before each command.
//!
//! Start with `job`, which stands in for a process. `shell` interprets a script and passes each
//! command to `command`, which asks for the permit. `utilities` holds the programs that then run
//! here. All of them reach files through `files`, and bashkit does so through `view`.

mod command;
mod condition;
mod escape;
mod files;
mod job;
mod notice;
mod options;
mod poll;
mod python;
mod shell;
mod stop;
mod utilities;
mod view;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};

use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, umask};

use crate::files::Files;
use crate::job::{EmbeddedPrograms, FAILED, Job, Process};
use crate::stop::Stop;

pub fn main() -> ExitCode {
    let mut words = std::env::args_os().map(escape::word);
    let name = words.next().unwrap_or_else(|| "bash".into());
    let args: Vec<String> = words.collect();
    // Each stage of a pipeline holds six descriptors, and macOS starts a process with 256.
    let limit = getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < 4096) {
        let current = Some(limit.maximum.unwrap_or(4096).min(4096));
        let _ = setrlimit(Resource::Nofile, Rlimit { current, ..limit });
    }
    let started = first_job().and_then(|job| {
        job::thread(move || {
            if job::base_name(&name).starts_with("python") {
                python::run(&job, &args)
            } else {
                shell::run(&job, &name, &args)
            }
        })
    });
    let status = match started {
        Ok(thread) => thread.join().unwrap_or(FAILED),
        Err(error) => {
            notice::say(&format!("the interpreter could not start: {error}"));
            FAILED
        }
    };
    ExitCode::from(status as u8)
}

/// Builds the outermost job from this process's environment and standard streams.
fn first_job() -> io::Result<Job> {
    let mut env: BTreeMap<String, String> = std::env::vars_os()
        .map(|(name, value)| (escape::word(name), escape::word(value)))
        .collect();
    // These variables configure the interpreter, so scripts do not inherit them.
    let mut take_path = |name: &str| env.remove(name).map(|value| escape::path(&value));
    let files = Files::new(take_path("BULKHEAD_FILES_SOCKET"));
    let shell_socket = take_path("BULKHEAD_SHELL_SOCKET");
    if let Some(path) = take_path(notice::RELAY_VARIABLE) {
        notice::relay_to(&path);
    }
    let cwd = take_path("BULKHEAD_CWD").filter(|cwd| cwd.is_absolute());
    let embedded = EmbeddedPrograms { names: utilities::names().collect(), run: utilities::run };
    let duplicate = |descriptor: BorrowedFd<'_>| {
        descriptor.try_clone_to_owned().map(|owned| Arc::new(File::from(owned)))
    };
    Ok(Job {
        process: Arc::new(Process { files, shell_socket, embedded, submitted: OnceLock::new() }),
        env,
        cwd: cwd.unwrap_or_else(|| PathBuf::from("/")),
        // From here on each mode is masked by its job's umask, which a script may loosen.
        umask: umask(Mode::empty()).bits() as _,
        depth: 0,
        command: 0,
        stdin: duplicate(io::stdin().as_fd())?,
        stdout: duplicate(io::stdout().as_fd())?,
        stderr: duplicate(io::stderr().as_fd())?,
        substitutions: BTreeMap::new(),
        stop: Stop::default(),
    })
}
