//! The Linux system calls that a box without namespaces needs. `macos.rs` has the same functions.

use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use bulkhead_proto::v1::InitSetup;
use rustix::process::{self, WaitOptions};

use super::Confinement;
pub use super::JobRules;
use crate::{Access, Backend, Sandbox, SandboxError, SandboxKind};

pub(crate) fn confine(sandbox: &Sandbox, backend: Backend) -> Result<InitSetup, SandboxError> {
    let landlock = backend.landlock().ok_or(SandboxError::Seatbelt("this is not macOS".into()))?;
    let mut confinement = Confinement::from(sandbox.clone());
    if let SandboxKind::Workload { .. } = sandbox.kind {
        // Init opens a terminal for each job that needs one.
        for device in ["/dev/ptmx", "/dev/pts", "/dev/tty"] {
            confinement.sandbox.expose(device.as_ref(), Access::Write);
        }
    }
    confinement.apply(landlock)?;
    Ok(JobRules::that_allow_all(landlock))
}

/// The children that this process had before it had a box: it may have been exec'd by their parent.
static STRANGERS: OnceLock<Vec<i32>> = OnceLock::new();

pub(crate) fn adopt_orphans() -> io::Result<()> {
    STRANGERS.get_or_init(children);
    Ok(process::set_child_subreaper(Some(process::getpid()))?)
}

/// The box's remaining processes. This process is a subreaper, so each orphan of the box becomes its child.
pub(crate) fn survivors(_member: &Path, _stranger: &Path) -> Vec<i32> {
    let Some(strangers) = STRANGERS.get() else { return Vec::new() };
    while let Ok(Some(_)) = process::wait(WaitOptions::NOHANG) {}
    children().into_iter().filter(|pid| !strangers.contains(pid)).collect()
}

fn children() -> Vec<i32> {
    let children = std::fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
    children.split_whitespace().filter_map(|pid| pid.parse().ok()).collect()
}

/// The file behind a descriptor, if the sandbox must name it before its holder can `fstat` it.
pub fn path_of(_descriptor: BorrowedFd<'_>) -> Option<PathBuf> {
    None
}
