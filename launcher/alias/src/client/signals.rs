//! Takes the signals that are meant for the job.

use std::io;

use bulkhead_sandbox::sys;
use nix::sys::signal::{SigSet, Signal};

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
    pub pending: bulkhead_sandbox::Signals,
    ignored: u64,
}

impl Signals {
    pub fn intercept() -> io::Result<Self> {
        // The Rust runtime has ignored SIGPIPE, whatever this process inherited.
        let ignored = sys::ignored_signals() & !bit(Signal::SIGPIPE);
        // What was inherited as ignored stays so, as under `nohup`.
        let set: SigSet =
            PASSED_ON.into_iter().filter(|signal| ignored & bit(*signal) == 0).collect();
        Ok(Self { pending: bulkhead_sandbox::Signals::intercept(set)?, ignored })
    }

    pub fn ignored(&self) -> u64 {
        self.ignored
    }

    /// Stops this process and returns once it is continued. Returns at once if no shell could continue it.
    pub fn stop(&self, whole_group: bool) -> io::Result<()> {
        sys::kill(if whole_group { 0 } else { std::process::id() as i32 }, libc::SIGTSTP)?;
        self.pending.let_through(Signal::SIGTSTP)
    }
}

fn bit(signal: Signal) -> u64 {
    1 << (signal as u32 - 1)
}
