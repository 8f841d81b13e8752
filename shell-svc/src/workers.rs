//! Threads for whatever waits on the decider, so that a sandbox's link is always being read.

use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};

const THREADS: usize = 4;

type Work = Box<dyn FnOnce() + Send>;

/// The queue is bounded by the box's processes: each piece of work has one waiting for it.
pub(crate) struct Workers(Sender<Work>);

impl Workers {
    pub fn start() -> std::io::Result<Self> {
        let (queue, queued) = mpsc::channel::<Work>();
        let queued = Arc::new(Mutex::new(queued));
        for _ in 0..THREADS {
            let queued = Arc::clone(&queued);
            let next = move || crate::lock(&queued).recv().ok();
            crate::spawn("worker", move || std::iter::from_fn(next).for_each(|work| work()))?;
        }
        Ok(Self(queue))
    }

    pub fn run(&self, work: impl FnOnce() + Send + 'static) {
        // The workers outlive this sender.
        let _ = self.0.send(Box::new(work));
    }
}
