//! Every bound on the gateway. docs/network.md states them.

use std::time::Duration;

/// The size of a request's or a reply's head, and of its trailers.
pub const HEAD_BYTES: usize = 64 << 10;
pub const HEADERS: usize = 256;
/// What one direction of one connection buffers before it stops reading.
pub const BUFFER_BYTES: usize = 128 << 10;

/// How much of one body of unknown length is held in order to measure it.
pub const HELD_BYTES: usize = 8 << 20;
/// The same, for all requests together.
pub const ALL_HELD_BYTES: usize = 64 << 20;
/// The size under which a body that could not be measured is decided, and at which it is cut off.
/// It is above any cap that a rule would set, yet millions can be summed without overflow.
pub const UNMEASURED_BYTES: u64 = 1 << 40;
/// How long the rest of an unwanted body is discarded, so that its sender gets to read the answer.
pub const DRAIN: Duration = Duration::from_secs(10);

pub const CACHED_CERTIFICATES: usize = 256;
/// How many of a name's addresses are tried.
pub const ADDRESSES: usize = 8;
pub const LOOKUP: Duration = Duration::from_secs(30);
/// For each address.
pub const CONNECT: Duration = Duration::from_secs(10);
/// How long a server may be silent before TCP checks that it is still there.
pub const PROBE_AFTER: Duration = Duration::from_secs(60);

pub const DECIDER_THREADS: usize = 32;
pub const LOOKUP_THREADS: usize = 16;
pub const NOTICE_THREADS: usize = 16;

/// The bounds that a test cannot reach without lowering them.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// Each takes three descriptors, and all must fit the smallest usual hard limit of 4,096.
    pub connections: usize,
    /// From a connection's start, or its last reply, to the end of the next request's head.
    pub idle: Duration,
    /// For a TLS handshake, on either side.
    pub handshake: Duration,
    /// The silence after which a request's body is no longer waited for.
    pub body_pause: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 384,
            idle: Duration::from_secs(120),
            handshake: Duration::from_secs(30),
            body_pause: Duration::from_secs(3),
        }
    }
}
