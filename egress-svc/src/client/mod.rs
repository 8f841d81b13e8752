//! The side that faces the box. This file listens, `accept` finds out where a connection leads and
//! what it speaks, and `session` serves its HTTP.

mod accept;
mod session;

use std::io::Write;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;

use bulkhead_checkpoint::Channel;
use bulkhead_checkpoint::proto::{HostPortConnection, egress_setup};
use tokio::net::{TcpListener, TcpStream, UdpSocket};

use crate::dns::StubResolver;
use crate::gateway::Gateway;
use crate::peer::{Network, Peer};
use crate::{BoxError, Descriptors};

/// Serves a network's sockets, except the OTLP receiver's listener. That one is returned after the network, with the
/// prefix that the receiver's paths must have.
pub fn listen(
    gateway: &Arc<Gateway>,
    setup: egress_setup::Network,
    descriptors: &mut Descriptors,
) -> Result<(Arc<Network>, (TcpListener, String)), BoxError> {
    let network = Arc::new(Network {
        caller: setup.caller.into(),
        names: StubResolver::new()?,
        password: setup.password,
    });
    let shared = || (Arc::clone(gateway), Arc::clone(&network));
    tokio::spawn(accept_all(shared(), descriptors.listener()?, accept::to_proxy));
    let receiver = descriptors.listener()?;
    if !network.password.is_empty() {
        let prefix = format!("/{}", network.password);
        return Ok((network, (receiver, prefix)));
    }
    let socket = UdpSocket::from_std(descriptors.nonblocking()?.into())?;
    let resolving = Arc::clone(&network);
    tokio::spawn(async move { resolving.names.serve(socket).await });
    for _ in 0..setup.capture_listeners {
        tokio::spawn(accept_all(shared(), descriptors.listener()?, accept::captured));
    }
    Ok((network, (receiver, String::new())))
}

/// Serves the connections that the supervisor has accepted on the ports of the host that are granted.
pub fn serve_host_ports(
    gateway: Arc<Gateway>,
    networks: Vec<Arc<Network>>,
    listener: UnixListener,
) -> std::io::Result<()> {
    let runtime = tokio::runtime::Handle::current();
    let serve = move |supervisor: UnixStream| -> Result<(), BoxError> {
        let (HostPortConnection { network, port }, sockets) =
            Channel::from(supervisor).receive_with()?;
        let network = networks.get(network as usize).ok_or("there is no such network")?;
        let stream =
            std::net::TcpStream::from(sockets.into_iter().next().ok_or("it has no socket")?);
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        let slot = Arc::clone(&gateway.slots).try_acquire_owned()?;
        let peer =
            Peer::new(Arc::clone(&gateway), Arc::clone(network), stream.peer_addr()?.port(), slot);
        peer.spawn(accept::to_host_port(
            Arc::clone(&peer),
            TcpStream::from_std(stream)?,
            port.try_into()?,
        ));
        Ok(())
    };
    let serve_all = move || {
        let _inside = runtime.enter();
        for error in
            listener.incoming().filter_map(|it| it.map_err(Into::into).and_then(&serve).err())
        {
            tracing::warn!(%error, "a connection to a port of the host was not served");
            std::thread::sleep(crate::limits::ACCEPT_BACKOFF);
        }
    };
    std::thread::Builder::new().name("host ports".into()).spawn(serve_all).map(drop)
}

/// Accepts connections for ever, and serves each in a task of its own.
async fn accept_all<F: Future<Output = ()> + Send + 'static>(
    (gateway, network): (Arc<Gateway>, Arc<Network>),
    listener: TcpListener,
    serve: fn(Arc<Peer>, TcpStream) -> F,
) {
    loop {
        let (stream, address) = crate::accept(&listener).await;
        let Ok(slot) = Arc::clone(&gateway.slots).try_acquire_owned() else {
            reject_over_limit(stream, gateway.limits.connections);
            continue;
        };
        let peer = Peer::new(Arc::clone(&gateway), Arc::clone(&network), address.port(), slot);
        peer.spawn(serve(Arc::clone(&peer), stream));
    }
}

/// Answers without waiting for anything, so a surplus connection holds no resource.
fn reject_over_limit(stream: TcpStream, limit: usize) {
    let body = format!("the gateway is at its limit of {limit} connections; close some");
    let reply = format!(
        "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
    if let Err(error) = stream.into_std().and_then(|mut std| std.write_all(reply.as_bytes())) {
        tracing::debug!(%error, "a surplus connection was not answered");
    }
}
