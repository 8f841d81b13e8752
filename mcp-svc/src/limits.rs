//! Every bound on the broker. docs/mcp.md states them.

use std::time::Duration;

/// A client's frame. Its arguments go to the decider, so it must fit a message on the bus.
pub const FRAME_BYTES: usize = 6 << 20;
/// An oversized frame is held up to this size, so that its refusal can carry its id.
pub const REFUSED_FRAME_BYTES: usize = 32 << 20;
/// A server's message, which is held whole in order to find the call that it answers.
pub const MESSAGE_BYTES: usize = 128 << 20;
pub const ID_BYTES: usize = 1024;
/// In one session: the client's requests that await an answer, and likewise the server's.
pub const OPEN_REQUESTS: usize = 4096;
/// The resources of one `subscriptions/listen`, which are decided in one message on the bus.
pub const SUBSCRIBED_RESOURCES: usize = 1024;
/// For one server, the tools whose `x-mcp-header` marks are remembered.
pub const TOOLS_WITH_HEADERS: usize = 4096;
/// How deep in a call's arguments the value of a header without such a mark is looked for.
pub const HEADER_ARGUMENT_DEPTH: usize = 8;
/// Tool definitions in one message on the bus.
pub const CATALOG_BATCH_BYTES: usize = 4 << 20;

/// Connections to stdio servers. A box has fewer sandboxes.
pub const CONNECTIONS: usize = 512;
/// HTTP requests in progress, which is as many as the gateway takes.
pub const EXCHANGES: usize = 2048;
/// Beyond this many HTTP sessions, those with no request in progress are forgotten.
pub const SESSIONS: usize = 1024;

/// How long a server has to exit once its client has gone, and then to obey SIGTERM.
pub const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// At this size, a server's log is renamed to `<name>.log.1`.
pub const LOG_BYTES: u64 = 8 << 20;
/// A longer line of a server's standard error is split.
pub const LOG_LINE_BYTES: u64 = 16 << 10;
