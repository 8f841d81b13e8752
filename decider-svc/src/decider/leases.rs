//! Leases are permits that are given ahead of time. The checkpoint reports each use of one on a
//! stream, so that it is logged.
//!
//! The decider stores nothing about a lease. A use is evaluated again when it is read, by the
//! policy that gave the lease, since every stream is shut and drained before the policy changes. A
//! write to a shut stream fails, and so a checkpoint learns that its leases have ended without
//! being told or waited for.

use std::io::{ErrorKind, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use bulkhead_bus::proto::{Ask, Leases, Role};
use bulkhead_bus::{Channel, ChannelError, MAX_USE_BYTES};
use bulkhead_policy::decision::Decision;
use bulkhead_policy::journal::{Entry, JournaledAsk, Series};
use bulkhead_policy::policy::{ClauseError, Policy};
use bulkhead_policy::record::Record;
use bulkhead_policy::request::{Exemption, Request, describe};
use bulkhead_policy::subject::Subject;
use prost::Message;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Decider;
use crate::audit::ViolationKind;
use crate::{lock, roles};

/// The only role that is given leases.
const ROLE: Role = Role::Files;
/// No lease has this term, so a checkpoint that is told it drops what it has kept by one.
const NO_TERM: u64 = u64::MAX;
/// Uses gather for this long, so that a checkpoint does not wake this process for each.
const BATCH_DELAY: Duration = Duration::from_millis(2);
/// The most that one pass reads. It is more than a socket holds, unless its buffer has been raised,
/// and it keeps a flood from delaying other roles for long.
const MAX_READ_BYTES: u64 = 256 << 10;

/// If the log cannot be written, the leases end within this time.
const HEALTH_CHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
/// A stream is shut after this long without a use, so that an idle box makes no checks.
const IDLE_TIME: Duration = Duration::from_secs(5);

pub(super) struct UseStreams {
    open: Mutex<Vec<UseStream>>,
    /// Lets a box that has never had a stream skip the lock.
    has_had_one: AtomicBool,
    /// Each lease belongs to one term, and a new policy begins the next. It is changed only while
    /// both `open` and the policy are locked.
    term: AtomicU64,
}

struct UseStream {
    stream: UnixStream,
    /// The start of a frame whose rest has not arrived.
    unread: Vec<u8>,
}

impl Default for UseStreams {
    /// The term starts at a random value, so that a lease from an earlier run of the decider is not
    /// valid in this one.
    fn default() -> Self {
        Self {
            open: Mutex::default(),
            has_had_one: false.into(),
            term: fastrand::u64(..1 << 62).into(),
        }
    }
}

impl Decider {
    pub(super) fn grant_leases(&self, policy: &Policy, role: Role, asks: &[Ask]) -> Leases {
        let is_open = role == ROLE && self.health().is_ok();
        let granted = asks.iter().map(|ask| is_open && self.leasable_permit(policy, ask).is_some());
        let term = if is_open { self.use_streams.term.load(SeqCst) } else { NO_TERM };
        Leases { term, granted: granted.collect() }
    }

    /// Returns once the stream has been shut.
    pub fn serve_use_stream(&self, channel: Channel) -> Result<(), ChannelError> {
        // The uses in a shut stream are logged even if the queue is full, so no new stream opens
        // until there is room.
        let is_healthy = || self.log.wait_for_room(ROLE).is_ok() && self.health().is_ok();
        if !is_healthy() {
            return Ok(());
        }
        let mut open = lock(&self.use_streams.open);
        self.use_streams.has_had_one.store(true, SeqCst);
        if self.has_stopped.load(SeqCst) {
            return Ok(());
        }
        channel.send(&Leases { term: self.use_streams.term.load(SeqCst), granted: Vec::new() })?;
        let stream = UnixStream::from(channel);
        stream.set_nonblocking(true)?;
        open.push(UseStream { stream: stream.try_clone()?, unread: Vec::new() });
        drop(open);
        let mut last_use = Instant::now();
        while last_use.elapsed() < IDLE_TIME && is_healthy() {
            let mut source = [PollFd::new(&stream, PollFlags::IN)];
            let _ = poll(&mut source, Some(&HEALTH_CHECK));
            match source.map(|source| source.revents()) {
                [PollFlags::IN] => {
                    self.read_streams(&mut lock(&self.use_streams.open));
                    last_use = Instant::now();
                    std::thread::sleep(BATCH_DELAY);
                }
                [events] if events.is_empty() => {}
                _ => break,
            }
        }
        drop(stream.shutdown(Shutdown::Both));
        self.read_streams(&mut lock(&self.use_streams.open));
        Ok(())
    }

    /// Logs the uses that have arrived, so that each comes before any decision that was asked for
    /// after it.
    pub(super) fn log_uses(&self) {
        if self.use_streams.has_had_one.load(SeqCst) && self.log.has_room(ROLE) {
            self.read_streams(&mut lock(&self.use_streams.open));
        }
    }

    /// No stream is opened until the guard is dropped.
    pub(super) fn end_leases(&self) -> impl Sized + '_ {
        let mut open = lock(&self.use_streams.open);
        // What has been sent can still be read.
        open.iter().for_each(|open| drop(open.stream.shutdown(Shutdown::Both)));
        while !open.is_empty() {
            self.read_streams(&mut open);
        }
        open
    }

    /// Call it while the guard of [`Self::end_leases`] and the policy's are held.
    pub(super) fn begin_term(&self) {
        self.use_streams.term.fetch_add(1, SeqCst);
    }

    fn read_streams(&self, open: &mut Vec<UseStream>) {
        open.retain_mut(|UseStream { stream, unread }| {
            let read = stream.take(MAX_READ_BYTES).read_to_end(unread);
            let goes_on = read.map_or_else(
                |error| error.kind() == ErrorKind::WouldBlock,
                |count| count as u64 == MAX_READ_BYTES,
            );
            match self.log_frames(unread) {
                Some(taken) if goes_on => {
                    unread.drain(..taken);
                    return true;
                }
                Some(_) => {}
                None => drop(self.log.violation(
                    ROLE,
                    ViolationKind::Malformed,
                    "its ledger holds what no lease covers",
                )),
            }
            drop(stream.shutdown(Shutdown::Both));
            false
        });
    }

    /// Logs the whole frames, and returns their length in bytes. At an invalid frame it returns
    /// `None`, after logging those before it.
    fn log_frames(&self, bytes: &[u8]) -> Option<usize> {
        let policy = self.policy();
        let mut rest = bytes;
        let mut records = Vec::new();
        let mut read = || {
            while let Some((length, after)) = rest.split_first_chunk() {
                let length =
                    Some(u32::from_le_bytes(*length) as usize).filter(|it| *it <= MAX_USE_BYTES)?;
                let Some((frame, after)) = after.split_at_checked(length) else { break };
                let ask = Ask::decode(frame).ok()?;
                let (subject, decision) = self.leasable_permit(&policy, &ask)?;
                let steps = vec![JournaledAsk::new(ask, &decision, false)];
                records.push(Record::Journal(Series::of(&steps, false), Entry::Operation(steps)));
                records.push(Record::Decision { subject, decision });
                rest = after;
            }
            Some(bytes.len() - rest.len())
        };
        let taken = read();
        self.quotas.get(&ROLE).inspect(|quota| quota.count_uses(records.len() / 2));
        self.log.push_for(ROLE, records);
        taken
    }

    /// Returns the permit if it can be leased: it depends on no past event, and no event of this
    /// request could affect another verdict.
    fn leasable_permit(&self, policy: &Policy, ask: &Ask) -> Option<(Subject, Decision)> {
        if ask.floor.is_some() || ask.intermediate {
            return None;
        }
        let subject = describe(ask, &self.vocabulary.home, |_| false)?;
        roles::check(ROLE, subject.action, ask).ok()?;
        // Each use then has a record, and so counts against the role's part of the log's queue. A folder's lookup is leased
        // only if a rule permits it, and not for being on the way to a path.
        let mut request =
            Request::check(ask, subject.action, &self.vocabulary).ok().filter(|request| {
                matches!(request.exemption, Exemption::None | Exemption::OnTheWay(_))
            })?;
        policy.label_git_objects(&mut request);
        if policy.remembers(&request) || policy.is_under_mask(&request) {
            return None;
        }
        // Reading a temporal clause fails here, and that gives a fault, which permits nothing.
        let decision = policy.decide(&request, |_| Err(ClauseError::NoHistory));
        matches!(decision, Decision::Permitted(_)).then_some((subject, decision))
    }
}
