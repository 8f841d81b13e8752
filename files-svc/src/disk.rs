//! The real files. No path is ever resolved through a link.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, Stat, statat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::failure::Result;

/// Opens a folder only to look names up in it.
#[cfg(target_os = "linux")]
pub(crate) const SEARCH: OFlags = OFlags::PATH.union(OFlags::DIRECTORY);
#[cfg(target_os = "macos")]
pub(crate) const SEARCH: OFlags = OFlags::DIRECTORY;

/// Tells one file from all others that exist at the same time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub device: u64,
    pub inode: u64,
    /// An inode number can come back as another kind of file.
    pub format: u32,
}

/// The properties of a file that decide which accesses an operation needs.
#[derive(Debug, Clone, Copy)]
pub(crate) struct FileInfo {
    pub identity: Identity,
    /// The number of its hard links.
    pub link_count: u64,
}

impl FileInfo {
    #[allow(clippy::unnecessary_cast, reason = "the widths differ between systems")]
    pub fn of(stat: &Stat) -> Self {
        let format = (stat.st_mode & libc::S_IFMT) as u32;
        let identity = Identity { device: stat.st_dev as u64, inode: stat.st_ino, format };
        Self { identity, link_count: stat.st_nlink as u64 }
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.identity.format as _)
    }

    pub fn has_other_names(&self) -> bool {
        self.kind() == FileType::RegularFile && self.link_count > 1
    }
}

/// Does not follow a symbolic link in the last component.
pub(crate) fn stat(path: &Path) -> Result<Stat> {
    let (folder, name) = parent(path)?;
    Ok(stat_in(folder, name)?)
}

pub(crate) fn stat_in(folder: impl AsFd, name: &OsStr) -> rustix::io::Result<Stat> {
    statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)
}

/// The folder that holds a path, and the path's name in it.
pub(crate) fn parent(path: &Path) -> Result<(OwnedFd, &OsStr)> {
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    Ok((open(folder, SEARCH)?, name))
}

/// Opens a folder, and lists its entries.
pub(crate) fn children(path: &Path) -> Result<(OwnedFd, Vec<(OsString, FileType)>)> {
    let folder = open(path, OFlags::RDONLY | OFlags::DIRECTORY)?;
    let mut entries = Vec::new();
    for entry in Dir::new(folder.try_clone()?)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        let kind = match entry.file_type() {
            _ if name == "." || name == ".." => continue,
            FileType::Unknown => match stat_in(&folder, name) {
                Err(Errno::NOENT) => continue,
                stat => FileInfo::of(&stat?).kind(),
            },
            kind => kind,
        };
        entries.push((name.into(), kind));
    }
    Ok((folder, entries))
}

/// Where `path` is once `from` has been renamed to `to`.
pub(crate) fn moved(path: &Path, from: &Path, to: &Path) -> PathBuf {
    match path.strip_prefix(from) {
        Ok(rest) => to.components().chain(rest.components()).collect(),
        Err(_) => path.into(),
    }
}

/// A setuid program would lend the operator's rights to whoever runs it on the host.
pub(crate) fn safe_mode(mode: u32, is_folder: bool) -> Mode {
    Mode::from_raw_mode((mode & if is_folder { 0o3777 } else { 0o1777 }) as _)
}

#[cfg(target_os = "linux")]
pub(crate) fn set_folder_mode(path: &Path, mode: u32) -> Result<()> {
    let folder = open(path, SEARCH)?;
    let name = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&folder));
    Ok(rustix::fs::chmod(name, Mode::from_raw_mode(mode))?)
}

#[cfg(target_os = "macos")]
pub(crate) fn set_folder_mode(path: &Path, mode: u32) -> Result<()> {
    let (folder, name) = parent(path)?;
    let mode = Mode::from_raw_mode(mode as _);
    Ok(rustix::fs::chmodat(folder, name, mode, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Paths are built from canonical roots and single names, so with no link they stay in their root.
pub(crate) fn open(path: &Path, flags: OFlags) -> Result<OwnedFd> {
    match bulkhead_checkpoint::open_exact(path, flags | OFlags::CLOEXEC, Mode::empty()) {
        // A folder on the way was replaced from outside. The kernel then looks the path up afresh.
        Err(Errno::LOOP | Errno::NOTDIR) => Err(Errno::STALE.into()),
        other => Ok(other?),
    }
}
