//! Every change of some runs, in order, each with what was at its path before and after it.

mod entries;
mod present;
mod resolve;

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;
use std::path::Path;

use bulkhead_change_store::JOURNAL;
use bulkhead_change_store::record::{self, Step};

use crate::change::{self, Change};
use crate::{Contents, Event, LeftOut, Node, Result, Run, StepId};
use entries::Entries;
use present::Present;

pub struct Timeline {
    /// Oldest first.
    pub runs: Vec<Run>,
    pub steps: BTreeMap<StepId, Step>,
    pub events: Vec<Event>,
    pub left_out: Vec<LeftOut>,
    pub contents: Contents,
    /// No event is later than this.
    pub read_at: u64,
    present: Present,
}

/// By a run's name and a path, the steps that have been taken back, and up to which time.
type Undone<'a> = HashMap<(&'a str, &'a Path), Vec<(&'a RangeInclusive<u32>, u64)>>;

impl Timeline {
    /// Reads the run called `first`, and every one of `runs` that changed anything after its start. Those are needed
    /// too, since content that a run did not save may have been saved by a later one.
    pub fn read(runs: &[Run], first: &Run) -> Result<Self> {
        // An undo that has finished the work of an interrupted one can only be taken back together with it.
        let later = runs.iter().filter(|run| run.record.name >= first.record.name);
        let finished: Vec<_> = later.flat_map(|run| run.record.reverted.iter().flatten()).collect();
        let was_finished =
            |run: &&Run| run.is_unfinished() && finished.iter().any(|it| it.run == run.record.name);
        let interrupted = runs.iter().find(was_finished);
        let first = interrupted.filter(|run| run.record.name < first.record.name).unwrap_or(first);
        let is_needed = |run: &&Run| {
            let last_write = || run.folder().join(JOURNAL).metadata()?.modified();
            let start = std::time::UNIX_EPOCH + std::time::Duration::from_nanos(first.started());
            run.record.name >= first.record.name || last_write().is_ok_and(|time| time >= start)
        };
        let runs: Vec<Run> = runs.iter().filter(is_needed).cloned().collect();
        let mut entries = Entries::default();
        for (number, run) in runs.iter().enumerate() {
            entries.read(number, run)?;
        }
        let read_at = entries.last_time().max(record::now());
        let Entries { steps, mut entries, mut left_out, originals } = entries;
        entries.sort_by_key(|entry| entry.time);

        let mut stores: Vec<_> = runs.iter().map(Run::store).collect();
        stores.sort_by(|one, other| one.folder().cmp(other.folder()));
        stores.dedup_by(|one, other| one.folder() == other.folder());
        let mut contents = Contents::new(stores);
        let present = Present::new(originals, entries.iter().flat_map(entries::Entry::paths));
        let mut events = resolve::events(entries, &present, &mut contents);

        let undone = undone(&runs);
        let is_undone = |step: StepId, path: &Path, time: u64| {
            let name = runs.get(step.run).map_or("", |run| &run.record.name);
            let mut reverted = undone.get(&(name, path)).into_iter().flatten();
            reverted.any(|(steps, until)| steps.contains(&step.number) && time <= *until)
        };
        for event in &mut events {
            event.is_undone = is_undone(event.step, &event.path, event.time);
        }
        for note in &mut left_out {
            note.is_undone = is_undone(note.step, &note.folder, note.time);
        }
        Ok(Self { runs, steps, events, left_out, contents, read_at, present })
    }

    /// The run's place in `runs`.
    pub fn position(&self, run: &Run) -> Option<usize> {
        self.runs.iter().position(|known| known.record.name == run.record.name)
    }

    /// What these events add up to, sorted by path.
    pub fn changes(&self, is_wanted: impl Fn(&Event) -> bool) -> Vec<Change> {
        change::add_up(self.events.iter().filter(|event| is_wanted(event)), &self.contents)
    }

    /// What is at the path now.
    pub fn present(&self, path: &Path) -> Node {
        self.present.node(path)
    }
}

/// Goes from the newest run to the oldest, since an undo counts only where it has not been taken back itself.
fn undone(runs: &[Run]) -> Undone<'_> {
    let mut undone = Undone::new();
    for run in runs.iter().rev() {
        for reverted in run.record.reverted.iter().flatten() {
            for path in &reverted.paths {
                if !undone.contains_key(&(run.record.name.as_str(), &**path)) {
                    let steps = undone.entry((&reverted.run, path)).or_default();
                    steps.push((&reverted.steps, reverted.until));
                }
            }
        }
    }
    undone
}
