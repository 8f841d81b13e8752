//! Creates, opens and copies the history's file.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use redb::backends::{FileBackend, InMemoryBackend};
use redb::{Database, StorageBackend};

use super::{Failure, META, PROGRESS, Store, StoreError, VERSION, initialise, note, upgrade};
use crate::lock;

pub const FILE_NAME: &str = "history.redb";
const CACHE_BYTES: usize = 1 << 20;

impl Store {
    /// Opens or creates the file. If the box `has_run`, a missing file is an error, since history
    /// was lost.
    pub fn open(folder: &Path, has_run: bool) -> Result<Self, StoreError> {
        Self::open_with(&checking_builder(), folder, has_run)
    }

    /// Opens a file that [`Self::open`] has checked earlier in this run.
    pub(in crate::history) fn reopen(path: &Path) -> Result<Self, StoreError> {
        Self::open_with(&builder(), path.parent().unwrap_or(path), true)
    }

    /// Returns the file's path, the next event's number and the time of the last commit.
    pub(in crate::history) fn close(self) -> (PathBuf, u64, i64) {
        let Self { database, path, folder, progress, .. } = self;
        // Closing writes too. Without the lock, a copy that is made meanwhile may be refused as damaged.
        let _ = folder.as_ref().map(File::lock);
        drop(database);
        let progress = lock(&progress);
        (path, progress.next, progress.clock.as_ref().map_or(0, |clock| clock.time))
    }

    fn open_with(
        builder: &redb::Builder,
        folder: &Path,
        has_run: bool,
    ) -> Result<Self, StoreError> {
        let path = folder.join(FILE_NAME);
        let is_new = matches!(path.try_exists(), Ok(false));
        if is_new && has_run {
            return Err(StoreError::Missing { path });
        }
        let failed = |cause: Failure| {
            let path = path.clone();
            if is_new {
                StoreError::Create { path, cause }
            } else {
                StoreError::Unreadable { path, cause }
            }
        };
        let folder = File::open(folder).map_err(|cause| failed(cause.into()))?;
        folder.lock().map_err(|cause| failed(cause.into()))?;
        let database = if is_new {
            create(&folder, &path)
        } else {
            builder.open(&path).map_err(Failure::from)
        };
        let store = Self::checked(database.map_err(failed)?, path.clone(), is_new)?;
        folder.unlock().map_err(|cause| failed(cause.into()))?;
        Ok(Self { folder: Some(folder), ..store })
    }

    /// Copies the last commit into memory, whether or not the box is running. `None` if it has never run.
    pub fn snapshot(folder: &Path) -> Result<Option<Self>, StoreError> {
        let path = folder.join(FILE_NAME);
        let copy = || -> io::Result<InMemoryBackend> {
            let guard = File::open(folder)?;
            guard.lock_shared()?;
            let bytes = std::fs::read(&path)?;
            drop(guard);
            let backend = InMemoryBackend::new();
            backend.set_len(bytes.len() as u64)?;
            backend.write(0, &bytes)?;
            Ok(backend)
        };
        let database = match copy() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(error) => Err(error.into()),
            Ok(backend) => checking_builder().create_with_backend(backend).map_err(Failure::from),
        };
        match database {
            Ok(database) => Self::checked(database, path, false).map(Some),
            Err(cause) => Err(StoreError::Unreadable { path, cause }),
        }
    }

    #[cfg(feature = "test-support")]
    #[expect(clippy::unwrap_used, reason = "only tests call this")]
    pub fn on(backend: impl StorageBackend) -> Self {
        let is_new = backend.len().unwrap() == 0;
        let database = builder().create_with_backend(backend).unwrap();
        if is_new {
            let transaction = database.begin_write().unwrap();
            initialise(&transaction).unwrap();
            transaction.commit().unwrap();
        }
        Self::checked(database, PathBuf::new(), is_new).unwrap()
    }

    fn checked(database: Database, path: PathBuf, is_new: bool) -> Result<Self, StoreError> {
        let store = Self { database, path, folder: None, is_new, progress: Mutex::default() };
        let found = store.read(|transaction| {
            let version = transaction.open_table(META)?.get("version")?;
            Ok(version.ok_or("it has no version")?.value())
        })?;
        match found {
            VERSION => {}
            1 => upgrade::from_version_1(&store.database)
                .map_err(|cause| StoreError::Upgrade { path: store.path.clone(), cause })?,
            _ => return Err(StoreError::Version { path: store.path, found }),
        }
        let progress = store.read(|transaction| note(transaction, PROGRESS))?;
        Ok(Self { progress: Mutex::new(progress.unwrap_or_default()), ..store })
    }
}

fn builder() -> redb::Builder {
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_BYTES);
    builder
}

/// Without the check, redb would serve a damaged page as it found it.
fn checking_builder() -> redb::Builder {
    let mut builder = builder();
    builder.set_check_integrity_on_open(true);
    builder
}

/// The file gets its name only when it is whole, so a crash here does not look like damage.
fn create(folder: &File, path: &Path) -> Result<Database, Failure> {
    let draft = path.with_extension("new");
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(true).mode(0o600);
    let database = builder().create_with_backend(FileBackend::new(options.open(&draft)?)?)?;
    let transaction = database.begin_write()?;
    initialise(&transaction)?;
    transaction.commit()?;
    std::fs::rename(&draft, path)?;
    folder.sync_all()?;
    Ok(database)
}
