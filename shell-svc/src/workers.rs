//! Threads for work that waits on another service, so that a sandbox's channel is always being read.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::lock;

/// Enough that those which wait for a hung checkpoint leave some for other commands.
const MAX_THREADS: usize = 128;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

type Work = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(crate) struct Workers(Arc<(Mutex<Queue>, Condvar)>);

/// Bounded by the box's processes: each piece of work has one waiting for it.
#[derive(Default)]
struct Queue {
    work: VecDeque<Work>,
    threads: usize,
    idle: usize,
}

impl Workers {
    pub fn run(&self, work: impl FnOnce() + Send + 'static) {
        let (queue, arrived) = &*self.0;
        let mut queue = lock(queue);
        queue.work.push_back(Box::new(work));
        if queue.work.len() > queue.idle && queue.threads < MAX_THREADS {
            let workers = Self(Arc::clone(&self.0));
            let serve = move || std::iter::from_fn(|| workers.next()).for_each(|work| work());
            match crate::spawn("worker", serve) {
                Ok(()) => queue.threads += 1,
                Err(error) => tracing::error!(%error, "a command must wait for a thread"),
            }
        }
        drop(queue);
        arrived.notify_one();
    }

    /// `None` tells the thread to end. The last one stays.
    fn next(&self) -> Option<Work> {
        let (queue, arrived) = &*self.0;
        let mut queue = lock(queue);
        queue.idle += 1;
        loop {
            let waited =
                arrived.wait_timeout_while(queue, IDLE_TIMEOUT, |queue| queue.work.is_empty());
            queue = waited.unwrap_or_else(PoisonError::into_inner).0;
            let work = queue.work.pop_front();
            if work.is_some() || queue.threads > 1 {
                queue.idle -= 1;
                queue.threads -= usize::from(work.is_none());
                return work;
            }
        }
    }
}
