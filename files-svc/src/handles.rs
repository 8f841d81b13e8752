//! Open files and folders. Using one was decided when it was opened.

use std::collections::HashMap;
use std::fs::File;
use std::io::{ErrorKind, IoSlice};
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};

use bulkhead_change_store::Actor;
use rustix::fs::OFlags;
use rustix::io::{Errno, ReadWriteFlags, pwritev2};

use crate::failure::Result;
use crate::journal::{Opening, Record};
use crate::lock;
use crate::lock_table::LockKind;
use crate::newly_created::NewlyCreated;
use crate::pinned_file::Entry;

pub(crate) struct Handle {
    pub number: u64,
    pub file: Arc<File>,
    /// The caller that was permitted to write, if it is open for that.
    pub writer: Option<Arc<str>>,
    pub newly_created: Option<Arc<NewlyCreated>>,
    /// Who opened it for writing, if changes are saved.
    pub actor: OnceLock<Actor>,
    pub has_written: AtomicBool,
    /// Its file is a substitute for the host's.
    pub is_of_a_substitute: AtomicBool,
    /// For a folder, held while its position is in use. It has the whole listing if that differs from the host's.
    pub listing: Mutex<Option<Vec<Entry>>>,
    /// One of its descriptors has been closed.
    pub was_flushed: AtomicBool,
    /// The `flock` that it holds on the real file. `None` means unknown, as after a restart.
    pub flock: Mutex<Option<LockKind>>,
    opening: Mutex<Opening>,
}

#[derive(Default)]
pub(crate) struct Handles {
    open: HashMap<u64, Arc<Handle>>,
}

impl Handle {
    pub fn new(
        number: u64,
        file: File,
        opening: Opening,
        writer: Option<Arc<str>>,
        newly_created: Option<Arc<NewlyCreated>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            number,
            file: Arc::new(file),
            writer,
            newly_created,
            actor: OnceLock::new(),
            has_written: false.into(),
            is_of_a_substitute: false.into(),
            listing: Mutex::default(),
            was_flushed: false.into(),
            flock: Mutex::default(),
            opening: Mutex::new(opening),
        })
    }

    pub fn opening(&self) -> Opening {
        *lock(&self.opening)
    }

    pub fn record(&self) -> Record<'_> {
        Record::Opened {
            handle: self.number,
            opening: self.opening(),
            writer: self.writer.as_deref(),
        }
    }

    pub fn can_write(&self) -> bool {
        self.opening().access != OFlags::RDONLY.bits()
    }

    /// Prevents the file from being reopened by path after a restart. Returns whether that changed anything.
    pub fn forget_birth(&self) -> bool {
        lock(&self.opening).birth.take().is_some()
    }

    /// Whether the owner of a file with this mode could open it as this handle has it.
    pub fn is_allowed_by(&self, mode: u32) -> bool {
        let needed = match OFlags::from_bits_retain(self.opening().access) {
            OFlags::RDONLY => libc::S_IRUSR,
            OFlags::WRONLY => libc::S_IWUSR,
            _ => libc::S_IRUSR | libc::S_IWUSR,
        };
        mode & needed == needed
    }

    /// Stops short only at the end of the file, which is what the kernel takes a short read for.
    pub fn read(&self, offset: u64, size: u32) -> Result<Vec<u8>> {
        let mut data = vec![0; size as usize];
        let mut filled = 0;
        while let Some(rest) = data.get_mut(filled..).filter(|rest| !rest.is_empty()) {
            match self.file.read_at(rest, offset.saturating_add(filled as u64)) {
                Ok(0) => break,
                Ok(read) => filled += read,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
        data.truncate(filled);
        Ok(data)
    }

    /// An append goes to the real end, which a writer outside the box may have moved.
    pub fn write(&self, offset: u64, data: &[u8], append: bool) -> Result<usize> {
        let flags = if append { ReadWriteFlags::APPEND } else { ReadWriteFlags::empty() };
        self.change(|file| pwritev2(file, &[IoSlice::new(data)], offset, flags))
    }

    pub fn change<T>(&self, change: impl FnOnce(&File) -> rustix::io::Result<T>) -> Result<T> {
        Ok(NewlyCreated::change(self.newly_created.as_ref(), &self.file, || change(&self.file))?)
    }
}

impl Handles {
    pub fn add(&mut self, handle: Arc<Handle>) {
        self.open.insert(handle.number, handle);
    }

    /// An unknown handle was lost in a restart, and gives ESTALE.
    pub fn get(&self, number: u64) -> Result<Arc<Handle>> {
        Ok(self.open.get(&number).cloned().ok_or(Errno::STALE)?)
    }

    /// The node of each open file and folder.
    pub fn nodes(&self) -> Vec<u64> {
        self.open.values().map(|handle| handle.opening().node).collect()
    }

    pub fn has_a_writer(&self) -> bool {
        self.open.values().any(|handle| handle.writer.is_some())
    }

    pub fn remove(&mut self, number: u64) -> Option<Arc<Handle>> {
        self.open.remove(&number)
    }
}
