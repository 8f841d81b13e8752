//! The bus between the checkpoints and the decider, and what every service needs to start.
//!
//! The decider's side trusts no checkpoint. A checkpoint's side trusts the decider's verdicts, and
//! turns every failure to get one into a denial.

mod client;
mod direct;
mod endpoint;
mod hold;
mod notices;
pub mod service;
mod session;
mod spinner;
#[cfg(test)]
mod tests;
mod violation;

use std::time::Duration;

pub use bulkhead_proto::{
    APPROVALS_SOCKET, Channel, ChannelError, INIT_NAME, MAX_SCORE_ADDRESSES, MAX_SCORED_BYTES,
    SCORE_SOCKET, VERSION, address, lock, open_exact, procfs, programs, subcommand, text,
    v1 as proto,
};
pub use client::{Client, Denial, Permit};
pub use direct::{LEASE_TIME, Lease, MAX_USE_BYTES, lane_socket, ledger_socket};
pub use endpoint::{Endpoint, MAX_INSTANCES, PeerSession, Responder, bind};
pub use hold::{Decided, Held};
pub use notices::Notices;
pub use session::Revocation;
pub use spinner::{Spinner, is_readable};
pub use violation::{ProtocolViolation, read_request};

/// The largest message on the bus. It holds the longest command line that Linux can start.
pub const MAX_MESSAGE_BYTES: usize = 8 << 20;
/// The most asks, or outcomes, in one message.
pub const MAX_STEPS: usize = 4096;
/// How long a checkpoint waits for the decider before it denies.
pub const DEADLINE: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum BusError {
    #[error("the decider is not running")]
    Absent,
    #[error(transparent)]
    Listen(#[from] std::io::Error),
    #[error("the decider's reply is malformed")]
    Malformed,
    #[error("the decider refused the request: {0}")]
    Refused(String),
    #[error("the decider stopped before it answered; try again")]
    Stopped,
    #[error("the request is over the limit of {MAX_MESSAGE_BYTES} bytes")]
    TooLarge,
    #[error("the bus failed: {0}")]
    Transport(#[from] nng::Error),
}

fn url(path: &str) -> String {
    format!("ipc://{path}")
}

/// The socket beside the gateway's endpoint that carries `Telemetry`.
pub fn telemetry_socket(endpoint: &str) -> std::path::PathBuf {
    std::path::Path::new(endpoint).with_file_name("telemetry.sock")
}
