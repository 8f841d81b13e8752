//! The running state of one temporal clause, kept by Dogwood's engine.

use dogwood_language::cedar::Schema;
use dogwood_language::{Event, TemporalEngine};
use dogwood_local_engine::{LeafState, LocalTemporalEngine, PolicyId, TickRate};

use crate::policy::Clause;

/// How many events may follow a probe before the probes are taken out again.
const DETOUR_EVENTS: usize = 256;

pub struct Monitor {
    engine: LocalTemporalEngine,
    detour: Option<Detour>,
}

/// The engine can be asked only about the last event that it was given, so a request that the
/// clause has no use for goes in as a probe. Left there, probes would fill the clause's window and
/// slow every verdict.
struct Detour {
    /// The state before the first probe.
    start: Vec<(String, LeafState)>,
    /// The real events since then.
    events: Vec<Event>,
    probes: usize,
}

impl Monitor {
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

    /// Whether the clause holds at the event that was just recorded.
    pub fn holds(&mut self) -> Result<bool, String> {
        let verdict = self.engine.evaluate()?.into_values().next();
        verdict.ok_or_else(|| "a temporal clause has no verdict".into())
    }

    /// Whether the clause holds at an event that it does not need to remember.
    pub fn holds_at(&mut self, probe: &Event) -> Result<bool, String> {
        self.end_long_detour();
        match &mut self.detour {
            Some(detour) => detour.probes += 1,
            None => {
                let start = self.engine.share_leaf_state().map_err(|error| error.to_string())?;
                self.detour = Some(Detour { start, events: Vec::new(), probes: 1 });
            }
        }
        self.engine.observe(probe);
        self.holds()
    }

    fn end_long_detour(&mut self) {
        let long = |detour: &mut Detour| detour.probes + detour.events.len() >= DETOUR_EVENTS;
        let Some(Detour { start, events, .. }) = self.detour.take_if(long) else { return };
        // If the engine does not go back, it has every event already, and probes change no verdict.
        if self.engine.adopt_leaf_state(&start) == Ok(1) {
            drop(start);
            events.iter().for_each(|event| self.engine.step_monitors(event));
        }
    }

    #[cfg(test)]
    pub fn state_bytes(&self) -> usize {
        self.engine.save_snapshot().len()
    }
}
