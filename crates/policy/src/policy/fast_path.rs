//! The commonest conditions, tested straight on a request's fields, since Cedar's values take longer to build than
//! these take to test. Anything else is left to Cedar, and so is any test that it would fail with an error.

use cedar_policy_core::ast::{BinaryOp, EntityUID, Expr, ExprKind, Literal, UnaryOp, Var};
use dogwood_language::Value;

use super::partial_eval::Text;
use super::reads::input_path;
use crate::action::Action;
use crate::request::Request;

pub enum FastPath {
    Fixed(bool),
    Not(Box<Self>),
    And(Box<(Self, Self)>),
    Or(Box<(Self, Self)>),
    IsAction(Action),
    Flag(Field),
    Has(Field, String),
    IsOneOf(Field, Vec<Value>),
    Contains(Field, Value),
    Like(Field, Text),
}

/// The names after `context.input`.
pub struct Field(Vec<String>);

impl FastPath {
    pub fn of(expression: &Expr) -> Option<Self> {
        let both = |left, right| Some(Box::new((Self::of(left)?, Self::of(right)?)));
        Some(match expression.expr_kind() {
            ExprKind::Lit(Literal::Bool(fixed)) => Self::Fixed(*fixed),
            ExprKind::UnaryApp { op: UnaryOp::Not, arg } => Self::Not(Self::of(arg)?.into()),
            ExprKind::And { left, right } => Self::And(both(left, right)?),
            ExprKind::Or { left, right } => Self::Or(both(left, right)?),
            ExprKind::GetAttr { .. } => Self::Flag(Field::of(expression)?),
            ExprKind::HasAttr { expr, attr } => Self::Has(Field::of(expr)?, attr.to_string()),
            ExprKind::Like { expr, pattern } => {
                Self::Like(Field::of(expr)?, Text::pattern(pattern))
            }
            ExprKind::BinaryApp { op: BinaryOp::Eq, arg1, arg2 } => {
                match (arg1.expr_kind(), arg2.expr_kind()) {
                    (ExprKind::Var(Var::Action), ExprKind::Lit(Literal::EntityUID(entity))) => {
                        Self::IsAction(
                            Action::of_entity(entity).filter(|action| *action != Action::Tool)?,
                        )
                    }
                    _ => Self::IsOneOf(Field::of(arg1)?, vec![literal(arg2)?]),
                }
            }
            ExprKind::BinaryApp { op: BinaryOp::Contains, arg1, arg2 } => match arg1.expr_kind() {
                ExprKind::Set(items) => Self::IsOneOf(
                    Field::of(arg2)?,
                    items.iter().map(literal).collect::<Option<_>>()?,
                ),
                _ => Self::Contains(Field::of(arg1)?, literal(arg2)?),
            },
            _ => return None,
        })
    }

    /// Tests a request for a built-in action. `None` leaves the condition to Cedar.
    pub fn test(&self, request: &Request) -> Option<bool> {
        Some(match self {
            Self::Fixed(fixed) => *fixed,
            Self::Not(inner) => !inner.test(request)?,
            Self::And(sides) => sides.0.test(request)? && sides.1.test(request)?,
            Self::Or(sides) => sides.0.test(request)? || sides.1.test(request)?,
            Self::IsAction(action) => request.action == *action,
            Self::Has(Field(names), name) if names.is_empty() => request.field(name).is_some(),
            Self::IsOneOf(field, values) => values.contains(request.nested_field(&field.0)?),
            Self::Flag(field)
            | Self::Has(field, _)
            | Self::Contains(field, _)
            | Self::Like(field, _) => match (self, request.nested_field(&field.0)?) {
                (Self::Flag(_), Value::Bool(flag)) => *flag,
                (Self::Has(_, name), Value::Object(fields)) => fields.contains_key(name),
                (Self::Contains(_, item), Value::Array(items)) => items.contains(item),
                (Self::Like(_, pattern), Value::String(text)) => pattern.matches(text),
                _ => return None,
            },
        })
    }
}

impl Field {
    fn of(expression: &Expr) -> Option<Self> {
        Some(Self(input_path(expression)?.into_iter().map(String::from).collect()))
    }
}

fn literal(expression: &Expr) -> Option<Value> {
    let entity = |uid: &EntityUID| Value::Entity {
        ty: uid.entity_type().to_string(),
        id: uid.eid().as_ref().into(),
    };
    Some(match expression.expr_kind() {
        ExprKind::Lit(Literal::Bool(flag)) => Value::Bool(*flag),
        ExprKind::Lit(Literal::Long(number)) => Value::Int(*number),
        ExprKind::Lit(Literal::String(text)) => Value::String(text.to_string()),
        ExprKind::Lit(Literal::EntityUID(uid)) => entity(uid),
        _ => return None,
    })
}
