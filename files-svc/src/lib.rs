//! The files checkpoint: serves the governed view over FUSE, and asks the decider before each use.
//!
//! Trusts the launcher's set-up, the decider's verdicts and the kernel's word on who is calling. Does
//! not trust callers, nor the files themselves, which anything on the host may change at any moment.
//!
//! A call comes in through `fuse`. `view` turns it into steps and `gate` has them decided, after
//! `reach` has applied the floors and the direct grants. Only then is `disk` changed or read.

mod callers;
mod disk;
mod failure;
mod fresh;
mod fuse;
mod gate;
mod handles;
mod hard_links;
mod locks;
mod nodes;
mod reach;
mod view;
mod watcher;

use std::os::fd::OwnedFd;
use std::process::ExitCode;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bulkhead_bus::proto::{Started, Stop, setup};
use bulkhead_bus::service::{self, Launch, ServiceError};
use bulkhead_bus::{Client, Notices};
use fuser::{Config, Session, SessionACL};

/// Enough that a slow disk or a held denial does not stop every other caller.
const THREADS: usize = 6;

/// Serves the view until the launcher closes its control link.
pub fn main() -> ExitCode {
    service::main("bulkhead-files", serve)
}

fn serve(launch: Launch) -> Result<(), ServiceError> {
    let Some(setup::Service::Files(setup)) = launch.setup.service else {
        return Err("the files checkpoint was given another service's set-up".into());
    };
    let Ok([device, _memory]) = <[OwnedFd; 2]>::try_from(launch.descriptors) else {
        return Err("the files checkpoint needs two descriptors: the device and its memory".into());
    };
    // The kernel has applied the caller's umask to every mode that arrives here.
    rustix::process::umask(rustix::fs::Mode::empty());
    let view = Arc::new(view::View::new(setup, Client::new(&launch.setup.endpoint)?)?);
    let server = fuse::Server::new(Arc::clone(&view), Notices::new(&launch.setup.notices));
    let mut config = Config::default();
    config.n_threads = Some(THREADS);
    let session = Session::from_fd(server, device, SessionACL::All, config)?;
    view.follow_outside_edits(session.notifier())?;

    let control = Arc::clone(&launch.control);
    std::thread::Builder::new().name("session".into()).spawn(move || {
        if let Err(error) = session.run() {
            tracing::error!(%error, "the view is no longer served");
        }
        control.close();
    })?;
    launch.control.send(&Started::default())?;
    drop(launch.control.receive::<Stop>());
    Ok(())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
