//! From a name to an open socket, through both `net:connect` decisions.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use bulkhead_canonical::canonical_host;
use bulkhead_checkpoint::proto::{Ask, ConnectInput, Ending, ask::Input, egress_setup};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout};

use super::proxy::{Proxies, Proxy};
use super::socket::Socket;
use super::{Trust, floor};
use crate::decider::{Decider, Permitted, ask};
use crate::refusal::Refusal;
use crate::target::Server;
use crate::threads::Threads;
use crate::{BoxError, Stream, limits};

pub struct Dialer {
    pins: Vec<Pin>,
    proxies: Proxies,
    lookups: Threads,
    places: Arc<Semaphore>,
    most_sockets: usize,
}

/// An entry of `[network] hosts`.
struct Pin {
    name: String,
    ip: IpAddr,
    port: Option<u16>,
}

/// One way to a server. Two are equal if they are decided alike.
#[derive(Clone)]
pub struct Way {
    pub server: Server,
    /// Absent if only the proxy can look the name up.
    address: Option<SocketAddr>,
    /// `[network] hosts` gave the address.
    pinned: bool,
    pub(super) proxy: Option<Proxy>,
    pub(super) found: Instant,
}

/// A socket that the policy permitted. Nothing has been sent on it.
pub struct Dialled {
    pub(super) socket: Socket,
    pub(super) way: Way,
}

impl Dialer {
    pub fn new(
        hosts: &[egress_setup::Host],
        proxy: &egress_setup::Proxy,
        most_sockets: usize,
    ) -> Result<Self, BoxError> {
        let pin = |host: &egress_setup::Host| {
            Pin::new(host).map_err(|error| format!("`[network] hosts` {:?}: {error}", host.name))
        };
        Ok(Self {
            pins: hosts.iter().map(pin).collect::<Result<_, _>>()?,
            proxies: Proxies::new(proxy),
            lookups: Threads::new(limits::LOOKUP_THREADS),
            places: Arc::new(Semaphore::new(most_sockets)),
            most_sockets,
        })
    }

    /// `is_secure` chooses between the operator's two proxies.
    pub async fn dial(
        &self,
        decider: &Decider,
        server: &Server,
        is_secure: bool,
    ) -> Result<Dialled, Refusal> {
        // A lookup carries the name to whoever runs its domain, so it too needs a permit.
        check(decider, server, &[None]).await?;
        let ways = self
            .ways(server, is_secure)
            .await
            .map_err(|error| Refusal::unreachable(server, &error))?;
        let mut failure = io::Error::other("the name has no address");
        for way in ways {
            let place = self.place()?;
            let mut permitted = admit(decider, server, way.ip(), way.pinned).await?;
            permitted.begin(None);
            let connected = self.connect(way, place).await;
            let ending = match &connected {
                Ok(_) => Ending::Completed,
                Err(error) if error.kind() == io::ErrorKind::TimedOut => Ending::Indeterminate,
                Err(_) => Ending::Failed,
            };
            permitted.finish(ending).await.map_err(Refusal::unrecorded)?;
            match connected.and_then(|dialled| dialled.held_for(decider)) {
                Ok(dialled) => return Ok(dialled),
                Err(error) => failure = error,
            }
        }
        Err(Refusal::unreachable(server, &failure))
    }

    /// Opens the socket that [`adopt`] was permitted and did not open.
    pub(super) async fn redial(&self, decider: &Decider, way: &Way) -> Result<Dialled, Refusal> {
        let dialled = self.connect(way.clone(), self.place()?).await;
        dialled
            .and_then(|dialled| dialled.held_for(decider))
            .map_err(|error| Refusal::unreachable(&way.server, &error))
    }

    /// For a destination that the operator chose: neither the policy nor the floors are asked.
    pub async fn dial_undecided(
        &self,
        server: &Server,
        is_secure: bool,
    ) -> Result<Dialled, BoxError> {
        let mut dialled = Err(io::Error::other("the name has no address"));
        for way in self.ways(server, is_secure).await? {
            if dialled.is_err() {
                dialled = self.connect(way, Arc::clone(&self.places).try_acquire_owned()?).await;
            }
        }
        Ok(dialled?)
    }

    async fn ways(&self, server: &Server, is_secure: bool) -> io::Result<Vec<Way>> {
        let proxy = self.proxies.for_server(server, is_secure);
        let pinned = self.pinned(server);
        let way = |address, proxy| Way {
            server: server.clone(),
            address,
            pinned: !pinned.is_empty(),
            proxy,
            found: Instant::now(),
        };
        if !pinned.is_empty() {
            let leads_to = |proxy: &Proxy, address: &SocketAddr| {
                let is_excepted =
                    self.proxies.for_server(&Server::at(*address), is_secure).is_none();
                // A proxy elsewhere has another loopback.
                !is_excepted && (!address.ip().is_loopback() || proxy.origin.server.is_loopback())
            };
            let through = |address| {
                way(Some(address), proxy.clone().filter(|proxy| leads_to(proxy, &address)))
            };
            return Ok(pinned.iter().copied().map(through).collect());
        }
        if proxy.is_none() {
            let addresses = self.look_up(server, limits::LOOKUP).await?;
            return Ok(addresses.into_iter().map(|address| way(Some(address), None)).collect());
        }
        // The proxy looks the name up for itself. What the host finds is the best guess at its answer.
        let mut found = self.look_up(server, limits::LOOKUP_BEHIND_PROXY).await.unwrap_or_default();
        found.extend(
            server.is_loopback().then(|| SocketAddr::from((Ipv4Addr::LOCALHOST, server.port))),
        );
        Ok(vec![
            match found.iter().find(|address| floor::on_address(address.ip(), false).is_some()) {
                Some(floored) => way(Some(*floored), None),
                None => way(found.first().copied(), proxy),
            },
        ])
    }

    fn pinned(&self, server: &Server) -> Vec<SocketAddr> {
        let pins = self.pins.iter().filter(|pin| pin.name == server.host);
        pins.map(|pin| SocketAddr::new(pin.ip, pin.port.unwrap_or(server.port))).collect()
    }

    async fn look_up(&self, server: &Server, patience: Duration) -> io::Result<Vec<SocketAddr>> {
        // Slow lookups of other names must not keep an address from its floor.
        if let Ok(ip) = server.host.parse::<IpAddr>() {
            return Ok(vec![(ip, server.port).into()]);
        }
        let name = (server.host.clone(), server.port);
        let addresses =
            timeout(patience, self.lookups.run(move || name.to_socket_addrs())).await???;
        let canonical = |address: SocketAddr| (address.ip().to_canonical(), address.port()).into();
        Ok(addresses.take(limits::ADDRESSES).map(canonical).collect())
    }

    fn place(&self) -> Result<OwnedSemaphorePermit, Refusal> {
        let busy = Refusal::Busy { limit: self.most_sockets, of: "connections to servers" };
        Arc::clone(&self.places).try_acquire_owned().map_err(|_| busy)
    }

    async fn connect(&self, way: Way, place: OwnedSemaphorePermit) -> io::Result<Dialled> {
        let Some(proxy) = &way.proxy else {
            let socket =
                timeout(limits::CONNECT, Socket::connect(way.address.as_slice(), place)).await??;
            return Ok(Dialled { socket, way });
        };
        let connect = async {
            let mut addresses = self.pinned(&proxy.origin.server);
            if addresses.is_empty() {
                addresses = self.look_up(&proxy.origin.server, limits::LOOKUP).await?;
            }
            timeout(limits::CONNECT, Socket::connect(&addresses, place)).await?
        };
        let socket = connect.await.map_err(|error| io::Error::other(proxy.blame(error)))?;
        Ok(Dialled { socket, way })
    }
}

/// Takes both decisions again for a socket that is already open, so that each request counts alike.
pub(super) async fn recheck(decider: &Decider, way: &Way) -> Result<(), Refusal> {
    check(decider, &way.server, &[None, way.ip()]).await
}

/// Takes the decisions of a new socket, and records one as opened.
pub(super) async fn adopt(decider: &Decider, way: &Way) -> Result<(), Refusal> {
    check(decider, &way.server, &[None]).await?;
    let permitted = admit(decider, &way.server, way.ip(), way.pinned).await?;
    permitted.finish(Ending::Completed).await.map_err(Refusal::unrecorded)
}

/// Decides one address. It does not dial.
pub async fn admit(
    decider: &Decider,
    server: &Server,
    ip: Option<IpAddr>,
    pinned: bool,
) -> Result<Permitted, Refusal> {
    let input = connect_input(server, ip);
    match ip.and_then(|ip| floor::on_address(ip, pinned)) {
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

pub fn connect_input(server: &Server, ip: Option<IpAddr>) -> Input {
    let ip = ip.map(|ip| ip.to_string());
    Input::Connect(ConnectInput { host: server.host.clone(), port: server.port.into(), ip })
}

impl Pin {
    fn new(host: &egress_setup::Host) -> Result<Self, BoxError> {
        let port = host.port.map(u16::try_from).transpose()?;
        Ok(Self {
            name: canonical_host(&host.name)?,
            ip: host.ip.parse::<IpAddr>()?.to_canonical(),
            port,
        })
    }
}

impl Way {
    /// The proxy, if it is to look the name up. It is given the address of a pinned one.
    pub(super) fn proxy_by_name(&self) -> Option<&Proxy> {
        self.proxy.as_ref().filter(|_| !self.pinned)
    }

    fn ip(&self) -> Option<IpAddr> {
        self.address.map(|address| address.ip())
    }
}

impl PartialEq for Way {
    fn eq(&self, other: &Self) -> bool {
        self.server == other.server && self.address == other.address
    }
}

impl Dialled {
    /// An HTTP server never speaks first, so anything to read is its goodbye.
    pub(super) fn is_quiet(&self) -> bool {
        self.socket.has_nothing_to_read()
    }

    /// A stream of bytes to the server itself.
    pub async fn into_stream(self, trust: &Trust) -> Result<Box<dyn Stream>, BoxError> {
        let Way { server, address, pinned, proxy, .. } = self.way;
        let Some(proxy) = proxy else { return Ok(Box::new(self.socket)) };
        let target = address.filter(|_| pinned).map_or(server, Server::at);
        proxy.tunnel(proxy.greet(self.socket, trust).await?, &target).await
    }

    fn held_for(self, decider: &Decider) -> io::Result<Self> {
        decider.ticket.client.hold(&self.socket.leash()).map(|()| self)
    }
}
