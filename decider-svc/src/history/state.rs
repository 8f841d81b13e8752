//! History in memory: a monitor for each clause, and the changes that the disk has yet to get.

use std::collections::BTreeMap;
use std::sync::Arc;

use bulkhead_bus::service::ServiceError;
use dogwood_language::Event;

use super::clock::{Clock, Timeline};
use super::event;
use super::monitor::Monitor;
use super::store::{Change, Store};
use crate::action::Action;
use crate::policy::{Clause, Policy};

/// The clauses that some events have reached, each with whether it names one that is not traffic.
pub type Touched = BTreeMap<usize, bool>;

type Recording = fn(&mut Monitor, &Event);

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
    /// Each clause's key, and the number of the first event that it may see.
    firsts: BTreeMap<String, u64>,
    /// The numbers of the events that may still be withdrawn.
    provisional: Vec<u64>,
    /// By the current step.
    pub touched: Touched,
}

impl State {
    pub fn blank(policy: &Policy, clock: Box<dyn Clock>) -> Result<Self, String> {
        let clauses = Arc::clone(policy.clauses());
        let monitors = clauses.iter().map(|clause| Monitor::new(clause, policy.schema()));
        Ok(Self {
            monitors: monitors.collect::<Result<_, _>>()?,
            clauses,
            timeline: Timeline::new(clock),
            next: 0,
            pending: Vec::new(),
            committing: false,
            firsts: BTreeMap::new(),
            provisional: Vec::new(),
            touched: Touched::new(),
        })
    }

    /// Rebuilds the monitors. What the store must learn is left in `pending`.
    pub fn recover(
        store: &Store,
        policy: &Policy,
        clock: Box<dyn Clock>,
    ) -> Result<Self, ServiceError> {
        let (clauses, stored) = (policy.clauses(), store.clauses()?);
        let next = stored.values().copied().max().unwrap_or_default();
        let mut state = Self { next, firsts: stored.clone(), ..Self::blank(policy, clock)? };
        // A new clause has no first event, and so sees nothing of the past.
        let firsts: Vec<_> = clauses.iter().map(|clause| stored.get(&**clause.key())).collect();
        let known = |index: usize| firsts.get(index).copied().flatten();

        // An expired event is not read: its time is behind the clock, and its number is free again.
        let start = state.timeline.now();
        if store.has_expired(start)? {
            state.pending.push(Change::ForgetExpired);
        }
        store.replay_at(start, |key @ (expiry, number), event| {
            state.next = state.next.max(number + 1);
            state.timeline.not_before(event.timestamp());
            let sees = |index| known(index).is_some_and(|&first| first <= number);
            if expiry < state.timeline.now() || state.feed(&event, sees, Monitor::record).is_none()
            {
                state.pending.push(Change::Forget(key));
            }
        })?;
        for (slot, response) in store.left_open()? {
            let response = event::at(response, state.timeline.now());
            state.record_for(&response, |index| known(index).is_some(), Monitor::record);
            state.pending.push(Change::Close(slot));
        }
        state.note_clauses();
        state.touched.clear();
        Ok(state)
    }

    /// A clause that the old policy had keeps its monitor, and any other starts empty.
    pub fn install(&mut self, policy: &Policy) -> Result<(), String> {
        let fresh = policy.clauses().iter().map(|clause| Monitor::new(clause, policy.schema()));
        let mut monitors: Vec<_> = fresh.collect::<Result<_, _>>()?;
        for (old, monitor) in self.clauses.iter().zip(self.monitors.drain(..)) {
            let mut places = policy.clauses().iter().zip(&mut monitors);
            if let Some((_, place)) = places.find(|(new, _)| new.key() == old.key()) {
                *place = monitor;
            }
        }
        (self.clauses, self.monitors) = (Arc::clone(policy.clauses()), monitors);
        self.note_clauses();
        Ok(())
    }

    fn note_clauses(&mut self) {
        let first = |clause: &Clause| {
            (
                clause.key().to_string(),
                self.firsts.get(&**clause.key()).copied().unwrap_or(self.next),
            )
        };
        let current: BTreeMap<_, _> = self.clauses.iter().map(first).collect();
        if current != self.firsts {
            self.pending.push(Change::Clauses(current.clone()));
            self.firsts = current;
        }
    }

    /// The event's time must have come from `timeline` since the lock was taken.
    pub fn record(&mut self, event: &Event) {
        self.record_for(event, |_| true, Monitor::record);
    }

    /// [`Self::confirm`] or [`Self::withdraw`] must follow before the lock is let go.
    pub fn record_provisionally(&mut self, event: &Event) {
        let number = self.record_for(event, |_| true, Monitor::record_provisionally);
        self.provisional.extend(number);
    }

    pub fn confirm(&mut self) {
        self.provisional.clear();
        self.monitors.iter_mut().for_each(Monitor::confirm);
    }

    pub fn withdraw(&mut self) {
        let numbers = std::mem::take(&mut self.provisional);
        if !numbers.is_empty() {
            let is_withdrawn = |change: &Change| matches!(change, Change::Append((_, number), _) if numbers.binary_search(number).is_ok());
            self.pending.retain(|change| !is_withdrawn(change));
            self.monitors.iter_mut().for_each(Monitor::withdraw);
        }
    }

    /// The number of the first event that a clause may see.
    pub fn first_seen_by(&self, clause: &Clause) -> u64 {
        self.firsts.get(&**clause.key()).copied().unwrap_or_default()
    }

    pub fn take_number(&mut self) -> u64 {
        self.next += 1;
        self.next - 1
    }

    /// Returns the event's number, if it is to be stored.
    fn record_for(
        &mut self,
        event: &Event,
        may_see: impl Fn(usize) -> bool,
        record: Recording,
    ) -> Option<u64> {
        let reach = self.feed(event, may_see, record)?;
        let number = self.take_number();
        self.pending
            .push(Change::Append((event.timestamp().saturating_add(reach), number), event.clone()));
        Some(number)
    }

    /// Gives the event to each clause that needs it, and returns the longest reach among them.
    fn feed(
        &mut self,
        event: &Event,
        may_see: impl Fn(usize) -> bool,
        record: Recording,
    ) -> Option<i64> {
        let mut reach = None;
        for (index, (clause, monitor)) in self.clauses.iter().zip(&mut self.monitors).enumerate() {
            if may_see(index) && clause.needs(event) {
                record(monitor, event);
                let action = Action::of_event(event.namespace(), event.action());
                let is_traffic = action.is_some_and(|action| Action::NETWORK.contains(&action));
                *self.touched.entry(index).or_default() |= !is_traffic && clause.names(event);
                reach = reach.max(Some(clause.reach()));
            }
        }
        reach
    }
}
