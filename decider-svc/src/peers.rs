//! Tracks the checkpoints that are connected, and sends the orders that close a gateway's
//! connections.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use bulkhead_bus::proto::close_connections::Closing;
use bulkhead_bus::proto::{
    CloseConnections, FromCheckpoint, GatewayReplaced, Role, decider_request, from_checkpoint,
    to_checkpoint,
};
use bulkhead_bus::{ChannelError, PeerSession, VERSION};
use bulkhead_policy::policy::large_stack_thread;

use crate::audit::ViolationKind;
use crate::decider::{Decider, SessionError};
use crate::lock;
use crate::session::MAX_INSTANCE_BYTES;
use crate::supervisor::Supervisor;

/// How long the gateway has to close a connection, while the call that forbade it waits.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(250);

pub struct PeerRegistry {
    decider: Arc<Decider>,
    /// `None` when the decider runs standalone, and so cannot have a gateway killed.
    launcher: Option<Arc<Supervisor>>,
    gateways: Mutex<Gateways>,
    changed: Condvar,
}

#[derive(Default)]
struct Gateways {
    /// The connected gateways, by instance.
    connected: HashMap<String, Arc<PeerSession>>,
    /// The instances that have yet to acknowledge an order.
    awaited: HashSet<String>,
    /// After a restart, a gateway may still hold connections that the previous decider tracked. It
    /// closes them before it registers.
    has_unknown_instance: bool,
}

impl PeerRegistry {
    /// Starts the thread that sends the orders to close connections.
    pub fn start(
        decider: Arc<Decider>,
        launcher: Option<Arc<Supervisor>>,
        is_restarted: bool,
    ) -> std::io::Result<Arc<Self>> {
        let gateways =
            Gateways { has_unknown_instance: is_restarted, ..Gateways::default() }.into();
        let peers = Arc::new(Self { decider, launcher, gateways, changed: Condvar::new() });
        if is_restarted {
            // An empty order waits for the previous decider's gateway to register again.
            peers.decider.connections().order(Vec::new());
        }
        let closer = Arc::clone(&peers);
        std::thread::Builder::new().name("closing".into()).spawn(move || {
            closer.decider.connections().serve(|closing| {
                closer
                    .close(closing)
                    .map_err(|error| format!("a forbidden connection is still open: {error}"))
            });
        })?;
        Ok(peers)
    }

    pub fn decider(&self) -> &Decider {
        &self.decider
    }

    /// Registers a checkpoint, serves its session, and unregisters it once it has gone.
    pub fn serve(&self, role: Role, peer: PeerSession) -> Result<(), ChannelError> {
        peer.channel.set_send_timeout(Some(CLOSE_TIMEOUT))?;
        let version = peer.hello.version;
        let instance = peer.hello.instance.clone();
        let is_name = (1..=MAX_INSTANCE_BYTES).contains(&instance.len())
            && instance.bytes().all(|byte| byte.is_ascii_alphanumeric());
        let registered = match version {
            VERSION if is_name => self.decider.register(role, &instance),
            VERSION => Err(SessionError::BadName),
            _ => Err(SessionError::Version(version)),
        };
        if let Err(error) = registered {
            let reason = match error.kind() {
                Some(kind) => self.decider.refuse(role, kind, error.to_string()),
                None => error.to_string(),
            };
            return peer.send(to_checkpoint::Body::Refused(reason));
        }
        let peer = Arc::new(peer);
        // The lock ensures that no order comes before the welcome, and that no later order misses
        // this gateway.
        let mut gateways = lock(&self.gateways);
        let welcomed = peer.send(to_checkpoint::Body::Welcome(true));
        if role == Role::Egress {
            gateways.connected.insert(instance.clone(), Arc::clone(&peer));
            gateways.has_unknown_instance = false;
        }
        drop(gateways);
        self.changed.notify_all();
        let ended = welcomed.and_then(|()| self.receive_messages(role, &peer));
        peer.channel.close();
        if role == Role::Egress {
            self.change(|gateways| {
                gateways.connected.remove(&instance);
                gateways.awaited.remove(&instance);
            });
        }
        // Its open requests get responses, which can make open connections be evaluated again. That
        // needs the large stack.
        let unregister = || self.decider.unregister(role, &instance);
        std::thread::scope(|scope| {
            if large_stack_thread("unregister".into()).spawn_scoped(scope, unregister).is_err() {
                unregister();
            }
        });
        ended
    }

    fn receive_messages(&self, role: Role, peer: &PeerSession) -> Result<(), ChannelError> {
        loop {
            match (peer.channel.receive::<FromCheckpoint>()?.body, role) {
                (Some(from_checkpoint::Body::Ended(number)), Role::Egress) => {
                    self.decider.connections().release(number)
                }
                (Some(from_checkpoint::Body::Closed(_)), Role::Egress) => {
                    self.change(|gateways| _ = gateways.awaited.remove(&peer.hello.instance))
                }
                (Some(_), _) => {
                    let reason = "it sent a second Hello, or what only the gateway may".into();
                    self.decider.refuse(role, ViolationKind::Malformed, reason);
                }
                // A later release may send other messages, which are ignored.
                (None, _) => {}
            }
        }
    }

    fn change(&self, change: impl FnOnce(&mut Gateways)) {
        change(&mut lock(&self.gateways));
        self.changed.notify_all();
    }

    /// Orders every gateway to close these connections, and waits until each has done so or has
    /// been replaced.
    fn close(&self, closing: Vec<Closing>) -> Result<(), ChannelError> {
        let mut gateways = lock(&self.gateways);
        if !closing.is_empty() {
            gateways.awaited = gateways.connected.keys().cloned().collect();
            let order = to_checkpoint::Body::Close(CloseConnections { closing });
            for gateway in gateways.connected.values() {
                // A gateway that cannot be sent the order does not acknowledge it either, which is
                // handled below.
                let _ = gateway.send(order.clone());
            }
        }
        let is_waiting =
            |gateways: &mut Gateways| gateways.has_unknown_instance || !gateways.awaited.is_empty();
        let Some(launcher) = &self.launcher else {
            // The calls that wait for this are denied when their time is up.
            drop(self.changed.wait_while(gateways, is_waiting));
            return Ok(());
        };
        let waited = self.changed.wait_timeout_while(gateways, CLOSE_TIMEOUT, is_waiting);
        if waited.unwrap_or_else(PoisonError::into_inner).1.timed_out() {
            tracing::error!(
                "the gateway did not close a connection in time, and is being replaced"
            );
            let GatewayReplaced {} = launcher.ask(decider_request::Body::ReplaceGateway(true))?;
            self.change(|gateways| {
                gateways.has_unknown_instance = false;
                gateways.awaited.clear();
            });
        }
        Ok(())
    }
}
