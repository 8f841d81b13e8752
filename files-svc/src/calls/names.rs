//! Making, moving and removing names.

use bulkhead_checkpoint::proto::FileOperation as Operation;
use bulkhead_checkpoint::proto::file_reply::Reply;
use bulkhead_checkpoint::text;
use rustix::fs::{self, AtFlags};
use rustix::io::Errno;

use super::{CallResult, Session};
use crate::accesses::{self, Access};
use crate::disk::safe_mode;
use crate::lock;

impl Session<'_> {
    pub(super) fn read_link(&mut self, path: &[u8]) -> CallResult {
        let resolved = self.find(path, false)?;
        if !resolved.info()?.kind().is_symlink() {
            return Err(Errno::INVAL.into());
        }
        Ok(Some(Reply::Data(
            self.enforce([Access::new(Operation::ReadLink, &resolved.path)], || resolved.target())?,
        )))
    }

    pub(super) fn make_folder(&mut self, path: &[u8], mode: u32) -> CallResult {
        let resolved = self.find(path, false)?;
        resolved.check_absent()?;
        let make = || Ok(fs::mkdirat(resolved.folder(), &resolved.name, safe_mode(mode, true))?);
        self.enforce([Access::new(Operation::CreateDir, &resolved.path)], make)?;
        Ok(None)
    }

    pub(super) fn symlink(&mut self, target: &[u8], path: &[u8]) -> CallResult {
        let resolved = self.find(path, false)?;
        resolved.check_absent()?;
        let make = || Ok(fs::symlinkat(text::path(target), resolved.folder(), &resolved.name)?);
        self.enforce([Access::new(Operation::Symlink, &resolved.path)], make)?;
        Ok(None)
    }

    pub(super) fn hard_link(&mut self, old: &[u8], new: &[u8]) -> CallResult {
        let old = self.find(old, false)?;
        let new = self.find(new, false)?;
        let info = old.info()?;
        new.check_absent()?;
        let accesses = accesses::hard_link(self.searcher(), &old.path, info, &new.path);
        self.enforce(accesses, || {
            Ok(fs::linkat(old.folder(), &old.name, new.folder(), &new.name, AtFlags::empty())?)
        })?;
        lock(&self.roots.hard_links).linked(info.identity, &old.path, &new.path);
        Ok(None)
    }

    pub(super) fn remove(&mut self, path: &[u8], is_folder: bool) -> CallResult {
        let resolved = self.find(path, false)?;
        let flags = match (is_folder, resolved.info()?.kind().is_dir()) {
            (true, true) => AtFlags::REMOVEDIR,
            (false, false) => AtFlags::empty(),
            (true, false) => return Err(Errno::NOTDIR.into()),
            (false, true) => return Err(Errno::ISDIR.into()),
        };
        self.check_not_a_root(&resolved.path)?;
        let accesses = accesses::remove(
            &resolved.path,
            resolved.info()?,
            is_folder,
            self.is_newly_created(&resolved),
        );
        self.enforce(accesses, || Ok(fs::unlinkat(resolved.folder(), &resolved.name, flags)?))?;
        self.newly_created.remove(&resolved.info()?.identity);
        Ok(None)
    }

    pub(super) fn rename(&mut self, from: &[u8], to: &[u8]) -> CallResult {
        let typed = text::path(to).file_name();
        let from = self.find(from, false)?;
        let mut to = self.find(to, false)?;
        self.check_not_a_root(&from.path)?;
        self.check_not_a_root(&to.path)?;
        // Only the name's case changes.
        if let Some(name) = typed.filter(|name| from.path == to.path && *name != to.name) {
            to.path = to.path.with_file_name(name);
            to.name = name.into();
            to.stat = None;
        }
        let source = from.info()?;
        let target = to.info().ok();
        let accesses = if self.is_newly_created(&from) {
            accesses::rename_newly_created(&from.path, &to.path, target)
        } else {
            accesses::rename(&from.path, source, &to.path, target)?
        };
        self.enforce(accesses, || {
            Ok(fs::renameat(from.folder(), &from.name, to.folder(), &to.name)?)
        })?;
        self.roots.enforcer.case_folding.note_renamed(source, &to.path);
        // Otherwise a command could delete any file that it may write, by replacing it first.
        if let Some(target) = target {
            self.newly_created.remove(&target.identity);
            self.newly_created.remove(&source.identity);
        }
        if target.is_none_or(|target| target.identity != source.identity) {
            lock(&self.roots.hard_links).renamed(&from.path, &to.path);
        }
        Ok(None)
    }

    fn check_not_a_root(&self, path: &std::path::Path) -> Result<(), Errno> {
        if self.roots.paths.iter().any(|root| root == path) { Err(Errno::BUSY) } else { Ok(()) }
    }
}
