//! A box with no namespaces, as on macOS. Its stage is a private folder of the host, its networks are
//! ports of the host's loopback, and each sandbox is a process that has confined itself.
//!
//! No kernel ends its processes with it. So the keeper and the launcher each sweep, for the case that
//! the other was killed.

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

/// Two files in the stage. Each sandbox of the box can read the first and not the second, and no other can.
pub const MEMBER: &str = "member";
const STRANGER: &str = "stranger";
/// A process that forks without pause may stay ahead for this long.
const SWEEP_TIME: Duration = Duration::from_secs(5);

/// A folder that only this user can enter, with a path short enough for its sockets.
pub struct Stage(PathBuf);

pub struct Enclosure {
    stage: PathBuf,
    backend: Backend,
    networks: usize,
}

impl Stage {
    pub fn create() -> Result<Self, SandboxError> {
        let create = || {
            let name = format!("bulkhead-{}", text::random_hex::<8>()?);
            let path = Path::new("/tmp").canonicalize()?.join(name);
            DirBuilder::new().mode(0o700).create(&path)?;
            let stage = Self(path);
            [MEMBER, STRANGER].iter().try_for_each(|name| fs::write(stage.0.join(name), ""))?;
            os::adopt_orphans()?;
            Ok(stage)
        };
        create().map_err(SandboxError::Stage)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// For the stage of an earlier run. Once that is gone, any user could make a folder of its name.
    pub fn clear_abandoned(path: &Path) {
        let owner = rustix::process::geteuid().as_raw();
        if path.symlink_metadata().is_ok_and(|found| found.is_dir() && found.uid() == owner) {
            Self::clear(path);
        }
    }

    /// Kills whatever is left of the box, and removes its stage.
    pub fn clear(path: &Path) {
        let deadline = Instant::now() + SWEEP_TIME;
        loop {
            let left = os::survivors(&path.join(MEMBER), &path.join(STRANGER));
            if left.is_empty() || Instant::now() > deadline {
                break;
            }
            left.into_iter().for_each(|pid| drop(sys::kill(pid, libc::SIGKILL)));
            std::thread::sleep(Duration::from_millis(1));
        }
        if fs::remove_dir_all(path).is_err() {
            open_up(path);
            // Nothing more can be done for it.
            let _ = fs::remove_dir_all(path);
        }
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        Self::clear(&self.0);
    }
}

/// Go's module cache, for one, makes its folders read-only.
fn open_up(top: &Path) {
    let mut folders = vec![top.to_path_buf()];
    while let Some(folder) = folders.pop() {
        let _ = fs::set_permissions(&folder, fs::Permissions::from_mode(0o700));
        let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
        let inside = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders.extend(inside.map(|entry| entry.path()));
    }
}

impl Enclosure {
    pub(crate) fn fork(stage: &Path, backend: Backend) -> Result<Side<Self>, SandboxError> {
        if let Some(pid) = sys::fork().map_err(SandboxError::Fork)? {
            return Ok(Side::Outside(pid));
        }
        let settle = || -> io::Result<Self> {
            rustix::process::setsid()?;
            os::adopt_orphans()?;
            std::env::set_current_dir(stage)?;
            Ok(Self { stage: stage.into(), backend, networks: 0 })
        };
        Ok(Side::Inside(settle().map_err(SandboxError::Stage)))
    }

    pub(crate) fn open_network(&mut self) -> Result<Listeners, SandboxError> {
        fs::create_dir(tmp_in(&self.stage, self.networks)).map_err(SandboxError::Stage)?;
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
                launch::detach(&sandbox.occupant).and_then(|()| std::env::set_current_dir("/"));
            leave.map_err(SandboxError::DropPrivileges)?;
            os::confine(sandbox, self.backend)
        };
        launch.exec_if(confine().map(confined), failed)
    }
}
