//! Decides how soon a service that has ended is restarted, and when to give up.

use std::time::Duration;

/// A life shorter than this counts against a service that was killed from outside, as by a lack of memory.
const SHORT_IF_KILLED: Duration = Duration::from_millis(200);
/// A service that crashed or hung is at fault itself. So it must run longer to clear its strikes, and gets more of
/// them.
const SHORT_IF_FAULTY: Duration = Duration::from_secs(10);
const STRIKES_IF_FAULTY: u32 = 4;
const FREE_STRIKES: u32 = 4;
const MAX_STRIKES: u32 = 20;
const FIRST_DELAY: Duration = Duration::from_millis(10);
const LONGEST_DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Backoff {
    strikes: u32,
    /// Failures since the service last ran for long enough to clear its strikes.
    pub in_a_row: u32,
}

impl Backoff {
    /// `served` is how long it ran once it had started. `None` means a crash loop.
    pub fn delay(&mut self, served: Duration, is_own_fault: bool) -> Option<Duration> {
        let (short, strikes) =
            if is_own_fault { (SHORT_IF_FAULTY, STRIKES_IF_FAULTY) } else { (SHORT_IF_KILLED, 1) };
        if served >= short {
            *self = Self::default();
        }
        self.strikes += strikes;
        self.in_a_row += 1;
        match self.strikes.checked_sub(FREE_STRIKES + 1) {
            _ if self.strikes >= MAX_STRIKES => None,
            None => Some(Duration::ZERO),
            Some(doublings) => Some(LONGEST_DELAY.min(FIRST_DELAY * (1 << doublings))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_lives_wait_longer_and_end_in_a_stop() {
        let delays = |is_own_fault| {
            let mut backoff = Backoff::default();
            std::iter::from_fn(move || backoff.delay(Duration::ZERO, is_own_fault))
                .map(|delay| delay.as_millis())
                .collect::<Vec<_>>()
        };
        assert_eq!(delays(true), [0, 80, 1000, 1000]);
        assert_eq!((&delays(false)[..7], delays(false).len()), (&[0, 0, 0, 0, 10, 20, 40][..], 19));
    }

    #[test]
    fn a_fair_life_is_followed_by_a_restart_at_once_whatever_came_before() {
        let mut random = fastrand::Rng::with_seed(9);
        let mut backoff = Backoff::default();
        for _ in 0..500 {
            (0..random.usize(..4)).for_each(|_| _ = backoff.delay(Duration::ZERO, random.bool()));
            assert_eq!(backoff.delay(SHORT_IF_FAULTY, random.bool()), Some(Duration::ZERO));
        }
    }
}
