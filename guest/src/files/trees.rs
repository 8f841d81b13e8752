//! File operations that take many single calls, each of which is decided: `mkdir -p`, copying,
//! moving and removing a tree.

use std::io;
use std::path::Path;

use bulkhead_proto::v1::file_call::Purpose;
use bulkhead_proto::v1::file_reply::Attributes;
use rustix::fs::FileType;
use rustix::io::Errno;

use super::{Caller, is_folder, kind};
use crate::notice::unsupported;

impl Caller<'_> {
    pub fn make_folders(self, path: &Path) -> io::Result<()> {
        let exists = |path: &&Path| self.quietly().stat(path, true).is_ok_and(|it| is_folder(&it));
        let missing: Vec<&Path> = path.ancestors().take_while(|path| !exists(path)).collect();
        for folder in missing.into_iter().rev() {
            match self.make_folder(folder, 0o777) {
                Err(error) if !exists(&folder) => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    /// Removes a file, or a folder with all that is in it. It stops at the first failure.
    pub fn remove_tree(self, path: &Path) -> io::Result<()> {
        if !is_folder(&self.stat(path, false)?) {
            return self.remove_file(path);
        }
        for (name, _) in self.list(path)? {
            self.remove_tree(&path.join(name))?;
        }
        self.remove_folder(path)
    }

    pub fn copy_file(self, from: &Path, to: &Path, mode: u32) -> io::Result<()> {
        let mut source = io::BufReader::with_capacity(1 << 20, self.open(from, Purpose::Read, 0)?);
        io::copy(&mut source, &mut self.open(to, Purpose::Replace, mode & 0o777)?).map(drop)
    }

    pub fn copy_attributes(self, found: &Attributes, to: &Path) -> io::Result<()> {
        if self.stat(to, true)?.mode != found.mode {
            self.set_mode(to, found.mode)?;
        }
        self.set_time(to, found.modified_seconds, found.modified_nanoseconds)
    }

    /// A move between a root and the sandbox's own files is a copy. Nothing is removed until all has been copied.
    pub fn rename(self, from: &Path, to: &Path) -> io::Result<()> {
        match self.rename_in_place(from, to) {
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {}
            renamed => return renamed,
        }
        let (from, source) = self.find(from, false)?;
        let folder = self.find(to.parent().unwrap_or(to), true)?.0;
        if folder.starts_with(&from) {
            return Err(Errno::INVAL.into());
        }
        if let Ok(old) = self.quietly().stat(to, false) {
            match (kind(&source), kind(&old)) {
                // The old file is overwritten and not removed, so `mv /tmp/new file` needs no
                // permit to delete.
                (FileType::RegularFile, FileType::RegularFile) => {}
                (FileType::Directory, FileType::Directory) => self.remove_folder(to)?,
                (FileType::Directory, _) => return Err(Errno::NOTDIR.into()),
                (_, FileType::Directory) => return Err(Errno::ISDIR.into()),
                _ => self.remove_file(to)?,
            }
        }
        self.duplicate(&from, &source, to)?;
        self.remove_tree(&from)
    }

    fn duplicate(self, from: &Path, found: &Attributes, to: &Path) -> io::Result<()> {
        match kind(found) {
            FileType::Symlink => return self.symlink(&self.read_link(from)?, to),
            FileType::RegularFile => self.copy_file(from, to, found.mode)?,
            FileType::Directory => {
                self.make_folder(to, found.mode & 0o777 | 0o700)?;
                for (name, entry) in self.list(from)? {
                    self.duplicate(&from.join(&name), &entry, &to.join(&name))?;
                }
            }
            _ => return Err(unsupported("moving a special file to another file system")),
        }
        self.copy_attributes(found, to)
    }
}
