//! Sorts a target's changes into what a person wants to read: files, refs, staged paths and unsaved folders.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bulkhead_changes::git::{GitFile, GitFolders, RefMove};
use bulkhead_changes::{Change, Node, StepId, Timeline};

use crate::git_index;
use crate::target::Target;
use crate::words::count;

#[derive(Default)]
pub(crate) struct Report {
    /// A renamed file is here once, under its new path. A folder is here only if nothing in it is.
    pub files: Vec<FileChange>,
    /// The git folders that were made or deleted.
    pub repositories: Vec<Change>,
    pub refs: Vec<RefMove>,
    /// Each changed index, with the paths whose entries differ, if those can be told.
    pub indexes: Vec<(Change, Option<Vec<String>>)>,
    /// The number of git's objects, logs and scratch files that changed.
    pub other_git_files: usize,
    pub left_out: BTreeMap<PathBuf, BTreeSet<StepId>>,
}

pub(crate) struct FileChange {
    pub change: Change,
    /// The change at its old path.
    pub renamed_from: Option<Change>,
}

impl Report {
    pub fn of(target: &Target, timeline: &Timeline) -> Self {
        let changes = target.changes(timeline);
        let git = GitFolders::of(&target.run);
        let mut report = Self { refs: git.ref_moves(timeline, &changes), ..Self::default() };
        let has_step = target.has_step(timeline);
        for note in &timeline.left_out {
            if has_step(note.step, note.is_undone) && target.has_path(&note.folder) {
                report.left_out.entry(note.folder.clone()).or_default().insert(note.step);
            }
        }

        let by_path: BTreeMap<&Path, &Change> = changes.iter().map(|it| (&*it.path, it)).collect();
        let renamed = changes.iter().filter(|change| change.is_renamed);
        let old_paths: BTreeSet<_> = renamed.filter_map(|it| it.moved_from.as_deref()).collect();
        let parents: BTreeSet<_> = changes.iter().filter_map(|it| it.path.parent()).collect();
        for change in &changes {
            let path = change.path.as_path();
            let comes_or_goes = |it: &&Change| it.before().is_absent() || it.after().is_absent();
            let git_folder = git.folder_of(path).and_then(|folder| by_path.get(folder).copied());
            let repository = git_folder.filter(comes_or_goes).filter(|it| it.is_of_a_folder());
            match git.classify(path) {
                _ if repository.is_some_and(|it| it.path == path) => {
                    report.repositories.push(change.clone())
                }
                _ if repository.is_some_and(|it| it.after().is_absent()) => {}
                _ if change.is_of_a_folder()
                    && comes_or_goes(&change)
                    && parents.contains(path) => {}
                Some(_) if change.is_of_a_folder() && comes_or_goes(&change) => {}
                Some(GitFile::Index) => {
                    let paths =
                        git_index::differences(change.before(), change.after(), &timeline.contents);
                    if paths.as_ref().is_none_or(|paths| !paths.is_empty()) {
                        report.indexes.push((change.clone(), paths));
                    }
                }
                Some(GitFile::Ref | GitFile::Object | GitFile::Bookkeeping) => {
                    report.other_git_files += 1
                }
                // Git puts these into every new repository, and never runs them.
                Some(GitFile::Other) if path.extension().is_some_and(|it| it == "sample") => {
                    report.other_git_files += 1
                }
                _ if old_paths.contains(path) => {}
                _ => {
                    let old = change.moved_from.as_deref().filter(|_| change.is_renamed);
                    let renamed_from = old.and_then(|old| by_path.get(old)).map(|it| (*it).clone());
                    report.files.push(FileChange { change: change.clone(), renamed_from });
                }
            }
        }
        let is_deleted =
            |folder: &Path| by_path.get(folder).is_some_and(|it| it.after().is_absent());
        report.refs.retain(|moved| !is_deleted(&moved.git_folder));
        report
    }

    /// A run of `git status` rewrites the index, and has still changed nothing that anyone would undo.
    pub fn has_changes(target: &Target, timeline: &Timeline) -> bool {
        let git = GitFolders::of(&target.run);
        let is_an_index = |change: &Change| git.classify(&change.path) == Some(GitFile::Index);
        !target.changes(timeline).iter().all(is_an_index)
            || !Self::of(target, timeline).totals().is_empty()
    }

    /// Phrases such as "3 files", of which there are none if nothing changed.
    pub fn totals(&self) -> Vec<String> {
        let folders = self.files.iter().filter(|file| file.change.is_of_a_folder()).count();
        let counts = [
            (self.files.len() - folders, "file"),
            (folders, "folder"),
            (self.repositories.len(), "git folder"),
            (self.refs.len(), "ref"),
            (self.left_out.len(), "unsaved folder"),
        ];
        let counts = counts.into_iter().filter(|(number, _)| *number > 0);
        let mut totals: Vec<_> = counts.map(|(number, noun)| count(number, noun)).collect();
        if totals.is_empty() && (self.other_git_files > 0 || !self.indexes.is_empty()) {
            totals.push("git's own files".into());
        }
        totals
    }
}

impl FileChange {
    pub fn before(&self) -> &Node {
        self.renamed_from.as_ref().unwrap_or(&self.change).before()
    }

    pub fn steps(&self) -> Vec<StepId> {
        let steps = self.renamed_from.iter().chain([&self.change]).flat_map(Change::steps);
        steps.collect::<BTreeSet<_>>().into_iter().collect()
    }
}
