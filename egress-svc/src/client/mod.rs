//! The side that faces the box. This file listens, `accept` finds out where a connection leads and
//! what it speaks, and `session` serves its HTTP.

mod accept;
mod session;

use std::io::Write;
use std::sync::Arc;

use bulkhead_checkpoint::proto::egress_setup;
use tokio::net::{TcpListener, TcpStream, UdpSocket};

use crate::dns::StubResolver;
use crate::gateway::Gateway;
use crate::peer::{Network, Peer};
use crate::{BoxError, Descriptors};

/// Serves a network's sockets, except the OTLP receiver's listener. That one is returned, with the
/// prefix that the receiver's paths must have.
pub fn listen(
    gateway: &Arc<Gateway>,
    setup: egress_setup::Network,
    descriptors: &mut Descriptors,
) -> Result<(TcpListener, String), BoxError> {
    let network = Arc::new(Network {
        caller: setup.caller.into(),
        names: StubResolver::new()?,
        password: setup.password,
    });
    let shared = || (Arc::clone(gateway), Arc::clone(&network));
    tokio::spawn(accept_all(shared(), descriptors.listener()?, accept::to_proxy));
    let receiver = descriptors.listener()?;
    if !network.password.is_empty() {
        return Ok((receiver, format!("/{}", network.password)));
    }
    let socket = UdpSocket::from_std(descriptors.nonblocking()?.into())?;
    let resolving = Arc::clone(&network);
    tokio::spawn(async move { resolving.names.serve(socket).await });
    for _ in 0..setup.capture_listeners {
        tokio::spawn(accept_all(shared(), descriptors.listener()?, accept::captured));
    }
    Ok((receiver, String::new()))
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
