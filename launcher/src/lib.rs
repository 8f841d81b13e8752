//! The `bulkhead` command: reads the config, builds the box and stands in for its agent.
//!
//! Has the operator's rights, and so parses nothing that an agent sends. It is two processes. The one
//! that the operator started stays outside, on the terminal. Its child, the keeper, is the first
//! process of the box's namespaces, and starts every service and sandbox.

mod authority;
mod demo;
mod host;
mod keeper;
mod plan;
mod report;
mod run;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use bulkhead_config::Operator;
use bulkhead_log::ShowOptions;
use clap::{Args, Parser, Subcommand};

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
    },
    /// Watch a scripted agent meet a policy; needs no key and no config
    Demo,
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
        Verb::Log { config, json, follow } => log(&config, &ShowOptions { json, follow }),
        Verb::Demo => demo::run(),
    };
    result.unwrap_or_else(|error| {
        report::print_error(&error.to_string());
        ExitCode::FAILURE
    })
}

fn log(config: &Path, options: &ShowOptions) -> Result<ExitCode> {
    let box_dir = bulkhead_config::locate_box_dir(config, &Operator::from_environment()?)?;
    bulkhead_log::show(&box_dir.join(LOG_FOLDER), options, &mut std::io::stdout().lock())?;
    Ok(ExitCode::SUCCESS)
}
