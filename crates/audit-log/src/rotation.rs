//! Opens and rotates a log file. The decision log and the logs of MCP servers both use this.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Opens a log for appending, and creates it if need be. Only its owner can read it.
pub fn open_log(path: &Path) -> io::Result<File> {
    File::options().read(true).append(true).create(true).mode(0o600).open(path)
}

/// Renames a full log to `rotated`, replacing any file there, and opens an empty log in its place.
pub fn rotate_log(path: &Path, rotated: &Path) -> io::Result<File> {
    fs::rename(path, rotated)?;
    open_log(path)
}
