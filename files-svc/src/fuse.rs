//! The kernel's requests: finds who is calling, passes each to the view, and replies.
//!
//! Whatever is not here is refused by the library: ioctls, for one.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use bulkhead_change_store::Edit;
use bulkhead_checkpoint::Notices;
use bulkhead_checkpoint::proto::notice;
use fuser::*;
use rustix::fs::{Access, FallocateFlags as Allocation, XattrFlags};

use crate::ahead;
use crate::callers::{Callers, Requester, Thread};
use crate::connection;
use crate::failure::{Failure, Result};
use crate::handles::Handle;
use crate::lock;
use crate::lock_queue::{LockQueue, LockRequest};
use crate::lock_table::{Lock, LockKind, Range};
use crate::reader_pool::ReaderPool;
use crate::view::{
    Attributes, Changes, ListingCache, Opened, PRETENDED_HANDLE, View, check_namespace, file_type,
};

const MAX_WRITE_BYTES: u32 = 1 << 20;

pub(crate) struct Server {
    view: Arc<View>,
    callers: Callers,
    notices: Arc<Notices>,
    locks: LockQueue,
    readers: ReaderPool,
}

/// Sends a result: an error as such, and a value through the given expression.
macro_rules! answer {
    ($reply:ident, $result:expr, |$value:pat_param| $success:expr) => {
        match $result {
            Ok($value) => $success,
            Err(failure) => $reply.error(Failure::into(failure)),
        }
    };
}

/// On `ESTALE` the kernel walks the path again, and that walk waits for the folder's mount.
macro_rules! send_back_to_the_mount {
    ($server:ident, $request:ident, $node:ident, $reply:ident) => {
        if $server.view.sends_back($request.pid(), $node.0) {
            return $reply.error(Errno::ESTALE);
        }
    };
}

impl Server {
    pub fn new(
        view: Arc<View>,
        notices: Arc<Notices>,
        readers: ReaderPool,
    ) -> std::io::Result<Self> {
        let callers =
            if view.is_standalone { Callers::all_named("agent") } else { Callers::default() };
        let locks = LockQueue::start(Arc::clone(&view))?;
        Ok(Self { view, callers, notices, locks, readers })
    }

    /// Runs a call for a workload, and refuses anyone else.
    fn serve<T>(&self, request: &Request, call: impl FnOnce(&Thread) -> Result<T>) -> Result<T> {
        self.serve_or_pretend(request, call, || Err(rustix::io::Errno::ACCESS.into()))
    }

    /// Like `serve`, but `pretend` answers the events service.
    fn serve_or_pretend<T>(
        &self,
        request: &Request,
        call: impl FnOnce(&Thread) -> Result<T>,
        pretend: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        match self.callers.identify(request.pid()) {
            Requester::Events => pretend(),
            Requester::Workload(thread) => {
                let result = call(&thread).inspect_err(|failure| self.explain(&thread, failure));
                self.follow_up();
                result
            }
            Requester::Builder | Requester::Unknown => Err(rustix::io::Errno::ACCESS.into()),
        }
    }

    /// Like `serve`, but refuses a request that was resent after a restart, since it may have taken effect already.
    fn serve_once<T>(
        &self,
        request: &Request,
        call: impl FnOnce(&Thread) -> Result<T>,
    ) -> Result<T> {
        refuse_repeat(request).and_then(|()| self.serve(request, call))
    }

    fn serve_once_or_pretend<T>(
        &self,
        request: &Request,
        call: impl FnOnce(&Thread) -> Result<T>,
        pretend: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        refuse_repeat(request).and_then(|()| self.serve_or_pretend(request, call, pretend))
    }

    /// Called with no lock held, because printing may itself write to the view.
    fn explain(&self, thread: &Thread, failure: &Failure) {
        let sentence: &str = match failure {
            Failure::Denied(sentence) => sentence,
            Failure::Unrecorded(sentence) => sentence,
            Failure::Os(rustix::io::Errno::STALE) => {
                return thread.is_retrying.store(true, Ordering::Relaxed);
            }
            Failure::Os(_) => return,
        };
        self.notices.tell(notice::Subject::Process(thread.subject()), sentence);
    }

    /// Called with no lock held.
    fn follow_up(&self) {
        for (process, sentence) in self.view.follow_up() {
            self.notices.tell(notice::Subject::Process(process), &sentence);
        }
    }

    /// Most requests for attributes need no decision, and so their caller is not looked for.
    fn decide_kept_name(&self, request: &Request, node: INodeNo) -> Result<()> {
        if !self.view.is_undecided(node.0) {
            return Ok(());
        }
        match self.callers.identify(request.pid()) {
            Requester::Workload(thread) => self.view.decide_kept_name(&thread, node.0),
            Requester::Builder | Requester::Events => Ok(()),
            Requester::Unknown => Err(rustix::io::Errno::STALE.into()),
        }
    }

    fn handle(&self, handle: FileHandle) -> Result<Arc<Handle>> {
        lock(&self.view.handles).get(handle.0)
    }

    /// Changes an open file. That was decided at the open, so it is refused only if it cannot be saved first, or would
    /// spoil an index of git's. `data` is what a write puts there.
    fn edit<T>(
        &self,
        request: &Request,
        handle: FileHandle,
        (edit, data): (Edit, Option<&[u8]>),
        change: impl FnOnce(&Handle) -> Result<T>,
    ) -> Result<T> {
        let handle = self.handle(handle)?;
        if self.view.has_lost_its_actor(&handle)
            && let Requester::Workload(thread) = self.callers.identify(request.pid())
        {
            self.view.note_actor(&handle, &thread);
        }
        let effect = || self.view.edit_open_file(&handle, edit, || change(&handle));
        match self.view.unless_it_spoils_an_index(&handle, (edit, data), effect) {
            Err(denial @ Failure::Denied(_)) => self.serve(request, |_| Err(denial)),
            other => other,
        }
    }

    fn sync(&self, handle: FileHandle, data_only: bool, reply: ReplyEmpty) {
        let sync = |handle: Arc<Handle>| {
            if data_only { Ok(handle.file.sync_data()?) } else { Ok(handle.file.sync_all()?) }
        };
        answer!(reply, self.handle(handle).and_then(sync), |()| reply.ok());
    }
}

/// Refuses a resent request, with the error that a kernel which cannot resend gives.
fn refuse_repeat(request: &Request) -> Result<()> {
    if connection::is_repeated(request.request_id()) {
        Err(rustix::io::Errno::CONNABORTED.into())
    } else {
        Ok(())
    }
}

fn requested_lock(handle: FileHandle, owner: LockOwner, range: Range, kind: i32, pid: u32) -> Lock {
    Lock { owner: owner.0, handle: handle.0, pid, range, kind: LockKind::from_raw(kind) }
}

fn send_entry(reply: ReplyEntry, result: Result<Attributes>) {
    answer!(reply, result, |Attributes { attr, attr_time, name_time }| {
        reply.entry_with_ttls(&attr_time, &name_time, &attr, Generation(0))
    });
}

fn send_attributes(reply: ReplyAttr, result: Result<Attributes>) {
    answer!(reply, result, |found| reply.attr(&found.attr_time, &found.attr));
}

fn send_created(reply: ReplyCreate, result: Result<(Attributes, u64)>) {
    answer!(reply, result, |(Attributes { attr, attr_time, name_time }, handle)| {
        let (handle, flags) = (FileHandle(handle), FopenFlags::empty());
        reply.created_with_ttls(&attr_time, &name_time, &attr, Generation(0), handle, flags)
    });
}

/// A caller that has no `room` asks for the size.
fn send_extended(reply: ReplyXattr, room: u32, result: Result<Vec<u8>>) {
    answer!(reply, result, |bytes| match bytes.len() as u32 {
        size if room == 0 => reply.size(size),
        size if size > room => reply.error(Errno::ERANGE),
        _ => reply.data(&bytes),
    });
}

#[rustfmt::skip]
impl Filesystem for Server {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        // Truncation is part of the open's decision; a new time drops cached pages; locks come here.
        let needed = InitFlags::FUSE_ATOMIC_O_TRUNC | InitFlags::FUSE_AUTO_INVAL_DATA
            | InitFlags::FUSE_FLOCK_LOCKS | InitFlags::FUSE_POSIX_LOCKS | InitFlags::FUSE_PARALLEL_DIROPS;
        // The kernel would otherwise ask for a file's capabilities before each write. The real write clears them.
        let needed = needed | InitFlags::FUSE_HANDLE_KILLPRIV_V2;
        let lacking = |what: String| std::io::Error::other(format!("this kernel's FUSE lacks {what}"));
        config.add_capabilities(needed).map_err(|missing| lacking(format!("{missing:?}")))?;
        config.set_max_write(MAX_WRITE_BYTES).map_err(|_| lacking("large writes".into()))?;
        Ok(())
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> std::result::Result<(), Errno> {
        self.locks.interrupt(request);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let _guard = self.readers.begin();
        let known = self.view.candidate_node(parent.0, name);
        let requester = self.callers.identify(request.pid());
        let result = match &requester {
            Requester::Events => self.view.pretend_look_up(parent.0, name),
            Requester::Builder => self.view.look_up(None, parent.0, name),
            Requester::Workload(thread) => (self.view.look_up(Some(thread), parent.0, name))
                .inspect_err(|failure| self.explain(thread, failure)),
            Requester::Unknown => Err(rustix::io::Errno::ACCESS.into()),
        };
        if result.as_ref().is_err_and(|failure| !failure.is_absence()) {
            self.view.note_failed_lookup(parent.0, name);
        }
        let known = known.filter(|node| !self.view.ahead.note_lookup(*node, result.is_err()));
        match (result, requester) {
            // A `stat` must come here too, to be sent back. The kernel would not repeat a lookup for a new name.
            (Ok(found), _) if self.view.is_entered(request.pid(), parent.0) => {
                send_entry(reply, Ok(Attributes { attr_time: Duration::ZERO, ..found }))
            }
            (Ok(found), Requester::Workload(_)) if self.view.ahead.has_name(name) => {
                let node = found.attr.ino.0;
                let reply = Box::new(|| send_entry(reply, Ok(found)));
                self.view.decide_ahead(request.pid(), node, known == Some(node), reply)
            }
            (result, _) => send_entry(reply, result),
        }
    }

    /// Several may come in one request, so this takes no `RequestGuard`. It never blocks.
    fn forget(&self, _: &Request, node: INodeNo, lookups: u64) {
        self.view.forget(node.0, lookups);
    }

    fn getattr(&self, request: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let _guard = self.readers.begin();
        send_back_to_the_mount!(self, request, node, reply);
        send_attributes(reply, match self.decide_kept_name(request, node).and_then(|()| self.view.attributes(node.0)) {
            Err(denial @ Failure::Denied(_)) => self.serve(request, |_| Err(denial)),
            other => other,
        });
    }

    fn setattr(
        &self, request: &Request, node: INodeNo, mode: Option<u32>, uid: Option<u32>, gid: Option<u32>,
        size: Option<u64>, accessed: Option<TimeOrNow>, modified: Option<TimeOrNow>,
        _: Option<SystemTime>, handle: Option<FileHandle>, _: Option<SystemTime>, _: Option<SystemTime>,
        _: Option<SystemTime>, _: Option<BsdFileFlags>, _: bool, reply: ReplyAttr,
    ) {
        let _guard = self.readers.begin();
        send_back_to_the_mount!(self, request, node, reply);
        let changes = Changes { mode, uid, gid, size, accessed, modified, handle: handle.map(|open| open.0) };
        let change = |thread: &Thread| self.view.change(thread, node.0, &changes);
        send_attributes(reply, self.serve_or_pretend(request, change, || self.view.pretend_change(node.0)));
    }

    fn access(&self, request: &Request, node: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        let _guard = self.readers.begin();
        send_back_to_the_mount!(self, request, node, reply);
        let access = Access::from_bits_truncate(mask.bits() as _);
        let result = self.serve(request, |thread| self.view.test_access(thread, node.0, access));
        answer!(reply, result, |()| reply.ok());
    }

    fn statfs(&self, _: &Request, node: INodeNo, reply: ReplyStatfs) {
        let _guard = self.readers.begin();
        answer!(reply, self.view.capacity(node.0), |disk| reply.statfs(
            disk.f_blocks, disk.f_bfree, disk.f_bavail, disk.f_files, disk.f_ffree,
            disk.f_bsize as u32, disk.f_namemax as u32, disk.f_frsize as u32,
        ));
    }

    fn readlink(&self, request: &Request, node: INodeNo, reply: ReplyData) {
        let _guard = self.readers.begin();
        let result = self.serve(request, |thread| self.view.read_link(thread, node.0));
        answer!(reply, result, |target| reply.data(&target));
    }

    fn mknod(
        &self, request: &Request, parent: INodeNo, name: &OsStr, mode: u32, _: u32, _: u32, _: Owner,
        reply: ReplyEntry,
    ) {
        let _guard = self.readers.begin();
        send_back_to_the_mount!(self, request, parent, reply);
        let make = |thread: &Thread| self.view.make_special(thread, (parent.0, name), mode);
        send_entry(reply, self.serve_once_or_pretend(request, make, || self.view.pretend_create(parent.0, name)));
    }

    fn mkdir(&self, request: &Request, parent: INodeNo, name: &OsStr, mode: u32, _: u32, _: Owner, reply: ReplyEntry) {
        let _guard = self.readers.begin();
        send_back_to_the_mount!(self, request, parent, reply);
        let make = |thread: &Thread| self.view.make_folder(thread, (parent.0, name), mode);
        send_entry(reply, self.serve_once_or_pretend(request, make, || self.view.pretend_create(parent.0, name)));
    }

    fn symlink(&self, request: &Request, parent: INodeNo, name: &OsStr, target: &Path, _: Owner, reply: ReplyEntry) {
        let _guard = self.readers.begin();
        send_back_to_the_mount!(self, request, parent, reply);
        send_entry(reply, self.serve_once(request, |thread| self.view.make_symlink(thread, (parent.0, name), target)));
    }

    fn link(&self, request: &Request, node: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let _guard = self.readers.begin();
        send_back_to_the_mount!(self, request, parent, reply);
        send_entry(reply, self.serve_once(request, |thread| self.view.link(thread, node.0, (parent.0, name))));
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let _guard = self.readers.begin();
        send_back_to_the_mount!(self, request, parent, reply);
        let remove = |thread: &Thread| self.view.remove(thread, (parent.0, name), false);
        let result = self.serve_once_or_pretend(request, remove, || self.view.pretend_remove(parent.0, name));
        answer!(reply, result, |()| reply.ok());
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let _guard = self.readers.begin();
        send_back_to_the_mount!(self, request, parent, reply);
        let remove = |thread: &Thread| self.view.remove(thread, (parent.0, name), true);
        let result = self.serve_once_or_pretend(request, remove, || self.view.pretend_remove(parent.0, name));
        answer!(reply, result, |()| reply.ok());
    }

    fn rename(
        &self, request: &Request, parent: INodeNo, name: &OsStr, new_parent: INodeNo, new_name: &OsStr,
        flags: RenameFlags, _: Option<Owner>, reply: ReplyEmpty,
    ) {
        let _guard = self.readers.begin();
        send_back_to_the_mount!(self, request, parent, reply);
        let flags = rustix::fs::RenameFlags::from_bits_retain(flags.bits());
        // On this error the kernel drops both names. Otherwise the old one would lead to the file for a while.
        if connection::is_repeated(request.request_id()) && self.view.is_absent(parent.0, name) {
            return reply.error(Errno::ENOENT);
        }
        let rename = |thread: &Thread| self.view.rename(thread, (parent.0, name), (new_parent.0, new_name), flags);
        let pretend = || self.view.pretend_rename((parent.0, name), (new_parent.0, new_name));
        answer!(reply, self.serve_once_or_pretend(request, rename, pretend), |()| reply.ok());
    }

    fn open(&self, request: &Request, node: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let _guard = self.readers.begin();
        send_back_to_the_mount!(self, request, node, reply);
        // `Call::Touch` gives the kernel the new time, after which it would not drop the old pages by itself.
        let keep_cache = flags.0 & libc::O_ACCMODE != libc::O_RDONLY;
        let pretend = || self.view.pretend().map(|()| Opened { handle: PRETENDED_HANDLE, keep_cache, needs_flush: false });
        let result = self.serve_or_pretend(request, |thread| self.view.open(thread, node.0, flags.0), pretend);
        answer!(reply, result, |Opened { handle, keep_cache, needs_flush }| {
            let mut flags = FopenFlags::empty();
            flags.set(FopenFlags::FOPEN_KEEP_CACHE, keep_cache);
            flags.set(FopenFlags::FOPEN_NOFLUSH, !needs_flush);
            reply.opened(FileHandle(handle), flags)
        });
    }

    fn create(
        &self, request: &Request, parent: INodeNo, name: &OsStr, mode: u32, _: u32, flags: i32, _: bool,
        _: Owner, reply: ReplyCreate,
    ) {
        let _guard = self.readers.begin();
        send_back_to_the_mount!(self, request, parent, reply);
        let result = self.serve_once(request, |thread| self.view.create(thread, (parent.0, name), mode, flags));
        send_created(reply, result);
    }

    fn tmpfile(
        &self, request: &Request, parent: INodeNo, mode: u32, _: u32, flags: i32, _: bool, _: Owner, reply: ReplyCreate,
    ) {
        let _guard = self.readers.begin();
        send_created(reply, self.serve(request, |thread| self.view.create_unnamed(thread, parent.0, mode, flags)));
    }

    fn read(
        &self, _: &Request, _: INodeNo, handle: FileHandle, offset: u64, size: u32, _: OpenFlags,
        _: Option<LockOwner>, reply: ReplyData,
    ) {
        let _guard = self.readers.begin();
        let result = self.handle(handle).and_then(|handle| handle.read(offset, size));
        answer!(reply, result, |data| reply.data(&data));
    }

    fn write(
        &self, request: &Request, node: INodeNo, handle: FileHandle, offset: u64, data: &[u8], how: WriteFlags,
        flags: OpenFlags, _: Option<LockOwner>, reply: ReplyWrite,
    ) {
        let _guard = self.readers.begin();
        let append = flags.0 & libc::O_APPEND != 0 && !how.contains(WriteFlags::FUSE_WRITE_CACHE);
        let once = if append { refuse_repeat(request) } else { Ok(()) };
        let edit = if append { Edit::Append } else { Edit::Write { offset, length: data.len() as u64 } };
        let result = once.and_then(|()| self.edit(request, handle, (edit, Some(data)), |it| it.write(offset, data, append)));
        answer!(reply, result, |written| {
            self.view.note_write(node.0, offset.saturating_add(written as u64));
            reply.written(written as u32)
        });
    }

    fn fallocate(
        &self, request: &Request, _: INodeNo, handle: FileHandle, offset: u64, length: u64, mode: i32,
        reply: ReplyEmpty,
    ) {
        let _guard = self.readers.begin();
        if handle.0 == PRETENDED_HANDLE {
            return reply.ok();
        }
        let mode = Allocation::from_bits_retain(mode as _);
        let allocate = |handle: &Handle| handle.change(|file| rustix::fs::fallocate(file, mode, offset, length));
        let edit = match mode - Allocation::KEEP_SIZE {
            plain if plain.is_empty() => Edit::Append,
            Allocation::PUNCH_HOLE | Allocation::ZERO_RANGE => Edit::Write { offset, length },
            _ => Edit::Whole,
        };
        answer!(reply, self.edit(request, handle, (edit, None), allocate), |()| reply.ok());
    }

    fn listxattr(&self, request: &Request, node: INodeNo, room: u32, reply: ReplyXattr) {
        let _guard = self.readers.begin();
        send_extended(reply, room, self.serve(request, |thread| self.view.list_extended(thread, node.0)));
    }

    fn getxattr(&self, request: &Request, node: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        let _guard = self.readers.begin();
        if let Some((name, is_moved)) = ahead::displaced_name(name) {
            let result = self.serve(request, |_| self.view.unmount_for_init(node.0, name, is_moved));
            return send_extended(reply, room, result.map(|()| Vec::new()));
        }
        let read = |thread: &Thread| self.view.read_extended(thread, node.0, name);
        send_extended(reply, room, check_namespace(name).and_then(|()| self.serve(request, read)));
    }

    fn setxattr(
        &self, request: &Request, node: INodeNo, name: &OsStr, value: &[u8], flags: i32, _: u32, reply: ReplyEmpty,
    ) {
        let _guard = self.readers.begin();
        let value = Some((value, XattrFlags::from_bits_retain(flags as _)));
        let set = |thread: &Thread| self.view.change_extended(thread, node.0, name, value);
        answer!(reply, check_namespace(name).and_then(|()| self.serve(request, set)), |()| reply.ok());
    }

    fn removexattr(&self, request: &Request, node: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let _guard = self.readers.begin();
        let remove = |thread: &Thread| self.view.change_extended(thread, node.0, name, None);
        let result = check_namespace(name).and_then(|()| self.serve_or_pretend(request, remove, || self.view.pretend()));
        answer!(reply, result, |()| reply.ok());
    }

    fn flock(
        &self, request: &Request, _: INodeNo, handle: FileHandle, _: LockOwner, kind: i32, _: u32,
        wait: bool, reply: ReplyEmpty,
    ) {
        let _guard = self.readers.begin();
        let handle = self.view.prepare_to_lock(handle.0);
        let wanted = handle.map(|handle| LockRequest::Flock(handle, LockKind::from_raw(kind)));
        answer!(reply, wanted, |wanted| self.locks.take(request.request_id(), wanted, wait, reply));
    }

    fn setlk(
        &self, request: &Request, _: INodeNo, handle: FileHandle, owner: LockOwner, start: u64, end: u64,
        kind: i32, pid: u32, wait: bool, reply: ReplyEmpty,
    ) {
        let _guard = self.readers.begin();
        let lock = requested_lock(handle, owner, Range { start, end }, kind, pid);
        self.locks.take(request.request_id(), LockRequest::Fcntl(lock), wait, reply);
    }

    fn getlk(
        &self, _: &Request, _: INodeNo, handle: FileHandle, owner: LockOwner, start: u64, end: u64,
        kind: i32, pid: u32, reply: ReplyLock,
    ) {
        let _guard = self.readers.begin();
        let wanted = requested_lock(handle, owner, Range { start, end }, kind, pid);
        answer!(reply, self.view.test_lock(wanted), |blocker| {
            let Lock { range, kind, pid, .. } = blocker.unwrap_or(Lock { kind: LockKind::Unlock, ..wanted });
            reply.locked(range.start, range.end, kind.as_raw(), pid)
        });
    }

    fn flush(&self, request: &Request, node: INodeNo, handle: FileHandle, owner: LockOwner, reply: ReplyEmpty) {
        let _guard = self.readers.begin();
        self.view.flush(node.0, handle.0, owner.0);
        // A shell closes a copy of the descriptor before anything is written, and that empty file is not meant.
        if let Ok(handle) = self.handle(handle)
            && handle.is_of_a_substitute.load(Ordering::Relaxed) && handle.has_written.load(Ordering::Relaxed)
        {
            let _ = self.serve(request, |thread| { self.view.review_after_close(Some(thread), &handle); Ok(()) });
        }
        reply.ok();
    }

    fn fsync(&self, _: &Request, _: INodeNo, handle: FileHandle, data_only: bool, reply: ReplyEmpty) {
        let _guard = self.readers.begin();
        self.sync(handle, data_only, reply);
    }

    fn release(
        &self, _: &Request, node: INodeNo, handle: FileHandle, _: OpenFlags, _: Option<LockOwner>, _: bool,
        reply: ReplyEmpty,
    ) {
        let _guard = self.readers.begin();
        self.view.release(node.0, handle.0);
        self.follow_up();
        reply.ok();
    }

    fn opendir(&self, request: &Request, node: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let _guard = self.readers.begin();
        send_back_to_the_mount!(self, request, node, reply);
        let result = self.serve(request, |thread| self.view.open_folder(thread, node.0));
        answer!(reply, result, |(handle, cache)| {
            let mut flags = FopenFlags::empty();
            flags.set(FopenFlags::FOPEN_CACHE_DIR, cache != ListingCache::Unused);
            flags.set(FopenFlags::FOPEN_KEEP_CACHE, cache == ListingCache::Current);
            reply.opened(FileHandle(handle), flags)
        });
    }

    fn readdir(&self, _: &Request, _: INodeNo, handle: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let _guard = self.readers.begin();
        let result = self.view.list(handle.0, offset, |name, kind, inode, next| {
            reply.add(INodeNo(inode), next, file_type(kind), name)
        });
        answer!(reply, result, |()| reply.ok());
    }

    fn fsyncdir(&self, _: &Request, _: INodeNo, handle: FileHandle, data_only: bool, reply: ReplyEmpty) {
        let _guard = self.readers.begin();
        self.sync(handle, data_only, reply);
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        let _guard = self.readers.begin();
        self.view.close(handle.0);
        reply.ok();
    }
}
