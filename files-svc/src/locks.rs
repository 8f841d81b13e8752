//! `flock`, taken on the real file so that it holds against the host too.
//!
//! A blocked `flock` cannot be cancelled and would hold a serving thread, so waiters are retried.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fuser::{ReplyEmpty, RequestId};
use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use crate::failure::Failure;
use crate::handles::Handle;
use crate::lock;

const RETRY: Duration = Duration::from_millis(5);
/// The kernel reports a close after it has returned, so a lock that was just let go may still be held.
const CLOSING_TIME: Duration = Duration::from_millis(20);
const MAX_WAITERS: usize = 4096;

#[derive(Default, Clone)]
pub(crate) struct Locks(Arc<Mutex<Queue>>);

#[derive(Default)]
struct Queue {
    waiters: Vec<Waiter>,
    retrying: bool,
}

struct Waiter {
    request: RequestId,
    handle: Arc<Handle>,
    operation: FlockOperation,
    give_up_at: Option<Instant>,
    reply: ReplyEmpty,
}

impl Locks {
    pub fn take(
        &self,
        request: RequestId,
        handle: Arc<Handle>,
        kind: i32,
        wait: bool,
        reply: ReplyEmpty,
    ) {
        let operation = match kind {
            libc::F_RDLCK => FlockOperation::NonBlockingLockShared,
            libc::F_WRLCK => FlockOperation::NonBlockingLockExclusive,
            _ => FlockOperation::NonBlockingUnlock,
        };
        let give_up_at = (!wait).then(|| Instant::now() + CLOSING_TIME);
        let Some(waiter) = (Waiter { request, handle, operation, give_up_at, reply }).attempt()
        else {
            return;
        };
        let mut queue = lock(&self.0);
        if !queue.retrying {
            let locks = self.clone();
            let thread = std::thread::Builder::new().name("locks".into());
            queue.retrying = thread.spawn(move || locks.retry()).is_ok();
        }
        match queue.retrying && queue.waiters.len() < MAX_WAITERS {
            true => queue.waiters.push(waiter),
            false => waiter.reply.error(fuser::Errno::ENOLCK),
        }
    }

    /// The caller got a signal.
    pub fn interrupt(&self, request: RequestId) {
        for waiter in lock(&self.0).waiters.extract_if(.., |waiter| waiter.request == request) {
            waiter.reply.error(fuser::Errno::EINTR);
        }
    }

    fn retry(&self) {
        loop {
            std::thread::sleep(RETRY);
            let mut queue = lock(&self.0);
            queue.waiters = queue.waiters.drain(..).filter_map(Waiter::attempt).collect();
            if queue.waiters.is_empty() {
                queue.retrying = false;
                return;
            }
        }
    }
}

impl Waiter {
    /// Replies, or gives itself back to wait longer.
    fn attempt(self) -> Option<Self> {
        let patient = self.give_up_at.is_none_or(|moment| Instant::now() < moment);
        match flock(&self.handle.file, self.operation) {
            Err(Errno::WOULDBLOCK) if patient => return Some(self),
            Err(errno) => self.reply.error(Failure::from(errno).into()),
            Ok(()) => self.reply.ok(),
        }
        None
    }
}
