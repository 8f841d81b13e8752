//! All that the gateway is started with, kept so that one that has hung can be replaced.

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use bulkhead_sandbox::linux::Enclosure;
use bulkhead_sandbox::{Sandbox, Service};
use bulkhead_wire::Link;
use bulkhead_wire::proto::{EgressSetup, GatewayReplaced, ReplaceGateway, setup};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

use super::children::Children;
use crate::Result;

pub(super) struct Gateway {
    pub sandbox: Sandbox,
    pub setup: EgressSetup,
    pub proxy: TcpListener,
    pub receiver: TcpListener,
    pub notices: Link,
    pub files: Vec<OwnedFd>,
    /// On which the decider asks for a replacement.
    pub decider: Link,
}

/// The two links between the decider and the gateway: the decider's ends, then the gateway's.
pub(super) fn links() -> std::io::Result<[[Link; 2]; 2]> {
    let (connections, telemetry) = (Link::pair()?, Link::pair()?);
    Ok([[connections.0, telemetry.0], [connections.1, telemetry.1]])
}

/// Opens a target's file, which the gateway could not do from its sandbox.
pub(super) fn open_target(path: &Path) -> Result<OwnedFd> {
    let open = || -> std::io::Result<OwnedFd> {
        path.parent().map(fs::create_dir_all).transpose()?;
        let flags =
            OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(openat2(
            CWD,
            path,
            flags,
            Mode::RUSR | Mode::WUSR,
            ResolveFlags::NO_SYMLINKS,
        )?);
        if file.metadata()?.is_file() {
            Ok(file.into())
        } else {
            Err(std::io::Error::other("it is not a regular file"))
        }
    };
    Ok(open()
        .map_err(|error| format!("cannot write the telemetry file {}: {error}", path.display()))?)
}

impl Gateway {
    pub fn spawn(
        &self,
        enclosure: &Enclosure,
        children: &mut Children<'_>,
        [connections, telemetry]: [Link; 2],
    ) -> Result<()> {
        let fixed = [
            self.proxy.as_fd(),
            self.notices.as_fd(),
            connections.as_fd(),
            telemetry.as_fd(),
            self.receiver.as_fd(),
        ];
        let descriptors: Vec<_> =
            fixed.into_iter().chain(self.files.iter().map(AsFd::as_fd)).collect();
        children.spawn(
            enclosure,
            &self.sandbox,
            setup::Service::Egress(self.setup.clone()),
            &descriptors,
        )
    }

    /// Every connection ends with the old one. Clients that connect meanwhile wait for the new one.
    pub fn replace(
        &self,
        enclosure: &Enclosure,
        children: &mut Children<'_>,
        launcher: &Link,
    ) -> Result<()> {
        if self.decider.receive::<ReplaceGateway>().is_err() {
            return Err(children.lost(Service::Decider).into());
        }
        children.remove(Service::Egress)?;
        let [deciders, gateways] = links()?;
        self.decider.send_with(&GatewayReplaced {}, &deciders.each_ref().map(AsFd::as_fd))?;
        self.spawn(enclosure, children, gateways)?;
        children.started(Service::Egress, launcher).map(drop)
    }
}
