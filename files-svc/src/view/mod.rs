//! Implements each call on the view: the accesses to decide, and then the effect.
//!
//! On a volume that ignores case, each case variant of a name is a node of its own, as each hard link is. The kernel
//! would otherwise skip a rename that changes only the case. So a node has the typed path, and an access has the real
//! one.

mod attributes;
mod content;
mod diverting;
mod extended;
mod git_indexes;
mod invalidation;
mod keeping;
mod listing;
mod locking;
mod many_names;
mod moving;
mod names;
mod native_folders;
mod pretending;
mod recovery;
mod rename;
mod replaying;
mod review;
mod saving;

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard};

use bulkhead_checkpoint::proto::FilesSetup;
use bulkhead_checkpoint::{Client, text};
use fuser::Notifier;
use rustix::io::Errno;

pub(crate) use attributes::{Attributes, Changes, file_type};
pub(crate) use content::Opened;
pub(crate) use extended::check_namespace;
pub(crate) use keeping::ListingCache;
pub(crate) use pretending::PRETENDED_HANDLE;

use self::diverting::Located;
use crate::ahead::Ahead;
use crate::case_folding::CaseFolding;
use crate::disk::Identity;
use crate::enforcer::Enforcer;
use crate::failure::Result;
use crate::fd_store::FdStore;
use crate::handles::Handles;
use crate::hard_links::HardLinks;
use crate::lock;
use crate::nodes::{Nodes, TOP};
use crate::pinned_file::PinnedFile;
use crate::static_acl::StaticAcl;
use crate::substitutes::Substitutes;
use crate::watcher::Watcher;

pub(crate) struct View {
    roots: Vec<PathBuf>,
    /// It is mounted on the host, and its top folder is a real one.
    pub is_standalone: bool,
    enforcer: Enforcer,
    pub ahead: Ahead,
    /// Held for writing by a rename, so that paths keep their meaning from a decision to its effect.
    paths: RwLock<()>,
    nodes: Mutex<Nodes>,
    pub handles: Mutex<Handles>,
    /// Added to only while `nodes` is locked, so that a handle is never stored after it was closed.
    fd_store: Mutex<FdStore>,
    /// Taken before `nodes`, and held from a change of the real locks until their table has it too.
    carriers: Mutex<locking::Carriers>,
    hard_links: Mutex<HardLinks>,
    many_names: Mutex<many_names::ManyNames>,
    own_attributes: Mutex<extended::OwnAttributes>,
    /// Its lock is taken after `paths` and the lock on case probes, and before `nodes` and `hard_links`.
    saving: Option<saving::Saving>,
    /// The lock of their store is taken after `paths`, and before that of `saving`.
    substitutes: Option<Substitutes>,
    follow_ups: review::FollowUps,
    /// Absent if git's files are reviewed everywhere or nowhere.
    git_indexes: Option<git_indexes::GitIndexes>,
    watcher: Watcher,
    keeping: keeping::Keeping,
    /// Unset in standalone mode, which has no events service.
    replay: OnceLock<replaying::Replay>,
    notifier: OnceLock<Notifier>,
    /// Only these ids exist in the box, and the kernel refuses to change a file that has others.
    owner: (u32, u32),
}

impl View {
    /// Restores whatever an earlier process has left in `memory` and `fd_store`.
    pub fn new(
        setup: FilesSetup,
        bus: Client,
        ahead: Ahead,
        memory: File,
        mut fd_store: FdStore,
        substitutes: Option<Substitutes>,
    ) -> std::io::Result<Self> {
        let roots: Vec<PathBuf> =
            setup.roots.iter().map(|root| text::path(&root.path).into()).collect();
        // Every open goes through this folder.
        std::fs::metadata("/proc/self/fd")?;
        let (mut nodes, handles, carriers) = recovery::recover(memory, &mut fd_store)?;
        if let Some(top) = setup.top.as_deref().map(text::path) {
            nodes.enter_top(top, Identity::of(&top.metadata()?));
        }
        for (_, node) in nodes.named() {
            let is_a_substitute = substitutes.as_ref().is_some_and(|it| it.has(&node.path));
            node.handles
                .iter()
                .for_each(|it| it.is_of_a_substitute.store(is_a_substitute, Ordering::Relaxed));
        }
        Ok(Self {
            is_standalone: setup.top.is_some(),
            enforcer: Enforcer {
                static_acl: StaticAcl { callers: setup.callers, protected: setup.protected },
                bus,
                leases: Some(Default::default()),
                case_folding: CaseFolding::new(roots.clone()),
            },
            ahead,
            paths: RwLock::default(),
            nodes: Mutex::new(nodes),
            handles: Mutex::new(handles),
            fd_store: Mutex::new(fd_store),
            carriers: Mutex::new(carriers),
            many_names: Mutex::default(),
            own_attributes: Mutex::default(),
            hard_links: Mutex::new(HardLinks::new(roots.clone())),
            saving: setup.undo.map(saving::Saving::new),
            substitutes,
            follow_ups: review::FollowUps::default(),
            git_indexes: (setup.substitutes.and_then(|it| it.unreviewed))
                .map(git_indexes::GitIndexes::new),
            watcher: Watcher::new(),
            keeping: keeping::Keeping::new(),
            replay: OnceLock::new(),
            notifier: OnceLock::new(),
            owner: (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw()),
            roots,
        })
    }

    pub fn prepare_to_exit(&self) {
        self.watcher.close_after_exit();
    }

    pub fn forget(&self, node: u64, lookups: u64) {
        let mut nodes = lock(&self.nodes);
        let forgotten = nodes.forget(node, lookups).inspect(|_| self.watcher.unwatch(node));
        nodes.save_eventually();
        drop(nodes);
        // These were opened for a reply that an earlier process never sent.
        for handle in forgotten.iter().flat_map(|node| &node.handles) {
            lock(&self.handles).remove(handle.number);
            lock(&self.fd_store).remove(handle.number);
        }
    }

    /// Keeps renames out until the guard is dropped.
    fn hold_paths(&self) -> RwLockReadGuard<'_, ()> {
        self.paths.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// The path of a name in a folder's node. In the view's top folder, each root is named by its index.
    fn path_in(&self, parent: u64, name: &OsStr) -> Result<PathBuf> {
        if Path::new(name).file_name() != Some(name) {
            return Err(Errno::INVAL.into());
        }
        if parent == TOP && !self.is_standalone {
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
        Ok(self.enforcer.case_folding.real_path(typed)?.unwrap_or_else(|| typed.into()))
    }

    /// The path that a file is decided by, which was found at `typed`.
    fn real_path_of(&self, typed: &Path, pinned: &PinnedFile) -> Result<PathBuf> {
        let Some(real) = self.enforcer.case_folding.real_path(typed)? else {
            return Ok(typed.into());
        };
        // If the file has gone meanwhile, the name that its folder lists is not its own.
        let is_there =
            PinnedFile::if_present(typed)?.is_some_and(|now| now.identity() == pinned.identity());
        if is_there { Ok(real) } else { Err(Errno::STALE.into()) }
    }

    /// What the box sees at a node's path. ESTALE makes the kernel look the path up again.
    fn find(&self, id: u64) -> Result<Located> {
        let (path, named, identity, file) = match lock(&self.nodes).get(id) {
            Some(node) => {
                let file = if node.had_other_names { None } else { node.file() };
                (Arc::clone(&node.path), node.named, node.identity, file)
            }
            None => return Err(Errno::STALE.into()),
        };
        if named {
            match self.locate(&path) {
                Ok(found) if found.pinned.identity() == identity => {
                    if found.path.as_os_str() != path.as_os_str() {
                        lock(&self.nodes).note_other_names(id);
                    }
                    return Ok(found);
                }
                Err(failure) if !failure.is_absence() => return Err(failure),
                _ => {}
            }
        } else if let Some(file) = file {
            // A deleted file goes by its last path. One that was moved from outside has a new one.
            let pinned = PinnedFile::of(file.try_clone()?)?;
            if pinned.metadata.nlink() == 0 {
                return Ok(Located::plain(path.to_path_buf(), pinned));
            }
        }
        Err(Errno::STALE.into())
    }
}
