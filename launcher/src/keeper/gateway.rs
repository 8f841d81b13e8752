//! All that the gateway is started with, kept so that one that has hung can be replaced.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use bulkhead_config::Config;
use bulkhead_sandbox::linux::{Enclosure, Listeners};
use bulkhead_sandbox::{Sandbox, Service};
use bulkhead_wire::Link;
use bulkhead_wire::proto::{EgressSetup, GatewayReplaced, ReadSecret, ReplaceGateway, setup};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

use super::children::{Children, MESSAGE_TIME};
use crate::Result;

pub(super) struct Gateway {
    pub sandbox: Sandbox,
    pub setup: EgressSetup,
    pub networks: Vec<Listeners>,
    pub notices: Link,
    pub files: Vec<OwnedFd>,
    /// On which the decider asks for a replacement.
    pub decider: Link,
    /// On which the gateway asks for a secret that is kept in a file.
    pub secrets: Link,
}

/// The keeper's end, then the gateway's.
pub(super) fn secrets_link() -> std::io::Result<(Link, Link)> {
    let (near, far) = Link::pair()?;
    near.set_send_timeout(Some(MESSAGE_TIME))?;
    near.set_receive_timeout(Some(MESSAGE_TIME))?;
    Ok((near, far))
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
        secrets: Link,
    ) -> Result<()> {
        let links = [&self.notices, &connections, &telemetry, &secrets].map(AsFd::as_fd);
        let sockets = self.networks.iter().flat_map(Listeners::sockets);
        let descriptors: Vec<_> =
            links.into_iter().chain(sockets).chain(self.files.iter().map(AsFd::as_fd)).collect();
        children.spawn(
            enclosure,
            &self.sandbox,
            setup::Service::Egress(self.setup.clone()),
            &descriptors,
        )
    }

    pub fn serve_secret(&self, config: &Config, children: &mut Children<'_>) -> Result<()> {
        let asked = self.secrets.receive::<ReadSecret>();
        let answered =
            asked.and_then(|asked| self.secrets.send(&config.renewed_secret(&asked.route)));
        answered.map_err(|_| children.lost(Service::Egress).into())
    }

    /// Every connection ends with the old one. Clients that connect meanwhile wait for the new one.
    pub fn replace(
        &mut self,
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
        let secrets;
        (self.secrets, secrets) = secrets_link()?;
        self.spawn(enclosure, children, gateways, secrets)?;
        children.started(Service::Egress, launcher).map(drop)
    }
}
