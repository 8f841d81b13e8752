//! Making, moving and removing names.

use bulkhead_checkpoint::proto::FileOperation as Operation;
use bulkhead_checkpoint::proto::file_reply::Reply;
use bulkhead_checkpoint::text;
use rustix::fs::{self, AtFlags};
use rustix::io::Errno;

use super::{Answer, Session};
use crate::disk::safe_mode;
use crate::gate::Step;
use crate::{lock, steps};

impl Session<'_> {
    pub(super) fn read_link(&mut self, path: &[u8]) -> Answer {
        let spot = self.find(path, false)?;
        if !spot.facts()?.kind().is_symlink() {
            return Err(Errno::INVAL.into());
        }
        Ok(Some(Reply::Data(
            self.pass([Step::new(Operation::ReadLink, &spot.path)], || spot.target())?,
        )))
    }

    pub(super) fn make_folder(&mut self, path: &[u8], mode: u32) -> Answer {
        let spot = self.find(path, false)?;
        spot.check_absent()?;
        let make = || Ok(fs::mkdirat(spot.folder(), &spot.name, safe_mode(mode, true))?);
        self.pass([Step::new(Operation::CreateDir, &spot.path)], make)?;
        Ok(None)
    }

    pub(super) fn symlink(&mut self, target: &[u8], path: &[u8]) -> Answer {
        let spot = self.find(path, false)?;
        spot.check_absent()?;
        let make = || Ok(fs::symlinkat(text::path(target), spot.folder(), &spot.name)?);
        self.pass([Step::new(Operation::Symlink, &spot.path)], make)?;
        Ok(None)
    }

    pub(super) fn hard_link(&mut self, old: &[u8], new: &[u8]) -> Answer {
        let (old, new) = (self.find(old, false)?, self.find(new, false)?);
        let (facts, ()) = (old.facts()?, new.check_absent()?);
        let steps = steps::hard_link(&self.roots.hard_links, &old.path, facts, &new.path);
        self.pass(steps, || {
            Ok(fs::linkat(old.folder(), &old.name, new.folder(), &new.name, AtFlags::empty())?)
        })?;
        lock(&self.roots.hard_links).linked(facts.identity, &old.path, &new.path);
        Ok(None)
    }

    pub(super) fn remove(&mut self, path: &[u8], is_folder: bool) -> Answer {
        let spot = self.find(path, false)?;
        let flags = match (is_folder, spot.facts()?.kind().is_dir()) {
            (true, true) => AtFlags::REMOVEDIR,
            (false, false) => AtFlags::empty(),
            (true, false) => return Err(Errno::NOTDIR.into()),
            (false, true) => return Err(Errno::ISDIR.into()),
        };
        self.check_not_a_root(&spot.path)?;
        let steps = steps::remove(&spot.path, spot.facts()?, is_folder, self.is_fresh(&spot));
        self.pass(steps, || Ok(fs::unlinkat(spot.folder(), &spot.name, flags)?))?;
        self.fresh.remove(&spot.facts()?.identity);
        Ok(None)
    }

    pub(super) fn rename(&mut self, from: &[u8], to: &[u8]) -> Answer {
        let typed = text::path(to).file_name();
        let (from, mut to) = (self.find(from, false)?, self.find(to, false)?);
        self.check_not_a_root(&from.path).and_then(|()| self.check_not_a_root(&to.path))?;
        // Only the name's case changes.
        if let Some(name) = typed.filter(|name| from.path == to.path && *name != to.name) {
            (to.path, to.name, to.stat) = (to.path.with_file_name(name), name.into(), None);
        }
        let (source, target) = (from.facts()?, to.facts().ok());
        let steps = match self.is_fresh(&from) {
            true => steps::save(&from.path, &to.path, target),
            false => steps::rename(&from.path, source, &to.path, target)?,
        };
        self.pass(steps, || Ok(fs::renameat(from.folder(), &from.name, to.folder(), &to.name)?))?;
        self.roots.gate.spellings.note_renamed(source, &to.path);
        // Otherwise it could delete any file that it may write, by replacing it first.
        for replaced in target.into_iter().flat_map(|target| [target, source]) {
            self.fresh.remove(&replaced.identity);
        }
        if target.is_none_or(|target| target.identity != source.identity) {
            lock(&self.roots.hard_links).renamed(source, &from.path, &to.path);
        }
        Ok(None)
    }

    fn check_not_a_root(&self, path: &std::path::Path) -> Result<(), Errno> {
        if self.roots.paths.iter().any(|root| root == path) { Err(Errno::BUSY) } else { Ok(()) }
    }
}
