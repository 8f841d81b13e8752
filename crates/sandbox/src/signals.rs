//! Signals as a queue that can be polled. They stay blocked outside a wait, so none interrupts other work.
#![allow(unsafe_code)]

use std::io::{self, PipeReader};
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd};
use std::sync::atomic::{AtomicI32, Ordering};

use libc::{c_int, c_void, siginfo_t};
use nix::errno::Errno;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

/// The write end of the newest queue's pipe. It is never closed.
static WRITER: AtomicI32 = AtomicI32::new(-1);

/// A queue of intercepted signals. Only the newest one in a process receives any.
pub struct Signals {
    set: SigSet,
    reader: PipeReader,
}

extern "C" fn enqueue(number: c_int, info: *mut siginfo_t, _context: *mut c_void) {
    let errno = Errno::last_raw();
    // SAFETY: under SA_SIGINFO the kernel passes a valid `siginfo_t`. `write` may be called from a handler,
    // and reads only `record`. A full pipe loses the signal.
    unsafe {
        let record = [number, (*info).si_pid()];
        libc::write(WRITER.load(Ordering::Relaxed), record.as_ptr().cast(), size_of_val(&record));
    }
    Errno::set_raw(errno);
}

fn handle(signal: Signal, handler: SigHandler) -> io::Result<()> {
    // SAFETY: the handler is the default, or one that does only what a handler may.
    unsafe { sigaction(signal, &SigAction::new(handler, SaFlags::SA_RESTART, SigSet::all())) }?;
    Ok(())
}

impl Signals {
    pub fn intercept(set: SigSet) -> io::Result<Self> {
        set.thread_block()?;
        let (reader, writer) = io::pipe()?;
        [reader.as_fd(), writer.as_fd()]
            .iter()
            .try_for_each(|end| rustix::io::ioctl_fionbio(end, true))?;
        WRITER.store(writer.into_raw_fd(), Ordering::Relaxed);
        set.iter().try_for_each(|signal| handle(signal, SigHandler::SigAction(enqueue)))?;
        Ok(Self { set, reader })
    }

    /// Runs a wait that has this queue among its sources.
    pub fn during<T>(&self, wait: impl FnOnce() -> T) -> T {
        // Neither fails for a valid set.
        let _ = self.set.thread_unblock();
        let result = wait();
        let _ = self.set.thread_block();
        result
    }

    /// The next signal that a wait has let in, and the pid of its sender.
    pub fn take(&self) -> Option<(i32, i32)> {
        let mut record = [0; 8];
        rustix::io::read(&self.reader, &mut record).ok().filter(|length| *length == 8)?;
        let [a, b, c, d, sender @ ..] = record;
        Some((i32::from_ne_bytes([a, b, c, d]), i32::from_ne_bytes(sender)))
    }

    /// Lets a pending signal do what it would without this queue.
    pub fn let_through(&self, signal: Signal) -> io::Result<()> {
        if self.set.contains(signal) {
            handle(signal, SigHandler::SigDfl)?;
            SigSet::from(signal).thread_unblock()?;
            SigSet::from(signal).thread_block()?;
            handle(signal, SigHandler::SigAction(enqueue))?;
        }
        Ok(())
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}
