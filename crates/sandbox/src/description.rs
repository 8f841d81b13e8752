//! Describes what a sandbox may see and do, independently of how a kernel enforces it.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use bulkhead_service_spec::{NetworkAccess, Privileges};
use rustix::process::Pid;

/// Linux gives up resolving a path after this many links.
const MAX_LINKS: usize = 40;

/// Everything that is not listed here is out of reach.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sandbox {
    pub kind: SandboxKind,
    pub network: Network,
    pub mounts: Vec<Mount>,
    /// Paths that are hidden although a mount contains them. A mount below a hidden path is still visible.
    pub hidden: BTreeSet<PathBuf>,
    /// Maps a read-only folder to its public part, which is mounted in its place.
    pub snapshots: BTreeMap<PathBuf, PathBuf>,
    /// Paths that are read-only although a writable mount contains them.
    pub frozen: BTreeSet<PathBuf>,
    /// The only files and trees that can be run. With `None`, everything readable can be run.
    pub programs: Option<BTreeSet<PathBuf>>,
    /// The ports of the host's loopback that the sandbox can connect to (`dials`) and listen on (`listens`). They apply
    /// only to a sandbox without a network namespace.
    pub dials: Vec<u16>,
    pub listens: Vec<u16>,
    /// Folders that can be entered. They are empty unless a mount holds them.
    pub folders: BTreeSet<PathBuf>,
    /// Symbolic links and their targets. Each is created unless a mount contains its path.
    pub links: BTreeMap<PathBuf, PathBuf>,
    /// The supervisor may mount further parts of the view while it runs.
    pub is_extensible: bool,
    /// The service is not the box's own program, and may have a runtime such as Python. It also gets
    /// the harmless devices, a scratch folder of its own and the calls that runtimes make.
    pub has_a_runtime: bool,
    /// The pid of a child that a service may signal and wait for. Only the supervisor of a standalone
    /// service has one.
    pub child: Option<i32>,
    /// Devices of the host, besides the harmless ones that every workload has.
    pub devices: BTreeSet<PathBuf>,
    /// What it can do in `/proc`, if it has that.
    pub proc: Access,
    pub processes: Processes,
    /// Its `/dev/shm` is that of its network, and not its own.
    pub shares_memory: bool,
    /// Its first program is told of each system call that is refused, and answers it.
    pub explains_calls: bool,
    /// That program is also told before each rename, and each removal of a folder.
    pub reports_displacements: bool,
}

/// Which processes a workload can see and signal. It can trace or read only its own in any case.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Processes {
    Own,
    /// Also those of a sandbox that joins it.
    Shared,
    /// It has the process ids and the System V objects of the sandbox whose first process this is, and ends with that.
    Joins(Pid),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SandboxKind {
    /// Code run for the agent. It also gets the usual devices, its own process list and the box's
    /// temporary folder.
    Workload {
        /// The children of `/tmp` under which any sandbox of the box exposes something. No sandbox
        /// may replace one of them, or it could choose what another finds there.
        reserved: BTreeSet<PathBuf>,
    },
    Service(Privileges),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Network {
    None,
    /// One of the box's loopbacks, where the gateway listens. Each has a temporary folder of its own.
    Box(usize),
    /// The host's network. A workload on it uses the temporary folder of the box's first network.
    Host,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mount {
    /// The path inside the sandbox.
    pub path: PathBuf,
    /// The path as the launcher sees it. A source that goes through a symbolic link is refused.
    pub source: PathBuf,
    pub access: Access,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// Look a name up.
    Metadata,
    /// Look a name up, and list a folder.
    List,
    /// List, read and run.
    Read,
    /// Read, and connect to the sockets there.
    Connect,
    /// Create, change and delete.
    WriteOnly,
    /// Read, create, change and delete.
    Write,
    /// Write and connect: for trees that hold no socket of the host.
    Full,
}

impl Access {
    pub fn writes(self) -> bool {
        self >= Self::WriteOnly
    }

    pub fn reads(self) -> bool {
        self.lists() && self != Self::List
    }

    pub fn lists(self) -> bool {
        !matches!(self, Self::Metadata | Self::WriteOnly)
    }

    /// Whether this grants at least the listing, reading and writing that `other` does.
    pub fn covers(self, other: Self) -> bool {
        [Self::lists, Self::reads, Self::writes].iter().all(|gives| gives(self) || !gives(other))
    }
}

impl Sandbox {
    pub fn new(kind: SandboxKind, network: Network) -> Self {
        Self {
            kind,
            network,
            mounts: Vec::new(),
            hidden: BTreeSet::new(),
            snapshots: BTreeMap::new(),
            frozen: BTreeSet::new(),
            programs: None,
            dials: Vec::new(),
            listens: Vec::new(),
            folders: BTreeSet::new(),
            links: BTreeMap::new(),
            is_extensible: false,
            has_a_runtime: false,
            child: None,
            devices: BTreeSet::new(),
            proc: Access::Read,
            processes: Processes::Own,
            shares_memory: false,
            explains_calls: false,
            reports_displacements: false,
        }
    }

    /// A service's sandbox, with no mount yet.
    pub fn of_service(privileges: Privileges) -> Self {
        let network = match privileges.network {
            NetworkAccess::None | NetworkAccess::HandedSockets => Network::None,
            NetworkAccess::BoxLoopback => Network::Box(0),
            NetworkAccess::Host => Network::Host,
        };
        Self::new(SandboxKind::Service(privileges), network)
    }

    /// Whether it is a service that shares the box's pid namespace, and has its `/proc`.
    pub fn sees_processes(&self) -> bool {
        matches!(self.kind, SandboxKind::Service(Privileges { sees_processes: true, .. }))
    }

    /// Shows a canonical path of the host at the same path.
    pub fn expose(&mut self, path: &Path, access: Access) {
        self.expose_as(path, path, access);
    }

    pub fn expose_as(&mut self, source: &Path, path: &Path, access: Access) {
        self.mounts.push(Mount { path: path.into(), source: source.into(), access });
    }

    /// Shows whatever a path of the host leads to, and the links on the way. An absent one is
    /// skipped.
    pub fn expose_resolved(&mut self, path: &Path) {
        if let Ok(real) = path.canonicalize() {
            self.links.extend(links_along(path));
            self.expose(&real, Access::Read);
        }
    }

    /// Makes `/proc` writable, except for the host's root, who could change the kernel's settings there.
    pub fn open_proc(&mut self) {
        let own = rustix::process::geteuid().as_raw();
        if std::fs::metadata("/proc/sys").is_ok_and(|it| it.uid() != own) {
            self.proc = Access::Write;
        }
    }

    /// Whether a mount holds this path.
    pub fn shows(&self, path: &Path) -> bool {
        self.mounts.iter().any(|mount| path.starts_with(&mount.path))
    }
}

/// Each link that resolving an absolute path follows, with its target as written.
pub fn links_along(path: &Path) -> Vec<(PathBuf, PathBuf)> {
    let mut links = Vec::new();
    let mut reached = PathBuf::new();
    let mut rest = path.to_path_buf();
    loop {
        let mut components = rest.components();
        let Some(component) = components.next() else { return links };
        let mut after = components.as_path().to_path_buf();
        match component {
            Component::ParentDir => drop(reached.pop()),
            Component::CurDir => {}
            _ => reached.push(component),
        }
        if let Ok(target) = reached.read_link() {
            if links.len() == MAX_LINKS {
                return links;
            }
            after = target.join(after);
            links.push((reached.clone(), target));
            reached.pop();
        }
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_are_found_in_folders_and_in_targets() {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().canonicalize().unwrap();
        std::fs::create_dir_all(top.join("v1/bin")).unwrap();
        std::fs::write(top.join("v1/real"), "").unwrap();
        symlink("v1", top.join("current")).unwrap();
        symlink("../real", top.join("v1/bin/tool")).unwrap();
        assert_eq!(
            links_along(&top.join("current/bin/tool")),
            [(top.join("current"), "v1".into()), (top.join("v1/bin/tool"), "../real".into())]
        );
    }

    #[test]
    fn a_loop_of_links_ends() {
        let folder = tempfile::tempdir().unwrap();
        symlink("self", folder.path().join("self")).unwrap();
        assert_eq!(links_along(&folder.path().join("self")).len(), MAX_LINKS);
    }
}
