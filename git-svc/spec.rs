//! What the git checkpoint may do.

use crate::{Checkpoint, Claim, Listener, Mount, Privileges, Role, ServiceSpec, Syscalls};

/// Takes `GitCall` from git in the box.
pub const SOCKET: &str = "git.sock";
/// Takes `GitExchange` from the gateway.
pub const HTTP_SOCKET: &str = "git-http.sock";
/// The launcher takes `GitAccessCall` here.
pub const ACCESS_SOCKET: &str = "git-access.sock";
/// The launcher takes `ReadGitLogin` here. Only the gateway can connect.
pub const LOGINS_SOCKET: &str = "git-logins.sock";
pub const SPOOL_FOLDER: &str = "private/pushes";

pub const SPEC: ServiceSpec = ServiceSpec {
    name: "git",
    program: "bulkhead-git",
    checkpoint: Some(Checkpoint {
        role: Role::Git,
        // SSH does not pass the gateway, and a forbid on the network must hold for it too.
        actions: &["git:fetch", "git:push", "net:connect"],
        claims: &[Claim::NeedsNoPermit],
    }),
    privileges: Privileges::with(&[Syscalls::Accept, Syscalls::StoreFiles]),
    mounts: &[Mount::BoxFolder(SPOOL_FOLDER), Mount::Socket(ACCESS_SOCKET)],
    listeners: &[Listener::Public(SOCKET), Listener::Private(HTTP_SOCKET)],
    starts_on_demand: true,
    ..ServiceSpec::MINIMAL
};
