//! Opening, reading and writing, and a file's attributes.

use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use bulkhead_checkpoint::proto::FileOperation as Operation;
use bulkhead_checkpoint::proto::file_call::{Open, Purpose, SetTime};
use bulkhead_checkpoint::proto::file_reply::{Attributes, Entries, Entry, Reply};
use bulkhead_checkpoint::text;
use rustix::fs::{self, AtFlags, FileType, OFlags, Stat, Timespec, Timestamps};
use rustix::io::Errno;

use super::walk::Spot;
use super::{Answer, Session};
use crate::disk::{self, Facts, safe_mode};
use crate::failure::{Failure, Result};
use crate::gate::Step;
use crate::steps;

const MAX_HANDLES: usize = 64;
const MAX_FRESH: usize = 100_000;
const CHUNK_BYTES: u64 = 1 << 20;
const CHUNK_ENTRIES: usize = 1024;

/// A size and a time of last change.
pub(super) type Content = (u64, i64, u32);

pub(super) enum Handle {
    File(File),
    Listing { path: PathBuf, folder: OwnedFd, left: Vec<(OsString, FileType)> },
}

#[allow(clippy::unnecessary_cast, reason = "the widths differ between systems")]
fn attributes(stat: &Stat) -> Attributes {
    Attributes {
        mode: stat.st_mode as u32,
        size: stat.st_size as u64,
        modified_seconds: stat.st_mtime,
        modified_nanoseconds: stat.st_mtime_nsec as u32,
    }
}

fn content(stat: &Stat) -> Content {
    let Attributes { size, modified_seconds, modified_nanoseconds, .. } = attributes(stat);
    (size, modified_seconds, modified_nanoseconds)
}

#[cfg(target_os = "linux")]
fn lock_whole(file: &File, is_shared: bool) -> rustix::io::Result<()> {
    use crate::lock_table::{LockKind, Range};
    let kind = if is_shared { LockKind::Shared } else { LockKind::Exclusive };
    crate::real_locks::set(file, kind, Range::WHOLE)
}

/// This lock is the whole process's, so it holds against the host but not between connections.
#[cfg(not(target_os = "linux"))]
fn lock_whole(file: &File, is_shared: bool) -> rustix::io::Result<()> {
    use fs::FlockOperation::{NonBlockingLockExclusive, NonBlockingLockShared};
    fs::fcntl_lock(file, if is_shared { NonBlockingLockShared } else { NonBlockingLockExclusive })
}

impl Session<'_> {
    pub(super) fn stat(&mut self, path: &[u8], follow: bool) -> Answer {
        let spot = self.find(path, follow)?;
        let stat = spot.stat.ok_or(Errno::NOENT)?;
        // A folder's was decided on the way.
        let step = (!spot.facts()?.kind().is_dir()).then(|| steps::look_up(&spot.path, false));
        Ok(self.pass(step, || Ok(Some(Reply::Attributes(attributes(&stat)))))?)
    }

    pub(super) fn open(&mut self, open: &Open) -> Answer {
        let spot = self.find(&open.path, true)?;
        self.check_room()?;
        let reads = open.purpose() == Purpose::Read;
        let flags = match open.purpose() {
            Purpose::Read => OFlags::RDONLY,
            Purpose::Replace => OFlags::WRONLY,
            Purpose::Append => OFlags::WRONLY | OFlags::APPEND,
        };
        let file = match spot.stat {
            None if !reads => self.create(&spot, flags, open.mode)?,
            _ => {
                match spot.facts()?.kind() {
                    FileType::RegularFile => {}
                    FileType::Directory => return Err(Errno::ISDIR.into()),
                    // A pipe or a socket would lead to a program of the host's.
                    _ => return Err(Errno::OPNOTSUPP.into()),
                }
                let steps =
                    self.on_every_name(&spot, steps::open(&spot.path, reads, !reads, false))?;
                let file = File::from(self.pass(steps, || spot.open(flags))?);
                if open.purpose() == Purpose::Replace {
                    self.change(&file, |file| file.set_len(0))?;
                }
                file
            }
        };
        Ok(self.keep(Handle::File(file)))
    }

    pub(super) fn list(&mut self, path: &[u8]) -> Answer {
        let spot = self.find(path, true)?;
        self.check_folder(&spot).and_then(|()| self.check_room())?;
        let step = Step::new(Operation::Enumerate, &spot.path);
        let (folder, left) = self.pass([step], || disk::children(&spot.path))?;
        Ok(self.keep(Handle::Listing { path: spot.path, folder, left }))
    }

    pub(super) fn enter(&mut self, path: &[u8]) -> Answer {
        let spot = self.find(path, true)?;
        self.check_folder(&spot)?;
        Ok(self
            .pass([Step { folder: true, ..Step::new(Operation::ChangeDir, &spot.path) }], || {
                Ok(None)
            })?)
    }

    pub(super) fn read(&mut self, handle: u64) -> Answer {
        let (roots, caller) = (self.roots, self.caller);
        match self.handles.get_mut(&handle).ok_or(Errno::BADF)? {
            Handle::File(file) => {
                let mut data = Vec::new();
                file.take(CHUNK_BYTES).read_to_end(&mut data)?;
                Ok(Some(Reply::Data(data)))
            }
            Handle::Listing { path, folder, left } => {
                let describe = |(name, kind): (OsString, FileType)| {
                    let step =
                        Step { quiet: true, ..steps::look_up(&path.join(&name), kind.is_dir()) };
                    let stat =
                        roots.gate.pass(caller, [step], || Ok(disk::stat_in(&*folder, &name)?));
                    let blank =
                        Attributes { mode: kind.as_raw_mode() as _, ..Attributes::default() };
                    Entry {
                        name: text::bytes(name),
                        attributes: Some(stat.as_ref().map_or(blank, attributes)),
                    }
                };
                let entries =
                    left.drain(left.len().saturating_sub(CHUNK_ENTRIES)..).map(describe).collect();
                Ok(Some(Reply::Entries(Entries { entries })))
            }
        }
    }

    pub(super) fn write(&mut self, handle: u64, data: &[u8]) -> Answer {
        let Some(Handle::File(file)) = self.handles.get(&handle) else {
            return Err(Errno::BADF.into());
        };
        self.change(&file.try_clone()?, |mut file| file.write_all(data))?;
        Ok(None)
    }

    pub(super) fn lock(&mut self, handle: u64) -> Answer {
        let Some(Handle::File(file)) = self.handles.get(&handle) else {
            return Err(Errno::BADF.into());
        };
        let is_shared = fs::fcntl_getfl(file)? & OFlags::RWMODE == OFlags::RDONLY;
        lock_whole(file, is_shared)?;
        Ok(None)
    }

    pub(super) fn set_mode(&mut self, path: &[u8], mode: u32) -> Answer {
        let spot = self.find(path, true)?;
        let mode = safe_mode(mode, spot.facts()?.kind().is_dir());
        let steps =
            self.on_every_name(&spot, vec![Step::new(Operation::SetPermissions, &spot.path)])?;
        self.pass(steps, || match spot.open(OFlags::RDONLY) {
            // No other call can put a link under the name meanwhile.
            Err(Failure::Os(Errno::ACCESS)) => {
                Ok(fs::chmodat(spot.folder(), &spot.name, mode, AtFlags::empty())?)
            }
            file => Ok(fs::fchmod(file?, mode)?),
        })?;
        Ok(None)
    }

    pub(super) fn set_time(&mut self, change: &SetTime) -> Answer {
        let spot = self.find(&change.path, true)?;
        let moment = Timespec {
            tv_sec: change.seconds,
            tv_nsec: (change.nanoseconds % 1_000_000_000).into(),
        };
        let times = Timestamps { last_access: moment, last_modification: moment };
        let steps =
            self.on_every_name(&spot, vec![Step::new(Operation::WriteContent, &spot.path)])?;
        self.pass(steps, || {
            Ok(fs::utimensat(spot.folder(), &spot.name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
        })?;
        if self.is_fresh(&spot) {
            let changed = content(&disk::stat_in(spot.folder(), &spot.name)?);
            self.fresh.insert(spot.facts()?.identity, (self.command, changed));
        }
        Ok(None)
    }

    /// The present command has made it, and it holds nothing but what this connection has put there.
    pub(super) fn is_fresh(&self, spot: &Spot) -> bool {
        spot.stat.is_some_and(|stat| {
            self.fresh.get(&Facts::of(&stat).identity) == Some(&(self.command, content(&stat)))
        })
    }

    fn create(&mut self, spot: &Spot, flags: OFlags, mode: u32) -> Result<File> {
        let flags = flags | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let create = || Ok(fs::openat(spot.folder(), &spot.name, flags, safe_mode(mode, false))?);
        let file = self.pass(steps::open(&spot.path, false, true, true), create)?;
        let stat = fs::fstat(&file)?;
        if self.fresh.len() >= MAX_FRESH {
            self.fresh.clear();
        }
        self.fresh.insert(Facts::of(&stat).identity, (self.command, content(&stat)));
        Ok(file.into())
    }

    /// Makes a change that does not end the file's freshness.
    fn change(
        &mut self,
        file: &File,
        change: impl FnOnce(&File) -> std::io::Result<()>,
    ) -> Result<()> {
        let before = fs::fstat(file)?;
        let identity = Facts::of(&before).identity;
        let fresh = self.fresh.remove(&identity).filter(|(_, left)| *left == content(&before));
        let changed = change(file);
        if let Some(((maker, _), after)) = fresh.zip(fs::fstat(file).ok()) {
            self.fresh.insert(identity, (maker, content(&after)));
        }
        Ok(changed?)
    }

    fn on_every_name(&self, spot: &Spot, steps: Vec<Step>) -> Result<Vec<Step>> {
        Ok(steps::on_every_name(&self.roots.hard_links, &spot.path, spot.facts()?, steps))
    }

    fn check_folder(&self, spot: &Spot) -> Result<()> {
        if spot.facts()?.kind().is_dir() { Ok(()) } else { Err(Errno::NOTDIR.into()) }
    }

    fn check_room(&self) -> Result<()> {
        if self.handles.len() < MAX_HANDLES { Ok(()) } else { Err(Errno::MFILE.into()) }
    }

    fn keep(&mut self, handle: Handle) -> Option<Reply> {
        self.last_handle += 1;
        self.handles.insert(self.last_handle, handle);
        Some(Reply::Handle(self.last_handle))
    }
}
