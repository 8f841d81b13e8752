//! The side that faces the box: listeners, and what is known of a client before its first request.

mod accept;
mod certificates;
pub mod dns;
mod session;

use std::io::Write;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bulkhead_checkpoint::proto::egress_setup;
pub use certificates::{CertificateAuthority, crypto_provider};
use subtle::ConstantTimeEq;
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::OwnedSemaphorePermit;

use crate::connections::Client;
use crate::decider::Decider;
use crate::gateway::Gateway;
use crate::refusal::Refusal;
use crate::{BoxError, Descriptors};

/// One of the box's networks. All traffic on its sockets is attributed to its caller.
struct Network {
    caller: Arc<str>,
    names: dns::StubResolver,
    /// Empty unless the sockets are on the host's loopback, where any user's program can connect.
    password: String,
}

/// One client's connection.
pub struct Peer {
    pub gateway: Arc<Gateway>,
    pub client: Arc<Client>,
    network: Arc<Network>,
    port: u16,
    /// Counts the connection against the limit. Its tunnel, if it opens one, inherits this.
    _slot: OwnedSemaphorePermit,
}

/// Serves a network's sockets, except the OTLP receiver's listener. That one is returned, with the
/// prefix that the receiver's paths must have.
pub fn listen(
    gateway: &Arc<Gateway>,
    setup: egress_setup::Network,
    descriptors: &mut Descriptors,
) -> Result<(TcpListener, String), BoxError> {
    let network = Arc::new(Network {
        caller: setup.caller.into(),
        names: dns::StubResolver::new()?,
        password: setup.password,
    });
    let shared = || (Arc::clone(gateway), Arc::clone(&network));
    tokio::spawn(admit(shared(), descriptors.listener()?, accept::to_proxy));
    let receiver = descriptors.listener()?;
    if !network.password.is_empty() {
        return Ok((receiver, format!("/{}", network.password)));
    }
    let socket = UdpSocket::from_std(descriptors.nonblocking()?.into())?;
    let asked = Arc::clone(&network);
    tokio::spawn(async move { asked.names.serve(socket).await });
    for _ in 0..setup.capture_listeners {
        tokio::spawn(admit(shared(), descriptors.listener()?, accept::captured));
    }
    Ok((receiver, String::new()))
}

async fn admit<F: Future<Output = ()> + Send + 'static>(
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
        let peer = Arc::new(Peer {
            client: gateway.connections.admit(Arc::clone(&network.caller)),
            gateway: Arc::clone(&gateway),
            network: Arc::clone(&network),
            port: address.port(),
            _slot: slot,
        });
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

impl Peer {
    /// Spawns work for this client. The work is cancelled if the connection's permit is revoked.
    pub fn spawn(self: &Arc<Self>, work: impl Future<Output = ()> + Send + 'static) {
        let peer = Arc::clone(self);
        tokio::spawn(async move {
            // The work is dropped only after the denial is sent, since the command is found by its
            // socket.
            let mut work = std::pin::pin!(work);
            tokio::select! {
                biased;
                denial = peer.client.closed() => peer.gateway.tell(peer.port, denial).await,
                () = &mut work => {}
            }
        });
    }

    /// Checks that a request to the proxy comes from the box.
    fn check_password(&self, head: &http::HeaderMap) -> Result<(), Refusal> {
        let sent = || {
            let (scheme, encoded) =
                head.get(http::header::PROXY_AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
            if !scheme.eq_ignore_ascii_case("basic") {
                return None;
            }
            let pair = STANDARD.decode(encoded).ok()?;
            Some(pair.splitn(2, |byte| *byte == b':').nth(1)?.to_vec())
        };
        let wanted = self.network.password.as_bytes();
        if wanted.is_empty() || sent().is_some_and(|sent| sent.ct_eq(wanted).into()) {
            Ok(())
        } else {
            Err(Refusal::MissingProxyPassword)
        }
    }

    /// Makes the handle that asks the decider for one tunnel, or for one request, whose head may
    /// name the caller's trace.
    fn decider(&self, head: Option<&http::HeaderMap>) -> Result<Decider, Refusal> {
        let traceparent = head.and_then(|head| head.get("traceparent")?.to_str().ok());
        let limit = self.gateway.limits.requests;
        Ok(Decider {
            bus: Arc::clone(&self.gateway.bus),
            guard: self.client.guard().ok_or(Refusal::Busy { limit, of: "open requests" })?,
            traceparent: traceparent.unwrap_or_default().into(),
            notices: Some((Arc::clone(&self.gateway.notices), self.port)),
        })
    }

    /// Has the reason printed by the client's command, since most clients hide it.
    async fn explain(&self, refusal: &Refusal) {
        if let Some(sentence) = refusal.sentence() {
            self.gateway.tell(self.port, sentence).await;
        }
    }
}
