//! Prepares a standalone `bulkhead-python`.

use std::os::fd::AsFd;
use std::process::ExitCode;

use bulkhead_checkpoint::standalone::Purpose;
use bulkhead_proto::text::as_text;
use bulkhead_proto::v1::{PythonSetup, setup};
use bulkhead_sandbox::Service;
use clap::Parser;

use super::StandalonePlan;
use super::entry::BoxOptions;
use super::handover::{ServiceStart, StopSignals};
use super::run_dir;
use crate::Result;

/// Bulkhead's Python checkpoint: has `python:run` decided for an interpreter's command line
///
/// Started by hand, it answers `ToPython` messages on <box_dir>/run/python.sock, for a runner of your
/// own that asks before it starts a script. It runs no script and stops none. It needs
/// `bulkhead-decider` with the same config, and denies everything while that is absent. It confines
/// itself. The client is NOT confined, and can go round it.
#[derive(Parser)]
#[command(name = "bulkhead-python", version)]
pub(super) struct Options {
    #[command(flatten)]
    box_options: BoxOptions,
}

pub(super) fn run(options: &Options) -> Result<ExitCode> {
    let (config, host_env) = run_dir::load(&options.box_options)?;
    let plan = StandalonePlan::new(&config, &host_env)?;
    run_dir::enter(&config, &plan)?;
    let signals = StopSignals::block()?;
    let lock = run_dir::lock(&config, Service::Python)?;
    let prelude = as_text(run_dir::in_run(&config, StandalonePlan::PRELUDE));
    std::fs::create_dir_all(&prelude).map_err(|error| format!("cannot make {prelude}: {error}"))?;
    let setup = setup::Service::Python(PythonSetup {
        prelude_folder: prelude.clone(),
        prelude_path: prelude,
    });
    let descriptors = [run_dir::listen(&config, StandalonePlan::PYTHON_SOCKET)?];
    let mut start = ServiceStart::new(Service::Python, setup, plan.python(), &descriptors);
    start.pass(Purpose::KeepOpen, lock.as_fd());
    start.handover.ready_lines = vec![
        format!("listening on {}", run_dir::in_run(&config, StandalonePlan::PYTHON_SOCKET).display()),
        "the client is NOT confined: it can run a script without asking, and so go round this checkpoint".into(),
    ];
    match start.exec(&config, &plan, &signals)? {}
}
