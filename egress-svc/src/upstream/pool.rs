//! Idle connections to servers, kept for the same caller's next client.

use std::sync::{Arc, Mutex};

use tokio::runtime::Handle;
use tokio::time::{Instant, sleep_until};

use super::Connection;
use crate::connections::ClientState;
use crate::target::Server;
use crate::{limits, lock};

#[derive(Default)]
pub struct Pool {
    /// The oldest comes first.
    idle: Mutex<Vec<Idle>>,
    sweeper: Arc<tokio::sync::Mutex<()>>,
}

struct Idle {
    caller: Arc<str>,
    connection: Connection,
    until: Instant,
}

impl Pool {
    /// Keeps an idle connection. One that is still busy is closed instead.
    pub fn put(self: &Arc<Self>, client: &ClientState, mut connection: Connection) {
        if !connection.is_ready() {
            return;
        }
        let Ok(runtime) = Handle::try_current() else { return };
        // An HTTP/2 connection may still carry a request of this client's, so a revocation must
        // still be able to shut it down.
        if !connection.is_multiplexed() {
            client.unregister_socket(&connection.socket_handle);
        }
        connection.is_reused = true;
        let mut idle = lock(&self.idle);
        if idle.len() == limits::POOLED {
            idle.remove(0);
        }
        let until = Instant::now() + limits::POOLED_FOR;
        idle.push(Idle { caller: Arc::clone(&client.caller), connection, until });
        if let Ok(sweeping) = Arc::clone(&self.sweeper).try_lock_owned() {
            let pool = Arc::clone(self);
            runtime.spawn(async move {
                while let Some(next) = pool.sweep() {
                    sleep_until(next).await;
                }
                drop(sweeping);
            });
        }
    }

    pub fn take(&self, caller: &str, server: &Server) -> Option<Connection> {
        self.sweep();
        let mut idle = lock(&self.idle);
        let found = idle
            .iter()
            .rposition(|it| *it.caller == *caller && it.connection.route.server == *server);
        Some(idle.remove(found?).connection)
    }

    /// Drops the connections that have expired, and returns when the next one will.
    fn sweep(&self) -> Option<Instant> {
        let mut idle = lock(&self.idle);
        let is_recent = |it: &Idle| {
            it.until > Instant::now()
                && it.connection.route.resolved_at.elapsed() < limits::ADDRESS_AGE
        };
        idle.retain(|it| is_recent(it) && it.connection.is_ready());
        idle.first().map(|oldest| oldest.until)
    }
}
