//! The real files. No path is ever resolved through a link, and a file that was decided on is then
//! used through its descriptor, so a swap in between changes nothing.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, RawDir, ResolveFlags, SeekFrom, openat2, seek, statat,
};
use rustix::io::Errno;

use crate::failure::Result;

/// The coarsest timestamps in use. Two edits this close together may leave the same stamp.
const TIMESTAMP_GRAIN: Duration = Duration::from_secs(2);
/// About as much as the kernel asks for at a time.
const LISTING_BYTES: usize = 4096;

/// A file, held but not opened for reading or writing.
pub(crate) struct Found {
    pub file: File,
    pub metadata: Metadata,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Identity {
    pub device: u64,
    pub inode: u64,
    /// An inode number can come back as another kind of file.
    pub format: u32,
}

/// Changes whenever a file's content or attributes do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stamp {
    size: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

pub(crate) struct Entry {
    pub name: OsString,
    pub kind: FileType,
    pub inode: u64,
    /// The offset of the entry after it.
    pub next: u64,
}

impl Found {
    /// A link in the last place is itself what is found.
    pub fn at(path: &Path) -> Result<Self> {
        Self::of(open(path, OFlags::PATH | OFlags::NOFOLLOW)?.into())
    }

    pub fn if_present(path: &Path) -> Result<Option<Self>> {
        match Self::at(path) {
            Err(crate::failure::Failure::Os(Errno::NOENT)) => Ok(None),
            other => other.map(Some),
        }
    }

    pub fn of(file: File) -> Result<Self> {
        Ok(Self { metadata: file.metadata()?, file })
    }

    pub fn identity(&self) -> Identity {
        Identity::of(&self.metadata)
    }

    /// A path that leads to this very file, for the calls that take no descriptor of its kind.
    pub fn handle_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.file.as_raw_fd()).into()
    }

    pub fn open(&self, flags: OFlags) -> Result<File> {
        Ok(rustix::fs::open(self.handle_path(), flags | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    pub fn has_other_names(&self) -> bool {
        self.metadata.is_file() && self.metadata.nlink() > 1
    }
}

impl Identity {
    pub fn of(metadata: &Metadata) -> Self {
        let format = metadata.mode() & libc::S_IFMT;
        Self { device: metadata.dev(), inode: metadata.ino(), format }
    }
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            size: metadata.size(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    /// Whether the next edit is sure to give another stamp.
    pub fn is_settled(self) -> bool {
        let changed = UNIX_EPOCH + Duration::from_secs(self.changed.0.try_into().unwrap_or(0));
        SystemTime::now().duration_since(changed).is_ok_and(|age| age > TIMESTAMP_GRAIN)
    }
}

/// The folder that holds a path, and the path's name in it.
pub(crate) fn parent(path: &Path) -> Result<(OwnedFd, &OsStr)> {
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    Ok((open(folder, OFlags::PATH | OFlags::DIRECTORY)?, name))
}

/// Gives `visit` each entry of an open folder from `offset` on, `.` and `..` included, until it
/// returns true. Offsets are the filesystem's own, so they hold for another open of the folder too.
pub(crate) fn list(
    folder: impl AsFd,
    offset: u64,
    mut visit: impl FnMut(Entry) -> bool,
) -> Result<()> {
    seek(&folder, SeekFrom::Start(offset))?;
    let mut buffer = [MaybeUninit::uninit(); LISTING_BYTES];
    let mut entries = RawDir::new(&folder, &mut buffer);
    while let Some(entry) = entries.next() {
        let entry = match entry {
            // The folder has been deleted.
            Err(Errno::NOENT) => break,
            other => other?,
        };
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        let kind = match entry.file_type() {
            FileType::Unknown => match statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW) {
                Ok(stat) => FileType::from_raw_mode(stat.st_mode),
                Err(Errno::NOENT) => continue,
                Err(errno) => return Err(errno.into()),
            },
            kind => kind,
        };
        let (inode, next) = (entry.ino(), entry.next_entry_cookie());
        if visit(Entry { name: name.into(), kind, inode, next }) {
            break;
        }
    }
    Ok(())
}

/// A folder, opened, and what lies in it.
pub(crate) fn children(path: &Path) -> Result<(OwnedFd, Vec<Entry>)> {
    let folder = open(path, OFlags::RDONLY | OFlags::DIRECTORY)?;
    let mut entries = Vec::new();
    list(&folder, 0, |entry| {
        entries.extend((entry.name != "." && entry.name != "..").then_some(entry));
        false
    })?;
    Ok((folder, entries))
}

/// When a file was made, if its filesystem says.
pub(crate) fn birth(metadata: &Metadata) -> Option<u64> {
    let since = metadata.created().ok()?.duration_since(UNIX_EPOCH).ok()?;
    since.as_nanos().try_into().ok().filter(|birth| *birth != 0)
}

/// Paths are built from canonical roots and single names, so with no link they stay in their root.
fn open(path: &Path, flags: OFlags) -> Result<OwnedFd> {
    match openat2(CWD, path, flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
        // A folder on the way was replaced from outside. The kernel then looks the path up afresh.
        Err(Errno::LOOP | Errno::NOTDIR) => Err(Errno::STALE.into()),
        other => Ok(other?),
    }
}
