//! What the Python checkpoint may do.

use crate::{Checkpoint, Listener, Mount, Privileges, Role, ServiceSpec, Syscalls};

/// Takes `ToPython` from the shell checkpoint.
pub const SOCKET: &str = "python.sock";
/// The checkpoint writes the modules here that every script starts with.
pub const PRELUDE_FOLDER: &str = "python";

pub const SPEC: ServiceSpec = ServiceSpec {
    name: "python",
    program: "bulkhead-python",
    checkpoint: Some(Checkpoint { role: Role::Python, actions: &["python:run"], claims: &[] }),
    privileges: Privileges::with(&[Syscalls::Accept]),
    mounts: &[Mount::RuntimeFolder(PRELUDE_FOLDER)],
    listeners: &[Listener::Private(SOCKET)],
    starts_on_demand: true,
    ..ServiceSpec::MINIMAL
};
