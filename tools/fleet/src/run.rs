//! `bulkhead fleet run`.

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
use crate::{Interrupts, Result, VERSION, digest, remark};

const MAX_FILE_BYTES: u64 = 1 << 30;
const MAX_LINES: usize = 1_000_000;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// With no result for this long, the queue is looked at.
const LULL: Duration = Duration::from_secs(5);
const SENT_AT_ONCE: usize = 32;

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
    let (lines, queue) = (task::read_all(&text), nats.url.first().map(|_| nats.queue.clone()));
    let wanted = Record {
        digest: digest((digest(&text) + setting.as_str()).as_bytes()),
        tasks: as_text(path),
        queue,
        total: lines.len(),
        ..Record::default()
    };
    drop(text);
    let (mut job, mut tasks) = (Job::open(wanted, *fresh)?, Vec::new());
    for line in lines {
        match line {
            Ok(task) => tasks.extend((!job.has(task.line)).then_some(task)),
            Err(refusal) => job.add(&refusal.into_line(MAX_RESULT_BYTES))?,
        }
    }
    let (job, mut interrupts) = (RefCell::new(job), Interrupts::catch()?);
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
    let (abandoned, mut waiting) = (job.borrow().abandoned.clone(), HashMap::new());
    for old in &abandoned {
        queue.withdraw(old).await?;
    }
    for task in tasks {
        match queue.objection_to(&task) {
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
    let (mut next, mut last_news, mut was_empty, mut has_warned) =
        (1, Instant::now(), false, false);
    while !waiting.is_empty() {
        if let Some((sequence, key, result)) = queue.next_result(&id, next).await? {
            (next, last_news, was_empty) = (sequence + 1, Instant::now(), false);
            waiting
                .remove(&key)
                .map(|task| job.borrow_mut().add(&checked(&task, &result)))
                .transpose()?;
        } else if std::mem::take(&mut was_empty) {
            // A result is stored before its task leaves the queue, so these have been lost, as by a purge.
            remark(&format!(
                "warning: the queue has lost {} of the tasks, which are sent again",
                waiting.len()
            ));
            submit(queue, &id, &bulkhead_proto::text::random_hex::<4>()?, &waiting).await?;
            // A stream that was made anew counts from the start.
            next = 1;
        } else if last_news.elapsed() >= LULL {
            (last_news, was_empty) = (Instant::now(), queue.has_none_of(&id).await);
            if !has_warned && queue.workers().await.is_empty() {
                has_warned = true;
                remark(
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
        .try_for_each_concurrent(SENT_AT_ONCE, |task| queue.submit(job, round, task))
        .await
}

/// What a worker has sent, if it is one line with this task's result.
fn checked(task: &Task, result: &[u8]) -> String {
    let is_its = |text: &&str| {
        !text.contains(['\n', '\r', '\t'])
            && serde_json::from_str::<Summary>(text)
                .is_ok_and(|it| it.version == VERSION && it.line == task.line)
    };
    str::from_utf8(result).ok().filter(is_its).map(printable_json).unwrap_or_else(|| {
        let cause = "its worker's result cannot be read; run the same release everywhere";
        Outcome::new(task.id(), task.line).failed(BOX_FAILED, cause).into_line(MAX_RESULT_BYTES)
    })
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let (mut text, shown) = (Vec::new(), path.display());
    let source: std::io::Result<Box<dyn Read>> = match path == "-" {
        true => Ok(Box::new(std::io::stdin())),
        false => std::fs::File::open(path).map(|file| Box::new(file) as _),
    };
    let length = source.and_then(|source| source.take(MAX_FILE_BYTES + 1).read_to_end(&mut text));
    if length.map_err(|error| format!("cannot read the tasks in {shown}: {error}"))? as u64
        > MAX_FILE_BYTES
    {
        Err(format!("{shown} is larger than 1 GiB\n  fix: split it").into())
    } else if text.split_inclusive(|byte| *byte == b'\n').nth(MAX_LINES).is_some() {
        Err(format!("{shown} has over a million lines\n  fix: split it").into())
    } else if text.starts_with(b"\xff\xfe") || text.starts_with(b"\xfe\xff") {
        Err(format!("{shown} is UTF-16\n  fix: save it as UTF-8").into())
    } else {
        Ok(text)
    }
}
