//! Prepares a standalone `bulkhead-score`.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use bulkhead_checkpoint::standalone::Purpose;
use bulkhead_proto::v1::setup;
use bulkhead_sandbox::linux::Confinement;
use bulkhead_sandbox::{Network, Sandbox, SandboxKind, Service};
use clap::Parser;

use super::entry::BoxOptions;
use super::handover::{ServiceStart, StopSignals};
use super::{Dialer, Part, StandalonePlan};
use super::{helper, run_dir};
use crate::Result;

/// Bulkhead's score service: puts the config's [score] questions to their decision models
///
/// Started by hand, it serves a `bulkhead-decider` with the same config. While it is absent, each rule
/// that reads a score refuses. It confines itself, and can reach only the configured endpoints.
#[derive(Parser)]
#[command(name = "bulkhead-score", version)]
pub(super) struct Options {
    #[command(flatten)]
    box_options: BoxOptions,
}

pub(super) fn run(options: &Options) -> Result<ExitCode> {
    let (config, host_env) = run_dir::load(&options.box_options)?;
    if config.scores.is_empty() {
        return Err(
            "the config has no `[score.<name>]`\n  fix: add one, as docs/content.md shows".into()
        );
    }
    let plan = StandalonePlan::new(&config, &host_env)?;
    run_dir::enter(&config, &plan)?;
    let signals = StopSignals::block()?;
    let dialer = Dialer::new(&config);
    let dialer_channel = helper::fork(|scorer| {
        // The helper has the system calls of a service that only connects, and no file.
        let sandbox = Sandbox::new(SandboxKind::Service(Service::Publish), Network::Host);
        let confined = Confinement::from(sandbox).apply(plan.landlock());
        if helper::report(&scorer, confined.map_err(Into::into)).is_some() {
            while dialer.answer(&scorer).is_ok() {}
        }
    })?;
    helper::confirm(&dialer_channel)?;
    let lock = run_dir::lock(&config, Service::Score)?;
    let (Part { setup, sandbox }, socket) = plan.score();
    let descriptors = [UnixStream::from(dialer_channel).into(), run_dir::listen(&config, &socket)?];
    let mut start =
        ServiceStart::new(Service::Score, setup::Service::Score(setup), sandbox, &descriptors);
    start.pass(Purpose::KeepOpen, lock.as_fd());
    start.handover.ready_lines =
        vec![format!("listening on {}", run_dir::in_run(&config, &socket).display())];
    match start.exec(&config, &plan, &signals)? {}
}
