//! The part of a timeline that a verb works on.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use bulkhead_change_store::record::Step;
use bulkhead_changes::{Change, Run, StepId, Timeline};

const ALL_STEPS: RangeInclusive<u32> = 0..=u32::MAX;

/// Some of what one run did.
#[derive(Clone)]
pub(crate) struct Target {
    pub run: Run,
    pub steps: RangeInclusive<u32>,
    /// Empty for all.
    pub paths: Vec<PathBuf>,
    /// It includes what has been undone.
    pub with_undone: bool,
}

impl Target {
    pub fn whole(run: &Run) -> Self {
        Self { run: run.clone(), steps: ALL_STEPS, paths: Vec::new(), with_undone: false }
    }

    pub fn is_whole_run(&self) -> bool {
        self.steps == ALL_STEPS
    }

    pub fn has_step(&self, timeline: &Timeline) -> impl Fn(StepId, bool) -> bool {
        let position = timeline.position(&self.run);
        move |step, is_undone| {
            Some(step.run) == position
                && self.steps.contains(&step.number)
                && (self.with_undone || !is_undone)
        }
    }

    /// Whether one of its steps made a held change. A step that changed nothing else has no number.
    pub fn has_made(&self, author: &bulkhead_substitutes::Author, timeline: &Timeline) -> bool {
        let has_step = self.has_step(timeline);
        let is_its_step =
            |(id, step): (&StepId, &Step)| step.key == author.step && has_step(*id, false);
        author.run == self.run.record.name
            && (self.is_whole_run() || timeline.steps.iter().any(is_its_step))
    }

    pub fn has_path(&self, path: &Path) -> bool {
        self.paths.is_empty() || self.paths.iter().any(|wanted| path.starts_with(wanted))
    }

    pub fn changes(&self, timeline: &Timeline) -> Vec<Change> {
        let has_step = self.has_step(timeline);
        let mut changes = timeline.changes(|event| has_step(event.step, event.is_undone));
        let other_ends = self.other_ends_of_renames(&changes);
        changes.retain(|change| self.has_path(&change.path) || other_ends.contains(&change.path));
        changes
    }

    /// Either name of a renamed file stands for both.
    pub fn other_ends_of_renames(&self, changes: &[Change]) -> BTreeSet<PathBuf> {
        let renames = changes.iter().filter(|change| change.is_renamed);
        let ends =
            renames.filter_map(|change| Some([change.moved_from.clone()?, change.path.clone()]));
        ends.filter(|ends| ends.iter().any(|end| self.has_path(end))).flatten().collect()
    }
}
