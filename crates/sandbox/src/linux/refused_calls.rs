//! The kernel's reports of the system calls that a workload's filter refuses, so that its init can explain them.
//!
//! The caller waits for init's answer. If init has gone, the call fails.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libc::{c_int, c_long};
use seccompiler::BpfProgram;

use super::seccomp;
use crate::sys::checked;

#[derive(Debug)]
pub struct RefusedCalls(OwnedFd);

/// A call that waits for its answer.
pub struct Call {
    id: u64,
    pub thread: i32,
    pub purpose: Purpose,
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
}

impl RefusedCalls {
    /// Installs a filter whose verdict is `SECCOMP_RET_USER_NOTIF` for some calls. It fails below another such filter.
    pub(super) fn install(filter: &BpfProgram) -> io::Result<Self> {
        let program = libc::sock_fprog {
            len: filter.len().try_into().map_err(io::Error::other)?,
            filter: filter.as_ptr().cast_mut().cast(),
        };
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
        // SAFETY: seccompiler's instruction has the kernel's layout, and the kernel only copies `len` of them. The
        // call returns a new descriptor, which nothing else owns.
        unsafe {
            let mode = libc::SECCOMP_SET_MODE_FILTER;
            let listener = checked(libc::syscall(libc::SYS_seccomp, mode, flags, &program))?;
            Ok(Self(OwnedFd::from_raw_fd(listener as c_int)))
        }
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
        let [first, second, ..] = report.data.args;
        let purpose = purpose(report.data.nr.into(), first as c_int, second as c_int);
        Some(Call { id: report.id, thread: report.pid as i32, purpose })
    }

    /// Refuses the call, unless it only concerns tracing and so cannot widen the sandbox. A thread that init follows
    /// must not start a child that it does not.
    pub fn answer(&self, call: &Call, is_traced: bool) {
        let goes_on = match call.purpose {
            Purpose::TraceMe | Purpose::Trace(_) => true,
            Purpose::UntracedChild => !is_traced,
            _ => false,
        };
        let (error, flags) =
            if goes_on { (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE) } else { (-libc::EPERM, 0) };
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

fn purpose(number: c_long, first: c_int, second: c_int) -> Purpose {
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
