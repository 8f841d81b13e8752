//! Prepares a standalone `bulkhead-decider`.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use bulkhead_checkpoint::standalone::Purpose;
use bulkhead_config::{BoxDir, BoxDirError, Config};
use bulkhead_proto::v1::{Recorded, setup};
use bulkhead_proto::{Channel, text};
use bulkhead_sandbox::Service;
use clap::Parser;

use super::entry::BoxOptions;
use super::handover::{ServiceStart, StopSignals};
use super::{Part, StandalonePlan};
use super::{SHADOW_RUN, helper, is_running, open_box_dir, run_dir};
use crate::Result;

/// What the decider keeps across its restarts. Relative to `RUN`.
const RESTART_STATE: &str = "decider.memory";

/// Bulkhead's decider: gives every verdict, and keeps the box's history and log
///
/// Started by hand, it holds the box directory and answers the checkpoints that are started with the
/// same config, such as bulkhead-egress and bulkhead-mcp. `bulkhead log`, `status`, `approve` and
/// `policy` work with it. It confines itself. The checkpoints' clients are NOT
/// confined, and can go round them.
#[derive(Parser)]
#[command(name = "bulkhead-decider", version)]
pub(super) struct Options {
    #[command(flatten)]
    box_options: BoxOptions,
    /// Let pass what the policy would refuse, and log it. Floors still hold.
    #[arg(long)]
    shadow: bool,
}

pub(super) fn run(options: &Options) -> Result<ExitCode> {
    let (config, host_env) = run_dir::load(&options.box_options)?;
    let plan = StandalonePlan::new(&config, &host_env)?;
    run_dir::enter(&config, &plan)?;
    let mut box_dir = open(&config)?;
    let signals = StopSignals::block()?;
    let recorder = fork_start_recorder(&mut box_dir)?;

    let Part { mut setup, sandbox } = plan.decider(&box_dir, &text::random_hex::<16>()?);
    setup.shadow = options.shadow;
    let descriptors = [
        UnixStream::pair()?.0.into(),
        run_dir::listen(&config, StandalonePlan::RELOAD_SOCKET)?,
        open_restart_state(&config)?.into(),
    ];
    let mut start =
        ServiceStart::new(Service::Decider, setup::Service::Decider(setup), sandbox, &descriptors);
    start.pass(Purpose::StartRecorder, recorder.as_fd());
    for lock in box_dir.locks() {
        start.pass(Purpose::KeepOpen, lock);
    }
    start.handover.stops_gracefully = true;

    let sockets = run_dir::in_run(&config, "");
    start.handover.ready_lines = vec![
        format!("box {} · listening in {}", box_dir.id(), sockets.display()),
        "the checkpoints' clients are NOT confined: they can go round the checkpoints, and one that runs as this user can change the policy and the history".into(),
    ];
    if options.shadow {
        start.handover.ready_lines.push(SHADOW_RUN.into());
    }
    match start.exec(&config, &plan, &signals)? {}
}

fn open(config: &Config) -> Result<BoxDir> {
    open_box_dir(config).map_err(|error| match error {
        BoxDirError::Busy { path } => format!(
            "box directory {} is in use by another decider or run\n  fix: stop that, or set another `box_dir`",
            path.display()
        )
        .into(),
        other => other.into(),
    })
}

/// Once the decider serves, the box's record must say that the history exists, and the pid must be
/// published. The decider is confined by then, so a helper writes both and exits.
fn fork_start_recorder(box_dir: &mut BoxDir) -> Result<Channel> {
    let pid = std::process::id();
    let mut record = || -> Result<()> {
        box_dir
            .mark_history()
            .map_err(|error| format!("the box's record cannot be written: {error}"))?;
        Ok(box_dir.publish_pid(pid)?)
    };
    helper::fork(|decider| {
        if let Ok(Recorded {}) = decider.receive() {
            helper::report(&decider, record());
        }
    })
}

/// A client lists a server's tools once. So while a broker runs, the last decider's lists still count.
fn open_restart_state(config: &Config) -> Result<File> {
    let is_needed = is_running(&config.box_dir, Service::Mcp);
    let file = File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(!is_needed)
        .open(RESTART_STATE);
    let path = run_dir::in_run(config, RESTART_STATE);
    Ok(file.map_err(|error| format!("cannot open {}: {error}", path.display()))?)
}
