//! From a new connection to a stream of HTTP with a known destination, or to a relayed tunnel.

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

use super::Peer;
use super::session::Session;
use crate::decider::Decider;
use crate::refusal::{Gate, Refusal};
use crate::target::{Origin, Scope, Server};
use crate::upstream::{Upstreams, connect_input};
use crate::{BoxError, ReplyBody, Stream, limits};

/// The first byte of a TLS handshake.
const TLS_HANDSHAKE: u8 = 0x16;

/// How much a client has said of where it is going.
#[derive(Clone, Copy, PartialEq)]
enum Naming {
    Connect,
    /// It dialled the address that the box's DNS gave for a name.
    Lookup,
    /// It dialled some other address. A name that it gives later takes the address's place.
    Address,
}

pub async fn to_proxy(peer: Arc<Peer>, stream: TcpStream) {
    let upstreams = Upstreams::new(&peer);
    Session::new(peer, Scope::Proxy, upstreams).serve(Box::new(stream), Version::HTTP_11).await;
}

pub async fn captured(peer: Arc<Peer>, stream: TcpStream) {
    // Without nftables nothing was rewritten.
    let dialled = stream.local_addr();
    #[cfg(target_os = "linux")]
    let dialled = rustix::net::sockopt::ip_original_dst(&stream).map(Into::into).or(dialled);
    let Ok(dialled) = dialled else { return };
    let name = peer.network.names.name_of(dialled.ip());
    let naming = if name.is_some() { Naming::Lookup } else { Naming::Address };
    let server =
        Server { host: name.unwrap_or_else(|| dialled.ip().to_string()), port: dialled.port() };
    if !peer.gateway.relays_unread(&server) {
        let upstreams = Upstreams::new(&peer);
        return intercept(peer, Box::new(stream), server, naming, upstreams).await;
    }
    let open = async {
        let decider = peer.decider(None)?;
        Ok((open_relay(&peer, &decider, &server).await?, decider))
    };
    match open.await {
        Ok((upstream, _ticket)) => relay(stream, upstream).await,
        Err(refusal) => peer.explain(&refusal).await,
    }
}

/// Answers a CONNECT. Its permits stand, and can be withdrawn, for as long as the tunnel is open.
pub async fn open_tunnel(
    peer: &Arc<Peer>,
    decider: Decider,
    request: Request<Incoming>,
) -> Result<Response<ReplyBody>, Refusal> {
    let server = Server::of_tunnel(request.uri())?;
    let upstreams = Upstreams::new(peer);
    let unread = if peer.gateway.relays_unread(&server) {
        Some(open_relay(peer, &decider, &server).await?)
    } else {
        upstreams.prepare(&decider, &server).await?;
        None
    };
    let tunnelling = Arc::clone(peer);
    peer.spawn(async move {
        let Ok(stream) = hyper::upgrade::on(request).await.map(TokioIo::new) else { return };
        match unread {
            Some(upstream) => relay(stream, upstream).await,
            None => {
                intercept(tunnelling, Box::new(stream), server, Naming::Connect, upstreams).await
            }
        }
        drop(decider);
    });
    Ok(Response::default())
}

async fn open_relay(
    peer: &Peer,
    decider: &Decider,
    server: &Server,
) -> Result<Box<dyn Stream>, Refusal> {
    let dialled = peer.gateway.dialer.dial(decider, server, true).await?;
    let opened = within_handshake(peer, dialled.into_stream(&peer.gateway.trust)).await;
    opened.map_err(|error| Refusal::unreachable(server, &*error))
}

async fn relay(mut client: impl Stream, mut upstream: impl Stream) {
    let size = limits::RELAY_BYTES;
    if let Err(error) = copy_bidirectional_with_sizes(&mut client, &mut upstream, size, size).await
    {
        tracing::debug!(%error, "a tunnel ended");
    }
}

/// Answers in the server's place.
async fn intercept(
    peer: Arc<Peer>,
    stream: Box<dyn Stream>,
    server: Server,
    naming: Naming,
    upstreams: Upstreams,
) {
    match greet(&peer, stream, &server, naming).await {
        Ok((stream, version, scope)) => {
            Session::new(peer, scope, upstreams).serve(stream, version).await
        }
        Err(error) => tracing::debug!(%server, %error, "a client's connection was not set up"),
    }
}

async fn greet(
    peer: &Peer,
    stream: Box<dyn Stream>,
    server: &Server,
    naming: Naming,
) -> Result<(Box<dyn Stream>, Version, Scope), BoxError> {
    let mut stream = BufReader::with_capacity(crate::limits::SOCKET_BYTES, stream);
    // In many other protocols the server speaks first, and its client would wait for ever.
    let limits = &peer.gateway.limits;
    let patience = if matches!(server.port, 80 | 443) { limits.idle } else { limits.silence };
    let version = match timeout(patience, stream.fill_buf()).await.ok().transpose()? {
        Some([]) => return Err("the client left".into()),
        Some([TLS_HANDSHAKE, ..]) => {
            return within_handshake(peer, secure(peer, stream, server, naming)).await;
        }
        Some([b'P', b'R', b'I', b' ', ..]) => Version::HTTP_2,
        Some(first @ [letter, ..])
            if letter.is_ascii_alphabetic() && !first.starts_with(b"SSH-") =>
        {
            Version::HTTP_11
        }
        _ => return Err(refuse(peer, server, Gate::Tunnel).await),
    };
    let origin = Origin { server: server.clone(), tls: false };
    let scope = match naming {
        // Node's fetch tunnels http:// URLs too.
        Naming::Connect => Scope::Fixed { origin, intercepted: true },
        Naming::Lookup => Scope::Fixed { origin, intercepted: false },
        Naming::Address => Scope::ByHost { port: server.port },
    };
    Ok((Box::new(stream), version, scope))
}

async fn secure(
    peer: &Peer,
    stream: BufReader<Box<dyn Stream>>,
    server: &Server,
    naming: Naming,
) -> Result<(Box<dyn Stream>, Version, Scope), BoxError> {
    let handshake = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
    let host = match handshake.client_hello().server_name().map(canonical_host) {
        None => server.host.clone(),
        Some(Ok(name)) if naming == Naming::Address || name == server.host => name,
        Some(_) => return Err(refuse(peer, server, Gate::Authority).await),
    };
    let stream =
        handshake.into_stream(peer.gateway.authority.serving(&host, SystemTime::now())?).await?;
    let version = if stream.get_ref().1.alpn_protocol() == Some(b"h2") {
        Version::HTTP_2
    } else {
        Version::HTTP_11
    };
    let origin = Origin { server: Server { host, port: server.port }, tls: true };
    Ok((Box::new(stream), version, Scope::Fixed { origin, intercepted: true }))
}

/// There is no request to answer, so the refusal is only logged and printed.
async fn refuse(peer: &Peer, server: &Server, gate: Gate) -> BoxError {
    let refusal = match peer.decider(None) {
        Ok(decider) => Refusal::Enforced(
            gate,
            decider.enforce(connect_input(server, None), gate.floor()).await,
        ),
        Err(refusal) => refusal,
    };
    peer.explain(&refusal).await;
    gate.floor().reason.into()
}

async fn within_handshake<T>(
    peer: &Peer,
    step: impl Future<Output = Result<T, BoxError>>,
) -> Result<T, BoxError> {
    timeout(peer.gateway.limits.handshake, step).await.map_err(|_| "the handshake timed out")?
}
