//! Stands in for signals. A job is a thread, which cannot be killed, so it checks a flag instead.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use bulkhead_proto::lock;
use rustix::io::Errno;

/// A signal for a job and for all that it has started.
#[derive(Clone, Default)]
pub struct Stop(Arc<Node>);

#[derive(Default)]
struct Node {
    signal: AtomicI32,
    children: Mutex<Vec<Weak<Node>>>,
    /// bashkit's cancellation token, which also ends a utility that never waits.
    token: OnceLock<Arc<AtomicBool>>,
}

impl Stop {
    /// Makes the flag of a job that this one starts. A signal reaches children, but not parents.
    pub fn child(&self) -> Self {
        let child = Self::default();
        let mut children = lock(&self.0.children);
        children.retain(|child| child.strong_count() > 0);
        children.push(Arc::downgrade(&child.0));
        child.0.signal.store(self.0.signal.load(Ordering::SeqCst), Ordering::SeqCst);
        child
    }

    /// Like `child`, and a signal also sets bashkit's cancellation `token`.
    pub fn child_with(&self, token: Arc<AtomicBool>) -> Self {
        let child = self.child();
        let token = child.0.token.get_or_init(|| token);
        token.fetch_or(child.signal().is_some(), Ordering::SeqCst);
        child
    }

    pub fn send(&self, signal: i32) {
        self.0.signal.store(signal, Ordering::SeqCst);
        if let Some(token) = self.0.token.get() {
            token.store(true, Ordering::SeqCst);
        }
        for child in lock(&self.0.children).iter().filter_map(Weak::upgrade) {
            Self(child).send(signal);
        }
    }

    pub fn signal(&self) -> Option<i32> {
        let signal = self.0.signal.load(Ordering::SeqCst);
        (signal != 0).then_some(signal)
    }

    /// Fails if the job has been stopped.
    pub fn check(&self) -> io::Result<()> {
        if self.signal().is_some() { Err(Errno::CANCELED.into()) } else { Ok(()) }
    }
}
