//! Passes renewals of an agent's log-in between the box and the operator while the box runs.
//!
//! A renewal voids the old tokens. So another run, or the agent outside, needs it before this box stops.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use bulkhead_config::Config;
use bulkhead_preset::Preset;
use nix::sys::signal::{SigSet, SigmaskHow};

const INTERVAL: Duration = Duration::from_millis(500);

/// It starts a thread, so the keeper must have been forked.
pub(crate) fn exchange_during<T>(
    preset: Option<&Preset>,
    config: &Config,
    job: impl FnOnce() -> T,
) -> T {
    let Some(preset) = preset.filter(|preset| preset.lends_login()) else { return job() };
    let (running, ended) = mpsc::channel::<()>();
    let exchange = move || {
        while ended.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
            // The exchange at the box's end reports a failure that lasts.
            let _ = preset.exchange_login(config);
        }
    };
    std::thread::scope(|scope| {
        // The thread inherits this mask, and so takes no signal that is meant for the job. If
        // there is no thread, the renewal is passed on at the box's end.
        if let Ok(usual) = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK) {
            drop(std::thread::Builder::new().name("login".into()).spawn_scoped(scope, exchange));
            let _ = usual.thread_set_mask();
        }
        let result = job();
        drop(running);
        result
    })
}
