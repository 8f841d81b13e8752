//! Works out what each run has changed, from the journals in a box's store. Also keeps the list of runs, and takes the
//! snapshot that stands in for a journal where changes cannot be seen as they are made.
//!
//! Runs with the operator's rights. Trusts the list of runs, which only the operator's own programs write. Trusts a
//! journal only for paths in its run's roots. Paths, commands and content come from an agent.

mod change;
mod contents;
mod event;
pub mod git;
mod node;
mod overview;
mod runs;
pub mod snapshot;
mod timeline;

use std::io;
use std::path::{Path, PathBuf};

pub use change::{Change, Part};
pub use contents::Contents;
pub use event::{Event, LeftOut, StepId};
pub use node::{Content, File, Node, Source};
pub use overview::{FileChange, Overview};
pub use runs::{
    Kind, RUNS_FOLDER, Reverted, Run, RunRecord, STORE_FOLDER, forget_runs, list_runs, run_name,
};
pub use timeline::Timeline;

#[derive(Debug, thiserror::Error)]
#[error("cannot use {}: {cause}", path.display())]
pub struct Error {
    path: PathBuf,
    cause: io::Error,
}

pub type Result<T> = std::result::Result<T, Error>;

fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error { path: path.into(), cause }
}
