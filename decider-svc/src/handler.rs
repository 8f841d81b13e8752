//! Handles one role's requests, for both nng and gRPC.

use std::sync::{Arc, OnceLock, mpsc};

use bulkhead_bus::proto::{Reply, Role, Telemetry, reply};
use bulkhead_bus::{Channel, ChannelError, PeerSession, ProtocolViolation, read_request};

use crate::ahead::Ahead;
use crate::audit::{Export, Log, ViolationKind};
use crate::decider::Decider;
use crate::peers::PeerRegistry;

/// The limit of `Telemetry` channels on each transport.
pub const MAX_GATEWAYS: usize = 8;
/// The limit of direct channels. It is enough for several files checkpoints, as when they run
/// standalone.
pub const MAX_DIRECT_CHANNELS: usize = 64;
/// The limit of lease-use streams.
pub const MAX_LEASE_USE_STREAMS: usize = 8;

#[derive(Clone)]
pub struct RoleHandler {
    pub role: Role,
    pub log: Arc<Log>,
    pub export: Option<Export>,
    /// This is set once the decider can decide. A checkpoint that connects sooner waits for it.
    pub peers: Arc<OnceLock<Arc<PeerRegistry>>>,
    /// A standalone decider decides no folder ahead.
    pub ahead: Option<Arc<Ahead>>,
}

impl RoleHandler {
    pub fn decider(&self) -> &Decider {
        self.peers.wait().decider()
    }

    /// Serves one checkpoint's session, and returns once the checkpoint has gone.
    pub fn serve_session(&self, channel: Channel) -> Result<(), ChannelError> {
        let peer = PeerSession::read_hello(channel).inspect_err(|error| self.log_error(error))?;
        let Some(peer) = peer else {
            self.log.violation(self.role, ViolationKind::Malformed, "it did not begin with Hello");
            return Ok(());
        };
        self.peers.wait().serve(self.role, peer).inspect_err(|error| self.log_error(error))
    }

    /// Serves a direct channel. A peer that does not read its reply holds up only this thread.
    pub fn serve_direct_channel(&self, channel: Channel) -> Result<(), ChannelError> {
        let (sender, replies) = mpsc::channel();
        loop {
            let (frame, _) = channel.receive_frame().inspect_err(|error| self.log_error(error))?;
            let body = match read_request(&frame)
                .inspect_err(|violation| self.log_violation(*violation))
            {
                Ok(request) => {
                    let sender = sender.clone();
                    self.decider().serve(self.role, request, move |reply| drop(sender.send(reply)));
                    replies.recv().ok()
                }
                Err(ProtocolViolation::Malformed) => return Ok(()),
                Err(violation) => Some(reply::Body::Refused(violation.to_string())),
            };
            channel.send(&Reply { body })?;
        }
    }

    /// Logs the agent's telemetry that a gateway relays. The gateway that connected last is also
    /// sent the log's lines.
    pub fn exchange_telemetry(&self, gateway: Channel) -> Result<(), ChannelError> {
        let gateway = Arc::new(gateway);
        if let Some(export) = &self.export {
            export.send_to(Arc::clone(&gateway));
        }
        loop {
            let Telemetry { line } = gateway.receive().inspect_err(|error| {
                gateway.close();
                self.log_error(error);
            })?;
            self.log.relay(line);
        }
    }

    /// Counts a protocol violation against this role, and logs it unless there is a flood of them.
    pub fn log_violation(&self, violation: ProtocolViolation) {
        let kind = match violation {
            ProtocolViolation::Malformed | ProtocolViolation::TooLarge => ViolationKind::Malformed,
            ProtocolViolation::TooMany(..) | ProtocolViolation::TooManySteps => {
                ViolationKind::Flood
            }
            ProtocolViolation::Version(_) => ViolationKind::Version,
        };
        self.log.violation(self.role, kind, &violation.to_string());
    }

    /// Logs a channel's error, if the peer caused it by breaking the protocol.
    fn log_error(&self, error: &ChannelError) {
        if let Some(violation) = ProtocolViolation::from_channel_error(error) {
            self.log_violation(violation);
        }
    }
}
