//! The two JetStream streams of a queue. Leases, redelivery and order are the server's.
//!
//! A task is on `<queue>.task.<job>.<key>` and its result on `<queue>.result.<job>.<key>`, where the key is a digest of
//! the task's id. A task may be delivered twice, and the first result is the one that is kept.

use std::time::{Duration, Instant};

use async_nats::jetstream::consumer::{AckPolicy, PullConsumer, pull};
use async_nats::jetstream::stream::{Config, RawMessageErrorKind, RetentionPolicy, Stream};
use async_nats::jetstream::{self, Context};
use async_nats::{Client, ConnectOptions, HeaderMap, Subscriber, header};
use bulkhead_cli_args::Nats;
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::outcome::Outcome;
use crate::task::Task;
use crate::{Result, VERSION, digest};

const CONSUMER: &str = "workers";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a failing request is retried. A cluster elects a new leader well within this.
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
const RESULTS_KEPT: Duration = Duration::from_secs(7 * 24 * 60 * 60);
/// Within this, the server stores a message with one id only once.
const DUPLICATE_WINDOW: Duration = Duration::from_secs(60 * 60);
const REPORT_TIMEOUT: Duration = Duration::from_millis(300);
const HEADER_BYTES: usize = 512;

pub struct Queue {
    name: String,
    client: Client,
    context: Context,
    tasks: Stream<()>,
    results: Stream<()>,
}

/// A worker's state, which it sends to whoever asks on `<queue>.roll`.
#[derive(Serialize, Deserialize)]
pub struct WorkerReport {
    pub version: u32,
    pub name: String,
    pub in_flight: usize,
    pub capacity: usize,
    pub done: usize,
    pub uptime_seconds: u64,
    pub draining: bool,
}

/// A task as it is queued, with its line in the job's file.
#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    version: u32,
    line: usize,
    task: T,
}

impl Queue {
    /// Connects to the server, without creating the streams.
    pub async fn connect(nats: &Nats) -> Result<Self> {
        let (options, servers) = connect_options(nats).await?;
        let fix = "check that `nats-server -js` runs there, and the credentials and --nats-ca";
        let client = options.connect(&servers).await.map_err(|error| {
            format!("cannot connect to {}: {error}\n  fix: {fix}", servers.join(", "))
        })?;
        if !client.server_info().jetstream {
            return Err("the NATS server has no JetStream\n  fix: start it with -js".into());
        }
        let mut context = jetstream::new(client.clone());
        let name = nats.queue.clone();
        context.set_timeout(REQUEST_TIMEOUT);
        let tasks = context.get_stream_no_info(format!("{name}_tasks")).await?;
        let results = context.get_stream_no_info(format!("{name}_results")).await?;
        Ok(Self { name, client, context, tasks, results })
    }

    pub(crate) async fn open(nats: &Nats) -> Result<Self> {
        let queue = Self::connect(nats).await?;
        queue.create(nats).await.map(|()| queue)
    }

    /// Creates the two streams. A stream that exists is left as it is.
    pub(crate) async fn create(&self, nats: &Nats) -> Result<()> {
        let default_replicas = if self.client.server_info().cluster.is_some() { 3 } else { 1 };
        for (kind, retention, max_age) in [
            ("task", RetentionPolicy::WorkQueue, Duration::ZERO),
            ("result", RetentionPolicy::Limits, RESULTS_KEPT),
        ] {
            let config = Config {
                name: format!("{}_{kind}s", self.name),
                subjects: vec![format!("{}.{kind}.>", self.name)],
                retention,
                max_age,
                duplicate_window: DUPLICATE_WINDOW,
                num_replicas: nats.replicas.unwrap_or(default_replicas).into(),
                ..Config::default()
            };
            with_retries("set up the queue", async || {
                Ok(self.context.get_or_create_stream(config.clone()).await?)
            })
            .await?;
        }
        Ok(())
    }

    /// The most bytes that a message's payload may hold.
    pub(crate) fn max_payload_bytes(&self) -> usize {
        self.client.server_info().max_payload.saturating_sub(HEADER_BYTES)
    }

    pub(crate) fn size_error(&self, task: &Task) -> Option<String> {
        let max_payload_bytes = self.max_payload_bytes();
        (envelope(task).len() > max_payload_bytes).then(|| format!("it is over the {max_payload_bytes} bytes that the NATS server takes; raise its max_payload, or put files in the template"))
    }

    /// Queues a task. The server drops a duplicate that is sent with the same `round`.
    pub(crate) async fn submit(&self, job: &str, round: &str, task: &Task) -> Result<()> {
        let subject = format!("{}.task.{job}.{}", self.name, key_of(task.id()));
        self.publish("queue a task", &subject, &format!("{subject}{round}"), &envelope(task)).await
    }

    /// Returns the job's first result at or after the sequence number `from`: its sequence
    /// number, its key and its text.
    pub(crate) async fn next_result(
        &self,
        job: &str,
        from: u64,
    ) -> Result<Option<(u64, String, Vec<u8>)>> {
        let subjects = format!("{}.result.{job}.*", self.name);
        let found = with_retries("read results", async || {
            if_found(self.results.get_first_raw_message_by_subject(&subjects, from).await)
        })
        .await?;
        Ok(found.map(|it| {
            (
                it.sequence,
                it.subject.rsplit('.').next().unwrap_or_default().into(),
                it.payload.into(),
            )
        }))
    }

    /// Counts the tasks of all jobs that have no result yet. Returns `None` if the server does
    /// not answer.
    pub(crate) async fn length(&self) -> Option<u64> {
        Some(self.tasks.get_info().await.ok()?.state.messages)
    }

    /// Whether the server confirms that the queue holds no task of this job.
    pub(crate) async fn has_none_of(&self, job: &str) -> bool {
        let first = self.tasks.get_first_raw_message_by_subject(self.tasks_of(job), 1).await;
        matches!(if_found(first), Ok(None))
    }

    /// Removes a job's tasks from the queue. Tasks that a worker has started run to their end.
    pub(crate) async fn withdraw(&self, job: &str) -> Result<()> {
        let purge = async || Ok(self.tasks.purge().filter(self.tasks_of(job)).await?);
        with_retries("withdraw the old job's tasks", purge).await.map(drop)
    }

    fn tasks_of(&self, job: &str) -> String {
        format!("{}.task.{job}.*", self.name)
    }

    pub(crate) async fn consumer(&self, lease: Duration) -> Result<PullConsumer> {
        // A worker counts the deliveries itself, so that the last one still gives a result.
        let config = pull::Config {
            durable_name: Some(CONSUMER.into()),
            ack_policy: AckPolicy::Explicit,
            ack_wait: lease,
            max_ack_pending: -1,
            max_waiting: 100_000,
            ..pull::Config::default()
        };
        with_retries("join the queue", async || {
            Ok(self.tasks.get_or_create_consumer(CONSUMER, config.clone()).await?)
        })
        .await
    }

    pub(crate) async fn has_result(&self, task_subject: &str) -> Result<bool> {
        let subject = result_subject(task_subject);
        Ok(with_retries("read results", async || {
            if_found(self.results.get_last_raw_message_by_subject(&subject).await)
        })
        .await?
        .is_some())
    }

    /// Stores a task's result. `sequence` is the task's number in its stream. A task that is sent
    /// again, because its result was lost, has a new number, so its result is not dropped as a
    /// duplicate.
    pub(crate) async fn finish(
        &self,
        task_subject: &str,
        sequence: u64,
        result: &str,
    ) -> Result<()> {
        let subject = result_subject(task_subject);
        self.publish(
            "store a result",
            &subject,
            &format!("{subject}.{sequence}"),
            result.as_bytes(),
        )
        .await
    }

    /// Asks every worker for its report, and returns those that arrive in time.
    pub(crate) async fn workers(&self) -> Vec<WorkerReport> {
        let inbox = self.client.new_inbox();
        let Ok(replies) = self.client.subscribe(inbox.clone()).await else { return Vec::new() };
        let _ = self
            .client
            .publish_with_reply(format!("{}.roll", self.name), inbox, Default::default())
            .await;
        let replies: Vec<_> =
            replies.take_until(tokio::time::sleep(REPORT_TIMEOUT)).collect().await;
        let mut reports: Vec<WorkerReport> = replies
            .iter()
            .filter_map(|reply| serde_json::from_slice(&reply.payload).ok())
            .collect();
        reports.sort_by(|one, other| one.name.cmp(&other.name));
        reports
    }

    pub(crate) async fn report_requests(&self) -> Result<Subscriber> {
        Ok(self.client.subscribe(format!("{}.roll", self.name)).await?)
    }

    pub(crate) async fn send_report(&self, request: async_nats::Message, report: &WorkerReport) {
        if let (Some(inbox), Ok(report)) = (request.reply, serde_json::to_vec(report)) {
            let _ = tokio::time::timeout(REPORT_TIMEOUT, self.client.publish(inbox, report.into()))
                .await;
        }
    }

    async fn publish(&self, purpose: &str, subject: &str, id: &str, payload: &[u8]) -> Result<()> {
        let mut headers = HeaderMap::new();
        headers.insert(header::NATS_MESSAGE_ID, id);
        let send = async || {
            Ok(self
                .context
                .publish_with_headers(subject.to_owned(), headers.clone(), payload.to_vec().into())
                .await?
                .await?)
        };
        with_retries(purpose, send).await.map(drop)
    }
}

pub fn key_of(id: &str) -> String {
    digest(id.as_bytes())
}

/// Reads the task in a message. Anyone who can reach the queue may have written it, so it
/// gets the same checks as a line of a file.
pub fn parse_task(payload: &[u8]) -> std::result::Result<Task, Box<Outcome>> {
    match serde_json::from_slice::<Envelope<&RawValue>>(payload) {
        Ok(Envelope { version: VERSION, line, task }) => Task::read(line, task.get().as_bytes()),
        other => Err(Outcome::refusal(
            "",
            other.map_or(0, |it| it.line),
            "its worker cannot read it; run the same release everywhere",
        )
        .into()),
    }
}

fn envelope(task: &Task) -> Vec<u8> {
    serde_json::to_vec(&Envelope { version: VERSION, line: task.line, task }).unwrap_or_default()
}

fn result_subject(task_subject: &str) -> String {
    task_subject.replacen(".task.", ".result.", 1)
}

fn if_found<T>(
    message: std::result::Result<T, jetstream::stream::RawMessageError>,
) -> Result<Option<T>> {
    match message {
        Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => Ok(None),
        message => Ok(Some(message?)),
    }
}

/// Tries again while a server is down or has no leader.
async fn with_retries<T>(purpose: &str, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + RETRY_TIMEOUT;
    loop {
        match tokio::time::timeout(REQUEST_TIMEOUT, attempt())
            .await
            .unwrap_or_else(|_| Err("the server does not answer".into()))
        {
            Err(_) if Instant::now() < deadline => tokio::time::sleep(RETRY_PAUSE).await,
            ended => {
                return ended.map_err(|error| {
                    format!("cannot {purpose}, after a minute of trying: {error}").into()
                });
            }
        }
    }
}

/// Returns the options for connecting, and the servers' URLs without any password.
async fn connect_options(nats: &Nats) -> Result<(ConnectOptions, Vec<String>)> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let mut user = variable("NATS_USER");
    let mut password = variable("NATS_PASSWORD");
    let mut servers = Vec::new();
    let mut token = variable("NATS_TOKEN");
    for text in &nats.url {
        let url = url::Url::parse(&if text.contains("://") {
            text.clone()
        } else {
            format!("nats://{text}")
        })
        .ok();
        let url = url.filter(|url| matches!(url.scheme(), "nats" | "tls") && url.has_host());
        let url = url.ok_or(
            "--nats is not a server's URL\n  fix: write nats://HOST:4222, or tls://HOST:4222",
        )?;
        let plain = |part: &str| {
            percent_encoding::percent_decode_str(part).decode_utf8_lossy().into_owned()
        };
        match (url.username(), url.password()) {
            ("", None) => {}
            (name, None) => token = Some(plain(name)),
            (name, Some(secret)) => {
                user = Some(plain(name));
                password = Some(plain(secret));
            }
        }
        servers.push(format!(
            "{}://{}:{}",
            url.scheme(),
            url.host_str().unwrap_or_default(),
            url.port().unwrap_or(4222)
        ));
    }
    let needs_tls = nats.nats_ca.is_some()
        || nats.nats_cert.is_some()
        || servers.iter().any(|url| url.starts_with("tls:"));
    let mut options = ConnectOptions::new()
        .name("bulkhead")
        .require_tls(needs_tls)
        .ping_interval(Duration::from_secs(5));
    if let Some(user) = user {
        options = options.user_and_password(user, password.unwrap_or_default());
    } else if let Some(token) = token {
        options = options.token(token);
    }
    for path in
        [&nats.nats_creds, &nats.nats_ca, &nats.nats_cert, &nats.nats_key].into_iter().flatten()
    {
        std::fs::File::open(path)
            .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    }
    if let Some(path) = &nats.nats_creds {
        options = options
            .credentials_file(path)
            .await
            .map_err(|error| format!("{} is no NATS credentials file: {error}", path.display()))?;
    }
    if let Some(path) = &nats.nats_ca {
        options = options.add_root_certificates(path.clone());
    }
    if let Some((certificate, key)) = nats.nats_cert.clone().zip(nats.nats_key.clone()) {
        options = options.add_client_certificate(certificate, key);
    }
    Ok((options, servers))
}
