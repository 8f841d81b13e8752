//! Adds events up to one change for each path. A file that came and went has none.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use crate::{Contents, Event, Node, StepId};

#[derive(Debug, Clone)]
pub struct Change {
    pub path: PathBuf,
    /// Oldest first, and never empty. There are several if someone else changed the path in between.
    pub parts: Vec<Part>,
    /// The path that its file had before it was moved here.
    pub moved_from: Option<PathBuf>,
    /// That path is left empty and this one was, so the two changes are one rename.
    pub is_renamed: bool,
}

/// Events in a row, each of which started from the state that the one before had left.
#[derive(Debug, Clone)]
pub struct Part {
    pub before: Node,
    pub after: Node,
    pub steps: Vec<StepId>,
}

impl Change {
    pub fn before(&self) -> &Node {
        self.parts.first().map_or(&Node::Absent, |part| &part.before)
    }

    pub fn after(&self) -> &Node {
        self.parts.last().map_or(&Node::Absent, |part| &part.after)
    }

    pub fn steps(&self) -> Vec<StepId> {
        let mut steps: Vec<_> = self.parts.iter().flat_map(|part| part.steps.clone()).collect();
        steps.sort();
        steps.dedup();
        steps
    }

    /// Whether nothing but a folder was or is at its path.
    pub fn is_of_a_folder(&self) -> bool {
        let mut nodes = self.parts.iter().flat_map(|part| [&part.before, &part.after]);
        nodes.all(|node| node.is_folder() || node.is_absent())
    }
}

pub(crate) fn add_up<'a>(
    events: impl Iterator<Item = &'a Event>,
    contents: &Contents,
) -> Vec<Change> {
    let mut parts_by_path: BTreeMap<&Path, Vec<Part>> = BTreeMap::new();
    // For each path, where the file that is there now was at first.
    let mut origins: HashMap<&Path, &Path> = HashMap::new();
    for event in events {
        let parts = parts_by_path.entry(&event.path).or_default();
        if parts.is_empty() && !event.before.is_absent() {
            origins.insert(&event.path, &event.path);
        }
        if let Some(origin) = event.moved_from.as_deref().and_then(|from| origins.remove(from)) {
            origins.insert(&event.path, origin);
        }
        let goes_on = |last: &&mut Part| {
            last.after.mode() == event.before.mode()
                && contents.is_as_left(&event.before, &last.after)
        };
        match parts.last_mut().filter(goes_on) {
            Some(last) => last.extend(event),
            None => parts.push(Part {
                before: event.before.clone(),
                after: event.after.clone(),
                steps: vec![event.step],
            }),
        }
    }
    parts_by_path.retain(|_, parts| {
        parts.retain(|part| !contents.are_same(&part.before, &part.after));
        !parts.is_empty()
    });

    let is_gone = |path: &Path| {
        let last = parts_by_path.get(path).and_then(|parts| parts.last());
        last.is_some_and(|part| part.after.is_absent())
    };
    let change = |(path, parts): (&&Path, &Vec<Part>)| {
        let moved_from = origins.get(path).filter(|origin| *origin != path);
        let is_new = parts.first().is_some_and(|part| part.before.is_absent());
        Change {
            path: path.into(),
            parts: parts.clone(),
            moved_from: moved_from.map(PathBuf::from),
            is_renamed: is_new && !is_gone(path) && moved_from.is_some_and(|from| is_gone(from)),
        }
    };
    parts_by_path.iter().map(change).collect()
}

impl Part {
    fn extend(&mut self, event: &Event) {
        let mut after = event.after.clone();
        // A change of mode or time stores no content, so it keeps whatever is known from before it.
        if let (Node::File(known), Node::File(from), Node::File(to)) =
            (&self.after, &event.before, &mut after)
            && to.content.is_lost()
            && to.content == from.content
        {
            to.content = known.content.clone();
        }
        self.after = after;
        if !self.steps.contains(&event.step) {
            self.steps.push(event.step);
        }
    }
}
