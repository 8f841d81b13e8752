//! Passes the log's lines to the gateway, which has the network and the `[telemetry.*]` targets.
//! Nothing here ever makes a decision or the log wait: what does not fit in the queue is dropped.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use bulkhead_bus::proto::Telemetry;
use bulkhead_bus::{Channel, ChannelError};

use crate::lock;

const MAX_QUEUE_BYTES: usize = 32 << 20;
/// A running gateway connects within this time.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(100);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

enum Item {
    Line(Vec<u8>),
    /// A marker is dropped once every line before it has been sent.
    Marker(#[expect(dead_code, reason = "only its drop is observed")] Sender<()>),
}

#[derive(Clone)]
pub struct Export {
    queue: Sender<Item>,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    channel: Mutex<Option<Arc<Channel>>>,
    connected: Condvar,
    queued_bytes: AtomicUsize,
}

impl Shared {
    /// If the gateway has gone, this waits for the next gateway to connect.
    fn send(&self, line: &Telemetry) {
        loop {
            let channel =
                self.connected.wait_while(lock(&self.channel), |channel| channel.is_none());
            let Some(channel) = channel.ok().and_then(|channel| channel.clone()) else { return };
            match channel.send(line) {
                Ok(()) => return,
                Err(ChannelError::Closed) => {
                    drop(lock(&self.channel).take_if(|current| Arc::ptr_eq(current, &channel)))
                }
                Err(error) => return tracing::warn!(%error, "a line of the log was not exported"),
            }
        }
    }
}

impl Export {
    pub fn start() -> std::io::Result<Self> {
        let (queue, items) = mpsc::channel();
        let shared = Arc::<Shared>::default();
        let sending = Arc::clone(&shared);
        std::thread::Builder::new().name("export".into()).spawn(move || {
            for item in items {
                let Item::Line(line) = item else { continue };
                sending.queued_bytes.fetch_sub(line.len(), Relaxed);
                sending.send(&Telemetry { line });
            }
        })?;
        Ok(Self { queue, shared })
    }

    pub fn send_to(&self, channel: Arc<Channel>) {
        *lock(&self.shared.channel) = Some(channel);
        self.shared.connected.notify_all();
    }

    pub fn offer(&self, lines: &[u8]) {
        if self.shared.queued_bytes.load(Relaxed) > MAX_QUEUE_BYTES {
            return tracing::warn!(
                bytes = lines.len(),
                "the exporter is behind, so records are not exported"
            );
        }
        let lines = lines.split_inclusive(|byte| *byte == b'\n');
        // The gateway has given the agent's own lines to the targets already.
        for line in lines.filter(|line| !bulkhead_audit_log::is_agents_line(line)) {
            self.shared.queued_bytes.fetch_add(line.len(), Relaxed);
            // The thread outlives every sender.
            let _ = self.queue.send(Item::Line(line.into()));
        }
    }

    /// Waits briefly until the queued lines have been sent, unless no gateway is running.
    pub fn drain(&self) {
        let Shared { channel, connected, .. } = &*self.shared;
        let waited =
            connected.wait_timeout_while(lock(channel), CONNECT_TIMEOUT, |it| it.is_none());
        let is_connected = waited.is_ok_and(|(channel, _)| channel.is_some());
        let (marker, reached) = mpsc::channel();
        if is_connected && self.queue.send(Item::Marker(marker)).is_ok() {
            let _ = reached.recv_timeout(DRAIN_TIMEOUT);
        }
    }
}
