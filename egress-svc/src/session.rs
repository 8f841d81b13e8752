//! One client's connection: HTTP to the proxy, and then perhaps a tunnel with HTTP inside.

use std::pin::Pin;
use std::sync::Arc;
use std::time::SystemTime;

use bulkhead_destination::canonical_host;
use http::{Method, Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::server::Acceptor;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader};
use tokio::net::TcpStream;
use tokio::sync::{Mutex, OwnedSemaphorePermit};
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;

use crate::connections::Client;
use crate::decider::Decider;
use crate::dial::{Dialled, connect_input};
use crate::gateway::Gateway;
use crate::refusal::{Gate, Refusal};
use crate::target::{Origin, Server};
use crate::upstream::Upstream;
use crate::{BoxError, ReplyBody, exchange, limits};

/// The first byte of a TLS handshake.
const TLS_HANDSHAKE: u8 = 0x16;

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

struct Peer {
    gateway: Arc<Gateway>,
    port: u16,
    client: Arc<Client>,
    /// The connection's place under the limit, which passes to its tunnel.
    _place: OwnedSemaphorePermit,
}

struct Session {
    peer: Arc<Peer>,
    /// Where every request goes, once inside a tunnel.
    tunnel: Option<Origin>,
    /// Kept for the next request. Requests come one at a time, so the lock is never waited for.
    upstream: Mutex<Option<Upstream>>,
}

pub fn start(gateway: Arc<Gateway>, stream: TcpStream, port: u16, place: OwnedSemaphorePermit) {
    // It fails only for a connection that has already ended.
    let _ = stream.set_nodelay(true);
    let peer = Arc::new(Peer { client: gateway.connections.admit(), gateway, port, _place: place });
    let session = Session { peer: Arc::clone(&peer), tunnel: None, upstream: Mutex::default() };
    peer.spawn(session.serve(Box::new(stream)));
}

impl Session {
    /// Boxed, because serving a CONNECT leads back here.
    fn serve(self, stream: Box<dyn Stream>) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        let idle = self.peer.gateway.limits.idle;
        let session = Arc::new(self);
        let service = service_fn(move |request| Arc::clone(&session).answer(request));
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(idle)
            .max_headers(limits::HEADERS)
            .max_header_size(limits::HEAD_BYTES)
            .max_buf_size(limits::BUFFER_BYTES)
            .preserve_header_case(true)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades();
        Box::pin(async {
            if let Err(error) = connection.await {
                tracing::debug!(%error, "a client's connection ended");
            }
        })
    }

    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<ReplyBody>, &'static str> {
        let gateway = &self.peer.gateway;
        let decider = gateway.decider(&self.peer.client, Some(request.headers()));
        let mut upstream = self.upstream.lock().await;
        let answer = if request.method() == Method::CONNECT && self.tunnel.is_none() {
            *upstream = None;
            self.open_tunnel(&decider, request).await
        } else {
            exchange::forward(gateway, &decider, self.tunnel.as_ref(), &mut upstream, request).await
        };
        match answer {
            Ok(response) => Ok(response),
            Err(refusal) => {
                if let Some(sentence) = refusal.sentence() {
                    gateway.tell(self.peer.port, sentence.into()).await;
                }
                refusal.into_response().ok_or("the server closed a kept-alive connection")
            }
        }
    }

    async fn open_tunnel(
        &self,
        decider: &Decider,
        request: Request<Incoming>,
    ) -> Result<Response<ReplyBody>, Refusal> {
        let server = Server::of_tunnel(request.uri())?;
        let dialled = self.peer.gateway.dialer.dial(decider, &server).await?;
        let tunnel = Arc::clone(&self.peer).tunnel(hyper::upgrade::on(request), server, dialled);
        Arc::clone(&self.peer).spawn(tunnel);
        Ok(Response::default())
    }
}

impl Peer {
    /// Works for the client until its connection has become forbidden.
    fn spawn(self: Arc<Self>, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(async move {
            // It is dropped only after the denial is told, since the command is found by its socket.
            let mut work = std::pin::pin!(work);
            tokio::select! {
                biased;
                denial = self.client.closed() => self.gateway.tell(self.port, denial).await,
                () = &mut work => {}
            }
        });
    }

    async fn tunnel(self: Arc<Self>, upgrade: OnUpgrade, server: Server, dialled: Dialled) {
        let intercepted = timeout(self.gateway.limits.handshake, self.intercept(upgrade, &server));
        match intercepted.await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok((stream, tls)) => {
                let upstream = Mutex::new(Some(Upstream::Silent(dialled)));
                let tunnel = Some(Origin { server, tls });
                Session { peer: self, tunnel, upstream }.serve(stream).await;
            }
            Err(error) => tracing::debug!(%server, %error, "a tunnel was not set up"),
        }
    }

    /// Answers in the server's place. Returns the stream of HTTP, and whether TLS carries it.
    async fn intercept(
        &self,
        upgrade: OnUpgrade,
        server: &Server,
    ) -> Result<(Box<dyn Stream>, bool), BoxError> {
        let mut stream = BufReader::new(TokioIo::new(upgrade.await?));
        // Node's fetch tunnels http:// URLs too.
        if stream.fill_buf().await?.first() != Some(&TLS_HANDSHAKE) {
            return Ok((Box::new(stream), false));
        }
        let handshake = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        let name = handshake.client_hello().server_name().map(canonical_host);
        if name.is_some_and(|name| name.as_ref() != Ok(&server.host)) {
            let input = connect_input(server, None);
            let sentence = self
                .gateway
                .decider(&self.client, None)
                .enforce(input, Gate::Authority.floor())
                .await;
            self.gateway.tell(self.port, sentence.clone()).await;
            return Err(sentence.into());
        }
        let config = self.gateway.authority.serving(&server.host, SystemTime::now())?;
        Ok((Box::new(handshake.into_stream(config).await?), true))
    }
}
