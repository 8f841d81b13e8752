//! The decider: the one place that gives verdicts, remembers what a box has done and logs it.
//!
//! Trusts the launcher's set-up. Trusts a checkpoint to describe an operation truthfully, and for
//! nothing else: its role is the endpoint that it called, and every field is checked. Whatever
//! cannot be evaluated, stored or logged is denied.

mod action;
mod approvals;
mod attendance;
mod connections;
mod decider;
mod door;
#[doc(hidden)]
pub mod embedded;
mod grpc;
mod hearing;
mod history;
mod home;
mod journal;
mod masking;
mod memory;
mod policy;
mod reload;
mod request;
mod roles;
mod ruling;
mod scorer;
mod service;
mod session;
mod share;
mod study;
mod telemetry;
#[cfg(test)]
mod tests;
mod tools;
mod vocabulary;
mod words;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use service::run as serve;
pub use study::run as study;

/// A release build aborts on a panic, so no lock is ever left poisoned there.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
