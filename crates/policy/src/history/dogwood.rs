//! The state of a temporal clause of any shape, kept by Dogwood's engine. A verdict reads every row
//! in the window.

use dogwood_language::cedar::Schema;
use dogwood_language::{Event, TemporalEngine};
use dogwood_local_engine::{LeafState, LocalTemporalEngine, PolicyId, TickRate};

use crate::policy::{Clause, ClauseError};

/// How many events may follow a probe before the probes are taken out again.
const SNAPSHOT_EVENTS: usize = 256;

pub struct DogwoodMonitor {
    engine: LocalTemporalEngine,
    snapshot: Option<Snapshot>,
}

/// The engine's state before some probes, so that they can be taken out again. The engine can be
/// asked only about the last event that it was given, so a request that the clause has no use for
/// goes in as a probe. Left there, probes would fill the clause's window and slow every verdict.
#[derive(Default)]
struct Snapshot {
    /// The state before the first probe.
    start: Vec<(String, LeafState)>,
    /// The real events since then.
    events: Vec<Event>,
    /// Indexes into `events`.
    provisional: Vec<usize>,
    probes: usize,
}

impl DogwoodMonitor {
    pub fn new(clause: &Clause, schema: &Schema) -> Result<Self, ClauseError> {
        let mut engine = LocalTemporalEngine::new().with_tick_rate(TickRate::NANOS);
        // Rules for different actions can share a clause.
        engine.disable_slicing();
        let prepared = engine.prepare(std::slice::from_ref(clause.field()), schema, &[]);
        prepared.map_err(engine_error)?;
        engine.set_policy_ids(&[PolicyId(0)]);
        Ok(Self { engine, snapshot: None })
    }

    pub fn record(&mut self, event: &Event) {
        self.end_stale_snapshot();
        self.engine.observe(event);
        if let Some(snapshot) = &mut self.snapshot {
            snapshot.events.push(event.clone());
        }
    }

    pub fn record_provisionally(&mut self, event: &Event) {
        self.end_stale_snapshot();
        // If no snapshot can be taken the event stays, which can only make a budget stricter.
        if let Ok(snapshot) = self.snapshot() {
            snapshot.provisional.push(snapshot.events.len());
            snapshot.events.push(event.clone());
        }
        self.engine.observe(event);
    }

    pub fn confirm(&mut self) {
        if let Some(snapshot) = &mut self.snapshot {
            snapshot.provisional.clear();
        }
    }

    pub fn withdraw(&mut self) {
        if let Some(snapshot) = self.snapshot.take_if(|snapshot| !snapshot.provisional.is_empty()) {
            self.end(snapshot);
        }
    }

    pub fn verdict(&mut self, clause: &Clause, event: &Event) -> Result<bool, ClauseError> {
        if !clause.needs(event) {
            self.end_stale_snapshot();
            self.snapshot()?.probes += 1;
            self.engine.observe(event);
        }
        let verdict = self.engine.evaluate().map_err(ClauseError::Dogwood)?.into_values().next();
        verdict.ok_or(ClauseError::NoVerdict)
    }

    fn snapshot(&mut self) -> Result<&mut Snapshot, ClauseError> {
        let snapshot = match self.snapshot.take() {
            Some(snapshot) => snapshot,
            None => Snapshot {
                start: self.engine.share_leaf_state().map_err(engine_error)?,
                ..Snapshot::default()
            },
        };
        Ok(self.snapshot.insert(snapshot))
    }

    fn end_stale_snapshot(&mut self) {
        let long = |snapshot: &mut Snapshot| {
            snapshot.provisional.is_empty()
                && snapshot.probes + snapshot.events.len() >= SNAPSHOT_EVENTS
        };
        if let Some(snapshot) = self.snapshot.take_if(long) {
            self.end(snapshot);
        }
    }

    /// Restores the snapshot, and replays the events without the probes and the provisional ones.
    fn end(&mut self, Snapshot { start, events, provisional, .. }: Snapshot) {
        // If the snapshot cannot be restored, the engine has every event already, and probes change
        // no verdict.
        if self.engine.adopt_leaf_state(&start) == Ok(1) {
            drop(start);
            let kept = events
                .iter()
                .enumerate()
                .filter(|(index, _)| provisional.binary_search(index).is_err());
            kept.for_each(|(_, event)| self.engine.step_monitors(event));
        }
    }

    #[cfg(feature = "test-support")]
    pub fn state_bytes(&self) -> usize {
        self.engine.save_snapshot().len()
    }
}

fn engine_error(error: impl ToString) -> ClauseError {
    ClauseError::Dogwood(error.to_string())
}
