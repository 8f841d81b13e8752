//! The enclosure holds a whole box: either namespaces of its own, or only a runtime directory and the sandboxes.

use std::io;
use std::net::TcpListener;
use std::path::Path;

use bulkhead_proto::v1::InitSetup;
use rustix::process::Pid;

use crate::{Backend, Launch, Listeners, Ports, Sandbox, SandboxError, Side, in_place};

/// The supervisor holds this for the life of its box.
pub enum Enclosure {
    #[cfg(target_os = "linux")]
    Namespaces(Box<crate::linux::Enclosure>),
    InPlace(in_place::Enclosure),
}

impl Enclosure {
    /// Forks. The child is in a session of its own, with the empty folder `runtime_dir` as its working directory.
    pub fn fork(runtime_dir: &Path, backend: Backend) -> Result<Side<Self>, SandboxError> {
        Ok(match backend {
            #[cfg(target_os = "linux")]
            Backend::Namespaces(landlock) => crate::linux::Enclosure::fork(runtime_dir, landlock)?
                .map(|inside| Self::Namespaces(inside.into())),
            _ => in_place::Enclosure::fork(runtime_dir, backend)?.map(Self::InPlace),
        })
    }

    /// For a service that runs without a box. It confines itself with Landlock and seccomp, and keeps this
    /// process's working directory.
    #[cfg(target_os = "linux")]
    pub fn standalone(landlock: crate::LandlockAbi) -> Self {
        Self::InPlace(in_place::Enclosure::standalone(Backend::Landlock(landlock)))
    }

    /// Makes the next network for workloads, and the temporary folder that goes with it.
    pub fn open_network(&mut self, ports: &Ports<'_>) -> Result<Listeners, SandboxError> {
        match (self, ports) {
            #[cfg(target_os = "linux")]
            (Self::Namespaces(enclosure), ports) => enclosure.open_network(ports),
            (Self::InPlace(enclosure), _) => enclosure.open_network(),
        }
    }

    /// Mounts at `place` the host's `/etc` as a user sees it who owns nothing there. Returns false where that cannot be
    /// done.
    pub fn mount_public_etc(&mut self, place: &Path) -> io::Result<bool> {
        match (self, place) {
            #[cfg(target_os = "linux")]
            (Self::Namespaces(enclosure), place) => enclosure.mount_public_etc(place),
            (Self::InPlace(_), _) => Ok(false),
        }
    }

    /// Shows `source` at `path` in the running sandbox of `init`. `forked` runs first in the child that does it.
    pub fn mount_later(
        &self,
        init: Pid,
        source: &Path,
        path: &Path,
        forked: impl FnOnce(),
    ) -> io::Result<()> {
        match (self, (init, source, path, forked)) {
            #[cfg(target_os = "linux")]
            (Self::Namespaces(enclosure), (init, source, path, forked)) => {
                enclosure.mount_later(init, source, path, forked)
            }
            (Self::InPlace(_), _) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// Listens on this port of `localhost` in a network of the box.
    pub fn listen_later(&self, network: usize, port: u16) -> io::Result<Vec<TcpListener>> {
        match (self, (network, port)) {
            #[cfg(target_os = "linux")]
            (Self::Namespaces(enclosure), (network, port)) => enclosure.listen_later(network, port),
            (Self::InPlace(_), _) => Err(io::Error::other("this box has no network of its own")),
        }
    }

    /// Returns at once. In the child, `forked` runs first and `confined` just before the exec. If a
    /// step fails, `failed` runs and the child exits.
    pub fn spawn(
        &self,
        sandbox: &Sandbox,
        launch: &Launch<'_>,
        forked: impl FnOnce(),
        confined: impl FnOnce(InitSetup),
        failed: impl FnOnce(SandboxError),
    ) -> Result<Pid, SandboxError> {
        match self {
            #[cfg(target_os = "linux")]
            Self::Namespaces(enclosure) => {
                enclosure.spawn(sandbox, launch, forked, confined, failed)
            }
            Self::InPlace(enclosure) => enclosure.spawn(sandbox, launch, forked, confined, failed),
        }
    }
}
