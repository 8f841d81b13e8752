//! Sorts changes into what a person wants to read: files, repositories and refs, without git's bookkeeping.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::git::{GitFile, GitFolders, RefMove};
use crate::{Change, Node, Run, StepId, Timeline};

#[derive(Default)]
pub struct Overview {
    /// A renamed file is here once, under its new path. A new or deleted folder is here only if nothing in it is.
    pub files: Vec<FileChange>,
    /// The git folders that were made or deleted.
    pub repositories: Vec<Change>,
    pub refs: Vec<RefMove>,
    pub indexes: Vec<Change>,
    /// Git's objects, logs, scratch files and the files of its refs.
    pub other_git_files: usize,
    /// Some of those are gone or cut short, as after `git gc`.
    pub has_pruned_git: bool,
}

pub struct FileChange {
    pub change: Change,
    /// The change at its old path.
    pub renamed_from: Option<Change>,
}

impl Overview {
    pub fn of(changes: &[Change], run: &Run, timeline: &Timeline) -> Self {
        let git = GitFolders::of(run);
        let by_path: BTreeMap<&Path, &Change> = changes.iter().map(|it| (&*it.path, it)).collect();
        let is_deleted = |path: &Path| by_path.get(path).is_some_and(|it| it.after().is_absent());
        let is_in_a_deleted_repository = |path: &Path| {
            git.folder_of(path).is_some_and(|folder| folder != path && is_deleted(folder))
        };
        let is_ordinary = |path: &Path| match git.classify(path) {
            None => true,
            // Git puts sample hooks into every new repository, and never runs them.
            Some(GitFile::Other) => path.extension().is_none_or(|it| it != "sample"),
            Some(_) => false,
        };
        // A file that is moved among git's own is shown as deleted.
        let old_path = |change: &Change| {
            let old = change.moved_from.as_deref().filter(|_| change.is_renamed)?;
            by_path.get(old).filter(|_| is_ordinary(old) && is_ordinary(&change.path)).copied()
        };
        let old_paths: BTreeSet<_> =
            changes.iter().filter_map(old_path).map(|it| &it.path).collect();
        let parents: BTreeSet<_> = changes.iter().filter_map(|it| it.path.parent()).collect();

        let mut overview = Self { refs: git.ref_moves(timeline, changes), ..Self::default() };
        overview.refs.retain(|moved| !is_deleted(&moved.git_folder));
        for change in changes.iter().filter(|it| !is_in_a_deleted_repository(&it.path)) {
            let path = &change.path;
            let comes_or_goes = change.before().is_absent() || change.after().is_absent();
            let is_a_container = change.is_of_a_folder() && comes_or_goes;
            let git_folder = git.folder_of(path);
            if is_a_container && git_folder == Some(path) {
                overview.repositories.push(change.clone());
            } else if is_a_container && (git_folder.is_some() || parents.contains(&**path)) {
                continue;
            } else if git.classify(path) == Some(GitFile::Index) {
                overview.indexes.push(change.clone());
            } else if !is_ordinary(path) {
                overview.other_git_files += 1;
                overview.has_pruned_git |= is_pruned(change);
            } else if !old_paths.contains(path) {
                let renamed_from = old_path(change).cloned();
                overview.files.push(FileChange { change: change.clone(), renamed_from });
            }
        }
        overview
    }
}

fn is_pruned(change: &Change) -> bool {
    let size = |node: &Node| node.file().map(|file| file.content.size);
    let is_a_log = change.path.iter().any(|name| name == "logs");
    change.after().is_absent() || is_a_log && size(change.after()) < size(change.before())
}

impl FileChange {
    pub fn verb(&self) -> &'static str {
        if self.renamed_from.is_some() {
            "renamed"
        } else if self.change.before().is_absent() {
            "added"
        } else if self.change.after().is_absent() {
            "deleted"
        } else {
            "modified"
        }
    }

    pub fn steps(&self) -> Vec<StepId> {
        let steps = self.renamed_from.iter().chain([&self.change]).flat_map(Change::steps);
        steps.collect::<BTreeSet<_>>().into_iter().collect()
    }
}
