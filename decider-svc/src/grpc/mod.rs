//! The decider over gRPC: `Decider` beside each role's endpoint, and `Admin` above them.
//!
//! Until a client connects, a single thread waits on all the sockets. A socket then gets a thread
//! and a runtime of its own, so nothing that happens on one holds up another.

mod admin;
mod bridge;
mod checkpoint;
mod health;
mod method;
mod server;

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::thread::Builder;
use std::time::{Duration, Instant};

use bulkhead_checkpoint::proto::{DeciderSetup, Role, decider_setup};
use bulkhead_checkpoint::service::{self, ServiceError};
use rustix::event::{PollFd, PollFlags, poll};

use crate::handler::RoleHandler;
use crate::roles;
use admin::Admin;
use checkpoint::Checkpoint;

/// How long to pause after running out of descriptors, threads or memory.
const BACKOFF: Duration = Duration::from_millis(250);

enum Service {
    Admin(Admin),
    Checkpoint(Checkpoint),
}

pub fn listen(
    setup: &DeciderSetup,
    handler: impl Fn(Role) -> RoleHandler,
) -> Result<(), ServiceError> {
    let mut sockets = Vec::new();
    for endpoint in &setup.endpoints {
        let listener = bind(&Path::new(&endpoint.path).with_file_name("grpc.sock"))?;
        sockets.push((listener, Service::Checkpoint(Checkpoint::new(handler(endpoint.role())))));
    }
    if let Some(folder) = setup.endpoints.first().and_then(folder_of_roles) {
        let path = folder.join("admin.sock");
        let admin = Admin::new(setup, handler(Role::Unspecified), Instant::now());
        sockets.push((bind(&path)?, Service::Admin(admin)));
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

fn bind(path: &Path) -> Result<UnixListener, String> {
    bulkhead_checkpoint::bind(path)
        .map_err(|error| format!("cannot listen on {}: {error}", path.display()))
}

fn await_clients(mut sockets: Vec<(UnixListener, Service)>) {
    while !sockets.is_empty() {
        let mut waits: Vec<_> =
            sockets.iter().map(|(listener, _)| PollFd::new(listener, PollFlags::IN)).collect();
        if poll(&mut waits, None).is_err() {
            std::thread::sleep(BACKOFF);
        }
        if let Some(called) = waits.iter().position(|wait| !wait.revents().is_empty()) {
            let (listener, service) = sockets.swap_remove(called);
            let fail = |error: io::Error| service::fail(format!("a gRPC socket: {error}"));
            let serve = move || server::run(listener, service).unwrap_or_else(fail);
            Builder::new().name("grpc".into()).spawn(serve).map_or_else(fail, drop);
        }
    }
}
