//! One HTTP request to a server and its reply, both of which the gateway shows to the broker.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use bulkhead_checkpoint::proto::mcp_passage::{self, Forward};
use bulkhead_checkpoint::proto::{McpExchange, McpPassage, McpReply};
use bulkhead_checkpoint::{Channel, ChannelError, DEADLINE};

use crate::events::EventFilter;
use crate::frame::Rejection;
use crate::rpc::{HEADER_MISMATCH, INVALID_REQUEST};
use crate::session::{Client, ClientAction, Delivery, Refusal, Session, Transport};
use crate::{Server, Servers, limits, lock};

const BAD_REQUEST: u32 = 400;
const FORBIDDEN: u32 = 403;

/// A server and an `Mcp-Session-Id`. All requests without one share a session.
type Key = (String, Vec<u8>);

pub struct Sessions {
    servers: Servers,
    known: Mutex<HashMap<Key, Arc<Session>>>,
    /// Numbers the requests that have no session.
    exchanges: AtomicU64,
}

impl Sessions {
    pub fn new(servers: Servers) -> Self {
        Self { servers, known: Mutex::default(), exchanges: AtomicU64::new(1) }
    }

    /// Decides one request, tells the gateway to forward or refuse it, and then relays the reply.
    pub fn serve(&self, gateway: Channel) -> Result<(), ChannelError> {
        gateway.set_receive_timeout(Some(DEADLINE))?;
        let exchange: McpExchange = gateway.receive()?;
        gateway.set_receive_timeout(None)?;
        let id = header_values(&exchange, "mcp-session-id").next().unwrap_or_default();
        let server = self.servers.get(&exchange.server).ok_or(ChannelError::Closed)?;
        let session = self.session(server, id);
        let client = Client {
            caller: exchange.caller.clone(),
            traceparent: exchange.traceparent.clone(),
            // With no session, each request may be another client's.
            number: if id.is_empty() { self.exchanges.fetch_add(1, Ordering::Relaxed) } else { 0 },
        };
        let checked = body(&exchange).and_then(|body| {
            server.parameter_headers.check(&exchange.headers, body)?;
            Ok(body)
        });
        let action = match checked {
            Ok([]) => ClientAction::Forward("".into(), None),
            Ok(frame) => session.admit(&client, frame),
            Err(rejection) => session.reject(&client, rejection),
        };
        let answer = |passage| gateway.send(&McpPassage { passage: Some(passage) });
        let is_wanted = || answer(mcp_passage::Passage::Waiting(true)).is_ok();
        let action = match action {
            ClientAction::Hold(frame) => session.wait_for(&client, *frame, is_wanted),
            other => other,
        };
        let (frame, call) = match action {
            ClientAction::Forward(frame, call) => (frame, call),
            ClientAction::Hold(_) => return Err(ChannelError::Closed),
            ClientAction::Refuse(Refusal { code, message, frame, .. }) => {
                let refusal = mcp_passage::Refusal {
                    status: if code == HEADER_MISMATCH { BAD_REQUEST } else { FORBIDDEN },
                    body: frame.into(),
                    sentence: message,
                };
                return answer(mcp_passage::Passage::Refusal(refusal));
            }
        };
        let body =
            (Some(frame.as_bytes()) != exchange.body.as_deref()).then(|| frame.into_owned().into());
        let reply = answer(mcp_passage::Passage::Forward(Forward { body }))
            .and_then(|()| gateway.receive::<McpReply>());
        drop(exchange);
        let stream = UnixStream::from(gateway);
        let mut is_answered = false;
        let relayed = reply.and_then(|reply| {
            Ok(relay(&stream, &reply.media_type, |message| {
                let delivery = session.deliver(&client, message);
                // Its id may be in use again by the time that the stream ends.
                is_answered |= call.as_ref().is_some_and(|id| !session.is_open(&client, id));
                delivery
            })?)
        });
        if !is_answered && let Some(id) = call {
            session.abandon(&client, id);
        }
        relayed
    }

    fn session(&self, server: &Arc<Server>, id: &[u8]) -> Arc<Session> {
        let mut known = lock(&self.known);
        let key = (server.name.clone(), id.into());
        if known.len() >= limits::SESSIONS && !known.contains_key(&key) {
            known.retain(|_, session| Arc::strong_count(session) > 1);
        }
        let new = || Arc::new(Session::new(Arc::clone(server), Transport::Http));
        Arc::clone(known.entry(key).or_insert_with(new))
    }
}

fn header_values<'a>(exchange: &'a McpExchange, name: &'a str) -> impl Iterator<Item = &'a [u8]> {
    exchange
        .headers
        .iter()
        .filter(move |header| header.name == name)
        .map(|header| header.value.as_slice())
}

/// Fails for a body that the server would decode into other text than the broker reads.
fn body(exchange: &McpExchange) -> Result<&[u8], Rejection> {
    let refuse = |reason| Rejection::new(INVALID_REQUEST, reason);
    let limit = limits::FRAME_BYTES >> 20;
    let body = exchange
        .body
        .as_deref()
        .ok_or_else(|| refuse(format!("it is over the limit of {limit} MiB, or does not end")))?;
    let is_coded = header_values(exchange, "content-encoding")
        .any(|coding| !coding.eq_ignore_ascii_case(b"identity"));
    let is_plain_json = |media: &[u8]| {
        let media =
            String::from_utf8_lossy(media).to_ascii_lowercase().replace([' ', '\t', '"'], "");
        let mut parts = media.split(';');
        // A form's parser would find fields of its own in a JSON string.
        let has_fields = |kind: &str| {
            kind.starts_with("multipart/") || kind.contains("form") && body.contains(&b'&')
        };
        !parts.next().is_some_and(has_fields)
            && parts.all(|part| {
                !part.contains("charset") || matches!(part, "charset=utf-8" | "charset=utf8")
            })
    };
    if !body.is_empty() && (is_coded || !header_values(exchange, "content-type").all(is_plain_json))
    {
        return Err(refuse("it is not sent as plain JSON in UTF-8".into()));
    }
    Ok(body)
}

/// Reads the server's reply from the gateway, and writes back what the client is to get.
fn relay(
    mut gateway: &UnixStream,
    media_type: &str,
    mut deliver: impl FnMut(&[u8]) -> Delivery,
) -> io::Result<()> {
    if media_type == "text/event-stream" {
        let mut events = EventFilter::default();
        let mut chunk = vec![0; 64 << 10];
        while let length @ 1.. = gateway.read(&mut chunk)? {
            gateway
                .write_all(&events.read(chunk.get(..length).unwrap_or_default(), &mut deliver)?)?;
        }
        return gateway.write_all(&events.rest());
    }
    if !media_type.ends_with("json") {
        return io::copy(&mut { gateway }, &mut gateway).map(drop);
    }
    let mut message = Vec::new();
    if gateway.take(limits::MESSAGE_BYTES as u64 + 1).read_to_end(&mut message)?
        > limits::MESSAGE_BYTES
    {
        return Err(io::Error::other("a reply is too large"));
    }
    match deliver(&message) {
        Delivery::Unchanged => gateway.write_all(&message),
        Delivery::Rewritten(message) => gateway.write_all(message.as_bytes()),
        Delivery::Nothing => Ok(()),
    }
}
