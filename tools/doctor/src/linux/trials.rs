//! What happened when each thing that a box needs was tried.

use std::fs::File;
use std::path::Path;

use bulkhead_sandbox::SandboxError;
use bulkhead_sandbox::linux::LandlockAbi;
use bulkhead_sandbox::linux::trial::{self, Namespace, Outcome};

use super::facts::Facts;
use super::trial_box;
use bulkhead_launcher::try_cgroup;

/// Each trial needs those before it to have worked.
pub(super) const NAMESPACES: [Namespace; 5] =
    [Namespace::User, Namespace::Pid, Namespace::Mount, Namespace::Ipc, Namespace::Network];

pub(super) enum Landlock {
    Works(u32),
    /// The ABI on offer, or 0.
    TooOld(u32),
    Fails(std::io::Error),
}

/// `None` stands for a trial that was left out, because it needs a namespace that cannot be had.
pub(super) struct Trials {
    /// The first namespace that cannot be created.
    pub namespaces: std::result::Result<(), (Namespace, std::io::Error)>,
    pub proc: Option<Outcome>,
    pub landlock: Landlock,
    pub seccomp: Outcome,
    pub ptrace: Outcome,
    pub fuse_device: Outcome,
    pub fuse_mount: Option<Outcome>,
    pub nftables: Option<Outcome>,
    /// The controllers that are not delegated, or why none is.
    pub cgroup: std::result::Result<Vec<&'static str>, String>,
    /// The error is what the trial printed.
    pub whole_box: std::result::Result<(), String>,
}

impl Trials {
    /// `runtime_dir` is an empty folder.
    pub fn run(facts: &Facts, runtime_dir: &Path) -> Self {
        let namespaces = NAMESPACES.into_iter().try_for_each(|kind| {
            trial::namespace(kind, runtime_dir).map_err(|error| (kind, error))
        });
        let encloses = matches!(namespaces, Ok(()) | Err((Namespace::Ipc | Namespace::Network, _)));
        Self {
            proc: encloses.then(|| trial::proc(runtime_dir)),
            landlock: landlock(facts.landlock_cap),
            seccomp: trial::seccomp(),
            ptrace: trial::ptrace(),
            fuse_device: File::options().read(true).write(true).open("/dev/fuse").map(drop),
            fuse_mount: encloses.then(|| trial::fuse(runtime_dir)),
            nftables: namespaces.is_ok().then(|| trial::nftables(runtime_dir)),
            cgroup: try_cgroup(),
            whole_box: trial_box::run(runtime_dir),
            namespaces,
        }
    }
}

/// The sysctl that says how many of them a user may have.
pub(super) fn limit_on(kind: Namespace) -> &'static str {
    match kind {
        Namespace::User => "user.max_user_namespaces",
        Namespace::Mount => "user.max_mnt_namespaces",
        Namespace::Pid => "user.max_pid_namespaces",
        Namespace::Ipc => "user.max_ipc_namespaces",
        Namespace::Network => "user.max_net_namespaces",
    }
}

fn landlock(cap: Option<u32>) -> Landlock {
    match LandlockAbi::detect(cap) {
        Ok(abi) => {
            trial::landlock(abi).map_or_else(Landlock::Fails, |()| Landlock::Works(abi.number()))
        }
        Err(SandboxError::LandlockMissing { found, .. }) => Landlock::TooOld(found),
        Err(other) => Landlock::Fails(std::io::Error::other(other)),
    }
}
