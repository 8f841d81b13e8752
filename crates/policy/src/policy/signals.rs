//! Finds where rules read `input.findings` and `input.scores`, which are computed only if a verdict
//! can depend on them.

use std::collections::BTreeSet;

use bulkhead_scanner::Kind;
use cedar_policy_core::ast::{BinaryOp, Expr, ExprKind, Literal};

use super::clause::Clause;
use super::diagnostic::Diagnostic;
use super::partial_eval::members;
use super::reads::input_path;
use super::rule::Rule;
use crate::action::Action;
use crate::vocabulary::Vocabulary;

const FINDINGS: &str = "findings";
const SCORES: &str = "scores";

/// What one expression reads.
#[derive(Default)]
pub struct Signals {
    pub findings: bool,
    scores: BTreeSet<String>,
    /// It uses the record as a whole.
    every_score: bool,
}

impl Signals {
    pub fn of(expression: &Expr) -> Self {
        let mut signals = Self::default();
        let mut records = 0;
        let mut members = 0;
        for part in expression.subexpressions() {
            signals.findings |= is_field(part, FINDINGS);
            records += usize::from(is_field(part, SCORES));
            match part.expr_kind() {
                ExprKind::GetAttr { expr, attr } | ExprKind::HasAttr { expr, attr }
                    if is_field(expr, SCORES) =>
                {
                    signals.scores.insert(attr.to_string());
                    members += 1;
                }
                // The whole input could be compared with it.
                ExprKind::Record(fields) => {
                    signals.findings |= fields.contains_key(FINDINGS);
                    signals.every_score |= fields.contains_key(SCORES);
                }
                _ => {}
            }
        }
        signals.every_score |= records > members;
        signals
    }

    pub fn reads_score(&self, name: &str) -> bool {
        self.every_score || self.scores.contains(name)
    }

    pub fn reads_scores(&self) -> bool {
        self.every_score || !self.scores.is_empty()
    }
}

/// Whether the expression is this field of the input, however the input is reached. A label or an
/// HTTP field of that name does not count.
fn is_field(expression: &Expr, name: &str) -> bool {
    matches!(expression.expr_kind(), ExprKind::GetAttr { expr, attr }
        if attr == name && input_path(expr).is_none_or(|path| path.is_empty()))
}

/// Gives the rule's warnings, or what refuses the policy.
pub fn check(
    rule: &Rule,
    clauses: &[Clause],
    source: &str,
    vocabulary: &Vocabulary,
) -> Result<Vec<Diagnostic>, Diagnostic> {
    let name = rule.name();
    let found =
        |text: String, word: &str, fix: &str| Diagnostic::new(text, rule.find(source, word), fix);
    // A tool's arguments may have these names.
    let is_built_in = rule.actions.iter().any(|action| *action != Action::Tool);
    for clause in rule.clauses().filter_map(|index| clauses.get(index)) {
        if let Some(field) =
            [FINDINGS, SCORES].into_iter().find(|field| clause.reads(field, is_built_in))
        {
            let text = format!(
                "policy reads {field} in history: {name} does, but not every request has them worked out"
            );
            return Err(found(text, field, "read them in a plain `when`, beside the temporal one"));
        }
    }
    let signals = Signals::of(&rule.condition);
    if !is_built_in {
        return Ok(Vec::new());
    } else if rule.permits && signals.reads_scores() {
        let text = format!(
            "policy reads a score in a permit: {name} does, but a model's answer may only tighten a policy"
        );
        return Err(found(
            text,
            SCORES,
            "permit without the score, and add a forbid that reads it",
        ));
    }
    if let Some(kind) = compared_kinds(&rule.condition).find(|kind| Kind::named(kind).is_none()) {
        let text = format!("policy names an unknown finding: {name} looks for {kind:?}");
        return Err(found(
            text,
            &format!("{kind:?}"),
            &format!("write one of {}", Kind::ALL.map(Kind::name).join(", ")),
        ));
    }
    let mut warnings = Vec::new();
    if signals.findings && !Action::SCANNED.iter().any(|action| rule.actions.contains(action)) {
        let text = format!("{name} reads findings, which its actions never have");
        warnings.push(found(text, FINDINGS, "name http:request or mcp:call"));
    }
    for score in &signals.scores {
        let is_asked = |action: &Action| vocabulary.scores_of(*action).any(|it| it.name == *score);
        if vocabulary.scores().iter().all(|it| it.name != *score) {
            let text = format!("policy names an unknown score: {name} reads {score:?}");
            return Err(found(
                text,
                score,
                &format!("add `[score.{score}]` to box.toml; a new one needs a restart of the box"),
            ));
        }
        let scored = Action::SCORED
            .iter()
            .filter(|action| rule.reaches(**action) && rule.tool_scope.is_some());
        let unasked: Vec<_> =
            scored.filter(|action| !is_asked(action)).map(|action| action.name()).collect();
        if !unasked.is_empty() {
            let text =
                format!("{name} reads the score {score}, which {} never has", unasked.join(" or "));
            warnings.push(found(
                text,
                score,
                &format!("add that to the `actions` of `[score.{score}]`"),
            ));
        }
    }
    Ok(warnings)
}

/// The texts that findings are compared with.
fn compared_kinds(condition: &Expr) -> impl Iterator<Item = &str> {
    use BinaryOp::{Contains, ContainsAll, ContainsAny, Eq};
    let others = condition.subexpressions().filter_map(|part| match part.expr_kind() {
        ExprKind::BinaryApp { op: Contains | ContainsAll | ContainsAny | Eq, arg1, arg2 } => {
            is_field(arg1, FINDINGS).then_some(arg2).or(is_field(arg2, FINDINGS).then_some(arg1))
        }
        _ => None,
    });
    others.flat_map(|other| members(other)).filter_map(|member| match member.expr_kind() {
        ExprKind::Lit(Literal::String(text)) => Some(text.as_str()),
        _ => None,
    })
}
