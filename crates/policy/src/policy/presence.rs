//! Finds each `has` of a field that cannot be there. Cedar's validator takes it for plain `false` and
//! checks nothing that it guards, so the rule would load and never match.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bulkhead_policy_schema::{Definitions, Record};
use cedar_policy_core::ast::{Expr, ExprKind, Var};
use cedar_policy_core::validator::ValidatorSchema;
use cedar_policy_core::validator::types::{Attributes, Type};

use super::Policy;
use super::diagnostic::Diagnostic;
use super::rule::Rule;
use super::typecheck::{ToolTypecheck, lacks};
use crate::action::{Action, Tool};
use crate::decision::Mode;
use crate::subject::shown;
use crate::vocabulary::Vocabulary;

const IN_INPUT: &str = "a request's fields are in `context.input`, as in `context.input has path`";

/// The type of `context.input` for each built-in action.
type Inputs<'a> = BTreeMap<Action, &'a Type>;

/// One `has` of a field that none of its rule's built-in actions has.
struct Unknown<'a> {
    /// As it is written, from its variable to the first name that is missing.
    path: Vec<&'a str>,
    /// The names that could stand in the place of the last.
    known: BTreeSet<&'a str>,
    test: &'a Expr,
}

impl Policy {
    /// Returns the warnings. A field that only a tool could have is left for [`Self::typecheck_unscoped`].
    pub(super) fn check_presence(
        &self,
        vocabulary: &Vocabulary,
    ) -> Result<Vec<Diagnostic>, Diagnostic> {
        let inputs = inputs(self.schema.as_ref());
        let has_servers = vocabulary.servers().next().is_some();
        let mut warnings = Vec::new();
        for rule in &self.rules {
            for unknown in unknown_fields(rule, &inputs) {
                let name = unknown.path.join(".");
                let is_argument = unknown.argument().is_some();
                if !(is_argument && has_servers && self.judges_some_tool(rule)) {
                    let text = format!(
                        "policy tests for an unknown field: {} tests for `{name}`, which none of its actions has",
                        rule.name()
                    );
                    return Err(Diagnostic::new(
                        text,
                        self.place(rule, &unknown),
                        unknown.fix(&inputs),
                    ));
                }
                // `hostname` for `host` is as likely a mistake as a wrong letter.
                let begins_it = |known: &&str| known.len() > 2 && unknown.name().starts_with(known);
                let meant = nearest(unknown.name(), &unknown.known, 1)
                    .or_else(|| unknown.known.iter().copied().find(begins_it));
                if let Some(meant) = meant {
                    let text =
                        format!("{} tests for `{name}`, which only a tool could have", rule.name());
                    let fix = format!("did you mean `{meant}`?");
                    warnings.push(Diagnostic::new(text, self.place(rule, &unknown), fix));
                }
            }
        }
        Ok(warnings)
    }

    /// Adds the rules without an action that test for an argument which no tool has. That cannot be
    /// known until every server has listed its tools.
    pub(super) fn typecheck_unscoped<'a>(
        &self,
        typecheck: &mut ToolTypecheck,
        listed: impl Fn(&str) -> Option<&'a Definitions>,
        vocabulary: &Vocabulary,
    ) {
        let Some(lists) = vocabulary.namespaces().map(listed).collect::<Option<Vec<_>>>() else {
            return;
        };
        let inputs = inputs(self.schema.as_ref());
        let mut declared = None;
        for rule in self.rules.iter().filter(|rule| rule.tool_scope.is_none()) {
            for unknown in unknown_fields(rule, &inputs) {
                let Some(path) = unknown.argument() else { continue };
                let declared: &Vec<_> = declared.get_or_insert_with(|| {
                    lists
                        .iter()
                        .flat_map(|list| list.values())
                        .map(|it| Record::of_tool(it))
                        .collect()
                });
                if !declared.iter().all(|tool| lacks(tool, path)) {
                    continue;
                }
                let arguments = declared.iter().flat_map(|tool| tool.fields.keys());
                let known = arguments.map(String::as_str).chain(unknown.known.iter().copied());
                let fix = match nearest(unknown.name(), &known.collect(), 2) {
                    Some(meant) => format!("did you mean `{}`?", shown(meant)),
                    None => "`bulkhead policy generate-schema` shows every field".into(),
                };
                let text = format!(
                    "{} tests for `{}`, which no action and no listed tool has",
                    rule.name(),
                    unknown.path.join(".")
                );
                let diagnostic = Diagnostic::new(text, self.place(rule, &unknown), fix);
                if rule.label.mode == Mode::Shadow {
                    typecheck.warnings.push(diagnostic);
                } else {
                    typecheck.warn_of_denial("a tool that the rule judges", &diagnostic);
                    typecheck.unscoped.push((Arc::clone(rule), diagnostic));
                }
                break;
            }
        }
    }

    /// Whether any tool's definition can matter to the rules without an action.
    pub fn tests_any_tool(&self) -> bool {
        let inputs = inputs(self.schema.as_ref());
        let mut unscoped = self.rules.iter().filter(|rule| rule.tool_scope.is_none());
        unscoped.any(|rule| !unknown_fields(rule, &inputs).is_empty())
    }

    /// Whether the rule is evaluated for this tool's own action.
    pub fn judges(&self, rule: &Arc<Rule>, tool: &Tool) -> bool {
        self.tools.of(tool).rules.iter().any(|own| Arc::ptr_eq(own, rule))
    }

    fn judges_some_tool(&self, rule: &Arc<Rule>) -> bool {
        rule.actions.contains(&Action::Tool)
            || self.tools.others.rules.binary_search_by_key(&rule.number, |it| it.number).is_ok()
    }

    /// The name after `has`. Inside a macro's body, the parser's own place is not one in the file.
    fn place(&self, rule: &Rule, unknown: &Unknown<'_>) -> Option<usize> {
        let name = unknown.name();
        let test = unknown.test.source_loc().map(|place| place.start()..place.end());
        let in_test = test.and_then(|span| {
            let written = self.text.get(span.clone()).filter(|written| written.contains("has"))?;
            Some(span.start + written.rfind(name)?)
        });
        let elsewhere = || Some(self.text.find(&format!("has {name}"))? + "has ".len());
        in_test.or_else(elsewhere).or(Some(rule.span.start))
    }
}

impl Unknown<'_> {
    fn name(&self) -> &str {
        self.path.last().copied().unwrap_or_default()
    }

    /// The names after `context.input`.
    fn argument(&self) -> Option<&[&str]> {
        self.path.strip_prefix(&["context", "input"])
    }

    fn fix(&self, inputs: &Inputs<'_>) -> String {
        let Some(path) = self.argument() else { return IN_INPUT.into() };
        let owners = inputs.iter().filter(|(_, input)| missing(input, path).is_none());
        let owners: Vec<_> = owners.map(|(action, _)| action.name()).collect();
        let known: Vec<_> = self.known.iter().copied().collect();
        match (nearest(self.name(), &self.known, 2), path) {
            _ if !owners.is_empty() => format!("name an action that has it: {}", owners.join(", ")),
            (Some(meant), _) => format!("did you mean `{meant}`?"),
            (_, ["labels", _]) => super::lower::LABEL_FIX.into(),
            (_, ["scores", name]) => format!("add `[score.{name}]` to box.toml"),
            (_, ["fields", name]) => format!("add `[fields.{name}]` to box.toml"),
            _ => format!("the fields there are {}", known.join(", ")),
        }
    }
}

fn inputs(schema: &ValidatorSchema) -> Inputs<'_> {
    let mut inputs = Inputs::new();
    for declared in schema.action_ids() {
        if let Some(action) = Action::of_entity(declared.name())
            && action != Action::Tool
            && let Some(input) = fields(declared.context()).and_then(|all| all.get_attr("input"))
        {
            inputs.insert(action, &input.attr_type);
        }
    }
    inputs
}

/// The rule's tests of unknown fields, in the order of the file.
fn unknown_fields<'a>(rule: &'a Rule, inputs: &Inputs<'a>) -> Vec<Unknown<'a>> {
    let mut found = Vec::new();
    for test in rule.condition.subexpressions() {
        let ExprKind::HasAttr { expr, attr } = test.expr_kind() else { continue };
        for mut path in paths(expr) {
            path.push(attr);
            let known = match path.as_slice() {
                // Another check says that `output` is empty here.
                ["context", "input"] | ["context", "output", ..] => continue,
                ["context", "input", below @ ..] => {
                    let own = rule.actions.iter().filter_map(|action| inputs.get(action));
                    let gaps = own.map(|input| missing(input, below));
                    let Some(gaps) = gaps.collect::<Option<Vec<_>>>() else { continue };
                    let depth = gaps.iter().map(|(depth, _)| *depth).max();
                    let deepest = gaps.into_iter().filter(|(own, _)| Some(*own) == depth);
                    let known = deepest.flat_map(|(_, record)| record.into_iter());
                    known.flat_map(Attributes::keys).map(|name| name.as_str()).collect()
                }
                _ => BTreeSet::new(),
            };
            found.push(Unknown { path, known, test });
        }
    }
    let start = |unknown: &Unknown<'_>| unknown.test.source_loc().map(|place| place.start());
    found.sort_by_key(|unknown| (start(unknown), unknown.path.len()));
    found
}

/// Each variable, with the names after it, that the expression can stand for.
fn paths(expression: &Expr) -> Vec<Vec<&str>> {
    match expression.expr_kind() {
        ExprKind::Var(Var::Context) => vec![vec!["context"]],
        ExprKind::Var(Var::Principal) => vec![vec!["principal"]],
        ExprKind::Var(Var::Resource) => vec![vec!["resource"]],
        ExprKind::Var(Var::Action) => vec![vec!["action"]],
        ExprKind::GetAttr { expr, attr } => {
            let mut paths = paths(expr);
            paths.iter_mut().for_each(|path| path.push(attr));
            paths
        }
        ExprKind::If { then_expr, else_expr, .. } => {
            let mut all = paths(then_expr);
            all.extend(paths(else_expr));
            all
        }
        _ => Vec::new(),
    }
}

/// If the type lacks this path: how many of its names it has, and the fields at that place.
fn missing<'a>(mut current: &'a Type, path: &[&str]) -> Option<(usize, Option<&'a Attributes>)> {
    for (depth, name) in path.iter().enumerate() {
        let record = fields(current);
        match record.and_then(|record| record.get_attr(name)) {
            Some(field) => current = &field.attr_type,
            None => return Some((depth, record)),
        }
    }
    None
}

fn fields(record: &Type) -> Option<&Attributes> {
    match record {
        Type::Record { attrs, .. } => Some(attrs),
        _ => None,
    }
}

pub fn nearest<'a>(name: &str, known: &BTreeSet<&'a str>, most_edits: usize) -> Option<&'a str> {
    let near = known.iter().filter(|known| known.len().abs_diff(name.len()) <= most_edits);
    let (distance, nearest) =
        near.map(|known| (strsim::osa_distance(name, known), *known)).min()?;
    (distance <= most_edits).then_some(nearest)
}
