//! The verbs that the launcher lists and hands to another of Bulkhead's programs, so that it need hold no policy engine
//! and no network client or server itself.
//!
//! Trusts the operator, who typed them.

mod ask;
pub mod changes;
mod fleet;

use std::fs::File;
use std::path::{Path, PathBuf};

pub use ask::{Ask, FindModel, FoundModel};
use bulkhead_proto::v1::{FileForbid, decider_setup};
use clap::{Args, Parser, Subcommand};
pub use fleet::{Boxes, Console, Fleet, FleetRun, FleetStatus, FleetWorker, Nats};

#[derive(Subcommand)]
pub enum Verb {
    /// Find the mistakes in the policy, and what it may not do as meant
    Check(Check),
    /// Run scenarios against the policy, with no sandbox
    Test(Test),
    /// Say why a request was refused, or what would become of one
    Explain(Explain),
    /// List the recorded verdicts that the edited policy would change
    Replay(Replay),
    /// Print a small policy that permits what a run with --shadow did
    Learn(Learn),
    /// Show how much of each budget has been used
    Budgets(Budgets),
    /// Make a @sticky rule forget the events that it has seen
    Reset(Reset),
}

#[derive(Args)]
pub struct Subject {
    /// The box's box.toml [default: the box of the current folder]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Use this policy, in place of the one that the config names
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
}

#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    pub subject: Subject,
    /// The same as --policy
    #[arg(conflicts_with = "policy")]
    pub file: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
    /// Fail on a warning too
    #[arg(long)]
    pub strict: bool,
}

#[derive(Args)]
pub struct Test {
    #[command(flatten)]
    pub subject: Subject,
    /// Files of scenarios, or folders to search for *.scenarios [default: the config's folder]
    pub paths: Vec<PathBuf>,
    /// Fail if a rule decides no step
    #[arg(long)]
    pub strict: bool,
}

#[derive(Args)]
pub struct Explain {
    #[command(flatten)]
    pub subject: Subject,
    /// Take the last decision that has this text in its request or its rule, denial or not
    #[arg(long, value_name = "TEXT")]
    pub find: Option<String>,
    /// Take the last decision up to this time, as `bulkhead log` prints it
    #[arg(long, value_name = "TIME")]
    pub at: Option<String>,
    /// Take this decision, which is one line of `bulkhead log --json`
    #[arg(long, value_name = "JSON", conflicts_with_all = ["find", "at", "request"])]
    pub decision: Option<String>,
    /// A request to imagine, such as `run git push` or `GET example.com` [default: the last denial]
    #[arg(trailing_var_arg = true, conflicts_with_all = ["find", "at"])]
    pub request: Vec<String>,
}

#[derive(Args)]
pub struct Replay {
    #[command(flatten)]
    pub subject: Subject,
    /// Print one JSON object for each verdict that changes
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Learn {
    #[command(flatten)]
    pub subject: Subject,
    /// Print only the permits that the policy lacks
    #[arg(long)]
    pub missing: bool,
    /// Learn from every recorded shadow run, and not only the last
    #[arg(long)]
    pub all_runs: bool,
}

#[derive(Args)]
pub struct Budgets {
    #[command(flatten)]
    pub subject: Subject,
    /// Print one JSON object for each
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Reset {
    /// The box's box.toml [default: the box of the current folder]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The rule's @id
    pub rule: String,
}

/// What these verbs need of a config.
#[derive(Default)]
pub struct Described {
    /// `None` where there is no config, and so nothing but the home and the current folder.
    pub config: Option<PathBuf>,
    /// One that cannot be read matters only to a verb that is given no other.
    pub policy: Option<Result<decider_setup::Policy, String>>,
    /// The machine's, the user's, the default and the granted rules, as parts to append to any policy.
    pub shared: String,
    /// The rules that the preset adds to any policy.
    pub added: String,
    pub home: String,
    pub workspace: PathBuf,
    pub labels: Vec<decider_setup::Label>,
    pub fields: Vec<String>,
    pub scores: Vec<decider_setup::Score>,
    pub servers: Vec<String>,
    pub history_folder: PathBuf,
    pub log_folder: PathBuf,
    pub boot_id: String,
    pub is_running: bool,
    /// `None` if the box has never run.
    pub lock: Option<Lock>,
    pub search_git: Option<SearchGit>,
    /// Gives a warning for each direct grant that passes by one of these rules, or by a label.
    pub bypasses: Option<Bypasses>,
}

/// Keeps the box from starting while the file is open, and gives the box's id.
pub type Lock = Box<dyn Fn() -> Result<(File, String), String>>;

/// Gives the labels, with the `git_objects` of those that a policy with this text may watch.
pub type SearchGit = Box<dyn Fn(&str) -> Vec<decider_setup::Label>>;

pub type Bypasses = Box<dyn Fn(&[FileForbid]) -> Vec<String>>;

/// Describes this config or else the current folder's box. With `true`, a folder need not have one.
pub type Describe = fn(Option<&Path>, bool) -> Result<Described, String>;

#[derive(Parser)]
#[command(name = "bulkhead policy")]
struct CommandLine {
    #[command(subcommand)]
    verb: Verb,
}

impl Verb {
    /// Parses the command line of `bulkhead-policy`. The launcher hands it over with `policy` as the
    /// first argument, which may be left out.
    pub fn of_this_process() -> Self {
        let mut words = std::env::args_os().skip(1).peekable();
        words.next_if(|first| first == "policy");
        CommandLine::parse_from(std::iter::once("policy".into()).chain(words)).verb
    }
}
