//! The ways in which the decider refuses a request, or fails to decide one.

use bulkhead_policy::event::UnfitEnding;
use bulkhead_policy::history::{HistoryError, WriteError};
use bulkhead_policy::policy::NotSticky;
use bulkhead_policy::request::{InvalidField, MAX_ID_BYTES};

use crate::audit::ViolationKind;
use crate::connections::StillOpen;
use crate::quota::QuotaError;

/// A request that breaks the bus's protocol. It gets no verdict, and counts against its role.
#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error("an ask needs an id of 1 to {MAX_ID_BYTES} bytes")]
    BadId,
    #[error("an ask selects no action")]
    NoAction,
    #[error("an outcome names no request that this role was permitted")]
    UnknownOutcome,
    #[error(transparent)]
    Ending(#[from] UnfitEnding),
    #[error("only the mcp checkpoint may send a catalog")]
    CatalogFromOtherRole,
    #[error(transparent)]
    Quota(#[from] QuotaError),
    /// The role has filled its part of the log's queue.
    #[error("{0}")]
    LogQueue(String),
}

/// Why an ask cannot be decided, or its verdict cannot be given. It is then denied.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Invalid(#[from] InvalidField),
    #[error(transparent)]
    History(#[from] WriteError),
    #[error("{0}")]
    Log(String),
    #[error(transparent)]
    StillOpen(#[from] StillOpen),
    #[error("its id names no instance that is present")]
    UnknownInstance,
    #[error("too many permitted requests have not ended yet")]
    TooManyOpenRequests,
    #[error("too many connections are open")]
    TooManyConnections,
    #[error("the box has stopped")]
    Stopped,
}

/// Why a new policy, or a reset of a rule, has not taken effect.
#[derive(Debug, thiserror::Error)]
pub enum ChangeError {
    #[error(transparent)]
    NotSticky(#[from] NotSticky),
    #[error(transparent)]
    History(#[from] HistoryError),
    #[error(transparent)]
    Fault(#[from] Fault),
}

impl RequestError {
    pub fn kind(&self) -> ViolationKind {
        match self {
            Self::BadId | Self::NoAction => ViolationKind::Malformed,
            Self::UnknownOutcome | Self::Ending(_) => ViolationKind::Outcome,
            Self::CatalogFromOtherRole => ViolationKind::Role,
            Self::Quota(_) | Self::LogQueue(_) => ViolationKind::Flood,
        }
    }
}
