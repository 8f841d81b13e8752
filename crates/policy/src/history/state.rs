//! History in memory: a monitor for each clause, and the changes that the disk has yet to get.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use dogwood_language::Event;
use dogwood_language::cedar::Schema;

use super::clock::{Clock, Timeline};
use super::coverage::Coverage;
use super::error::HistoryError;
use super::monitor::Monitor;
use super::store::{Batch, Change, Saved, Store, StoreError, Windows};
use super::turns::Absence;
use crate::action::Action;
use crate::event;
use crate::policy::{Clause, Gap, Policy};

/// The indexes of the clauses that were given events. The flag is set if one of those events matches
/// a predicate of the clause and is not network traffic.
pub type Touched = BTreeMap<usize, bool>;

type Recording = fn(&mut Monitor, &Event);

/// The events from which a monitor is rebuilt.
pub trait Past {
    /// Visits, oldest first, at least the pinned events and those that are inside their stream's window.
    fn replay(
        &self,
        windows: &Windows,
        now: i64,
        visit: &mut dyn FnMut(u64, Event),
    ) -> Result<(), StoreError>;

    /// The time of the last event that was deleted from a stream.
    fn pruned_until(&self, _stream: &str) -> i64 {
        i64::MIN
    }
}

pub struct State {
    clauses: Arc<[Clause]>,
    schema: Option<Schema>,
    /// The indexes of the clauses that a rule on the network reads.
    network_clauses: BTreeSet<usize>,
    /// Counts this run's events that have reached one of those.
    pub network_events: u64,
    /// By a clause's key, the last event that it names, traffic aside.
    pub latest: HashMap<Arc<str>, Event>,
    /// `None` while another run has the file, and once history is closed.
    pub(super) store: Option<Arc<Store>>,
    pub(super) absence: Option<Absence>,
    /// In the order of `clauses`.
    pub monitors: Vec<Monitor>,
    pub timeline: Timeline,
    /// The next number for an event or an open request.
    next: u64,
    pub pending: Vec<Change>,
    /// Changes have been taken from `pending`, and are not durable yet.
    pub committing: bool,
    /// `None` until a new box has its first policy.
    coverage: Option<Coverage>,
    /// How far back the clauses look in each stream.
    pub windows: Arc<Windows>,
    /// By a sticky rule's id, the time of its last reset.
    resets: HashMap<String, i64>,
    /// The numbers of the events that may still be withdrawn.
    provisional: Vec<u64>,
    /// The clauses that the current transaction has reached.
    pub touched: Touched,
}

impl State {
    /// It has no clause until [`Self::install`].
    pub fn new(saved: Saved, clock: Box<dyn Clock>) -> Self {
        let mut timeline = Timeline::new(clock);
        if let Some(last) = &saved.clock {
            timeline.resume(last);
        }
        Self {
            clauses: Arc::default(),
            schema: None,
            network_clauses: BTreeSet::new(),
            network_events: 0,
            latest: HashMap::new(),
            store: None,
            absence: None,
            monitors: Vec::new(),
            timeline,
            next: saved.next,
            pending: Vec::new(),
            committing: false,
            coverage: saved.coverage,
            windows: Arc::default(),
            // They are oldest first, so each rule's last one stays.
            resets: saved.resets.into_iter().map(|(time, rule)| (rule, time)).collect(),
            provisional: Vec::new(),
            touched: Touched::new(),
        }
    }

    /// Switches to a new policy. A clause that the old policy had keeps its monitor, and any other
    /// is built from `past`. That must have every event that was recorded, so nothing may be
    /// pending. After a failure, nothing has changed.
    pub fn install(&mut self, policy: &Policy, past: &dyn Past) -> Result<Vec<Gap>, HistoryError> {
        let clauses = policy.clauses();
        let places: HashMap<_, _> =
            self.clauses.iter().enumerate().map(|(index, clause)| (clause.key(), index)).collect();
        let places: Vec<_> = clauses.iter().map(|new| places.get(new.key()).copied()).collect();
        let added = clauses.iter().zip(&places).filter(|(_, place)| place.is_none());
        let added: Vec<_> = added.map(|(clause, _)| clause).collect();
        let mut rebuilt = self.rebuild(policy.schema(), &added, past)?.into_iter();

        let mut old: Vec<_> = self.monitors.drain(..).map(Some).collect();
        let monitors = places.into_iter().filter_map(|place| match place {
            Some(index) => old.get_mut(index)?.take(),
            None => rebuilt.next(),
        });
        self.monitors = monitors.collect();
        self.clauses = Arc::clone(clauses);
        self.schema = Some(policy.schema().clone());
        self.network_clauses =
            Action::NETWORK.into_iter().flat_map(|action| policy.clauses_for(action)).collect();
        self.windows = windows(clauses.iter(), Clause::window).into();
        Ok(self.note_coverage(past))
    }

    /// Makes the rule's sticky events up to this time no longer count. Nothing may be pending.
    pub fn reset(&mut self, rule: &str, time: i64, past: &dyn Past) -> Result<(), HistoryError> {
        self.resets.insert(rule.into(), time);
        self.replace(|clause| clause.sticky_rule() == Some(rule), past)
    }

    /// Takes in what other runs have stored during this one's absence. Nothing may be pending.
    pub(super) fn catch_up(&mut self, store: &Store, since: &Absence) -> Result<(), HistoryError> {
        let Saved { next, clock, coverage, resets } = store.saved()?;
        clock.iter().for_each(|clock| self.timeline.resume(clock));
        self.next = self.next.max(next);
        self.coverage = coverage;
        let now = self.timeline.now();
        let length = now.saturating_sub(since.time);
        let windows = self.windows.keys().map(|stream| (stream.clone(), length)).collect();
        store.replay(&windows, now, &mut |number, event| {
            if number >= since.next {
                self.give(&event, Monitor::record, false);
            }
        })?;
        for (time, rule) in resets {
            if self.resets.get(&rule).is_none_or(|known| *known < time) {
                self.reset(&rule, time, store)?;
            }
        }
        Ok(())
    }

    /// Rebuilds the monitors of the chosen clauses of the policy in force.
    pub fn replace(
        &mut self,
        is_chosen: impl Fn(&Clause) -> bool,
        past: &dyn Past,
    ) -> Result<(), HistoryError> {
        let Some(schema) = self.schema.clone() else { return Ok(()) };
        let clauses = Arc::clone(&self.clauses);
        let chosen: Vec<_> = clauses.iter().filter(|clause| is_chosen(clause)).collect();
        let rebuilt = self.rebuild(&schema, &chosen, past)?;
        let places = self.clauses.iter().zip(&mut self.monitors).filter(|(it, _)| is_chosen(it));
        for ((_, place), monitor) in places.zip(rebuilt) {
            *place = monitor;
        }
        Ok(())
    }

    /// Gives the requests that the last run left open their indeterminate response.
    pub fn abandon(&mut self, left_open: Vec<(u64, Event)>) {
        for (slot, response) in left_open {
            let response = event::at(response, self.timeline.now());
            self.record(&response);
            self.pending.push(Change::Close(slot));
        }
    }

    /// How far back each stream must be read for these clauses. A sticky clause that has been in force has its
    /// older events pinned.
    pub fn windows_to_read<'a>(&self, clauses: impl Iterator<Item = &'a Clause>) -> Windows {
        windows(clauses, |it| if self.has_been_in_force(it) { it.window() } else { it.reach() })
    }

    /// Whether a past event is part of this clause's history.
    pub fn sees(&self, clause: &Clause, event: &Event) -> bool {
        let reset = clause.pinning_rule(event).and_then(|rule| self.resets.get(rule));
        clause.needs(event)
            && !clause.is_refilled_by(event)
            && reset.is_none_or(|&reset| event.timestamp() > reset)
    }

    /// The event's time must have come from `timeline` since the lock was taken.
    pub fn record(&mut self, event: &Event) {
        self.record_with(event, Monitor::record);
    }

    /// [`Self::confirm`] or [`Self::withdraw`] must follow before the lock is let go.
    pub fn record_provisionally(&mut self, event: &Event) {
        let number = self.record_with(event, Monitor::record_provisionally);
        self.provisional.extend(number);
    }

    pub fn confirm(&mut self) {
        self.provisional.clear();
        self.monitors.iter_mut().for_each(Monitor::confirm);
    }

    pub fn withdraw(&mut self) {
        let numbers = std::mem::take(&mut self.provisional);
        if !numbers.is_empty() {
            self.pending.retain(|change| match change {
                Change::Append(number, _) | Change::Pin(_, number, _) => {
                    numbers.binary_search(number).is_err()
                }
                _ => true,
            });
            self.monitors.iter_mut().for_each(Monitor::withdraw);
        }
    }

    pub fn take_number(&mut self) -> u64 {
        self.next += 1;
        self.next - 1
    }

    pub fn take_batch(&mut self) -> Batch {
        Batch {
            changes: std::mem::take(&mut self.pending),
            next: self.next,
            clock: self.timeline.read(),
            windows: Some(Arc::clone(&self.windows)),
        }
    }

    fn rebuild(
        &mut self,
        schema: &Schema,
        clauses: &[&Clause],
        past: &dyn Past,
    ) -> Result<Vec<Monitor>, HistoryError> {
        if clauses.is_empty() {
            return Ok(Vec::new());
        }
        let monitors = clauses.iter().map(|clause| Monitor::new(clause, schema));
        let mut monitors = monitors.collect::<Result<Vec<_>, _>>()?;
        let mut pins = Vec::new();
        let mut latest = HashMap::new();
        let now = self.timeline.now();
        let mut feed = |number, event: Event| {
            let age = now.saturating_sub(event.timestamp());
            for (clause, monitor) in clauses.iter().zip(&mut monitors) {
                if age > clause.reach() || !self.sees(clause, &event) {
                    continue;
                }
                monitor.record(&event);
                if is_notable(clause, &event) {
                    latest.insert(clause.key(), event.clone());
                }
                if let Some(rule) = clause.pinning_rule(&event)
                    && !self.has_been_in_force(clause)
                {
                    pins.push(Change::Pin(rule.into(), number, event.clone()));
                }
            }
        };
        past.replay(&self.windows_to_read(clauses.iter().copied()), now, &mut feed)?;
        self.pending.extend(pins);
        self.latest.retain(|key, _| clauses.iter().all(|clause| clause.key() != key));
        self.latest.extend(latest.into_iter().map(|(key, event)| (Arc::clone(key), event)));
        Ok(monitors)
    }

    fn has_been_in_force(&self, clause: &Clause) -> bool {
        self.coverage.as_ref().is_some_and(|coverage| coverage.has(clause))
    }

    fn note_coverage(&mut self, past: &dyn Past) -> Vec<Gap> {
        let now = self.timeline.now();
        let (coverage, gaps) = match &self.coverage {
            Some(old) => old.followed_by(&self.clauses, now, |stream| past.pruned_until(stream)),
            None => (Coverage::complete(&self.clauses), Vec::new()),
        };
        // A store without a coverage reads as having an empty one, which spares most boxes a sync at their start.
        if coverage != self.coverage.take().unwrap_or_default() {
            self.pending.push(Change::Coverage(coverage.clone()));
        }
        self.coverage = Some(coverage);
        gaps
    }

    /// Records an event of this run. Returns its number, if some clause needs it.
    fn record_with(&mut self, event: &Event, record: Recording) -> Option<u64> {
        if !self.give(event, record, true) {
            return None;
        }
        self.pending.push(Change::Append(self.next, event.clone()));
        Some(self.take_number())
    }

    /// Gives the event to each clause that needs it, and returns whether there is one. Only this run's own is new to
    /// the store.
    fn give(&mut self, event: &Event, record: Recording, is_own: bool) -> bool {
        let mut is_needed = false;
        for (index, (clause, monitor)) in self.clauses.iter().zip(&mut self.monitors).enumerate() {
            if !clause.needs(event) {
                continue;
            }
            is_needed = true;
            // A monitor must have the request that it is about to judge.
            if !(is_own && event.kind() == "request") && clause.is_refilled_by(event) {
                continue;
            }
            record(monitor, event);
            let is_notable = is_notable(clause, event);
            *self.touched.entry(index).or_default() |= is_notable;
            if is_notable {
                self.latest.insert(Arc::clone(clause.key()), event.clone());
            }
            self.network_events += u64::from(is_own && self.network_clauses.contains(&index));
            if let Some(rule) = clause.pinning_rule(event).filter(|_| is_own) {
                self.pending.push(Change::Pin(rule.into(), self.next, event.clone()));
            }
        }
        is_needed
    }
}

/// Whether the event matches a predicate of the clause, and is not network traffic.
fn is_notable(clause: &Clause, event: &Event) -> bool {
    let action = Action::of_event(event.namespace(), event.action());
    !action.is_some_and(|action| Action::NETWORK.contains(&action)) && clause.names(event)
}

/// For each stream that some clause needs, the longest of those clauses' lengths.
fn windows<'a>(
    clauses: impl Iterator<Item = &'a Clause>,
    length: impl Fn(&Clause) -> i64,
) -> Windows {
    let mut windows = Windows::new();
    for clause in clauses {
        for selector in clause.selectors() {
            let window = windows.entry(selector.stream.clone()).or_default();
            *window = length(clause).max(*window);
        }
    }
    windows
}
