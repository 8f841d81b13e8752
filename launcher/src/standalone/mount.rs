//! A FUSE mount on the host, which lasts no longer than this process.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};

use bulkhead_proto::Channel;
use bulkhead_proto::v1::{Started, Stop};
use bulkhead_sandbox::linux::sys;
use nix::sys::signal::SigSet;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

use super::helper;
use crate::Result;

const PROGRAM: &str = "fusermount3";

/// The channel to a child that is not confined, since `fusermount3` gains privileges.
pub(super) struct Mount(Channel);

impl Mount {
    /// Also gives the FUSE device.
    pub fn at(point: &Path) -> Result<(Self, OwnedFd)> {
        let child = helper::fork(|parent| {
            let device = match detach().and_then(|()| mount(point)) {
                Ok(device) => device,
                Err(error) => return helper::report(&parent, Err(error)).unwrap_or_default(),
            };
            let sent = parent.send_with(&Started::default(), &[device.as_fd()]);
            // While anyone holds the device, callers wait for a service that has died.
            drop(device);
            drop(sent.and_then(|()| parent.receive::<Stop>()));
            // It fails if the operator has unmounted the folder already.
            drop(run(Command::new(PROGRAM).args(["-u", "-z", "--"]).arg(point)));
        })?;
        let (Started { refused, .. }, mut descriptors) = child.receive_with()?;
        let device = descriptors.pop().ok_or_else(|| refused.unwrap_or_default())?;
        Ok((Self(child), device))
    }
}

impl Drop for Mount {
    /// The channel closes once the folder is unmounted.
    fn drop(&mut self) {
        drop(self.0.send(&Stop::default()).and_then(|()| self.0.receive::<Started>()));
    }
}

/// Lets this process outlast a signal to the parent's group, and wait for a child of its own.
fn detach() -> Result<()> {
    rustix::process::setsid()?;
    sys::reset_signals(0);
    Ok(SigSet::all().thread_block()?)
}

fn mount(point: &Path) -> Result<OwnedFd> {
    let (near, far) = UnixStream::pair()?;
    let mut command = Command::new(PROGRAM);
    command.env("_FUSE_COMMFD", "0").stdin(OwnedFd::from(far));
    run(command.args(["-o", "nosuid,nodev,fsname=bulkhead", "--"]).arg(point)).map_err(|error| {
        format!(
            "cannot mount {}: {PROGRAM}: {error}\n  \
             fix: install the `fuse3` package, give /dev/fuse mode 0666, and name a folder of your own",
            point.display()
        )
    })?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
    recvmsg(&near, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)?;
    let device = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    Ok(device.ok_or("fusermount3 gave no device")?)
}

fn run(command: &mut Command) -> io::Result<()> {
    let output = command.stdout(Stdio::null()).stderr(Stdio::piped()).output()?;
    if output.status.success() {
        return Ok(());
    }
    Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim()))
}
