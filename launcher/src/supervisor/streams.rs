//! Inspects the pipes and sockets that another process has as its standard descriptors, without reading from them.

use std::os::fd::{OwnedFd, RawFd};
use std::path::Path;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Dev, fstat};
use rustix::stdio::{stderr, stdin, stdout};

/// A device and an inode number.
type FileId = (Dev, u64);

/// The state of a process's standard input.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Input {
    /// It is no pipe or socket, or it is the operator's own, which a daemon may simply have inherited.
    Other,
    /// A writer still holds the other end.
    Open,
    /// Every writer has closed it, as for `gzip` after `tee >(gzip)`.
    Closed { unread: u64 },
}

/// Identifies the standard descriptors that `bulkhead` was started with.
#[derive(Clone, Copy)]
pub(super) struct OperatorStreams([Option<FileId>; 3]);

impl OperatorStreams {
    pub fn of_this_process() -> Self {
        let stats = [stdin(), stdout(), stderr()].map(|stream| fstat(stream).ok());
        Self(stats.map(|stat| stat.map(|stat| (stat.st_dev, stat.st_ino))))
    }

    /// `folder` is the process's folder in `/proc`.
    pub fn input_of(&self, folder: &Path, pid: i32) -> Input {
        let Some(input) = duplicate(folder, pid, 0, |id| !self.0.contains(&Some(id))) else {
            return Input::Other;
        };
        if is_ready(&input, PEER_HAS_SHUT_DOWN) {
            Input::Closed { unread: rustix::io::ioctl_fionread(&input).unwrap_or(0) }
        } else {
            Input::Open
        }
    }

    /// Whether the process has an output of the operator's that is full, as it is behind a pager.
    pub fn is_full_for(&self, folder: &Path, pid: i32) -> bool {
        let is_operators = |id| self.0.contains(&Some(id));
        let mut outputs = (1..=2).filter_map(|number| duplicate(folder, pid, number, is_operators));
        outputs.any(|output| !is_ready(&output, PollFlags::OUT))
    }
}

/// A socket's peer can end its output and keep the socket. A full hang-up is reported without being asked for.
#[cfg(target_os = "linux")]
const PEER_HAS_SHUT_DOWN: PollFlags = PollFlags::RDHUP;
#[cfg(not(target_os = "linux"))]
const PEER_HAS_SHUT_DOWN: PollFlags = PollFlags::empty();

fn is_ready(stream: &OwnedFd, events: PollFlags) -> bool {
    poll(&mut [PollFd::new(stream, events)], Some(&Timespec::default())) == Ok(1)
}

/// Copies a descriptor of the process, if it is a wanted pipe or socket.
///
/// Opening it through `/proc` would not do: a socket cannot be opened, and a named pipe reports no hang-up to a
/// reader that came after its last writer.
#[cfg(target_os = "linux")]
fn duplicate(
    folder: &Path,
    pid: i32,
    number: RawFd,
    is_wanted: impl Fn(FileId) -> bool,
) -> Option<OwnedFd> {
    use std::os::fd::{AsFd, BorrowedFd};

    use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, makedev, statx};
    use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

    let is_wanted_stream = |base: BorrowedFd<'_>, path: &Path| {
        // Cached attributes are enough, so a file of the view causes no request to the files service.
        let flags = AtFlags::STATX_DONT_SYNC | AtFlags::EMPTY_PATH;
        statx(base, path, flags, StatxFlags::TYPE | StatxFlags::INO).is_ok_and(|stat| {
            let kind = FileType::from_raw_mode(stat.stx_mode.into());
            matches!(kind, FileType::Fifo | FileType::Socket)
                && is_wanted((makedev(stat.stx_dev_major, stat.stx_dev_minor), stat.stx_ino))
        })
    };
    if !is_wanted_stream(CWD, &folder.join(format!("fd/{number}"))) {
        return None;
    }
    let process = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
    let copy = pidfd_getfd(process, number, PidfdGetfdFlags::empty()).ok()?;
    // The process may have replaced the descriptor meanwhile.
    is_wanted_stream(copy.as_fd(), Path::new("")).then_some(copy)
}

#[cfg(not(target_os = "linux"))]
fn duplicate(_: &Path, _: i32, _: RawFd, _: impl Fn(FileId) -> bool) -> Option<OwnedFd> {
    None
}
