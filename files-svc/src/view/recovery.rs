//! Restores the state of a process that was killed, and saves what the next one will need.
//!
//! A handle is restored from the `FdStore`, or else reopened by its node's path. Whatever is in doubt is dropped, and
//! the kernel is answered ESTALE for it.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::OFlags;

use super::View;
use super::locking::Carriers;
use crate::connection::ConnectionStore;
use crate::failure::Result;
use crate::fd_store::{DEVICE, FdStore};
use crate::handles::{Handle, Handles};
use crate::journal::Opening;
use crate::lock;
use crate::lock_table::{Lock, LockKind};
use crate::nodes::{Node, Nodes, Rename, SavedHandles};
use crate::pinned_file::{self, PinnedFile};

pub(super) fn recover(
    memory: File,
    fd_store: &mut FdStore,
) -> io::Result<(Nodes, Handles, Carriers)> {
    let (mut nodes, mut saved) = Nodes::restore(Box::new(memory))?;
    finish_rename(&mut nodes);
    let mut stored = fd_store.contents()?;
    let (carriers, unlocked) = restore_carriers(&mut nodes, &mut stored, fd_store)?;
    // A program that has lost its lock must not go on using the file.
    for number in unlocked {
        saved.remove(&number);
        nodes.note_closed(number);
    }
    let handles = restore_handles(&mut nodes, saved, stored, fd_store);
    nodes.save()?;
    Ok((nodes, handles, carriers))
}

/// Also returns the handles whose locks are lost, because there was no room to store their carrier.
fn restore_carriers(
    nodes: &mut Nodes,
    stored: &mut HashMap<u64, OwnedFd>,
    fd_store: &mut FdStore,
) -> io::Result<(Carriers, HashSet<u64>)> {
    let mut carriers = Carriers::new();
    let mut unlocked = HashSet::new();
    for (file, table) in nodes.lock_tables().clone() {
        if let Some(descriptor) = stored.remove(&table.carrier) {
            let access = (rustix::fs::fcntl_getfl(&descriptor)? & OFlags::RWMODE).bits();
            // A carrier belongs to the file under all of its names, and so to no node.
            let opening = Opening { node: 0, access, birth: None };
            let carrier = Handle::new(table.carrier, descriptor.into(), opening, None, None);
            fd_store.add([&carrier]);
            carriers.insert(file, carrier);
            continue;
        }
        for held in table.held() {
            unlocked.insert(held.handle);
            nodes.apply_lock(file, Lock { kind: LockKind::Unlock, ..*held });
        }
    }
    Ok((carriers, unlocked))
}

/// Completes or cancels an interrupted rename, depending on where the file is on disk.
fn finish_rename(nodes: &mut Nodes) {
    let Some(Rename { from, to, source, .. }) = nodes.rename_under_way().cloned() else { return };
    let has_source = |path| PinnedFile::at(path).is_ok_and(|pinned| pinned.identity() == source);
    let stayed = has_source(&from);
    let arrived = has_source(&to);
    nodes.end_rename(arrived && !stayed);
    if !arrived && !stayed {
        nodes.unname(&from);
        nodes.unname(&to);
    }
}

fn restore_handles(
    nodes: &mut Nodes,
    saved: SavedHandles,
    mut stored: HashMap<u64, OwnedFd>,
    fd_store: &mut FdStore,
) -> Handles {
    let mut handles = Handles::default();
    for (number, (opening, writer)) in saved {
        let kept = stored.remove(&number).map(File::from);
        let was_stored = kept.is_some();
        let file = kept.or_else(|| reopen(nodes.get(opening.node)?, opening));
        match file.and_then(|file| nodes.attach(Handle::new(number, file, opening, writer, None))) {
            Some(handle) => {
                if was_stored {
                    fd_store.add([&handle]);
                }
                handles.add(handle);
            }
            None => nodes.note_closed(number),
        }
    }
    handles
}

/// The open was decided for this very file, so it is not decided again.
fn reopen(node: &Node, opening: Opening) -> Option<File> {
    if !node.named {
        return None;
    }
    let birth = opening.birth?;
    let pinned = PinnedFile::at(&node.path).ok()?;
    let is_same =
        pinned.identity() == node.identity && pinned_file::birth(&pinned.metadata) == Some(birth);
    // Without NONBLOCK, a lease that the host has taken would hold up the whole view.
    let flags = OFlags::from_bits_retain(opening.access) | OFlags::NONBLOCK;
    if is_same { pinned.open(flags).ok() } else { None }
}

impl View {
    /// A stored descriptor keeps its lock, so nobody else can take it during a restart. A reopened file would have lost
    /// it, so the handle must never be restored that way.
    pub fn prepare_to_lock(&self, number: u64) -> Result<Arc<Handle>> {
        let handle = lock(&self.handles).get(number)?;
        let mut nodes = lock(&self.nodes);
        lock(&self.fd_store).add([&handle]);
        nodes.forbid_reopening(&handle);
        nodes.save()?;
        Ok(handle)
    }

    pub fn is_absent(&self, parent: u64, name: &OsStr) -> bool {
        let pinned = self.path_in(parent, name).and_then(|path| self.locate(&path));
        pinned.is_err_and(|failure| failure.is_absence())
    }

    /// The liveness check. It hangs if a mutex that every call needs is stuck.
    pub fn probe(&self) {
        lock(&self.nodes).try_to_save();
        drop(lock(&self.handles));
    }

    /// Stores the handles of a file that is about to lose this name, and so could not be reopened.
    pub(super) fn store_handles_at(&self, path: &Path) {
        self.store_handles(lock(&self.nodes).at(path).map(|(_, node)| node), |_| true);
    }

    pub(super) fn store_handles(
        &self,
        node: Option<&mut Node>,
        needs_it: impl Fn(&Handle) -> bool,
    ) {
        if let Some(node) = node.filter(|node| !node.handles.is_empty()) {
            lock(&self.fd_store).add(node.handles.iter().filter(|handle| needs_it(handle)));
        }
    }
}

impl ConnectionStore for View {
    fn init_request(&self) -> Option<Vec<u8>> {
        lock(&self.nodes).init_request().map(Vec::from)
    }

    fn save_init_request(&self, request: &[u8]) -> io::Result<()> {
        let mut nodes = lock(&self.nodes);
        nodes.set_init_request(request.into());
        nodes.save()
    }

    fn device(&self) -> io::Result<Option<OwnedFd>> {
        Ok(lock(&self.fd_store).contents()?.remove(&DEVICE))
    }

    fn save_device(&self, device: OwnedFd) {
        lock(&self.fd_store).set_device(device);
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::journal::test_memory::TestMemory;

    #[test]
    fn a_rename_that_was_cut_short_is_finished_by_what_is_on_disk() {
        for (moved_to, expected) in
            [("old", Some("old/f")), ("new", Some("new/f")), ("other", None)]
        {
            let folder = tempfile::tempdir().unwrap();
            let at = |name: &str| folder.path().canonicalize().unwrap().join(name);
            let identity = |name: &str| PinnedFile::at(&at(name)).unwrap().identity();
            fs::create_dir(at("old")).unwrap();
            fs::write(at("old/f"), "").unwrap();
            let test_memory = TestMemory::default();
            let restore = || Nodes::restore(Box::new(test_memory.clone())).unwrap().0;

            let mut nodes = restore();
            let (id, _) = nodes.enter(&at("old/f"), identity("old/f"));
            let source = identity("old");
            nodes.begin_rename(Rename { from: at("old"), to: at("new"), exchange: false, source });
            nodes.save().unwrap();
            fs::rename(at("old"), at(moved_to)).unwrap();

            let mut nodes = restore();
            finish_rename(&mut nodes);
            let path = nodes.get(id).filter(|node| node.named).map(|node| node.path.to_path_buf());
            assert_eq!(path, expected.map(at));
        }
    }

    #[test]
    fn a_later_file_with_the_same_path_and_inode_number_is_not_reopened() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let path = file.path().canonicalize().unwrap();
        let pinned = PinnedFile::at(&path).unwrap();
        let mut nodes = Nodes::restore(Box::new(TestMemory::default())).unwrap().0;
        let (node, _) = nodes.enter(&path, pinned.identity());
        let mut reopens =
            |birth| reopen(nodes.get(node).unwrap(), Opening { node, access: 0, birth }).is_some();
        let birth = pinned_file::birth(&pinned.metadata);
        assert_eq!(
            [reopens(birth), reopens(Some(1)), reopens(None)],
            [birth.is_some(), false, false]
        );
    }
}
