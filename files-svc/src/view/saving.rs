//! Has the earlier state of a file saved before each change, and refuses the change if that cannot be done.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulkhead_change_store::{Actor, Edit, Recorder, Rename, SaveError, Scope, Store};
use bulkhead_checkpoint::proto::{FileOperation as Operation, files_setup};
use bulkhead_checkpoint::text;

use super::View;
use crate::accesses::Access;
use crate::callers::Thread;
use crate::disk::{self, FileInfo, Identity};
use crate::failure::{Failure, Result};
use crate::handles::Handle;
use crate::lock;
use crate::steps::{Steps, unknown_actor};

/// A power cut can lose what was saved within this time.
const SYNC_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct Saving {
    recorder: Recorder,
    steps: Mutex<Steps>,
}

/// What an effect is about to do. Each path is the real one.
pub(super) enum Mutation<'a> {
    Create {
        path: &'a Path,
        is_folder: bool,
    },
    Remove {
        path: &'a Path,
        info: FileInfo,
    },
    Rename(Rename<'a>),
    Edit {
        path: &'a Path,
        file: &'a File,
        edit: Edit,
    },
    /// A regular file's mode is an `Edit`.
    SetMode {
        path: &'a Path,
        is_folder: bool,
    },
}

impl Saving {
    pub fn new(setup: files_setup::Undo) -> Self {
        let roots = setup.roots.iter().map(|root| text::path(root).into()).collect();
        let store = Store::at(text::path(&setup.store));
        let scope = Scope::new(roots, setup.left_out);
        Self {
            recorder: Recorder::new(store, setup.run, Some(setup.max_bytes), scope),
            steps: Mutex::new(Steps::new(setup.steps_file.into())),
        }
    }
}

impl View {
    /// Runs `effect` once what it would destroy has been saved.
    pub(super) fn after_saving<T>(
        &self,
        thread: &Thread,
        mutation: Mutation<'_>,
        effect: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        match self.saving.as_ref().zip(self.actor_of(thread)) {
            Some((saving, actor)) => {
                self.record(saving, &thread.origin.caller, &actor, mutation, effect)
            }
            None => effect(),
        }
    }

    /// The same for a change through an open file, which is put down to whoever opened it.
    pub fn edit_open_file<T>(
        &self,
        handle: &Handle,
        edit: Edit,
        effect: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let Some((saving, caller)) = self.saving.as_ref().zip(handle.writer.as_ref()) else {
            return effect();
        };
        let path = self.last_path(handle.opening().node);
        let mutation = Mutation::Edit { path: &path, file: &handle.file, edit };
        self.record(saving, caller, handle.actor.get_or_init(unknown_actor), mutation, effect)
    }

    pub(super) fn last_path(&self, node: u64) -> Arc<Path> {
        lock(&self.nodes).get(node).map_or_else(|| Path::new("/").into(), |it| Arc::clone(&it.path))
    }

    /// Puts the changes that are made through a handle down to this thread's command.
    pub fn note_actor(&self, handle: &Handle, thread: &Thread) {
        if let Some(actor) = self.actor_of(thread) {
            handle.actor.get_or_init(|| actor);
        }
    }

    /// Whether it was opened before a restart, and nothing has been written through it since.
    pub fn has_lost_its_actor(&self, handle: &Handle) -> bool {
        self.saving.is_some() && handle.actor.get().is_none()
    }

    /// `None` if no changes are saved.
    fn actor_of(&self, thread: &Thread) -> Option<Actor> {
        Some(lock(&self.saving.as_ref()?.steps).actor_of(thread))
    }

    /// Called at each close of a descriptor, so that the content is saved before the program that wrote it goes on.
    pub(super) fn note_closed(&self, handle: &Handle) {
        if let Some(saving) = &self.saving
            && handle.writer.is_some()
        {
            let identity = lock(&self.nodes).get(handle.opening().node).map(|node| node.identity);
            if let Some(Identity { device, inode, .. }) = identity {
                saving.recorder.closed((device, inode));
            }
        }
    }

    /// Starts the thread that syncs the store.
    pub fn keep_saving(self: &Arc<Self>) -> std::io::Result<()> {
        let view = Arc::clone(self);
        let sync = move || {
            while let Some(saving) = &view.saving {
                std::thread::sleep(SYNC_INTERVAL);
                warn_unless_synced(saving.recorder.tick());
            }
        };
        std::thread::Builder::new().name("saving".into()).spawn(sync).map(drop)
    }

    pub fn finish_saving(&self) {
        if let Some(saving) = &self.saving {
            warn_unless_synced(saving.recorder.finish());
        }
    }

    fn record<T>(
        &self,
        Saving { recorder, .. }: &Saving,
        caller: &str,
        actor: &Actor,
        mutation: Mutation<'_>,
        effect: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let (operation, path, outcome) = match mutation {
            Mutation::Create { path, is_folder } => {
                (Operation::WriteContent, path, recorder.create(actor, path, is_folder, effect))
            }
            Mutation::Remove { path, info } => {
                let is_folder = info.kind().is_dir();
                let others =
                    if info.has_other_names() { self.other_names(path, info) } else { Vec::new() };
                let operation =
                    if is_folder { Operation::RemoveDir } else { Operation::RemoveFile };
                (operation, path, recorder.remove(actor, path, is_folder, &others, effect))
            }
            Mutation::Rename(rename) => {
                (Operation::Rename, rename.to, recorder.rename(actor, rename, effect))
            }
            Mutation::Edit { path, file, edit } => {
                let names = || self.names_of(file).unwrap_or_else(|_| vec![path.into()]);
                let outcome = recorder.edit(actor, (file.as_fd(), path), names, edit, effect);
                (Operation::WriteContent, path, outcome)
            }
            Mutation::SetMode { path, is_folder } => {
                (Operation::SetPermissions, path, recorder.set_mode(actor, path, is_folder, effect))
            }
        };
        outcome.unwrap_or_else(|error| Err(self.refuse(caller, operation, path, &error)))
    }

    /// Every path of an open file. The kernel knows where it is now, even after a rename from outside the box.
    fn names_of(&self, file: &File) -> Result<Vec<PathBuf>> {
        let path = std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        let path = self.real_path(&path).unwrap_or(path);
        let info = FileInfo::of(&rustix::fs::fstat(file)?);
        let is_there =
            || disk::stat(&path).is_ok_and(|it| FileInfo::of(&it).identity == info.identity);
        let mut names = Vec::new();
        if info.has_other_names() || !is_there() {
            names = self.other_names(&path, info);
        }
        names.insert(0, path);
        Ok(names)
    }

    /// A file whose names cannot all be found was refused when it was decided.
    fn other_names(&self, path: &Path, info: FileInfo) -> Vec<PathBuf> {
        lock(&self.hard_links).other_names(path, info).unwrap_or_default()
    }

    fn refuse(
        &self,
        caller: &str,
        operation: Operation,
        path: &Path,
        error: &SaveError,
    ) -> Failure {
        let remedy = match error {
            SaveError::Busy => "try again",
            SaveError::Full => {
                "change it outside the box, raise `[undo] max_size`, add its folder to the label `caches`, \
                 or run with --no-undo"
            }
            SaveError::Store(_) => {
                "free some space, as `bulkhead clean` does, or run with --no-undo"
            }
            SaveError::Unreadable { .. } => "change it outside the box, or run with --no-undo",
        };
        let reason =
            format!("cannot be saved for undo, since {error}; to allow the change, {remedy}");
        self.enforcer
            .refuse(caller, Access { refusal: Some(reason), ..Access::new(operation, path) })
    }
}

fn warn_unless_synced(result: std::io::Result<()>) {
    if let Err(error) = result {
        tracing::warn!(%error, "the saved changes were not synced");
    }
}
