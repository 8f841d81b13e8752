//! The gateway: a box's only way to the network.
//!
//! Trusts the launcher's set-up and the decider's verdicts. Trusts neither its clients, which run
//! the agent's code, nor the servers that they reach. It holds the real secrets and the CA key.
//!
//! `client` accepts connections, `exchange` takes each request through its decision and its reply,
//! and `upstream` reaches the servers. `gateway` holds what they share. The other modules are the
//! parts that those use.

#[cfg(target_env = "gnu")]
mod allocator;
mod batching;
mod certificates;
mod client;
mod connections;
mod credential;
mod decider;
mod dns;
mod exchange;
mod fields;
mod framed;
mod framing;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod gateway;
mod gathering;
mod git;
mod headers;
mod http1;
mod http2;
mod limits;
mod mcp_servers;
mod meter;
mod peer;
mod publish;
mod refusal;
mod scrub;
mod target;
mod telemetry;
#[cfg(test)]
mod tests;
mod threads;
mod upload;
mod upstream;
mod usage;

use std::os::fd::OwnedFd;
use std::sync::Arc;

use bulkhead_checkpoint::lock;
use bulkhead_checkpoint::proto::{EgressSetup, Started, Stop, setup};
use bulkhead_checkpoint::service::{self, Launch, ServiceError};
use bulkhead_checkpoint::{Channel, Notices};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};

use crate::connections::Connections;
use crate::gateway::Gateway;
use crate::limits::Limits;
use crate::telemetry::{Settings, Telemetry};

type BoxError = Box<dyn std::error::Error + Send + Sync>;
/// The body of a reply to a client.
type ReplyBody = http_body_util::combinators::UnsyncBoxBody<bytes::Bytes, BoxError>;

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// The descriptors that the launcher passed, in the order that the comment on `EgressSetup` gives.
struct Descriptors(std::vec::IntoIter<OwnedFd>);

/// Runs the gateway until the launcher closes its control channel.
pub fn serve(launch: Launch) -> Result<(), ServiceError> {
    #[cfg(target_env = "gnu")]
    allocator::keep_freed_memory();
    serve_within(launch, Limits::default())
}

fn serve_within(launch: Launch, limits: Limits) -> Result<(), ServiceError> {
    let Launch { setup, descriptors, control } = launch;
    let descriptors = Descriptors(descriptors.into_iter());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(async {
        let finish: Box<dyn FnOnce() + Send> = match setup.service {
            Some(setup::Service::Egress(egress)) => {
                Box::new(start(egress, &setup.endpoint, &setup.notices, descriptors, limits)?)
            }
            Some(setup::Service::Publish(ports)) => {
                publish::start(&ports, descriptors)?;
                Box::new(|| ())
            }
            _ => return Err("the gateway was given another service's set-up".into()),
        };
        let runtime = tokio::runtime::Handle::current();
        service::set_probe(move || drop(runtime.block_on(runtime.spawn(async {}))));
        control.send(&Started::default())?;
        // The launcher sends only `Stop`, so any message ends the gateway, as the channel's end
        // does.
        let stop = move || control.receive::<Stop>().map(|_| finish());
        drop(tokio::task::spawn_blocking(stop).await?);
        Ok(())
    });
    // A name lookup cannot be interrupted, so nothing is waited for.
    runtime.shutdown_background();
    served
}

/// The returned function waits for what is still to be exported.
fn start(
    mut setup: EgressSetup,
    endpoint: &str,
    notices: &str,
    mut descriptors: Descriptors,
    limits: Limits,
) -> Result<impl FnOnce() + Send + use<>, BoxError> {
    let notices = Notices::new(notices);
    let launcher = descriptors.channel()?;
    let host_ports = if setup.granted_file.is_empty() { None } else { descriptors.0.next_back() };
    let connections = Connections::start(endpoint, limits.requests)?;
    let networks = std::mem::take(&mut setup.networks);
    let targets = std::mem::take(&mut setup.targets);
    let box_id = setup.box_id.clone();
    let run_id = setup.run_id.clone();
    let relays_to_log = setup.relays_to_log;
    let gateway = Arc::new(Gateway::new(setup, notices, connections, launcher, limits)?);
    let listening =
        networks.into_iter().map(|network| client::listen(&gateway, network, &mut descriptors));
    let (networks, receivers) = listening.collect::<Result<_, _>>()?;
    if let Some(listener) = host_ports {
        client::serve_host_ports(Arc::clone(&gateway), networks, listener.into())?;
    }
    let settings =
        Settings { targets, files: descriptors.0.collect(), box_id, run_id, relays_to_log };
    Telemetry::start(
        settings,
        bulkhead_checkpoint::sockets::telemetry(endpoint),
        receivers,
        &gateway.connector,
    )
}

impl Descriptors {
    fn channel(&mut self) -> Result<Channel, BoxError> {
        Ok(self.next()?.into())
    }

    fn listener(&mut self) -> Result<TcpListener, BoxError> {
        Ok(TcpListener::from_std(self.nonblocking()?.into())?)
    }

    fn nonblocking(&mut self) -> Result<OwnedFd, BoxError> {
        let socket = self.next()?;
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(socket)
    }

    fn next(&mut self) -> Result<OwnedFd, BoxError> {
        Ok(self.0.next().ok_or("the set-up came with too few descriptors")?)
    }
}

/// Accepts the next connection. It backs off after a failure, which is likely to last until a
/// descriptor is closed.
async fn accept(listener: &TcpListener) -> (TcpStream, std::net::SocketAddr) {
    loop {
        match listener.accept().await {
            Ok((stream, address)) => {
                // It fails only for a connection that has already ended.
                let _ = stream.set_nodelay(true);
                return (stream, address);
            }
            Err(error) => tracing::warn!(%error, "a connection was not accepted"),
        }
        tokio::time::sleep(limits::ACCEPT_BACKOFF).await;
    }
}
