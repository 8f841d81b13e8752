//! A history that is never stored: an empty one on a manual clock, or a copy of a box's.

use std::collections::HashSet;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use dogwood_language::Event;

use super::state::{Past, State};
use super::store::{Saved, StoreError, Windows};
use super::{Change, Clock, Shared, Store, Transaction};
use crate::policy::{Policy, stream_of};
use crate::{event, lock};

/// So many of the latest events are kept for a later policy, even if no clause in force looks that far.
const SPARE_EVENTS: usize = 50_000;

pub struct MemoryHistory {
    shared: Shared,
    clock_time: Arc<ManualClock>,
    /// Oldest first, each with its number.
    past: Vec<(u64, Event)>,
}

#[derive(Default)]
struct ManualClock {
    wall: AtomicI64,
    steady: AtomicI64,
}

impl Clock for Arc<ManualClock> {
    fn wall(&self) -> i64 {
        self.wall.load(Relaxed)
    }

    fn steady(&self) -> i64 {
        self.steady.load(Relaxed)
    }
}

impl Past for Vec<(u64, Event)> {
    fn replay(
        &self,
        _: &Windows,
        _: i64,
        visit: &mut dyn FnMut(u64, Event),
    ) -> Result<(), StoreError> {
        self.iter().for_each(|(number, event)| visit(*number, event.clone()));
        Ok(())
    }
}

impl MemoryHistory {
    pub fn new(policy: &Policy) -> Result<Self, String> {
        let clock_time = Arc::<ManualClock>::default();
        let state = State::new(Saved::default(), Box::new(Arc::clone(&clock_time)));
        Self::start(state, clock_time, Vec::new(), policy)
    }

    /// What a decider with this policy would know now. In a box that is running, the open requests are still under way.
    pub fn resume(
        store: &Store,
        policy: &Policy,
        clock: Box<dyn Clock>,
        is_running: bool,
    ) -> Result<Self, String> {
        let mut state = State::new(store.saved().map_err(|error| error.to_string())?, clock);
        let windows = state.windows_to_read(policy.clauses().iter());
        let past = store.events(&windows, state.timeline.now());
        let past = past.map_err(|error| error.to_string())?;
        let mut in_memory = Self::start(state, Arc::default(), past, policy)?;
        if !is_running {
            let left_open = store.left_open().map_err(|error| error.to_string())?;
            lock(&in_memory.shared.state).abandon(left_open);
            in_memory.gather(policy);
        }
        Ok(in_memory)
    }

    fn start(
        mut state: State,
        clock_time: Arc<ManualClock>,
        past: Vec<(u64, Event)>,
        policy: &Policy,
    ) -> Result<Self, String> {
        state.install(policy, &past)?;
        let shared = Shared { state: Mutex::new(state), failure: OnceLock::new() };
        Ok(Self { shared, clock_time, past })
    }

    /// Sets the manual clock. Both arguments are in nanoseconds.
    pub fn set_time(&self, time: i64, ahead: i64) {
        self.clock_time.wall.store(time.saturating_add(ahead), Relaxed);
        self.clock_time.steady.fetch_max(time, Relaxed);
    }

    pub fn now(&self) -> i64 {
        lock(&self.shared.state).timeline.now()
    }

    pub fn past(&self) -> &[(u64, Event)] {
        &self.past
    }

    /// The caller must call [`Self::gather`] after the transaction.
    pub fn transaction<'a>(&'a self, policy: &'a Policy) -> Transaction<'a> {
        Transaction::new(&self.shared, policy.clauses())
    }

    pub fn install(&self, policy: &Policy) -> Result<(), String> {
        lock(&self.shared.state).install(policy, &self.past).map(drop)
    }

    pub fn reset(&self, policy: &Policy, rule: &str, time: i64) -> Result<(), String> {
        lock(&self.shared.state).reset_at(policy, rule, time, &self.past)
    }

    /// Adds the store's events that have happened by now and are missing here, except those of the given requests.
    pub fn complete_from(
        &mut self,
        store: &Store,
        policy: &Policy,
        except: &[&str],
    ) -> Result<(), String> {
        let mut state = lock(&self.shared.state);
        let now = state.timeline.now();
        let stored = store.events(&state.windows, now).map_err(|error| error.to_string())?;
        let identity = |event: &Event| (stream_of(event), event::request_id(event).to_owned());
        let known: HashSet<_> = self.past.iter().map(|(_, event)| identity(event)).collect();
        let before = self.past.len();
        self.past.extend(stored.into_iter().filter(|(_, event)| {
            event.timestamp() <= now
                && !except.contains(&event::request_id(event))
                && !known.contains(&identity(event))
        }));
        if self.past.len() == before {
            return Ok(());
        }
        self.past.sort_by_key(|(_, event)| event.timestamp());
        state.replace(policy, |_| true, &self.past)
    }

    /// Moves the pending events, which a real history would store, into `past`.
    pub fn gather(&mut self, policy: &Policy) {
        let mut state = lock(&self.shared.state);
        let capacity = self.past.capacity();
        self.past.extend(state.pending.drain(..).filter_map(|change| match change {
            Change::Append(number, event) => Some((number, event)),
            _ => None,
        }));
        // Pruned whenever the list has grown, so that it costs little for each event.
        if self.past.capacity() > capacity {
            let now = state.timeline.now();
            let mut following = self.past.len();
            self.past.retain(|(_, event)| {
                let age = now.saturating_sub(event.timestamp());
                following -= 1;
                following < SPARE_EVENTS
                    || policy.clauses().iter().any(|it| age <= it.reach() && it.needs(event))
            });
        }
    }
}
