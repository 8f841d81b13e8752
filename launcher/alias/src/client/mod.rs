//! Runs a job in a sandbox as if it were this process: same descriptors, signals and exit status.
//!
//! The alias and the operator's `bulkhead` both use it.

mod overlay;
mod signals;
mod terminal;

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use bulkhead_proto::v1::{
    Attach, Inheritance, JobStatus, Relay, Signal, attach, job_status::Status,
};
use bulkhead_proto::{Channel, ChannelError, VERSION, text};
use bulkhead_sandbox::sys;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::stdio;
use rustix::termios::isatty;

pub use overlay::Overlay;
use signals::Signals;
use terminal::Terminal;

/// How long the operator's job has to end after SIGTERM or SIGHUP.
const GRACE: Duration = Duration::from_secs(1);
/// Nothing says that a job was brought to the foreground, or has begun to read its terminal. So those
/// are checked this often.
const FOREGROUND_CHECK: Duration = Duration::from_millis(200);

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("{0}")]
    Failed(String),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the shell checkpoint stopped answering: {0}")]
    Channel(#[from] ChannelError),
    #[error("the shell checkpoint cannot be reached: {0}")]
    Unreachable(io::Error),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ClientKind {
    /// The client is inside the box, so the job may be given its terminals as they are.
    Alias {
        /// The program has no operand, so it is about to be interactive.
        bare: bool,
    },
    /// The client is outside the box. The job never gets the real terminal, from which it could go on reading keys.
    Operator,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ended {
    Exited(u8),
    Killed(i32),
}

impl Ended {
    /// The exit status that a shell would report.
    pub fn status(self) -> u8 {
        match self {
            Self::Exited(status) => status,
            Self::Killed(signal) => 128_u8.saturating_add(signal as u8),
        }
    }
}

/// Ends this process as the job ended.
pub fn exit_like(ended: Ended, kind: ClientKind) -> ExitCode {
    // The operator's client exits with a status. Ctrl-C is the exception, since a script goes on after it unless its
    // child dies of SIGINT.
    let ends_a_script =
        |signal| signal == libc::SIGINT && terminal::shares_group() && isatty(stdio::stderr());
    if let Ended::Killed(signal) = ended
        && (kind != ClientKind::Operator || ends_a_script(signal))
    {
        // Failing either step leaves the status that a shell would report.
        let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
        sys::reset_signals(0);
        let _ = sys::kill(std::process::id() as i32, signal);
    }
    ExitCode::from(ended.status())
}

/// A job that has been asked for.
pub struct Session {
    channel: Channel,
    kind: ClientKind,
    relay: Relay,
    signals: Signals,
    terminal: Option<Terminal>,
    /// Until the job's terminal arrives, which takes it.
    overlay: Option<Box<dyn Overlay>>,
    kill_at: Option<Instant>,
}

/// Prints one of the box's own messages. Never panics on a closed standard error.
pub fn complain(message: &str) {
    let _ = io::stderr().write_all(format!("bulkhead: {}\n", text::printable(message)).as_bytes());
}

/// Asks for a job with this process's standard descriptors and the `extra` ones.
pub fn attach(
    channel: Channel,
    kind: ClientKind,
    command: attach::Command,
    env: Vec<Vec<u8>>,
    extra: &[(RawFd, BorrowedFd<'_>)],
) -> Result<Session, ClientError> {
    // The operator's client blocks some for its own use.
    let blocked_signals = if kind == ClientKind::Operator { 0 } else { sys::blocked_signals() };
    let signals = Signals::intercept()?;
    let relay = terminal::choose_relay(kind);
    let standard = [(0, stdio::stdin()), (1, stdio::stdout()), (2, stdio::stderr())];
    let (numbers, descriptors): (Vec<_>, Vec<_>) = standard.iter().chain(extra).copied().unzip();
    let umask = rustix::process::umask(rustix::fs::Mode::empty());
    rustix::process::umask(umask);
    let inheritance = Inheritance {
        descriptors: numbers,
        relay: relay.into(),
        umask: umask.bits() as _,
        ignored_signals: signals.ignored(),
        limits: crate::limits::current(),
        niceness: rustix::process::getpriority_process(None).unwrap_or_default(),
        #[cfg(target_os = "linux")]
        scheduling: Some(bulkhead_sandbox::linux::scheduling::current()),
        #[cfg(not(target_os = "linux"))]
        scheduling: None,
        blocked_signals,
    };
    let request =
        Attach { version: VERSION, inheritance: Some(inheritance), env, command: Some(command) };
    channel.send_with(&request, &descriptors)?;
    if matches!(relay, Relay::None | Relay::Beside) {
        // A pipe ends when the job closes it, not when this process exits.
        let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
        stdio::dup2_stdin(&null)
            .and_then(|()| stdio::dup2_stdout(&null))
            .map_err(io::Error::from)?;
    }
    Ok(Session { channel, kind, relay, signals, terminal: None, overlay: None, kill_at: None })
}

impl Session {
    pub fn with_overlay(self, overlay: Option<Box<dyn Overlay>>) -> Self {
        Self { overlay: overlay.filter(|_| self.relay == Relay::Raw), ..self }
    }

    pub fn wait(mut self) -> Result<Ended, ClientError> {
        loop {
            let [status, signal, typed, output] = self.poll()?;
            if signal {
                self.pass_signals_on();
            }
            if let Some(terminal) = &mut self.terminal {
                terminal.relay(typed, output);
            }
            if self.kill_at.take_if(|moment| *moment <= Instant::now()).is_some() {
                self.signal(libc::SIGKILL);
            }
            if status && let Some(ended) = self.take_status()? {
                if self.kind == ClientKind::Operator
                    && let Some(terminal) = self.terminal.take()
                {
                    // The job's init holds the terminal open for as long as this channel is.
                    self.channel.close();
                    terminal.show_last_output();
                }
                return Ok(ended);
            }
        }
    }

    /// Which of the channel, the signals, the real terminal and the job's terminal are ready.
    fn poll(&mut self) -> io::Result<[bool; 4]> {
        let mut timeout =
            self.kill_at.map(|moment| moment.saturating_duration_since(Instant::now()));
        let mut sources = [
            Some((self.channel.as_fd(), PollFlags::IN)),
            Some((self.signals.pending.as_fd(), PollFlags::IN)),
            None,
            None,
        ];
        if let Some(terminal) = &mut self.terminal {
            if !terminal.follow_foreground() || terminal.awaits_a_reader() {
                timeout = Some(timeout.map_or(FOREGROUND_CHECK, |left| left.min(FOREGROUND_CHECK)));
            }
            if terminal.has_an_overlay() {
                timeout = Some(timeout.map_or(overlay::TICK, |left| left.min(overlay::TICK)));
            }
            [sources[2], sources[3]] = terminal.sources();
        }
        let mut watched: Vec<_> = sources
            .iter()
            .flatten()
            .map(|(fd, flags)| PollFd::from_borrowed_fd(*fd, *flags))
            .collect();
        let timeout = timeout.and_then(|left| Timespec::try_from(left).ok());
        match self.signals.pending.during(|| poll(&mut watched, timeout.as_ref())) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let mut ready = watched.iter().map(|source| !source.revents().is_empty());
        Ok(sources.map(|source| source.is_some() && ready.next() == Some(true)))
    }

    fn pass_signals_on(&mut self) {
        while let Some((number, _)) = self.signals.pending.take() {
            match (&mut self.terminal, number) {
                (Some(terminal), libc::SIGWINCH) => terminal.copy_size(),
                _ => self.signal(number),
            }
            if self.kind == ClientKind::Operator && matches!(number, libc::SIGTERM | libc::SIGHUP) {
                self.kill_at.get_or_insert(Instant::now() + GRACE);
            }
        }
    }

    fn signal(&self, number: i32) {
        // If the job has just ended, its status is still to be read from the channel.
        let _ = self.channel.send(&Signal { number });
    }

    fn take_status(&mut self) -> Result<Option<Ended>, ClientError> {
        let (message, descriptors) = self.channel.receive_with::<JobStatus>()?;
        let ended = match message.status {
            Some(Status::Exited(status)) => Ended::Exited(status as u8),
            Some(Status::Killed(signal)) => Ended::Killed(signal),
            Some(Status::Failed(reason)) => return Err(ClientError::Failed(reason)),
            // A restarted shell checkpoint sends the terminal again.
            Some(Status::Terminal(_)) if self.terminal.is_some() => return Ok(None),
            Some(Status::Terminal(_)) => {
                let [master, slave] = descriptors.try_into().map_err(|_| ChannelError::Closed)?;
                self.terminal =
                    Some(Terminal::new(master, slave, self.relay, self.overlay.take())?);
                return Ok(None);
            }
            Some(Status::Stopped(signal)) => {
                self.stop_too(signal)?;
                return Ok(None);
            }
            Some(Status::Refused(denial)) => {
                complain(&denial);
                Ended::Exited(126)
            }
            Some(Status::NotFound(_)) => {
                complain(
                    "this stands in for an MCP server's program, or for a shell; start the server as `mcp-<name>`",
                );
                Ended::Exited(2)
            }
            Some(Status::RunIt(_) | Status::Started(_)) | None => return Ok(None),
        };
        if let Some(terminal) = &mut self.terminal {
            terminal.drain();
            if terminal.interrupted
                && ended == Ended::Killed(libc::SIGINT)
                && terminal::shares_group()
            {
                // Ctrl-C was meant for the script around this process too. In this process the signal stays blocked.
                terminal.restore();
                sys::kill(0, libc::SIGINT)?;
            }
        }
        Ok(Some(ended))
    }

    /// Stops until continued, so that the caller's shell sees a stopped job.
    fn stop_too(&mut self, signal: i32) -> io::Result<()> {
        // Away from a terminal, whoever sent SIGSTOP will continue the job, and not this process.
        if signal == libc::SIGSTOP && self.terminal.is_none() {
            return Ok(());
        }
        if let Some(terminal) = &mut self.terminal {
            terminal.drain();
            terminal.restore();
        }
        // A raw terminal sent Ctrl-Z to the job alone. It would have stopped this whole group.
        self.signals.stop(self.relay == Relay::Raw)?;
        if let Some(terminal) = &mut self.terminal {
            terminal.follow_foreground();
        }
        self.signal(libc::SIGCONT);
        Ok(())
    }
}
