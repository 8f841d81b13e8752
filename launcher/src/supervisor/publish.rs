//! `[network] publish`: ports of the host's loopback that lead into the box.

use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::OwnedFd;

use bulkhead_config::PublishedPort;
use bulkhead_proto::v1::PublishSetup;

use crate::Result;
use crate::context::LaunchContext;

/// Whether published ports need the relay service. A box that shares the host's loopback listens there itself.
pub(super) fn needs_a_relay(context: &LaunchContext<'_>) -> Result<bool> {
    let published = &context.config.network.published;
    let is_in_place = context.host.backend.is_in_place();
    match published.iter().find(|port| is_in_place && port.host != port.inside) {
        Some(PublishedPort { host, inside }) => Err(format!(
            "`[network] publish` cannot lead port {host} to {inside}, since this box shares the host's loopback\n  fix: publish {inside}"
        )
        .into()),
        None => Ok(!is_in_place && !published.is_empty()),
    }
}

/// The relay's set-up, and a listener on the host for each port.
pub(super) fn listen(context: &LaunchContext<'_>) -> Result<(PublishSetup, Vec<OwnedFd>)> {
    let published = &context.config.network.published;
    let listen = |PublishedPort { host, inside }: &PublishedPort| {
        TcpListener::bind((Ipv4Addr::LOCALHOST, *host)).map_err(|error| {
            format!(
                "`[network] publish` cannot listen on 127.0.0.1:{host}: {error}\n  \
                 fix: free that port, or name another for the host, as in \"18080:{inside}\""
            )
        })
    };
    let listeners = published.iter().map(listen).collect::<std::result::Result<Vec<_>, _>>()?;
    let setup = PublishSetup { ports: published.iter().map(|port| port.inside.into()).collect() };
    Ok((setup, listeners.into_iter().map(Into::into).collect()))
}
