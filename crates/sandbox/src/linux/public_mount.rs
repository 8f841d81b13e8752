//! A mount of `/etc` in which no file has an owner or a group, so that root can read only what all users can.
//!
//! It is an idmapped mount. Only the host's root can make one, and not on every filesystem.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use bulkhead_proto::Channel;
use bulkhead_proto::v1::Started;
use rustix::fs::{Mode, OFlags, openat};
use rustix::mount::MountAttrFlags;
use rustix::process::{WaitOptions, waitpid};

use super::root::{self, INERT};
use super::sys;

/// A mapping cannot be empty. This one has the highest id, which no process of a box has.
const MAPPING: &str = "4294967294 4294967294 1";

/// Runs outside the box's namespaces, and sends the mount if it can be made.
pub(super) fn offer(supervisor: Channel) {
    let offer = || -> io::Result<()> {
        let mount = root::bind(Path::new("/etc"), INERT | MountAttrFlags::MOUNT_ATTR_RDONLY)?;
        sys::map_owners(mount.as_fd(), namespace_without_users()?.as_fd())?;
        supervisor.send_with(&Started::default(), &[mount.as_fd()]).map_err(io::Error::other)
    };
    // Otherwise the supervisor finds the channel closed.
    if rustix::process::geteuid().is_root() {
        drop(offer());
    }
}

/// Mounts what was offered at `place`, which it creates. Returns false if there is no offer.
pub(super) fn accept(launcher: &Channel, place: &Path) -> io::Result<bool> {
    let Some(mount) = receive_descriptor(launcher) else { return Ok(false) };
    std::fs::create_dir(place)?;
    root::attach(&mount, &root::open_exact(place)?)?;
    Ok(true)
}

fn namespace_without_users() -> io::Result<OwnedFd> {
    let (near, far) = Channel::pair()?;
    let Some(child) = sys::fork_into(libc::CLONE_NEWUSER)? else {
        drop(near);
        // The child opens its own folder, since /proc may number processes otherwise than its parent does.
        if let Ok(own) = File::open("/proc/self")
            && far.send_with(&Started::default(), &[own.as_fd()]).is_ok()
        {
            drop(far.receive::<Started>());
        }
        sys::exit_now(0)
    };
    drop(far);
    let map = || -> io::Result<OwnedFd> {
        let folder = receive_descriptor(&near).ok_or(io::ErrorKind::NotFound)?;
        let open = |name, flags| openat(&folder, name, flags | OFlags::CLOEXEC, Mode::empty());
        for name in ["uid_map", "gid_map"] {
            File::from(open(name, OFlags::WRONLY)?).write_all(MAPPING.as_bytes())?;
        }
        Ok(open("ns/user", OFlags::RDONLY)?)
    };
    let namespace = map();
    drop(near);
    // With SIGCHLD ignored this still waits for the exit, and then fails.
    let _ = rustix::io::retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()));
    namespace
}

fn receive_descriptor(channel: &Channel) -> Option<OwnedFd> {
    channel.receive_with::<Started>().ok()?.1.pop()
}
