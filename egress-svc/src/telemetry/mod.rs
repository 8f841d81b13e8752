//! Exports the box's records to the `[telemetry.*]` targets, and relays the agent's own telemetry.
//! None of it is on the path of a request or a decision.

mod payload;
mod receiver;
mod target;

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, Once};
use std::time::{Duration, Instant};

use bulkhead_checkpoint::proto::{self, egress_setup};
use bulkhead_checkpoint::{Channel, ChannelError};
use tokio::net::TcpListener;

use crate::upstream::Connector;
use crate::{BoxError, lock};
use payload::{Payload, Signal};
use target::Target;

/// How long all targets together have to export what is queued, when the box stops.
const DRAIN_TIME: Duration = Duration::from_secs(4);

const RECONNECT_PAUSE: Duration = Duration::from_millis(20);

pub struct Telemetry {
    /// The channel to the decider. It is opened on first use, and again after it has ended.
    decider: Mutex<Option<Arc<Channel>>>,
    socket: PathBuf,
    targets: Vec<Target>,
    box_id: String,
    run_id: String,
    relays_to_log: bool,
    first_drop: Once,
}

pub struct Settings {
    pub targets: Vec<egress_setup::Target>,
    /// One for each target that has no URL.
    pub files: Vec<OwnedFd>,
    pub box_id: String,
    pub run_id: String,
    pub relays_to_log: bool,
}

impl Telemetry {
    /// Must run on the gateway's runtime. The returned function waits for what is still to be exported.
    pub fn start(
        settings: Settings,
        socket: PathBuf,
        receivers: Vec<(TcpListener, String)>,
        connector: &Arc<Connector>,
    ) -> Result<impl FnOnce() + Send + use<>, BoxError> {
        let Settings { targets, files, box_id, run_id, relays_to_log } = settings;
        let mut files = files.into_iter();
        let targets =
            targets.into_iter().map(|target| Target::start(target, &mut files, connector));
        let telemetry = Arc::new(Self {
            decider: Mutex::default(),
            socket,
            targets: targets.collect::<Result<_, _>>()?,
            box_id,
            run_id,
            relays_to_log,
            first_drop: Once::new(),
        });
        for listener in receivers {
            tokio::spawn(receiver::accept(Arc::clone(&telemetry), listener));
        }

        let (reading, reader_finished) = mpsc::channel::<()>();
        let (stop, stopping) = mpsc::channel::<()>();
        if !telemetry.targets.is_empty() {
            let telemetry = Arc::clone(&telemetry);
            std::thread::Builder::new().name("export".into()).spawn(move || {
                telemetry.read_from_decider();
                while stopping.recv_timeout(RECONNECT_PAUSE) == Err(RecvTimeoutError::Timeout) {
                    telemetry.read_from_decider();
                }
                drop(reading);
            })?;
        }
        Ok(move || {
            drop(stop);
            let deadline = Instant::now() + DRAIN_TIME;
            let _ = reader_finished.recv_timeout(DRAIN_TIME);
            telemetry.targets.iter().for_each(|target| target.drain(deadline));
        })
    }

    fn read_from_decider(&self) {
        self.with_decider(|decider| {
            loop {
                let proto::Telemetry { line } = decider.receive()?;
                if let Some(payload) = Payload::from_box(&line) {
                    self.export(&payload);
                }
            }
        });
    }

    /// Runs `call` on the channel to the decider, and returns whether it succeeded.
    fn with_decider(&self, call: impl FnOnce(&Channel) -> Result<(), ChannelError>) -> bool {
        let mut kept = lock(&self.decider);
        if kept.is_none() {
            *kept = UnixStream::connect(&self.socket).ok().map(|stream| Arc::new(stream.into()));
        }
        let Some(channel) = kept.clone() else { return false };
        drop(kept);
        let failed = call(&channel).is_err();
        lock(&self.decider).take_if(|kept| failed && Arc::ptr_eq(kept, &channel));
        !failed
    }

    fn export(&self, payload: &Payload) {
        self.targets.iter().for_each(|target| target.offer(payload));
    }

    fn relay(&self, signal: Signal, body: &[u8], is_json: bool) {
        let Some(payload) = Payload::from_agent(signal, body, is_json, &self.box_id, &self.run_id)
        else {
            return self.note_drop("empty, too large or not OTLP");
        };
        self.export(&payload);
        if self.relays_to_log
            && !self
                .with_decider(|decider| decider.send(&proto::Telemetry { line: payload.to_line() }))
        {
            self.note_drop("not taken by the decider");
        }
    }

    /// Warns only once, or the agent could fill the disk with warnings.
    fn note_drop(&self, why: &str) {
        self.first_drop.call_once(|| {
            tracing::warn!("some of the agent's telemetry is dropped; the first was {why}")
        });
    }
}
