//! What stands behind one role's sockets, whichever transport leads there.

use std::sync::{Arc, OnceLock, mpsc};

use bulkhead_checkpoint::proto::{Reply, Role, Telemetry, reply};
use bulkhead_checkpoint::{Channel, ChannelError, PeerSession, ProtocolViolation, read_request};

use crate::attendance::Attendance;
use crate::decider::Decider;
use crate::telemetry::{Export, Log, Offence};

/// Links for `Telemetry`, on each transport.
pub const MAX_GATEWAYS: usize = 8;
/// Enough for several files checkpoints, as when they run alone.
pub const MAX_LANES: usize = 64;
pub const MAX_LEDGERS: usize = 8;

#[derive(Clone)]
pub struct Door {
    pub role: Role,
    pub log: Arc<Log>,
    pub export: Option<Export>,
    /// Set once the decider can decide. A checkpoint that comes sooner waits.
    pub attendance: Arc<OnceLock<Arc<Attendance>>>,
}

impl Door {
    pub fn decider(&self) -> &Decider {
        self.attendance.wait().decider()
    }

    /// Returns once the checkpoint has gone.
    pub fn attend(&self, link: Channel) -> Result<(), ChannelError> {
        self.noting(PeerSession::greet(link).and_then(|attendant| match attendant {
            Some(attendant) => self.attendance.wait().attend(self.role, attendant),
            None => {
                self.log.refusal(self.role, Offence::Malformed, "it did not begin with Hello");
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
        self.export.iter().for_each(|export| export.send_to(Arc::clone(&gateway)));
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
        let offence = match breach {
            ProtocolViolation::Malformed | ProtocolViolation::TooLarge => Offence::Malformed,
            ProtocolViolation::TooMany(..) | ProtocolViolation::TooManySteps => Offence::Flood,
            ProtocolViolation::Version(_) => Offence::Version,
        };
        self.log.refusal(self.role, offence, &breach.to_string());
    }

    fn noting(&self, ended: Result<(), ChannelError>) -> Result<(), ChannelError> {
        ended.inspect_err(|error| {
            ProtocolViolation::on_link(error).into_iter().for_each(|it| self.note(it))
        })
    }
}
