//! Resolves the path that an interpreter sent to a real name in a folder that is held open.

use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};

use bulkhead_checkpoint::proto::{FileOperation as Operation, file_reply};
use bulkhead_checkpoint::text;
use rustix::fs::{CWD, FileType, Mode, OFlags, Stat, openat, readlinkat};
use rustix::io::Errno;

use super::{CallError, Session};
use crate::accesses::{self, Access};
use crate::disk::{self, FileInfo};
use crate::failure::Result;

/// How long a folder's lookup stays permitted, which is as long as the kernel caches one in the view.
const LOOKUP_TIME: Duration = Duration::from_secs(1);
const MAX_REMEMBERED: usize = 4096;
const MAX_PATH_BYTES: usize = 4096;

pub(super) struct ResolvedPath {
    /// The path in the case that the volume lists.
    pub path: PathBuf,
    /// `None` for a root, whose `name` is its whole path.
    folder: Option<OwnedFd>,
    pub name: OsString,
    /// `None` if nothing has the name.
    pub stat: Option<Stat>,
}

impl ResolvedPath {
    pub fn folder(&self) -> BorrowedFd<'_> {
        self.folder.as_ref().map_or(CWD, AsFd::as_fd)
    }

    pub fn info(&self) -> Result<FileInfo> {
        Ok(FileInfo::of(&self.stat.ok_or(Errno::NOENT)?))
    }

    pub fn check_absent(&self) -> Result<()> {
        self.stat.map_or(Ok(()), |_| Err(Errno::EXIST.into()))
    }

    /// Opens the same file that was resolved, or gives ESTALE. A pipe put in its place does not block this thread.
    pub fn open(&self, flags: OFlags) -> Result<OwnedFd> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = openat(self.folder(), &self.name, flags, Mode::empty())?;
        let is_same = FileInfo::of(&rustix::fs::fstat(&file)?).identity == self.info()?.identity;
        if is_same { Ok(file) } else { Err(Errno::STALE.into()) }
    }

    pub fn target(&self) -> Result<Vec<u8>> {
        Ok(readlinkat(self.folder(), &self.name, Vec::new())?.into_bytes())
    }
}

impl Session<'_> {
    /// Each folder on the way is a lookup, as it is in the view. A link on the way ends the walk, and with
    /// `follow` so does one in the last place.
    pub(super) fn find(
        &mut self,
        sent: &[u8],
        follow: bool,
    ) -> std::result::Result<ResolvedPath, CallError> {
        let path = text::path(sent);
        if sent.len() > MAX_PATH_BYTES {
            return Err(Errno::NAMETOOLONG.into());
        }
        let root =
            self.roots.paths.iter().find(|root| path.starts_with(root)).ok_or(Errno::ACCESS)?;
        let stat = Some(disk::stat_in(CWD, root.as_os_str())?);
        let mut resolved =
            ResolvedPath { path: root.clone(), folder: None, name: root.into(), stat };
        let mut typed = root.clone();
        let mut rest = path.strip_prefix(root).unwrap_or(path).components().peekable();
        while let Some(component) = rest.next() {
            let Component::Normal(name) = component else { return Err(Errno::INVAL.into()) };
            if !resolved.info()?.kind().is_dir() {
                return Err(Errno::NOTDIR.into());
            }
            let folder = match resolved.folder {
                Some(_) => resolved.open(disk::SEARCH)?,
                None => disk::open(root, disk::SEARCH)?,
            };
            let stat = match disk::stat_in(&folder, name) {
                Err(Errno::NOENT) => None,
                stat => Some(stat?),
            };
            typed.push(name);
            let case_folding = &self.roots.enforcer.case_folding;
            case_folding.folders.note_identity(&resolved.path, resolved.info()?.identity);
            // A case-sensitive volume may still take one form of an accent for the other.
            let may_differ = case_folding.folders.folds(&resolved.path, name)? || !name.is_ascii();
            let name = if may_differ && stat.is_some() {
                case_folding.real_name(&resolved.path, name)?
            } else {
                name.into()
            };
            resolved =
                ResolvedPath { path: resolved.path.join(&name), folder: Some(folder), name, stat };
            match resolved.info().map(|info| info.kind()) {
                Ok(FileType::Directory) => self.decide_lookup(&resolved.path)?,
                Ok(FileType::Symlink) if follow || rest.peek().is_some() => {
                    let target = self
                        .enforce([Access::new(Operation::ReadLink, &resolved.path)], || {
                            resolved.target()
                        })?;
                    return Err(CallError::Link(file_reply::Link {
                        path: text::bytes(typed),
                        target,
                    }));
                }
                _ => {}
            }
        }
        Ok(resolved)
    }

    fn decide_lookup(&mut self, folder: &Path) -> Result<()> {
        if self.permitted_lookups.get(folder).is_some_and(|moment| moment.elapsed() < LOOKUP_TIME) {
            return Ok(());
        }
        self.enforce([accesses::look_up(folder, true)], || Ok(()))?;
        if self.permitted_lookups.len() >= MAX_REMEMBERED {
            self.permitted_lookups.clear();
        }
        self.permitted_lookups.insert(folder.into(), Instant::now());
        Ok(())
    }
}
