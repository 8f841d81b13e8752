//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use bulkhead_service_spec::Service;
use clap::{Parser, Subcommand, ValueHint};
use clap_complete::Shell;

use crate::options::{BoxOptions, Which};
use crate::{approve, grants, log, profile};

const FIRST_STEPS: &str = "\
In a project's folder, with no config:
  bulkhead run -- claude    run an agent in a box; also codex, pi or any command
  bulkhead shell            try the box's rules yourself
  bulkhead demo             watch a scripted agent, with no key";

/// A sandbox for AI agents: a policy decides every command, file and request
#[derive(Parser)]
#[command(name = "bulkhead", version, after_help = FIRST_STEPS)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub verb: Verb,
}

#[derive(Subcommand)]
pub(crate) enum Verb {
    /// Run an agent, or any command, in a box
    Run {
        #[command(flatten)]
        options: BoxOptions,
        /// The command. With --config, what is appended to the agent's command.
        #[arg(trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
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
    /// Allow a host, a folder, a port of this machine or a variable, at once and in later runs
    Allow(grants::command::Allow),
    /// Take back what `allow` has granted
    Revoke(grants::command::Revoke),
    /// Write a config and a policy to edit, which later runs in this project use
    Init {
        /// Write the config here, with the policy beside it, for use with --config
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// Write today's defaults in place of the files that are there, and keep those as *.old
        #[arg(long)]
        upgrade: bool,
        /// What a bare `bulkhead run` then starts
        #[arg(trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
        command: Vec<String>,
    },
    #[command(flatten)]
    Changes(bulkhead_cli_args::changes::Verb),
    /// Print the box's decisions, oldest first
    Log(log::Options),
    /// Show each service of the running box, with its pid and its restarts
    Status {
        #[command(flatten)]
        which: Which,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Answer the requests that an @ask rule has held in the running box
    Approve(approve::Options),
    /// Put a question to a decision model, to try it out for a [score] table
    Ask(bulkhead_cli_args::Ask),
    /// Work with the box's policy
    #[command(subcommand)]
    Policy(PolicyVerb),
    /// Run many tasks, each in a fresh box, here or on workers
    #[command(subcommand)]
    Fleet(bulkhead_cli_args::Fleet),
    /// Serve a web page with the box's decisions, budgets and approvals, the fleet and a playground
    Console(bulkhead_cli_args::Console),
    /// Work with replacements for the checkpoints
    #[command(subcommand)]
    Checkpoint(CheckpointVerb),
    /// Print the Seatbelt profiles that the box would have on a Mac
    Profile(profile::Options),
    /// Watch a scripted agent meet a policy; needs no key and no config
    Demo,
    /// Check that this host can run a box, and print the fix for whatever it lacks
    Doctor {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
        /// Check nothing, and print the seccomp profile for a container that holds a box
        #[arg(long, conflicts_with = "json")]
        seccomp_profile: bool,
    },
    /// Print a script that completes this command line in your shell
    Completions {
        /// The shell that will read it
        shell: Shell,
    },
    /// Print the manual page, for `man -l -`
    Man,
}

#[derive(Subcommand)]
pub(crate) enum PolicyVerb {
    #[command(flatten)]
    Tool(bulkhead_cli_args::Verb),
    /// Add a recipe to the policy, with the labels and fields that it needs
    Add {
        #[command(flatten)]
        which: Which,
        /// Without one, the recipes are listed
        recipe: Option<String>,
    },
    /// Print the default rules
    Defaults {
        /// Print the default labels and settings instead
        #[arg(long)]
        labels: bool,
    },
    /// Put the edited policy in force in the running box
    Reload {
        #[command(flatten)]
        which: Which,
    },
    /// Write the schemas that the policy is checked against, for editors and other tools
    GenerateSchema {
        #[command(flatten)]
        which: Which,
        /// Where actions.cedarschema and events.dwschema go
        #[arg(long, value_name = "DIR")]
        output_dir: PathBuf,
    },
}

#[derive(Subcommand)]
pub(crate) enum CheckpointVerb {
    /// Test an implementation of a checkpoint against the contract, in a box made for that
    Verify {
        /// With neither --config nor a command, the box's own checkpoint is tested
        #[arg(value_parser = Service::checkpoint_names(), required_unless_present = "config")]
        role: Option<String>,
        /// Test what this box.toml names under [checkpoint]
        #[arg(long, value_name = "FILE", conflicts_with = "command")]
        config: Option<PathBuf>,
        /// The implementation
        #[arg(last = true)]
        command: Vec<String>,
    },
}
