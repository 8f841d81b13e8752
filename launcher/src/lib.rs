//! The `bulkhead` command: reads the config, builds the box and stands in for its agent.
//!
//! Has the operator's rights, and so parses nothing that an agent sends, apart from following its screen. It is two
//! processes. The one that the operator started stays outside, on the terminal. Its child, the supervisor, is the first
//! process of the box's namespaces, and starts every service and sandbox.

mod approve;
mod authority;
mod changes;
mod cli;
mod commit_watch;
mod context;
mod describe;
mod git;
mod grants;
pub mod host;
mod init;
mod job;
mod join;
#[cfg_attr(not(target_os = "linux"), path = "limits/absent.rs")]
mod limits;
mod log;
mod manual;
mod options;
pub mod output;
mod paths;
mod periodic;
mod plan;
mod policy;
mod policy_input;
mod profile;
mod prompt;
mod questions;
mod recipes;
mod report;
mod run;
mod run_record;
mod running;
mod scores;
mod secrets;
mod slots;
#[cfg(target_os = "linux")]
mod standalone;
pub mod status;
pub mod style;
mod summary;
mod supervisor;
pub mod test_switch;
mod trust;
mod wall_time;

use std::path::Path;
use std::process::ExitCode;

use bulkhead_config::{DEFAULT_CONFIG, DEFAULT_RULES};
pub use bulkhead_service_spec::decider::LOG_FOLDER;
use clap::{CommandFactory, Parser};

pub use authority::Authority;
use cli::{CheckpointVerb, Cli, PolicyVerb, Verb};
pub use describe::describe as describe_box;
#[cfg(target_os = "linux")]
pub use limits::try_cgroup;
pub use output::print_error;
pub use plan::SERVER_CACHES;
pub use run_record::last_workspace;
pub use scores::find_model;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The verbs whose code lies in `tools/`, above the launcher.
pub struct Tools {
    pub demo: fn() -> Result<ExitCode>,
    pub doctor: fn(as_json: bool) -> Result<ExitCode>,
    pub verify: Verify,
}

type Verify = fn(role: Option<&str>, config: Option<&Path>, command: &[String]) -> Result<ExitCode>;

pub fn main(tools: &Tools) -> ExitCode {
    #[cfg(target_os = "linux")]
    if let Some(status) = standalone::run_if_handed_over() {
        return status;
    }
    perform(Cli::parse().verb, tools).unwrap_or_else(|error| {
        output::print_error(&error.to_string());
        ExitCode::FAILURE
    })
}

fn perform(verb: Verb, tools: &Tools) -> Result<ExitCode> {
    match verb {
        Verb::Run { options, args } => run::agent(&options, &args),
        Verb::Shell { options, command } => run::shell(&options, command.as_deref()),
        Verb::Init { config, upgrade, command } => init::run(config.as_deref(), upgrade, &command),
        Verb::Allow(options) => grants::command::allow(&options),
        Verb::Revoke(options) => grants::command::revoke(&options),
        Verb::Log(options) => log::run(&options),
        Verb::Approve(options) => approve::run(&options),
        Verb::Policy(PolicyVerb::Tool(bulkhead_cli_args::Verb::Reset(options))) => {
            policy::reset(options)
        }
        Verb::Policy(PolicyVerb::Tool(_)) => host::hand_over("policy"),
        Verb::Changes(_) => host::hand_over("changes"),
        Verb::Ask(_) => host::hand_over("ask"),
        Verb::Fleet(_) => host::hand_over("fleet"),
        Verb::Console(_) => host::hand_over("console"),
        Verb::Policy(PolicyVerb::Add { which, recipe }) => recipes::add(&which, recipe.as_deref()),
        Verb::Policy(PolicyVerb::Defaults { labels }) => {
            print(if labels { DEFAULT_CONFIG } else { DEFAULT_RULES }.as_bytes())
        }
        Verb::Policy(PolicyVerb::Reload { which }) => policy::reload(&which),
        Verb::Policy(PolicyVerb::GenerateSchema { which, output_dir }) => {
            policy::generate_schema(&which, &output_dir)
        }
        Verb::Status { which, json } => status::show(&which, json),
        Verb::Checkpoint(CheckpointVerb::Verify { role, config, command }) => {
            (tools.verify)(role.as_deref(), config.as_deref(), &command)
        }
        Verb::Profile(options) => profile::print(&options),
        Verb::Demo => (tools.demo)(),
        Verb::Doctor { seccomp_profile: true, .. } => {
            print(include_bytes!("../../deploy/seccomp.json"))
        }
        Verb::Doctor { json, .. } => (tools.doctor)(json),
        Verb::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "bulkhead", &mut script);
            print(&script)
        }
        Verb::Man => print(manual::page(Cli::command())?.as_bytes()),
    }
}

fn print(text: &[u8]) -> Result<ExitCode> {
    output::write_stdout(text)?;
    Ok(ExitCode::SUCCESS)
}
