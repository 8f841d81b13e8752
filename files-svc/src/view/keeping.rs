//! Lets the kernel keep a file's name and attributes for a long time, and a folder's listing.
//!
//! A lookup is kept only if every caller may make it and history has no use for it, which is when the decider leases it
//! to all of them. That holds until the decider's term ends or the file gets another path. Only the attributes are then
//! expired, since the kernel asks for them before it shows anything, and the lookup is decided again at that point.
//!
//! The watcher expires a file that is edited outside, but its events can be lost, and a write through a mapping or
//! another hard link raises none. So a folder's own name keeps the short time, and each lookup of a folder compares its
//! kept files with the disk. A thread does the same for the folders that a path can start from, which need no lookup.
//!
//! Absent names are not kept. Nothing would make the kernel ask, so a file that the host has just made would be missing.

use std::collections::{HashMap, HashSet};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bulkhead_checkpoint::text;
use rustix::io::Errno;

use super::View;
use super::diverting::Located;
use crate::accesses;
use crate::callers::Thread;
use crate::disk::{self, FileInfo};
use crate::failure::Result;
use crate::lock;
use crate::nodes::{KeptAttributes, KeptName, Node};
use crate::pinned_file::{PinnedFile, Stamp};

pub(super) const KEPT_TIME: Duration = Duration::from_secs(3600);
/// How long a folder's name leads to its kept files after they were compared with the disk. With `TICK` added, no edit
/// stays unseen for over a second.
const CHECKED_TIME: Duration = Duration::from_millis(750);
/// A folder is not checked again sooner than this.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
const TICK: Duration = Duration::from_millis(250);
/// The most files that one tick compares with the disk. The attributes of further ones are expired instead.
const MAX_CHECKED_IN_A_TICK: usize = 2048;
/// A folder's lookup compares all its kept files with the disk, so one that is found to have this many gets no more.
const MAX_KEPT_IN_A_FOLDER: usize = 4096;

/// The filesystems whose every change goes through this kernel, and has its time noted at once: ext4, XFS, Btrfs, tmpfs,
/// overlayfs, F2FS, ZFS and bcachefs.
const LOCAL_FILESYSTEMS: [u32; 8] = [
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0x0102_1994,
    0x794c_7630,
    0xf2f5_2010,
    0x2fc1_2fc1,
    0xca45_1a4e,
];

/// The launcher sets this in a debug build, for the tests that compare a box with one that keeps nothing.
const SWITCH: &str = "BULKHEAD_SHORT_CACHES";

/// What an open of a folder does with the kernel's copy of its listing.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ListingCache {
    Unused,
    /// The kernel drops it, and makes a new one.
    Outdated,
    Current,
}

pub(super) struct Keeping {
    is_switched_off: bool,
    /// By its device, whether each filesystem is a local one.
    is_local: Mutex<HashMap<u64, bool>>,
}

impl Keeping {
    pub fn new() -> Self {
        Self { is_switched_off: std::env::var_os(SWITCH).is_some(), is_local: Mutex::default() }
    }

    fn is_local(&self, pinned: &PinnedFile) -> bool {
        let ask = || {
            let filesystem = rustix::fs::fstatfs(&pinned.file);
            filesystem.is_ok_and(|it| LOCAL_FILESYSTEMS.contains(&(it.f_type as u32)))
        };
        *lock(&self.is_local).entry(pinned.metadata.dev()).or_insert_with(ask)
    }
}

impl View {
    /// Only the events service can make the kernel drop a kept name. See `Call::Expire`.
    fn keeps_anything(&self) -> bool {
        !self.keeping.is_switched_off && self.replay.get().is_some()
    }

    /// Decides a lookup in a way that lets the kernel keep it, and returns the term. `None` means that nothing has been
    /// decided.
    pub(super) fn admit_to_keep(&self, thread: &Thread, found: &Located) -> Option<u64> {
        let Located { path, pinned, substitute, .. } = found;
        let folder = path.parent()?;
        let can_keep = self.keeps_anything()
            && substitute.is_none()
            && has_lasting_attributes(&pinned.metadata)
            && self.keeping.is_local(pinned)
            && !self.enforcer.case_folding.folders.is_known_to_fold(folder)
            && !self.enforcer.static_acl.tops().any(|top| top.as_os_str() == path.as_os_str())
            && (lock(&self.nodes).at(folder))
                .is_some_and(|(id, it)| !it.is_full && self.watcher.is_watching(id));
        if !can_keep {
            return None;
        }
        self.enforcer.admit_lookup_for_all(thread.as_ref(), path, self.substitutes.is_some())
    }

    /// Whether the kernel may have reached the node by a kept name whose lookup has to be decided again. The attributes
    /// of an open file need no decision.
    pub fn is_undecided(&self, id: u64) -> bool {
        lock(&self.nodes).get(id).is_some_and(|node| {
            node.kept_name == KeptName::Undecided && node.named && node.handles.is_empty()
        })
    }

    /// Called before a node's attributes are given out.
    pub fn decide_kept_name(&self, thread: &Thread, id: u64) -> Result<()> {
        if !self.is_undecided(id) {
            return Ok(());
        }
        let _paths = self.hold_paths();
        let found = self.find(id)?;
        if let Some(term) = self.admit_to_keep(thread, &found) {
            lock(&self.nodes).keep_name(id, Some(term));
            return Ok(());
        }
        let access = accesses::look_up(&found.path, false);
        self.enforce_or_divert(
            thread,
            [access],
            |_| false,
            |diversions| {
                // The kernel then looks the path up afresh, and gets the masked file.
                let needs_a_mask = !diversions.under_mask.is_empty() && found.substitute.is_none();
                if needs_a_mask { Err(Errno::STALE.into()) } else { Ok(()) }
            },
        )
    }

    /// Called before a rename, since what was decided for one path says nothing of the next.
    pub(super) fn stop_keeping(&self, top: &Path) {
        let mut nodes = lock(&self.nodes);
        for id in nodes.at_and_below(top) {
            if let Some(node) = nodes.get(id).filter(|node| node.is_kept()) {
                self.end_term_of(id, node);
            }
        }
    }

    /// The attributes of an open file are left alone, since a needless expiry could cost it its size (see `note_change`).
    fn end_term_of(&self, id: u64, node: &mut Node) {
        node.end_term();
        if node.handles.is_empty() {
            self.expire_attributes(id);
        }
    }

    /// Called when a folder is opened.
    pub(super) fn listing_cache(&self, id: u64, found: &Located) -> Result<ListingCache> {
        let Located { path, pinned, .. } = found;
        let stamp = Stamp::of(&pinned.metadata);
        let is_the_hosts = || match &self.substitutes {
            Some(substitutes) => substitutes.pending_in(path).map(|pending| pending.is_empty()),
            None => Ok(true),
        };
        if self.keeps_anything()
            && stamp.is_distinct()
            && self.keeping.is_local(pinned)
            && is_the_hosts()?
        {
            self.note_change(id, &pinned.file, stamp);
            let cached = lock(&self.nodes).get(id).and_then(|node| node.cached.replace(stamp));
            if cached == Some(stamp) {
                return Ok(ListingCache::Current);
            }
            // Linux 6.9 to 6.12 keep the old listing whatever the reply says, unless the folder has a new time.
            self.notifier.get().inspect(|it| drop(it.inval_inode(fuser::INodeNo(id), 0, 0)));
            return Ok(ListingCache::Outdated);
        }
        self.forget_listing(id);
        Ok(ListingCache::Unused)
    }

    pub(super) fn forget_listing(&self, id: u64) {
        if let Some(node) = lock(&self.nodes).get(id) {
            node.cached = None;
        }
    }

    /// Called at a folder's lookup, with the paths held. Returns how long the kernel may keep the folder's name.
    pub(super) fn check_folder(&self, id: u64) -> Option<Duration> {
        if !self.keeps_anything() {
            return None;
        }
        let mut budget = usize::MAX;
        let checked_at = self.check_kept_files(id, &mut budget)?;
        Some(CHECKED_TIME.saturating_sub(checked_at.elapsed()))
    }

    /// Expires what an earlier process has let the kernel keep, and starts the threads that follow the decider's term and
    /// check the folders that need no lookup.
    pub fn keep_checking(self: &Arc<Self>) -> std::io::Result<()> {
        if !self.keeps_anything() {
            return Ok(());
        }
        let view = Arc::clone(self);
        let check = move || {
            let mut nodes = lock(&view.nodes);
            let restored = nodes.named().filter(|(_, node)| node.is_kept());
            for id in Vec::from_iter(restored.map(|(id, _)| id)) {
                // An open file may have been edited while nobody watched.
                nodes.get(id).into_iter().for_each(Node::end_term);
                view.expire_attributes(id);
            }
            drop(nodes);
            view.at_each_tick(Self::check_starting_folders)
        };
        std::thread::Builder::new().name("keeping".into()).spawn(check)?;
        // A slow rename must not hold this up, nor a slow decider the other.
        let view = Arc::clone(self);
        let follow = move || view.at_each_tick(Self::follow_term);
        std::thread::Builder::new().name("term".into()).spawn(follow).map(drop)
    }

    fn at_each_tick(&self, work: fn(&Self)) {
        loop {
            std::thread::sleep(TICK);
            work(self);
        }
    }

    fn follow_term(&self) {
        let terms = lock(&self.nodes).terms();
        if terms.is_empty() {
            return;
        }
        let current = self.enforcer.bus.lease_term();
        for term in terms.into_iter().filter(|term| Some(*term) != current) {
            let ended = lock(&self.nodes).end_term(term);
            for id in ended {
                if let Some(node) = lock(&self.nodes).get(id) {
                    self.end_term_of(id, node);
                }
            }
        }
    }

    /// A path can start at a mount, a current folder or an open one, and go up from there with `..`. An open file needs
    /// no path at all.
    fn check_starting_folders(&self) {
        let native = self.ahead.listed_where(|_| true).unwrap_or_default();
        let open = lock(&self.handles).nodes();
        let mut nodes = lock(&self.nodes);
        let tops = self.enforcer.static_acl.tops().chain(self.roots.iter().map(AsRef::as_ref));
        let tops = tops.chain(native.iter().map(|folder| text::path(&folder.path)));
        let mut starts = Vec::from_iter(tops.filter_map(|top| Some(nodes.at(top)?.0)));
        starts.extend(nodes.entered().iter().chain(&open));
        let mut folders = HashSet::new();
        while let Some(id) = starts.pop() {
            let Some(node) = nodes.get(id) else { continue };
            if node.named && (node.identity.format != libc::S_IFDIR || folders.insert(id)) {
                let path = Arc::clone(&node.path);
                starts.extend(path.parent().and_then(|above| Some(nodes.at(above)?.0)));
            }
        }
        drop(nodes);
        let mut budget = MAX_CHECKED_IN_A_TICK;
        for id in folders {
            let _paths = self.hold_paths();
            self.check_kept_files(id, &mut budget);
        }
    }

    /// Compares a folder's kept files with the disk, unless that has just been done. Returns when it was.
    fn check_kept_files(&self, folder: u64, budget: &mut usize) -> Option<Instant> {
        let now = Instant::now();
        let mut nodes = lock(&self.nodes);
        let node = nodes.get(folder).filter(|node| node.named)?;
        if let Some(checked_at) = node.checked_at.filter(|at| now - *at < CHECK_INTERVAL) {
            return Some(checked_at);
        }
        let path = Arc::clone(&node.path);
        let kept = nodes.kept_in(&path);
        nodes.get(folder)?.is_full = kept.len() >= MAX_KEPT_IN_A_FOLDER;
        match budget.checked_sub(kept.len()) {
            _ if kept.is_empty() => {}
            Some(left) => {
                *budget = left;
                drop(nodes);
                let found = self.look_at_files(&path, &kept);
                nodes = lock(&self.nodes);
                for ((id, path), found) in kept.into_iter().zip(found) {
                    if let Some(node) = nodes.get(id).filter(|node| node.named) {
                        self.check_kept_file((id, node), path, found);
                    }
                }
            }
            None => {
                for (id, _) in kept {
                    nodes.get(id).into_iter().for_each(|it| self.expire_kept_attributes(id, it));
                }
            }
        }
        nodes.get(folder)?.checked_at = Some(now);
        Some(now)
    }

    /// The host's file at each path, unless the box sees a substitute there.
    fn look_at_files(
        &self,
        folder: &Path,
        files: &[(u64, Arc<Path>)],
    ) -> Vec<Option<rustix::fs::Stat>> {
        let substitutes = self.substitutes.as_ref().map(|it| it.paths_in(folder));
        let opened = disk::open(folder, disk::SEARCH);
        let look = |path: &Path| {
            let has_a_substitute = substitutes.iter().flatten().any(|it| it == path);
            let stat = disk::stat_in(opened.as_ref().ok()?, path.file_name()?).ok()?;
            (!has_a_substitute).then_some(stat)
        };
        files.iter().map(|(_, path)| look(path)).collect()
    }

    fn check_kept_file(
        &self,
        (id, node): (u64, &mut Node),
        path: Arc<Path>,
        found: Option<rustix::fs::Stat>,
    ) {
        let stat = found.filter(|stat| FileInfo::of(stat).identity == node.identity);
        if stat.is_none() {
            node.end_term();
            self.expire_name_later(node, path);
        }
        let stamp = stat.as_ref().map(Stamp::of_stat);
        if node.kept_name == KeptName::Undecided || node.kept_attributes.map(|it| it.stamp) != stamp
        {
            self.expire_kept_attributes(id, node);
        }
    }

    /// This may repeat the watcher's expiry, which is lost if it overtakes the first reply that names a node. For the
    /// same reason, attributes that have only just been given out are expired again at the next check.
    fn expire_kept_attributes(&self, id: u64, node: &mut Node) {
        let Some(kept) = node.kept_attributes else { return };
        self.expire_attributes(id);
        if kept.since.elapsed() > CHECK_INTERVAL || !node.handles.is_empty() {
            node.kept_attributes = None;
        }
    }

    /// For a name that no longer leads to its node's file. Expired attributes are not enough if the file is open, or if a
    /// folder has taken its place.
    pub(super) fn expire_name_later(&self, node: &Node, path: Arc<Path>) {
        if let Some(replay) = self.replay.get().filter(|_| node.kept_name != KeptName::No) {
            replay.expire(path);
        }
    }
}

/// Records the attributes that a reply is about to give to the kernel, if it may keep them.
pub(super) fn keeps_attributes(node: &mut Node, metadata: &Metadata) -> bool {
    let stamp = Stamp::of(metadata);
    // Of two replies that cross, the kernel may take either. So earlier attributes must be expired first.
    let keeps = matches!(node.kept_name, KeptName::InTerm(_))
        && node.handles.iter().all(|handle| handle.writer.is_none())
        && node.kept_attributes.is_none_or(|kept| kept.stamp == stamp)
        && has_lasting_attributes(metadata);
    if keeps {
        node.kept_attributes = Some(KeptAttributes { stamp, since: Instant::now() });
    }
    keeps
}

/// The kernel does not know that a write to one name changes the others.
fn has_lasting_attributes(metadata: &Metadata) -> bool {
    metadata.is_file() && metadata.nlink() == 1 && Stamp::of(metadata).is_distinct()
}
