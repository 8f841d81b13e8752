//! The ways in which reading the log fails.

use std::io;
use std::path::PathBuf;

use bulkhead_audit_log::LineError;

#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error("the decision log fails verification at {place}: {cause}")]
    Broken { place: String, cause: String },
    #[error("line {line} of the decision log {} is damaged: {cause}", path.display())]
    Damaged { path: PathBuf, line: u64, cause: LineError },
    #[error("the decision log {} is damaged at its line {line}, so the rest of it cannot be read", path.display())]
    DamagedReads { path: PathBuf, line: u64 },
    #[error("this box has no decision log yet: its first run creates {}", path.display())]
    Missing { path: PathBuf },
    #[error("cannot print the decisions: {0}")]
    Output(io::Error),
    #[error("the decision log {} has format {version}, which only a later release reads", path.display())]
    UnknownVersion { path: PathBuf, version: u32 },
    #[error("cannot read the decision log {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
}
