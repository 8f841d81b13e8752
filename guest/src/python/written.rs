//! The files that Python has open for writing.
//!
//! bashkit keeps an open file in memory and writes all of it back by name, over whatever has been
//! done to that name since. So the prelude has bashkit open a stand-in, which is a virtual file,
//! and reports each write. A write that extends the file is passed on at once. The whole stand-in
//! is written back only if it has come to differ from the file.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use bulkhead_proto::v1::file_call::Purpose;
use rustix::io::Errno;

use crate::files::{Caller, Opened};

/// How many files stay open, which is half of a connection's limit. Any further file is opened for
/// each write.
const HELD_FILES: usize = 32;
/// The prelude's flags, above the twelve bits of a mode.
const EMPTIES: u32 = 1 << 12;
const APPENDS: u32 = 1 << 13;
const LOADS: u32 = 1 << 14;

#[derive(Default)]
pub struct OpenForWriting {
    last_number: u32,
    open: BTreeMap<u32, Entry>,
}

struct Entry {
    /// The real file. It is absent once that has been removed or replaced.
    path: Option<PathBuf>,
    held: Option<Opened>,
    appends: bool,
    /// What the stand-in begins with, until bashkit has taken it.
    initial_content: Vec<u8>,
    /// The part of the stand-in's content that the real file is known to have.
    synced: Digest,
}

#[derive(Default)]
struct Digest {
    length: usize,
    hasher: DefaultHasher,
}

impl Digest {
    fn of(bytes: &[u8]) -> Self {
        let mut digest = Self::default();
        digest.add(bytes);
        digest
    }

    fn add(&mut self, bytes: &[u8]) {
        self.length += bytes.len();
        self.hasher.write(bytes);
    }

    fn is_prefix_of(&self, bytes: &[u8]) -> bool {
        let start = bytes.get(..self.length);
        start.is_some_and(|start| Self::of(start).hasher.finish() == self.hasher.finish())
    }
}

impl OpenForWriting {
    /// Opens the real file, which is when the write is decided. Returns the stand-in's number.
    pub fn open(&mut self, files: Caller<'_>, path: &Path, flags: u32) -> io::Result<u32> {
        let empties = flags & EMPTIES != 0;
        let appends = flags & APPENDS != 0;
        let loads = flags & LOADS != 0;
        let purpose = if empties { Purpose::Replace } else { Purpose::Append };
        let opened = files.open(path, purpose, flags & 0o7777)?;
        let initial_content = if loads && !empties { files.read(path)? } else { Vec::new() };
        let path = files.quietly().find(path, true).map_or(path.to_owned(), |(path, _)| path);
        let has_room = self.open.values().filter(|it| it.held.is_some()).count() < HELD_FILES;
        let held = (has_room && !(empties && appends)).then_some(opened);
        let entry = Entry {
            path: Some(path),
            held,
            appends,
            synced: Digest::of(&initial_content),
            initial_content,
        };
        self.last_number = self.last_number.wrapping_add(1);
        self.open.insert(self.last_number, entry);
        Ok(self.last_number)
    }

    pub fn close(&mut self, number: u32) {
        self.open.remove(&number);
    }

    fn entry(&mut self, number: u32) -> io::Result<&mut Entry> {
        self.open.get_mut(&number).ok_or(Errno::BADF.into())
    }

    pub fn take_initial_content(&mut self, number: u32) -> io::Result<Vec<u8>> {
        Ok(std::mem::take(&mut self.entry(number)?.initial_content))
    }

    pub fn path(&mut self, number: u32) -> io::Result<PathBuf> {
        self.entry(number)?.path.clone().ok_or(Errno::NOENT.into())
    }

    /// Passes on a write of `bytes` at the offset `at`, if it extends the file. Any other waits for
    /// `sync`.
    pub fn add(
        &mut self,
        files: Caller<'_>,
        number: u32,
        at: usize,
        bytes: &[u8],
    ) -> io::Result<()> {
        let entry = self.entry(number)?;
        if at == entry.synced.length { entry.extend(files, bytes) } else { Ok(()) }
    }

    /// Brings the real file up to date with `all`, the stand-in's whole content.
    pub fn sync(&mut self, files: Caller<'_>, number: u32, all: &[u8]) -> io::Result<()> {
        let entry = self.entry(number)?;
        let added =
            if entry.synced.is_prefix_of(all) { all.get(entry.synced.length..) } else { None };
        match added {
            Some([]) => Ok(()),
            Some(rest) => entry.extend(files, rest),
            None => {
                entry.replace(files, all)?;
                entry.synced = Digest::of(all);
                Ok(())
            }
        }
    }

    /// Sets the length of a file whose stand-in holds only what was appended.
    pub fn truncate(&mut self, files: Caller<'_>, number: u32, length: usize) -> io::Result<()> {
        let entry = self.entry(number)?;
        let path = if length > 0 { entry.path.as_ref() } else { None };
        let mut kept = path.map_or(Ok(Vec::new()), |path| files.read(path))?;
        if length > super::MEMORY_BYTES {
            return Err(Errno::FBIG.into());
        }
        kept.resize(length, 0);
        entry.replace(files, &kept)
    }

    /// Updates the open files after `from` has been renamed, or removed if there is no `to`.
    pub fn moved(&mut self, files: Caller<'_>, from: &Path, to: Option<&Path>) {
        if self.open.is_empty() {
            return;
        }
        let resolved = |path: &Path| {
            let folder = files.quietly().find(path.parent()?, true).ok()?.0;
            Some(folder.join(path.file_name()?))
        };
        let from = resolved(from).unwrap_or(from.into());
        let to = to.map(|to| resolved(to).unwrap_or(to.into()));
        for entry in self.open.values_mut() {
            let Some(path) = &entry.path else { continue };
            entry.path = match path.strip_prefix(&from) {
                Ok(rest) => to.as_ref().map(|to| to.iter().chain(rest).collect()),
                Err(_) if Some(path) == to.as_ref() => None,
                Err(_) => continue,
            };
            // A move to another root is a copy.
            entry.held = None;
        }
    }
}

impl Entry {
    fn extend(&mut self, files: Caller<'_>, bytes: &[u8]) -> io::Result<()> {
        match (self.held.as_mut().filter(|file| !file.is_stale()), &self.path) {
            (Some(file), _) => file.write_all(bytes)?,
            (None, Some(path)) => files.open(path, Purpose::Append, 0o666)?.write_all(bytes)?,
            (None, None) => {}
        }
        self.synced.add(bytes);
        Ok(())
    }

    fn replace(&mut self, files: Caller<'_>, bytes: &[u8]) -> io::Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        let mut file = files.open(path, Purpose::Replace, 0o666)?;
        file.write_all(bytes)?;
        if self.held.is_some() && !self.appends {
            self.held = Some(file);
        }
        Ok(())
    }
}
