//! History on disk: one redb file.
//!
//! It holds events, not an engine's state, so it outlives a change of engine. Each clause is stored
//! with the number of the first event that it may see: that is all it takes for an unchanged clause
//! to keep its past and for a new one to start empty.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use dogwood_language::Event;
use redb::backends::FileBackend;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};

use super::event;

pub const FILE_NAME: &str = "history.redb";
const VERSION: u64 = 1;
const CACHE_BYTES: usize = 1 << 20;
/// A commit prunes this many more events than it adds, at most, so that it stays short.
const PRUNE_STEP: usize = 256;

const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
/// A clause's key, to the number of its first event.
const CLAUSES: TableDefinition<&str, u64> = TableDefinition::new("clauses");
const EVENTS: TableDefinition<Key, &[u8]> = TableDefinition::new("events");
/// For each permitted request that has not ended, the response that it gets after a crash.
const OPEN: TableDefinition<u64, &[u8]> = TableDefinition::new("open");

/// The last instant at which a clause can see the event, then the event's number.
pub type Key = (i64, u64);
type Failure = Box<dyn std::error::Error + Send + Sync>;

pub enum Change {
    Append(Key, Event),
    Forget(Key),
    /// Prunes every event that has expired, however many there are.
    ForgetExpired,
    Open(u64, Event),
    Close(u64),
    Clauses(BTreeMap<String, u64>),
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
        "policy staging failed: the history {} has format {found}, and this release reads format \
         {VERSION}\n  fix: run the release that wrote it",
        path.display()
    )]
    Version { path: PathBuf, found: u64 },
}

pub struct Store {
    database: Database,
    path: PathBuf,
}

impl Store {
    pub fn open(folder: &Path, must_exist: bool) -> Result<Self, StoreError> {
        let path = folder.join(FILE_NAME);
        let opened = match path.try_exists() {
            Ok(false) if must_exist => return Err(StoreError::Missing { path }),
            Ok(false) => match create(folder, &path) {
                Ok(database) => Ok(database),
                Err(cause) => return Err(StoreError::Create { path, cause }),
            },
            // Without the check, redb would serve a damaged page as it found it.
            _ => builder().set_check_integrity_on_open(true).open(&path),
        };
        match opened {
            Ok(database) => Self::checked(database, path),
            Err(cause) => Err(StoreError::Unreadable { path, cause: cause.into() }),
        }
    }

    #[cfg(test)]
    pub fn on(backend: impl redb::StorageBackend) -> Self {
        let database = builder().create_with_backend(backend).unwrap();
        initialise(&database).unwrap();
        Self { database, path: PathBuf::new() }
    }

    fn checked(database: Database, path: PathBuf) -> Result<Self, StoreError> {
        let store = Self { database, path };
        let found = store.read(|transaction| {
            let version = transaction.open_table(META)?.get("version")?;
            Ok(version.ok_or("it has no version")?.value())
        })?;
        if found == VERSION {
            Ok(store)
        } else {
            Err(StoreError::Version { path: store.path, found })
        }
    }

    pub fn clauses(&self) -> Result<BTreeMap<String, u64>, StoreError> {
        self.read(|transaction| {
            let rows = transaction.open_table(CLAUSES)?.range::<&str>(..)?;
            let row = |row: Result<(redb::AccessGuard<&str>, redb::AccessGuard<u64>), _>| {
                row.map(|(key, first)| (key.value().to_string(), first.value()))
            };
            Ok(rows.map(row).collect::<Result<_, _>>()?)
        })
    }

    #[cfg(test)]
    pub fn replay(&self, visit: impl FnMut(Key, Event)) -> Result<(), StoreError> {
        self.replay_at(i64::MIN, visit)
    }

    pub fn has_expired(&self, now: i64) -> Result<bool, StoreError> {
        self.read(|transaction| {
            Ok(transaction.open_table(EVENTS)?.first()?.is_some_and(|(key, _)| key.value().0 < now))
        })
    }

    /// Visits the events that have not expired by `now`, in the order in which they happened.
    pub fn replay_at(&self, now: i64, mut visit: impl FnMut(Key, Event)) -> Result<(), StoreError> {
        self.read(|transaction| {
            let events = transaction.open_table(EVENTS)?;
            let keys = events.range((now, 0)..)?.map(|row| row.map(|(key, _)| key.value()));
            let mut keys = keys.collect::<Result<Vec<_>, _>>()?;
            keys.sort_by_key(|&(_, number)| number);
            for key in keys {
                visit(key, event::decode(events.get(key)?.ok_or("an event is lost")?.value())?);
            }
            Ok(())
        })
    }

    /// The requests that the last run left open, oldest first.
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

    /// Applies all of the changes or none, with one sync, and prunes events that expired by `now`.
    pub fn commit(&self, changes: &[Change], now: i64) -> Result<(), Failure> {
        let transaction = self.database.begin_write()?;
        {
            let mut events = transaction.open_table(EVENTS)?;
            let mut open = transaction.open_table(OPEN)?;
            let mut most_pruned = PRUNE_STEP + changes.len();
            for change in changes {
                match change {
                    Change::Append(key, event) => {
                        drop(events.insert(key, &*event::encode(event)?)?)
                    }
                    Change::Forget(key) => drop(events.remove(key)?),
                    Change::ForgetExpired => most_pruned = usize::MAX,
                    Change::Open(slot, event) => drop(open.insert(slot, &*event::encode(event)?)?),
                    Change::Close(slot) => drop(open.remove(slot)?),
                    Change::Clauses(clauses) => {
                        let mut table = transaction.open_table(CLAUSES)?;
                        table.retain(|_, _| false)?;
                        for (key, first) in clauses {
                            table.insert(key.as_str(), first)?;
                        }
                    }
                }
            }
            let expired = events.extract_from_if(..(now, 0), |_, _| true)?;
            expired.take(most_pruned).try_for_each(|row| row.map(drop))?;
        }
        Ok(transaction.commit()?)
    }

    fn read<T>(
        &self,
        read: impl FnOnce(redb::ReadTransaction) -> Result<T, Failure>,
    ) -> Result<T, StoreError> {
        let result = self.database.begin_read().map_err(Failure::from).and_then(read);
        result.map_err(|cause| StoreError::Unreadable { path: self.path.clone(), cause })
    }
}

fn builder() -> redb::Builder {
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_BYTES);
    builder
}

/// The file gets its name only when it is whole, so a crash here does not look like damage.
fn create(folder: &Path, path: &Path) -> Result<Database, Failure> {
    let draft = path.with_extension("new");
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(true).mode(0o600);
    let database = builder().create_with_backend(FileBackend::new(options.open(&draft)?)?)?;
    initialise(&database)?;
    std::fs::rename(&draft, path)?;
    File::open(folder)?.sync_all()?;
    Ok(database)
}

fn initialise(database: &Database) -> Result<(), Failure> {
    let transaction = database.begin_write()?;
    transaction.open_table(META)?.insert("version", VERSION)?;
    transaction.open_table(CLAUSES)?;
    transaction.open_table(EVENTS)?;
    transaction.open_table(OPEN)?;
    Ok(transaction.commit()?)
}
