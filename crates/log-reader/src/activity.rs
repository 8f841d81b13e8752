//! Finds what a run's summary tells, without reading the permitted reads.

use std::io;
use std::path::Path;

use bulkhead_audit_log::otlp::Attributes;
use bulkhead_audit_log::{Decision, Verdict, decisions_in, is_agents_line, names};
use serde::Deserialize;
use serde_json::Value;

use crate::lines::{Keywords, Lines};

const COMMANDS: [&str; 2] = ["shell:exec", "shell:spawn"];
const TRAFFIC: [&str; 2] = ["net:connect", "http:request"];

pub enum Activity {
    /// A final denial, or a request that only shadow mode has let pass.
    Refusal(Box<Decision>),
    /// A command has been permitted.
    Command {
        caller: String,
    },
    /// A connection or a request to this host has been permitted.
    Host(String),
    Tokens {
        input: u64,
        output: u64,
    },
}

/// The activity of one run that is logged from now on. Whatever cannot be read is left out.
pub fn activity_from_now(
    log_folder: &Path,
    run_id: &str,
) -> io::Result<impl Iterator<Item = Activity> + use<>> {
    let mut lines = Lines::open_at_end(log_folder)?;
    // A run may change very many files, so only a line with one of these words is parsed.
    let decisions = Keywords::new(&[["deny", "shadowed"], COMMANDS, TRAFFIC].concat());
    let tokens = Keywords::new(&[names::TOKENS_USED]);
    let own = Keywords::new(&[run_id]);
    let next_line = move || {
        let line = lines.next().ok()??;
        let mut found = Vec::new();
        if !own.any_in(line) {
            return Some(found);
        }
        if decisions.any_in(line) {
            found.extend(decisions_in(line).into_iter().flat_map(of_decision));
        }
        if tokens.any_in(line) {
            found.extend(tokens_in(line).unwrap_or_default());
        }
        Some(found)
    };
    Ok(std::iter::from_fn(next_line).flatten())
}

fn of_decision(decision: Decision) -> impl Iterator<Item = Activity> {
    let action = decision.action.as_str();
    let effect = match decision.verdict {
        Verdict::Deny => None,
        _ if COMMANDS.contains(&action) => {
            Some(Activity::Command { caller: decision.caller.clone() })
        }
        _ if TRAFFIC.contains(&action) => host_of(&decision.resource).map(Activity::Host),
        _ => None,
    };
    let is_refusal = decision.is_refusal() || decision.cause == "shadowed";
    effect.into_iter().chain(is_refusal.then(|| Activity::Refusal(decision.into())))
}

/// The resource is `host:port`, and then any path.
fn host_of(resource: &str) -> Option<String> {
    let (host, _port) = resource.split('/').next()?.rsplit_once(':')?;
    Some(host.into())
}

fn tokens_in(line: &[u8]) -> Option<Vec<Activity>> {
    if is_agents_line(line) {
        return None;
    }
    let export: Value = serde_json::from_slice(line).ok()?;
    let records = export.pointer("/resourceLogs/0/scopeLogs/0/logRecords")?.as_array()?;
    let tokens = |record: &Value| {
        let Attributes(attributes) = Attributes::deserialize(record.get("attributes")?).ok()?;
        let count = |key: &str| {
            let attribute = attributes.iter().find(|attribute| attribute.key == key)?;
            attribute.value.int_value.as_ref()?.as_str()?.parse().ok()
        };
        let input = count(names::INPUT_TOKENS)?;
        let output = count(names::OUTPUT_TOKENS)?;
        Some(Activity::Tokens { input, output })
    };
    Some(records.iter().filter_map(tokens).collect())
}
