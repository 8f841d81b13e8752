//! Keeps one of the session's threads at the device, and the others away until that one is held up.
//!
//! A caller waits at each file, and most of that wait would be for a thread to wake. So the thread that has just
//! answered stays awake for the next request. That helps only if no other sleeps on the device, since the kernel
//! would wake that one too.

use std::os::fd::OwnedFd;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bulkhead_checkpoint::{Spinner, is_readable};

use crate::lock;

/// How long a thread stays awake after an answer.
const SPIN_TIME: Duration = Duration::from_micros(250);
/// How long a request can wait behind a slow one, before another thread takes it.
const RELIEF_TIME: Duration = Duration::from_millis(2);
/// How often an idle crew looks whether the view has been unmounted.
const IDLE_TIME: Duration = Duration::from_secs(1);

pub(crate) struct Crew {
    device: OwnedFd,
    spinner: Spinner,
    state: Mutex<State>,
    /// For the one thread that stands by, and for the rest.
    call: Condvar,
    rest: Condvar,
}

struct State {
    /// Threads that are reading the device, or about to.
    readers: usize,
    requests: u64,
    has_standby: bool,
    standby_sleeps: bool,
    is_dismissed: bool,
}

/// One request's time in a handler. Dropping it may park the thread, so the reply must have been sent.
pub(crate) struct Shift<'a>(&'a Crew);

impl Crew {
    pub fn new(device: OwnedFd, threads: usize) -> Self {
        let state = State {
            readers: threads,
            requests: 0,
            has_standby: false,
            standby_sleeps: false,
            is_dismissed: false,
        };
        Self {
            device,
            spinner: Spinner::default(),
            state: state.into(),
            call: Condvar::new(),
            rest: Condvar::new(),
        }
    }

    pub fn begin(&self) -> Shift<'_> {
        let mut state = lock(&self.state);
        state.readers = state.readers.saturating_sub(1);
        state.requests += 1;
        if std::mem::take(&mut state.standby_sleeps) {
            self.call.notify_one();
        }
        Shift(self)
    }

    /// Returns when this thread is needed at the device.
    fn stand_down<'a>(&self, state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        let state = self.rest.wait_while(state, |state| state.has_standby && !state.is_dismissed);
        let mut state = state.unwrap_or_else(PoisonError::into_inner);
        state.has_standby = true;
        let (mut seen, mut was_unattended) = (None, false);
        while !state.is_dismissed {
            let is_still = seen.replace(state.requests) == Some(state.requests);
            // A request that stays there means that the reader has ended, though it is still counted.
            let has_backlog = (state.readers == 0 || is_still) && is_readable(&self.device);
            if state.readers == 0 && is_still || has_backlog && was_unattended {
                break;
            }
            was_unattended = has_backlog;
            let is_still = is_still && !has_backlog;
            state.standby_sleeps = is_still;
            let time = if is_still { IDLE_TIME } else { RELIEF_TIME };
            state = self.call.wait_timeout(state, time).unwrap_or_else(PoisonError::into_inner).0;
            // The readers have left without a word if the view is gone.
            state.is_dismissed = self.is_unmounted();
        }
        state.has_standby = false;
        if state.is_dismissed {
            self.rest.notify_all()
        } else {
            self.rest.notify_one()
        }
        state
    }

    fn is_unmounted(&self) -> bool {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        poll(&mut [PollFd::new(&self.device, PollFlags::empty())], Some(&Timespec::default()))
            == Ok(1)
    }
}

impl Drop for Shift<'_> {
    fn drop(&mut self) {
        let Self(crew) = self;
        let mut state = lock(&crew.state);
        let is_spare = state.readers > 0;
        if is_spare {
            state = crew.stand_down(state);
        }
        state.readers += 1;
        drop(state);
        crew.spinner.wait_for(&crew.device, SPIN_TIME);
    }
}
