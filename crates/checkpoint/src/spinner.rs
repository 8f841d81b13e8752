//! Stays awake for a message that is about to come, since sleeping and waking can take longer than the work.
//!
//! That is in vain if the sender needs this very processor, or has paused, so it then backs off. It never yields:
//! on a busy machine that gives a whole time slice away.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// The most waits that are left out after a vain one.
const MAX_SKIPPED: u32 = 31;

#[derive(Default)]
pub struct Spinner {
    to_skip: AtomicU32,
    /// What `to_skip` becomes after the next vain wait.
    penalty: AtomicU32,
}

impl Spinner {
    /// Returns once there is something to read, or `time` has passed, or at once.
    pub fn wait_for(&self, source: impl AsFd, time: Duration) {
        if self.to_skip.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
            || is_readable(&source)
        {
            return;
        }
        let (began, penalty) = (Instant::now(), self.penalty.load(Relaxed));
        while began.elapsed() < time {
            if is_readable(&source) {
                return self.penalty.store(penalty / 2, Relaxed);
            }
        }
        self.to_skip.store(penalty, Relaxed);
        self.penalty.store(MAX_SKIPPED.min(2 * penalty + 1), Relaxed);
    }
}

/// Also if it has ended.
pub fn is_readable(source: impl AsFd) -> bool {
    poll(&mut [PollFd::new(&source, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
}
