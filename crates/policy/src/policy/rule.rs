//! One rule, taken apart for checking and for evaluation.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use bulkhead_audit_log::names::RULE_IS_IN;
use bulkhead_policy_schema::{Origin, Part, parts};
use cedar_policy_core::ast::{self, ActionConstraint, Effect, Expr, ExprKind, Literal};
use dogwood_language::LoweredPolicySet;

use super::annotations;
use super::clause::{Clause, Sticky};
use super::diagnostic::{Diagnostic, Source};
use super::fast_path::FastPath;
use super::partial_eval::{Comparison, Facts};
use super::polarity::{self, Polarity};
use super::signals::Signals;
use crate::action::{Action, Tool};
use crate::decision::{Label, Mode};
use crate::quoting::quote;

pub struct Rule {
    /// Its position in the file, counted from 1.
    pub number: usize,
    pub label: Arc<Label>,
    pub has_id: bool,
    /// Each name and its value, which may be empty.
    pub annotations: Vec<(String, String)>,
    pub permits: bool,
    /// The actions in its scope. An unscoped rule has [`Action::Tool`] if its condition names one,
    /// and [`Action::GIT`] if its condition names one or it has none.
    pub actions: Vec<Action>,
    /// The tools in its scope, unless it is unscoped.
    pub tool_scope: Option<BTreeSet<Tool>>,
    /// The tools that its condition or its temporal predicates name.
    pub singled_out: BTreeSet<Tool>,
    /// The tools in `singled_out` and those in its scope.
    pub named_tools: BTreeSet<Tool>,
    /// Everything that must hold besides the action.
    pub condition: Expr,
    /// `condition` split at its outermost `&&`s, in order. None is a plain `true`.
    pub conjuncts: Vec<Conjunct>,
    /// It has no `when` or `unless` that could fail.
    pub unconditional: bool,
    pub span: Range<usize>,
    /// Where its file begins in the policy's whole text.
    pub part_start: usize,
    pub origin: Origin,
}

pub struct Conjunct {
    pub expression: Expr,
    pub fast_path: Option<FastPath>,
    pub signals: Signals,
    /// Dogwood replaces each temporal clause with a field of the context. These are the fields
    /// read here, each with the index of its clause.
    pub clauses: Vec<(String, usize)>,
}

pub fn collect(
    lowered: &LoweredPolicySet,
    source: &Source<'_>,
) -> Result<(Vec<Arc<Rule>>, Vec<Clause>), Diagnostic> {
    let mut clauses: Vec<Clause> = Vec::new();
    let mut fields = Vec::new();
    let policies: &ast::PolicySet = lowered.as_cedar().as_ref();
    let sticky: HashMap<_, _> = policies.policies().flat_map(sticky_clauses).collect();
    for field in lowered.temporal_fields() {
        let clause = Clause::new(field, sticky.get(&field.id));
        let known = clauses.iter().position(|known| known.key() == clause.key());
        fields.push((field.id.clone(), known.unwrap_or(clauses.len())));
        if known.is_none() {
            clauses.push(clause);
        }
    }
    let parts = parts(source.path, source.text);
    let rules = lowered.rules().map(|rule| {
        let policy = policies.get(&ast::PolicyID::from_string(&rule.cedar_policy_id));
        let policy = policy.ok_or_else(|| Diagnostic::internal("a rule is lost"))?;
        Ok(Arc::new(Rule::new(policy, rule.rule_index, &fields, &clauses, &parts)))
    });
    Ok((rules.collect::<Result<_, _>>()?, clauses))
}

/// The clauses of a `@sticky` rule, by their fields of the context.
fn sticky_clauses(policy: &ast::Policy) -> Vec<(String, Sticky)> {
    let Some(rule) = sticky_id(policy) else { return Vec::new() };
    let polarities = policy.non_scope_constraints().map(polarity::of_clauses).unwrap_or_default();
    let sticky = |(field, polarity)| {
        (field, Sticky { rule: rule.clone(), is_negated: polarity == Polarity::Negative })
    };
    polarities
        .into_iter()
        .filter(|(_, polarity)| *polarity != Polarity::Mixed)
        .map(sticky)
        .collect()
}

fn sticky_id(policy: &ast::Policy) -> Option<String> {
    policy.annotations().find(|(key, _)| key.as_ref() == "sticky")?;
    annotation(policy, "id")
}

fn annotation(policy: &ast::Policy, name: &str) -> Option<String> {
    let found = policy.annotations().find(|(key, _)| key.as_ref() == name);
    found.map(|(_, value)| value.val.to_string()).filter(|text| !text.trim().is_empty())
}

/// The rule's description, then its `file`, and for a sticky rule how it is lifted.
fn description(policy: &ast::Policy, file: Option<&str>) -> Option<String> {
    let place = file.map(|file| format!("{RULE_IS_IN}{file}."));
    let lifting = sticky_id(policy).map(|id| {
        format!("This holds until a person runs `bulkhead policy reset {}`.", quote(&id))
    });
    let sentences = [annotation(policy, "description"), place, lifting].into_iter().flatten();
    sentences.reduce(|all, next| format!("{all} {next}"))
}

impl Rule {
    fn new(
        policy: &ast::Policy,
        index: usize,
        fields: &[(String, usize)],
        clauses: &[Clause],
        parts: &[Part<'_>],
    ) -> Self {
        let span = policy.loc().map_or(0..0, |place| place.start()..place.end());
        let part = parts.iter().rfind(|part| part.start <= span.start);
        let origin = part.map_or(Origin::Own, |part| part.origin);
        let permits = policy.effect() == Effect::Permit;
        // Where one file has every forbid, nobody need be told which that is.
        let is_layered =
            parts.iter().any(|it| matches!(it.origin, Origin::Binding | Origin::Defaults));
        let is_named = is_layered && !permits && matches!(origin, Origin::Own | Origin::Binding);
        let id = annotation(policy, "id");
        let body = policy.non_scope_constraints().cloned().unwrap_or_else(|| Expr::val(true));
        let mut singled_out: BTreeSet<_> =
            body.subexpressions().filter_map(entity_of).filter_map(Tool::of_entity).collect();
        let scope = match policy.action_constraint() {
            ActionConstraint::Eq(entity) => Some(std::slice::from_ref(entity)),
            ActionConstraint::In(entities) => Some(entities.as_slice()),
            _ => None,
        };
        let unconditional = is_true(&body);
        let mut actions: Vec<_> = match scope {
            Some(scope) => scope.iter().filter_map(|entity| Action::of_entity(entity)).collect(),
            None => {
                // A git permit spends the user's credentials, so it must name its action.
                let names = |action: &Action| {
                    body.subexpressions()
                        .filter_map(entity_of)
                        .any(|it| Action::of_entity(it) == Some(*action))
                };
                let covers_git = unconditional && !permits || Action::GIT.iter().any(names);
                let built_in =
                    Action::ALL.into_iter().filter(|it| covers_git || !Action::GIT.contains(it));
                built_in.chain(singled_out.first().map(|_| Action::Tool)).collect()
            }
        };
        actions.sort();
        actions.dedup();
        let tool_scope: Option<BTreeSet<_>> =
            scope.map(|scope| scope.iter().filter_map(|entity| Tool::of_entity(entity)).collect());
        let scope = Expr::and(
            policy.principal_constraint().as_expr(),
            policy.resource_constraint().as_expr(),
        );
        let condition = Expr::and(scope, body);
        let mut conjuncts = Vec::new();
        split(&condition, fields, &mut conjuncts);
        let indexes = conjuncts.iter().flat_map(|conjunct| &conjunct.clauses);
        let own = indexes.filter_map(|(_, index)| clauses.get(*index));
        singled_out.extend(own.flat_map(Clause::tools).cloned());
        let named_tools = tool_scope.iter().flatten().chain(&singled_out).cloned().collect();
        let annotations: Vec<_> = policy
            .annotations()
            .map(|(key, value)| (key.to_string(), value.val.to_string()))
            .collect();
        Self {
            number: index + 1,
            has_id: id.is_some(),
            label: Arc::new(Label {
                id: id.unwrap_or_else(|| format!("policy_{index}")),
                description: description(policy, part.filter(|_| is_named).map(|it| it.name)),
                is_binding: origin == Origin::Binding,
                unmasks: matches!(origin, Origin::Grants | Origin::Run)
                    && annotations.iter().any(|(name, _)| name == "unmask"),
                // A mistake here refuses the policy a little later.
                mode: annotations::mode(&annotations).unwrap_or(Mode::Enforce),
            }),
            annotations,
            permits,
            actions,
            tool_scope,
            singled_out,
            named_tools,
            condition,
            conjuncts,
            unconditional,
            span,
            origin,
            part_start: part.map_or(0, |part| part.start),
        }
    }

    /// The name by which messages refer to the rule.
    pub fn name(&self) -> String {
        if self.has_id {
            return format!("rule @id({:?})", self.label.id);
        }
        let effect = if self.permits { "permit" } else { "forbid" };
        format!("the {effect} rule with no @id (rule {})", self.number)
    }

    /// Where this text first stands in the rule, or else where the rule begins.
    pub fn find(&self, source: &str, text: &str) -> Option<usize> {
        let written = source.get(self.span.clone())?;
        Some(self.span.start + written.find(text).unwrap_or(0))
    }

    /// The indexes of its temporal clauses.
    pub fn clauses(&self) -> impl Iterator<Item = usize> {
        self.conjuncts.iter().flat_map(|conjunct| &conjunct.clauses).map(|(_, index)| *index)
    }

    /// Whether a match refuses the request, with no approval possible.
    pub fn is_enforced_forbid(&self) -> bool {
        !self.permits && self.label.mode == Mode::Enforce
    }

    pub fn reads_findings(&self) -> bool {
        self.conjuncts.iter().any(|conjunct| conjunct.signals.findings)
    }

    pub fn reads_scores(&self) -> bool {
        self.conjuncts.iter().any(|conjunct| conjunct.signals.reads_scores())
    }

    pub fn is_temporal(&self) -> bool {
        self.clauses().next().is_some()
    }

    /// Whether it could match some request for this action.
    pub fn reaches(&self, action: Action) -> bool {
        self.actions.contains(&action) && Facts::of(action).decide(&self.condition) != Some(false)
    }

    /// Its comparisons of an input field with text that can matter for this built-in action.
    pub fn comparisons(&self, action: Action) -> Vec<Comparison> {
        let mut found = Vec::new();
        if action != Action::Tool && self.actions.contains(&action) {
            Facts::of(action).comparisons(&self.condition, true, &mut found);
        }
        found
    }
}

fn entity_of(expression: &Expr) -> Option<&ast::EntityUID> {
    match expression.expr_kind() {
        ExprKind::Lit(Literal::EntityUID(entity)) => Some(entity),
        _ => None,
    }
}

fn is_true(expression: &Expr) -> bool {
    matches!(expression.expr_kind(), ExprKind::Lit(Literal::Bool(true)))
}

fn split(expression: &Expr, fields: &[(String, usize)], conjuncts: &mut Vec<Conjunct>) {
    if let ExprKind::And { left, right } = expression.expr_kind() {
        split(left, fields, conjuncts);
        split(right, fields, conjuncts);
    } else if !is_true(expression) {
        let clause = |part: &Expr| {
            let read = polarity::context_field(part)?;
            fields.iter().find(|(field, _)| field == read).cloned()
        };
        let clauses = expression.subexpressions().filter_map(clause).collect();
        conjuncts.push(Conjunct {
            expression: expression.clone(),
            fast_path: FastPath::of(expression),
            signals: Signals::of(expression),
            clauses,
        });
    }
}
