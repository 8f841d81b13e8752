//! The decider: the one place that gives verdicts, remembers what a box has done and logs it.
//!
//! Trusts the launcher's set-up. Trusts a checkpoint to describe an operation truthfully, and for
//! nothing else: its role is the endpoint that it called, and every field is checked. Whatever
//! cannot be evaluated, stored or logged is denied.

mod ahead;
mod approvals;
mod audit;
mod connections;
mod decider;
mod grpc;
mod handler;
mod listeners;
mod masking;
mod peers;
mod quota;
mod reload;
mod restart_state;
mod roles;
mod scorer;
mod service;
mod session;
mod setup;
mod siblings;
mod supervisor;
#[cfg(test)]
mod tests;
mod tools;

use bulkhead_bus::lock;

pub use service::run as serve;
// The benchmark runs a decider inside its own process.
#[doc(hidden)]
pub use {audit::Log, bulkhead_policy as policy, decider::Decider, tools::Tools};
