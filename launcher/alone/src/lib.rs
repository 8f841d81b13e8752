//! The command line of each service, and what a service does for itself when it is started by hand.
//!
//! Trusts the operator's config. Has the operator's rights only while it reads that and opens its
//! sockets: the process confines itself before it starts a thread or reads a peer's byte, and then
//! runs the same code as in a box. Cannot confine the client, and says so.

#[cfg(target_os = "linux")]
mod attendant;
#[cfg(target_os = "linux")]
mod client;
#[cfg(target_os = "linux")]
pub mod decider;
#[cfg(target_os = "linux")]
pub mod egress;
#[cfg(target_os = "linux")]
mod entry;
#[cfg(target_os = "linux")]
pub mod files;
#[cfg(target_os = "linux")]
mod guardian;
#[cfg(target_os = "linux")]
mod helper;
#[cfg(target_os = "linux")]
mod keepsake;
#[cfg(target_os = "linux")]
pub mod mcp;
#[cfg(target_os = "linux")]
mod mount;
#[cfg(target_os = "linux")]
mod place;
#[cfg(target_os = "linux")]
pub mod python;
#[cfg(target_os = "linux")]
mod roll;
#[cfg(target_os = "linux")]
pub mod score;
#[cfg(target_os = "linux")]
mod server;
#[cfg(target_os = "linux")]
pub mod shell;

use bulkhead_checkpoint::service::{Launch, ServiceError};
#[cfg(target_os = "linux")]
use entry::{BoxOptions, Result, main, say};

/// A service's own code.
pub type Serve = fn(Launch) -> std::result::Result<(), ServiceError>;

/// Only on Linux can a service confine itself. Elsewhere each is a launcher's.
macro_rules! only_in_a_box {
    ($($name:ident),*) => {$(
        #[cfg(not(target_os = "linux"))]
        pub mod $name {
            pub fn main(serve: crate::Serve) -> std::process::ExitCode {
                bulkhead_checkpoint::service::main(concat!("bulkhead-", stringify!($name)), serve)
            }
        }
    )*};
}
only_in_a_box!(decider, egress, files, mcp, python, score, shell);
