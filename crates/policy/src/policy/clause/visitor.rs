//! One pass over a temporal clause. It collects the predicates and the fields that the clause
//! reads, and works out how far back it looks and whether idle events can change its value.

use std::collections::BTreeSet;

use dogwood_language::temporal_ast::{
    AggExprKind, BinderSlot, Condition, ConditionKind, Predicate, Term, TypedBinder, WithinSpec,
};
use dogwood_local_engine::TickRate;

use super::{FOR_EVER, FieldOwner, Filter, Sticky, literal};
use crate::action::{Action, COST, Tool, USAGE};

/// How a formula depends on the past.
#[derive(Clone, Copy)]
pub struct Traits {
    /// How far back it looks, in nanoseconds.
    pub reach: i64,
    /// Its value at any event stays the same when other, idle events are taken out.
    pub ignores_idle: bool,
    /// Its value at every idle event, if that is fixed.
    when_idle: Option<bool>,
}

/// Walks a clause. It also renames the variables that macros made, whose names hold the call's
/// offset in the file: otherwise an edit further up would make this a new clause.
#[derive(Default)]
pub struct Visitor {
    pub filters: Vec<Filter>,
    /// Each field of the present request that is compared with a text, and that text.
    pub context_texts: Vec<(String, String)>,
    /// The input fields that are read.
    pub fields: Vec<(String, FieldOwner)>,
    generated_names: Vec<String>,
    /// The variables that `tp` binds.
    timepoints: Vec<String>,
    /// Variables whose value is looked at.
    read: Vec<String>,
    is_totalled: bool,
    is_negated: bool,
    /// It is inside a look back.
    is_past: bool,
    /// The value of `is_negated` at which a `formerly` is sticky. Elsewhere a longer window would loosen the rule.
    sticks_when_negated: Option<bool>,
    pub has_unfit_formerly: bool,
}

impl Traits {
    /// A formula about the present that no event affects.
    const TIMELESS: Self = Self { reach: 0, ignores_idle: true, when_idle: None };

    /// Combines the traits of two operands. `dominant` is the value with which either side settles
    /// the whole.
    fn beside(self, other: Self, dominant: Option<bool>) -> Self {
        let sides = [self.when_idle, other.when_idle];
        let when_idle = match dominant {
            Some(_) if sides.contains(&dominant) => dominant,
            Some(_) if self.when_idle == other.when_idle => self.when_idle,
            _ => None,
        };
        let ignores_idle = self.ignores_idle && other.ignores_idle;
        Self { reach: self.reach.max(other.reach), ignores_idle, when_idle }
    }

    fn looking_back(self, window: &WithinSpec, ignores_idle: bool) -> Self {
        let window = TickRate::NANOS.ticks_from_seconds(window.interval().seconds());
        let ignores_idle = self.ignores_idle && ignores_idle;
        Self { reach: self.reach.saturating_add(window), ignores_idle, when_idle: None }
    }
}

impl Visitor {
    pub fn new(sticky: Option<&Sticky>) -> Self {
        Self { sticks_when_negated: sticky.map(|sticky| sticky.is_negated), ..Self::default() }
    }

    /// Whether the clause reads an event's position, which changes when others are taken out.
    pub fn reads_timepoints(&self) -> bool {
        self.timepoints.iter().any(|name| self.read.contains(name))
    }

    pub fn condition(&mut self, condition: &mut Condition) -> Traits {
        match &mut condition.kind {
            ConditionKind::Predicate(predicate) => self.predicate(predicate),
            ConditionKind::And { left, right } => {
                self.condition(left).beside(self.condition(right), Some(false))
            }
            ConditionKind::Or { left, right } => {
                self.condition(left).beside(self.condition(right), Some(true))
            }
            ConditionKind::Not { inner } => {
                self.is_negated ^= true;
                let inner = self.condition(inner);
                self.is_negated ^= true;
                Traits { when_idle: inner.when_idle.map(|value| !value), ..inner }
            }
            // An idle event must not be a witness.
            ConditionKind::Formerly { within, body } => {
                let first_filter = self.filters.len();
                let body = self.past(body);
                let traits = body.looking_back(within, body.when_idle == Some(false));
                let is_outermost = !self.is_past && !self.is_totalled;
                if is_outermost && self.sticks_when_negated == Some(self.is_negated) {
                    *within = WithinSpec::Concrete(FOR_EVER);
                    self.has_unfit_formerly |= body.reach > 0 || body.when_idle != Some(false);
                    for filter in self.filters.iter_mut().skip(first_filter) {
                        filter.is_sticky = filter.is_negated == self.is_negated;
                        self.has_unfit_formerly |= filter.reads_id;
                    }
                }
                traits
            }
            // An idle event must neither begin the stretch nor break it.
            ConditionKind::Since { left, within, right } => {
                let left = self.past(left);
                let right = self.past(right);
                let harmless = left.when_idle == Some(true) && right.when_idle == Some(false);
                left.beside(right, None).looking_back(within, harmless)
            }
            ConditionKind::Previous { within, body } => self.past(body).looking_back(within, false),
            ConditionKind::Exists { var, body } => {
                self.binders(std::slice::from_mut(var));
                self.condition(body)
            }
            ConditionKind::Tp { var } => {
                let name = self.slot(var);
                self.timepoints.push(name);
                Traits::TIMELESS
            }
            ConditionKind::Comparison { left, right, .. } => {
                if let (Term::ContextField(path), Term::String(text))
                | (Term::String(text), Term::ContextField(path)) = (&*left, &*right)
                    && let [_, field] = path.as_slice()
                {
                    self.context_texts.push((field.clone(), text.clone()));
                }
                self.term(left).beside(self.term(right), None)
            }
            // Macro expansion leaves none of these, and the engine refuses them.
            ConditionKind::Call(_)
            | ConditionKind::SigilRef { .. }
            | ConditionKind::Refine { .. } => Traits { ignores_idle: false, ..Traits::TIMELESS },
        }
    }

    fn predicate(&mut self, predicate: &mut Predicate) -> Traits {
        let mut literals = Vec::new();
        for argument in &mut predicate.args {
            self.term(&mut argument.value);
            if Tool::of_event(&predicate.namespace, &predicate.action).is_none() {
                self.note_field(&argument.field_path(), FieldOwner::BuiltInEvent);
            }
            let Some(value) = literal(&argument.value) else { continue };
            literals.push((argument.field_path(), value));
        }
        let Predicate { namespace, action: name, kind, .. } = &*predicate;
        let reads_usage = predicate.args.iter().any(|argument| {
            argument.field_path().last().is_some_and(|name| USAGE.contains(&name.as_str()))
        });
        let tool = Tool::of_event(namespace, name);
        let paths: Vec<_> = predicate.args.iter().map(|argument| argument.field_path()).collect();
        let is_nested = |path: &&Vec<String>| path.len() > 2;
        let mut details: BTreeSet<_> = paths
            .iter()
            .filter(|path| tool.is_some() || is_nested(path))
            .map(|path| path.join("."))
            .collect();
        details.extend(reads_usage.then(|| "usage".into()));
        // The events of a release that had no cost lack it, though they have the counts.
        let reads_cost = paths.iter().any(|path| *path == ["output", COST]);
        details.extend(reads_cost.then(|| COST.into()));
        self.filters.push(Filter {
            action_type: namespace.clone(),
            name: name.clone(),
            action: Action::of_event(namespace, name),
            tool,
            details,
            reads_id: paths.iter().any(|path| *path == ["requestId"]),
            is_sticky: false,
            kind: kind.clone(),
            literals,
            reads_usage,
            reads_output: predicate
                .args
                .iter()
                .any(|it| it.field_path().first().is_some_and(|group| group == "output")),
            is_totalled: self.is_totalled,
            is_negated: self.is_negated,
        });
        Traits { when_idle: Some(false), ..Traits::TIMELESS }
    }

    fn term(&mut self, term: &mut Term) -> Traits {
        match term {
            Term::Var(name) => {
                self.rename(name);
                self.read.push(name.clone());
                Traits::TIMELESS
            }
            Term::ContextField(path) => {
                self.note_field(path, FieldOwner::Request);
                Traits::TIMELESS
            }
            Term::Arith { left, right, .. } => self.term(left).beside(self.term(right), None),
            Term::Agg(aggregate) => match &mut aggregate.kind {
                AggExprKind::Count { for_vars, body } => {
                    self.binders(for_vars);
                    self.totalled(body)
                }
                AggExprKind::Sum { bound_var, for_vars, body } => {
                    let summed = self.slot(bound_var);
                    self.read.push(summed);
                    self.binders(for_vars);
                    self.totalled(body)
                }
                AggExprKind::Call(_) => Traits { ignores_idle: false, ..Traits::TIMELESS },
            },
            _ => Traits::TIMELESS,
        }
    }

    fn note_field(&mut self, path: &[String], owner: FieldOwner) {
        if let [group, field, ..] = path
            && group == "input"
        {
            self.fields.push((field.clone(), owner));
        }
    }

    fn past(&mut self, body: &mut Condition) -> Traits {
        let outer = std::mem::replace(&mut self.is_past, true);
        let traits = self.condition(body);
        self.is_past = outer;
        traits
    }

    fn totalled(&mut self, body: &mut Condition) -> Traits {
        let outer = std::mem::replace(&mut self.is_totalled, true);
        let traits = self.condition(body);
        self.is_totalled = outer;
        traits
    }

    fn binders(&mut self, binders: &mut [TypedBinder]) {
        for binder in binders {
            self.slot(&mut binder.slot);
        }
    }

    fn slot(&mut self, slot: &mut BinderSlot) -> String {
        let (BinderSlot::Name(name) | BinderSlot::ParamRef(name) | BinderSlot::BinderRef(name)) =
            slot;
        self.rename(name);
        name.clone()
    }

    /// No written name contains `$`, so the new names capture nothing.
    fn rename(&mut self, name: &mut String) {
        if name.contains('$') {
            let known = self.generated_names.iter().position(|known| known == name);
            let number = known.unwrap_or(self.generated_names.len());
            if known.is_none() {
                self.generated_names.push(name.clone());
            }
            *name = format!("${number}");
        }
    }
}
