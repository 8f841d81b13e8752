//! Runs the user's programs: outside the project, with no terminal, and for a limited time.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use bulkhead_proto::Channel;
use bulkhead_sandbox::sys;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, kill_process_group};

use crate::host_files::TrustedPaths;
use crate::plumbing::file_with;

const POLL_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };
const MAX_OUTPUT_BYTES: u64 = 1 << 20;
/// Time enough to touch a key or to answer a keychain's window.
pub const TIMEOUT: Duration = Duration::from_secs(30);
/// With these, a program would draw on the agent's screen or read the project's repository.
const REMOVED_VARIABLES: [&str; 5] =
    ["GIT_COMMON_DIR", "GIT_DIR", "GIT_PROTOCOL", "GIT_WORK_TREE", "GPG_TTY"];

pub struct Programs<'a> {
    pub trusted_paths: TrustedPaths<'a>,
    pub timeout: Duration,
}

/// The message is for the agent, so it quotes nothing that a program has printed.
#[derive(Debug, thiserror::Error)]
pub enum AccessError {
    #[error(
        "{0} did not answer within {1:?}; the user can try it outside the box, where it may prompt"
    )]
    TimedOut(String, Duration),
    #[error("{0} could not be run outside the box: {1}")]
    NotRun(String, io::Error),
    #[error("{0} has failed outside the box; {1}")]
    Failed(String, &'static str),
    #[error("{0} has printed more than 1 MiB")]
    TooMuchOutput(String),
    #[error("the user has not granted this")]
    NotGranted,
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub struct Output {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

/// A program that has been started. Dropping this ends it, with all that it has started in its group.
pub struct Running {
    child: Child,
    has_ended: bool,
    stderr: File,
}

impl Programs<'_> {
    /// A bare name is looked up on the trusted part of `PATH`.
    pub fn command(&self, program: &str) -> Result<Command, AccessError> {
        let path = self.trusted_paths.path(program);
        self.check(program, &self.trusted_paths.files_named_in(program))?;
        Ok(self.own_command(&path))
    }

    /// Refuses a command of the user's settings that names a file which the box can change.
    pub fn check(&self, name: &str, files: &[PathBuf]) -> Result<(), AccessError> {
        let Some(file) = self.trusted_paths.first_writable(files) else { return Ok(()) };
        let cause = io::Error::other(format!(
            "the box can change {}; move that out of its reach",
            file.display()
        ));
        Err(AccessError::NotRun(name.into(), cause))
    }

    /// For one of Bulkhead's own programs, which no box can change wherever it lies.
    pub fn own_command(&self, path: &Path) -> Command {
        let mut command = Command::new(path);
        command.env_clear().envs(self.trusted_paths.variables()).current_dir("/");
        REMOVED_VARIABLES.iter().for_each(|name| _ = command.env_remove(name));
        sys::detach(&mut command);
        command
    }

    /// `name` says what it is in an error. It is ended early if `caller` hangs up.
    pub fn run(
        &self,
        command: &mut Command,
        name: &str,
        input: &[u8],
        caller: Option<&Channel>,
    ) -> Result<Output, AccessError> {
        // A helper may leave a daemon behind, which would hold a pipe open.
        let stdout = tempfile::tempfile()?;
        let running =
            Running::start(command, name, file_with(input)?.into(), stdout.try_clone()?.into())?;
        let ended = running.wait(caller, Some(Instant::now() + self.timeout))?;
        let (status, stderr) =
            ended.ok_or_else(|| AccessError::TimedOut(name.into(), self.timeout))?;
        if stdout.metadata()?.len() > MAX_OUTPUT_BYTES {
            return Err(AccessError::TooMuchOutput(name.into()));
        }
        Ok(Output { status, stdout: read_back(&stdout)?, stderr })
    }
}

impl Running {
    pub fn start(
        command: &mut Command,
        name: &str,
        stdin: Stdio,
        stdout: Stdio,
    ) -> Result<Self, AccessError> {
        let stderr = tempfile::tempfile()?;
        let child = command.stdin(stdin).stdout(stdout).stderr(stderr.try_clone()?).spawn();
        Ok(Self {
            child: child.map_err(|error| AccessError::NotRun(name.into(), error))?,
            has_ended: false,
            stderr,
        })
    }

    /// Returns its status and its standard error, unless the deadline passes or the caller hangs up first.
    pub fn wait(
        mut self,
        caller: Option<&Channel>,
        deadline: Option<Instant>,
    ) -> io::Result<Option<(i32, String)>> {
        while deadline.is_none_or(|deadline| Instant::now() < deadline) {
            if let Some(status) = self.child.try_wait()? {
                self.has_ended = true;
                return Ok(Some((status.code().unwrap_or(1), read_back(&self.stderr)?)));
            }
            // A caller sends nothing after its call.
            let mut watched = Vec::from_iter(
                caller.map(|it| PollFd::from_borrowed_fd(it.as_fd(), PollFlags::IN)),
            );
            if retry_on_intr(|| poll(&mut watched, Some(&POLL_INTERVAL)))? > 0 {
                break;
            }
        }
        Ok(None)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.has_ended {
            // It has not been reaped, so the group's number is still its own.
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}

fn read_back(mut file: &File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}
