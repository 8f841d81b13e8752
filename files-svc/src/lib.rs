//! The files checkpoint: serves the governed view over FUSE, and asks the decider before each use.
//!
//! Trusts the launcher's set-up, the decider's verdicts and the kernel's word on who is calling. Does
//! not trust callers, nor the files themselves, which anything on the host may change at any moment.
//!
//! A call comes in through `fuse`. `view` turns it into steps and `gate` has them decided, after
//! `reach` has applied the floors and the direct grants. Only then is `disk` changed or read.
//!
//! The process may be killed at any moment. The next one carries on from `journal` and `parking`.

mod callers;
mod connection;
mod disk;
mod failure;
mod fresh;
mod fuse;
mod gate;
mod handles;
mod hard_links;
mod journal;
mod locks;
mod nodes;
mod parking;
mod reach;
mod view;
mod watcher;

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bulkhead_bus::proto::{Started, Stop, setup};
use bulkhead_bus::service::{self, Launch, ServiceError};
use bulkhead_bus::{Client, Notices};
use fuser::Config;

/// Enough that a slow disk or a held denial does not stop every other caller.
const THREADS: usize = 6;

/// Serves the view until the launcher closes its control link.
pub fn serve(launch: Launch) -> Result<(), ServiceError> {
    let Some(setup::Service::Files(setup)) = launch.setup.service else {
        return Err("the files checkpoint was given another service's set-up".into());
    };
    let Ok([device, memory, entrance, exit]) = <[OwnedFd; 4]>::try_from(launch.descriptors) else {
        return Err(
            "the files checkpoint needs the device, its memory and a pair of sockets".into()
        );
    };
    // The kernel has applied the caller's umask to every mode that arrives here.
    rustix::process::umask(rustix::fs::Mode::empty());
    let (bus, parking) =
        (Client::new(&launch.setup.endpoint)?, parking::Parking::new(entrance, exit));
    let view = Arc::new(view::View::new(setup, bus, memory.into(), parking)?);
    let server = fuse::Server::new(Arc::clone(&view), Notices::new(&launch.setup.notices));
    let mut config = Config::default();
    config.n_threads = Some(THREADS);
    let session = connection::open(server, device, config, &*view)?;
    view.follow_outside_edits(session.notifier())?;
    service::set_probe(move || view.probe());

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
