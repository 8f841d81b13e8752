//! Finds every name that a file has in the roots, so that a rule on one holds for all.

use std::collections::{BTreeSet, HashMap};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, statat};
use rustix::io::Errno;

use crate::disk::{self, Found, Identity};
use crate::failure;
use crate::nodes::moved;

/// Entries that one search may look at.
const MAX_SEARCHED: usize = 2_000_000;
/// Files remembered, beyond which they are found afresh.
const MAX_REMEMBERED: usize = 500_000;

pub(crate) struct HardLinks {
    roots: Vec<PathBuf>,
    files: HashMap<Identity, Names>,
}

#[derive(Default)]
struct Names {
    paths: BTreeSet<PathBuf>,
    /// How many more it had when every root was last searched.
    elsewhere: u64,
}

/// Why a name may have been missed. The box can cause either, so neither may let a file through.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Obstacle {
    #[error("the folder {0} cannot be searched for them")]
    Closed(PathBuf),
    #[error("they were not found among {MAX_SEARCHED} files")]
    TooMany,
}

struct Search {
    left: usize,
    closed: Option<PathBuf>,
    /// The link count of each file seen that has several.
    counts: HashMap<Identity, u64>,
}

impl HardLinks {
    pub fn new(roots: Vec<PathBuf>) -> Self {
        Self { roots, files: HashMap::new() }
    }

    /// The names besides `path`. They are usually close by, so the search widens from there.
    pub fn other_names(&mut self, path: &Path, found: &Found) -> Result<Vec<PathBuf>, Obstacle> {
        if self.files.len() > MAX_REMEMBERED {
            self.files.clear();
        }
        let (identity, count) = (found.identity(), found.metadata.nlink());
        let names = self.files.entry(identity).or_default();
        names.paths.retain(|name| match Found::at(name) {
            Ok(found) => found.identity() == identity,
            Err(failure) => !failure.is_absence(),
        });
        names.paths.insert(path.into());
        if names.paths.len() as u64 + names.elsewhere != count {
            names.elsewhere = 0;
            self.search(path, identity, count)?;
        }
        let names = self.files.get(&identity).into_iter().flat_map(|names| &names.paths);
        Ok(names.filter(|name| *name != path).cloned().collect())
    }

    pub fn linked(&mut self, identity: Identity, old: &Path, new: &Path) {
        self.files.entry(identity).or_default().paths.extend([old.into(), new.into()]);
    }

    /// Only saves a search: a name is checked before each use.
    pub fn renamed(&mut self, found: &Found, from: &Path, to: &Path) {
        let rename = |names: &mut Names| {
            if names.paths.iter().any(|path| path.starts_with(from)) {
                names.paths = names.paths.iter().map(|path| moved(path, from, to)).collect();
            }
        };
        match found.metadata.is_dir() {
            true => self.files.values_mut().for_each(rename),
            false => self.files.get_mut(&found.identity()).into_iter().for_each(rename),
        }
    }

    fn search(&mut self, start: &Path, identity: Identity, count: u64) -> Result<(), Obstacle> {
        let roots = self.roots.clone();
        let in_a_root = |path: &&Path| roots.iter().any(|root| path.starts_with(root));
        let near = start.ancestors().skip(1).take_while(in_a_root);
        let far = roots.iter().map(PathBuf::as_path).filter(|root| !start.starts_with(root));
        let mut search = Search { left: MAX_SEARCHED, closed: None, counts: HashMap::new() };
        let mut searched = start;
        for tree in near.chain(far) {
            self.walk(tree, searched, &mut search)?;
            if self.files.get(&identity).is_some_and(|names| names.paths.len() as u64 >= count) {
                return Ok(());
            }
            searched = tree;
        }
        if let Some(folder) = search.closed {
            return Err(Obstacle::Closed(folder));
        }
        search.counts.insert(identity, count);
        for (identity, count) in search.counts {
            let names = self.files.entry(identity).or_default();
            names.elsewhere = count.saturating_sub(names.paths.len() as u64);
        }
        Ok(())
    }

    fn walk(&mut self, tree: &Path, skipped: &Path, search: &mut Search) -> Result<(), Obstacle> {
        if let Some(found) = Found::at(tree).ok().filter(Found::has_other_names) {
            self.saw(tree.into(), found.identity(), found.metadata.nlink(), search);
        }
        let mut folders = vec![tree.to_path_buf()];
        while let Some(path) = folders.pop() {
            match self.visit(&path, search) {
                Ok(inside) => folders.extend(inside.into_iter().filter(|folder| folder != skipped)),
                Err(failure) if failure.is_absence() || belongs_to_another_user(&path) => {}
                Err(_) => search.closed = Some(path),
            }
            if search.left == 0 {
                return Err(Obstacle::TooMany);
            }
        }
        Ok(())
    }

    /// Notes the linked files in a folder, and returns the folders in it.
    fn visit(&mut self, path: &Path, search: &mut Search) -> failure::Result<Vec<PathBuf>> {
        let (folder, entries) = disk::children(path)?;
        search.left = search.left.saturating_sub(entries.len());
        for entry in entries.iter().filter(|entry| entry.kind == FileType::RegularFile) {
            match statat(&folder, &entry.name, AtFlags::SYMLINK_NOFOLLOW) {
                Ok(stat) if stat.st_nlink > 1 => {
                    let (device, inode) = (stat.st_dev, stat.st_ino);
                    let identity = Identity { device, inode, format: libc::S_IFREG };
                    self.saw(path.join(&entry.name), identity, stat.st_nlink, search);
                }
                Ok(_) | Err(Errno::NOENT) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        let folders = entries.iter().filter(|entry| entry.kind == FileType::Directory);
        Ok(folders.map(|entry| path.join(&entry.name)).collect())
    }

    fn saw(&mut self, path: PathBuf, identity: Identity, count: u64, search: &mut Search) {
        search.counts.insert(identity, count);
        self.files.entry(identity).or_default().paths.insert(path);
    }
}

/// Such a folder, a database's volume for one, was not closed by the box and cannot be opened by it.
fn belongs_to_another_user(path: &Path) -> bool {
    Found::at(path).is_ok_and(|found| found.metadata.uid() != rustix::process::geteuid().as_raw())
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
        let mut others = || links.other_names(&start, &Found::at(&start).unwrap()).unwrap();
        assert_eq!(others(), [at("one/b"), at("two/c")]);
        fs::rename(at("two/c"), at("two/.env")).unwrap();
        assert_eq!(others(), [at("one/b"), at("two/.env")]);
        fs::hard_link(&start, at("one/deep/e")).unwrap();
        assert_eq!(others(), [at("one/b"), at("one/deep/e"), at("two/.env")]);
    }
}
