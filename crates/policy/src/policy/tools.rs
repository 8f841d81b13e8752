//! Finds which rules apply to a tool's own action, and which tools can never be called.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bulkhead_policy_schema::Definitions;
use cedar_policy_core::ast::{Expr, ExprKind, Var};

use super::Policy;
use super::clause::Clause;
use super::diagnostic::Diagnostic;
use super::partial_eval::{Facts, Input};
use super::reads::Reads;
use super::rule::Rule;
use crate::action::{Action, TOOL_CALL, Tool};
use crate::policy::view::{CALLER, fold_case};
use crate::subject::shown;

pub struct ToolRules {
    /// Every tool that a scope, a condition or a temporal predicate names.
    pub named: BTreeMap<Tool, ToolPolicy>,
    pub others: ToolPolicy,
}

/// The part of the policy that concerns one tool.
pub struct ToolPolicy {
    /// The rules that apply to its action.
    pub rules: Vec<Arc<Rule>>,
    pub reads: Reads,
}

impl ToolRules {
    pub fn new(rules: &[Arc<Rule>], clauses: &[Clause]) -> Self {
        let policy_of = |tool: &Tool| {
            let judging: Vec<_> = rules.iter().filter(|rule| judges(rule, tool)).cloned().collect();
            let mut reads = Reads::default();
            // The rules that name the tool come first, and so choose among a union's types.
            let (own, general): (Vec<_>, Vec<_>) =
                judging.iter().partition(|rule| rule.named_tools.contains(tool));
            own.iter().for_each(|rule| read_present(&mut reads, rule, clauses, tool));
            for clause in clauses.iter().filter(|clause| clause.tools().any(|own| own == tool)) {
                reads.clause(clause.formula(), Some(tool));
            }
            general.iter().for_each(|rule| read_present(&mut reads, rule, clauses, tool));
            ToolPolicy { rules: judging, reads }
        };
        let named: BTreeSet<_> = rules.iter().flat_map(|rule| &rule.named_tools).collect();
        Self {
            named: named.into_iter().map(|tool| (tool.clone(), policy_of(tool))).collect(),
            // No server has the empty namespace.
            others: policy_of(&Tool::new("", "")),
        }
    }

    pub fn of(&self, tool: &Tool) -> &ToolPolicy {
        self.named.get(tool).unwrap_or(&self.others)
    }
}

impl Policy {
    pub fn named_tools(&self) -> impl Iterator<Item = &Tool> {
        self.tools.named.keys()
    }

    pub fn names_tool(&self, tool: &Tool) -> bool {
        self.tools.named.contains_key(tool)
    }

    pub fn names_server(&self, namespace: &str) -> bool {
        let first = self.tools.named.range(Tool::new(namespace, "")..).next();
        first.is_some_and(|(tool, _)| tool.namespace == namespace)
    }

    /// What rules read of a tool, unless the policy has nothing to do with it.
    pub fn reads_of(&self, tool: &Tool) -> Option<&Reads> {
        let ToolPolicy { rules, reads } = self.tools.of(tool);
        (!rules.is_empty() || self.names_tool(tool)).then_some(reads)
    }

    /// True only if every call is refused, whatever its arguments, its caller and history.
    ///
    /// A condition that the facts settle can still fail to evaluate, which refuses the call too.
    pub fn always_refuses(&self, server: &str, tool: &Tool) -> bool {
        if self.is_shadow_run {
            return false;
        }
        let fields = [("server", server), ("method", TOOL_CALL), ("tool", &tool.name)];
        let call = Facts { input: Input::Only(&fields), ..Facts::of(Action::McpCall) };
        let on_calls = || self.rules.iter().filter(|rule| rule.actions.contains(&Action::McpCall));
        let forbids = |rule: &Rule, facts: &Facts<'_>| {
            rule.is_enforced_forbid() && facts.decide(&rule.condition) == Some(true)
        };
        !on_calls().any(|rule| rule.permits && call.decide(&rule.condition) != Some(false))
            || on_calls().any(|rule| forbids(rule, &call))
            || self.tools.of(tool).rules.iter().any(|rule| forbids(rule, &Facts::of_tool(tool)))
    }

    /// Warnings for the rules that name a tool which is not `listed` but resembles one that is. That
    /// it is missing says little, since the list may have more pages.
    pub fn near_misses(
        &self,
        namespace: &str,
        listed: &Definitions,
        is_known: impl Fn(&str) -> bool,
    ) -> Vec<Diagnostic> {
        let near_miss = |tool: &Tool| {
            let nearest = listed.keys().find(|name| resembles(name, &tool.name))?;
            let rule = self.rules.iter().find(|rule| rule.named_tools.contains(tool))?;
            let text = format!("{} names {tool}, which its server has not listed", rule.name());
            let fix = format!("did you mean \"{}\"?", shown(nearest));
            Some(Diagnostic::new(text, Some(rule.span.start), fix))
        };
        let own = self.named_tools().filter(|tool| tool.namespace == namespace);
        own.filter(|tool| !is_known(&tool.name)).filter_map(near_miss).collect()
    }
}

/// Adds what the rule reads of a request for this tool's action.
pub fn read_present(reads: &mut Reads, rule: &Rule, clauses: &[Clause], tool: &Tool) {
    reads.condition(&rule.condition, tool);
    for clause in rule.clauses().filter_map(|index| clauses.get(index)) {
        reads.clause(clause.formula(), None);
    }
}

/// Whether the rule applies to the tool's action. An unscoped rule has already seen the call as
/// `mcp:call`, so it applies again only if it tells tools apart, or is a forbid that looks at
/// arguments. Otherwise `unless { action in [..., Box::Action::"mcp:call"] }` would stop every
/// tool.
fn judges(rule: &Rule, tool: &Tool) -> bool {
    let Some(scope) = &rule.tool_scope else {
        let facts = Facts::of_tool(tool);
        if facts.decide(&rule.condition) == Some(false) {
            return false;
        }
        let mut reads = Reads::default();
        reads.condition(&rule.condition, tool);
        let reads_arguments = reads.is_value || reads.fields.keys().any(|name| name != CALLER);
        let needs_an_argument =
            Facts { input: Input::Only(&[]), ..facts }.decide(&rule.condition) == Some(false);
        let is_about_arguments =
            reads_arguments && (needs_an_argument || rule.reaches(Action::McpCall));
        return rule.actions.contains(&Action::Tool)
            || rule.condition.subexpressions().any(tests_action_type)
            || (!rule.permits && is_about_arguments);
    };
    scope.contains(tool)
}

fn tests_action_type(expression: &Expr) -> bool {
    matches!(expression.expr_kind(), ExprKind::Is { expr, .. }
        if matches!(expr.expr_kind(), ExprKind::Var(Var::Action)))
}

/// Whether one name could be a typo of the other. Names that differ in their digits are a series,
/// and no typo.
fn resembles(listed: &str, named: &str) -> bool {
    let digits = |name: &str| name.chars().filter(char::is_ascii_digit).collect::<String>();
    let plain = |name: &str| fold_case(name).replace('-', "_");
    listed.len().abs_diff(named.len()) <= 1
        && digits(listed) == digits(named)
        && strsim::osa_distance(&plain(listed), &plain(named)) <= 1
}
