//! Landlock rules: a second wall behind the mounts, and what keeps a job out of its init.
//!
//! A workload has two layers. Its init gets every right but those over a file's content. Each job
//! then adds those, so that it can also be given the files behind the descriptors it inherits, which
//! `/dev/stdout` opens again. A process cannot trace, or read the memory of, one outside its layers.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use bulkhead_wire::proto::{InitSetup, init_setup};
use bulkhead_wire::text;
use landlock::{
    ABI, Access as _, AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, NetPort, PathBeneath,
    Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr, Scope, make_bitflags,
};
use rustix::fs::{FileType, OFlags, fcntl_getfl, fstat};

use super::layout::{Layout, Step};
use super::root::{is_folder, open_exact};
use super::sys;
use crate::{Access, Network, Occupant, Sandbox, SandboxError};

/// The first ABI that lets a file be moved between folders.
const OLDEST: u32 = 2;
/// The first ABI that can refuse a connection to a Unix socket by its path, and the newest in use.
const NEWEST: u32 = 9;

pub(super) type Rights = BitFlags<AccessFs>;
pub(super) const READ: Rights = make_bitflags!(AccessFs::{ReadFile | ReadDir | Execute});
pub(super) const CHANGE_CONTENT: Rights =
    make_bitflags!(AccessFs::{WriteFile | Truncate | IoctlDev});
pub(super) const CHANGE_NAMES: Rights = make_bitflags!(AccessFs::{
    RemoveDir | RemoveFile | MakeDir | MakeReg | MakeSock | MakeFifo | MakeSym | Refer
});

/// The Landlock ABI that a box uses.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LandlockAbi(u32);

impl LandlockAbi {
    pub(super) const OLDEST: Self = Self(OLDEST);

    /// The kernel's ABI, or `cap` if that is lower.
    pub fn detect(cap: Option<u32>) -> Result<Self, SandboxError> {
        match sys::landlock_abi().min(cap.unwrap_or(NEWEST)).min(NEWEST) {
            found if found < OLDEST => Err(SandboxError::LandlockMissing { found, needed: OLDEST }),
            found => Ok(Self(found)),
        }
    }

    pub fn number(self) -> u32 {
        self.0
    }

    /// Whether a socket inside a grant is out of reach without being hidden.
    pub fn guards_sockets(self) -> bool {
        self.0 >= NEWEST
    }

    /// Whether TCP can be held to one port.
    pub fn guards_ports(self) -> bool {
        self.0 >= 4
    }

    pub(super) fn abi(self) -> ABI {
        ABI::from(self.0 as i32)
    }
}

/// One layer in the making.
pub(super) struct Layer {
    ruleset: RulesetCreated,
    handled: Rights,
    abi: ABI,
}

impl Layer {
    pub(super) fn new(
        abi: ABI,
        handled: Rights,
        scopes: BitFlags<Scope>,
    ) -> Result<Self, SandboxError> {
        Self::with_port(abi, handled, scopes, None)
    }

    /// With a port, TCP can be connected to that port alone, and not bound.
    pub(super) fn with_port(
        abi: ABI,
        handled: Rights,
        scopes: BitFlags<Scope>,
        port: Option<u16>,
    ) -> Result<Self, SandboxError> {
        let handled = handled & AccessFs::from_all(abi);
        let mut ruleset = Ruleset::default()
            .set_compatibility(CompatLevel::HardRequirement)
            .handle_access(handled)?;
        if !scopes.is_empty() {
            ruleset = ruleset.scope(scopes)?;
        }
        let ruleset = match port {
            Some(port) => (ruleset.handle_access(AccessNet::BindTcp | AccessNet::ConnectTcp)?)
                .create()?
                .add_rule(NetPort::new(port, AccessNet::ConnectTcp))?,
            None => ruleset.create()?,
        };
        Ok(Self { ruleset, handled, abi })
    }

    pub(super) fn allow(
        &mut self,
        target: BorrowedFd<'_>,
        rights: Rights,
    ) -> Result<(), SandboxError> {
        let mut rights = rights & self.handled;
        if !is_folder(target).unwrap_or(false) {
            rights &= AccessFs::from_file(self.abi);
        }
        if !rights.is_empty() {
            (&mut self.ruleset).add_rule(PathBeneath::new(target, rights))?;
        }
        Ok(())
    }

    pub(super) fn apply(self) -> Result<(), SandboxError> {
        self.ruleset.restrict_self()?;
        Ok(())
    }
}

/// Restricts this process, which has entered the sandbox's root. For a workload, returns what its
/// init needs for [`JobRules`].
pub(super) fn restrict(
    sandbox: &Sandbox,
    layout: &Layout,
    landlock: LandlockAbi,
) -> Result<InitSetup, SandboxError> {
    let abi = landlock.abi();
    let (handled, scopes) = match sandbox.occupant {
        Occupant::Workload { .. } => {
            // Workloads that share a network share its abstract sockets. The host's are not for them.
            let scopes = if sandbox.network == Network::Host {
                BitFlags::all()
            } else {
                Scope::Signal.into()
            };
            (!(CHANGE_CONTENT | AccessFs::ReadFile), scopes)
        }
        Occupant::Service(_) => (Rights::all(), BitFlags::all()),
    };
    let mut layer = Layer::new(abi, handled, scopes & Scope::from_all(abi))?;
    let mut setup = InitSetup { landlock_abi: landlock.0, ..InitSetup::default() };
    let listable = (PathBuf::from("/"), AccessFs::ReadDir.into());
    let rules = layout.iter().filter_map(|(path, step)| Some((path.clone(), rights(step)?)));
    for (path, mut rights) in rules.chain([listable]) {
        // A rule covers the mounts below it too, such as a grant under /tmp. Without this right, the
        // sandbox still reaches the sockets that it made itself.
        if layout.iter().any(|(below, step)| below.starts_with(&path) && shows_the_host(step)) {
            rights.remove(AccessFs::ResolveUnix);
        }
        layer.allow(open(&path)?.as_fd(), rights)?;
        let (read, write) =
            (rights.contains(AccessFs::ReadFile), rights.contains(AccessFs::WriteFile));
        setup.rules.push(init_setup::Rule { path: text::bytes(path), read, write });
    }
    layer.apply()?;
    Ok(setup)
}

fn rights(step: &Step) -> Option<Rights> {
    let write = READ | CHANGE_CONTENT | CHANGE_NAMES;
    Some(match step {
        Step::Bind { access: Access::Read, .. } | Step::Proc => READ,
        Step::Bind { access: Access::Connect, .. } => READ | AccessFs::ResolveUnix,
        Step::Bind { access: Access::Write, .. } | Step::SharedMemory => write,
        Step::Bind { access: Access::Full, .. } => write | AccessFs::ResolveUnix,
        Step::Device | Step::Terminals => CHANGE_CONTENT | AccessFs::ReadFile,
        Step::Cover | Step::Folder | Step::Link(_) => return None,
    })
}

fn shows_the_host(step: &Step) -> bool {
    matches!(step, Step::Bind { access: Access::Read | Access::Write, .. })
}

fn open(path: &Path) -> Result<OwnedFd, SandboxError> {
    open_exact(path).map_err(SandboxError::mount(path))
}

/// The layer that each job of a workload adds to itself.
#[derive(Debug)]
pub struct JobRules {
    landlock: LandlockAbi,
    rules: Vec<(OwnedFd, Rights)>,
}

impl JobRules {
    /// For jobs that may use every file. Their layer still keeps them from tracing what is outside it.
    pub fn that_allow_all(landlock: LandlockAbi) -> InitSetup {
        let all = init_setup::Rule { path: b"/".into(), read: true, write: true };
        InitSetup { rules: vec![all], landlock_abi: landlock.0, ..InitSetup::default() }
    }

    pub fn open(setup: &InitSetup) -> Result<Self, SandboxError> {
        let mut rules = Vec::new();
        for rule in &setup.rules {
            rules.push((open(text::path(&rule.path))?, content_rights(rule.read, rule.write)));
        }
        Ok(Self { landlock: LandlockAbi(setup.landlock_abi), rules })
    }

    /// Restricts this process. It may open each inherited file again, as that was opened.
    pub fn apply<'a>(
        &self,
        inherited: impl Iterator<Item = BorrowedFd<'a>>,
    ) -> Result<(), SandboxError> {
        // Every layer forbids moves between folders unless it handles them and allows them.
        let handled = CHANGE_CONTENT | AccessFs::ReadFile | AccessFs::Refer;
        let mut layer = Layer::new(self.landlock.abi(), handled, BitFlags::empty())?;
        for (target, rights) in &self.rules {
            layer.allow(target.as_fd(), *rights)?;
        }
        for descriptor in inherited {
            if let Some(rights) = rights_as_opened(descriptor) {
                // A file with no path, such as a memfd, takes no rule and needs none.
                let _ = layer.allow(descriptor, rights);
            }
        }
        layer.apply()
    }
}

fn content_rights(read: bool, write: bool) -> Rights {
    let mut rights = Rights::empty();
    rights.set(AccessFs::ReadFile, read);
    rights.set(CHANGE_CONTENT | AccessFs::Refer, write);
    rights
}

fn rights_as_opened(descriptor: BorrowedFd<'_>) -> Option<Rights> {
    let flags = fcntl_getfl(descriptor).ok()?;
    let kind = FileType::from_raw_mode(fstat(descriptor).ok()?.st_mode);
    let is_file =
        matches!(kind, FileType::RegularFile | FileType::CharacterDevice | FileType::Fifo);
    let mode = flags & OFlags::RWMODE;
    let read = mode == OFlags::RDONLY || mode == OFlags::RDWR;
    let write = mode == OFlags::WRONLY || mode == OFlags::RDWR;
    (is_file && !flags.contains(OFlags::PATH)).then(|| content_rights(read, write))
}
