//! MCP servers behind the broker, on standard input and output and over HTTP.

#[cfg(feature = "agents")]
mod agents;
mod approvals;
mod budgets;
mod catalog;
pub mod client;
mod codes;
mod faults;
mod frames;
mod gates;
mod headers;
mod sandbox;
pub mod servers;
mod start;
mod subscriptions;

use client::Client;
use servers::{Servers, Transport};

const CALLS: &str =
    r#"@id("mcp") permit (principal, action == Box::Action::"mcp:call", resource);"#;

/// A rule on `mcp:call`, whose id is `id` and whose description is `Not so.`
fn forbid_call(id: &str, condition: &str) -> String {
    forbid(id, r#"Box::Action::"mcp:call""#, condition)
}

/// The same on the action of a tool of the server `docs`.
fn forbid_tool(id: &str, tool: &str, condition: &str) -> String {
    forbid(id, &format!("docs::Action::\"{tool}\""), condition)
}

fn forbid(id: &str, action: &str, condition: &str) -> String {
    format!(
        r#"@id("{id}") @description("Not so.") forbid (principal, action == {action}, resource) {condition};"#
    )
}
