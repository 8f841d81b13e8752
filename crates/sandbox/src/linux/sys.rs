//! Linux's own system calls that no safe wrapper offers.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;

use rustix::process::Pid;

use crate::sys::checked;
pub use crate::sys::*;

pub(crate) fn check_single_thread() -> io::Result<()> {
    // The folder has two links of its own, and one for each thread.
    if std::fs::metadata("/proc/self/task")?.nlink() != 3 {
        return Err(io::Error::other("a process with several threads cannot build a sandbox"));
    }
    Ok(())
}

/// Leaves this process with no variable, as one that the launcher has started is.
pub(crate) fn clear_environment() -> io::Result<()> {
    check_single_thread()?;
    // SAFETY: there is no other thread to read the environment meanwhile.
    checked(unsafe { libc::clearenv() }).map(drop)
}

/// Forks into new namespaces (`CLONE_NEW*` flags). Gives `None` in the child.
pub(crate) fn fork_into(namespaces: libc::c_int) -> io::Result<Option<Pid>> {
    check_single_thread()?;
    let flags = (namespaces | libc::SIGCHLD) as libc::c_ulong;
    // SAFETY: without CLONE_VM and with a null stack, the child gets its own copy of this memory,
    // as after fork. This is the only thread, so no lock in that copy is held.
    let pid = checked(unsafe { libc::syscall(libc::SYS_clone, flags, 0, 0, 0, 0) })?;
    Ok(Pid::from_raw(pid as i32))
}

/// Whether two processes have one address space, as after `vfork`. It waits for an exec in either.
pub fn share_memory(one: i32, other: i32) -> bool {
    const KCMP_VM: libc::c_int = 1;
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_kcmp, one, other, KCMP_VM, 0, 0) == 0 }
}

/// Adds `MOUNT_ATTR_*` flags to a mount, and with `recursive` to those below it.
pub(crate) fn restrict_mount(mount: BorrowedFd<'_>, flags: u64, recursive: bool) -> io::Result<()> {
    set_mount_attributes(mount, [flags, 0, 0, 0], recursive)
}

/// Clears `MOUNT_ATTR_*` flags of one mount.
pub(crate) fn relax_mount(mount: BorrowedFd<'_>, flags: u64) -> io::Result<()> {
    set_mount_attributes(mount, [0, flags, 0, 0], false)
}

/// Has a detached mount and those below it show owners as `user_namespace` maps them, and take no later mount of the
/// host's.
pub(crate) fn map_owners(mount: BorrowedFd<'_>, user_namespace: BorrowedFd<'_>) -> io::Result<()> {
    let user_namespace = user_namespace.as_raw_fd().unsigned_abs().into();
    set_mount_attributes(mount, [libc::MOUNT_ATTR_IDMAP, 0, libc::MS_PRIVATE, user_namespace], true)
}

/// `attributes` is a `struct mount_attr`: flags to set, flags to clear, propagation, user namespace.
fn set_mount_attributes(
    mount: BorrowedFd<'_>,
    attributes: [u64; 4],
    recursive: bool,
) -> io::Result<()> {
    let at = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    // SAFETY: the kernel only reads the path and the stated size of `attributes`, during the call.
    checked(unsafe {
        let fd = mount.as_raw_fd();
        let size = size_of_val(&attributes);
        libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), at, attributes.as_ptr(), size)
    })
    .map(drop)
}

/// The kernel's Landlock ABI, or 0 when it has none.
pub(crate) fn landlock_abi() -> u32 {
    const CREATE_RULESET_VERSION: libc::c_uint = 1;
    // SAFETY: with this flag the kernel requires a null pointer and reads nothing.
    let abi =
        unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0, 0, CREATE_RULESET_VERSION) };
    u32::try_from(abi).unwrap_or(0)
}

/// Brings up `lo` in the network namespace of `socket`.
pub(crate) fn raise_loopback(socket: BorrowedFd<'_>) -> io::Result<()> {
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name[0] = b'l' as libc::c_char;
    ifr_name[1] = b'o' as libc::c_char;
    let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as libc::c_short };
    let request = libc::ifreq { ifr_name, ifr_ifru };
    // SAFETY: SIOCSIFFLAGS reads one `ifreq`, and uses only its name and flags.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request) }).map(drop)
}

/// Joins a newly opened `/dev/fuse` to the connection of a mounted one.
pub(crate) fn clone_fuse(fresh: BorrowedFd<'_>, mounted: BorrowedFd<'_>) -> io::Result<()> {
    const FUSE_DEV_IOC_CLONE: libc::Ioctl = 0x8004_e500_u32 as libc::Ioctl;
    let mounted = mounted.as_raw_fd();
    // SAFETY: the request reads one 32-bit descriptor number.
    checked(unsafe { libc::ioctl(fresh.as_raw_fd(), FUSE_DEV_IOC_CLONE, &mounted) }).map(drop)
}
