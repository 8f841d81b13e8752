//! The decider's side of the bus: one listening socket for one role.

use bulkhead_wire::proto::{Reply, Request, reply, request};
use nng::options::{Options, RecvMaxSize, SendTimeout};
use nng::{Protocol, RawSocket, Socket};
use prost::Message;

use crate::{BusError, DEADLINE, MAX_MESSAGE_BYTES, VERSION};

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

impl Endpoint {
    pub fn listen(path: &str) -> Result<Self, BusError> {
        let socket = RawSocket::new(Protocol::Rep0)?.socket;
        socket.set_opt::<RecvMaxSize>(MAX_MESSAGE_BYTES)?;
        socket.set_opt::<SendTimeout>(Some(DEADLINE))?;
        socket.listen(&crate::url(path))?;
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
