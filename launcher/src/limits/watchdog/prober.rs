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

type Question = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(super) struct Prober {
    worker: Option<(Sender<Question>, JoinHandle<()>)>,
    /// The threads whose measurement has not returned, by the pid that each waits for.
    stuck: HashMap<i32, JoinHandle<()>>,
}

impl Prober {
    /// A process that left a question unanswered is asked no other until it answers.
    pub fn ask<T: Send + 'static>(
        &mut self,
        process: &Process,
        question: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        self.stuck.retain(|_, thread| !thread.is_finished());
        if self.stuck.contains_key(&process.pid) || self.stuck.len() >= MAX_STUCK {
            return None;
        }
        let (questions, thread) = self.worker.take().or_else(start_worker)?;
        let (answer, answers) = mpsc::channel();
        questions.send(Box::new(move || drop(answer.send(question())))).ok()?;
        let timeout = PROBE_TIMEOUT + Duration::from_millis(process.at_most() / SLOWEST_WALK);
        let answer = answers.recv_timeout(timeout).ok();
        match answer {
            Some(_) => self.worker = Some((questions, thread)),
            None => drop(self.stuck.insert(process.pid, thread)),
        }
        answer
    }
}

fn start_worker() -> Option<(Sender<Question>, JoinHandle<()>)> {
    let (questions, asked) = mpsc::channel::<Question>();
    let thread = Builder::new().spawn(|| asked.into_iter().for_each(|question| question())).ok()?;
    Some((questions, thread))
}
