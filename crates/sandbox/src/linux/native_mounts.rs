//! Mounts a real folder over its place in the workloads' view, and takes it away again.
//!
//! A child does each, since a path in the view waits for the files service, which the supervisor may have to restart.
//! `forked` runs first in that child.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use bulkhead_proto::procfs;
use rustix::fs::{AtFlags, Mode, OFlags, Statx, StatxAttributes, StatxFlags, open, openat, statx};
use rustix::io::Errno;
use rustix::mount::{OpenTreeFlags, UnmountFlags, open_tree};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};

use super::extension::in_a_child;
use super::root::{INERT, attach, open_exact};
use super::{RefusedCalls, sys};

/// A process that only passes through a mount, or has just ended, keeps it busy for a moment.
const UNMOUNT_ATTEMPTS: usize = 10;
const UNMOUNT_PAUSE: Duration = Duration::from_millis(3);
const HANDLE: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);
/// How far a folder is followed towards the top of its mount.
const MAX_DEPTH: usize = 100_000;

/// It gives `EEXIST` if the place has a mount already. An error that has no code leaves it open whether the mount is made.
pub fn mount(folder: BorrowedFd<'_>, place: &Path, forked: impl FnOnce()) -> io::Result<()> {
    let work = || {
        forked();
        // Without the kernel's reports, no init could have the mount taken away before the folder is removed.
        RefusedCalls::check_available().map_err(|_| Errno::NOSYS)?;
        // This fails if the host has a mount inside the folder.
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_EMPTY_PATH;
        let mount = open_tree(folder, "", flags)?;
        sys::restrict_mount(mount.as_fd(), INERT.bits().into(), false)?;
        let place = open_exact(place)?;
        if describe(place.as_fd())?.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
            return Err(Errno::EXIST.into());
        }
        attach(&mount, &place).map(|()| Vec::new())
    };
    in_a_child(work).map(drop)
}

/// A success proves that no process holds the folder. On `EBUSY` nothing has changed. After any other error the mount
/// is gone, and a process may still hold it.
///
/// The kernel looks for holders only in the sandboxes that still exist, so `inits` has a pidfd for each that had the view.
pub fn unmount<'a>(
    place: &Path,
    inits: impl Iterator<Item = BorrowedFd<'a>>,
    forked: impl FnOnce(),
) -> io::Result<()> {
    let work = || {
        forked();
        let mut attempts = 1;
        while let Err(errno) = rustix::mount::unmount(place, UnmountFlags::NOFOLLOW) {
            if errno != Errno::BUSY || attempts == UNMOUNT_ATTEMPTS {
                return Err(errno.into());
            }
            attempts += 1;
            std::thread::sleep(UNMOUNT_PAUSE);
        }
        for init in inits {
            move_into_thread_name_spaces(init, ThreadNameSpaceType::MOUNT)?;
        }
        Ok(Vec::new())
    };
    in_a_child(work).map(drop)
}

/// Takes a mount away even if it is in use. The kernel may have done so already.
pub fn detach(place: &Path, forked: impl FnOnce()) {
    let _ = in_a_child(|| {
        forked();
        rustix::mount::unmount(place, UnmountFlags::NOFOLLOW | UnmountFlags::DETACH)?;
        Ok(Vec::new())
    });
}

/// Where a process may stand although the host has moved it.
#[derive(Clone, Copy)]
pub enum Moved {
    /// Anywhere in a native mount of the folder.
    Whole,
    /// In a part that has left its mount.
    Part,
}

/// Kills each process that stands in such a place, or has it open. Returns whether there was one. `proc` shows the box's
/// processes.
pub fn kill_holders(
    folder: BorrowedFd<'_>,
    moved: Moved,
    proc: &Path,
    spared: &[i32],
) -> io::Result<bool> {
    let work = || {
        let top = describe(folder)?;
        let own = [1, rustix::process::getpid().as_raw_nonzero().get()];
        let mut has_killed = false;
        for pid in procfs::pids(proc)?.filter(|pid| !own.contains(pid) && !spared.contains(pid)) {
            let entries = |path: &Path| path.read_dir().into_iter().flatten().flatten();
            let mut links = entries(&proc.join(format!("{pid}/task"))).flat_map(|thread| {
                let descriptors = entries(&thread.path().join("fd")).map(|entry| entry.path());
                descriptors.chain([thread.path().join("cwd")])
            });
            if links.any(|link| has_moved(&link, &top, moved).unwrap_or(false)) {
                has_killed |= sys::kill(pid, libc::SIGKILL).is_ok();
            }
        }
        if has_killed { Ok(Vec::new()) } else { Err(Errno::SRCH.into()) }
    };
    match in_a_child(work) {
        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(false),
        other => other.map(|_| true),
    }
}

fn has_moved(link: &Path, top: &Statx, moved: Moved) -> io::Result<bool> {
    let mut folder: OwnedFd = open(link, HANDLE, Mode::empty())?;
    for _ in 0..MAX_DEPTH {
        let found = describe(folder.as_fd())?;
        if (found.stx_dev_major, found.stx_dev_minor) != (top.stx_dev_major, top.stx_dev_minor) {
            return Ok(false);
        }
        if found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
            return Ok(matches!(moved, Moved::Whole) && found.stx_ino == top.stx_ino);
        }
        folder = match openat(&folder, "..", HANDLE, Mode::empty()) {
            // The kernel says this only of a folder that is no longer below the top of its mount.
            Err(Errno::NOENT) => return Ok(true),
            parent => parent?,
        };
    }
    Ok(true)
}

/// It asks the view nothing.
fn describe(folder: BorrowedFd<'_>) -> io::Result<Statx> {
    Ok(statx(folder, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::INO)?)
}
