//! Finds the path of a process's current folder, also where it is too long for the kernel to give.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirEntryExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// The most bytes that are found by listing folders.
const MAX_LISTED_BYTES: usize = 16 << 10;

/// Goes up from the folder that `link` leads to, as the C library's `getcwd` does, until the kernel can name one.
pub(super) fn path_behind(link: &Path) -> io::Result<PathBuf> {
    let mut below: Vec<OsString> = Vec::new();
    let mut bytes = 0;
    let mut link = link.to_path_buf();
    let mut _held: File;
    loop {
        match link.read_link() {
            Err(error)
                if error.kind() == ErrorKind::InvalidFilename && bytes < MAX_LISTED_BYTES => {}
            top => {
                return top.map(|top| below.iter().rev().fold(top, |path, name| path.join(name)));
            }
        }
        let inode = link.metadata()?.ino();
        let parent = File::options().read(true).custom_flags(libc::O_PATH).open(link.join(".."))?;
        link = format!("/proc/self/fd/{}", parent.as_raw_fd()).into();
        _held = parent;
        let is_it = |entry: &fs::DirEntry| {
            entry.ino() == inode && entry.file_type().is_ok_and(|kind| kind.is_dir())
        };
        let name =
            link.read_dir()?.flatten().find(is_it).ok_or(ErrorKind::InvalidFilename)?.file_name();
        bytes += name.len() + 1;
        below.push(name);
    }
}
