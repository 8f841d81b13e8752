//! Recognises syntax from other languages. The parser and the validator see that something is
//! wrong, and these hints say what was meant.

use std::ops::Range;

use crate::action::Action;
use crate::policy::diagnostic::Diagnostic;
use bulkhead_policy_schema::{blank_comments_and_strings, statements};

/// Text that stands in no valid rule outside a string, and the fix.
const HINTS: [(&[&str], &str); 13] = [
    (
        &["allow(", "allow (", "grant(", "grant (", "Permit"],
        "a rule that allows begins with `permit`",
    ),
    (
        &["deny(", "deny (", "block(", "block (", "Forbid"],
        "a rule that denies begins with `forbid`",
    ),
    (&["'"], "put a string in double quotes"),
    (&[" and ", " AND "], "write `&&`"),
    (&[" or ", " OR "], "write `||`"),
    (&[" not ", " NOT "], "write `!(…)`, or put the condition after `unless`"),
    (&[" = ", "==="], "compare with `==`"),
    (&[".startsWith(", ".starts_with(", ".startswith("], "write `like \"beginning*\"`"),
    (&[".endsWith(", ".ends_with(", ".endswith("], "write `like \"*ending\"`"),
    (&[".matches(", "=~"], "write `like`, whose only wildcard is `*`"),
    (
        &["resource.", "principal.", "request.", " input."],
        "a request's fields are in `context.input`, as in `context.input.path`",
    ),
    (&[") if ", ")\nif ", ") where ", ")\nwhere "], "a condition reads `when { … }`"),
    (&["action == \"", "action in [\""], "write an action as `Box::Action::\"fs:read\"`"),
];

/// Which step of loading has found a mistake.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Parsing,
    Validation,
}

/// Gives one of the parser's diagnostics a better place and fix, if its rule has a known mistake.
pub fn explain(diagnostic: Diagnostic, source: &str) -> Diagnostic {
    explain_in(diagnostic, Stage::Parsing, &blank_comments_and_strings(source), &statements(source))
}

/// Like [`explain`], for all of the validator's diagnostics, with one pass over the source.
pub fn explainer(source: &str) -> impl Fn(Diagnostic) -> Diagnostic {
    let masked = blank_comments_and_strings(source);
    let spans = statements(source);
    move |diagnostic| explain_in(diagnostic, Stage::Validation, &masked, &spans)
}

fn explain_in(
    diagnostic: Diagnostic,
    stage: Stage,
    masked: &str,
    spans: &[Range<usize>],
) -> Diagnostic {
    let Some(at) = diagnostic.at else { return diagnostic };
    let Some(span) = spans.get(spans.partition_point(|span| span.end <= at)).or(spans.last())
    else {
        return diagnostic;
    };
    let rule = masked.get(span.clone()).unwrap_or_default();
    // The fields of an event are written without `context`.
    let plain = rule.split("temporal").next().unwrap_or_default();
    let known = HINTS.iter().filter_map(|(signs, fix)| {
        let place = |sign: &&str| {
            let within = if sign.ends_with('.') { plain } else { rule };
            Some(within.find(sign)? + sign.len() - sign.trim_start_matches([' ', ')', '\n']).len())
        };
        Some((signs.iter().filter_map(place).min()?, *fix))
    });
    let in_rule = at.saturating_sub(span.start);
    match known.min().or_else(|| of_shape(rule, in_rule, stage, &diagnostic.text)) {
        Some((offset, fix)) => Diagnostic::new(diagnostic.text, Some(span.start + offset), fix),
        None => diagnostic,
    }
}

/// `at` is where in the rule the mistake was found.
fn of_shape(rule: &str, at: usize, stage: Stage, message: &str) -> Option<(usize, &'static str)> {
    let (before, after) = rule.split_at_checked(at.min(rule.len()))?;
    let count = |character| rule.matches(character).count();
    let is_syntax = stage == Stage::Parsing;
    // The parser takes the next rule's first word for a kind of condition, and stops after it.
    let effect = ["permit", "forbid"].iter().find_map(|word| before.trim_end().strip_suffix(word));
    let begins_a_rule = effect.is_some()
        || ["@", "permit", "forbid"].iter().any(|start| after.trim_start().starts_with(start));
    let end = effect.unwrap_or(before).trim_end();
    let field = |(at, _): (usize, &str)| {
        Some(at).filter(|at| {
            rule.get(*at..).is_some_and(|rest| {
                !rest.starts_with("context.input") && !rest.starts_with("context.output")
            })
        })
    };
    let looks_back = ["formerly", "since", "previous"].iter().find_map(|word| {
        let at = rule.find(word)?;
        (!rule.get(at + word.len()..)?.trim_start().starts_with("within")).then_some(at)
    });
    Some(match (looks_back, rule.find("formerly").or(rule.find("_within("))) {
        _ if is_syntax && count('"') % 2 == 1 => (at, "close the string with `\"`"),
        _ if is_syntax && count('{') > count('}') => (at, "close each `{` with a `}`"),
        _ if is_syntax && count('(') > count(')') => (at, "close each `(` with a `)`"),
        _ if is_syntax
            && (begins_a_rule || after.trim().is_empty())
            && end.ends_with([')', '}']) =>
        {
            (end.len(), "end the rule with `;`")
        }
        _ if is_syntax
            && ["when", "unless"].iter().any(|word| rule.trim_start().starts_with(word)) =>
        {
            (at, "remove the `;` before this: only the last condition ends with one")
        }
        (_, Some(at)) if is_syntax && !rule.contains("temporal") => {
            (at, "a condition on history reads `when temporal { … }`")
        }
        (Some(at), _) if is_syntax => (at, "give it a window, as in `formerly within 1h`"),
        _ if is_syntax && rule.contains("temporal") && rule.contains("\"{") => (
            rule.find("\"{")? + 1,
            "name the event, as in `Box::Action::\"fs:read\"::allowed{ … }`",
        ),
        _ if is_syntax && rule.contains("temporal") && after.trim_start().starts_with("like") => {
            (at, "an event's fields are matched by equality, so give the files a label in box.toml")
        }
        _ if !is_syntax
            && after.starts_with("context.input.")
            && after.split("&&").next()?.contains(" in [") =>
        {
            (at, "write `[\"a\", \"b\"].contains(context.input.<field>)`")
        }
        _ if !is_syntax && after.starts_with("context.input.operation == \"") => {
            (at, "write an operation with its type, as in `Box::FsReadOperation::\"read_content\"`")
        }
        _ if !is_syntax && message.contains("Long and String") => {
            (at, "write a number without quotes, and a text with them")
        }
        _ if !is_syntax => {
            let at = rule.match_indices("context.").find_map(field)?;
            (at, "a request's fields are in `context.input`, as in `context.input.path`")
        }
        _ => return None,
    })
}

/// The action that a name probably means, when it is too far from any action's to be a typo.
pub fn action_meant(name: &str) -> Option<&'static str> {
    let (category, verb) = name.rsplit_once([':', '.', '_']).unwrap_or(("", name));
    let category = category.to_lowercase();
    let is_plain = |action: &Action| action.plain().is_some() && action.category() == category;
    let plain = Action::ALL.into_iter().find(is_plain);
    Some(match (category.as_str(), verb.to_lowercase().as_str()) {
        ("http" | "https", _) | (_, "request" | "fetch" | "get" | "post") => "http:request",
        ("net" | "network" | "tcp", _) | (_, "connect") => "net:connect",
        ("mcp", _) => "mcp:call",
        _ if plain.is_some() => plain?.name(),
        (_, "read" | "open" | "list" | "stat") => "fs:read",
        (_, "write" | "create" | "edit" | "modify" | "mkdir") => "fs:write",
        (_, "delete" | "remove" | "unlink" | "rm") => "fs:delete",
        (_, "move" | "rename") => "fs:move",
        (_, "exec") => "shell:exec",
        (_, "run" | "command" | "execute" | "spawn") => "shell:spawn",
        _ => return None,
    })
}
