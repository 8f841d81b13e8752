//! Busy-polls for a message that is about to come, since sleeping and waking can take longer than
//! the work.
//!
//! Polling is wasted if the sender has paused, so the spinner backs off after a miss. The sender
//! may also be waiting for this same processor, so the spinner first yields. On a busy machine that
//! gives a whole time slice away, and it then goes without for a while.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// The most waits that are skipped after one that found nothing.
const MAX_SKIPPED: u32 = 31;
/// A yield that takes longer has probably let other work run than the sender's.
const SLOW_YIELD: Duration = Duration::from_millis(1);
const WAITS_WITHOUT_A_YIELD: u32 = 1024;

#[derive(Default)]
pub struct Spinner {
    /// How many of the next waits return without polling.
    to_skip: AtomicU32,
    /// What `to_skip` becomes after the next wait that finds nothing.
    penalty: AtomicU32,
    /// How many of the next waits do not yield.
    without_a_yield: AtomicU32,
}

impl Spinner {
    /// Returns once there is something to read or `time` has passed. While backing off, it returns
    /// at once.
    pub fn wait_for(&self, source: impl AsFd, time: Duration) {
        if count_down(&self.to_skip) || is_readable(&source) {
            return;
        }
        let began = Instant::now();
        if !count_down(&self.without_a_yield) {
            std::thread::yield_now();
            if began.elapsed() > SLOW_YIELD {
                return self.without_a_yield.store(WAITS_WITHOUT_A_YIELD, Relaxed);
            }
        }
        let penalty = self.penalty.load(Relaxed);
        while began.elapsed() < time {
            if is_readable(&source) {
                return self.penalty.store(penalty / 2, Relaxed);
            }
        }
        self.to_skip.store(penalty, Relaxed);
        self.penalty.store(MAX_SKIPPED.min(2 * penalty + 1), Relaxed);
    }
}

/// Returns false if it is at 0 already.
fn count_down(counter: &AtomicU32) -> bool {
    counter.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
}

/// Whether a read would not block, which is also true once the peer has gone.
pub fn is_readable(source: impl AsFd) -> bool {
    poll(&mut [PollFd::new(&source, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
}
