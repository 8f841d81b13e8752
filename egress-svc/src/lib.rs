//! The gateway: a box's only way to the network.
//!
//! Trusts the launcher's set-up and the decider's verdicts. Trusts neither its clients, which run
//! the agent's code, nor the servers that they reach. It holds the real secrets and the CA key.
//!
//! A connection goes through `session`, which opens tunnels, and each request through `exchange`.

mod certificates;
mod connections;
mod credential;
mod decider;
mod dial;
mod exchange;
mod fields;
mod floor;
mod gateway;
mod headers;
mod limits;
mod placement;
mod pool;
mod refusal;
mod scrub;
mod session;
mod target;
mod telemetry;
#[cfg(test)]
mod tests;
mod upload;
mod upstream;

use std::os::fd::OwnedFd;
use std::process::ExitCode;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bulkhead_bus::proto::{Started, Stop, setup};
use bulkhead_bus::service::{self, Launch, ServiceError};
use bulkhead_bus::{Client, Notices};

use crate::connections::Connections;
use crate::gateway::Gateway;
use crate::limits::Limits;
use crate::telemetry::{Settings, Telemetry};

type BoxError = Box<dyn std::error::Error + Send + Sync>;
/// The body of a reply to a client.
type ReplyBody = http_body_util::combinators::UnsyncBoxBody<bytes::Bytes, BoxError>;

/// Runs the gateway until the launcher closes its control link.
pub fn main() -> ExitCode {
    service::main("bulkhead-egress", |launch| serve(launch, Limits::default()))
}

fn serve(launch: Launch, limits: Limits) -> Result<(), ServiceError> {
    let Launch { setup, mut descriptors, control } = launch;
    let Some(setup::Service::Egress(mut egress)) = setup.service else {
        return Err("the gateway was given another service's set-up".into());
    };
    let files = descriptors.split_off(descriptors.len().min(5));
    let Ok([proxy, notices, connections, telemetry, receiver]) =
        <[OwnedFd; 5]>::try_from(descriptors)
    else {
        return Err("the gateway needs five descriptors: two listeners and three links".into());
    };
    let (box_id, run_id) = (egress.box_id.clone(), egress.run_id.clone());
    let settings = Settings {
        targets: std::mem::take(&mut egress.targets),
        files,
        box_id,
        run_id,
        relays_to_log: egress.relays_to_log,
    };
    let bus = Client::new(&setup.endpoint)?;
    let (notices, connections) =
        (Notices::start(notices.into())?, Connections::start(connections.into())?);
    let gateway = Gateway::new(egress, bus, notices, connections, limits)?;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(async {
        let drain = Telemetry::start(settings, telemetry.into(), listener(receiver)?, &gateway)?;
        tokio::spawn(gateway.accept(listener(proxy)?));
        control.send(&Started::default())?;
        // Any message is as good as the end of the link: the launcher has only one thing to say.
        let stop = move || control.receive::<Stop>().map(|_| drain());
        drop(tokio::task::spawn_blocking(stop).await?);
        Ok(())
    });
    // A name lookup cannot be interrupted, so nothing is waited for.
    runtime.shutdown_background();
    served
}

fn listener(descriptor: OwnedFd) -> std::io::Result<tokio::net::TcpListener> {
    let listener = std::net::TcpListener::from(descriptor);
    listener.set_nonblocking(true)?;
    tokio::net::TcpListener::from_std(listener)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
