//! Renames. One changes the path that a file is decided by, so it must not escape any rule on that.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::PoisonError;

use bulkhead_bus::proto::FileOperation as Operation;
use rustix::fs::{FileType, RenameFlags};
use rustix::io::Errno;
use std::os::unix::fs::MetadataExt;

use super::View;
use super::names::losing_a_name;
use crate::callers::Thread;
use crate::disk::{self, Found};
use crate::failure::Result;
use crate::gate::Step;
use crate::lock;
use crate::nodes::{Rename, moved};

/// Entries in a renamed folder. Beyond it the answer is EXDEV, on which `mv` copies instead.
const MAX_SUBTREE: usize = 200_000;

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
        let (source, target) = (Found::at(&from)?, Found::if_present(&to)?);
        let exchange = flags.contains(RenameFlags::EXCHANGE);
        let is_same_file =
            target.as_ref().is_some_and(|target| target.identity() == source.identity());

        let steps = match &target {
            None if exchange => return Err(Errno::NOENT.into()),
            Some(_) if flags.contains(RenameFlags::NOREPLACE) => return Err(Errno::EXIST.into()),
            Some(target) if exchange => {
                let there = steps(&from, &source, &to, Some(target))?;
                [there, steps(&to, target, &from, Some(&source))?].concat()
            }
            _ if self.is_fresh(thread, &from, &source) => fresh_steps(&from, &to, target.as_ref()),
            _ => steps(&from, &source, &to, target.as_ref())?,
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
        if !is_same_file && !exchange {
            lock(&self.hard_links).renamed(&source, &from, &to);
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

/// The steps of Strands Box, then reading and writing all that moves.
fn steps(from: &Path, source: &Found, to: &Path, target: Option<&Found>) -> Result<Vec<Step>> {
    let mut steps = vec![
        Step { ending: None, ..Step::quiet(Operation::Rename, from) },
        Step::quiet(Operation::ReadContent, from),
    ];
    if let Some(target) = target {
        let removal =
            if target.metadata.is_dir() { Operation::RemoveDir } else { Operation::RemoveFile };
        steps.extend(losing_a_name(to, target).chain([Step::quiet(removal, to)]));
    }
    for (path, kind) in subtree(from, FileType::from_raw_mode(source.metadata.mode()))? {
        let writing = match kind {
            FileType::Directory => Operation::CreateDir,
            FileType::Symlink => Operation::Symlink,
            _ => Operation::WriteContent,
        };
        steps.extend((path != from).then(|| Step::quiet(Operation::ReadContent, &path)));
        steps.extend([Step::quiet(writing, &path), Step::quiet(writing, moved(&path, from, to))]);
    }
    steps.push(Step::new(Operation::Rename, to));
    Ok(steps)
}

/// How an editor saves a file. It does no more than a write to the target would.
fn fresh_steps(from: &Path, to: &Path, target: Option<&Found>) -> Vec<Step> {
    let moving = |path: &Path| Step { fresh: true, ..Step::quiet(Operation::Rename, path) };
    let mut steps = vec![Step { ending: None, ..moving(from) }, moving(to)];
    steps.extend(target.into_iter().flat_map(|target| losing_a_name(to, target)));
    steps.push(Step::new(Operation::WriteContent, to));
    steps
}

/// `top` and everything below it. A folder that cannot be listed cannot be decided, so it fails.
fn subtree(top: &Path, kind: FileType) -> Result<Vec<(PathBuf, FileType)>> {
    let mut found = vec![(top.to_path_buf(), kind)];
    let mut next = 0;
    while let Some((path, kind)) = found.get(next).cloned() {
        next += 1;
        if kind == FileType::Directory {
            let (_, entries) = disk::children(&path)?;
            found.extend(entries.into_iter().map(|entry| (path.join(entry.name), entry.kind)));
        }
        if found.len() > MAX_SUBTREE {
            return Err(Errno::XDEV.into());
        }
    }
    Ok(found)
}
