//! Recognises a command line that a service's binary has handed over to the launcher.

use std::ffi::CString;
use std::path::PathBuf;
use std::process::ExitCode;

use bulkhead_checkpoint::standalone;
use bulkhead_sandbox::Service;
use clap::{Args, Parser};

use super::{decider, egress, files, mcp, python, score, shell};
use crate::Result;

#[derive(Args)]
pub(super) struct BoxOptions {
    /// The box's box.toml
    #[arg(long, value_name = "FILE")]
    pub config: PathBuf,
}

/// Gives `None` unless the launcher was started under the name of a service's binary.
pub(crate) fn run_if_handed_over() -> Option<ExitCode> {
    let program = PathBuf::from(std::env::args_os().next()?);
    Some(match program.file_name()?.to_str()? {
        "bulkhead-decider" => run(Service::Decider, decider::run),
        "bulkhead-egress" => run(Service::Egress, egress::run),
        "bulkhead-files" => run(Service::Files, files::run),
        "bulkhead-mcp" => run(Service::Mcp, mcp::run),
        "bulkhead-python" => run(Service::Python, python::run),
        "bulkhead-score" => run(Service::Score, score::run),
        "bulkhead-shell" => run(Service::Shell, shell::run),
        _ => return None,
    })
}

pub(super) fn say(service: Service, message: &str) {
    standalone::say(&program_name(service), message);
}

fn run<Options: Parser>(service: Service, start: fn(&Options) -> Result<ExitCode>) -> ExitCode {
    // The helpers and the shell's client never exec, so this is the name that `ps` shows for them.
    if let Ok(name) = CString::new(program_name(service)) {
        let _ = rustix::thread::set_name(&name);
    }
    start(&Options::parse()).unwrap_or_else(|error| {
        say(service, &format!("error: {error}"));
        ExitCode::FAILURE
    })
}

fn program_name(service: Service) -> String {
    format!("bulkhead-{}", service.name())
}
