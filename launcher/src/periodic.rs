//! Runs a task on a thread of its own while the box's job runs.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use nix::sys::signal::{SigSet, SigmaskHow};

const INTERVAL: Duration = Duration::from_millis(250);

/// Repeats the task. It starts a thread, so the supervisor must have been forked.
pub(crate) fn during<T>(task: Option<impl FnMut() + Send>, job: impl FnOnce() -> T) -> T {
    let Some(mut task) = task else { return job() };
    let (running, ended) = mpsc::channel::<()>();
    let repeat = move || {
        while ended.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
            task();
        }
    };
    beside(repeat, || {
        let result = job();
        drop(running);
        result
    })
}

/// The job must make the task end. If no thread can be started, the job runs without the task.
pub(crate) fn beside<T>(task: impl FnOnce() + Send, job: impl FnOnce() -> T) -> T {
    std::thread::scope(|scope| {
        // The thread inherits this mask, and so takes no signal that is meant for the job.
        if let Ok(usual) = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK) {
            drop(std::thread::Builder::new().name("periodic".into()).spawn_scoped(scope, task));
            let _ = usual.thread_set_mask();
        }
        job()
    })
}
