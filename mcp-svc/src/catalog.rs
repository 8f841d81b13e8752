//! Shows the decider each page of a server's tools, and leaves out those that no call could use.

use std::collections::HashSet;

use bulkhead_canonical::json::{self, Object};
use bulkhead_checkpoint::proto::{Catalog, catalog::Tool};
use serde_json::value::RawValue;

use crate::{Server, limits};

/// `tools` is a part of `message`. Returns the rewritten message if any tool is left out.
pub fn filter_tools(server: &Server, message: &str, tools: &RawValue) -> Option<String> {
    let name_of = |tool: &RawValue| Object::parse(tool.get())?.text("name");
    let listed: Vec<_> =
        json::array(tools.get())?.into_iter().map(|tool| (name_of(tool), tool.get())).collect();
    let mut named = listed
        .iter()
        .filter_map(|(name, definition)| Some((name.clone()?, *definition)))
        .peekable();
    let mut hidden = HashSet::new();
    while named.peek().is_some() {
        let mut tools = Vec::new();
        let mut bytes = 0;
        while let Some((name, definition)) = named.next_if(|_| bytes < limits::CATALOG_BATCH_BYTES)
        {
            bytes += name.len() + definition.len();
            server.parameter_headers.record_tool(&name, definition);
            tools.push(Tool { name, definition: definition.into() });
        }
        match server.bus.catalog(Catalog { server: server.name.clone(), tools }) {
            Ok(reply) => {
                hidden.extend(reply.hidden);
                for warning in reply.warnings {
                    server.warn(warning);
                }
            }
            // Each call is decided all the same, and is refused if a rule needs the tool's definition.
            Err(error) => server.warn(format!(
                "the tools of MCP server \"{}\" were not taken: {error}",
                server.name
            )),
        }
    }
    if hidden.is_empty() {
        return None;
    }
    let shown =
        listed.iter().filter(|(name, _)| name.as_ref().is_none_or(|name| !hidden.contains(name)));
    let shown: Vec<_> = shown.map(|(_, definition)| *definition).collect();
    json::splice(message, tools, &format!("[{}]", shown.join(",")))
}
