//! From the path that an interpreter sent to the real name in a folder that is held open.

use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};

use bulkhead_checkpoint::proto::{FileOperation as Operation, file_reply};
use bulkhead_checkpoint::text;
use rustix::fs::{CWD, FileType, Mode, OFlags, Stat, openat, readlinkat};
use rustix::io::Errno;

use super::{Halt, Session};
use crate::disk::{self, Facts};
use crate::failure::Result;
use crate::gate::Step;
use crate::steps;

/// As long as the view's kernel keeps a lookup.
const LOOKUP_TIME: Duration = Duration::from_secs(1);
const MAX_REMEMBERED: usize = 4096;
const MAX_PATH_BYTES: usize = 4096;

pub(super) struct Spot {
    /// As the volume spells it.
    pub path: PathBuf,
    /// `None` for a root, whose `name` is its whole path.
    folder: Option<OwnedFd>,
    pub name: OsString,
    /// `None` if nothing has the name.
    pub stat: Option<Stat>,
}

impl Spot {
    pub fn folder(&self) -> BorrowedFd<'_> {
        self.folder.as_ref().map_or(CWD, AsFd::as_fd)
    }

    pub fn facts(&self) -> Result<Facts> {
        Ok(Facts::of(&self.stat.ok_or(Errno::NOENT)?))
    }

    pub fn check_absent(&self) -> Result<()> {
        self.stat.map_or(Ok(()), |_| Err(Errno::EXIST.into()))
    }

    /// Opens the very file that was found. A pipe in its place does not hold this thread.
    pub fn open(&self, flags: OFlags) -> Result<OwnedFd> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = openat(self.folder(), &self.name, flags, Mode::empty())?;
        let is_same = Facts::of(&rustix::fs::fstat(&file)?).identity == self.facts()?.identity;
        if is_same { Ok(file) } else { Err(Errno::STALE.into()) }
    }

    pub fn target(&self) -> Result<Vec<u8>> {
        Ok(readlinkat(self.folder(), &self.name, Vec::new())?.into_bytes())
    }
}

impl Session<'_> {
    /// Each folder on the way is a lookup, as it is in the view. A link on the way ends the walk, and with
    /// `follow` so does one in the last place.
    pub(super) fn find(&mut self, sent: &[u8], follow: bool) -> std::result::Result<Spot, Halt> {
        let path = text::path(sent);
        if sent.len() > MAX_PATH_BYTES {
            return Err(Errno::NAMETOOLONG.into());
        }
        let root =
            self.roots.paths.iter().find(|root| path.starts_with(root)).ok_or(Errno::ACCESS)?;
        let stat = Some(disk::stat_in(CWD, root.as_os_str())?);
        let (mut spot, mut typed) =
            (Spot { path: root.clone(), folder: None, name: root.into(), stat }, root.clone());
        let mut rest = path.strip_prefix(root).unwrap_or(path).components().peekable();
        while let Some(component) = rest.next() {
            let Component::Normal(name) = component else { return Err(Errno::INVAL.into()) };
            if !spot.facts()?.kind().is_dir() {
                return Err(Errno::NOTDIR.into());
            }
            let folder = match spot.folder {
                Some(_) => spot.open(disk::SEARCH)?,
                None => disk::open(root, disk::SEARCH)?,
            };
            let stat = match disk::stat_in(&folder, name) {
                Err(Errno::NOENT) => None,
                stat => Some(stat?),
            };
            typed.push(name);
            let spellings = &self.roots.gate.spellings;
            spellings.folders.meet(&spot.path, spot.facts()?.identity);
            // A volume that minds case may still take one form of an accent for the other.
            let may_differ = spellings.folders.folds(&spot.path, name)? || !name.is_ascii();
            let name = if may_differ && stat.is_some() {
                spellings.real_name(&spot.path, name)?
            } else {
                name.into()
            };
            spot = Spot { path: spot.path.join(&name), folder: Some(folder), name, stat };
            match spot.facts().map(|facts| facts.kind()) {
                Ok(FileType::Directory) => self.pass_through(&spot.path)?,
                Ok(FileType::Symlink) if follow || rest.peek().is_some() => {
                    let target =
                        self.pass([Step::new(Operation::ReadLink, &spot.path)], || spot.target())?;
                    return Err(Halt::Link(file_reply::Link { path: text::bytes(typed), target }));
                }
                _ => {}
            }
        }
        Ok(spot)
    }

    fn pass_through(&mut self, folder: &Path) -> Result<()> {
        if self.passed.get(folder).is_some_and(|moment| moment.elapsed() < LOOKUP_TIME) {
            return Ok(());
        }
        self.pass([steps::look_up(folder, true)], || Ok(()))?;
        if self.passed.len() >= MAX_REMEMBERED {
            self.passed.clear();
        }
        self.passed.insert(folder.into(), Instant::now());
        Ok(())
    }
}
