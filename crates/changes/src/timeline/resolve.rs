//! Finds the content that the journals did not store.
//!
//! It goes from the last entry to the first, and so always knows the next state of each path: the one that a later entry
//! started from, or else the file as it is now. If that state has the stamp that an entry left, it has its content too.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use bulkhead_change_store::record::{Change, Stamp, State};

use super::entries::{Body, Completed, Entry};
use super::present::Present;
use crate::{Contents, Event, File, Node, Source, StepId};

/// A writer's file has its state noted twice a second. If a crash prevented that, any edit that came this much later,
/// in nanoseconds, is someone else's.
const MAX_UNNOTED_TIME: i128 = 10_000_000_000;

struct Resolver<'a> {
    present: &'a Present,
    contents: &'a mut Contents,
    next_states: HashMap<PathBuf, Node>,
    /// Newest first.
    events: Vec<Event>,
}

/// `entries` are in the order of time, and so is the result.
pub(super) fn events(
    entries: Vec<Entry>,
    present: &Present,
    contents: &mut Contents,
) -> Vec<Event> {
    let mut resolver =
        Resolver { present, contents, next_states: HashMap::new(), events: Vec::new() };
    for Entry { step, time, body } in entries.into_iter().rev() {
        match body {
            Body::Change(completed) => resolver.add_change(step, time, *completed),
            Body::Move { from, to, state } => resolver.add_move(step, time, from, to, state),
        }
    }
    resolver.events.reverse();
    resolver.events
}

impl Resolver<'_> {
    fn add_change(&mut self, step: StepId, time: u64, completed: Completed) {
        let Completed { change, ranges, settled, last_active } = completed;
        let Change { path, before, after: intended, is_in_place, other_names, .. } = change;
        let next = self.next_state(&path);
        let mut before = self.present.stored(before, &path);
        let intended = intended.map(|state| self.present.stored(state, &path));
        // The record was written, and then a crash kept its change from being made.
        if intended.as_ref().is_some_and(|it| !is_same(it, &next)) && is_same(&before, &next) {
            return;
        }
        let after = match intended.or(settled.map(|state| self.present.stored(state, &path))) {
            Some(after) => with_content_from(after, &next),
            None => left_by_a_crash(next, last_active),
        };
        if let Node::File(earlier) = &mut before {
            earlier.other_names = other_names.into_iter().map(|name| name.0).collect();
            if is_in_place && let Some(later) = after.file() {
                earlier.content = self.contents.earlier(&later.content, earlier.stamp.size, ranges);
            }
        }
        self.add(step, time, path.0, before, after, None);
    }

    fn add_move(&mut self, step: StepId, time: u64, from: PathBuf, to: PathBuf, state: State) {
        let mut moved = self.present.stored(state, &to);
        let next = self.next_state(&to);
        if !is_same(&moved, &next) && is_same(&moved, &self.next_state(&from)) {
            return;
        }
        if let (Node::LeftOut { .. }, Node::LeftOut { .. }) = (&moved, &next) {
            moved = next.clone();
        }
        let moved = with_content_from(moved, &next);
        self.add(step, time, to, Node::Absent, moved.clone(), Some(from.clone()));
        self.add(step, time, from, moved, Node::Absent, None);
    }

    fn add(
        &mut self,
        step: StepId,
        time: u64,
        path: PathBuf,
        before: Node,
        after: Node,
        moved_from: Option<PathBuf>,
    ) {
        self.next_states.insert(path.clone(), before.clone());
        self.events.push(Event { step, path, before, after, moved_from, is_undone: false, time });
    }

    fn next_state(&self, path: &Path) -> Node {
        self.next_states.get(path).cloned().unwrap_or_else(|| self.present.node(path))
    }
}

/// Whether two states are of the very same file, without reading it.
fn is_same(one: &Node, other: &Node) -> bool {
    match (one, other) {
        (Node::File(one), Node::File(other)) => one.stamp == other.stamp,
        (Node::LeftOut { .. }, other) => other.is_folder(),
        _ => one == other,
    }
}

fn with_content_from(mut node: Node, next: &Node) -> Node {
    if let (Node::File(file), Node::File(next)) = (&mut node, next)
        && file.stamp == next.stamp
    {
        file.other_names.clone_from(&next.other_names);
        if file.content.is_lost() {
            file.content = next.content.clone();
        }
    }
    node
}

/// The state after a change whose result was never noted.
fn left_by_a_crash(next: Node, last_active: u64) -> Node {
    match next {
        Node::File(file) if file.stamp.modified > i128::from(last_active) + MAX_UNNOTED_TIME => {
            let stamp = Stamp::default();
            let mut unknown = File { stamp, ..file };
            unknown.content.source = Source::Lost(stamp);
            Node::File(unknown)
        }
        next => next,
    }
}
