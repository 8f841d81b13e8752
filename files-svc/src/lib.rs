//! The files checkpoint: serves the governed files, and asks the decider before each use.
//!
//! Trusts the launcher's set-up, the decider's verdicts and the kernel's word on who is calling. Does
//! not trust callers, nor the files themselves, which anything on the host may change at any moment.
//!
//! A call comes in through `fuse` and `view` or, under the portable engine, through `calls`. It is turned
//! into `steps`, and `gate` has them decided after `reach` has applied the floors and the direct grants. Only
//! then is `disk` changed or read.
//!
//! The process may be killed at any moment. The next one carries the view on from `journal` and `parking`.

#[cfg(target_os = "linux")]
mod callers;
mod calls;
#[cfg(target_os = "linux")]
mod connection;
#[cfg(target_os = "linux")]
mod crew;
mod disk;
mod failure;
#[cfg(target_os = "linux")]
mod found;
#[cfg(target_os = "linux")]
mod fresh;
#[cfg(target_os = "linux")]
mod fuse;
mod gate;
#[cfg(target_os = "linux")]
mod handles;
mod hard_links;
#[cfg(target_os = "linux")]
mod journal;
mod leases;
#[cfg(target_os = "linux")]
mod lock_table;
#[cfg(target_os = "linux")]
mod locks;
#[cfg(target_os = "linux")]
mod mounted;
#[cfg(target_os = "linux")]
mod nodes;
#[cfg(target_os = "linux")]
mod parking;
mod reach;
#[cfg(target_os = "linux")]
mod real_locks;
mod spelling;
mod steps;
#[cfg(target_os = "linux")]
mod view;
#[cfg(target_os = "linux")]
mod watcher;

use std::sync::{Mutex, MutexGuard, PoisonError};

use bulkhead_checkpoint::Client;
use bulkhead_checkpoint::proto::{Started, Stop, setup};
use bulkhead_checkpoint::service::{Launch, ServiceError};

/// Serves until the launcher closes its control link.
pub fn serve(launch: Launch) -> Result<(), ServiceError> {
    let Some(setup::Service::Files(setup)) = launch.setup.service else {
        return Err("the files checkpoint was given another service's set-up".into());
    };
    // The caller's umask has been applied to every mode that arrives here.
    rustix::process::umask(rustix::fs::Mode::empty());
    let bus = Client::new(&launch.setup.endpoint)?;
    // Says whether it was asked to stop. Otherwise the launcher or the view is gone.
    let wait = || -> Result<bool, ServiceError> {
        launch.control.send(&Started::default())?;
        Ok(launch.control.receive::<Stop>().is_ok())
    };
    #[cfg(target_os = "linux")]
    if setup.interpreters.is_empty() {
        let notices = bulkhead_checkpoint::Notices::new(&launch.setup.notices);
        let view = mounted::start(setup, bus, notices, launch.descriptors, launch.control.clone())?;
        if wait()? && !view.is_alone {
            view.wait_for_writers();
        }
        return Ok(());
    }
    calls::start(setup, bus, launch.descriptors)?;
    wait().map(drop)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
