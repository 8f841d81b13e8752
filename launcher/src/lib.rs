//! The `bulkhead` command: reads the config, builds the box and stands in for its agent.
//!
//! Has the operator's rights, and so parses nothing that an agent sends. It is two processes. The one
//! that the operator started stays outside, on the terminal. Its child, the keeper, is the first
//! process of the box's namespaces, and starts every service and sandbox.

pub mod alone;
mod authority;
mod demo;
mod host;
mod installation;
mod keeper;
mod limits;
mod plan;
mod policy;
mod report;
mod run;
mod status;
mod style;
mod trust;
mod verify;

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use bulkhead_config::Operator;
use bulkhead_log::{ShowOptions, Verified};
use clap::{Args, CommandFactory, Parser, Subcommand};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// In the box directory.
const LOG_FOLDER: &str = "private/telemetry";

/// A sandbox for AI agents: a policy decides every command, file and request
#[derive(Parser)]
#[command(name = "bulkhead", version, after_help = "New here? Try `bulkhead demo`.")]
struct Cli {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// Run the agent in its box
    Run {
        #[command(flatten)]
        options: BoxOptions,
        /// Appended to the agent's command
        #[arg(trailing_var_arg = true)]
        args: Vec<OsString>,
    },
    /// Run bash under the box's rules, in the running box or in a new one without its agent
    Shell {
        #[command(flatten)]
        options: BoxOptions,
        /// Run this, in place of an interactive shell
        #[arg(short, value_name = "CMD", allow_hyphen_values = true)]
        command: Option<OsString>,
    },
    /// Print the box's decisions, oldest first
    Log {
        /// The box's box.toml
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
        /// Print one JSON object for each decision
        #[arg(long)]
        json: bool,
        /// Keep printing new decisions
        #[arg(long)]
        follow: bool,
        /// Print no decisions, and check that no line was changed or removed
        #[arg(long, conflicts_with_all = ["json", "follow"])]
        verify: bool,
    },
    /// Show each service of the running box, with its pid and its restarts
    Status {
        /// The box's box.toml
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Work with the box's policy
    #[command(subcommand)]
    Policy(PolicyVerb),
    /// Work with replacements for the checkpoints
    #[command(subcommand)]
    Checkpoint(CheckpointVerb),
    /// Watch a scripted agent meet a policy; needs no key and no config
    Demo,
    #[command(flatten)]
    Installation(installation::Verb),
}

#[derive(Subcommand)]
enum PolicyVerb {
    /// Put the edited policy in force in the running box
    Reload {
        /// The box's box.toml
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
    },
    /// Write the schemas that the policy is checked against, for editors and other tools
    GenerateSchema {
        /// The box's box.toml
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
        /// Where actions.cedarschema and events.dwschema go
        #[arg(long, value_name = "DIR")]
        output_dir: PathBuf,
    },
}

#[derive(Subcommand)]
enum CheckpointVerb {
    /// Test an implementation of a checkpoint against the contract, in a box made for that
    Verify {
        /// With neither --config nor a command, the box's own checkpoint is tested
        #[arg(value_parser = bulkhead_config::ROLES, required_unless_present = "config")]
        role: Option<String>,
        /// Test what this box.toml names under [checkpoint]
        #[arg(long, value_name = "FILE", conflicts_with = "command")]
        config: Option<PathBuf>,
        /// The implementation
        #[arg(last = true)]
        command: Vec<String>,
    },
}

#[derive(Args)]
struct BoxOptions {
    /// The box's box.toml
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// Print the full start-up report
    #[arg(long)]
    verbose: bool,
}

pub fn main() -> ExitCode {
    let result = match Cli::parse().verb {
        Verb::Run { options, args } => run::agent(&options, &args),
        Verb::Shell { options, command } => run::shell(&options, command.as_deref()),
        Verb::Log { config, verify: true, .. } => verify_log(&config),
        Verb::Log { config, json, follow, .. } => log(&config, &ShowOptions { json, follow }),
        Verb::Policy(PolicyVerb::Reload { config }) => policy::reload(&config),
        Verb::Policy(PolicyVerb::GenerateSchema { config, output_dir }) => {
            policy::generate_schema(&config, &output_dir)
        }
        Verb::Status { config, json } => status::show(&config, json),
        Verb::Checkpoint(CheckpointVerb::Verify { role, config, command }) => {
            verify::run(role.as_deref(), config.as_deref(), &command)
        }
        Verb::Demo => demo::run(),
        Verb::Installation(verb) => verb.run(Cli::command()),
    };
    result.unwrap_or_else(|error| {
        report::print_error(&error.to_string());
        ExitCode::FAILURE
    })
}

fn log(config: &Path, options: &ShowOptions) -> Result<ExitCode> {
    bulkhead_log::show(&log_folder(config)?, options, &mut std::io::stdout().lock())?;
    Ok(ExitCode::SUCCESS)
}

fn verify_log(config: &Path) -> Result<ExitCode> {
    let Verified { first, last } = bulkhead_log::verify(&log_folder(config)?)?;
    writeln!(
        std::io::stdout(),
        "lines {first} to {} are as written; the last has the hash {}",
        last.number,
        last.hash
    )?;
    Ok(ExitCode::SUCCESS)
}

fn log_folder(config: &Path) -> Result<PathBuf> {
    Ok(bulkhead_config::locate_box_dir(config, &Operator::from_environment()?)?.join(LOG_FOLDER))
}
