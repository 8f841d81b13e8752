//! Runs a standalone `bulkhead-score`.

use std::process::ExitCode;

use bulkhead_proto::v1::setup;
use bulkhead_sandbox::Sandbox;
use bulkhead_service_spec::{NetworkAccess, Privileges, Service, Syscalls, score};
use clap::Parser;

use super::run_dir::{self, ConfigOption};
use super::supervise::{Standalone, StopSignals};
use crate::Result;
use crate::plan::standalone::StandalonePlan;
use crate::scores::{self, Dialer};
use crate::supervisor::single::SingleService;

/// Bulkhead's score service: puts the config's [score] questions to their decision models
///
/// Started by hand, it serves a `bulkhead-decider` with the same config. While it is absent, each rule
/// that reads a score refuses. It confines itself, and can reach only the configured endpoints.
#[derive(Parser)]
#[command(name = "bulkhead-score", version)]
pub(super) struct Options {
    #[command(flatten)]
    config: ConfigOption,
}

pub(super) fn run(options: &Options) -> Result<ExitCode> {
    let (config, host_env) = run_dir::load(&options.config)?;
    if config.scores.is_empty() {
        return Err(
            "the config has no `[score.<name>]`\n  fix: add one, as docs/content.md shows".into()
        );
    }
    let mut plan = StandalonePlan::new(&config, &host_env)?;
    run_dir::enter(&config, &plan)?;
    let signals = StopSignals::block()?;
    plan.context.dialer = Dialer::new(&config);
    let _lock = run_dir::lock(&config, Service::SCORE)?;
    let single = SingleService {
        service: Service::SCORE,
        sandbox: plan.sandbox(Service::SCORE),
        setup: setup::Service::Score(scores::setup(&config)),
        descriptors: vec![run_dir::listen(&config, score::SOCKET)?],
    };
    let mut standalone = Standalone::start(&plan, single, signals)?;
    // The supervisor connects each socket for the service.
    standalone.own_sandbox = Sandbox::of_service(Privileges {
        network: NetworkAccess::Host,
        ..Privileges::with(&[Syscalls::Accept])
    });
    let socket = run_dir::in_run(&config, score::SOCKET);
    standalone.announce("", &[format!("listening on {}", socket.display())])?;
    standalone.serve(&[])?;
    Ok(ExitCode::SUCCESS)
}
