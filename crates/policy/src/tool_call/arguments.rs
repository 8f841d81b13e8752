//! Checks a call's arguments against their declared types, and converts those that rules read.
//!
//! The JSON is taken apart one level at a time, and only as deep as a shape goes.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Formatter};

use bulkhead_policy_schema::{Record, Shape};
use dogwood_language::Value;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::number::Number;
use crate::policy::view::{View, fold_case};

/// Each value and each declared field that is looked at is a step.
const MAX_STEPS: usize = 4 << 20;

type Members<'a> = BTreeMap<String, &'a RawValue>;

/// An argument that is refused. It prints as the end of the sentence "'<resource>' ...".
#[derive(Debug)]
pub struct TypeMismatch {
    /// The keys that lead to the argument, outermost first.
    path: Vec<String>,
    problem: Problem,
}

#[derive(Debug, thiserror::Error)]
enum Problem {
    #[error("is not JSON")]
    NotJson,
    #[error("is not valid Unicode")]
    NotUnicode,
    #[error("is not {}", .0.join(" or "))]
    NotDeclaredType(Vec<&'static str>),
    #[error("is not {0}, which the policy reads it as")]
    NotTypeOfRules(&'static str),
    #[error("is missing")]
    Missing,
    #[error("is spelled in another case")]
    OtherCase,
    #[error("is not small enough to check")]
    TooLarge,
}

#[derive(Default)]
struct Walk {
    steps: usize,
}

pub fn convert(view: &View, arguments: &str) -> Result<BTreeMap<String, Value>, TypeMismatch> {
    let mut walk = Walk::default();
    let whole = serde_json::from_str(arguments).map_err(|_| mismatch(Problem::NotJson))?;
    walk.check_record(&view.checked, whole)?;
    walk.read_record(&view.seen, whole)
}

impl Walk {
    fn check(&mut self, shape: &Shape, value: &RawValue) -> Result<(), TypeMismatch> {
        self.spend(1)?;
        let fits = |shape: &&Shape| match (shape, first_byte(value)) {
            (Shape::Any, _) | (Shape::Bool, b't' | b'f') | (Shape::Text, b'"') => true,
            (Shape::Set(_), b'[') | (Shape::Record(_), b'{') => true,
            (Shape::Integer | Shape::Number, _) => long(shape, value.get()).is_some(),
            _ => false,
        };
        match shape.alternatives().iter().find(fits).ok_or_else(|| is_not(shape))? {
            Shape::Record(record) => self.check_record(record, value),
            Shape::Set(element) => {
                items(value)?.into_iter().try_for_each(|item| self.check(element, item))
            }
            _ => Ok(()),
        }
    }

    fn check_record(&mut self, record: &Record, value: &RawValue) -> Result<(), TypeMismatch> {
        let members = self.members(record, value)?;
        record.fields.iter().try_for_each(|(name, field)| {
            match members.get(name) {
                Some(member) => self.check(&field.shape, member),
                None if field.is_required => Err(mismatch(Problem::Missing)),
                None => Ok(()),
            }
            .map_err(|mismatch| mismatch.under(name))
        })
    }

    /// Where the schema admits several types, the value may be of another than rules see. It is
    /// then converted if that is unambiguous, and refused if not.
    fn read(&mut self, shape: &Shape, value: &RawValue) -> Result<Value, TypeMismatch> {
        self.spend(1)?;
        let is_text = first_byte(value) == b'"';
        let text: Option<String> = is_text.then(|| parse(value)).transpose()?;
        let read = match (shape, first_byte(value)) {
            // Rules ask only whether it is there.
            (Shape::Any, _) => Some(Value::String(String::new())),
            (Shape::Bool, byte @ (b't' | b'f')) => Some(Value::Bool(byte == b't')),
            (Shape::Integer | Shape::Number, _) => {
                long(shape, text.as_deref().unwrap_or(value.get())).map(Value::Int)
            }
            (Shape::Text, b'[' | b'{') => None,
            (Shape::Text, _) => Some(Value::String(text.unwrap_or_else(|| spelling(value)))),
            (Shape::Set(element), b'[') => Some(self.read_set(element, items(value)?)?),
            // Some servers parse such a string.
            (Shape::Set(_), _) if text.is_some_and(|text| text.trim().starts_with('[')) => None,
            (Shape::Set(element), _) => Some(self.read_set(element, vec![value])?),
            (Shape::Record(record), b'{') => Some(Value::Object(self.read_record(record, value)?)),
            _ => None,
        };
        read.ok_or_else(|| mismatch(Problem::NotTypeOfRules(noun(shape))))
    }

    /// Sorted, so that two equal sets are equal in history too.
    fn read_set(&mut self, element: &Shape, items: Vec<&RawValue>) -> Result<Value, TypeMismatch> {
        let mut set = BTreeMap::new();
        for item in items {
            let item = self.read(element, item)?;
            set.insert(format!("{item:?}"), item);
        }
        Ok(Value::Array(set.into_values().collect()))
    }

    fn read_record(
        &mut self,
        record: &Record,
        value: &RawValue,
    ) -> Result<BTreeMap<String, Value>, TypeMismatch> {
        let mut fields = BTreeMap::new();
        for (name, member) in self.members(record, value)? {
            if let Some(field) = record.fields.get(&name) {
                let read =
                    self.read(&field.shape, member).map_err(|mismatch| mismatch.under(&name))?;
                fields.insert(name, read);
            }
        }
        Ok(fields)
    }

    /// The members that are not null. Keys that differ only in case matter here, since a server
    /// that ignores case would take `Amount` for `amount`.
    fn members<'a>(
        &mut self,
        record: &Record,
        value: &'a RawValue,
    ) -> Result<Members<'a>, TypeMismatch> {
        if first_byte(value) != b'{' {
            return Err(mismatch(Problem::NotDeclaredType(vec!["an object"])));
        }
        let mut members: Members<'_> = parse(value)?;
        self.spend(record.fields.keys().map(|name| 1 + name.len() / 16).sum())?;
        let undeclared = members.keys().filter(|key| !record.fields.contains_key(*key));
        let undeclared: BTreeSet<_> = undeclared.map(|key| fold_case(key)).collect();
        let is_imitated =
            |name: &&String| !undeclared.is_empty() && undeclared.contains(&fold_case(name));
        if let Some(name) = record.fields.keys().find(is_imitated) {
            return Err(mismatch(Problem::OtherCase).under(name));
        }
        members.retain(|_, member| first_byte(member) != b'n');
        Ok(members)
    }

    fn spend(&mut self, steps: usize) -> Result<(), TypeMismatch> {
        self.steps += steps;
        if self.steps > MAX_STEPS { Err(mismatch(Problem::TooLarge)) } else { Ok(()) }
    }
}

impl TypeMismatch {
    fn under(mut self, name: &str) -> Self {
        self.path.insert(0, name.into());
        self
    }
}

impl Display for TypeMismatch {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        let Self { path, problem } = self;
        if path.is_empty() {
            let plural = problem.to_string().replace("is not", "are not");
            write!(formatter, "was given arguments that {plural}")
        } else {
            write!(formatter, "was called wrongly: the argument `{}` {problem}", path.join("."))
        }
    }
}

fn mismatch(problem: Problem) -> TypeMismatch {
    TypeMismatch { path: Vec::new(), problem }
}

fn is_not(shape: &Shape) -> TypeMismatch {
    mismatch(Problem::NotDeclaredType(shape.alternatives().iter().map(noun).collect()))
}

fn noun(shape: &Shape) -> &'static str {
    match shape {
        Shape::Bool => "a boolean",
        Shape::Integer => "an integer",
        Shape::Number => "a number",
        Shape::Text => "a string",
        Shape::Set(_) => "an array",
        Shape::Record(_) => "an object",
        Shape::Any | Shape::Null | Shape::Union(_) => "a value",
    }
}

fn first_byte(value: &RawValue) -> u8 {
    value.get().bytes().next().unwrap_or_default()
}

/// It fails on a string with half of a surrogate pair.
fn parse<'a, T: Deserialize<'a>>(value: &'a RawValue) -> Result<T, TypeMismatch> {
    serde_json::from_str(value.get()).map_err(|_| mismatch(Problem::NotUnicode))
}

/// The items that are not null.
fn items(array: &RawValue) -> Result<Vec<&RawValue>, TypeMismatch> {
    Ok(parse::<Vec<Option<&RawValue>>>(array)?.into_iter().flatten().collect())
}

/// A server might round a fractional integer the other way.
fn long(shape: &Shape, text: &str) -> Option<i64> {
    let number = Number::parse(text)?;
    (number.is_whole || *shape == Shape::Number).then_some(number.long)
}

/// The canonical text of a boolean or a number. `7`, `7.0` and `7e0` have the same.
fn spelling(value: &RawValue) -> String {
    let exact = Number::parse(value.get()).filter(Number::is_exact);
    exact.map_or_else(|| value.get().into(), |number| number.long.to_string())
}
