//! Works out which of a tool's arguments the rules read, and as what type.

use std::collections::BTreeMap;

use cedar_policy_core::ast::{BinaryOp, Expr, ExprKind, Literal, UnaryOp, Var};
use dogwood_language::temporal_ast::{
    AggExprKind, BinderSlot, CmpOp, Condition, ConditionKind, Term, Type, TypedBinder,
};

use super::partial_eval::Facts;
use crate::action::Tool;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Bool,
    Long,
    Text,
    Set,
    Record,
}

/// What the rules read of `context.input`, or of a part of it.
#[derive(Debug, Clone, Default)]
pub struct Reads {
    /// Its value is used, and not only its presence or its fields.
    pub is_value: bool,
    /// The type that the first telling use implies. Validation finds the uses that disagree.
    pub kind: Option<Kind>,
    /// For a set, the kind of its members.
    pub element: Option<Kind>,
    pub fields: BTreeMap<String, Reads>,
}

/// One pass over a temporal clause.
struct Pass<'a> {
    reads: &'a mut Reads,
    /// Whose events to look at. `None` looks at the request that is being decided.
    past: Option<&'a Tool>,
    binders: Vec<&'a TypedBinder>,
}

impl Reads {
    /// Adds what a rule's condition reads when it is evaluated for this tool.
    pub fn condition(&mut self, condition: &Expr, tool: &Tool) {
        self.expression(condition, Some(Kind::Bool), &Facts::of_tool(tool));
    }

    /// Adds what a clause reads of a tool's events or, with `None`, of the present request.
    pub fn clause(&mut self, clause: &Condition, past: Option<&Tool>) {
        Pass { reads: self, past, binders: Vec::new() }.condition(clause);
    }

    fn at<'a>(&mut self, path: impl IntoIterator<Item = &'a str>) -> &mut Self {
        path.into_iter().fold(self, |reads, name| reads.fields.entry(name.into()).or_default())
    }

    fn use_as(&mut self, kind: Option<Kind>) {
        self.is_value = true;
        self.kind = self.kind.or(kind);
    }

    fn expression(&mut self, expression: &Expr, kind: Option<Kind>, facts: &Facts<'_>) {
        if let Some(path) = input_path(expression) {
            return self.at(path).use_as(kind);
        }
        match expression.expr_kind() {
            ExprKind::HasAttr { expr, attr } | ExprKind::GetAttr { expr, attr } => {
                match input_path(expr) {
                    Some(path) => _ = self.at(path).at([attr.as_str()]),
                    None => self.expression(expr, Some(Kind::Record), facts),
                }
            }
            ExprKind::And { left, right } | ExprKind::Or { left, right } => {
                let settling = matches!(expression.expr_kind(), ExprKind::Or { .. });
                self.expression(left, Some(Kind::Bool), facts);
                if facts.decide(left) != Some(settling) {
                    self.expression(right, Some(Kind::Bool), facts);
                }
            }
            ExprKind::If { test_expr, then_expr, else_expr } => {
                self.expression(test_expr, Some(Kind::Bool), facts);
                let kind = kind.or(kind_of(expression));
                for (branch, taken) in [(then_expr, true), (else_expr, false)] {
                    if facts.decide(test_expr) != Some(!taken) {
                        self.expression(branch, kind, facts);
                    }
                }
            }
            ExprKind::UnaryApp { op, arg } => {
                let kind = match op {
                    UnaryOp::Not => Kind::Bool,
                    UnaryOp::Neg => Kind::Long,
                    UnaryOp::IsEmpty => Kind::Set,
                };
                self.expression(arg, Some(kind), facts);
            }
            ExprKind::BinaryApp { op, arg1, arg2 } => self.binary(*op, arg1, arg2, facts),
            ExprKind::Like { expr, .. } => self.expression(expr, Some(Kind::Text), facts),
            ExprKind::Is { expr, .. } => self.expression(expr, None, facts),
            ExprKind::Set(parts) | ExprKind::ExtensionFunctionApp { args: parts, .. } => {
                parts.iter().for_each(|part| self.expression(part, None, facts));
            }
            ExprKind::Record(parts) => {
                parts.values().for_each(|part| self.expression(part, None, facts));
            }
            _ => {}
        }
    }

    fn binary(&mut self, operator: BinaryOp, left: &Expr, right: &Expr, facts: &Facts<'_>) {
        use BinaryOp::{Add, Contains, ContainsAll, ContainsAny, Eq, Less, LessEq, Mul, Sub};
        let set = Some(Kind::Set);
        let long = Some(Kind::Long);
        let across = [element_of(right), element_of(left)];
        let (kinds, elements) = match operator {
            Eq => ([kind_of(right), kind_of(left)], across),
            Less | LessEq | Add | Sub | Mul => ([long; 2], [None; 2]),
            Contains => ([set, element_of(left)], [kind_of(right), None]),
            ContainsAll | ContainsAny => ([set; 2], across),
            _ => ([None; 2], [None; 2]),
        };
        for ((side, kind), element) in [left, right].into_iter().zip(kinds).zip(elements) {
            self.expression(side, kind, facts);
            if let Some(path) = input_path(side) {
                let reads = self.at(path);
                reads.element = reads.element.or(element);
            }
        }
    }
}

impl<'a> Pass<'a> {
    fn condition(&mut self, condition: &'a Condition) {
        match &condition.kind {
            ConditionKind::Predicate(predicate) => {
                let tool = Tool::of_event(&predicate.namespace, &predicate.action);
                for argument in &predicate.args {
                    self.term(&argument.value, None);
                    if tool.is_some() && tool.as_ref() == self.past {
                        self.read(&argument.field_path(), self.kind_of(&argument.value));
                    }
                }
            }
            ConditionKind::And { left, right }
            | ConditionKind::Or { left, right }
            | ConditionKind::Since { left, right, .. } => {
                self.condition(left);
                self.condition(right);
            }
            ConditionKind::Not { inner: body }
            | ConditionKind::Formerly { body, .. }
            | ConditionKind::Previous { body, .. } => self.condition(body),
            ConditionKind::Exists { var, body } => self.within(std::slice::from_ref(var), body),
            ConditionKind::Comparison { op, left, right } => {
                let ordered = (!matches!(op, CmpOp::Eq | CmpOp::NotEq)).then_some(Kind::Long);
                self.term(left, ordered.or(self.kind_of(right)));
                self.term(right, ordered.or(self.kind_of(left)));
            }
            ConditionKind::Tp { .. }
            | ConditionKind::Call(_)
            | ConditionKind::SigilRef { .. }
            | ConditionKind::Refine { .. } => {}
        }
    }

    fn within(&mut self, binders: &'a [TypedBinder], body: &'a Condition) {
        let outer = self.binders.len();
        self.binders.extend(binders);
        self.condition(body);
        self.binders.truncate(outer);
    }

    fn term(&mut self, term: &'a Term, kind: Option<Kind>) {
        match term {
            Term::ContextField(path) if self.past.is_none() => self.read(path, kind),
            Term::Arith { left, right, .. } => {
                self.term(left, Some(Kind::Long));
                self.term(right, Some(Kind::Long));
            }
            Term::Agg(aggregate) => match &aggregate.kind {
                AggExprKind::Count { for_vars, body } | AggExprKind::Sum { for_vars, body, .. } => {
                    self.within(for_vars, body)
                }
                AggExprKind::Call(_) => {}
            },
            _ => {}
        }
    }

    fn read(&mut self, path: &[String], kind: Option<Kind>) {
        if let Some((_, inside)) = path.split_first().filter(|(group, _)| *group == "input") {
            self.reads.at(inside.iter().map(String::as_str)).use_as(kind);
        }
    }

    fn kind_of(&self, term: &Term) -> Option<Kind> {
        match term {
            Term::Bool(_) => Some(Kind::Bool),
            Term::Integer(_) | Term::Arith { .. } | Term::Agg(_) => Some(Kind::Long),
            Term::String(_) => Some(Kind::Text),
            Term::Var(name) => {
                let binds = |binder: &&&TypedBinder| matches!(&binder.slot, BinderSlot::Name(own) if own == name);
                let Type::Named(path) = &self.binders.iter().rev().find(binds)?.ty else {
                    return None;
                };
                match path.last()?.as_str() {
                    "Bool" | "Boolean" => Some(Kind::Bool),
                    "Long" => Some(Kind::Long),
                    _ => Some(Kind::Text),
                }
            }
            _ => None,
        }
    }
}

/// For `context.input.a.b`, `a` and `b`.
pub fn input_path(expression: &Expr) -> Option<Vec<&str>> {
    let ExprKind::GetAttr { expr, attr } = expression.expr_kind() else { return None };
    if matches!(expr.expr_kind(), ExprKind::Var(Var::Context)) {
        return (attr == "input").then(Vec::new);
    }
    let mut path = input_path(expr)?;
    path.push(attr);
    Some(path)
}

fn kind_of(expression: &Expr) -> Option<Kind> {
    match expression.expr_kind() {
        ExprKind::Lit(Literal::Bool(_)) => Some(Kind::Bool),
        ExprKind::Lit(Literal::String(_)) => Some(Kind::Text),
        ExprKind::Lit(Literal::Long(_))
        | ExprKind::UnaryApp { op: UnaryOp::Neg, .. }
        | ExprKind::BinaryApp { op: BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul, .. } => {
            Some(Kind::Long)
        }
        ExprKind::Set(_) => Some(Kind::Set),
        ExprKind::Record(_) => Some(Kind::Record),
        ExprKind::If { then_expr, else_expr, .. } => kind_of(then_expr).or(kind_of(else_expr)),
        _ => None,
    }
}

fn element_of(expression: &Expr) -> Option<Kind> {
    match expression.expr_kind() {
        ExprKind::Set(members) => members.iter().find_map(kind_of),
        _ => None,
    }
}
