//! `grpc.health.v1.Health`. The decider serves unless history or the log cannot be written.

use std::time::Duration;

use http::{Request, Response};
use tonic::Status;
use tonic::body::Body;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

use super::method;
use crate::handler::RoleHandler;

const WATCH_INTERVAL: Duration = Duration::from_millis(250);

/// `own` is the name of the other service on this socket.
pub async fn answer(
    handler: &RoleHandler,
    own: &str,
    name: &str,
    request: Request<Body>,
) -> Option<Response<Body>> {
    let is_known = async |requests| {
        let HealthCheckRequest { service } = method::read(requests).await?;
        Ok::<_, Status>(service.is_empty() || service == own)
    };
    let check = async |requests| {
        if is_known(requests).await? {
            Ok(method::reply(&response(status(handler))))
        } else {
            Err(Status::not_found("this socket has no such service"))
        }
    };
    let watch = async |requests| {
        let handler = is_known(requests).await?.then(|| handler.clone());
        Ok(method::stream(|outbox| async move {
            let mut told = None;
            loop {
                let now = handler.as_ref().map_or(ServingStatus::ServiceUnknown, status);
                if told.replace(now) != Some(now) {
                    method::send(&outbox, &response(now)).await;
                }
                tokio::time::sleep(WATCH_INTERVAL).await;
            }
        }))
    };
    match name {
        "Check" => Some(method::serve(request, check).await),
        "Watch" => Some(method::serve(request, watch).await),
        _ => None,
    }
}

fn status(handler: &RoleHandler) -> ServingStatus {
    match handler.decider().history().health().and_then(|()| handler.log.health()) {
        Ok(()) => ServingStatus::Serving,
        Err(_) => ServingStatus::NotServing,
    }
}

fn response(status: ServingStatus) -> HealthCheckResponse {
    HealthCheckResponse { status: status.into() }
}
