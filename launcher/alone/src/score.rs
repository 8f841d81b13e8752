//! `bulkhead-score`.

use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use bulkhead_checkpoint::proto::setup;
use bulkhead_launcher::alone::{Dialer, Part, StandalonePlan};
use bulkhead_sandbox::linux::Confinement;
use bulkhead_sandbox::{Network, Sandbox, SandboxKind, Service};
use clap::Parser;

use crate::attendant::{Attendant, Signals, Start};
use crate::{BoxOptions, Result, Serve, helper, place};

/// Bulkhead's score service: puts the config's [score] questions to their decision models
///
/// Started by hand, it serves a `bulkhead-decider` with the same config. While it is absent, each rule
/// that reads a score refuses. It confines itself, and can reach only the configured endpoints.
#[derive(Parser)]
#[command(name = "bulkhead-score", version)]
struct Options {
    #[command(flatten)]
    of_box: BoxOptions,
}

pub fn main(serve: Serve) -> ExitCode {
    crate::main(Service::Score, serve, |options: Options| run(&options.of_box, serve))
}

fn run(options: &BoxOptions, serve: Serve) -> Result<ExitCode> {
    let (config, operator) = place::load(options)?;
    if config.scores.is_empty() {
        return Err(
            "the config has no `[score.<name>]`\n  fix: add one, as docs/content.md shows".into()
        );
    }
    let (service, outfit) = (Service::Score, StandalonePlan::new(&config, &operator)?);
    place::enter(&config, &outfit)?;
    let (signals, dialer) = (Signals::hold()?, Dialer::new(&config));
    let dialling = helper::fork(|scorer| {
        // It has the system calls of a service that only connects, and no file.
        let sandbox = Sandbox::new(SandboxKind::Service(Service::Publish), Network::Host);
        let confined = Confinement::from(sandbox).apply(outfit.landlock());
        if helper::report(&scorer, confined.map_err(Into::into)).is_some() {
            while dialer.answer(&scorer).is_ok() {}
        }
    })?;
    helper::confirm(&dialling)?;
    let _lock = place::lock(&config, service)?;
    let (Part { setup, sandbox }, socket) = outfit.score();
    let descriptors = vec![UnixStream::from(dialling).into(), place::listen(&config, &socket)?];
    let (name, setup) = (service.name().into(), setup::Service::Score(setup));
    let start = Start { service, name, setup, descriptors, sandbox, serve };
    let lines = [format!("listening on {}", place::in_run(&config, &socket).display())];
    Attendant::start(&config, &outfit, signals, start)?.attend(&lines, &[])?;
    Ok(ExitCode::SUCCESS)
}
