//! From a name to an open socket, through both `net:connect` decisions.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use bulkhead_bus::proto::{Ask, ConnectInput, Ending, ask::Input, egress_setup};
use bulkhead_destination::canonical_host;
use rustix::net::sockopt;
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::connections::Leash;
use crate::decider::{Decider, Permitted, ask};
use crate::pool::Pool;
use crate::refusal::Refusal;
use crate::target::Server;
use crate::{BoxError, floor, limits};

pub struct Dialer {
    pins: Vec<Pin>,
    lookups: Pool,
}

/// An entry of `[network] hosts`.
struct Pin {
    name: String,
    ip: IpAddr,
    port: Option<u16>,
}

/// A socket that the policy permitted. Nothing has been sent on it.
pub struct Dialled {
    pub socket: TcpStream,
    pub ip: IpAddr,
    pub leash: Leash,
}

impl Dialer {
    pub fn new(hosts: &[egress_setup::Host]) -> Result<Self, BoxError> {
        let pin = |host: &egress_setup::Host| {
            Pin::new(host).map_err(|error| format!("`[network] hosts` {:?}: {error}", host.name))
        };
        let pins = hosts.iter().map(pin).collect::<Result<_, _>>()?;
        Ok(Self { pins, lookups: Pool::new(limits::LOOKUP_THREADS) })
    }

    pub async fn dial(&self, decider: &Decider, server: &Server) -> Result<Dialled, Refusal> {
        // A lookup carries the name to whoever runs its domain, so it too needs a permit.
        check(decider, server, &[None]).await?;
        let found = self.addresses(server).await;
        let (addresses, pinned) = found.map_err(|error| Refusal::unreachable(server, &error))?;

        let mut failure = io::Error::other("the name has no address");
        for address in addresses {
            let ip = address.ip().to_canonical();
            let mut permitted = admit(decider, server, ip, pinned).await?;
            permitted.begin(None);
            let connected = timeout(limits::CONNECT, connect((ip, address.port()).into())).await;
            let ending = match connected {
                Ok(Ok(_)) => Ending::Completed,
                Ok(Err(_)) => Ending::Failed,
                Err(_) => Ending::Indeterminate,
            };
            permitted.finish(ending, None).await.map_err(Refusal::unrecorded)?;
            let leashed =
                |socket| Ok(Dialled { leash: decider.client.leash(&socket)?, socket, ip });
            match connected.unwrap_or_else(|elapsed| Err(elapsed.into())).and_then(leashed) {
                Ok(dialled) => return Ok(dialled),
                Err(error) => failure = error,
            }
        }
        Err(Refusal::unreachable(server, &failure))
    }

    /// Also says whether `[network] hosts` gave them.
    pub async fn addresses(&self, server: &Server) -> io::Result<(Vec<SocketAddr>, bool)> {
        let pins = self.pins.iter().filter(|pin| pin.name == server.host);
        let pinned: Vec<_> =
            pins.map(|pin| SocketAddr::new(pin.ip, pin.port.unwrap_or(server.port))).collect();
        if !pinned.is_empty() {
            return Ok((pinned, true));
        }
        let name = (server.host.clone(), server.port);
        let lookup = self.lookups.run(move || name.to_socket_addrs());
        let addresses = timeout(limits::LOOKUP, lookup).await???;
        Ok((addresses.take(limits::ADDRESSES).collect(), false))
    }
}

/// Takes both decisions again for a socket that is already open, so that each request counts alike.
pub async fn recheck(decider: &Decider, server: &Server, ip: IpAddr) -> Result<(), Refusal> {
    check(decider, server, &[None, Some(ip)]).await
}

/// Decides one address. It does not dial.
pub async fn admit(
    decider: &Decider,
    server: &Server,
    ip: IpAddr,
    pinned: bool,
) -> Result<Permitted, Refusal> {
    let input = connect_input(server, Some(ip));
    match floor::on_address(ip, pinned) {
        Some(floor) => Err(decider.enforce(input, floor).await),
        None => decider.decide(vec![ask(input)]).await,
    }
    .map_err(Refusal::Connect)
}

/// Decisions that open no socket, and so have no outcome.
async fn check(decider: &Decider, server: &Server, ips: &[Option<IpAddr>]) -> Result<(), Refusal> {
    let step = |ip: &Option<IpAddr>| Ask {
        intermediate: true,
        no_outcome: true,
        ..ask(connect_input(server, *ip))
    };
    decider.decide(ips.iter().map(step).collect()).await.map(drop).map_err(Refusal::Connect)
}

impl Pin {
    fn new(host: &egress_setup::Host) -> Result<Self, BoxError> {
        let port = host.port.map(u16::try_from).transpose()?;
        Ok(Self { name: canonical_host(&host.name)?, ip: host.ip.parse()?, port })
    }
}

pub fn connect_input(server: &Server, ip: Option<IpAddr>) -> Input {
    let ip = ip.map(|ip| ip.to_string());
    Input::Connect(ConnectInput { host: server.host.clone(), port: server.port.into(), ip })
}

async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    // A reply has no deadline, so this is what ends the wait for a server that has vanished.
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, limits::PROBE_AFTER)?;
    Ok(socket)
}
