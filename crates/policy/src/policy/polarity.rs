//! Works out whether a temporal clause makes its rule match by holding, or by failing.

use std::collections::HashMap;

use cedar_policy_core::ast::{Expr, ExprKind, UnaryOp, Var};

#[derive(Clone, Copy, PartialEq)]
pub enum Polarity {
    /// As in `when temporal { … }`.
    Positive,
    /// As in `unless temporal { … }`.
    Negative,
    /// As in the test of an `if`.
    Mixed,
}

/// The polarity of each clause, by the field of the context that Dogwood has put in its place.
pub fn of_clauses(condition: &Expr) -> HashMap<String, Polarity> {
    let mut found = HashMap::new();
    visit(condition, Polarity::Positive, &mut found);
    found
}

fn visit(expression: &Expr, polarity: Polarity, found: &mut HashMap<String, Polarity>) {
    match expression.expr_kind() {
        ExprKind::And { left, right } | ExprKind::Or { left, right } => {
            visit(left, polarity, found);
            visit(right, polarity, found);
        }
        ExprKind::UnaryApp { op: UnaryOp::Not, arg } => {
            let opposite = match polarity {
                Polarity::Positive => Polarity::Negative,
                Polarity::Negative => Polarity::Positive,
                Polarity::Mixed => Polarity::Mixed,
            };
            visit(arg, opposite, found);
        }
        ExprKind::If { test_expr, then_expr, else_expr } => {
            visit(test_expr, Polarity::Mixed, found);
            visit(then_expr, polarity, found);
            visit(else_expr, polarity, found);
        }
        _ => match context_field(expression) {
            Some(field) => drop(found.insert(field.into(), polarity)),
            None => {
                let fields = expression.subexpressions().filter_map(context_field);
                found.extend(fields.map(|field| (field.into(), Polarity::Mixed)));
            }
        },
    }
}

pub fn context_field(expression: &Expr) -> Option<&str> {
    match expression.expr_kind() {
        ExprKind::GetAttr { expr, attr } if *expr.expr_kind() == ExprKind::Var(Var::Context) => {
            Some(attr)
        }
        _ => None,
    }
}
