//! A compiled clause, and its value at one event.
//!
//! Dogwood's engine gives each part of a clause a set of rows. In these shapes that set has at most
//! one row, so a stack of values stands for it. Evaluation goes from left to right, as in that
//! engine.

use std::borrow::Cow;

use dogwood_language::temporal_ast::{ArithOp, CmpOp};
use dogwood_language::{Event, Value};

use super::key::Key;
use super::series::{Group, Mark, Series};

pub enum Formula {
    And(Box<Formula>, Box<Formula>),
    /// Leaves the stack as it was.
    Not(Box<Formula>),
    Predicate(Predicate),
    Compare(CmpOp, Operand, Operand),
    /// Pushes the operand's value, and is false if it has none.
    Bind(Operand),
    /// The window has an `anchor`, and none of `breakers` follows it. `formerly` has no breakers.
    Since {
        anchor: Lookup,
        breakers: Vec<Lookup>,
    },
}

pub struct Predicate {
    pub namespace: Vec<String>,
    pub action: String,
    pub kind: String,
    /// The event must have each of these fields.
    pub fields: Vec<(Vec<String>, Demand)>,
}

pub enum Demand {
    Any,
    Equal(Operand),
    /// Pushes the field's value.
    Bind,
}

pub enum Operand {
    Literal(Value),
    Context(Vec<String>),
    /// `principal` or `resource`, and a path below it.
    Scope(String, Vec<String>),
    /// A place on the stack.
    Slot(usize),
    Count(Lookup),
    Sum(Lookup),
    Arithmetic(ArithOp, Box<Operand>, Box<Operand>),
}

/// The part of a series that concerns the request being decided.
pub struct Lookup {
    pub series: usize,
    pub key: Vec<Operand>,
}

/// What an event must be to join a series, and the slots that make its mark.
pub struct Pattern {
    /// Reads neither the request being decided nor a series.
    pub formula: Formula,
    pub key: Vec<usize>,
    /// `None` if every event counts. Else it includes `key` and `amount`.
    pub row: Option<Vec<usize>>,
    pub amount: Option<usize>,
}

pub struct FormulaContext<'a> {
    pub event: &'a Event,
    pub series: &'a [Series],
    pub stack: Vec<Cow<'a, Value>>,
}

impl Formula {
    /// The series must hold nothing that has expired by the request's time.
    pub fn holds_at(&self, request: &Event, series: &[Series]) -> bool {
        FormulaContext { event: request, series, stack: Vec::new() }.holds(self)
    }
}

impl Pattern {
    pub fn mark(&self, event: &Event) -> Option<Mark> {
        let mut context = FormulaContext { event, series: &[], stack: Vec::new() };
        if !context.holds(&self.formula) {
            return None;
        }
        let value = |slot: &usize| context.stack.get(*slot).map(Cow::as_ref);
        let key = |slots: &[usize]| {
            Key::from(slots.iter().filter_map(value).cloned().collect::<Vec<_>>())
        };
        Some(Mark {
            time: event.timestamp(),
            key: key(&self.key),
            row: self.row.as_deref().map(key),
            amount: self.amount.as_ref().and_then(value).and_then(Value::as_int).unwrap_or(0),
        })
    }
}

impl<'a> FormulaContext<'a> {
    pub fn holds(&mut self, formula: &'a Formula) -> bool {
        match formula {
            Formula::And(left, right) => self.holds(left) && self.holds(right),
            Formula::Not(inner) => {
                let depth = self.stack.len();
                let holds = self.holds(inner);
                self.stack.truncate(depth);
                !holds
            }
            Formula::Predicate(predicate) => self.matches(predicate),
            Formula::Compare(operator, left, right) => {
                let sides = self.value(left).zip(self.value(right));
                sides.is_some_and(|(left, right)| compare(*operator, &left, &right))
            }
            Formula::Bind(operand) => {
                self.value(operand).map(|value| self.stack.push(value)).is_some()
            }
            // Whatever follows the latest anchor also follows the others, and is inside the window.
            Formula::Since { anchor, breakers } => self.group(anchor).is_some_and(|anchor| {
                let mut breakers = breakers.iter().filter_map(|breaker| self.group(breaker));
                breakers.all(|breaker| breaker.latest() <= anchor.latest())
            }),
        }
    }

    fn matches(&mut self, predicate: &'a Predicate) -> bool {
        let event = self.event;
        event.action() == predicate.action
            && event.kind() == predicate.kind
            && event.namespace() == predicate.namespace
            && predicate.fields.iter().all(|(path, demand)| {
                event.field_path(path).is_some_and(|field| match demand {
                    Demand::Any => true,
                    Demand::Equal(operand) => {
                        self.value(operand).is_some_and(|it| it.dom_eq(field))
                    }
                    Demand::Bind => {
                        self.stack.push(Cow::Borrowed(field));
                        true
                    }
                })
            })
    }

    /// `None` if it needs a field that is absent, or does arithmetic on what is not a number.
    pub fn value(&self, operand: &'a Operand) -> Option<Cow<'a, Value>> {
        let number = match operand {
            Operand::Literal(value) => return Some(Cow::Borrowed(value)),
            Operand::Context(path) => {
                return self.event.request_context_path(path).map(Cow::Borrowed);
            }
            Operand::Scope(root, path) => return self.event.scope_attr(root, path).map(Cow::Owned),
            Operand::Slot(slot) => return self.stack.get(*slot).cloned(),
            Operand::Count(lookup) => self.group(lookup).map_or(0, Group::count),
            Operand::Sum(lookup) => self.group(lookup).map_or(0, Group::sum),
            Operand::Arithmetic(operator, left, right) => {
                let left = self.value(left)?.as_int()?;
                let right = self.value(right)?.as_int()?;
                match operator {
                    ArithOp::Add => left.saturating_add(right),
                    ArithOp::Sub => left.saturating_sub(right),
                    ArithOp::Mul => left.saturating_mul(right),
                }
            }
        };
        Some(Cow::Owned(Value::Int(number)))
    }

    /// No event matches a request that lacks a part of the key.
    fn group(&self, lookup: &'a Lookup) -> Option<&'a Group> {
        self.series.get(lookup.series)?.group(&self.key(lookup)?)
    }

    pub fn key(&self, lookup: &'a Lookup) -> Option<Key> {
        let key = lookup.key.iter().map(|operand| self.value(operand).map(Cow::into_owned));
        Some(key.collect::<Option<Vec<_>>>()?.into())
    }
}

fn compare(operator: CmpOp, left: &Value, right: &Value) -> bool {
    let order = left.as_int().zip(right.as_int()).map(|(left, right)| left.cmp(&right));
    match operator {
        CmpOp::Eq => left.dom_eq(right),
        CmpOp::NotEq => !left.dom_eq(right),
        CmpOp::Lt => order.is_some_and(|order| order.is_lt()),
        CmpOp::Le => order.is_some_and(|order| order.is_le()),
        CmpOp::Gt => order.is_some_and(|order| order.is_gt()),
        CmpOp::Ge => order.is_some_and(|order| order.is_ge()),
    }
}
