//! The portable engine's shell and Python: one process for each call, on bashkit and its CPython.
//!
//! Nothing trusts this process. It runs in a sandbox that shows no governed file, has the files
//! checkpoint make each call on one, and asks the shell checkpoint before each command.

mod command;
mod escape;
mod files;
mod job;
mod notice;
mod python;
mod shell;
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
use crate::job::{FAILED, Job, Process, Stop};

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
    let ran = first_job().and_then(|job| {
        job::thread(move || {
            if job::base_name(&name).starts_with("python") {
                python::run(&job, &args)
            } else {
                shell::run(&job, &name, &args)
            }
        })
    });
    let status = match ran {
        Ok(thread) => thread.join().unwrap_or(FAILED),
        Err(error) => {
            notice::say(&format!("the interpreter could not start: {error}"));
            FAILED
        }
    };
    ExitCode::from(status as u8)
}

fn first_job() -> io::Result<Job> {
    let mut env: BTreeMap<String, String> = std::env::vars_os()
        .map(|(name, value)| (escape::word(name), escape::word(value)))
        .collect();
    let mut hidden = |name: &str| env.remove(name).map(|value| escape::path(&value));
    let files = Files::new(hidden("BULKHEAD_FILES_SOCKET"));
    let shell_socket = hidden("BULKHEAD_SHELL_SOCKET");
    if let Some(path) = hidden(notice::RELAY_VARIABLE) {
        notice::relay_to(&path);
    }
    let cwd = hidden("BULKHEAD_CWD").filter(|cwd| cwd.is_absolute());
    let own = |descriptor: BorrowedFd<'_>| {
        descriptor.try_clone_to_owned().map(|owned| Arc::new(File::from(owned)))
    };
    Ok(Job {
        process: Arc::new(Process { files, shell_socket, submitted: OnceLock::new() }),
        env,
        cwd: cwd.unwrap_or_else(|| PathBuf::from("/")),
        // From here on each mode is masked by its job's umask, which a script may loosen.
        umask: umask(Mode::empty()).bits() as _,
        depth: 0,
        command: 0,
        stdin: own(io::stdin().as_fd())?,
        stdout: own(io::stdout().as_fd())?,
        stderr: own(io::stderr().as_fd())?,
        substitutions: BTreeMap::new(),
        stop: Stop::default(),
    })
}
