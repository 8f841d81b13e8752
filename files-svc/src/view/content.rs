//! Opening files and folders, and reading links.

use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bulkhead_change_store::Edit;
use bulkhead_checkpoint::proto::FileOperation as Operation;
use bulkhead_substitutes::Version;
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::diverting::Located;
use super::saving::Mutation;
use super::{Attributes, ListingCache, View};
use crate::accesses::{self, Access};
use crate::callers::Thread;
use crate::disk::{self, Identity, safe_mode};
use crate::failure::Result;
use crate::handles::Handle;
use crate::journal::Opening;
use crate::lock;
use crate::lock_table::LockKind;
use crate::newly_created::NewlyCreated;
use crate::pinned_file::{self, PinnedFile, Stamp};

/// Bounds the wait for writers at the box's end, since a handle whose close was lost in a restart never closes.
const LAST_WRITES_TIMEOUT: Duration = Duration::from_secs(3);

/// A file that is made with `O_TMPFILE` is decided by this name in its folder.
const UNNAMED: &str = "#unnamed";

pub(crate) struct Opened {
    pub handle: u64,
    /// The pages that the kernel holds are still those of the real file.
    pub keep_cache: bool,
    /// Each close must be reported as it is made, because it can end a process's locks. Plain reading is spared that
    /// round trip. A shared lock that is then taken still ends with the file's last descriptor.
    pub needs_flush: bool,
}

/// What an open asks for.
#[derive(Clone, Copy)]
struct OpenIntent(OFlags);

impl OpenIntent {
    fn new(flags: i32) -> Self {
        Self(OFlags::from_bits_retain(flags as u32))
    }

    fn reads(self) -> bool {
        self.0 & OFlags::RWMODE != OFlags::WRONLY
    }

    fn writes(self) -> bool {
        self.0 & OFlags::RWMODE != OFlags::RDONLY
    }

    fn changes(self) -> bool {
        self.writes() || self.0.contains(OFlags::TRUNC)
    }

    fn accesses(self, path: &Path, creates: bool) -> Vec<Access> {
        accesses::open(path, self.reads(), self.changes(), creates)
    }

    /// Appending is applied to each write, since the caller can switch it on and off.
    fn real_flags(self) -> OFlags {
        self.0 & (OFlags::RWMODE | OFlags::TRUNC) | OFlags::CLOEXEC
    }
}

impl View {
    pub fn open(&self, thread: &Thread, id: u64, flags: i32) -> Result<Opened> {
        let _paths = self.hold_paths();
        let found = self.find(id)?;
        let Located { path, pinned, .. } = &found;
        self.check_not_stale(thread, id, pinned)?;
        let intent = OpenIntent::new(flags);
        let mut accesses = intent.accesses(path, false);
        if let Some(read) = accesses.first_mut().filter(|_| intent.reads()) {
            read.refusal = Self::refusal_for_git(thread, &found);
        }
        let accesses = self.to_open_by_every_name(thread, &found, accesses);
        let open = |pinned: &PinnedFile| {
            let newly_created =
                if intent.changes() { self.claim_newly_created(thread, id) } else { None };
            NewlyCreated::change(newly_created.as_ref(), &pinned.file, || {
                pinned.open(intent.real_flags())
            })
        };
        let mut is_a_substitute = found.substitute.is_some();
        let file = self.enforce_or_divert(
            thread,
            accesses,
            |_| found.is_known(),
            |diversions| {
                if intent.reads() {
                    self.check_read(thread, &found, diversions)?;
                }
                if intent.changes() && found.is_diverted_by(diversions) {
                    is_a_substitute = true;
                    self.divert_edit(thread, (id, &found), diversions, open)
                } else if intent.0.contains(OFlags::TRUNC) {
                    let mutation =
                        Mutation::Edit { node: id, file: &pinned.file, edit: Edit::Resize(0) };
                    self.after_saving(thread, mutation, || open(pinned))
                } else {
                    open(pinned)
                }
            },
        )?;
        if pinned.info().has_other_names() {
            lock(&self.nodes).note_other_names(id);
        }
        let metadata = file.metadata()?;
        let keep_cache = self.check_cache(id, &file, Stamp::of(&metadata));
        let needs_flush = intent.writes() || self.has_locks(pinned.identity());
        let handle = self.keep_open(thread, id, file, &metadata, intent, is_a_substitute)?;
        Ok(Opened { handle, keep_cache, needs_flush })
    }

    pub fn create(
        &self,
        thread: &Thread,
        (parent, name): (u64, &OsStr),
        mode: u32,
        flags: i32,
    ) -> Result<(Attributes, u64)> {
        let _paths = self.hold_paths();
        let path = self.path_in(parent, name)?;
        let place = self.look_at(&path)?;
        let real = &place.path;
        let intent = OpenIntent::new(flags);
        // It has appeared since the lookup, and must be opened as the existing file it is.
        let appeared = if intent.0.contains(OFlags::EXCL) { Errno::EXIST } else { Errno::STALE };
        if place.found.is_some() {
            return Err(appeared.into());
        }
        let create = || {
            let (folder, name) = disk::parent(&path)?;
            let flags = intent.real_flags() | OFlags::CREATE | OFlags::EXCL;
            match rustix::fs::openat(folder, name, flags, safe_mode(mode, false)) {
                Err(Errno::EXIST) => Err(appeared.into()),
                other => Ok(File::from(other?)),
            }
        };
        let mut is_a_substitute = false;
        let file = self.enforce_or_divert(
            thread,
            intent.accesses(real, true),
            |_| place.is_known(),
            |diversions| {
                is_a_substitute = place.is_diverted_by(diversions);
                if !is_a_substitute {
                    return self.after_saving(
                        thread,
                        Mutation::Create { path: real, is_folder: false },
                        create,
                    );
                }
                // Its creator may write it even if its mode says otherwise.
                let empty = Version::File { mode: 0o600, bytes: Vec::new() };
                let file = self
                    .divert_creation(thread, real, &empty, diversions)?
                    .open(intent.real_flags())?;
                rustix::fs::fchmod(&file, safe_mode(mode, false))?;
                Ok(file)
            },
        )?;
        let metadata = file.metadata()?;
        let attributes = self.enter_created(&path, real, &metadata)?;
        let id = attributes.attr.ino.0;
        let newly_created = NewlyCreated::new(thread, &metadata);
        if let Some(node) = lock(&self.nodes).get(id) {
            node.newly_created = Some(newly_created);
        }
        Ok((attributes, self.keep_open(thread, id, file, &metadata, intent, is_a_substitute)?))
    }

    /// Makes a file that has no name until it is linked.
    pub fn create_unnamed(
        &self,
        thread: &Thread,
        parent: u64,
        mode: u32,
        flags: i32,
    ) -> Result<(Attributes, u64)> {
        let _paths = self.hold_paths();
        let folder = self.find(parent)?;
        let path = self.real_path(&folder.path.join(UNNAMED))?;
        let intent = OpenIntent::new(flags);
        let file = self.enforce_or_divert(
            thread,
            intent.accesses(&path, true),
            |_| true,
            |diversions| {
                // A substitute needs a name. On this error a program makes a file that has one.
                if !diversions.held.is_empty() {
                    return Err(Errno::OPNOTSUPP.into());
                }
                let flags = intent.real_flags() | OFlags::TMPFILE;
                let mode = safe_mode(mode, false);
                Ok(File::from(rustix::fs::openat(&folder.pinned.file, ".", flags, mode)?))
            },
        )?;
        let metadata = file.metadata()?;
        let id = lock(&self.nodes).enter_unnamed(&path, Identity::of(&metadata));
        let newly_created = NewlyCreated::new(thread, &metadata);
        if let Some(node) = lock(&self.nodes).get(id) {
            node.newly_created = Some(newly_created);
        }
        let mut attributes = self.report(id, &metadata)?;
        // The kernel shows the id as the inode number until it has asked for the attributes.
        attributes.attr.ino.0 = id;
        attributes.attr_time = Duration::ZERO;
        Ok((attributes, self.keep_open(thread, id, file, &metadata, intent, false)?))
    }

    pub fn open_folder(&self, thread: &Thread, id: u64) -> Result<(u64, ListingCache)> {
        let _paths = self.hold_paths();
        let found = self.find(id)?;
        let Located { path, pinned, .. } = &found;
        let access = Access::new(Operation::Enumerate, path);
        let folder = self
            .enforcer
            .enforce(thread, [access], || pinned.open(OFlags::RDONLY | OFlags::DIRECTORY))?;
        let cache = self.listing_cache(id, &found)?;
        let intent = OpenIntent(OFlags::RDONLY);
        Ok((self.keep_open(thread, id, folder, &pinned.metadata, intent, false)?, cache))
    }

    pub fn read_link(&self, thread: &Thread, id: u64) -> Result<Vec<u8>> {
        let _paths = self.hold_paths();
        let Located { path, pinned, .. } = self.find(id)?;
        self.enforcer.enforce(thread, [Access::new(Operation::ReadLink, &*path)], || {
            Ok(rustix::fs::readlinkat(&pinned.file, "", Vec::new())?.into_bytes())
        })
    }

    pub fn close(&self, handle: u64) {
        let Some(closed) = lock(&self.handles).remove(handle) else { return };
        self.note_closed(&closed);
        if closed.is_of_a_substitute.load(Ordering::Relaxed) && !self.has_other_writers(&closed) {
            self.review_after_close(None, &closed);
        }
        let mut nodes = lock(&self.nodes);
        nodes.close(&closed);
        // If this close is lost in a restart, the successor only holds one more file open. That could be noticed for a
        // writer, so its close is saved at once.
        if closed.writer.is_some() {
            nodes.try_to_save()
        } else {
            nodes.save_eventually()
        }
        drop(nodes);
        lock(&self.fd_store).remove(handle);
    }

    fn has_other_writers(&self, handle: &Handle) -> bool {
        let is_another =
            |other: &Arc<Handle>| other.number != handle.number && other.writer.is_some();
        lock(&self.nodes)
            .get(handle.opening().node)
            .is_some_and(|node| node.handles.iter().any(is_another))
    }

    /// Called when the box ends. Some kernels write a mapping back after its process is gone, and close the file only
    /// then.
    pub fn wait_for_writers(&self) {
        let deadline = Instant::now() + LAST_WRITES_TIMEOUT;
        while lock(&self.handles).has_a_writer() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Makes a handle for the open file, and saves what a restart needs to bring it back.
    fn keep_open(
        &self,
        thread: &Thread,
        id: u64,
        file: File,
        metadata: &Metadata,
        intent: OpenIntent,
        is_a_substitute: bool,
    ) -> Result<u64> {
        let newly_created =
            if intent.writes() { self.claim_newly_created(thread, id) } else { None };
        let writer = intent.writes().then(|| Arc::clone(&thread.origin.caller));
        let access = (intent.0 & OFlags::RWMODE).bits();
        // A substitute cannot be reopened by its node's path.
        let birth = if is_a_substitute { None } else { pinned_file::birth(metadata) };
        let mut nodes = lock(&self.nodes);
        let opening = Opening { node: id, access, birth };
        let handle = nodes.open(file, opening, writer, newly_created).ok_or(Errno::STALE)?;
        handle.is_of_a_substitute.store(is_a_substitute, Ordering::Relaxed);
        *lock(&handle.flock) = Some(LockKind::Unlock);
        nodes.save().inspect_err(|_| nodes.close(&handle))?;
        let is_named = nodes.get(id).is_some_and(|node| node.named);
        if !is_named || birth.is_none() || !handle.is_allowed_by(metadata.mode()) {
            lock(&self.fd_store).add([&handle]);
        }
        drop(nodes);
        if intent.writes() {
            self.note_actor(&handle, thread);
        }
        let number = handle.number;
        lock(&self.handles).add(handle);
        Ok(number)
    }
}
