//! The decision log's format and its writer.
//!
//! The log has two parts, each with its own chain and its own room on disk: permitted reads, which
//! are compressed, and lines of OTLP-JSON for everything else. So reads push out only older reads.
//!
//! Trusts nothing in the files: paths, hosts and arguments in them came from an agent, and they may
//! be damaged or still being written.

mod chain;
mod decision;
pub mod gzip;
mod head;
pub mod names;
pub mod otlp;
mod parse;
pub mod reads;
mod remedy;
mod rotation;
mod writer;

pub use chain::{Mark, is_agents_line};
pub use decision::{Decision, Rename, Verdict};
pub use head::{HEAD_NAME, Head, ReadsHead};
pub use parse::{LineError, decisions_in, parse_line};
pub use remedy::{Lack, allow_command, push_pattern};
pub use rotation::{NumberedFiles, Rotation, open_log, rotate_log};
pub use writer::{FILE_NAME, Limits, ROTATED_FILES, Writer};
