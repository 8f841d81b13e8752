//! Volumes that take `.ENV` for `.env`, or one form of an accent for the other, as a Mac's usually do.
//!
//! A file is decided by the name that the volume has for it. A change is also decided as `name.md`,
//! `NAME.MD`, `NAME.md` and `Name.md`, since a program outside the box would find the file under any of them.
//! A read is also decided in lower case, as most rules are written.

mod folders;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use bulkhead_checkpoint::proto::FileOperation as Operation;
use rustix::io::Errno;

use crate::accesses::Access;
use crate::disk::{self, FileInfo};
use crate::failure::Result;
use crate::lock;

const MAX_LISTINGS: usize = 64;
/// How long a listing is trusted, which is as long as the kernel caches a lookup in the view. A folder's times cannot
/// be used instead, as these volumes keep them badly.
const LISTING_TIME: Duration = Duration::from_secs(1);

pub(crate) struct CaseFolding {
    pub folders: folders::Folders,
    listings: Mutex<HashMap<PathBuf, (Instant, HashSet<OsString>)>>,
}

impl CaseFolding {
    pub fn new(roots: Vec<PathBuf>) -> Self {
        Self { folders: folders::Folders::new(roots), listings: Mutex::default() }
    }

    /// The path as its folders list it, or `None` if all of them are case-sensitive. An absent name stays as typed.
    ///
    /// Once the folders are known to be case-sensitive, this makes no system call.
    #[cfg(target_os = "linux")]
    pub fn real_path(&self, typed: &Path) -> Result<Option<PathBuf>> {
        let Some((root, rest)) = self.folders.split(typed) else { return Ok(None) };
        let mut real = root.to_path_buf();
        let mut has_folded = false;
        for name in rest {
            if self.folders.folds(&real, name)? {
                has_folded = true;
                real.push(self.real_name(&real, name)?);
            } else {
                real.push(name);
            }
        }
        Ok(has_folded.then_some(real))
    }

    /// The folder's own name for the file that `name` leads to.
    pub fn real_name(&self, path: &Path, name: &OsStr) -> Result<OsString> {
        let is_listed = lock(&self.listings)
            .get(path)
            .is_some_and(|(since, names)| since.elapsed() < LISTING_TIME && names.contains(name));
        if is_listed {
            return Ok(name.into());
        }
        let folder = disk::open(path, disk::SEARCH)?;
        let identity =
            |name: &OsStr| disk::stat_in(&folder, name).map(|it| FileInfo::of(&it).identity);
        let file = match identity(name) {
            Err(Errno::NOENT) => return Ok(name.into()),
            other => other?,
        };
        let since = Instant::now();
        let names = disk::children(path)?.1.into_iter().map(|(name, _)| name).collect();
        let real = choose(&names, name, |known| identity(known) == Ok(file)).cloned();
        let mut listings = lock(&self.listings);
        if listings.len() >= MAX_LISTINGS {
            listings.clear();
        }
        listings.insert(path.into(), (since, names));
        Ok(real.ok_or(Errno::STALE)?)
    }

    /// Saves listing a folder again for each file that is added to it.
    #[cfg(target_os = "linux")]
    pub fn note_made(&self, path: &Path) {
        if let Some((folder, name)) = path.parent().zip(path.file_name())
            && let Some((_, names)) = lock(&self.listings).get_mut(folder)
        {
            names.insert(name.into());
        }
    }

    /// For a rename, after which `to` may be another folder and a name may have other capitals.
    pub fn note_renamed(&self, source: FileInfo, to: &Path) {
        lock(&self.listings)
            .retain(|folder, _| !folder.starts_with(to) && Some(folder.as_path()) != to.parent());
        if source.kind().is_dir() {
            self.folders.forget(to);
        }
    }

    /// Returns the access's case variants, and then the access itself. Its path must have been through
    /// [`Self::real_path`], or each of its names through [`folders::Folders::folds`].
    pub fn with_variants(&self, access: Access) -> Vec<Access> {
        let folds =
            access.path.parent().is_some_and(|folder| self.folders.is_known_to_fold(folder));
        let root = if folds { self.folders.split(&access.path) } else { None };
        let others =
            root.map(|(root, rest)| case_variants(&access, root, rest)).unwrap_or_default();
        let variant = |path| Access {
            path,
            is_case_variant: true,
            quiet: true,
            ending: None,
            ..access.clone()
        };
        let mut accesses: Vec<_> = others.into_iter().map(variant).collect();
        accesses.push(access);
        accesses
    }
}

/// Picks the listed name that `name` leads to. Among hard links it prefers the one that differs only in case. Some
/// volumes give each case variant its own inode number, and then only the names can be compared.
fn choose<'a>(
    names: &'a HashSet<OsString>,
    name: &OsStr,
    leads_there: impl Fn(&OsStr) -> bool,
) -> Option<&'a OsString> {
    if let Some(listed) = names.get(name) {
        return Some(listed);
    }
    let low = lower(name);
    let alike: Vec<_> = names.iter().filter(|known| lower(known) == low).collect();
    let same_file = alike.iter().copied().chain(names).find(|known| leads_there(known));
    match alike.as_slice() {
        [only] => same_file.or(Some(*only)),
        _ => same_file,
    }
}

/// The other forms of the access's path that must be decided too, as the top of this file lists them.
fn case_variants(access: &Access, root: &Path, rest: &Path) -> BTreeSet<PathBuf> {
    let name = rest.file_name().map(lower).unwrap_or_default();
    let capitals = match access.operation {
        // No rule stops this, under any name.
        Operation::RemoveFile if access.newly_created => return BTreeSet::new(),
        Operation::CreateDir
        | Operation::RemoveDir
        | Operation::RemoveFile
        | Operation::Rename
        | Operation::SetPermissions
        | Operation::Symlink
        | Operation::WriteContent => vec![name.len(), name.find('.').unwrap_or(0), 1],
        Operation::Enumerate | Operation::ReadContent => Vec::new(),
        _ => return BTreeSet::new(),
    };
    // A rule may start with the real names of some folders, such as the project's, and go on in lower case.
    let lowered_from = |index| {
        let mut path = root.to_path_buf();
        path.extend(rest.iter().take(index));
        path.extend(rest.iter().skip(index).map(lower));
        path
    };
    let mut others: BTreeSet<_> = (0..rest.iter().count()).map(lowered_from).collect();
    for (start, end) in capitals.into_iter().filter_map(|count| name.split_at_checked(count)) {
        let raised = [&start.to_uppercase(), end].concat();
        others
            .extend([lowered_from(0).with_file_name(&raised), access.path.with_file_name(&raised)]);
    }
    others.remove(&access.path);
    others
}

/// Lowers a name through upper case, which turns the long s into an s, as the volume does. Trailing dots are dropped,
/// as FAT drops them.
fn lower(name: &OsStr) -> String {
    let name = name.to_string_lossy();
    let trimmed = name.trim_end_matches('.');
    let kept = if trimmed.is_empty() { &*name } else { trimmed };
    kept.to_uppercase().to_lowercase()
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
        assert_eq!(real("OTHER", &[]), Some("other"));
        assert_eq!(real("gone", &[]), None);
    }

    #[test]
    fn a_change_is_decided_in_the_usual_capitals_and_a_read_in_lower_case() {
        let others = |operation, rest: &str| -> Vec<_> {
            let access = Access::new(operation, Path::new("/P").join(rest));
            let paths = case_variants(&access, "/P".as_ref(), rest.as_ref());
            paths.into_iter().map(|path| path.to_str().unwrap().to_owned()).collect()
        };
        assert_eq!(
            others(Operation::WriteContent, "docs/reAd.me"),
            ["READ.ME", "READ.me", "Read.me", "read.me"].map(|name| format!("/P/docs/{name}"))
        );
        let typed = "App/.V\u{17f}code./tasks";
        assert_eq!(
            others(Operation::ReadContent, typed),
            ["/P/App/.vscode/tasks", "/P/app/.vscode/tasks"]
        );
        assert!(others(Operation::ReadContent, "src/main.rs").is_empty());
        assert!(others(Operation::ReadMetadata, typed).is_empty());
    }
}
