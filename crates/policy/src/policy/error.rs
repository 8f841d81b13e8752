//! Why a rule or a temporal clause has no value for a request. The request is then denied.

use bulkhead_proto::v1::Score;
use cedar_policy_core::evaluator::EvaluationError;
use cedar_policy_core::parser::err::ParseErrors;

#[derive(Debug, thiserror::Error)]
pub enum EvalError {
    #[error("{name} failed: {cause}")]
    Rule { name: String, cause: Box<Self> },
    #[error(transparent)]
    Cedar(#[from] Box<EvaluationError>),
    #[error(transparent)]
    Clause(#[from] ClauseError),
    #[error(transparent)]
    ToolNamespace(#[from] Box<ParseErrors>),
    #[error("a condition is neither true nor false")]
    NotBoolean,
    #[error("the action is unknown")]
    UnknownAction,
    #[error("an input field has a type that no action declares")]
    UndeclaredType,
    /// The rule's value depends on these scores, which are missing.
    #[error("{}", .0.iter().map(missing).collect::<Vec<_>>().join(". "))]
    Unscored(Vec<Score>),
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ClauseError {
    /// Dogwood's engine reports its errors as text.
    #[error("{0}")]
    Dogwood(String),
    #[error("a temporal clause has no verdict")]
    NoVerdict,
    /// The index names no clause, or the caller decides without history.
    #[error("a temporal clause has no history")]
    NoHistory,
}

fn missing(Score { name, failure, .. }: &Score) -> String {
    let cause = if failure.is_empty() { "no model was asked" } else { failure };
    format!("There is no score for {name}: {cause}")
}
