//! System calls that every Unix has, and for which no library offers a safe wrapper.
#![allow(unsafe_code)]

#[cfg_attr(target_os = "linux", path = "descriptors_linux.rs")]
#[cfg_attr(target_os = "macos", path = "descriptors_macos.rs")]
mod descriptors;

use std::convert::Infallible;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::sys::signal::{SigSet, Signal};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, setrlimit};

pub(crate) fn checked(result: impl Into<libc::c_long>) -> io::Result<libc::c_long> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}

/// Forks. Gives `None` in the child, which may allocate but must take no other lock.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: the C library's fork leaves its allocator usable in the child. Any other lock that
    // another thread held stays held there, which can block the child but not corrupt it.
    checked(unsafe { libc::fork() }).map(|pid| Pid::from_raw(pid as i32))
}

/// Takes the descriptors above standard error that this program inherited, with their numbers.
pub fn adopt_inherited() -> io::Result<Vec<(RawFd, OwnedFd)>> {
    let mut inherited = Vec::new();
    for number in descriptors::descriptor_numbers()?.into_iter().filter(|number| *number > 2) {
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
    let program = CString::new(program)?;
    let argv = strings(argv)?;
    let env = strings(env)?;

    // SAFETY: nothing is closed before the exec, so every owner keeps its descriptor.
    unsafe { descriptors::close_range(0, u32::MAX, true) }?;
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

/// Closes every descriptor but those to keep, runs `rest` and exits. `rest` must use no other descriptor.
pub fn finish_with_only(keep: &[BorrowedFd<'_>], rest: impl FnOnce()) -> ! {
    let mut kept: Vec<_> = keep.iter().map(|fd| fd.as_raw_fd().unsigned_abs()).collect();
    kept.sort_unstable();
    let mut first = 0;
    for next in kept.into_iter().chain([u32::MAX]) {
        if first < next {
            // SAFETY: the owners of these descriptors are never dropped, because this function never returns.
            let _ = unsafe { descriptors::close_range(first, next - 1, false) };
        }
        first = next.saturating_add(1);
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
    let _ = SigSet::empty().thread_set_mask();
}

/// Bit N-1 is set when this thread blocks signal N.
pub fn blocked_signals() -> u64 {
    let blocked = SigSet::thread_get_mask().unwrap_or_else(|_| SigSet::empty());
    blocked.iter().map(|signal| 1 << (signal as u32 - 1)).sum()
}

pub fn block_signals(blocked: u64) {
    let signals = Signal::iterator().filter(|signal| blocked >> (*signal as u32 - 1) & 1 == 1);
    // It cannot fail for a valid set.
    let _ = signals.collect::<SigSet>().thread_block();
}

/// `kill(2)`, for any signal number: a negative `target` is a process group.
pub fn kill(target: i32, signal: i32) -> io::Result<()> {
    // SAFETY: the call takes no pointer.
    checked(unsafe { libc::kill(target, signal) }).map(drop)
}

/// Makes each read of a terminal's master side start with a byte that says whether it is data.
pub fn enter_packet_mode(master: BorrowedFd<'_>) -> io::Result<()> {
    let on: libc::c_int = 1;
    // SAFETY: the request reads one `int`.
    checked(unsafe { libc::ioctl(master.as_raw_fd(), libc::TIOCPKT as _, &on) }).map(drop)
}

/// Sets `EXTPROC` on a terminal, which then leaves echoing and line editing to whoever holds its master side.
#[cfg(target_os = "linux")]
pub fn leave_editing_to_master(terminal: BorrowedFd<'_>) -> io::Result<()> {
    use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};
    let mut settings = tcgetattr(terminal)?;
    settings.local_modes |= LocalModes::EXTPROC;
    Ok(tcsetattr(terminal, OptionalActions::Now, &settings)?)
}

/// On macOS, `tcsetattr` leaves `EXTPROC` as it is.
#[cfg(target_os = "macos")]
pub fn leave_editing_to_master(terminal: BorrowedFd<'_>) -> io::Result<()> {
    let on: libc::c_int = 1;
    // SAFETY: the request reads one `int`.
    checked(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCEXT as _, &on) }).map(drop)
}

/// Lets this process open as many files as it may.
pub fn raise_file_limit() -> io::Result<()> {
    let files = getrlimit(Resource::Nofile);
    let most = files.maximum.into_iter().chain(descriptors::MAX_FILES).min();
    Ok(setrlimit(Resource::Nofile, Rlimit { current: most.max(files.current), ..files })?)
}

/// Makes the program lead a session of its own, with no terminal and no blocked signal.
pub fn detach(command: &mut std::process::Command) {
    use std::os::unix::process::CommandExt;
    let detach = || {
        reset_signals(0);
        Ok(rustix::process::setsid().map(drop)?)
    };
    // SAFETY: these calls are async-signal-safe, and neither allocate nor take a lock.
    unsafe { command.pre_exec(detach) };
}
