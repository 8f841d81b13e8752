//! The gateway: a box's only way to the network.
//!
//! Trusts the launcher's set-up and the decider's verdicts. Trusts neither its clients, which run
//! the agent's code, nor the servers that they reach. It holds the real secrets and the CA key.
//!
//! A connection goes through `session`, which opens tunnels, and each request through `exchange`.

mod certificates;
mod credential;
mod decider;
mod dial;
mod exchange;
mod floor;
mod gateway;
mod headers;
mod limits;
mod pool;
mod refusal;
mod scrub;
mod session;
mod target;
#[cfg(test)]
mod tests;
mod upload;
mod upstream;

use std::os::fd::OwnedFd;
use std::process::ExitCode;

use bulkhead_bus::proto::{Started, Stop, setup};
use bulkhead_bus::service::{self, Launch, ServiceError};
use bulkhead_bus::{Client, Notices};

use crate::gateway::Gateway;
use crate::limits::Limits;

type BoxError = Box<dyn std::error::Error + Send + Sync>;
/// The body of a reply to a client.
type ReplyBody = http_body_util::combinators::UnsyncBoxBody<bytes::Bytes, BoxError>;

/// Runs the gateway until the launcher closes its control link.
pub fn main() -> ExitCode {
    service::main("bulkhead-egress", |launch| serve(launch, Limits::default()))
}

fn serve(launch: Launch, limits: Limits) -> Result<(), ServiceError> {
    let Launch { setup, descriptors, control } = launch;
    let Some(setup::Service::Egress(egress)) = setup.service else {
        return Err("the gateway was given another service's set-up".into());
    };
    let Ok([listener, notices]) = <[OwnedFd; 2]>::try_from(descriptors) else {
        return Err("the gateway needs two descriptors: its listener and a link".into());
    };
    let bus = Client::new(&setup.endpoint)?;
    let gateway = Gateway::new(egress, bus, Notices::start(notices.into())?, limits)?;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(async {
        let listener = std::net::TcpListener::from(listener);
        listener.set_nonblocking(true)?;
        let listener = tokio::net::TcpListener::from_std(listener)?;
        control.send(&Started::default())?;
        tokio::spawn(gateway.accept(listener));
        // Any message is as good as the end of the link: the launcher has only one thing to say.
        tokio::task::spawn_blocking(move || drop(control.receive::<Stop>())).await?;
        Ok(())
    });
    // A name lookup cannot be interrupted, so nothing is waited for.
    runtime.shutdown_background();
    served
}
