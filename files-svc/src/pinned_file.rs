//! A real file, pinned by a descriptor. Once a call is decided, its effect goes through that descriptor, so replacing
//! the path in between cannot redirect it.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, RawDir, SeekFrom, Stat, seek, statat};
use rustix::io::Errno;
use rustix::path::DecInt;

use crate::disk::{FileInfo, Identity, open};
use crate::failure::Result;

/// The coarsest timestamps in use. Two edits this close together may leave the same stamp.
const TIMESTAMP_GRAIN: Duration = Duration::from_secs(2);
/// The same where times have fractions of a second. The kernel's clock for them ticks at least every 10 ms.
const FINE_TIMESTAMP_GRAIN: Duration = Duration::from_millis(100);
/// About as much as the kernel asks for at a time.
const LISTING_BYTES: usize = 4096;

/// A file, held but not opened for reading or writing.
pub(crate) struct PinnedFile {
    pub file: File,
    pub metadata: Metadata,
}

/// Changes whenever a file's content or attributes do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stamp {
    size: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

#[derive(Clone)]
pub(crate) struct Entry {
    pub name: OsString,
    pub kind: FileType,
    pub inode: u64,
    /// The offset of the entry after it.
    pub next: u64,
}

impl PinnedFile {
    /// Does not follow a symbolic link in the last component.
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
        static DESCRIPTORS: LazyLock<rustix::io::Result<OwnedFd>> = LazyLock::new(|| {
            rustix::fs::open("/proc/self/fd", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
        });
        let folder = DESCRIPTORS.as_ref().map_err(|errno| *errno)?;
        Ok(rustix::fs::openat(
            folder,
            DecInt::from_fd(&self.file),
            flags | OFlags::CLOEXEC,
            Mode::empty(),
        )?
        .into())
    }

    pub fn info(&self) -> FileInfo {
        FileInfo { identity: self.identity(), link_count: self.metadata.nlink() }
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

    #[allow(clippy::unnecessary_cast, reason = "the widths differ between systems")]
    pub fn of_stat(stat: &Stat) -> Self {
        Self {
            size: stat.st_size as u64,
            modified: (stat.st_mtime as i64, stat.st_mtime_nsec as i64),
            changed: (stat.st_ctime as i64, stat.st_ctime_nsec as i64),
        }
    }

    /// Whether the next edit is sure to give another stamp.
    pub fn is_settled(self) -> bool {
        self.is_older_than(TIMESTAMP_GRAIN)
    }

    /// The same, for a file that is known to be on a local filesystem.
    pub fn is_distinct(self) -> bool {
        self.is_older_than(if self.changed.1 == 0 { TIMESTAMP_GRAIN } else { FINE_TIMESTAMP_GRAIN })
    }

    fn is_older_than(self, grain: Duration) -> bool {
        let (seconds, nanoseconds) = self.changed;
        let since_1970 = Duration::from_secs(seconds.try_into().unwrap_or(0))
            .saturating_add(Duration::from_nanos(nanoseconds.try_into().unwrap_or(0)));
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        now.saturating_sub(since_1970) > grain
    }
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
        let inode = entry.ino();
        let next = entry.next_entry_cookie();
        if visit(Entry { name: name.into(), kind, inode, next }) {
            break;
        }
    }
    Ok(())
}

/// When a file was made, if its filesystem says.
pub(crate) fn birth(metadata: &Metadata) -> Option<u64> {
    let since = metadata.created().ok()?.duration_since(UNIX_EPOCH).ok()?;
    since.as_nanos().try_into().ok().filter(|birth| *birth != 0)
}
