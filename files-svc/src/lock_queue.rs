//! The one thread that takes and releases locks, and the requests that wait for one.
//!
//! A blocked call on the real file cannot be cancelled and would hold the thread, so waiters are retried.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use fuser::{ReplyEmpty, RequestId};
use rustix::io::Errno;

use crate::failure::Failure;
use crate::handles::Handle;
use crate::lock;
use crate::lock_table::{Lock, LockKind};
use crate::view::View;

const RETRY: Duration = Duration::from_millis(5);
/// The kernel reports a close after it has returned, so a lock that was just let go may still be held.
const CLOSING_TIME: Duration = Duration::from_millis(20);
const MAX_WAITERS: usize = 4096;
/// The longest chain of waiters that is searched for a deadlock. The kernel has the same limit.
const MAX_CHAIN: usize = 10;

/// Each message has a process waiting for it, which bounds the queue.
pub(crate) struct LockQueue(Sender<Message>);

pub(crate) enum LockRequest {
    Flock(Arc<Handle>, LockKind),
    Fcntl(Lock),
}

enum Message {
    Take(Waiter),
    Interrupt(RequestId),
}

struct LockThread {
    view: Arc<View>,
    waiters: Vec<Waiter>,
    retry_at: Instant,
}

struct Waiter {
    request: RequestId,
    wanted: LockRequest,
    /// Absent for a caller that waits.
    give_up_at: Option<Instant>,
    reply: ReplyEmpty,
}

impl LockQueue {
    pub fn start(view: Arc<View>) -> io::Result<Self> {
        let (sender, messages) = mpsc::channel();
        let queue = LockThread { view, waiters: Vec::new(), retry_at: Instant::now() };
        std::thread::Builder::new().name("locks".into()).spawn(move || queue.run(&messages))?;
        Ok(Self(sender))
    }

    pub fn take(&self, request: RequestId, wanted: LockRequest, wait: bool, reply: ReplyEmpty) {
        let give_up_at = (!wait).then(|| Instant::now() + CLOSING_TIME);
        // A reply that is dropped gives EIO.
        let _ = self.0.send(Message::Take(Waiter { request, wanted, give_up_at, reply }));
    }

    /// The caller got a signal.
    pub fn interrupt(&self, request: RequestId) {
        let _ = self.0.send(Message::Interrupt(request));
    }
}

impl LockThread {
    fn run(mut self, messages: &Receiver<Message>) {
        loop {
            let message = if self.waiters.is_empty() {
                messages.recv().map_err(RecvTimeoutError::from)
            } else {
                messages.recv_timeout(self.retry_at.saturating_duration_since(Instant::now()))
            };
            match message {
                Ok(Message::Take(waiter)) => self.admit(waiter),
                Ok(Message::Interrupt(request)) => {
                    for waiter in self.waiters.extract_if(.., |waiter| waiter.request == request) {
                        waiter.reply.error(fuser::Errno::EINTR);
                    }
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if self.retry_at <= Instant::now() {
                let waiters = self.waiters.drain(..);
                self.waiters = waiters.filter_map(|waiter| waiter.attempt(&self.view)).collect();
                self.retry_at = Instant::now() + RETRY;
            }
        }
    }

    fn admit(&mut self, waiter: Waiter) {
        let kind = match &waiter.wanted {
            LockRequest::Flock(_, kind) => *kind,
            LockRequest::Fcntl(lock) => lock.kind,
        };
        if let LockRequest::Flock(handle, LockKind::Shared | LockKind::Unlock) = &waiter.wanted
            && *lock(&handle.flock) != Some(LockKind::Unlock)
        {
            // This may end an exclusive lock, so what was written through a mapping must be written back first.
            self.view.drop_pages(handle.opening().node);
        }
        if kind == LockKind::Unlock {
            self.retry_at = Instant::now();
        }
        let Some(waiter) = waiter.attempt(&self.view) else { return };
        if self.would_deadlock(&waiter) {
            waiter.reply.error(fuser::Errno::EDEADLK);
        } else if self.waiters.len() >= MAX_WAITERS {
            waiter.reply.error(fuser::Errno::ENOLCK);
        } else {
            self.waiters.push(waiter);
        }
    }

    /// Whether the holder of its lock waits, perhaps through others, for a lock that it holds itself.
    fn would_deadlock(&self, waiter: &Waiter) -> bool {
        let Some(first) = waiter.awaited_lock() else { return false };
        let mut wanted = first;
        for _ in 0..MAX_CHAIN {
            let Some(holder) = self.view.blocker_in_the_box(wanted) else { return false };
            if holder.owner == first.owner {
                return true;
            }
            let mut awaited = self.waiters.iter().filter_map(Waiter::awaited_lock);
            let Some(next) = awaited.find(|lock| lock.owner == holder.owner) else { return false };
            wanted = next;
        }
        false
    }
}

impl Waiter {
    /// Tries the lock and replies, or returns the waiter if it should wait longer.
    fn attempt(self, view: &View) -> Option<Self> {
        let taken = match &self.wanted {
            LockRequest::Flock(handle, kind) => view.set_flock(handle, *kind),
            LockRequest::Fcntl(lock) => view.set_lock(*lock),
        };
        match taken {
            Err(Failure::Os(Errno::AGAIN)) if self.should_keep_waiting(view) => return Some(self),
            Err(failure) => self.reply.error(failure.into()),
            Ok(()) => self.reply.ok(),
        }
        None
    }

    fn should_keep_waiting(&self, view: &View) -> bool {
        let Some(moment) = self.give_up_at else { return true };
        // Databases routinely try locks that are held, and need the refusal at once.
        let may_be_freed = match &self.wanted {
            LockRequest::Flock(..) => true,
            LockRequest::Fcntl(lock) => {
                view.blocker_in_the_box(lock).is_some_and(|held| view.may_be_closing(&held))
            }
        };
        may_be_freed && Instant::now() < moment
    }

    fn awaited_lock(&self) -> Option<&Lock> {
        match &self.wanted {
            LockRequest::Fcntl(lock) if self.give_up_at.is_none() => Some(lock),
            _ => None,
        }
    }
}
