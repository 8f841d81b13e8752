//! Opens and rotates log files. The decision log, the journal and the logs of MCP servers use this.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// How much room a series of files has on disk.
#[derive(Debug, Clone, Copy)]
pub struct Rotation {
    /// A file this large gets no further write.
    pub file_bytes: u64,
    /// The most that the files before the current one may take together.
    pub kept_bytes: u64,
}

/// A series of files whose names differ only in a number.
#[derive(Debug, Clone, Copy)]
pub struct NumberedFiles {
    pub prefix: &'static str,
    pub digits: usize,
    pub suffix: &'static str,
}

impl Rotation {
    /// Those of the full files that no longer fit. Both lists start with the oldest.
    pub fn expired<'a>(&self, files: &'a [(u64, PathBuf)]) -> io::Result<&'a [(u64, PathBuf)]> {
        let mut expired = files;
        let mut bytes = 0;
        while let Some(((_, newest), older)) = expired.split_last() {
            bytes += newest.metadata()?.len();
            if bytes > self.kept_bytes {
                break;
            }
            expired = older;
        }
        Ok(expired)
    }
}

impl NumberedFiles {
    pub fn path(&self, folder: &Path, number: u64) -> PathBuf {
        let Self { prefix, digits, suffix } = *self;
        folder.join(format!("{prefix}{number:0digits$}{suffix}"))
    }

    /// Returns the files with their numbers, oldest first.
    pub fn list(&self, folder: &Path) -> io::Result<Vec<(u64, PathBuf)>> {
        let mut found = Vec::new();
        for entry in folder.read_dir()? {
            let path = entry?.path();
            if let Some(number) = self.number_of(&path) {
                found.push((number, path));
            }
        }
        found.sort();
        Ok(found)
    }

    fn number_of(&self, path: &Path) -> Option<u64> {
        let name = path.file_name()?.to_str()?;
        name.strip_prefix(self.prefix)?.strip_suffix(self.suffix)?.parse().ok()
    }
}

/// Opens a log for appending, and creates it if need be. Only its owner can read it.
pub fn open_log(path: &Path) -> io::Result<File> {
    File::options().read(true).append(true).create(true).mode(0o600).open(path)
}

/// Renames a full log to `rotated`, replacing any file there, and opens an empty log in its place.
pub fn rotate_log(path: &Path, rotated: &Path) -> io::Result<File> {
    fs::rename(path, rotated)?;
    open_log(path)
}
