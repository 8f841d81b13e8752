//! Handles one role's requests, for both nng and gRPC.

use std::sync::{Arc, OnceLock, mpsc};

use bulkhead_checkpoint::proto::{Reply, Role, Telemetry, reply};
use bulkhead_checkpoint::{Channel, ChannelError, PeerSession, ProtocolViolation, read_request};

use crate::audit::{Export, Log, ViolationKind};
use crate::decider::Decider;
use crate::peers::PeerRegistry;

/// The limit of `Telemetry` channels on each transport.
pub const MAX_GATEWAYS: usize = 8;
/// The limit of direct channels. It is enough for several files checkpoints, as when they run
/// standalone.
pub const MAX_LANES: usize = 64;
pub const MAX_LEDGERS: usize = 8;

#[derive(Clone)]
pub struct RoleHandler {
    pub role: Role,
    pub log: Arc<Log>,
    pub export: Option<Export>,
    /// This is set once the decider can decide. A checkpoint that connects sooner waits for it.
    pub peers: Arc<OnceLock<Arc<PeerRegistry>>>,
}

impl RoleHandler {
    pub fn decider(&self) -> &Decider {
        self.peers.wait().decider()
    }

    /// Returns once the checkpoint has gone.
    pub fn attend(&self, channel: Channel) -> Result<(), ChannelError> {
        self.noting(PeerSession::greet(channel).and_then(|peer| match peer {
            Some(peer) => self.peers.wait().attend(self.role, peer),
            None => {
                self.log.refusal(
                    self.role,
                    ViolationKind::Malformed,
                    "it did not begin with Hello",
                );
                Ok(())
            }
        }))
    }

    /// Serves one request after another. A peer that does not take its reply holds up only this thread.
    pub fn serve_lane(&self, lane: Channel) -> Result<(), ChannelError> {
        let (sender, replies) = mpsc::channel();
        loop {
            let (frame, _) = match lane.receive_frame() {
                Ok(received) => received,
                Err(error) => return self.noting(Err(error)),
            };
            let body = match read_request(&frame).inspect_err(|breach| self.note(*breach)) {
                Ok(request) => {
                    let sender = sender.clone();
                    self.decider().serve(self.role, request, move |reply| drop(sender.send(reply)));
                    replies.recv().ok()
                }
                Err(ProtocolViolation::Malformed) => return Ok(()),
                Err(breach) => Some(reply::Body::Refused(breach.to_string())),
            };
            lane.send(&Reply { body })?;
        }
    }

    /// The gateway that connected last gets the log's lines.
    pub fn exchange_telemetry(&self, gateway: Channel) -> Result<(), ChannelError> {
        let gateway = Arc::new(gateway);
        if let Some(export) = &self.export {
            export.send_to(Arc::clone(&gateway));
        }
        loop {
            match gateway.receive::<Telemetry>() {
                Ok(Telemetry { line }) => self.log.relay(line),
                Err(error) => {
                    gateway.close();
                    return self.noting(Err(error));
                }
            }
        }
    }

    pub fn note(&self, breach: ProtocolViolation) {
        let kind = match breach {
            ProtocolViolation::Malformed | ProtocolViolation::TooLarge => ViolationKind::Malformed,
            ProtocolViolation::TooMany(..) | ProtocolViolation::TooManySteps => {
                ViolationKind::Flood
            }
            ProtocolViolation::Version(_) => ViolationKind::Version,
        };
        self.log.refusal(self.role, kind, &breach.to_string());
    }

    fn noting(&self, ended: Result<(), ChannelError>) -> Result<(), ChannelError> {
        ended.inspect_err(|error| {
            ProtocolViolation::on_link(error).into_iter().for_each(|it| self.note(it))
        })
    }
}
