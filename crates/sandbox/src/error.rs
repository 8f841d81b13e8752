//! One error for each step of confinement. Those that the host causes name the feature, and leave
//! the fix to `bulkhead doctor`, which can look for the cause.

use std::io;
use std::path::PathBuf;

const ASK_THE_DOCTOR: &str =
    "\n  fix: run `bulkhead doctor`, which says what to change on this host";

#[derive(Debug, thiserror::Error)]
pub enum SandboxError {
    #[error("cannot drop privileges: {0}")]
    DropPrivileges(io::Error),
    #[error("cannot run {}: {source}", path.display())]
    Exec { path: PathBuf, source: io::Error },
    #[error("cannot start a process: {0}")]
    Fork(io::Error),
    #[error(
        "this host cannot confine a box: FUSE is not available (/dev/fuse: {0}){ASK_THE_DOCTOR}\n  \
         or: choose the portable engine with BULKHEAD_ENGINE=portable, or with `shell.engine` in the config. \
         Its rules on files and programs bind only its shell, and not the agent itself."
    )]
    Fuse(io::Error),
    #[cfg(target_os = "linux")]
    #[error("cannot apply the Landlock rules: {0}")]
    Landlock(#[from] landlock::RulesetError),
    #[error(
        "this host cannot confine a box: Landlock ABI {needed} (Linux 5.19) is needed, and the \
         kernel offers {}{ASK_THE_DOCTOR}",
        if *found == 0 { "none".into() } else { format!("ABI {found}") }
    )]
    LandlockMissing { found: u32, needed: u32 },
    #[error("cannot apply the box's limits: {0}")]
    Limit(io::Error),
    #[error("cannot listen on the loopback: {0}")]
    Listen(io::Error),
    #[error("cannot mount {}: {source}", path.display())]
    Mount { path: PathBuf, source: io::Error },
    #[error(
        "this host cannot confine a box: network namespaces are not available ({0}){ASK_THE_DOCTOR}"
    )]
    Network(io::Error),
    #[error(
        "cannot confine a service: a seccomp filter refuses the system call openat2\n  \
         fix: allow it; in a systemd unit, remove RestrictSUIDSGID"
    )]
    Openat2Refused,
    #[error("cannot enter the sandbox's root: {0}")]
    PivotRoot(io::Error),
    #[error("this host cannot confine a box: a new /proc cannot be mounted ({0}){ASK_THE_DOCTOR}")]
    Proc(io::Error),
    #[error("cannot apply the Seatbelt profile: {0}{ASK_THE_DOCTOR}")]
    Seatbelt(String),
    #[cfg(target_os = "linux")]
    #[error(
        "this host cannot confine a box: seccomp filters are not available ({0}){ASK_THE_DOCTOR}"
    )]
    Seccomp(#[from] seccompiler::Error),
    #[error("cannot prepare the box's temporary folder: {0}")]
    RuntimeDir(io::Error),
    #[error("{} cannot be named in a Seatbelt profile: {cause}", path.display())]
    UnrepresentablePath { path: PathBuf, cause: &'static str },
    #[error(
        "this host cannot confine a box: user namespaces are not available ({0}){ASK_THE_DOCTOR}"
    )]
    UserNamespace(io::Error),
    #[error(
        "this host cannot confine a box: commands cannot be traced (kernel.yama.ptrace_scope is \
         {scope}){ASK_THE_DOCTOR}"
    )]
    Yama { scope: u8 },
}

#[cfg(target_os = "linux")]
impl SandboxError {
    pub(crate) fn mount<E: Into<io::Error>>(path: impl Into<PathBuf>) -> impl FnOnce(E) -> Self {
        move |source| Self::Mount { path: path.into(), source: source.into() }
    }
}
