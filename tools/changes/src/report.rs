//! What a target has changed, and whether that is worth undoing.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use bulkhead_changes::{Change, Overview, StepId, Timeline};

use crate::scratch_git;
use crate::target::Target;
use crate::words::count;

pub(crate) struct Report<'a> {
    pub overview: Overview,
    pub left_out: BTreeMap<PathBuf, BTreeSet<StepId>>,
    timeline: &'a Timeline,
}

impl<'a> Report<'a> {
    pub fn of(target: &Target, timeline: &'a Timeline) -> Self {
        let overview = Overview::of(&target.changes(timeline), &target.run, timeline);
        let has_step = target.has_step(timeline);
        let mut left_out: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for note in &timeline.left_out {
            if has_step(note.step, note.is_undone) && target.has_path(&note.folder) {
                left_out.entry(note.folder.clone()).or_default().insert(note.step);
            }
        }
        Self { overview, left_out, timeline }
    }

    /// Each index whose entries have changed, with their paths if those can be told. This runs git.
    pub fn staged(&self) -> impl Iterator<Item = (&Change, Option<Vec<String>>)> {
        let contents = &self.timeline.contents;
        let indexes = self.overview.indexes.iter();
        let staged =
            indexes.map(|it| (it, scratch_git::differences(it.before(), it.after(), contents)));
        staged.filter(|(_, paths)| paths.as_ref().is_none_or(|paths| !paths.is_empty()))
    }

    /// A run of the tests fills a cache, and `git status` or `git fetch` rewrites a file of git's. Nobody means such a
    /// run by "the last one".
    pub fn matters(&self) -> bool {
        let Overview { files, repositories, refs, has_pruned_git, .. } = &self.overview;
        let has_any = !files.is_empty() || !repositories.is_empty() || !refs.is_empty();
        has_any || *has_pruned_git || self.staged().next().is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.totals().is_empty()
    }

    /// Phrases such as "3 files".
    pub fn totals(&self) -> Vec<String> {
        let Overview { files, repositories, refs, other_git_files, .. } = &self.overview;
        let folders = files.iter().filter(|file| file.change.is_of_a_folder()).count();
        let counts = [
            (files.len() - folders, "file"),
            (folders, "folder"),
            (repositories.len(), "git folder"),
            (refs.len(), "ref"),
            (self.left_out.len(), "unsaved folder"),
        ];
        let counts = counts.into_iter().filter(|(number, _)| *number > 0);
        let mut totals: Vec<_> = counts.map(|(number, noun)| count(number, noun)).collect();
        if totals.is_empty() && (*other_git_files > 0 || self.staged().next().is_some()) {
            totals.push("git's own files".into());
        }
        totals
    }
}
