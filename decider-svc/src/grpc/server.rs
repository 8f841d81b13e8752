//! Serves HTTP/2 on one socket: enforces its limits, and passes each call to a generated server.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use bulkhead_bus::{MAX_INSTANCES, MAX_MESSAGE_BYTES, ProtocolViolation};
use bulkhead_policy::policy::STACK_BYTES;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::body::Body;
use tonic::codegen::Service as _;
use tonic::{Code, Status};
use tonic_health::pb::health_server::{self, HealthServer};

use super::admin::{Admin, admin_server};
use super::checkpoint::{Checkpoint, decider_server};
use super::health::Health;
use super::{BACKOFF, unread};
use crate::handler::RoleHandler;

/// Each checkpoint instance may have one connection for its calls and one for its session.
const MAX_CONNECTIONS: usize = 2 * MAX_INSTANCES;
/// The limit over all of a socket's connections.
const MAX_STREAMS: usize = 2048;
/// A client keeps further calls back until one has ended.
const MAX_STREAMS_PER_CONNECTION: u32 = 512;

/// What a socket serves beside the health service.
pub enum Service {
    Admin(admin_server::AdminServer<Admin>),
    Decider(decider_server::DeciderServer<Checkpoint>),
}

pub struct Server {
    handler: RoleHandler,
    service: Service,
    health: HealthServer<Health>,
    streams: Arc<Semaphore>,
    unread_bytes: Arc<Semaphore>,
}

impl Server {
    pub fn new(handler: RoleHandler, service: Service) -> Self {
        let name = match service {
            Service::Admin(_) => admin_server::SERVICE_NAME,
            Service::Decider(_) => decider_server::SERVICE_NAME,
        };
        let health = HealthServer::new(Health { handler: handler.clone(), service: name })
            .max_decoding_message_size(MAX_MESSAGE_BYTES);
        let streams = Semaphore::new(MAX_STREAMS).into();
        let unread_bytes = Semaphore::new(unread::MAX_UNREAD_BYTES).into();
        Self { handler, service, health, streams, unread_bytes }
    }

    /// Returns only if the socket cannot be served.
    pub fn run(self, listener: std::os::unix::net::UnixListener) -> io::Result<()> {
        // Blocking work runs on a single further thread, since a role's requests are served one at
        // a time in any case.
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(1)
            .thread_name("grpc-deciding")
            .thread_stack_size(STACK_BYTES)
            .build()?;
        self.handler.peers.wait();
        listener.set_nonblocking(true)?;
        runtime.block_on(Arc::new(self).accept(listener))
    }

    async fn accept(self: Arc<Self>, listener: std::os::unix::net::UnixListener) -> io::Result<()> {
        let listener = UnixListener::from_std(listener)?;
        let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(BACKOFF).await;
                continue;
            };
            match Arc::clone(&connections).try_acquire_owned() {
                Ok(slot) => drop(tokio::spawn(Arc::clone(&self).serve_connection(stream, slot))),
                Err(_) => self.log(ProtocolViolation::TooMany(MAX_CONNECTIONS, "gRPC connections")),
            }
        }
    }

    async fn serve_connection(self: Arc<Self>, stream: UnixStream, _slot: OwnedSemaphorePermit) {
        let service = service_fn(|request: Request<hyper::body::Incoming>| {
            let server = Arc::clone(&self);
            async move { Ok::<_, Infallible>(server.serve_call(request.map(Body::new)).await) }
        });
        let ended = http2::Builder::new(TokioExecutor::new())
            .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
            .serve_connection(TokioIo::new(stream), service)
            .await;
        if ended.is_err_and(|error| is_protocol_error(&error)) {
            self.log(ProtocolViolation::Malformed);
        }
    }

    async fn serve_call(&self, mut request: Request<Body>) -> Response<Body> {
        let Ok(slot) = Arc::clone(&self.streams).try_acquire_owned().map(Arc::new) else {
            let violation = ProtocolViolation::TooMany(MAX_STREAMS, "gRPC calls");
            self.log(violation);
            return Status::resource_exhausted(violation.to_string()).into_http();
        };
        // The request and the reply share the slot, since work on a request can outlast its stream.
        request.extensions_mut().insert(Arc::clone(&slot));
        self.route(request).await.map(|body| {
            Body::new(body.map_frame(move |frame| {
                let _slot = &slot;
                frame
            }))
        })
    }

    async fn route(&self, mut request: Request<Body>) -> Response<Body> {
        let uri = request.uri().clone();
        let (name, method) = uri.path().trim_start_matches('/').split_once('/').unwrap_or_default();
        // These two last as long as their checkpoint, and their number is bounded instead.
        if !matches!(method, "Attend" | "Export") {
            request = request.map(|body| unread::meter(body, Arc::clone(&self.unread_bytes)));
        }
        let Ok(response) = match (name, &self.service) {
            (health_server::SERVICE_NAME, _) => self.health.clone().call(request).await,
            (admin_server::SERVICE_NAME, Service::Admin(it)) => it.clone().call(request).await,
            (decider_server::SERVICE_NAME, Service::Decider(it)) => it.clone().call(request).await,
            _ => return Status::unimplemented("this socket has no such method").into_http(),
        };
        // tonic answers a request that it cannot decode with `INTERNAL`, though the client is at fault.
        match Status::from_header_map(response.headers()).map(|status| status.code()) {
            Some(Code::Internal) => {
                Status::invalid_argument("the request is malformed").into_http()
            }
            _ => response,
        }
    }

    /// The operator is not a checkpoint, so their violations are not logged.
    fn log(&self, violation: ProtocolViolation) {
        if let Service::Decider(_) = self.service {
            self.handler.log_violation(violation);
        }
    }
}

/// Tells a protocol error from a client that has gone, which shows as an I/O error or one that the
/// client announced.
fn is_protocol_error(error: &hyper::Error) -> bool {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref());
    cause.is_some_and(h2::Error::is_library)
}

#[cfg(test)]
mod tests {
    use bulkhead_bus::proto::Role;
    use bulkhead_policy::record::Record;
    use bytes::Bytes;
    use http_body_util::Full;

    use super::*;
    use crate::audit::Log;

    const CHECK: &str = "/grpc.health.v1.Health/Check";

    fn server() -> Server {
        let first = Record::control("box_started", "box", None);
        let log = Log::start("box", "run", first, None, None, None, |_| Ok(())).unwrap().into();
        let handler =
            RoleHandler { role: Role::Mcp, log, export: None, peers: Arc::default(), ahead: None };
        Server::new(handler.clone(), Service::Decider(Checkpoint::server(handler)))
    }

    async fn refusal(server: &Server, path: &str, message: &[u8]) -> Code {
        let framed = [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat();
        let request = Request::post(path).body(Body::new(Full::new(Bytes::from(framed))));
        let response = server.serve_call(request.unwrap()).await;
        Status::from_header_map(response.headers()).unwrap().code()
    }

    #[tokio::test]
    async fn a_malformed_request_or_an_unknown_method_gets_its_status() {
        let server = server();
        assert_eq!(refusal(&server, CHECK, b"\xff").await, Code::InvalidArgument);
        for path in ["/", "/bulkhead.v1.Admin/Status", "/bulkhead.v1.Decider/Other"] {
            assert_eq!(refusal(&server, path, b"").await, Code::Unimplemented, "{path}");
        }
    }

    #[tokio::test]
    async fn a_health_request_counts_against_the_memory_for_unread_calls() {
        let server = server();
        let unknown_service = b"\x0a\x01x";
        assert_eq!(refusal(&server, CHECK, unknown_service).await, Code::NotFound);
        server.unread_bytes.forget_permits(unread::MAX_UNREAD_BYTES);
        assert_eq!(refusal(&server, CHECK, unknown_service).await, Code::ResourceExhausted);
    }
}
