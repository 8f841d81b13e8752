//! The state of a temporal clause of any shape, kept by Dogwood's engine. A verdict reads every row
//! in the window.

use dogwood_language::cedar::Schema;
use dogwood_language::{Event, TemporalEngine};
use dogwood_local_engine::{LeafState, LocalTemporalEngine, PolicyId, TickRate};

use crate::policy::Clause;

/// How many events may follow a probe before the probes are taken out again.
const DETOUR_EVENTS: usize = 256;

pub struct Library {
    engine: LocalTemporalEngine,
    detour: Option<Detour>,
}

/// The engine can be asked only about the last event that it was given, so a request that the
/// clause has no use for goes in as a probe. Left there, probes would fill the clause's window and
/// slow every verdict.
#[derive(Default)]
struct Detour {
    /// The state before the first probe.
    start: Vec<(String, LeafState)>,
    /// The real events since then.
    events: Vec<Event>,
    /// Indexes into `events`.
    provisional: Vec<usize>,
    probes: usize,
}

impl Library {
    pub fn new(clause: &Clause, schema: &Schema) -> Result<Self, String> {
        let mut engine = LocalTemporalEngine::new().with_tick_rate(TickRate::NANOS);
        // Rules for different actions can share a clause.
        engine.disable_slicing();
        let prepared = engine.prepare(std::slice::from_ref(clause.field()), schema, &[]);
        prepared.map_err(|error| error.to_string())?;
        engine.set_policy_ids(&[PolicyId(0)]);
        Ok(Self { engine, detour: None })
    }

    pub fn record(&mut self, event: &Event) {
        self.end_long_detour();
        self.engine.observe(event);
        if let Some(detour) = &mut self.detour {
            detour.events.push(event.clone());
        }
    }

    pub fn record_provisionally(&mut self, event: &Event) {
        self.end_long_detour();
        // With no way back the event stays, which can only make a budget stricter.
        if let Ok(detour) = self.detour() {
            detour.provisional.push(detour.events.len());
            detour.events.push(event.clone());
        }
        self.engine.observe(event);
    }

    pub fn confirm(&mut self) {
        self.detour.iter_mut().for_each(|detour| detour.provisional.clear());
    }

    pub fn withdraw(&mut self) {
        if let Some(detour) = self.detour.take_if(|detour| !detour.provisional.is_empty()) {
            self.end(detour);
        }
    }

    pub fn verdict(&mut self, clause: &Clause, event: &Event) -> Result<bool, String> {
        if !clause.needs(event) {
            self.end_long_detour();
            self.detour()?.probes += 1;
            self.engine.observe(event);
        }
        let verdict = self.engine.evaluate()?.into_values().next();
        verdict.ok_or_else(|| "a temporal clause has no verdict".into())
    }

    fn detour(&mut self) -> Result<&mut Detour, String> {
        let detour = match self.detour.take() {
            Some(detour) => detour,
            None => Detour {
                start: self.engine.share_leaf_state().map_err(|error| error.to_string())?,
                ..Detour::default()
            },
        };
        Ok(self.detour.insert(detour))
    }

    fn end_long_detour(&mut self) {
        let long = |detour: &mut Detour| {
            detour.provisional.is_empty() && detour.probes + detour.events.len() >= DETOUR_EVENTS
        };
        if let Some(detour) = self.detour.take_if(long) {
            self.end(detour);
        }
    }

    /// Goes back to the start, and takes the events again without the probes and provisional ones.
    fn end(&mut self, Detour { start, events, provisional, .. }: Detour) {
        // If the engine does not go back, it has every event already, and probes change no verdict.
        if self.engine.adopt_leaf_state(&start) == Ok(1) {
            drop(start);
            let kept = events
                .iter()
                .enumerate()
                .filter(|(index, _)| provisional.binary_search(index).is_err());
            kept.for_each(|(_, event)| self.engine.step_monitors(event));
        }
    }

    #[cfg(test)]
    pub fn state_bytes(&self) -> usize {
        self.engine.save_snapshot().len()
    }
}
