//! Looks at the real files. No path is resolved through a link.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bulkhead_proto::{open_exact, text};
use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use crate::record::{Stamp, State};

/// Opens a folder only to look names up in it.
#[cfg(target_os = "linux")]
const SEARCH: OFlags = OFlags::PATH.union(OFlags::DIRECTORY);
#[cfg(target_os = "macos")]
const SEARCH: OFlags = OFlags::DIRECTORY;

/// A device and an inode number.
pub type Identity = (u64, u64);

/// What is at a path now.
#[derive(Debug, Clone, PartialEq)]
pub struct Found {
    /// It has no content.
    pub state: State,
    pub identity: Identity,
    pub link_count: u64,
    /// When its inode last changed, in seconds since 1970. Unlike the stamp's time, no program can set this.
    pub changed: i64,
}

impl Found {
    const ABSENT: Self = Self { state: State::Absent, identity: (0, 0), link_count: 0, changed: 0 };

    /// A path that leads through a link is absent.
    pub fn at(path: &Path) -> io::Result<Self> {
        let look = || -> rustix::io::Result<Self> {
            let (folder, name) = parent(path)?;
            let stat = fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW)?;
            let mut found = Self::of(&stat);
            if FileType::from_raw_mode(stat.st_mode).is_symlink() {
                let target = fs::readlinkat(folder, name, Vec::new())?;
                found.state = State::Link { target: text::path(target.as_bytes()).into() };
            }
            Ok(found)
        };
        match look() {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(Self::ABSENT),
            other => Ok(other?),
        }
    }

    /// The descriptor must not be of a symbolic link.
    pub fn of_open(file: impl AsFd) -> io::Result<Self> {
        Ok(Self::of(&fs::fstat(file)?))
    }

    pub fn is_folder(&self) -> bool {
        matches!(self.state, State::Folder { .. })
    }

    #[allow(clippy::unnecessary_cast, reason = "the widths differ between systems")]
    fn of(stat: &Stat) -> Self {
        let mode = stat.st_mode as u32 & 0o7777;
        let modified = stat.st_mtime as i128 * 1_000_000_000 + stat.st_mtime_nsec as i128;
        let stamp = Stamp { inode: stat.st_ino, size: stat.st_size as u64, modified };
        let state = match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => State::File { mode, stamp, content: None },
            FileType::Directory => State::Folder { mode },
            _ => State::Special { mode: stat.st_mode as u32 },
        };
        let identity = (stat.st_dev as u64, stat.st_ino);
        Self { state, identity, link_count: stat.st_nlink as u64, changed: stat.st_ctime }
    }
}

/// The folder that holds a path, and the path's name in it.
pub fn parent(path: &Path) -> rustix::io::Result<(OwnedFd, &OsStr)> {
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    Ok((open(folder, SEARCH)?, name))
}

pub fn open(path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    open_exact(path, flags | OFlags::CLOEXEC, Mode::empty())
}

/// The paths in a folder, sorted.
pub fn children(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in Dir::new(open(folder, OFlags::RDONLY | OFlags::DIRECTORY)?)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name != "." && name != ".." {
            paths.push(folder.join(name));
        }
    }
    paths.sort();
    Ok(paths)
}

/// Opens a regular file for reading, unless the path now leads to another.
pub fn open_file(path: &Path, inode: u64) -> io::Result<File> {
    open_file_for(path, inode, OFlags::RDONLY)
}

/// An owner can delete a file whose mode keeps even the owner out. So such a mode is lifted for the open.
pub fn open_file_for(path: &Path, inode: u64, access: OFlags) -> io::Result<File> {
    // Without NONBLOCK, a pipe that has taken the file's place would hold the open up.
    let flags = access | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = match open(path, flags) {
        Err(Errno::ACCESS) => {
            let State::File { mode, .. } = Found::at(path)?.state else { return Err(replaced()) };
            set_mode(path, mode | 0o600).map_err(|_| Errno::ACCESS)?;
            let opened = open(path, flags);
            set_mode(path, mode)?;
            opened?
        }
        other => other?,
    };
    match Found::of_open(&file)?.state.stamp() {
        Some(stamp) if stamp.inode == inode => Ok(file.into()),
        _ => Err(replaced()),
    }
}

/// Fails for a symbolic link.
#[cfg(target_os = "linux")]
pub fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    let pinned = open(path, OFlags::PATH)?;
    let name = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&pinned));
    Ok(fs::chmod(name, Mode::from_raw_mode(mode))?)
}

/// For a symbolic link, it changes the link itself.
#[cfg(target_os = "macos")]
pub fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    let (folder, name) = parent(path)?;
    Ok(fs::chmodat(folder, name, Mode::from_raw_mode(mode as _), AtFlags::SYMLINK_NOFOLLOW)?)
}

fn replaced() -> io::Error {
    io::Error::other("it has just been replaced")
}
