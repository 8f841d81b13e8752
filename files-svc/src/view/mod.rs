//! What each call on the view means: the steps to decide, and then the effect.
//!
//! On a volume that ignores case, each spelling of a name is a node of its own, as each hard link is. The kernel
//! would otherwise skip a rename that changes only the case. So a node has the typed path, and a step has the real one.

mod attributes;
mod content;
mod freshness;
mod locking;
mod names;
mod recovery;
mod rename;

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard};

use bulkhead_checkpoint::proto::FilesSetup;
use bulkhead_checkpoint::{Client, text};
use fuser::Notifier;
use rustix::io::Errno;

pub(crate) use attributes::{Attributes, Changes};
pub(crate) use content::Opened;

use crate::disk::Identity;
use crate::failure::Result;
use crate::found::Found;
use crate::gate::Gate;
use crate::handles::Handles;
use crate::hard_links::HardLinks;
use crate::lock;
use crate::nodes::{Nodes, TOP};
use crate::parking::Parking;
use crate::reach::Reach;
use crate::spelling::Spellings;
use crate::watcher::Watcher;

pub(crate) struct View {
    roots: Vec<PathBuf>,
    /// It is mounted on the host, and its top folder is a real one.
    pub is_alone: bool,
    gate: Gate,
    /// Held for writing by a rename, so that paths keep their meaning from a decision to its effect.
    paths: RwLock<()>,
    nodes: Mutex<Nodes>,
    pub handles: Mutex<Handles>,
    /// Added to only under `nodes`, so that a handle is never parked after it was closed.
    parking: Mutex<Parking>,
    /// Taken before `nodes`, and held from a change of the real locks until their table has it too.
    carriers: Mutex<locking::Carriers>,
    hard_links: Mutex<HardLinks>,
    watcher: Watcher,
    notifier: OnceLock<Notifier>,
    /// Only these ids exist in the box, and the kernel refuses to change a file that has others.
    owner: (u32, u32),
}

impl View {
    /// Carries on from whatever an earlier process has left in `memory` and `parking`.
    pub fn new(
        setup: FilesSetup,
        bus: Client,
        memory: File,
        mut parking: Parking,
    ) -> std::io::Result<Self> {
        let roots: Vec<PathBuf> =
            setup.roots.iter().map(|root| text::path(&root.path).into()).collect();
        // Every open goes through this folder.
        std::fs::metadata("/proc/self/fd")?;
        let (mut nodes, handles, carriers) = recovery::recover(memory, &mut parking)?;
        if let Some(top) = setup.top.as_deref().map(text::path) {
            nodes.enter_top(top, Identity::of(&top.metadata()?));
        }
        Ok(Self {
            is_alone: setup.top.is_some(),
            gate: Gate {
                reach: Reach { callers: setup.callers, protected: setup.protected },
                bus,
                leases: Some(Default::default()),
                spellings: Spellings::new(roots.clone()),
            },
            paths: RwLock::default(),
            nodes: Mutex::new(nodes),
            handles: Mutex::new(handles),
            parking: Mutex::new(parking),
            carriers: Mutex::new(carriers),
            hard_links: Mutex::new(HardLinks::new(roots.clone())),
            watcher: Watcher::new(),
            notifier: OnceLock::new(),
            owner: (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw()),
            roots,
        })
    }

    pub fn forget(&self, node: u64, lookups: u64) {
        let mut nodes = lock(&self.nodes);
        let forgotten = nodes.forget(node, lookups).inspect(|_| self.watcher.unwatch(node));
        nodes.save_in_time();
        drop(nodes);
        // These were opened for a reply that an earlier process never sent.
        for handle in forgotten.iter().flat_map(|node| &node.handles) {
            lock(&self.handles).remove(handle.number);
            lock(&self.parking).remove(handle.number);
        }
    }

    fn hold_paths(&self) -> RwLockReadGuard<'_, ()> {
        self.paths.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn path_in(&self, parent: u64, name: &OsStr) -> Result<PathBuf> {
        if Path::new(name).file_name() != Some(name) {
            return Err(Errno::INVAL.into());
        }
        if parent == TOP && !self.is_alone {
            let index = name.to_str().and_then(|name| name.parse::<usize>().ok());
            return Ok(index.and_then(|index| self.roots.get(index)).ok_or(Errno::NOENT)?.clone());
        }
        match lock(&self.nodes).get(parent) {
            Some(node) if node.named => Ok(node.path.join(name)),
            _ => Err(Errno::NOENT.into()),
        }
    }

    /// The path that a name is decided by, which may be absent.
    fn real_path(&self, typed: &Path) -> Result<PathBuf> {
        Ok(self.gate.spellings.real_path(typed)?.unwrap_or_else(|| typed.into()))
    }

    /// The path that a file is decided by, which was found at `typed`.
    fn real_path_of(&self, typed: &Path, found: &Found) -> Result<PathBuf> {
        let Some(real) = self.gate.spellings.real_path(typed)? else { return Ok(typed.into()) };
        // If the file has gone meanwhile, the name that its folder lists is not its own.
        let is_there =
            Found::if_present(typed)?.is_some_and(|now| now.identity() == found.identity());
        if is_there { Ok(real) } else { Err(Errno::STALE.into()) }
    }

    /// A node's real path and its file. ESTALE makes the kernel look the path up again.
    fn find(&self, id: u64) -> Result<(Arc<Path>, Found)> {
        let (path, named, identity, file) = match lock(&self.nodes).get(id) {
            Some(node) => {
                let file = node.file().filter(|_| !node.had_other_names);
                (Arc::clone(&node.path), node.named, node.identity, file)
            }
            None => return Err(Errno::STALE.into()),
        };
        if named {
            match Found::at(&path) {
                Ok(found) if found.identity() == identity => {
                    let real = self.real_path_of(&path, &found)?;
                    if real.as_os_str() == path.as_os_str() {
                        return Ok((path, found));
                    }
                    lock(&self.nodes).note_other_names(id);
                    return Ok((real.into(), found));
                }
                Err(failure) if !failure.is_absence() => return Err(failure),
                _ => {}
            }
        } else if let Some(file) = file {
            // A deleted file goes by its last path. One that was moved from outside has a new one.
            let found = Found::of(file.try_clone()?)?;
            if found.metadata.nlink() == 0 {
                return Ok((path, found));
            }
        }
        Err(Errno::STALE.into())
    }
}
