//! The events in a window that matched one pattern, and their totals for each key.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};

use super::key::Key;

/// A series whose capacity is no more than this is never shrunk.
const SMALL: usize = 64;

pub struct Series {
    /// The window's length in nanoseconds. An event of exactly this age is still inside.
    window: i64,
    /// Nothing counts or sums its marks, so a later one with the same key can replace an earlier.
    keeps_only_latest: bool,
    /// Oldest first.
    marks: VecDeque<Mark>,
    /// Has a key exactly while some mark does.
    groups: HashMap<Key, Group>,
    /// How many marks have each row.
    rows: HashMap<Key, usize>,
    /// How to undo each of the last marks, from the first that is provisional.
    journal: Vec<Undo>,
}

/// What is kept of an event.
pub struct Mark {
    pub time: i64,
    pub key: Key,
    /// Marks with the same row count as one. They also have the same key and amount.
    pub row: Option<Key>,
    pub amount: i64,
}

#[derive(Default)]
pub struct Group {
    count: i64,
    /// Exact, so that taking an amount out undoes putting it in.
    sum: i128,
    latest: u64,
}

struct Undo {
    number: u64,
    /// Its group's `latest` before it.
    previous: u64,
    is_provisional: bool,
}

impl Series {
    pub fn new(window: i64, keeps_only_latest: bool) -> Self {
        Self {
            window,
            keeps_only_latest,
            marks: VecDeque::new(),
            groups: HashMap::new(),
            rows: HashMap::new(),
            journal: Vec::new(),
        }
    }

    pub fn window(&self) -> i64 {
        self.window
    }

    pub fn group(&self, key: &Key) -> Option<&Group> {
        self.groups.get(key)
    }

    /// `number` is above that of every earlier event.
    pub fn record(&mut self, mark: Mark, number: u64, is_provisional: bool) {
        if is_provisional || !self.journal.is_empty() {
            let previous = self.push(mark, number);
            self.journal.push(Undo { number, previous, is_provisional });
        } else if self.keeps_only_latest
            && let Some(last) = self.marks.back_mut().filter(|last| last.key == mark.key)
            && let Some(group) = self.groups.get_mut(&mark.key)
        {
            (last.time, group.latest) = (mark.time, number);
        } else {
            self.push(mark, number);
        }
    }

    pub fn confirm(&mut self) {
        self.journal.clear();
    }

    /// Takes back every mark since the first provisional one, and records the final ones again.
    pub fn withdraw(&mut self) {
        let mut kept = Vec::new();
        while let Some(undo) = self.journal.pop() {
            let Some(mark) = self.marks.pop_back() else { continue };
            self.subtract(&mark);
            if let Some(group) = self.groups.get_mut(&mark.key) {
                group.latest = undo.previous;
            }
            if !undo.is_provisional {
                kept.push((mark, undo.number));
            }
        }
        kept.into_iter().rev().for_each(|(mark, number)| self.record(mark, number, false));
    }

    pub fn expire(&mut self, now: i64) {
        let window = self.window;
        let has_expired = |mark: &Mark| now.saturating_sub(mark.time) > window;
        // After a long pause there is nothing to subtract from.
        if self.marks.back().is_some_and(has_expired) {
            self.marks.clear();
            self.groups.clear();
            self.rows.clear();
        }
        while let Some(mark) = self.marks.pop_front_if(|mark| has_expired(mark)) {
            self.subtract(&mark);
        }
        // The memory of a burst is given back. Half of the room stays free, so this is rare.
        if self.marks.capacity() > SMALL.max(self.marks.len() * 4) {
            self.marks.shrink_to(self.marks.len() * 2);
            self.groups.shrink_to(self.groups.len() * 2);
            self.rows.shrink_to(self.rows.len() * 2);
        }
    }

    /// Returns the group's `latest` before it. The mark is given the maps' own copies of its keys.
    fn push(&mut self, mut mark: Mark, number: u64) -> u64 {
        let is_new = mark.row.as_mut().is_none_or(|row| {
            let entry = self.rows.entry(row.clone());
            *row = entry.key().clone();
            let marks = entry.or_default();
            *marks += 1;
            *marks == 1
        });
        let entry = self.groups.entry(mark.key);
        mark.key = entry.key().clone();
        let group = entry.or_default();
        if is_new {
            group.count += 1;
            group.sum += i128::from(mark.amount);
        }
        self.marks.push_back(mark);
        std::mem::replace(&mut group.latest, number)
    }

    fn subtract(&mut self, mark: &Mark) {
        if let Some(Entry::Occupied(mut marks)) = mark.row.clone().map(|row| self.rows.entry(row)) {
            *marks.get_mut() -= 1;
            if *marks.get() > 0 {
                return;
            }
            marks.remove();
        }
        if let Entry::Occupied(mut entry) = self.groups.entry(mark.key.clone()) {
            let group = entry.get_mut();
            group.count -= 1;
            group.sum -= i128::from(mark.amount);
            if group.count == 0 {
                entry.remove();
            }
        }
    }

    /// The memory in use, without the values in the keys.
    #[cfg(feature = "test-support")]
    pub fn state_bytes(&self) -> usize {
        self.marks.capacity() * size_of::<Mark>()
            + self.groups.capacity() * size_of::<(Key, Group)>()
            + self.rows.capacity() * size_of::<(Key, usize)>()
    }
}

impl Group {
    pub fn count(&self) -> i64 {
        self.count
    }

    /// As in Dogwood's engine, only the total saturates.
    pub fn sum(&self) -> i64 {
        self.sum.try_into().unwrap_or(if self.sum < 0 { i64::MIN } else { i64::MAX })
    }

    /// The number of its last event.
    pub fn latest(&self) -> u64 {
        self.latest
    }
}
