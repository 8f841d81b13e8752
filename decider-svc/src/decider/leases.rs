//! Leases are permits that are given ahead of time. The checkpoint reports each use on a stream,
//! called a ledger, so that it is logged.
//!
//! The decider stores nothing about a lease. A use is evaluated again when it is read, by the
//! policy that gave the lease, since every ledger is shut and drained before the policy changes. A
//! write to a shut ledger fails, and so a checkpoint learns that its leases have ended without
//! being told or waited for.

use std::io::{ErrorKind, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use bulkhead_checkpoint::proto::{Ask, Leases, Role};
use bulkhead_checkpoint::{Channel, ChannelError, MAX_USE_BYTES};
use bulkhead_policy::decision::Decision;
use bulkhead_policy::journal::{Entry, JournaledAsk};
use bulkhead_policy::policy::Policy;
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
/// Uses gather for this long, so that a checkpoint does not wake this process for each.
const GATHERING: Duration = Duration::from_millis(2);
/// The most that one pass reads. It is more than a socket holds, unless its buffer has been raised,
/// and it keeps a flood from delaying other roles for long.
const MAX_READ_BYTES: u64 = 256 << 10;

/// If the log cannot be written, the leases end within this time.
const HEALTH_CHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
/// A ledger is shut after this long without a use, so that an idle box makes no checks.
const IDLE_TIME: Duration = Duration::from_secs(5);

pub(super) struct Ledgers {
    open: Mutex<Vec<Ledger>>,
    /// Lets a box that has never had a ledger skip the lock.
    has_had_one: AtomicBool,
    /// Changed only while both `open` and the policy are locked.
    term: AtomicU64,
}

struct Ledger {
    stream: UnixStream,
    /// The start of a frame whose rest has not arrived.
    unread: Vec<u8>,
}

impl Default for Ledgers {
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
        let granted = asks.iter().map(|ask| is_open && self.standing_permit(policy, ask).is_some());
        Leases { term: self.ledgers.term.load(SeqCst), granted: granted.collect() }
    }

    /// Returns once the ledger has been shut.
    pub fn keep_ledger(&self, channel: Channel) -> Result<(), ChannelError> {
        // The uses in a shut ledger are logged even if the queue is full, so no new ledger opens
        // until there is room.
        let is_well = || self.log.wait_for_room(ROLE).and_then(|()| self.health()).is_ok();
        if !is_well() {
            return Ok(());
        }
        let mut open = lock(&self.ledgers.open);
        self.ledgers.has_had_one.store(true, SeqCst);
        if self.has_stopped.load(SeqCst) {
            return Ok(());
        }
        channel.send(&Leases { term: self.ledgers.term.load(SeqCst), granted: Vec::new() })?;
        let stream = UnixStream::from(channel);
        stream.set_nonblocking(true)?;
        open.push(Ledger { stream: stream.try_clone()?, unread: Vec::new() });
        drop(open);
        let mut last_use = Instant::now();
        while last_use.elapsed() < IDLE_TIME && is_well() {
            let mut source = [PollFd::new(&stream, PollFlags::IN)];
            let _ = poll(&mut source, Some(&HEALTH_CHECK));
            match source.map(|source| source.revents()) {
                [PollFlags::IN] => {
                    self.read_ledgers(&mut lock(&self.ledgers.open));
                    last_use = Instant::now();
                    std::thread::sleep(GATHERING);
                }
                [events] if events.is_empty() => {}
                _ => break,
            }
        }
        drop(stream.shutdown(Shutdown::Both));
        self.read_ledgers(&mut lock(&self.ledgers.open));
        Ok(())
    }

    /// Logs the uses that have arrived, so that each comes before any decision that was asked for
    /// after it.
    pub(super) fn log_uses(&self) {
        if self.ledgers.has_had_one.load(SeqCst) && self.log.has_room(ROLE) {
            self.read_ledgers(&mut lock(&self.ledgers.open));
        }
    }

    /// No ledger is opened until the guard is dropped.
    pub(super) fn end_leases(&self) -> impl Sized + '_ {
        let mut open = lock(&self.ledgers.open);
        // What has been sent can still be read.
        open.iter().for_each(|ledger| drop(ledger.stream.shutdown(Shutdown::Both)));
        while !open.is_empty() {
            self.read_ledgers(&mut open);
        }
        open
    }

    /// Call it while the guard of [`Self::end_leases`] and the policy's are held.
    pub(super) fn begin_term(&self) {
        self.ledgers.term.fetch_add(1, SeqCst);
    }

    fn health(&self) -> Result<(), String> {
        self.history.health().and_then(|()| self.log.health())
    }

    fn read_ledgers(&self, open: &mut Vec<Ledger>) {
        open.retain_mut(|Ledger { stream, unread }| {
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
                None => drop(self.log.refusal(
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
                let (subject, decision) = self.standing_permit(&policy, &ask)?;
                records.push(Record::Journal(Entry::Turn(vec![JournaledAsk::new(
                    ask, &decision, false,
                )])));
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
    fn standing_permit(&self, policy: &Policy, ask: &Ask) -> Option<(Subject, Decision)> {
        if ask.floor.is_some() || ask.intermediate {
            return None;
        }
        let subject = describe(ask, &self.vocabulary.home, |_| false)?;
        roles::check(ROLE, subject.action, ask).ok()?;
        // Each use then has a record, and so counts against the role's part of the log's queue.
        let mut request = Request::check(ask, subject.action, &self.vocabulary)
            .ok()
            .filter(|request| request.exemption == Exemption::None)?;
        policy.label_git_objects(&mut request);
        if policy.remembers(&request) {
            return None;
        }
        // Reading a temporal clause fails here, and that gives a fault, which permits nothing.
        let decision = policy.decide(&request, |_| Err(String::new()));
        matches!(decision, Decision::Permitted(_)).then_some((subject, decision))
    }
}
