//! Finds every name that a file has in the roots, so that a rule on one holds for all.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::FileType;
use rustix::io::Errno;

use crate::disk::{self, FileInfo, Identity, moved};
use crate::failure::{self, Failure};

/// The most entries that one search may look at.
const MAX_SEARCHED: usize = 2_000_000;
/// The most files that are remembered. Beyond it, all are searched for again.
const MAX_REMEMBERED: usize = 500_000;
/// The most closed folders, one inside the other, that a search opens.
const MAX_OPENED: usize = 16;
const LIST_AND_ENTER: u32 = 0o500;

/// Decides whether a closed folder's mode may be lifted for a search.
pub(crate) type MayOpen<'a> = &'a dyn Fn(&Path) -> bool;

pub(crate) struct HardLinks {
    roots: Vec<PathBuf>,
    files: HashMap<Identity, Names>,
    /// The file that each remembered path last led to. A rename finds the paths below a folder here.
    by_path: BTreeMap<Arc<Path>, Identity>,
}

#[derive(Default)]
struct Names {
    paths: BTreeSet<Arc<Path>>,
    /// How many of its names lay outside the roots at the last full search.
    elsewhere: u64,
}

/// Why a name may have been missed. The box can cause either, so neither may let a file through.
#[derive(Debug, thiserror::Error)]
pub(crate) enum SearchError {
    #[error("the folder {0} cannot be searched for them")]
    Closed(PathBuf),
    #[error("they were not found among {MAX_SEARCHED} files")]
    TooMany,
}

struct Search<'a> {
    may_open: MayOpen<'a>,
    /// It may have one name left, if the name that it was opened by has been removed.
    wanted: Identity,
    /// How many more entries may be looked at.
    left: usize,
    /// How many folders above the current one have had their mode lifted.
    opened: usize,
    /// A folder that could not be listed, and so may hide a name.
    closed: Option<PathBuf>,
    /// The link count of each file seen that has several.
    counts: HashMap<Identity, u64>,
}

/// A folder whose mode keeps its owner out, and is lifted until this is dropped. Skipping it would let the box free a
/// file from a rule by closing the folder of its other name.
struct OpenedFolder<'a> {
    path: &'a Path,
    identity: Identity,
    mode: u32,
}

impl HardLinks {
    pub fn new(roots: Vec<PathBuf>) -> Self {
        Self { roots, files: HashMap::new(), by_path: BTreeMap::new() }
    }

    /// The names besides `path`. They are usually close by, so the search widens from there.
    pub fn other_names(
        &mut self,
        path: &Path,
        info: FileInfo,
        may_open: MayOpen<'_>,
    ) -> Result<Vec<PathBuf>, SearchError> {
        if self.files.len() > MAX_REMEMBERED {
            self.files.clear();
            self.by_path.clear();
        }
        let FileInfo { identity, link_count: count } = info;
        let is_gone = |name: &&Arc<Path>| match disk::stat(name) {
            Ok(stat) => FileInfo::of(&stat).identity != identity,
            Err(failure) => failure.is_absence(),
        };
        let known = self.files.get(&identity).into_iter().flat_map(|names| &names.paths);
        for name in Vec::from_iter(known.filter(is_gone).cloned()) {
            self.forget(identity, &name);
        }
        let names = self.remember(identity, path.into());
        if names.paths.len() as u64 + names.elsewhere != count {
            names.elsewhere = 0;
            self.search(path, identity, count, may_open)?;
        }
        let names = self.files.get(&identity).into_iter().flat_map(|names| &names.paths);
        Ok(names.filter(|name| ***name != *path).map(|name| name.to_path_buf()).collect())
    }

    /// Remembers a hard link that the box has just made.
    pub fn linked(&mut self, identity: Identity, old: &Path, new: &Path) {
        self.remember(identity, old.into());
        self.remember(identity, new.into());
    }

    /// Updates the remembered names. This only saves a search, since a name is checked before each use.
    pub fn renamed(&mut self, from: &Path, to: &Path) {
        let after = self.by_path.range::<Path, _>((Bound::Included(from), Bound::Unbounded));
        let below = after.take_while(|(path, _)| path.starts_with(from));
        for (path, identity) in Vec::from_iter(below.map(|(path, it)| (Arc::clone(path), *it))) {
            self.forget(identity, &path);
            self.remember(identity, moved(&path, from, to).into());
        }
    }

    fn remember(&mut self, identity: Identity, path: Arc<Path>) -> &mut Names {
        self.by_path.insert(Arc::clone(&path), identity);
        let names = self.files.entry(identity).or_default();
        names.paths.insert(path);
        names
    }

    fn forget(&mut self, identity: Identity, path: &Path) {
        if self.by_path.get(path) == Some(&identity) {
            self.by_path.remove(path);
        }
        if let Some(names) = self.files.get_mut(&identity) {
            names.paths.remove(path);
        }
    }

    fn search(
        &mut self,
        start: &Path,
        identity: Identity,
        count: u64,
        may_open: MayOpen<'_>,
    ) -> Result<(), SearchError> {
        let roots = self.roots.clone();
        let in_a_root = |path: &&Path| roots.iter().any(|root| path.starts_with(root));
        let near = start.ancestors().skip(1).take_while(in_a_root);
        let far = roots.iter().map(PathBuf::as_path).filter(|root| !start.starts_with(root));
        let counts = HashMap::new();
        let mut search = Search {
            may_open,
            wanted: identity,
            left: MAX_SEARCHED,
            opened: 0,
            closed: None,
            counts,
        };
        let mut searched = start;
        for tree in near.chain(far) {
            self.walk(tree, searched, &mut search)?;
            if self.files.get(&identity).is_some_and(|names| names.paths.len() as u64 >= count) {
                return Ok(());
            }
            searched = tree;
        }
        if let Some(folder) = search.closed {
            return Err(SearchError::Closed(folder));
        }
        search.counts.insert(identity, count);
        for (identity, count) in search.counts {
            let names = self.files.entry(identity).or_default();
            names.elsewhere = count.saturating_sub(names.paths.len() as u64);
        }
        Ok(())
    }

    fn walk(
        &mut self,
        tree: &Path,
        skipped: &Path,
        search: &mut Search<'_>,
    ) -> Result<(), SearchError> {
        if let Ok(stat) = disk::stat(tree) {
            self.note_file(|| tree.into(), FileInfo::of(&stat), search);
        }
        let mut folders = vec![tree.to_path_buf()];
        while let Some(path) = folders.pop() {
            let visited = self.visit(&path, search);
            if matches!(visited, Err(Failure::Os(Errno::ACCESS)))
                && search.opened < MAX_OPENED
                && let Some(_open) = OpenedFolder::at(&path, search.may_open)
            {
                search.opened += 1;
                self.walk(&path, skipped, search)?;
                search.opened -= 1;
                continue;
            }
            match visited {
                Ok(inside) => folders.extend(inside.into_iter().filter(|folder| folder != skipped)),
                Err(failure) if failure.is_absence() || belongs_to_another_user(&path) => {}
                Err(_) => search.closed = Some(path),
            }
            if search.left == 0 {
                return Err(SearchError::TooMany);
            }
        }
        Ok(())
    }

    /// Notes the linked files in a folder, and returns the folders in it.
    fn visit(&mut self, path: &Path, search: &mut Search<'_>) -> failure::Result<Vec<PathBuf>> {
        let (folder, entries) = disk::children(path)?;
        search.left = search.left.saturating_sub(entries.len());
        for (name, _) in entries.iter().filter(|(_, kind)| *kind == FileType::RegularFile) {
            match disk::stat_in(&folder, name) {
                Ok(stat) => self.note_file(|| path.join(name), FileInfo::of(&stat), search),
                Err(Errno::NOENT) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        let folders = entries.iter().filter(|(_, kind)| kind.is_dir());
        let folders: Vec<_> = folders.map(|(name, _)| path.join(name)).collect();
        // A folder that can be listed and not entered is itself what is closed.
        if !folders.is_empty() {
            disk::stat_in(&folder, ".".as_ref())?;
        }
        Ok(folders)
    }

    fn note_file(
        &mut self,
        path: impl FnOnce() -> PathBuf,
        info: FileInfo,
        search: &mut Search<'_>,
    ) {
        if info.has_other_names() || info.identity == search.wanted {
            search.counts.insert(info.identity, info.link_count);
            self.remember(info.identity, path().into());
        }
    }
}

impl<'a> OpenedFolder<'a> {
    fn at(path: &'a Path, may_open: MayOpen<'_>) -> Option<Self> {
        let (identity, mode) = identity_and_mode(path)?;
        // A change of the mode can clear the setgid bit for good.
        let is_closed = mode & LIST_AND_ENTER != LIST_AND_ENTER && mode & 0o2000 == 0;
        let may_change = is_closed && !belongs_to_another_user(path) && may_open(path);
        let is_opened = may_change && disk::set_folder_mode(path, mode | LIST_AND_ENTER).is_ok();
        is_opened.then(|| Self { path, identity, mode })
    }
}

impl Drop for OpenedFolder<'_> {
    fn drop(&mut self) {
        // Anything else has been put there or set meanwhile, and stays.
        if identity_and_mode(self.path) == Some((self.identity, self.mode | LIST_AND_ENTER))
            && let Err(failure) = disk::set_folder_mode(self.path, self.mode)
        {
            tracing::warn!(?failure, path = ?self.path, "a folder's mode was not put back");
        }
    }
}

#[allow(clippy::unnecessary_cast, reason = "the widths differ between systems")]
fn identity_and_mode(path: &Path) -> Option<(Identity, u32)> {
    let stat = disk::stat(path).ok()?;
    Some((FileInfo::of(&stat).identity, stat.st_mode as u32 & 0o7777))
}

/// Another user's folder, such as a database's volume, is skipped: the box did not close it and cannot open it.
fn belongs_to_another_user(path: &Path) -> bool {
    disk::stat(path).is_ok_and(|stat| stat.st_uid != rustix::process::geteuid().as_raw())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn names_are_found_in_every_root_and_follow_changes_made_outside() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().canonicalize().unwrap().join(name);
        for name in ["one/deep/er", "two", "no-root"] {
            fs::create_dir_all(at(name)).unwrap();
        }
        let start = at("one/deep/er/a");
        fs::write(&start, "").unwrap();
        for name in ["one/b", "two/c", "no-root/d"] {
            fs::hard_link(&start, at(name)).unwrap();
        }
        let mut links = HardLinks::new(vec![at("one"), at("two")]);
        let mut others = || {
            links
                .other_names(&start, FileInfo::of(&disk::stat(&start).unwrap()), &|_| false)
                .unwrap()
        };
        assert_eq!(others(), [at("one/b"), at("two/c")]);
        fs::rename(at("two/c"), at("two/.env")).unwrap();
        assert_eq!(others(), [at("one/b"), at("two/.env")]);
        fs::hard_link(&start, at("one/deep/e")).unwrap();
        assert_eq!(others(), [at("one/b"), at("one/deep/e"), at("two/.env")]);
    }

    #[test]
    fn a_rename_moves_the_names_at_and_below_its_path_and_no_others() {
        let identity = Identity { device: 1, inode: 1, format: 0 };
        let mut links = HardLinks::new(Vec::new());
        links.linked(identity, "/a/b/c".as_ref(), "/a/b.c".as_ref());
        links.linked(identity, "/a/b/d/e".as_ref(), "/a/bc/d".as_ref());
        links.renamed("/a/b".as_ref(), "/z".as_ref());
        links.renamed("/z/c".as_ref(), "/y".as_ref());
        let expected = ["/a/b.c", "/a/bc/d", "/y", "/z/d/e"].map(|it| Arc::from(Path::new(it)));
        assert_eq!(Vec::from_iter(links.files[&identity].paths.clone()), expected);
        assert_eq!(Vec::from_iter(links.by_path.into_keys()), expected);
    }
}
