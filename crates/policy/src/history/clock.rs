//! History's time, in nanoseconds since 1970. It never runs backwards and never stands still.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use nix::time::ClockId;
use serde::{Deserialize, Serialize};

/// The clock that counts from the boot, and goes on while the machine sleeps.
#[cfg(target_os = "linux")]
const SINCE_BOOT: ClockId = ClockId::CLOCK_BOOTTIME;
#[cfg(not(target_os = "linux"))]
const SINCE_BOOT: ClockId = ClockId::CLOCK_MONOTONIC;

/// A date that is closer than this to history's time agrees with it.
const TOLERANCE: i64 = 1_000_000_000;

pub trait Clock: Send {
    /// The wall-clock time, which anyone may set.
    fn wall(&self) -> i64;
    /// Time since the boot, which nobody can set.
    fn steady(&self) -> i64;
    /// Two steady times can be compared only if this is the same for both, and not empty.
    fn boot_id(&self) -> &str {
        ""
    }
}

pub struct SystemClock {
    ahead: Duration,
    boot_id: String,
}

impl SystemClock {
    pub fn new(ahead: Duration, boot_id: &str) -> Self {
        Self { ahead, boot_id: boot_id.into() }
    }
}

impl Clock for SystemClock {
    fn wall(&self) -> i64 {
        let date = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        nanoseconds(date.saturating_add(self.ahead))
    }

    fn steady(&self) -> i64 {
        // The call fails only for a clock that the system lacks.
        SINCE_BOOT.now().map_or(0, |time| nanoseconds(time.into()))
    }

    fn boot_id(&self) -> &str {
        &self.boot_id
    }
}

/// History's time and the host's clocks at one moment. The next start tells from it how long the box was stopped.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Reading {
    pub time: i64,
    pub wall: i64,
    pub steady: i64,
    pub boot_id: String,
}

impl Reading {
    pub fn is_ahead_of_the_date(&self) -> bool {
        self.time.saturating_sub(self.wall) > TOLERANCE
    }
}

/// History's clock. It follows the wall clock forwards. While the wall clock is behind, it goes on
/// at the steady clock's pace, so that windows still close when they should.
pub struct Timeline {
    clock: Box<dyn Clock>,
    /// History's time less the steady time. It only grows.
    lead: i64,
}

impl Timeline {
    pub fn new(clock: Box<dyn Clock>) -> Self {
        Self { clock, lead: i64::MIN }
    }

    /// Goes on from an earlier run, and counts the time for which the box was stopped.
    pub fn resume(&mut self, last: &Reading) {
        self.not_before(last.time);
        if !last.boot_id.is_empty() && last.boot_id == self.clock.boot_id() {
            self.lead = self.lead.max(last.time.saturating_sub(last.steady));
            return;
        }
        // After a reboot only the wall clock can tell how long that was. If it has caught up with
        // history it was wrong before, so its jump is not time that has passed.
        let now = self.read();
        if now.is_ahead_of_the_date() {
            self.not_before(last.time.saturating_add(now.wall.saturating_sub(last.wall)));
        }
    }

    pub fn now(&mut self) -> i64 {
        self.not_before(self.clock.wall());
        self.clock.steady().saturating_add(self.lead)
    }

    pub fn read(&mut self) -> Reading {
        Reading {
            time: self.now(),
            wall: self.clock.wall(),
            steady: self.clock.steady(),
            boot_id: self.clock.boot_id().into(),
        }
    }

    fn not_before(&mut self, time: i64) {
        self.lead = self.lead.max(time.saturating_sub(self.clock.steady()));
    }
}

fn nanoseconds(duration: Duration) -> i64 {
    duration.as_nanos().try_into().unwrap_or(i64::MAX)
}
