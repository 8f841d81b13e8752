//! Keeps the box from giving git an index that leads into a folder where git's files are not reviewed.
//!
//! Git on the host runs `git status` in each submodule that an index names, and so would obey a config that nobody has
//! seen. So an index is searched before it gets its name, and before each change that it gets under that name. It can have
//! no second name, through which it could change unsearched.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{PoisonError, RwLock, RwLockWriteGuard};

use bulkhead_change_store::Edit;
use bulkhead_checkpoint::proto::{FileOperation as Operation, files_setup};
use bulkhead_checkpoint::text;
use bulkhead_substitutes::git_index::{MAX_BYTES, Route, find_route};
use bulkhead_substitutes::unreviewed::{CARGO_PROFILES, is_a_triple, is_an_index, is_dot_git};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::View;
use crate::accesses::Access;
use crate::callers::Thread;
use crate::disk::{self, moved};
use crate::failure::Result;
use crate::handles::Handle;
use crate::pinned_file::PinnedFile;

pub(super) struct GitIndexes {
    git_folder: Option<PathBuf>,
    cargo_targets: Vec<PathBuf>,
    /// Held for reading by an edit of any other file, and for writing while a file becomes an index. It is taken after
    /// `paths`.
    edits: RwLock<()>,
}

/// The old and the new path of each file that a rename moves to or from an index's name.
pub(super) struct MovedIndexes(Vec<(PathBuf, PathBuf)>);

impl GitIndexes {
    pub fn new(setup: files_setup::Unreviewed) -> Self {
        let path = |bytes: &Vec<u8>| PathBuf::from(text::path(bytes));
        Self {
            git_folder: setup.git_folder.as_ref().map(path),
            cargo_targets: setup.cargo_targets.iter().map(path).collect(),
            edits: RwLock::default(),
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
        // An earlier run may have had other targets.
        let has_output = || {
            let is_output = |name: &OsStr| {
                is_a_triple(name.as_encoded_bytes())
                    || CARGO_PROFILES.iter().any(|it| name.eq_ignore_ascii_case(it))
            };
            match disk::children(target) {
                Ok((_, entries)) => entries.iter().any(|(name, _)| is_output(name)),
                Err(failure) => !failure.is_absence(),
            }
        };
        let is_listed = targets.iter().any(|it| it.as_os_str().eq_ignore_ascii_case(target));
        (is_listed || target.file_name()?.eq_ignore_ascii_case("target") && has_output()).then(|| {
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
            pairs.extend(is_exchange.then(|| (new.clone(), old.clone())));
            pairs.push((old, new));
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
        for (old, new) in pairs {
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
            if self.is_an_index(new) {
                self.check_index(&thread.origin.caller, new, &found.pinned.file, |_| Ok(()))?;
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
        if !self.is_an_index(&path) {
            return Ok(());
        }
        self.check_index(caller, &path, file, |content| {
            match (edit, data) {
                (Edit::Resize(size), _) => content.truncate(size.min(MAX_BYTES) as usize),
                (Edit::Append, _) => content.extend(data.unwrap_or_default()),
                (Edit::Write { offset, .. }, Some(data)) if offset <= MAX_BYTES => {
                    let start = offset as usize;
                    content.resize(content.len().max(start + data.len()), 0);
                    content.splice(start..start + data.len(), data.iter().copied());
                }
                _ => return Err(Errno::OPNOTSUPP.into()),
            }
            Ok(())
        })
    }

    /// Searches the file as `edit` would leave it.
    fn check_index(
        &self,
        caller: &str,
        path: &Path,
        file: &File,
        edit: impl FnOnce(&mut Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let pinned = PinnedFile::of(file.try_clone()?)?;
        let route = if pinned.metadata.len() > MAX_BYTES {
            Some(Route::TooLarge)
        } else {
            let mut content = Vec::with_capacity(pinned.metadata.len() as usize);
            pinned.open(OFlags::RDONLY)?.take(MAX_BYTES).read_to_end(&mut content)?;
            edit(&mut content)?;
            let is_too_large = content.len() as u64 > MAX_BYTES;
            if is_too_large { Some(Route::TooLarge) } else { find_route(path, &content) }
        };
        let Some(route) = route else { return Ok(()) };
        let remedy = match route {
            Route::Submodule(_) | Route::SharedEntry(_) => "add that path to .gitignore, or do",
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
