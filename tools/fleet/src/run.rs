//! `bulkhead fleet run`: runs a file of tasks, in local boxes or through the queue, and prints the
//! results.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::Read;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bulkhead_cli_args::{Boxes, FleetRun};
use bulkhead_proto::text::{as_text, printable_json};
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::job::{Job, Record};
use crate::outcome::{BOX_FAILED, MAX_RESULT_BYTES, Outcome, Summary};
use crate::queue::{Queue, key_of};
use crate::runner::Runner;
use crate::task::{self, Task};
use crate::{Interrupts, Result, VERSION, digest, print_notice};

const MAX_FILE_BYTES: u64 = 1 << 30;
const MAX_LINES: usize = 1_000_000;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// After this long with no result, the run checks that the queue still has its tasks and a
/// worker.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CONCURRENT_SUBMITS: usize = 32;

enum Pool {
    Local(Arc<Runner>),
    Workers(Box<Queue>),
}

pub async fn run(FleetRun { tasks: path, boxes, nats, fresh }: &FleetRun) -> Result<ExitCode> {
    let text = read(path)?;
    let (pool, setting) = match boxes {
        _ if nats.url.is_empty() => Runner::new(boxes).map(|runner| (Pool::Local(Arc::clone(&runner)), runner.digest()))?,
        Boxes { config: None, jobs: None, timeout: None } => (Pool::Workers(Queue::open(nats).await?.into()), nats.queue.clone()),
        _ => return Err("with --nats, the workers have the template and the limits\n  fix: pass --config, --jobs and --timeout to `bulkhead fleet worker`".into()),
    };
    let lines = task::read_all(&text);
    let queue = if nats.url.is_empty() { None } else { Some(nats.queue.clone()) };
    let wanted = Record {
        digest: digest((digest(&text) + setting.as_str()).as_bytes()),
        tasks: as_text(path),
        queue,
        total: lines.len(),
        ..Record::default()
    };
    drop(text);
    let mut job = Job::open(wanted, *fresh)?;
    let mut tasks = Vec::new();
    for line in lines {
        match line {
            Ok(task) if job.has(task.line) => {}
            Ok(task) => tasks.push(task),
            Err(refusal) => job.add(&refusal.into_line(MAX_RESULT_BYTES))?,
        }
    }
    let job = RefCell::new(job);
    let mut interrupts = Interrupts::catch()?;
    let work = async {
        match &pool {
            Pool::Local(runner) => run_here(runner, tasks, &job).await,
            Pool::Workers(queue) => run_on_workers(queue, tasks, &job).await,
        }
    };
    let ended = tokio::select! {
        done = work => done.map(|()| u8::from(job.borrow().record.errors > 0)),
        failed = show_progress(&job) => failed,
        status = interrupts.next() => Ok(status),
    };
    if let Pool::Local(runner) = &pool {
        runner.cancel();
    }
    let closed = job.into_inner().close();
    Ok(ended.and_then(|status| closed.map(|()| status))?.into())
}

async fn show_progress(job: &RefCell<Job>) -> Result<u8> {
    loop {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        job.borrow_mut().show_progress()?;
    }
}

async fn run_here(runner: &Arc<Runner>, tasks: Vec<Task>, job: &RefCell<Job>) -> Result<()> {
    let mut outcomes =
        stream::iter(tasks).map(|task| Arc::clone(runner).run(task)).buffer_unordered(runner.jobs);
    while let Some(outcome) = outcomes.next().await {
        job.borrow_mut().add(&outcome.into_line(MAX_RESULT_BYTES))?;
    }
    Ok(())
}

async fn run_on_workers(queue: &Queue, tasks: Vec<Task>, job: &RefCell<Job>) -> Result<()> {
    let Record { id, is_queued, .. } = job.borrow().record.clone();
    let abandoned = job.borrow().abandoned.clone();
    let mut waiting = HashMap::new();
    for old in &abandoned {
        queue.withdraw(old).await?;
    }
    for task in tasks {
        match queue.size_error(&task) {
            Some(cause) => job
                .borrow_mut()
                .add(&Outcome::refusal(task.id(), task.line, &cause).into_line(MAX_RESULT_BYTES))?,
            None => drop(waiting.insert(key_of(task.id()), task)),
        }
    }
    if !is_queued {
        submit(queue, &id, "", &waiting).await?;
        job.borrow_mut().record.is_queued = true;
    }
    let mut next = 1;
    let mut last_result = Instant::now();
    let mut was_empty = false;
    let mut has_warned = false;
    while !waiting.is_empty() {
        if let Some((sequence, key, result)) = queue.next_result(&id, next).await? {
            next = sequence + 1;
            last_result = Instant::now();
            was_empty = false;
            if let Some(task) = waiting.remove(&key) {
                job.borrow_mut().add(&validated_result(&task, &result))?;
            }
        } else if std::mem::take(&mut was_empty) {
            // A result is stored before its task leaves the queue, so these have been lost, as by a purge.
            print_notice(&format!(
                "warning: the queue has lost {} of the tasks, which are sent again",
                waiting.len()
            ));
            submit(queue, &id, &bulkhead_proto::text::random_hex::<4>()?, &waiting).await?;
            // If the stream has been recreated, its sequence numbers start again at 1.
            next = 1;
        } else if last_result.elapsed() >= STALL_TIMEOUT {
            last_result = Instant::now();
            was_empty = queue.has_none_of(&id).await;
            if !has_warned && queue.workers().await.is_empty() {
                has_warned = true;
                print_notice(
                    "no worker has answered yet; start one with `bulkhead fleet worker --nats URL`",
                );
            }
        } else {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
    Ok(())
}

async fn submit(
    queue: &Queue,
    job: &str,
    round: &str,
    waiting: &HashMap<String, Task>,
) -> Result<()> {
    let mut tasks: Vec<_> = waiting.values().collect();
    tasks.sort_by_key(|task| task.line);
    stream::iter(tasks)
        .map(Ok)
        .try_for_each_concurrent(MAX_CONCURRENT_SUBMITS, |task| queue.submit(job, round, task))
        .await
}

/// Returns what a worker has sent, if that is one line with this task's result. Otherwise
/// returns a failed result.
fn validated_result(task: &Task, result: &[u8]) -> String {
    let is_valid = |text: &&str| {
        !text.contains(['\n', '\r', '\t'])
            && serde_json::from_str::<Summary>(text)
                .is_ok_and(|it| it.version == VERSION && it.line == task.line)
    };
    str::from_utf8(result).ok().filter(is_valid).map(printable_json).unwrap_or_else(|| {
        let cause = "its worker's result cannot be read; run the same release everywhere";
        Outcome::new(task.id(), task.line).failed(BOX_FAILED, cause).into_line(MAX_RESULT_BYTES)
    })
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    let shown = path.display();
    let source: std::io::Result<Box<dyn Read>> = if path == "-" {
        Ok(Box::new(std::io::stdin()))
    } else {
        std::fs::File::open(path).map(|file| Box::new(file) as _)
    };
    let length = source.and_then(|source| source.take(MAX_FILE_BYTES + 1).read_to_end(&mut text));
    if length.map_err(|error| format!("cannot read the tasks in {shown}: {error}"))? as u64
        > MAX_FILE_BYTES
    {
        Err(format!("{shown} is larger than 1 GiB\n  fix: split it").into())
    } else if text.split_inclusive(|byte| *byte == b'\n').nth(MAX_LINES).is_some() {
        Err(format!("{shown} has over a million lines\n  fix: split it").into())
    } else {
        Ok(text)
    }
}
