//! Adds to a box while it runs: a mount in one of its sandboxes, or a listener in one of its networks.
//!
//! A child does each, since this process could not come back from the namespace that it must enter.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use bulkhead_proto::Channel;
use bulkhead_proto::v1::Started;
use rustix::fs::{Mode, OFlags, ResolveFlags, fstatfs, mkdirat, openat, openat2};
use rustix::io::Errno;
use rustix::mount::{MountAttrFlags, OpenTreeFlags, open_tree};
use rustix::process::{Pid, PidfdFlags, WaitOptions, pidfd_open, waitpid};
use rustix::thread::{self, LinkNameSpaceType, ThreadNameSpaceType};

use super::root::{INERT, attach, bind, is_folder, open_exact};
use super::{Enclosure, sys};

/// A child that waits longer than this is left to end by itself, so that the supervisor can restart what it waits for.
const TIMEOUT: Duration = Duration::from_secs(3);

impl Enclosure {
    /// Shows `source` at `path` in the sandbox of `init`. `forked` runs first in the child, which may wait on the view.
    pub fn mount_later(
        &self,
        init: Pid,
        source: &Path,
        path: &Path,
        forked: impl FnOnce(),
    ) -> io::Result<()> {
        let sandbox = pidfd_open(init, PidfdFlags::empty())?;
        let mount_there = || {
            forked();
            let mount = bind(source, INERT)?;
            thread::move_into_thread_name_spaces(sandbox.as_fd(), ThreadNameSpaceType::MOUNT)?;
            make_mount_point(path, is_folder(&mount)?)?;
            attach(&mount, &open_exact(path)?).map(|()| Vec::new())
        };
        in_a_child(mount_there).map(drop)
    }

    /// Listens on this port of `localhost` in a network of the box.
    pub fn listen_later(&self, network: usize, port: u16) -> io::Result<Vec<TcpListener>> {
        let namespace = self.networks.get(network).ok_or(Errno::NETDOWN)?;
        let listeners = in_a_child(|| {
            thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
            let first = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
            // A kernel may have no IPv6.
            let second = TcpListener::bind((Ipv6Addr::LOCALHOST, port));
            Ok([first].into_iter().chain(second).map(OwnedFd::from).collect())
        })?;
        Ok(listeners.into_iter().map(TcpListener::from).collect())
    }
}

/// Creates what is missing of `path`, and only in a tmpfs of the sandbox's own. That is read-only to the sandbox, so
/// it is done through a copy of its mount that nothing else can see.
fn make_mount_point(path: &Path, is_a_folder: bool) -> io::Result<()> {
    let existing = path.ancestors().find_map(|above| Some((above, open_exact(above).ok()?)));
    let (above, found) = existing.ok_or(Errno::NOENT)?;
    let missing = path.strip_prefix(above).map_err(io::Error::other)?;
    if missing.as_os_str().is_empty() {
        return Ok(());
    }
    if fstatfs(&found)?.f_type != libc::TMPFS_MAGIC {
        return Err(Errno::NOENT.into());
    }
    let flags =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_EMPTY_PATH | OpenTreeFlags::AT_RECURSIVE;
    let copy = open_tree(found, "", flags)?;
    sys::relax_mount(copy.as_fd(), MountAttrFlags::MOUNT_ATTR_RDONLY.bits().into())?;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let mut folder = copy.try_clone()?;
    let mut names = missing.iter().peekable();
    while let Some(name) = names.next() {
        if names.peek().is_none() && !is_a_folder {
            openat(&folder, name, OFlags::CREATE | OFlags::EXCL, Mode::empty())?;
        } else {
            mkdirat(&folder, name, Mode::from_raw_mode(0o755))?;
            folder =
                openat2(&folder, name, OFlags::PATH, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
        }
    }
    Ok(())
}

pub(super) fn in_a_child(
    work: impl FnOnce() -> io::Result<Vec<OwnedFd>>,
) -> io::Result<Vec<OwnedFd>> {
    let (near, far) = Channel::pair()?;
    let Some(child) = sys::fork_into(0)? else {
        let result = work();
        let errno = result.as_ref().err().and_then(io::Error::raw_os_error);
        let (refused, made) =
            result.map_or_else(|it| (Some(it.to_string()), Vec::new()), |it| (None, it));
        let made: Vec<_> = made.iter().map(AsFd::as_fd).collect();
        let _ = far.send_with(&Started { refused, ..Started::default() }, &made);
        sys::exit_now(errno.unwrap_or_default())
    };
    drop(far);
    near.set_receive_timeout(Some(TIMEOUT))?;
    let (started, made) = near.receive_with::<Started>().map_err(io::Error::other)?;
    let status = waitpid(Some(child), WaitOptions::empty())?.and_then(|(_, it)| it.exit_status());
    match (started.refused, status) {
        (None, _) => Ok(made),
        (_, Some(errno @ 1..)) => Err(io::Error::from_raw_os_error(errno)),
        (Some(cause), _) => Err(io::Error::other(cause)),
    }
}
