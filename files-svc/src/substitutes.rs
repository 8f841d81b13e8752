//! Knows which paths have a substitute, makes the masked ones, and drops those that the host has left behind.
//!
//! The store is the truth, since the operator's commands change it too. Memory has only the paths, so that a call on any
//! other path costs no system call.

use std::collections::{BTreeMap, HashMap};
use std::fs::Metadata;
use std::io;
use std::ops::Bound;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Instant;

use bulkhead_change_store::disk::{self as host, Found};
use bulkhead_change_store::hash_of;
use bulkhead_change_store::record::{RawPath, State};
use bulkhead_checkpoint::proto::{FileOperation as Operation, files_setup};
use bulkhead_checkpoint::{Channel, text};
use bulkhead_substitutes::{Lock, Origin, Store, Substitute, Version};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};
use rustix::io::Errno;

use crate::disk::{Identity, moved};
use crate::lock;
use crate::pinned_file::PinnedFile;
use crate::reviewer::{Committed, Reviewer};

const MAX_SUBSTITUTES: usize = 50_000;

pub(crate) struct Substitutes {
    pub store: Store,
    pub run: String,
    pub reviewer: Reviewer,
    slots: Mutex<BTreeMap<PathBuf, Slot>>,
    /// By a substitute's file, the attributes of the host's file while that has the same content. Git's index then stays
    /// valid on both sides.
    host_attributes: Mutex<HashMap<Identity, Metadata>>,
    pinned: Mutex<Vec<RawPath>>,
}

/// What this process alone knows of a substitute.
#[derive(Default)]
pub(crate) struct Slot {
    /// Git's index, and its state when git was last asked about the path.
    index: Option<(PathBuf, Option<State>)>,
    /// It has changed since its last review.
    pub needs_a_look: bool,
    /// When its deletion was found safe.
    pub deleted_at: Option<Instant>,
    /// It was not released, and may be once the host has lost another file.
    pub awaits_deletions: bool,
}

impl Substitutes {
    /// Drops the masked copies of earlier runs, whose policy and commits may have been others.
    pub fn open(setup: files_setup::Substitutes, reviewer: Channel) -> io::Result<Self> {
        let store = Store::at(text::path(&setup.store));
        let this = Self {
            pinned: store.pinned()?.into(),
            store,
            run: setup.run,
            reviewer: Reviewer(reviewer),
            slots: Mutex::default(),
            host_attributes: Mutex::default(),
        };
        let store_lock = this.store.lock()?;
        for substitute in this.load(&store_lock)? {
            let is_old = !substitute.is_pending && substitute.author.run != this.run;
            if is_old && (substitute.origin != Origin::Whole || !substitute.path.exists()) {
                this.remove(&store_lock, &substitute.path)?;
            }
        }
        Ok(this)
    }

    /// Takes in the substitutes that another process has made.
    pub fn load(&self, _: &Lock) -> io::Result<Vec<Substitute>> {
        let all = self.store.all()?;
        let mut slots = lock(&self.slots);
        for substitute in &all {
            // An earlier process of this run may have been killed before it could review a change.
            let needs_a_look = substitute.is_pending && substitute.author.run == self.run;
            slots
                .entry(substitute.path.0.clone())
                .or_insert(Slot { needs_a_look, ..Slot::default() });
        }
        Ok(all)
    }

    pub fn has(&self, path: &Path) -> bool {
        lock(&self.slots).contains_key(path)
    }

    /// The path that a node's substitute is kept under, which has other capitals on some volumes.
    pub fn path_for(&self, typed: &Path) -> Option<PathBuf> {
        let slots = lock(&self.slots);
        let alike = || slots.keys().find(|path| path.as_os_str().eq_ignore_ascii_case(typed));
        slots.get_key_value(typed).map(|(path, _)| path).or_else(alike).cloned()
    }

    pub fn paths_below(&self, folder: &Path) -> Vec<PathBuf> {
        let slots = lock(&self.slots);
        let after = slots.range::<Path, _>((Bound::Excluded(folder), Bound::Unbounded));
        after.map(|(path, _)| path).take_while(|path| path.starts_with(folder)).cloned().collect()
    }

    pub fn paths_in(&self, folder: &Path) -> Vec<PathBuf> {
        let mut paths = self.paths_below(folder);
        paths.retain(|path| path.parent() == Some(folder));
        paths
    }

    /// Deepest first, so that a folder comes after what was in it.
    pub fn paths_where(&self, is_wanted: impl Fn(&Slot) -> bool) -> Vec<PathBuf> {
        let slots = lock(&self.slots);
        slots
            .iter()
            .rev()
            .filter(|(_, slot)| is_wanted(slot))
            .map(|(path, _)| path.clone())
            .collect()
    }

    pub fn with_slot<T>(&self, path: &Path, change: impl FnOnce(&mut Slot) -> T) -> Option<T> {
        lock(&self.slots).get_mut(path).map(change)
    }

    /// The substitute at a path. One with nothing pending lasts only until the host's file changes.
    pub fn current(&self, store_lock: &Lock, path: &Path) -> io::Result<Option<Substitute>> {
        let mut substitute = if self.has(path) { self.store.read(path)? } else { None };
        if let Some(found) = &mut substitute
            && self.still_stands(store_lock, found)?
        {
            return Ok(substitute);
        }
        if self.has(path) {
            self.remove(store_lock, path)?;
        }
        Ok(None)
    }

    fn still_stands(&self, store_lock: &Lock, substitute: &mut Substitute) -> io::Result<bool> {
        let now = Found::at(&substitute.path)?;
        if substitute.is_a_deleted_folder() && now.is_folder() {
            for child in host::children(&substitute.path)? {
                if !self.current(store_lock, &child)?.is_some_and(|it| it.is_deleted) {
                    return Ok(false);
                }
            }
            return Ok(true);
        }
        if substitute.is_deleted {
            return Ok(now.state != State::Absent && !now.is_folder());
        }
        if Found::at(&self.store.file_of(&substitute.path))?.state == State::Absent {
            return Ok(false);
        }
        if substitute.is_pending || now.state == substitute.base.clone().with_content(None) {
            return Ok(true);
        }
        match Version::read(&substitute.path) {
            Ok((_, state)) if substitute.has_base(&state) => {
                substitute.base = state;
                self.store.write(substitute).map(|()| true)
            }
            _ => Ok(false),
        }
    }

    /// The substitutes in a folder that the host's listing does not agree with.
    pub fn pending_in(&self, folder: &Path) -> io::Result<Vec<Substitute>> {
        let paths = self.paths_in(folder);
        let mut pending = Vec::new();
        if !paths.is_empty() {
            let store_lock = self.store.lock()?;
            for path in paths {
                pending.extend(self.current(&store_lock, &path)?.filter(|it| it.is_pending));
            }
        }
        Ok(pending)
    }

    /// Gives the file that the box sees. `host` is the host's file at the same path.
    pub fn pin(
        &self,
        substitute: &Substitute,
        host: Option<&PinnedFile>,
    ) -> crate::failure::Result<PinnedFile> {
        let pinned = PinnedFile::at(&self.store.file_of(&substitute.path))?;
        let is_the_hosts = substitute.origin == Origin::Whole
            && !substitute.is_pending
            && !self.is_written(substitute);
        let mut attributes = lock(&self.host_attributes);
        match host.filter(|_| is_the_hosts) {
            Some(host) => attributes.insert(pinned.identity(), host.metadata.clone()),
            None => attributes.remove(&pinned.identity()),
        };
        Ok(pinned)
    }

    /// The attributes to report for a file that has these.
    pub fn host_attributes(&self, own: &Metadata) -> Option<Metadata> {
        lock(&self.host_attributes).get(&Identity::of(own)).cloned()
    }

    /// Whether this run has changed it. It then keeps its own inode and content, since git may have noted those.
    pub fn is_written(&self, substitute: &Substitute) -> bool {
        substitute.author.run == self.run && !substitute.author.caller.is_empty()
    }

    /// Gives the host's regular file at a path its substitute under a `@mask` rule, or brings that up to date with git.
    pub fn mask(&self, store_lock: &Lock, path: &Path) -> io::Result<()> {
        let old = self.current(store_lock, path)?;
        if old.as_ref().is_some_and(|old| !self.follows_git(old)) {
            return Ok(());
        }
        let (Version::File { mode, bytes }, base) = Version::read(path)? else { return Ok(()) };
        let masked = bulkhead_masking::mask(path, &bytes);
        let Committed { content, index } = if masked.hides_anything() {
            self.reviewer.committed(path)
        } else {
            Committed::default()
        };
        let (origin, bytes) = match content {
            Some(content) if !has_the_same_lines(&content, &bytes) => {
                (Origin::Committed(hash_of(&content)), content)
            }
            None if masked.hides_anything() => (Origin::Masked, masked.text()),
            _ => (Origin::Whole, bytes),
        };
        if old.is_none_or(|old| old.origin != origin) {
            let mut substitute = Substitute::new(path, base, origin);
            substitute.author.run.clone_from(&self.run);
            self.put(
                store_lock,
                path,
                &Version::File { mode, bytes },
                substitute.base.stamp().map(|it| it.modified),
            )?;
            self.save(store_lock, &substitute)?;
        }
        self.with_slot(path, |slot| {
            slot.index = index.map(|index| (index.clone(), state_of(&index)))
        });
        Ok(())
    }

    /// Whether git must be asked again. The user may have committed the file, and the box must not revert that.
    fn follows_git(&self, substitute: &Substitute) -> bool {
        let index = self.with_slot(&substitute.path, |slot| slot.index.clone()).flatten();
        substitute.origin != Origin::Whole
            && !substitute.is_pending
            && !self.is_written(substitute)
            && index.is_none_or(|(index, state)| state_of(&index) != state)
    }

    /// Replaces a substitute's content. `modified` is in nanoseconds since 1970.
    pub fn put(
        &self,
        _: &Lock,
        path: &Path,
        version: &Version,
        modified: Option<i128>,
    ) -> io::Result<()> {
        if !self.has(path) && lock(&self.slots).len() >= MAX_SUBSTITUTES {
            return Err(io::Error::other(format!(
                "the box has {MAX_SUBSTITUTES} such files already"
            )));
        }
        self.forget_attributes(path);
        self.store.put(path, version)?;
        modified.map_or(Ok(()), |time| set_modified(&self.store.file_of(path), time))
    }

    pub fn save(&self, _: &Lock, substitute: &Substitute) -> io::Result<()> {
        self.store.write(substitute)?;
        let mut slots = lock(&self.slots);
        let slot = slots.entry(substitute.path.0.clone()).or_default();
        slot.needs_a_look = substitute.is_pending;
        slot.deleted_at = None;
        drop(slots);
        if substitute.is_pending {
            self.forget_attributes(&substitute.path);
        }
        Ok(())
    }

    pub fn remove(&self, _: &Lock, path: &Path) -> io::Result<()> {
        self.forget_attributes(path);
        self.store.remove(path)?;
        lock(&self.slots).remove(path);
        Ok(())
    }

    fn forget_attributes(&self, path: &Path) {
        if let Ok(metadata) = self.store.file_of(path).symlink_metadata() {
            lock(&self.host_attributes).remove(&Identity::of(&metadata));
        }
    }

    /// Follows the rename of a folder on the host.
    pub fn folder_moved(&self, store_lock: &Lock, from: &Path, to: &Path) -> io::Result<()> {
        for path in self.paths_below(from) {
            let new = moved(&path, from, to);
            if let Some(substitute) = self.store.read(&path)? {
                self.store.transfer(&substitute, &self.store, &new)?;
            }
            let mut slots = lock(&self.slots);
            let slot = slots.remove(&path).unwrap_or_default();
            slots.insert(new, slot);
        }
        let inside: Vec<_> =
            lock(&self.pinned).iter().filter(|it| it.starts_with(from)).cloned().collect();
        self.add_pinned(store_lock, inside.iter().map(|path| moved(path, from, to)))
    }

    /// Whether the operation would put a link or a file where it redirects a path that a released config names.
    pub fn would_redirect(&self, path: &Path, operation: Operation) -> bool {
        let leads_to_one = |is_strictly_above: bool| {
            lock(&self.pinned)
                .iter()
                .any(|it| it.starts_with(path) && !(is_strictly_above && it.0 == path))
        };
        match operation {
            Operation::Symlink => leads_to_one(false),
            Operation::WriteContent => leads_to_one(true) && !path.is_dir(),
            _ => false,
        }
    }

    pub fn add_pinned(&self, _: &Lock, paths: impl IntoIterator<Item = PathBuf>) -> io::Result<()> {
        let mut pinned = lock(&self.pinned);
        let new: Vec<_> =
            paths.into_iter().map(RawPath).filter(|path| !pinned.contains(path)).collect();
        if new.is_empty() {
            return Ok(());
        }
        if pinned.len() >= MAX_SUBSTITUTES {
            return Err(Errno::NOSPC.into());
        }
        self.store.set_pinned(&[pinned.as_slice(), &new].concat())?;
        pinned.extend(new);
        Ok(())
    }
}

/// In nanoseconds since 1970.
pub(crate) fn modified_at(metadata: &Metadata) -> i128 {
    i128::from(metadata.mtime()) * 1_000_000_000 + i128::from(metadata.mtime_nsec())
}

/// Follows no link in the last name.
fn set_modified(path: &Path, nanoseconds: i128) -> io::Result<()> {
    let time = Timespec {
        tv_sec: nanoseconds.div_euclid(1_000_000_000) as _,
        tv_nsec: nanoseconds.rem_euclid(1_000_000_000) as _,
    };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

fn state_of(path: &Path) -> Option<State> {
    Some(Found::at(path).ok()?.state)
}

/// Git may check a file out with other line ends than it has stored.
fn has_the_same_lines(one: &[u8], other: &[u8]) -> bool {
    let is_kept = |byte: &&u8| **byte != b'\r';
    one.iter().filter(is_kept).eq(other.iter().filter(is_kept))
}
