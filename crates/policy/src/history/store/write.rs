//! Commits changes, and prunes the events that no edit of the policy is likely to want.

use std::collections::HashSet;

use dogwood_language::Event;
use redb::{ReadableTable, Table};

use super::{
    Batch, COVERAGE, Change, EVENTS, Failure, OPEN, PINS, PROGRESS, Progress, RESETS, Store,
    StoreError, Stream, Windows, write_note,
};
use crate::policy::stream_of;
use crate::{event, lock};

/// An event is kept beyond its window, for a clause that is widened later, while it is among this
/// many latest of its stream.
pub const SPARE_EVENTS: u64 = 10_000;
/// A spare event is kept no longer than this, the longest window that a clause may have, in
/// nanoseconds.
const SPARE_TIME: i64 = 30 * 24 * 60 * 60 * 1_000_000_000;
/// A commit prunes this many more events than it adds, at most, so that it stays short.
const PRUNE_STEP: usize = 256;

type Key = (&'static str, i64, u64);
pub(super) type Events<'a> = Table<'a, Key, &'static [u8]>;

impl Store {
    /// Applies all of the changes or none, with one sync.
    pub fn commit(&self, batch: &Batch) -> Result<(), Failure> {
        self.folder.iter().try_for_each(std::fs::File::lock)?;
        let written = self.write(batch);
        self.folder.iter().try_for_each(std::fs::File::unlock)?;
        written
    }

    pub fn has_events_to_prune(&self, windows: &Windows, now: i64) -> Result<bool, StoreError> {
        self.read(|transaction| {
            let events = transaction.open_table(EVENTS)?;
            for (name, stream) in &lock(&self.progress).streams {
                if stream.next_to_prune(name, &events, windows, now)?.is_some() {
                    return Ok(true);
                }
            }
            Ok(false)
        })
    }

    fn write(&self, Batch { changes, next, clock, windows }: &Batch) -> Result<(), Failure> {
        let streams = lock(&self.progress).streams.clone();
        let mut progress = Progress { next: *next, clock: Some(clock.clone()), streams };
        let mut most_pruned = PRUNE_STEP + changes.len();
        let transaction = self.database.begin_write()?;
        {
            let mut events = transaction.open_table(EVENTS)?;
            let mut open = transaction.open_table(OPEN)?;
            let mut pins = transaction.open_table(PINS)?;
            for change in changes {
                match change {
                    Change::Append(number, event) => {
                        progress.append(&mut events, *number, event)?
                    }
                    Change::Pin(rule, number, event) => {
                        let digest = event::digest(event)?;
                        pins.insert(
                            (&**rule, digest.as_ref()),
                            (*number, &*event::encode(event)?),
                        )?;
                    }
                    Change::Reset { rule, time, in_force } => {
                        let own = pins.extract_if(|(owner, _), _| owner == rule)?;
                        let digests = own.map(|row| row.map(|(key, _)| key.value().1.to_vec()));
                        let digests = digests.collect::<Result<HashSet<_>, _>>()?;
                        // The same events go from under the rule's earlier names too.
                        pins.retain(|(owner, digest), _| {
                            in_force.iter().any(|it| it == owner) || !digests.contains(digest)
                        })?;
                        transaction.open_table(RESETS)?.insert((*time, &**rule), ())?;
                    }
                    Change::Prune => most_pruned = usize::MAX,
                    Change::Open(slot, event) => drop(open.insert(slot, &*event::encode(event)?)?),
                    Change::Close(slot) => drop(open.remove(slot)?),
                    Change::Coverage(coverage) => write_note(&transaction, COVERAGE, coverage)?,
                }
            }
            for (name, stream) in &mut progress.streams {
                while most_pruned > 0
                    && let Some(windows) = windows
                    && let Some((time, number)) =
                        stream.next_to_prune(name, &events, windows, clock.time)?
                {
                    events.remove((&**name, time, number))?;
                    stream.events = stream.events.saturating_sub(1);
                    stream.pruned_until = Some(time);
                    most_pruned -= 1;
                }
            }
        }
        write_note(&transaction, PROGRESS, &progress)?;
        transaction.commit()?;
        *lock(&self.progress) = progress;
        Ok(())
    }
}

impl Progress {
    pub(super) fn append(
        &mut self,
        events: &mut Events<'_>,
        number: u64,
        event: &Event,
    ) -> Result<(), Failure> {
        let stream = stream_of(event);
        events.insert((&*stream, event.timestamp(), number), &*event::encode(event)?)?;
        self.streams.entry(stream).or_default().events += 1;
        Ok(())
    }
}

impl Stream {
    /// The time and the number of the stream's oldest event, if that is due to be pruned.
    fn next_to_prune(
        &self,
        name: &str,
        events: &impl ReadableTable<Key, &'static [u8]>,
        windows: &Windows,
        now: i64,
    ) -> Result<Option<(i64, u64)>, Failure> {
        let spare = if self.events > SPARE_EVENTS { 0 } else { SPARE_TIME };
        let kept = windows.get(name).copied().unwrap_or_default().max(spare);
        let mut due = events.range((name, i64::MIN, 0)..(name, now.saturating_sub(kept), 0))?;
        let oldest = due.next().transpose()?;
        Ok(oldest.map(|(key, _)| (key.value().1, key.value().2)))
    }
}
