//! The start of every service: read the launcher's set-up, start tracing, say how the start went.

use std::io::{self, IsTerminal};
use std::os::fd::OwnedFd;
use std::process::ExitCode;
use std::sync::Arc;

use bulkhead_wire::proto::{Setup, Started};
use bulkhead_wire::{Link, VERSION};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

pub type ServiceError = Box<dyn std::error::Error + Send + Sync>;

/// What the launcher gave a service.
pub struct Launch {
    pub setup: Setup,
    pub descriptors: Vec<OwnedFd>,
    /// The service sends `Started` here once it serves, and exits when the link closes.
    pub control: Arc<Link>,
}

/// Runs a service. An error from `serve` is passed to the launcher as the reason it cannot run.
pub fn main(name: &str, serve: impl FnOnce(Launch) -> Result<(), ServiceError>) -> ExitCode {
    let Some(launch) = receive_launch() else {
        eprintln!("{name}: this service is started by `bulkhead run`, from the same release");
        return ExitCode::from(2);
    };
    let level = launch.setup.trace_level.parse().unwrap_or(tracing::Level::WARN);
    // Reporting a failed write would panic, and a full disk must be a denial and not a crash.
    tracing_subscriber::fmt()
        .log_internal_errors(false)
        .with_max_level(level)
        .with_writer(io::stderr)
        .finish()
        // A library's own events can quote a header, and so a secret.
        .with(Targets::new().with_target("bulkhead", level))
        .init();

    let control = Arc::clone(&launch.control);
    match serve(launch) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!(%error, "{name} is stopping");
            // The launcher may be gone already.
            let _ =
                control.send(&Started { refused: Some(error.to_string()), ..Started::default() });
            ExitCode::FAILURE
        }
    }
}

fn receive_launch() -> Option<Launch> {
    if io::stdin().is_terminal() {
        return None;
    }
    let control = Link::from_stdin().ok()?;
    let (setup, descriptors) = control.receive_with::<Setup>().ok()?;
    (setup.version == VERSION).then(|| Launch { setup, descriptors, control: Arc::new(control) })
}
