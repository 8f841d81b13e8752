//! Writes one run's records and content, and keeps the store within its size.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::eviction::Eviction;
use crate::journal::{self, Journal};
use crate::objects::{self, INDEX_ENTRY_BYTES, Pack};
use crate::record::{Hash, Record, Stamp};
use crate::store::{self, Store};
use crate::{SaveError, disk};

/// Larger content gets a file of its own.
const MAX_PACKED_BYTES: u64 = 128 << 10;
/// Equal content is looked for among this many pieces of the newest runs, which bounds the memory that it takes.
const MAX_KNOWN: usize = 1_000_000;
/// Beyond this many runs, the oldest quarter are dropped.
const MAX_RUNS: usize = 1000;
/// How long a save that needs room waits for an undo to finish.
const LOCK_TIMEOUT: Duration = Duration::from_secs(3);
const LOCK_RETRY: Duration = Duration::from_millis(20);
/// Large content has this name in the run's folder until its hash is known.
const INCOMING: &str = "incoming";

pub struct Saver {
    store: Store,
    run: String,
    journal: Journal,
    pack: Pack,
    /// The content in the packs.
    packed: HashSet<Hash>,
    /// Content that has been saved for a record which is not written yet, and so must survive an eviction.
    unrecorded: Vec<Hash>,
    /// `None` for no limit.
    max_bytes: Option<u64>,
    store_bytes: u64,
    /// What this run needs. Dropping other runs cannot free it.
    own_bytes: u64,
    /// The large content that is counted in `own_bytes`.
    own_objects: HashSet<Hash>,
    /// The new files and folders that have yet to be synced.
    unsynced: Vec<PathBuf>,
    has_written: bool,
}

impl Saver {
    /// Opens a file of records in the run's folder, and returns those that it has already.
    pub fn open(
        store: Store,
        run: &str,
        file_name: &str,
        max_bytes: Option<u64>,
    ) -> Result<(Self, Vec<(u64, Record)>), SaveError> {
        let folder = store.run_folder(run);
        store::make_folder(&folder)?;
        store::make_folder(&store.objects_folder())?;
        let (journal, records) = Journal::open(&folder.join(file_name))?;
        let mut saver = Self {
            run: run.into(),
            journal,
            pack: Pack::open(&folder)?,
            packed: HashSet::new(),
            unrecorded: Vec::new(),
            max_bytes,
            store_bytes: 0,
            own_bytes: store::size_of_files(&folder)?,
            own_objects: HashSet::new(),
            unsynced: folder.ancestors().take(3).map(PathBuf::from).collect(),
            has_written: false,
            store,
        };
        saver.survey()?;
        for hash in records.iter().flat_map(|(_, record): &(u64, Record)| record.hashes()) {
            saver.claim_object(&hash);
        }
        if let Some(max_bytes) = max_bytes
            && saver.store.runs()?.len() > MAX_RUNS
        {
            saver.drop_older_runs(max_bytes)?;
        }
        Ok((saver, records))
    }

    /// Writes all of the records or none, and returns the offset of the first.
    pub fn append(&mut self, records: &[Record]) -> Result<u64, SaveError> {
        let bytes = journal::encode(records)?;
        self.reserve(bytes.len() as u64)?;
        let offset = self.journal.append(&bytes)?;
        self.unrecorded.clear();
        Ok(offset)
    }

    /// Takes back the records from this offset on, because their change has failed.
    pub fn take_back(&mut self, offset: u64) {
        // If they stay, they describe a change that never happened, as they may after a crash too.
        let _ = self.journal.cut(offset);
    }

    /// Stores the content of the file at `path`, which must still be the file that has this stamp's inode.
    pub fn save_file(&mut self, path: &Path, stamp: Stamp) -> Result<Hash, SaveError> {
        if stamp.size == 0 {
            return Ok(objects::hash_of(&[]));
        }
        let file = disk::open_file(path, stamp.inode).map_err(unreadable(path))?;
        self.save_open_file(path, &file, stamp.size)
    }

    pub(crate) fn save_open_file(
        &mut self,
        path: &Path,
        file: &File,
        size: u64,
    ) -> Result<Hash, SaveError> {
        if size <= MAX_PACKED_BYTES {
            return self.save_range(path, file, 0, size);
        }
        // The copy below is hashed in any case, so this is worth its time only if it can spare a refusal or an eviction.
        if self.max_bytes.is_some_and(|max| size <= max && self.store_bytes + size > max) {
            let hash = objects::hash_of_file(file, size).map_err(unreadable(path))?;
            if self.keep(hash, size) {
                return Ok(hash);
            }
        }
        self.reserve(size)?;
        let incoming = self.store.run_folder(&self.run).join(INCOMING);
        // A process that was killed may have left one.
        let _ = fs::remove_file(&incoming);
        // The original can change meanwhile, so it is the copy that is hashed.
        let copied = objects::copy_to(file, size, &incoming).and_then(|()| File::open(&incoming));
        let hashed = copied.and_then(|copy| objects::hash_of_file(&copy, size));
        match hashed {
            Ok(hash) if !self.has_object(&hash, size) => {
                let object = self.store.object(&hash);
                fs::rename(&incoming, &object)?;
                self.unsynced.extend([object, self.store.objects_folder()]);
                self.own_objects.insert(hash);
            }
            _ => {
                let _ = fs::remove_file(&incoming);
                self.release(size);
            }
        }
        let hash = hashed?;
        self.claim_object(&hash);
        self.unrecorded.push(hash);
        Ok(hash)
    }

    pub(crate) fn save_range(
        &mut self,
        path: &Path,
        file: &File,
        offset: u64,
        length: u64,
    ) -> Result<Hash, SaveError> {
        let mut bytes = vec![0; length as usize];
        file.read_exact_at(&mut bytes, offset).map_err(unreadable(path))?;
        let hash = objects::hash_of(&bytes);
        self.unrecorded.push(hash);
        if !self.packed.contains(&hash) {
            self.reserve(length + INDEX_ENTRY_BYTES as u64)?;
            self.pack.add(&hash, &bytes)?;
            self.packed.insert(hash);
        }
        Ok(hash)
    }

    /// Whether this content is stored. If so, it counts as this run's, and stays until the next record is written.
    pub fn keep(&mut self, hash: Hash, size: u64) -> bool {
        if self.packed.contains(&hash) {
            self.own_bytes += size;
        } else if self.has_object(&hash, size) {
            self.claim_object(&hash);
        } else {
            return false;
        }
        self.unrecorded.push(hash);
        true
    }

    pub(crate) fn check_could_fit(&self, bytes: u64) -> Result<(), SaveError> {
        if self.max_bytes.is_some_and(|max| bytes > max) { Err(SaveError::Full) } else { Ok(()) }
    }

    /// Whether this much can be spent on content that a change could do without. Such content gets half of the store,
    /// so that it never causes a refusal by itself.
    pub fn can_spare(&self, bytes: u64) -> bool {
        self.max_bytes.is_none_or(|max| self.own_bytes.saturating_add(bytes) <= max / 2)
    }

    /// Returns a call that makes all that has been written so far durable. It needs no access to the saver.
    pub fn syncer(&mut self) -> impl FnOnce() -> io::Result<()> + use<> {
        let mut paths = std::mem::take(&mut self.unsynced);
        let mut files = vec![self.pack.data.clone(), self.pack.index.clone(), self.journal.file()];
        if !std::mem::take(&mut self.has_written) {
            files.clear();
        }
        move || {
            paths.sort();
            paths.dedup();
            // An object may have been dropped since.
            paths.iter().flat_map(File::open).try_for_each(|file| file.sync_all())?;
            files.iter().try_for_each(|file| file.sync_data())
        }
    }

    /// Drops the oldest runs, until those that are left fit in `bytes` or none is older than this one.
    pub fn drop_older_runs(&mut self, bytes: u64) -> Result<(), SaveError> {
        let _lock = self.lock()?;
        let most_runs = MAX_RUNS * 3 / 4;
        let store = self.store.clone();
        let eviction = Eviction::plan(&store, &self.run, &self.unrecorded, bytes, most_runs)?;
        eviction.move_needed_content(&mut self.pack)?;
        self.has_written = true;
        self.syncer()()?;
        let removed = eviction.remove();
        self.survey()?;
        Ok(removed?)
    }

    /// Counts bytes that are about to be written, and first makes room for them.
    fn reserve(&mut self, bytes: u64) -> Result<(), SaveError> {
        if let Some(max) = self.max_bytes
            && self.store_bytes.saturating_add(bytes) > max
        {
            // No run is dropped for what would not fit even then.
            if self.own_bytes.saturating_add(bytes) > max {
                return Err(SaveError::Full);
            }
            // A quarter is freed beyond the need, since finding what can go means reading every journal.
            self.drop_older_runs((max - max / 4).saturating_sub(bytes))?;
            if self.store_bytes.saturating_add(bytes) > max {
                return Err(SaveError::Full);
            }
        }
        self.store_bytes += bytes;
        self.own_bytes += bytes;
        self.has_written = true;
        Ok(())
    }

    /// A power cut can leave an object with its name and without its content.
    fn has_object(&self, hash: &Hash, size: u64) -> bool {
        self.store.object(hash).metadata().is_ok_and(|object| object.len() == size)
    }

    fn claim_object(&mut self, hash: &Hash) {
        if !self.packed.contains(hash) && self.own_objects.insert(*hash) {
            self.own_bytes += self.store.object(hash).metadata().map_or(0, |object| object.len());
        }
    }

    fn release(&mut self, bytes: u64) {
        self.store_bytes = self.store_bytes.saturating_sub(bytes);
        self.own_bytes = self.own_bytes.saturating_sub(bytes);
    }

    /// Learns the store's size and what its packs hold.
    fn survey(&mut self) -> io::Result<()> {
        self.packed.clear();
        for run in self.store.runs()?.iter().rev() {
            if self.packed.len() < MAX_KNOWN {
                let index = objects::read_index(&self.store.run_folder(run))?;
                self.packed.extend(index.into_iter().map(|(hash, _)| hash));
            }
        }
        self.store_bytes = self.store.size()?;
        Ok(())
    }

    fn lock(&self) -> Result<File, SaveError> {
        let file = self.store.lock_file()?;
        let deadline = Instant::now() + LOCK_TIMEOUT;
        while file.try_lock().is_err() {
            if Instant::now() > deadline {
                return Err(SaveError::Busy);
            }
            std::thread::sleep(LOCK_RETRY);
        }
        Ok(file)
    }
}

pub(crate) fn unreadable(path: &Path) -> impl Fn(io::Error) -> SaveError {
    move |cause| SaveError::Unreadable { path: path.into(), cause }
}
