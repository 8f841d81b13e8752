//! Reads, filters, prints and verifies the decision log. No service depends on it.
//!
//! Trusts nothing in the files: paths, hosts and arguments in them came from an agent, and they may
//! be damaged or still being written.

mod activity;
mod error;
mod filter;
mod gzip;
mod lines;
mod printing;
mod reader;
mod reads;
mod runs;
mod show;
#[cfg(test)]
mod tests;
mod verify;

pub use activity::{Activity, activity_from_now};
pub use error::LogError;
pub use filter::{Filter, NotATime, parse_time};
pub use gzip::GzipLines;
pub use printing::line_of;
pub use reader::decisions;
pub use runs::{RunError, find_run};
pub use show::{ShowOptions, show};
pub use verify::{Kept, Verified, verify};
