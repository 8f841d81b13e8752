//! The list of a box's runs. An undo and a redo are runs too.
//!
//! The list lies apart from the store, which the files checkpoint can write. So that checkpoint cannot widen the roots
//! in which an undo works.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind, Write};
use std::ops::RangeInclusive;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use bulkhead_change_store::record::{self, RawPath};
use bulkhead_change_store::{Scope, Store, journal};
use bulkhead_proto::text::as_text;
use serde::{Deserialize, Serialize};

use crate::{Result, at};

/// Both are in the box directory.
pub const STORE_FOLDER: &str = "private/changes";
pub const RUNS_FOLDER: &str = "private/runs";
/// Of the runs that have nothing in the store, the list keeps this many.
const MAX_EMPTY_RUNS: usize = 100;
const SHORT_ID_DIGITS: usize = 8;

#[derive(Debug, Clone)]
pub struct Run {
    pub box_dir: PathBuf,
    pub record: RunRecord,
}

/// It is stored as a journal's records are, so the order of its fields is the format.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RunRecord {
    /// Its start and its id. The store knows it by this name.
    pub name: String,
    pub kind: Kind,
    pub command: String,
    pub workspace: RawPath,
    /// Where its changes are saved. There are none if undo was off.
    pub roots: Vec<RawPath>,
    /// Globs for the folders whose changes are not saved.
    pub left_out: Vec<String>,
    /// What an undo or a redo has taken back. It is absent until that has finished.
    pub reverted: Option<Vec<Reverted>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// A box whose changes were saved one by one.
    Box,
    /// A box whose changes are found by comparing the files with a snapshot.
    Snapshot,
    Undo,
    Redo,
    /// `bulkhead accept`, which is undone as a box is.
    Accept,
}

/// What these steps of a run did to these paths, up to a time.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Reverted {
    pub run: String,
    pub steps: RangeInclusive<u32>,
    pub until: u64,
    pub paths: Vec<RawPath>,
}

/// The name of a run that starts now.
pub fn run_name(id: &str) -> String {
    format!("{:020}-{id}", record::now())
}

/// The runs of all of these boxes, oldest first, as far back as their stores go.
pub fn list_runs(box_dirs: &[PathBuf]) -> Result<Vec<Run>> {
    let mut runs = Vec::new();
    for box_dir in box_dirs {
        let last_dropped = Store::at(box_dir.join(STORE_FOLDER)).last_dropped();
        for path in record_paths(box_dir)?.into_iter().filter(|path| name_of(path) > last_dropped) {
            let records = journal::read::<RunRecord>(&path).map_err(at(&path))?;
            runs.extend(
                records.into_iter().map(|(_, record)| Run { box_dir: box_dir.clone(), record }),
            );
        }
    }
    runs.sort_by(|one, other| one.record.name.cmp(&other.record.name));
    Ok(runs)
}

/// Takes the oldest of the runs that have nothing in the store off the list.
pub fn forget_runs(box_dir: &Path) -> Result<()> {
    let store = Store::at(box_dir.join(STORE_FOLDER));
    let mut empty = record_paths(box_dir)?;
    if empty.len() <= MAX_EMPTY_RUNS {
        return Ok(());
    }
    let stored = store.runs().map_err(at(store.folder()))?;
    empty.retain(|path| stored.binary_search(&name_of(path)).is_err());
    empty
        .iter()
        .rev()
        .skip(MAX_EMPTY_RUNS)
        .try_for_each(|path| fs::remove_file(path).map_err(at(path)))
}

fn name_of(record: &Path) -> String {
    as_text(record.file_name().unwrap_or_default())
}

/// Oldest first.
fn record_paths(box_dir: &Path) -> Result<Vec<PathBuf>> {
    let folder = box_dir.join(RUNS_FOLDER);
    let entries = match fs::read_dir(&folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(at(&folder))?,
    };
    let is_a_record = |entry: &fs::DirEntry| !as_text(entry.file_name()).starts_with('.');
    let mut paths: Vec<_> = entries.flatten().filter(is_a_record).map(|it| it.path()).collect();
    paths.sort();
    Ok(paths)
}

impl Run {
    /// Adds it to the list, or replaces its entry in one step. Returns the file, which has not been synced.
    pub fn save(&self) -> Result<fs::File> {
        let folder = self.box_dir.join(RUNS_FOLDER);
        let write = || -> io::Result<fs::File> {
            DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
            let mut file = tempfile::NamedTempFile::new_in(&folder)?;
            file.write_all(&journal::whole_file(&self.record)?)?;
            Ok(file.persist(folder.join(&self.record.name))?)
        };
        write().map_err(at(&folder))
    }

    /// The same as its `run_id` in the decision log.
    pub fn id(&self) -> &str {
        self.record.name.split_once('-').map_or("", |(_, id)| id)
    }

    pub fn short_id(&self) -> &str {
        self.id().get(..SHORT_ID_DIGITS).unwrap_or(self.id())
    }

    /// In nanoseconds since 1970.
    pub fn started(&self) -> u64 {
        self.record.name.split('-').next().and_then(|time| time.parse().ok()).unwrap_or_default()
    }

    pub fn is_a_box(&self) -> bool {
        matches!(self.record.kind, Kind::Box | Kind::Snapshot)
    }

    /// Whether `undo` can mean it, as it cannot another undo or a redo.
    pub fn makes_changes(&self) -> bool {
        self.is_a_box() || self.record.kind == Kind::Accept
    }

    /// Whether it is an undo or a redo that has not come to its end.
    pub fn is_unfinished(&self) -> bool {
        !self.makes_changes() && self.record.reverted.is_none()
    }

    pub fn store(&self) -> Store {
        Store::at(self.box_dir.join(STORE_FOLDER))
    }

    /// Its folder in the store, which is absent if it has changed nothing or has been dropped.
    pub fn folder(&self) -> PathBuf {
        self.store().run_folder(&self.record.name)
    }

    pub fn scope(&self) -> Scope {
        let roots = self.record.roots.iter().map(|root| root.0.clone()).collect();
        Scope::new(roots, self.record.left_out.clone())
    }

    /// Whether an undo of this run may touch the path.
    pub fn covers(&self, path: &Path) -> bool {
        let goes_up = path.components().any(|name| name == std::path::Component::ParentDir);
        !goes_up && self.record.roots.iter().any(|root| path.starts_with(&root.0))
    }
}
