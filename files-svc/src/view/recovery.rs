//! Carries on from a process that was killed, and leaves the next one what it will need.
//!
//! A handle comes back from the parking, or else by its node's path. Whatever is in doubt is dropped,
//! and the kernel is answered ESTALE for it.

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
use crate::connection::Keeping;
use crate::failure::Result;
use crate::found::{self, Found};
use crate::handles::{Handle, Handles};
use crate::journal::Opening;
use crate::lock;
use crate::lock_table::{Lock, LockKind};
use crate::nodes::{Node, Nodes, Rename, SavedHandles};
use crate::parking::{DEVICE, Parking};

pub(super) fn recover(
    memory: File,
    parking: &mut Parking,
) -> io::Result<(Nodes, Handles, Carriers)> {
    let (mut nodes, mut saved) = Nodes::restore(Box::new(memory))?;
    finish_rename(&mut nodes);
    let mut parked = parking.contents()?;
    let (carriers, unlocked) = restore_carriers(&mut nodes, &mut parked, parking)?;
    // A program that has lost its lock must not go on using the file.
    for number in unlocked {
        saved.remove(&number);
        nodes.note_closed(number);
    }
    let handles = restore_handles(&mut nodes, saved, parked, parking);
    nodes.save()?;
    Ok((nodes, handles, carriers))
}

/// Also gives the handles whose locks are lost, because there was no room to park their carrier.
fn restore_carriers(
    nodes: &mut Nodes,
    parked: &mut HashMap<u64, OwnedFd>,
    parking: &mut Parking,
) -> io::Result<(Carriers, HashSet<u64>)> {
    let mut carriers = Carriers::new();
    let mut unlocked = HashSet::new();
    for (file, table) in nodes.lock_tables().clone() {
        if let Some(descriptor) = parked.remove(&table.carrier) {
            let access = (rustix::fs::fcntl_getfl(&descriptor)? & OFlags::RWMODE).bits();
            // A carrier belongs to the file under all of its names, and so to no node.
            let opening = Opening { node: 0, access, birth: None };
            let carrier = Handle::new(table.carrier, descriptor.into(), opening, None, None);
            parking.add([&carrier]);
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

/// The disk says whether it was made.
fn finish_rename(nodes: &mut Nodes) {
    let Some(Rename { from, to, source, .. }) = nodes.rename_under_way().cloned() else { return };
    let has_source = |path| Found::at(path).is_ok_and(|found| found.identity() == source);
    let (stayed, arrived) = (has_source(&from), has_source(&to));
    nodes.end_rename(arrived && !stayed);
    if !arrived && !stayed {
        nodes.unname(&from);
        nodes.unname(&to);
    }
}

fn restore_handles(
    nodes: &mut Nodes,
    saved: SavedHandles,
    mut parked: HashMap<u64, OwnedFd>,
    parking: &mut Parking,
) -> Handles {
    let mut handles = Handles::default();
    for (number, (opening, writer)) in saved {
        let kept = parked.remove(&number).map(File::from);
        let was_parked = kept.is_some();
        let file = kept.or_else(|| reopen(nodes.get(opening.node)?, opening));
        match file.and_then(|file| nodes.attach(Handle::new(number, file, opening, writer, None))) {
            Some(handle) => {
                parking.add(was_parked.then_some(&handle));
                handles.add(handle);
            }
            None => nodes.note_closed(number),
        }
    }
    handles
}

/// The open was decided for this very file, so it is not decided again.
fn reopen(node: &Node, opening: Opening) -> Option<File> {
    let birth = opening.birth.filter(|_| node.named)?;
    let found = Found::at(&node.path).ok()?;
    let is_same = found.identity() == node.identity && found::birth(&found.metadata) == Some(birth);
    // Without NONBLOCK, a lease that the host has taken would hold up the whole view.
    let flags = OFlags::from_bits_retain(opening.access) | OFlags::NONBLOCK;
    is_same.then(|| found.open(flags).ok())?
}

impl View {
    /// A parked file keeps its lock, so nobody else can take it during a restart. A file opened
    /// afresh would have lost it, so the handle must never come back that way.
    pub fn prepare_to_lock(&self, number: u64) -> Result<Arc<Handle>> {
        let handle = lock(&self.handles).get(number)?;
        let mut nodes = lock(&self.nodes);
        lock(&self.parking).add([&handle]);
        nodes.forbid_reopening(&handle);
        nodes.save()?;
        Ok(handle)
    }

    pub fn is_absent(&self, parent: u64, name: &OsStr) -> bool {
        let found = self.path_in(parent, name).and_then(|path| Found::at(&path));
        found.is_err_and(|failure| failure.is_absence())
    }

    /// Returns unless a lock that every call needs is stuck.
    pub fn probe(&self) {
        lock(&self.nodes).try_to_save();
        drop(lock(&self.handles));
    }

    /// For a file that is about to lose this name.
    pub(super) fn park_at(&self, path: &Path) {
        self.park(lock(&self.nodes).at(path).map(|(_, node)| node), |_| true);
    }

    pub(super) fn park(&self, node: Option<&mut Node>, needs_it: impl Fn(&Handle) -> bool) {
        if let Some(node) = node.filter(|node| !node.handles.is_empty()) {
            lock(&self.parking).add(node.handles.iter().filter(|handle| needs_it(handle)));
        }
    }
}

impl Keeping for View {
    fn greeting(&self) -> Option<Vec<u8>> {
        lock(&self.nodes).greeting().map(Vec::from)
    }

    fn keep_greeting(&self, request: &[u8]) -> io::Result<()> {
        let mut nodes = lock(&self.nodes);
        nodes.set_greeting(request.into());
        nodes.save()
    }

    fn device(&self) -> io::Result<Option<OwnedFd>> {
        Ok(lock(&self.parking).contents()?.remove(&DEVICE))
    }

    fn keep_device(&self, device: OwnedFd) {
        lock(&self.parking).set_device(device);
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::journal::tape::Tape;

    #[test]
    fn a_rename_that_was_cut_short_is_settled_by_what_is_on_disk() {
        for (moved_to, expected) in
            [("old", Some("old/f")), ("new", Some("new/f")), ("other", None)]
        {
            let folder = tempfile::tempdir().unwrap();
            let at = |name: &str| folder.path().canonicalize().unwrap().join(name);
            let identity = |name: &str| Found::at(&at(name)).unwrap().identity();
            fs::create_dir(at("old")).unwrap();
            fs::write(at("old/f"), "").unwrap();
            let tape = Tape::default();
            let restore = || Nodes::restore(Box::new(tape.clone())).unwrap().0;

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
        let found = Found::at(&path).unwrap();
        let mut nodes = Nodes::restore(Box::new(Tape::default())).unwrap().0;
        let (node, _) = nodes.enter(&path, found.identity());
        let mut reopens =
            |birth| reopen(nodes.get(node).unwrap(), Opening { node, access: 0, birth }).is_some();
        let birth = found::birth(&found.metadata);
        assert_eq!(
            [reopens(birth), reopens(Some(1)), reopens(None)],
            [birth.is_some(), false, false]
        );
    }
}
