//! Reads journals, and joins each change with the later records that complete it.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use bulkhead_change_store::record::{Change, Hash, Record, Stamp, State, Step};
use bulkhead_change_store::{JOURNAL, journal};

use crate::{Kind, LeftOut, Result, Run, StepId, at, snapshot};

#[derive(Default)]
pub(super) struct Entries {
    pub steps: BTreeMap<StepId, Step>,
    pub entries: Vec<Entry>,
    pub left_out: Vec<LeftOut>,
    /// By the stamp of each copy that an undo has made, the stamp of its original.
    pub originals: HashMap<Stamp, Stamp>,
}

pub(super) struct Entry {
    pub step: StepId,
    pub time: u64,
    pub body: Body,
}

pub(super) enum Body {
    Change(Box<Completed>),
    Move { from: PathBuf, to: PathBuf, state: State },
}

pub(super) struct Completed {
    pub change: Change,
    pub ranges: Vec<(u64, Hash)>,
    /// The state that was seen after the change.
    pub settled: Option<State>,
    /// When the change was last known to be going on.
    pub last_active: u64,
}

impl Entry {
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        let paths = match &self.body {
            Body::Change(completed) => [Some(&*completed.change.path), None],
            Body::Move { from, to, .. } => [Some(from.as_path()), Some(to.as_path())],
        };
        paths.into_iter().flatten()
    }
}

impl Entries {
    /// `number` is the run's place in the timeline.
    pub fn read(&mut self, number: usize, run: &Run) -> Result<()> {
        let path = run.folder().join(JOURNAL);
        let mut records = journal::read::<Record>(&path).map_err(at(&path))?;
        if records.is_empty() && run.record.kind == Kind::Snapshot {
            records = (0..).zip(snapshot::changes_so_far(run)?).collect();
        }
        let step_id = |step| StepId { run: number, number: step };
        // The place in `entries` of each change, by its id.
        let mut places = HashMap::new();
        for (offset, record) in records {
            let entry = match record {
                Record::Change(mut change) => {
                    let Change { step, time, .. } = change;
                    // A snapshot's record comes after its change, so its state is a fact and no intention.
                    let settled = change.after.take_if(|_| run.record.kind == Kind::Snapshot);
                    let completed =
                        Completed { change, ranges: Vec::new(), settled, last_active: time };
                    Entry { step: step_id(step), time, body: Body::Change(completed.into()) }
                }
                Record::Move { step, time, from, to, state } => {
                    let body = Body::Move { from: from.0, to: to.0, state };
                    Entry { step: step_id(step), time, body }
                }
                Record::Step(step) => {
                    self.steps.insert(step_id(step.number), step);
                    continue;
                }
                Record::LeftOut { step, time, folder } => {
                    let step = step_id(step);
                    self.left_out.push(LeftOut { step, folder: folder.0, is_undone: false, time });
                    continue;
                }
                Record::Restored { original, copy } => {
                    let first = self.originals.get(&original).copied().unwrap_or(original);
                    self.originals.insert(copy, first);
                    continue;
                }
                Record::Range { change, .. }
                | Record::Settled { change, .. }
                | Record::Resumed { change, .. } => {
                    let entry =
                        places.get(&change).and_then(|at: &usize| self.entries.get_mut(*at));
                    if let Some(Entry { body: Body::Change(completed), .. }) = entry {
                        completed.add(record);
                    }
                    continue;
                }
            };
            if entry.paths().all(|path| run.covers(path)) {
                places.insert(offset, self.entries.len());
                self.entries.push(entry);
            }
        }
        Ok(())
    }

    pub fn last_time(&self) -> u64 {
        self.entries.iter().map(|entry| entry.time).max().unwrap_or_default()
    }
}

impl Completed {
    fn add(&mut self, record: Record) {
        match record {
            Record::Range { offset, content, .. } => self.ranges.push((offset, content)),
            Record::Settled { after, .. } => self.settled = Some(after),
            Record::Resumed { time, .. } => {
                self.settled = None;
                self.last_active = time;
            }
            _ => {}
        }
    }
}
