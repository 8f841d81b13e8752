//! Finds out which folders ignore case. No system call says so for every filesystem, so each folder is probed once, by
//! looking up one of its names in another case. Everything below a folder that ignores case is assumed to do so too.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError, RwLock, RwLockReadGuard};

use rustix::io::Errno;

use crate::disk::{self, FileInfo, Identity};
use crate::failure::{Failure, Result};
use crate::lock;

/// Beyond this many, folders are probed afresh.
const MAX_PROBED: usize = 16_384;
/// Beyond this many separate trees that ignore case, every root is assumed to ignore it.
const MAX_FOLDING: usize = 256;

pub(crate) struct Folders {
    roots: Vec<PathBuf>,
    known: Mutex<Known>,
    /// Held for writing by a probe. A name that was removed during a probe would make its folder seem case-sensitive.
    removals: RwLock<()>,
}

#[derive(Default)]
struct Known {
    probed: HashMap<OsString, (Identity, Case)>,
    /// The top of each tree that ignores case. None is forgotten, so an access can rely on an earlier probe.
    folding: Vec<PathBuf>,
    /// The roots and mount points that had no name to probe. They count as ignoring case until they have one.
    undetermined: Vec<PathBuf>,
}

#[derive(Clone, Copy, PartialEq)]
enum Case {
    Sensitive,
    Insensitive,
    /// The folder has no name with a letter from A to Z, or cannot be listed.
    Unknown,
}

impl Folders {
    pub fn new(roots: Vec<PathBuf>) -> Self {
        let folding = if cfg!(target_os = "macos") { roots.clone() } else { Vec::new() };
        let known = Mutex::new(Known { folding, ..Known::default() });
        Self { roots, known, removals: RwLock::default() }
    }

    /// A path's root, and the rest of it.
    pub fn split<'a>(&'a self, path: &'a Path) -> Option<(&'a Path, &'a Path)> {
        self.roots.iter().find_map(|root| Some((root.as_path(), path.strip_prefix(root).ok()?)))
    }

    /// Whether `name` may be a case variant in this folder. The folders above it must have been asked about first.
    pub fn folds(&self, folder: &Path, name: &OsStr) -> Result<bool> {
        let known = lock(&self.known);
        let is_settled = match known.probed.get(folder.as_os_str()) {
            Some((_, Case::Unknown)) => in_other_case(name).is_none(),
            Some(_) => true,
            None => known.folding.iter().any(|top| folder.starts_with(top)),
        };
        drop(known);
        if !is_settled {
            self.learn(folder, name)?;
        }
        Ok(self.is_known_to_fold(folder))
    }

    pub fn is_known_to_fold(&self, folder: &Path) -> bool {
        let known = lock(&self.known);
        known.folding.iter().chain(&known.undetermined).any(|top| folder.starts_with(top))
    }

    /// Drops what was learned of an earlier folder at this path.
    pub fn note_identity(&self, folder: &Path, identity: Identity) {
        let probed = &mut lock(&self.known).probed;
        if probed.get(folder.as_os_str()).is_some_and(|(earlier, _)| *earlier != identity) {
            probed.remove(folder.as_os_str());
        }
    }

    /// The folders at and below `top` are probed again. So are those whose names only start with its name.
    pub fn forget(&self, top: &Path) {
        let top = top.as_os_str().as_bytes();
        lock(&self.known).probed.retain(|folder, _| !folder.as_bytes().starts_with(top));
    }

    /// To be held while a name is removed. A rename needs none, as nothing else runs beside it.
    pub fn hold_probes(&self) -> RwLockReadGuard<'_, ()> {
        self.removals.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn learn(&self, path: &Path, name: &OsStr) -> Result<()> {
        let _exclusive = self.removals.write().unwrap_or_else(PoisonError::into_inner);
        let folder = disk::open(path, disk::SEARCH)?;
        let identity = FileInfo::of(&rustix::fs::fstat(&folder)?).identity;
        let case = probe_folder(path, &folder, name)?;
        let is_undetermined = case == Case::Unknown && self.starts_a_volume(path, identity)?;

        let mut known = lock(&self.known);
        if known.probed.len() >= MAX_PROBED {
            known.probed.clear();
        }
        known.probed.insert(path.into(), (identity, case));
        known.undetermined.retain(|top| top != path);
        if is_undetermined {
            known.undetermined.push(path.into());
        }
        if case == Case::Insensitive {
            known.folding.push(path.into());
        }
        if known.folding.len() + known.undetermined.len() > MAX_FOLDING + self.roots.len() {
            *known = Known { folding: self.roots.clone(), ..Known::default() };
        }
        Ok(())
    }

    /// Whether the folder above says nothing about this one.
    fn starts_a_volume(&self, path: &Path, identity: Identity) -> Result<bool> {
        let above = path.parent().filter(|above| self.split(above).is_some());
        let Some(above) = above else { return Ok(true) };
        let above = rustix::fs::fstat(disk::open(above, disk::SEARCH)?)?;
        Ok(FileInfo::of(&above).identity.device != identity.device)
    }
}

/// Probes with `name` first, which usually avoids listing the folder.
fn probe_folder(path: &Path, folder: &OwnedFd, name: &OsStr) -> Result<Case> {
    let has = |name: &OsStr| match disk::stat_in(folder, name) {
        Err(Errno::NOENT) => Ok(false),
        other => other.map(|_| true),
    };
    let probe_name = |name: &OsStr| -> Result<Case> {
        let Some(other) = in_other_case(name) else { return Ok(Case::Unknown) };
        Ok(match (has(name)?, has(&other)?) {
            (true, true) => Case::Insensitive,
            // The host may have removed it in between.
            (true, false) if has(name)? => Case::Sensitive,
            _ => Case::Unknown,
        })
    };
    let first = probe_name(name)?;
    if first == Case::Sensitive {
        return Ok(first);
    }
    let entries = match disk::children(path) {
        Err(Failure::Os(Errno::ACCESS)) => return Ok(first),
        other => other?.1,
    };
    let is_listed = |name: OsString| entries.iter().any(|(listed, _)| *listed == name);
    for (name, _) in &entries {
        match probe_name(name)? {
            Case::Unknown => {}
            // These are two files, or two hard links.
            Case::Insensitive if in_other_case(name).is_some_and(is_listed) => {
                return Ok(Case::Sensitive);
            }
            case => return Ok(case),
        }
    }
    Ok(first)
}

/// Only A to Z, since volumes disagree about other letters.
fn in_other_case(name: &OsStr) -> Option<OsString> {
    [name.to_ascii_lowercase(), name.to_ascii_uppercase()].into_iter().find(|other| other != name)
}
