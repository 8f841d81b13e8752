//! The decision log. Records wait in a bounded queue, and a thread writes them in batches.

mod export;
mod feed;
mod violations;

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

use bulkhead_audit_log::reads::Read;
use bulkhead_audit_log::{Limits, Writer};
use bulkhead_bus::proto::{DeciderSetup, Role};
use bulkhead_policy::journal::{self, Journal};
use bulkhead_policy::record::{Encoded, Encoder, Record, cannot_write};

use crate::lock;
use crate::siblings::Siblings;
pub use export::Export;
use feed::Feed;
pub use feed::{FeedItem, Watcher};
pub use violations::ViolationKind;
use violations::Violations;

/// How long a record waits for others to join its batch, and how long a failed write waits to be
/// retried.
const BATCH_DELAY: Duration = Duration::from_millis(50);
/// A queue this large is written without delay.
const BATCH_BYTES: usize = 1 << 20;
/// A role with this much in the queue has its decisions held back. No other role does.
const MAX_QUEUE_BYTES: usize = 8 << 20;
/// The agent's own telemetry gets one file's worth in a run, so it cannot rotate decisions away.
const MAX_RELAYED_BYTES: usize = 32 << 20;
/// How long a role is held back before its asks are refused.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(2);

/// The records to write, and the senders that wait for them to be written.
type Batch = (Vec<(SystemTime, Record)>, Vec<mpsc::Sender<()>>);

/// A part of a batch, which is written whole or not at all.
#[derive(Clone, Copy)]
pub enum Part<'a> {
    /// Another run has written to the files, so what was known of their ends no longer holds.
    Interruption,
    Reads(&'a [Read<'a>]),
    Lines(&'a [u8]),
}

#[derive(Debug, Clone, thiserror::Error)]
pub enum LogError {
    #[error("the decision log cannot be written: {0}")]
    Unwritable(Arc<io::Error>),
    #[error("the disk cannot keep up with this role's part of the decision log")]
    QueueFull,
    #[error("the decision log was not written in time")]
    TimedOut,
    #[error("the decision log's writer met an internal error")]
    WriterPanicked,
}

pub struct Log {
    shared: Arc<Shared>,
    violations: Mutex<Violations>,
    writer: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    /// Wakes the writer.
    work: Condvar,
    /// Wakes the roles that wait for room in the queue.
    room: Condvar,
    feed: Feed,
}

#[derive(Default)]
struct Queue {
    records: Vec<(SystemTime, Record)>,
    bytes: usize,
    bytes_by_role: BTreeMap<Role, usize>,
    /// The roles that have filled their part of the queue, and since when.
    full_since: BTreeMap<Role, Instant>,
    /// How much of the agent's telemetry has been logged in this run.
    relayed_bytes: usize,
    /// Why the file cannot be written, for as long as it cannot.
    failure: Option<LogError>,
    closing: bool,
    /// Each is told when the records that are queued now have been written.
    receipts: Vec<mpsc::Sender<()>>,
}

impl Log {
    /// Writes the control record `first` before it returns, so a box whose log is unwritable does not start.
    pub fn open(setup: &DeciderSetup, first: Record, export: Option<Export>) -> io::Result<Self> {
        Self::open_shared(setup, first, export, None)
    }

    /// With `siblings`, each batch is written in this decider's turn.
    pub fn open_shared(
        setup: &DeciderSetup,
        first: Record,
        export: Option<Export>,
        siblings: Option<Arc<Siblings>>,
    ) -> io::Result<Self> {
        let folder = Path::new(&setup.log_folder);
        let own_folder = folder.to_owned();
        let _turn = siblings.as_deref().map(Siblings::log_turn).transpose()?;
        let journal = Journal::new(Path::new(&setup.history_folder), journal::Limits::default());
        let started = Writer::open(folder, Limits::default()).and_then(|writer| {
            let mut open = Some(writer);
            // The start does not wait for the disk: the next batch follows at once.
            let mut is_first = true;
            let DeciderSetup { box_id, run_id, .. } = setup;
            Self::start(
                box_id,
                run_id,
                first,
                Some(journal),
                export,
                siblings.clone(),
                move |part| {
                    let writer = match &mut open {
                        Some(writer) => writer,
                        None => open.insert(Writer::open(&own_folder, Limits::default())?),
                    };
                    match part {
                        Part::Interruption => {
                            open = None;
                            return Ok(());
                        }
                        Part::Reads(reads) => return writer.append_reads(reads),
                        Part::Lines(lines) => writer.append(lines)?,
                    }
                    // A failed sync is not returned, since the caller would then write the lines again.
                    if !std::mem::take(&mut is_first)
                        && let Err(error) = writer.sync()
                    {
                        tracing::error!(%error, "the decision log was not synced");
                    }
                    Ok(())
                },
            )
        });
        started.map_err(|error| io::Error::new(error.kind(), cannot_write(folder, &error)))
    }

    pub fn start(
        box_id: &str,
        run_id: &str,
        first: Record,
        mut journal: Option<Journal>,
        export: Option<Export>,
        siblings: Option<Arc<Siblings>>,
        mut append: impl FnMut(Part<'_>) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Self> {
        let mut encoder = Encoder::new(box_id, run_id)?;
        let lines = encoder.encode(&[(SystemTime::now(), first)], false).lines;
        append(Part::Lines(&lines))?;
        if let Some(export) = &export {
            export.offer(&lines);
        }
        let shared = Arc::new(Shared::default());
        let writing = Arc::clone(&shared);
        let writer = std::thread::Builder::new().name("log".into()).spawn(move || {
            while let Some((records, receipts)) = writing.next_batch() {
                let turn = match siblings.as_deref().map(Siblings::log_turn).transpose() {
                    Ok(turn) => turn,
                    Err(error) => {
                        lock(&writing.queue).failure = Some(LogError::Unwritable(error.into()));
                        continue;
                    }
                };
                if turn.as_ref().is_some_and(|turn| turn.follows_another) {
                    journal.iter_mut().for_each(Journal::interrupt);
                    writing.write(Part::Interruption, &mut append);
                }
                let mut batch = Vec::with_capacity(records.len());
                let mut entries = Vec::new();
                for (time, record) in records {
                    match record {
                        Record::Journal(series, entry) => entries.push((time, series, entry)),
                        record => batch.push((time, record)),
                    }
                }
                // The journal is written first, so that any decision seen in the log can be
                // explained.
                if let Some(journal) = &mut journal {
                    journal.append(&entries);
                }
                if batch.is_empty() {
                    continue;
                }
                let wants_copy = export.is_some() || writing.feed.is_watched();
                let Encoded { lines, reads, copy } = encoder.encode(&batch, wants_copy);
                if !reads.is_empty() && !writing.write(Part::Reads(&reads), &mut append) {
                    continue;
                }
                if !lines.is_empty() && !writing.write(Part::Lines(&lines), &mut append) {
                    continue;
                }
                drop(turn);
                receipts.iter().for_each(|receipt| _ = receipt.send(()));
                let copy = copy.unwrap_or(lines);
                if let Some(export) = &export {
                    export.offer(&copy);
                }
                let is_decision = |(_, record): &&_| matches!(record, Record::Decision { .. });
                writing.feed.offer(&copy, batch.iter().filter(is_decision).count() as u64);
            }
        })?;
        Ok(Self { shared, violations: Mutex::default(), writer: Mutex::new(Some(writer)) })
    }

    pub fn health(&self) -> Result<(), LogError> {
        lock(&self.shared.queue).failure.clone().map_or(Ok(()), Err)
    }

    pub fn has_room(&self, role: Role) -> bool {
        !lock(&self.shared.queue).full_since.contains_key(&role)
    }

    /// Waits until the role's part of the queue has room. Fails once it has been full for
    /// [`QUEUE_TIMEOUT`].
    pub fn wait_for_room(&self, role: Role) -> Result<(), LogError> {
        let queue = lock(&self.shared.queue);
        let Some(since) = queue.full_since.get(&role) else { return Ok(()) };
        let left = QUEUE_TIMEOUT.saturating_sub(since.elapsed());
        let full =
            |queue: &mut Queue| queue.full_since.contains_key(&role) && queue.failure.is_none();
        let waited = self.shared.room.wait_timeout_while(queue, left, full);
        if waited.unwrap_or_else(PoisonError::into_inner).1.timed_out() {
            return Err(LogError::QueueFull);
        }
        Ok(())
    }

    /// Counts a protocol violation. Returns whether it is one of the few that get a record.
    pub fn violation(&self, role: Role, kind: ViolationKind, reason: &str) -> bool {
        // The lock is held until the record is queued, so that the log's counts only rise.
        let mut violations = lock(&self.violations);
        let record = violations.add(role, kind, reason, Instant::now());
        record.map(|record| self.push(vec![record])).is_some()
    }

    pub fn violation_count(&self, role: Role) -> u64 {
        lock(&self.violations).count(role)
    }

    /// Logs the final count of each kind of violation whose last record is out of date.
    pub fn log_final_violation_counts(&self) {
        self.push(lock(&self.violations).final_records());
    }

    pub fn watch(&self) -> Arc<Watcher> {
        self.shared.feed.watch()
    }

    pub fn push(&self, records: Vec<Record>) {
        self.push_for(Role::Unspecified, records);
    }

    /// Returns once the record is on disk.
    pub fn write_now(&self, record: Record) -> Result<(), LogError> {
        let (receipt, written) = mpsc::channel();
        let mut queue = lock(&self.shared.queue);
        queue.bytes += record.bytes();
        queue.records.push((SystemTime::now(), record));
        queue.receipts.push(receipt);
        drop(queue);
        self.shared.work.notify_one();
        let written = written.recv_timeout(bulkhead_bus::DEADLINE);
        self.health()?;
        written.map_err(|_| LogError::TimedOut)
    }

    /// Queues records without waiting. They count against the role's part of the queue.
    pub fn push_for(&self, role: Role, records: Vec<Record>) {
        if records.is_empty() {
            return;
        }
        let mut queue = lock(&self.shared.queue);
        let before = queue.bytes;
        let mut own = queue.bytes_by_role.get(&role).copied().unwrap_or_default();
        let had_room = own < MAX_QUEUE_BYTES;
        let now = SystemTime::now();
        for record in records {
            // A permit has already waited for room. The faults that a stuck log causes are
            // unbounded, so they are dropped when the queue is full.
            if had_room || !record.is_fault() {
                own += record.bytes();
                queue.bytes += record.bytes();
                queue.records.push((now, record));
            }
        }
        queue.bytes_by_role.insert(role, own);
        if had_room && own >= MAX_QUEUE_BYTES {
            queue.full_since.insert(role, Instant::now());
        }
        if before == 0 || (before < BATCH_BYTES && queue.bytes >= BATCH_BYTES) {
            self.shared.work.notify_one();
        }
    }

    /// Adds a line of the agent's own telemetry, unless that could hold a decision back.
    pub fn relay(&self, line: Vec<u8>) {
        if !bulkhead_audit_log::is_agents_line(&line)
            || serde_json::from_slice::<serde::de::IgnoredAny>(&line).is_err()
        {
            let reason = "it relayed a line that is not marked as the agent's";
            self.violation(Role::Egress, ViolationKind::Malformed, reason);
            return;
        }
        let mut queue = lock(&self.shared.queue);
        if queue.bytes < MAX_QUEUE_BYTES / 4 && queue.relayed_bytes < MAX_RELAYED_BYTES {
            queue.relayed_bytes += line.len();
            if queue.relayed_bytes >= MAX_RELAYED_BYTES {
                tracing::warn!("the agent's telemetry has used its share of the log");
            }
            drop(queue);
            self.push(vec![Record::Relayed(line)]);
        }
    }

    /// Writes what is queued, and fails if any of it is lost.
    pub fn close(&self) -> Result<(), LogError> {
        lock(&self.shared.queue).closing = true;
        self.shared.work.notify_one();
        if let Some(writer) = lock(&self.writer).take() {
            writer.join().map_err(|_| LogError::WriterPanicked)?;
        }
        self.health()
    }
}

impl Shared {
    /// Waits for records. Returns `None` once the log is closed, and is either empty or unwritable.
    fn next_batch(&self) -> Option<Batch> {
        let idle = |queue: &mut Queue| queue.records.is_empty() && !queue.closing;
        let queue = self.work.wait_while(lock(&self.queue), idle);
        let queue = queue.unwrap_or_else(PoisonError::into_inner);
        let small = |queue: &mut Queue| queue.bytes < BATCH_BYTES && !queue.closing;
        let waited = self.work.wait_timeout_while(queue, BATCH_DELAY, small);
        let (mut queue, _) = waited.unwrap_or_else(PoisonError::into_inner);
        queue.bytes = 0;
        queue.bytes_by_role.clear();
        queue.full_since.clear();
        self.room.notify_all();
        let gave_up = queue.failure.is_some();
        (!queue.records.is_empty() && !gave_up)
            .then(|| (std::mem::take(&mut queue.records), std::mem::take(&mut queue.receipts)))
    }

    /// Tries until the part is written or the log is closed: a full disk can empty again. Returns
    /// whether it was written.
    fn write(&self, part: Part<'_>, append: &mut impl FnMut(Part<'_>) -> io::Result<()>) -> bool {
        loop {
            let last_try = lock(&self.queue).closing;
            let failure = append(part).err();
            let mut queue = lock(&self.queue);
            if let (None, Some(error)) = (&queue.failure, &failure) {
                tracing::error!(%error, "denying every request until the log can be written");
            }
            queue.failure = failure.map(|error| LogError::Unwritable(error.into()));
            if queue.failure.is_none() || last_try {
                return queue.failure.is_none();
            }
            self.room.notify_all();
            drop(self.work.wait_timeout_while(queue, BATCH_DELAY, |queue| !queue.closing));
        }
    }
}
