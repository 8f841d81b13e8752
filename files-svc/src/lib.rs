//! The files checkpoint: serves the governed files, and asks the decider before each use.
//!
//! Trusts the launcher's set-up, the decider's verdicts and the kernel's word on who is calling. Does
//! not trust callers, nor the files themselves, which anything on the host may change at any moment.
//!
//! A call comes in through `fuse` and `view` or, under the portable engine, through `calls`. `accesses` lists the
//! permissions that it needs. `enforcer` checks each against `static_acl` (hard denies and direct grants) and then asks
//! the decider. Only then does `disk` change or read the file. The view first saves what a change would destroy.
//! Where a `@mask` or `@review` rule applies, the view works on one of `substitutes` in place of the host's file.
//! `watcher` sees edits that are made outside the box, and `events` passes them on to watchers inside it.
//! A folder that is decided `ahead` is mounted over the view, and no call on it comes here.
//!
//! The process may be killed at any moment. Its successor restores the view from `journal` and `fd_store`.

mod accesses;
#[cfg(target_os = "linux")]
mod ahead;
#[cfg(target_os = "linux")]
mod callers;
mod calls;
mod case_folding;
#[cfg(target_os = "linux")]
mod connection;
mod disk;
#[cfg(target_os = "linux")]
mod edits;
mod enforcer;
#[cfg(target_os = "linux")]
mod events;
mod failure;
#[cfg(target_os = "linux")]
mod fd_store;
#[cfg(target_os = "linux")]
mod fuse;
#[cfg(target_os = "linux")]
mod handles;
mod hard_links;
#[cfg(target_os = "linux")]
mod journal;
#[cfg(target_os = "linux")]
mod late_close;
mod leases;
#[cfg(target_os = "linux")]
mod lock_queue;
#[cfg(target_os = "linux")]
mod lock_table;
#[cfg(target_os = "linux")]
mod mounted;
#[cfg(target_os = "linux")]
mod newly_created;
#[cfg(target_os = "linux")]
mod nodes;
#[cfg(target_os = "linux")]
mod own_changes;
#[cfg(target_os = "linux")]
mod pinned_file;
#[cfg(target_os = "linux")]
mod reader_pool;
#[cfg(target_os = "linux")]
mod real_locks;
#[cfg(target_os = "linux")]
mod reviewer;
mod static_acl;
#[cfg(target_os = "linux")]
mod steps;
#[cfg(target_os = "linux")]
mod substitutes;
#[cfg(target_os = "linux")]
mod view;
#[cfg(target_os = "linux")]
mod watcher;

use bulkhead_checkpoint::Client;
use bulkhead_checkpoint::lock;
use bulkhead_checkpoint::proto::{Started, Stop, setup};
use bulkhead_checkpoint::service::{Launch, ServiceError};

/// Serves until the launcher closes the control channel.
pub fn serve(launch: Launch) -> Result<(), ServiceError> {
    #[cfg(target_os = "linux")]
    if let Some(setup::Service::Events(setup)) = launch.setup.service.clone() {
        return events::service::serve(launch, setup.view.as_ref());
    }
    let Some(setup::Service::Files(setup)) = launch.setup.service else {
        return Err("the files checkpoint was given another service's set-up".into());
    };
    // The caller's umask has been applied to every mode that arrives here.
    rustix::process::umask(rustix::fs::Mode::empty());
    let bus = Client::new(&launch.setup.endpoint)?;
    // Returns true if the launcher asked this service to stop, and false if the launcher or the view is gone.
    let wait = || -> Result<bool, ServiceError> {
        launch.control.send(&Started::default())?;
        Ok(launch.control.receive::<Stop>().is_ok())
    };
    #[cfg(target_os = "linux")]
    if setup.interpreters.is_empty() {
        let notices = bulkhead_checkpoint::Notices::new(&launch.setup.notices);
        let ahead = ahead::Ahead::new(&setup, &launch.setup.endpoint, launch.setup.restarts > 0);
        let view =
            mounted::start(setup, bus, ahead, notices, launch.descriptors, launch.control.clone())?;
        if wait()? && !view.is_standalone {
            view.wait_for_writers();
        }
        view.finish_reviews();
        view.finish_ahead();
        view.finish_saving();
        view.prepare_to_exit();
        return Ok(());
    }
    calls::start(setup, bus, launch.descriptors)?;
    wait().map(drop)
}
