//! Keeps one thread reading the FUSE device, and parks the others until that one is busy for too long.
//!
//! A caller blocks on each request, and most of that time would be spent waking a thread. So the thread that has just
//! replied busy-polls for the next request. That helps only if no other thread sleeps on the device, since the kernel
//! would wake that one too.

use std::os::fd::OwnedFd;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bulkhead_checkpoint::{Spinner, is_readable};

use crate::lock;

/// How long a thread busy-polls after a reply.
const SPIN_TIME: Duration = Duration::from_micros(250);
/// How long a request can wait behind a slow one, before another thread takes it.
const TAKEOVER_DELAY: Duration = Duration::from_millis(2);
/// How often an idle pool checks whether the view has been unmounted.
const IDLE_TIME: Duration = Duration::from_secs(1);

pub(crate) struct ReaderPool {
    device: OwnedFd,
    spinner: Spinner,
    state: Mutex<State>,
    /// Wakes the one standby thread, which checks whether the readers keep up.
    wake_standby: Condvar,
    /// Wakes the other parked threads.
    wake_parked: Condvar,
}

struct State {
    /// Threads that are reading the device, or about to.
    readers: usize,
    requests: u64,
    has_standby: bool,
    standby_sleeps: bool,
    is_stopped: bool,
}

/// Held while one request is handled. Dropping it may park the thread, so the reply must have been sent.
pub(crate) struct RequestGuard<'a>(&'a ReaderPool);

impl ReaderPool {
    pub fn new(device: OwnedFd, threads: usize) -> Self {
        let state = State {
            readers: threads,
            requests: 0,
            has_standby: false,
            standby_sleeps: false,
            is_stopped: false,
        };
        Self {
            device,
            spinner: Spinner::default(),
            state: state.into(),
            wake_standby: Condvar::new(),
            wake_parked: Condvar::new(),
        }
    }

    /// Called by a thread that has read a request, and so has left the device.
    pub fn begin(&self) -> RequestGuard<'_> {
        let mut state = lock(&self.state);
        state.readers = state.readers.saturating_sub(1);
        state.requests += 1;
        if std::mem::take(&mut state.standby_sleeps) {
            self.wake_standby.notify_one();
        }
        RequestGuard(self)
    }

    /// Returns when this thread is needed at the device.
    fn wait_until_needed<'a>(&self, state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        let state =
            self.wake_parked.wait_while(state, |state| state.has_standby && !state.is_stopped);
        let mut state = state.unwrap_or_else(PoisonError::into_inner);
        state.has_standby = true;
        let mut seen = None;
        let mut was_unattended = false;
        while !state.is_stopped {
            let is_idle = seen.replace(state.requests) == Some(state.requests);
            // A request that stays unread means that the reader has exited, though it is still counted.
            let has_backlog = (state.readers == 0 || is_idle) && is_readable(&self.device);
            if state.readers == 0 && is_idle || has_backlog && was_unattended {
                break;
            }
            was_unattended = has_backlog;
            let is_idle = is_idle && !has_backlog;
            state.standby_sleeps = is_idle;
            let time = if is_idle { IDLE_TIME } else { TAKEOVER_DELAY };
            state = self
                .wake_standby
                .wait_timeout(state, time)
                .unwrap_or_else(PoisonError::into_inner)
                .0;
            // When the view is unmounted, the readers exit without telling this pool.
            state.is_stopped = self.is_unmounted();
        }
        state.has_standby = false;
        if state.is_stopped {
            self.wake_parked.notify_all()
        } else {
            self.wake_parked.notify_one()
        }
        state
    }

    fn is_unmounted(&self) -> bool {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        poll(&mut [PollFd::new(&self.device, PollFlags::empty())], Some(&Timespec::default()))
            == Ok(1)
    }
}

impl Drop for RequestGuard<'_> {
    fn drop(&mut self) {
        let Self(pool) = self;
        let mut state = lock(&pool.state);
        let is_spare = state.readers > 0;
        if is_spare {
            state = pool.wait_until_needed(state);
        }
        state.readers += 1;
        drop(state);
        pool.spinner.wait_for(&pool.device, SPIN_TIME);
    }
}
