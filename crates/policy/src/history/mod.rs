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

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, OnceLock};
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

/// The most replies that one commit gathers.
const MAX_GROUP: usize = 8192;

type Waiter = Box<dyn FnOnce(Result<(), WriteError>) + Send>;

pub struct History {
    shared: Arc<Shared>,
    /// `None` once it is closed.
    store: Mutex<Option<Arc<Store>>>,
    /// `None` tells the committer to finish. Each role's quota bounds what it can have waiting
    /// here, so no role waits for a place.
    waiters: Sender<Option<Waiter>>,
    committer: Mutex<Option<JoinHandle<()>>>,
}

struct Shared {
    state: Mutex<State>,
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
        let mut state = State::new(store.saved()?, clock);
        let gaps = state.install(policy, &store)?;
        state.abandon(store.left_open()?);
        // A clock that is ahead of the date is stored at once, or the next start could not tell how far.
        let clock = state.timeline.read();
        if clock.is_ahead_of_the_date() || store.has_events_to_prune(&state.windows, clock.time)? {
            state.pending.push(Change::Prune);
        }
        let shared = Arc::new(Shared { state: Mutex::new(state), failure: OnceLock::new() });
        shared.commit(&store).map_err(HistoryError::FirstCommit)?;
        let store = Arc::new(store);
        let (waiters, waiting) = mpsc::channel();
        let committer = std::thread::Builder::new().name("history".into()).spawn({
            let shared = Arc::clone(&shared);
            let store = Arc::clone(&store);
            move || shared.commit_for(&waiting, &store)
        });
        let committer = Mutex::new(Some(committer.map_err(HistoryError::WriterThread)?));
        Ok((Self { shared, store: Mutex::new(Some(store)), waiters, committer }, gaps))
    }

    /// Fails, for good, once a commit has failed.
    pub fn health(&self) -> Result<(), WriteError> {
        self.shared.health()
    }

    /// `policy` must be the one in force, and stay so until the transaction is dropped.
    pub fn transaction<'a>(&'a self, policy: &'a Policy) -> Transaction<'a> {
        Transaction::new(&self.shared.state, policy.clauses())
    }

    /// Switches to a new policy. No transaction may be open. After a failure, nothing has changed.
    pub fn install(&self, policy: &Policy) -> Result<Vec<Gap>, HistoryError> {
        let store = self.flush()?;
        lock(&self.shared.state).install(policy, &*store)
    }

    /// Makes a sticky rule of the policy in force forget its events. No transaction may be open.
    pub fn reset(&self, policy: &Policy, rule: &str) -> Result<(), HistoryError> {
        let store = self.flush()?;
        let mut state = lock(&self.shared.state);
        let now = state.timeline.now();
        state.reset(policy, rule, now, &*store)?;
        state.pending.push(Change::reset(policy, rule, now));
        Ok(())
    }

    /// Gives the store once it has everything that was recorded.
    fn flush(&self) -> Result<Arc<Store>, WriteError> {
        let (sender, result) = mpsc::channel();
        self.when_durable(move |durable| drop(sender.send(durable)));
        result.recv().map_err(|_| WriteError::Closed)??;
        lock(&self.store).clone().ok_or(WriteError::Closed)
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
        lock(&self.store).take();
        if let Some(committer) = lock(&self.committer).take() {
            let finished = self.waiters.send(None).is_ok() && committer.join().is_ok();
            if !finished {
                return Err(WriteError::WriterPanicked);
            }
        }
        self.health()
    }
}

impl Shared {
    fn health(&self) -> Result<(), WriteError> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// A waiter is queued after its changes, so a commit that starts later covers them.
    fn commit_for(&self, waiting: &Receiver<Option<Waiter>>, store: &Store) {
        while let Ok(first) = waiting.recv() {
            let rest = waiting.try_iter().take(MAX_GROUP);
            let group: Vec<_> = std::iter::once(first).chain(rest).collect();
            let finish = group.iter().any(Option::is_none);
            let result = self.commit(store);
            group.into_iter().flatten().for_each(|waiter| waiter(result.clone()));
            if finish {
                return;
            }
        }
    }

    fn commit(&self, store: &Store) -> Result<(), WriteError> {
        let mut state = lock(&self.state);
        let batch = state.take_batch();
        if batch.changes.is_empty() || self.failure.get().is_some() {
            return self.health();
        }
        state.committing = true;
        drop(state);
        if let Err(error) = store.commit(&batch) {
            tracing::error!(%error, "denying every request from now on: history was not stored");
            self.failure.get_or_init(|| WriteError::Commit(error.into()));
        }
        lock(&self.state).committing = false;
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
