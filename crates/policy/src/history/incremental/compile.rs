//! Turns a clause into a formula and its series. Each function gives `None` for a shape that
//! running totals cannot decide exactly, and the whole clause then goes to Dogwood's engine.

use dogwood_language::Value;
use dogwood_language::temporal_ast::{
    self as ast, AggExprKind, CmpOp, Condition, ConditionKind, Term, TypedBinder, WithinSpec,
};
use dogwood_local_engine::TickRate;

use super::formula::{Demand, Formula, Lookup, Operand, Pattern, Predicate};
use super::series::Series;

/// Compiles the clause itself, which is about the request being decided, or the pattern of one look
/// into the past.
#[derive(Default)]
struct Compiler<'a> {
    /// The clause's compiler, if this is a pattern's.
    outer: Option<&'a Compiler<'a>>,
    /// The variables in scope, whether or not they have a value yet.
    declared: Vec<&'a str>,
    /// Mirrors the evaluation's stack. A slot that nothing can name is `None`.
    stack: Vec<Option<&'a str>>,
    is_negated: bool,
    /// A pattern's slots that must equal something of the request, and what that is.
    key: Vec<(usize, Operand)>,
    /// A pattern's variables that `tp` binds.
    timepoints: Vec<&'a str>,
    tracked: Vec<(Pattern, Series)>,
}

/// `count for <over>`, or `sum <summed> for <over>`.
#[derive(Clone, Copy)]
struct Aggregate<'a> {
    over: &'a [TypedBinder],
    summed: Option<&'a str>,
}

pub fn clause(condition: &Condition) -> Option<(Formula, Vec<(Pattern, Series)>)> {
    let mut compiler = Compiler::default();
    Some((compiler.formula(condition)?, compiler.tracked))
}

impl<'a> Compiler<'a> {
    fn formula(&mut self, condition: &'a Condition) -> Option<Formula> {
        if let Some((variables, window, body)) = as_formerly(condition) {
            let anchor = self.track(&variables, window, body, None)?;
            return Some(Formula::Since { anchor, breakers: Vec::new() });
        }
        match &condition.kind {
            ConditionKind::And { left, right } => match (&left.kind, &right.kind) {
                (_, ConditionKind::Tp { var }) => {
                    self.timepoint(var.name()).and_then(|()| self.formula(left))
                }
                (ConditionKind::Tp { var }, _) => {
                    self.timepoint(var.name()).and_then(|()| self.formula(right))
                }
                _ => Some(Formula::And(self.formula(left)?.into(), self.formula(right)?.into())),
            },
            ConditionKind::Not { inner } => {
                let depth = self.stack.len();
                let was_negated = std::mem::replace(&mut self.is_negated, true);
                let inner = self.formula(inner)?;
                self.is_negated = was_negated;
                self.stack.truncate(depth);
                Some(Formula::Not(inner.into()))
            }
            ConditionKind::Exists { var, body } => {
                self.declare(var.name())?;
                let body = self.formula(body)?;
                let name = self.declared.pop();
                self.stack.iter_mut().filter(|slot| **slot == name).for_each(|slot| *slot = None);
                // Only an aggregate's own timepoint tells its events apart.
                (!self.timepoints.contains(&var.name())).then_some(body)
            }
            ConditionKind::Predicate(predicate) => self.predicate(predicate),
            ConditionKind::Comparison { op, left, right } => self.comparison(*op, left, right),
            ConditionKind::Since { left, within, right } => {
                let mut breakers = Vec::new();
                self.breakers(left, within, &mut breakers)?;
                Some(Formula::Since { anchor: self.track(&[], within, right, None)?, breakers })
            }
            _ => None,
        }
    }

    /// The left side of `since` must be `!a && !b && …`.
    fn breakers(
        &mut self,
        condition: &'a Condition,
        window: &WithinSpec,
        found: &mut Vec<Lookup>,
    ) -> Option<()> {
        match &condition.kind {
            ConditionKind::And { left, right } => {
                self.breakers(left, window, found)?;
                self.breakers(right, window, found)
            }
            ConditionKind::Not { inner } => {
                found.push(self.track(&[], window, inner, None)?);
                Some(())
            }
            _ => None,
        }
    }

    /// Starts a series of the events for which `body` holds, with some values of `variables`.
    fn track(
        &mut self,
        variables: &[&'a str],
        window: &WithinSpec,
        body: &'a Condition,
        aggregate: Option<Aggregate<'a>>,
    ) -> Option<Lookup> {
        // A pattern is about one event.
        if self.outer.is_some() {
            return None;
        }
        let over = aggregate.iter().flat_map(|aggregate| aggregate.over).map(TypedBinder::name);
        let mut inner = Compiler { outer: Some(&*self), ..Compiler::default() };
        variables.iter().copied().chain(over.clone()).try_for_each(|name| inner.declare(name))?;
        let formula = inner.formula(body)?;

        let (timepoints, values): (Vec<_>, Vec<_>) =
            over.partition(|name| inner.timepoints.contains(name));
        let slots = values.iter().map(|name| inner.slot(name)).collect::<Option<Vec<_>>>()?;
        let amount = match aggregate.and_then(|aggregate| aggregate.summed) {
            Some(name) => Some(inner.slot(name).filter(|slot| slots.contains(slot))?),
            None => None,
        };
        let (key, operands): (Vec<_>, Vec<_>) = inner.key.into_iter().unzip();
        // Without a timepoint, events with the same values are one row.
        let row = (aggregate.is_some() && timepoints.is_empty()).then(|| [&*key, &*slots].concat());

        let window = TickRate::NANOS.ticks_from_seconds(window.interval().seconds());
        let series = Series::new(window, aggregate.is_none());
        self.tracked.push((Pattern { formula, key, row, amount }, series));
        Some(Lookup { series: self.tracked.len() - 1, key: operands })
    }

    fn predicate(&mut self, predicate: &'a ast::Predicate) -> Option<Formula> {
        let ast::Predicate { namespace, action, kind, args, .. } = predicate;
        let fields = args.iter().map(|it| Some((it.field_path(), self.demand(&it.value)?)));
        Some(Formula::Predicate(Predicate {
            fields: fields.collect::<Option<_>>()?,
            namespace: namespace.clone(),
            action: action.clone(),
            kind: kind.clone(),
        }))
    }

    fn demand(&mut self, term: &'a Term) -> Option<Demand> {
        if matches!(term, Term::Wildcard) {
            return Some(Demand::Any);
        }
        if let Some(name) = self.unbound(term) {
            self.stack.push(Some(name));
            return Some(Demand::Bind);
        }
        if let Some(operand) = self.atom(term) {
            return Some(Demand::Equal(operand));
        }
        // Under a negation, an event would match every key but one.
        if self.is_negated {
            return None;
        }
        let operand = self.outer?.atom(term)?;
        self.key.push((self.stack.len(), operand));
        self.stack.push(None);
        Some(Demand::Bind)
    }

    fn comparison(&mut self, operator: CmpOp, left: &'a Term, right: &'a Term) -> Option<Formula> {
        match (operator, self.unbound(left), left, self.unbound(right), right) {
            (CmpOp::Eq, Some(name), _, None, value) | (CmpOp::Eq, None, value, Some(name), _) => {
                let value = self.operand(value)?;
                self.stack.push(Some(name));
                Some(Formula::Bind(value))
            }
            _ => Some(Formula::Compare(operator, self.operand(left)?, self.operand(right)?)),
        }
    }

    fn operand(&mut self, term: &'a Term) -> Option<Operand> {
        match term {
            Term::Arith { op, left, right } => {
                let left = self.operand(left)?;
                let right = self.operand(right)?;
                Some(Operand::Arithmetic(*op, left.into(), right.into()))
            }
            Term::Agg(aggregate) => match &aggregate.kind {
                AggExprKind::Count { for_vars: over, body } => {
                    self.aggregate(Aggregate { over, summed: None }, body).map(Operand::Count)
                }
                AggExprKind::Sum { bound_var, for_vars: over, body } => {
                    let summed = Some(bound_var.name());
                    self.aggregate(Aggregate { over, summed }, body).map(Operand::Sum)
                }
                AggExprKind::Call(_) => None,
            },
            _ => self.atom(term),
        }
    }

    fn aggregate(&mut self, aggregate: Aggregate<'a>, body: &'a Condition) -> Option<Lookup> {
        let (variables, window, body) = as_formerly(body)?;
        self.track(&variables, window, body, Some(aggregate))
    }

    /// A term whose value is at hand. A pattern is matched before the request is known.
    fn atom(&self, term: &Term) -> Option<Operand> {
        match term {
            Term::Var(name) => self.slot(name).map(Operand::Slot),
            Term::ContextField(path) if self.outer.is_none() => {
                Some(Operand::Context(path.clone()))
            }
            Term::ScopeField(path) if self.outer.is_none() => {
                path.split_first().map(|(root, path)| Operand::Scope(root.clone(), path.into()))
            }
            _ => literal(term).map(Operand::Literal),
        }
    }

    /// A name may not hide another, so that within its scope it means one thing.
    fn declare(&mut self, name: &'a str) -> Option<()> {
        let hides = self.declared.contains(&name)
            || self.outer.is_some_and(|outer| outer.slot(name).is_some());
        (!hides).then(|| self.declared.push(name))
    }

    /// `tp` holds at every event. A clause that reads the variable needs every event, and is not here.
    fn timepoint(&mut self, name: &'a str) -> Option<()> {
        let is_plain = self.outer.is_some() && !self.is_negated && self.declared.contains(&name);
        is_plain.then(|| self.timepoints.push(name))
    }

    fn slot(&self, name: &str) -> Option<usize> {
        self.stack.iter().position(|slot| *slot == Some(name))
    }

    fn unbound(&self, term: &'a Term) -> Option<&'a str> {
        let Term::Var(name) = term else { return None };
        (self.declared.contains(&&**name) && self.slot(name).is_none()).then_some(name)
    }
}

/// Reads `exists x. … formerly within W body`, where it makes no difference to move `exists` inside.
fn as_formerly(mut condition: &Condition) -> Option<(Vec<&str>, &WithinSpec, &Condition)> {
    let mut variables = Vec::new();
    loop {
        match &condition.kind {
            ConditionKind::Exists { var, body } => {
                variables.push(var.name());
                condition = body;
            }
            ConditionKind::Formerly { within, body } => return Some((variables, within, body)),
            _ => return None,
        }
    }
}

fn literal(term: &Term) -> Option<Value> {
    Some(match term {
        Term::Bool(flag) => Value::Bool(*flag),
        Term::Integer(number) => Value::Int(*number),
        Term::Decimal(text) => Value::Decimal(text.clone()),
        Term::String(text) => Value::String(text.clone()),
        Term::Entity { ty, id } => Value::Entity { ty: ty.clone(), id: id.clone() },
        Term::Array(items) => Value::Array(items.iter().map(literal).collect::<Option<_>>()?),
        _ => return None,
    })
}
