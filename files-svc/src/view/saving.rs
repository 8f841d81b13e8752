//! Has the earlier state of a file saved before each change, and refuses the change if that cannot be done.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulkhead_change_store::{Actor, Edit, Recorder, Rename, SaveError, Scope, StepEnd, Store};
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
    /// A search for hard links has failed. It would fail again, and only after walking every root.
    has_failed_to_search: AtomicBool,
}

/// What an effect is about to do. Each path is the real one.
#[derive(Clone, Copy)]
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
    /// Of the regular file of this node.
    Edit {
        node: u64,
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
            has_failed_to_search: false.into(),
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
        self.mutate(mutation, || match self.saving.as_ref().zip(self.actor_of(thread)) {
            Some((saving, actor)) => {
                self.record(saving, &thread.origin.caller, &actor, mutation, effect)
            }
            None => effect(),
        })
    }

    /// The same for a change through an open file, which is put down to whoever opened it.
    pub fn edit_open_file<T>(
        &self,
        handle: &Handle,
        edit: Edit,
        effect: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if handle.is_of_a_substitute.load(Ordering::Relaxed) {
            return self.edit_open_substitute(handle, effect);
        }
        let mutation = Mutation::Edit { node: handle.opening().node, file: &handle.file, edit };
        let Some((saving, caller)) = self.saving.as_ref().zip(handle.writer.as_ref()) else {
            return self.mutate(mutation, effect);
        };
        let mut actor = handle.actor.get_or_init(unknown_actor).clone();
        // A shell opens the file for `make >log` itself. Each line of that must not be a burst of its own.
        if handle.has_written.swap(true, Ordering::Relaxed) {
            actor.step_end = StepEnd::PauseAndInterruption;
        }
        self.mutate(mutation, || self.record(saving, caller, &actor, mutation, effect))
    }

    /// Runs a mutation's effect as the view's own change.
    fn mutate<T>(&self, mutation: Mutation<'_>, effect: impl FnOnce() -> Result<T>) -> Result<T> {
        match mutation {
            Mutation::Create { path, .. }
            | Mutation::Remove { path, .. }
            | Mutation::SetMode { path, .. } => self.as_own_change(&[path], None, effect),
            Mutation::Rename(Rename { from, to, .. }) => {
                self.as_own_change(&[from, to], None, effect)
            }
            Mutation::Edit { node, file, .. } => match self.last_path(node) {
                (path, true) => self.as_own_change(&[&path], Some(file), effect),
                (_, false) => effect(),
            },
        }
    }

    /// A node's last path, and whether it still has that name.
    pub(super) fn last_path(&self, node: u64) -> (Arc<Path>, bool) {
        let known = lock(&self.nodes).get(node).map(|it| (Arc::clone(&it.path), it.named));
        known.unwrap_or_else(|| (Path::new("/").into(), false))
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

    pub(super) fn saving_for<'a>(&'a self, actor: &'a Actor) -> bulkhead_substitutes::Saving<'a> {
        bulkhead_substitutes::Saving(self.saving.as_ref().map(|saving| (&saving.recorder, actor)))
    }

    /// `None` if no changes are saved.
    pub(super) fn actor_of(&self, thread: &Thread) -> Option<Actor> {
        Some(lock(&self.saving.as_ref()?.steps).actor_of(thread))
    }

    /// Called at each close of a descriptor, so that the content is saved before the program that wrote it goes on.
    pub(super) fn note_closed(&self, handle: &Handle) {
        if let Some(saving) = &self.saving
            && handle.writer.is_some()
        {
            let node = handle.opening().node;
            let known = lock(&self.nodes).get(node).map(|it| (it.identity, Arc::clone(&it.path)));
            if let Some((Identity { device, inode, .. }, path)) = known {
                saving.recorder.closed((device, inode), &path);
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

    /// Nothing says which command has changed a folder that was decided ahead.
    pub(super) fn note_native_change(&self, folder: &Path) {
        if let Some(saving) = &self.saving {
            let command = "(in folders that were decided ahead)".into();
            saving
                .recorder
                .note_left_out(&Actor { key: u64::MAX, command, ..Actor::default() }, folder);
        }
    }

    pub fn finish_saving(&self) {
        if let Some(saving) = &self.saving {
            warn_unless_synced(saving.recorder.finish());
        }
    }

    fn record<T>(
        &self,
        saving: &Saving,
        caller: &str,
        actor: &Actor,
        mutation: Mutation<'_>,
        effect: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let recorder = &saving.recorder;
        let edited: PathBuf;
        let (operation, path, outcome) = match mutation {
            Mutation::Create { path, is_folder } => {
                (Operation::WriteContent, path, recorder.create(actor, path, is_folder, effect))
            }
            Mutation::Remove { path, info } => {
                let is_folder = info.kind().is_dir();
                let others = || self.names_to_relink(saving, path, info);
                let operation =
                    if is_folder { Operation::RemoveDir } else { Operation::RemoveFile };
                (operation, path, recorder.remove(actor, path, is_folder, others, effect))
            }
            Mutation::Rename(rename) => {
                (Operation::Rename, rename.to, recorder.rename(actor, rename, effect))
            }
            Mutation::Edit { node, file, edit } => {
                let (typed, is_named) = self.last_path(node);
                edited = self.real_path(&typed).unwrap_or_else(|_| typed.to_path_buf());
                let names = || self.names_of(file, &edited, node);
                let place = (file.as_fd(), is_named.then_some(edited.as_path()));
                (
                    Operation::WriteContent,
                    &*edited,
                    recorder.edit(actor, place, names, edit, effect),
                )
            }
            Mutation::SetMode { path, is_folder } => {
                (Operation::SetPermissions, path, recorder.set_mode(actor, path, is_folder, effect))
            }
        };
        outcome.unwrap_or_else(|error| Err(self.refuse(caller, operation, path, &error)))
    }

    /// Every path of an open file, which is probably at `last`. The recorder's lock is held, so this must not ask for a
    /// real path: that can wait for a removal, which may be waiting for the lock.
    fn names_of(&self, file: &File, last: &Path, node: u64) -> Vec<PathBuf> {
        let Ok(mut info) = rustix::fs::fstat(file).map(|stat| FileInfo::of(&stat)) else {
            return vec![last.into()];
        };
        let is_there = |path: &PathBuf| {
            disk::stat(path).is_ok_and(|stat| FileInfo::of(&stat).identity == info.identity)
        };
        // The box may have renamed it a moment ago, and only the kernel knows of a rename from outside.
        let renamed = || {
            let opened = std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()));
            [self.last_path(node).0.to_path_buf()].into_iter().chain(opened).find(is_there)
        };
        let mut names = Vec::from_iter(Some(last.into()).filter(is_there).or_else(renamed));
        if names.is_empty() {
            // The search counts the path that it starts from as one of the names.
            info.link_count += 1;
        }
        if info.has_other_names() {
            // A file whose names cannot all be found was refused when it was opened.
            let start = names.first().map_or(last, PathBuf::as_path);
            let others = lock(&self.hard_links).other_names(start, info, &|_| false);
            names.extend(others.unwrap_or_default());
        }
        names
    }

    /// The other names of a file that loses one. Without them, an undo brings it back as a file of its own.
    fn names_to_relink(&self, saving: &Saving, path: &Path, info: FileInfo) -> Vec<PathBuf> {
        if !info.has_other_names() || saving.has_failed_to_search.load(Ordering::Relaxed) {
            return Vec::new();
        }
        lock(&self.hard_links).other_names(path, info, &|_| false).unwrap_or_else(|_| {
            saving.has_failed_to_search.store(true, Ordering::Relaxed);
            Vec::new()
        })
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
                "free some disk space, stop the box and run `bulkhead clean`, or run with --no-undo"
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
