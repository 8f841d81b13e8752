//! Puts hosts and URL paths into canonical form, and matches them against `destinations` patterns.
//!
//! Trusts no input and does no I/O. The config and the gateway both use it, so a name means the
//! same thing when it is loaded and when it is matched.

mod host;
mod path;
mod pattern;

pub use host::{HostError, canonical_host, split_authority};
pub use path::{PathError, canonical_path, has_dot_segment};
pub use pattern::{Destination, DestinationError};
