//! Reads the `[mcp.<name>]` tables, each of which names a stdio or an HTTP MCP server.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use crate::context::LoadContext;
use crate::document::{Entry, MAX_LABEL_BYTES, Table, check_name, refusing};
use crate::error::Diagnostic;
use crate::model::{McpServers, StdioServer};
use crate::{process, routes};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_TIMEOUT: Duration = Duration::from_secs(30 * 24 * 60 * 60);

pub(crate) fn read(
    context: &mut LoadContext<'_>,
    mcp: &Table<'_>,
    workspace: &Path,
) -> Result<McpServers, Diagnostic> {
    let mut servers = McpServers::default();
    for (name, entry) in names(mcp)?.into_iter().zip(&mcp.entries) {
        let table = entry.table()?;
        table.require("type", "\"stdio\"")?;
        if table.choice("type", &["stdio", "http"])? == Some("http") {
            let destinations = http(entry, &servers)?;
            servers.http.insert(name, destinations);
            continue;
        }
        let process = process::tool(context, entry, workspace, &["type", "timeout"])?;
        servers.stdio.insert(name, StdioServer { process, timeout: timeout(&table)? });
    }
    Ok(servers)
}

/// Returns the servers' names. Each name becomes a namespace in the policy, so two names that
/// give the same namespace are refused.
pub(crate) fn names(mcp: &Table<'_>) -> Result<Vec<String>, Diagnostic> {
    let mut owners = BTreeMap::from([("Box".to_owned(), "the built-in actions".to_owned())]);
    for entry in &mcp.entries {
        check_name("MCP server name", &entry.key, MAX_LABEL_BYTES)?;
        let namespace = bulkhead_policy_schema::namespace(entry.key.value);
        if let Some(owner) = owners.insert(namespace.clone(), format!("`[{}]`", entry.full_key)) {
            let cause =
                format!("a policy would call its tools `{namespace}::Action`, as it does {owner}");
            return Err(refusing(
                "MCP server name",
                &entry.key,
                Diagnostic::new(cause, "rename it"),
            ));
        }
    }
    Ok(mcp.entries.iter().map(|entry| entry.key.value.to_owned()).collect())
}

fn http(entry: &Entry<'_>, earlier: &McpServers) -> Result<Vec<String>, Diagnostic> {
    let table = entry.table()?;
    table.allow_only(&["type", "destinations", "secret"]).map_err(Diagnostic::unquoted)?;
    routes::destinations(&entry.full_key, &table, &mut Vec::new(), earlier)
}

fn timeout(table: &Table<'_>) -> Result<Duration, Diagnostic> {
    let Some(text) = table.text("timeout")? else { return Ok(DEFAULT_TIMEOUT) };
    let time = humantime::parse_duration(text.value).ok();
    time.filter(|time| (Duration::from_millis(1)..=MAX_TIMEOUT).contains(time)).ok_or_else(|| {
        let diagnostic =
            Diagnostic::new("it is not a time of up to 30 days", "write \"90s\" or \"1h\"");
        refusing("`timeout`", &text, diagnostic)
    })
}
