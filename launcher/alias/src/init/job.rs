//! Starts a job: one command, in its own process group and Landlock layer. One that is traced is so from before its exec.

use std::convert::Infallible;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use bulkhead_proto::text;
use bulkhead_proto::v1::{Inheritance, InitSetup, Relay, StartJob};
use bulkhead_sandbox::{JobRules, sys};
use nix::sys::signal::SigSet;
use rustix::fs::{Mode, OFlags};
use rustix::process::{self, Pid};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, OptionalActions, OutputModes};

use super::leaders;
#[cfg(target_os = "linux")]
use super::name_link::NameLink;
use super::notice::Denials;

pub(super) struct Job {
    /// The first process, which leads the process group.
    first: i32,
    running: bool,
    /// How many traced threads belong to it.
    #[cfg(target_os = "linux")]
    pub threads: usize,
    /// For an untraced job, the socket on which its session's leader reports stops and the exit.
    pub leader: Option<UnixStream>,
    pub denials: Denials,
    /// The link by which the first process is started, until its exec.
    #[cfg(target_os = "linux")]
    pub link: Option<NameLink>,
}

/// What the job's first process needs between fork and exec.
struct FirstProcess<'a> {
    start: &'a StartJob,
    program: Vec<u8>,
    inheritance: &'a Inheritance,
    descriptors: &'a [(RawFd, OwnedFd)],
    rules: &'a JobRules,
    /// The process sends its pid here, and waits for a byte that says it is being traced.
    handshake: UnixStream,
}

impl Job {
    /// Also returns what the client needs of the job's terminal, if it has one.
    pub fn start(
        start: &StartJob,
        descriptors: Vec<OwnedFd>,
        rules: &JobRules,
        setup: &InitSetup,
    ) -> io::Result<(Self, Vec<OwnedFd>)> {
        let inheritance = start.inheritance.as_ref().ok_or(io::ErrorKind::InvalidInput)?;
        let mut descriptors: Vec<_> =
            inheritance.descriptors.iter().copied().zip(descriptors).collect();
        let terminal = match inheritance.relay() {
            Relay::None => None,
            relay => Some(replace_terminal(&mut descriptors, relay)?),
        };
        let (mut handshake, far) = UnixStream::pair()?;
        #[cfg(target_os = "linux")]
        let link = if setup.untraced { None } else { NameLink::new(start) };
        let program = start.program.clone();
        #[cfg(target_os = "linux")]
        let program = link.as_ref().map_or(program, |link| text::bytes(&link.path));
        let first_process = FirstProcess {
            start,
            program,
            inheritance,
            descriptors: &descriptors,
            rules,
            handshake: far,
        };
        if sys::fork()?.is_none() {
            drop(handshake);
            match &terminal {
                None if !setup.untraced => first_process.become_command(None),
                terminal => first_process.lead_session(terminal.as_ref(), setup.untraced),
            }
        }
        drop(first_process);

        let mut pid = [0; 4];
        handshake.read_exact(&mut pid)?;
        let first = i32::from_ne_bytes(pid);
        if first <= 0 {
            return Err(io::Error::other("it was killed as it started"));
        }
        #[cfg(target_os = "linux")]
        if !setup.untraced {
            super::ptrace::seize(first, setup.trace_descendants)?;
        }
        // If it has been killed already, its exit is the next event.
        let _ = handshake.write_all(b"!");
        let stderr = descriptors.into_iter().find(|(number, _)| *number == 2).map(|(_, fd)| fd);
        handshake.set_nonblocking(true)?;
        let job = Self {
            first,
            running: true,
            #[cfg(target_os = "linux")]
            threads: 1,
            leader: setup.untraced.then_some(handshake),
            denials: Denials::new(stderr),
            #[cfg(target_os = "linux")]
            link,
        };
        Ok((job, terminal.into_iter().flatten().collect()))
    }

    pub fn first(&self) -> i32 {
        self.first
    }

    #[cfg(target_os = "linux")]
    pub fn is_led_by(&self, pid: i32) -> bool {
        self.running && self.first == pid
    }

    #[cfg(target_os = "linux")]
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

impl FirstProcess<'_> {
    /// Holds the terminal's session, as a shell would. The kernel discards Ctrl-Z for a process
    /// group with no parent in its session, so the command cannot be the leader itself.
    fn lead_session(self, sides: Option<&[OwnedFd; 2]>, reports: bool) -> ! {
        let (master, terminal) =
            sides.map(|[master, slave]| (master.as_fd(), slave.as_fd())).unzip();
        let led = SigSet::all().thread_block().map_err(io::Error::from).and_then(|()| {
            process::setsid()?;
            if let Some(terminal) = terminal {
                process::ioctl_tiocsctty(terminal)?;
            }
            sys::fork()
        });
        match led {
            Ok(None) => self.become_command(terminal),
            Ok(Some(command)) => {
                let init = reports.then_some(&self.handshake);
                let kept: Vec<_> = master.into_iter().chain(init.map(AsFd::as_fd)).collect();
                sys::finish_with_only(&kept, || {
                    leaders::follow(command, init);
                    // A leader's exit hangs up the foreground group, and with it `sleep 9 &`. So would
                    // the closing of the master side, which is why that is held until now.
                    if let Some(master) =
                        master.filter(|master| termios::tcgetpgrp(master) == Ok(command))
                    {
                        let _ = termios::tcsetpgrp(master, process::getpid());
                    }
                })
            }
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
        self.handshake.write_all(&Pid::as_raw(Some(pid)).to_ne_bytes())?;
        self.handshake.read_exact(&mut [0])?;

        self.rules
            .apply(self.descriptors.iter().map(|(_, fd)| fd.as_fd()))
            .map_err(io::Error::other)?;
        process::umask(Mode::from_bits_truncate(self.inheritance.umask as _));
        sys::reset_signals(self.inheritance.ignored_signals);
        sys::block_signals(self.inheritance.blocked_signals);
        #[cfg(target_os = "linux")]
        self.inheritance.scheduling.iter().for_each(bulkhead_sandbox::linux::scheduling::apply);
        // Only a higher priority than the box's is refused.
        let _ = process::setpriority_process(None, self.inheritance.niceness);
        let mut entered = Ok(());
        for folder in self.start.cwd.iter().map(|folder| text::path(folder)) {
            entered = enter(folder, &self.start.env).map_err(|error| {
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
        sys::exec(&self.program, &self.start.argv, &self.start.env, &descriptors, limit)
    }
}

/// The kernel marks the path of a folder that has been deleted. The command then starts in another deleted one, as
/// deep, where relative paths find nothing. Anywhere else, `rm -r *` would remove what its caller never meant.
fn enter(folder: &Path, env: &[Vec<u8>]) -> io::Result<()> {
    let entered = std::env::set_current_dir(folder).or_else(|error| match error.kind() {
        // The path is too long for one call.
        io::ErrorKind::InvalidFilename => folder.iter().try_for_each(std::env::set_current_dir),
        _ => Err(error),
    });
    if entered.is_ok() || !text::bytes(folder).ends_with(b" (deleted)") {
        return entered;
    }
    // A box without namespaces has no `/dev/shm`.
    let tmp = env.iter().find_map(|entry| entry.strip_prefix(b"TMPDIR=")).map(text::path);
    let name = format!(".bulkhead-{}", text::random_hex::<8>()?);
    let mut tops = [Path::new("/dev/shm")].into_iter().chain(tmp).map(|it| it.join(&name));
    let top = tops.find(|top| top.is_absolute() && std::fs::create_dir(top).is_ok());
    let Some(top) = top else { return entered };
    let inner: PathBuf = top.iter().chain(folder.iter().map(|_| "gone".as_ref())).collect();
    std::fs::create_dir_all(&inner)?;
    std::env::set_current_dir(&inner)?;
    std::fs::remove_dir_all(top)
}

/// Opens a terminal like the client's and puts it in that one's place. Returns its two sides.
fn replace_terminal(
    descriptors: &mut [(RawFd, OwnedFd)],
    relay: Relay,
) -> io::Result<[OwnedFd; 2]> {
    let master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY)?;
    pty::grantpt(&master).and_then(|()| pty::unlockpt(&master))?;
    let name = pty::ptsname(&master, Vec::new())?;
    let open_slave =
        || rustix::fs::open(&name, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty());
    let slave = open_slave()?;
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
    settings.local_modes -= LocalModes::EXTPROC;
    // Unless it is raw, the client's terminal goes on editing, echoing and ending lines.
    if relay != Relay::Raw {
        settings.output_modes -= OutputModes::OPOST;
    }
    termios::tcsetattr(&slave, OptionalActions::Now, &settings)?;
    if relay != Relay::Raw {
        sys::leave_editing_to_master(slave.as_fd())?;
    }
    // The slave side is opened again, because the client makes its copy non-blocking and the job's must block.
    Ok([master, open_slave()?])
}
