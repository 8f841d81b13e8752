//! A log of records, in memory that outlives this process. It stays readable at whatever point its writer is killed.
//!
//! The memory holds the offset of the first frame, and from there frames up to its end. A frame is a
//! length and some records, and counts only if it is whole.

mod record;
#[cfg(test)]
pub(crate) mod test_memory;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

pub(crate) use record::{Opening, Record};

/// The size of an offset or a length.
const WORD: usize = size_of::<u64>();
/// Where frames start unless they are being moved.
const FRONT: u64 = WORD as u64;
/// A buffer that a snapshot or a large rename has grown beyond this is given back.
const KEPT_CAPACITY: usize = 64 << 10;

/// Where the journal is kept: a file that the launcher holds or, in tests, one that can be cut short.
pub(crate) trait Memory: Send {
    fn read(&self) -> io::Result<Vec<u8>>;
    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    fn resize(&self, length: u64) -> io::Result<()>;
}

pub(crate) struct Journal {
    memory: Box<dyn Memory>,
    start: u64,
    end: u64,
    /// Whether the memory is known to agree with `start` and `end`.
    is_in_sync: bool,
    unsaved: Frame,
    saved_records: usize,
}

/// Records that are written together, after a word for their length.
pub(crate) struct Frame {
    bytes: Vec<u8>,
    records: usize,
}

impl Memory for File {
    fn read(&self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.metadata()?.len().try_into().map_err(io::Error::other)?];
        self.read_exact_at(&mut bytes, 0)?;
        Ok(bytes)
    }

    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn resize(&self, length: u64) -> io::Result<()> {
        self.set_len(length)
    }
}

impl Journal {
    /// Gives `replay` each record that was saved, in order.
    pub fn open(memory: Box<dyn Memory>, mut replay: impl FnMut(Record<'_>)) -> io::Result<Self> {
        let bytes = memory.read()?;
        // An offset beyond the end was left by a move to the front that lacked only its last step.
        let offset = bytes.first_chunk().map(|word| u64::from_le_bytes(*word));
        let start = offset.filter(|at| (FRONT..=bytes.len() as u64).contains(at)).unwrap_or(FRONT);
        let mut end = start;
        let mut saved_records = 0;
        while let Some(mut frame) = bytes.get(end as usize..).and_then(whole_frame) {
            end += (WORD + frame.len()) as u64;
            while !frame.is_empty() {
                let damaged = || io::Error::other("the view's journal is damaged");
                replay(Record::decode(&mut frame).ok_or_else(damaged)?);
                saved_records += 1;
            }
        }
        Ok(Self { memory, start, end, is_in_sync: false, unsaved: Frame::new(), saved_records })
    }

    /// Costs no system call. The record is saved with the next frame.
    pub fn note(&mut self, record: Record<'_>) {
        self.unsaved.push(record);
    }

    pub fn records(&self) -> usize {
        self.saved_records + self.unsaved.records
    }

    pub fn unsaved_records(&self) -> usize {
        self.unsaved.records
    }

    /// Saves the noted records in one write. If it fails, they wait for the next.
    pub fn save(&mut self) -> io::Result<()> {
        if self.unsaved.records == 0 {
            return Ok(());
        }
        self.sync_bounds()?;
        self.is_in_sync = false;
        self.memory.write(self.unsaved.seal(), self.end)?;
        self.is_in_sync = true;
        self.end += self.unsaved.bytes.len() as u64;
        self.saved_records += self.unsaved.records;
        self.unsaved.clear();
        Ok(())
    }

    /// Replaces every record, saved or not. The snapshot must start with [`Record::Reset`], because
    /// for a moment it follows the records that it replaces.
    pub fn replace(&mut self, mut snapshot: Frame) -> io::Result<()> {
        let start = self.end;
        let records = snapshot.records;
        let bytes = snapshot.seal();
        self.sync_bounds()?;
        self.is_in_sync = false;
        self.memory.write(bytes, start)?;
        self.start = start;
        self.end = start + bytes.len() as u64;
        self.saved_records = records;
        self.unsaved.clear();
        self.sync_bounds()?;

        let end = FRONT + bytes.len() as u64;
        if end < start {
            self.memory.write(bytes, FRONT)?;
            self.start = FRONT;
            self.end = end;
            self.is_in_sync = false;
        }
        self.sync_bounds()
    }

    /// Cuts off what follows the last frame, then points at the first. `open` relies on that order.
    fn sync_bounds(&mut self) -> io::Result<()> {
        if !self.is_in_sync {
            self.memory.resize(self.end)?;
            self.memory.write(&self.start.to_le_bytes(), 0)?;
            self.is_in_sync = true;
        }
        Ok(())
    }
}

impl Frame {
    pub fn new() -> Self {
        Self { bytes: vec![0; WORD], records: 0 }
    }

    pub fn push(&mut self, record: Record<'_>) {
        record.encode(&mut self.bytes);
        self.records += 1;
    }

    /// For a record that is part of the one before, and is not counted.
    pub fn add_detail(&mut self, record: Record<'_>) {
        record.encode(&mut self.bytes);
    }

    /// Fills in the length, and returns the bytes to write.
    fn seal(&mut self) -> &[u8] {
        if let Some((length, records)) = self.bytes.split_first_chunk_mut() {
            *length = (records.len() as u64).to_le_bytes();
        }
        &self.bytes
    }

    fn clear(&mut self) {
        self.bytes.truncate(WORD);
        self.bytes.shrink_to(KEPT_CAPACITY);
        self.records = 0;
    }
}

fn whole_frame(bytes: &[u8]) -> Option<&[u8]> {
    let (length, rest) = bytes.split_first_chunk()?;
    rest.get(..u64::from_le_bytes(*length).try_into().ok()?)
}
