//! The smallest change to a policy that would let a request through. It is tried before it is offered.

use std::collections::BTreeMap;

use bulkhead_policy::action::{ACTION_TYPE, Action};
use bulkhead_policy::decision::{Decision, Mode};
use bulkhead_policy::policy::{ClauseError, Policy, Rule, Text, statements};
use bulkhead_policy::request::Request;
use bulkhead_policy::subject::REDACTED;
use dogwood_language::Value;

use crate::simulator::Simulated;

pub fn find(simulated: &mut Simulated<'_, '_>) -> Vec<String> {
    let Simulated { policy, vocabulary, transaction, decision, evaluation, .. } = simulated;
    if !matches!(
        decision,
        Decision::Forbidden(_)
            | Decision::NoMatch
            | Decision::Held { .. }
            | Decision::Diverted { .. }
    ) {
        return Vec::new();
    }
    let Some(evaluation) = *evaluation else {
        return Vec::new();
    };
    let mut lines = vec![String::new()];
    let mut text = policy.source().text.to_owned();
    let mut values = BTreeMap::new();
    let mut exceptions = Vec::new();
    let mut needs_permit = false;
    for request in evaluation.requests() {
        let examined = policy.examine(request, |index| {
            let value = transaction.holds(request, index)?;
            values.extend(
                policy
                    .clauses()
                    .get(index)
                    .map(|clause| ((request.action, clause.key().clone()), value)),
            );
            Ok(value)
        });
        let matched: Vec<_> = examined
            .into_iter()
            .filter(|(_, unmet)| matches!(unmet, Ok(None)))
            .map(|(rule, _)| rule)
            .collect();
        needs_permit |=
            !matched.iter().any(|rule| rule.permits) && !policy.exempts(request, &vocabulary.home);
        let refusing =
            matched.iter().filter(|rule| !rule.permits && rule.label.mode != Mode::Shadow);
        for rule in refusing {
            let Some(exception) = exception(rule, request) else { return Vec::new() };
            exceptions.push((rule.span.start, rule.label.id.clone(), exception));
        }
    }
    exceptions.sort();
    let spans = statements(&text);
    for (start, _, exception) in exceptions.iter().rev() {
        let Some(span) = spans.iter().find(|span| span.end > *start) else { return Vec::new() };
        text.insert_str(span.end - 1, &format!("\n{exception}"));
    }
    for (_, id, exception) in &exceptions {
        lines.extend([
            format!("No permit lifts {id}. To let only this through, put before its `;`:"),
            format!("  {exception}"),
        ]);
    }
    if needs_permit {
        let rule = permit(evaluation.request);
        text += &format!("\n{}", rule.join("\n"));
        lines.push(format!(
            "{} this rule:",
            if exceptions.is_empty() { "To allow it, add" } else { "It also needs" }
        ));
        lines.extend(rule.iter().map(|line| format!("  {line}")));
    }
    let passes = Policy::load("", &text, vocabulary).is_ok_and(|(amended, _)| {
        evaluation.requests().all(|request| {
            let known = |index: usize| {
                values.get(&(request.action, amended.clauses().get(index)?.key().clone())).copied()
            };
            amended
                .decide_with_exemptions(request, &vocabulary.home, |index| {
                    known(index).ok_or(ClauseError::NoHistory)
                })
                .permits()
        })
    });
    if passes { lines } else { Vec::new() }
}

fn permit(request: &Request) -> [String; 2] {
    let scope = match request.action {
        // A connection is of no use without its requests.
        Action::NetConnect => {
            format!("action in [{}, {}]", written(Action::NetConnect), written(Action::HttpRequest))
        }
        action => format!("action == {}", written(action)),
    };
    [
        format!("permit (principal, {scope}, resource)"),
        format!("when {{ {} }};", condition(request)),
    ]
}

/// `None` if the journal has too little of the request to tell it from the others that the rule is meant to stop.
fn exception(rule: &Rule, request: &Request) -> Option<String> {
    let condition = match request.field("command") {
        Some(Value::String(line)) if request.tool.is_none() => {
            format!("context.input.command == {}", Text::literal(line))
        }
        _ => condition(request),
    };
    let is_hidden = |name| matches!(request.field(name), Some(Value::String(it)) if it == REDACTED);
    let lacks_content = request.action.plain_fields().iter().any(|(name, _)| is_hidden(name));
    if condition == "true" || condition.contains(REDACTED) || lacks_content || rule.reads_findings()
    {
        return None;
    }
    let is_alike = |action: &Action| match request.action {
        Action::NetConnect => Action::NETWORK.contains(action),
        Action::ShellExec | Action::ShellSpawn => Action::COMMANDS.contains(action),
        own => *action == own,
    };
    let action = request.tool.as_ref().map_or_else(|| written(request.action), ToString::to_string);
    let guard = if rule.actions.iter().all(is_alike) && request.tool.is_none() {
        String::new()
    } else {
        format!("action == {action} && ")
    };
    Some(format!("unless {{ {guard}{condition} }}"))
}

fn written(action: Action) -> String {
    format!("{ACTION_TYPE}::\"{}\"", action.name())
}

/// What tells this request from others of its action.
fn condition(request: &Request) -> String {
    let own: Vec<_> = request
        .input
        .iter()
        .map(|(name, _)| &**name)
        .filter(|name| *name != "caller" && bulkhead_policy_schema::is_name(name))
        .collect();
    let (required, optional): (&[&str], &[&str]) = match request.action {
        Action::NetConnect => (&["host", "port"], &[]),
        Action::HttpRequest => (&["host", "port", "method", "path"], &[]),
        Action::ShellExec => (&["program"], &[]),
        Action::ShellSpawn => (&["program"], &["subcommand"]),
        Action::McpCall => (&["server", "method"], &["tool", "prompt", "uri"]),
        action if action.is_file() => (&["path", "operation"], &[]),
        // A tool's action and a plain action are told apart by all of their fields.
        _ => (&[], &own),
    };
    let compare = |name: &&str| {
        let value = match request.field(name)? {
            Value::String(text) if text != REDACTED => Text::literal(text).to_string(),
            Value::Int(number) => number.to_string(),
            Value::Bool(flag) => flag.to_string(),
            Value::Entity { ty, id } => format!("{ty}::\"{id}\""),
            _ => return None,
        };
        let guard = if optional.contains(name) {
            format!("context.input has {name} && ")
        } else {
            String::new()
        };
        Some(format!("{guard}context.input.{name} == {value}"))
    };
    let parts: Vec<_> = required.iter().chain(optional).filter_map(compare).collect();
    if parts.is_empty() { "true".into() } else { parts.join(" && ") }
}
