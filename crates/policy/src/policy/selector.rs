//! A set of events that a clause needs, in a form that can be stored and compared with another policy's.

use std::collections::BTreeSet;

use dogwood_language::Event;
use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Selector {
    /// The events' action and kind.
    pub stream: String,
    /// Each field that must have a fixed value, with that value as JSON.
    pub literals: BTreeSet<(String, String)>,
    /// The fields that are read, of those that an event has only if the policy or the config asked for them.
    pub details: BTreeSet<String>,
}

impl Selector {
    pub fn whole(stream: String) -> Self {
        Self { stream, literals: BTreeSet::new(), details: BTreeSet::new() }
    }

    /// Whether keeping these events keeps all that `other` needs.
    pub fn covers(&self, other: &Self) -> bool {
        self.stream == other.stream
            && self.literals.is_subset(&other.literals)
            && self.details.is_superset(&other.details)
    }
}

/// The name of a stream. It is part of the history's stored format.
pub fn stream(action_type: &str, action: &str, kind: &str) -> String {
    format!("{action_type} {kind} {action}")
}

pub fn stream_of(event: &Event) -> String {
    stream(&event.namespace().join("::"), event.action(), event.kind())
}
