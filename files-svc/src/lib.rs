//! The files checkpoint.

use std::process::ExitCode;

/// Serves the view until the launcher closes its control link.
pub fn main() -> ExitCode {
    bulkhead_bus::service::main("bulkhead-files", |_| Err("the view cannot be served".into()))
}
