//! Turns an MCP tool call into a request for the tool's own action, with typed arguments.

mod arguments;
mod number;

use bulkhead_policy_schema::Record as Arguments;
use bulkhead_proto::v1::{Ask, McpInput};
use dogwood_language::Value;

use crate::action::{Action, Tool};
use crate::decision::Decision;
use crate::policy::view::{CALLER, View};
use crate::policy::{ClauseError, Diagnostic, Policy};
use crate::request::{Exemption, Request};
use crate::subject::clip;
use arguments::TypeMismatch;

/// The request for a tool's own action, which is decided after the `mcp:call` that carries it.
pub struct ToolCall {
    pub tool: Tool,
    /// The request for the tool's action, or why the call cannot be put to the rules.
    pub request: Result<Request, CallError>,
}

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("is not among the tools that its server has listed")]
    Unlisted,
    #[error("cannot be called, because the policy does not fit it: {}", .0.cause())]
    PolicyMismatch(Diagnostic),
    #[error("{0}")]
    Arguments(TypeMismatch),
    #[error("its tool has not been checked")]
    Unchecked,
}

impl From<CallError> for Decision {
    fn from(error: CallError) -> Self {
        let gate = match error {
            CallError::Unlisted => "mcp-catalog",
            CallError::PolicyMismatch(_) => "mcp-schema",
            CallError::Arguments(_) => "mcp-refinement",
            CallError::Unchecked => return Self::fault(error),
        };
        Self::Enforced { gate: gate.into(), reason: clip(&error.to_string()) }
    }
}

impl ToolCall {
    /// Builds a call that may lack arguments which no rule reads: one of a tool that no rule names,
    /// or one that is only simulated or replayed.
    pub fn lenient(
        ask: &Ask,
        call: &McpInput,
        tool: Tool,
        definition: Option<&str>,
        policy: &Policy,
    ) -> Option<Self> {
        let declared = definition.map_or_else(Arguments::unknown, Arguments::of_tool);
        let request = request(ask, call, &tool, &View::lenient(declared, policy.reads_of(&tool)?));
        Some(Self { tool, request })
    }

    /// Whether the call is refused whatever history holds.
    pub fn is_certain_refusal(&self, policy: &Policy) -> bool {
        let Ok(request) = &self.request else { return true };
        matches!(policy.decide(request, |_| Err(ClauseError::NoHistory)), Decision::Forbidden(_))
    }
}

/// Builds the request for a tool's own action from the call's arguments.
pub fn request(ask: &Ask, call: &McpInput, tool: &Tool, view: &View) -> Result<Request, CallError> {
    let mut input = arguments::convert(view, call.arguments.as_deref().unwrap_or("{}"))
        .map_err(CallError::Arguments)?;
    if !view.declares_caller {
        input.insert(CALLER.into(), Value::String(ask.caller.clone()));
    }
    Ok(Request {
        id: ask.id.clone(),
        action: Action::Tool,
        tool: Some(tool.clone()),
        input: input.into_iter().map(|(name, value)| (name.into(), value)).collect(),
        exemption: Exemption::Always,
        unscored: Vec::new(),
        estimate: None,
        history_labels: Vec::new(),
        file: Default::default(),
    })
}
