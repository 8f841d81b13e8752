//! Writes the nodes to the journal, and brings them back from it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::path::Path;
use std::sync::Arc;

use super::{KeptName, Key, LockTables, Node, Nodes, Rename, apply_lock, is_a_pipe};
use crate::journal::{Frame, Journal, Memory, Opening, Record};

/// The journal may have this many records, and two for each node and handle, before it is compacted.
const SPARE_RECORDS: usize = 4096;
/// Changes that may be lost with this process before they are worth a write of their own.
const MAX_UNSAVED: usize = 256;

/// The handles that were open, by number, each with the caller that may write through it.
pub(crate) type SavedHandles = BTreeMap<u64, (Opening, Option<Arc<str>>)>;

#[derive(Default)]
struct Replay {
    by_id: HashMap<u64, Box<Node>>,
    /// Every name that was given. A snapshot's are in order, which makes the index cheap to build.
    names: Vec<(Key, u64)>,
    handles: SavedHandles,
    entered: HashSet<u64>,
    devices: Vec<u64>,
    spare_ids: u64,
    last_handle: u64,
    init_request: Option<Vec<u8>>,
    renaming: Option<Rename>,
    locks: LockTables,
}

impl Nodes {
    /// Each handle must then be attached, or noted as closed.
    pub fn restore(memory: Box<dyn Memory>) -> io::Result<(Self, SavedHandles)> {
        let mut replay = Replay::default();
        let journal = Journal::open(memory, |record| replay.apply(record))?;
        let Replay {
            by_id,
            names,
            handles,
            entered,
            devices,
            spare_ids,
            last_handle,
            init_request,
            renaming,
            locks,
        } = replay;
        // A name that its node has since lost is referenced only by the list, and is left out.
        let by_path = names.into_iter().filter(|(key, _)| Arc::strong_count(&key.0) > 1).collect();
        let mut pipes = Vec::from_iter(by_id.iter().filter(|(_, node)| is_a_pipe(node.identity)));
        // A deleted pipe may have had the inode number of one that has a name.
        pipes.sort_by_key(|(_, node)| node.named);
        let pipes = pipes.into_iter().map(|(id, node)| (node.identity, *id)).collect();
        let nodes = Self {
            by_id,
            by_path,
            pipes,
            entered,
            terms: Vec::new(),
            devices,
            spare_ids,
            last_handle,
            open_handles: 0,
            init_request,
            renaming,
            locks,
            journal,
        };
        Ok((nodes, handles))
    }

    pub fn save(&mut self) -> io::Result<()> {
        self.journal.save()?;
        let allowed = SPARE_RECORDS + 2 * (self.by_id.len() + self.open_handles);
        if self.journal.records() > allowed
            && let Err(error) = self.compact()
        {
            tracing::warn!(%error, "the view's journal was not compacted");
        }
        Ok(())
    }

    /// Saves a change that cannot be undone. If this fails, it is saved with the next.
    pub fn try_to_save(&mut self) {
        if let Err(error) = self.save() {
            tracing::warn!(%error, "the view's journal is behind");
        }
    }

    /// Saves only once many changes have gathered. This suits forgotten nodes, which a successor can safely keep.
    pub fn save_eventually(&mut self) {
        if self.journal.unsaved_records() >= MAX_UNSAVED {
            self.try_to_save();
        }
    }

    pub fn init_request(&self) -> Option<&[u8]> {
        self.init_request.as_deref()
    }

    pub fn set_init_request(&mut self, request: Vec<u8>) {
        self.journal.note(Record::InitRequest(&request));
        self.init_request = Some(request);
    }

    pub(super) fn counters(&self) -> Record<'static> {
        Record::Counters { spare_ids: self.spare_ids, last_handle: self.last_handle }
    }

    pub(super) fn compact(&mut self) -> io::Result<()> {
        let mut snapshot = Frame::new();
        [Record::Reset, self.counters()]
            .into_iter()
            .chain(self.init_request().map(Record::InitRequest))
            .chain(self.devices.iter().copied().map(Record::Device))
            .chain(self.renaming.as_ref().map(Rename::record))
            .for_each(|record| snapshot.push(record));
        let named = self.by_path.values().filter_map(|id| self.by_id.get_key_value(id));
        for (&id, node) in named.chain(self.by_id.iter().filter(|(_, node)| !node.named)) {
            snapshot.push(Record::Node {
                id,
                identity: node.identity,
                lookups: node.lookups,
                path: &node.path,
            });
            let marks = [
                (!node.named).then_some(Record::Unnamed { id }),
                node.had_other_names.then_some(Record::HadOtherNames { id }),
                (node.kept_name != KeptName::No).then_some(Record::KeptName { id, is_kept: true }),
                self.entered.contains(&id).then_some(Record::Entered { id }),
                node.lookup_denial.as_deref().map(|denial| Record::LookupDenied { id, denial }),
            ];
            // If these counted, a snapshot could itself be over the limit.
            marks.into_iter().flatten().for_each(|record| snapshot.add_detail(record));
            node.handles.iter().for_each(|handle| snapshot.push(handle.record()));
        }
        for (&file, table) in &self.locks {
            snapshot.add_detail(Record::Carrier { file, number: table.carrier });
            table
                .held()
                .iter()
                .for_each(|&lock| snapshot.add_detail(Record::Locked { file, lock }));
        }
        self.journal.replace(snapshot)
    }
}

impl Rename {
    pub(super) fn record(&self) -> Record<'_> {
        let Self { from, to, exchange, source } = self;
        Record::Renaming { from, to, exchange: *exchange, source: *source }
    }
}

impl Replay {
    fn apply(&mut self, record: Record<'_>) {
        match record {
            Record::Reset => *self = Self::default(),
            Record::InitRequest(request) => self.init_request = Some(request.into()),
            Record::Device(device) => self.devices.push(device),
            Record::Counters { spare_ids, last_handle } => {
                self.spare_ids = spare_ids;
                self.last_handle = last_handle;
            }
            Record::Node { id, identity, lookups, path } => {
                let path = self.name(id, path);
                self.by_id.insert(id, Node::new(path, identity, lookups));
            }
            Record::Lookups { id, lookups: 0 } => {
                self.by_id.remove(&id);
                self.entered.remove(&id);
            }
            Record::Lookups { id, lookups } => self.change(id, |node| node.lookups = lookups),
            Record::Named { id, path } => {
                let path = self.name(id, path);
                self.change(id, |node| {
                    node.path = path;
                    node.named = true;
                });
            }
            // Its last path is a copy, so that the name in the list is let go.
            Record::Unnamed { id } => {
                self.change(id, |node| {
                    node.path = Arc::from(&*node.path);
                    node.named = false;
                });
            }
            Record::LookupDenied { id, denial } => {
                self.change(id, |node| node.lookup_denial = Some(denial.into()))
            }
            Record::LookupPermitted { id } => self.change(id, |node| node.lookup_denial = None),
            Record::HadOtherNames { id } => self.change(id, |node| node.had_other_names = true),
            Record::KeptName { id, is_kept } => {
                let kept_name = if is_kept { KeptName::Undecided } else { KeptName::No };
                self.change(id, |node| node.kept_name = kept_name)
            }
            Record::Entered { id } => _ = self.entered.insert(id),
            Record::Renaming { from, to, exchange, source } => {
                self.renaming = Some(Rename { from: from.into(), to: to.into(), exchange, source });
            }
            Record::RenameEnded => self.renaming = None,
            Record::Opened { handle, opening, writer } => {
                self.last_handle = self.last_handle.max(handle);
                self.handles.insert(handle, (opening, writer.map(Arc::from)));
            }
            Record::Closed { handle } => drop(self.handles.remove(&handle)),
            Record::Carrier { file, number } => {
                self.last_handle = self.last_handle.max(number);
                self.locks.entry(file).or_default().carrier = number;
            }
            Record::Locked { file, lock } => apply_lock(&mut self.locks, file, lock),
        }
    }

    fn name(&mut self, id: u64, path: &Path) -> Arc<Path> {
        let path = Arc::from(path);
        self.names.push((Key(Arc::clone(&path)), id));
        path
    }

    fn change(&mut self, id: u64, change: impl FnOnce(&mut Node)) {
        if let Some(node) = self.by_id.get_mut(&id) {
            change(node);
        }
    }
}
