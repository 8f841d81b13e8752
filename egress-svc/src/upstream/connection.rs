//! An HTTP connection to a server, and the form that a request takes on it.

use std::time::Duration;

use http::header::{
    ACCEPT_ENCODING, CONNECTION, CONTENT_LENGTH, COOKIE, EXPECT, HOST, TE, TRANSFER_ENCODING,
};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Version};
use hyper::body::{Body, Incoming};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::time::timeout;

use super::proxy::Proxy;
use super::{Dialled, Route, Trust};
use crate::batching::Batching;
use crate::connections::SocketHandle;
use crate::scrub::Scrubber;
use crate::upload::Upload;
use crate::{BoxError, Stream, limits};

/// How long the previous exchange has to end before its connection is given up.
const READY_TIMEOUT: Duration = Duration::from_secs(1);

/// What a request needs of a connection.
#[derive(Clone, Copy)]
pub struct ConnectOptions {
    pub tls: bool,
    /// The client spoke HTTP/2, so the server is offered it too.
    pub http2: bool,
    pub upgrades: bool,
    /// The request has no body and changes nothing, so it can be sent again if a server has just
    /// hung up.
    pub is_replayable: bool,
}

/// A connection to a server. It closes once this is dropped and its last reply has been read or
/// dropped.
pub struct Connection {
    pub(super) route: Route,
    pub(super) socket_handle: SocketHandle,
    /// The server may be closing it for having been idle.
    pub is_reused: bool,
    tls: bool,
    offered_http2: bool,
    /// The proxy that reads these requests, which are plain HTTP. Many proxies refuse a CONNECT to
    /// port 80.
    forwarder: Option<Proxy>,
    sender: Sender,
}

enum Sender {
    Http1(http1::SendRequest<Upload>),
    Http2(http2::SendRequest<Upload>),
}

/// Why a request got no reply.
pub struct SendFailure {
    pub error: BoxError,
    /// The body, if no byte of the request went out.
    pub unsent: Option<Upload>,
    /// The connection ended, with no fault in the request or in a reply.
    pub is_hang_up: bool,
}

impl Connection {
    pub(super) async fn open(
        dialled: Dialled,
        options: ConnectOptions,
        trust: &Trust,
    ) -> Result<Self, BoxError> {
        let route = dialled.route.clone();
        let socket_handle = dialled.socket.socket_handle();
        let needs_tunnel = options.tls || options.http2 || options.upgrades;
        let forwarder = if needs_tunnel { None } else { route.proxy_by_name().cloned() };
        let mut stream = match &forwarder {
            Some(proxy) => proxy.start_session(dialled.socket, trust).await?,
            None => dialled.into_stream(trust).await?,
        };
        let mut http2 = options.http2;
        if options.tls {
            let secured = trust.secure(&route.server.host, stream, options.http2).await?;
            http2 = secured.get_ref().1.alpn_protocol() == Some(b"h2");
            stream = Box::new(secured);
        }
        let sender = if http2 { start_http2(stream).await? } else { start_http1(stream).await? };
        Ok(Self {
            route,
            socket_handle,
            is_reused: false,
            tls: options.tls,
            offered_http2: options.http2,
            forwarder,
            sender,
        })
    }

    pub(super) fn can_serve(&self, route: &Route, options: ConnectOptions) -> bool {
        self.route == *route
            && self.tls == options.tls
            && if options.http2 { self.offered_http2 } else { !self.is_multiplexed() }
            && !(options.upgrades && self.forwarder.is_some())
            && !self.is_closed()
    }

    /// Whether it takes several requests at once.
    pub(super) fn is_multiplexed(&self) -> bool {
        matches!(self.sender, Sender::Http2(_))
    }

    /// Another handle to the connection, if it is HTTP/2.
    pub(super) fn shared(&self) -> Option<Self> {
        let Sender::Http2(sender) = &self.sender else { return None };
        let route = self.route.clone();
        let socket_handle = self.socket_handle.clone();
        let sender = Sender::Http2(sender.clone());
        Some(Self { route, socket_handle, sender, is_reused: true, forwarder: None, ..*self })
    }

    pub(super) fn is_ready(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender) => sender.is_ready(),
            Sender::Http2(sender) => !sender.is_closed(),
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender) => sender.is_closed(),
            Sender::Http2(sender) => sender.is_closed(),
        }
    }

    /// Waits briefly for the previous exchange to end, and returns whether the connection is ready.
    pub(super) async fn wait_until_ready(&mut self) -> bool {
        match &mut self.sender {
            Sender::Http1(sender) => {
                matches!(timeout(READY_TIMEOUT, sender.ready()).await, Ok(Ok(())))
            }
            Sender::Http2(sender) => !sender.is_closed(),
        }
    }

    /// A scrubber for the proxy's password, if this connection adds that to a request.
    pub fn scrubber(&self) -> Option<Scrubber> {
        self.forwarder.as_ref()?.scrubber()
    }

    /// `head` has a `Host`, a path for its target, and no header that frames the body but its length. Over HTTP/1.1,
    /// `inform` gets each informational reply but `100 Continue`, which hyper gives the client by itself.
    pub async fn send(
        &mut self,
        mut head: Parts,
        upload: Upload,
        inform: impl Fn(StatusCode, &HeaderMap) + Send + Sync + 'static,
    ) -> Result<Response<Incoming>, SendFailure> {
        if let Err(error) = self.adapt(&mut head, &upload) {
            return Err(SendFailure { error, unsent: Some(upload), is_hang_up: false });
        }
        let mut request = Request::from_parts(head, upload);
        let consent =
            if self.is_multiplexed() { None } else { request.body_mut().wait_for_continue() };
        if consent.is_some() {
            request.headers_mut().insert(EXPECT, HeaderValue::from_static("100-continue"));
        }
        let go_on = consent.clone();
        hyper::ext::on_informational(&mut request, move |reply| {
            if reply.status() != StatusCode::CONTINUE {
                inform(reply.status(), reply.headers());
            } else if let Some(go_on) = &go_on {
                let _ = go_on.try_send(true);
            }
        });
        let sent = match &mut self.sender {
            Sender::Http1(sender) => sender.try_send_request(request).await,
            Sender::Http2(sender) => sender.try_send_request(request).await,
        };
        let response = sent.map_err(|mut failure| {
            let unsent = failure.take_message().map(Request::into_body);
            let error = failure.into_error();
            SendFailure {
                unsent,
                is_hang_up: !error.is_parse() && !error.is_user(),
                error: error.into(),
            }
        })?;
        if let Some(consent) = consent {
            let _ = consent.try_send(response.status().is_success());
        }
        match &self.forwarder {
            Some(proxy) if response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED => {
                Err(SendFailure {
                    error: proxy.refusal(response.status()),
                    unsent: None,
                    is_hang_up: false,
                })
            }
            _ => Ok(response),
        }
    }

    /// Rewrites the head for this connection's version of HTTP, and for its proxy if it has one.
    fn adapt(&self, head: &mut Parts, upload: &Upload) -> Result<(), BoxError> {
        if self.is_multiplexed() || self.forwarder.is_some() {
            let scheme = if self.tls { "https" } else { "http" };
            let host = head.headers.get(HOST).ok_or("the request has lost its host")?.to_str()?;
            head.uri = format!("{scheme}://{host}{}", head.uri).try_into()?;
        }
        // Many servers want a length on these even if they have no body.
        if upload.is_end_stream()
            && matches!(head.method, Method::POST | Method::PUT | Method::PATCH)
        {
            head.headers.insert(CONTENT_LENGTH, 0.into());
        }
        if self.scrubber().is_some() {
            head.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        if self.is_multiplexed() {
            head.version = Version::HTTP_2;
            head.headers.remove(HOST);
            return Ok(());
        }
        head.version = Version::HTTP_11;
        if let Some(proxy) = &self.forwarder {
            proxy.authorize(head);
        }
        let headers = &mut head.headers;
        if !headers.contains_key(CONTENT_LENGTH) && !upload.is_end_stream() {
            headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        if headers.contains_key(TE) {
            headers.append(CONNECTION, HeaderValue::from_static("te"));
        }
        // HTTP/2 lets a client split this header.
        let cookies: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
        if cookies.len() > 1 {
            headers.insert(COOKIE, cookies.join(&b"; "[..]).try_into()?);
        }
        Ok(())
    }
}

async fn start_http1(stream: Box<dyn Stream>) -> hyper::Result<Sender> {
    let (sender, connection) = http1::Builder::new()
        .preserve_header_case(true)
        // Clients accept these old forms, and get them in today's.
        .allow_obsolete_multiline_headers_in_responses(true)
        .allow_spaces_after_header_name_in_responses(true)
        .max_headers(limits::HEADERS)
        .max_header_size(limits::HEAD_BYTES)
        .max_buf_size(limits::BULK_BUFFER_BYTES)
        .handshake(TokioIo::new(stream))
        .await?;
    tokio::spawn(connection.with_upgrades());
    Ok(Sender::Http1(sender))
}

async fn start_http2(stream: Box<dyn Stream>) -> hyper::Result<Sender> {
    let (sender, connection) = http2::Builder::new(TokioExecutor::new())
        .max_header_list_size(limits::HEAD_BYTES as u32)
        .initial_stream_window_size(limits::SERVER_WINDOW.stream)
        .initial_connection_window_size(limits::SERVER_WINDOW.connection)
        .max_send_buf_size(limits::BUFFER_BYTES)
        .handshake(TokioIo::new(Batching::new(stream)))
        .await?;
    tokio::spawn(connection);
    Ok(Sender::Http2(sender))
}
