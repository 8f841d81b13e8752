//! Starts a job: one command, in its own process group and Landlock layer, traced from before its exec.

use std::convert::Infallible;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use bulkhead_sandbox::linux::{JobRules, sys};
use bulkhead_wire::proto::{Inheritance, Relay, StartJob};
use bulkhead_wire::text;
use nix::sys::signal::SigSet;
use rustix::process::{self, Pid, WaitOptions};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, OptionalActions, OutputModes};

use super::notice::Denials;
use super::ptrace;

pub(super) struct Job {
    /// The first process, which leads the process group.
    first: i32,
    running: bool,
    /// How many traced threads belong to it.
    pub threads: usize,
    pub denials: Denials,
}

/// What the job's first process needs between fork and exec.
struct Birth<'a> {
    start: &'a StartJob,
    inheritance: &'a Inheritance,
    descriptors: &'a [(RawFd, OwnedFd)],
    rules: &'a JobRules,
    /// It sends its pid here, and waits for a byte that says it is being traced.
    gate: UnixStream,
}

impl Job {
    /// Also returns what the client needs of the job's terminal, if it has one.
    pub fn start(
        start: &StartJob,
        descriptors: Vec<OwnedFd>,
        rules: &JobRules,
        trace_descendants: bool,
    ) -> io::Result<(Self, Vec<OwnedFd>)> {
        let inheritance = start.inheritance.as_ref().ok_or(io::ErrorKind::InvalidInput)?;
        let mut descriptors: Vec<_> =
            inheritance.descriptors.iter().copied().zip(descriptors).collect();
        let terminal = match inheritance.relay() {
            Relay::None => None,
            relay => Some(replace_terminal(&mut descriptors, relay)?),
        };
        let (mut gate, far) = UnixStream::pair()?;
        let birth = Birth { start, inheritance, descriptors: &descriptors, rules, gate: far };
        if sys::fork()?.is_none() {
            drop(gate);
            match &terminal {
                Some([master, slave]) => birth.lead_session(master.as_fd(), slave.as_fd()),
                None => birth.become_command(None),
            }
        }
        drop(birth);

        let mut pid = [0; 4];
        gate.read_exact(&mut pid)?;
        let first = i32::from_ne_bytes(pid);
        ptrace::seize(first, trace_descendants)?;
        // If it has been killed already, its exit is the next event.
        let _ = gate.write_all(b"!");
        let stderr = descriptors.into_iter().find(|(number, _)| *number == 2).map(|(_, fd)| fd);
        let job = Self { first, running: true, threads: 1, denials: Denials::new(stderr) };
        Ok((job, terminal.into_iter().flatten().collect()))
    }

    pub fn first(&self) -> i32 {
        self.first
    }

    pub fn is_led_by(&self, pid: i32) -> bool {
        self.running && self.first == pid
    }

    pub fn end_if_led_by(&mut self, pid: i32) -> bool {
        let ends = self.is_led_by(pid);
        if ends {
            self.running = false;
            self.denials.release_stderr();
        }
        ends
    }

    pub fn signal(&self, number: i32) {
        // Once the first process is reaped, its number may come to mean another group.
        if self.running && matches!(number, libc::SIGUSR1 | libc::SIGUSR2 | libc::SIGALRM) {
            // These tell one program something, and would kill its children.
            let _ = sys::kill(self.first, number);
        } else if self.running {
            // The first process may have left its group.
            let _ = sys::kill(-self.first, number).or_else(|_| sys::kill(self.first, number));
        }
    }
}

impl Birth<'_> {
    /// Holds the terminal's session, as a shell would. The kernel discards Ctrl-Z for a process
    /// group with no parent in its session, so the command cannot be the leader itself.
    fn lead_session(self, master: BorrowedFd<'_>, terminal: BorrowedFd<'_>) -> ! {
        let led = SigSet::all().thread_block().map_err(io::Error::from).and_then(|()| {
            process::setsid()?;
            process::ioctl_tiocsctty(terminal)?;
            sys::fork()
        });
        match led {
            Ok(None) => self.become_command(Some(terminal)),
            Ok(Some(command)) => sys::finish_with_only(master, || {
                let _ = process::waitpid(Some(command), WaitOptions::empty());
                // A leader's exit hangs up the foreground group, and with it `sleep 9 &`. So would
                // the closing of the master side, which is why that is held until now.
                if termios::tcgetpgrp(master) == Ok(command) {
                    let _ = termios::tcsetpgrp(master, process::getpid());
                }
            }),
            Err(_) => sys::exit_now(crate::BOX_FAILED.into()),
        }
    }

    fn become_command(mut self, terminal: Option<BorrowedFd<'_>>) -> ! {
        let (status, message) = match self.prepare(terminal) {
            Err(error) => (crate::BOX_FAILED.into(), format!("cannot start the command: {error}")),
            Ok(()) => {
                let Err(error) = self.exec();
                let status = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
                (
                    status,
                    format!("cannot run {}: {error}", text::path(&self.start.program).display()),
                )
            }
        };
        if let Some((_, stderr)) = self.descriptors.iter().find(|(number, _)| *number == 2) {
            let _ = rustix::io::write(
                stderr,
                format!("bulkhead: {}\n", text::printable(&message)).as_bytes(),
            );
        }
        sys::exit_now(status)
    }

    fn prepare(&mut self, terminal: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let pid = process::getpid();
        process::setpgid(None, None)?;
        if let Some(terminal) = terminal {
            termios::tcsetpgrp(terminal, pid)?;
        }
        self.gate.write_all(&Pid::as_raw(Some(pid)).to_ne_bytes())?;
        self.gate.read_exact(&mut [0])?;

        self.rules
            .apply(self.descriptors.iter().map(|(_, fd)| fd.as_fd()))
            .map_err(io::Error::other)?;
        process::umask(rustix::fs::Mode::from_bits_truncate(self.inheritance.umask));
        sys::reset_signals(self.inheritance.ignored_signals);
        // Only a higher priority than the box's is refused.
        let _ = process::setpriority_process(None, self.inheritance.niceness);
        let mut entered = Ok(());
        for folder in self.start.cwd.iter().map(|folder| text::path(folder)) {
            entered = std::env::set_current_dir(folder).map_err(|error| {
                io::Error::other(format!("{} cannot be entered: {error}", folder.display()))
            });
            if entered.is_ok() {
                break;
            }
        }
        entered
    }

    fn exec(&self) -> io::Result<Infallible> {
        let descriptors: Vec<_> =
            self.descriptors.iter().map(|(number, fd)| (*number, fd.as_fd())).collect();
        // Last of all, since init's own descriptors may be above a lowered limit.
        let limit = || crate::limits::apply(&self.inheritance.limits);
        sys::exec(&self.start.program, &self.start.argv, &self.start.env, &descriptors, limit)
    }
}

/// Opens a terminal like the client's and puts it in that one's place. Returns its two sides.
fn replace_terminal(
    descriptors: &mut [(RawFd, OwnedFd)],
    relay: Relay,
) -> io::Result<[OwnedFd; 2]> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
    let mut settings = termios::tcgetattr(&slave)?;
    for (_, descriptor) in descriptors.iter_mut().filter(|(number, _)| *number <= 2) {
        let Ok(size) = termios::tcgetwinsize(&descriptor) else { continue };
        termios::tcsetwinsize(&slave, size)?;
        if relay == Relay::Raw {
            settings = termios::tcgetattr(&descriptor)?;
        }
        if relay != Relay::Beside {
            *descriptor = slave.try_clone()?;
        }
    }
    // Unless it is raw, the client's terminal goes on editing, echoing and ending lines.
    settings.local_modes.set(LocalModes::EXTPROC, relay != Relay::Raw);
    if relay != Relay::Raw {
        settings.output_modes -= OutputModes::OPOST;
    }
    termios::tcsetattr(&slave, OptionalActions::Now, &settings)?;
    // Opened afresh, because the client makes it non-blocking and the job's must not be.
    let spare = pty::ioctl_tiocgptpeer(&master, flags)?;
    Ok([master, spare])
}
