//! How history can fail.

use std::sync::Arc;

use super::store::StoreError;
use crate::policy::ClauseError;

/// Why recorded events are not on disk. Every reply that waited for them gets a copy.
#[derive(Debug, Clone, thiserror::Error)]
pub enum WriteError {
    #[error("history cannot be written: {0}")]
    Commit(Arc<dyn std::error::Error + Send + Sync>),
    #[error("history is closed")]
    Closed,
    #[error("history's writer met an internal error")]
    WriterPanicked,
}

/// Why history cannot be opened, or cannot take a new policy or a reset.
#[derive(Debug, thiserror::Error)]
pub enum HistoryError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Clause(#[from] ClauseError),
    #[error(transparent)]
    Write(#[from] WriteError),
    #[error("policy staging failed: {0}")]
    FirstCommit(WriteError),
    #[error(transparent)]
    WriterThread(std::io::Error),
}
