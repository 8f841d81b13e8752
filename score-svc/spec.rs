//! What the score service may do. It runs only if the config has a `[score]` table.

use crate::{Listener, Mount, NetworkAccess, Privileges, ServiceSpec, Syscalls};

/// Takes `ScoreQuestion`. It lies in the bus's own folder, which only the decider sees.
pub const SOCKET: &str = "bus/score.sock";

pub const SPEC: ServiceSpec = ServiceSpec {
    name: "score",
    program: "bulkhead-score",
    privileges: Privileges {
        network: NetworkAccess::HandedSockets,
        // Root certificates are listed from a folder.
        ..Privileges::with(&[Syscalls::Accept, Syscalls::ListFolders])
    },
    mounts: &[Mount::NamesAndRoots],
    listeners: &[Listener::Private(SOCKET)],
    // The supervisor connects each socket for it, and only to a configured endpoint.
    makes_requests: true,
    starts_on_demand: true,
    ..ServiceSpec::MINIMAL
};
