//! Makes measurements on another thread, and gives up on one that does not return.

use std::collections::HashMap;
use std::sync::mpsc::{self, Sender};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use super::process_scan::Process;

const PROBE_TIMEOUT: Duration = Duration::from_millis(100);
/// The slowest walk of a process's pages, in bytes a millisecond. A large process takes time even with no lock in the
/// way.
const SLOWEST_WALK: u64 = 8 << 20;
const MAX_STUCK: usize = 32;

type Measurement = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(super) struct Prober {
    worker: Option<(Sender<Measurement>, JoinHandle<()>)>,
    /// The threads whose measurement has not returned, by the pid that each waits for.
    stuck: HashMap<i32, JoinHandle<()>>,
}

impl Prober {
    /// Returns `None` if the measurement times out. That process is then not measured again until the stuck
    /// measurement returns.
    pub fn measure<T: Send + 'static>(
        &mut self,
        process: &Process,
        measurement: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        self.stuck.retain(|_, thread| !thread.is_finished());
        if self.stuck.contains_key(&process.pid) || self.stuck.len() >= MAX_STUCK {
            return None;
        }
        let (sender, thread) = self.worker.take().or_else(start_worker)?;
        let (reply, results) = mpsc::channel();
        sender.send(Box::new(move || drop(reply.send(measurement())))).ok()?;
        let timeout = PROBE_TIMEOUT + Duration::from_millis(process.at_most() / SLOWEST_WALK);
        let result = results.recv_timeout(timeout).ok();
        match result {
            Some(_) => self.worker = Some((sender, thread)),
            None => drop(self.stuck.insert(process.pid, thread)),
        }
        result
    }
}

fn start_worker() -> Option<(Sender<Measurement>, JoinHandle<()>)> {
    let (sender, receiver) = mpsc::channel::<Measurement>();
    let thread =
        Builder::new().spawn(|| receiver.into_iter().for_each(|measurement| measurement())).ok()?;
    Some((sender, thread))
}
