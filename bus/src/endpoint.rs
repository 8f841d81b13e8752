//! The decider's side of the bus: one listening socket for one role.

use std::os::unix::net::UnixListener;
use std::path::Path;

use bulkhead_wire::proto::{
    FromCheckpoint, Reply, Request, ToCheckpoint, from_checkpoint, reply, request, to_checkpoint,
};
use bulkhead_wire::{Link, LinkError};
use nng::options::{Options, RecvMaxSize, SendTimeout};
use nng::{Protocol, RawSocket, Socket};
use prost::Message;

use crate::{BusError, DEADLINE, MAX_MESSAGE_BYTES, VERSION, presence, service};

/// Instances of one role at once, such as a broker for each of a desktop client's servers.
const MAX_INSTANCES: usize = 256;

/// A raw REP socket, so that replies can be sent late, out of order and from any thread.
pub struct Endpoint {
    socket: Socket,
}

/// The way back to the sender of one request.
pub struct Responder {
    socket: Socket,
    /// The request's own message, whose header routes the reply.
    message: nng::Message,
}

/// A checkpoint that has presented itself, and waits to be welcomed or refused.
pub struct Attendant {
    pub hello: from_checkpoint::Hello,
    pub link: Link,
}

/// Listens in place of the socket that a dead process has left.
pub fn bind(path: &Path) -> std::io::Result<UnixListener> {
    // Whatever keeps it from being removed also fails the next step.
    let _ = std::fs::remove_file(path);
    UnixListener::bind(path)
}

impl Attendant {
    pub fn greet(link: Link) -> Result<Self, LinkError> {
        link.set_receive_timeout(Some(DEADLINE))?;
        let Some(from_checkpoint::Body::Hello(hello)) = link.receive::<FromCheckpoint>()?.body
        else {
            return Err(LinkError::Closed);
        };
        link.set_receive_timeout(None)?;
        Ok(Self { hello, link })
    }

    pub fn send(&self, body: to_checkpoint::Body) -> Result<(), LinkError> {
        self.link.send(&ToCheckpoint { body: Some(body) })
    }

    /// For a decider that keeps nothing of a checkpoint. Returns once that has gone.
    pub fn admit(self) -> Result<(), LinkError> {
        self.send(to_checkpoint::Body::Welcome(true))?;
        loop {
            self.link.receive::<FromCheckpoint>()?;
        }
    }
}

impl Endpoint {
    /// `attend` gets each checkpoint that presents itself, on a thread of its own.
    pub fn listen(
        path: &str,
        attend: impl Fn(Attendant) -> Result<(), LinkError> + Send + Sync + 'static,
    ) -> Result<Self, BusError> {
        let socket = RawSocket::new(Protocol::Rep0)?.socket;
        socket.set_opt::<RecvMaxSize>(MAX_MESSAGE_BYTES)?;
        socket.set_opt::<SendTimeout>(Some(DEADLINE))?;
        socket.listen(&crate::url(path))?;
        let listener = bind(&presence::socket_beside(path))?;
        std::thread::Builder::new().name("presence".into()).spawn(move || {
            service::accept(
                &listener,
                MAX_INSTANCES,
                |_| (),
                move |link| attend(Attendant::greet(link)?),
            );
        })?;
        Ok(Self { socket })
    }

    /// Waits for a well-formed request. A malformed or oversized one ends its connection only.
    pub fn receive(&self) -> Result<(request::Body, Responder), BusError> {
        loop {
            let mut message = self.socket.recv()?;
            match Request::decode(message.as_slice()) {
                Ok(Request { version: VERSION, body: Some(body) }) => {
                    return Ok((body, Responder { socket: self.socket.clone(), message }));
                }
                Ok(Request { version, .. }) if version != VERSION && version != 0 => {
                    tracing::warn!(version, "refusing another contract version");
                    let reason = format!("it speaks contract version {VERSION}, not {version}");
                    Responder { socket: self.socket.clone(), message }
                        .send(reply::Body::Refused(reason));
                }
                _ => {
                    tracing::warn!("closing a connection after a malformed request");
                    if let Some(pipe) = message.pipe() {
                        pipe.close();
                    }
                }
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
