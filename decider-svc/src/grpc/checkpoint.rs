//! `service Decider`, for one role.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use bulkhead_checkpoint::proto::{Reply, Role, reply};
use bulkhead_checkpoint::{Channel, ChannelError, MAX_INSTANCES, ProtocolViolation, read_request};
use bytes::Bytes;
use http::{Request, Response};
use hyper::body::Frame;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tonic::body::Body;
use tonic::{Code, Status};

use super::bridge;
use super::method::{self, Replies, Requests};
use super::server::Place;
use crate::door::{Door, MAX_GATEWAYS};
use crate::lock;
use crate::telemetry::Offence;

/// For the calls that are arriving, or waiting for their turn.
const MAX_UNREAD_BYTES: usize = 64 << 20;
const TOO_MUCH_UNREAD: ProtocolViolation =
    ProtocolViolation::TooMany(MAX_UNREAD_BYTES, "bytes of gRPC calls");

pub struct Checkpoint {
    pub door: Door,
    unread: Arc<Semaphore>,
    instances: Arc<Semaphore>,
    gateways: Arc<Semaphore>,
}

/// What one call has taken of [`MAX_UNREAD_BYTES`].
type Charge = Arc<Mutex<Option<OwnedSemaphorePermit>>>;

struct Metered {
    body: Body,
    unread: Arc<Semaphore>,
    charge: Charge,
}

impl Checkpoint {
    pub fn new(door: Door) -> Self {
        Self {
            door,
            unread: Semaphore::new(MAX_UNREAD_BYTES).into(),
            instances: Semaphore::new(MAX_INSTANCES).into(),
            gateways: Semaphore::new(MAX_GATEWAYS).into(),
        }
    }

    pub async fn answer(
        &self,
        name: &str,
        request: Request<Body>,
        place: Place,
    ) -> Option<Response<Body>> {
        Some(match name {
            "Call" => {
                let (unread, charge) = (Arc::clone(&self.unread), Charge::default());
                let request =
                    request.map(|body| Body::new(Metered { body, unread, charge: charge.clone() }));
                let call = async |requests| {
                    let body = Some(self.call(requests, (place, charge)).await?);
                    Ok(method::reply(&Reply { body }))
                };
                method::serve(request, call).await
            }
            "Attend" => {
                let excess = ProtocolViolation::TooMany(MAX_INSTANCES, "instances");
                let attend =
                    async |requests| self.link(requests, &self.instances, excess, Door::attend);
                method::serve(request, attend).await
            }
            "Export" if self.door.role == Role::Egress => {
                let excess = ProtocolViolation::TooMany(MAX_GATEWAYS, "telemetry links");
                let export = async |requests| {
                    self.link(requests, &self.gateways, excess, Door::exchange_telemetry)
                };
                method::serve(request, export).await
            }
            "Export" => {
                let reason = "only the egress checkpoint may exchange telemetry";
                self.door.log.refusal(self.door.role, Offence::Role, reason);
                Status::permission_denied(reason).into_http()
            }
            _ => return None,
        })
    }

    async fn call(
        &self,
        mut requests: Requests,
        held: (Place, Charge),
    ) -> Result<reply::Body, Status> {
        let message = match requests.message().await {
            Ok(message) => message.ok_or(ProtocolViolation::Malformed),
            Err(status) if status.code() == Code::OutOfRange => Err(ProtocolViolation::TooLarge),
            Err(status) if status.code() == Code::ResourceExhausted => Err(TOO_MUCH_UNREAD),
            Err(status) if status.code() == Code::Aborted => return Err(status),
            Err(_) => Err(ProtocolViolation::Malformed),
        };
        let (door, (respond, reply)) = (self.door.clone(), oneshot::channel());
        let respond = move |body| drop(respond.send(body));
        tokio::task::spawn_blocking(move || {
            let _until_its_turn_is_over = held;
            match message.and_then(|message| read_request(&message)) {
                Ok(body) => door.decider().serve(door.role, body, respond),
                Err(breach) => {
                    door.note(breach);
                    respond(reply::Body::Refused(breach.to_string()));
                }
            }
        });
        reply.await.map_err(|_| Status::unavailable("the box has stopped"))
    }

    fn link(
        &self,
        requests: Requests,
        places: &Arc<Semaphore>,
        excess: ProtocolViolation,
        serve: fn(&Door, Channel) -> Result<(), ChannelError>,
    ) -> Result<Replies, Status> {
        let Ok(place) = Arc::clone(places).try_acquire_owned() else {
            self.door.note(excess);
            return Err(Status::resource_exhausted(excess.to_string()));
        };
        let door = self.door.clone();
        let opened = bridge::open(requests, move |link| {
            let _until_it_has_gone = place;
            serve(&door, link)
        });
        opened.map_err(|error| Status::unavailable(error.to_string()))
    }
}

impl hyper::body::Body for Metered {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        Poll::Ready(frame.map(|frame| {
            // tonic would pass `cancelled` off as a call without a message, which is a breach.
            let frame = frame.map_err(|error| Status::aborted(error.to_string()))?;
            // HTTP/2 keeps a frame under 16 MiB.
            let bytes = frame.data_ref().map_or(0, Bytes::len) as u32;
            let more = Arc::clone(&self.unread).try_acquire_many_owned(bytes);
            let more = more.map_err(|_| Status::resource_exhausted(TOO_MUCH_UNREAD.to_string()))?;
            match &mut *lock(&self.charge) {
                Some(charge) => charge.merge(more),
                none => *none = Some(more),
            }
            Ok(frame)
        }))
    }
}
