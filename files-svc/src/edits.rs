//! Gathers the host's events into one edit for each name.

use std::collections::HashMap;
use std::ffi::OsString;

use rustix::fs::inotify::ReadFlags;

/// The most names that wait to be replayed. The edits of further ones raise no event.
const MAX_NAMES: usize = 65_536;

/// A watched node, and a name in it. The name is empty for the node itself.
pub(crate) type Place = (u64, OsString);

/// All that has happened to one name.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Edit {
    /// Nothing had the name before.
    pub was_absent: bool,
    /// Whether it was a folder, if something was deleted or moved away.
    pub departure: Option<bool>,
    pub arrival: Option<Arrival>,
    pub is_modified: bool,
    pub has_new_attributes: bool,
    /// The node of a replaced file, if a lookup has already taken the name from it.
    pub replaced: Option<u64>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Arrival {
    Created,
    /// With its old place, if that is watched.
    Moved(Option<Place>),
}

#[derive(Default)]
pub(crate) struct Edits {
    /// Each has the count at its last event.
    by_place: HashMap<Place, (u64, Edit)>,
    count: u64,
    /// The cookie and the place of the last `IN_MOVED_FROM`.
    moving: Option<(u32, Place)>,
}

impl Edits {
    pub fn add_event(&mut self, place: Place, flags: ReadFlags, cookie: u32) {
        let has_left = flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM);
        let mut edit = Edit {
            was_absent: flags.contains(ReadFlags::CREATE),
            departure: has_left.then_some(flags.contains(ReadFlags::ISDIR)),
            arrival: flags.contains(ReadFlags::CREATE).then_some(Arrival::Created),
            is_modified: flags.contains(ReadFlags::MODIFY),
            has_new_attributes: flags.contains(ReadFlags::ATTRIB),
            replaced: None,
        };
        let mut source = None;
        if flags.contains(ReadFlags::MOVED_FROM) {
            self.moving = Some((cookie, place.clone()));
        } else if flags.contains(ReadFlags::MOVED_TO) {
            source = self.moving.take_if(|(own, _)| *own == cookie).map(|(_, place)| place);
            edit.arrival = Some(Arrival::Moved(source.clone()));
        }
        self.add(place, edit);
        // The old name comes after the new, since it needs an event of its own only if the move cannot be replayed.
        if let Some(source) = source {
            self.add(source, Edit::default());
        }
    }

    pub fn add(&mut self, place: Place, later: Edit) {
        self.count += 1;
        if let Some((count, edit)) = self.by_place.get_mut(&place) {
            *count = self.count;
            edit.departure = edit.departure.or(later.departure);
            edit.arrival = later.arrival.or(edit.arrival.take());
            edit.is_modified |= later.is_modified;
            edit.has_new_attributes |= later.has_new_attributes;
            edit.replaced = edit.replaced.or(later.replaced);
        } else if self.by_place.len() < MAX_NAMES {
            self.by_place.insert(place, (self.count, later));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.by_place.is_empty()
    }

    /// Empties it. The edits are in the order of their last events, so a deleted folder follows what was in it.
    pub fn take(&mut self) -> Vec<(Place, Edit)> {
        let mut edits = Vec::from_iter(std::mem::take(&mut self.by_place));
        edits.sort_unstable_by_key(|(_, (count, _))| *count);
        edits.into_iter().map(|(place, (_, edit))| (place, edit)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_editors_save_is_an_arrival_and_then_a_name_that_came_and_went() {
        let place = |name: &str| (2, OsString::from(name));
        let mut edits = Edits::default();
        edits.add_event(place("tmp"), ReadFlags::CREATE, 0);
        edits.add_event(place("tmp"), ReadFlags::MODIFY, 0);
        edits.add_event(place("tmp"), ReadFlags::MOVED_FROM, 7);
        edits.add_event(place("file"), ReadFlags::MOVED_TO, 7);
        let saved = Edit { arrival: Some(Arrival::Moved(Some(place("tmp")))), ..Edit::default() };
        let passing = Edit {
            was_absent: true,
            departure: Some(false),
            arrival: Some(Arrival::Created),
            is_modified: true,
            ..Edit::default()
        };
        assert_eq!(edits.take(), [(place("file"), saved), (place("tmp"), passing)]);
    }
}
