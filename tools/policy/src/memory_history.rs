//! A history that is never stored: an empty one on a manual clock, or a copy of a box's.

use std::collections::HashSet;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use bulkhead_policy::event;
use bulkhead_policy::history::{
    Change, Clock, Past, Saved, State, Store, StoreError, Transaction, Windows,
};
use bulkhead_policy::policy::{Policy, stream_of};
use bulkhead_proto::lock;
use dogwood_language::Event;

use crate::Result;

/// So many of the latest events are kept for a later policy, even if no clause in force looks that far.
const SPARE_EVENTS: usize = 50_000;

pub struct MemoryHistory {
    state: Mutex<State>,
    clock: ManualClock,
    /// Oldest first, each with its number.
    past: Vec<(u64, Event)>,
}

/// Its copies show the same time.
#[derive(Clone, Default)]
struct ManualClock {
    wall: Arc<AtomicI64>,
    steady: Arc<AtomicI64>,
}

impl Clock for ManualClock {
    fn wall(&self) -> i64 {
        self.wall.load(Relaxed)
    }

    fn steady(&self) -> i64 {
        self.steady.load(Relaxed)
    }
}

/// Stands in for the store when a monitor is rebuilt.
struct Events<'a>(&'a [(u64, Event)]);

impl Past for Events<'_> {
    fn replay(
        &self,
        _: &Windows,
        _: i64,
        visit: &mut dyn FnMut(u64, Event),
    ) -> Result<(), StoreError> {
        self.0.iter().for_each(|(number, event)| visit(*number, event.clone()));
        Ok(())
    }
}

fn stored_events(store: &Store, windows: &Windows, now: i64) -> Result<Vec<(u64, Event)>> {
    let mut events = Vec::new();
    store.replay(windows, now, &mut |number, event| events.push((number, event)))?;
    Ok(events)
}

impl MemoryHistory {
    pub fn new(policy: &Policy) -> Result<Self> {
        let clock = ManualClock::default();
        let state = State::new(Saved::default(), Box::new(clock.clone()));
        Self::start(state, clock, Vec::new(), policy)
    }

    /// What a decider with this policy would know now. In a box that is running, the open requests are still under way.
    pub fn resume(
        store: &Store,
        policy: &Policy,
        clock: Box<dyn Clock>,
        is_running: bool,
    ) -> Result<Self> {
        let mut state = State::new(store.saved()?, clock);
        let windows = state.windows_to_read(policy.clauses().iter());
        let past = stored_events(store, &windows, state.timeline.now())?;
        let mut in_memory = Self::start(state, ManualClock::default(), past, policy)?;
        if !is_running {
            let left_open = store.left_open()?;
            lock(&in_memory.state).abandon(left_open);
            lock(&in_memory.state).touched.clear();
            in_memory.gather(policy);
        }
        Ok(in_memory)
    }

    fn start(
        mut state: State,
        clock: ManualClock,
        past: Vec<(u64, Event)>,
        policy: &Policy,
    ) -> Result<Self> {
        state.install(policy, &Events(&past))?;
        Ok(Self { state: Mutex::new(state), clock, past })
    }

    /// Sets the manual clock. Both arguments are in nanoseconds.
    pub fn set_time(&self, time: i64, ahead: i64) {
        self.clock.wall.store(time.saturating_add(ahead), Relaxed);
        self.clock.steady.fetch_max(time, Relaxed);
    }

    pub fn now(&self) -> i64 {
        lock(&self.state).timeline.now()
    }

    pub fn past(&self) -> &[(u64, Event)] {
        &self.past
    }

    /// The caller must call [`Self::gather`] after the transaction.
    pub fn transaction<'a>(&'a self, policy: &'a Policy) -> Transaction<'a> {
        Transaction::new(&self.state, policy.clauses())
    }

    pub fn install(&self, policy: &Policy) -> Result<()> {
        lock(&self.state).install(policy, &Events(&self.past))?;
        Ok(())
    }

    pub fn reset(&self, rule: &str, time: i64) -> Result<()> {
        Ok(lock(&self.state).reset(rule, time, &Events(&self.past))?)
    }

    /// Adds the store's events that have happened by now and are missing here, except those of the given requests.
    pub fn complete_from(&mut self, store: &Store, except: &[&str]) -> Result<()> {
        let mut state = lock(&self.state);
        let now = state.timeline.now();
        let stored = stored_events(store, &state.windows, now)?;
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
        Ok(state.replace(|_| true, &Events(&self.past))?)
    }

    /// Moves the pending events, which a real history would store, into `past`.
    pub fn gather(&mut self, policy: &Policy) {
        let mut state = lock(&self.state);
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
