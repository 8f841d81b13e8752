//! Serves the read-only `Admin` service to the operator.

use std::sync::Arc;
use std::time::Instant;

use bulkhead_audit_log::Decision;
use bulkhead_bus::proto::{
    DeciderSetup, DeciderStatus, Score, StatusRequest, WatchRequest, Watched, watched,
};
use bulkhead_bus::{MAX_MESSAGE_BYTES, VERSION};
use tokio::sync::Semaphore;
use tonic::{Request, Response, Status};

use super::replies::{self, Outbox, Replies};
use crate::audit::{FeedItem, Watcher};
use crate::handler::RoleHandler;
use crate::setup::policy_name;

include!(concat!(env!("OUT_DIR"), "/Admin/bulkhead.v1.rs"));

const MAX_WATCHERS: usize = 16;

pub struct Admin {
    handler: RoleHandler,
    /// The part of the status that never changes.
    identity: DeciderStatus,
    started: Instant,
    watchers: Arc<Semaphore>,
}

impl Admin {
    pub fn server(setup: &DeciderSetup, handler: RoleHandler) -> admin_server::AdminServer<Self> {
        let identity = DeciderStatus {
            box_id: setup.box_id.clone(),
            run_id: setup.run_id.clone(),
            version: VERSION,
            policy_name: policy_name(setup).into(),
            ..DeciderStatus::default()
        };
        let watchers = Semaphore::new(MAX_WATCHERS).into();
        admin_server::AdminServer::new(Self {
            handler,
            identity,
            started: Instant::now(),
            watchers,
        })
        .max_decoding_message_size(MAX_MESSAGE_BYTES)
    }
}

#[tonic::async_trait]
impl admin_server::Admin for Admin {
    type WatchStream = Replies<Watched>;

    async fn status(
        &self,
        call: Request<StatusRequest>,
    ) -> Result<Response<DeciderStatus>, Status> {
        let handler = self.handler.clone();
        let identity = self.identity.clone();
        let started = self.started;
        // This blocks until each role's current request has ended.
        let status = tokio::task::spawn_blocking(move || {
            let _holds_the_stream_slot = call;
            let decider = handler.decider();
            DeciderStatus {
                policy_digest: decider.policy_digest(),
                checkpoints: decider.checkpoints(),
                uptime_ms: started.elapsed().as_millis() as u64,
                history_failure: decider.history().health().err().map(|error| error.to_string()),
                log_failure: handler.log.health().err().map(|error| error.to_string()),
                ..identity
            }
        });
        status.await.map(Response::new).map_err(|error| Status::unavailable(error.to_string()))
    }

    async fn watch(&self, _: Request<WatchRequest>) -> Result<Response<Replies<Watched>>, Status> {
        let slot = Arc::clone(&self.watchers).try_acquire_owned().map_err(|_| {
            Status::resource_exhausted(format!("a box may have {MAX_WATCHERS} watchers at once"))
        })?;
        let watcher = self.handler.log.watch();
        Ok(replies::spawn(|outbox| async move {
            let _slot = slot;
            send_decisions(&watcher, &outbox).await
        }))
    }
}

/// Returns once the client has gone.
async fn send_decisions(watcher: &Watcher, outbox: &Outbox<Watched>) -> Option<()> {
    let send = async |body| outbox.send(Ok(Watched { body: Some(body) })).await.ok();
    loop {
        match watcher.next().await {
            FeedItem::Missed(count) => send(watched::Body::Missed(count)).await?,
            FeedItem::Lines(lines) => {
                for line in lines.split_inclusive(|byte| *byte == b'\n') {
                    for decision in bulkhead_audit_log::decisions_in(line) {
                        send(watched::Body::Decision(to_message(decision))).await?;
                    }
                }
            }
        }
    }
}

fn to_message(decision: Decision) -> watched::Decision {
    let score = |(name, value)| Score { name, value: Some(value), failure: String::new() };
    let failure = |(name, failure)| Score { name, value: None, failure };
    let scores = decision.scores.into_iter().map(score);
    let failures = decision.score_failures.into_iter().map(failure);
    let (moved_from, moved_to) = decision.rename.map(|it| (it.moved_from, it.moved_to)).unzip();
    watched::Decision {
        time: humantime::format_rfc3339_millis(decision.time).to_string(),
        verdict: decision.verdict.to_string(),
        action: decision.action,
        resource: decision.resource,
        rule: decision.rule,
        caller: decision.caller,
        cause: decision.cause,
        run_id: decision.run_id,
        operation: decision.operation,
        moved_from,
        moved_to,
        method: decision.method,
        args: decision.args,
        subcommand: decision.subcommand,
        cwd: decision.cwd,
        description: decision.description,
        reason: decision.reason,
        findings: decision.findings,
        scores: scores.chain(failures).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A field that the log gains stops this from compiling, so it cannot be forgotten.
    #[test]
    fn a_watcher_gets_every_field_of_a_decision() {
        let decision = Decision {
            time: std::time::UNIX_EPOCH,
            verdict: bulkhead_audit_log::Verdict::Deny,
            action: "#".into(),
            resource: "#".into(),
            rule: "#".into(),
            caller: "#".into(),
            cause: "#".into(),
            run_id: "#".into(),
            operation: Some("#".into()),
            rename: Some(bulkhead_audit_log::Rename {
                moved_from: "#".into(),
                moved_to: "#".into(),
            }),
            method: Some("#".into()),
            args: vec!["#".into()],
            subcommand: Some("#".into()),
            cwd: Some("#".into()),
            description: Some("#".into()),
            reason: Some("#".into()),
            findings: vec!["#".into()],
            scores: [("#".into(), 7)].into(),
            score_failures: [("#".into(), "#".into())].into(),
        };
        let logged = format!("{decision:?}").matches('#').count();
        assert_eq!(format!("{:?}", to_message(decision)).matches('#').count(), logged);
    }
}
