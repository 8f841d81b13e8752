//! Locks that hold against the host and against other boxes, and that keep the box's cached pages in step.
//!
//! Among the box's own processes, a file's `LockTable` arbitrates `fcntl` locks. One descriptor of the real file,
//! called its carrier, holds them all against everyone else. It is kept in the `FdStore`, so the locks last through a
//! restart.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustix::fs::{FlockOperation, OFlags, flock};
use rustix::io::Errno;

use super::View;
use crate::disk::Identity;
use crate::failure::Result;
use crate::handles::Handle;
use crate::lock_table::{Lock, LockKind, LockTable, MAX_LOCKS, Range};
use crate::nodes::Nodes;
use crate::pinned_file::{PinnedFile, Stamp};
use crate::{lock, real_locks};

/// A file has a carrier for as long as its table has a lock.
pub(super) type Carriers = HashMap<Identity, Arc<Handle>>;

/// The open file that a request is about.
struct Target {
    handle: Arc<Handle>,
    node: u64,
    file: Identity,
    shares_memory: bool,
}

impl View {
    /// Gives EAGAIN if a lock is in the way. It can wait for the service's other threads, as `drop_pages` does.
    ///
    /// Only one thread calls this. So no lock is granted while the pages for an earlier one are still being dropped.
    pub fn set_lock(&self, request: Lock) -> Result<()> {
        let target = self.target(request.handle)?;
        let before = self.table(target.file);
        if before.blocker(&request).is_some() {
            return Err(Errno::AGAIN.into());
        }
        let mut after = before.clone();
        after.apply(request);
        if after.held().len() > MAX_LOCKS {
            return Err(Errno::NOLCK.into());
        }
        // A lock beyond the end of the file is one step of a protocol, such as SQLite's. Only the first and the last of
        // those steps concern the content.
        let covers_content =
            !target.shares_memory && request.range.start < target.handle.file.metadata()?.len();
        let is_last =
            if target.shares_memory { after.held().is_empty() } else { !after.has_a_writer() };
        if before.ends_a_write(&request) && (covers_content || is_last) {
            self.drop_pages(target.node);
        }
        if request.kind == LockKind::Unlock {
            self.unlock(&mut lock(&self.carriers), target.file, &[request], target.shares_memory);
            return Ok(());
        }
        let is_first = self.acquire(&target, request)?;
        // An unchanged stamp is no reason to keep the pages: a write through a host's mapping need not change it.
        if is_first || covers_content && !self.is_already_held(&before, &target, request.range) {
            self.drop_pages(target.node);
        } else if !target.shares_memory {
            let file = &target.handle.file;
            match file.metadata() {
                Ok(metadata) => self.note_change(target.node, file, Stamp::of(&metadata)),
                Err(_) => self.expire_attributes(target.node),
            }
        }
        Ok(())
    }

    /// Whether a lock taken through the same node covers the range, so that nobody outside has written there since.
    /// Dropping the pages again could cost that lock's holder the new size (see `note_change`).
    fn is_already_held(&self, table: &LockTable, target: &Target, range: Range) -> bool {
        let covers = |held: &&Lock| held.range.start <= range.start && range.end <= held.range.end;
        let handles = lock(&self.handles);
        table.held().iter().filter(covers).any(|held| {
            handles.get(held.handle).is_ok_and(|handle| handle.opening().node == target.node)
        })
    }

    /// The same for `flock`: whether any open file of the node holds one.
    fn is_already_flocked(&self, node: u64) -> bool {
        let is_holder = |handle: &Arc<Handle>| {
            matches!(*lock(&handle.flock), Some(LockKind::Shared | LockKind::Exclusive))
        };
        lock(&self.nodes).get(node).is_some_and(|node| node.handles.iter().any(is_holder))
    }

    /// Like `set_lock`, for `flock`, which is simply taken on the handle's own real file.
    pub fn set_flock(&self, handle: &Handle, kind: LockKind) -> Result<()> {
        let operation = match kind {
            LockKind::Shared => FlockOperation::NonBlockingLockShared,
            LockKind::Exclusive => FlockOperation::NonBlockingLockExclusive,
            LockKind::Unlock => FlockOperation::NonBlockingUnlock,
        };
        // The kernel gives up the handle's old lock before it tries for the new one.
        *lock(&handle.flock) = Some(LockKind::Unlock);
        flock(&handle.file, operation)?;
        let node = handle.opening().node;
        if kind != LockKind::Unlock && !self.is_already_flocked(node) {
            self.drop_pages(node);
        }
        *lock(&handle.flock) = Some(kind);
        Ok(())
    }

    /// `F_GETLK`. A holder outside the box has the pid 0.
    pub fn test_lock(&self, wanted: Lock) -> Result<Option<Lock>> {
        if let Some(blocker) = self.blocker_in_the_box(&wanted) {
            return Ok(Some(blocker));
        }
        let target = self.target(wanted.handle)?;
        let carriers = lock(&self.carriers);
        let file = &carriers.get(&target.file).unwrap_or(&target.handle).file;
        let outside = if target.shares_memory {
            let blocker = real_locks::blocker(file, LockKind::Exclusive, Range::WHOLE)?;
            blocker.map(|_| (LockKind::Exclusive, Range::WHOLE))
        } else {
            real_locks::blocker(file, wanted.kind, wanted.range)?
        };
        Ok(outside.map(|(kind, range)| Lock { kind, range, pid: 0, ..wanted }))
    }

    pub fn blocker_in_the_box(&self, wanted: &Lock) -> Option<Lock> {
        let node = lock(&self.handles).get(wanted.handle).ok()?.opening().node;
        let mut nodes = lock(&self.nodes);
        let file = nodes.get(node)?.identity;
        nodes.locks_on(file)?.blocker(wanted)
    }

    /// Whether the lock's file may have been closed, with the kernel's report of that still on its way.
    pub fn may_be_closing(&self, held: &Lock) -> bool {
        let Ok(handle) = lock(&self.handles).get(held.handle) else { return true };
        handle.writer.is_none() || handle.was_flushed.load(Ordering::Relaxed)
    }

    pub(super) fn has_locks(&self, file: Identity) -> bool {
        lock(&self.nodes).locks_on(file).is_some()
    }

    /// A process has closed a descriptor, which ends all of its locks on that file. The kernel has written its pages back.
    pub fn flush(&self, node: u64, handle: u64, owner: u64) {
        let handle = lock(&self.handles).get(handle);
        if let Ok(handle) = handle {
            handle.was_flushed.store(true, Ordering::Relaxed);
            self.note_closed(&handle);
        }
        self.release_locks(node, |held| held.owner == owner);
    }

    /// An open file's last descriptor is gone, which ends the locks that were taken through it.
    pub fn release(&self, node: u64, handle: u64) {
        if self.release_locks(node, |held| held.handle == handle) {
            // The carrier may be a copy of this descriptor, and would then keep its `flock` alive.
            let closed = lock(&self.handles).get(handle);
            if let Ok(closed) = closed {
                *lock(&closed.flock) = None;
                let _ = flock(&closed.file, FlockOperation::NonBlockingUnlock);
            }
        }
        self.close(handle);
    }

    /// Returns whether the file had any lock.
    fn release_locks(&self, node: u64, is_ended: impl Fn(&Lock) -> bool) -> bool {
        let mut carriers = lock(&self.carriers);
        if carriers.is_empty() {
            return false;
        }
        let known = lock(&self.nodes).get(node).map(|node| (node.identity, Arc::clone(&node.path)));
        let Some((file, path)) = known else { return false };
        let Some(carrier) = carriers.get(&file) else { return false };
        let shares_memory = shares_memory(&path, &carrier.file);
        let table = self.table(file);
        let ended = table.held().iter().copied().filter(is_ended);
        let unlocks: Vec<_> = ended.map(|held| Lock { kind: LockKind::Unlock, ..held }).collect();
        self.unlock(&mut carriers, file, &unlocks, shares_memory);
        true
    }

    /// Returns whether the box held no lock on the file before.
    fn acquire(&self, target: &Target, request: Lock) -> Result<bool> {
        let mut carriers = lock(&self.carriers);
        let is_first = !carriers.contains_key(&target.file);
        let carrier = match carriers.get(&target.file) {
            Some(carrier) if carrier.can_write() || !target.handle.can_write() => {
                Arc::clone(carrier)
            }
            Some(_) => self.replace_carrier(&mut carriers, target)?,
            None => self.new_carrier(&target.handle)?,
        };
        let taken = if !target.shares_memory {
            real_locks::set(&carrier.file, request.kind, request.range)
        } else if carrier.can_write() {
            real_locks::set(&carrier.file, LockKind::Exclusive, Range::WHOLE)
        } else if real_locks::blocker(&carrier.file, LockKind::Exclusive, Range::WHOLE)?.is_some() {
            Err(Errno::AGAIN)
        } else {
            real_locks::set(&carrier.file, request.kind, request.range)
        };
        taken?;
        // Both changes are made under one lock, so that no frame of the journal has a carrier without its first lock.
        let mut nodes = lock(&self.nodes);
        if is_first {
            self.keep_carrier(&mut carriers, &mut nodes, target.file, carrier);
        }
        nodes.apply_lock(target.file, request);
        nodes.try_to_save();
        Ok(is_first)
    }

    /// The journal is told first, so that a restart never finds a lock in the table that the real file lacks.
    fn unlock(
        &self,
        carriers: &mut Carriers,
        file: Identity,
        unlocks: &[Lock],
        shares_memory: bool,
    ) {
        let Some(carrier) = carriers.get(&file).cloned() else { return };
        let mut nodes = lock(&self.nodes);
        unlocks.iter().for_each(|unlock| nodes.apply_lock(file, *unlock));
        nodes.try_to_save();
        let left = nodes.locks_on(file).cloned();
        drop(nodes);
        match left {
            Some(_) if shares_memory && carrier.can_write() => {}
            Some(table) => {
                let gaps = unlocks.iter().flat_map(|unlock| table.gaps(unlock.range));
                gaps.for_each(|gap| unlock_real(&carrier.file, gap));
            }
            None => {
                carriers.remove(&file);
                self.release_carrier(&carrier);
            }
        }
    }

    /// A copy of the handle's descriptor, since a new open would wake the host's watchers when it is closed.
    fn new_carrier(&self, handle: &Handle) -> Result<Arc<Handle>> {
        let copy = PinnedFile::of(handle.file.try_clone()?)?;
        let mut opening = handle.opening();
        opening.birth = None;
        // It may come to carry another handle's shared lock, which needs the right to read.
        let is_write_only = opening.access == OFlags::WRONLY.bits();
        let wider =
            if is_write_only { copy.open(OFlags::RDWR | OFlags::NONBLOCK).ok() } else { None };
        let number = lock(&self.nodes).next_handle_number();
        Ok(Handle::new(number, wider.unwrap_or(copy.file), opening, None, None))
    }

    /// Replaces a read-only carrier, which cannot take an exclusive lock. It holds only shared locks, so the new
    /// carrier can take them before the old one lets go.
    fn replace_carrier(&self, carriers: &mut Carriers, target: &Target) -> Result<Arc<Handle>> {
        let carrier = self.new_carrier(&target.handle)?;
        for held in self.table(target.file).held() {
            real_locks::set(&carrier.file, held.kind, held.range)
                .inspect_err(|_| unlock_real(&carrier.file, Range::WHOLE))?;
        }
        let mut nodes = lock(&self.nodes);
        let earlier = self.keep_carrier(carriers, &mut nodes, target.file, Arc::clone(&carrier));
        nodes.try_to_save();
        if let Some(earlier) = earlier {
            self.release_carrier(&earlier);
        }
        Ok(carrier)
    }

    /// Returns the carrier that this one replaces.
    fn keep_carrier(
        &self,
        carriers: &mut Carriers,
        nodes: &mut Nodes,
        file: Identity,
        carrier: Arc<Handle>,
    ) -> Option<Arc<Handle>> {
        lock(&self.fd_store).add([&carrier]);
        nodes.set_carrier(file, carrier.number);
        carriers.insert(file, carrier)
    }

    /// Unlocks explicitly, since closing a carrier releases nothing while the handle that it was copied from is open.
    fn release_carrier(&self, carrier: &Handle) {
        unlock_real(&carrier.file, Range::WHOLE);
        lock(&self.fd_store).remove(carrier.number);
    }

    fn table(&self, file: Identity) -> LockTable {
        lock(&self.nodes).locks_on(file).cloned().unwrap_or_default()
    }

    fn target(&self, handle: u64) -> Result<Target> {
        let handle = lock(&self.handles).get(handle)?;
        let node = handle.opening().node;
        let known = lock(&self.nodes).get(node).map(|node| (node.identity, Arc::clone(&node.path)));
        let (file, path) = known.ok_or(Errno::STALE)?;
        Ok(Target { shares_memory: shares_memory(&path, &handle.file), handle, node, file })
    }
}

fn unlock_real(file: &File, range: Range) {
    if let Err(error) = real_locks::set(file, LockKind::Unlock, range) {
        tracing::warn!(%error, "a lock was not released");
    }
}

/// Whether those who lock this file also work together through a shared mapping: a SQLite database in WAL mode, its
/// index, or LMDB's table of readers.
///
/// The box's pages are not the host's, so both sides would each take their own copy for the shared one. While the box
/// holds any lock on such a file, it therefore holds the whole real file alone.
fn shares_memory(path: &Path, file: &File) -> bool {
    const SQLITE: &[u8] = b"SQLite format 3\0";
    const WAL_VERSION: u8 = 2;
    let name = path.as_os_str().as_bytes();
    if ["-shm", "/lock.mdb", ".mdb-lock"].iter().any(|end| name.ends_with(end.as_bytes())) {
        return true;
    }
    // After the magic come the page size, and the versions needed to write and to read.
    let mut header = [0; 20];
    file.read_exact_at(&mut header, 0).is_ok()
        && header.starts_with(SQLITE)
        && header.ends_with(&[WAL_VERSION])
}
