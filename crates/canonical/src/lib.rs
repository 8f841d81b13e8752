//! The parsers for input that a checkpoint and a server must read alike: hosts, URL paths, URIs,
//! git's URLs, JSON and server-sent events. It also matches hosts and paths against `destinations` patterns.
//!
//! Trusts no input and does no I/O. The config, the gateway and the MCP checkpoint all use it, so a
//! name means the same thing when it is loaded and when it is matched.

mod git_url;
mod host;
pub mod json;
mod path;
mod pattern;
pub mod percent;
pub mod sse;
mod uri;

pub use git_url::{GitUrl, repository_name};
pub use host::{HostError, canonical_host, split_authority};
pub use path::{PathError, canonical_path, has_dot_segment};
pub use pattern::{Destination, DestinationError};
pub use uri::{UriError, canonical_uri, escaped_uri};
