//! History in memory: a monitor for each clause, and the changes that the disk has yet to get.

use std::collections::BTreeMap;
use std::sync::Arc;

use bulkhead_bus::service::ServiceError;
use dogwood_language::Event;

use super::clock::{Clock, Timeline};
use super::event;
use super::monitor::Monitor;
use super::store::{Change, Store};
use crate::policy::{Clause, Policy};

pub struct State {
    clauses: Arc<[Clause]>,
    /// In the order of `clauses`.
    pub monitors: Vec<Monitor>,
    pub timeline: Timeline,
    /// The next number for an event or an open request.
    next: u64,
    pub pending: Vec<Change>,
    /// Changes have been taken from `pending`, and are not durable yet.
    pub committing: bool,
}

impl State {
    /// Rebuilds the monitors. What the store must learn is left in `pending`.
    pub fn recover(
        store: &Store,
        policy: &Policy,
        clock: Box<dyn Clock>,
    ) -> Result<Self, ServiceError> {
        let clauses = Arc::clone(policy.clauses());
        let monitors = clauses.iter().map(|clause| Monitor::new(clause, policy.schema()));
        let stored = store.clauses()?;
        let mut state = Self {
            clauses: Arc::clone(&clauses),
            monitors: monitors.collect::<Result<_, _>>()?,
            timeline: Timeline::new(clock),
            next: stored.values().copied().max().unwrap_or_default(),
            pending: Vec::new(),
            committing: false,
        };
        // A new clause has no first event, and so sees nothing of the past.
        let firsts: Vec<_> = clauses.iter().map(|clause| stored.get(clause.key())).collect();
        let known = |index: usize| firsts.get(index).copied().flatten();

        store.replay(|key @ (expiry, number), event| {
            state.next = state.next.max(number + 1);
            state.timeline.not_before(event.timestamp());
            let sees = |index| known(index).is_some_and(|&first| first <= number);
            if expiry < state.timeline.now() || state.feed(&event, sees).is_none() {
                state.pending.push(Change::Forget(key));
            }
        })?;
        for (slot, response) in store.left_open()? {
            let response = event::at(response, state.timeline.now());
            state.record_for(&response, |index| known(index).is_some());
            state.pending.push(Change::Close(slot));
        }

        let first = |(clause, first): (&Clause, &Option<&u64>)| {
            (clause.key().to_string(), first.copied().unwrap_or(state.next))
        };
        let current: BTreeMap<_, _> = clauses.iter().zip(&firsts).map(first).collect();
        if current != stored {
            state.pending.push(Change::Clauses(current));
        }
        Ok(state)
    }

    /// The event's time must have come from `timeline` since the lock was taken.
    pub fn record(&mut self, event: &Event) {
        self.record_for(event, |_| true);
    }

    pub fn take_number(&mut self) -> u64 {
        self.next += 1;
        self.next - 1
    }

    fn record_for(&mut self, event: &Event, may_see: impl Fn(usize) -> bool) {
        if let Some(reach) = self.feed(event, may_see) {
            let key = (event.timestamp().saturating_add(reach), self.take_number());
            self.pending.push(Change::Append(key, event.clone()));
        }
    }

    /// Gives the event to each clause that needs it, and returns the longest reach among them.
    fn feed(&mut self, event: &Event, may_see: impl Fn(usize) -> bool) -> Option<i64> {
        let mut reach = None;
        for (index, (clause, monitor)) in self.clauses.iter().zip(&mut self.monitors).enumerate() {
            if may_see(index) && clause.needs(event) {
                monitor.record(event);
                reach = reach.max(Some(clause.reach()));
            }
        }
        reach
    }
}
