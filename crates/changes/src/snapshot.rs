//! Covers a run whose changes cannot be seen as they are made: saves every file at its start, and compares at its end.
//!
//! A comparison cannot tell who made a change. So such a run is one step, which includes edits from outside the box.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use bulkhead_change_store::disk::{self, Found};
use bulkhead_change_store::record::{self, Change, Hash, Record, Stamp, State, Step};
use bulkhead_change_store::{JOURNAL, MAX_TEXT_BYTES, Place, SNAPSHOT, SaveError, Saver, journal};

use crate::{Result, Run, at};

/// A larger project gets no snapshot, since each start would take too long.
pub const MAX_ENTRIES: usize = 500_000;
const STEP: u32 = 1;
/// The coarsest timestamps in use. A file that changed this shortly before it was read may have changed again unseen.
const TIMESTAMP_GRAIN_SECONDS: i64 = 2;
/// A box ends within this many seconds of its launcher's last sign of life.
const STOP_SECONDS: i64 = 3;

#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    #[error("the project has more than {MAX_ENTRIES} files")]
    TooMany,
    #[error(transparent)]
    Read(#[from] crate::Error),
    #[error(transparent)]
    Save(#[from] SaveError),
}

/// Each path's state, as a `Change` that has only a `before`. Its time is when that was read.
type Snapshot = BTreeMap<PathBuf, Change>;

/// Takes the run's snapshot. `previous` is the box's last run that has one, which spares reading the files that have
/// not changed. Returns the files whose content could not be saved.
pub fn take(
    run: &Run,
    previous: Option<&Run>,
    max_bytes: u64,
) -> std::result::Result<Vec<PathBuf>, SnapshotError> {
    let mut known = Snapshot::new();
    if let Some(previous) = previous {
        // Its launcher may have been killed.
        finish(previous, max_bytes)?;
        known = read(previous)?;
    }
    let time = record::now();
    let Scan { mut files, closed } = scan(run).ok_or(SnapshotError::TooMany)?;
    // If the store cannot hold them all, the largest are left out.
    files.sort_by_key(|(_, found)| found.state.stamp().map(|stamp| stamp.size));
    let (mut saver, _) = Saver::open(run.store(), &run.record.name, SNAPSHOT, Some(max_bytes))?;
    let mut records = Vec::new();
    let mut unsaved = Vec::from_iter(closed.iter().cloned());
    for (path, found) in files {
        let earlier = known.get(&path).filter(|earlier| is_unchanged(earlier, &found));
        let size = found.state.stamp().unwrap_or_default().size;
        let kept = earlier.and_then(|earlier| earlier.before.content());
        let kept = kept.filter(|hash| saver.can_spare(size) && saver.keep(*hash, size));
        let content = kept.or_else(|| save(&mut saver, &path, &found.state));
        if content.is_none() && found.state.stamp().is_some() {
            unsaved.push(path.clone());
        }
        // If such a folder is opened later, its files must not look new.
        let state =
            if closed.contains(&path) { State::LeftOut } else { found.state.with_content(content) };
        records.push(Record::Change(Change::new(STEP, time, &path, state)));
    }
    saver.append(&records)?;
    saver.syncer()().map_err(SaveError::from)?;
    if let Some(old) = previous.map(|run| run.folder().join(SNAPSHOT)).filter(|it| it.exists()) {
        fs::remove_file(&old).map_err(at(&old))?;
    }
    Ok(unsaved)
}

/// Notes that the run goes on. If its launcher is killed, nothing that changes after the last call is the run's work.
pub fn note_alive(run: &Run) {
    // A run with no snapshot has nothing to note.
    let snapshot = fs::File::options().write(true).open(run.folder().join(SNAPSHOT));
    let _ = snapshot.and_then(|file| file.set_modified(SystemTime::now()));
}

/// Writes the run's journal from what differs from its snapshot, unless that has been done.
pub fn finish(run: &Run, max_bytes: u64) -> std::result::Result<(), SnapshotError> {
    if !run.folder().join(SNAPSHOT).exists() {
        return Ok(());
    }
    let (mut saver, written) =
        Saver::open(run.store(), &run.record.name, JOURNAL, Some(max_bytes))?;
    if !written.is_empty() {
        return Ok(());
    }
    let mut records = changes_so_far(run)?;
    for record in &mut records {
        // An undo needs this content to merge with later edits.
        if let Record::Change(Change { path, after: Some(after), .. }) = record
            && after
                .stamp()
                .is_some_and(|stamp| stamp != Stamp::default() && stamp.size <= MAX_TEXT_BYTES)
        {
            *after = after.clone().with_content(save(&mut saver, path, after));
        }
    }
    records.retain(|record| {
        !matches!(record, Record::Change(change) if change.after.as_ref() == Some(&change.before))
    });
    saver.append(&records)?;
    Ok(saver.syncer()().map_err(SaveError::from)?)
}

/// The records that the run's journal would have if it ended now. Some may be of files that have not changed.
pub(crate) fn changes_so_far(run: &Run) -> Result<Vec<Record>> {
    let mut snapshot = read(run)?;
    if snapshot.is_empty() {
        return Ok(Vec::new());
    }
    let command = run.record.command.clone();
    let mut records = vec![Record::Step(Step { number: STEP, key: 0, command, is_session: false })];
    let time = record::now();
    let file = run.folder().join(SNAPSHOT);
    let last_alive = file.metadata().and_then(|file| file.modified()).map_err(at(&file))?;
    let end =
        last_alive.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() as i64 + STOP_SECONDS;
    let mut add = |path: &Path, before: State, found: Found| {
        let after = match (&before, found.state) {
            (_, after) if found.changed <= end => after,
            // Someone has changed it since the run, so what the run had left is not known.
            (State::File { mode, .. }, _) => {
                State::File { mode: *mode, stamp: Stamp::default(), content: None }
            }
            _ => return,
        };
        records.push(Record::Change(Change {
            after: Some(after),
            ..Change::new(STEP, time, path, before)
        }));
    };
    let unsaved = snapshot.iter().filter(|(_, earlier)| earlier.before == State::LeftOut);
    let unsaved: BTreeSet<PathBuf> = unsaved.map(|(path, _)| path.clone()).collect();
    let mut left_out = Vec::new();
    for (path, found) in scan(run).map_or(Vec::new(), |scan| scan.files) {
        let earlier = snapshot.remove(&path);
        if found.state == State::LeftOut || found.is_folder() && unsaved.contains(&path) {
            if earlier.is_none_or(|earlier| found.changed >= seconds(earlier.time)) {
                left_out.push(path);
            }
        } else if !path.ancestors().skip(1).any(|folder| unsaved.contains(folder))
            && !earlier.as_ref().is_some_and(|earlier| is_unchanged(earlier, &found))
        {
            let before = earlier.map(|earlier| earlier.before).filter(|it| *it != State::LeftOut);
            add(&path, before.unwrap_or(State::Absent), found);
        }
    }
    for (path, earlier) in snapshot {
        if earlier.before == State::LeftOut {
            left_out.push(path);
        } else if let Some(found) = Found::at(&path).ok().filter(|it| !is_unchanged(&earlier, it)) {
            // It is gone, or else the scan has given up before reaching it.
            add(&path, earlier.before, found);
        }
    }
    let note = |folder: &PathBuf| Record::LeftOut { step: STEP, time, folder: folder.into() };
    records.extend(left_out.iter().map(note));
    Ok(records)
}

fn read(run: &Run) -> Result<Snapshot> {
    let path = run.folder().join(SNAPSHOT);
    let records = journal::read::<Record>(&path).map_err(at(&path))?.into_iter();
    let entry = |(_, record)| match record {
        Record::Change(change) => Some((change.path.0.clone(), change)),
        _ => None,
    };
    Ok(records.filter_map(entry).collect())
}

/// Everything in a run's roots. A left-out folder is listed, and not entered.
#[derive(Default)]
struct Scan {
    files: Vec<(PathBuf, Found)>,
    /// The folders that cannot be read.
    closed: BTreeSet<PathBuf>,
}

/// `None` if there is too much.
fn scan(run: &Run) -> Option<Scan> {
    let scope = run.scope();
    let mut waiting = scope.roots().to_vec();
    let mut scan = Scan::default();
    while let Some(path) = waiting.pop() {
        let Ok(mut found) = Found::at(&path) else {
            scan.closed.extend(path.parent().map(PathBuf::from));
            continue;
        };
        if found.is_folder() && scope.place(&path, true) != Place::Saved {
            found.state = State::LeftOut;
        } else if found.is_folder() {
            match disk::children(&path) {
                Ok(children) => waiting.extend(children),
                Err(_) => _ = scan.closed.insert(path.clone()),
            }
        }
        if found.state != State::Absent {
            scan.files.push((path, found));
        }
        if scan.files.len() > MAX_ENTRIES {
            return None;
        }
    }
    Some(scan)
}

fn is_unchanged(earlier: &Change, found: &Found) -> bool {
    let has_rested = found.changed + TIMESTAMP_GRAIN_SECONDS < seconds(earlier.time);
    // A file that was not saved cannot be compared, so its stamp has to do.
    earlier.before.clone().with_content(None) == found.state
        && (has_rested || earlier.before.content().is_none())
}

fn save(saver: &mut Saver, path: &Path, state: &State) -> Option<Hash> {
    let stamp = state.stamp().filter(|stamp| saver.can_spare(stamp.size))?;
    saver.save_file(path, stamp).ok()
}

fn seconds(nanoseconds: u64) -> i64 {
    (nanoseconds / 1_000_000_000) as i64
}
