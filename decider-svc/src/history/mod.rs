//! What the box has done, as far as a temporal clause can tell.
//!
//! One lock orders all events, and is held from recording a request to its verdict. It is never
//! held across a sync: replies wait in a queue, and one commit serves all that have gathered. A
//! request that no clause needs or judges takes no lock at all.

mod clock;
pub mod event;
mod library;
mod monitor;
mod rehearsal;
mod running;
mod state;
mod step;
mod store;

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;

use bulkhead_bus::service::ServiceError;

use crate::lock;
use crate::policy::Policy;
use crate::request::Request;
pub use clock::{Clock, SystemClock};
#[cfg(test)]
pub use monitor::Monitor;
pub use rehearsal::Rehearsal;
pub use running::Evidence;
use state::State;
pub use state::Touched;
pub use step::Step;
#[cfg(test)]
pub use store::FILE_NAME;
pub use store::{Change, Store};

/// The most replies that one commit gathers.
const MAX_GROUP: usize = 8192;

type Waiter = Box<dyn FnOnce(Result<(), String>) + Send>;

pub struct History {
    shared: Arc<Shared>,
    /// `None` tells the committer to finish. Each role's share bounds what it can have waiting here, so
    /// no role waits for a place.
    waiters: Sender<Option<Waiter>>,
    committer: Mutex<Option<JoinHandle<()>>>,
}

struct Shared {
    state: Mutex<State>,
    /// After a failed commit, memory and disk disagree for good.
    failure: OnceLock<String>,
}

/// A permitted request whose outcome a clause can match.
pub struct OpenRequest {
    slot: u64,
    request: Request,
}

impl History {
    pub fn open(
        store: Store,
        policy: &Policy,
        clock: Box<dyn Clock>,
    ) -> Result<Self, ServiceError> {
        let state = Mutex::new(State::recover(&store, policy, clock)?);
        let shared = Arc::new(Shared { state, failure: OnceLock::new() });
        shared.commit(&store).map_err(|failure| format!("policy staging failed: {failure}"))?;
        let (waiters, waiting) = mpsc::channel();
        let committing = Arc::clone(&shared);
        let committer = std::thread::Builder::new()
            .name("history".into())
            .spawn(move || committing.commit_for(&waiting, &store))?;
        let committer = Mutex::new(Some(committer));
        Ok(Self { shared, waiters, committer })
    }

    pub fn health(&self) -> Result<(), String> {
        self.shared.health()
    }

    /// `policy` must be the one in force, and stay so until the step is dropped.
    pub fn step<'a>(&'a self, policy: &'a Policy) -> Step<'a> {
        Step::new(&self.shared, policy.clauses())
    }

    /// No step may be under way. After a failure, nothing has changed.
    pub fn install(&self, policy: &Policy) -> Result<(), String> {
        self.health().and_then(|()| lock(&self.shared.state).install(policy))
    }

    /// Calls `then` once everything recorded so far is on disk, or is known not to get there.
    pub fn when_durable(&self, then: impl FnOnce(Result<(), String>) + Send + 'static) {
        let state = lock(&self.shared.state);
        let durable = state.pending.is_empty() && !state.committing;
        drop(state);
        if durable {
            then(self.health());
        } else if let Err(mpsc::SendError(Some(then))) = self.waiters.send(Some(Box::new(then))) {
            then(Err("history is closed".into()));
        }
    }

    /// Commits what is pending, and closes the store.
    pub fn close(&self) -> Result<(), String> {
        if let Some(committer) = lock(&self.committer).take() {
            let finished = self.waiters.send(None).is_ok() && committer.join().is_ok();
            if !finished {
                return Err("history's writer met an internal error".into());
            }
        }
        self.health()
    }
}

impl Shared {
    fn health(&self) -> Result<(), String> {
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

    fn commit(&self, store: &Store) -> Result<(), String> {
        let mut state = lock(&self.state);
        let (changes, now) = (std::mem::take(&mut state.pending), state.timeline.now());
        if changes.is_empty() || self.failure.get().is_some() {
            return self.health();
        }
        state.committing = true;
        drop(state);
        if let Err(error) = store.commit(&changes, now) {
            tracing::error!(%error, "denying every request from now on: history was not stored");
            self.failure.get_or_init(|| format!("history cannot be written: {error}"));
        }
        lock(&self.state).committing = false;
        self.health()
    }
}

impl OpenRequest {
    pub fn request(&self) -> &Request {
        &self.request
    }

    /// Grows with each request that is opened.
    pub fn slot(&self) -> u64 {
        self.slot
    }
}

#[cfg(test)]
impl History {
    pub fn state_bytes(&self) -> usize {
        lock(&self.shared.state).monitors.iter().map(Monitor::state_bytes).sum()
    }
}
