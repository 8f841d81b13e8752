//! Opens a socket to a server. `net:connect` is decided twice: for the name before its lookup, and
//! then for the address.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use bulkhead_canonical::canonical_host;
use bulkhead_checkpoint::proto::{Ask, ConnectInput, Ending, ask::Input, egress_setup};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout};

use super::proxy::{Proxies, Proxy};
use super::socket::Socket;
use super::{Trust, denied_addresses};
use crate::decider::{Decider, Permitted, ask};
use crate::refusal::Refusal;
use crate::target::Server;
use crate::threads::BlockingPool;
use crate::{BoxError, Stream, limits};

pub struct Dialer {
    pins: Vec<PinnedHost>,
    proxies: Proxies,
    lookups: BlockingPool,
    slots: Arc<Semaphore>,
    max_sockets: usize,
}

/// An entry of `[network] hosts`.
struct PinnedHost {
    name: String,
    ip: IpAddr,
    port: Option<u16>,
}

/// One route to a server: an address, a proxy or both. Two are equal if the policy sees the
/// same server and address in them.
#[derive(Clone)]
pub struct Route {
    pub server: Server,
    /// Absent if only the proxy can look the name up.
    address: Option<SocketAddr>,
    /// `[network] hosts` gave the address.
    pinned: bool,
    pub(super) proxy: Option<Proxy>,
    pub(super) resolved_at: Instant,
}

/// A socket that the policy permitted. Nothing has been sent on it.
pub struct Dialled {
    pub(super) socket: Socket,
    pub(super) route: Route,
}

impl Dialer {
    pub fn new(
        hosts: &[egress_setup::Host],
        proxy: &egress_setup::Proxy,
        max_sockets: usize,
    ) -> Result<Self, BoxError> {
        let pin = |host: &egress_setup::Host| {
            PinnedHost::new(host)
                .map_err(|error| format!("`[network] hosts` {:?}: {error}", host.name))
        };
        Ok(Self {
            pins: hosts.iter().map(pin).collect::<Result<_, _>>()?,
            proxies: Proxies::new(proxy),
            lookups: BlockingPool::new(limits::LOOKUP_THREADS),
            slots: Arc::new(Semaphore::new(max_sockets)),
            max_sockets,
        })
    }

    /// `is_tls` chooses between the operator's two proxies.
    pub async fn dial(
        &self,
        decider: &Decider,
        server: &Server,
        is_tls: bool,
    ) -> Result<Dialled, Refusal> {
        // A lookup carries the name to whoever runs its domain, so it too needs a permit.
        drop(check(decider, server, &[None]).await?);
        let routes = self
            .routes(server, is_tls)
            .await
            .map_err(|error| Refusal::unreachable(server, &error))?;
        self.dial_first(decider, server, routes).await
    }

    /// Dials the host's own loopback, which the operator has named by granting this port.
    pub async fn dial_host_port(
        &self,
        decider: &Decider,
        port: u16,
    ) -> Result<impl Stream + use<>, Refusal> {
        let server = Server { host: "localhost".into(), port };
        let route = |ip: IpAddr| Route {
            server: server.clone(),
            address: Some((ip, port).into()),
            pinned: true,
            proxy: None,
            resolved_at: Instant::now(),
        };
        let routes = vec![route(Ipv4Addr::LOCALHOST.into()), route(Ipv6Addr::LOCALHOST.into())];
        Ok(self.dial_first(decider, &server, routes).await?.socket)
    }

    /// Decides and dials each route in turn, until one answers.
    async fn dial_first(
        &self,
        decider: &Decider,
        server: &Server,
        routes: Vec<Route>,
    ) -> Result<Dialled, Refusal> {
        let mut failure = io::Error::other("the name has no address");
        for route in routes {
            let slot = self.slot()?;
            let mut permitted = admit(decider, server, route.ip(), route.pinned).await?;
            permitted.begin(None);
            let connected = self.connect(route, slot).await;
            let ending = match &connected {
                Ok(_) => Ending::Completed,
                Err(error) if error.kind() == io::ErrorKind::TimedOut => Ending::Indeterminate,
                Err(_) => Ending::Failed,
            };
            permitted.finish(ending).await.map_err(Refusal::unrecorded)?;
            match connected.and_then(|dialled| dialled.registered_for(decider)) {
                Ok(dialled) => return Ok(dialled),
                Err(error) => failure = error,
            }
        }
        Err(Refusal::unreachable(server, &failure))
    }

    /// Opens a socket in the place of a pooled one that a request cannot use. It takes no decision,
    /// since [`decide_pooled`] has permitted and recorded this route.
    pub(super) async fn redial(
        &self,
        decider: &Decider,
        route: &Route,
    ) -> Result<Dialled, Refusal> {
        let dialled = self.connect(route.clone(), self.slot()?).await;
        dialled
            .and_then(|dialled| dialled.registered_for(decider))
            .map_err(|error| Refusal::unreachable(&route.server, &error))
    }

    /// Dials a destination that the operator chose. Neither the policy nor the hard denies apply.
    pub async fn dial_undecided(&self, server: &Server, is_tls: bool) -> Result<Dialled, BoxError> {
        let mut dialled = Err(io::Error::other("the name has no address"));
        for route in self.routes(server, is_tls).await? {
            if dialled.is_err() {
                dialled = self.connect(route, Arc::clone(&self.slots).try_acquire_owned()?).await;
            }
        }
        Ok(dialled?)
    }

    async fn routes(&self, server: &Server, is_tls: bool) -> io::Result<Vec<Route>> {
        let proxy = self.proxies.for_server(server, is_tls);
        let pinned = self.pinned(server);
        let route = |address, proxy| Route {
            server: server.clone(),
            address,
            pinned: !pinned.is_empty(),
            proxy,
            resolved_at: Instant::now(),
        };
        if !pinned.is_empty() {
            let leads_to = |proxy: &Proxy, address: &SocketAddr| {
                let is_excepted = self.proxies.for_server(&Server::at(*address), is_tls).is_none();
                // A proxy elsewhere has another loopback.
                !is_excepted && (!address.ip().is_loopback() || proxy.origin.server.is_loopback())
            };
            let through = |address| {
                route(Some(address), proxy.clone().filter(|proxy| leads_to(proxy, &address)))
            };
            return Ok(pinned.iter().copied().map(through).collect());
        }
        if proxy.is_none() {
            let addresses = self.look_up(server, limits::LOOKUP_TIMEOUT).await?;
            return Ok(addresses.into_iter().map(|address| route(Some(address), None)).collect());
        }
        // The proxy looks the name up for itself. What the host finds is the best guess at its answer.
        let mut found =
            self.look_up(server, limits::LOOKUP_TIMEOUT_BEHIND_PROXY).await.unwrap_or_default();
        found.extend(
            server.is_loopback().then(|| SocketAddr::from((Ipv4Addr::LOCALHOST, server.port))),
        );
        let is_denied =
            |address: &&SocketAddr| denied_addresses::hard_deny_for(address.ip(), false).is_some();
        let chosen = match found.iter().find(is_denied) {
            Some(denied) => route(Some(*denied), None),
            None => route(found.first().copied(), proxy),
        };
        Ok(vec![chosen])
    }

    fn pinned(&self, server: &Server) -> Vec<SocketAddr> {
        let pins = self.pins.iter().filter(|pin| pin.name == server.host);
        pins.map(|pin| SocketAddr::new(pin.ip, pin.port.unwrap_or(server.port))).collect()
    }

    async fn look_up(&self, server: &Server, time_limit: Duration) -> io::Result<Vec<SocketAddr>> {
        // Slow lookups of other names must not delay the hard deny of a literal address.
        if let Ok(ip) = server.host.parse::<IpAddr>() {
            return Ok(vec![(ip, server.port).into()]);
        }
        let name = (server.host.clone(), server.port);
        let addresses =
            timeout(time_limit, self.lookups.run(move || name.to_socket_addrs())).await???;
        let canonical = |address: SocketAddr| (address.ip().to_canonical(), address.port()).into();
        Ok(addresses.take(limits::ADDRESSES).map(canonical).collect())
    }

    fn slot(&self) -> Result<OwnedSemaphorePermit, Refusal> {
        let busy = Refusal::Busy { limit: self.max_sockets, of: "connections to servers" };
        Arc::clone(&self.slots).try_acquire_owned().map_err(|_| busy)
    }

    async fn connect(&self, route: Route, slot: OwnedSemaphorePermit) -> io::Result<Dialled> {
        let Some(proxy) = &route.proxy else {
            let socket =
                timeout(limits::CONNECT_TIMEOUT, Socket::connect(route.address.as_slice(), slot))
                    .await??;
            return Ok(Dialled { socket, route });
        };
        let connect = async {
            let mut addresses = self.pinned(&proxy.origin.server);
            if addresses.is_empty() {
                addresses = self.look_up(&proxy.origin.server, limits::LOOKUP_TIMEOUT).await?;
            }
            timeout(limits::CONNECT_TIMEOUT, Socket::connect(&addresses, slot)).await?
        };
        let socket =
            connect.await.map_err(|error| io::Error::other(proxy.attribute_error(error)))?;
        Ok(Dialled { socket, route })
    }
}

/// Takes both decisions again for a socket that is already open, so that a rule holds for every
/// request on it.
pub(super) async fn recheck(decider: &Decider, route: &Route) -> Result<(), Refusal> {
    check(decider, &route.server, &[None, route.ip()]).await.map(drop)
}

/// Whether a rule permits connections to this name. It fails only for a forbid, and asks nobody about a new host.
pub async fn is_permitted(decider: &Decider, server: &Server) -> Result<bool, Refusal> {
    let decider = Decider { needs_no_permit: true, ..decider.clone() };
    Ok(!check(&decider, server, &[None]).await?.is_exempt)
}

/// Decides a pooled socket as if it were being dialled, and records it as opened. So a rule that
/// counts connections gets the same count whether or not the pool had one.
pub(super) async fn decide_pooled(decider: &Decider, route: &Route) -> Result<(), Refusal> {
    drop(check(decider, &route.server, &[None]).await?);
    let permitted = admit(decider, &route.server, route.ip(), route.pinned).await?;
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
    match ip.and_then(|ip| denied_addresses::hard_deny_for(ip, pinned)) {
        Some(hard_deny) => Err(Refusal::Connect(decider.enforce(input, hard_deny).await)),
        None => decide_connect(decider, vec![ask(input)]).await,
    }
}

/// Takes decisions that open no socket, and so have no outcome.
async fn check(
    decider: &Decider,
    server: &Server,
    ips: &[Option<IpAddr>],
) -> Result<Permitted, Refusal> {
    let step = |ip: &Option<IpAddr>| Ask {
        intermediate: true,
        no_outcome: true,
        ..ask(connect_input(server, *ip))
    };
    decide_connect(decider, ips.iter().map(step).collect()).await
}

async fn decide_connect(decider: &Decider, asks: Vec<Ask>) -> Result<Permitted, Refusal> {
    decider.decide(asks).await.map_err(|error| Refusal::Connect(error.to_string()))
}

pub fn connect_input(server: &Server, ip: Option<IpAddr>) -> Input {
    let ip = ip.map(|ip| ip.to_string());
    Input::Connect(ConnectInput { host: server.host.clone(), port: server.port.into(), ip })
}

impl PinnedHost {
    fn new(host: &egress_setup::Host) -> Result<Self, BoxError> {
        let port = host.port.map(u16::try_from).transpose()?;
        Ok(Self {
            name: canonical_host(&host.name)?,
            ip: host.ip.parse::<IpAddr>()?.to_canonical(),
            port,
        })
    }
}

impl Route {
    /// The proxy, if it is to look the name up. It is given the address of a pinned one.
    pub(super) fn proxy_by_name(&self) -> Option<&Proxy> {
        if self.pinned { None } else { self.proxy.as_ref() }
    }

    fn ip(&self) -> Option<IpAddr> {
        self.address.map(|address| address.ip())
    }
}

impl PartialEq for Route {
    fn eq(&self, other: &Self) -> bool {
        self.server == other.server && self.address == other.address
    }
}

impl Dialled {
    /// An HTTP server never speaks first, so anything to read means that it is closing the
    /// connection.
    pub(super) fn is_unclosed(&self) -> bool {
        self.socket.has_nothing_to_read()
    }

    /// A stream of bytes to the server itself.
    pub async fn into_stream(self, trust: &Trust) -> Result<Box<dyn Stream>, BoxError> {
        let Route { server, address, pinned, proxy, .. } = self.route;
        let Some(proxy) = proxy else { return Ok(Box::new(self.socket)) };
        let target = if pinned { address.map_or(server, Server::at) } else { server };
        proxy.tunnel(proxy.start_session(self.socket, trust).await?, &target).await
    }

    /// Lets a revocation of the client's connection shut this socket down.
    fn registered_for(self, decider: &Decider) -> io::Result<Self> {
        decider.guard.client.register_socket(&self.socket.socket_handle()).map(|()| self)
    }
}
