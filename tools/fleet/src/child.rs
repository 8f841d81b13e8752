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
const GLANCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };
/// For a box to stop and write its log.
const GRACE: Duration = Duration::from_secs(10);

/// Killed when it is dropped, which leaves nothing of its box.
pub struct Child {
    process: process::Child,
    pipe: PipeReader,
    output: Vec<u8>,
    pub is_truncated: bool,
}

impl Child {
    /// It has its own process group, so that Ctrl-C lets a worker finish its tasks.
    pub fn start(mut command: Command) -> io::Result<Self> {
        let (pipe, writer) = io::pipe()?;
        let process =
            command.stdout(writer.try_clone()?).stderr(writer).process_group(0).spawn()?;
        Ok(Self { process, pipe, output: Vec::new(), is_truncated: false })
    }

    /// Its exit status, or `None` once `goes_on` is false for what it has printed.
    pub fn wait(&mut self, goes_on: impl Fn(&[u8]) -> bool) -> io::Result<Option<i32>> {
        let status = loop {
            if let Some(status) = self.process.try_wait()? {
                // No more than a pipe holds can have been written before the exit.
                for _ in 0..16 {
                    if self.read(&Timespec::default())?.is_none_or(|count| count == 0) {
                        break;
                    }
                }
                break status;
            } else if !goes_on(&self.output) {
                return Ok(None);
            } else if self.read(&GLANCE)? == Some(0) {
                // `bulkhead` holds the pipe until it exits.
                break self.process.wait()?;
            }
        };
        Ok(status.code().or(status.signal().map(|signal| 128 + signal)))
    }

    pub fn has_ended(&mut self) -> bool {
        !matches!(self.process.try_wait(), Ok(None))
    }

    /// Closes its input or, if it has none, sends SIGTERM. `None` if it does not end.
    pub fn stop(&mut self) -> io::Result<Option<i32>> {
        if self.process.stdin.take().is_none() && !self.has_ended() {
            rustix::process::kill_process(Pid::from_child(&self.process), Signal::TERM)?;
        }
        let deadline = Instant::now() + GRACE;
        self.wait(|_| Instant::now() < deadline)
    }

    pub fn output(&self) -> String {
        String::from_utf8_lossy(&self.output).into()
    }

    /// `None` if nothing has come in that time.
    fn read(&mut self, time: &Timespec) -> io::Result<Option<usize>> {
        if rustix::io::retry_on_intr(|| {
            poll(&mut [PollFd::new(&self.pipe, PollFlags::IN)], Some(time))
        })? == 0
        {
            return Ok(None);
        }
        let mut buffer = [0; 64 << 10];
        let (count, room) = (self.pipe.read(&mut buffer)?, MAX_OUTPUT_BYTES - self.output.len());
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

/// An agent does not watch its input, and so would outlive a worker that is killed. macOS has no such signal.
pub fn leash(parent: i32, args: &[OsString]) -> crate::Result<ExitCode> {
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    if rustix::process::getppid() != Pid::from_raw(parent.max(0)) {
        return Err("the process that wanted this box has ended".into());
    }
    Err(Command::new(launcher()?).args(args).exec().into())
}
