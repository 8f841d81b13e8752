//! Making and removing names.

use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use bulkhead_checkpoint::proto::FileOperation as Operation;
use rustix::fs::{AtFlags, CWD, FileType};
use rustix::io::Errno;

use super::saving::Mutation;
use super::{Attributes, View};
use crate::accesses::{self, Access};
use crate::callers::Thread;
use crate::disk::{self, safe_mode};
use crate::failure::Result;
use crate::lock;
use crate::newly_created::NewlyCreated;
use crate::pinned_file::PinnedFile;

/// A folder's node, and a name in it.
type Place<'a> = (u64, &'a OsStr);

impl View {
    pub fn make_folder(&self, thread: &Thread, place: Place<'_>, mode: u32) -> Result<Attributes> {
        self.make(thread, place, Operation::CreateDir, |folder, name| {
            rustix::fs::mkdirat(folder, name, safe_mode(mode, true))
        })
    }

    /// The kernel joins the ends of a pipe or a socket within the view, never with those on the host.
    pub fn make_special(&self, thread: &Thread, place: Place<'_>, mode: u32) -> Result<Attributes> {
        let kind = FileType::from_raw_mode(mode);
        if !matches!(kind, FileType::RegularFile | FileType::Fifo | FileType::Socket) {
            return Err(Errno::PERM.into());
        }
        self.make(thread, place, Operation::WriteContent, |folder, name| {
            rustix::fs::mknodat(folder, name, kind, safe_mode(mode, false), 0)
        })
    }

    /// The target needs no decision: whatever is reached through a link is decided by its own path.
    pub fn make_symlink(
        &self,
        thread: &Thread,
        place: Place<'_>,
        target: &Path,
    ) -> Result<Attributes> {
        self.make(thread, place, Operation::Symlink, |folder, name| {
            rustix::fs::symlinkat(target, folder, name)
        })
    }

    pub fn link(&self, thread: &Thread, id: u64, (parent, name): Place<'_>) -> Result<Attributes> {
        let _paths = self.hold_paths();
        let (old, pinned) = self.find(id)?;
        let new = self.path_in(parent, name)?;
        let real = self.real_path(&new)?;
        let accesses = accesses::hard_link(&self.hard_links, &old, pinned.info(), &real);
        let link = || {
            let (folder, name) = disk::parent(&new)?;
            Ok(rustix::fs::linkat(
                CWD,
                pinned.handle_path(),
                folder,
                name,
                AtFlags::SYMLINK_FOLLOW,
            )?)
        };
        self.enforcer.enforce(thread, accesses, || {
            self.after_saving(thread, Mutation::Create { path: &real, is_folder: false }, link)
        })?;
        lock(&self.hard_links).linked(pinned.identity(), &old, &real);
        self.expire_attributes(id);
        self.enter_created(&new, &real, &pinned.file.metadata()?)
    }

    pub fn remove(
        &self,
        thread: &Thread,
        (parent, name): Place<'_>,
        is_folder: bool,
    ) -> Result<()> {
        let _paths = self.hold_paths();
        let path = self.path_in(parent, name)?;
        let pinned = PinnedFile::at(&path)?;
        let real = self.real_path_of(&path, &pinned)?;
        let accesses = accesses::remove(
            &real,
            pinned.info(),
            is_folder,
            self.is_newly_created(thread, &path, &pinned),
        );
        let mutation = Mutation::Remove { path: &real, info: pinned.info() };
        let remove = || {
            let (folder, name) = disk::parent(&path)?;
            let flags = if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() };
            self.store_handles_at(&path);
            rustix::fs::unlinkat(folder, name, flags)?;
            let mut nodes = lock(&self.nodes);
            if let Some((_, node)) = nodes.at(&path)
                && !pinned.metadata.is_file()
            {
                node.deleted_file = Some(Arc::new(pinned.file));
            }
            nodes.unname(&path);
            nodes.try_to_save();
            Ok(())
        };
        self.enforcer.enforce(thread, accesses, || self.after_saving(thread, mutation, remove))?;
        self.expire_real_name(&path, &real);
        Ok(())
    }

    pub(super) fn is_newly_created(
        &self,
        thread: &Thread,
        path: &Path,
        pinned: &PinnedFile,
    ) -> bool {
        let newly_created = match lock(&self.nodes).at(path) {
            Some((_, node)) if node.identity == pinned.identity() => node.newly_created.clone(),
            _ => None,
        };
        newly_created.is_some_and(|newly_created| newly_created.holds_for(thread, &pinned.metadata))
    }

    /// Called before a thread changes a node's file.
    pub(super) fn claim_newly_created(
        &self,
        thread: &Thread,
        id: u64,
    ) -> Option<Arc<NewlyCreated>> {
        let newly_created = lock(&self.nodes).get(id)?.newly_created.clone()?;
        newly_created.claim(thread)
    }

    /// Gives a created file a new node, since one that was deleted from outside may have had the same path and inode
    /// number.
    pub(super) fn enter_created(
        &self,
        path: &Path,
        real: &Path,
        metadata: &Metadata,
    ) -> Result<Attributes> {
        self.enforcer.case_folding.note_made(real);
        self.store_handles_at(path);
        lock(&self.nodes).unname(path);
        self.enter(path, real, metadata, None)
    }

    fn make(
        &self,
        thread: &Thread,
        (parent, name): Place<'_>,
        operation: Operation,
        make: impl FnOnce(OwnedFd, &OsStr) -> rustix::io::Result<()>,
    ) -> Result<Attributes> {
        let _paths = self.hold_paths();
        let path = self.path_in(parent, name)?;
        let real = self.real_path(&path)?;
        let mutation =
            Mutation::Create { path: &real, is_folder: operation == Operation::CreateDir };
        self.enforcer.enforce(thread, [Access::new(operation, &real)], || {
            let (folder, name) = disk::parent(&path)?;
            self.after_saving(thread, mutation, || Ok(make(folder, name)?))
        })?;
        self.enter_created(&path, &real, &PinnedFile::at(&path)?.metadata)
    }
}
