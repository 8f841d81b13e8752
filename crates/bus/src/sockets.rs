//! The sockets of one role, given the path of its `bus.sock`. Their file names are part of the contract.

use std::path::{Path, PathBuf};

/// The bus itself, as nng names it.
pub fn url(endpoint: &str) -> String {
    format!("ipc://{endpoint}")
}

/// A checkpoint holds a channel to this one open while it runs.
pub fn session(endpoint: &str) -> PathBuf {
    Path::new(endpoint).with_file_name("presence.sock")
}

/// Only the files checkpoint has this one. It carries requests without nng.
pub fn direct(endpoint: &str) -> PathBuf {
    Path::new(endpoint).with_file_name("lane.sock")
}

/// Only the files checkpoint has this one. It carries the uses of leases.
pub fn lease_uses(endpoint: &str) -> PathBuf {
    Path::new(endpoint).with_file_name("ledger.sock")
}

/// Only the gateway has this one. It carries `Telemetry`.
pub fn telemetry(endpoint: &str) -> PathBuf {
    Path::new(endpoint).with_file_name("telemetry.sock")
}

/// Only the files checkpoint of a whole box has this one. It carries `AheadRequest`, which is private.
pub fn ahead(endpoint: &str) -> PathBuf {
    Path::new(endpoint).with_file_name("ahead.sock")
}
