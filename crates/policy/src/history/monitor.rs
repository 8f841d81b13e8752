//! The state of one temporal clause: running totals if its shape allows, else Dogwood's engine.

use dogwood_language::Event;
use dogwood_language::cedar::Schema;

use super::dogwood::DogwoodMonitor;
use super::incremental::Incremental;
use crate::policy::{Clause, ClauseError};

/// Events must come in the order of their times.
pub enum Monitor {
    Incremental(Incremental),
    Dogwood(Box<DogwoodMonitor>),
}

impl Monitor {
    pub fn new(clause: &Clause, schema: &Schema) -> Result<Self, ClauseError> {
        match Incremental::new(clause) {
            Some(incremental) => Ok(Self::Incremental(incremental)),
            None => Self::of_dogwood(clause, schema),
        }
    }

    pub fn of_dogwood(clause: &Clause, schema: &Schema) -> Result<Self, ClauseError> {
        DogwoodMonitor::new(clause, schema).map(|dogwood| Self::Dogwood(dogwood.into()))
    }

    pub fn record(&mut self, event: &Event) {
        match self {
            Self::Incremental(incremental) => incremental.record(event, false),
            Self::Dogwood(dogwood) => dogwood.record(event),
        }
    }

    /// Records an event that [`Self::withdraw`] can take out again.
    pub fn record_provisionally(&mut self, event: &Event) {
        match self {
            Self::Incremental(incremental) => incremental.record(event, true),
            Self::Dogwood(dogwood) => dogwood.record_provisionally(event),
        }
    }

    pub fn confirm(&mut self) {
        match self {
            Self::Incremental(incremental) => incremental.confirm(),
            Self::Dogwood(dogwood) => dogwood.confirm(),
        }
    }

    pub fn withdraw(&mut self) {
        match self {
            Self::Incremental(incremental) => incremental.withdraw(),
            Self::Dogwood(dogwood) => dogwood.withdraw(),
        }
    }

    /// Whether the clause holds at this event. If the clause needs it, it has just been recorded.
    pub fn verdict(&mut self, clause: &Clause, event: &Event) -> Result<bool, ClauseError> {
        match self {
            Self::Incremental(incremental) => Ok(incremental.verdict(event)),
            Self::Dogwood(dogwood) => dogwood.verdict(clause, event),
        }
    }

    /// Like [`Self::verdict`], for an event that has not happened. It withdraws all that is provisional.
    pub fn trial(&mut self, clause: &Clause, event: &Event) -> Result<bool, ClauseError> {
        if clause.needs(event) {
            self.record_provisionally(event);
        }
        let verdict = self.verdict(clause, event);
        self.withdraw();
        verdict
    }

    #[cfg(feature = "test-support")]
    pub fn state_bytes(&self) -> usize {
        match self {
            Self::Incremental(incremental) => incremental.state_bytes(),
            Self::Dogwood(dogwood) => dogwood.state_bytes(),
        }
    }
}
