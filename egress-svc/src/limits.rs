//! Every bound on the gateway. docs/network.md states them.

use std::time::Duration;

pub use bulkhead_checkpoint::UNMEASURED_BYTES;

/// The size of a request's or a reply's head, and of its trailers.
pub const HEAD_BYTES: usize = 64 << 10;
pub const HEADERS: usize = 256;
/// What one direction of one HTTP/2 stream buffers before it stops reading.
pub const BUFFER_BYTES: usize = 128 << 10;
/// What a connection's socket, its TLS and its HTTP/1 each buffer at most, which they do only for a large body.
pub const BULK_BUFFER_BYTES: usize = 512 << 10;
/// What is read from a socket in one call, or written to one by HTTP/2.
pub const SOCKET_BYTES: usize = 64 << 10;
/// Like `BUFFER_BYTES`, for a tunnel that is relayed unread.
pub const RELAY_BYTES: usize = 64 << 10;
/// How much of a WebSocket frame is held in order to scrub it in one piece.
pub const FRAME_BYTES: usize = 1 << 20;
/// The requests in progress on one HTTP/2 connection.
pub const STREAMS: u32 = 128;

/// How much HTTP/2 lets a peer send ahead.
pub struct Window {
    pub stream: u32,
    pub connection: u32,
}
/// Streams that wait for a server cannot use up the connection's share between them.
pub const CLIENT_WINDOW: Window = Window { stream: 512 << 10, connection: STREAMS << 19 };
/// Like `CLIENT_WINDOW`, but larger, since a distant server needs more data in flight.
pub const SERVER_WINDOW: Window = Window { stream: 1 << 20, connection: STREAMS << 20 };

/// How much of one body is held in order to measure it, or to read its usage.
pub const HELD_BYTES: usize = 8 << 20;
/// How far a model call's body is uncompressed in order to estimate its tokens.
pub const UNCOMPRESSED_BYTES: u64 = 32 << 20;
/// How much of one body is held in order to sign it. Bedrock takes 25 MB.
pub const SIGNED_BYTES: usize = 32 << 20;
/// How much of one body is held for the MCP checkpoint.
pub const MCP_FRAME_BYTES: usize = 6 << 20;
/// The most that a request or a reply of the batch API of Git LFS may have.
pub const LFS_BATCH_BYTES: usize = 4 << 20;
/// How many links to LFS objects are kept, and for how long.
pub const LFS_TICKETS: usize = 20_000;
pub const LFS_TICKET_TIME: Duration = Duration::from_secs(60 * 60);
/// How long the git checkpoint may take to unpack a push.
pub const PUSH_CHECK_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// How much is held for all requests' bodies together. The start of each is free, so large ones
/// cannot shut small ones out.
pub const ALL_HELD_BYTES: usize = 128 << 20;
pub const FREELY_HELD_BYTES: usize = 64 << 10;
/// How long a body may take in all while it is being held.
pub const HOLD_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a server has to ask for a body, or to refuse it, before it is sent anyway.
pub const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);
/// While no rule reads its size, a body is measured only if it is this small and this prompt.
pub const QUICK_MEASURE_BYTES: usize = 256 << 10;
pub const QUICK_MEASURE_PAUSE: Duration = Duration::from_millis(20);
/// The pauses after which one more byte of a reply's fixed start is sent to a client that has closed its sending side,
/// to learn whether it has left.
pub const HALF_CLOSE_PROBES: [Duration; 3] =
    [Duration::from_millis(500), Duration::from_millis(50), Duration::from_secs(2)];
/// A client that closes its sending side during a reply is taken to have left if no more of it comes within this time.
pub const HALF_CLOSE_SILENCE: Duration = Duration::from_secs(1);
/// How long the rest of an unwanted body is discarded, so that its sender gets to read the answer.
pub const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a model's reply is still read for its usage after the client has hung up, and how long
/// its end waits for counts that only the log needs to be reported.
pub const USAGE_GRACE: Duration = Duration::from_secs(1);

/// The number of hosts whose token counts are remembered. A further one is always treated as new.
pub const MODEL_HOSTS: usize = 1024;
pub const CACHED_CERTIFICATES: usize = 256;
/// The number of names that have a stand-in address, in each network.
pub const NAMES: u32 = 16_384;
/// How many of a name's addresses are tried.
pub const ADDRESSES: usize = 8;
pub const LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);
/// Behind a proxy, the host often cannot look outside names up at all.
pub const LOOKUP_TIMEOUT_BEHIND_PROXY: Duration = Duration::from_secs(1);
/// How long to wait for a connection to each address.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a server may be silent before TCP checks that it is still there.
pub const PROBE_AFTER: Duration = Duration::from_secs(60);
/// How many idle connections to servers are kept for another client, and for how long.
pub const POOLED: usize = 64;
pub const POOLED_FOR: Duration = Duration::from_secs(30);
/// After this, a new client has the name looked up again.
pub const ADDRESS_AGE: Duration = Duration::from_secs(60);
pub const PUBLISHED_CONNECTIONS: usize = 512;
pub const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);

pub const DECIDER_THREADS: usize = 32;
/// These threads poll the requests that are on hold, so that those cannot delay other decisions.
pub const WAITING_THREADS: usize = 8;
pub const LOOKUP_THREADS: usize = 16;
/// Few, since each may hold a decompressed body in memory.
pub const SCAN_THREADS: usize = 2;
pub const NOTICE_THREADS: usize = 16;

/// The bounds that a test cannot reach without lowering them.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// Connections from clients. With `sockets`, which take two descriptors each, all must fit the
    /// smallest usual hard limit of 4,096.
    pub connections: usize,
    /// Sockets to servers.
    pub sockets: usize,
    /// Tunnels, and requests in progress.
    pub requests: usize,
    /// The longest time from a connection's start, or its last reply, to the end of the next
    /// request's head. Also the longest pause in a body whose length was given.
    pub idle: Duration,
    /// The timeout of a TLS handshake, on either side.
    pub handshake: Duration,
    /// How long to wait for a client's first byte on a port other than 80 and 443.
    pub silence: Duration,
    /// The silence after which a request's body is no longer waited for.
    pub body_pause: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 512,
            sockets: 1024,
            requests: 2048,
            idle: Duration::from_secs(120),
            handshake: Duration::from_secs(30),
            silence: Duration::from_secs(5),
            body_pause: Duration::from_secs(3),
        }
    }
}
