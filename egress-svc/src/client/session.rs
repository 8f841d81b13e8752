//! Serves HTTP on a client's connection.

use std::pin::{Pin, pin};
use std::sync::Arc;

use http::header::{CONNECTION, CONTENT_LENGTH, EXPECT, HeaderValue};
use http::{Method, Request, Response, StatusCode, Version};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};

use super::accept;
use crate::batching::Batching;
use crate::http1::{ClientStream, Defect, Replies};
use crate::http2::Escaping;
use crate::peer::Peer;
use crate::refusal::Refusal;
use crate::target::Scope;
use crate::upstream::Upstreams;
use crate::{BoxError, ReplyBody, Stream, exchange, headers, limits};

pub struct Session {
    peer: Arc<Peer>,
    scope: Scope,
    upstreams: Upstreams,
}

/// Makes hyper close the client's connection with no answer. See [`Refusal::Stale`].
#[derive(Debug, thiserror::Error)]
#[error("the server closed a kept-alive connection")]
struct StaleConnection;

impl Session {
    pub fn new(peer: Arc<Peer>, scope: Scope, upstreams: Upstreams) -> Arc<Self> {
        Arc::new(Self { peer, scope, upstreams })
    }

    /// Boxed, because serving a CONNECT leads back here.
    pub fn serve(
        self: Arc<Self>,
        stream: Box<dyn Stream>,
        version: Version,
    ) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        Box::pin(async move {
            let served = match version {
                Version::HTTP_2 => self.serve_http2(stream).await,
                _ => self.serve_http1(stream).await,
            };
            if let Err(error) = served {
                tracing::debug!(%error, "a client's connection ended");
            }
        })
    }

    async fn serve_http1(self: Arc<Self>, stream: Box<dyn Stream>) -> Result<(), BoxError> {
        let idle = self.peer.gateway.limits.idle;
        let replies = Replies::default();
        let stream = ClientStream::new(stream, replies.clone(), idle);
        let service =
            service_fn(move |request| Arc::clone(&self).answer_http1(replies.clone(), request));
        let connection = http1::Builder::new()
            // The stream finds out whether the client has left.
            .half_close(true)
            .timer(TokioTimer::new())
            .header_read_timeout(idle)
            .max_headers(limits::HEADERS)
            .max_header_size(limits::HEAD_BYTES)
            .max_buf_size(limits::BULK_BUFFER_BYTES)
            .preserve_header_case(true)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(stream), service);
        Ok(connection.with_upgrades().await?)
    }

    async fn serve_http2(self: Arc<Self>, stream: Box<dyn Stream>) -> Result<(), BoxError> {
        let peer = Arc::clone(&self.peer);
        let service = service_fn(move |request| Arc::clone(&self).answer(request));
        let mut connection = pin!(
            http2::Builder::new(TokioExecutor::new())
                .max_concurrent_streams(limits::STREAMS)
                .max_header_list_size(limits::HEAD_BYTES as u32)
                .initial_stream_window_size(limits::CLIENT_WINDOW.stream)
                .initial_connection_window_size(limits::CLIENT_WINDOW.connection)
                .max_send_buf_size(limits::BUFFER_BYTES)
                .auto_date_header(false)
                .serve_connection(TokioIo::new(Escaping::new(Batching::new(stream))), service)
        );
        let limits = &peer.gateway.limits;
        // A tunnel holds a guard of its own, so the count before the first request is the idle
        // count.
        let idle_guards = peer.client.guards();
        let mut is_closing = false;
        loop {
            tokio::select! {
                ended = &mut connection => return Ok(ended?),
                () = peer.client.wait_until_idle(idle_guards, if is_closing { limits.silence } else { limits.idle }) => {}
            }
            if std::mem::replace(&mut is_closing, true) {
                return Err("the client ignored the end of its connection".into());
            }
            connection.as_mut().graceful_shutdown();
        }
    }

    async fn answer_http1(
        self: Arc<Self>,
        replies: Replies,
        mut request: Request<Incoming>,
    ) -> Result<Response<ReplyBody>, StaleConnection> {
        let is_connect = request.method() == Method::CONNECT;
        // HTTP/1.0 has neither informational replies nor trailers.
        let is_modern = request.version() == Version::HTTP_11;
        if is_modern {
            request.extensions_mut().insert(replies.clone());
        }
        let response = match replies.begin() {
            Some(defect) => self.refuse_head(defect).await,
            None => self.answer(request).await?,
        };
        let status = response.status();
        let switches =
            status == StatusCode::SWITCHING_PROTOCOLS || is_connect && status.is_success();
        replies.finish(switches).await;
        let is_chunked = is_modern && !response.headers().contains_key(CONTENT_LENGTH);
        Ok(response
            .map(|body| if is_chunked { replies.with_trailers(body).boxed_unsync() } else { body }))
    }

    async fn refuse_head(&self, defect: Defect) -> Response<ReplyBody> {
        let refusal = match defect {
            Defect::TooLarge => Refusal::oversized(defect),
            _ => Refusal::malformed(defect),
        };
        // Where the proxy has a password, this client may not be in the box.
        if self.peer.network.password.is_empty() {
            self.peer.explain(&refusal).await;
        }
        refusal.into_response(false)
    }

    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<ReplyBody>, StaleConnection> {
        let version = request.version();
        let is_grpc = headers::is_grpc(request.headers());
        // hyper sends `100 Continue` only for a request with a body. Botocore, left waiting for
        // that, misreads the next reply.
        let is_left_waiting = version == Version::HTTP_11
            && headers::lists(request.headers(), &EXPECT, "100-continue")
            && request.body().is_end_stream();
        let replies = request.extensions().get::<Replies>().cloned();
        let mut response = match self.handle(request).await {
            Ok(response) => response,
            Err(Refusal::Stale(_)) if version != Version::HTTP_2 => {
                return Err(StaleConnection);
            }
            Err(refusal) => {
                replies.iter().for_each(Replies::withhold);
                self.peer.explain(&refusal).await;
                refusal.into_response(is_grpc)
            }
        };
        if is_left_waiting {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(response)
    }

    async fn handle(&self, request: Request<Incoming>) -> Result<Response<ReplyBody>, Refusal> {
        if matches!(self.scope, Scope::Proxy) {
            self.peer.check_password(request.headers())?;
        }
        let decider = self.peer.decider(Some(request.headers()))?;
        if request.method() == Method::CONNECT && matches!(self.scope, Scope::Proxy) {
            return accept::open_tunnel(&self.peer, decider, request).await;
        }
        exchange::forward(&self.peer, decider, &self.scope, &self.upstreams, request).await
    }
}
