//! The table of running sandboxes and their jobs. Each sandbox is reached through one channel to its init.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use bulkhead_checkpoint::Channel;
use bulkhead_checkpoint::proto::{SignalJob, ToInit, to_init};

use crate::error::SandboxEnded;
use crate::job::{Job, Place};
use crate::lock;
use crate::notices::Receipt;

pub(crate) struct Sandboxes {
    /// The channel to the launcher. It is locked from a request to its answer.
    pub launcher: Mutex<Arc<Channel>>,
    pub running: Mutex<HashMap<u64, Arc<Sandbox>>>,
    /// Numbers sandboxes and jobs.
    next_number: AtomicU64,
}

pub(crate) struct Sandbox {
    pub place: Place,
    pub channel: Channel,
    /// The jobs by number or, once the sandbox has ended, the reason why.
    pub jobs: Mutex<Result<HashMap<u64, Arc<Job>>, SandboxEnded>>,
    /// Notices that init has yet to print.
    pub receipts: Mutex<HashMap<u64, Arc<Receipt>>>,
    /// The serials of the execs that await a ruling.
    pub undecided: Mutex<HashSet<u64>>,
}

/// A job that init was asked to start.
pub(crate) struct RunningJob {
    pub sandbox: Arc<Sandbox>,
    pub job: u64,
}

impl Sandboxes {
    /// Sandboxes and jobs outlive this process, so each restart uses its own range of numbers.
    pub fn new(launcher: Arc<Channel>, restarts: u32) -> Self {
        Self {
            launcher: Mutex::new(launcher),
            running: Mutex::default(),
            next_number: AtomicU64::new(u64::from(restarts) << 40 | 1),
        }
    }

    pub fn get(&self, id: u64) -> Option<Arc<Sandbox>> {
        lock(&self.running).get(&id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        lock(&self.running).values().cloned().collect()
    }

    /// The portable engine traces nothing, so the newest job is the best guess at who made a request. MCP servers are
    /// left out, since their errors go to a log.
    pub fn with_newest_job(&self) -> Option<Arc<Sandbox>> {
        let newest =
            |sandbox: &Arc<Sandbox>| lock(&sandbox.jobs).as_ref().ok()?.keys().max().copied();
        self.all()
            .into_iter()
            .filter(|sandbox| !matches!(sandbox.place, Place::Mcp(_)))
            .max_by_key(newest)
    }

    pub fn next_number(&self) -> u64 {
        self.next_number.fetch_add(1, Ordering::Relaxed)
    }
}

impl Sandbox {
    pub fn send(&self, body: to_init::Body) {
        if self.channel.send(&ToInit { body: Some(body) }).is_err() {
            // Init then exits, and the kernel ends every process that was waiting on it.
            self.channel.close();
        }
    }

    pub fn job(&self, number: u64) -> Option<Arc<Job>> {
        lock(&self.jobs).as_ref().ok()?.get(&number).cloned()
    }
}

impl RunningJob {
    /// Tells init that the client has gone, so that it closes the descriptors that it stores for the job.
    pub fn release(&self) {
        self.sandbox.send(to_init::Body::Release(self.job));
    }

    pub fn signal(&self, number: i32) {
        if self.sandbox.job(self.job).is_some() {
            self.sandbox.send(to_init::Body::Signal(SignalJob { job: self.job, number }));
        }
    }
}
