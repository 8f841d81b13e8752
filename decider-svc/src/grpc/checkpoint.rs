//! Serves the `Decider` service to one role.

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
use crate::audit::ViolationKind;
use crate::handler::{MAX_GATEWAYS, RoleHandler};
use crate::lock;

/// The memory for calls that are arriving, or waiting to be served.
const MAX_UNREAD_BYTES: usize = 64 << 20;
const TOO_MUCH_UNREAD: ProtocolViolation =
    ProtocolViolation::TooMany(MAX_UNREAD_BYTES, "bytes of gRPC calls");

pub struct Checkpoint {
    pub handler: RoleHandler,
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
    pub fn new(handler: RoleHandler) -> Self {
        Self {
            handler,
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
                let unread = Arc::clone(&self.unread);
                let charge = Charge::default();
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
                let attend = async |requests| {
                    self.channel(requests, &self.instances, excess, RoleHandler::attend)
                };
                method::serve(request, attend).await
            }
            "Export" if self.handler.role == Role::Egress => {
                let excess = ProtocolViolation::TooMany(MAX_GATEWAYS, "telemetry links");
                let export = async |requests| {
                    self.channel(requests, &self.gateways, excess, RoleHandler::exchange_telemetry)
                };
                method::serve(request, export).await
            }
            "Export" => {
                let reason = "only the egress checkpoint may exchange telemetry";
                self.handler.log.refusal(self.handler.role, ViolationKind::Role, reason);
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
        let handler = self.handler.clone();
        let (respond, reply) = oneshot::channel();
        let respond = move |body| drop(respond.send(body));
        tokio::task::spawn_blocking(move || {
            let _until_its_turn_is_over = held;
            match message.and_then(|message| read_request(&message)) {
                Ok(body) => handler.decider().serve(handler.role, body, respond),
                Err(breach) => {
                    handler.note(breach);
                    respond(reply::Body::Refused(breach.to_string()));
                }
            }
        });
        reply.await.map_err(|_| Status::unavailable("the box has stopped"))
    }

    fn channel(
        &self,
        requests: Requests,
        places: &Arc<Semaphore>,
        excess: ProtocolViolation,
        serve: fn(&RoleHandler, Channel) -> Result<(), ChannelError>,
    ) -> Result<Replies, Status> {
        let Ok(place) = Arc::clone(places).try_acquire_owned() else {
            self.handler.note(excess);
            return Err(Status::resource_exhausted(excess.to_string()));
        };
        let handler = self.handler.clone();
        let opened = bridge::open(requests, move |channel| {
            let _until_it_has_gone = place;
            serve(&handler, channel)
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
            // tonic would report `cancelled` as a call without a message, which counts as a
            // protocol violation.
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
