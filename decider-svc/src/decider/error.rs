//! The ways in which the decider refuses a request, or fails to decide one.

use bulkhead_bus::ProtocolViolation;
use bulkhead_policy::event::UnfitEnding;
use bulkhead_policy::history::{HistoryError, WriteError};
use bulkhead_policy::policy::NotSticky;
use bulkhead_policy::request::{InvalidField, MAX_ID_BYTES};

use crate::audit::{LogError, ViolationKind};
use crate::connections::StillOpen;
use crate::quota::QuotaError;
use crate::session::MAX_INSTANCE_BYTES;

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
    #[error("only the gateway may report the tokens of a model call")]
    UsageFromOtherRole,
    #[error(transparent)]
    Quota(#[from] QuotaError),
    /// The role has filled its part of the log's queue.
    #[error(transparent)]
    LogQueue(LogError),
}

/// Why an ask cannot be decided, or its verdict cannot be given. It is then denied.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("another run of this project did not close what is now forbidden: {0}")]
    Sibling(bulkhead_bus::ChannelError),
    #[error(transparent)]
    Invalid(#[from] InvalidField),
    #[error(transparent)]
    History(#[from] WriteError),
    #[error(transparent)]
    Log(LogError),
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

/// Why a checkpoint's `Hello` is refused.
#[derive(Debug, thiserror::Error)]
pub enum SessionError {
    #[error("{}", ProtocolViolation::Version(*.0))]
    Version(u32),
    #[error("an instance is named by 1 to {MAX_INSTANCE_BYTES} letters and digits")]
    BadName,
    #[error("an instance of that name is present")]
    NameTaken,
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
            Self::CatalogFromOtherRole | Self::UsageFromOtherRole => ViolationKind::Role,
            Self::Quota(_) | Self::LogQueue(_) => ViolationKind::Flood,
        }
    }
}

impl SessionError {
    /// `None` if the checkpoint is not at fault.
    pub fn kind(&self) -> Option<ViolationKind> {
        match self {
            Self::Version(_) => Some(ViolationKind::Version),
            Self::BadName | Self::NameTaken => Some(ViolationKind::Malformed),
            Self::Stopped => None,
        }
    }
}
