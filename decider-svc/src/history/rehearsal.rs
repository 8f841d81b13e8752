//! A history that is in memory alone, on a clock that its user sets.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use dogwood_language::Event;

use super::state::State;
use super::{Change, Clock, Shared, Step};
use crate::lock;
use crate::policy::Policy;

pub struct Rehearsal {
    shared: Shared,
    hands: Arc<Hands>,
}

#[derive(Default)]
struct Hands {
    wall: AtomicI64,
    steady: AtomicI64,
}

impl Clock for Arc<Hands> {
    fn wall(&self) -> i64 {
        self.wall.load(Relaxed)
    }

    fn steady(&self) -> i64 {
        self.steady.load(Relaxed)
    }
}

impl Rehearsal {
    pub fn new(policy: &Policy) -> Result<Self, String> {
        let hands = Arc::<Hands>::default();
        let mut state = State::blank(policy, Box::new(Arc::clone(&hands)))?;
        state.install(policy)?;
        Ok(Self { shared: Shared { state: Mutex::new(state), failure: OnceLock::new() }, hands })
    }

    /// Both are in nanoseconds.
    pub fn set_time(&self, time: i64, ahead: i64) {
        self.hands.wall.store(time.saturating_add(ahead), Relaxed);
        self.hands.steady.fetch_max(time, Relaxed);
    }

    pub fn step<'a>(&'a self, policy: &'a Policy) -> Step<'a> {
        Step::new(&self.shared, policy.clauses())
    }

    pub fn install(&self, policy: &Policy) -> Result<(), String> {
        lock(&self.shared.state).install(policy)
    }

    /// The events that a store would have got since the last call, with their numbers.
    pub fn take_events(&self) -> impl Iterator<Item = (u64, Event)> + use<> {
        let changes = std::mem::take(&mut lock(&self.shared.state).pending);
        changes.into_iter().filter_map(|change| match change {
            Change::Append((_, number), event) => Some((number, event)),
            _ => None,
        })
    }
}
