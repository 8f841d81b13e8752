//! Runs Dogwood's parser and validator, and words what they find.

use std::sync::Arc;

use dogwood_language::{
    ActionConstraint, Error, LoweredPolicySet, ParsedPolicySet, PolicySchema, ServiceSchema,
    Validator,
};
use miette::Diagnostic;

use super::finding::Finding;
use super::rule::Rule;
use crate::action::{ACTION_TYPE, Action};

const SCHEMA_FIX: &str = "use the actions, events, fields and types that docs/policy.md lists";
const LABEL_FIX: &str =
    "use a label from `[labels]` in box.toml; a new one needs a restart of the box";
const SYNTAX: &str = "failed to parse policy source";
const SYNTAX_FIX: &str = "a rule reads `permit (principal, action == Box::Action::\"fs:read\", \
                          resource) when { ... };`";

pub fn lower(text: &str, actions: &str) -> Result<LoweredPolicySet, Finding> {
    let service = ServiceSchema::builder().event_schema_str(bulkhead_schema::EVENTS).build();
    let service = service.map_err(Finding::internal)?;
    let schema = PolicySchema::from_cedarschema_str(actions).map_err(Finding::internal)?;
    let parsed = ParsedPolicySet::parse(text, &service).map_err(|error| syntax(&error))?;
    for policy in parsed.policies() {
        if let Some(provider) = policy.provider_invocations().next() {
            return Err(Finding::new(
                format!("{SYNTAX}: `{provider}` calls an information provider, and a box has none"),
                find(text, &provider),
                "decide on the fields of context.input",
            ));
        }
        let scope = policy.scope();
        let actions = match scope.action() {
            ActionConstraint::Any => &[],
            ActionConstraint::Eq(action) => std::slice::from_ref(action),
            ActionConstraint::In(actions) => actions.as_slice(),
        };
        for action in actions {
            let name = action.id().unescaped();
            if action.type_name().to_string() != ACTION_TYPE || Action::named(name).is_none() {
                return Err(unknown_action(&action.to_string(), name, text));
            }
        }
    }
    parsed.lower(&schema).map_err(|error| syntax(&error))
}

pub fn validate(
    lowered: &LoweredPolicySet,
    rules: &[Arc<Rule>],
    text: &str,
) -> Result<(), Finding> {
    let result = Validator::new().validate(lowered);
    let Some(error) = result.validation_errors().min_by_key(|error| offset(*error)) else {
        return Ok(());
    };
    let at = offset(error);
    let message = error.to_string();
    // Cedar names the rule by its position.
    let named = message.strip_prefix("for policy `").and_then(|rest| rest.split_once('`'));
    let message = named.map_or(&*message, |(_, rest)| rest.trim_start_matches([',', ':', ' ']));
    if let Some(action) = message.strip_prefix("unrecognized action `") {
        let name = action.split('"').nth(1).unwrap_or_default();
        return Err(unknown_action(action.trim_end_matches('`'), name, text));
    }
    let rule = rules.iter().find(|rule| at.is_some_and(|at| rule.span.contains(&at)));
    // For a wrong enum value, Cedar points at the whole rule.
    let entity = message.strip_prefix("entity `").and_then(|rest| rest.split('`').next());
    let written = rule.zip(entity).and_then(|(rule, entity)| {
        Some(rule.span.start + find(text.get(rule.span.clone())?, entity)?)
    });
    let at = written.or(at);
    let place = rule.map(|rule| format!("in {}, ", rule.name())).unwrap_or_default();
    let (message, fix) = match message.split_once(" set by the event schema's `max_window`") {
        // The library's advice is to edit that schema, which a policy cannot do.
        Some((cause, _)) => (cause, "use a window of at most 30d".into()),
        None if message.contains("input.labels.") => (message, LABEL_FIX.into()),
        None => (message, error.help().map_or_else(|| SCHEMA_FIX.into(), |help| help.to_string())),
    };
    Err(Finding::new(format!("policy fails schema validation: {place}{message}"), at, fix))
}

fn syntax(error: &Error) -> Finding {
    let message = error.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
    let fix = error.help().map_or_else(|| SYNTAX_FIX.into(), |help| help.to_string());
    Finding::new(format!("{SYNTAX}: {message}"), offset(error), fix)
}

fn unknown_action(written: &str, name: &str, text: &str) -> Finding {
    let raised = Action::ALL.into_iter().filter(|&action| action != Action::FsOther);
    let names: Vec<_> = raised.map(Action::name).collect();
    let distances = names.iter().map(|known| (strsim::damerau_levenshtein(name, known), known));
    let fix = match distances.min() {
        Some((0..=3, nearest)) => format!("write {ACTION_TYPE}::\"{nearest}\""),
        _ => format!("the actions are {}", names.join(", ")),
    };
    let at = find(text, written).or_else(|| find(text, &format!("\"{name}\"")));
    Finding::new(format!("policy references unknown action: {written}"), at, fix)
}

fn offset(error: &dyn Diagnostic) -> Option<usize> {
    Some(error.labels()?.next()?.offset())
}

/// The first occurrence that is neither in a comment nor the end of a longer name.
fn find(text: &str, needle: &str) -> Option<usize> {
    text.match_indices(needle).map(|(at, _)| at).find(|&at| {
        let before = text.get(..at).and_then(|head| head.rsplit('\n').next()).unwrap_or_default();
        !before.trim_start().starts_with("//")
            && (needle.starts_with('"') || !before.ends_with(':'))
    })
}
