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

use super::walk::ResolvedPath;
use super::{CallResult, Session};
use crate::accesses::{self, Access};
use crate::disk::{self, FileInfo, safe_mode};
use crate::failure::{Failure, Result};

const MAX_HANDLES: usize = 64;
const MAX_NEWLY_CREATED: usize = 100_000;
const CHUNK_BYTES: u64 = 1 << 20;
const CHUNK_ENTRIES: usize = 1024;

/// A size and a time of last change.
pub(super) type SizeAndTime = (u64, i64, u32);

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

fn size_and_time(stat: &Stat) -> SizeAndTime {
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
    pub(super) fn stat(&mut self, path: &[u8], follow: bool) -> CallResult {
        let resolved = self.find(path, follow)?;
        let stat = resolved.stat.ok_or(Errno::NOENT)?;
        // A folder's lookup was already decided by `find`.
        let access =
            (!resolved.info()?.kind().is_dir()).then(|| accesses::look_up(&resolved.path, false));
        Ok(self.enforce(access, || Ok(Some(Reply::Attributes(attributes(&stat)))))?)
    }

    pub(super) fn open(&mut self, open: &Open) -> CallResult {
        let resolved = self.find(&open.path, true)?;
        self.check_handle_limit()?;
        let reads = open.purpose() == Purpose::Read;
        let flags = match open.purpose() {
            Purpose::Read => OFlags::RDONLY,
            Purpose::Replace => OFlags::WRONLY,
            Purpose::Append => OFlags::WRONLY | OFlags::APPEND,
        };
        let file = match resolved.stat {
            None if !reads => self.create(&resolved, flags, open.mode)?,
            _ => {
                match resolved.info()?.kind() {
                    FileType::RegularFile => {}
                    FileType::Directory => return Err(Errno::ISDIR.into()),
                    // A pipe or a socket would lead to a program of the host's.
                    _ => return Err(Errno::OPNOTSUPP.into()),
                }
                let accesses = self.on_every_name(
                    &resolved,
                    accesses::open(&resolved.path, reads, !reads, false),
                )?;
                let file = File::from(self.enforce(accesses, || resolved.open(flags))?);
                if open.purpose() == Purpose::Replace {
                    self.change(&file, |file| file.set_len(0))?;
                }
                file
            }
        };
        Ok(self.add_handle(Handle::File(file)))
    }

    pub(super) fn list(&mut self, path: &[u8]) -> CallResult {
        let resolved = self.find(path, true)?;
        self.check_folder(&resolved)?;
        self.check_handle_limit()?;
        let access = Access::new(Operation::Enumerate, &resolved.path);
        let (folder, left) = self.enforce([access], || disk::children(&resolved.path))?;
        Ok(self.add_handle(Handle::Listing { path: resolved.path, folder, left }))
    }

    pub(super) fn enter(&mut self, path: &[u8]) -> CallResult {
        let resolved = self.find(path, true)?;
        self.check_folder(&resolved)?;
        Ok(self.enforce(
            [Access { folder: true, ..Access::new(Operation::ChangeDir, &resolved.path) }],
            || Ok(None),
        )?)
    }

    pub(super) fn read(&mut self, handle: u64) -> CallResult {
        let roots = self.roots;
        let caller = self.caller;
        match self.handles.get_mut(&handle).ok_or(Errno::BADF)? {
            Handle::File(file) => {
                let mut data = Vec::new();
                file.take(CHUNK_BYTES).read_to_end(&mut data)?;
                Ok(Some(Reply::Data(data)))
            }
            Handle::Listing { path, folder, left } => {
                let describe = |(name, kind): (OsString, FileType)| {
                    let access = Access {
                        quiet: true,
                        ..accesses::look_up(&path.join(&name), kind.is_dir())
                    };
                    let stat = roots
                        .enforcer
                        .enforce(caller, [access], || Ok(disk::stat_in(&*folder, &name)?));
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

    pub(super) fn write(&mut self, handle: u64, data: &[u8]) -> CallResult {
        let Some(Handle::File(file)) = self.handles.get(&handle) else {
            return Err(Errno::BADF.into());
        };
        self.change(&file.try_clone()?, |mut file| file.write_all(data))?;
        Ok(None)
    }

    pub(super) fn lock(&mut self, handle: u64) -> CallResult {
        let Some(Handle::File(file)) = self.handles.get(&handle) else {
            return Err(Errno::BADF.into());
        };
        let is_shared = fs::fcntl_getfl(file)? & OFlags::RWMODE == OFlags::RDONLY;
        lock_whole(file, is_shared)?;
        Ok(None)
    }

    pub(super) fn set_mode(&mut self, path: &[u8], mode: u32) -> CallResult {
        let resolved = self.find(path, true)?;
        let mode = safe_mode(mode, resolved.info()?.kind().is_dir());
        let accesses = self.on_every_name(
            &resolved,
            vec![Access::new(Operation::SetPermissions, &resolved.path)],
        )?;
        self.enforce(accesses, || match resolved.open(OFlags::RDONLY) {
            // No other call can put a link under the name meanwhile.
            Err(Failure::Os(Errno::ACCESS)) => {
                Ok(fs::chmodat(resolved.folder(), &resolved.name, mode, AtFlags::empty())?)
            }
            file => Ok(fs::fchmod(file?, mode)?),
        })?;
        Ok(None)
    }

    pub(super) fn set_time(&mut self, change: &SetTime) -> CallResult {
        let resolved = self.find(&change.path, true)?;
        let moment = Timespec {
            tv_sec: change.seconds,
            tv_nsec: (change.nanoseconds % 1_000_000_000).into(),
        };
        let times = Timestamps { last_access: moment, last_modification: moment };
        let accesses = self
            .on_every_name(&resolved, vec![Access::new(Operation::WriteContent, &resolved.path)])?;
        self.enforce(accesses, || {
            Ok(fs::utimensat(resolved.folder(), &resolved.name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
        })?;
        if self.is_newly_created(&resolved) {
            let changed = size_and_time(&disk::stat_in(resolved.folder(), &resolved.name)?);
            self.newly_created.insert(resolved.info()?.identity, (self.command, changed));
        }
        Ok(None)
    }

    /// Whether the current command created the file, and only this connection has written to it.
    pub(super) fn is_newly_created(&self, resolved: &ResolvedPath) -> bool {
        resolved.stat.is_some_and(|stat| {
            self.newly_created.get(&FileInfo::of(&stat).identity)
                == Some(&(self.command, size_and_time(&stat)))
        })
    }

    fn create(&mut self, resolved: &ResolvedPath, flags: OFlags, mode: u32) -> Result<File> {
        let flags = flags | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let create =
            || Ok(fs::openat(resolved.folder(), &resolved.name, flags, safe_mode(mode, false))?);
        let file = self.enforce(accesses::open(&resolved.path, false, true, true), create)?;
        let stat = fs::fstat(&file)?;
        if self.newly_created.len() >= MAX_NEWLY_CREATED {
            self.newly_created.clear();
        }
        self.newly_created
            .insert(FileInfo::of(&stat).identity, (self.command, size_and_time(&stat)));
        Ok(file.into())
    }

    /// Runs `change`, after which a newly created file still counts as new.
    fn change(
        &mut self,
        file: &File,
        change: impl FnOnce(&File) -> std::io::Result<()>,
    ) -> Result<()> {
        let before = fs::fstat(file)?;
        let identity = FileInfo::of(&before).identity;
        let newly_created = self
            .newly_created
            .remove(&identity)
            .filter(|(_, left)| *left == size_and_time(&before));
        let changed = change(file);
        if let Some(((command, _), after)) = newly_created.zip(fs::fstat(file).ok()) {
            self.newly_created.insert(identity, (command, size_and_time(&after)));
        }
        Ok(changed?)
    }

    fn on_every_name(&self, resolved: &ResolvedPath, accesses: Vec<Access>) -> Result<Vec<Access>> {
        Ok(accesses::on_every_name(self.searcher(), &resolved.path, resolved.info()?, accesses))
    }

    fn check_folder(&self, resolved: &ResolvedPath) -> Result<()> {
        if resolved.info()?.kind().is_dir() { Ok(()) } else { Err(Errno::NOTDIR.into()) }
    }

    fn check_handle_limit(&self) -> Result<()> {
        if self.handles.len() < MAX_HANDLES { Ok(()) } else { Err(Errno::MFILE.into()) }
    }

    fn add_handle(&mut self, handle: Handle) -> Option<Reply> {
        self.last_handle += 1;
        self.handles.insert(self.last_handle, handle);
        Some(Reply::Handle(self.last_handle))
    }
}
