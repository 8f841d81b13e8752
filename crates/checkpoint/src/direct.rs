//! The files checkpoint's faster paths to the decider. Its callers wait for a verdict at every
//! file, so latency matters.
//!
//! A direct channel (`lane.sock`) carries the bus's messages without nng's threads in between. The
//! lease-use stream (`ledger.sock`) reports each use of a lease, and waits for no answer at all.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bulkhead_proto::v1::{Ask, Leases, Reply, Request};
use bulkhead_proto::{Channel, ChannelError};

use crate::{BusError, DEADLINE, MAX_USE_BYTES, Spinner, lock, sockets};

/// How long a lease may be used. With `SEND_TIMEOUT` added, this stays within the contract's one
/// second.
pub const LEASE_TIME: Duration = Duration::from_millis(900);
/// How long a use waits for room in the lease-use stream.
const SEND_TIMEOUT: Duration = Duration::from_millis(90);
/// Further concurrent calls take the bus.
const MAX_DIRECT_CHANNELS: usize = 8;
/// Most replies come within this, and sleeping and waking would take as long again.
const SPIN_TIME: Duration = Duration::from_micros(100);

/// The direct channels and the lease-use stream to one run of the decider.
pub(crate) struct DirectChannels {
    endpoint: String,
    /// A channel has one request in flight, so each concurrent call takes its own. It is connected
    /// at its first use.
    idle: Mutex<Vec<Option<Channel>>>,
    use_stream: Mutex<Option<Arc<LeaseUseStream>>>,
    spinner: Spinner,
}

struct LeaseUseStream {
    channel: Channel,
    /// The decider starts a new term to revoke every lease, as when the policy changes.
    term: u64,
    has_ended: AtomicBool,
}

/// A short-lived permit for the asks that one call to [`Client::request_leases`](crate::Client::request_leases)
/// was granted.
#[derive(Clone)]
pub struct Lease {
    use_stream: Arc<LeaseUseStream>,
    until: Instant,
}

impl DirectChannels {
    /// Returns `None` if the decider offers this role no direct channel.
    pub fn open(endpoint: &str) -> Option<Self> {
        let first = connect(&sockets::direct(endpoint)).ok()?;
        let idle: Vec<_> = (1..MAX_DIRECT_CHANNELS).map(|_| None).chain([Some(first)]).collect();
        Some(Self {
            endpoint: endpoint.into(),
            idle: idle.into(),
            use_stream: None.into(),
            spinner: Spinner::default(),
        })
    }

    /// Returns `None` if every channel is in use.
    pub fn call(&self, request: &Request) -> Option<Result<Reply, BusError>> {
        let idle = lock(&self.idle).pop()?;
        let call = || {
            let channel = idle.map_or_else(|| connect(&sockets::direct(&self.endpoint)), Ok)?;
            channel.send(request)?;
            self.spinner.wait_for(&channel, SPIN_TIME);
            Ok((channel.receive()?, channel))
        };
        let (reply, channel) = match call() {
            Ok((reply, channel)) => (Ok(reply), Some(channel)),
            Err(ChannelError::Malformed(_)) => (Err(BusError::Malformed), None),
            Err(ChannelError::TimedOut) => (Err(nng::Error::TimedOut.into()), None),
            Err(_) => (Err(BusError::Stopped), None),
        };
        lock(&self.idle).push(channel);
        Some(reply)
    }

    /// Returns `None` if the term is already over.
    pub fn lease(&self, term: u64, asked_at: Instant) -> Option<Lease> {
        let mut current = lock(&self.use_stream);
        if current.as_ref().is_none_or(|it| it.term != term || it.has_ended.load(Relaxed)) {
            let channel = connect(&sockets::lease_uses(&self.endpoint)).ok()?;
            let Leases { term, .. } = channel.receive().ok()?;
            channel.set_send_timeout(Some(SEND_TIMEOUT)).ok()?;
            *current = Some(Arc::new(LeaseUseStream { channel, term, has_ended: false.into() }));
        }
        let use_stream = current.clone().filter(|use_stream| use_stream.term == term)?;
        Some(Lease { use_stream, until: asked_at + LEASE_TIME })
    }

    pub fn end_leases(&self) {
        if let Some(use_stream) = lock(&self.use_stream).take() {
            use_stream.end();
        }
    }
}

impl LeaseUseStream {
    fn end(&self) {
        self.has_ended.store(true, Relaxed);
        self.channel.close();
    }
}

impl Lease {
    /// What the lease permits stays permitted for as long as the decider is in this term.
    pub fn term(&self) -> u64 {
        self.use_stream.term
    }

    pub fn has_ended(&self) -> bool {
        Instant::now() >= self.until || self.use_stream.has_ended.load(Relaxed)
    }

    /// Whether the effect may go ahead. If so, the decider has the use, whatever becomes of this process.
    #[must_use]
    pub fn admits(&self, ask: &Ask) -> bool {
        !self.has_ended()
            && prost::Message::encoded_len(ask) <= MAX_USE_BYTES
            && self.use_stream.channel.send(ask).inspect_err(|_| self.use_stream.end()).is_ok()
            // The send may have waited behind other threads, so the time is checked again.
            && Instant::now() < self.until + SEND_TIMEOUT
    }
}

fn connect(socket: &Path) -> Result<Channel, ChannelError> {
    let channel = Channel::from(UnixStream::connect(socket)?);
    channel.set_send_timeout(Some(DEADLINE))?;
    channel.set_receive_timeout(Some(DEADLINE))?;
    Ok(channel)
}
