//! What the gateway may do, and the relay of published ports that shares its program.

use crate::{
    Checkpoint, Claim, Mount, NetworkAccess, Privileges, Role, ServiceSpec, Syscalls, git, mcp,
    shell,
};

/// The supervisor hands over each connection to a granted port of the host here.
pub const HOST_PORTS_SOCKET: &str = "host-ports.sock";

/// Its listeners are TCP and UDP sockets of the box's networks, which the supervisor makes.
pub const SPEC: ServiceSpec = ServiceSpec {
    name: "egress",
    program: "bulkhead-egress",
    checkpoint: Some(Checkpoint {
        role: Role::Egress,
        actions: &["net:connect", "http:request"],
        // A permit on git stands in for those on the network.
        claims: &[Claim::Connection, Claim::NeedsNoPermit],
    }),
    privileges: Privileges {
        syscalls: &[
            Syscalls::Accept,
            Syscalls::ResolveNames,
            // Root certificates are listed from a folder.
            Syscalls::ListFolders,
            // A telemetry target can be a file.
            Syscalls::SyncOpenFiles,
        ],
        network: NetworkAccess::Host,
        sees_processes: false,
    },
    mounts: &[
        Mount::Socket(shell::NOTICE_SOCKET),
        Mount::NamesAndRoots,
        Mount::Socket(mcp::HTTP_SOCKET),
        Mount::Socket(git::HTTP_SOCKET),
        Mount::Socket(git::LOGINS_SOCKET),
        Mount::Granted,
    ],
    // It has a secret read again that may have been renewed.
    makes_requests: true,
    ..ServiceSpec::MINIMAL
};

/// The relay is in the shell's network, where commands start their servers. It has none of the
/// gateway's rights.
pub const PUBLISH: ServiceSpec = ServiceSpec {
    name: "publish",
    program: SPEC.program,
    privileges: Privileges {
        network: NetworkAccess::BoxLoopback,
        ..Privileges::with(&[Syscalls::Accept])
    },
    ..ServiceSpec::MINIMAL
};
