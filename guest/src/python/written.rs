//! The files that Python has open for writing.
//!
//! bashkit keeps an open file in memory and writes all of it back by name, over whatever has been
//! done to that name since. So the prelude has it open a stand-in, and tells of each write. One that
//! extends the file is passed on at once. The stand-in is written back only if it has come to differ.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use bulkhead_proto::v1::file_call::Purpose;
use rustix::io::Errno;

use crate::files::{Caller, Opened};

/// Half of what a connection may hold. A file beyond these is opened for each write.
const HELD_FILES: usize = 32;
/// The prelude's flags, above the twelve bits of a mode.
const EMPTIES: u32 = 1 << 12;
const APPENDS: u32 = 1 << 13;
const LOADS: u32 = 1 << 14;

#[derive(Default)]
pub struct OpenForWriting {
    made: u32,
    open: BTreeMap<u32, Entry>,
}

struct Entry {
    /// Absent once the file has been removed or replaced.
    path: Option<PathBuf>,
    held: Option<Opened>,
    appends: bool,
    /// What the stand-in begins with, until bashkit has taken it.
    start: Vec<u8>,
    /// The stand-in's contents, as far as the file is known to have them.
    passed: Digest,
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

    fn begins(&self, bytes: &[u8]) -> bool {
        let start = bytes.get(..self.length);
        start.is_some_and(|start| Self::of(start).hasher.finish() == self.hasher.finish())
    }
}

impl OpenForWriting {
    /// This is where the write is decided. Gives the stand-in's number.
    pub fn open(&mut self, files: Caller<'_>, path: &Path, flags: u32) -> io::Result<u32> {
        let [empties, appends, loads] = [EMPTIES, APPENDS, LOADS].map(|flag| flags & flag != 0);
        let purpose = if empties { Purpose::Replace } else { Purpose::Append };
        let opened = files.open(path, purpose, flags & 0o7777)?;
        let start = if loads && !empties { files.read(path)? } else { Vec::new() };
        let path = files.quietly().find(path, true).map_or(path.to_owned(), |(path, _)| path);
        let has_room = self.open.values().filter(|it| it.held.is_some()).count() < HELD_FILES;
        let held = (has_room && !(empties && appends)).then_some(opened);
        let entry = Entry { path: Some(path), held, appends, passed: Digest::of(&start), start };
        self.made = self.made.wrapping_add(1);
        self.open.insert(self.made, entry);
        Ok(self.made)
    }

    pub fn close(&mut self, number: u32) {
        self.open.remove(&number);
    }

    fn entry(&mut self, number: u32) -> io::Result<&mut Entry> {
        self.open.get_mut(&number).ok_or(Errno::BADF.into())
    }

    pub fn start(&mut self, number: u32) -> io::Result<Vec<u8>> {
        Ok(std::mem::take(&mut self.entry(number)?.start))
    }

    pub fn path(&mut self, number: u32) -> io::Result<PathBuf> {
        self.entry(number)?.path.clone().ok_or(Errno::NOENT.into())
    }

    /// The stand-in has been given `bytes` at the offset `at`.
    pub fn add(
        &mut self,
        files: Caller<'_>,
        number: u32,
        at: usize,
        bytes: &[u8],
    ) -> io::Result<()> {
        let entry = self.entry(number)?;
        if at == entry.passed.length { entry.extend(files, bytes) } else { Ok(()) }
    }

    /// `all` is what the stand-in holds.
    pub fn settle(&mut self, files: Caller<'_>, number: u32, all: &[u8]) -> io::Result<()> {
        let entry = self.entry(number)?;
        let added = if entry.passed.begins(all) { all.get(entry.passed.length..) } else { None };
        match added {
            Some([]) => Ok(()),
            Some(rest) => entry.extend(files, rest),
            None => entry.replace(files, all).map(|()| entry.passed = Digest::of(all)),
        }
    }

    /// `truncate` for a file whose stand-in has only what was appended.
    pub fn cut(&mut self, files: Caller<'_>, number: u32, length: usize) -> io::Result<()> {
        let entry = self.entry(number)?;
        let path = if length > 0 { entry.path.as_ref() } else { None };
        let mut kept = path.map_or(Ok(Vec::new()), |path| files.read(path))?;
        if length > super::MEMORY_BYTES {
            return Err(Errno::FBIG.into());
        }
        kept.resize(length, 0);
        entry.replace(files, &kept)
    }

    /// `from` has been renamed, or removed if there is no `to`.
    pub fn moved(&mut self, files: Caller<'_>, from: &Path, to: Option<&Path>) {
        if self.open.is_empty() {
            return;
        }
        let plain = |path: &Path| {
            let folder = files.quietly().find(path.parent()?, true).ok()?.0;
            Some(folder.join(path.file_name()?))
        };
        let from = plain(from).unwrap_or(from.into());
        let to = to.map(|to| plain(to).unwrap_or(to.into()));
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
        self.passed.add(bytes);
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
