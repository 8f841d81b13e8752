//! Volumes that take `.ENV` for `.env`, or one form of an accent for the other, as a Mac's usually do.
//!
//! A file is decided by the name that the volume has for it. A change is also decided as `name.md`,
//! `NAME.MD`, `NAME.md` and `Name.md`, since a program outside the box would find a new file under any of them.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use bulkhead_bus::proto::FileOperation as Operation;
use rustix::io::Errno;

use crate::disk::{self, Facts, Identity};
use crate::failure::Result;
use crate::gate::Step;

const MAX_LISTINGS: usize = 64;

/// A folder's time of last change.
type Changed = (i64, i64);

#[derive(Default)]
pub(super) struct Spellings {
    /// Some name has been found under another spelling.
    has_folded: bool,
    listings: HashMap<Identity, (Changed, HashSet<OsString>)>,
}

impl Spellings {
    fn folds(&self) -> bool {
        self.has_folded || cfg!(target_os = "macos")
    }

    /// The folder's own name for the file that `name` has led to.
    pub fn real_name(
        &mut self,
        path: &Path,
        folder: BorrowedFd<'_>,
        name: &OsStr,
        file: Identity,
    ) -> Result<OsString> {
        let leads_there = |name: &OsStr| {
            disk::stat_in(folder, name).is_ok_and(|stat| Facts::of(&stat).identity == file)
        };
        let others = [name.to_ascii_lowercase(), name.to_ascii_uppercase()];
        let other = others.into_iter().find(|other| other != name);
        if !self.folds() && name.is_ascii() && !other.as_deref().is_some_and(leads_there) {
            return Ok(name.into());
        }
        let stat = rustix::fs::fstat(folder)?;
        let (key, changed) = (Facts::of(&stat).identity, (stat.st_ctime, stat.st_ctime_nsec as _));
        if self
            .listings
            .get(&key)
            .is_none_or(|(then, names)| *then != changed || !names.contains(name))
        {
            if self.listings.len() >= MAX_LISTINGS {
                self.listings.clear();
            }
            let names = disk::children(path)?.1.into_iter().map(|(name, _)| name).collect();
            self.listings.insert(key, (changed, names));
        }
        let (_, names) = self.listings.get(&key).ok_or(Errno::STALE)?;
        // Two hard links may differ only in case, on a volume that minds it.
        self.has_folded |= [Some(name), other.as_deref()]
            .into_iter()
            .flatten()
            .any(|name| !names.contains(name) && leads_there(name));
        Ok(choose(names, name, leads_there).ok_or(Errno::STALE)?.into())
    }

    /// The step's other spellings, and then the step.
    pub fn with_others(&self, step: Step, roots: &[PathBuf]) -> Vec<Step> {
        use Operation::{CreateDir, Rename, Symlink, WriteContent};
        if !self.folds() || !matches!(step.operation, CreateDir | Rename | Symlink | WriteContent) {
            return vec![step];
        }
        let root = roots.iter().find(|root| step.path.starts_with(root));
        let others = root.map(|root| other_spellings(root, &step.path)).unwrap_or_default();
        let respelled =
            |path| Step { path, respelled: true, quiet: true, ending: None, ..step.clone() };
        others.into_iter().map(respelled).chain([step.clone()]).collect()
    }
}

/// Of several hard links, the one that differs only in case.
fn choose<'a>(
    names: &'a HashSet<OsString>,
    name: &OsStr,
    leads_there: impl Fn(&OsStr) -> bool,
) -> Option<&'a OsString> {
    let alike = || names.iter().find(|known| lower(known) == lower(name) && leads_there(known));
    names.get(name).or_else(alike).or_else(|| names.iter().find(|known| leads_there(known)))
}

fn other_spellings(root: &Path, path: &Path) -> Vec<PathBuf> {
    let low = root.join(lower(path.strip_prefix(root).unwrap_or(path).as_os_str()));
    let name = path.file_name().filter(|_| path != root).map(lower).unwrap_or_default();
    let capitals = [name.len(), name.find('.').unwrap_or(0), usize::from(!name.is_empty())];
    let raised = capitals.into_iter().filter(|count| *count > 0).filter_map(|count| {
        let (start, rest) = name.split_at_checked(count)?;
        Some(low.with_file_name([&start.to_uppercase(), rest].concat()))
    });
    let others: BTreeSet<_> = raised.chain([low.clone()]).filter(|other| other != path).collect();
    others.into_iter().collect()
}

/// By way of upper case, which takes the long s for an s, as the volume does.
fn lower(name: &OsStr) -> String {
    name.to_string_lossy().to_uppercase().to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_has_the_name_that_its_folder_lists() {
        let names = HashSet::from([".env", "Link", "cafe\u{301}", "other"].map(OsString::from));
        let real = |typed: &str, same: &[&str]| {
            choose(&names, typed.as_ref(), |name| same.iter().any(|one| name == *one))
                .and_then(|name| name.to_str())
        };
        assert_eq!(real(".ENV", &[".env", "Link"]), Some(".env"));
        assert_eq!(real("link", &[".env", "Link"]), Some("Link"));
        assert_eq!(real("caf\u{e9}", &["cafe\u{301}"]), Some("cafe\u{301}"));
        assert_eq!(real("other", &["other"]), Some("other"));
        assert_eq!(real("gone", &[]), None);
    }

    #[test]
    fn only_a_change_on_a_folding_volume_is_decided_in_other_spellings() {
        let decided = |has_folded, operation, path: &str| -> Vec<_> {
            let steps = Spellings { has_folded, ..Spellings::default() }
                .with_others(Step::new(operation, path), &["/P".into()]);
            steps
                .into_iter()
                .map(|step| (step.path.to_str().unwrap().to_owned(), step.respelled))
                .collect()
        };
        let typed = "/P/.V\u{17f}code/reAd.me";
        let expected = [
            ("/P/.vscode/READ.ME", true),
            ("/P/.vscode/READ.me", true),
            ("/P/.vscode/Read.me", true),
            ("/P/.vscode/read.me", true),
            (typed, false),
        ];
        assert_eq!(
            decided(true, Operation::WriteContent, typed),
            expected.map(|(path, is_other)| (path.to_owned(), is_other))
        );
        assert_eq!(
            decided(false, Operation::WriteContent, typed).len() > 1,
            cfg!(target_os = "macos")
        );
        assert_eq!(decided(true, Operation::ReadContent, typed).len(), 1);
        assert_eq!(decided(true, Operation::WriteContent, "/P").len(), 1);
    }
}
