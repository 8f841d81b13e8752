//! Serves the `Decider` service to one role.

use std::sync::Arc;

use bulkhead_bus::proto::{Reply, Role, reply};
use bulkhead_bus::{
    Channel, ChannelError, MAX_INSTANCES, MAX_MESSAGE_BYTES, ProtocolViolation, read_request,
};
use bytes::Bytes;
use prost::Message;
use tokio::sync::{Semaphore, oneshot};
use tonic::{Code, Request, Response, Status, Streaming};

use super::bridge;
use super::replies::Replies;
use super::unread::TOO_MUCH_UNREAD;
use crate::audit::ViolationKind;
use crate::handler::{MAX_GATEWAYS, RoleHandler};

include!(concat!(env!("OUT_DIR"), "/Decider/bulkhead.v1.rs"));

type Requests = Request<Streaming<Bytes>>;

pub struct Checkpoint {
    handler: RoleHandler,
    instances: Arc<Semaphore>,
    gateways: Arc<Semaphore>,
}

#[tonic::async_trait]
impl decider_server::Decider for Checkpoint {
    type AttendStream = Replies<Bytes>;
    type ExportStream = Replies<Bytes>;

    /// The contract's `Call` is unary. `build.rs` says why it takes a stream here.
    async fn call(&self, request: Requests) -> Result<Response<Bytes>, Status> {
        let (_, extensions, mut messages) = request.into_parts();
        let message = match messages.message().await {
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
            // These hold the call's stream slot and its share of the memory for unread calls, so a
            // client cannot queue more work by cancelling calls.
            let _limits = (extensions, messages);
            match message.and_then(|message| read_request(&message)) {
                Ok(body) => handler.decider().serve(handler.role, body, respond),
                Err(violation) => {
                    handler.log_violation(violation);
                    respond(reply::Body::Refused(violation.to_string()));
                }
            }
        });
        let body = reply.await.map_err(|_| Status::unavailable("the box has stopped"))?;
        Ok(Response::new(Reply { body: Some(body) }.encode_to_vec().into()))
    }

    async fn attend(&self, request: Requests) -> Result<Response<Replies<Bytes>>, Status> {
        let excess = ProtocolViolation::TooMany(MAX_INSTANCES, "instances");
        self.serve_as_channel(request, &self.instances, excess, RoleHandler::serve_session)
    }

    async fn export(&self, request: Requests) -> Result<Response<Replies<Bytes>>, Status> {
        if self.handler.role != Role::Egress {
            let reason = "only the egress checkpoint may exchange telemetry";
            self.handler.log.violation(self.handler.role, ViolationKind::Role, reason);
            return Err(Status::permission_denied(reason));
        }
        let excess = ProtocolViolation::TooMany(MAX_GATEWAYS, "telemetry links");
        self.serve_as_channel(request, &self.gateways, excess, RoleHandler::exchange_telemetry)
    }
}

impl Checkpoint {
    pub fn server(handler: RoleHandler) -> decider_server::DeciderServer<Self> {
        let instances = Semaphore::new(MAX_INSTANCES).into();
        let gateways = Semaphore::new(MAX_GATEWAYS).into();
        decider_server::DeciderServer::new(Self { handler, instances, gateways })
            .max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    /// Holds one of `slots` until `serve` returns. If none is free, the call is refused as `excess`.
    fn serve_as_channel(
        &self,
        request: Requests,
        slots: &Arc<Semaphore>,
        excess: ProtocolViolation,
        serve: fn(&RoleHandler, Channel) -> Result<(), ChannelError>,
    ) -> Result<Response<Replies<Bytes>>, Status> {
        let Ok(slot) = Arc::clone(slots).try_acquire_owned() else {
            self.handler.log_violation(excess);
            return Err(Status::resource_exhausted(excess.to_string()));
        };
        let handler = self.handler.clone();
        let opened = bridge::open(request.into_inner(), move |channel| {
            let _slot = slot;
            serve(&handler, channel)
        });
        opened.map_err(|error| Status::unavailable(error.to_string()))
    }
}
