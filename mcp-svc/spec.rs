//! What the MCP checkpoint may do.

use crate::{Checkpoint, Listener, Mount, Privileges, Role, ServiceSpec, Syscalls};

/// The shell checkpoint passes each stdio server's pipes here.
pub const STDIO_SOCKET: &str = "mcp-stdio.sock";
/// The gateway brings each request to an HTTP server here.
pub const HTTP_SOCKET: &str = "mcp-http.sock";
pub const SERVER_LOGS: &str = "private/mcp";

pub const SPEC: ServiceSpec = ServiceSpec {
    name: "mcp",
    program: "bulkhead-mcp",
    checkpoint: Some(Checkpoint { role: Role::Mcp, actions: &["mcp:call"], claims: &[] }),
    // It writes and rotates its servers' logs.
    privileges: Privileges::with(&[Syscalls::Accept, Syscalls::StoreFiles]),
    mounts: &[Mount::BoxFolder(SERVER_LOGS)],
    listeners: &[Listener::Private(STDIO_SOCKET), Listener::Private(HTTP_SOCKET)],
    starts_on_demand: true,
    ..ServiceSpec::MINIMAL
};
