//! Puts a question to the server of a decision model, for the score service and for `bulkhead ask`.
//!
//! Trusts neither the text, which may be an agent's, nor a server's answer. Its caller supplies each socket.

pub mod api;
mod ask;
pub mod model;

pub use ask::run as ask;
