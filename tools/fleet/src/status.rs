//! `bulkhead fleet status`: lists the stored jobs and, with a queue, its workers and its length.

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use bulkhead_cli_args::FleetStatus;
use bulkhead_proto::text::{printable, printable_json};
use serde::Serialize;

use crate::Result;
use crate::job::{self, Record};
use crate::queue::{Queue, WorkerReport};

#[derive(Serialize)]
pub struct Status {
    jobs: Vec<JobStatus>,
    /// The tasks of all jobs that have no result yet.
    queued: Option<u64>,
    workers: Option<Vec<WorkerReport>>,
}

#[derive(Serialize)]
struct JobStatus {
    state: &'static str,
    #[serde(flatten)]
    record: Record,
}

pub async fn gather(queue: Option<&Queue>) -> Result<Status> {
    let (queued, workers) = match queue {
        Some(queue) => tokio::join!(queue.length(), async { Some(queue.workers().await) }),
        None => (None, None),
    };
    let jobs = job::list()?
        .into_iter()
        .map(|record| JobStatus { state: record.state(), record })
        .collect();
    Ok(Status { jobs, queued, workers })
}

pub async fn show(FleetStatus { nats, json }: &FleetStatus) -> Result<ExitCode> {
    let queue = if nats.url.is_empty() { None } else { Some(Queue::connect(nats).await?) };
    let status = gather(queue.as_ref()).await?;
    let text =
        if *json { printable_json(&serde_json::to_string(&status)?) } else { table(&status) };
    writeln!(std::io::stdout(), "{text}")?;
    Ok(ExitCode::SUCCESS)
}

fn table(Status { jobs, queued, workers }: &Status) -> String {
    let mut lines = vec![format!(
        "{:<14}{:<13}{:>13}{:>8}{:>9}  TASKS",
        "JOB", "STATE", "DONE", "ERRORS", "DENIALS"
    )];
    for JobStatus { state, record: Record { id, tasks, total, done, errors, denied, .. } } in jobs {
        lines.push(format!(
            "{id:<14}{state:<13}{:>13}{errors:>8}{denied:>9}  {tasks}",
            format!("{done}/{total}")
        ));
    }
    if let Some(workers) = workers {
        lines.extend([
            String::new(),
            format!("{:<32}{:>10}{:>8}  UP", "WORKER", "IN FLIGHT", "DONE"),
        ]);
        for WorkerReport { name, in_flight, capacity, done, uptime_seconds, draining, .. } in
            workers
        {
            let load = format!("{in_flight}/{capacity}");
            let time = humantime::format_duration(Duration::from_secs(*uptime_seconds));
            lines.push(format!(
                "{name:<32}{load:>10}{done:>8}  {time}{}",
                if *draining { ", draining" } else { "" }
            ));
        }
        lines.push(
            queued.map_or("The queue does not exist yet, or has no leader.".into(), |count| {
                format!("Tasks in the queue: {count}")
            }),
        );
    }
    lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
}
