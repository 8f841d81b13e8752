//! The decider over gRPC: `Decider` beside each role's endpoint, and `Admin` above them.
//!
//! Until a client connects, a single thread waits on all the sockets. A socket then gets a thread
//! and a runtime of its own, so nothing that happens on one holds up another. `build.rs` generates
//! the servers that route each call to a method.

mod admin;
mod bridge;
mod checkpoint;
mod codec;
mod health;
mod replies;
mod server;
mod unread;

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::thread::Builder;
use std::time::Duration;

use bulkhead_bus::proto::{DeciderSetup, Role, decider_setup};
use bulkhead_bus::service::{self, ServiceError};
use rustix::event::{PollFd, PollFlags, poll};

use crate::handler::RoleHandler;
use crate::roles;
use admin::Admin;
use checkpoint::Checkpoint;
use server::{Server, Service};

/// How long to pause after running out of descriptors, threads or memory.
const BACKOFF: Duration = Duration::from_millis(250);

pub fn listen(
    setup: &DeciderSetup,
    handler: impl Fn(Role) -> RoleHandler,
) -> Result<(), ServiceError> {
    let mut sockets = Vec::new();
    for endpoint in &setup.endpoints {
        let listener = bind(&Path::new(&endpoint.path).with_file_name("grpc.sock"))?;
        let handler = handler(endpoint.role());
        let service = Service::Decider(Checkpoint::server(handler.clone()));
        sockets.push((listener, Server::new(handler, service)));
    }
    if let Some(folder) = setup.endpoints.first().and_then(folder_of_roles) {
        let path = folder.join("admin.sock");
        let handler = handler(Role::Unspecified);
        let service = Service::Admin(Admin::server(setup, handler.clone()));
        sockets.push((bind(&path)?, Server::new(handler, service)));
        std::fs::set_permissions(path, Permissions::from_mode(0o600))?;
    }
    Builder::new().name("grpc".into()).spawn(move || await_clients(sockets))?;
    Ok(())
}

/// The folder that holds all the roles' folders. `None` unless the endpoint lies in a folder that
/// is named for its role, since the folder above could then be anybody's.
pub fn folder_of_roles(endpoint: &decider_setup::Endpoint) -> Option<&Path> {
    let own = Path::new(&endpoint.path).parent()?;
    if own.ends_with(roles::name(endpoint.role())) { own.parent() } else { None }
}

fn bind(path: &Path) -> io::Result<UnixListener> {
    bulkhead_bus::bind(path).map_err(|error| {
        io::Error::new(error.kind(), format!("cannot listen on {}: {error}", path.display()))
    })
}

/// Starts each socket's server when its first client connects.
fn await_clients(mut sockets: Vec<(UnixListener, Server)>) {
    while !sockets.is_empty() {
        let mut waits: Vec<_> =
            sockets.iter().map(|(listener, _)| PollFd::new(listener, PollFlags::IN)).collect();
        if poll(&mut waits, None).is_err() {
            std::thread::sleep(BACKOFF);
        }
        if let Some(ready) = waits.iter().position(|wait| !wait.revents().is_empty()) {
            let (listener, server) = sockets.swap_remove(ready);
            let fail = |error: io::Error| service::fail(format!("a gRPC socket: {error}"));
            let serve = move || server.run(listener).unwrap_or_else(fail);
            Builder::new().name("grpc".into()).spawn(serve).map_or_else(fail, drop);
        }
    }
}
