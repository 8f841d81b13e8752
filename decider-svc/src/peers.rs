//! Tracks the checkpoints that are connected, and sends the orders that close a gateway's
//! connections.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use bulkhead_checkpoint::proto::close_connections::Closing;
use bulkhead_checkpoint::proto::from_checkpoint::Body as News;
use bulkhead_checkpoint::proto::to_checkpoint::Body as Answer;
use bulkhead_checkpoint::proto::{
    CloseConnections, FromCheckpoint, GatewayReplaced, ReplaceGateway, Role,
};
use bulkhead_checkpoint::{Channel, ChannelError, PeerSession, ProtocolViolation, VERSION};
use bulkhead_policy::policy::large_stack_thread;

use crate::audit::ViolationKind;
use crate::decider::Decider;
use crate::lock;

/// How long the gateway has to close a connection, while the call that forbade it waits.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(250);
const MAX_INSTANCE_BYTES: usize = 64;

pub struct PeerRegistry {
    decider: Arc<Decider>,
    /// `None` when the decider runs standalone, and so cannot have a gateway killed.
    launcher: Option<Channel>,
    gateways: Mutex<Gateways>,
    changed: Condvar,
}

#[derive(Default)]
struct Gateways {
    /// The connected gateways by instance, each with whether it has yet to acknowledge an order.
    present: HashMap<String, (Arc<PeerSession>, bool)>,
    /// After a restart, a gateway may still hold connections that the previous decider tracked. It
    /// closes them before it registers.
    has_unknown_instance: bool,
}

impl PeerRegistry {
    /// Returns once its thread runs.
    pub fn start(
        decider: Arc<Decider>,
        launcher: Option<Channel>,
        is_restarted: bool,
    ) -> std::io::Result<Arc<Self>> {
        let gateways =
            Gateways { has_unknown_instance: is_restarted, ..Gateways::default() }.into();
        let peers = Arc::new(Self { decider, launcher, gateways, changed: Condvar::new() });
        if is_restarted {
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

    /// Returns once the checkpoint has gone.
    pub fn attend(&self, role: Role, peer: PeerSession) -> Result<(), ChannelError> {
        peer.link.set_send_timeout(Some(CLOSE_TIMEOUT))?;
        let version = peer.hello.version;
        let instance = peer.hello.instance.clone();
        let is_name = (1..=MAX_INSTANCE_BYTES).contains(&instance.len())
            && instance.bytes().all(|byte| byte.is_ascii_alphanumeric());
        let arrived = match version {
            VERSION if is_name => self.decider.register(role, &instance),
            VERSION => Err(self.decider.refuse(
                role,
                ViolationKind::Malformed,
                format!("an instance is named by 1 to {MAX_INSTANCE_BYTES} letters and digits"),
            )),
            _ => Err(self.decider.refuse(
                role,
                ViolationKind::Version,
                ProtocolViolation::Version(version).to_string(),
            )),
        };
        if let Err(reason) = arrived {
            return peer.send(Answer::Refused(reason));
        }
        let peer = Arc::new(peer);
        // The lock ensures that no order comes before the welcome, and that no later order misses
        // this gateway.
        let mut gateways = lock(&self.gateways);
        let welcomed = peer.send(Answer::Welcome(true));
        if role == Role::Egress {
            gateways.present.insert(instance.clone(), (Arc::clone(&peer), false));
            gateways.has_unknown_instance = false;
        }
        drop(gateways);
        self.changed.notify_all();
        let ended = welcomed.and_then(|()| self.follow(role, &peer));
        peer.link.close();
        if role == Role::Egress {
            self.change(|gateways| drop(gateways.present.remove(&instance)));
        }
        // Its open requests get responses, which can make open connections be evaluated again. That
        // needs the large stack.
        let unregister = || self.decider.unregister(role, &instance);
        std::thread::scope(|scope| {
            if large_stack_thread("departure".into()).spawn_scoped(scope, unregister).is_err() {
                unregister();
            }
        });
        ended
    }

    fn follow(&self, role: Role, peer: &PeerSession) -> Result<(), ChannelError> {
        loop {
            match (peer.link.receive::<FromCheckpoint>()?.body, role) {
                (Some(News::Ended(number)), Role::Egress) => {
                    self.decider.connections().release(number)
                }
                (Some(News::Closed(_)), Role::Egress) => self.change(|gateways| {
                    gateways
                        .present
                        .entry(peer.hello.instance.clone())
                        .and_modify(|(_, owes)| *owes = false);
                }),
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

    fn close(&self, closing: Vec<Closing>) -> Result<(), ChannelError> {
        let mut gateways = lock(&self.gateways);
        for (gateway, owes) in gateways.present.values_mut().filter(|_| !closing.is_empty()) {
            *owes = true;
            // A gateway that cannot be sent the order does not acknowledge it either, which is
            // handled below.
            let _ = gateway.send(Answer::Close(CloseConnections { closing: closing.clone() }));
        }
        let is_owed = |gateways: &mut Gateways| {
            gateways.has_unknown_instance || gateways.present.values().any(|(_, owes)| *owes)
        };
        let Some(launcher) = &self.launcher else {
            // The calls that wait for this are denied when their time is up.
            drop(self.changed.wait_while(gateways, is_owed));
            return Ok(());
        };
        let waited = self.changed.wait_timeout_while(gateways, CLOSE_TIMEOUT, is_owed);
        if waited.unwrap_or_else(PoisonError::into_inner).1.timed_out() {
            tracing::error!(
                "the gateway did not close a connection in time, and is being replaced"
            );
            launcher.send(&ReplaceGateway {})?;
            let GatewayReplaced {} = launcher.receive()?;
            self.change(|gateways| {
                gateways.has_unknown_instance = false;
                gateways.present.values_mut().for_each(|(_, owes)| *owes = false);
            });
        }
        Ok(())
    }
}
