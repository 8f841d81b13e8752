//! The side that faces servers. Each client has connections of its own, so that cutting one client off
//! harms no other.

mod connection;
mod denied_addresses;
mod dial;
mod pool;
mod proxy;
mod socket;
mod trust;

use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use connection::{ConnectOptions, Connection};
use dial::Dialled;
#[cfg(test)]
pub use dial::admit;
pub use dial::{Dialer, Route, connect_input, is_permitted};
use pool::Pool;
use tokio::time::timeout;
pub use trust::Trust;

use crate::connections::ClientState;
use crate::decider::Decider;
use crate::lock;
use crate::refusal::Refusal;
use crate::target::{Origin, Server};

/// What all clients share in order to reach servers.
pub struct Connector {
    pub dialer: Dialer,
    pub pool: Arc<Pool>,
    pub trust: Trust,
    pub handshake_timeout: Duration,
}

/// One client's connections to servers.
pub struct Upstreams {
    connector: Arc<Connector>,
    client: Arc<ClientState>,
    state: Mutex<State>,
    /// Held while a connection is opened, since requests that come together can share it if it is
    /// HTTP/2.
    opening: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    /// The route that was permitted for a CONNECT. The tunnel's first request needs no new decision.
    tunnel_route: Option<Route>,
    unused: Option<Unused>,
    open: Vec<Connection>,
    /// The server has turned HTTP/2 down, so requests need not wait for each other.
    has_only_http1: bool,
}

/// A permitted socket that no request has used yet.
enum Unused {
    /// A new socket. Not even a handshake is sent on it before a request is permitted.
    New(Dialled),
    /// A connection of an earlier client. A request that cannot take it gets a new socket instead.
    Pooled(Connection),
}

impl Upstreams {
    pub fn new(connector: Arc<Connector>, client: Arc<ClientState>) -> Self {
        Self { connector, client, state: Mutex::default(), opening: Default::default() }
    }

    /// Decides and dials the server of a CONNECT, which does not say whether TLS will follow.
    pub async fn prepare(&self, decider: &Decider, server: &Server) -> Result<(), Refusal> {
        let route = self.open_route(decider, server, server.port != 80).await?;
        lock(&self.state).tunnel_route = Some(route);
        Ok(())
    }

    /// Returns a permitted route for a request. Every request has both `net:connect` decisions of
    /// its own. A tunnel's first has the CONNECT's.
    pub async fn admit(&self, decider: &Decider, origin: &Origin) -> Result<Route, Refusal> {
        let server = &origin.server;
        if let Some(route) =
            lock(&self.state).tunnel_route.take().filter(|route| route.server == *server)
        {
            return Ok(route);
        }
        let opening = self.lock_opening().await;
        let Some(route) = self.known_route(server) else {
            return self.open_route(decider, server, origin.tls).await;
        };
        drop(opening);
        dial::recheck(decider, &route).await?;
        Ok(route)
    }

    /// A connection for a permitted request. It goes to the address that was admitted, or else to one
    /// that is decided here.
    pub async fn take(
        &self,
        decider: &Decider,
        route: &Route,
        options: ConnectOptions,
    ) -> Result<Connection, Refusal> {
        let _opening = self.lock_opening().await;
        if let Some(connection) = self.take_open(route, options).await {
            return Ok(connection);
        }
        let connector = &self.connector;
        let server = &route.server;
        let unused = lock(&self.state).unused.take_if(|unused| unused.route() == route);
        let dialled = match unused {
            Some(Unused::Pooled(pooled))
                if options.is_replayable
                    && pooled.can_serve(route, options)
                    && pooled.is_ready() =>
            {
                self.client
                    .register_socket(&pooled.socket_handle)
                    .map_err(|error| Refusal::unreachable(server, &error))?;
                return Ok(self.share(pooled));
            }
            Some(Unused::Pooled(_)) => connector.dialer.redial(decider, route).await?,
            Some(Unused::New(dialled)) if dialled.is_unclosed() => dialled,
            _ => connector.dialer.dial(decider, server, options.tls).await?,
        };
        let opened = timeout(
            connector.handshake_timeout,
            Connection::open(dialled, options, &connector.trust),
        )
        .await;
        let opened = opened.unwrap_or_else(|_| Err("the handshake timed out".into()));
        Ok(self.share(opened.map_err(|error| Refusal::unreachable(server, &*error))?))
    }

    /// Keeps a connection for the next request, which must wait until its reply has been read.
    pub fn put_back(&self, mut connection: Connection) {
        connection.is_reused = true;
        if !connection.is_multiplexed() {
            lock(&self.state).open.push(connection);
        }
    }

    /// Drops a connection that has failed, so that a second try does not find it.
    pub fn forget(&self, connection: &Connection) {
        lock(&self.state)
            .open
            .retain(|other| !other.socket_handle.ptr_eq(&connection.socket_handle));
    }

    /// Waits for any connection that is being opened, unless it could not be shared anyway.
    async fn lock_opening(&self) -> Option<tokio::sync::MutexGuard<'_, ()>> {
        let opening = self.opening.lock().await;
        (!lock(&self.state).has_only_http1).then_some(opening)
    }

    /// Decides a route to the server, and keeps a socket for it: one from the pool, or a new one.
    async fn open_route(
        &self,
        decider: &Decider,
        server: &Server,
        is_tls: bool,
    ) -> Result<Route, Refusal> {
        let Self { connector, client, .. } = self;
        let unused = match connector.pool.take(&client.caller, server) {
            Some(pooled) => {
                dial::decide_pooled(decider, &pooled.route).await?;
                Unused::Pooled(pooled)
            }
            None => Unused::New(connector.dialer.dial(decider, server, is_tls).await?),
        };
        let route = unused.route().clone();
        lock(&self.state).unused = Some(unused);
        Ok(route)
    }

    /// The route of a socket that this client already has to the server. Its idle connections to
    /// other servers go to the pool.
    fn known_route(&self, server: &Server) -> Option<Route> {
        let mut state = lock(&self.state);
        state.open.retain(|connection| !connection.is_closed());
        // Requests may still be using a shared one.
        let is_left = |connection: &mut Connection| {
            connection.route.server != *server && !connection.is_multiplexed()
        };
        state
            .open
            .extract_if(.., is_left)
            .for_each(|left| self.connector.pool.put(&self.client, left));
        let open = state.open.iter().map(|connection| &connection.route);
        open.chain(state.unused.as_ref().map(Unused::route))
            .find(|route| route.server == *server)
            .cloned()
    }

    async fn take_open(&self, route: &Route, options: ConnectOptions) -> Option<Connection> {
        let mut connection = {
            let open = &mut lock(&self.state).open;
            let mut usable = open.iter().filter(|connection| connection.can_serve(route, options));
            if let Some(shared) = usable.find_map(Connection::shared) {
                return Some(shared);
            }
            // An HTTP/1.1 client has read its last reply, so that connection is about to be free.
            let is_free = |connection: &Connection| connection.is_ready() || !options.http2;
            open.swap_remove(
                open.iter().position(|it| it.can_serve(route, options) && is_free(it))?,
            )
        };
        connection.wait_until_ready().await.then_some(connection)
    }

    /// Keeps a copy of an HTTP/2 connection, so that other requests can use it at the same time.
    fn share(&self, connection: Connection) -> Connection {
        let mut state = lock(&self.state);
        state.has_only_http1 = !connection.is_multiplexed();
        state.open.extend(connection.shared());
        connection
    }
}

impl Unused {
    fn route(&self) -> &Route {
        match self {
            Self::New(dialled) => &dialled.route,
            Self::Pooled(connection) => &connection.route,
        }
    }
}

impl Drop for Upstreams {
    fn drop(&mut self) {
        let State { open, unused, .. } = std::mem::take(&mut *lock(&self.state));
        let pooled =
            if let Some(Unused::Pooled(connection)) = unused { Some(connection) } else { None };
        for connection in open.into_iter().chain(pooled) {
            self.connector.pool.put(&self.client, connection);
        }
    }
}
