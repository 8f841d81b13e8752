//! Closes a client's connection when the decider finds that it has become forbidden.
//!
//! This runs on a thread of its own, so that a busy gateway still answers in time.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use bulkhead_bus::Link;
use bulkhead_bus::proto::connection_news::News;
use bulkhead_bus::proto::{CloseConnections, ConnectionNews};
use tokio::sync::watch;

use crate::lock;

pub struct Connections {
    decider: Link,
    open: Mutex<HashMap<u64, Weak<Client>>>,
    next_number: AtomicU64,
}

/// One client's connection. The decider is told when the last reference goes.
pub struct Client {
    pub number: u64,
    connections: Arc<Connections>,
    /// The denial, once it has been closed.
    denial: watch::Sender<Option<String>>,
    /// Also orders a new server against a closing.
    server: Mutex<Weak<OwnedFd>>,
}

/// Lets a socket to a server be cut, for as long as this is kept.
pub type Leash = Arc<OwnedFd>;

impl Connections {
    pub fn start(decider: Link) -> io::Result<Arc<Self>> {
        // A gateway that replaces another must not reuse its numbers.
        let first = u64::from_str_radix(&bulkhead_bus::text::random_hex::<7>()?, 16)
            .map_err(io::Error::other)?;
        let connections =
            Arc::new(Self { decider, open: Mutex::default(), next_number: (first + 1).into() });
        let obeying = Arc::clone(&connections);
        std::thread::Builder::new().name("closing".into()).spawn(move || {
            while let Ok(CloseConnections { closing }) = obeying.decider.receive() {
                for order in closing {
                    let client = lock(&obeying.open).get(&order.connection).and_then(Weak::upgrade);
                    client.inspect(|client| client.close(order.denial));
                }
                obeying.tell(News::Closed(true));
            }
        })?;
        Ok(connections)
    }

    pub fn admit(self: &Arc<Self>) -> Arc<Client> {
        let number = self.next_number.fetch_add(1, Relaxed);
        let (denial, server) = Default::default();
        let client = Arc::new(Client { number, connections: Arc::clone(self), denial, server });
        lock(&self.open).insert(number, Arc::downgrade(&client));
        client
    }

    fn tell(&self, news: News) {
        // Without the decider nothing is permitted.
        let _ = self.decider.send(&ConnectionNews { news: Some(news) });
    }
}

impl Client {
    /// Must come before anything is sent on the socket.
    pub fn leash(&self, socket: impl AsFd) -> io::Result<Leash> {
        let leash = Arc::new(socket.as_fd().try_clone_to_owned()?);
        let mut server = lock(&self.server);
        if self.denial.borrow().is_some() {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        *server = Arc::downgrade(&leash);
        Ok(leash)
    }

    /// Gives the denial once there is one.
    pub async fn closed(&self) -> String {
        let mut denial = self.denial.subscribe();
        denial
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|denial| denial.clone())
            .unwrap_or_default()
    }

    fn close(&self, denial: String) {
        let server = lock(&self.server);
        self.denial.send_replace(Some(denial));
        if let Some(socket) = server.upgrade() {
            // A reset also discards what the kernel has yet to send.
            let reset = rustix::net::connect_unspec(&socket);
            let _ = reset.or_else(|_| rustix::net::shutdown(&socket, rustix::net::Shutdown::Both));
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        lock(&self.connections.open).remove(&self.number);
        self.connections.tell(News::Ended(self.number));
    }
}
