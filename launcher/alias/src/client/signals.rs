//! Takes the signals that are meant for the job.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use bulkhead_sandbox::linux::sys;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

const PASSED_ON: [Signal; 10] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
    Signal::SIGTERM,
    Signal::SIGCONT,
    Signal::SIGTSTP,
    Signal::SIGWINCH,
];

pub(super) struct Signals {
    pending: SignalFd,
    ignored: u64,
}

impl Signals {
    pub fn intercept() -> io::Result<Self> {
        // The Rust runtime has ignored SIGPIPE, whatever this process inherited.
        let ignored = sys::ignored_signals() & !bit(Signal::SIGPIPE);
        // What was inherited as ignored stays so, as under `nohup`.
        let set: SigSet =
            PASSED_ON.into_iter().filter(|signal| ignored & bit(*signal) == 0).collect();
        set.thread_block()?;
        let pending = SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Ok(Self { pending, ignored })
    }

    pub fn ignored(&self) -> u64 {
        self.ignored
    }

    pub fn next(&mut self) -> io::Result<Option<i32>> {
        Ok(self.pending.read_signal()?.map(|info| info.ssi_signo as i32))
    }

    /// Returns once this process is continued; at once where no shell could continue it.
    pub fn stop(&self, whole_group: bool) -> io::Result<()> {
        sys::kill(if whole_group { 0 } else { std::process::id() as i32 }, libc::SIGTSTP)?;
        let stop = SigSet::from(Signal::SIGTSTP);
        stop.thread_unblock()?;
        Ok(stop.thread_block()?)
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pending.as_fd()
    }
}

fn bit(signal: Signal) -> u64 {
    1 << (signal as u32 - 1)
}
