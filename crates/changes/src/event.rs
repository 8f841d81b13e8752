//! The single things that a step has done.

use std::path::PathBuf;

use crate::Node;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct StepId {
    /// The run's place in `Timeline::runs`.
    pub run: usize,
    pub number: u32,
}

/// One change of one path. A move is an event on the old path, and then one on the new.
#[derive(Debug, Clone)]
pub struct Event {
    pub step: StepId,
    pub path: PathBuf,
    pub before: Node,
    pub after: Node,
    pub moved_from: Option<PathBuf>,
    pub is_undone: bool,
    pub(crate) time: u64,
}

/// A step has changed something in a folder that is not saved.
#[derive(Debug, Clone)]
pub struct LeftOut {
    pub step: StepId,
    pub folder: PathBuf,
    pub is_undone: bool,
    pub(crate) time: u64,
}
