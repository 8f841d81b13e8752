//! Keeps the box from giving git an index that leads into a folder where git's files are not reviewed.
//!
//! Git on the host runs `git status` in each submodule that an index names, and so would obey a config that nobody has
//! seen. So an index is searched before it gets its name, and before each change that it gets under that name. It can have
//! no second name, through which it could change unsearched. A route that an index has already is the user's, and may stay.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError, RwLock, RwLockWriteGuard};

use bulkhead_change_store::Edit;
use bulkhead_checkpoint::proto::{FileOperation as Operation, files_setup};
use bulkhead_checkpoint::text;
use bulkhead_substitutes::git_index::{MAX_BYTES, Progress, Route, find_routes};
use bulkhead_substitutes::unreviewed::{
    CARGO_PROFILES, is_a_shared_index, is_a_triple, is_an_index, is_dot_git, leads_in,
};
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;

use super::View;
use crate::accesses::Access;
use crate::callers::Thread;
use crate::disk::{self, Identity, moved};
use crate::failure::Result;
use crate::handles::Handle;
use crate::lock;
use crate::pinned_file::PinnedFile;

/// How many parts of a split index are read for the routes that it has already.
const MAX_SHARED: usize = 8;

pub(super) struct GitIndexes {
    git_folder: Option<PathBuf>,
    cargo_targets: Vec<PathBuf>,
    /// Held for reading by an edit of any other file, and for writing while a file becomes an index. It is taken after
    /// `paths`.
    edits: RwLock<()>,
    /// The index that was last written in place, so that a copy of a large one is read and searched only once.
    written: Mutex<Option<Written>>,
}

struct Written {
    identity: Identity,
    /// As the last write would leave it. If that failed, the file has another size.
    content: Vec<u8>,
    progress: Progress,
}

/// The files that a rename moves to or from an index's name.
pub(super) struct MovedIndexes(Vec<Moved>);

#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct Moved {
    old: PathBuf,
    new: PathBuf,
    /// It moves with its whole work tree, which was reviewed, and so leads nowhere new.
    is_harmless: bool,
}

impl GitIndexes {
    pub fn new(setup: files_setup::Unreviewed) -> Self {
        let path = |bytes: &Vec<u8>| PathBuf::from(text::path(bytes));
        Self {
            git_folder: setup.git_folder.as_ref().map(path),
            cargo_targets: setup.cargo_targets.iter().map(path).collect(),
            edits: RwLock::default(),
            written: Mutex::default(),
        }
    }
}

impl View {
    pub(super) fn is_an_index(&self, path: &Path) -> bool {
        self.git_indexes.as_ref().is_some_and(|it| is_an_index(path, it.git_folder.as_deref()))
    }

    /// The index of a repository in `target` would call cargo's output just `debug`, which no search can tell.
    pub(super) fn refusal_in_a_target(&self, access: &Access) -> Option<String> {
        use Operation::{CreateDir, Symlink, WriteContent};
        let targets = &self.git_indexes.as_ref()?.cargo_targets;
        let is_made = matches!(access.operation, CreateDir | Symlink | WriteContent);
        let folder = access.path.parent().filter(|_| is_made && is_dot_git(&access.path))?;
        let is_in_a_triple = is_a_triple(folder.file_name()?.as_encoded_bytes());
        let target = if is_in_a_triple { folder.parent()? } else { folder };
        let is_listed = targets.iter().any(|it| it.as_os_str().eq_ignore_ascii_case(target));
        // An earlier run may have had other targets.
        let is_a_target = target.file_name()?.eq_ignore_ascii_case("target");
        (is_listed || is_a_target && has_a_profile(folder, !is_in_a_triple)).then(|| {
            "would make a repository of cargo's output, whose files are not reviewed; use another folder".into()
        })
    }

    /// `accesses` are those of the rename, which write each file that moves under its new name.
    pub(super) fn moved_indexes(
        &self,
        accesses: &[Access],
        (from, to): (&Path, &Path),
        is_exchange: bool,
    ) -> MovedIndexes {
        let written = accesses
            .iter()
            .filter(|it| it.operation == Operation::WriteContent && self.is_an_index(&it.path));
        let mut pairs = Vec::new();
        for Access { path, .. } in written {
            let is_new = path.starts_with(to);
            let other = if is_new { moved(path, to, from) } else { moved(path, from, to) };
            let (old, new) = if is_new { (other, path.clone()) } else { (path.clone(), other) };
            let has_its_tree = new.strip_prefix(to).is_ok_and(|it| it.ancestors().any(is_dot_git));
            let one = |old: PathBuf, new| {
                let is_harmless = has_its_tree && !leads_in(&text::bytes(&old));
                Moved { old, new, is_harmless }
            };
            pairs.extend(is_exchange.then(|| one(new.clone(), old.clone())));
            pairs.push(one(old, new));
        }
        pairs.sort();
        pairs.dedup();
        MovedIndexes(pairs)
    }

    /// No file can be edited until the result is dropped, which must be after the nodes have their new paths.
    pub(super) fn check_moved_indexes(
        &self,
        thread: &Thread,
        MovedIndexes(pairs): &MovedIndexes,
    ) -> Result<Option<RwLockWriteGuard<'_, ()>>> {
        let Some(indexes) = self.git_indexes.as_ref().filter(|_| !pairs.is_empty()) else {
            return Ok(None);
        };
        let edits = indexes.edits.write().unwrap_or_else(PoisonError::into_inner);
        // Under another name, it can change unsearched.
        *lock(&indexes.written) = None;
        for Moved { old, new, is_harmless } in pairs {
            let found = match self.locate(old) {
                Err(failure) if failure.is_absence() => continue,
                other => other?,
            };
            if !found.pinned.metadata.is_file() {
                continue;
            }
            // On this error `mv` copies.
            if found.info.has_other_names() {
                return Err(Errno::XDEV.into());
            }
            if self.is_an_index(new) && !is_harmless {
                self.check_routes(&thread.origin.caller, new, routes_in(new, &found.pinned)?)?;
            }
        }
        Ok(Some(edits))
    }

    /// Runs an edit of an open file, unless it would spoil an index. `data` is what a write puts there.
    pub fn unless_it_spoils_an_index<T>(
        &self,
        handle: &Handle,
        (edit, data): (Edit, Option<&[u8]>),
        effect: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let Some(indexes) = &self.git_indexes else { return effect() };
        let node = handle.opening().node;
        let edits = indexes.edits.read().unwrap_or_else(PoisonError::into_inner);
        if !self.is_an_index(&self.last_path(node).0) {
            return effect();
        }
        drop(edits);
        // This keeps out every other call that could change the file.
        let _paths = self.paths.write().unwrap_or_else(PoisonError::into_inner);
        let caller = handle.writer.as_deref().ok_or(Errno::BADF)?;
        self.check_index_edit(caller, (node, &handle.file), (edit, data))?;
        effect()
    }

    /// The caller holds `paths`.
    pub(super) fn check_index_edit(
        &self,
        caller: &str,
        (node, file): (u64, &File),
        (edit, data): (Edit, Option<&[u8]>),
    ) -> Result<()> {
        let (path, _) = self.last_path(node);
        let Some(indexes) = self.git_indexes.as_ref().filter(|_| self.is_an_index(&path)) else {
            return Ok(());
        };
        let pinned = PinnedFile::of(file.try_clone()?)?;
        let (identity, size) = (pinned.identity(), pinned.metadata.len());
        let too_large = || self.check_routes(caller, &path, [Route::TooLarge].into());
        if size > MAX_BYTES {
            return too_large();
        }
        let last = lock(&indexes.written).take();
        let Written { mut content, mut progress, .. } = match last
            .filter(|it| it.identity == identity && it.content.len() as u64 == size)
        {
            Some(last) => last,
            None => Written { identity, content: read(&pinned)?, progress: Progress::default() },
        };
        let only_grows = match (edit, data) {
            (Edit::Resize(size), _) => {
                content.truncate(size.min(MAX_BYTES) as usize);
                false
            }
            (Edit::Append, _) => {
                content.extend(data.unwrap_or_default());
                true
            }
            (Edit::Write { offset, .. }, Some(data)) if offset <= MAX_BYTES => {
                let start = offset as usize;
                let only_grows = data.starts_with(content.get(start..).unwrap_or_default());
                content.resize(content.len().max(start + data.len()), 0);
                content.splice(start..start + data.len(), data.iter().copied());
                only_grows
            }
            _ => return Err(Errno::OPNOTSUPP.into()),
        };
        if content.len() as u64 > MAX_BYTES {
            return too_large();
        }
        if !only_grows {
            progress = Progress::default();
        }
        self.check_routes(caller, &path, progress.find_routes(&path, &content))?;
        // The size would not tell whether another edit has failed, or was made only in part.
        let has_grown = only_grows && content.len() as u64 > size;
        *lock(&indexes.written) = has_grown.then_some(Written { identity, content, progress });
        Ok(())
    }

    /// The indexes whose routes one at this path may have: itself, the other parts of a split one, and the main work
    /// tree's.
    fn forerunners(path: &Path) -> Vec<PathBuf> {
        let mut paths = vec![path.to_path_buf()];
        let folder = path.parent().unwrap_or(path);
        if is_a_shared_index(path) {
            let entries = disk::children(folder).map(|(_, entries)| entries).unwrap_or_default();
            let others = entries.into_iter().map(|(name, _)| folder.join(name));
            paths.extend(others.filter(|it| is_a_shared_index(it)).take(MAX_SHARED));
        }
        let worktrees = folder.parent().filter(|it| it.ends_with("worktrees"));
        paths.extend(worktrees.map(|it| it.with_file_name("index")));
        paths
    }

    /// Refuses a route that is new to the index at `path`.
    fn check_routes(&self, caller: &str, path: &Path, mut routes: BTreeSet<Route>) -> Result<()> {
        if routes.is_empty() {
            return Ok(());
        }
        for other in Self::forerunners(path).iter().filter(|it| self.is_an_index(it)) {
            if let Ok(pinned) = PinnedFile::at(other)
                && pinned.metadata.is_file()
            {
                routes = &routes - &routes_in(other, &pinned).unwrap_or_default();
            }
        }
        let Some(route) = routes.pop_first() else { return Ok(()) };
        let remedy = match route {
            Route::Submodule(_) => {
                "if it is not meant to be one, add that path to .gitignore, and if a commit has it, do"
            }
            Route::SharedEntry(_) => "run `git update-index --no-split-index`, or do",
            Route::SparseFolder => "run `git sparse-checkout reapply --no-sparse-index`, or do",
            Route::TooLarge => "do",
        };
        let reason = format!(
            "cannot {route}, since git outside the box could then obey a repository whose files are not \
             reviewed; {remedy} this outside the box"
        );
        let access = Access { refusal: Some(reason), ..Access::new(Operation::WriteContent, path) };
        Err(self.enforcer.refuse(caller, access))
    }
}

fn read(index: &PinnedFile) -> Result<Vec<u8>> {
    let mut content = Vec::with_capacity(index.metadata.len().min(MAX_BYTES) as usize);
    index.open(OFlags::RDONLY)?.take(MAX_BYTES).read_to_end(&mut content)?;
    Ok(content)
}

fn routes_in(path: &Path, index: &PinnedFile) -> Result<BTreeSet<Route>> {
    if index.metadata.len() > MAX_BYTES {
        return Ok([Route::TooLarge].into());
    }
    Ok(find_routes(path, &read(index)?))
}

/// Whether the folder has one of cargo's builds, or may have. In `target` itself, that can lie under a triple.
fn has_a_profile(folder: &Path, is_a_target: bool) -> bool {
    let leads_to_one = |name: &OsStr| {
        CARGO_PROFILES.iter().any(|it| name.eq_ignore_ascii_case(it))
            || is_a_target
                && is_a_triple(name.as_encoded_bytes())
                && has_a_profile(&folder.join(name), false)
    };
    match disk::children(folder) {
        Ok((_, entries)) => {
            entries.iter().any(|(name, kind)| *kind == FileType::Directory && leads_to_one(name))
        }
        Err(failure) => !failure.is_absence(),
    }
}
