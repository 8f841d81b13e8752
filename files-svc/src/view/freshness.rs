//! Keeps what the kernel has cached in step with files that are changed outside the view.

use std::ffi::OsString;
use std::sync::Arc;

use fuser::{INodeNo, Notifier};

use super::View;
use crate::disk::{Found, Stamp};
use crate::lock;

impl View {
    pub fn follow_outside_edits(self: &Arc<Self>, notifier: Notifier) -> std::io::Result<()> {
        self.notifier.get_or_init(|| notifier);
        let view = Arc::clone(self);
        let thread = std::thread::Builder::new().name("watcher".into());
        thread.spawn(move || view.watcher.run(|node, name| view.compare(node, name))).map(drop)
    }

    /// For an open. Returns whether the kernel's pages can stay. A stale size would cut a read short.
    pub(super) fn check_cache(&self, id: u64, stamp: Stamp) -> bool {
        let (reported, cached) = match lock(&self.nodes).get(id) {
            Some(node) => {
                let settled = Some(stamp).filter(|stamp| stamp.is_settled());
                (node.reported, std::mem::replace(&mut node.cached, settled))
            }
            None => (None, None),
        };
        if reported != Some(stamp) {
            self.expire_attributes(id);
        }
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

    fn compare(&self, watched: u64, name: Option<OsString>) {
        let paths = self.hold_paths();
        let known = {
            let mut nodes = lock(&self.nodes);
            let Some(folder) = nodes.get(watched).filter(|node| node.named) else { return };
            let path = name
                .as_ref()
                .map_or_else(|| folder.path.to_path_buf(), |name| folder.path.join(name));
            nodes.at(&path).map(|(id, node)| (id, node.identity, node.reported)).zip(Some(path))
        };
        // The kernel keeps nothing about a name that it found absent.
        let Some(((id, identity, reported), path)) = known else { return };
        let found = Found::at(&path).ok().filter(|found| found.identity() == identity);
        drop(paths);
        match (found, name.zip(self.notifier.get())) {
            (Some(found), _) if reported == Some(Stamp::of(&found.metadata)) => {}
            (Some(_), _) | (None, None) => self.expire_attributes(id),
            (None, Some((name, notifier))) => {
                self.expire_attributes(id);
                // This waits for the folder's lock in the kernel, so no lock of ours may be held.
                let parent = INodeNo(watched);
                let _ = notifier
                    .expire_entry(parent, &name)
                    .or_else(|_| notifier.inval_entry(parent, &name));
            }
        }
    }
}
