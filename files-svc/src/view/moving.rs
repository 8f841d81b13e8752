//! The part of a rename that concerns substitutes.
//!
//! A file is copied between the host and the store. A folder is renamed on the host only if that changes nothing about
//! what is masked or held in it. Otherwise the answer is EXDEV, on which `mv` copies and deletes file by file.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use bulkhead_checkpoint::text;
use bulkhead_substitutes::unreviewed::leads_in;
use bulkhead_substitutes::{Substitute, Version};
use rustix::fs::FileType;
use rustix::io::Errno;

use super::View;
use super::diverting::{Located, Name};
use crate::callers::Thread;
use crate::disk::moved;
use crate::enforcer::Diversions;
use crate::failure::Result;
use crate::nodes::Rename;
use crate::pinned_file::PinnedFile;
use crate::{lock, substitutes};

impl View {
    /// Renames a file or a link, one of whose ends is diverted.
    pub(super) fn move_by_copying(
        &self,
        thread: &Thread,
        rename: Rename,
        (source, target): (&Located, &Name),
        diversions: &Diversions,
    ) -> Result<()> {
        if target.found.as_ref().is_some_and(|it| it.pinned.metadata.is_dir()) {
            return Err(Errno::ISDIR.into());
        }
        // The file may be masked under another of its names. `mv` then reads it through the view.
        if source.substitute.is_none() && source.info.has_other_names() {
            return Err(Errno::XDEV.into());
        }
        let (from, to) = (&source.path, &target.path);
        let keeps_source = is_diverted(source, diversions);
        let keeps_target = target.is_diverted_by(diversions);
        let actor = self.actor_of(thread).unwrap_or_default();
        let saving = self.saving_for(&actor);
        self.divert(thread, from, |it| {
            let begin = |path| self.begin_change(thread, it, path, diversions, false);
            let old = keeps_source.then(|| begin(from)).transpose()?;
            let new = keeps_target.then(|| begin(to)).transpose()?;
            let own_file = source.substitute.as_ref().map(|_| it.substitutes.store.file_of(from));
            let (version, _) = Version::read(own_file.as_ref().unwrap_or(from))?;
            if version == Version::Absent {
                return Err(Errno::STALE.into());
            }
            let modified = substitutes::modified_at(&source.pinned.metadata);
            self.store_handles_at(&rename.to);
            let copy = match new {
                Some(new) => {
                    it.substitutes.put(&it.lock, to, &version, Some(modified))?;
                    it.substitutes.save(&it.lock, &Substitute { is_deleted: false, ..new })?;
                    self.follow_ups.review(Some(thread), to);
                    it.substitutes.store.file_of(to)
                }
                None => version.write(to, saving).map(|()| to.clone())?,
            };
            match old {
                Some(old) => self.note_deleted(thread, it, old)?,
                None => Version::Absent.write(from, saving)?,
            }
            let typed = rename.to.clone();
            Ok(self.journal_rename(rename, true, || Ok(())).and_then(|()| {
                let id = lock(&self.nodes).at(&typed).map(|(id, _)| id);
                let copy = PinnedFile::at(&copy)?;
                id.inspect(|id| self.repoint(*id, &copy, keeps_target));
                Ok(())
            }))
        })?
    }

    /// The files and links below a folder that only the box has.
    pub(super) fn only_in_the_box(&self, folder: &Path) -> io::Result<Vec<(PathBuf, FileType)>> {
        let Some(substitutes) = &self.substitutes else { return Ok(Vec::new()) };
        let mut found = Vec::new();
        for path in substitutes.paths_below(folder) {
            if substitutes.store.read(&path)?.is_some_and(|it| it.is_pending && !it.is_deleted) {
                let is_a_link = substitutes.store.file_of(&path).is_symlink();
                found.push((
                    path,
                    if is_a_link { FileType::Symlink } else { FileType::RegularFile },
                ));
            }
        }
        Ok(found)
    }

    /// Runs `rename`, and moves the folder's substitutes along.
    pub(super) fn move_folder(
        &self,
        thread: &Thread,
        (from, target): (&Path, &Name),
        diversions: &Diversions,
        rename: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Some(substitutes) = &self.substitutes else { return rename() };
        let to = &target.path;
        if target.found.as_ref().is_some_and(|it| !it.pinned.metadata.is_dir()) {
            return Err(Errno::NOTDIR.into());
        }
        let in_the_target = substitutes.pending_in(to)?;
        if in_the_target.iter().any(|it| !it.is_deleted) {
            return Err(Errno::NOTEMPTY.into());
        }
        if target.has_a_substitute()
            || !in_the_target.is_empty()
            || !moves_along(from, to, diversions)
        {
            let notice = format!(
                "'{}' holds files that are masked or need review, so it can only be moved by copying, as `mv` does.",
                text::as_text(from)
            );
            self.follow_ups.tell_once(thread, text::printable(&notice));
            return Err(Errno::XDEV.into());
        }
        self.divert(thread, from, |it| {
            // Git knows a committed secret only by its old path.
            for path in diversions.under_mask.iter().filter(|path| path.starts_with(from)) {
                substitutes.mask(&it.lock, path)?;
            }
            let renamed = rename();
            if renamed.is_ok() {
                substitutes.folder_moved(&it.lock, from, to)?;
            }
            Ok(renamed)
        })?
    }
}

pub(super) fn is_diverted(source: &Located, diversions: &Diversions) -> bool {
    let is_masked =
        source.pinned.metadata.is_file() && diversions.under_mask.contains(&source.path);
    source.substitute.is_some() || is_masked || diversions.held.contains_key(&source.path)
}

/// Whether the same files are masked and held at both ends, and mean the same there. Tools find their settings by hidden
/// names, and git's own files name each other by relative paths.
fn moves_along(from: &Path, to: &Path, diversions: &Diversions) -> bool {
    let is_alike = |paths: BTreeSet<&PathBuf>| {
        let other_end = |path: &Path| {
            if path.starts_with(from) { moved(path, from, to) } else { moved(path, to, from) }
        };
        paths.iter().all(|path| paths.contains(&other_end(path)))
    };
    let is_plain = |folder: &Path| {
        !diversions.held.contains_key(folder)
            && !folder.file_name().unwrap_or_default().as_encoded_bytes().starts_with(b".")
            && !folder.iter().any(|name| name.as_encoded_bytes().ends_with(b".git"))
    };
    let masked = diversions.under_mask.iter().filter(|path| ![from, to].contains(&path.as_path()));
    // An earlier run may have written it there with no review.
    let may_be_unreviewed = |path: &PathBuf| leads_in(path.as_os_str().as_encoded_bytes());
    is_alike(masked.collect())
        && !diversions.held.keys().any(may_be_unreviewed)
        && is_alike(diversions.held.keys().collect())
        && (diversions.held.is_empty() || is_plain(from) && is_plain(to))
}
