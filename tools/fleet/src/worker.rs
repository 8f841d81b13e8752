//! `bulkhead fleet worker`.

use std::cell::Cell;
use std::convert::Infallible;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_nats::jetstream::consumer::PullConsumer;
use async_nats::jetstream::{AckKind, Message};
use bulkhead_cli_args::FleetWorker;
use futures_util::StreamExt;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use crate::outcome::{BOX_FAILED, MAX_RESULT_BYTES, OUT_OF_TIME, Outcome};
use crate::queue::{Queue, task_in};
use crate::runner::Runner;
use crate::{Interrupts, Result, VERSION, remark};

/// How long one request for a task waits, and so how soon an idle worker stops.
const PULL_TIME: Duration = Duration::from_secs(1);
/// Between two looks of an idle worker at whether the queue still exists.
const MEND_INTERVAL: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_millis(100);

/// A worker's answer to a roll call.
#[derive(Serialize, Deserialize)]
pub struct Report {
    pub version: u32,
    pub name: String,
    pub in_flight: usize,
    pub capacity: usize,
    pub done: usize,
    pub uptime_seconds: u64,
    pub draining: bool,
}

struct Worker<'a> {
    options: &'a FleetWorker,
    name: String,
    runner: Arc<Runner>,
    queue: Queue,
    consumer: PullConsumer,
    started: Instant,
    last_busy: Cell<Instant>,
    in_flight: Cell<usize>,
    done: Cell<usize>,
    is_draining: Cell<bool>,
    is_unfit: Cell<bool>,
}

pub async fn work(options: &FleetWorker) -> Result<ExitCode> {
    let (runner, queue) = (Runner::new(&options.boxes)?, Queue::open(&options.nats).await?);
    let (consumer, started) = (queue.consumer(options.lease).await?, Instant::now());
    let name =
        format!("{}-{}", rustix::system::uname().nodename().to_string_lossy(), std::process::id());
    let (in_flight, done, is_draining, is_unfit) = Default::default();
    let worker = Worker {
        options,
        name,
        runner,
        queue,
        consumer,
        started,
        last_busy: started.into(),
        in_flight,
        done,
        is_draining,
        is_unfit,
    };
    let ended = tokio::select! {
        biased;
        aborted = worker.supervise() => aborted,
        _ = join_all((0..worker.runner.jobs).map(|_| worker.take_tasks())) => Ok(worker.is_unfit.get().into()),
        never = worker.mend_queue() => match never {},
    };
    worker.runner.cancel();
    remark(&format!("worker {} has stopped; tasks done: {}", worker.name, worker.done.get()));
    Ok(ended?.into())
}

impl Worker<'_> {
    /// Returns at a signal that comes while it drains. The tasks in flight then go to others when their leases end.
    async fn supervise(&self) -> Result<u8> {
        let (mut interrupts, mut calls) = (Interrupts::catch()?, self.queue.roll_calls().await?);
        let (mut ticks, mut was_signalled) = (tokio::time::interval(TICK), false);
        remark(&format!(
            "worker {} takes {} at once from the queue {}",
            self.name, self.runner.jobs, self.options.nats.queue
        ));
        loop {
            let is_over = |limit: Option<Duration>, since: Instant| {
                limit.is_some_and(|limit| since.elapsed() >= limit)
            };
            tokio::select! {
                status = interrupts.next() => match std::mem::replace(&mut was_signalled, true) {
                    true => return Ok(status),
                    false => self.drain("it was asked to stop"),
                },
                Some(call) = calls.next() => self.queue.answer(call, &self.report()).await,
                _ = ticks.tick() => if is_over(self.options.max_lifetime, self.started) {
                    self.drain("its lifetime is over")
                } else if self.in_flight.get() == 0 && is_over(self.options.idle_exit, self.last_busy.get()) {
                    self.drain("it has been idle")
                },
            }
        }
    }

    /// A server that has lost its store answers a pull as an empty queue does: not at all.
    async fn mend_queue(&self) -> Infallible {
        loop {
            tokio::time::sleep(MEND_INTERVAL).await;
            if self.in_flight.get() > 0 {
                continue;
            }
            let mended = async {
                self.queue.create(&self.options.nats).await?;
                self.queue.consumer(self.options.lease).await
            };
            if let Err(error) = mended.await {
                remark(&format!("warning: {error}"));
            }
        }
    }

    fn drain(&self, reason: &str) {
        if !self.is_draining.replace(true) {
            remark(&format!(
                "worker {} takes no more, since {reason}; tasks in flight: {}",
                self.name,
                self.in_flight.get()
            ));
        }
    }

    /// It asks for a task only when it can start one, so none waits here while another worker is free.
    async fn take_tasks(&self) {
        while !self.is_draining.get() {
            let pull = async {
                self.consumer
                    .batch()
                    .max_messages(1)
                    .expires(PULL_TIME)
                    .messages()
                    .await
                    .ok()?
                    .next()
                    .await?
                    .ok()
            };
            let Ok(Some(message)) = tokio::time::timeout(3 * PULL_TIME, pull).await else {
                tokio::time::sleep(TICK / 10).await;
                continue;
            };
            self.in_flight.update(|count| count + 1);
            tokio::select! {
                handled = self.handle(&message) => handled.unwrap_or_else(|error| remark(&format!("warning: a task goes back to the queue: {error}"))),
                () = self.keep_lease(&message) => {}
            }
            self.in_flight.update(|count| count - 1);
            self.last_busy.set(Instant::now());
        }
    }

    async fn keep_lease(&self, message: &Message) {
        loop {
            tokio::time::sleep((self.consumer.cached_info().config.ack_wait / 4).max(TICK)).await;
            let _ = message.ack_with(AckKind::Progress).await;
        }
    }

    async fn handle(&self, message: &Message) -> Result<()> {
        if !self.queue.has_result(&message.subject).await? {
            let attempts = self.options.attempts;
            let mut outcome = match task_in(&message.payload) {
                Ok(task) if message.info()?.delivered > attempts.into() => {
                    Outcome::new(task.id(), task.line)
                        .failed(BOX_FAILED, &format!("no worker finished it; attempts: {attempts}"))
                }
                Ok(task) => {
                    let outcome = Arc::clone(&self.runner).run(task).await;
                    if outcome.error.is_some() && outcome.exit_code != OUT_OF_TIME {
                        self.check_fitness(message).await?;
                    }
                    outcome
                }
                Err(refusal) => *refusal,
            };
            outcome.worker = Some(self.name.clone());
            self.queue
                .finish(
                    &message.subject,
                    message.info()?.stream_sequence,
                    &outcome.into_line(MAX_RESULT_BYTES.min(self.queue.room())),
                )
                .await?;
            self.done.update(|count| count + 1);
        }
        // If this is lost, the next worker finds the result.
        let _ = tokio::time::timeout(PULL_TIME, message.double_ack()).await;
        Ok(())
    }

    /// A worker with a full disk fails each task at once, and so would take most of the queue.
    async fn check_fitness(&self, message: &Message) -> Result<()> {
        let runner = Arc::clone(&self.runner);
        let tried = tokio::task::spawn_blocking(move || runner.try_a_box()).await?;
        if tried.is_err() {
            self.is_unfit.set(true);
            self.drain("no box starts here");
            let _ = message.ack_with(AckKind::Nak(Some(PULL_TIME))).await;
        }
        tried
    }

    fn report(&self) -> Report {
        Report {
            version: VERSION,
            name: self.name.clone(),
            in_flight: self.in_flight.get(),
            capacity: self.runner.jobs,
            done: self.done.get(),
            uptime_seconds: self.started.elapsed().as_secs(),
            draining: self.is_draining.get(),
        }
    }
}
