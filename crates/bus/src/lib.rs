//! The decider's side of the bus, what both sides agree on, and the start of every service.
//!
//! Trusts the launcher's set-up, and no checkpoint. `bulkhead-checkpoint` has the other side.

mod endpoint;
pub mod service;
pub mod sockets;
mod violation;

use std::time::Duration;

pub use bulkhead_proto::{
    APPROVALS_SOCKET, CONTEXT_WINDOW, Channel, ChannelError, LONGEST_OUTPUT, MAX_SCORED_BYTES,
    SCORE_SOCKET, UNMEASURED_BYTES, VERSION, lock, text, v1 as proto,
};
pub use endpoint::{Endpoint, EndpointError, MAX_INSTANCES, PeerSession, Responder, bind};
pub use violation::{ProtocolViolation, read_request};

/// The largest message on the bus. It holds the longest command line that Linux can start.
pub const MAX_MESSAGE_BYTES: usize = 8 << 20;
/// The most asks, or outcomes, in one message.
pub const MAX_STEPS: usize = 4096;
/// How long a checkpoint waits for the decider before it denies.
pub const DEADLINE: Duration = Duration::from_secs(10);
/// The largest message on the lease-use stream. The kernel queues one of this size whole or not
/// at all.
pub const MAX_USE_BYTES: usize = 8 << 10;
