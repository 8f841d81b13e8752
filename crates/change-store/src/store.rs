//! Where things lie in a store.
//!
//! ```text
//! lock
//! dropped                the name of the last run that was dropped
//! objects/<hash>         large content
//! runs/<name>/journal    what the run changed
//! runs/<name>/snapshot   every file at the run's start, where changes cannot be seen as they are made
//! runs/<name>/pack       small content, end to end
//! runs/<name>/index      where each piece of the pack lies
//! ```
//!
//! The names of runs sort by their start. A run may need content that another has stored.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use bulkhead_proto::text;

use crate::record::Hash;

pub const JOURNAL: &str = "journal";
pub const SNAPSHOT: &str = "snapshot";
pub(crate) const DROPPED: &str = "dropped";
pub(crate) const PACK: &str = "pack";
pub(crate) const INDEX: &str = "index";

#[derive(Debug, Clone)]
pub struct Store {
    folder: PathBuf,
}

impl Store {
    /// Touches nothing. The folder need not exist.
    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into() }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The names of the runs that have stored anything, oldest first.
    pub fn runs(&self) -> io::Result<Vec<String>> {
        let folders = entries(&self.folder.join("runs"))?;
        let mut names: Vec<_> =
            folders.iter().filter_map(|path| path.file_name()).map(text::as_text).collect();
        names.sort();
        Ok(names)
    }

    /// The store has nothing of this run or of any before it. It is empty if no run has been dropped.
    pub fn last_dropped(&self) -> String {
        fs::read_to_string(self.folder.join(DROPPED)).unwrap_or_default()
    }

    pub fn run_folder(&self, run: &str) -> PathBuf {
        self.folder.join("runs").join(run)
    }

    /// The file that is locked to drop runs or to undo one. Dropping it gives up the lock.
    pub fn lock_file(&self) -> io::Result<File> {
        make_folder(&self.folder)?;
        open_private(&self.folder.join("lock"))
    }

    /// The size of all its files.
    pub fn size(&self) -> io::Result<u64> {
        let mut bytes = size_of_files(&self.objects_folder())?;
        for run in self.runs()? {
            bytes += size_of_files(&self.run_folder(&run))?;
        }
        Ok(bytes)
    }

    pub(crate) fn objects_folder(&self) -> PathBuf {
        self.folder.join("objects")
    }

    pub(crate) fn object(&self, hash: &Hash) -> PathBuf {
        self.objects_folder().join(text::hex(hash))
    }
}

pub(crate) fn make_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub(crate) fn open_private(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}

/// A missing folder has none.
pub(crate) fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}

pub(crate) fn size_of_files(folder: &Path) -> io::Result<u64> {
    Ok(entries(folder)?.iter().filter_map(|path| Some(path.metadata().ok()?.len())).sum())
}
