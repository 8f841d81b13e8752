//! Closes a client's connection when the decider finds that something on it has become forbidden.
//!
//! This runs on a thread of its own, so that a busy gateway still answers in time.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use bulkhead_checkpoint::Order;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::lock;

/// By the number of each ticket.
type Open = Mutex<HashMap<u64, Weak<Client>>>;

pub struct Connections {
    pub bus: Arc<bulkhead_checkpoint::Client>,
    open: Arc<Open>,
    most_tickets: usize,
    next_number: AtomicU64,
}

/// One client's connection.
pub struct Client {
    pub caller: Arc<str>,
    connections: Arc<Connections>,
    /// The denial, once it has been closed.
    denial: watch::Sender<Option<String>>,
    /// Also orders a new server against a closing.
    servers: Mutex<Vec<Leash>>,
    tickets: watch::Sender<usize>,
}

/// One tunnel or request. The decider watches its permits until this is dropped, so whatever still
/// carries the client's bytes must hold it.
pub struct Ticket {
    pub number: u64,
    pub client: Arc<Client>,
}

/// Lets a socket to a server be cut, for as long as that is open.
pub type Leash = Weak<OwnedFd>;

impl Connections {
    pub fn start(endpoint: &str, most_tickets: usize) -> io::Result<Arc<Self>> {
        // A gateway that replaces another must not reuse its numbers.
        let first = u64::from_str_radix(&bulkhead_checkpoint::text::random_hex::<7>()?, 16)
            .map_err(io::Error::other)?;
        let open = Arc::<Open>::default();
        let on_revoke = Arc::clone(&open);
        let bus =
            bulkhead_checkpoint::Client::on_revoke(endpoint, move |order| obey(&on_revoke, order))?
                .into();
        Ok(Arc::new(Self { bus, open, most_tickets, next_number: (first + 1).into() }))
    }

    pub fn admit(self: &Arc<Self>, caller: Arc<str>) -> Arc<Client> {
        let (denial, servers, tickets) = Default::default();
        Arc::new(Client { caller, connections: Arc::clone(self), denial, servers, tickets })
    }
}

fn obey(open: &Open, order: Order) {
    let open = lock(open);
    let closing: Vec<_> = match order {
        Order::Close(closing) => closing
            .into_iter()
            .filter_map(|it| Some((open.get(&it.connection)?.clone(), it.denial)))
            .collect(),
        Order::CloseAll => {
            let reason = "the connection was closed because the decider stopped; try again";
            open.values().map(|client| (client.clone(), reason.into())).collect()
        }
    };
    drop(open);
    for (client, denial) in closing {
        client.upgrade().inspect(|client| client.close(denial));
    }
}

impl Client {
    /// `None` if too many are out.
    pub fn ticket(self: &Arc<Self>) -> Option<Arc<Ticket>> {
        let mut open = lock(&self.connections.open);
        if open.len() >= self.connections.most_tickets {
            return None;
        }
        let number = self.connections.next_number.fetch_add(1, Relaxed);
        open.insert(number, Arc::downgrade(self));
        self.tickets.send_modify(|count| *count += 1);
        Some(Arc::new(Ticket { number, client: Arc::clone(self) }))
    }

    pub fn tickets(&self) -> usize {
        *self.tickets.borrow()
    }

    /// Returns once it has held no more than `tickets` for all of `time`.
    pub async fn rests(&self, tickets: usize, time: Duration) {
        let mut count = self.tickets.subscribe();
        while count.wait_for(|count| *count <= tickets).await.is_ok() {
            if timeout(time, count.changed()).await.is_err() {
                return;
            }
        }
    }

    /// Must come before any of this client's bytes are sent on the socket.
    pub fn hold(&self, leash: &Leash) -> io::Result<()> {
        let mut servers = lock(&self.servers);
        if self.denial.borrow().is_some() {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        servers.retain(|other| other.strong_count() > 0);
        servers.push(leash.clone());
        Ok(())
    }

    /// The socket is about to serve another client.
    pub fn release(&self, leash: &Leash) {
        lock(&self.servers).retain(|other| !other.ptr_eq(leash));
    }

    /// Gives the denial once there is one.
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

impl Drop for Ticket {
    fn drop(&mut self) {
        let Client { connections, tickets, .. } = &*self.client;
        lock(&connections.open).remove(&self.number);
        tickets.send_modify(|count| *count -= 1);
        connections.bus.release(self.number);
    }
}
