//! Turns an MCP tool call into a request for the tool's own action, with typed arguments.

mod arguments;
mod number;

use std::collections::BTreeMap;
use std::path::Path;

use bulkhead_policy_schema::{Definitions, Record as Arguments};
use bulkhead_proto::v1::{Ask, McpInput};
use dogwood_language::Value;

use crate::action::{Action, Tool};
use crate::decision::Decision;
use crate::policy::view::{CALLER, View};
use crate::policy::{Policy, ToolTypecheck};
use crate::request::{Exemption, Request};
use crate::subject::clip;
use crate::vocabulary::Vocabulary;

/// The request for a tool's own action, which is decided after the `mcp:call` that carries it.
pub struct ToolCall {
    pub tool: Tool,
    /// The request for the tool's action, or why the call cannot be put to the rules.
    pub request: Result<Request, Decision>,
}

/// By namespace, the tools that the servers last listed, as far as they can be read.
pub fn stored(history_folder: &Path, vocabulary: &Vocabulary) -> BTreeMap<String, Definitions> {
    let read = |server| {
        let definitions =
            bulkhead_policy_schema::read_definitions(history_folder, server).ok()??;
        Some((vocabulary.namespace(server)?.into(), definitions))
    };
    vocabulary.servers().filter_map(read).collect()
}

/// Checks a policy against the definitions that were last listed.
pub fn typecheck_stored(
    history_folder: &Path,
    policy: &Policy,
    vocabulary: &Vocabulary,
) -> ToolTypecheck {
    let stored = stored(history_folder, vocabulary);
    let declared = |tool: &Tool| {
        Some((tool.clone(), Arguments::of_tool(stored.get(&tool.namespace)?.get(&tool.name)?)))
    };
    let mut typecheck =
        policy.typecheck(&policy.named_tools().filter_map(declared).collect(), vocabulary);
    policy.typecheck_unscoped(&mut typecheck, |namespace| stored.get(namespace), vocabulary);
    typecheck
}

impl ToolCall {
    /// Builds a call that is only simulated or replayed, and so may lack arguments that no rule
    /// reads.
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
        let is_forbidden =
            |own| matches!(policy.decide(own, |_| Err(String::new())), Decision::Forbidden(_));
        self.request.as_ref().map_or(true, is_forbidden)
    }
}

/// Builds the request for a tool's own action from the call's arguments.
pub fn request(ask: &Ask, call: &McpInput, tool: &Tool, view: &View) -> Result<Request, Decision> {
    let mut input = arguments::convert(view, call.arguments.as_deref().unwrap_or("{}"))
        .map_err(|reason| refusal("mcp-refinement", &reason))?;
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
    })
}

pub fn refusal(gate: &str, reason: &str) -> Decision {
    Decision::Enforced { gate: gate.into(), reason: clip(reason) }
}
