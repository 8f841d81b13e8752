//! Works on a substitute wherever a `@mask` or `@review` rule keeps the box from the host's file.
//!
//! Once a path has a substitute, every call on it gets that, whatever the verdict. A change is only made to the substitute
//! here. `review` says whether the host gets it.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bulkhead_checkpoint::proto::FileOperation as Operation;
use bulkhead_substitutes::{Author, Lock, Origin, Substitute, Version};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::View;
use crate::accesses::{Access, Searcher};
use crate::callers::Thread;
use crate::disk::FileInfo;
use crate::enforcer::Diversions;
use crate::failure::{Failure, Result};
use crate::handles::Handle;
use crate::journal::Opening;
use crate::lock;
use crate::pinned_file::PinnedFile;
use crate::substitutes::Substitutes;

/// A file that the box sees.
pub(super) struct Located {
    /// The path that it is decided by.
    pub path: PathBuf,
    /// The host's file, or its substitute's.
    pub pinned: PinnedFile,
    /// Of the host's file if both are regular ones, since the rules on its other names hold too.
    pub info: FileInfo,
    pub substitute: Option<Substitute>,
}

/// What the box sees at a name, which may be nothing.
pub(super) struct Name {
    pub path: PathBuf,
    pub found: Option<Located>,
    /// The record of a file that the box has deleted, and the host still has.
    pub deleted: Option<Substitute>,
}

/// One change of a substitute, during which the store is locked.
pub(super) struct Diverted<'a> {
    pub substitutes: &'a Substitutes,
    pub lock: Lock,
}

impl Located {
    pub fn plain(path: PathBuf, pinned: PinnedFile) -> Self {
        Self { path, info: pinned.info(), pinned, substitute: None }
    }

    /// Whether a `@mask` rule has nothing to hide here.
    pub fn is_known(&self) -> bool {
        self.substitute
            .as_ref()
            .map_or(!self.pinned.metadata.is_file(), |it| it.origin == Origin::Whole)
    }

    /// Whether a change must be made to a substitute. A file with no name left is of no use to the host.
    pub fn is_diverted_by(&self, diversions: &Diversions) -> bool {
        let metadata = &self.pinned.metadata;
        let is_masked = metadata.is_file() && !diversions.under_mask.is_empty();
        self.substitute.is_some()
            || metadata.nlink() > 0 && (is_masked || !diversions.held.is_empty())
    }
}

impl Name {
    pub fn is_known(&self) -> bool {
        let was_known = self.deleted.as_ref().is_none_or(|it| it.origin == Origin::Whole);
        was_known && self.found.as_ref().is_none_or(Located::is_known)
    }

    pub fn has_a_substitute(&self) -> bool {
        self.deleted.is_some() || self.found.as_ref().is_some_and(|it| it.substitute.is_some())
    }

    /// Whether what is put here must go to a substitute.
    pub fn is_diverted_by(&self, diversions: &Diversions) -> bool {
        self.has_a_substitute()
            || diversions.held.contains_key(&self.path)
            || diversions.under_mask.contains(&self.path)
    }
}

impl View {
    pub(super) fn locate(&self, typed: &Path) -> Result<Located> {
        Ok(self.look_at(typed)?.found.ok_or(Errno::NOENT)?)
    }

    pub(super) fn look_at(&self, typed: &Path) -> Result<Name> {
        let host = PinnedFile::if_present(typed)?;
        let path = match &host {
            Some(host) => self.real_path_of(typed, host)?,
            None => self.real_path(typed)?,
        };
        if let Some(substitutes) = self.substitutes.as_ref().filter(|it| it.has(&path)) {
            let store_lock = substitutes.store.lock()?;
            match substitutes.current(&store_lock, &path)? {
                Some(deleted) if deleted.is_deleted => {
                    return Ok(Name { path, found: None, deleted: Some(deleted) });
                }
                Some(substitute) => {
                    let pinned = substitutes.pin(&substitute, host.as_ref())?;
                    let regular =
                        host.filter(|host| host.metadata.is_file() && pinned.metadata.is_file());
                    let info = regular.map_or(pinned.info(), |host| host.info());
                    let found =
                        Located { path: path.clone(), pinned, info, substitute: Some(substitute) };
                    return Ok(Name { path, found: Some(found), deleted: None });
                }
                None => {}
            }
        }
        Ok(Name { found: host.map(|host| Located::plain(path.clone(), host)), path, deleted: None })
    }

    /// Like `Enforcer::enforce`. `is_known` says of a path that a `@mask` rule has nothing to hide there.
    pub(super) fn enforce_or_divert<T>(
        &self,
        thread: &Thread,
        accesses: impl IntoIterator<Item = Access>,
        is_known: impl Fn(&Path) -> bool,
        effect: impl FnOnce(&Diversions) -> Result<T>,
    ) -> Result<T> {
        let complete = |mut access: Access| {
            let Some(substitutes) = &self.substitutes else { return access };
            access.is_known = is_known(&access.path);
            if substitutes.would_redirect(&access.path, access.operation) {
                access.refusal = Some("must stay a folder, since git's settings name it".into());
            }
            access.refusal = self.refusal_in_a_target(&access).or(access.refusal);
            access
        };
        let accesses = accesses.into_iter().map(complete);
        self.enforcer.enforce_or_divert(
            &thread.origin.caller,
            accesses,
            self.substitutes.is_some(),
            effect,
        )
    }

    /// Runs `work` with the store locked. A failure that is no plain error of the call is logged as a refusal.
    pub(super) fn divert<T>(
        &self,
        thread: &Thread,
        path: &Path,
        work: impl FnOnce(&Diverted<'_>) -> io::Result<T>,
    ) -> Result<T> {
        let substitutes = self.substitutes.as_ref().ok_or(Errno::ACCESS)?;
        let result =
            substitutes.store.lock().and_then(|lock| work(&Diverted { substitutes, lock }));
        result.map_err(|error| match Errno::from_io_error(&error) {
            Some(Errno::FBIG) => self.cannot_divert(thread, path, "it is over 256 MiB"),
            Some(errno) => errno.into(),
            None => self.cannot_divert(thread, path, &error.to_string()),
        })
    }

    pub(super) fn searcher<'a>(&'a self, thread: &'a Thread) -> Searcher<'a> {
        self.enforcer.searcher(&self.hard_links, thread.as_ref())
    }

    pub(super) fn cannot_divert(&self, thread: &Thread, path: &Path, cause: &str) -> Failure {
        let reason =
            format!("cannot be masked or held for review, since {cause}; do this outside the box");
        let access = Access { refusal: Some(reason), ..Access::new(Operation::WriteContent, path) };
        self.enforcer.refuse(&thread.origin.caller, access)
    }

    /// Gives a masked file its substitute.
    pub(super) fn mask(&self, thread: &Thread, path: &Path) -> Result<()> {
        self.divert(thread, path, |it| it.substitutes.mask(&it.lock, path))
    }

    pub(super) fn try_to_mask(&self, path: &Path) -> bool {
        let mask = |it: &Substitutes| it.mask(&it.store.lock()?, path);
        self.substitutes.as_ref().is_some_and(|it| mask(it).is_ok())
    }

    /// Lets an open for reading go on only if the node has the file that the verdict calls for.
    pub(super) fn check_read(
        &self,
        thread: &Thread,
        found: &Located,
        diversions: &Diversions,
    ) -> Result<()> {
        let path = &found.path;
        match (&diversions.masked, &found.substitute) {
            (Some(notice), None) if found.pinned.metadata.nlink() == 0 => {
                Err(Failure::Denied(notice.as_str().into()))
            }
            (Some(_), None) => self.mask(thread, path).and(Err(Errno::STALE.into())),
            (Some(notice), Some(substitute)) => {
                // Git and the box agree on a committed version, so nothing that is built from it has masked text.
                if substitute.origin == Origin::Masked {
                    self.follow_ups.tell_once(thread, notice.clone());
                }
                Ok(())
            }
            // The policy has changed, or this caller has a grant.
            (None, Some(substitute))
                if substitute.origin != Origin::Whole && !substitute.is_pending =>
            {
                self.divert(thread, path, |it| it.substitutes.remove(&it.lock, path))
                    .and(Err(Errno::STALE.into()))
            }
            (None, _) => Ok(()),
        }
    }

    /// Git would commit masked text, and later check it out over the real file. It must read its own config, though.
    pub(super) fn refusal_for_git(thread: &Thread, found: &Located) -> Option<String> {
        let has_masked_text = found.substitute.as_ref().is_some_and(|it| it.has_masked_text);
        let is_a_config =
            ["config", "config.worktree"].iter().any(|name| found.path.ends_with(name));
        (has_masked_text && !is_a_config && thread.is_git()).then(|| {
            "is masked, and masked text must not be committed; add the file to .gitignore".into()
        })
    }

    /// Returns the path's substitute as it is to be saved for a change. With `keeps_content`, a new one gets a copy of the
    /// host's file.
    pub(super) fn begin_change(
        &self,
        thread: &Thread,
        diverted: &Diverted<'_>,
        path: &Path,
        diversions: &Diversions,
        keeps_content: bool,
    ) -> io::Result<Substitute> {
        let Diverted { substitutes, lock } = diverted;
        let mut substitute = match substitutes.current(lock, path)? {
            Some(substitute) => substitute,
            None => {
                let (version, base) = Version::read(path)?;
                // The verdict was for a file that is not yet known to be secret or not, so the call starts again.
                if matches!(version, Version::File { .. }) && self.is_under_mask(path, diversions) {
                    return substitutes.mask(lock, path).and(Err(Errno::STALE.into()));
                }
                if keeps_content {
                    substitutes.put(lock, path, &version, base.stamp().map(|it| it.modified))?;
                }
                Substitute::new(path, base, Origin::Whole)
            }
        };
        // An earlier reason lasts while a file that was opened under it can still be written.
        if !substitute.is_pending && !substitutes.is_written(&substitute) {
            substitute.reason = None;
        }
        let held = diversions
            .held
            .get(path)
            .or_else(|| diversions.held.values().next().filter(|_| keeps_content));
        substitute.reason = held.cloned().or(substitute.reason);
        substitute.is_pending = true;
        let actor = self.actor_of(thread).unwrap_or_default();
        substitute.author = Author {
            run: substitutes.run.clone(),
            caller: thread.origin.caller.to_string(),
            step: actor.key,
            command: actor.command.to_string(),
            is_session: actor.is_session,
            is_git: thread.is_git(),
        };
        Ok(substitute)
    }

    /// A rule on one of a file's hard links holds for all of them.
    fn is_under_mask(&self, path: &Path, diversions: &Diversions) -> bool {
        let has_other_names = || path.symlink_metadata().is_ok_and(|it| it.nlink() > 1);
        diversions.under_mask.contains(path)
            || !diversions.under_mask.is_empty() && has_other_names()
    }

    /// Makes a node stand for its path's substitute, and returns that file for an edit.
    pub(super) fn divert_edit<T>(
        &self,
        thread: &Thread,
        (id, found): (u64, &Located),
        diversions: &Diversions,
        edit: impl FnOnce(&PinnedFile) -> Result<T>,
    ) -> Result<T> {
        let path = &found.path;
        self.divert(thread, path, |it| {
            let substitute = self.begin_change(thread, it, path, diversions, true)?;
            if substitute.is_deleted {
                return Err(Errno::STALE.into());
            }
            it.substitutes.save(&it.lock, &substitute)?;
            Ok(it.substitutes.pin(&substitute, None).and_then(|pinned| {
                self.repoint(id, &pinned, true);
                edit(&pinned)
            }))
        })?
    }

    /// Puts a new file or link at a name where the box sees nothing.
    pub(super) fn divert_creation(
        &self,
        thread: &Thread,
        path: &Path,
        version: &Version,
        diversions: &Diversions,
    ) -> Result<PinnedFile> {
        self.divert(thread, path, |it| {
            let mut substitute = self.begin_change(thread, it, path, diversions, false)?;
            // Something may have appeared since the lookup, on the host or in the box.
            if !substitute.is_deleted && (!substitute.is_own || it.substitutes.has(path)) {
                return Err(Errno::STALE.into());
            }
            substitute.is_deleted = false;
            substitute.has_masked_text = false;
            it.substitutes.put(&it.lock, path, version, None)?;
            it.substitutes.save(&it.lock, &substitute)?;
            Ok(it.substitutes.pin(&substitute, None))
        })?
    }

    /// Hides a path from the box.
    pub(super) fn note_deleted(
        &self,
        thread: &Thread,
        it: &Diverted<'_>,
        mut substitute: Substitute,
    ) -> io::Result<()> {
        substitute.is_deleted = true;
        it.substitutes.save(&it.lock, &substitute)?;
        it.substitutes.put(&it.lock, &substitute.path, &Version::Absent, None)?;
        self.follow_ups.review(Some(thread), &substitute.path);
        Ok(())
    }

    /// A write through an open substitute makes its change pending again, if an earlier part has been released.
    pub(super) fn edit_open_substitute<T>(
        &self,
        handle: &Handle,
        effect: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let substitutes = self.substitutes.as_ref().ok_or(Errno::IO)?;
        let store_lock = substitutes.store.lock()?;
        handle.has_written.store(true, Ordering::Relaxed);
        let (typed, is_named) = self.last_path(handle.opening().node);
        if is_named {
            // It has none if the operator has dropped the change, or the host's file has changed.
            let path = substitutes.path_for(&typed).ok_or(Errno::STALE)?;
            let mut substitute = substitutes.store.read(&path)?.ok_or(Errno::STALE)?;
            if substitutes.store.file_of(&path).symlink_metadata()?.ino()
                != handle.file.metadata()?.ino()
            {
                return Err(Errno::STALE.into());
            }
            if !substitute.is_pending {
                substitute.is_pending = true;
                substitutes.save(&store_lock, &substitute)?;
            }
            substitutes.with_slot(&path, |slot| slot.needs_a_look = true);
        }
        effect()
    }

    /// Moves a node and its open files to a copy of their file.
    pub(super) fn repoint(&self, id: u64, copy: &PinnedFile, is_a_substitute: bool) {
        let mut nodes = lock(&self.nodes);
        if nodes.get(id).is_none_or(|node| node.identity == copy.identity()) {
            return;
        }
        let mut replaced = Vec::new();
        for old in nodes.replace_file(id, copy.identity()) {
            let opening = Opening { birth: None, ..old.opening() };
            let file = copy.open(OFlags::from_bits_retain(opening.access)).ok();
            let new =
                file.map(|file| Handle::new(old.number, file, opening, old.writer.clone(), None));
            let mut fd_store = lock(&self.fd_store);
            fd_store.remove(old.number);
            match &new {
                Some(new) => {
                    new.is_of_a_substitute.store(is_a_substitute, Ordering::Relaxed);
                    fd_store.add([new]);
                    nodes.replace_handle(Arc::clone(new));
                }
                None => nodes.note_closed(old.number),
            }
            replaced.push((old.number, new));
        }
        nodes.try_to_save();
        drop(nodes);
        let mut handles = lock(&self.handles);
        for (number, new) in replaced {
            // One that was closed meanwhile stays closed.
            if let Some(new) = handles.remove(number).and(new) {
                handles.add(new);
            }
        }
        drop(handles);
        self.expire_attributes(id);
    }
}
