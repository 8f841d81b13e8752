//! The files that the kernel knows, and the path that each one is decided by. Touches no file.
//!
//! A node is one name of one file, so two hard links are two nodes. Its id is the inode number that
//! callers see if that is free, because a reply to a lookup has only one field for both.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;

use crate::disk::{Identity, Stamp};
use crate::fresh::Fresh;
use crate::handles::Handle;

/// The view's top folder, which holds the roots.
pub(crate) const TOP: u64 = 1;
const FIRST_SPARE_ID: u64 = 1 << 62;
/// Git keeps the low 32 bits of an inode number, so filesystems are told apart above those.
const DEVICE_SHIFT: u32 = 48;

pub(crate) struct Node {
    /// Its last path, if it is no longer `named`.
    pub path: Arc<Path>,
    pub named: bool,
    pub identity: Identity,
    lookups: u64,
    /// The last state that the kernel was told of, or told to ask about.
    pub reported: Option<Stamp>,
    /// The size that the kernel has, from what it was told and from the writes that it made.
    pub known_size: u64,
    /// The state that the kernel's cached pages are known to be of.
    pub cached: Option<Stamp>,
    pub fresh: Option<Arc<Fresh>>,
    /// It had other names when it was opened. Once deleted, its own last path does not speak for it.
    pub had_other_names: bool,
    /// The denial of its last lookup. It then has a name but no attributes.
    pub veil: Option<Arc<str>>,
    pub handles: Vec<Arc<Handle>>,
}

#[derive(Default)]
pub(crate) struct Nodes {
    by_id: HashMap<u64, Node>,
    by_path: BTreeMap<Arc<Path>, u64>,
    devices: Vec<u64>,
    spare_ids: u64,
}

impl Nodes {
    pub fn get(&mut self, id: u64) -> Option<&mut Node> {
        self.by_id.get_mut(&id)
    }

    pub fn at(&mut self, path: &Path) -> Option<(u64, &mut Node)> {
        let id = *self.by_path.get(path)?;
        Some((id, self.get(id)?))
    }

    pub fn inode_number(&mut self, device: u64, inode: u64) -> u64 {
        let index = self.devices.iter().position(|known| *known == device).unwrap_or_else(|| {
            self.devices.push(device);
            self.devices.len() - 1
        });
        inode ^ (index as u64) << DEVICE_SHIFT
    }

    /// Counts one lookup of what is now at `path`. Also says whether the node is new.
    pub fn enter(&mut self, path: &Path, identity: Identity) -> (u64, bool) {
        if let Some((id, node)) = self.at(path).filter(|(_, node)| node.identity == identity) {
            node.lookups += 1;
            return (id, false);
        }
        self.unname(path);
        let mut id = self.inode_number(identity.device, identity.inode);
        while id <= TOP || self.by_id.contains_key(&id) {
            id = FIRST_SPARE_ID + self.spare_ids;
            self.spare_ids += 1;
        }
        let node = Node {
            path: path.into(),
            named: true,
            identity,
            lookups: 1,
            reported: None,
            known_size: 0,
            cached: None,
            fresh: None,
            had_other_names: false,
            veil: None,
            handles: Vec::new(),
        };
        self.by_path.insert(Arc::clone(&node.path), id);
        self.by_id.insert(id, node);
        (id, true)
    }

    /// Returns whether the kernel now holds the node no more.
    pub fn forget(&mut self, id: u64, lookups: u64) -> bool {
        let Some(node) = self.by_id.get_mut(&id) else { return false };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups > 0 {
            return false;
        }
        if let Some(node) = self.by_id.remove(&id).filter(|node| node.named) {
            self.by_path.remove(&node.path);
        }
        true
    }

    /// What was at and below `path` is there no more. Returns those nodes.
    pub fn unname(&mut self, path: &Path) -> Vec<u64> {
        let from = (std::ops::Bound::Included(path), std::ops::Bound::Unbounded);
        let below = self.by_path.range::<Path, _>(from).take_while(|(at, _)| at.starts_with(path));
        let ids: Vec<u64> = below.map(|(_, id)| *id).collect();
        for id in &ids {
            if let Some(node) = self.by_id.get_mut(id) {
                node.named = false;
                self.by_path.remove(&node.path);
            }
        }
        ids
    }

    pub fn rename(&mut self, from: &Path, to: &Path, exchange: bool) {
        let (moved, replaced) = (self.unname(from), self.unname(to));
        self.name_again(&moved, from, to);
        if exchange {
            self.name_again(&replaced, to, from);
        }
    }

    fn name_again(&mut self, ids: &[u64], from: &Path, to: &Path) {
        for id in ids {
            if let Some(node) = self.by_id.get_mut(id) {
                (node.path, node.named) = (moved(&node.path, from, to).into(), true);
                self.by_path.insert(Arc::clone(&node.path), *id);
            }
        }
    }
}

/// Where `path` is once `from` has been renamed to `to`.
pub(crate) fn moved(path: &Path, from: &Path, to: &Path) -> std::path::PathBuf {
    match path.strip_prefix(from) {
        Ok(rest) => to.components().chain(rest.components()).collect(),
        Err(_) => path.into(),
    }
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;

    use super::*;

    fn file(inode: u64) -> Identity {
        Identity { device: 7, inode, format: libc::S_IFREG }
    }

    #[test]
    fn each_name_of_a_file_is_a_node_and_the_first_has_the_inode_number() {
        let mut nodes = Nodes::default();
        assert_eq!(nodes.enter(Path::new("/w/a"), file(50)), (50, true));
        assert_eq!(nodes.enter(Path::new("/w/a"), file(50)), (50, false));
        assert_eq!(nodes.enter(Path::new("/w/b"), file(50)), (FIRST_SPARE_ID, true));
        assert!(!nodes.forget(50, 1) && nodes.forget(50, 1));
        assert!(nodes.at(Path::new("/w/a")).is_none() && nodes.at(Path::new("/w/b")).is_some());
    }

    #[test]
    fn every_named_node_keeps_the_path_of_its_file() {
        let mut random = fastrand::Rng::with_seed(11);
        let path = |random: &mut fastrand::Rng| -> PathBuf {
            let names = (0..random.usize(1..4)).map(|_| ["a", "a.b", "ab"][random.usize(..3)]);
            ["/w"].into_iter().chain(names).collect()
        };
        for _ in 0..200 {
            let (mut nodes, mut model) = (Nodes::default(), HashMap::<u64, PathBuf>::new());
            for inode in 2..40 {
                let (one, other) = (path(&mut random), path(&mut random));
                if random.bool() || one.starts_with(&other) || other.starts_with(&one) {
                    model.retain(|_, at| !at.starts_with(&one));
                    model.insert(nodes.enter(&one, file(inode)).0, one);
                    continue;
                }
                let exchange = random.bool();
                nodes.rename(&one, &other, exchange);
                model.retain(|_, at| exchange || !at.starts_with(&other));
                for at in model.values_mut() {
                    let (from, to) =
                        if at.starts_with(&one) { (&one, &other) } else { (&other, &one) };
                    *at = moved(at, from, to);
                }
            }
            let named = nodes.by_id.iter().filter(|(_, node)| node.named);
            let found: HashMap<_, _> =
                named.map(|(id, node)| (*id, node.path.to_path_buf())).collect();
            assert_eq!(found, model);
            assert!(model.iter().all(|(id, at)| nodes.by_path[at.as_path()] == *id));
            assert_eq!(nodes.by_path.len(), model.len());
        }
    }
}
