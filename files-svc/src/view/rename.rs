//! Renames. One changes the path that a file is decided by, so it must not escape any rule on that.

use std::ffi::OsStr;
use std::sync::PoisonError;

use rustix::fs::RenameFlags;
use rustix::io::Errno;

use super::View;
use crate::callers::Thread;
use crate::failure::Result;
use crate::found::Found;
use crate::nodes::Rename;
use crate::{disk, lock, steps};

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
        let (from, to) = (self.path_in(old.0, old.1)?, self.path_in(new.0, new.1)?);
        let (source, mut target) =
            (Found::at(&from)?, Found::if_present(&to)?.as_ref().map(Found::facts));
        let real_from = self.real_path(&from)?;
        let mut real_to = self.real_path(&to)?;
        // Only the name's case changes, so nothing is replaced.
        if real_to == real_from && flags.is_empty() {
            real_to.set_file_name(new.1);
            target = None;
        }
        let exchange = flags.contains(RenameFlags::EXCHANGE);
        let is_same_file = target.is_some_and(|target| target.identity == source.identity());

        let steps = match target {
            None if exchange => return Err(Errno::NOENT.into()),
            Some(_) if flags.contains(RenameFlags::NOREPLACE) => return Err(Errno::EXIST.into()),
            Some(target) if exchange => {
                let there = steps::rename(&real_from, source.facts(), &real_to, Some(target))?;
                [there, steps::rename(&real_to, target, &real_from, Some(source.facts()))?].concat()
            }
            _ if self.is_fresh(thread, &from, &source) => steps::save(&real_from, &real_to, target),
            _ => steps::rename(&real_from, source.facts(), &real_to, target)?,
        };
        self.gate.pass(thread, steps, || {
            let ((from_folder, from_name), (to_folder, to_name)) =
                (disk::parent(&from)?, disk::parent(&to)?);
            if !exchange {
                self.park_at(&to);
            }
            let (from, to, source) = (from.clone(), to.clone(), source.identity());
            self.with_nodes(Rename { from, to, exchange, source }, target.is_some(), || {
                rustix::fs::renameat_with(from_folder, from_name, to_folder, to_name, flags)
            })
        })?;
        self.gate.spellings.note_renamed(source.facts(), &real_to);
        if let Some(target) = target.filter(|_| exchange) {
            self.gate.spellings.note_renamed(target, &real_from);
        }
        self.expire_real_name(&from, &real_from);
        self.expire_real_name(&to, &real_to);
        if !is_same_file && !exchange {
            lock(&self.hard_links).renamed(source.facts(), &real_from, &real_to);
        }
        Ok(())
    }

    /// Makes a rename on disk and then among the nodes. The journal is told first, so that the next
    /// process can finish it.
    fn with_nodes(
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
        for path in [&rename.from, &rename.to].into_iter().filter(|_| has_target) {
            if let Some((_, node)) = nodes.at(path) {
                node.fresh = None;
            }
        }
        Ok(())
    }
}
