//! Binds the decider's sockets, and hands each connection to the handler of the socket's role.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::thread::Builder;

use bulkhead_bus::proto::{DeciderSetup, Role};
use bulkhead_bus::service::{self, ServiceError};
use bulkhead_bus::{APPROVALS_SOCKET, Channel, ChannelError, Endpoint, ProtocolViolation, sockets};
use bulkhead_policy::policy::large_stack_thread;

use crate::ahead::Ahead;
use crate::audit::{Export, Log};
use crate::handler::{MAX_DIRECT_CHANNELS, MAX_GATEWAYS, MAX_LEASE_USE_STREAMS, RoleHandler};
use crate::peers::PeerRegistry;
use crate::{approvals, grpc};

/// One kind of socket that is served without nng.
struct ChannelKind {
    /// Names its threads, and its channels in the log when there are too many.
    name: &'static str,
    limit: usize,
    serve: fn(&RoleHandler, Channel) -> Result<(), ChannelError>,
}

const DIRECT: ChannelKind = ChannelKind {
    name: "lanes",
    limit: MAX_DIRECT_CHANNELS,
    serve: RoleHandler::serve_direct_channel,
};
const LEASE_USES: ChannelKind = ChannelKind {
    name: "ledgers",
    limit: MAX_LEASE_USE_STREAMS,
    serve: |handler, channel| handler.decider().serve_use_stream(channel),
};
const AHEAD: ChannelKind = ChannelKind {
    name: "folders",
    limit: 16,
    serve: |handler, channel| {
        handler.ahead.as_ref().map_or(Ok(()), |ahead| ahead.serve(handler.decider(), &channel))
    },
};
const TELEMETRY: ChannelKind = ChannelKind {
    name: "telemetry links",
    limit: MAX_GATEWAYS,
    serve: RoleHandler::exchange_telemetry,
};
const APPROVALS: ChannelKind = ChannelKind {
    name: "approvals",
    limit: 16,
    serve: |handler, channel| approvals::serve(handler.decider().approvals(), &channel),
};
const SIBLINGS: ChannelKind = ChannelKind {
    name: "siblings",
    limit: 1024,
    serve: |handler, channel| handler.decider().serve_sibling(&channel),
};

/// What the handlers of all roles share.
pub struct Listeners {
    pub log: Arc<Log>,
    pub export: Option<Export>,
    /// A checkpoint that connects waits until this is set.
    pub peers: Arc<OnceLock<Arc<PeerRegistry>>>,
    pub ahead: Option<Arc<Ahead>>,
}

impl Listeners {
    /// Returns each role's end of the bus, which the caller must serve. The other sockets are
    /// served from now on.
    pub fn listen(&self, setup: &DeciderSetup) -> Result<Vec<(Role, Endpoint)>, ServiceError> {
        let mut endpoints = Vec::new();
        for endpoint in &setup.endpoints {
            let role = endpoint.role();
            let path = &endpoint.path;
            // A checkpoint looks for these sockets when it is welcomed, so they come before the bus.
            if role == Role::Files {
                self.accept(role, &sockets::direct(path), DIRECT)?;
                self.accept(role, &sockets::lease_uses(path), LEASE_USES)?;
                if self.ahead.is_some() {
                    self.accept(role, &sockets::ahead(path), AHEAD)?;
                }
            }
            let for_sessions = self.handler(role);
            let for_violations = self.handler(role);
            let bus = Endpoint::listen_and_report(
                path,
                move |channel| for_sessions.serve_session(channel),
                move |violation| for_violations.log_violation(violation),
            );
            let bus = bus.map_err(|error| format!("cannot listen on {path}: {error}"))?;
            endpoints.push((role, bus));
            if role == Role::Egress {
                self.accept(role, &sockets::telemetry(path), TELEMETRY)?;
            }
        }
        if let Some(folder) = setup.endpoints.first().and_then(grpc::folder_of_roles) {
            let socket = folder.join(APPROVALS_SOCKET);
            self.accept(Role::Unspecified, &socket, APPROVALS)?;
            std::fs::set_permissions(socket, Permissions::from_mode(0o600))?;
        }
        grpc::listen(setup, |role| self.handler(role))?;
        Ok(endpoints)
    }

    pub fn listen_to_siblings(&self, socket: &Path) -> io::Result<()> {
        self.accept(Role::Unspecified, socket, SIBLINGS)
    }

    fn handler(&self, role: Role) -> RoleHandler {
        let log = Arc::clone(&self.log);
        let peers = Arc::clone(&self.peers);
        RoleHandler { role, log, export: self.export.clone(), peers, ahead: self.ahead.clone() }
    }

    /// Serves each channel to `socket` on a thread that can evaluate the policy.
    fn accept(&self, role: Role, socket: &Path, kind: ChannelKind) -> io::Result<()> {
        let ChannelKind { name, limit, serve } = kind;
        let listener = bulkhead_bus::bind(socket)?;
        let handler = self.handler(role);
        let for_violations = self.handler(role);
        let turn_away = move |_: &Channel| {
            for_violations.log_violation(ProtocolViolation::TooMany(limit, name))
        };
        let serve = move |channel| {
            std::thread::scope(|scope| {
                let served = large_stack_thread(name.into())
                    .spawn_scoped(scope, || serve(&handler, channel))?;
                served.join().unwrap_or(Ok(()))
            })
        };
        Builder::new()
            .name(name.into())
            .spawn(move || service::accept(&listener, limit, turn_away, serve))
            .map(drop)
    }
}
