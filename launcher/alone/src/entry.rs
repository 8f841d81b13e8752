//! Tells a service that a launcher has started from one that is started by hand.

use std::path::PathBuf;
use std::process::ExitCode;

use bulkhead_checkpoint::service;
use bulkhead_launcher::alone::print;
use bulkhead_sandbox::Service;
use clap::{Args, Parser};

use crate::Serve;

pub(crate) type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Args)]
pub(crate) struct BoxOptions {
    /// The box's box.toml
    #[arg(long, value_name = "FILE")]
    pub config: PathBuf,
}

/// With no argument, the service is a launcher's.
pub(crate) fn main<Options: Parser>(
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
pub(crate) fn say(service: Service, text: &str) {
    let text = format!("bulkhead-{}: {text}", service.name());
    print(&text.lines().map(String::from).collect::<Vec<_>>());
}
