//! `bulkhead profile`: the Seatbelt profiles of a box, on any host. Starts nothing.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use bulkhead_config::{ConfigFile, Engine, HostEnv};
use bulkhead_preset::{Flags, Job, Project};
use bulkhead_sandbox::{Backend, seatbelt};
use bulkhead_service_spec::Service;
use clap::{Args, ValueHint};

use crate::context::LaunchContext;
use crate::host::Host;
use crate::plan::{self, Networks, Plan, Program, System, services};
use crate::{Result, output};

/// Each run has a runtime directory and ports of its own.
const RUNTIME_DIR: &str = "/private/tmp/bulkhead-RUN";
const FIRST_PORT: u16 = 50_000;

#[derive(Args)]
pub(crate) struct Options {
    /// The system whose profiles are meant
    #[arg(long, value_parser = ["macos"], default_value = "macos")]
    os: String,
    /// The box's box.toml [default: the box of the current folder]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Only this one: agent, shell, python, programs, tool.NAME, mcp.NAME or service.NAME
    name: Option<String>,
    /// The command, as for `run`
    #[arg(last = true, value_hint = ValueHint::CommandName)]
    command: Vec<OsString>,
}

pub(crate) fn print(options: &Options) -> Result<ExitCode> {
    let operator = HostEnv { engine: Engine::Portable, ..HostEnv::from_environment()? };
    let file = match &options.config {
        Some(path) => ConfigFile::named(path),
        None => Project::current(&operator)?.prepare()?.file,
    };
    let job = match (&options.config, options.command.as_slice()) {
        (_, []) => Job::Shell,
        (Some(_), words) => Job::Arguments(words),
        (None, words) => Job::Command(words),
    };
    let config = bulkhead_preset::prepare(&file, &operator, &Flags::default(), job)?.config;
    let context = LaunchContext {
        runtime_dir: RUNTIME_DIR.into(),
        ..LaunchContext::new(&config, &operator, Host::with(Backend::Seatbelt, Engine::Portable)?)
    };
    // The policy is not loaded, so the roots and the callers that only it names are left out.
    let holders: Vec<_> = config.routes.iter().flat_map(|route| route.holders.clone()).collect();
    let networks = Networks::new(&config.contained_callers(), &holders)?;
    let ports = (FIRST_PORT..).step_by(2).zip(0..networks.identities.len());
    let variables =
        ports.map(|(port, network)| plan::variables(&context, network, [port, port + 1]));
    let variables = variables.collect::<std::io::Result<_>>()?;
    let plan = Plan::new(&context, System::inspect(Backend::Seatbelt), variables, networks, &[]);

    let mut sandboxes: Vec<_> = plan
        .callers
        .values()
        .map(|caller| (caller.name.clone(), plan.sandbox(caller, &BTreeSet::new())))
        .collect();
    for &service in Service::ALL {
        let mut sandbox = match service {
            Service::FILES => services::files(&plan),
            Service::SCORE if config.scores.is_empty() => continue,
            _ => services::sandbox(&context, &plan.system, service),
        };
        Program::install(&context, service, &mut sandbox);
        sandboxes.push((format!("service.{}", service.name), sandbox));
    }
    let mut text = String::new();
    for (name, sandbox) in sandboxes
        .iter()
        .filter(|(name, _)| options.name.as_ref().is_none_or(|wanted| wanted == name))
    {
        text += &format!(";;; {name}\n{}\n", seatbelt::profile(sandbox)?);
    }
    if text.is_empty() {
        let names: Vec<_> = sandboxes.into_iter().map(|(name, _)| name).collect();
        return Err(format!(
            "this box has no sandbox of that name\n  fix: name one of {}",
            names.join(", ")
        )
        .into());
    }
    output::write_stdout(text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}
