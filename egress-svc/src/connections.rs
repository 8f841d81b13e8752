//! Closes a client's connection when the decider finds that something on it has become forbidden.
//!
//! This runs on a thread of its own, so that a busy gateway still answers in time.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use bulkhead_checkpoint::Revocation;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::lock;

/// The open tunnels and requests, keyed by the number of each one's `RevocationGuard`.
type Open = Mutex<HashMap<u64, Weak<ClientState>>>;

/// The registry in which a revocation finds its connection.
pub struct Connections {
    pub bus: Arc<bulkhead_checkpoint::Client>,
    open: Arc<Open>,
    max_guards: usize,
    next_number: AtomicU64,
}

/// The part of a client's connection that a revocation acts on.
pub struct ClientState {
    pub caller: Arc<str>,
    connections: Arc<Connections>,
    /// The denial, once it has been closed.
    denial: watch::Sender<Option<String>>,
    /// The sockets that carry this client's bytes. The lock also keeps one from being added while
    /// the connection is being closed.
    servers: Mutex<Vec<SocketHandle>>,
    /// How many `RevocationGuard`s it has.
    guards: watch::Sender<usize>,
}

/// Keeps one tunnel or request open to revocation. The decider watches its permits until this is
/// dropped, so whatever still carries the client's bytes must hold it.
pub struct RevocationGuard {
    pub number: u64,
    pub client: Arc<ClientState>,
}

/// A weak handle with which a socket to a server can be shut down for as long as it is open.
pub type SocketHandle = Weak<OwnedFd>;

impl Connections {
    pub fn start(endpoint: &str, max_guards: usize) -> io::Result<Arc<Self>> {
        // A gateway that replaces another must not reuse its numbers.
        let first = u64::from_str_radix(&bulkhead_checkpoint::text::random_hex::<7>()?, 16)
            .map_err(io::Error::other)?;
        let open = Arc::<Open>::default();
        let on_revoke = Arc::clone(&open);
        let bus = bulkhead_checkpoint::Client::with_revocations(endpoint, move |revocation| {
            close_revoked(&on_revoke, revocation)
        })?
        .into();
        Ok(Arc::new(Self { bus, open, max_guards, next_number: (first + 1).into() }))
    }

    pub fn register(self: &Arc<Self>, caller: Arc<str>) -> Arc<ClientState> {
        Arc::new(ClientState {
            caller,
            connections: Arc::clone(self),
            denial: watch::Sender::default(),
            servers: Mutex::default(),
            guards: watch::Sender::default(),
        })
    }
}

fn close_revoked(open: &Open, revocation: Revocation) {
    let open = lock(open);
    let closing: Vec<_> = match revocation {
        Revocation::Close(closing) => closing
            .into_iter()
            .filter_map(|it| Some((open.get(&it.connection)?.clone(), it.denial)))
            .collect(),
        Revocation::CloseAll => {
            let reason = "the connection was closed because the decider stopped; try again";
            open.values().map(|client| (client.clone(), reason.into())).collect()
        }
    };
    drop(open);
    for (client, denial) in closing {
        if let Some(client) = client.upgrade() {
            client.close(denial);
        }
    }
}

impl ClientState {
    /// Registers a tunnel or request. Returns `None` if too many are open.
    pub fn guard(self: &Arc<Self>) -> Option<Arc<RevocationGuard>> {
        let mut open = lock(&self.connections.open);
        if open.len() >= self.connections.max_guards {
            return None;
        }
        let number = self.connections.next_number.fetch_add(1, Relaxed);
        open.insert(number, Arc::downgrade(self));
        self.guards.send_modify(|count| *count += 1);
        Some(Arc::new(RevocationGuard { number, client: Arc::clone(self) }))
    }

    pub fn guards(&self) -> usize {
        *self.guards.borrow()
    }

    /// Returns once the client has held no more than `guards` for all of `time`.
    pub async fn wait_until_idle(&self, guards: usize, time: Duration) {
        let mut count = self.guards.subscribe();
        while count.wait_for(|count| *count <= guards).await.is_ok() {
            if timeout(time, count.changed()).await.is_err() {
                return;
            }
        }
    }

    /// Registers a socket to be shut down on revocation. This must come before any of this client's
    /// bytes are sent on the socket.
    pub fn register_socket(&self, socket_handle: &SocketHandle) -> io::Result<()> {
        let mut servers = lock(&self.servers);
        if self.denial.borrow().is_some() {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        servers.retain(|other| other.strong_count() > 0);
        servers.push(socket_handle.clone());
        Ok(())
    }

    /// Unregisters a socket that is about to serve another client.
    pub fn unregister_socket(&self, socket_handle: &SocketHandle) {
        lock(&self.servers).retain(|other| !other.ptr_eq(socket_handle));
    }

    /// Waits until the connection is revoked, and returns the denial.
    pub async fn closed(&self) -> String {
        let mut denial = self.denial.subscribe();
        let denial = denial.wait_for(Option::is_some).await;
        denial.ok().and_then(|denial| denial.clone()).unwrap_or_default()
    }

    fn close(&self, denial: String) {
        let servers = lock(&self.servers);
        self.denial.send_replace(Some(denial));
        for socket in servers.iter().filter_map(Weak::upgrade) {
            // A reset also discards what the kernel has yet to send.
            let reset = rustix::net::connect_unspec(&socket);
            let _ = reset.or_else(|_| rustix::net::shutdown(&socket, rustix::net::Shutdown::Both));
        }
    }
}

impl Drop for RevocationGuard {
    fn drop(&mut self) {
        let ClientState { connections, guards, .. } = &*self.client;
        lock(&connections.open).remove(&self.number);
        guards.send_modify(|count| *count -= 1);
        connections.bus.release(self.number);
    }
}
