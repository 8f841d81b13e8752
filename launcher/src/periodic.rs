//! Repeats a task on a thread of its own while the box's job runs.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use nix::sys::signal::{SigSet, SigmaskHow};

const INTERVAL: Duration = Duration::from_millis(250);

/// It starts a thread, so the supervisor must have been forked. If none can be started, the job runs without the task.
pub(crate) fn during<T>(task: Option<impl FnMut() + Send>, job: impl FnOnce() -> T) -> T {
    let Some(mut task) = task else { return job() };
    let (running, ended) = mpsc::channel::<()>();
    let repeat = move || {
        while ended.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
            task();
        }
    };
    std::thread::scope(|scope| {
        // The thread inherits this mask, and so takes no signal that is meant for the job.
        if let Ok(usual) = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK) {
            drop(std::thread::Builder::new().name("periodic".into()).spawn_scoped(scope, repeat));
            let _ = usual.thread_set_mask();
        }
        let result = job();
        drop(running);
        result
    })
}
