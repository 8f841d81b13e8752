//! `bulkhead fleet worker`: takes tasks from the queue, runs each in a new box, and stores its
//! result.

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

use crate::outcome::{BOX_FAILED, MAX_RESULT_BYTES, Outcome, TIMED_OUT};
use crate::queue::{Queue, WorkerReport, parse_task};
use crate::runner::Runner;
use crate::{Interrupts, Result, VERSION, print_notice};

/// How long one request for a task waits, and so how soon an idle worker stops.
const PULL_TIMEOUT: Duration = Duration::from_secs(1);
/// How often an idle worker checks that the queue still exists.
const REPAIR_INTERVAL: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_millis(100);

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
    is_unhealthy: Cell<bool>,
}

pub async fn work(options: &FleetWorker) -> Result<ExitCode> {
    let runner = Runner::new(&options.boxes)?;
    let queue = Queue::open(&options.nats).await?;
    let consumer = queue.consumer(options.lease).await?;
    let started = Instant::now();
    let name =
        format!("{}-{}", rustix::system::uname().nodename().to_string_lossy(), std::process::id());
    let worker = Worker {
        options,
        name,
        runner,
        queue,
        consumer,
        started,
        last_busy: started.into(),
        in_flight: Cell::new(0),
        done: Cell::new(0),
        is_draining: Cell::new(false),
        is_unhealthy: Cell::new(false),
    };
    let ended = tokio::select! {
        biased;
        aborted = worker.supervise() => aborted,
        _ = join_all((0..worker.runner.jobs).map(|_| worker.take_tasks())) => Ok(worker.is_unhealthy.get().into()),
        never = worker.repair_queue() => match never {},
    };
    worker.runner.cancel();
    print_notice(&format!("worker {} has stopped; tasks done: {}", worker.name, worker.done.get()));
    Ok(ended?.into())
}

impl Worker<'_> {
    /// Handles signals, requests for its report and the time limits. The first signal drains the worker, and
    /// the second makes this return. The tasks in flight then go to other workers when their
    /// leases end.
    async fn supervise(&self) -> Result<u8> {
        let mut interrupts = Interrupts::catch()?;
        let mut requests = self.queue.report_requests().await?;
        let mut ticks = tokio::time::interval(TICK);
        let mut was_signalled = false;
        print_notice(&format!(
            "worker {} takes {} at once from the queue {}",
            self.name, self.runner.jobs, self.options.nats.queue
        ));
        loop {
            let is_over = |limit: Option<Duration>, since: Instant| {
                limit.is_some_and(|limit| since.elapsed() >= limit)
            };
            tokio::select! {
                status = interrupts.next() => {
                    if was_signalled {
                        return Ok(status);
                    }
                    was_signalled = true;
                    self.drain("it was asked to stop");
                },
                Some(request) = requests.next() => self.queue.send_report(request, &self.report()).await,
                _ = ticks.tick() => if is_over(self.options.max_lifetime, self.started) {
                    self.drain("its lifetime is over")
                } else if self.in_flight.get() == 0 && is_over(self.options.idle_exit, self.last_busy.get()) {
                    self.drain("it has been idle")
                },
            }
        }
    }

    /// Recreates the streams and the consumer while the worker is idle, in case the server has
    /// lost them. A pull cannot detect that, since it gets no answer from an empty queue either.
    async fn repair_queue(&self) -> Infallible {
        loop {
            tokio::time::sleep(REPAIR_INTERVAL).await;
            if self.in_flight.get() > 0 {
                continue;
            }
            let repaired = async {
                self.queue.create(&self.options.nats).await?;
                self.queue.consumer(self.options.lease).await
            };
            if let Err(error) = repaired.await {
                print_notice(&format!("warning: {error}"));
            }
        }
    }

    fn drain(&self, reason: &str) {
        if !self.is_draining.replace(true) {
            print_notice(&format!(
                "worker {} takes no more, since {reason}; tasks in flight: {}",
                self.name,
                self.in_flight.get()
            ));
        }
    }

    /// Runs one task at a time until the worker drains. It asks for a task only when it can start
    /// one, so no task waits here while another worker is free.
    async fn take_tasks(&self) {
        while !self.is_draining.get() {
            let pull = async {
                self.consumer
                    .batch()
                    .max_messages(1)
                    .expires(PULL_TIMEOUT)
                    .messages()
                    .await
                    .ok()?
                    .next()
                    .await?
                    .ok()
            };
            let Ok(Some(message)) = tokio::time::timeout(3 * PULL_TIMEOUT, pull).await else {
                tokio::time::sleep(TICK / 10).await;
                continue;
            };
            self.in_flight.update(|count| count + 1);
            tokio::select! {
                handled = self.handle(&message) => handled.unwrap_or_else(|error| print_notice(&format!("warning: a task goes back to the queue: {error}"))),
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
            let mut outcome = match parse_task(&message.payload) {
                Ok(task) if message.info()?.delivered > attempts.into() => {
                    Outcome::new(task.id(), task.line)
                        .failed(BOX_FAILED, &format!("no worker finished it; attempts: {attempts}"))
                }
                Ok(task) => {
                    let outcome = Arc::clone(&self.runner).run(task).await;
                    if outcome.error.is_some() && outcome.exit_code != TIMED_OUT {
                        self.health(message).await?;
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
                    &outcome.into_line(MAX_RESULT_BYTES.min(self.queue.max_payload_bytes())),
                )
                .await?;
            self.done.update(|count| count + 1);
        }
        // If this acknowledgement is lost, the next worker to get the task finds its result and does
        // not run it.
        let _ = tokio::time::timeout(PULL_TIMEOUT, message.double_ack()).await;
        Ok(())
    }

    /// Checks after a failure that a box can still start here. If not, the worker returns the
    /// task and drains. Otherwise a worker with a full disk would fail each task at once, and so
    /// take most of the queue.
    async fn health(&self, message: &Message) -> Result<()> {
        let runner = Arc::clone(&self.runner);
        let tried = tokio::task::spawn_blocking(move || runner.run_trial_box()).await?;
        if tried.is_err() {
            self.is_unhealthy.set(true);
            self.drain("no box starts here");
            let _ = message.ack_with(AckKind::Nak(Some(PULL_TIMEOUT))).await;
        }
        tried
    }

    fn report(&self) -> WorkerReport {
        WorkerReport {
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
