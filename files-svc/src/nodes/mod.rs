//! The files that the kernel knows, and the path that each one is decided by. Touches none of them.
//!
//! A node is one name of one file, so two hard links are two nodes. Its id is the inode number that
//! callers see if that is free, because a reply to a lookup has only one field for both.
//!
//! The kernel joins the ends of a pipe or a socket by their node. So all names of such a file share one, which has the
//! name that was looked up last.
//!
//! Each change is noted in the journal. [`Nodes::save`] must precede a reply that depends on it.

mod kept;
mod saving;
#[cfg(test)]
mod tests;

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::ops::Bound;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

pub(crate) use kept::{KeptAttributes, KeptName};
pub(crate) use saving::SavedHandles;

use crate::disk::{FileInfo, Identity, moved};
use crate::handles::Handle;
use crate::journal::{Journal, Opening, Record};
use crate::lock_table::{Lock, LockTable};
use crate::newly_created::NewlyCreated;
use crate::pinned_file::Stamp;

/// The view's top folder, which holds the roots.
pub(crate) const TOP: u64 = 1;
/// A node whose inode number is already another node's id gets a spare id, counted from here.
const FIRST_SPARE_ID: u64 = 1 << 62;
/// Git keeps the low 32 bits of an inode number, so filesystems are told apart above those.
const DEVICE_SHIFT: u32 = 48;

pub(crate) struct Node {
    /// Its path, or its last path if it is no longer `named`.
    pub path: Arc<Path>,
    pub named: bool,
    pub identity: Identity,
    /// The lookups that the kernel has yet to forget.
    lookups: u64,
    /// The last state that was reported to the kernel, or for which its attributes were expired.
    pub reported: Option<Stamp>,
    /// A lock has expired the kernel's attributes, and the kernel has not asked for them since.
    pub is_expired_by_lock: bool,
    /// The size that the kernel has at least, from what it was told and from the writes that it made.
    pub known_size: u64,
    /// The state that the kernel's cached pages are known to be of.
    pub cached: Option<Stamp>,
    pub newly_created: Option<Arc<NewlyCreated>>,
    /// It had other hard links when it was opened. Once it is deleted, its last path alone is not enough to decide by.
    pub had_other_names: bool,
    /// The denial of its last lookup. It then has a name but no attributes.
    pub lookup_denial: Option<Arc<str>>,
    pub handles: Vec<Arc<Handle>>,
    pub kept_name: KeptName,
    pub kept_attributes: Option<KeptAttributes>,
    /// For a folder, when its kept files were last compared with the disk.
    pub checked_at: Option<Instant>,
    /// It then had as many as it may.
    pub is_full: bool,
    /// Holds a deleted pipe or current folder, which can be in use without any open that this service has seen.
    pub deleted_file: Option<Arc<File>>,
}

pub(crate) struct Nodes {
    by_id: HashMap<u64, Box<Node>>,
    by_path: BTreeMap<Key, u64>,
    /// The newest node of each pipe and socket.
    pipes: HashMap<Identity, u64>,
    entered: HashSet<u64>,
    terms: Vec<u64>,
    devices: Vec<u64>,
    spare_ids: u64,
    last_handle: u64,
    open_handles: usize,
    init_request: Option<Vec<u8>>,
    renaming: Option<Rename>,
    locks: LockTables,
    journal: Journal,
}

/// By file and not by node, since a lock holds under all of a file's names.
pub(crate) type LockTables = HashMap<Identity, LockTable>;

/// A rename that may or may not have been made on disk.
#[derive(Debug, Clone)]
pub(crate) struct Rename {
    pub from: PathBuf,
    pub to: PathBuf,
    pub exchange: bool,
    pub source: Identity,
}

/// Paths here are in canonical form, so they are ordered by bytes, which is far faster than by components.
#[derive(Debug)]
struct Key(Arc<Path>);

impl Node {
    fn new(path: Arc<Path>, identity: Identity, lookups: u64) -> Box<Self> {
        Box::new(Self {
            path,
            named: true,
            identity,
            lookups,
            reported: None,
            is_expired_by_lock: false,
            known_size: 0,
            cached: None,
            newly_created: None,
            had_other_names: false,
            lookup_denial: None,
            handles: Vec::new(),
            kept_name: KeptName::No,
            kept_attributes: None,
            checked_at: None,
            is_full: false,
            deleted_file: None,
        })
    }

    /// Records the attributes that a reply is about to give to the kernel.
    pub fn note_report(&mut self, metadata: &Metadata) {
        self.reported = Some(Stamp::of(metadata));
        self.known_size = metadata.len();
        self.is_expired_by_lock = false;
    }

    /// Its file, if that is held open.
    pub fn file(&self) -> Option<Arc<File>> {
        self.handles.first().map(|handle| &handle.file).or(self.deleted_file.as_ref()).cloned()
    }
}

impl Nodes {
    pub fn get(&mut self, id: u64) -> Option<&mut Node> {
        self.by_id.get_mut(&id).map(Box::as_mut)
    }

    pub fn at(&mut self, path: &Path) -> Option<(u64, &mut Node)> {
        let id = *self.by_path.get(path.as_os_str())?;
        Some((id, self.get(id)?))
    }

    pub fn named(&self) -> impl Iterator<Item = (u64, &Node)> {
        self.by_id.iter().filter(|(_, node)| node.named).map(|(id, node)| (*id, &**node))
    }

    /// The inode number that callers see, which is distinct across filesystems.
    pub fn inode_number(&mut self, device: u64, inode: u64) -> u64 {
        let index = self.devices.iter().position(|known| *known == device).unwrap_or_else(|| {
            self.journal.note(Record::Device(device));
            self.devices.push(device);
            self.devices.len() - 1
        });
        inode ^ (index as u64) << DEVICE_SHIFT
    }

    /// Counts one lookup of what is now at `path`. Also says whether the node is new.
    pub fn enter(&mut self, path: &Path, identity: Identity) -> (u64, bool) {
        if let Some((id, _)) = self.at(path).filter(|(_, node)| node.identity == identity) {
            self.count_lookup(id);
            return (id, false);
        }
        self.unname(path);
        let path: Arc<Path> = path.into();
        let id = self.add(Arc::clone(&path), identity);
        self.by_path.insert(Key(path), id);
        (id, true)
    }

    /// Counts one lookup of a new file that has no name, and is decided by `path`.
    pub fn enter_unnamed(&mut self, path: &Path, identity: Identity) -> u64 {
        let id = self.add(path.into(), identity);
        if let Some(node) = self.get(id) {
            node.named = false;
        }
        self.journal.note(Record::Unnamed { id });
        id
    }

    /// Gives `path` to the node that the pipe or socket there has under another name, if it has one.
    pub fn join_pipe(&mut self, path: &Path, info: FileInfo) {
        let Some(&id) = self.pipes.get(&info.identity) else { return };
        // With one name and no other before, it is a new file that has got the inode number of a deleted one.
        if info.link_count > 1 {
            self.note_other_names(id);
        }
        if self.get(id).is_some_and(|node| node.had_other_names && node.identity == info.identity) {
            self.give_name(id, path);
        }
    }

    /// The node must not be a folder's.
    pub fn give_name(&mut self, id: u64, path: &Path) {
        let Some((old, is_named)) = self.get(id).map(|it| (Arc::clone(&it.path), it.named)) else {
            return;
        };
        if is_named {
            self.unname(&old);
        }
        self.unname(path);
        self.name_again(&[id], &old, path);
    }

    fn add(&mut self, path: Arc<Path>, identity: Identity) -> u64 {
        let mut id = self.inode_number(identity.device, identity.inode);
        while id <= TOP || self.by_id.contains_key(&id) {
            id = self.take_spare_id();
        }
        self.journal.note(Record::Node { id, identity, lookups: 1, path: &path });
        self.by_id.insert(id, Node::new(path, identity, 1));
        if is_a_pipe(identity) {
            self.pipes.insert(identity, id);
        }
        id
    }

    /// `None` if the node is unknown.
    pub fn count_lookup(&mut self, id: u64) -> Option<()> {
        let node = self.by_id.get_mut(&id)?;
        node.lookups += 1;
        self.journal.note(Record::Lookups { id, lookups: node.lookups });
        Some(())
    }

    pub fn take_spare_id(&mut self) -> u64 {
        let id = FIRST_SPARE_ID + self.spare_ids;
        self.spare_ids += 1;
        self.journal.note(self.counters());
        id
    }

    /// Makes a real folder the view's top. It is not saved, as such a view ends with its process.
    pub fn enter_top(&mut self, path: &Path, identity: Identity) {
        let node = Node::new(path.into(), identity, 1);
        self.by_path.insert(Key(Arc::clone(&node.path)), TOP);
        self.by_id.insert(TOP, node);
    }

    /// Returns the node if the kernel now holds it no more.
    pub fn forget(&mut self, id: u64, lookups: u64) -> Option<Box<Node>> {
        let node = self.by_id.get_mut(&id)?;
        node.lookups = node.lookups.saturating_sub(lookups);
        self.journal.note(Record::Lookups { id, lookups: node.lookups });
        if node.lookups > 0 {
            return None;
        }
        let node = self.by_id.remove(&id)?;
        self.entered.remove(&id);
        if node.named {
            self.by_path.remove(node.path.as_os_str());
        }
        if self.pipes.get(&node.identity) == Some(&id) {
            self.pipes.remove(&node.identity);
        }
        self.open_handles -= node.handles.len();
        node.handles.iter().for_each(|handle| self.note_closed(handle.number));
        Some(node)
    }

    pub fn set_lookup_denial(&mut self, id: u64, lookup_denial: Option<Arc<str>>) {
        if let Some(node) =
            self.by_id.get_mut(&id).filter(|node| node.lookup_denial != lookup_denial)
        {
            self.journal.note(match &lookup_denial {
                Some(denial) => Record::LookupDenied { id, denial },
                None => Record::LookupPermitted { id },
            });
            node.lookup_denial = lookup_denial;
        }
    }

    pub fn note_other_names(&mut self, id: u64) {
        if let Some(node) = self.get(id).filter(|node| !node.had_other_names) {
            node.had_other_names = true;
            self.journal.note(Record::HadOtherNames { id });
        }
    }

    pub fn at_and_below(&self, path: &Path) -> Vec<u64> {
        let inside = path.join("").into_os_string();
        let after = self.by_path.range::<OsStr, _>((Bound::Included(&*inside), Bound::Unbounded));
        let below =
            after.take_while(|(at, _)| at.0.as_os_str().as_bytes().starts_with(inside.as_bytes()));
        below.map(|(_, id)| id).chain(self.by_path.get(path.as_os_str())).copied().collect()
    }

    /// Marks the nodes at and below `path` as having lost their names, and returns them.
    pub fn unname(&mut self, path: &Path) -> Vec<u64> {
        let ids = self.at_and_below(path);
        for &id in &ids {
            if let Some(node) = self.by_id.get_mut(&id) {
                node.named = false;
                node.end_term();
                self.by_path.remove(node.path.as_os_str());
                self.journal.note(Record::Unnamed { id });
            }
        }
        ids
    }

    pub fn begin_rename(&mut self, rename: Rename) {
        self.journal.note(rename.record());
        self.renaming = Some(rename);
    }

    pub fn rename_under_way(&self) -> Option<&Rename> {
        self.renaming.as_ref()
    }

    pub fn end_rename(&mut self, happened: bool) {
        self.journal.note(Record::RenameEnded);
        if let Some(Rename { from, to, exchange, .. }) = self.renaming.take()
            && happened
        {
            self.rename(&from, &to, exchange);
        }
    }

    /// Makes a handle, with a number that no other has had. `None` if the node is unknown.
    pub fn open(
        &mut self,
        file: File,
        opening: Opening,
        writer: Option<Arc<str>>,
        newly_created: Option<Arc<NewlyCreated>>,
    ) -> Option<Arc<Handle>> {
        let handle =
            self.attach(Handle::new(self.last_handle + 1, file, opening, writer, newly_created))?;
        self.last_handle = handle.number;
        self.journal.note(handle.record());
        Some(handle)
    }

    /// Adds a handle that the journal already has to its node.
    pub fn attach(&mut self, handle: Arc<Handle>) -> Option<Arc<Handle>> {
        self.get(handle.opening().node)?.handles.push(Arc::clone(&handle));
        self.open_handles += 1;
        Some(handle)
    }

    /// Makes a named node stand for another file, and returns its handles. Each must be replaced or closed.
    pub fn replace_file(&mut self, id: u64, identity: Identity) -> Vec<Arc<Handle>> {
        let Some(node) = self.by_id.get_mut(&id).filter(|node| node.named) else {
            return Vec::new();
        };
        node.identity = identity;
        node.newly_created = None;
        node.cached = None;
        self.journal.note(Record::Node { id, identity, lookups: node.lookups, path: &node.path });
        node.end_term();
        if node.kept_name != KeptName::No {
            self.journal.note(Record::KeptName { id, is_kept: true });
        }
        self.open_handles -= node.handles.len();
        std::mem::take(&mut node.handles)
    }

    /// Puts a handle in place of the one with its number that `replace_file` has returned.
    pub fn replace_handle(&mut self, handle: Arc<Handle>) {
        self.journal.note(handle.record());
        self.attach(handle);
    }

    pub fn forbid_reopening(&mut self, handle: &Handle) {
        if handle.forget_birth() {
            self.journal.note(handle.record());
        }
    }

    pub fn close(&mut self, handle: &Handle) {
        if let Some(node) = self.by_id.get_mut(&handle.opening().node) {
            self.open_handles -=
                node.handles.extract_if(.., |open| open.number == handle.number).count();
        }
        self.note_closed(handle.number);
    }

    pub fn note_closed(&mut self, handle: u64) {
        self.journal.note(Record::Closed { handle });
    }

    /// Numbers a descriptor that belongs to no node. The journal must be told of it, as `set_carrier` does.
    pub fn next_handle_number(&mut self) -> u64 {
        self.last_handle += 1;
        self.last_handle
    }

    pub fn lock_tables(&self) -> &LockTables {
        &self.locks
    }

    pub fn locks_on(&self, file: Identity) -> Option<&LockTable> {
        self.locks.get(&file)
    }

    pub fn set_carrier(&mut self, file: Identity, number: u64) {
        self.locks.entry(file).or_default().carrier = number;
        self.journal.note(Record::Carrier { file, number });
    }

    pub fn apply_lock(&mut self, file: Identity, lock: Lock) {
        apply_lock(&mut self.locks, file, lock);
        self.journal.note(Record::Locked { file, lock });
    }

    fn rename(&mut self, from: &Path, to: &Path, exchange: bool) {
        let moved = self.unname(from);
        let replaced = self.unname(to);
        self.name_again(&moved, from, to);
        if exchange {
            self.name_again(&replaced, to, from);
        }
    }

    fn name_again(&mut self, ids: &[u64], from: &Path, to: &Path) {
        for &id in ids {
            if let Some(node) = self.by_id.get_mut(&id) {
                node.path = moved(&node.path, from, to).into();
                node.named = true;
                self.by_path.insert(Key(Arc::clone(&node.path)), id);
                self.journal.note(Record::Named { id, path: &node.path });
            }
        }
    }
}

fn is_a_pipe(identity: Identity) -> bool {
    matches!(identity.format, libc::S_IFIFO | libc::S_IFSOCK)
}

/// A table ends with its last lock.
fn apply_lock(tables: &mut LockTables, file: Identity, lock: Lock) {
    let table = tables.entry(file).or_default();
    table.apply(lock);
    if table.held().is_empty() {
        tables.remove(&file);
    }
}

impl Borrow<OsStr> for Key {
    fn borrow(&self) -> &OsStr {
        self.0.as_os_str()
    }
}

impl Ord for Key {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.as_os_str().cmp(other.0.as_os_str())
    }
}

impl PartialOrd for Key {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_os_str() == other.0.as_os_str()
    }
}

impl Eq for Key {}
