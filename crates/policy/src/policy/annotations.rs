//! Checks `@shadow`, `@ask`, `@mask`, `@review` and `@sticky`, and finds annotations that look like typos of them.

use std::time::Duration;

use super::clause::Clause;
use super::diagnostic::Diagnostic;
use super::rule::Rule;
use crate::action::Action;
use crate::decision::Mode;

const KNOWN: [&str; 8] =
    ["ask", "description", "id", "mask", "review", "shadow", "sticky", "unmask"];
const USUAL_WAIT: Duration = Duration::from_secs(2 * 60);
const LONGEST_WAIT: Duration = Duration::from_secs(60 * 60);

/// An annotation's name, what is wrong with it, and the fix.
type Mistake = (&'static str, &'static str, &'static str);

pub fn mode(annotations: &[(String, String)]) -> Result<Mode, Mistake> {
    let value = |name| annotations.iter().find(|(key, _)| key == name).map(|(_, value)| &**value);
    for (name, mode) in [("mask", Mode::Mask), ("review", Mode::Review)] {
        let others = ["ask", "mask", "review", "shadow"].into_iter().filter(|it| *it != name);
        match (value(name), others.filter_map(value).next()) {
            (None, _) => {}
            (Some(""), None) => return Ok(mode),
            (Some(_), None) => {
                return Err((name, "has a value", "put the reason in `@description`"));
            }
            (Some(_), Some(_)) => {
                return Err((
                    name,
                    "stands beside another answer",
                    "keep one of `@ask`, `@mask`, `@review` and `@shadow`",
                ));
            }
        }
    }
    match (value("shadow"), value("ask")) {
        (None, None) => Ok(Mode::Enforce),
        (Some(""), None) => Ok(Mode::Shadow),
        // `@shadow("false")` must not switch a rule off.
        (Some(_), None) => Err(("shadow", "has a value", "write a bare `@shadow`, or remove it")),
        (Some(_), Some(_)) => Err(("ask", "stands beside `@shadow`", "keep one of them")),
        (None, Some("")) => Ok(Mode::Ask(USUAL_WAIT)),
        (None, Some(wait)) => humantime::parse_duration(wait)
            .ok()
            .filter(|wait| (Duration::from_secs(1)..=LONGEST_WAIT).contains(wait))
            .map(Mode::Ask)
            .ok_or((
                "ask",
                "has a value that is not a time from 1s to 1h",
                "write `@ask` or `@ask(\"5m\")`, and put the reason in `@description`",
            )),
    }
}

/// What keeps a `@sticky` from holding as its author expects.
fn sticky_mistake(rule: &Rule, clauses: &[Clause]) -> Option<Mistake> {
    let (_, value) = rule.annotations.iter().find(|(key, _)| key == "sticky")?;
    let own: Vec<_> = rule.clauses().filter_map(|index| clauses.get(index)).collect();
    let (cause, fix) = if !value.is_empty() {
        ("has a value", "write a bare `@sticky`, or remove it")
    } else if rule.permits {
        ("is on a permit", "keep the permit plain, and add a forbid that has it")
    } else if !rule.has_id {
        ("needs an `@id`", "add one, by which `bulkhead policy reset` can name the rule")
    } else if own.iter().any(|clause| clause.has_unfit_formerly()) {
        (
            "meets a `formerly` that is not about one event's own fields",
            "give `formerly` an event, with no look back inside it and no `requestId`",
        )
    } else if own.iter().all(|clause| clause.sticky_rule().is_none()) {
        (
            "has no `formerly` that makes the rule match",
            "write `when temporal { formerly within … }`; counts, sums and `since` keep their windows",
        )
    } else {
        return None;
    };
    Some(("sticky", cause, fix))
}

/// Returns the warnings.
pub fn check(rule: &Rule, clauses: &[Clause], source: &str) -> Result<Vec<Diagnostic>, Diagnostic> {
    let at = |name: &str| rule.find(source, &format!("@{name}"));
    let refuse = |(name, cause, fix): Mistake| {
        let text = format!("policy misuses an annotation: in {}, `@{name}` {cause}", rule.name());
        Diagnostic::new(text, at(name), fix)
    };
    let on_a_permit =
        |name| (name, "is on a permit", "keep the permit plain, and add a forbid that has it");
    match mode(&rule.annotations).map_err(refuse)? {
        Mode::Shadow if rule.permits => return Err(refuse(on_a_permit("shadow"))),
        Mode::Ask(_) if rule.permits => return Err(refuse(on_a_permit("ask"))),
        Mode::Mask if rule.permits => return Err(refuse(on_a_permit("mask"))),
        Mode::Review if rule.permits => return Err(refuse(on_a_permit("review"))),
        Mode::Mask if rule.actions != [Action::FsRead] => {
            let fix =
                "give the rule only the action `fs:read`; the file's changes are then held too";
            return Err(refuse(("mask", "is on another action than a read", fix)));
        }
        Mode::Mask if rule.clauses().next().is_some() => {
            let fix = "mask the file always, or use a plain forbid";
            return Err(refuse(("mask", "is on a rule that looks at history", fix)));
        }
        Mode::Review if rule.actions.iter().any(|it| !it.is_file() || *it == Action::FsRead) => {
            let fix = "give the rule only `fs:write`, `fs:move` and `fs:delete`, or use `@ask`";
            return Err(refuse(("review", "is on an action that changes no file", fix)));
        }
        _ => {}
    }
    if let Some(mistake) = sticky_mistake(rule, clauses) {
        return Err(refuse(mistake));
    }
    let near_miss = |(name, _): &(String, String)| {
        let lowercase = name.to_lowercase();
        let is_near = |known: &&&str| {
            let distance = strsim::osa_distance(&lowercase, known);
            distance <= known.len() / 3 || (name.len() >= 4 && known.starts_with(&lowercase))
        };
        let meant = KNOWN.iter().find(is_near).filter(|_| !KNOWN.contains(&name.as_str()))?;
        let text = format!("{} has `@{name}`, which means nothing", rule.name());
        Some(Diagnostic::new(text, at(name), format!("did you mean `@{meant}`?")))
    };
    Ok(rule.annotations.iter().filter_map(near_miss).collect())
}
