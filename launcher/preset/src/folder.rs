//! A folder that the box can write, and that the launcher must write too. No link in it is followed.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::UNIX_EPOCH;

use rustix::fs::{
    AtFlags, Dir, FileType, FlockOperation, Mode, OFlags, RenameFlags, mkdirat, openat, renameat,
    renameat_with, statat, symlinkat, unlinkat,
};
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

    /// Like [`Self::enter`], but a link or a file on the way is moved aside.
    pub fn enter_by_force(&self, path: &Path) -> io::Result<Self> {
        path.iter().try_fold(Self(self.0.try_clone()?), |folder, name| {
            if !folder.is_folder(name) {
                folder.move_aside(name)?;
            }
            folder.enter(name.as_ref())
        })
    }

    /// Frees a name. What had it is kept, with `.old-` and the time after its name.
    pub fn move_aside(&self, name: &OsStr) -> io::Result<()> {
        let mut aside = name.to_owned();
        aside.push(format!(".old-{}", UNIX_EPOCH.elapsed().unwrap_or_default().as_millis()));
        match renameat(&self.0, name, &self.0, aside) {
            Err(Errno::NOENT) => Ok(()),
            moved => Ok(moved?),
        }
    }

    pub fn is_folder(&self, name: &OsStr) -> bool {
        statat(&self.0, name, AtFlags::SYMLINK_NOFOLLOW)
            .is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_dir())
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
        // Another run may be following it.
        if rustix::fs::readlinkat(&self.0, name, [])
            .is_ok_and(|old| old.as_bytes() == target.as_os_str().as_encoded_bytes())
        {
            return Ok(());
        }
        match self.remove(name) {
            Err(error) if error.kind() == io::ErrorKind::IsADirectory => Ok(()),
            removed => removed.and_then(|()| Ok(symlinkat(target, &self.0, name)?)),
        }
    }

    /// Keeps another launcher from locking the folder, until this is dropped.
    pub fn locked(self) -> io::Result<Self> {
        rustix::fs::flock(&self.0, FlockOperation::LockExclusive)?;
        Ok(self)
    }

    /// Moves each entry that `other` lacks there, and does the same inside each folder that both have.
    pub fn move_into(&self, other: &Self) -> io::Result<()> {
        for entry in Dir::read_from(&self.0)?.collect::<rustix::io::Result<Vec<_>>>()? {
            let name = entry.file_name();
            let open = |folder: &Self| openat(&folder.0, name, FOLDER, Mode::empty()).map(Self);
            if [c".", c".."].contains(&name) {
                continue;
            }
            match renameat_with(&self.0, name, &other.0, name, RenameFlags::NOREPLACE) {
                // A folder that is read-only, as in Go's cache, cannot be given another parent.
                Ok(()) | Err(Errno::ACCESS) => {}
                Err(Errno::EXIST) => {
                    if let (Ok(from), Ok(to)) = (open(self), open(other)) {
                        from.move_into(&to)?;
                    }
                }
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    /// Makes a symbolic link, unless something has that name.
    pub fn link_if_free(&self, name: &OsStr, target: &Path) -> io::Result<()> {
        match symlinkat(target, &self.0, name) {
            Err(Errno::EXIST) => Ok(()),
            linked => Ok(linked?),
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

/// Splits a relative path into its folder, which may be empty, and its last name.
pub(crate) fn split(path: &str) -> (&Path, &str) {
    let (above, name) = path.rsplit_once('/').unwrap_or(("", path));
    (Path::new(above), name)
}
