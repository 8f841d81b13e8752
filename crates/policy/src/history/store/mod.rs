//! History on disk: one redb file.
//!
//! It holds events, not an engine's state, so it outlives a change of engine or of policy. The events of one action
//! and kind are a stream. An event that a sticky rule has seen is also pinned, and stays until that rule is reset.

mod file;
mod upgrade;
mod write;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use dogwood_language::Event;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::clock::Reading;
use super::coverage::Coverage;
use super::state::Past;
use crate::policy::Policy;
use crate::{event, lock};
#[cfg(feature = "test-support")]
pub use file::FILE_NAME;
#[cfg(feature = "test-support")]
pub use write::SPARE_EVENTS;

const VERSION: u64 = 2;

const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
/// JSON documents: [`PROGRESS`] and [`COVERAGE`].
const NOTES: TableDefinition<&str, &[u8]> = TableDefinition::new("notes");
/// The events, by stream, time and number.
const EVENTS: TableDefinition<(&str, i64, u64), &[u8]> = TableDefinition::new("streams");
/// By a rule's id and an event's digest: the number and the text of the latest such event.
const PINS: TableDefinition<(&str, &[u8]), Pinned> = TableDefinition::new("pins");
/// The time and the rule of every reset.
const RESETS: TableDefinition<(i64, &str), ()> = TableDefinition::new("resets");
/// For each permitted request that has not ended, the response that it gets after a crash.
const OPEN: TableDefinition<u64, &[u8]> = TableDefinition::new("open");

const PROGRESS: &str = "progress";
const COVERAGE: &str = "coverage";

type Pinned = (u64, &'static [u8]);
type Failure = Box<dyn std::error::Error + Send + Sync>;

/// The length of each stream's window, in nanoseconds.
pub type Windows = BTreeMap<String, i64>;

pub enum Change {
    Append(u64, Event),
    /// A sticky rule's id, and an event with its number.
    Pin(String, u64, Event),
    Reset {
        rule: String,
        time: i64,
        /// The sticky rules in force. The pins of any other are left from a rename or a removal.
        in_force: Vec<String>,
    },
    /// Prunes every event that is due, however many there are.
    Prune,
    Open(u64, Event),
    Close(u64),
    Coverage(Coverage),
}

impl Change {
    pub fn reset(policy: &Policy, rule: &str, time: i64) -> Self {
        Self::Reset { rule: rule.into(), time, in_force: policy.sticky_rules() }
    }
}

/// What one commit writes.
pub struct Batch {
    pub changes: Vec<Change>,
    pub next: u64,
    pub clock: Reading,
    /// No event inside its stream's window is pruned. With `None`, no policy is in force and nothing is.
    pub windows: Option<Arc<Windows>>,
}

/// What a start needs besides the events.
#[derive(Default)]
pub struct Saved {
    pub next: u64,
    pub clock: Option<Reading>,
    /// `None` if the box has never run.
    pub coverage: Option<Coverage>,
    /// Each time and rule, oldest first.
    pub resets: Vec<(i64, String)>,
}

/// The counters that are written with every commit.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Progress {
    next: u64,
    clock: Option<Reading>,
    streams: BTreeMap<String, Stream>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Stream {
    events: u64,
    /// The time of the last event that was deleted.
    pruned_until: Option<i64>,
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("policy staging failed: cannot create the history {}: {cause}", path.display())]
    Create { path: PathBuf, cause: Failure },
    #[error(
        "policy staging failed: the history {} is missing, though this box has run before\n  \
         fix: restore the file, or remove the box's folder to start with no history",
        path.display()
    )]
    Missing { path: PathBuf },
    #[error(
        "policy staging failed: the history {} is damaged or unreadable: {cause}\n  \
         fix: restore the file, or remove the box's folder to start with no history",
        path.display()
    )]
    Unreadable { path: PathBuf, cause: Failure },
    #[error(
        "policy staging failed: the history {} has format {found}, and this release reads formats \
         up to {VERSION}\n  fix: run the release that wrote it",
        path.display()
    )]
    Version { path: PathBuf, found: u64 },
    #[error(
        "policy staging failed: the history {} cannot be brought to format {VERSION}, and is unchanged: \
         {cause}\n  fix: check that its disk has room",
        path.display()
    )]
    Upgrade { path: PathBuf, cause: Failure },
}

pub struct Store {
    database: Database,
    path: PathBuf,
    /// It is locked while the file is written, so that [`Store::snapshot`] copies a whole commit.
    folder: Option<File>,
    is_new: bool,
    /// The progress as it is on disk.
    progress: Mutex<Progress>,
}

impl Store {
    pub fn saved(&self) -> Result<Saved, StoreError> {
        let Progress { next, clock, .. } = lock(&self.progress).clone();
        self.read(|transaction| {
            let coverage = note(transaction, COVERAGE)?.or((!self.is_new).then(Coverage::default));
            let mut resets = Vec::new();
            for row in transaction.open_table(RESETS)?.iter()? {
                let (key, _) = row?;
                let (time, rule) = key.value();
                resets.push((time, rule.to_owned()));
            }
            Ok(Saved { next, clock, coverage, resets })
        })
    }

    /// The requests that have not ended, oldest first.
    pub fn left_open(&self) -> Result<Vec<(u64, Event)>, StoreError> {
        self.read(|transaction| {
            let mut open = Vec::new();
            for row in transaction.open_table(OPEN)?.iter()? {
                let (slot, response) = row?;
                open.push((slot.value(), event::decode(response.value())?));
            }
            Ok(open)
        })
    }

    fn read<T>(
        &self,
        read: impl FnOnce(&redb::ReadTransaction) -> Result<T, Failure>,
    ) -> Result<T, StoreError> {
        let transaction = self.database.begin_read().map_err(Failure::from);
        let result = transaction.and_then(|transaction| read(&transaction));
        result.map_err(|cause| StoreError::Unreadable { path: self.path.clone(), cause })
    }
}

impl Past for Store {
    fn replay(
        &self,
        windows: &Windows,
        now: i64,
        visit: &mut dyn FnMut(u64, Event),
    ) -> Result<(), StoreError> {
        /// Where an event is found. Only keys are sorted, so that a long history is never in memory at once.
        enum Place<'a> {
            Stream(&'a str, i64),
            Pin(String, Vec<u8>),
        }
        self.read(|transaction| {
            let events = transaction.open_table(EVENTS)?;
            let pins = transaction.open_table(PINS)?;
            let mut places = BTreeMap::new();
            for row in pins.iter()? {
                let (key, value) = row?;
                let (rule, digest) = key.value();
                places.insert(value.value().0, Place::Pin(rule.into(), digest.into()));
            }
            for (stream, window) in windows {
                let first = (stream.as_str(), now.saturating_sub(*window), 0);
                for row in events.range(first..=(stream.as_str(), i64::MAX, u64::MAX))? {
                    let (key, _) = row?;
                    let (_, time, number) = key.value();
                    places.insert(number, Place::Stream(stream, time));
                }
            }
            for (number, place) in places {
                let event = match place {
                    Place::Stream(stream, time) => {
                        events.get((stream, time, number))?.map(|it| event::decode(it.value()))
                    }
                    Place::Pin(rule, digest) => {
                        pins.get((&*rule, &*digest))?.map(|it| event::decode(it.value().1))
                    }
                };
                visit(number, event.ok_or("an event is lost")??);
            }
            Ok(())
        })
    }

    fn pruned_until(&self, stream: &str) -> i64 {
        let progress = lock(&self.progress);
        progress.streams.get(stream).and_then(|stream| stream.pruned_until).unwrap_or(i64::MIN)
    }
}

fn note<T: DeserializeOwned>(
    transaction: &redb::ReadTransaction,
    name: &str,
) -> Result<Option<T>, Failure> {
    let found = transaction.open_table(NOTES)?.get(name)?;
    Ok(found.map(|json| serde_json::from_slice(json.value())).transpose()?)
}

fn write_note(
    transaction: &redb::WriteTransaction,
    name: &str,
    note: &impl Serialize,
) -> Result<(), Failure> {
    transaction.open_table(NOTES)?.insert(name, &*serde_json::to_vec(note)?)?;
    Ok(())
}

/// Creates the tables that are missing, and marks the file as being of this format.
fn initialise(transaction: &redb::WriteTransaction) -> Result<(), Failure> {
    transaction.open_table(META)?.insert("version", VERSION)?;
    transaction.open_table(NOTES)?;
    transaction.open_table(EVENTS)?;
    transaction.open_table(PINS)?;
    transaction.open_table(RESETS)?;
    transaction.open_table(OPEN)?;
    Ok(())
}
