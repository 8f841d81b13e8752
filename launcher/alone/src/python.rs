//! `bulkhead-python`.

use std::process::ExitCode;

use bulkhead_checkpoint::proto::{PythonSetup, setup};
use bulkhead_checkpoint::text::as_text;
use bulkhead_launcher::alone::StandalonePlan;
use bulkhead_sandbox::Service;
use clap::Parser;

use crate::attendant::{Attendant, Signals, Start};
use crate::{BoxOptions, Result, Serve, place};

/// Bulkhead's Python checkpoint: has `python:run` decided for an interpreter's command line
///
/// Started by hand, it answers `ToPython` messages on <box_dir>/run/python.sock, for a runner of your
/// own that asks before it starts a script. It runs no script and stops none. It needs
/// `bulkhead-decider` with the same config, and denies everything while that is absent. It confines
/// itself. The client is NOT confined, and can go round it.
#[derive(Parser)]
#[command(name = "bulkhead-python", version)]
struct Options {
    #[command(flatten)]
    of_box: BoxOptions,
}

pub fn main(serve: Serve) -> ExitCode {
    crate::main(Service::Python, serve, |options: Options| run(&options.of_box, serve))
}

fn run(options: &BoxOptions, serve: Serve) -> Result<ExitCode> {
    let (config, operator) = place::load(options)?;
    let (service, outfit) = (Service::Python, StandalonePlan::new(&config, &operator)?);
    place::enter(&config, &outfit)?;
    let (signals, _lock) = (Signals::hold()?, place::lock(&config, service)?);
    let prelude = as_text(place::in_run(&config, StandalonePlan::PRELUDE));
    std::fs::create_dir_all(&prelude).map_err(|error| format!("cannot make {prelude}: {error}"))?;
    let start = Start {
        service,
        name: service.name().into(),
        setup: setup::Service::Python(PythonSetup {
            prelude_folder: prelude.clone(),
            prelude_path: prelude,
        }),
        descriptors: vec![place::listen(&config, StandalonePlan::PYTHON_SOCKET)?],
        sandbox: outfit.python(),
        serve,
    };
    let lines = [
        format!("listening on {}", place::in_run(&config, StandalonePlan::PYTHON_SOCKET).display()),
        "the client is NOT confined: it can run a script without asking, and so go round this checkpoint".into(),
    ];
    Attendant::start(&config, &outfit, signals, start)?.attend(&lines, &[])?;
    Ok(ExitCode::SUCCESS)
}
