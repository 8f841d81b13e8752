//! One `bulkhead` process, and what it prints.

use std::ffi::OsString;
use std::io::{self, PipeReader, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{self, Command, ExitCode};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal};

const MAX_OUTPUT_BYTES: usize = 64 << 10;
/// How soon an exit is noticed while a background job holds the pipe open.
const POLL_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };
/// How long a box may take to stop and write its log.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// A running `bulkhead` process. Dropping this kills the process, and its box ends with it.
pub struct Child {
    process: process::Child,
    pipe: PipeReader,
    output: Vec<u8>,
    pub is_truncated: bool,
}

impl Child {
    /// Starts the command in a process group of its own, so that Ctrl-C does not reach it and a
    /// worker can finish its tasks.
    pub fn start(mut command: Command) -> io::Result<Self> {
        let (pipe, writer) = io::pipe()?;
        let process =
            command.stdout(writer.try_clone()?).stderr(writer).process_group(0).spawn()?;
        Ok(Self { process, pipe, output: Vec::new(), is_truncated: false })
    }

    /// Collects output until the process exits, and returns its status. Returns `None` as soon as
    /// `should_continue` is false for the output so far.
    pub fn wait(&mut self, should_continue: impl Fn(&[u8]) -> bool) -> io::Result<Option<i32>> {
        let status = loop {
            if let Some(status) = self.process.try_wait()? {
                // At most one full pipe is left from before the exit. The bound stops a background job from
                // keeping this loop going.
                for _ in 0..16 {
                    if self.read(&Timespec::default())?.is_none_or(|count| count == 0) {
                        break;
                    }
                }
                break status;
            } else if !should_continue(&self.output) {
                return Ok(None);
            } else if self.read(&POLL_INTERVAL)? == Some(0) {
                // `bulkhead` holds the pipe until it exits.
                break self.process.wait()?;
            }
        };
        Ok(status.code().or(status.signal().map(|signal| 128 + signal)))
    }

    pub fn has_ended(&mut self) -> bool {
        !matches!(self.process.try_wait(), Ok(None))
    }

    /// Asks the process to stop, by closing its input or, if it has none, with SIGTERM. Returns
    /// its status, or `None` if it does not end in time.
    pub fn stop(&mut self) -> io::Result<Option<i32>> {
        if self.process.stdin.take().is_none() && !self.has_ended() {
            rustix::process::kill_process(Pid::from_child(&self.process), Signal::TERM)?;
        }
        let deadline = Instant::now() + STOP_TIMEOUT;
        self.wait(|_| Instant::now() < deadline)
    }

    pub fn output(&self) -> String {
        String::from_utf8_lossy(&self.output).into()
    }

    /// Reads once from the pipe, and returns the number of bytes. Returns `None` if nothing
    /// arrives within `time`.
    fn read(&mut self, time: &Timespec) -> io::Result<Option<usize>> {
        if rustix::io::retry_on_intr(|| {
            poll(&mut [PollFd::new(&self.pipe, PollFlags::IN)], Some(time))
        })? == 0
        {
            return Ok(None);
        }
        let mut buffer = [0; 64 << 10];
        let count = self.pipe.read(&mut buffer)?;
        let room = MAX_OUTPUT_BYTES - self.output.len();
        self.output.extend(buffer.iter().take(count.min(room)));
        self.is_truncated |= count > room;
        Ok(Some(count))
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// The `bulkhead` beside this program.
pub fn launcher() -> io::Result<PathBuf> {
    Ok(std::env::current_exe()?.canonicalize()?.with_file_name("bulkhead"))
}

/// Executes `bulkhead` so that it is killed when `parent` dies. An agent does not watch its
/// input, and so would otherwise outlive a worker that is killed. macOS has no parent-death
/// signal.
pub fn exec_with_parent_death_signal(parent: i32, args: &[OsString]) -> crate::Result<ExitCode> {
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    if rustix::process::getppid() != Pid::from_raw(parent.max(0)) {
        return Err("the process that wanted this box has ended".into());
    }
    Err(Command::new(launcher()?).args(args).exec().into())
}
