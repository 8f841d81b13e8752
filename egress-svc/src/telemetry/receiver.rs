//! The loopback port to which the agent exports OTLP.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::{Signal, Telemetry};
use crate::limits;
use crate::threads::BlockingPool;

const CONNECTIONS: usize = 16;
const BODY_BYTES: usize = 1 << 20;
/// The timeout for a request's head, and again for its body.
const READ_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn accept(telemetry: Arc<Telemetry>, (listener, prefix): (TcpListener, String)) {
    let slots = Arc::new(Semaphore::new(CONNECTIONS));
    let relays = BlockingPool::new(1);
    while let Ok(slot) = Arc::clone(&slots).acquire_owned().await {
        let (stream, _) = crate::accept(&listener).await;
        let telemetry = Arc::clone(&telemetry);
        let relays = relays.clone();
        let prefix = prefix.clone();
        let service = service_fn(move |request: Request<Incoming>| {
            let (start, rest) =
                request.uri().path().split_at_checked(prefix.len()).unwrap_or_default();
            let is_ours = bool::from(start.as_bytes().ct_eq(prefix.as_bytes()));
            let signal = Signal::ALL.into_iter().find(|signal| is_ours && signal.path() == rest);
            answer(Arc::clone(&telemetry), relays.clone(), signal, request)
        });
        let mut builder = http1::Builder::new();
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(READ_TIMEOUT)
            .max_buf_size(limits::BUFFER_BYTES);
        let connection = builder.serve_connection(TokioIo::new(stream), service);
        tokio::spawn(async move { drop((connection.await, slot)) });
    }
}

/// A payload that is dropped still gets 200, or an exporter would send it again.
async fn answer(
    telemetry: Arc<Telemetry>,
    relays: BlockingPool,
    signal: Option<Signal>,
    request: Request<Incoming>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let mut response = Response::new(Full::from("{}"));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    let signal = if request.method() == Method::POST { signal } else { None };
    let Some(signal) = signal else {
        *response.status_mut() = StatusCode::NOT_FOUND;
        return Ok(response);
    };
    let content_type = request.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let is_json = content_type.is_some_and(|value| value.to_ascii_lowercase().contains("json"));
    match timeout(READ_TIMEOUT, Limited::new(request.into_body(), BODY_BYTES).collect()).await {
        Ok(Ok(body)) => {
            drop(relays.run(move || telemetry.relay(signal, &body.to_bytes(), is_json)).await)
        }
        _ => telemetry.note_drop("too large or too slow"),
    }
    Ok(response)
}
