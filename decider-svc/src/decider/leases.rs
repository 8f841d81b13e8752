//! Permits that are given ahead of time, and the ledgers in which their uses arrive to be logged.
//!
//! Nothing is kept of a lease. A use is judged again when it is read, by the policy that gave the lease, since
//! every ledger is shut and emptied before the policy changes. A shut ledger takes no more, and so a checkpoint
//! learns that its leases have ended without being told or waited for.

use std::io::{ErrorKind, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use bulkhead_checkpoint::proto::{Ask, Leases, Role};
use bulkhead_checkpoint::{Channel, ChannelError, MAX_USE_BYTES};
use prost::Message;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Decider;
use crate::journal::{Entry, Heard};
use crate::policy::Policy;
use crate::request::{Exemption, Request, describe};
use crate::ruling::Ruling;
use crate::telemetry::{Offence, Record, Subject};
use crate::{lock, roles};

/// The only one that is given leases.
const ROLE: Role = Role::Files;
/// Uses gather for this long, so that a checkpoint does not wake this process for each.
const GATHERING: Duration = Duration::from_millis(2);
/// More than a socket holds, unless its buffer has been raised. So a flood delays no other role for long.
const MAX_READ_BYTES: u64 = 256 << 10;

/// A log that cannot be written ends the leases within this.
const HEALTH_CHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
/// A ledger is shut after this long without a use, so that an idle box makes no checks.
const IDLE_TIME: Duration = Duration::from_secs(5);

pub(super) struct Ledgers {
    open: Mutex<Vec<Ledger>>,
    /// Spares the lock to a box that has never had one.
    has_had_one: AtomicBool,
    /// Changed only while both `open` and the policy are locked.
    term: AtomicU64,
}

struct Ledger {
    stream: UnixStream,
    /// The beginning of a frame.
    unread: Vec<u8>,
}

impl Default for Ledgers {
    /// A lease from an earlier run of the decider must not fit this run's ledgers.
    fn default() -> Self {
        Self {
            open: Mutex::default(),
            has_had_one: false.into(),
            term: fastrand::u64(..1 << 62).into(),
        }
    }
}

impl Decider {
    pub(super) fn foresee(&self, policy: &Policy, role: Role, asks: &[Ask]) -> Leases {
        let is_open = role == ROLE && self.health().is_ok();
        let granted = asks.iter().map(|ask| is_open && self.standing_permit(policy, ask).is_some());
        Leases { term: self.ledgers.term.load(SeqCst), granted: granted.collect() }
    }

    /// Returns once the ledger has been shut.
    pub fn keep_ledger(&self, link: Channel) -> Result<(), ChannelError> {
        // What a shut ledger holds is logged whatever the room, so no more may follow without it.
        let is_well = || self.log.wait_for_room(ROLE).and_then(|()| self.health()).is_ok();
        if !is_well() {
            return Ok(());
        }
        let mut open = lock(&self.ledgers.open);
        self.ledgers.has_had_one.store(true, SeqCst);
        if self.has_stopped.load(SeqCst) {
            return Ok(());
        }
        link.send(&Leases { term: self.ledgers.term.load(SeqCst), granted: Vec::new() })?;
        let stream = UnixStream::from(link);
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

    /// So that the log has each use before any decision that was asked for after it.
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
                    Offence::Malformed,
                    "its ledger holds what no lease covers",
                )),
            }
            drop(stream.shutdown(Shutdown::Both));
            false
        });
    }

    /// How many bytes were whole frames. `None` at one that is wrong, after those before it have been logged.
    fn log_frames(&self, bytes: &[u8]) -> Option<usize> {
        let (policy, mut rest) = (self.policy(), bytes);
        let mut records = Vec::new();
        let mut read = || {
            while let Some((length, after)) = rest.split_first_chunk() {
                let length =
                    Some(u32::from_le_bytes(*length) as usize).filter(|it| *it <= MAX_USE_BYTES)?;
                let Some((frame, after)) = after.split_at_checked(length) else { break };
                let ask = Ask::decode(frame).ok()?;
                let (subject, ruling) = self.standing_permit(&policy, &ask)?;
                records.push(Record::Journal(Entry::Turn(vec![Heard::new(ask, &ruling, false)])));
                records.push(Record::Decision { subject, ruling });
                rest = after;
            }
            Some(bytes.len() - rest.len())
        };
        let taken = read();
        self.shares.get(&ROLE).inspect(|share| share.count_uses(records.len() / 2));
        self.log.push_for(ROLE, records);
        taken
    }

    /// The permit, if no past event has a part in it, and no event of this request could have one in another verdict.
    fn standing_permit(&self, policy: &Policy, ask: &Ask) -> Option<(Subject, Ruling)> {
        let subject = describe(ask, &self.vocabulary.home, |_| false)
            .filter(|_| ask.floor.is_none() && !ask.intermediate)?;
        roles::check(ROLE, subject.action, ask).ok()?;
        // Each use then has a record, and so counts against the role's share of the log.
        let mut request = Request::check(ask, subject.action, &self.vocabulary)
            .ok()
            .filter(|request| request.exemption == Exemption::None)?;
        policy.label_git_objects(&mut request);
        if policy.remembers(&request) {
            return None;
        }
        // The error is a fault, which permits nothing.
        let ruling = policy.judge(&request, |_| Err(String::new()));
        matches!(ruling, Ruling::Permitted(_)).then_some((subject, ruling))
    }
}
