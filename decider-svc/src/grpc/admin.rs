//! Serves the read-only `Admin` service to the operator.

use std::sync::Arc;
use std::time::Instant;

use bulkhead_audit_log::Decision;
use bulkhead_checkpoint::VERSION;
use bulkhead_checkpoint::proto::{
    DeciderSetup, DeciderStatus, Score, StatusRequest, WatchRequest, Watched, watched,
};
use http::{Request, Response};
use tokio::sync::Semaphore;
use tonic::Status;
use tonic::body::Body;

use super::method::{self, Outbox, Replies, Requests};
use super::server::Place;
use crate::audit::{News, Watcher};
use crate::handler::RoleHandler;

const MAX_WATCHERS: usize = 16;

pub struct Admin {
    pub handler: RoleHandler,
    /// The part of the status that never changes.
    identity: DeciderStatus,
    started: Instant,
    watchers: Arc<Semaphore>,
}

impl Admin {
    pub fn new(setup: &DeciderSetup, handler: RoleHandler, started: Instant) -> Self {
        let identity = DeciderStatus {
            box_id: setup.box_id.clone(),
            run_id: setup.run_id.clone(),
            version: VERSION,
            policy_name: crate::service::policy_name(setup).into(),
            ..DeciderStatus::default()
        };
        Self { handler, identity, started, watchers: Semaphore::new(MAX_WATCHERS).into() }
    }

    pub async fn answer(
        &self,
        name: &str,
        request: Request<Body>,
        place: Place,
    ) -> Option<Response<Body>> {
        match name {
            "Status" => Some(method::serve(request, |requests| self.status(requests, place)).await),
            "Watch" => Some(method::serve(request, |requests| self.watch(requests)).await),
            _ => None,
        }
    }

    async fn status(&self, requests: Requests, place: Place) -> Result<Replies, Status> {
        let StatusRequest {} = method::read(requests).await?;
        let handler = self.handler.clone();
        let identity = self.identity.clone();
        let started = self.started;
        // This blocks until each role's current request has ended.
        let status = tokio::task::spawn_blocking(move || {
            let _until_it_is_known = place;
            let decider = handler.decider();
            DeciderStatus {
                policy_digest: decider.policy_digest(),
                checkpoints: decider.checkpoints(),
                uptime_ms: started.elapsed().as_millis() as u64,
                history_failure: decider.history().health().err(),
                log_failure: handler.log.health().err(),
                ..identity
            }
        });
        Ok(method::reply(&status.await.map_err(|error| Status::internal(error.to_string()))?))
    }

    async fn watch(&self, requests: Requests) -> Result<Replies, Status> {
        let WatchRequest {} = method::read(requests).await?;
        let place = Arc::clone(&self.watchers).try_acquire_owned().map_err(|_| {
            Status::resource_exhausted(format!("a box may have {MAX_WATCHERS} watchers at once"))
        })?;
        let watcher = self.handler.log.watch();
        Ok(method::stream(|outbox| async move {
            let _until_it_has_gone = place;
            follow(&watcher, &outbox).await
        }))
    }
}

async fn follow(watcher: &Watcher, outbox: &Outbox) -> Option<()> {
    let send = async |body| method::send(outbox, &Watched { body: Some(body) }).await;
    loop {
        match watcher.next().await {
            News::Missed(count) => send(watched::Body::Missed(count)).await?,
            News::Lines(lines) => {
                for line in lines.split_inclusive(|byte| *byte == b'\n') {
                    for decision in bulkhead_audit_log::decisions_in(line) {
                        send(watched::Body::Decision(message(decision))).await?;
                    }
                }
            }
        }
    }
}

fn message(decision: Decision) -> watched::Decision {
    // Every field is named, so that one which the log gains cannot be forgotten here.
    let Decision {
        time,
        verdict,
        action,
        resource,
        rule,
        caller,
        cause,
        run_id,
        operation,
        method,
        args,
        subcommand,
        cwd,
        description,
        reason,
        findings,
        scores,
        score_failures,
    } = decision;
    let scores = scores.into_iter().map(|(name, value)| Score {
        name,
        value: Some(value),
        failure: String::new(),
    });
    let failures =
        score_failures.into_iter().map(|(name, failure)| Score { name, value: None, failure });
    watched::Decision {
        time: humantime::format_rfc3339_millis(time).to_string(),
        verdict: verdict.to_string(),
        action,
        resource,
        rule,
        caller,
        cause,
        run_id,
        operation,
        method,
        args,
        subcommand,
        cwd,
        description,
        reason,
        findings,
        scores: scores.chain(failures).collect(),
    }
}
