//! What enforces a box's sandboxes, and the types that every back end shares.

use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::process::Pid;

use crate::SandboxError;

/// The name in the runtime directory under which the view is mounted.
pub const VIEW: &str = "view/top";
/// The workloads get the view from this second mount of it, and with it each folder that is later mounted on top.
pub const WORKLOADS_VIEW: &str = "workloads-view";
/// It holds only the view. A sandbox can be given it without waiting for the view's server.
pub const VIEW_FOLDER: &str = "view";

/// What enforces a box's sandboxes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Backend {
    /// Linux namespaces, with Landlock and seccomp as further layers.
    Namespaces(LandlockAbi),
    /// Landlock and seccomp without namespaces. They stand in for Seatbelt, so that the rest of the macOS design can
    /// run on Linux.
    Landlock(LandlockAbi),
    Seatbelt,
}

/// The Landlock ABI that a box uses.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LandlockAbi(pub(crate) u32);

/// Which side of a fork this process is on: the parent outside the box, or the child inside it.
pub enum Side<E> {
    Outside(Pid),
    Inside(Result<E, SandboxError>),
}

/// The ports on which a new network listens.
pub struct Ports<'a> {
    /// 0 takes any free port.
    pub proxy: u16,
    pub receiver: u16,
    /// Capture every port, if the kernel can.
    pub use_nftables: bool,
    /// The ports that are captured without nftables.
    pub usual: &'a [u16],
}

pub struct Listeners {
    pub proxy: TcpListener,
    pub receiver: TcpListener,
    /// The DNS socket and the capture listeners exist only in a network namespace.
    pub dns: Option<OwnedFd>,
    pub capture: Vec<OwnedFd>,
    /// Why only the usual ports are captured.
    pub shortfall: Option<String>,
}

impl Backend {
    /// Whether the box has no namespaces. Files then keep their host paths, and the loopback and pids are the host's.
    pub fn is_in_place(self) -> bool {
        !matches!(self, Self::Namespaces(_))
    }

    pub fn landlock(self) -> Option<LandlockAbi> {
        match self {
            Self::Namespaces(landlock) | Self::Landlock(landlock) => Some(landlock),
            Self::Seatbelt => None,
        }
    }
}

impl LandlockAbi {
    /// The first ABI that can refuse a connection to a Unix socket by its path.
    pub(crate) const GUARDS_SOCKETS: u32 = 9;

    pub fn number(self) -> u32 {
        self.0
    }

    /// Whether a socket inside a grant is out of reach without being hidden.
    pub fn guards_sockets(self) -> bool {
        self.0 >= Self::GUARDS_SOCKETS
    }
}

impl<E> Side<E> {
    pub(crate) fn map<F>(self, wrap: impl FnOnce(E) -> F) -> Side<F> {
        match self {
            Self::Outside(pid) => Side::Outside(pid),
            Self::Inside(enclosure) => Side::Inside(enclosure.map(wrap)),
        }
    }
}

impl Listeners {
    pub fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let others = self.dns.iter().chain(&self.capture).map(AsFd::as_fd);
        [self.proxy.as_fd(), self.receiver.as_fd()].into_iter().chain(others)
    }
}

/// The temporary folder of a network's workloads.
pub fn tmp_in(runtime_dir: &Path, network: usize) -> PathBuf {
    runtime_dir.join(format!("tmp-{network}"))
}
