//! One `[telemetry.*]` target, with a bounded queue and a thread of its own.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use bulkhead_bus::proto::egress_setup;
use bytes::Bytes;
use http::header::{CONTENT_TYPE, HOST};
use http::{HeaderValue, Request, Uri};
use http_body_util::Full;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::{Payload, Signal};
use crate::BoxError;
use crate::gateway::Gateway;
use crate::target::Server;

const MAX_QUEUE_BYTES: usize = 16 << 20;
const POST_TIME: Duration = Duration::from_secs(4);

pub struct Target {
    settings: Arc<egress_setup::Target>,
    queue: Sender<Item>,
    queued_bytes: Arc<AtomicUsize>,
}

enum Item {
    Export(Signal, Vec<u8>),
    /// Answered once all before it is done.
    Marker(Sender<()>),
}

type Sink = Box<dyn FnMut(Signal, Vec<u8>) -> Result<(), BoxError> + Send>;

impl Target {
    pub fn start(
        settings: egress_setup::Target,
        files: &mut impl Iterator<Item = OwnedFd>,
        gateway: &Arc<Gateway>,
    ) -> Result<Self, BoxError> {
        let settings = Arc::new(settings);
        let mut sink: Sink = if settings.url.is_some() {
            let (runtime, gateway, settings) =
                (Handle::current(), Arc::clone(gateway), Arc::clone(&settings));
            Box::new(move |signal, body| {
                runtime.block_on(async {
                    timeout(POST_TIME, post(&gateway, &settings, signal, body)).await
                })?
            })
        } else {
            let file = File::from(files.next().ok_or("a target has neither a URL nor a file")?);
            Box::new(move |_, line| append(&file, &line))
        };
        let ((queue, items), queued_bytes) = (mpsc::channel(), Arc::<AtomicUsize>::default());
        let (name, taken) = (settings.name.clone(), Arc::clone(&queued_bytes));
        std::thread::Builder::new().name("target".into()).spawn(move || {
            for item in items {
                match item {
                    Item::Marker(reached) => drop(reached.send(())),
                    Item::Export(signal, bytes) => {
                        taken.fetch_sub(bytes.len(), Relaxed);
                        if let Err(error) = sink(signal, bytes) {
                            tracing::warn!(target = name, %error, "records were not exported");
                        }
                    }
                }
            }
        })?;
        Ok(Self { settings, queue, queued_bytes })
    }

    pub fn offer(&self, payload: &Payload) {
        if self.queued_bytes.load(Relaxed) > MAX_QUEUE_BYTES {
            return tracing::warn!(
                target = self.settings.name,
                "the target is behind, so records are dropped"
            );
        }
        let encode = |payload: Payload| {
            if self.settings.url.is_some() {
                payload.into_protobuf()
            } else {
                Some(payload.to_line())
            }
        };
        if let Some(bytes) = payload.select(&self.settings).and_then(encode) {
            self.queued_bytes.fetch_add(bytes.len(), Relaxed);
            // The thread outlives the sender.
            let _ = self.queue.send(Item::Export(payload.signal, bytes));
        }
    }

    pub fn drain(&self, deadline: Instant) {
        let (marker, reached) = mpsc::channel();
        let _ = self.queue.send(Item::Marker(marker));
        if reached.recv_timeout(deadline.saturating_duration_since(Instant::now())).is_err() {
            tracing::warn!(target = self.settings.name, "stopping with records not yet exported");
        }
    }
}

fn append(mut file: &File, line: &[u8]) -> Result<(), BoxError> {
    let before = file.metadata()?.len();
    file.write_all(line).or_else(|error| file.set_len(before).and(Err(error)))?;
    Ok(file.sync_data()?)
}

/// The operator chose this destination, so neither the policy nor the address floors are asked.
async fn post(
    gateway: &Gateway,
    target: &egress_setup::Target,
    signal: Signal,
    body: Vec<u8>,
) -> Result<(), BoxError> {
    let base: Uri = target.url.as_deref().unwrap_or_default().parse()?;
    let (tls, authority) =
        (base.scheme_str() == Some("https"), base.authority().ok_or("the URL has no host")?);
    let host = bulkhead_destination::canonical_host(authority.host())?;
    let server = Server { host, port: authority.port_u16().unwrap_or(if tls { 443 } else { 80 }) };
    let mut request =
        Request::post(format!("{}{}", base.path().trim_end_matches('/'), signal.path()))
            .header(HOST, authority.as_str())
            .header(CONTENT_TYPE, "application/x-protobuf");
    if !target.header.is_empty() {
        request = request
            .header(&target.header, HeaderValue::from_bytes(target.header_value.as_bytes())?);
    }
    let request = request.body(Full::from(body))?;
    let socket =
        tokio::net::TcpStream::connect(gateway.dialer.addresses(&server).await?.0.as_slice())
            .await?;
    match tls {
        true => send(gateway.trust.secure(&server.host, socket).await?, request).await,
        false => send(socket, request).await,
    }
}

async fn send(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Full<Bytes>>,
) -> Result<(), BoxError> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let mut driver = JoinSet::new();
    driver.spawn(connection);
    let status = sender.send_request(request).await?.status();
    if status.is_success() { Ok(()) } else { Err(format!("it answered {status}").into()) }
}
