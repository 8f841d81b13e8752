//! Runs one service without a box.
//!
//! A service's program that a person starts hands its command line over to the launcher. The launcher
//! trusts the operator's config, and has the operator's rights only while it reads that, opens the sockets
//! and starts the service as its child. It then confines itself too, and stays as the service's supervisor.
//! It cannot confine the client, and says so.
//!
//! Standalone services meet in `<box_dir>/run`, which a box covers with its own runtime directory. Each
//! answers `bulkhead status` on a socket of its own, which also shows that it is alive.

mod client;
mod decider;
mod egress;
mod files;
mod guardian;
mod helper;
mod mcp;
mod mount;
mod persisted_state;
mod python;
mod run_dir;
mod score;
mod server;
mod shell;
mod status_socket;
mod supervise;

use std::ffi::CString;
use std::path::PathBuf;
use std::process::ExitCode;

use bulkhead_service_spec::Service;
use clap::Parser;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use crate::Result;

/// Returns `None` unless the launcher was started under the name of a service's program.
pub(crate) fn run_if_handed_over() -> Option<ExitCode> {
    let program = PathBuf::from(std::env::args_os().next()?);
    let name = program.file_name()?;
    let service = *Service::ALL.iter().find(|service| name == service.program)?;
    // `ps` then shows the program that the person started.
    if let Ok(name) = CString::new(service.program) {
        let _ = rustix::thread::set_name(&name);
    }
    Some(run(service).unwrap_or_else(|error| {
        supervise::say(service, &format!("error: {error}"));
        ExitCode::FAILURE
    }))
}

fn run(service: Service) -> Result<ExitCode> {
    // The variables may hold secrets, so the user's other programs lose sight of them at once. The shell's
    // command gets them all in any case.
    if service != Service::SHELL {
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    }
    match service {
        Service::DECIDER => decider::run(&Parser::parse()),
        Service::EGRESS => egress::run(&Parser::parse()),
        Service::FILES => files::run(&Parser::parse()),
        Service::MCP => mcp::run(&Parser::parse()),
        Service::PYTHON => python::run(&Parser::parse()),
        Service::SCORE => score::run(&Parser::parse()),
        Service::SHELL => shell::run(&Parser::parse()),
        _ => Err("this service runs only in a box\n  fix: use `bulkhead run`".into()),
    }
}
