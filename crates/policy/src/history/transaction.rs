//! One operation's atomic access to history. It takes the lock when first needed, and keeps it
//! until it is dropped.

use std::sync::{Mutex, MutexGuard};

use dogwood_language::Event;

use super::monitor::Monitor;
use super::state::State;
use super::{Change, OpenRequest, Shared, Touched};
use crate::policy::{Clause, ClauseError};
use crate::request::Request;
use crate::{event, lock};

pub struct Transaction<'a> {
    shared: &'a Mutex<State>,
    /// `None` for a history that is only in memory.
    stored: Option<&'a Shared>,
    clauses: &'a [Clause],
    /// History's lock, with the time of every event in this transaction.
    state: Option<(MutexGuard<'a, State>, i64)>,
}

impl<'a> Transaction<'a> {
    pub fn new(shared: &'a Mutex<State>, clauses: &'a [Clause]) -> Self {
        Self { shared, stored: None, clauses, state: None }
    }

    pub(super) fn of_shared(shared: &'a Shared, clauses: &'a [Clause]) -> Self {
        Self { stored: Some(shared), ..Self::new(&shared.state, clauses) }
    }

    /// Records the `::request` event, so a rule that counts requests sees this one.
    pub fn begin(&mut self, request: &Request) {
        self.record(request, event::request, State::record);
    }

    /// Whether the clause with this index holds for the request that has just begun.
    pub fn holds(&mut self, request: &Request, index: usize) -> Result<bool, ClauseError> {
        self.consult(request, index, Monitor::verdict)
    }

    /// Whether it holds for a request that has no `::request` event. The operation's earlier steps stay provisional.
    pub fn holds_unrecorded(
        &mut self,
        request: &Request,
        index: usize,
    ) -> Result<bool, ClauseError> {
        self.consult(request, index, |monitor, clause, asked| {
            // Dogwood's engine judges only the last event that it was given, and cannot take that one alone back.
            if matches!(monitor, Monitor::Dogwood(_)) && clause.needs(asked) {
                monitor.record(asked);
            }
            monitor.verdict(clause, asked)
        })
    }

    /// Whether it would hold if the request were made now. Records nothing.
    pub fn would_hold(&mut self, request: &Request, index: usize) -> Result<bool, ClauseError> {
        self.consult(request, index, Monitor::trial)
    }

    /// Like [`Self::would_hold`], if these responses to model calls had come first.
    pub fn would_hold_after(
        &mut self,
        responses: &[Event],
        request: &Request,
        index: usize,
    ) -> Result<bool, ClauseError> {
        self.consult(request, index, |monitor, clause, asked| {
            for response in responses.iter().filter(|it| clause.reads_usage() && clause.needs(it)) {
                monitor.record_provisionally(&event::at(response.clone(), asked.timestamp()));
            }
            monitor.trial(clause, asked)
        })
    }

    /// Records `::allowed`. Until the operation's last step, a later denial can take it back.
    pub fn allow(&mut self, request: &Request, is_last: bool) {
        let record = if is_last { State::record } else { State::record_provisionally };
        self.record(request, event::allowed, record);
    }

    pub fn deny(&mut self, request: &Request) {
        self.record(request, event::denied, State::record);
    }

    /// Takes back the provisional events. The operation does not happen, so its earlier steps spend
    /// nothing.
    pub fn withdraw(&mut self) {
        if let Some((state, _)) = &mut self.state {
            state.withdraw();
        }
    }

    /// Records that the permitted request did not go ahead.
    pub fn fail(&mut self, request: &Request) {
        self.record(request, event::error, State::record);
    }

    /// Opens the permitted request if a clause can match how it ends.
    pub fn await_outcome(&mut self, request: &Request) -> Option<OpenRequest> {
        let event = self.is_watched(request).then(|| event::request(request))?;
        if !self.clauses.iter().any(|clause| clause.needs_outcome(&event)) {
            return None;
        }
        let response = event::indeterminate(request);
        let is_needed = self.needs(&response);
        let stored = self.stored;
        let (state, _) = self.enter();
        let number = state.take_number();
        let slot = stored.map_or(number, |shared| shared.open_number(number));
        // The open request is stored before the effect, so that a crash before the outcome cannot
        // hide the effect.
        if is_needed {
            state.pending.push(Change::Open(slot, response));
        }
        Some(OpenRequest { slot, request: request.clone() })
    }

    pub fn settle(&mut self, open: OpenRequest, ending: Option<Event>) {
        let (state, now) = self.enter();
        if let Some(ending) = ending {
            state.record(&event::at(ending, now));
        }
        state.pending.push(Change::Close(open.slot));
    }

    /// The last event that each of these clauses names, with its age in nanoseconds.
    pub fn latest(&mut self, indexes: impl Iterator<Item = usize>) -> Vec<(i64, Event)> {
        let clauses = self.clauses;
        let mut latest = Vec::new();
        for clause in indexes.filter_map(|index| clauses.get(index)) {
            let (state, now) = self.enter();
            let event = state.latest.get(clause.key());
            latest.extend(event.map(|event| (now - event.timestamp(), event.clone())));
        }
        latest
    }

    /// Makes the transaction's events final. Returns the clauses that they reached, or `None` if it
    /// has not used history.
    pub fn conclude(&mut self) -> Option<Touched> {
        let (state, _) = self.state.as_mut()?;
        state.confirm();
        Some(std::mem::take(&mut state.touched))
    }

    fn record(
        &mut self,
        request: &Request,
        build: fn(&Request) -> Event,
        record: fn(&mut State, &Event),
    ) {
        let event = self.is_watched(request).then(|| build(request));
        if let Some(event) = event.filter(|event| self.needs(event)) {
            let (state, now) = self.enter();
            record(state, &event::at(event, now));
        }
    }

    fn consult(
        &mut self,
        request: &Request,
        index: usize,
        ask: impl FnOnce(&mut Monitor, &Clause, &Event) -> Result<bool, ClauseError>,
    ) -> Result<bool, ClauseError> {
        let clause = self.clauses.get(index);
        let (state, now) = self.enter();
        let (clause, monitor) =
            clause.zip(state.monitors.get_mut(index)).ok_or(ClauseError::NoHistory)?;
        ask(monitor, clause, &event::at(event::request(request), now))
    }

    fn is_watched(&self, request: &Request) -> bool {
        self.clauses.iter().any(|clause| clause.watches(request))
    }

    fn needs(&self, event: &Event) -> bool {
        self.clauses.iter().any(|clause| clause.needs(event))
    }

    /// Takes history's lock unless it is held. Returns the state, and the transaction's time.
    pub fn enter(&mut self) -> (&mut State, i64) {
        let (state, now) = self.state.get_or_insert_with(|| {
            let mut state = lock(self.shared);
            self.stored.inspect(|shared| shared.take_turn(&mut state));
            let now = state.timeline.now();
            (state, now)
        });
        (state, *now)
    }
}
