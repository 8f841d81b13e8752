//! Landlock rules. They are a second layer behind the mounts, and they protect a sandbox's init from its jobs.
//!
//! A workload has two layers. Its init's layer restricts everything but access to a file's content. Each job adds a
//! layer for that, so that it can also be given the files behind the descriptors it inherits, which `/dev/stdout` opens
//! again. A process cannot trace, or read the memory of, one outside its layers.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use bulkhead_proto::text;
use bulkhead_proto::v1::{InitSetup, init_setup};
use landlock::{
    ABI, Access as _, AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, NetPort, PathBeneath,
    Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr, Scope, make_bitflags,
};
use rustix::fs::{FileType, OFlags, fcntl_getfl, fstat};

use super::layout::{Entry, Layout};
use super::root::{is_folder, open_exact};
use super::sys;
use crate::{Access, LandlockAbi, Network, Processes, Sandbox, SandboxError, SandboxKind};

/// The first ABI that lets a file be moved between folders.
const OLDEST: u32 = 2;
const NEWEST: u32 = LandlockAbi::GUARDS_SOCKETS;

pub(super) type Rights = BitFlags<AccessFs>;
pub(super) const READ: Rights = make_bitflags!(AccessFs::{ReadFile | ReadDir | Execute});
pub(super) const CHANGE_CONTENT: Rights =
    make_bitflags!(AccessFs::{WriteFile | Truncate | IoctlDev});
pub(super) const CHANGE_NAMES: Rights = make_bitflags!(AccessFs::{
    RemoveDir | RemoveFile | MakeDir | MakeReg | MakeSock | MakeFifo | MakeSym | Refer
});

impl LandlockAbi {
    pub(super) const OLDEST: Self = Self(OLDEST);

    /// The kernel's ABI, or `cap` if that is lower.
    pub fn detect(cap: Option<u32>) -> Result<Self, SandboxError> {
        match sys::landlock_abi().min(cap.unwrap_or(NEWEST)).min(NEWEST) {
            found if found < OLDEST => Err(SandboxError::LandlockMissing { found, needed: OLDEST }),
            found => Ok(Self(found)),
        }
    }

    /// Whether TCP can be held to one port.
    pub fn guards_ports(self) -> bool {
        self.0 >= 4
    }

    pub(super) fn abi(self) -> ABI {
        ABI::from(self.0 as i32)
    }
}

/// A Landlock ruleset that has not been applied yet.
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
        Self::with_ports(abi, handled, scopes, &[], &[])
    }

    /// If it `dials` any port, TCP is held to those and to the ones that it `listens` on.
    pub(super) fn with_ports(
        abi: ABI,
        handled: Rights,
        scopes: BitFlags<Scope>,
        dials: &[u16],
        listens: &[u16],
    ) -> Result<Self, SandboxError> {
        let handled = handled & AccessFs::from_all(abi);
        let mut ruleset = Ruleset::default()
            .set_compatibility(CompatLevel::HardRequirement)
            .handle_access(handled)?;
        if !scopes.is_empty() {
            ruleset = ruleset.scope(scopes)?;
        }
        if dials.is_empty() {
            return Ok(Self { ruleset: ruleset.create()?, handled, abi });
        }
        let both = AccessNet::BindTcp | AccessNet::ConnectTcp;
        let mut ruleset = ruleset.handle_access(both)?.create()?;
        let dials = dials.iter().map(|port| NetPort::new(*port, AccessNet::ConnectTcp));
        for rule in dials.chain(listens.iter().map(|port| NetPort::new(*port, both))) {
            ruleset = ruleset.add_rule(rule)?;
        }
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
    let (handled, scopes) = match sandbox.kind {
        SandboxKind::Workload { .. } => {
            // Workloads that share a network share its abstract sockets. The host's are not for them.
            let scopes = if sandbox.network == Network::Host {
                BitFlags::all()
            } else if sandbox.processes == Processes::Own {
                Scope::Signal.into()
            } else {
                // The pid namespace alone keeps their signals from the rest of the box.
                BitFlags::empty()
            };
            (!(CHANGE_CONTENT | AccessFs::ReadFile), scopes)
        }
        SandboxKind::Service(_) => (Rights::all(), BitFlags::all()),
    };
    let mut layer = Layer::new(abi, handled, scopes & Scope::from_all(abi))?;
    let mut setup = InitSetup { landlock_abi: landlock.0, ..InitSetup::default() };
    let keeps_names = sandbox.mounts.iter().any(|mount| !mount.access.lists());
    let listable = (!keeps_names).then(|| (PathBuf::from("/"), AccessFs::ReadDir.into()));
    let rules = layout.iter().filter_map(|(path, entry)| Some((path.clone(), rights(entry)?)));
    // A ruleset cannot grow, so it must already cover whatever is mounted later. Only the mounts then keep a folder
    // read-only.
    let later = sandbox.is_extensible.then(|| (PathBuf::from("/"), rights_of(Access::Write)));
    for (path, mut rights) in rules.chain(listable).chain(later) {
        // A rule covers the mounts below it too, such as a grant under /tmp. Without this right, the
        // sandbox still reaches the sockets that it made itself.
        if layout.iter().any(|(below, entry)| below.starts_with(&path) && shows_the_host(entry)) {
            rights.remove(AccessFs::ResolveUnix);
        }
        layer.allow(open(&path)?.as_fd(), unless_it_runs_a_list(sandbox, rights))?;
        let read = rights.contains(AccessFs::ReadFile);
        let write = rights.contains(AccessFs::WriteFile);
        setup.rules.push(init_setup::Rule { path: text::bytes(path), read, write });
    }
    allow_programs(&mut layer, sandbox)?;
    layer.apply()?;
    Ok(setup)
}

pub(super) fn unless_it_runs_a_list(sandbox: &Sandbox, rights: Rights) -> Rights {
    if sandbox.programs.is_some() { rights & !AccessFs::Execute } else { rights }
}

pub(super) fn allow_programs(layer: &mut Layer, sandbox: &Sandbox) -> Result<(), SandboxError> {
    // The kernel runs one for each program that is not static.
    const LOADERS: [&str; 2] = if cfg!(target_arch = "aarch64") {
        ["/lib/ld-linux-aarch64.so.1", "/lib/ld-musl-aarch64.so.1"]
    } else {
        ["/lib64/ld-linux-x86-64.so.2", "/lib/ld-musl-x86_64.so.1"]
    };
    let Some(programs) = &sandbox.programs else { return Ok(()) };
    let loaders = LOADERS.iter().filter_map(|loader| Path::new(loader).canonicalize().ok());
    let mut present =
        programs.iter().cloned().chain(loaders).filter_map(|path| open_exact(&path).ok());
    present.try_for_each(|program| layer.allow(program.as_fd(), AccessFs::Execute.into()))
}

pub(super) fn rights_of(access: Access) -> Rights {
    let change = CHANGE_CONTENT | CHANGE_NAMES;
    match access {
        Access::Metadata => Rights::empty(),
        Access::List => AccessFs::ReadDir.into(),
        Access::Read => READ,
        Access::Connect => READ | AccessFs::ResolveUnix,
        Access::WriteOnly => change,
        Access::Write => READ | change,
        Access::Full => READ | change | AccessFs::ResolveUnix,
    }
}

fn rights(entry: &Entry) -> Option<Rights> {
    Some(match entry {
        Entry::Bind { access, .. } => rights_of(*access),
        Entry::Proc(access) => rights_of(*access),
        Entry::SharedMemory(_) => rights_of(Access::Write),
        Entry::Device | Entry::Terminals => CHANGE_CONTENT | AccessFs::ReadFile,
        Entry::Mask | Entry::Folder | Entry::Link(_) => return None,
    })
}

fn shows_the_host(entry: &Entry) -> bool {
    matches!(entry, Entry::Bind { access, .. } if !matches!(access, Access::Connect | Access::Full))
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
    /// The set-up for jobs that may use every file. Their layer still keeps them from tracing what is outside it.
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
