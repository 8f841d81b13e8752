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
/// As far as the kernel looks for a deadlock.
const MAX_CHAIN: usize = 10;

/// Each message has a process waiting for it, which bounds the queue.
pub(crate) struct Locks(Sender<Message>);

pub(crate) enum Wanted {
    Flock(Arc<Handle>, LockKind),
    Fcntl(Lock),
}

enum Message {
    Take(Waiter),
    Interrupt(RequestId),
}

struct Queue {
    view: Arc<View>,
    waiters: Vec<Waiter>,
    retry_at: Instant,
}

struct Waiter {
    request: RequestId,
    wanted: Wanted,
    /// Absent for a caller that waits.
    give_up_at: Option<Instant>,
    reply: ReplyEmpty,
}

impl Locks {
    pub fn start(view: Arc<View>) -> io::Result<Self> {
        let (sender, messages) = mpsc::channel();
        let queue = Queue { view, waiters: Vec::new(), retry_at: Instant::now() };
        std::thread::Builder::new().name("locks".into()).spawn(move || queue.run(&messages))?;
        Ok(Self(sender))
    }

    pub fn take(&self, request: RequestId, wanted: Wanted, wait: bool, reply: ReplyEmpty) {
        let give_up_at = (!wait).then(|| Instant::now() + CLOSING_TIME);
        // A reply that is dropped gives EIO.
        let _ = self.0.send(Message::Take(Waiter { request, wanted, give_up_at, reply }));
    }

    /// The caller got a signal.
    pub fn interrupt(&self, request: RequestId) {
        let _ = self.0.send(Message::Interrupt(request));
    }
}

impl Queue {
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
            Wanted::Flock(_, kind) => *kind,
            Wanted::Fcntl(lock) => lock.kind,
        };
        if let Wanted::Flock(handle, LockKind::Shared | LockKind::Unlock) = &waiter.wanted
            && *lock(&handle.flock) != Some(LockKind::Unlock)
        {
            // It may end an exclusive lock, under which a mapping was written.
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
    /// Replies, or gives itself back to wait longer.
    fn attempt(self, view: &View) -> Option<Self> {
        let taken = match &self.wanted {
            Wanted::Flock(handle, kind) => view.set_flock(handle, *kind),
            Wanted::Fcntl(lock) => view.set_lock(*lock),
        };
        match taken {
            Err(Failure::Os(Errno::AGAIN)) if self.is_patient(view) => return Some(self),
            Err(failure) => self.reply.error(failure.into()),
            Ok(()) => self.reply.ok(),
        }
        None
    }

    fn is_patient(&self, view: &View) -> bool {
        let Some(moment) = self.give_up_at else { return true };
        // A database tries locks that are taken as a matter of course, and must hear so at once.
        let may_be_freed = match &self.wanted {
            Wanted::Flock(..) => true,
            Wanted::Fcntl(lock) => {
                view.blocker_in_the_box(lock).is_some_and(|held| view.may_be_closing(&held))
            }
        };
        may_be_freed && Instant::now() < moment
    }

    fn awaited_lock(&self) -> Option<&Lock> {
        match &self.wanted {
            Wanted::Fcntl(lock) if self.give_up_at.is_none() => Some(lock),
            _ => None,
        }
    }
}
