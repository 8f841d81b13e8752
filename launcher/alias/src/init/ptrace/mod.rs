//! The tracing calls, and the rewriting of a program which may not run here.
//!
//! A tracee can be killed at any moment, and its exit is then the next event. So a call that fails
//! needs no report, and a failed rewrite kills the tracee.
#![allow(unsafe_code)]

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod arch;
#[cfg(not(any(target_arch = "aarch64", target_arch = "x86_64")))]
compile_error!("on Linux, Bulkhead runs on x86-64 and aarch64 only");

use std::io;
use std::mem::MaybeUninit;

use bulkhead_sandbox::linux::{Purpose, sys};
use libc::{c_int, c_long, c_void, user_regs_struct};

use crate::client::Ended;

pub(super) enum Event {
    Nothing,
    NoChildren,
    Stopped(i32, Stop),
    /// The caller must then call [`reap`].
    Ended(i32, Ended),
}

pub(super) enum Stop {
    /// It is about to receive this signal.
    Signal(i32),
    /// Its process was stopped by this signal.
    Group(i32),
    Forked(i32),
    /// It has loaded a program. `former` was its id until then.
    Exec {
        former: i32,
    },
    /// It is new, or its process was continued.
    Trap,
}

/// A request whose `address` and `data` are numbers, or addresses in the tracee.
fn request(request: u32, thread: i32, address: u64, data: u64) -> io::Result<c_long> {
    nix::errno::Errno::clear();
    // SAFETY: no request made through here reads or writes the memory of this process.
    let result =
        unsafe { libc::ptrace(request as _, thread, address as *mut c_void, data as *mut c_void) };
    match io::Error::last_os_error() {
        error if result == -1 && error.raw_os_error() != Some(0) => Err(error),
        _ => Ok(result),
    }
}

pub(super) fn seize(pid: i32, descendants: bool) -> io::Result<()> {
    request(libc::PTRACE_SEIZE, pid, 0, options(descendants)).map(drop)
}

/// Stops following the children that a stopped process goes on to start.
pub(super) fn release_children(pid: i32) {
    let _ = request(libc::PTRACE_SETOPTIONS, pid, 0, options(false));
}

/// INVARIANT: the sandbox's filter knows init by `PTRACE_O_EXITKILL`, and would otherwise have it wait for itself.
fn options(descendants: bool) -> u64 {
    let children = libc::PTRACE_O_TRACEFORK | libc::PTRACE_O_TRACEVFORK | libc::PTRACE_O_TRACECLONE;
    let own = libc::PTRACE_O_EXITKILL | libc::PTRACE_O_TRACEEXEC;
    (if descendants { own | children } else { own }) as u64
}

pub(super) fn resume(thread: i32, signal: i32) {
    let _ = request(libc::PTRACE_CONT, thread, 0, signal as u64);
}

/// Leaves a thread stopped, as it would be untraced, until SIGCONT.
pub(super) fn leave_stopped(thread: i32) {
    let _ = request(libc::PTRACE_LISTEN, thread, 0, 0);
}

pub(super) fn peek(pid: i32, address: u64) -> io::Result<[u8; 8]> {
    request(libc::PTRACE_PEEKDATA, pid, address, 0).map(c_long::to_ne_bytes)
}

pub(super) fn next_event() -> Event {
    loop {
        let Ok((thread, code, status)) = wait(libc::P_ALL, 0, libc::WEXITED | libc::WNOWAIT) else {
            return Event::NoChildren;
        };
        match code {
            _ if thread == 0 => return Event::Nothing,
            libc::CLD_EXITED => return Event::Ended(thread, Ended::Exited(status as u8)),
            libc::CLD_KILLED | libc::CLD_DUMPED => {
                return Event::Ended(thread, Ended::Killed(status));
            }
            _ => {}
        }
        // Without WEXITED, so that a thread that was killed meanwhile is not reaped unseen.
        if let Ok((1.., _, status)) = wait(libc::P_PID, thread, libc::WSTOPPED)
            && let Some(stop) = stop(thread, status)
        {
            return Event::Stopped(thread, stop);
        }
    }
}

pub(super) fn reap(thread: i32) {
    let _ = wait(libc::P_PID, thread, libc::WEXITED);
}

/// The id (0 for none), `si_code` and `si_status` of a thread with news. Never blocks.
fn wait(kind: libc::idtype_t, thread: i32, flags: c_int) -> io::Result<(i32, c_int, c_int)> {
    let mut info = MaybeUninit::<libc::siginfo_t>::zeroed();
    let flags = flags | libc::WNOHANG | libc::__WALL;
    // SAFETY: all zeroes is a valid `siginfo_t`, and `waitid` leaves it so or fills in the SIGCHLD
    // fields, which are the ones read.
    unsafe {
        if libc::waitid(kind, thread as libc::id_t, info.as_mut_ptr(), flags) == -1 {
            return Err(io::Error::last_os_error());
        }
        let info = info.assume_init();
        Ok((info.si_pid(), info.si_code, info.si_status()))
    }
}

fn stop(thread: i32, status: c_int) -> Option<Stop> {
    let message =
        || nix::sys::ptrace::getevent(nix::unistd::Pid::from_raw(thread)).ok().map(|id| id as i32);
    Some(match (status >> 8, status & 0xff) {
        (0, signal) => Stop::Signal(signal),
        (libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => Stop::Trap,
        (libc::PTRACE_EVENT_STOP, signal) => Stop::Group(signal),
        (libc::PTRACE_EVENT_EXEC, _) => Stop::Exec { former: message()? },
        _ => Stop::Forked(message()?),
    })
}

/// A signal that comes while a rename or a removal waits for init would make it fail with `EINTR`, which no program
/// expects of those. This has the kernel make the call again after the handler.
pub(super) fn repeat_interrupted_displacement(thread: i32) {
    let Ok(mut registers) = registers(thread) else { return };
    let call = arch::interrupted_call(thread, &registers);
    if call.is_some_and(|number| matches!(Purpose::of(number, [0; 6]), Purpose::Displace(_))) {
        arch::repeat_call(&mut registers);
        let _ = set_registers(thread, registers);
    }
}

/// Makes a process that is stopped at an exec exit with 126.
pub(super) fn exit_refused(pid: i32) {
    resume_or_kill(
        pid,
        registers(pid).and_then(|registers| poke(pid, arch::entry(&registers), arch::EXIT_126)),
    );
}

/// Makes a process that is stopped at an exec run `path` instead, with `name` before its arguments or in
/// their place.
pub(super) fn become_alias(pid: i32, path: &str, name: &str, keeps_arguments: bool) {
    let rewrite = || {
        let mut registers = registers(pid)?;
        // A new stack holds the count of arguments, their addresses, a null and then the
        // environment's. The count's slot becomes the new first argument.
        let argv = arch::stack(&registers);
        let count = u64::from_ne_bytes(peek(pid, argv)?);
        let envp = argv.wrapping_add(count.wrapping_add(2).wrapping_mul(8));
        let strings = format!("{path}\0{name}\0");
        let path_at = argv.wrapping_sub(strings.len().next_multiple_of(16) as u64);
        poke(pid, path_at, strings.as_bytes())?;
        poke(pid, argv, &path_at.wrapping_add(path.len() as u64 + 1).to_ne_bytes())?;
        if !keeps_arguments {
            poke(pid, argv.wrapping_add(8), &[0; 8])?;
        }
        poke(pid, arch::entry(&registers), arch::EXECVE_OR_EXIT_125)?;
        arch::set_arguments(&mut registers, [path_at, argv, envp]);
        set_registers(pid, registers)
    };
    resume_or_kill(pid, rewrite());
}

fn resume_or_kill(pid: i32, rewritten: io::Result<()>) {
    match rewritten {
        Ok(()) => resume(pid, 0),
        Err(_) => drop(sys::kill(pid, libc::SIGKILL)),
    }
}

/// Fails for a 32-bit program, whose registers are fewer and to which our instructions would mean something else.
fn registers(pid: i32) -> io::Result<user_regs_struct> {
    let size = size_of::<user_regs_struct>();
    // SAFETY: the structure holds only integers, so all zeroes is valid. The kernel writes at most `iov_len` bytes of it.
    unsafe {
        let mut registers: user_regs_struct = std::mem::zeroed();
        let mut buffer = libc::iovec { iov_base: (&raw mut registers).cast(), iov_len: size };
        let general = libc::NT_PRSTATUS as usize;
        if libc::ptrace(libc::PTRACE_GETREGSET, pid, general, &raw mut buffer) == -1 {
            return Err(io::Error::last_os_error());
        }
        if buffer.iov_len == size { Ok(registers) } else { Err(io::ErrorKind::Unsupported.into()) }
    }
}

fn set_registers(pid: i32, registers: user_regs_struct) -> io::Result<()> {
    Ok(nix::sys::ptrace::setregs(nix::unistd::Pid::from_raw(pid), registers)?)
}

/// Writes to the tracee's private copy of a page, never to the file behind it.
fn poke(pid: i32, address: u64, bytes: &[u8]) -> io::Result<()> {
    for (offset, chunk) in (0..).step_by(8).zip(bytes.chunks(8)) {
        let mut word = [0; 8];
        word.iter_mut().zip(chunk).for_each(|(slot, byte)| *slot = *byte);
        request(
            libc::PTRACE_POKEDATA,
            pid,
            address.wrapping_add(offset),
            u64::from_ne_bytes(word),
        )?;
    }
    Ok(())
}
