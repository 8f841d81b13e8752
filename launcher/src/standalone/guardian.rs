//! The parent of a stdio MCP server. It does what a box's pid namespace would: once the server or the
//! broker has ended, however that came about, it ends whatever is left.
//!
//! It has the server's own confinement. The server adds a further layer, and so cannot trace it.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use bulkhead_proto::Channel;
use bulkhead_proto::procfs::{self, ProcFile};
use bulkhead_proto::v1::from_broker::Body;
use bulkhead_proto::v1::job_status::Status;
use bulkhead_proto::v1::{FromBroker, JobStatus};
use bulkhead_sandbox::linux::sys;
use nix::sys::signal::{SigSet, Signal as Awaited};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{self, Pid, Signal, WaitOptions};

use super::helper;
use super::server::Server;
use crate::Result;

/// The time between SIGTERM and SIGKILL, once the broker has gone.
const GRACE: Duration = Duration::from_secs(1);
const CANNOT_RUN: i32 = 126;

struct Guardian {
    server: Pid,
    /// Readable when a child has ended.
    deaths: SignalFd,
}

/// Returns once the server's process exists. Gives the channel that brings its last `JobStatus`, then the
/// broker's ends of the channel for `FromBroker` and of the server's input, output and error.
pub(super) fn fork(server: &Server) -> Result<(Channel, [OwnedFd; 4])> {
    let (orders, brokers_end) = Channel::pair()?;
    let (input, to_server) = UnixStream::pair()?;
    let (from_server, output) = io::pipe()?;
    let (errors, error) = io::pipe()?;
    let stdio = [input.into(), output.into(), error.into()];
    let mut ends = Some([
        UnixStream::from(brokers_end).into(),
        to_server.into(),
        from_server.into(),
        errors.into(),
    ]);
    let channel = helper::fork(|broker| {
        drop(ends.take());
        if let Some(guardian) = helper::report(&broker, Guardian::start(server, stdio)) {
            let ended = JobStatus { status: guardian.watch(&broker, &orders) };
            kill_descendants();
            // The service first gives the client all that the server wrote.
            if ended.status.is_some() && orders.send(&ended).is_ok() {
                while let Ok(FromBroker { body: Some(Body::Signal(_)) }) = orders.receive() {}
                let _ = broker.send(&ended);
            }
        }
    })?;
    helper::confirm(&channel)?;
    // This bounds how long a broker that is stopping waits for the server to be gone.
    channel.set_receive_timeout(Some(5 * GRACE))?;
    Ok((channel, ends.ok_or("the server's descriptors were lost")?))
}

impl Guardian {
    fn start(server: &Server, stdio: [OwnedFd; 3]) -> Result<Self> {
        // A client that kills the broker's process group must not take this one with it.
        process::setsid()?;
        process::set_child_subreaper(Some(process::getpid()))?;
        let null = File::options().read(true).write(true).open("/dev/null")?;
        rustix::stdio::dup2_stdin(&null)?;
        rustix::stdio::dup2_stdout(&null)?;
        rustix::stdio::dup2_stderr(&null)?;
        sys::reset_signals(0);
        SigSet::all().thread_block()?;
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let deaths = SignalFd::with_flags(&Awaited::SIGCHLD.into(), flags)?;
        server.confine()?;
        match sys::fork().map_err(|error| format!("cannot start the server: {error}"))? {
            Some(server) => Ok(Self { server, deaths }),
            None => {
                let run = || {
                    process::setsid()?;
                    server.confine()?;
                    process::set_parent_process_death_signal(Some(Signal::KILL))?;
                    server.exec(&stdio)
                };
                let Err(error) = run();
                let [.., errors] = stdio;
                let _ = writeln!(File::from(errors), "{error}");
                sys::exit_now(CANNOT_RUN)
            }
        }
    }

    /// Passes on the signals that come on `orders`. Returns how the server ended, or `None` if the broker ended
    /// first.
    fn watch(&self, broker: &Channel, orders: &Channel) -> Option<Status> {
        loop {
            if let Some(ended) = self.reap() {
                return Some(ended);
            }
            match first_ready(&[self.deaths.as_fd(), orders.as_fd(), broker.as_fd()], None) {
                Some(0) => {}
                Some(1) => match orders.receive() {
                    Ok(FromBroker { body: Some(Body::Signal(number)) }) => self.signal(number),
                    _ => break,
                },
                _ => break,
            }
        }
        self.signal(libc::SIGTERM);
        first_ready(&[self.deaths.as_fd()], Some(GRACE));
        None
    }

    fn reap(&self) -> Option<Status> {
        while let Ok(Some(_)) = self.deaths.read_signal() {}
        while let Ok(Some((child, status))) = process::wait(WaitOptions::NOHANG) {
            if child == self.server {
                let killed = status.terminating_signal().map(Status::Killed);
                return killed.or(status.exit_status().map(Status::Exited));
            }
        }
        None
    }

    fn signal(&self, number: i32) {
        // The server has not been reaped, so its id is still its group's.
        let _ = sys::kill(-self.server.as_raw_nonzero().get(), number);
    }
}

/// Kills this process's children until it has none. It is a subreaper, so each orphan becomes its child and
/// none is missed.
fn kill_descendants() {
    const PAUSE: Duration = Duration::from_millis(2);
    loop {
        match process::wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            Ok(None) => {
                for child in children() {
                    let _ = process::kill_process(child, Signal::KILL);
                }
                std::thread::sleep(PAUSE);
            }
            Err(_) => return,
        }
    }
}

fn children() -> impl Iterator<Item = Pid> {
    let own = std::process::id();
    let is_child = move |pid: &i32| {
        ProcFile::read(format!("/proc/{pid}/status"))
            .is_ok_and(|status| status.number("PPid") == Some(own))
    };
    procfs::pids(Path::new("/proc"))
        .into_iter()
        .flatten()
        .filter(is_child)
        .filter_map(Pid::from_raw)
}

fn first_ready(sources: &[BorrowedFd<'_>], timeout: Option<Duration>) -> Option<usize> {
    let mut sources: Vec<_> =
        sources.iter().map(|source| PollFd::new(source, PollFlags::IN)).collect();
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    rustix::io::retry_on_intr(|| poll(&mut sources, timeout.as_ref())).ok()?;
    sources.iter().position(|source| !source.revents().is_empty())
}
