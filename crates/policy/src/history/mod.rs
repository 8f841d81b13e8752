//! Remembers the events that temporal clauses can match, in memory and on disk.
//!
//! One lock orders all events, and is held from recording a request to its verdict. It is never
//! held across a sync: replies wait in a queue, and one commit serves all that have gathered. A
//! request that no clause needs or judges takes no lock at all.

mod clock;
mod coverage;
mod dogwood;
mod error;
pub mod incremental;
mod monitor;
mod state;
mod store;
mod transaction;
mod turns;

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::JoinHandle;

use crate::lock;
use crate::policy::{Gap, Policy};
use crate::request::Request;
pub use clock::{Clock, SystemClock};
pub use error::{HistoryError, WriteError};
pub use monitor::Monitor;
pub use state::{Past, State, Touched};
#[cfg(feature = "test-support")]
pub use store::{Batch, FILE_NAME, SPARE_EVENTS};
pub use store::{Change, Saved, Store, StoreError, Windows};
pub use transaction::Transaction;
pub use turns::Turns;

/// The most replies that one commit gathers.
const MAX_GROUP: usize = 8192;

type Waiter = Box<dyn FnOnce(Result<(), WriteError>) + Send>;

pub struct History {
    shared: Arc<Shared>,
    /// `None` tells the committer to finish. Each role's quota bounds what it can have waiting
    /// here, so no role waits for a place.
    waiters: Sender<Option<Waiter>>,
    committer: Mutex<Option<JoinHandle<()>>>,
}

struct Shared {
    state: Mutex<State>,
    /// Signalled when `State::committing` has become false.
    committed: Condvar,
    /// Set if other runs may share the store.
    turns: Option<Arc<dyn Turns>>,
    /// After a failed commit, memory and disk disagree for good.
    failure: OnceLock<WriteError>,
}

/// A permitted request whose outcome a clause can match.
pub struct OpenRequest {
    slot: u64,
    request: Request,
}

impl History {
    /// Opens history for a policy. Also returns the new clauses that need events which were not
    /// kept.
    pub fn open(
        store: Store,
        policy: &Policy,
        clock: Box<dyn Clock>,
    ) -> Result<(Self, Vec<Gap>), HistoryError> {
        Self::open_shared(store, policy, clock, None)
    }

    /// With `turns`, the caller must have taken its turn before it opened the store.
    pub fn open_shared(
        store: Store,
        policy: &Policy,
        clock: Box<dyn Clock>,
        turns: Option<Arc<dyn Turns>>,
    ) -> Result<(Self, Vec<Gap>), HistoryError> {
        let mut state = State::new(store.saved()?, clock);
        let gaps = state.install(policy, &store)?;
        turns::abandon_orphans(&mut state, &store, |slot| {
            turns.as_ref().is_some_and(|turns| slot != turns.slot() && turns.is_running(slot))
        })?;
        state.touched.clear();
        // A clock that is ahead of the date is stored at once, or the next start could not tell how far.
        let clock = state.timeline.read();
        if clock.is_ahead_of_the_date() || store.has_events_to_prune(&state.windows, clock.time)? {
            state.pending.push(Change::Prune);
        }
        state.store = Some(Arc::new(store));
        let state = Mutex::new(state);
        let shared =
            Arc::new(Shared { state, committed: Condvar::new(), turns, failure: OnceLock::new() });
        shared.commit().map_err(HistoryError::FirstCommit)?;
        let (waiters, waiting) = mpsc::channel();
        let committer = std::thread::Builder::new().name("history".into()).spawn({
            let shared = Arc::clone(&shared);
            move || shared.commit_for(&waiting)
        });
        let committer = Mutex::new(Some(committer.map_err(HistoryError::WriterThread)?));
        Ok((Self { shared, waiters, committer }, gaps))
    }

    /// Fails, for good, once a commit has failed.
    pub fn health(&self) -> Result<(), WriteError> {
        self.shared.health()
    }

    /// `policy` must be the one in force, and stay so until the transaction is dropped.
    pub fn transaction<'a>(&'a self, policy: &'a Policy) -> Transaction<'a> {
        Transaction::of_shared(&self.shared, policy.clauses())
    }

    /// Switches to a new policy. No transaction may be open. After a failure, nothing has changed.
    pub fn install(&self, policy: &Policy) -> Result<Vec<Gap>, HistoryError> {
        let (mut state, store) = self.flush()?;
        state.install(policy, &*store)
    }

    /// Makes a sticky rule of the policy in force forget its events. No transaction may be open.
    pub fn reset(&self, policy: &Policy, rule: &str) -> Result<(), HistoryError> {
        let (mut state, store) = self.flush()?;
        let now = state.timeline.now();
        state.reset(rule, now, &*store)?;
        state.pending.push(Change::reset(policy, rule, now));
        Ok(())
    }

    /// Gives the store once it has everything that was recorded. It must be dropped before the lock is.
    fn flush(&self) -> Result<(MutexGuard<'_, State>, Arc<Store>), WriteError> {
        let mut state = self.shared.lock_between_commits();
        self.shared.take_turn(&mut state);
        self.shared.write_pending(&mut state)?;
        let store = state.store.clone().ok_or(WriteError::Closed)?;
        Ok((state, store))
    }

    /// How many events of this run could have changed what a rule says of the network.
    pub fn network_events(&self) -> u64 {
        lock(&self.shared.state).network_events
    }

    /// Calls `then` once everything recorded so far is on disk, or is known not to get there.
    pub fn when_durable(&self, then: impl FnOnce(Result<(), WriteError>) + Send + 'static) {
        let state = lock(&self.shared.state);
        let durable = state.pending.is_empty() && !state.committing;
        drop(state);
        if durable {
            then(self.health());
        } else if let Err(mpsc::SendError(Some(then))) = self.waiters.send(Some(Box::new(then))) {
            then(Err(WriteError::Closed));
        }
    }

    /// Commits what is pending, and closes the store.
    pub fn close(&self) -> Result<(), WriteError> {
        if let Some(committer) = lock(&self.committer).take() {
            let finished = self.waiters.send(None).is_ok() && committer.join().is_ok();
            if !finished {
                return Err(WriteError::WriterPanicked);
            }
        }
        let mut state = lock(&self.shared.state);
        state.absence = None;
        state.store.take().and_then(Arc::into_inner).map(Store::close);
        self.health()
    }
}

impl Shared {
    fn health(&self) -> Result<(), WriteError> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// A waiter is queued after its changes, so a commit that starts later covers them.
    fn commit_for(&self, waiting: &Receiver<Option<Waiter>>) {
        while let Ok(first) = waiting.recv() {
            let rest = waiting.try_iter().take(MAX_GROUP);
            let group: Vec<_> = std::iter::once(first).chain(rest).collect();
            let finish = group.iter().any(Option::is_none);
            let result = self.commit();
            group.into_iter().flatten().for_each(|waiter| waiter(result.clone()));
            if finish {
                return;
            }
        }
    }

    fn commit(&self) -> Result<(), WriteError> {
        let mut state = lock(&self.state);
        let batch = state.take_batch();
        let Some(store) = state.store.clone() else { return self.health() };
        state.committing = true;
        drop(state);
        let written = self.write(&store, &batch);
        drop(store);
        lock(&self.state).committing = false;
        self.committed.notify_all();
        written
    }

    fn lock_between_commits(&self) -> MutexGuard<'_, State> {
        let waited = self.committed.wait_while(lock(&self.state), |state| state.committing);
        waited.unwrap_or_else(PoisonError::into_inner)
    }

    /// Commits without letting go of the lock.
    fn write_pending(&self, state: &mut State) -> Result<(), WriteError> {
        let batch = state.take_batch();
        state.store.as_ref().map_or_else(|| self.health(), |store| self.write(store, &batch))
    }

    fn write(&self, store: &Store, batch: &store::Batch) -> Result<(), WriteError> {
        if !batch.changes.is_empty() && self.failure.get().is_none() {
            store.commit(batch).unwrap_or_else(|error| self.fail(error));
        }
        self.health()
    }
}

impl OpenRequest {
    pub fn request(&self) -> &Request {
        &self.request
    }

    /// A number that grows with each request that is opened.
    pub fn slot(&self) -> u64 {
        self.slot
    }
}

#[cfg(feature = "test-support")]
impl History {
    pub fn state_bytes(&self) -> usize {
        lock(&self.shared.state).monitors.iter().map(Monitor::state_bytes).sum()
    }
}
