//! Serves HTTP/2 on one socket: enforces its limits, and routes each path to a method.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use bulkhead_checkpoint::ProtocolViolation;
use bulkhead_policy::policy::STACK_BYTES;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;
use tonic::body::Body;

use super::{Admin, BACKOFF, Checkpoint, Service, health};
use crate::handler::RoleHandler;

/// Each checkpoint instance may have one connection for its calls and one for its session.
const MAX_CONNECTIONS: usize = 2 * bulkhead_checkpoint::MAX_INSTANCES;
/// The limit over all of a socket's connections.
const MAX_STREAMS: usize = 2048;
/// A client keeps further calls back until one has ended.
const MAX_STREAMS_OF_A_CONNECTION: u32 = 512;

/// A stream's place among [`MAX_STREAMS`]. Work that can outlast the stream keeps it.
pub type Place = Arc<OwnedSemaphorePermit>;

struct Server {
    service: Service,
    streams: Arc<Semaphore>,
}

pub fn run(listener: std::os::unix::net::UnixListener, service: Service) -> io::Result<()> {
    // Blocking work runs on a single further thread, since a role's requests are served one at a
    // time in any case.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(1)
        .thread_name("grpc-deciding")
        .thread_stack_size(STACK_BYTES)
        .build()?;
    let server = Arc::new(Server { service, streams: Semaphore::new(MAX_STREAMS).into() });
    server.handler().peers.wait();
    listener.set_nonblocking(true)?;
    runtime.block_on(async {
        let listener = UnixListener::from_std(listener)?;
        let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(BACKOFF).await;
                continue;
            };
            match Arc::clone(&connections).try_acquire_owned() {
                Ok(place) => drop(tokio::spawn(Arc::clone(&server).converse(stream, place))),
                Err(_) => {
                    server.note(ProtocolViolation::TooMany(MAX_CONNECTIONS, "gRPC connections"))
                }
            }
        }
    })
}

impl Server {
    async fn converse(self: Arc<Self>, stream: UnixStream, _place: OwnedSemaphorePermit) {
        let answer = service_fn(|request: Request<hyper::body::Incoming>| {
            let server = Arc::clone(&self);
            async move { Ok::<_, Infallible>(server.answer(request.map(Body::new)).await) }
        });
        let ended = http2::Builder::new(TokioExecutor::new())
            .max_concurrent_streams(MAX_STREAMS_OF_A_CONNECTION)
            .serve_connection(TokioIo::new(stream), answer)
            .await;
        if ended.is_err_and(|error| is_protocol_error(&error)) {
            self.note(ProtocolViolation::Malformed);
        }
    }

    async fn answer(&self, request: Request<Body>) -> Response<Body> {
        let Ok(place) = Arc::clone(&self.streams).try_acquire_owned().map(Arc::new) else {
            let breach = ProtocolViolation::TooMany(MAX_STREAMS, "gRPC calls");
            self.note(breach);
            return Status::resource_exhausted(breach.to_string()).into_http();
        };
        let uri = request.uri().clone();
        let response = match (uri.path().rsplit_once('/'), &self.service) {
            (Some(("/grpc.health.v1.Health", method)), service) => {
                let name = match service {
                    Service::Admin(_) => "bulkhead.v1.Admin",
                    Service::Checkpoint(_) => "bulkhead.v1.Decider",
                };
                health::answer(self.handler(), name, method, request).await
            }
            (Some(("/bulkhead.v1.Admin", method)), Service::Admin(admin)) => {
                admin.answer(method, request, Arc::clone(&place)).await
            }
            (Some(("/bulkhead.v1.Decider", method)), Service::Checkpoint(checkpoint)) => {
                checkpoint.answer(method, request, Arc::clone(&place)).await
            }
            _ => None,
        };
        let Some(response) = response else {
            return Status::unimplemented("this socket has no such method").into_http();
        };
        response.map(|body| {
            Body::new(body.map_frame(move |frame| {
                let _until_the_body_ends = &place;
                frame
            }))
        })
    }

    fn handler(&self) -> &RoleHandler {
        match &self.service {
            Service::Admin(Admin { handler, .. })
            | Service::Checkpoint(Checkpoint { handler, .. }) => handler,
        }
    }

    /// Logs a checkpoint's protocol violation. The operator is not a checkpoint, so theirs are not
    /// logged.
    fn note(&self, breach: ProtocolViolation) {
        if let Service::Checkpoint(checkpoint) = &self.service {
            checkpoint.handler.note(breach);
        }
    }
}

/// Tells a protocol error from a client that has gone, which shows as an I/O error or one that the
/// client announced.
fn is_protocol_error(error: &hyper::Error) -> bool {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref());
    cause.is_some_and(h2::Error::is_library)
}
