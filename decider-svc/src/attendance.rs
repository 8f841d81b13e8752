//! The checkpoints that are present, and the orders that close a gateway's connections.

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

use crate::decider::Decider;
use crate::lock;
use crate::service::deep_thread;
use crate::telemetry::Offence;

/// How long the gateway has to close a connection, while the call that forbade it waits.
const PATIENCE: Duration = Duration::from_millis(250);
const MAX_INSTANCE_BYTES: usize = 64;

pub struct Attendance {
    decider: Arc<Decider>,
    /// Absent when the decider runs alone, and so cannot have a gateway killed.
    launcher: Option<Channel>,
    gateways: Mutex<Gateways>,
    changed: Condvar,
}

#[derive(Default)]
struct Gateways {
    /// By instance, each with whether it owes an answer.
    present: HashMap<String, (Arc<PeerSession>, bool)>,
    /// A gateway may still hold connections that the last decider watched. It closes them before it comes here.
    is_one_unheard_of: bool,
}

impl Attendance {
    /// Returns once its thread runs.
    pub fn start(
        decider: Arc<Decider>,
        launcher: Option<Channel>,
        is_restarted: bool,
    ) -> std::io::Result<Arc<Self>> {
        let gateways = Gateways { is_one_unheard_of: is_restarted, ..Gateways::default() }.into();
        let attendance = Arc::new(Self { decider, launcher, gateways, changed: Condvar::new() });
        if is_restarted {
            attendance.decider.connections().order(Vec::new());
        }
        let closer = Arc::clone(&attendance);
        std::thread::Builder::new().name("closing".into()).spawn(move || {
            closer.decider.connections().serve(|closing| {
                closer
                    .close(closing)
                    .map_err(|error| format!("a forbidden connection is still open: {error}"))
            });
        })?;
        Ok(attendance)
    }

    pub fn decider(&self) -> &Decider {
        &self.decider
    }

    /// Returns once the checkpoint has gone.
    pub fn attend(&self, role: Role, attendant: PeerSession) -> Result<(), ChannelError> {
        attendant.link.set_send_timeout(Some(PATIENCE))?;
        let (version, instance) = (attendant.hello.version, attendant.hello.instance.clone());
        let is_name = (1..=MAX_INSTANCE_BYTES).contains(&instance.len())
            && instance.bytes().all(|byte| byte.is_ascii_alphanumeric());
        let arrived = match version {
            VERSION if is_name => self.decider.arrive(role, &instance),
            VERSION => Err(self.decider.refuse(
                role,
                Offence::Malformed,
                format!("an instance is named by 1 to {MAX_INSTANCE_BYTES} letters and digits"),
            )),
            _ => Err(self.decider.refuse(
                role,
                Offence::Version,
                ProtocolViolation::Version(version).to_string(),
            )),
        };
        if let Err(reason) = arrived {
            return attendant.send(Answer::Refused(reason));
        }
        let attendant = Arc::new(attendant);
        // No order may come before the welcome, nor be given to the others alone after it.
        let mut gateways = lock(&self.gateways);
        let welcomed = attendant.send(Answer::Welcome(true));
        if role == Role::Egress {
            gateways.present.insert(instance.clone(), (Arc::clone(&attendant), false));
            gateways.is_one_unheard_of = false;
        }
        drop(gateways);
        self.changed.notify_all();
        let ended = welcomed.and_then(|()| self.follow(role, &attendant));
        attendant.link.close();
        if role == Role::Egress {
            self.change(|gateways| drop(gateways.present.remove(&instance)));
        }
        // The responses that it is given can have open connections judged again.
        let depart = || self.decider.depart(role, &instance);
        std::thread::scope(|scope| {
            if deep_thread("departure".into()).spawn_scoped(scope, depart).is_err() {
                depart();
            }
        });
        ended
    }

    fn follow(&self, role: Role, attendant: &PeerSession) -> Result<(), ChannelError> {
        loop {
            match (attendant.link.receive::<FromCheckpoint>()?.body, role) {
                (Some(News::Ended(number)), Role::Egress) => {
                    self.decider.connections().release(number)
                }
                (Some(News::Closed(_)), Role::Egress) => self.change(|gateways| {
                    gateways
                        .present
                        .entry(attendant.hello.instance.clone())
                        .and_modify(|(_, owes)| *owes = false);
                }),
                (Some(_), _) => {
                    let reason = "it sent a second Hello, or what only the gateway may".into();
                    self.decider.refuse(role, Offence::Malformed, reason);
                }
                // A later release may have more to say.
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
            // One that does not take the order does not answer it either.
            let _ = gateway.send(Answer::Close(CloseConnections { closing: closing.clone() }));
        }
        let is_owed = |gateways: &mut Gateways| {
            gateways.is_one_unheard_of || gateways.present.values().any(|(_, owes)| *owes)
        };
        let Some(launcher) = &self.launcher else {
            // The calls that wait for this are denied when their time is up.
            drop(self.changed.wait_while(gateways, is_owed));
            return Ok(());
        };
        let waited = self.changed.wait_timeout_while(gateways, PATIENCE, is_owed);
        if waited.unwrap_or_else(PoisonError::into_inner).1.timed_out() {
            tracing::error!(
                "the gateway did not close a connection in time, and is being replaced"
            );
            launcher.send(&ReplaceGateway {})?;
            let GatewayReplaced {} = launcher.receive()?;
            self.change(|gateways| {
                gateways.is_one_unheard_of = false;
                gateways.present.values_mut().for_each(|(_, owes)| *owes = false);
            });
        }
        Ok(())
    }
}
