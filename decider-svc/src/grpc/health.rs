//! `grpc.health.v1.Health`. The decider serves unless history or the log cannot be written.
//!
//! `tonic_health::HealthReporter` is not used, since it answers from a stored status that can be
//! out of date, and ends the watch of an unknown service where the protocol keeps it open.

use std::time::Duration;

use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse, health_server};

use super::replies::{self, Replies};
use crate::handler::RoleHandler;

const WATCH_INTERVAL: Duration = Duration::from_millis(250);

pub struct Health {
    pub handler: RoleHandler,
    /// The name of the other service on this socket.
    pub service: &'static str,
}

#[tonic::async_trait]
impl health_server::Health for Health {
    type WatchStream = Replies<HealthCheckResponse>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        if !self.knows(request.get_ref()) {
            return Err(Status::not_found("this socket has no such service"));
        }
        Ok(Response::new(HealthCheckResponse { status: status(&self.handler).into() }))
    }

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let handler = self.knows(request.get_ref()).then(|| self.handler.clone());
        Ok(replies::spawn(|outbox| async move {
            let mut reported = None;
            loop {
                let now = handler.as_ref().map_or(ServingStatus::ServiceUnknown, status);
                if reported.replace(now) != Some(now) {
                    let _ = outbox.send(Ok(HealthCheckResponse { status: now.into() })).await;
                }
                tokio::time::sleep(WATCH_INTERVAL).await;
            }
        }))
    }
}

impl Health {
    fn knows(&self, request: &HealthCheckRequest) -> bool {
        request.service.is_empty() || request.service == self.service
    }
}

fn status(handler: &RoleHandler) -> ServingStatus {
    let can_write = handler.decider().history().health().is_ok() && handler.log.health().is_ok();
    if can_write { ServingStatus::Serving } else { ServingStatus::NotServing }
}
