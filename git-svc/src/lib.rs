//! The git checkpoint: decides `git:fetch`, and `git:push` for each ref of what is really sent.
//!
//! Trusts the launcher, and the gateway to name the remote that a request goes to. Trusts no byte of a push, and no
//! call from the box. It holds no credential: the launcher runs ssh and signs, and the gateway adds a log-in.
//!
//! `calls` serves git in the box, and `exchanges` serves the gateway. Both hand a push to `push`, which reads it with
//! `commands` and `pack`, and asks `ancestry` whether it loses commits.

mod ancestry;
mod calls;
mod checkpoint;
mod commands;
mod exchanges;
mod pack;
mod push;
mod ssh;
#[cfg(test)]
mod tests;

use std::os::unix::net::UnixListener;
use std::sync::Arc;

use bulkhead_checkpoint::Client;
use bulkhead_checkpoint::proto::{Started, setup};
use bulkhead_checkpoint::service::{self, Launch, ServiceError};

use crate::checkpoint::Checkpoint;

/// The limit for each of the two listeners. A further connection is closed.
const MAX_CONNECTIONS: usize = 64;

pub fn serve(launch: Launch) -> Result<(), ServiceError> {
    let Some(setup::Service::Git(setup)) = launch.setup.service else {
        return Err("the set-up is for another service".into());
    };
    let [calls, exchanges] =
        launch.descriptors.try_into().map_err(|_| "the set-up needs two descriptors")?;
    // A checkpoint that was killed has left its packs.
    for entry in std::fs::read_dir(&setup.spool_folder)? {
        std::fs::remove_file(entry?.path())?;
    }
    let checkpoint = Arc::new(Checkpoint { bus: Client::new(&launch.setup.endpoint)?, setup });
    let for_the_gateway = Arc::clone(&checkpoint);
    std::thread::Builder::new().name("exchanges".into()).spawn(move || {
        let serve = move |gateway| exchanges::serve(&for_the_gateway, &gateway);
        service::accept(&UnixListener::from(exchanges), MAX_CONNECTIONS, |_| (), serve);
    })?;
    launch.control.send(&Started::default())?;
    let serve = move |client| calls::serve(&checkpoint, &client);
    service::accept(&UnixListener::from(calls), MAX_CONNECTIONS, |_| (), serve);
    Ok(())
}
