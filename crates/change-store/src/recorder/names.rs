//! Records the making, removing and moving of names.

use std::path::{Path, PathBuf};

use super::{Outcome, Recording};
use crate::disk::{self, Found};
use crate::record::{Change, Record, State};
use crate::saver::unreadable;
use crate::{MAX_TEXT_BYTES, Place, SaveError, Scope};

/// A moved file is still there, so it is copied only in case someone changes it outside. One rename copies this much.
const MAX_MOVED_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy)]
pub struct Rename<'a> {
    pub from: &'a Path,
    pub to: &'a Path,
    /// Another file is at `to`.
    pub has_target: bool,
    /// The two swap their places.
    pub is_exchange: bool,
}

/// The records of one rename.
struct Moves<'a> {
    step: u32,
    scope: &'a Scope,
    records: Vec<Record>,
    /// The files and folders that arrive without a `Move` record, because they come from a place that is not saved.
    arrivals: Vec<Change>,
    copied_bytes: u64,
}

impl Recording {
    /// Records a change from `before` to whatever the effect leaves at the path.
    pub(super) fn change_whole<T, E>(
        &mut self,
        step: u32,
        path: &Path,
        before: State,
        effect: impl FnOnce() -> Result<T, E>,
    ) -> Outcome<T, E> {
        let change = Change::new(step, self.now(), path, before);
        let change = self.saver.append(&[Record::Change(change)])?;
        let result = effect();
        if result.is_err() {
            self.saver.take_back(change);
        } else if let Ok(found) = Found::at(path) {
            if found.state.stamp().is_some() && found.link_count == 1 {
                self.begin_new_file(step, change, path, &found);
            } else {
                // A file's next write must be recorded under its new hard link too.
                self.end_changes_of(step, &found);
                // Without this record, a reader takes the next state that it knows of.
                let _ = self.saver.append(&[Record::Settled { change, after: found.state }]);
            }
        }
        Ok(result)
    }

    pub(super) fn remove<T, E>(
        &mut self,
        step: u32,
        path: &Path,
        other_names: &[PathBuf],
        effect: impl FnOnce() -> Result<T, E>,
    ) -> Outcome<T, E> {
        let found = Found::at(path).map_err(unreadable(path))?;
        let other_names = other_names.iter().map(Into::into).collect();
        let change = Change { other_names, ..self.removal(step, path, &found)? };
        self.run_recorded(&[Record::Change(change)], effect)
    }

    pub(super) fn rename<T, E>(
        &mut self,
        step: u32,
        scope: &Scope,
        Rename { from, to, has_target, is_exchange }: Rename<'_>,
        effect: impl FnOnce() -> Result<T, E>,
    ) -> Outcome<T, E> {
        let mut moves =
            Moves { step, scope, records: Vec::new(), arrivals: Vec::new(), copied_bytes: 0 };
        // Saved content is safe from an eviction only until the next record is written. So open files are settled now,
        // and none of them needs a record between these saves.
        self.settle_open_files();
        if has_target && !is_exchange {
            let target = Found::at(to).map_err(unreadable(to))?;
            if scope.place(to, target.is_folder()) == Place::Saved {
                moves.records.push(Record::Change(self.removal(step, to, &target)?));
            }
        }
        self.add_tree(&mut moves, from, to, is_exchange)?;
        if is_exchange {
            self.add_tree(&mut moves, to, from, is_exchange)?;
        }
        let time = self.now();
        let arrivals = moves.arrivals.into_iter();
        moves.records.extend(arrivals.map(|arrival| Record::Change(Change { time, ..arrival })));
        self.run_recorded(&moves.records, effect)
    }

    /// Adds the records for `from` and everything below it. An exchange is recorded as removals and then arrivals,
    /// since after a crash nobody could tell whether its moves had been made.
    fn add_tree(
        &mut self,
        moves: &mut Moves<'_>,
        from: &Path,
        to: &Path,
        is_exchange: bool,
    ) -> Result<(), SaveError> {
        let step = moves.step;
        let mut waiting = vec![(from.to_path_buf(), to.to_path_buf())];
        while let Some((from, to)) = waiting.pop() {
            let found = Found::at(&from).map_err(unreadable(&from))?;
            let places = [&from, &to].map(|path| moves.scope.place(path, found.is_folder()));
            let [leaves, arrives] = places.map(|place| place == Place::Saved);
            let time = self.now();
            let moved =
                |state| Record::Move { step, time, from: (&from).into(), to: (&to).into(), state };
            if found.state == State::Absent {
                continue;
            } else if matches!(places, [Place::LeftOut(folder), _] if folder == from)
                && !is_exchange
            {
                moves.records.push(moved(State::LeftOut));
                continue;
            } else if leaves && arrives && !is_exchange {
                let state = self.moved_state(moves, &from, &found);
                moves.records.push(moved(state));
            } else {
                if leaves {
                    moves.records.push(Record::Change(self.removal(step, &from, &found)?));
                }
                if arrives {
                    let after = Some(found.state.clone());
                    let arrival = Change { after, ..Change::new(step, time, &to, State::Absent) };
                    moves.arrivals.push(arrival);
                }
                // A rename inside such a folder has been noted already.
                for place in places {
                    if let Place::LeftOut(folder) = place
                        && (folder == from || folder == to)
                    {
                        moves.records.push(Record::LeftOut { step, time, folder: folder.into() });
                    }
                }
            }
            if found.is_folder() && (leaves || arrives) {
                for child in disk::children(&from).map_err(unreadable(&from))? {
                    let destination = to.join(child.file_name().unwrap_or_default());
                    waiting.push((child, destination));
                }
            }
        }
        Ok(())
    }

    fn moved_state(&mut self, moves: &mut Moves<'_>, path: &Path, found: &Found) -> State {
        let is_own = self.end_changes_of(moves.step, found);
        let Some(stamp) = found.state.stamp() else { return found.state.clone() };
        let content = if moves.copied_bytes > MAX_MOVED_BYTES {
            None
        } else if is_own {
            self.save_for_merging(path, stamp)
        } else if stamp.size <= MAX_TEXT_BYTES && self.saver.can_spare(stamp.size) {
            self.saver.save_file(path, stamp).ok()
        } else {
            None
        };
        if content.is_some() {
            moves.copied_bytes += stamp.size;
        }
        found.state.clone().with_content(content)
    }

    /// Saves what is about to be removed.
    fn removal(&mut self, step: u32, path: &Path, found: &Found) -> Result<Change, SaveError> {
        let is_own = self.end_changes_of(step, found);
        let content = match found.state.stamp() {
            Some(stamp) if !is_own => Some(self.saver.save_file(path, stamp)?),
            _ => None,
        };
        let before = found.state.clone().with_content(content);
        Ok(Change { after: Some(State::Absent), ..Change::new(step, self.now(), path, before) })
    }

    fn run_recorded<T, E>(
        &mut self,
        records: &[Record],
        effect: impl FnOnce() -> Result<T, E>,
    ) -> Outcome<T, E> {
        let offset = self.saver.append(records)?;
        Ok(effect().inspect_err(|_| self.saver.take_back(offset)))
    }
}
