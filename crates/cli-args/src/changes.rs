//! The verbs of `bulkhead-changes`.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

#[derive(Subcommand)]
pub enum Verb {
    /// List this project's runs, or the steps of one
    Runs(Runs),
    /// Show what is held for review and what a run changed, with the command behind each change
    Diff(Diff),
    /// Take back what a run changed, and keep what anyone else has changed since
    Undo(Undo),
    /// Reverse the last undo
    Redo(Redo),
    /// Apply the changes that are held for review
    Accept(Accept),
    /// List every project that has a box, with the space that it takes
    List(List),
    /// Free space. History, rules, the log and the agents' sessions stay, unless a flag names them.
    Clean(Clean),
}

#[derive(Args)]
pub struct Runs {
    /// The box's box.toml [default: the box of the current folder]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// List every run that is kept, and not only the last 20
    #[arg(long, conflicts_with = "run")]
    pub all: bool,
    /// Print one JSON object for each
    #[arg(long)]
    pub json: bool,
    /// List the steps of this run, or of the `last` one that changed anything
    #[arg(value_name = "ID")]
    pub run: Option<String>,
}

/// Which changes are meant.
#[derive(Args, Default)]
pub struct Selection {
    /// The box's box.toml [default: the box of the current folder]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// This run, as `bulkhead runs` names it [default: the last one with changes that are not undone]
    #[arg(long, value_name = "ID", group = "part")]
    pub run: Option<String>,
    /// Only this step, such as 3f2a91c0.4, or 4 for a step of the default run
    #[arg(long, value_name = "ID", group = "part")]
    pub step: Option<String>,
    /// This step, and every later one of its run
    #[arg(long, value_name = "ID", group = "part")]
    pub from_step: Option<String>,
    /// Only these files and folders
    #[arg(value_name = "PATH")]
    pub paths: Vec<PathBuf>,
}

impl Selection {
    pub fn names_a_run(&self) -> bool {
        self.run.is_some() || self.step.is_some() || self.from_step.is_some()
    }
}

#[derive(Args)]
pub struct Diff {
    #[command(flatten)]
    pub selection: Selection,
    /// Print one line for each file
    #[arg(long, conflicts_with = "json")]
    pub stat: bool,
    /// Print one JSON object for each change
    #[arg(long)]
    pub json: bool,
    /// Print straight to the terminal, and not through $PAGER
    #[arg(long)]
    pub no_pager: bool,
}

#[derive(Args)]
pub struct Undo {
    #[command(flatten)]
    pub selection: Selection,
    #[command(flatten)]
    pub how: How,
}

#[derive(Args)]
pub struct Redo {
    /// The box's box.toml [default: the box of the current folder]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub how: How,
    /// Only these files and folders
    #[arg(value_name = "PATH")]
    pub paths: Vec<PathBuf>,
}

#[derive(Args)]
pub struct Accept {
    /// The box's box.toml [default: the box of the current folder]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Only these files and folders. A change that would lose a secret must be named.
    #[arg(value_name = "PATH")]
    pub paths: Vec<PathBuf>,
}

#[derive(Args, Clone, Copy)]
pub struct How {
    /// Say what would be done, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Also replace files whose later edits cannot be merged. Those edits are saved first.
    #[arg(long)]
    pub force: bool,
}

#[derive(Args)]
pub struct List {
    /// Print one JSON object for each project
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Clean {
    /// The box's box.toml [default: the box of the current folder]
    #[arg(long, value_name = "FILE", group = "which")]
    pub config: Option<PathBuf>,
    /// Clean every project that `bulkhead list` shows
    #[arg(long, group = "which")]
    pub all_projects: bool,
    /// Also drop the last run's saved changes, so that nothing can be undone
    #[arg(long)]
    pub changes: bool,
    /// Also drop the decision log, and the journal that `policy explain` reads
    #[arg(long)]
    pub log: bool,
    /// Drop all of the project's state, history and sessions included. Only the files from `bulkhead init` stay.
    #[arg(long)]
    pub everything: bool,
    /// The project's folder, which need not exist any more
    #[arg(group = "which")]
    pub folder: Option<PathBuf>,
}

#[derive(Parser)]
#[command(name = "bulkhead")]
struct CommandLine {
    #[command(subcommand)]
    verb: Verb,
}

impl Verb {
    pub fn of_this_process() -> Self {
        CommandLine::parse().verb
    }
}
