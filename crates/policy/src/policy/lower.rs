//! Runs Dogwood's parser and validator, and turns what they find into diagnostics.

use std::collections::BTreeSet;
use std::sync::Arc;

use dogwood_language::{
    ActionConstraint, Error, LoweredPolicySet, ParsedPolicySet, PolicySchema, ServiceSchema,
    ValidationError, Validator,
};
use miette::Diagnostic as _;

use super::diagnostic::{Diagnostic, INVALID};
use super::lint::syntax_hints;
use super::rule::Rule;
use crate::action::{ACTION_TYPE, Action, NAMESPACE, Tool};
use crate::vocabulary::Vocabulary;

const SCHEMA_FIX: &str = "use the actions, events, fields and types that docs/policy.md lists";
pub const LABEL_FIX: &str =
    "use a label from `[labels]` in box.toml; a new one needs a restart of the box";
const MIXED_FIX: &str = "a list holds the actions of one namespace, so write a rule for each";
/// As `actions.cedarschema` writes them.
const GIT_FIELDS: [&str; 2] =
    [", host: String, repository: String", ", ref: String, operation: String"];
const SYNTAX: &str = "failed to parse policy source";
const SYNTAX_FIX: &str = "a rule reads `permit (principal, action == Box::Action::\"fs:read\", \
                          resource) when { ... };`";

/// Something that the validator has found.
pub struct Mistake {
    /// The number of the rule that it is in, if that is known.
    pub rule: Option<usize>,
    pub diagnostic: Diagnostic,
}

pub fn parse(text: &str, vocabulary: &Vocabulary) -> Result<ParsedPolicySet, Diagnostic> {
    let service = ServiceSchema::builder().event_schema_str(bulkhead_policy_schema::EVENTS).build();
    let service = service.map_err(Diagnostic::internal)?;
    let parsed = ParsedPolicySet::parse(text, &service).map_err(|error| {
        let found = stray_text(&error, text).unwrap_or_else(|| syntax(&error));
        syntax_hints::explain(found, text)
    })?;
    for policy in parsed.policies() {
        if let Some(provider) = policy.provider_invocations().next() {
            return Err(Diagnostic::new(
                format!("{SYNTAX}: `{provider}` calls an information provider, and a box has none"),
                find(text, &provider),
                "decide on the fields of context.input",
            ));
        }
    }
    for (action_type, name) in scopes(&parsed) {
        let is_known = match Tool::of_event(&action_type, &name) {
            Some(tool) => vocabulary.has_namespace(&tool.namespace),
            None => Action::of_event(&action_type, &name).is_some(),
        };
        if !is_known {
            let written = format!("{}::\"{}\"", action_type.join("::"), name.escape_debug());
            return Err(unknown_action(&written, &name, text, vocabulary));
        }
    }
    Ok(parsed)
}

pub fn scoped_tools(parsed: &ParsedPolicySet) -> BTreeSet<Tool> {
    scopes(parsed)
        .iter()
        .filter_map(|(action_type, name)| Tool::of_event(action_type, name))
        .collect()
}

/// `actions` must declare every action that a scope names.
pub fn lower(parsed: &ParsedPolicySet, actions: &str) -> Result<LoweredPolicySet, Diagnostic> {
    let schema = PolicySchema::from_cedarschema_str(actions).map_err(Diagnostic::internal)?;
    parsed.lower(&schema).map_err(|error| syntax(&error))
}

/// Returns the validator's mistakes, in the order of the file. `lowered` is `parsed` under `actions`.
///
/// The validator checks an unscoped rule against every action. One that does not cover the git actions need not fit
/// their fields, so its mistakes count only if it has some without those fields too.
pub fn validate(
    (parsed, actions): (&ParsedPolicySet, &str),
    lowered: &LoweredPolicySet,
    rules: &[Arc<Rule>],
    text: &str,
    vocabulary: &Vocabulary,
) -> Result<Vec<Mistake>, Diagnostic> {
    let mut found = mistakes(lowered, rules, text, vocabulary);
    let may_be_due_to_git = |mistake: &Mistake| {
        let rule = rules.iter().find(|rule| Some(rule.number) == mistake.rule);
        rule.is_some_and(|it| it.tool_scope.is_none() && !it.actions.contains(&Action::GitPush))
    };
    if found.iter().any(may_be_due_to_git) {
        let bare = GIT_FIELDS.iter().fold(actions.to_owned(), |all, it| all.replace(it, ""));
        let others = mistakes(&lower(parsed, &bare)?, rules, text, vocabulary);
        found.retain(|it| {
            !may_be_due_to_git(it) || others.iter().any(|other| other.rule == it.rule)
        });
    }
    Ok(found)
}

fn mistakes(
    lowered: &LoweredPolicySet,
    rules: &[Arc<Rule>],
    text: &str,
    vocabulary: &Vocabulary,
) -> Vec<Mistake> {
    let result = Validator::new().validate(lowered);
    let mut errors: Vec<_> = result.validation_errors().collect();
    errors.sort_by_key(|error| offset(*error));
    let explain = syntax_hints::explainer(text);
    let mistake = |error: &ValidationError| {
        let message = error.to_string();
        let at = offset(error);
        let help = error.help().map(|help| help.to_string()).unwrap_or_default();
        let (message_id, message) = split_id(&message);
        let (help_id, help) = split_id(&help);
        let around = rules.iter().find(|rule| at.is_some_and(|at| rule.span.contains(&at)));
        let rule = match message_id.or(help_id).and_then(|id| lowered.rule_ref(id)) {
            Some(rule) => Some(rule.rule_index + 1),
            None if matches!(error, ValidationError::Cedar { .. }) => {
                around.map(|rule| rule.number)
            }
            // A place inside a macro's body can seem to lie in an unrelated rule.
            None => around
                .filter(|rule| rule.is_temporal() && !rule.named_tools.is_empty())
                .map(|rule| rule.number),
        };
        Mistake { rule, diagnostic: explain(word(message, help, at, around, text, vocabulary)) }
    };
    errors.into_iter().map(mistake).collect()
}

/// The type and the name of each action that a scope names.
fn scopes(parsed: &ParsedPolicySet) -> Vec<(Vec<String>, String)> {
    let mut named = Vec::new();
    for scope in parsed.policies().map(|policy| policy.scope()) {
        let actions = match scope.action() {
            ActionConstraint::Any => &[],
            ActionConstraint::Eq(action) => std::slice::from_ref(action),
            ActionConstraint::In(actions) => actions.as_slice(),
        };
        named.extend(actions.iter().map(|action| {
            let action_type = action.type_name().to_string().split("::").map(Into::into).collect();
            (action_type, action.id().unescaped().into())
        }));
    }
    named
}

/// Cedar names the rule by its position, at the start of a message or of its help.
fn split_id(text: &str) -> (Option<&str>, &str) {
    match text.strip_prefix("for policy `").and_then(|rest| rest.split_once('`')) {
        Some((id, rest)) => (Some(id), rest.trim_start_matches([',', ':', ' '])),
        None => (None, text),
    }
}

fn word(
    message: &str,
    help: &str,
    at: Option<usize>,
    rule: Option<&Arc<Rule>>,
    text: &str,
    vocabulary: &Vocabulary,
) -> Diagnostic {
    if let Some(action) = message.strip_prefix("unrecognized action `") {
        let name = action.split('"').nth(1).unwrap_or_default();
        return unknown_action(action.trim_end_matches('`'), name, text, vocabulary);
    }
    // For a wrong enum value, Cedar points at the whole rule.
    let entity = message.strip_prefix("entity `").and_then(|rest| rest.split('`').next());
    let written = rule.zip(entity).and_then(|(rule, entity)| {
        Some(rule.span.start + find(text.get(rule.span.clone())?, entity)?)
    });
    let at = written.or(at);
    let place = rule.map(|rule| format!("in {}, ", rule.name())).unwrap_or_default();
    let (message, fix) = match message.split_once(" set by the event schema's `max_window`") {
        // The library's advice is to edit that schema, which a policy cannot do.
        Some((cause, _)) => (cause, "use a window of at most 30d"),
        None if message.contains("input.labels.") => (message, LABEL_FIX),
        None if message.ends_with("::Action are not compatible") => (message, MIXED_FIX),
        None => (message, if help.is_empty() { SCHEMA_FIX } else { help }),
    };
    Diagnostic::new(format!("{INVALID}{place}{message}"), at, fix)
}

fn syntax(error: &Error) -> Diagnostic {
    let message = error.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
    let fix = error.help().map_or_else(|| SYNTAX_FIX.into(), |help| help.to_string());
    Diagnostic::new(format!("{SYNTAX}: {message}"), offset(error), fix)
}

/// Finds characters that come with text that was pasted, or written as in another language. Some of
/// them are invisible, and the parser may blame the word before.
fn stray_text(error: &Error, text: &str) -> Option<Diagnostic> {
    let (before, rest) = text.split_at_checked(offset(error)?)?;
    let is_digit = |character: char| character.is_ascii_digit();
    if before.strip_suffix('.').is_some_and(|whole| whole.ends_with(is_digit))
        && rest.starts_with(is_digit)
    {
        let fix =
            "write a whole number: a score is from 0 to 100, and `[fields]` has `scale` for cents";
        return Some(Diagnostic::new(
            format!("{SYNTAX}: a fraction is not allowed here"),
            Some(before.len() - 1),
            fix,
        ));
    }
    let rest = rest.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == ' ');
    let (what, fix) = match rest.chars().next()? {
        _ if rest.starts_with("```") => ("a Markdown code fence", "remove the line"),
        _ if rest.starts_with("/*") => ("`/*`", "begin each line of a comment with `//`"),
        '#' => ("`#`", "begin a comment with `//`"),
        '“' | '”' | '„' | '‘' | '’' => ("a curly quote", "write a straight `\"`"),
        '\u{a0}' | '\u{202f}' => ("a no-break space", "type an ordinary space in its place"),
        '\u{200b}' | '\u{feff}' | '\u{1b}' => ("an invisible character", "remove it"),
        _ => return None,
    };
    Some(Diagnostic::new(
        format!("{SYNTAX}: {what} is not allowed here"),
        Some(text.len() - rest.len()),
        fix,
    ))
}

pub fn unknown_action(
    written: &str,
    name: &str,
    text: &str,
    vocabulary: &Vocabulary,
) -> Diagnostic {
    let raised = Action::ALL.into_iter().filter(|&action| action != Action::FsOther);
    let names: Vec<_> = raised.map(Action::name).collect();
    let distances = names.iter().map(|known| (strsim::damerau_levenshtein(name, known), known));
    let namespace = written.split_once("::Action::").map(|(namespace, _)| namespace);
    let fix = match (distances.min(), namespace.filter(|&namespace| namespace != NAMESPACE)) {
        (Some((1.., _)), Some(namespace)) => server_fix(namespace, name, vocabulary),
        (Some((0, nearest)), _) => format!("write {ACTION_TYPE}::\"{nearest}\""),
        (Some((distance, nearest)), _) => {
            match syntax_hints::action_meant(name).or((distance <= 3).then_some(nearest)) {
                Some(meant) => format!("did you mean `{meant}`? Write {ACTION_TYPE}::\"{meant}\""),
                None => format!("the actions are {}", names.join(", ")),
            }
        }
        (None, _) => String::new(),
    };
    let at = find(text, written).or_else(|| find(text, &format!("\"{name}\"")));
    Diagnostic::new(format!("policy references unknown action: {written}"), at, fix)
}

fn server_fix(namespace: &str, name: &str, vocabulary: &Vocabulary) -> String {
    let distance = |known| (strsim::damerau_levenshtein(namespace, known), known);
    match vocabulary.namespaces().map(distance).min() {
        Some((0..=3, nearest)) => format!("did you mean {}?", Tool::new(nearest, name)),
        Some(_) => {
            let known: Vec<_> = vocabulary.namespaces().collect();
            format!("the namespaces of this box's MCP servers are {}", known.join(", "))
        }
        None => format!("declare the server in box.toml as `[mcp.{namespace}]`"),
    }
}

fn offset(error: &dyn miette::Diagnostic) -> Option<usize> {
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
