//! One client's connection to the gateway, and the network that it came from.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use subtle::ConstantTimeEq;
use tokio::sync::OwnedSemaphorePermit;

use crate::connections::ClientState;
use crate::decider::Decider;
use crate::dns::StubResolver;
use crate::gateway::Gateway;
use crate::refusal::Refusal;
use crate::upstream::Upstreams;

/// One of the box's networks. All traffic on its sockets is attributed to its caller.
pub struct Network {
    pub caller: Arc<str>,
    pub names: StubResolver,
    /// Empty unless the sockets are on the host's loopback, where any user's program can connect.
    pub password: String,
}

/// One client's connection.
pub struct Peer {
    pub gateway: Arc<Gateway>,
    pub client: Arc<ClientState>,
    pub network: Arc<Network>,
    /// The client's own port, by which the command that connected is found.
    port: u16,
    /// Counts the connection against the limit. Its tunnel, if it opens one, inherits this.
    _slot: OwnedSemaphorePermit,
}

impl Peer {
    pub fn new(
        gateway: Arc<Gateway>,
        network: Arc<Network>,
        port: u16,
        slot: OwnedSemaphorePermit,
    ) -> Arc<Self> {
        let client = gateway.connections.register(Arc::clone(&network.caller));
        Arc::new(Self { gateway, client, network, port, _slot: slot })
    }

    /// Spawns work for this client. The work is cancelled if the connection's permit is revoked.
    pub fn spawn(self: &Arc<Self>, work: impl Future<Output = ()> + Send + 'static) {
        let peer = Arc::clone(self);
        tokio::spawn(async move {
            // The work is dropped only after the denial is sent, since the command is found by its
            // socket.
            let mut work = std::pin::pin!(work);
            tokio::select! {
                biased;
                denial = peer.client.closed() => peer.gateway.notify(peer.port, denial).await,
                () = &mut work => {}
            }
        });
    }

    /// Starts a set of connections to servers, for this client alone.
    pub fn upstreams(&self) -> Upstreams {
        Upstreams::new(Arc::clone(&self.gateway.connector), Arc::clone(&self.client))
    }

    /// Checks that a request to the proxy comes from the box.
    pub fn check_password(&self, head: &http::HeaderMap) -> Result<(), Refusal> {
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
    pub fn decider(&self, head: Option<&http::HeaderMap>) -> Result<Decider, Refusal> {
        let traceparent = head.and_then(|head| head.get("traceparent")?.to_str().ok());
        let limit = self.gateway.limits.requests;
        Ok(Decider {
            bus: Arc::clone(&self.gateway.bus),
            guard: self.client.guard().ok_or(Refusal::Busy { limit, of: "open requests" })?,
            traceparent: traceparent.unwrap_or_default().into(),
            notices: Some((Arc::clone(&self.gateway.notices), self.port)),
            needs_no_permit: false,
        })
    }

    /// Has the reason printed by the client's command, since most clients hide it.
    pub async fn explain(&self, refusal: &Refusal) {
        if let Some(sentence) = refusal.notice() {
            self.tell(sentence).await;
        }
    }

    pub async fn tell(&self, sentence: String) {
        self.gateway.notify(self.port, sentence).await;
    }
}
