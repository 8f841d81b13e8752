//! The command line of each service, and what a service does for itself when it is started by hand.
//!
//! Trusts the operator's config. Has the operator's rights only while it reads that and opens its
//! sockets: the process confines itself before it starts a thread or reads a peer's byte, and then
//! runs the same code as in a box. Cannot confine the client, and says so.

mod attendant;
mod client;
pub mod decider;
pub mod egress;
pub mod files;
mod guardian;
mod helper;
mod keepsake;
pub mod mcp;
mod mount;
mod place;
pub mod python;
mod roll;
mod server;
pub mod shell;

use std::path::PathBuf;
use std::process::ExitCode;

use bulkhead_bus::service::{self, Launch, ServiceError};
use bulkhead_launcher::alone::print;
use bulkhead_sandbox::Service;
use clap::{Args, Parser};

/// A service's own code.
pub type Serve = fn(Launch) -> std::result::Result<(), ServiceError>;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Args)]
struct BoxOptions {
    /// The box's box.toml
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
}

/// With no argument, the service is a launcher's.
fn main<Options: Parser>(
    service: Service,
    serve: Serve,
    by_hand: impl FnOnce(Options) -> Result<ExitCode>,
) -> ExitCode {
    if std::env::args_os().len() <= 1 {
        return service::main(&format!("bulkhead-{}", service.name()), serve);
    }
    by_hand(Options::parse()).unwrap_or_else(|error| {
        say(service, &format!("error: {error}"));
        ExitCode::FAILURE
    })
}

/// On standard error, since a broker's output is its client's.
fn say(service: Service, text: &str) {
    let text = format!("bulkhead-{}: {text}", service.name());
    print(&text.lines().map(String::from).collect::<Vec<_>>());
}
