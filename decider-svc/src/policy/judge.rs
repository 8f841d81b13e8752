//! Evaluates the rules of one action with Cedar's evaluator.
//!
//! Cedar's own authorizer skips a rule that errors, which would turn a broken `forbid` into a pass.
//! Here the first error ends the evaluation, and the request is denied.

use std::collections::BTreeMap;
use std::sync::Arc;

use cedar_policy_core::FromNormalizedStr;
use cedar_policy_core::ast::{
    self, Context, Eid, EntityType, EntityUID, EntityUIDEntry, Literal, SlotEnv, ValueKind,
};
use cedar_policy_core::entities::Entities;
use cedar_policy_core::evaluator::Evaluator;
use cedar_policy_core::extensions::Extensions;
use dogwood_language::Value;

use super::finding::Finding;
use super::rule::{Conjunct, Rule};
use super::tools::ToolRules;
use crate::action::{ACTION_TYPE, Action, PRINCIPAL, RESOURCE, Tool};
use crate::request::Request;
use crate::ruling::{Matches, Mode};

pub struct Judge {
    slices: BTreeMap<Action, Slice>,
    principal: EntityUIDEntry,
    resource: EntityUIDEntry,
    /// Empty: no entity has attributes or parents.
    entities: Entities,
}

struct Slice {
    action: EntityUIDEntry,
    /// The type of the one entity that an input can hold.
    operation_type: Option<EntityType>,
    rules: Vec<Arc<Rule>>,
}

impl Judge {
    pub fn new(rules: &[Arc<Rule>]) -> Result<Self, Finding> {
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

    pub fn matches(
        &self,
        request: &Request,
        tools: &ToolRules,
        holds: impl FnMut(usize) -> Result<bool, String>,
    ) -> Result<Matches, String> {
        let mut matches = Matches::default();
        self.examine(request, tools, holds, |rule, unmet| {
            match unmet {
                Ok(Some(_)) => {}
                // A rule that is only being tried out must stop nothing, even if it is broken.
                Err(error) if rule.label.mode != Mode::Shadow => {
                    return Err(format!("{} failed: {error}", rule.name()));
                }
                _ if rule.permits => matches.permits.push(Arc::clone(&rule.label)),
                _ => matches.forbids.push(Arc::clone(&rule.label)),
            }
            Ok(())
        })?;
        Ok(matches)
    }

    /// Gives `note` each of the action's rules, with the index of its first conjunct that is not met.
    pub fn examine(
        &self,
        request: &Request,
        tools: &ToolRules,
        mut holds: impl FnMut(usize) -> Result<bool, String>,
        mut note: impl FnMut(&Arc<Rule>, Result<Option<usize>, String>) -> Result<(), String>,
    ) -> Result<(), String> {
        let slice = match &request.tool {
            Some(tool) => &Slice::of_tool(tool, tools)?,
            None => self.slices.get(&request.action).ok_or("the action is unknown")?,
        };
        let convert = || {
            let fields =
                request.input.iter().map(|(name, value)| Ok((&**name, slice.convert(value)?)));
            Ok::<_, String>(ast::Value::record(fields.collect::<Result<Vec<_>, String>>()?, None))
        };
        let mut input = request.tool.as_ref().map(|_| convert()).transpose()?;
        let mut is_met = |conjunct: &Conjunct| {
            let shortcut = conjunct.shortcut.as_ref().filter(|_| request.tool.is_none());
            if let Some(is_met) = shortcut.and_then(|shortcut| shortcut.test(request)) {
                return Ok(is_met);
            }
            let input = match &input {
                Some(input) => input,
                None => input.insert(convert()?),
            };
            let clauses = conjunct.clauses.iter();
            let verdicts = clauses.map(|(field, clause)| Ok((field.as_str(), holds(*clause)?)));
            let verdicts = verdicts.collect::<Result<_, String>>()?;
            evaluate(&self.evaluator(slice, input, verdicts), conjunct)
        };

        slice.rules.iter().try_for_each(|rule| {
            let mut values = rule.conjuncts.iter().map(&mut is_met).enumerate();
            let unmet = values.find(|(_, value)| *value != Ok(true));
            note(rule, unmet.map(|(index, value)| value.map(|_| index)).transpose())
        })
    }

    fn evaluator(
        &self,
        slice: &Slice,
        input: &ast::Value,
        verdicts: Vec<(&str, bool)>,
    ) -> Evaluator<'_> {
        let mut context = BTreeMap::from([("input".into(), input.clone())]);
        context.extend(verdicts.into_iter().map(|(field, holds)| (field.into(), holds.into())));
        let request = ast::Request::new_unchecked(
            self.principal.clone(),
            slice.action.clone(),
            self.resource.clone(),
            Some(Context::Value(Arc::new(context))),
        );
        Evaluator::new(request, &self.entities, Extensions::all_available())
    }
}

impl Slice {
    fn of_tool(tool: &Tool, tools: &ToolRules) -> Result<Self, String> {
        let name = ast::Name::from_normalized_str(&tool.action_type());
        let name = name.map_err(|error| error.to_string())?;
        let rules = tools.of(tool).rules.clone();
        Ok(Self { action: entry(name.into(), &tool.name), operation_type: None, rules })
    }

    fn convert(&self, value: &Value) -> Result<ast::Value, String> {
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
                ast::Value::record(fields.collect::<Result<Vec<_>, String>>()?, None)
            }
            _ => return Err("an input field has a type that no action declares".into()),
        })
    }
}

fn evaluate(evaluator: &Evaluator<'_>, conjunct: &Conjunct) -> Result<bool, String> {
    let value = evaluator.interpret(&conjunct.expression, &SlotEnv::new());
    match value.map_err(|error| error.to_string())?.value_kind() {
        ValueKind::Lit(Literal::Bool(met)) => Ok(*met),
        _ => Err("a condition is neither true nor false".into()),
    }
}

fn entity_type(name: &str) -> Result<EntityType, Finding> {
    name.parse().map_err(Finding::internal)
}

fn uid(ty: EntityType, id: &str) -> EntityUID {
    EntityUID::from_components(ty, Eid::new(id), None)
}

fn entry(ty: EntityType, id: &str) -> EntityUIDEntry {
    EntityUIDEntry::known(uid(ty, id), None)
}
