//! The kernel's reports of the system calls that a workload's filter refuses, so that its init can explain them.
//!
//! Renames and removals of folders are reported too, since a mount may be in their way.
//!
//! The caller waits for init's answer. If init has gone, the call fails.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libc::{c_int, c_long};
use seccompiler::{BpfProgram, sock_filter};

use super::seccomp;
use crate::sys::checked;

/// The libc crate lacks these numbers.
const SET_FLAGS: libc::Ioctl = 0x4008_2104;
const SYNC_WAKE_UP: u64 = 1;

#[derive(Debug)]
pub struct RefusedCalls(OwnedFd);

/// A call that waits for its answer.
pub struct Call {
    id: u64,
    pub thread: i32,
    pub purpose: Purpose,
}

/// A name that a call would remove, replace or move.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Displacement {
    /// The caller's descriptor from which a relative path starts, or `AT_FDCWD`.
    pub folder: c_int,
    /// The address of the path in the caller.
    pub path: u64,
    /// What has the name gets another.
    pub is_moved: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Making a namespace or a root of its own.
    Sandbox,
    /// Being traced by its parent. The filter does not refuse this, but the kernel does while init traces the caller.
    TraceMe,
    /// Tracing this process, of which the same holds.
    Trace(i32),
    /// Starting a child that its tracer does not follow.
    UntracedChild,
    /// A call that a common library makes in every process, and does without.
    Probe,
    Other(&'static str),
    /// A rename or the removal of a folder, which the filter does not refuse.
    Displace([Option<Displacement>; 2]),
}

impl RefusedCalls {
    /// Installs a filter whose verdict is `SECCOMP_RET_USER_NOTIF` for some calls. It fails below another such filter.
    pub(super) fn install(filter: &BpfProgram) -> io::Result<Self> {
        let program = libc::sock_fprog {
            len: filter.len().try_into().map_err(io::Error::other)?,
            filter: filter.as_ptr().cast_mut().cast(),
        };
        // Once init has taken a call, no signal makes it fail.
        let flags =
            libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        // SAFETY: seccompiler's instruction has the kernel's layout, and the kernel only copies `len` of them. The
        // call returns a new descriptor, which nothing else owns.
        unsafe {
            let mode = libc::SECCOMP_SET_MODE_FILTER;
            let listener = checked(libc::syscall(libc::SYS_seccomp, mode, flags, &program))?;
            // From Linux 6.6, the caller and init then wake each other on one core, which is several times as fast.
            libc::ioctl(listener as c_int, SET_FLAGS, SYNC_WAKE_UP);
            Ok(Self(OwnedFd::from_raw_fd(listener as c_int)))
        }
    }

    /// Fails where a sandbox would get no reports. It uses up this process's one listener.
    pub(super) fn check_available() -> io::Result<()> {
        let code = (libc::BPF_RET | libc::BPF_K) as u16;
        let allow = sock_filter { code, jt: 0, jf: 0, k: libc::SECCOMP_RET_ALLOW };
        Self::install(&vec![allow]).map(drop)
    }

    /// Takes the one descriptor that init inherits besides the standard three.
    pub fn inherited() -> io::Result<Option<Self>> {
        Ok(crate::sys::adopt_inherited()?.pop().map(|(_, listener)| Self(listener)))
    }

    /// Call it only once the descriptor is readable. Returns `None` if the caller has been interrupted meanwhile.
    pub fn take(&self) -> Option<Call> {
        // SAFETY: all zeroes is a valid `seccomp_notif`, and the request writes one.
        let report = unsafe {
            let mut report: libc::seccomp_notif = std::mem::zeroed();
            let request = libc::SECCOMP_IOCTL_NOTIF_RECV;
            checked(libc::ioctl(self.0.as_raw_fd(), request, &mut report)).ok()?;
            report
        };
        let purpose = Purpose::of(report.data.nr.into(), report.data.args);
        Some(Call { id: report.id, thread: report.pid as i32, purpose })
    }

    /// Refuses the call, unless it only concerns tracing or names, and so cannot widen the sandbox. A thread that init follows
    /// must not start a child that it does not.
    pub fn answer(&self, call: &Call, is_traced: bool) {
        let goes_on = match call.purpose {
            Purpose::TraceMe | Purpose::Trace(_) | Purpose::Displace(_) => true,
            Purpose::UntracedChild => !is_traced,
            _ => false,
        };
        self.send(call, (!goes_on).then_some(libc::EPERM));
    }

    pub fn fail(&self, call: &Call, errno: c_int) {
        self.send(call, Some(errno));
    }

    fn send(&self, call: &Call, errno: Option<c_int>) {
        let (error, flags) =
            errno.map_or((0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE), |errno| (-errno, 0));
        let answer = libc::seccomp_notif_resp { id: call.id, val: 0, error, flags: flags as u32 };
        // SAFETY: the request reads one `seccomp_notif_resp`. It fails only if the caller no longer waits.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &answer) };
    }
}

impl AsFd for RefusedCalls {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Purpose {
    /// It is meaningful only for a call that is reported, and for telling whether one is a `Displace`.
    pub fn of(number: c_long, [first, second, third, fourth, flags, _]: [u64; 6]) -> Self {
        let name = |folder: u64, path, is_moved| {
            Some(Displacement { folder: folder as c_int, path, is_moved })
        };
        let rename = |flags: u32| {
            let target = name(third, fourth, flags & libc::RENAME_EXCHANGE != 0);
            let replaces = flags & libc::RENAME_NOREPLACE == 0;
            [name(first, second, true), if replaces { target } else { None }]
        };
        #[cfg(target_arch = "x86_64")]
        let here = libc::AT_FDCWD as u64;
        Self::Displace(match number {
            #[cfg(target_arch = "x86_64")]
            libc::SYS_rmdir => [name(here, first, false), None],
            #[cfg(target_arch = "x86_64")]
            libc::SYS_rename => [name(here, first, true), name(here, second, false)],
            libc::SYS_unlinkat => [name(first, second, false), None],
            libc::SYS_renameat => rename(0),
            libc::SYS_renameat2 => rename(flags as u32),
            _ => return purpose_of_a_refusal(number, first as c_int, second as c_int),
        })
    }
}

fn purpose_of_a_refusal(number: c_long, first: c_int, second: c_int) -> Purpose {
    match number {
        libc::SYS_ptrace if first == libc::PTRACE_TRACEME as c_int => Purpose::TraceMe,
        libc::SYS_ptrace => Purpose::Trace(second),
        libc::SYS_clone if first & seccomp::NEW_NAMESPACES == 0 => Purpose::UntracedChild,
        libc::SYS_clone | libc::SYS_unshare | libc::SYS_setns => Purpose::Sandbox,
        libc::SYS_chroot | libc::SYS_pivot_root => Purpose::Sandbox,
        // These are the sizes of libuv's two rings, which Node sets up at its start.
        libc::SYS_io_uring_setup if matches!(first, 64 | 256) => Purpose::Probe,
        libc::SYS_ioctl => Purpose::Other("ioctl to type into a terminal"),
        libc::SYS_seccomp => Purpose::Other("seccomp with a listener"),
        libc::SYS_socket => Purpose::Other("socket for a family other than Unix, IP and netlink"),
        _ => Purpose::Other(seccomp::name_of(number)),
    }
}
