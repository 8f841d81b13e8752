//! What the decider may do.

use crate::{Listener, Mount, Privileges, ServiceSpec, Syscalls};

pub const HISTORY_FOLDER: &str = "private/history";
pub const LOG_FOLDER: &str = "private/telemetry";
/// Takes `ReloadPolicy` from the operator.
pub const RELOAD_SOCKET: &str = "reload.sock";

pub const SPEC: ServiceSpec = ServiceSpec {
    name: "decider",
    program: "bulkhead-decider",
    privileges: Privileges::with(&[Syscalls::Accept, Syscalls::Listen, Syscalls::StoreFiles]),
    mounts: &[
        Mount::WholeBus,
        Mount::SharedFolder(HISTORY_FOLDER),
        Mount::SharedFolder(LOG_FOLDER),
        Mount::Siblings,
    ],
    listeners: &[Listener::Private(RELOAD_SOCKET)],
    // It has a gateway killed that does not close a forbidden connection.
    makes_requests: true,
    ..ServiceSpec::MINIMAL
};
