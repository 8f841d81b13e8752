//! Renames. A rename changes the path that a file is decided by, so it must not let the file escape a rule on its old
//! path.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::PoisonError;

use rustix::fs::RenameFlags;
use rustix::io::Errno;

use super::diverting::Name;
use super::saving::Mutation;
use super::{View, moving};
use crate::callers::Thread;
use crate::failure::Result;
use crate::nodes::Rename;
use crate::{accesses, disk, lock};

impl View {
    pub fn rename(
        &self,
        thread: &Thread,
        old: (u64, &OsStr),
        new: (u64, &OsStr),
        flags: RenameFlags,
    ) -> Result<()> {
        if !(RenameFlags::EXCHANGE | RenameFlags::NOREPLACE).contains(flags) {
            return Err(Errno::INVAL.into());
        }
        self.unmount_for_rename(thread, [old, new])?;
        let _paths = self.paths.write().unwrap_or_else(PoisonError::into_inner);
        let from = self.path_in(old.0, old.1)?;
        let to = self.path_in(new.0, new.1)?;
        let source = self.locate(&from)?;
        let is_a_folder = source.pinned.metadata.is_dir();
        if is_a_folder {
            self.finish_deletions(&self.real_path(&to)?);
        }
        let mut name = self.look_at(&to)?;
        let mut target = name.found.as_ref().map(|found| found.info);
        let real_from = source.path.clone();
        let mut real_to = name.path.clone();
        // Only the name's case changes, so nothing is replaced.
        let changes_only_case = real_to == real_from && flags.is_empty();
        if changes_only_case {
            real_to.set_file_name(new.1);
            target = None;
            name = Name { path: real_to.clone(), found: None, deleted: None };
        }
        let exchange = flags.contains(RenameFlags::EXCHANGE);
        let is_same_file = target.is_some_and(|target| target.identity == source.info.identity);
        let moves_links = exchange || is_a_folder || source.info.has_other_names();
        self.ahead.check_new_name(&real_from, &real_to, moves_links)?;

        let accesses = match target {
            None if exchange => return Err(Errno::NOENT.into()),
            Some(_) if flags.contains(RenameFlags::NOREPLACE) => return Err(Errno::EXIST.into()),
            Some(target) if exchange => {
                let there = accesses::rename(&real_from, source.info, &real_to, Some(target))?;
                [there, accesses::rename(&real_to, target, &real_from, Some(source.info))?].concat()
            }
            _ if self.is_newly_created(thread, &from, &source.pinned) => {
                accesses::rename_newly_created(&real_from, &real_to, target)
            }
            _ => accesses::rename_with(
                &real_from,
                source.info,
                &real_to,
                target,
                self.only_in_the_box(&real_from)?,
            )?,
        };
        let indexes = self.moved_indexes(&accesses, (&real_from, &real_to), exchange);
        let described = || Rename {
            from: from.clone(),
            to: to.clone(),
            exchange,
            source: source.pinned.identity(),
        };
        let rename = || {
            let (from_folder, from_name) = disk::parent(&from)?;
            let (to_folder, to_name) = disk::parent(&to)?;
            if !exchange {
                self.store_handles_at(&to);
            }
            self.journal_rename(described(), target.is_some(), || {
                rustix::fs::renameat_with(from_folder, from_name, to_folder, to_name, flags)
            })
        };
        let mutation = Mutation::Rename(bulkhead_change_store::Rename {
            from: &real_from,
            to: &real_to,
            has_target: target.is_some(),
            is_exchange: exchange,
        });
        let on_the_host =
            || if is_same_file { rename() } else { self.after_saving(thread, mutation, rename) };
        // What is in a folder moves unread, or not at all.
        let is_known = |path: &Path| {
            is_a_folder || if path == real_from { source.is_known() } else { name.is_known() }
        };
        self.enforce_or_divert(thread, accesses, is_known, |diversions| {
            let _edits = self.check_moved_indexes(thread, &indexes)?;
            let is_diverted =
                moving::is_diverted(&source, diversions) || name.is_diverted_by(diversions);
            if exchange {
                let has_substitutes = |folder| {
                    self.substitutes.as_ref().is_some_and(|it| !it.paths_below(folder).is_empty())
                };
                let is_plain = diversions.held.is_empty()
                    && diversions.under_mask.is_empty()
                    && diversions.masked.is_none();
                if is_diverted
                    || !is_plain
                    || has_substitutes(&real_from)
                    || has_substitutes(&real_to)
                {
                    return Err(Errno::INVAL.into());
                }
                on_the_host()
            } else if is_a_folder {
                self.move_folder(thread, (&real_from, &name), diversions, on_the_host)
            } else if is_diverted && changes_only_case {
                Err(self.cannot_divert(
                    thread,
                    &real_from,
                    "only the case of its name would change",
                ))
            } else if is_diverted {
                self.move_by_copying(thread, described(), (&source, &name), diversions)
            } else {
                on_the_host()
            }
        })?;
        self.enforcer.case_folding.note_renamed(source.info, &real_to);
        if exchange && let Some(target) = target {
            self.enforcer.case_folding.note_renamed(target, &real_from);
        }
        self.ahead.forget(&to);
        self.expire_real_name(&from, &real_from);
        self.expire_real_name(&to, &real_to);
        if !is_same_file && !exchange {
            lock(&self.hard_links).renamed(&real_from, &real_to);
        }
        Ok(())
    }

    /// Makes a rename on disk and then among the nodes. The journal is told first, so that the next
    /// process can finish it.
    pub(super) fn journal_rename(
        &self,
        rename: Rename,
        has_target: bool,
        on_disk: impl FnOnce() -> rustix::io::Result<()>,
    ) -> Result<()> {
        lock(&self.many_names).clear();
        self.stop_keeping(&rename.from);
        if rename.exchange {
            self.stop_keeping(&rename.to);
        }
        let mut nodes = lock(&self.nodes);
        nodes.begin_rename(rename.clone());
        nodes.save().inspect_err(|_| nodes.end_rename(false))?;
        drop(nodes);
        let result = on_disk();

        let mut nodes = lock(&self.nodes);
        // Between two names of one file nothing moves on disk, though the kernel moves its node.
        nodes.end_rename(result.is_ok());
        nodes.try_to_save();
        result?;
        // Otherwise a process could delete any file that it may write, by replacing it first.
        if has_target {
            for path in [&rename.from, &rename.to] {
                if let Some((_, node)) = nodes.at(path) {
                    node.newly_created = None;
                }
            }
        }
        Ok(())
    }
}
