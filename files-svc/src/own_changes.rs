//! Tells the view's own changes from outside edits. The host's events do not say who has caused them, and the kernel
//! has already raised events in the box for the former.

use std::collections::HashMap;

use rustix::fs::{FileType, Stat};

use crate::disk::{FileInfo, Identity};
use crate::edits::Place;

/// What is at a name. It leaves out whatever changes with no event for that name: the link count, the time of the last
/// change to the inode, and a folder's size and time.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct State {
    identity: Identity,
    mode: u32,
    content: Option<[i128; 3]>,
}

#[derive(Default)]
pub(crate) struct OwnChanges {
    by_place: HashMap<Place, Change>,
    /// How often the watcher has begun to read its events.
    round: u64,
}

#[derive(Default)]
struct Change {
    under_way: u32,
    /// What the last successful one has left, and in which round.
    left: Option<(Option<State>, u64)>,
}

impl State {
    pub fn of(stat: &Stat) -> Self {
        let info = FileInfo::of(stat);
        let content = [stat.st_size.into(), stat.st_mtime.into(), stat.st_mtime_nsec.into()];
        let content = (info.kind() != FileType::Directory).then_some(content);
        Self { identity: info.identity, mode: stat.st_mode, content }
    }
}

impl OwnChanges {
    pub fn begin(&mut self, place: Place) {
        self.by_place.entry(place).or_default().under_way += 1;
    }

    /// `left` is absent if the change has failed.
    pub fn end(&mut self, place: &Place, left: Option<Option<State>>) {
        let Some(change) = self.by_place.get_mut(place) else { return };
        change.under_way -= 1;
        change.left = left.map(|state| (state, self.round)).or(change.left);
        if change.under_way == 0 && change.left.is_none() {
            self.by_place.remove(place);
        }
    }

    /// Whether the view is changing the name, or it is as the view has left it.
    pub fn explains(&self, place: &Place, state: impl FnOnce() -> Option<State>) -> bool {
        self.by_place.get(place).is_some_and(|change| {
            change.under_way > 0 || change.left.is_some_and(|(left, _)| left == state())
        })
    }

    /// Called before the watcher reads all of its events. It forgets the changes whose events the last round has read.
    pub fn begin_round(&mut self) {
        let last = self.round;
        self.by_place.retain(|_, change| {
            change.under_way > 0 || change.left.is_some_and(|(_, round)| round == last)
        });
        self.round += 1;
    }
}
