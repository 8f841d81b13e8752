//! Looking a file up, and reading or changing its attributes.

use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, UNIX_EPOCH};

use bulkhead_change_store::Edit;
use bulkhead_checkpoint::proto::FileOperation as Operation;
use fuser::{FileAttr, FileType, INodeNo, TimeOrNow};
use rustix::fs::{
    Access as AccessMode, AtFlags, CWD, FileType as Kind, OFlags, StatVfs, Timespec, Timestamps,
};
use rustix::io::Errno;

use super::View;
use super::diverting::Located;
use super::keeping::{KEPT_TIME, keeps_attributes};
use super::saving::Mutation;
use crate::accesses::{self, Access};
use crate::callers::Thread;
use crate::disk::{FileInfo, Identity, safe_mode};
use crate::failure::{Failure, Result};
use crate::newly_created::NewlyCreated;
use crate::nodes::{Nodes, TOP};
use crate::pinned_file::PinnedFile;
use crate::{edits, lock};

/// How long the kernel may answer from a lookup, for every caller, without a new decision. `keeping` gives
/// most files longer.
const CACHE_TIME: Duration = Duration::from_secs(1);

pub(crate) struct Attributes {
    pub attr: FileAttr,
    pub attr_time: Duration,
    pub name_time: Duration,
}

pub(crate) struct Changes {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub accessed: Option<TimeOrNow>,
    pub modified: Option<TimeOrNow>,
    pub handle: Option<u64>,
}

impl View {
    /// `thread` is absent for the launcher, which needs no decision.
    ///
    /// A lookup does not say what it is for, and a policy may permit a write and no read. So a file
    /// whose lookup is denied is still found, without attributes, and what follows is decided itself.
    pub fn look_up(
        &self,
        thread: Option<&Thread>,
        parent: u64,
        name: &OsStr,
    ) -> Result<Attributes> {
        let _paths = self.hold_paths();
        let path = self.path_in(parent, name)?;
        let mut found = self.locate(&path)?;
        let kind = found.pinned.metadata.file_type();
        let mut lookup_denial = None;
        let term = thread.and_then(|thread| self.admit_to_keep(thread, &found));
        if let Some(thread) = thread.filter(|_| term.is_none()) {
            let access = accesses::look_up(&found.path, kind.is_dir());
            match self.enforce_or_divert(
                thread,
                [access],
                |_| false,
                |it| Ok(!it.under_mask.is_empty()),
            ) {
                // The size must be that of what an open gives. If this fails, the open says why.
                Ok(true) if kind.is_file() && self.try_to_mask(&found.path) => {
                    found = self.locate(&path)?
                }
                Ok(_) => {}
                Err(Failure::Denied(denial)) if kind.is_file() || kind.is_symlink() => {
                    lookup_denial = Some(denial)
                }
                Err(failure) => return Err(failure),
            }
        }
        let earlier = lock(&self.nodes).at(&path).map(|(id, node)| (id, node.identity));
        let metadata = &found.pinned.metadata;
        let attributes = self.enter_in_term(&path, &found.path, metadata, lookup_denial, term)?;
        if let Some(((id, identity), replay)) = earlier.zip(self.replay.get())
            && identity != found.pinned.identity()
            && identity.format != libc::S_IFDIR
        {
            let edit = edits::Edit { replaced: Some(id), ..Default::default() };
            replay.add([((parent, name.into()), edit)]);
        }
        Ok(attributes)
    }

    /// Counts a lookup, which the caller must pass on to the kernel.
    pub(super) fn enter(
        &self,
        path: &Path,
        real: &Path,
        metadata: &Metadata,
        lookup_denial: Option<Arc<str>>,
    ) -> Result<Attributes> {
        self.enter_in_term(path, real, metadata, lookup_denial, None)
    }

    /// With a `term`, the kernel may keep the lookup.
    fn enter_in_term(
        &self,
        path: &Path,
        real: &Path,
        metadata: &Metadata,
        lookup_denial: Option<Arc<str>>,
        term: Option<u64>,
    ) -> Result<Attributes> {
        if metadata.is_dir() {
            self.enforcer.case_folding.folders.note_identity(real, Identity::of(metadata));
        }
        let mut nodes = lock(&self.nodes);
        let mut attributes = self.describe(&mut nodes, metadata)?;
        nodes.join_pipe(
            path,
            FileInfo { identity: Identity::of(metadata), link_count: metadata.nlink() },
        );
        let (id, is_new) = nodes.enter(path, Identity::of(metadata));
        nodes.set_lookup_denial(id, lookup_denial);
        nodes.keep_name(id, term);
        nodes.save()?;
        if term.is_some() {
            attributes.name_time = KEPT_TIME;
        }
        if path.as_os_str() != real.as_os_str() {
            // The watcher sees changes only under the real name, so the kernel may cache no other.
            attributes.attr_time = Duration::ZERO;
            attributes.name_time = Duration::ZERO;
        } else if is_new && self.is_watched(path, Identity::of(metadata)) {
            self.watcher.watch(id, path);
        }
        let node = nodes.get(id).ok_or(Errno::IO)?;
        // The kernel shows the id as the inode number until it has asked for the attributes.
        if attributes.attr.ino.0 != id {
            attributes.attr_time = Duration::ZERO;
        } else if keeps_attributes(node, metadata) {
            attributes.attr_time = KEPT_TIME;
        }
        if self.ahead.is_uncached(path, Identity::of(metadata)) {
            attributes.attr_time = Duration::ZERO;
            attributes.name_time = Duration::ZERO;
        }
        node.note_report(metadata);
        if node.lookup_denial.is_some() {
            attributes.attr_time = Duration::ZERO;
            attributes.name_time = Duration::ZERO;
            // A size of 0 would cut the file short for those who have it open.
            if node.handles.is_empty() {
                attributes.attr = self.blank(attributes.attr.kind);
                node.reported = None;
            }
        }
        drop(nodes);
        if metadata.is_dir()
            && let Some(time) = self.check_folder(id)
        {
            attributes.name_time = attributes.name_time.min(time);
        }
        attributes.attr.ino = INodeNo(id);
        Ok(attributes)
    }

    /// Needs no decision: the attributes were decided at the lookup, or come with an open file.
    pub fn attributes(&self, id: u64) -> Result<Attributes> {
        if id == TOP && !self.is_standalone {
            let attr = FileAttr { perm: 0o500, ..self.blank(FileType::Directory) };
            return Ok(Attributes { attr, attr_time: CACHE_TIME, name_time: CACHE_TIME });
        }
        let (file, lookup_denial) = match lock(&self.nodes).get(id) {
            Some(node) => (node.file(), node.lookup_denial.clone()),
            None => return Err(Errno::STALE.into()),
        };
        let metadata = match (file, lookup_denial) {
            (Some(file), _) => file.metadata()?,
            (None, Some(denial)) => return Err(Failure::Denied(denial)),
            (None, None) => {
                let _paths = self.hold_paths();
                self.find(id)?.pinned.metadata
            }
        };
        self.report(id, &metadata)
    }

    /// Changes the size, the mode or the times. The owner cannot be changed.
    pub fn change(&self, thread: &Thread, id: u64, changes: &Changes) -> Result<Attributes> {
        let Changes { mode, uid, gid, size, accessed, modified, handle } = *changes;
        if uid.is_some_and(|uid| uid != self.owner.0) || gid.is_some_and(|gid| gid != self.owner.1)
        {
            return Err(Errno::PERM.into());
        }
        let _paths = self.hold_paths();
        let handle = handle.map(|number| lock(&self.handles).get(number)).transpose()?;
        let writable = handle.filter(|handle| handle.writer.is_some());
        let found = match (&writable, mode) {
            // This was decided at the open, so it needs no path.
            (Some(handle), None) => {
                Located::plain(PathBuf::new(), PinnedFile::of(handle.file.try_clone()?)?)
            }
            _ => self.find(id)?,
        };
        let Located { path, pinned, .. } = &found;
        let sets_times = accessed.is_some() || modified.is_some();
        let is_writing = || {
            let caller = Some(&thread.origin.caller);
            let mut nodes = lock(&self.nodes);
            nodes
                .get(id)
                .is_some_and(|node| node.handles.iter().any(|open| open.writer.as_ref() == caller))
        };
        let mut accesses = Vec::new();
        if writable.is_none() && (size.is_some() || sets_times && !is_writing()) {
            accesses.push(Access::new(Operation::WriteContent, path));
        }
        if mode.is_some() {
            accesses.push(Access::new(Operation::SetPermissions, path));
        }
        if !accesses.is_empty() {
            accesses = accesses::on_every_name(self.searcher(thread), path, found.info, accesses);
        }
        let apply = |pinned: &PinnedFile| {
            match (size, &writable) {
                (Some(size), Some(handle)) if mode.is_none() => handle.file.set_len(size)?,
                (Some(size), _) => pinned.open(OFlags::WRONLY)?.set_len(size)?,
                (None, _) => {}
            }
            if let Some(mode) = mode {
                self.store_handles(lock(&self.nodes).get(id), |handle| !handle.is_allowed_by(mode));
                // A search for hard links may have lifted a folder's mode, and would put the old one back.
                let _search = pinned.metadata.is_dir().then(|| lock(&self.hard_links));
                rustix::fs::chmod(pinned.handle_path(), safe_mode(mode, pinned.metadata.is_dir()))?;
            }
            if sets_times {
                let times = Timestamps {
                    last_access: timespec_of(accessed),
                    last_modification: timespec_of(modified),
                };
                rustix::fs::utimensat(CWD, pinned.handle_path(), &times, AtFlags::empty())?;
            }
            Ok(())
        };
        let change = |pinned: &PinnedFile| -> Result<Metadata> {
            let newly_created = self.claim_newly_created(thread, id);
            NewlyCreated::change(newly_created.as_ref(), &pinned.file, || -> Result<()> {
                apply(pinned)
            })?;
            Ok(pinned.file.metadata()?)
        };
        let open_substitute = writable
            .as_ref()
            .filter(|it| mode.is_none() && it.is_of_a_substitute.load(Ordering::Relaxed));
        let metadata = self.enforce_or_divert(
            thread,
            accesses,
            |_| found.is_known(),
            |diversions| {
                if let Some(size) = size {
                    let edit = (Edit::Resize(size), None);
                    self.check_index_edit(&thread.origin.caller, (id, &pinned.file), edit)?;
                }
                if let Some(handle) = open_substitute {
                    self.edit_open_substitute(handle, || change(pinned))
                } else if pinned.metadata.is_file() && found.is_diverted_by(diversions) {
                    // While it is open for writing, its close asks for the review.
                    if !is_writing() {
                        self.follow_ups.review(Some(thread), path);
                    }
                    self.divert_edit(thread, (id, &found), diversions, change)
                } else if pinned.metadata.is_file() {
                    let edit = size.map_or(Edit::Attributes, Edit::Resize);
                    self.after_saving(
                        thread,
                        Mutation::Edit { node: id, file: &pinned.file, edit },
                        || change(pinned),
                    )
                } else if !diversions.held.is_empty()
                    && mode.is_some_and(|mode| mode & 0o702 != 0o700)
                {
                    // A folder has no substitute, and such a mode would switch its hooks off or open it to others.
                    Err(self.cannot_divert(thread, path, "it is a folder"))
                } else if mode.is_some() {
                    let is_folder = pinned.metadata.is_dir();
                    self.after_saving(thread, Mutation::SetMode { path, is_folder }, || {
                        change(pinned)
                    })
                } else {
                    self.as_own_change(&[path], Some(&pinned.file), || change(pinned))
                }
            },
        )?;
        self.report(id, &metadata)
    }

    /// Whether a file could be read or written is answered from its mode. Asking the policy would
    /// record a read or a write that never happened.
    pub fn test_access(&self, thread: &Thread, id: u64, mode: AccessMode) -> Result<()> {
        self.decide_kept_name(thread, id)?;
        let _paths = self.hold_paths();
        let Located { path, pinned, .. } = self.find(id)?;
        if let Some(denial) = lock(&self.nodes).get(id).and_then(|node| node.lookup_denial.clone())
        {
            return Err(Failure::Denied(denial));
        }
        rustix::fs::access(pinned.handle_path(), mode)?;
        let folder = pinned.metadata.is_dir();
        if folder && mode.contains(AccessMode::EXEC_OK) {
            lock(&self.nodes).note_entered(id);
        }
        let operation = if folder { Operation::ChangeDir } else { Operation::Exec };
        let access = mode
            .contains(AccessMode::EXEC_OK)
            .then(|| Access { folder, ..Access::new(operation, &*path) });
        self.enforcer.enforce(thread, access, || Ok(()))
    }

    pub fn capacity(&self, id: u64) -> Result<StatVfs> {
        let _paths = self.hold_paths();
        Ok(rustix::fs::fstatvfs(self.find(id)?.pinned.file)?)
    }

    /// Returns the attributes for a reply, and records that the kernel will have them.
    pub(super) fn report(&self, id: u64, metadata: &Metadata) -> Result<Attributes> {
        let mut nodes = lock(&self.nodes);
        let mut attributes = self.describe(&mut nodes, metadata)?;
        if let Some(node) = nodes.get(id) {
            node.note_report(metadata);
            if node.lookup_denial.is_some() {
                attributes.attr_time = Duration::ZERO;
            } else if keeps_attributes(node, metadata) {
                attributes.attr_time = KEPT_TIME;
            }
        }
        Ok(attributes)
    }

    fn describe(&self, nodes: &mut Nodes, metadata: &Metadata) -> Result<Attributes> {
        let hosts = self.substitutes.as_ref().and_then(|it| it.host_attributes(metadata));
        let metadata = hosts.as_ref().unwrap_or(metadata);
        let mut attr = FileAttr::try_from(metadata).map_err(|_| Errno::OVERFLOW)?;
        attr.ino = INodeNo(nodes.inode_number(metadata.dev(), metadata.ino()));
        (attr.uid, attr.gid) = self.owner;
        // The kernel does not know that a write to one name changes the others.
        let shared = metadata.is_file() && metadata.nlink() > 1;
        let attr_time = if shared { Duration::ZERO } else { CACHE_TIME };
        Ok(Attributes { attr, attr_time, name_time: CACHE_TIME })
    }

    /// Attributes that say nothing about a file but its kind.
    pub(super) fn blank(&self, kind: FileType) -> FileAttr {
        FileAttr {
            ino: INodeNo(TOP),
            size: 0,
            blocks: 0,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind,
            // The real mode is an attribute too.
            perm: 0o600,
            nlink: 1,
            uid: self.owner.0,
            gid: self.owner.1,
            rdev: 0,
            blksize: 4096,
            flags: 0,
        }
    }
}

pub(crate) fn file_type(kind: Kind) -> FileType {
    match kind {
        Kind::Directory => FileType::Directory,
        Kind::Symlink => FileType::Symlink,
        Kind::Fifo => FileType::NamedPipe,
        Kind::Socket => FileType::Socket,
        Kind::CharacterDevice => FileType::CharDevice,
        Kind::BlockDevice => FileType::BlockDevice,
        Kind::RegularFile | Kind::Unknown => FileType::RegularFile,
    }
}

fn timespec_of(time: Option<TimeOrNow>) -> Timespec {
    let special = |tv_nsec| Timespec { tv_sec: 0, tv_nsec };
    let since = |span: Duration| Timespec::try_from(span).unwrap_or_default();
    match time {
        None => special(rustix::fs::UTIME_OMIT),
        Some(TimeOrNow::Now) => special(rustix::fs::UTIME_NOW),
        Some(TimeOrNow::SpecificTime(time)) => match time.duration_since(UNIX_EPOCH) {
            Ok(after) => since(after),
            Err(before) => {
                Timespec::default().checked_sub(since(before.duration())).unwrap_or_default()
            }
        },
    }
}
