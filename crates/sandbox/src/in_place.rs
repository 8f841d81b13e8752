//! A box with no namespaces, as on macOS. Its runtime directory is a private folder of the host, its networks are ports
//! of the host's loopback, and each sandbox is a process that has confined itself.
//!
//! The kernel does not end such a box's processes when the box ends. So the supervisor and the launcher each kill what
//! is left, in case the other was killed.

use std::fs::{self, DirBuilder};
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bulkhead_proto::text;
use bulkhead_proto::v1::InitSetup;
use rustix::process::Pid;

use crate::{Backend, Launch, Listeners, Sandbox, SandboxError, Side, launch, os, sys, tmp_in};

/// Two marker files in the runtime directory, by which the box's processes are recognised. Only a sandbox of this box
/// can read `MEMBER` and yet not read `STRANGER`.
pub const MEMBER: &str = "member";
const STRANGER: &str = "stranger";
/// How long the sweep goes on, since a process that forks without pause may outrun it.
const SWEEP_TIMEOUT: Duration = Duration::from_secs(5);

/// A folder that only this user can enter, with a path short enough for its sockets.
pub struct RuntimeDir(PathBuf);

pub struct Enclosure {
    runtime_dir: PathBuf,
    backend: Backend,
    networks: usize,
    /// The folder in which each sandbox's program starts.
    cwd: &'static str,
}

impl RuntimeDir {
    pub fn create() -> Result<Self, SandboxError> {
        let create = || {
            let name = format!("bulkhead-{}", text::random_hex::<8>()?);
            let path = Path::new("/tmp").canonicalize()?.join(name);
            DirBuilder::new().mode(0o700).create(&path)?;
            let runtime_dir = Self(path);
            [MEMBER, STRANGER]
                .iter()
                .try_for_each(|name| fs::write(runtime_dir.0.join(name), ""))?;
            os::adopt_orphans()?;
            Ok(runtime_dir)
        };
        create().map_err(SandboxError::RuntimeDir)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Clears the runtime directory of an earlier run. The owner is checked, because once that directory is gone any
    /// user could make one of the same name.
    pub fn clear_abandoned(path: &Path) {
        let owner = rustix::process::geteuid().as_raw();
        if path.symlink_metadata().is_ok_and(|found| found.is_dir() && found.uid() == owner) {
            Self::clear(path);
        }
    }

    /// Kills whatever is left of the box, and removes its runtime directory.
    pub fn clear(path: &Path) {
        let deadline = Instant::now() + SWEEP_TIMEOUT;
        loop {
            let left = os::survivors(&path.join(MEMBER), &path.join(STRANGER));
            if left.is_empty() || Instant::now() > deadline {
                break;
            }
            left.into_iter().for_each(|pid| drop(sys::kill(pid, libc::SIGKILL)));
            std::thread::sleep(Duration::from_millis(1));
        }
        if fs::remove_dir_all(path).is_err() {
            make_writable(path);
            // If this fails too, the folder stays behind.
            let _ = fs::remove_dir_all(path);
        }
    }
}

impl Drop for RuntimeDir {
    fn drop(&mut self) {
        Self::clear(&self.0);
    }
}

/// Makes every folder of a tree writable, so that it can be removed. Go's module cache, for one, is read-only.
fn make_writable(top: &Path) {
    let mut folders = vec![top.to_path_buf()];
    while let Some(folder) = folders.pop() {
        let _ = fs::set_permissions(&folder, fs::Permissions::from_mode(0o700));
        let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
        let inside = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders.extend(inside.map(|entry| entry.path()));
    }
}

impl Enclosure {
    pub(crate) fn fork(runtime_dir: &Path, backend: Backend) -> Result<Side<Self>, SandboxError> {
        if let Some(pid) = sys::fork().map_err(SandboxError::Fork)? {
            return Ok(Side::Outside(pid));
        }
        let initialise = || -> io::Result<Self> {
            rustix::process::setsid()?;
            os::adopt_orphans()?;
            std::env::set_current_dir(runtime_dir)?;
            Ok(Self { runtime_dir: runtime_dir.into(), backend, networks: 0, cwd: "/" })
        };
        Ok(Side::Inside(initialise().map_err(SandboxError::RuntimeDir)))
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn standalone(backend: Backend) -> Self {
        Self { runtime_dir: ".".into(), backend, networks: 0, cwd: "." }
    }

    pub(crate) fn open_network(&mut self) -> Result<Listeners, SandboxError> {
        fs::create_dir(tmp_in(&self.runtime_dir, self.networks))
            .map_err(SandboxError::RuntimeDir)?;
        self.networks += 1;
        let listen = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map_err(SandboxError::Listen);
        Ok(Listeners {
            proxy: listen()?,
            receiver: listen()?,
            dns: None,
            capture: Vec::new(),
            shortfall: None,
        })
    }

    pub(crate) fn spawn(
        &self,
        sandbox: &Sandbox,
        launch: &Launch<'_>,
        forked: impl FnOnce(),
        confined: impl FnOnce(InitSetup),
        failed: impl FnOnce(SandboxError),
    ) -> Result<Pid, SandboxError> {
        if let Some(child) = sys::fork().map_err(SandboxError::Fork)? {
            return Ok(child);
        }
        forked();
        let confine = || {
            let leave =
                launch::detach(&sandbox.kind).and_then(|()| std::env::set_current_dir(self.cwd));
            leave.map_err(SandboxError::DropPrivileges)?;
            os::confine(sandbox, self.backend)
        };
        launch.exec_if(confine().map(confined).map(|()| None::<std::os::fd::OwnedFd>), failed)
    }
}
