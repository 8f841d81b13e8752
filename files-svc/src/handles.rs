//! Open files and folders. Using one was decided when it was opened.

use std::collections::HashMap;
use std::fs::File;
use std::io::{ErrorKind, IoSlice};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use rustix::io::{Errno, ReadWriteFlags, pwritev2};

use crate::disk::Entry;
use crate::failure::Result;
use crate::fresh::Fresh;

pub(crate) struct Handle {
    pub file: File,
    /// The caller that was permitted to write, if it is open for that.
    pub writer: Option<Arc<str>>,
    pub fresh: Option<Arc<Fresh>>,
    /// For a folder, what it held when it was last read from the start.
    pub listing: Mutex<Vec<Entry>>,
}

#[derive(Default)]
pub(crate) struct Handles {
    open: HashMap<u64, Arc<Handle>>,
    last_number: u64,
}

impl Handle {
    pub fn new(file: File, writer: Option<Arc<str>>, fresh: Option<Arc<Fresh>>) -> Arc<Self> {
        Arc::new(Self { file, writer, fresh, listing: Mutex::default() })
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
        Ok(Fresh::change(self.fresh.as_ref(), &self.file, || change(&self.file))?)
    }
}

impl Handles {
    pub fn add(&mut self, handle: Arc<Handle>) -> u64 {
        self.last_number += 1;
        self.open.insert(self.last_number, handle);
        self.last_number
    }

    pub fn get(&self, number: u64) -> Result<Arc<Handle>> {
        Ok(self.open.get(&number).cloned().ok_or(Errno::BADF)?)
    }

    pub fn remove(&mut self, number: u64) -> Option<Arc<Handle>> {
        self.open.remove(&number)
    }
}
