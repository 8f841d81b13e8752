//! The decider's side of the bus: one listening socket for one role.

use std::collections::HashSet;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::{Arc, Mutex};

use bulkhead_proto::v1::{
    FromCheckpoint, Reply, ToCheckpoint, from_checkpoint, reply, request, to_checkpoint,
};
use bulkhead_proto::{Channel, ChannelError};
use nng::options::{Options, RecvMaxSize, SendTimeout};
use nng::{PipeEvent, Protocol, RawSocket, Socket};
use prost::Message;

use crate::{DEADLINE, MAX_MESSAGE_BYTES, ProtocolViolation, lock, read_request, service, sockets};

/// How many instances of one role may be connected at once, such as a broker for each of a desktop
/// client's servers.
pub const MAX_INSTANCES: usize = 256;
/// A client has one connection to the bus for each of its concurrent calls.
const MAX_CONNECTIONS: usize = 1024;

#[derive(Debug, thiserror::Error)]
pub enum EndpointError {
    #[error(transparent)]
    Listen(#[from] std::io::Error),
    #[error("the bus failed: {0}")]
    Transport(#[from] nng::Error),
}

/// A raw REP socket, so that replies can be sent late, out of order and from any thread.
pub struct Endpoint {
    socket: Socket,
    report_violation: Arc<dyn Fn(ProtocolViolation) + Send + Sync>,
}

/// The way back to the sender of one request.
pub struct Responder {
    socket: Socket,
    /// The request's own message, whose header routes the reply.
    message: nng::Message,
}

/// A checkpoint that has sent `Hello`, and waits to be welcomed or refused.
pub struct PeerSession {
    pub hello: from_checkpoint::Hello,
    pub channel: Channel,
}

/// Listens at `path`, replacing any socket that a dead process has left there.
pub fn bind(path: &Path) -> std::io::Result<UnixListener> {
    // Whatever keeps it from being removed also fails the next step.
    let _ = std::fs::remove_file(path);
    UnixListener::bind(path)
}

impl PeerSession {
    /// Reads the checkpoint's first message. Returns `None` if that is not `Hello`.
    pub fn read_hello(channel: Channel) -> Result<Option<Self>, ChannelError> {
        channel.set_receive_timeout(Some(DEADLINE))?;
        let Some(from_checkpoint::Body::Hello(hello)) = channel.receive::<FromCheckpoint>()?.body
        else {
            return Ok(None);
        };
        channel.set_receive_timeout(None)?;
        Ok(Some(Self { hello, channel }))
    }

    pub fn send(&self, body: to_checkpoint::Body) -> Result<(), ChannelError> {
        self.channel.send(&ToCheckpoint { body: Some(body) })
    }

    /// Welcomes the checkpoint and ignores its messages, for a decider that keeps no state about
    /// it. Returns once the checkpoint has gone.
    pub fn admit(self) -> Result<(), ChannelError> {
        self.send(to_checkpoint::Body::Welcome(true))?;
        loop {
            self.channel.receive::<FromCheckpoint>()?;
        }
    }
}

impl Endpoint {
    /// Listens at `path`. `serve_peer` gets each checkpoint that sends `Hello`, on a thread of its own.
    pub fn listen(
        path: &str,
        serve_peer: impl Fn(PeerSession) -> Result<(), ChannelError> + Send + Sync + 'static,
    ) -> Result<Self, EndpointError> {
        Self::listen_and_report(
            path,
            move |channel| PeerSession::read_hello(channel)?.map_or(Ok(()), &serve_peer),
            drop,
        )
    }

    /// Listens at `path`. `serve_peer` gets each channel to `presence.sock` on a thread of its own, and
    /// `report_violation` gets each protocol violation that is refused here.
    pub fn listen_and_report(
        path: &str,
        serve_peer: impl Fn(Channel) -> Result<(), ChannelError> + Send + Sync + 'static,
        report_violation: impl Fn(ProtocolViolation) + Send + Sync + 'static,
    ) -> Result<Self, EndpointError> {
        let report_violation = Arc::new(report_violation);
        let socket = RawSocket::new(Protocol::Rep0)?.socket;
        socket.set_opt::<RecvMaxSize>(MAX_MESSAGE_BYTES)?;
        socket.set_opt::<SendTimeout>(Some(DEADLINE))?;
        let pipes = Mutex::new(HashSet::new());
        let report_on_bus = Arc::clone(&report_violation);
        let report_on_session = Arc::clone(&report_violation);
        socket.pipe_notify(move |pipe, event| match event {
            PipeEvent::AddPre if lock(&pipes).len() >= MAX_CONNECTIONS => {
                report_on_bus(ProtocolViolation::TooMany(
                    MAX_CONNECTIONS,
                    "connections to the bus",
                ));
                pipe.close();
            }
            PipeEvent::AddPre => drop(lock(&pipes).insert(pipe)),
            PipeEvent::RemovePost => drop(lock(&pipes).remove(&pipe)),
            _ => {}
        })?;
        socket.listen(&sockets::url(path))?;
        let listener = bind(&sockets::session(path))?;
        std::thread::Builder::new().name("session".into()).spawn(move || {
            let turn_away = |_: &Channel| {
                report_on_session(ProtocolViolation::TooMany(MAX_INSTANCES, "instances"))
            };
            service::accept(&listener, MAX_INSTANCES, turn_away, serve_peer);
        })?;
        Ok(Self { socket, report_violation })
    }

    /// Waits for a well-formed request. A malformed or oversized one ends its connection only.
    pub fn receive(&self) -> Result<(request::Body, Responder), EndpointError> {
        loop {
            let message = self.socket.recv()?;
            let request = read_request(message.as_slice());
            let mut responder = Responder { socket: self.socket.clone(), message };
            match request.inspect_err(|violation| (self.report_violation)(*violation)) {
                Ok(body) => return Ok((body, responder)),
                Err(ProtocolViolation::Malformed) => {
                    if let Some(pipe) = responder.message.pipe() {
                        pipe.close();
                    }
                }
                Err(violation) => responder.send(reply::Body::Refused(violation.to_string())),
            }
        }
    }
}

impl Responder {
    pub fn send(mut self, body: reply::Body) {
        self.message.clear();
        self.message.push_back(&Reply { body: Some(body) }.encode_to_vec());
        if let Err((_, error)) = self.socket.send(self.message) {
            // The checkpoint denies when its deadline passes.
            tracing::warn!(%error, "a reply was not sent");
        }
    }
}
