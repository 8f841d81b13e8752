//! Wraps each change of a file: saves the earlier state, runs the change, and notes what it has left.
//!
//! One lock is held from the save to the end of the change, so the journal has the order in which things happened.

mod edits;
mod names;
mod steps;

use std::collections::HashSet;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use bulkhead_proto::lock;

pub use edits::Edit;
pub use names::Rename;
pub use steps::{Actor, StepEnd};

use crate::disk::{Found, Identity};
use crate::record::{self, Record, Stamp, State};
use crate::saver::unreadable;
use crate::store::JOURNAL;
use crate::{Place, SaveError, Saver, Scope, Store};

/// The result of the change, unless it was not run because the earlier state could not be saved.
pub type Outcome<T, E> = Result<Result<T, E>, SaveError>;

pub struct Recorder {
    store: Store,
    run: String,
    max_bytes: Option<u64>,
    scope: Scope,
    /// Opened at the first change, so that a run which changes nothing pays nothing.
    recording: Mutex<Option<Recording>>,
    /// The left-out folders that each actor is known to have changed. Further changes there wait for no save.
    left_out: Mutex<HashSet<(u64, PathBuf)>>,
}

struct Recording {
    saver: Saver,
    steps: steps::Steps,
    edited: edits::EditedFiles,
    last_time: u64,
}

impl Recorder {
    /// Goes on with the run's journal if it has one, as after a restart.
    pub fn new(store: Store, run: String, max_bytes: Option<u64>, scope: Scope) -> Self {
        Self {
            store,
            run,
            max_bytes,
            scope,
            recording: Mutex::default(),
            left_out: Mutex::default(),
        }
    }

    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    /// For an effect that puts something at a path where nothing is.
    pub fn create<T, E>(
        &self,
        actor: &Actor,
        path: &Path,
        is_folder: bool,
        effect: impl FnOnce() -> Result<T, E>,
    ) -> Outcome<T, E> {
        if !self.is_saved(actor, path, is_folder) {
            return Ok(effect());
        }
        self.with_step(actor, |recording, step| {
            recording.change_whole(step, path, State::Absent, effect)
        })
    }

    /// `other_names` gives the file's other hard links, and is called only if the file is saved.
    pub fn remove<T, E>(
        &self,
        actor: &Actor,
        path: &Path,
        is_folder: bool,
        other_names: impl FnOnce() -> Vec<PathBuf>,
        effect: impl FnOnce() -> Result<T, E>,
    ) -> Outcome<T, E> {
        if !self.is_saved(actor, path, is_folder) {
            return Ok(effect());
        }
        let others = other_names();
        self.with_step(actor, |recording, step| recording.remove(step, path, &others, effect))
    }

    pub fn rename<T, E>(
        &self,
        actor: &Actor,
        rename: Rename<'_>,
        effect: impl FnOnce() -> Result<T, E>,
    ) -> Outcome<T, E> {
        // A folder's name can be left out where a file's is not, so only what lies inside one is sure to be.
        let is_saved = [rename.from, rename.to].map(|path| self.is_saved(actor, path, false));
        if is_saved == [false, false] {
            return Ok(effect());
        }
        self.with_step(actor, |recording, step| recording.rename(step, &self.scope, rename, effect))
    }

    /// For an effect on the regular file `file`, which may be an `O_PATH` descriptor and is at `path` if that is known.
    /// `names` gives all of its paths. It is called only when they are needed, and no rename is under way then.
    pub fn edit<T, E>(
        &self,
        actor: &Actor,
        (file, path): (BorrowedFd<'_>, Option<&Path>),
        names: impl FnOnce() -> Vec<PathBuf>,
        edit: Edit,
        effect: impl FnOnce() -> Result<T, E>,
    ) -> Outcome<T, E> {
        let is_unsaved = path.is_some_and(|path| !self.is_saved(actor, path, false));
        if is_unsaved && Found::of_open(file)?.link_count <= 1 {
            return Ok(effect());
        }
        let saved_names = || {
            let mut names = names();
            names.retain(|name| self.scope.place(name, false) == Place::Saved);
            names
        };
        self.with_step(actor, |recording, step| {
            recording.edit(step, file, saved_names, edit, effect)
        })
    }

    /// For an effect on the mode of anything but a regular file.
    pub fn set_mode<T, E>(
        &self,
        actor: &Actor,
        path: &Path,
        is_folder: bool,
        effect: impl FnOnce() -> Result<T, E>,
    ) -> Outcome<T, E> {
        if !self.is_saved(actor, path, is_folder) {
            return Ok(effect());
        }
        self.with_step(actor, |recording, step| {
            let before = Found::at(path).map_err(unreadable(path))?.state;
            recording.change_whole(step, path, before, effect)
        })
    }

    /// A writer has closed the file, so its content is noted before anyone else changes it.
    pub fn closed(&self, file: Identity, path: &Path) {
        if self.scope.place(path, false) != Place::Saved {
            return;
        }
        if let Some(recording) = &mut *lock(&self.recording) {
            recording.settle(file);
        }
    }

    /// Notes that a new file has the content that an earlier one had.
    pub fn restored(&self, original: Stamp, copy: Stamp) -> Result<(), SaveError> {
        let record = Record::Restored { original, copy };
        self.with_recording(|recording| recording.saver.append(&[record]).map(drop))
    }

    /// Notes the state of files that are still open, and syncs the store. Call it about twice a second.
    pub fn tick(&self) -> io::Result<()> {
        self.sync_after(Recording::settle_open_files)
    }

    /// Notes the last state of every file, and syncs the store.
    pub fn finish(&self) -> io::Result<()> {
        self.sync_after(Recording::settle_all)
    }

    /// Changes go on while the disk is waited for.
    fn sync_after(&self, settle: fn(&mut Recording)) -> io::Result<()> {
        let sync = lock(&self.recording).as_mut().map(|recording| {
            settle(recording);
            recording.saver.syncer()
        });
        sync.map_or(Ok(()), |sync| sync())
    }

    /// Notes a change in a folder that is left out. Failing to note that stops nothing.
    pub fn note_left_out(&self, actor: &Actor, folder: &Path) {
        if lock(&self.left_out).insert((actor.key, folder.into())) {
            let _ = self.with_recording(|recording| {
                let step = recording.steps.number_aside(actor, &mut recording.saver)?;
                let note = Record::LeftOut { step, time: recording.now(), folder: folder.into() };
                recording.saver.append(&[note])
            });
        }
    }

    /// Also notes a change in a folder that is left out.
    fn is_saved(&self, actor: &Actor, path: &Path, is_folder: bool) -> bool {
        let place = self.scope.place(path, is_folder);
        if let Place::LeftOut(folder) = place {
            self.note_left_out(actor, folder);
        }
        place == Place::Saved
    }

    fn with_step<T>(
        &self,
        actor: &Actor,
        work: impl FnOnce(&mut Recording, u32) -> Result<T, SaveError>,
    ) -> Result<T, SaveError> {
        self.with_recording(|recording| {
            let step = recording.steps.number_for(actor, &mut recording.saver)?;
            work(recording, step)
        })
    }

    fn with_recording<T>(
        &self,
        work: impl FnOnce(&mut Recording) -> Result<T, SaveError>,
    ) -> Result<T, SaveError> {
        match &mut *lock(&self.recording) {
            Some(recording) => work(recording),
            unopened => work(unopened.insert(self.open()?)),
        }
    }

    fn open(&self) -> Result<Recording, SaveError> {
        let (saver, records) = Saver::open(self.store.clone(), &self.run, JOURNAL, self.max_bytes)?;
        Ok(Recording {
            saver,
            steps: steps::Steps::resume(&records),
            edited: edits::EditedFiles::default(),
            last_time: 0,
        })
    }
}

impl Recording {
    fn now(&mut self) -> u64 {
        self.last_time = record::now().max(self.last_time + 1);
        self.last_time
    }
}
