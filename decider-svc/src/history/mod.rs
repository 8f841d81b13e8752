//! What the box has done, as far as a temporal clause can tell.
//!
//! One lock orders all events, and is held from recording a request to its verdict. It is never
//! held across a sync: replies wait in a queue, and one commit serves all that have gathered. A
//! request that no clause needs or judges takes no lock at all.

mod clock;
pub mod event;
mod monitor;
mod state;
mod store;

use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::JoinHandle;

use bulkhead_bus::service::ServiceError;
use dogwood_language::Event;

use crate::lock;
use crate::policy::{Clause, Policy};
use crate::request::Request;
pub use clock::{Clock, SystemClock};
use state::State;
#[cfg(test)]
pub use store::FILE_NAME;
pub use store::{Change, Store};

/// With this many replies waiting for the disk, a role is not read until one has gone.
const MAX_WAITING: usize = 1024;

type Waiter = Box<dyn FnOnce(Result<(), String>) + Send>;

pub struct History {
    clauses: Arc<[Clause]>,
    shared: Arc<Shared>,
    /// `None` tells the committer to finish.
    waiters: SyncSender<Option<Waiter>>,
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

/// One request's atomic turn at history. Once it has taken the lock, it keeps it.
pub struct Step<'a> {
    history: &'a History,
    request: &'a Request,
    /// The `::request` event, built on first use. It has its time once `state` is held.
    event: Option<Event>,
    state: Option<MutexGuard<'a, State>>,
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
        let (waiters, waiting) = mpsc::sync_channel(MAX_WAITING);
        let committing = Arc::clone(&shared);
        let committer = std::thread::Builder::new()
            .name("history".into())
            .spawn(move || committing.commit_for(&waiting, &store))?;
        let committer = Mutex::new(Some(committer));
        Ok(Self { clauses: Arc::clone(policy.clauses()), shared, waiters, committer })
    }

    pub fn health(&self) -> Result<(), String> {
        self.shared.health()
    }

    /// Records the `::request` event, so a rule that counts requests sees this one.
    pub fn begin<'a>(&'a self, request: &'a Request) -> Step<'a> {
        let mut step = Step { history: self, request, event: None, state: None };
        if step.is_watched() {
            let event = step.event.insert(event::request(request));
            if self.needs(event) {
                let (state, event) = step.enter();
                state.record(event);
            }
        }
        step
    }

    pub fn settle(&self, open: OpenRequest, ending: Option<Event>) {
        let mut state = lock(&self.shared.state);
        if let Some(ending) = ending {
            let now = state.timeline.now();
            state.record(&event::at(ending, now));
        }
        state.pending.push(Change::Close(open.slot));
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

    /// Gives the open requests an indeterminate response, and closes the store.
    pub fn close(&self, mut open: Vec<OpenRequest>) -> Result<(), String> {
        open.sort_by_key(|open| open.slot);
        for open in open {
            let response = event::indeterminate(&open.request);
            self.settle(open, Some(response));
        }
        if let Some(committer) = lock(&self.committer).take() {
            let finished = self.waiters.send(None).is_ok() && committer.join().is_ok();
            if !finished {
                return Err("history's writer met an internal error".into());
            }
        }
        self.health()
    }

    fn needs(&self, event: &Event) -> bool {
        self.clauses.iter().any(|clause| clause.needs(event))
    }
}

impl Shared {
    fn health(&self) -> Result<(), String> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// A waiter is queued after its changes, so a commit that starts later covers them.
    fn commit_for(&self, waiting: &Receiver<Option<Waiter>>, store: &Store) {
        while let Ok(first) = waiting.recv() {
            let rest = waiting.try_iter().take(MAX_WAITING);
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
}

impl Step<'_> {
    /// Whether the clause with this index in [`Policy::clauses`] holds for the request.
    pub fn holds(&mut self, index: usize) -> Result<bool, String> {
        let clause = self.history.clauses.get(index);
        let (state, event) = self.enter();
        match clause.zip(state.monitors.get_mut(index)) {
            Some((clause, monitor)) if clause.needs(event) => monitor.holds(),
            Some((_, monitor)) => monitor.holds_at(event),
            None => Err("a temporal clause has no history".into()),
        }
    }

    /// Records that the permitted request did not go ahead.
    pub fn fail(&mut self) {
        let error = event::error(self.request);
        if self.history.needs(&error) {
            let (state, event) = self.enter();
            state.record(&event::at(error, event.timestamp()));
        }
    }

    /// Opens the permitted request if a clause can match how it ends.
    pub fn await_outcome(&mut self) -> Option<OpenRequest> {
        let (history, request, event) = (self.history, self.request, self.event.as_ref()?);
        if !history.clauses.iter().any(|clause| clause.needs_outcome(event)) {
            return None;
        }
        let response = event::indeterminate(request);
        let (state, _) = self.enter();
        let slot = state.take_number();
        // Stored first, so that a crash before the outcome cannot hide the effect.
        if history.needs(&response) {
            state.pending.push(Change::Open(slot, response));
        }
        Some(OpenRequest { slot, request: request.clone() })
    }

    pub fn used_history(self) -> bool {
        self.state.is_some()
    }

    fn is_watched(&self) -> bool {
        self.history.clauses.iter().any(|clause| clause.watches(self.request.action))
    }

    fn enter(&mut self) -> (&mut State, &Event) {
        let mut event = self.event.take().unwrap_or_else(|| event::request(self.request));
        let entering = self.state.is_none();
        let state = self.state.get_or_insert_with(|| lock(&self.history.shared.state));
        if entering {
            event = event::at(event, state.timeline.now());
        }
        (state, self.event.insert(event))
    }
}

#[cfg(test)]
impl History {
    pub fn state_bytes(&self) -> usize {
        lock(&self.shared.state).monitors.iter().map(monitor::Monitor::state_bytes).sum()
    }
}
