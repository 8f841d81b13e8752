//! The system calls that no safe wrapper offers.
#![allow(unsafe_code)]

use std::convert::Infallible;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;

use rustix::process::Pid;

fn checked(result: impl Into<libc::c_long>) -> io::Result<libc::c_long> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}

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

/// Forks. Gives `None` in the child, which may allocate but must take no other lock.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: the C library's fork leaves its allocator usable in the child. Any other lock that
    // another thread held stays held there, which can block the child but not corrupt it.
    checked(unsafe { libc::fork() }).map(|pid| Pid::from_raw(pid as i32))
}

/// Takes the descriptors above standard error that this program inherited, with their numbers.
pub fn adopt_inherited() -> io::Result<Vec<(RawFd, OwnedFd)>> {
    let names = std::fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    let numbers: Vec<RawFd> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    let mut inherited = Vec::new();
    for number in numbers.into_iter().filter(|number| *number > 2) {
        // SAFETY: an open descriptor without close-on-exec was inherited, since this program opens
        // none so, and has no owner. Setting the flag keeps it from being adopted twice.
        unsafe {
            if libc::fcntl(number, libc::F_GETFD) == 0 {
                libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC);
                inherited.push((number, OwnedFd::from_raw_fd(number)));
            }
        }
    }
    Ok(inherited)
}

/// Ends a forked child at once, without running what its parent registered or flushing its buffers.
pub fn exit_now(status: i32) -> ! {
    // SAFETY: `_exit` touches no memory of this process.
    unsafe { libc::_exit(status) }
}

/// Replaces this process. Only the listed descriptors survive, each under the number beside it.
///
/// The caller must exit if this returns, as other descriptors may have been overwritten.
pub fn exec(
    program: &[u8],
    argv: &[Vec<u8>],
    env: &[Vec<u8>],
    descriptors: &[(RawFd, BorrowedFd<'_>)],
    last_step: impl FnOnce(),
) -> io::Result<Infallible> {
    let strings = |words: &[Vec<u8>]| -> io::Result<Vec<CString>> {
        words.iter().map(|word| Ok(CString::new(word.as_slice())?)).collect()
    };
    let (program, argv, env) = (CString::new(program)?, strings(argv)?, strings(env)?);

    let flags = libc::CLOSE_RANGE_CLOEXEC;
    // SAFETY: with this flag nothing is closed before the exec, so every owner keeps its descriptor.
    checked(unsafe { libc::syscall(libc::SYS_close_range, 0, libc::c_uint::MAX, flags) })?;
    // Copy everything above the highest target first, so that no source is overwritten.
    let above = descriptors.iter().map(|(number, _)| number.saturating_add(1)).max().unwrap_or(0);
    let mut moved = Vec::new();
    for (number, descriptor) in descriptors {
        moved.push((*number, rustix::io::fcntl_dupfd_cloexec(descriptor, above)?));
    }
    for (number, descriptor) in &moved {
        // SAFETY: whoever owned `number` never uses it again: this process execs or exits.
        checked(unsafe { libc::dup2(descriptor.as_raw_fd(), *number) })?;
    }
    last_step();
    Ok(nix::unistd::execve(&program, &argv, &env)?)
}

/// Closes every descriptor but `keep`, runs `rest` and exits. `rest` must use no other descriptor.
pub fn finish_with_only(keep: BorrowedFd<'_>, rest: impl FnOnce()) -> ! {
    let keep = keep.as_raw_fd() as libc::c_uint;
    // SAFETY: the owners of these descriptors are never dropped, because this function never returns.
    unsafe {
        if let Some(below) = keep.checked_sub(1) {
            libc::syscall(libc::SYS_close_range, 0, below, 0);
        }
        libc::syscall(libc::SYS_close_range, keep + 1, libc::c_uint::MAX, 0);
    }
    rest();
    exit_now(0)
}

/// Bit N-1 is set when this process ignores signal N.
pub fn ignored_signals() -> u64 {
    let is_ignored = |number: &libc::c_int| {
        let mut action = std::mem::MaybeUninit::<libc::sigaction>::zeroed();
        // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only fills it in.
        unsafe {
            libc::sigaction(*number, std::ptr::null(), action.as_mut_ptr());
            action.assume_init().sa_sigaction == libc::SIG_IGN
        }
    };
    (1..32).filter(is_ignored).map(|number| 1 << (number - 1)).sum()
}

/// Unblocks every signal, and gives each its default action unless bit N-1 of `ignored` is set.
pub fn reset_signals(ignored: u64) {
    for number in 1..=64 {
        let action = if ignored >> (number - 1) & 1 == 1 { libc::SIG_IGN } else { libc::SIG_DFL };
        // SAFETY: neither action runs code of this process. Signals that cannot be changed fail.
        unsafe { libc::signal(number, action) };
    }
    // Setting an empty mask cannot fail.
    let _ = nix::sys::signal::SigSet::empty().thread_set_mask();
}

/// `kill(2)`, for any signal number: a negative `target` is a process group.
pub fn kill(target: i32, signal: i32) -> io::Result<()> {
    // SAFETY: the call takes no pointer.
    checked(unsafe { libc::kill(target, signal) }).map(drop)
}

/// Whether two processes have one address space, as after `vfork`. It waits for an exec in either.
pub fn share_memory(one: i32, other: i32) -> bool {
    const KCMP_VM: libc::c_int = 1;
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_kcmp, one, other, KCMP_VM, 0, 0) == 0 }
}

/// Makes each read of a terminal's master side start with a byte that says whether it is data.
pub fn enter_packet_mode(master: BorrowedFd<'_>) -> io::Result<()> {
    let on: libc::c_int = 1;
    // SAFETY: the request reads one `int`.
    checked(unsafe { libc::ioctl(master.as_raw_fd(), libc::TIOCPKT, &on) }).map(drop)
}

/// Adds `MOUNT_ATTR_*` flags to a mount, and with `recursive` to those below it.
pub(crate) fn restrict_mount(mount: BorrowedFd<'_>, flags: u64, recursive: bool) -> io::Result<()> {
    // struct mount_attr: flags to set, flags to clear, propagation, user namespace.
    let attributes: [u64; 4] = [flags, 0, 0, 0];
    let at = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    // SAFETY: the kernel only reads the path and the stated size of `attributes`, during the call.
    checked(unsafe {
        let (fd, size) = (mount.as_raw_fd(), size_of_val(&attributes));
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
