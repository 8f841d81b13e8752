//! What a checkpoint is built on: its client of the decider, and from `bulkhead-bus` its start.
//!
//! Trusts the decider's verdicts, and turns every failure to get one into a denial.

mod client;
mod direct;
mod hold;
mod notices;
mod session;
mod spinner;
#[cfg(test)]
mod tests;

pub use bulkhead_bus::{DEADLINE, MAX_MESSAGE_BYTES, MAX_STEPS, MAX_USE_BYTES, service, sockets};
pub use bulkhead_proto::{
    CONTEXT_WINDOW, Channel, ChannelError, GH_HOSTS, INIT_NAME, LONGEST_OUTPUT, MASK,
    MAX_SCORE_ADDRESSES, MAX_SCORED_BYTES, PYTHONS_INIT, UNMEASURED_BYTES, VERSION, address, lock,
    open_exact, procfs, programs, subcommand, text, v1 as proto,
};
pub use client::{Client, Denial, Permit};
pub use direct::{LEASE_TIME, Lease};
pub use hold::{Decided, Held};
pub use notices::Notices;
pub use session::Revocation;
pub use spinner::{Spinner, is_readable};

#[derive(Debug, thiserror::Error)]
pub enum BusError {
    #[error("the decider is not running")]
    Absent,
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

/// What the operator has granted by now. The file is in memory, and may be absent.
pub fn read_granted(file: &str) -> proto::Granted {
    let bytes = std::fs::read(file).unwrap_or_default();
    prost::Message::decode(bytes.as_slice()).unwrap_or_default()
}
