//! The files checkpoint's quicker ways to the decider, for a caller that waits at every file.
//!
//! A lane carries the bus's own messages with none of its threads in between. A ledger takes the uses of
//! leases, which wait for no answer at all.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bulkhead_proto::v1::{Ask, Leases, Reply, Request};
use bulkhead_proto::{Channel, ChannelError};

use crate::{BusError, DEADLINE, Spinner, lock};

/// With `SEND_TIME`, the second that a lease may last.
pub const LEASE_TIME: Duration = Duration::from_millis(900);
/// How long a use waits for room in a ledger.
const SEND_TIME: Duration = Duration::from_millis(90);
/// Further concurrent calls take the bus.
const MAX_LANES: usize = 8;
/// The most that one use may take in a ledger. The kernel queues this much whole or not at all.
pub const MAX_USE_BYTES: usize = 8 << 10;
/// Most replies come within this, and sleeping and waking would take as long again.
const SPIN_TIME: Duration = Duration::from_micros(100);

/// To one run of the decider.
pub(crate) struct Lanes {
    endpoint: String,
    /// A lane has one request in flight, so each concurrent call takes its own. It is connected at its first use.
    idle: Mutex<Vec<Option<Channel>>>,
    ledger: Mutex<Option<Arc<Ledger>>>,
    spinner: Spinner,
}

struct Ledger {
    link: Channel,
    term: u64,
    has_ended: AtomicBool,
}

/// For the asks that one call to [`Client::foresee`](crate::Client::foresee) was granted.
#[derive(Clone)]
pub struct Lease {
    ledger: Arc<Ledger>,
    until: Instant,
}

pub fn lane_socket(endpoint: &str) -> PathBuf {
    Path::new(endpoint).with_file_name("lane.sock")
}

pub fn ledger_socket(endpoint: &str) -> PathBuf {
    Path::new(endpoint).with_file_name("ledger.sock")
}

impl Lanes {
    /// `None` if the decider offers this role none.
    pub fn open(endpoint: &str) -> Option<Self> {
        let first = connect(&lane_socket(endpoint)).ok()?;
        let idle: Vec<_> = (1..MAX_LANES).map(|_| None).chain([Some(first)]).collect();
        Some(Self {
            endpoint: endpoint.into(),
            idle: idle.into(),
            ledger: None.into(),
            spinner: Spinner::default(),
        })
    }

    /// `None` if every lane is taken.
    pub fn call(&self, request: &Request) -> Option<Result<Reply, BusError>> {
        let idle = lock(&self.idle).pop()?;
        let call = || {
            let lane = idle.map_or_else(|| connect(&lane_socket(&self.endpoint)), Ok)?;
            lane.send(request)?;
            self.spinner.wait_for(&lane, SPIN_TIME);
            Ok((lane.receive()?, lane))
        };
        let (reply, lane) = match call() {
            Ok((reply, lane)) => (Ok(reply), Some(lane)),
            Err(ChannelError::Malformed(_)) => (Err(BusError::Malformed), None),
            Err(ChannelError::TimedOut) => (Err(nng::Error::TimedOut.into()), None),
            Err(_) => (Err(BusError::Stopped), None),
        };
        lock(&self.idle).push(lane);
        Some(reply)
    }

    /// `None` if the term is over already.
    pub fn lease(&self, term: u64, asked_at: Instant) -> Option<Lease> {
        let mut kept = lock(&self.ledger);
        if kept.as_ref().is_none_or(|ledger| ledger.term != term || ledger.has_ended.load(Relaxed))
        {
            let link = connect(&ledger_socket(&self.endpoint)).ok()?;
            let Leases { term, .. } = link.receive().ok()?;
            link.set_send_timeout(Some(SEND_TIME)).ok()?;
            *kept = Some(Arc::new(Ledger { link, term, has_ended: false.into() }));
        }
        let ledger = kept.clone().filter(|ledger| ledger.term == term)?;
        Some(Lease { ledger, until: asked_at + LEASE_TIME })
    }

    pub fn end_leases(&self) {
        lock(&self.ledger).take().inspect(|ledger| ledger.end());
    }
}

impl Ledger {
    fn end(&self) {
        self.has_ended.store(true, Relaxed);
        self.link.close();
    }
}

impl Lease {
    pub fn has_ended(&self) -> bool {
        Instant::now() >= self.until || self.ledger.has_ended.load(Relaxed)
    }

    /// Whether the effect may go ahead. If so, the decider has the use, whatever becomes of this process.
    #[must_use]
    pub fn admits(&self, ask: &Ask) -> bool {
        !self.has_ended()
            && prost::Message::encoded_len(ask) <= MAX_USE_BYTES
            && self.ledger.link.send(ask).inspect_err(|_| self.ledger.end()).is_ok()
            // It may have waited behind other threads.
            && Instant::now() < self.until + SEND_TIME
    }
}

fn connect(socket: &Path) -> Result<Channel, ChannelError> {
    let link = Channel::from(UnixStream::connect(socket)?);
    link.set_send_timeout(Some(DEADLINE))?;
    link.set_receive_timeout(Some(DEADLINE))?;
    Ok(link)
}
