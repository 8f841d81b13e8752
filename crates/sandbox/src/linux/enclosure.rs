//! The namespaces that hold a whole box, and what its sandboxes share.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use bulkhead_proto::Channel;
use rustix::mount::{
    MountAttrFlags, MountFlags, MountPropagationFlags, mount, mount_bind, mount_change,
};
use rustix::process::{Signal, getegid, geteuid};

use super::{
    LandlockAbi, Listeners, Ports, ResourceLimits, Side, network, public_mount, root, sys,
};
use crate::{SandboxError, VIEW, VIEW_FOLDER, WORKLOADS_VIEW};

const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// Held by the first process of a box's namespaces, the only one with the right to mount.
#[derive(Debug)]
pub struct Enclosure {
    /// A tmpfs that only the box's mount namespace sees, so nothing in it outlives the box.
    runtime_dir: PathBuf,
    pub(super) landlock: LandlockAbi,
    /// The workloads' network namespaces.
    pub(super) networks: Vec<OwnedFd>,
    /// These bind the workloads, and no service.
    pub resource_limits: ResourceLimits,
    /// The parent sends a mount of `/etc` here, if it can make one.
    public_etc: Option<Channel>,
}

/// The mounted governed view. Dropping it lets the connection end with its last server.
#[derive(Debug)]
pub struct View {
    /// The supervisor never reads this copy. Each server reads its own, so that requests which a dead server had taken
    /// end with it.
    device: File,
}

impl Enclosure {
    pub(super) const NEW_ROOT: &str = "root";
    pub(super) const EMPTY_FILE: &str = "empty";

    /// Forks. The child is the first process of new namespaces, in a session of its own, with a
    /// tmpfs over the empty folder `runtime_dir` as its working directory.
    pub fn fork(runtime_dir: &Path, landlock: LandlockAbi) -> Result<Side<Self>, SandboxError> {
        let uid = geteuid().as_raw();
        let gid = getegid().as_raw();
        let namespaces = libc::CLONE_NEWUSER | libc::CLONE_NEWPID | libc::CLONE_NEWNS;
        let (outside, inside) = Channel::pair().map_err(SandboxError::Fork)?;
        if let Some(pid) = sys::fork_into(namespaces).map_err(SandboxError::UserNamespace)? {
            public_mount::offer(outside);
            return Ok(Side::Outside(pid));
        }
        let enclosure = Self::initialise(runtime_dir, landlock, uid, gid);
        Ok(Side::Inside(enclosure.map(|it| Self { public_etc: Some(inside), ..it })))
    }

    fn initialise(
        runtime_dir: &Path,
        landlock: LandlockAbi,
        uid: u32,
        gid: u32,
    ) -> Result<Self, SandboxError> {
        let enter = || -> io::Result<()> {
            rustix::process::setsid()?;
            // This process learns of its parent's death from a closed channel, which it could not see while stopped.
            rustix::process::set_parent_process_death_signal(Some(Signal::CONT))?;
            keep_identity(uid, gid)?;
            // A mount that the host makes later must not appear, writable, in a read-only grant.
            Ok(mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?)
        };
        enter().map_err(SandboxError::UserNamespace)?;

        let populate = || -> io::Result<()> {
            mount("tmpfs", runtime_dir, "tmpfs", INERT, c"mode=0700")?;
            std::env::set_current_dir(runtime_dir)?;
            for folder in [Self::NEW_ROOT, VIEW_FOLDER, VIEW, WORKLOADS_VIEW] {
                fs::create_dir(folder)?;
            }
            let empty = File::create(Self::EMPTY_FILE)?;
            Ok(rustix::fs::fchmod(empty, rustix::fs::Mode::empty())?)
        };
        populate().map_err(SandboxError::mount(runtime_dir))?;
        Ok(Self {
            runtime_dir: runtime_dir.into(),
            landlock,
            networks: Vec::new(),
            resource_limits: ResourceLimits::NONE,
            public_etc: None,
        })
    }

    /// Fails if Yama forbids tracing. Otherwise a box would start, and then refuse each command without saying why.
    pub fn check_tracing() -> Result<(), SandboxError> {
        let yama = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
        match yama.trim().parse() {
            Ok(scope @ 2..) => Err(SandboxError::Yama { scope }),
            _ => Ok(()),
        }
    }

    /// Checks FUSE early, so that a box is refused before anything of it is created.
    pub fn check_fuse() -> Result<(), SandboxError> {
        open_fuse().map(drop)
    }

    pub fn runtime_dir(&self) -> &Path {
        &self.runtime_dir
    }

    /// Where this process finds what the workloads of a network see as `/tmp`.
    pub fn tmp(&self, network: usize) -> PathBuf {
        crate::tmp_in(&self.runtime_dir, network)
    }

    /// The same for `/dev/shm`, in the workloads that share it.
    pub(super) fn shared_memory(&self, network: usize) -> PathBuf {
        self.runtime_dir.join(format!("shm{network}"))
    }

    /// Mounts a `/proc` that shows the box's processes under the pids that this process knows.
    pub fn mount_proc(&self, place: &Path) -> Result<(), SandboxError> {
        let mount = || {
            fs::create_dir(place)?;
            root::attach(&root::new_proc(MountAttrFlags::empty())?, &root::open_exact(place)?)
        };
        mount().map_err(SandboxError::Proc)
    }

    /// Mounts at `place` the host's `/etc` as a user sees it who owns nothing there. Returns false where that cannot be
    /// done.
    pub fn mount_public_etc(&mut self, place: &Path) -> io::Result<bool> {
        self.public_etc.take().map_or(Ok(false), |parent| public_mount::accept(&parent, place))
    }

    /// Makes the next network for workloads, and the `/tmp` and `/dev/shm` that go with it.
    pub fn open_network(&mut self, ports: &Ports<'_>) -> Result<Listeners, SandboxError> {
        for folder in [self.tmp(self.networks.len()), self.shared_memory(self.networks.len())] {
            fs::create_dir(&folder)
                .and_then(|()| Ok(mount("tmpfs", &folder, "tmpfs", INERT, c"mode=1777")?))
                .map_err(SandboxError::mount(&folder))?;
        }
        let (namespace, listeners) = network::open(ports).map_err(SandboxError::Network)?;
        self.networks.push(namespace);
        Ok(listeners)
    }

    /// Mounts the view. Calls on it wait until a server reads from [`View::serving_copy`].
    pub fn mount_view(&self) -> Result<View, SandboxError> {
        let device = open_fuse()?;
        let options = format!(
            "fd={},rootmode=40000,user_id={},group_id={}",
            device.as_raw_fd(),
            geteuid().as_raw(),
            getegid().as_raw()
        );
        let flags = nix::mount::MsFlags::MS_NOSUID | nix::mount::MsFlags::MS_NODEV;
        nix::mount::mount(Some("bulkhead"), VIEW, Some("fuse"), flags, Some(options.as_str()))
            .map_err(|errno| SandboxError::Fuse(errno.into()))?;
        mount_bind(VIEW, WORKLOADS_VIEW)
            .and_then(|()| mount_change(WORKLOADS_VIEW, MountPropagationFlags::SHARED))
            .map_err(|errno| SandboxError::Fuse(errno.into()))?;
        Ok(View { device })
    }
}

impl View {
    pub fn serving_copy(&self) -> Result<OwnedFd, SandboxError> {
        let copy = open_fuse()?;
        sys::clone_fuse(copy.as_fd(), self.device.as_fd()).map_err(SandboxError::Fuse)?;
        Ok(copy.into())
    }
}

/// In a new user namespace, makes this process the user that it was outside.
pub(super) fn keep_identity(uid: u32, gid: u32) -> io::Result<()> {
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
    fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))
}

fn open_fuse() -> Result<File, SandboxError> {
    File::options().read(true).write(true).open("/dev/fuse").map_err(SandboxError::Fuse)
}
