//! Turns a new connection into a stream of HTTP with a known destination, or into a relayed tunnel.

use std::sync::Arc;
use std::time::SystemTime;

use bulkhead_canonical::canonical_host;
use http::{Request, Response, Version};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use rustls::server::Acceptor;
use tokio::io::{AsyncBufReadExt, BufReader, copy_bidirectional_with_sizes};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;

use super::session::Session;
use crate::decider::Decider;
use crate::gathering::Gathering;
use crate::peer::Peer;
use crate::refusal::{HardDeny, Refusal};
use crate::target::{Origin, Scope, Server};
use crate::upstream::{Upstreams, connect_input};
use crate::{BoxError, ReplyBody, Stream, limits};

/// The first byte of a TLS handshake.
const TLS_HANDSHAKE: u8 = 0x16;
/// Enough of a connection's first bytes to tell its protocol.
const TELLING_BYTES: usize = 4;

/// How the gateway learned which host a client wants.
#[derive(Clone, Copy, PartialEq)]
enum HostSource {
    Connect,
    /// The client dialled the address that the box's DNS gave for a name.
    Lookup,
    /// The client dialled some other address. A name that it gives later takes the address's place.
    Address,
}

/// Serves a connection to the proxy's own port.
pub async fn to_proxy(peer: Arc<Peer>, stream: TcpStream) {
    let upstreams = peer.upstreams();
    let stream = Box::new(Gathering::new(stream));
    Session::new(peer, Scope::Proxy, upstreams).serve(stream, Version::HTTP_11).await;
}

/// Serves a connection that ignored the proxy variables and was redirected to the gateway.
pub async fn captured(peer: Arc<Peer>, stream: TcpStream) {
    // Without nftables no destination is rewritten, so the local address is the one that was
    // dialled.
    let dialled = stream.local_addr();
    #[cfg(target_os = "linux")]
    let dialled = rustix::net::sockopt::ip_original_dst(&stream).map(Into::into).or(dialled);
    let Ok(dialled) = dialled else { return };
    let name = peer.network.names.name_of(dialled.ip());
    let host_source = if name.is_some() { HostSource::Lookup } else { HostSource::Address };
    let server =
        Server { host: name.unwrap_or_else(|| dialled.ip().to_string()), port: dialled.port() };
    if !peer.gateway.is_opaque_tunnel(&server) {
        let upstreams = peer.upstreams();
        let stream = Box::new(Gathering::new(stream));
        return intercept(peer, stream, server, host_source, upstreams).await;
    }
    let open = async {
        let decider = peer.decider(None)?;
        Ok((open_relay(&peer, &decider, &server).await?, decider))
    };
    match open.await {
        Ok((upstream, _guard)) => relay(stream, upstream).await,
        Err(refusal) => peer.explain(&refusal).await,
    }
}

/// Relays a connection to a port of the host's loopback that the operator has granted.
pub async fn to_host_port(peer: Arc<Peer>, stream: TcpStream, port: u16) {
    let open = async {
        let decider = peer.decider(None)?;
        Ok((peer.gateway.connector.dialer.dial_host_port(&decider, port).await?, decider))
    };
    match open.await {
        Ok((upstream, _guard)) => relay(stream, upstream).await,
        Err(refusal) => peer.explain(&refusal).await,
    }
}

/// Answers a CONNECT. Its permits hold, and can be revoked, for as long as the tunnel is open.
pub async fn open_tunnel(
    peer: &Arc<Peer>,
    decider: Decider,
    request: Request<Incoming>,
) -> Result<Response<ReplyBody>, Refusal> {
    let server = Server::of_tunnel(request.uri()).map_err(Refusal::malformed)?;
    let upstreams = peer.upstreams();
    let opaque_upstream = if peer.gateway.is_opaque_tunnel(&server) {
        Some(open_relay(peer, &decider, &server).await?)
    } else if peer.gateway.has_a_git_remote(&server) {
        // Only the request shows whether a permit on git admits it. Nothing is dialled before that.
        None
    } else {
        upstreams.prepare(&decider, &server).await?;
        None
    };
    let tunnelling = Arc::clone(peer);
    peer.spawn(async move {
        let Ok(stream) = hyper::upgrade::on(request).await.map(TokioIo::new) else { return };
        match opaque_upstream {
            Some(upstream) => relay(stream, upstream).await,
            None => {
                intercept(tunnelling, Box::new(stream), server, HostSource::Connect, upstreams)
                    .await
            }
        }
        drop(decider);
    });
    Ok(Response::default())
}

/// Decides and dials the server of a tunnel that is relayed unread.
async fn open_relay(
    peer: &Peer,
    decider: &Decider,
    server: &Server,
) -> Result<Box<dyn Stream>, Refusal> {
    let dialled = peer.gateway.connector.dialer.dial(decider, server, true).await?;
    let opened = within_handshake(peer, dialled.into_stream(&peer.gateway.connector.trust)).await;
    opened.map_err(|error| Refusal::unreachable(server, &*error))
}

async fn relay(mut client: impl Stream, mut upstream: impl Stream) {
    let size = limits::RELAY_BYTES;
    if let Err(error) = copy_bidirectional_with_sizes(&mut client, &mut upstream, size, size).await
    {
        tracing::debug!(%error, "a tunnel ended");
    }
}

/// Serves the client's HTTP in the server's place, so that each request can be decided.
async fn intercept(
    peer: Arc<Peer>,
    stream: Box<dyn Stream>,
    server: Server,
    host_source: HostSource,
    upstreams: Upstreams,
) {
    match detect_protocol(&peer, stream, &server, host_source).await {
        Ok((stream, version, scope)) => {
            Session::new(peer, scope, upstreams).serve(stream, version).await
        }
        Err(error) => tracing::debug!(%server, %error, "a client's connection was not set up"),
    }
}

/// Finds out from its first bytes whether the client speaks TLS, HTTP/2 or HTTP/1.1.
async fn detect_protocol(
    peer: &Peer,
    stream: Box<dyn Stream>,
    server: &Server,
    host_source: HostSource,
) -> Result<(Box<dyn Stream>, Version, Scope), BoxError> {
    let mut stream = BufReader::with_capacity(TELLING_BYTES, stream);
    // In many other protocols the server speaks first, and its client would wait for ever.
    let limits = &peer.gateway.limits;
    let time_limit = if matches!(server.port, 80 | 443) { limits.idle } else { limits.silence };
    let version = match timeout(time_limit, stream.fill_buf()).await.ok().transpose()? {
        Some([]) => return Err("the client left".into()),
        Some([TLS_HANDSHAKE, ..]) => {
            return within_handshake(peer, terminate_tls(peer, stream, server, host_source)).await;
        }
        Some([b'P', b'R', b'I', b' ', ..]) => Version::HTTP_2,
        Some(first @ [letter, ..])
            if letter.is_ascii_alphabetic() && !first.starts_with(b"SSH-") =>
        {
            Version::HTTP_11
        }
        _ => return Err(refuse(peer, server, HardDeny::Tunnel).await),
    };
    let origin = Origin { server: server.clone(), tls: false };
    let scope = match host_source {
        // Node's fetch tunnels http:// URLs too.
        HostSource::Connect => Scope::Fixed { origin, intercepted: true },
        HostSource::Lookup => Scope::Fixed { origin, intercepted: false },
        HostSource::Address => Scope::ByHost { port: server.port },
    };
    Ok((Box::new(stream), version, scope))
}

/// Ends the client's TLS with a certificate for the host that it asked for.
async fn terminate_tls(
    peer: &Peer,
    stream: BufReader<Box<dyn Stream>>,
    server: &Server,
    host_source: HostSource,
) -> Result<(Box<dyn Stream>, Version, Scope), BoxError> {
    let handshake = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
    let host = match handshake.client_hello().server_name().map(canonical_host) {
        None => server.host.clone(),
        Some(Ok(name)) if host_source == HostSource::Address || name == server.host => name,
        Some(_) => return Err(refuse(peer, server, HardDeny::Authority).await),
    };
    let mut stream = handshake
        .into_stream(peer.gateway.authority.server_config(&host, SystemTime::now())?)
        .await?;
    stream.get_mut().1.set_buffer_limit(Some(limits::BULK_BUFFER_BYTES));
    let version = if stream.get_ref().1.alpn_protocol() == Some(b"h2") {
        Version::HTTP_2
    } else {
        Version::HTTP_11
    };
    let origin = Origin { server: Server { host, port: server.port }, tls: true };
    Ok((Box::new(stream), version, Scope::Fixed { origin, intercepted: true }))
}

/// There is no request to answer, so the refusal is only logged and printed.
async fn refuse(peer: &Peer, server: &Server, hard_deny: HardDeny) -> BoxError {
    let refusal = match peer.decider(None) {
        Ok(decider) => Refusal::Enforced(
            hard_deny,
            decider.enforce(connect_input(server, None), hard_deny.to_floor()).await,
        ),
        Err(refusal) => refusal,
    };
    peer.explain(&refusal).await;
    hard_deny.to_floor().reason.into()
}

async fn within_handshake<T>(
    peer: &Peer,
    step: impl Future<Output = Result<T, BoxError>>,
) -> Result<T, BoxError> {
    timeout(peer.gateway.limits.handshake, step).await.map_err(|_| "the handshake timed out")?
}
