//! Runs a standalone `bulkhead-python`.

use std::process::ExitCode;

use bulkhead_proto::text::as_text;
use bulkhead_proto::v1::{PythonSetup, setup};
use bulkhead_service_spec::{Service, python};
use clap::Parser;

use super::run_dir::{self, ConfigOption};
use super::supervise::{Standalone, StopSignals};
use crate::Result;
use crate::plan::standalone::StandalonePlan;
use crate::supervisor::single::SingleService;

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
    config: ConfigOption,
}

pub(super) fn run(options: &Options) -> Result<ExitCode> {
    let (config, host_env) = run_dir::load(&options.config)?;
    let plan = StandalonePlan::new(&config, &host_env)?;
    run_dir::enter(&config, &plan)?;
    let signals = StopSignals::block()?;
    let _lock = run_dir::lock(&config, Service::PYTHON)?;
    let prelude = as_text(run_dir::in_run(&config, python::PRELUDE_FOLDER));
    let setup = PythonSetup { prelude_folder: prelude.clone(), prelude_path: prelude };
    let single = SingleService {
        service: Service::PYTHON,
        sandbox: plan.sandbox(Service::PYTHON),
        setup: setup::Service::Python(setup),
        descriptors: vec![run_dir::listen(&config, python::SOCKET)?],
    };
    let standalone = Standalone::start(&plan, single, signals)?;
    let lines = [
        format!("listening on {}", run_dir::in_run(&config, python::SOCKET).display()),
        "the client is NOT confined: it can run a script without asking, and so go round this checkpoint".into(),
    ];
    standalone.announce("", &lines)?;
    standalone.serve(&[])?;
    Ok(ExitCode::SUCCESS)
}
