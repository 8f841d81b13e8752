//! Making and removing names.

use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, PoisonError};

use bulkhead_checkpoint::proto::FileOperation as Operation;
use bulkhead_checkpoint::text;
use bulkhead_substitutes::Version;
use rustix::fs::{AtFlags, CWD, FileType};
use rustix::io::Errno;

use super::diverting::Located;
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
        self.make(thread, place, Operation::CreateDir, None, |folder, name| {
            rustix::fs::mkdirat(folder, name, safe_mode(mode, true))
        })
    }

    /// The kernel joins the ends of a pipe or a socket within the view, never with those on the host.
    pub fn make_special(&self, thread: &Thread, place: Place<'_>, mode: u32) -> Result<Attributes> {
        let kind = FileType::from_raw_mode(mode);
        if !matches!(kind, FileType::RegularFile | FileType::Fifo | FileType::Socket) {
            return Err(Errno::PERM.into());
        }
        self.make(thread, place, Operation::WriteContent, None, |folder, name| {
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
        self.make(thread, place, Operation::Symlink, Some(target), |folder, name| {
            rustix::fs::symlinkat(target, folder, name)
        })
    }

    pub fn link(&self, thread: &Thread, id: u64, (parent, name): Place<'_>) -> Result<Attributes> {
        let _paths = self.hold_paths();
        let found = self.find(id)?;
        let Located { path: old, pinned, .. } = &found;
        let new = self.path_in(parent, name)?;
        let place = self.look_at(&new)?;
        let real = place.path.clone();
        self.ahead.check_new_name(old, &real, true)?;
        let accesses = accesses::hard_link(self.searcher(thread), old, found.info, &real);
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
        let is_known = |path: &Path| path == real || found.is_known();
        self.enforce_or_divert(thread, accesses, is_known, |diversions| {
            // The other name would be a way round the substitute. On this error a program copies the file instead.
            if found.is_diverted_by(diversions)
                || place.is_diverted_by(diversions)
                || diversions.masked.is_some()
            {
                if found.info.link_count == 0 {
                    let path = text::as_text(&real);
                    let notice = format!("a rule masks or reviews '{path}', so it cannot be made from an unnamed file. Write it under its name.");
                    self.follow_ups.tell_once(thread, text::printable(&notice));
                }
                return Err(Errno::XDEV.into());
            }
            if self.is_an_index(old) || self.is_an_index(&real) {
                return Err(Errno::XDEV.into());
            }
            self.after_saving(thread, Mutation::Create { path: &real, is_folder: false }, link)
        })?;
        lock(&self.hard_links).linked(pinned.identity(), old, &real);
        self.expire_attributes(id);
        let metadata = pinned.file.metadata()?;
        if found.info.link_count > 0 {
            return self.enter_created(&new, &real, &metadata);
        }
        // It was made with no name. Its node gets this one, so that its descriptors are decided by it.
        self.enforcer.case_folding.note_made(&real);
        self.store_handles_at(&new);
        lock(&self.nodes).give_name(id, &new);
        self.enter(&new, &real, &metadata, None)
    }

    pub fn remove(
        &self,
        thread: &Thread,
        (parent, name): Place<'_>,
        is_folder: bool,
    ) -> Result<()> {
        let _paths = self.hold_paths();
        let path = self.path_in(parent, name)?;
        if is_folder {
            self.ahead.end_hold(&path);
        }
        let found = self.locate(&path)?;
        let Located { path: real, pinned, .. } = &found;
        let is_newly_created = self.is_newly_created(thread, &path, pinned);
        let accesses = accesses::remove(real, found.info, is_folder, is_newly_created);
        let unname = || {
            let mut nodes = lock(&self.nodes);
            if let Some((_, node)) = nodes.at(&path)
                && !pinned.metadata.is_file()
            {
                node.deleted_file = pinned.file.try_clone().ok().map(Arc::new);
            }
            nodes.unname(&path);
            nodes.try_to_save();
        };
        let remove = || {
            let (folder, name) = disk::parent(&path)?;
            let flags = if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() };
            self.store_handles_at(&path);
            rustix::fs::unlinkat(folder, name, flags)?;
            unname();
            Ok(())
        };
        self.enforce_or_divert(
            thread,
            accesses,
            |_| found.is_known(),
            |diversions| {
                let is_diverted = if is_folder {
                    self.keeps_held_deletions(real)?
                } else {
                    found.is_diverted_by(diversions)
                };
                if !is_diverted {
                    return self.after_saving(
                        thread,
                        Mutation::Remove { path: real, info: found.info },
                        remove,
                    );
                }
                self.store_handles_at(&path);
                self.divert(thread, real, |it| {
                    let substitute = self.begin_change(thread, it, real, diversions, false)?;
                    self.note_deleted(thread, it, substitute).map(|()| unname())
                })
            },
        )?;
        self.expire_real_name(&path, real);
        Ok(())
    }

    /// Whether a folder is empty only in the box. It fails if the folder is empty only on the host.
    fn keeps_held_deletions(&self, folder: &Path) -> Result<bool> {
        let Some(substitutes) = &self.substitutes else { return Ok(false) };
        let pending = substitutes.pending_in(folder)?;
        let is_emptied = || -> Result<bool> {
            Ok(pending.iter().all(|it| it.is_deleted)
                && disk::children(folder)?.1.len() == pending.len())
        };
        if pending.is_empty() || is_emptied()? {
            Ok(!pending.is_empty())
        } else {
            Err(Errno::NOTEMPTY.into())
        }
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
        self.ahead.forget(path);
        self.store_handles_at(path);
        lock(&self.nodes).unname(path);
        self.enter(path, real, metadata, None)
    }

    /// `target` is that of a symbolic link. A folder is always made on the host, since an empty one does nothing.
    fn make(
        &self,
        thread: &Thread,
        (parent, name): Place<'_>,
        operation: Operation,
        target: Option<&Path>,
        make: impl FnOnce(OwnedFd, &OsStr) -> rustix::io::Result<()>,
    ) -> Result<Attributes> {
        let path = self.path_in(parent, name)?;
        // A folder cannot be made while the host still has the file that the box has deleted.
        if operation == Operation::CreateDir
            && self.substitutes.as_ref().is_some_and(|it| it.has(&path))
        {
            let _paths = self.paths.write().unwrap_or_else(PoisonError::into_inner);
            self.finish_deletions(&path);
        }
        let _paths = self.hold_paths();
        let path = self.path_in(parent, name)?;
        let place = self.look_at(&path)?;
        if place.found.is_some() {
            return Err(Errno::EXIST.into());
        }
        let real = &place.path;
        let is_folder = operation == Operation::CreateDir;
        let accesses = [Access::new(operation, real)];
        let made = self.enforce_or_divert(
            thread,
            accesses,
            |_| place.is_known(),
            |diversions| {
                match (&place.deleted, target) {
                    (None, _) if is_folder || diversions.held.is_empty() => {
                        let (folder, name) = disk::parent(&path)?;
                        self.after_saving(
                            thread,
                            Mutation::Create { path: real, is_folder },
                            || Ok(make(folder, name)?),
                        )?;
                    }
                    (Some(deleted), _) if is_folder && deleted.is_a_deleted_folder() => {
                        self.divert(thread, real, |it| it.substitutes.remove(&it.lock, real))?
                    }
                    (_, Some(target)) => {
                        self.follow_ups.review(Some(thread), real);
                        return self.divert_creation(
                            thread,
                            real,
                            &Version::Link(target.into()),
                            diversions,
                        );
                    }
                    _ => {
                        return Err(self.cannot_divert(
                            thread,
                            real,
                            "only a file or a link can stand in for the host's file",
                        ));
                    }
                }
                PinnedFile::at(&path)
            },
        )?;
        self.enter_created(&path, real, &made.metadata)
    }
}
