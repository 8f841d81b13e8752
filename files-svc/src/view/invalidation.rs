//! Keeps what the kernel has cached in step with files that are changed outside the view.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use fuser::{INodeNo, Notifier};
use rustix::io::Errno;

use super::View;
use super::replaying::Replay;
use crate::callers::Thread;
use crate::disk::Identity;
use crate::edits::Place;
use crate::failure::Result;
use crate::lock;
use crate::nodes::Node;
use crate::pinned_file::{PinnedFile, Stamp};

impl View {
    pub fn follow_outside_edits(self: &Arc<Self>, notifier: Notifier) -> std::io::Result<()> {
        self.notifier.get_or_init(|| notifier);
        let view = Arc::clone(self);
        let thread = std::thread::Builder::new().name("watcher".into());
        self.watch_known_nodes();
        let follow = move || {
            let begin = || view.replay.get().into_iter().for_each(Replay::begin_round);
            view.watcher.run(begin, |edits| {
                let places = edits.iter().map(|(place, _)| place);
                view.follow_native_folders(&edits);
                let folders = places.clone().map(|(watched, _)| (*watched, OsString::new()));
                for place in places.cloned().chain(folders).collect::<BTreeSet<_>>() {
                    view.check_outside_edit(&place);
                }
                view.replay_later(edits);
            });
        };
        thread.spawn(follow).map(drop)
    }

    pub(super) fn is_watched(&self, path: &Path, identity: Identity) -> bool {
        identity.format == libc::S_IFDIR
            || self.roots.iter().any(|root| root.as_os_str() == path.as_os_str())
    }

    /// The watches of an earlier process ended with it.
    fn watch_known_nodes(&self) {
        let watched: Vec<_> = (lock(&self.nodes).named())
            .filter(|(_, node)| self.is_watched(&node.path, node.identity))
            .map(|(id, _)| id)
            .collect();
        for id in watched {
            if let Some(node) = lock(&self.nodes).get(id).filter(|node| node.named) {
                self.watcher.watch(id, &node.path);
            }
        }
    }

    /// `sendfile` and `splice` stop at the cached size even when it has expired. So an open of a file
    /// that has grown is answered with ESTALE, on which the kernel looks it up afresh. It retries once.
    ///
    /// So is an open of a deleted file, since the kernel may have reached it by a name that has another file now.
    pub(super) fn check_not_stale(
        &self,
        thread: &Thread,
        id: u64,
        pinned: &PinnedFile,
    ) -> Result<()> {
        let metadata = &pinned.metadata;
        self.check_kept_attributes(id, pinned);
        let is_smaller =
            |node: &mut Node| node.lookup_denial.is_none() && node.known_size < metadata.len();
        let has_grown = lock(&self.nodes).get(id).is_some_and(is_smaller);
        let is_retry = thread.is_retrying.swap(false, Ordering::Relaxed);
        if (has_grown || metadata.nlink() == 0) && !is_retry {
            self.note_change(id, &pinned.file, Stamp::of(metadata));
            return Err(Errno::STALE.into());
        }
        Ok(())
    }

    /// An open shows that the kernel has the node. So this expiry cannot be lost, and need not be repeated later.
    fn check_kept_attributes(&self, id: u64, pinned: &PinnedFile) {
        let stamp = Stamp::of(&pinned.metadata);
        if let Some(node) = lock(&self.nodes).get(id)
            && node.kept_attributes.take_if(|kept| kept.stamp != stamp).is_some()
        {
            self.expire_attributes(id);
        }
    }

    /// Expires the attributes, at most once for each change.
    ///
    /// The kernel discards a reply with attributes if an expiry overtakes it, and goes on with its old size. A needless
    /// expiry could therefore undo the retry above, or make the new holder of a lock write over the end of the file.
    pub(super) fn note_change(&self, id: u64, file: &File, seen: Stamp) {
        let mut nodes = lock(&self.nodes);
        let Some(node) = nodes.get(id) else { return };
        if node.is_expired_by_lock || node.reported == Some(seen) {
            return;
        }
        // `seen` was read before the nodes were locked, so a reply may have reported a newer state since.
        let current = file.metadata().map_or(seen, |metadata| Stamp::of(&metadata));
        if node.reported.replace(current) != Some(current) {
            self.expire_attributes(id);
        }
    }

    pub fn note_write(&self, id: u64, end: u64) {
        if let Some(node) = lock(&self.nodes).get(id) {
            node.known_size = node.known_size.max(end);
        }
    }

    /// Called at an open. Returns whether the kernel's cached pages can stay. It also expires a stale size, which would
    /// cut a read short.
    pub(super) fn check_cache(&self, id: u64, file: &File, stamp: Stamp) -> bool {
        self.note_change(id, file, stamp);
        let settled = stamp.is_settled().then_some(stamp);
        let cached =
            lock(&self.nodes).get(id).and_then(|node| std::mem::replace(&mut node.cached, settled));
        cached == Some(stamp)
    }

    /// Leaves the pages alone, so it takes no lock that a waiting caller could hold. The kernel drops
    /// them when it next sees a new size or time.
    pub(super) fn expire_attributes(&self, id: u64) {
        if let Some(notifier) = self.notifier.get() {
            // It fails only for a node that the kernel has dropped.
            let _ = notifier.inval_inode(INodeNo(id), -1, 0);
        }
    }

    /// Expires the real name of a file that was removed or replaced under a case variant, since the kernel does not
    /// know that they are one file.
    pub(super) fn expire_real_name(&self, typed: &Path, real: &Path) {
        if typed.as_os_str() != real.as_os_str() {
            let gone = lock(&self.nodes).at_and_below(real);
            gone.into_iter().for_each(|id| self.expire_attributes(id));
        }
    }

    /// Has the kernel write back what was changed through a mapping, and forget the file's pages and attributes.
    ///
    /// This waits for the file's reads and writes, which the service's other threads must answer. So it is never called
    /// by one of those, or with a lock held.
    pub fn drop_pages(&self, id: u64) {
        if let Some(node) = lock(&self.nodes).get(id) {
            node.is_expired_by_lock = true;
            node.kept_attributes = None;
        }
        if let Some(notifier) = self.notifier.get() {
            // It fails only for a node that the kernel has dropped.
            let _ = notifier.inval_inode(INodeNo(id), 0, 0);
        }
    }

    /// Compares a watched node, or a name in it, with the disk, and expires what has changed.
    fn check_outside_edit(&self, place: &Place) {
        let paths = self.hold_paths();
        let Some(path) = self.path_of(place) else { return };
        let known = lock(&self.nodes).at(&path).map(|(id, node)| (id, node.identity));
        // The kernel keeps nothing about a name that it found absent.
        let Some((id, identity)) = known else { return };
        let pinned = PinnedFile::at(&path).ok().filter(|pinned| pinned.identity() == identity);
        drop(paths);
        let mode = pinned.as_ref().map_or(0, |pinned| pinned.metadata.mode());
        self.store_handles(lock(&self.nodes).get(id), |handle| !handle.is_allowed_by(mode));
        match pinned {
            Some(pinned) => self.note_change(id, &pinned.file, Stamp::of(&pinned.metadata)),
            // Their attributes now give ESTALE, on which the kernel looks the path up afresh. Expiring
            // the name would wait, past SIGKILL, for a folder's lock whose holder waits for this service.
            None => {
                let mut nodes = lock(&self.nodes);
                nodes
                    .get(id)
                    .into_iter()
                    .for_each(|it| self.expire_name_later(it, (&*path).into()));
                let gone = nodes.at_and_below(&path);
                drop(nodes);
                gone.into_iter().for_each(|id| self.expire_attributes(id));
            }
        }
    }
}
