//! Where things lie in the store.
//!
//! ```text
//! lock
//! pinned                  the paths that must not become links
//! restored                present until the files checkpoint has seen that `redo` has put substitutes back
//! files/<id>              the box's version of a file or a link
//! records/<id>            its `Substitute`
//! dropped/<undo>/…        the same two folders, for the changes that an undo has dropped
//! ```
//!
//! An id is the SHA-256 of the path. Content is written before the record that names it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use bulkhead_change_store::record::RawPath;
use bulkhead_change_store::{hash_of, journal};
use bulkhead_proto::text;
use serde::Serialize;

use crate::{Saving, Substitute, Version};

/// The store's place in the box directory.
const FOLDER: &str = "private/substitutes";
const FILES: &str = "files";
const RECORDS: &str = "records";
const DROPPED: &str = "dropped";
const PINNED: &str = "pinned";
const RESTORED: &str = "restored";

#[derive(Debug, Clone)]
pub struct Store {
    folder: PathBuf,
}

/// Held for every change of the store, and given up when it is dropped.
pub struct Lock(#[allow(dead_code, reason = "it is only kept open")] File);

impl Store {
    /// Touches nothing. The folder need not exist, and its path must lead through no link.
    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into() }
    }

    pub fn of_box(box_dir: &Path) -> Self {
        Self::at(box_dir.canonicalize().unwrap_or_else(|_| box_dir.into()).join(FOLDER))
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn create(&self) -> io::Result<()> {
        [FILES, RECORDS].iter().try_for_each(|name| {
            DirBuilder::new().recursive(true).mode(0o700).create(self.folder.join(name))
        })
    }

    /// Keeps other threads out too, since each call opens the file anew.
    pub fn lock(&self) -> io::Result<Lock> {
        let file = File::options().append(true).create(true).open(self.folder.join("lock"))?;
        file.lock().map(|()| Lock(file))
    }

    /// Where the box's version of a path is kept.
    pub fn file_of(&self, path: &Path) -> PathBuf {
        self.folder.join(FILES).join(id(path))
    }

    pub fn version_of(&self, substitute: &Substitute) -> io::Result<Version> {
        if substitute.is_deleted {
            return Ok(Version::Absent);
        }
        // Only a power cut leaves a record without its file, and that must not be taken for a deletion.
        match Version::read(&self.file_of(&substitute.path))?.0 {
            Version::Absent => Err(ErrorKind::NotFound.into()),
            version => Ok(version),
        }
    }

    /// The new file has another inode than the one that it replaces.
    pub fn put(&self, path: &Path, version: &Version) -> io::Result<()> {
        version.write(&self.file_of(path), Saving::OFF)
    }

    pub fn read(&self, path: &Path) -> io::Result<Option<Substitute>> {
        read_record(&self.record_of(path))
    }

    pub fn write(&self, substitute: &Substitute) -> io::Result<()> {
        self.replace(&self.record_of(&substitute.path), substitute)
    }

    pub fn remove(&self, path: &Path) -> io::Result<()> {
        [self.record_of(path), self.file_of(path)]
            .iter()
            .try_for_each(|file| if_there(fs::remove_file(file)))
    }

    /// Moves a substitute to another path or another store. Its file keeps its inode.
    pub fn transfer(&self, substitute: &Substitute, other: &Self, path: &Path) -> io::Result<()> {
        if_there(fs::remove_file(other.file_of(path)))?;
        if_there(fs::hard_link(self.file_of(&substitute.path), other.file_of(path)))?;
        other.write(&Substitute { path: path.into(), ..substitute.clone() })?;
        self.remove(&substitute.path)
    }

    /// Sorted by path.
    pub fn all(&self) -> io::Result<Vec<Substitute>> {
        let mut all: Vec<Substitute> = Vec::new();
        for record in entries(&self.folder.join(RECORDS))? {
            all.extend(read_record(&record)?);
        }
        all.sort_by(|one, other| one.path.0.cmp(&other.path.0));
        Ok(all)
    }

    pub fn pinned(&self) -> io::Result<Vec<RawPath>> {
        Ok(read_record(&self.folder.join(PINNED))?.unwrap_or_default())
    }

    pub fn set_pinned(&self, paths: &[RawPath]) -> io::Result<()> {
        self.replace(&self.folder.join(PINNED), &paths)
    }

    /// The store of what an undo has dropped.
    pub fn dropped_by(&self, undo: &str) -> Self {
        Self::at(self.folder.join(DROPPED).join(undo))
    }

    /// The names of the undos that have dropped anything, oldest first.
    pub fn undos(&self) -> io::Result<Vec<String>> {
        let folders = entries(&self.folder.join(DROPPED))?;
        let mut names: Vec<_> =
            folders.iter().filter_map(|it| it.file_name()).map(text::as_text).collect();
        names.sort();
        Ok(names)
    }

    pub fn note_restored(&self) -> io::Result<()> {
        File::create(self.folder.join(RESTORED)).map(drop)
    }

    /// Whether another process has added substitutes since the last call.
    pub fn take_restored(&self) -> bool {
        fs::remove_file(self.folder.join(RESTORED)).is_ok()
    }

    fn record_of(&self, path: &Path) -> PathBuf {
        self.folder.join(RECORDS).join(id(path))
    }

    fn replace(&self, path: &Path, record: &impl Serialize) -> io::Result<()> {
        let staged = self.folder.join("staged");
        fs::write(&staged, journal::whole_file(record)?)?;
        fs::rename(staged, path)
    }
}

fn id(path: &Path) -> String {
    text::hex(hash_of(path.as_os_str().as_encoded_bytes()))
}

fn read_record<T: serde::de::DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let describe =
        |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", path.display()));
    Ok(journal::read(path).map_err(describe)?.pop().map(|(_, record)| record))
}

fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}

fn if_there(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
