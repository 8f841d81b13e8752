//! The state of one temporal clause: running totals if its shape allows, else the library's rows.

use dogwood_language::Event;
use dogwood_language::cedar::Schema;

use super::library::Library;
use super::running::{Evidence, Running};
use crate::policy::Clause;

/// Events must come in the order of their times.
pub enum Monitor {
    Running(Running),
    Library(Box<Library>),
}

impl Monitor {
    pub fn new(clause: &Clause, schema: &Schema) -> Result<Self, String> {
        match Running::new(clause) {
            Some(running) => Ok(Self::Running(running)),
            None => Self::of_library(clause, schema),
        }
    }

    pub fn of_library(clause: &Clause, schema: &Schema) -> Result<Self, String> {
        Library::new(clause, schema).map(|library| Self::Library(library.into()))
    }

    pub fn record(&mut self, event: &Event) {
        match self {
            Self::Running(running) => running.record(event, false),
            Self::Library(library) => library.record(event),
        }
    }

    /// Records an event that [`Self::withdraw`] can take out again.
    pub fn record_provisionally(&mut self, event: &Event) {
        match self {
            Self::Running(running) => running.record(event, true),
            Self::Library(library) => library.record_provisionally(event),
        }
    }

    pub fn confirm(&mut self) {
        match self {
            Self::Running(running) => running.confirm(),
            Self::Library(library) => library.confirm(),
        }
    }

    pub fn withdraw(&mut self) {
        match self {
            Self::Running(running) => running.withdraw(),
            Self::Library(library) => library.withdraw(),
        }
    }

    /// Whether the clause holds at this event. If the clause needs it, it has just been recorded.
    pub fn verdict(&mut self, clause: &Clause, event: &Event) -> Result<bool, String> {
        match self {
            Self::Running(running) => Ok(running.verdict(event)),
            Self::Library(library) => library.verdict(clause, event),
        }
    }

    /// Like [`Self::verdict`], for an event that has not happened. It withdraws all that is provisional.
    pub fn trial(&mut self, clause: &Clause, event: &Event) -> Result<bool, String> {
        if clause.needs(event) {
            self.record_provisionally(event);
        }
        let verdict = self.verdict(clause, event);
        self.withdraw();
        verdict
    }

    /// `past` is what it has recorded, oldest first.
    pub fn evidence(&mut self, clause: &Clause, request: &Event, past: &[&Event]) -> Vec<Evidence> {
        match self {
            Self::Running(running) => running.evidence(request, past),
            Self::Library(_) => {
                let is_seen = |event: &&&Event| {
                    request.timestamp().saturating_sub(event.timestamp()) <= clause.reach()
                        && clause.names(event)
                };
                vec![Evidence::Sees(
                    past.iter().filter(is_seen).map(|event| (*event).clone()).collect(),
                )]
            }
        }
    }

    #[cfg(test)]
    pub fn state_bytes(&self) -> usize {
        match self {
            Self::Running(running) => running.state_bytes(),
            Self::Library(library) => library.state_bytes(),
        }
    }
}
