//! The namespaces that hold a whole box, and what its sandboxes share.

use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use bulkhead_wire::Link;
use bulkhead_wire::proto::Started;
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::process::{Pid, Signal, WaitOptions, getegid, geteuid, waitpid};

use super::{LandlockAbi, sys};
use crate::SandboxError;

/// Held by the first process of a box's namespaces, the only one with the right to mount.
#[derive(Debug)]
pub struct Enclosure {
    /// A tmpfs that only the box's mount namespace sees, so nothing in it outlives the box.
    stage: PathBuf,
    pub(super) landlock: LandlockAbi,
    /// The workloads' network namespace.
    pub(super) network: Option<OwnedFd>,
}

/// The two returns of [`Enclosure::fork`].
pub enum Side {
    Outside(Pid),
    Inside(Result<Enclosure, SandboxError>),
}

/// The mounted governed view. Dropping it lets the connection end with its last server.
#[derive(Debug)]
pub struct View {
    /// Never read: requests that a dead server had taken must end with that server's own copy.
    device: File,
}

impl Enclosure {
    pub(super) const NEW_ROOT: &str = "root";
    pub(super) const EMPTY_FILE: &str = "empty";
    pub(super) const TMP: &str = "tmp";
    /// The name in the stage under which the view is mounted.
    pub const VIEW: &str = "view";

    /// Forks. The child is the first process of new namespaces, in a session of its own, with a
    /// tmpfs over the empty folder `stage` as its working directory.
    pub fn fork(stage: &Path, landlock: LandlockAbi) -> Result<Side, SandboxError> {
        let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
        let namespaces = libc::CLONE_NEWUSER | libc::CLONE_NEWPID | libc::CLONE_NEWNS;
        Ok(match sys::fork_into(namespaces).map_err(SandboxError::UserNamespace)? {
            Some(pid) => Side::Outside(pid),
            None => Side::Inside(Self::settle(stage, landlock, uid, gid)),
        })
    }

    fn settle(
        stage: &Path,
        landlock: LandlockAbi,
        uid: u32,
        gid: u32,
    ) -> Result<Self, SandboxError> {
        let enter = || -> io::Result<()> {
            rustix::process::setsid()?;
            // A closed link tells this process that its parent is gone. It must be awake to see it.
            rustix::process::set_parent_process_death_signal(Some(Signal::CONT))?;
            fs::write("/proc/self/setgroups", "deny")?;
            fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
            fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?;
            // A mount that the host makes later must not appear, writable, in a read-only grant.
            Ok(mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?)
        };
        enter().map_err(SandboxError::UserNamespace)?;

        let furnish = || -> io::Result<()> {
            let flags = MountFlags::NOSUID | MountFlags::NODEV;
            mount("tmpfs", stage, "tmpfs", flags, c"mode=0700")?;
            std::env::set_current_dir(stage)?;
            for folder in [Self::NEW_ROOT, Self::VIEW, Self::TMP] {
                fs::create_dir(folder)?;
            }
            mount("tmpfs", Self::TMP, "tmpfs", flags, c"mode=1777")?;
            let empty = File::create(Self::EMPTY_FILE)?;
            Ok(rustix::fs::fchmod(empty, rustix::fs::Mode::empty())?)
        };
        furnish().map_err(SandboxError::mount(stage))?;
        Ok(Self { stage: stage.into(), landlock, network: None })
    }

    pub fn stage(&self) -> &Path {
        &self.stage
    }

    /// Where this process finds what the workloads see as `/tmp`.
    pub fn tmp(&self) -> PathBuf {
        self.stage.join(Self::TMP)
    }

    /// Makes the workloads' network, which has only a loopback, and listens on two free ports of it.
    pub fn open_network(&mut self) -> Result<[TcpListener; 2], SandboxError> {
        // A child makes it, because this process could not return to the host's network, from
        // which the gateway is started.
        let open = || -> io::Result<[OwnedFd; 3]> {
            let (near, far) = Link::pair()?;
            let Some(child) = sys::fork_into(libc::CLONE_NEWNET)? else {
                if let Err(error) = send_network(&far) {
                    let _ = far
                        .send(&Started { refused: Some(error.to_string()), ..Started::default() });
                }
                sys::exit_now(0)
            };
            drop(far);
            let answer = near.receive_with::<Started>();
            waitpid(Some(child), WaitOptions::empty())?;
            let (started, descriptors) = answer.map_err(io::Error::other)?;
            descriptors
                .try_into()
                .map_err(|_| io::Error::other(started.refused.unwrap_or_default()))
        };
        let [namespace, listeners @ ..] = open().map_err(SandboxError::Network)?;
        self.network = Some(namespace);
        Ok(listeners.map(TcpListener::from))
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
        nix::mount::mount(
            Some("bulkhead"),
            Self::VIEW,
            Some("fuse"),
            flags,
            Some(options.as_str()),
        )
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

fn open_fuse() -> Result<File, SandboxError> {
    File::options().read(true).write(true).open("/dev/fuse").map_err(SandboxError::Fuse)
}

fn send_network(link: &Link) -> io::Result<()> {
    sys::raise_loopback(any_socket()?.as_fd())?;
    let listen = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
    let (first, second) = (listen()?, listen()?);
    let namespace = File::open("/proc/self/ns/net")?;
    link.send_with(&Started::default(), &[namespace.as_fd(), first.as_fd(), second.as_fd()])
        .map_err(io::Error::other)
}

fn any_socket() -> io::Result<OwnedFd> {
    use rustix::net::{AddressFamily, SocketType, socket};
    Ok(socket(AddressFamily::INET, SocketType::DGRAM, None)?)
}
