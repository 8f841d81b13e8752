//! History's time, in nanoseconds since 1970. It never runs backwards and never stands still.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

pub trait Clock: Send {
    /// The date, which anyone may set.
    fn wall(&self) -> i64;
    /// Time since some start, which nobody can set.
    fn steady(&self) -> i64;
}

pub struct SystemClock {
    start: Instant,
    ahead: Duration,
}

impl SystemClock {
    pub fn ahead_by(ahead: Duration) -> Self {
        Self { start: Instant::now(), ahead }
    }
}

impl Clock for SystemClock {
    fn wall(&self) -> i64 {
        nanoseconds(
            SystemTime::now()
                .duration_since(UNIX_EPOCH)
                .unwrap_or_default()
                .saturating_add(self.ahead),
        )
    }

    fn steady(&self) -> i64 {
        nanoseconds(self.start.elapsed())
    }
}

/// Follows the date forwards. While the date is behind, it goes on at the steady clock's pace, so
/// that windows still close when they should.
pub struct Timeline {
    clock: Box<dyn Clock>,
    /// History's time less the steady time. It only grows.
    lead: i64,
}

impl Timeline {
    pub fn new(clock: Box<dyn Clock>) -> Self {
        Self { clock, lead: i64::MIN }
    }

    pub fn not_before(&mut self, time: i64) {
        self.lead = self.lead.max(time.saturating_sub(self.clock.steady()));
    }

    pub fn now(&mut self) -> i64 {
        self.not_before(self.clock.wall());
        self.clock.steady().saturating_add(self.lead)
    }
}

fn nanoseconds(duration: Duration) -> i64 {
    duration.as_nanos().try_into().unwrap_or(i64::MAX)
}
