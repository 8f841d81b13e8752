//! One `[telemetry.*]` target, with a bounded queue and a thread of its own.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use bulkhead_checkpoint::proto::egress_setup;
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
use crate::target::Server;
use crate::upstream::Connector;
use crate::{BoxError, lock};

/// The limit of each queue. The agent's records have their own, so that they cannot crowd out the
/// box's.
const MAX_QUEUE_BYTES: usize = 16 << 20;
/// What has gathered is sent together, up to this size. Collectors commonly take 4 MiB.
const BATCH_BYTES: usize = 1 << 20;
const POST_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Target {
    settings: Arc<egress_setup::Target>,
    shared: Arc<(Mutex<Queues>, Condvar)>,
}

#[derive(Default)]
struct Queues {
    /// The box's batches, then the agent's.
    batches: [VecDeque<(Signal, Vec<u8>)>; 2],
    is_sending: bool,
    dropped: u64,
}

impl Queues {
    fn is_empty(&self) -> bool {
        self.batches.iter().all(VecDeque::is_empty)
    }

    /// Two requests of one signal, joined, are one request in protobuf and two lines in a file.
    fn add(&mut self, from_agent: bool, signal: Signal, bytes: Vec<u8>) {
        let [own, agents] = &mut self.batches;
        let batches = if from_agent { agents } else { own };
        if batches.iter().map(|(_, batch)| batch.len()).sum::<usize>() > MAX_QUEUE_BYTES {
            self.dropped += 1;
            return;
        }
        match batches
            .iter_mut()
            .rfind(|(kind, _)| *kind == signal)
            .filter(|(_, batch)| batch.len() < BATCH_BYTES)
        {
            Some((_, batch)) => batch.extend(bytes),
            None => batches.push_back((signal, bytes)),
        }
    }
}

type Sink = Box<dyn FnMut(Signal, Vec<u8>) -> Result<(), BoxError> + Send>;

impl Target {
    pub fn start(
        settings: egress_setup::Target,
        files: &mut impl Iterator<Item = OwnedFd>,
        connector: &Arc<Connector>,
    ) -> Result<Self, BoxError> {
        let settings = Arc::new(settings);
        let mut sink: Sink = if settings.url.is_some() {
            let runtime = Handle::current();
            let connector = Arc::clone(connector);
            let settings = Arc::clone(&settings);
            Box::new(move |signal, body| {
                runtime.block_on(async {
                    timeout(POST_TIMEOUT, post(&connector, &settings, signal, body)).await
                })?
            })
        } else {
            let file = File::from(files.next().ok_or("a target has neither a URL nor a file")?);
            Box::new(move |_, line| append(&file, &line))
        };
        let shared = Arc::<(Mutex<Queues>, Condvar)>::default();
        let name = settings.name.clone();
        let sending = Arc::clone(&shared);
        std::thread::Builder::new().name("target".into()).spawn(move || {
            let (queues, changed) = &*sending;
            while let Ok(mut waiting) = changed.wait_while(lock(queues), |queues| queues.is_empty())
            {
                let next = waiting.batches.iter_mut().find_map(VecDeque::pop_front);
                let dropped = std::mem::take(&mut waiting.dropped);
                waiting.is_sending = true;
                drop(waiting);
                if dropped > 0 {
                    tracing::warn!(
                        target = name,
                        dropped,
                        "the target is behind, so payloads were dropped"
                    );
                }
                if let Some(Err(error)) = next.map(|(signal, bytes)| sink(signal, bytes)) {
                    tracing::warn!(target = name, %error, "records were not exported");
                }
                lock(queues).is_sending = false;
                changed.notify_all();
            }
        })?;
        Ok(Self { settings, shared })
    }

    pub fn offer(&self, payload: &Payload) {
        let encode = |payload: Payload| {
            if self.settings.url.is_some() {
                payload.into_protobuf()
            } else {
                Some(payload.to_line())
            }
        };
        if let Some(bytes) = payload.select(&self.settings).and_then(encode) {
            let (queues, changed) = &*self.shared;
            lock(queues).add(payload.from_agent, payload.signal, bytes);
            changed.notify_all();
        }
    }

    pub fn drain(&self, deadline: Instant) {
        let (queues, changed) = &*self.shared;
        let left = deadline.saturating_duration_since(Instant::now());
        let waited = changed.wait_timeout_while(lock(queues), left, |queues| {
            queues.is_sending || !queues.is_empty()
        });
        if waited.is_ok_and(|(_, wait)| wait.timed_out()) {
            tracing::warn!(target = self.settings.name, "stopping with records not yet exported");
        }
    }
}

fn append(mut file: &File, line: &[u8]) -> Result<(), BoxError> {
    let before = file.metadata()?.len();
    file.write_all(line).or_else(|error| file.set_len(before).and(Err(error)))?;
    Ok(file.sync_data()?)
}

async fn post(
    connector: &Connector,
    target: &egress_setup::Target,
    signal: Signal,
    body: Vec<u8>,
) -> Result<(), BoxError> {
    let base: Uri = target.url.as_deref().unwrap_or_default().parse()?;
    let tls = base.scheme_str() == Some("https");
    let authority = base.authority().ok_or("the URL has no host")?;
    let host = bulkhead_canonical::canonical_host(authority.host())?;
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
        connector.dialer.dial_undecided(&server, tls).await?.into_stream(&connector.trust).await?;
    if tls {
        send(connector.trust.secure(&server.host, socket, false).await?, request).await
    } else {
        send(socket, request).await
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_agent_cannot_crowd_out_the_boxs_records_which_are_sent_together() {
        let mut queues = Queues::default();
        for _ in 0..20 {
            queues.add(true, Signal::Logs, vec![0; 1 << 20]);
        }
        for (signal, bytes) in [(Signal::Logs, "a"), (Signal::Spans, "b"), (Signal::Logs, "c")] {
            queues.add(false, signal, bytes.into());
        }
        assert_eq!(queues.batches[0], [(Signal::Logs, "ac".into()), (Signal::Spans, "b".into())]);
        assert_eq!((queues.batches[1].len(), queues.dropped), (17, 3));
    }
}
