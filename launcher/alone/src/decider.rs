//! `bulkhead-decider`.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use bulkhead_checkpoint::proto::{Recorded, setup};
use bulkhead_checkpoint::{Channel, text};
use bulkhead_config::{BoxDir, BoxDirError, Config};
use bulkhead_launcher::alone::{self, Part, StandalonePlan};
use bulkhead_sandbox::Service;
use clap::Parser;

use crate::attendant::{Attendant, Signals, Start};
use crate::{BoxOptions, Result, Serve, helper, place};

/// In `RUN`.
const MEMORY: &str = "decider.memory";

/// Bulkhead's decider: gives every verdict, and keeps the box's history and log
///
/// Started by hand, it holds the box directory and answers the checkpoints that are started with the
/// same config, such as bulkhead-egress and bulkhead-mcp. `bulkhead log`, `status`, `approve` and
/// `policy` work with it. It confines itself. The checkpoints' clients are NOT
/// confined, and can go round them.
#[derive(Parser)]
#[command(name = "bulkhead-decider", version)]
struct Options {
    #[command(flatten)]
    of_box: BoxOptions,
    /// Let pass what the policy would refuse, and log it. Floors still hold.
    #[arg(long)]
    shadow: bool,
}

pub fn main(serve: Serve) -> ExitCode {
    crate::main(Service::Decider, serve, |options: Options| run(&options, serve))
}

fn run(options: &Options, serve: Serve) -> Result<ExitCode> {
    let (config, operator) = place::load(&options.of_box)?;
    let outfit = StandalonePlan::new(&config, &operator)?;
    place::enter(&config, &outfit)?;
    let mut box_dir = open(&config)?;
    let signals = Signals::hold()?;
    let marker = (!box_dir.has_history()).then(|| fork_marker(&mut box_dir)).transpose()?;

    let Part { mut setup, sandbox } = outfit.decider(&box_dir, &text::random_hex::<16>()?);
    setup.shadow = options.shadow;
    let descriptors = vec![
        UnixStream::pair()?.0.into(),
        place::listen(&config, StandalonePlan::RELOAD_SOCKET)?,
        open_memory(&config)?.into(),
    ];
    let (service, setup) = (Service::Decider, setup::Service::Decider(setup));
    let start = Start { service, name: service.name().into(), setup, descriptors, sandbox, serve };
    let mut attendant = Attendant::start(&config, &outfit, signals, start)?;
    if let Some(marker) = marker {
        marker.send(&Recorded {})?;
        helper::confirm(&marker)?;
    }
    box_dir.publish_pid(std::process::id())?;

    let sockets = place::in_run(&config, "");
    let mut lines = vec![
        format!("box {} · listening in {}", box_dir.id(), sockets.display()),
        "the checkpoints' clients are NOT confined: they can go round the checkpoints, and one that runs as this user can change the policy and the history".into(),
    ];
    lines.extend(options.shadow.then(|| alone::SHADOW_RUN.into()));
    attendant.attend(&lines, &[])?;
    attendant.stop().map(|()| ExitCode::SUCCESS)
}

fn open(config: &Config) -> Result<BoxDir> {
    alone::open_box_dir(config).map_err(|error| match error {
        BoxDirError::Busy { path } => format!(
            "box directory {} is in use by another decider or run\n  fix: stop that, or set another `box_dir`",
            path.display()
        )
        .into(),
        other => other.into(),
    })
}

/// The box's record is marked once the history exists, and by then this process cannot write there.
fn fork_marker(box_dir: &mut BoxDir) -> Result<Channel> {
    helper::fork(|parent| {
        if let Ok(Recorded {}) = parent.receive() {
            let marked = box_dir.mark_history();
            let failed = |error| format!("the box's record cannot be written: {error}").into();
            helper::report(&parent, marked.map_err(failed));
        }
    })
}

/// A client lists a server's tools once. So while a broker runs, the last decider's lists still count.
fn open_memory(config: &Config) -> Result<File> {
    let is_needed = alone::is_running(&config.box_dir, Service::Mcp);
    let file =
        File::options().read(true).write(true).create(true).truncate(!is_needed).open(MEMORY);
    let path = place::in_run(config, MEMORY);
    Ok(file.map_err(|error| format!("cannot open {}: {error}", path.display()))?)
}
