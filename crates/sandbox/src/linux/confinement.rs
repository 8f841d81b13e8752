//! Lets a process confine itself with Landlock and seccomp, without any namespace.
//!
//! Without a mount namespace nothing can be masked. A folder that holds something hidden can be listed, and its other
//! entries are allowed one by one. So no name in that folder can be made or removed.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use ::landlock::{Access as _, AccessFs, Scope};
use rustix::process::{self, DumpableBehavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use super::landlock::{self, CHANGE_CONTENT, Layer, READ, Rights, rights_of};
use super::root::open_exact;
use super::seccomp::{self, Sockets};
use super::{LandlockAbi, layout, sys};
use crate::{Network, Sandbox, SandboxError, SandboxKind};

#[derive(Debug, Clone)]
pub struct Confinement {
    /// Each of its mounts is allowed at its source path. An absent one is skipped.
    pub sandbox: Sandbox,
}

impl From<Sandbox> for Confinement {
    fn from(sandbox: Sandbox) -> Self {
        Self { sandbox }
    }
}

impl Confinement {
    /// The process must have one thread. A second call adds a Landlock layer, which protects it from processes that
    /// have only the first.
    pub fn apply(&self, landlock: LandlockAbi) -> Result<(), SandboxError> {
        sys::clear_environment().map_err(SandboxError::DropPrivileges)?;
        let abi = landlock.abi();
        let Sandbox { dials, listens, .. } = &self.sandbox;
        let mut scopes = Scope::from_all(abi);
        if self.sandbox.child.is_some() {
            // The child is outside this layer. The system call filter refuses a signal to any other process.
            scopes.remove(Scope::Signal);
        }
        let mut layer = Layer::with_ports(abi, Rights::all(), scopes, dials, listens)?;
        for (path, rights) in self.rules() {
            self.allow(&mut layer, path, landlock::unless_it_runs_a_list(&self.sandbox, rights))?;
        }
        landlock::allow_programs(&mut layer, &self.sandbox)?;
        drop_privileges(&self.sandbox.kind).map_err(SandboxError::DropPrivileges)?;
        layer.apply()?;
        if let SandboxKind::Workload { .. } = self.sandbox.kind {
            let has_network = self.sandbox.network == Network::Host;
            seccomp::restrict_on_the_host(&Sockets {
                // Otherwise the workload could connect to the decider's socket, and to the desktop's.
                unix: landlock.guards_sockets(),
                tcp: has_network || !dials.is_empty(),
                listens: !listens.is_empty(),
                other_protocols: has_network,
            })?;
        }
        Ok(seccomp::restrict(&self.sandbox)?)
    }

    fn rules(&self) -> Vec<(&Path, Rights)> {
        let mounts = self.sandbox.mounts.iter();
        let mut rules: Vec<_> =
            mounts.map(|mount| (&*mount.source, rights_of(mount.access))).collect();
        if let SandboxKind::Workload { .. } = self.sandbox.kind {
            // Landlock keeps another process's memory, variables and descriptors closed.
            rules.push((Path::new("/proc"), READ));
            let harmless = layout::DEVICES.into_iter().filter(|path| *path != "/dev/tty");
            let devices =
                harmless.map(Path::new).chain(self.sandbox.devices.iter().map(|it| &**it));
            rules.extend(devices.map(|path| (path, CHANGE_CONTENT | AccessFs::ReadFile)));
        }
        rules
    }

    fn allow(&self, layer: &mut Layer, path: &Path, rights: Rights) -> Result<(), SandboxError> {
        let hidden = &self.sandbox.hidden;
        if hidden.contains(path) {
            return Ok(());
        }
        let target = match open_exact(path) {
            Ok(target) => target,
            Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => {
                return Err(SandboxError::Openat2Refused);
            }
            // A link gets no rule, and what cannot be opened now stays closed.
            Err(_) => return Ok(()),
        };
        let frozen = &self.sandbox.frozen;
        let rights = if frozen.contains(path) { rights & READ } else { rights };
        let writes = rights.intersects(CHANGE_CONTENT);
        let is_inside = |other: &PathBuf| other.starts_with(path);
        let holds_an_exception =
            hidden.iter().any(is_inside) || writes && frozen.iter().any(is_inside);
        if !holds_an_exception {
            return layer.allow(target.as_fd(), rights);
        }
        // A second layer is built from the same listing, so a tree that is only written needs it too.
        layer.allow(target.as_fd(), AccessFs::ReadDir.into())?;
        let mut entries = fs::read_dir(path).into_iter().flatten().flatten();
        entries.try_for_each(|entry| self.allow(layer, &entry.path(), rights))
    }
}

/// Keeps each descendant of this process from escaping a tracer that follows its parent.
pub fn keep_children_traced() -> Result<(), SandboxError> {
    Ok(seccomp::keep_children_traced()?)
}

fn drop_privileges(kind: &SandboxKind) -> io::Result<()> {
    // Other programs of the same user then cannot trace it, or read its memory or its variables.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    if let SandboxKind::Service(_) = kind {
        sys::raise_file_limit()?;
    }
    let none = CapabilitySet::empty();
    let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
    thread::set_capabilities(None, sets)?;
    // Not even uid 0 then gets a capability back at exec.
    Ok(thread::set_no_new_privs(true)?)
}
