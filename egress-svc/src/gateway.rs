//! What all connections share, and the loop that accepts them.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_bus::proto::{EgressSetup, notice};
use bulkhead_bus::{Client, Notices};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use crate::certificates::Authority;
use crate::connections::{self, Connections};
use crate::credential::Credentials;
use crate::decider::Decider;
use crate::dial::Dialer;
use crate::fields::Field;
use crate::limits::{self, Limits};
use crate::pool::Pool;
use crate::upstream::Trust;
use crate::{BoxError, session};

/// The wait after a failed accept, which is likely to fail again until a descriptor is closed.
pub const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);

pub struct Gateway {
    pub authority: Authority,
    pub credentials: Credentials,
    pub connections: Arc<Connections>,
    bus: Arc<Client>,
    decider_pool: Pool,
    pub dialer: Dialer,
    pub fields: Vec<Field>,
    pub trust: Trust,
    pub limits: Limits,
    /// One permit for each byte of request bodies that may be held.
    pub held_bytes: Arc<Semaphore>,
    notices: Arc<Notices>,
    notice_pool: Pool,
}

impl Gateway {
    /// Does no I/O: a box's start waits for it.
    pub fn new(
        setup: EgressSetup,
        bus: Client,
        notices: Arc<Notices>,
        connections: Arc<Connections>,
        limits: Limits,
    ) -> Result<Arc<Self>, BoxError> {
        Ok(Arc::new(Self {
            authority: Authority::new(&setup.ca_certificate_pem, &setup.ca_key_pem)
                .map_err(|error| format!("the box's certificate authority is unusable: {error}"))?,
            credentials: Credentials::new(setup.routes)?,
            dialer: Dialer::new(&setup.hosts)?,
            fields: setup.fields.into_iter().map(Field::new).collect::<Result<_, _>>()?,
            connections,
            bus: Arc::new(bus),
            decider_pool: Pool::new(limits::DECIDER_THREADS),
            trust: Trust::new(&setup.extra_roots_pem)?,
            limits,
            held_bytes: Arc::new(Semaphore::new(limits::ALL_HELD_BYTES)),
            notices,
            notice_pool: Pool::new(limits::NOTICE_THREADS),
        }))
    }

    /// For one request, whose head may name the caller's trace.
    pub fn decider(
        &self,
        client: &Arc<connections::Client>,
        head: Option<&http::HeaderMap>,
    ) -> Decider {
        let traceparent = head.and_then(|head| head.get("traceparent")?.to_str().ok());
        Decider {
            bus: Arc::clone(&self.bus),
            pool: self.decider_pool.clone(),
            client: Arc::clone(client),
            traceparent: traceparent.unwrap_or_default().into(),
        }
    }

    pub async fn accept(self: Arc<Self>, listener: TcpListener) {
        let places = Arc::new(Semaphore::new(self.limits.connections));
        loop {
            match listener.accept().await {
                Ok((stream, address)) => match Arc::clone(&places).try_acquire_owned() {
                    Ok(place) => session::start(Arc::clone(&self), stream, address.port(), place),
                    Err(_) => self.turn_away(stream),
                },
                Err(error) => {
                    tracing::warn!(%error, "a connection was not accepted");
                    tokio::time::sleep(ACCEPT_BACKOFF).await;
                }
            }
        }
    }

    /// Has the sentence printed by the command that connected from `client_port`.
    pub async fn tell(&self, client_port: u16, sentence: String) {
        let notices = Arc::clone(&self.notices);
        let subject = notice::Subject::ClientPort(client_port.into());
        if let Err(error) = self.notice_pool.run(move || notices.tell(subject, &sentence)).await {
            tracing::warn!(%error, "a refusal was not passed on to its command");
        }
    }

    /// Answers without waiting for anything, so a surplus connection holds no resource.
    fn turn_away(&self, stream: TcpStream) {
        let limit = self.limits.connections;
        let body = format!("the gateway is at its limit of {limit} connections; close some");
        let reply = format!(
            "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );
        if let Err(error) = stream.into_std().and_then(|mut std| std.write_all(reply.as_bytes())) {
            tracing::debug!(%error, "a surplus connection was not answered");
        }
    }
}
