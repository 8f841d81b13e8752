//! Renames. A rename changes the path that a file is decided by, so it must not let the file escape a rule on its old
//! path.

use std::ffi::OsStr;
use std::sync::PoisonError;

use rustix::fs::RenameFlags;
use rustix::io::Errno;

use super::View;
use super::saving::Mutation;
use crate::callers::Thread;
use crate::failure::Result;
use crate::nodes::Rename;
use crate::pinned_file::PinnedFile;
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
        let _paths = self.paths.write().unwrap_or_else(PoisonError::into_inner);
        let from = self.path_in(old.0, old.1)?;
        let to = self.path_in(new.0, new.1)?;
        let source = PinnedFile::at(&from)?;
        let mut target = PinnedFile::if_present(&to)?.as_ref().map(PinnedFile::info);
        let real_from = self.real_path(&from)?;
        let mut real_to = self.real_path(&to)?;
        // Only the name's case changes, so nothing is replaced.
        if real_to == real_from && flags.is_empty() {
            real_to.set_file_name(new.1);
            target = None;
        }
        let exchange = flags.contains(RenameFlags::EXCHANGE);
        let is_same_file = target.is_some_and(|target| target.identity == source.identity());

        let accesses = match target {
            None if exchange => return Err(Errno::NOENT.into()),
            Some(_) if flags.contains(RenameFlags::NOREPLACE) => return Err(Errno::EXIST.into()),
            Some(target) if exchange => {
                let there = accesses::rename(&real_from, source.info(), &real_to, Some(target))?;
                [there, accesses::rename(&real_to, target, &real_from, Some(source.info()))?]
                    .concat()
            }
            _ if self.is_newly_created(thread, &from, &source) => {
                accesses::rename_newly_created(&real_from, &real_to, target)
            }
            _ => accesses::rename(&real_from, source.info(), &real_to, target)?,
        };
        let rename = || {
            let (from_folder, from_name) = disk::parent(&from)?;
            let (to_folder, to_name) = disk::parent(&to)?;
            if !exchange {
                self.store_handles_at(&to);
            }
            let rename =
                Rename { from: from.clone(), to: to.clone(), exchange, source: source.identity() };
            self.journal_rename(rename, target.is_some(), || {
                rustix::fs::renameat_with(from_folder, from_name, to_folder, to_name, flags)
            })
        };
        let mutation = Mutation::Rename(bulkhead_change_store::Rename {
            from: &real_from,
            to: &real_to,
            has_target: target.is_some(),
            is_exchange: exchange,
        });
        self.enforcer.enforce(thread, accesses, || {
            if is_same_file { rename() } else { self.after_saving(thread, mutation, rename) }
        })?;
        self.enforcer.case_folding.note_renamed(source.info(), &real_to);
        if exchange && let Some(target) = target {
            self.enforcer.case_folding.note_renamed(target, &real_from);
        }
        self.expire_real_name(&from, &real_from);
        self.expire_real_name(&to, &real_to);
        if !is_same_file && !exchange {
            lock(&self.hard_links).renamed(source.info(), &real_from, &real_to);
        }
        Ok(())
    }

    /// Makes a rename on disk and then among the nodes. The journal is told first, so that the next
    /// process can finish it.
    fn journal_rename(
        &self,
        rename: Rename,
        has_target: bool,
        on_disk: impl FnOnce() -> rustix::io::Result<()>,
    ) -> Result<()> {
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
