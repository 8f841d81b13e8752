//! Evaluates the rules of one action with Cedar's evaluator.
//!
//! Cedar's own authorizer skips a rule that errors, which would turn a broken `forbid` into a pass.
//! Here the first error ends the evaluation, and the request is denied.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use bulkhead_proto::v1::Score;
use cedar_policy_core::FromNormalizedStr;
use cedar_policy_core::ast::{
    self, Context, Eid, EntityType, EntityUID, EntityUIDEntry, Expr, Literal, SlotEnv, ValueKind,
};
use cedar_policy_core::entities::Entities;
use cedar_policy_core::evaluator::Evaluator as CedarEvaluator;
use cedar_policy_core::extensions::Extensions;
use dogwood_language::Value;

use super::diagnostic::Diagnostic;
use super::error::{ClauseError, EvalError};
use super::partial_eval::three_valued;
use super::rule::{Conjunct, Rule};
use super::signals::Signals;
use super::tools::ToolRules;
use crate::action::{ACTION_TYPE, Action, PRINCIPAL, RESOURCE, Tool};
use crate::decision::{Label, Matches, Mode};
use crate::request::Request;

/// The index of a rule's first conjunct that is not met, or why the rule has no value.
pub type Unmet = Result<Option<usize>, EvalError>;
/// A forbid, and the missing scores that it depends on.
pub type Undecided = (Arc<Label>, Vec<Score>);

pub struct Evaluator {
    slices: BTreeMap<Action, Slice>,
    principal: EntityUIDEntry,
    resource: EntityUIDEntry,
    /// This is empty, since no entity has attributes or parents.
    entities: Entities,
}

#[derive(Clone)]
struct Slice {
    action: EntityUIDEntry,
    /// The type of the one entity that an input can hold.
    operation_type: Option<EntityType>,
    rules: Vec<Arc<Rule>>,
}

impl Evaluator {
    pub fn new(rules: &[Arc<Rule>]) -> Result<Self, Diagnostic> {
        let action_type = entity_type(ACTION_TYPE)?;
        let mut slices = BTreeMap::new();
        for action in Action::ALL {
            let slice = Slice {
                action: entry(action_type.clone(), action.name()),
                operation_type: action.operation_type().map(entity_type).transpose()?,
                rules: rules
                    .iter()
                    .filter(|rule| rule.actions.contains(&action))
                    .cloned()
                    .collect(),
            };
            slices.insert(action, slice);
        }
        Ok(Self {
            slices,
            principal: entry(entity_type(PRINCIPAL.0)?, PRINCIPAL.1),
            resource: entry(entity_type(RESOURCE.0)?, RESOURCE.1),
            entities: Entities::new(),
        })
    }

    /// Returns the rules that match, and the forbids that would match with some value of a missing
    /// score, each with those scores.
    pub fn matches(
        &self,
        request: &Request,
        tools: &ToolRules,
        holds: impl FnMut(usize) -> Result<bool, ClauseError>,
    ) -> Result<(Matches, Vec<Undecided>), EvalError> {
        let mut matches = Matches::default();
        let mut undecided = Vec::new();
        self.examine(request, tools, holds, |rule, unmet| {
            match unmet {
                Ok(Some(_)) => {}
                Err(EvalError::Unscored(scores)) if !rule.permits => {
                    undecided.push((Arc::clone(&rule.label), scores))
                }
                // A `@shadow` rule must stop nothing, even if it fails to evaluate.
                Err(cause) if rule.label.mode != Mode::Shadow => {
                    return Err(EvalError::Rule { name: rule.name(), cause: cause.into() });
                }
                _ if rule.permits => matches.permits.push(Arc::clone(&rule.label)),
                _ => matches.forbids.push(Arc::clone(&rule.label)),
            }
            Ok(())
        })?;
        Ok((matches, undecided))
    }

    /// Gives `note` each of the action's rules, with the index of its first conjunct that is not met.
    pub fn examine(
        &self,
        request: &Request,
        tools: &ToolRules,
        mut holds: impl FnMut(usize) -> Result<bool, ClauseError>,
        mut note: impl FnMut(&Arc<Rule>, Unmet) -> Result<(), EvalError>,
    ) -> Result<(), EvalError> {
        let slice = &self.slice(request, tools)?;
        let mut input = request.tool.as_ref().map(|_| slice.input(request)).transpose()?;
        let lacks_a_score = |signals: &Signals| {
            request.unscored.iter().any(|score| signals.reads_score(&score.name))
        };
        // `None` if a missing score would settle it.
        let mut is_met = |conjunct: &Conjunct| -> Result<Option<bool>, EvalError> {
            let is_whole = !lacks_a_score(&conjunct.signals);
            if is_whole
                && request.tool.is_none()
                && let Some(fast_path) = &conjunct.fast_path
                && let Some(is_met) = fast_path.test(request)
            {
                return Ok(Some(is_met));
            }
            let input = match &input {
                Some(input) => input,
                None => input.insert(slice.input(request)?),
            };
            let clauses = conjunct.clauses.iter();
            let verdicts = clauses.map(|(field, clause)| Ok((field.as_str(), holds(*clause)?)));
            let cedar =
                self.cedar_evaluator(slice, input, verdicts.collect::<Result<_, EvalError>>()?);
            if is_whole {
                evaluate(&cedar, &conjunct.expression).map(Some)
            } else {
                Ok(estimate(&cedar, &conjunct.expression, &lacks_a_score))
            }
        };
        let mut find_unmet = |rule: &Rule| {
            let mut is_settled = true;
            for (index, conjunct) in rule.conjuncts.iter().enumerate() {
                match is_met(conjunct) {
                    Ok(Some(true)) => {}
                    Ok(Some(false)) => return Ok(Some(index)),
                    Err(error) if is_settled => return Err(error),
                    // With the score, this conjunct might not have been reached.
                    Ok(None) | Err(_) => is_settled = false,
                }
            }
            let is_read = |score: &&Score| {
                rule.conjuncts.iter().any(|it| it.signals.reads_score(&score.name))
            };
            if is_settled {
                Ok(None)
            } else {
                Err(EvalError::Unscored(request.unscored.iter().filter(is_read).cloned().collect()))
            }
        };
        slice.rules.iter().try_for_each(|rule| note(rule, find_unmet(rule)))
    }

    /// Whether one of the rules that `is_wanted` picks could match this request, with some history, some
    /// findings and some scores.
    pub fn could_match(
        &self,
        request: &Request,
        tools: &ToolRules,
        is_wanted: impl Fn(&Rule) -> bool,
    ) -> bool {
        let Ok(slice) = &self.slice(request, tools) else { return false };
        let mut rules = slice.rules.iter().filter(|rule| is_wanted(rule)).peekable();
        rules.peek().is_some()
            && slice.input(request).map_or(true, |input| {
                // A temporal clause then has no value.
                let cedar = self.cedar_evaluator(slice, &input, Vec::new());
                let is_unknown = |signals: &Signals| signals.findings || signals.reads_scores();
                rules.any(|rule| {
                    rule.conjuncts
                        .iter()
                        .all(|it| estimate(&cedar, &it.expression, &is_unknown) != Some(false))
                })
            })
    }

    fn slice(&self, request: &Request, tools: &ToolRules) -> Result<Cow<'_, Slice>, EvalError> {
        Ok(match &request.tool {
            Some(tool) => Cow::Owned(Slice::of_tool(tool, tools)?),
            None => {
                Cow::Borrowed(self.slices.get(&request.action).ok_or(EvalError::UnknownAction)?)
            }
        })
    }

    fn cedar_evaluator(
        &self,
        slice: &Slice,
        input: &ast::Value,
        verdicts: Vec<(&str, bool)>,
    ) -> CedarEvaluator<'_> {
        let mut context = BTreeMap::from([("input".into(), input.clone())]);
        context.extend(verdicts.into_iter().map(|(field, holds)| (field.into(), holds.into())));
        let request = ast::Request::new_unchecked(
            self.principal.clone(),
            slice.action.clone(),
            self.resource.clone(),
            Some(Context::Value(Arc::new(context))),
        );
        CedarEvaluator::new(request, &self.entities, Extensions::all_available())
    }
}

impl Slice {
    fn of_tool(tool: &Tool, tools: &ToolRules) -> Result<Self, EvalError> {
        let name = ast::Name::from_normalized_str(&tool.action_type());
        let name = name.map_err(Box::new)?;
        let rules = tools.of(tool).rules.clone();
        Ok(Self { action: entry(name.into(), &tool.name), operation_type: None, rules })
    }

    fn input(&self, request: &Request) -> Result<ast::Value, EvalError> {
        let fields = request.input.iter().map(|(name, value)| Ok((&**name, self.convert(value)?)));
        Ok(ast::Value::record(fields.collect::<Result<Vec<_>, EvalError>>()?, None))
    }

    fn convert(&self, value: &Value) -> Result<ast::Value, EvalError> {
        Ok(match (value, &self.operation_type) {
            (Value::Bool(flag), _) => (*flag).into(),
            (Value::Int(number), _) => (*number).into(),
            (Value::String(text), _) => text.as_str().into(),
            (Value::Entity { id, .. }, Some(ty)) => uid(ty.clone(), id).into(),
            (Value::Array(items), _) => {
                let items = items.iter().map(|item| self.convert(item));
                ast::Value::set(items.collect::<Result<Vec<_>, _>>()?, None)
            }
            (Value::Object(fields), _) => {
                let fields =
                    fields.iter().map(|(name, field)| Ok((name.as_str(), self.convert(field)?)));
                ast::Value::record(fields.collect::<Result<Vec<_>, EvalError>>()?, None)
            }
            _ => return Err(EvalError::UndeclaredType),
        })
    }
}

/// The value that a condition has whatever its unknown parts turn out to be. A part that fails is unknown too.
fn estimate(
    cedar: &CedarEvaluator<'_>,
    condition: &Expr,
    is_unknown: &impl Fn(&Signals) -> bool,
) -> Option<bool> {
    three_valued(condition, &|test| {
        if is_unknown(&Signals::of(test)) { None } else { evaluate(cedar, test).ok() }
    })
}

fn evaluate(cedar: &CedarEvaluator<'_>, condition: &Expr) -> Result<bool, EvalError> {
    let value = cedar.interpret(condition, &SlotEnv::new());
    match value.map_err(Box::new)?.value_kind() {
        ValueKind::Lit(Literal::Bool(met)) => Ok(*met),
        _ => Err(EvalError::NotBoolean),
    }
}

fn entity_type(name: &str) -> Result<EntityType, Diagnostic> {
    name.parse().map_err(Diagnostic::internal)
}

fn uid(ty: EntityType, id: &str) -> EntityUID {
    EntityUID::from_components(ty, Eid::new(id), None)
}

fn entry(ty: EntityType, id: &str) -> EntityUIDEntry {
    EntityUIDEntry::known(uid(ty, id), None)
}
