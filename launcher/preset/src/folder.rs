//! A folder that the box can write, and that the launcher must write too. No link in it is followed.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags, mkdirat, openat, renameat, symlinkat, unlinkat};
use rustix::io::Errno;

use crate::host_files::read_file;

const FOLDER: OFlags =
    OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// An open folder. The `name` that each method takes must be a single path component.
pub(crate) struct Folder(OwnedFd);

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(rustix::fs::open(path, FOLDER, Mode::empty())?))
    }

    /// Opens the folder at a relative path, and creates any part of that path that is missing.
    pub fn enter(&self, path: &Path) -> io::Result<Self> {
        path.iter().try_fold(Self(self.0.try_clone()?), |folder, name| {
            mkdirat(&folder.0, name, Mode::RWXU)
                .or_else(|errno| if errno == Errno::EXIST { Ok(()) } else { Err(errno) })?;
            Ok(Self(openat(&folder.0, name, FOLDER, Mode::empty())?))
        })
    }

    pub fn read(&self, name: &str) -> Option<String> {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        read_file(openat(&self.0, name, flags, Mode::empty()).ok()?.into())
    }

    /// Writes a new file and renames it into place. The old file is never written, since it may
    /// be a hard link to a file elsewhere. The rename is atomic, since a running agent may be
    /// reading the file.
    pub fn write(&self, name: &str, text: &str) -> io::Result<()> {
        if self.read(name).is_some_and(|old| old == text) {
            return Ok(());
        }
        let staged = format!("{name}.bulkhead-new");
        self.remove(&staged)?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        File::from(openat(&self.0, &staged, flags, Mode::RUSR | Mode::WUSR)?)
            .write_all(text.as_bytes())?;
        Ok(renameat(&self.0, &staged, &self.0, name)?)
    }

    /// Makes `name` a symbolic link to `target`. If the box has made a folder of that name, the
    /// folder stays.
    pub fn link(&self, name: &str, target: &Path) -> io::Result<()> {
        match self.remove(name) {
            Err(error) if error.kind() == io::ErrorKind::IsADirectory => Ok(()),
            removed => removed.and_then(|()| Ok(symlinkat(target, &self.0, name)?)),
        }
    }

    pub fn is_link(&self, name: &str) -> bool {
        rustix::fs::readlinkat(&self.0, name, []).is_ok()
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
        match unlinkat(&self.0, name, AtFlags::empty()) {
            Err(Errno::NOENT) => Ok(()),
            removed => Ok(removed?),
        }
    }
}
