//! Runs a standalone `bulkhead-decider`.

use std::fs::File;
use std::process::ExitCode;

use bulkhead_config::{BoxDir, BoxDirError, Config};
use bulkhead_proto::text;
use bulkhead_proto::v1::setup;
use bulkhead_service_spec::{Service, decider};
use clap::Parser;

use super::run_dir::{self, ConfigOption};
use super::supervise::{Standalone, StopSignals};
use crate::Result;
use crate::plan::standalone::{ServicePlan, StandalonePlan};
use crate::report::SHADOW_RUN;
use crate::running::{is_standalone, open_box_dir};
use crate::supervisor::single::SingleService;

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
    config: ConfigOption,
    /// Let pass what the policy would refuse, and log it. Hard denies still hold.
    #[arg(long)]
    shadow: bool,
}

pub(super) fn run(options: &Options) -> Result<ExitCode> {
    let (config, host_env) = run_dir::load(&options.config)?;
    let plan = StandalonePlan::new(&config, &host_env)?;
    run_dir::enter(&config, &plan)?;
    let mut box_dir = open(&config)?;
    let signals = StopSignals::block()?;

    let ServicePlan { mut setup, sandbox } = plan.decider(&box_dir, &text::random_hex::<16>()?);
    setup.shadow = options.shadow;
    let descriptors = vec![
        run_dir::listen(&config, decider::RELOAD_SOCKET)?,
        open_restart_state(&config)?.into(),
    ];
    let setup = setup::Service::Decider(setup);
    let single = SingleService { service: Service::DECIDER, sandbox, setup, descriptors };
    let standalone = Standalone::start(&plan, single, signals)?;
    box_dir
        .mark_history()
        .map_err(|error| format!("the box's record cannot be written: {error}"))?;
    box_dir.publish_pid(std::process::id())?;

    let sockets = run_dir::in_run(&config, "");
    let mut lines = vec![
        format!("box {} · listening in {}", box_dir.id(), sockets.display()),
        "the checkpoints' clients are NOT confined: they can go round the checkpoints, and one that runs as this user can change the policy and the history".into(),
    ];
    if options.shadow {
        lines.push(SHADOW_RUN.into());
    }
    standalone.announce("", &lines)?;
    standalone.serve(&[])?;
    Ok(ExitCode::SUCCESS)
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

/// A client lists a server's tools once. So while a broker runs, the last decider's lists still count.
fn open_restart_state(config: &Config) -> Result<File> {
    let is_needed = is_standalone(&config.box_dir, Service::MCP);
    let file = File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(!is_needed)
        .open(RESTART_STATE);
    let path = run_dir::in_run(config, RESTART_STATE);
    Ok(file.map_err(|error| format!("cannot open {}: {error}", path.display()))?)
}
