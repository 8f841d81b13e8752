//! What the shell checkpoint may do.

use crate::{
    Checkpoint, Claim, Listener, Mount, Privileges, Role, ServiceSpec, Syscalls, mcp, python,
};

/// The alias connects here, to have a command run in another sandbox.
pub const ALIAS_SOCKET: &str = "shell.sock";
/// `bulkhead run` and `bulkhead shell` ask for their job here.
pub const OPERATOR_SOCKET: &str = "operator.sock";
/// Other checkpoints send a denial here, to have it printed for the agent.
pub const NOTICE_SOCKET: &str = "notices.sock";
/// Only under the portable engine: the interpreter asks for each command here.
pub const CALLS_SOCKET: &str = "calls.sock";
/// It notes here which command each process belongs to, for the files checkpoint to read.
pub const STEPS_FOLDER: &str = "steps";

pub const SPEC: ServiceSpec = ServiceSpec {
    name: "shell",
    program: "bulkhead-shell",
    checkpoint: Some(Checkpoint {
        role: Role::Shell,
        actions: &["shell:exec", "shell:spawn"],
        claims: &[Claim::NeedsNoPermit, Claim::OutOfReach],
    }),
    privileges: Privileges::with(&[Syscalls::Accept]),
    mounts: &[
        Mount::Socket(python::SOCKET),
        Mount::Socket(mcp::STDIO_SOCKET),
        Mount::RuntimeFolder(STEPS_FOLDER),
        Mount::Granted,
    ],
    listeners: &[
        Listener::Public(ALIAS_SOCKET),
        Listener::Private(OPERATOR_SOCKET),
        Listener::Private(NOTICE_SOCKET),
    ],
    ..ServiceSpec::MINIMAL
};
