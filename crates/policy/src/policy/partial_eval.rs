//! Evaluates a condition when only the action, and perhaps a part of the input, is known. Whatever
//! is not understood here counts as unknown.

use std::fmt::{self, Display, Formatter};

use bulkhead_proto::text::printable;
use cedar_policy_core::ast::{
    BinaryOp, Expr, ExprKind, Literal, Pattern, PatternElem, UnaryOp, Var,
};

use super::polarity::context_field;
use crate::action::{Action, PRINCIPAL, RESOURCE, Tool};

/// What is known of a request.
pub struct Facts<'a> {
    pub action: Action,
    /// For [`Action::Tool`]: which one, if that is known.
    pub tool: Option<&'a Tool>,
    pub input: Input<'a>,
}

#[derive(Clone, Copy)]
pub enum Input<'a> {
    Unknown,
    /// `input.path` is some text that begins like this.
    PathBegins(&'a str),
    /// It has these fields of text, lacks the `absent` ones, and may have any others.
    Partly {
        fields: &'a [(&'a str, &'a str)],
        absent: &'a [&'a str],
    },
    /// It has these fields of text, some `caller`, and nothing else.
    Only(&'a [(&'a str, &'a str)]),
}

/// An input field compared with text.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Comparison {
    pub field: String,
    pub text: Text,
    /// A match counts towards the rule applying, not against it.
    pub favours: bool,
    pub at: Option<usize>,
}

/// A string or a pattern: the literal pieces between its wildcards. There is at least one.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Text {
    pub pieces: Vec<String>,
}

impl<'a> Facts<'a> {
    pub fn of(action: Action) -> Self {
        Self { action, tool: None, input: Input::Unknown }
    }

    pub fn of_tool(tool: &'a Tool) -> Self {
        Self { tool: Some(tool), ..Self::of(Action::Tool) }
    }

    /// The condition's value, if the facts settle it.
    pub fn decide(&self, condition: &Expr) -> Option<bool> {
        self.decide_with_labels(condition, &|_| None)
    }

    /// The same, where `label` gives the value of each label that is known.
    pub fn decide_with_labels(
        &self,
        condition: &Expr,
        label: &impl Fn(&str) -> Option<bool>,
    ) -> Option<bool> {
        three_valued(condition, &|test| match test.expr_kind() {
            ExprKind::HasAttr { expr, attr } if is_input(expr) => self.has(attr),
            ExprKind::GetAttr { expr, attr } if input_field(expr) == Some("labels") => label(attr),
            _ => self
                .decide_action(test)
                .or_else(|| decide_scope(test))
                .or_else(|| self.decide_comparison(test)),
        })
    }

    /// Collects the comparisons that the facts leave able to change the condition's value.
    pub fn comparisons(&self, condition: &Expr, favours: bool, found: &mut Vec<Comparison>) {
        if self.decide(condition).is_some() {
            return;
        }
        match condition.expr_kind() {
            ExprKind::UnaryApp { op: UnaryOp::Not, arg } => self.comparisons(arg, !favours, found),
            ExprKind::And { .. } | ExprKind::Or { .. } => {
                chain(condition)
                    .into_iter()
                    .for_each(|part| self.comparisons(part, favours, found));
            }
            ExprKind::If { test_expr, then_expr, else_expr } => {
                let test = self.decide(test_expr);
                let test_favours = favours == (self.decide(then_expr) != Some(false));
                self.comparisons(test_expr, test_favours, found);
                for (branch, taken) in [(then_expr, true), (else_expr, false)] {
                    if test != Some(!taken) {
                        self.comparisons(branch, favours, found);
                    }
                }
            }
            _ => {
                let Some((field, texts)) = compared(condition) else { return };
                let at = condition.source_loc().map(|place| place.start());
                let comparison = |text| Comparison { field: field.into(), text, favours, at };
                found.extend(texts.into_iter().map(comparison));
            }
        }
    }

    /// The condition holds only for paths that begin with one of these. `None` sets no bound.
    pub fn bounds(&self, condition: &Expr) -> Option<Vec<String>> {
        if self.decide(condition) == Some(false) {
            return Some(Vec::new());
        }
        match condition.expr_kind() {
            ExprKind::And { .. } => chain(condition).into_iter().find_map(|part| self.bounds(part)),
            ExprKind::Or { .. } => {
                let each = chain(condition).into_iter().map(|part| self.bounds(part));
                Some(each.collect::<Option<Vec<_>>>()?.concat())
            }
            _ => {
                let ("path", texts) = compared(condition)? else { return None };
                let bound = |text: &Text| Some(text.beginning().to_owned());
                texts.iter().map(|text| bound(text).filter(|text| !text.is_empty())).collect()
            }
        }
    }

    fn has(&self, field: &str) -> Option<bool> {
        match self.input {
            Input::Only(_) if field == "caller" => None,
            Input::Only(fields) => Some(fields.iter().any(|(name, _)| *name == field)),
            Input::Partly { absent, .. } if absent.contains(&field) => Some(false),
            _ if self.action.is_file() => Some(Action::FILE_FIELDS.contains(&field)),
            _ if self.action.plain_fields().iter().any(|(name, _)| *name == field) => None,
            _ => (field == "operation" && self.action != Action::Tool).then_some(false),
        }
    }

    fn decide_comparison(&self, condition: &Expr) -> Option<bool> {
        match self.input {
            Input::Unknown => None,
            Input::PathBegins(beginning) => {
                let ("path", texts) = compared(condition)? else { return None };
                any(texts.iter().map(|text| text.matches_all_beginning(beginning)))
            }
            Input::Only(fields) | Input::Partly { fields, .. } => {
                let (field, texts) = compared(condition)?;
                let (_, value) = fields.iter().find(|(name, _)| *name == field)?;
                Some(texts.iter().any(|text| text.matches(value)))
            }
        }
    }

    fn decide_action(&self, condition: &Expr) -> Option<bool> {
        let ExprKind::BinaryApp {
            op: BinaryOp::Eq | BinaryOp::In | BinaryOp::Contains,
            arg1,
            arg2,
        } = condition.expr_kind()
        else {
            return None;
        };
        let is_action = |side: &Expr| matches!(side.expr_kind(), ExprKind::Var(Var::Action));
        let other = if is_action(arg1) { arg2 } else { is_action(arg2).then_some(arg1)? };
        any(members(other).iter().map(|member| match member.expr_kind() {
            ExprKind::Lit(Literal::EntityUID(entity)) => match Action::of_entity(entity) {
                Some(Action::Tool) if self.action == Action::Tool => {
                    Some(Tool::of_entity(entity).as_ref() == Some(self.tool?))
                }
                other => Some(other == Some(self.action)),
            },
            _ => None,
        }))
    }
}

impl Text {
    pub fn literal(text: &str) -> Self {
        Self { pieces: vec![text.into()] }
    }

    pub(super) fn pattern(pattern: &Pattern) -> Self {
        let literal = |element: &PatternElem| match element {
            PatternElem::Char(character) => Some(*character),
            PatternElem::Wildcard => None,
        };
        let pieces = pattern.get_elems().split(|element| *element == PatternElem::Wildcard);
        Self { pieces: pieces.map(|piece| piece.iter().filter_map(literal).collect()).collect() }
    }

    pub fn is_pattern(&self) -> bool {
        self.pieces.len() > 1
    }

    /// The text before the first wildcard.
    pub fn beginning(&self) -> &str {
        self.pieces.first().map_or("", String::as_str)
    }

    #[inline]
    pub fn matches(&self, text: &str) -> bool {
        let [first, middle @ .., last] = self.pieces.as_slice() else {
            return text == self.beginning();
        };
        // Most patterns begin or end with `*`, and comparing even an empty piece costs a library call.
        let rest = if first.is_empty() { Some(text) } else { text.strip_prefix(first) };
        let inside = if last.is_empty() { rest } else { rest.and_then(|it| it.strip_suffix(last)) };
        inside.is_some_and(|inside| {
            middle.iter().try_fold(inside, |rest, piece| Some(rest.split_once(piece)?.1)).is_some()
        })
    }

    /// True if it matches every text that begins like this, and false if it matches none.
    fn matches_all_beginning(&self, beginning: &str) -> Option<bool> {
        if self.is_pattern() && beginning.starts_with(self.beginning()) {
            self.pieces.iter().skip(1).all(String::is_empty).then_some(true)
        } else {
            (!self.beginning().starts_with(beginning)).then_some(false)
        }
    }
}

/// Formats the text as a policy writes it, with its quotes.
impl Display for Text {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        let escape = |piece: &String| {
            let piece = printable(&piece.replace('\\', r"\\").replace('"', "\\\""));
            if self.is_pattern() { piece.replace('*', r"\*") } else { piece }
        };
        write!(formatter, "\"{}\"", self.pieces.iter().map(escape).collect::<Vec<_>>().join("*"))
    }
}

/// The value that a condition has whatever its unknown parts turn out to be. `leaf` gives the value
/// of each test between the logical operators, or `None` if that is unknown.
pub fn three_valued(condition: &Expr, leaf: &impl Fn(&Expr) -> Option<bool>) -> Option<bool> {
    let part = |part: &Expr| three_valued(part, leaf);
    let negated = |side: &Expr| part(side).map(|value| !value);
    match condition.expr_kind() {
        ExprKind::Lit(Literal::Bool(value)) => Some(*value),
        ExprKind::UnaryApp { op: UnaryOp::Not, arg } => negated(arg),
        ExprKind::And { left, right } => {
            any([&**left, &**right].into_iter().map(negated)).map(|value| !value)
        }
        ExprKind::Or { left, right } => any([&**left, &**right].into_iter().map(part)),
        ExprKind::If { test_expr, then_expr, else_expr } => match part(test_expr) {
            Some(test) => part(if test { then_expr } else { else_expr }),
            None => part(then_expr).filter(|value| part(else_expr) == Some(*value)),
        },
        _ => leaf(condition),
    }
}

/// Recognises a scope that names the only principal or the only resource, or its type.
fn decide_scope(condition: &Expr) -> Option<bool> {
    let only_entity = |side: &Expr| match side.expr_kind() {
        ExprKind::Var(Var::Principal) => Some(PRINCIPAL),
        ExprKind::Var(Var::Resource) => Some(RESOURCE),
        _ => None,
    };
    match condition.expr_kind() {
        ExprKind::Is { expr, entity_type } => Some(only_entity(expr)?.0 == entity_type.to_string()),
        ExprKind::BinaryApp { op: BinaryOp::Eq, arg1, arg2 } => {
            let (ty, id) = only_entity(arg1)?;
            let ExprKind::Lit(Literal::EntityUID(entity)) = arg2.expr_kind() else { return None };
            Some(entity.entity_type().to_string() == ty && entity.eid().as_ref() == id)
        }
        _ => None,
    }
}

/// The operands of `a && b && …` or of `a || b || …`, in order. To decide each link of the chain in
/// turn would take time in the square of its length.
fn chain(condition: &Expr) -> Vec<&Expr> {
    let mut parts = Vec::new();
    let mut rest = condition;
    while let (ExprKind::And { .. }, ExprKind::And { left, right })
    | (ExprKind::Or { .. }, ExprKind::Or { left, right }) =
        (condition.expr_kind(), rest.expr_kind())
    {
        parts.push(&**right);
        rest = left;
    }
    parts.push(rest);
    parts.reverse();
    parts
}

/// `||` over values that may be unknown.
fn any(values: impl IntoIterator<Item = Option<bool>>) -> Option<bool> {
    let mut result = Some(false);
    for value in values {
        match value {
            Some(true) => return Some(true),
            Some(false) => {}
            None => result = None,
        }
    }
    result
}

/// Recognises `field == "a"`, `field like "a*"`, `["a", "b"].contains(field)` and a set field's
/// `contains`, `containsAny` and `containsAll`.
pub fn compared(condition: &Expr) -> Option<(&str, Vec<Text>)> {
    use BinaryOp::{Contains, ContainsAll, ContainsAny, Eq};
    match condition.expr_kind() {
        ExprKind::Like { expr, pattern } => {
            Some((input_field(expr)?, vec![Text::pattern(pattern)]))
        }
        ExprKind::BinaryApp { op: Eq | Contains | ContainsAll | ContainsAny, arg1, arg2 } => {
            let (field, other) = match input_field(arg1) {
                Some(field) => (field, arg2),
                None => (input_field(arg2)?, arg1),
            };
            let texts = members(other).iter().map(|member| match member.expr_kind() {
                ExprKind::Lit(Literal::String(text)) => Some(Text::literal(text)),
                _ => None,
            });
            Some((field, texts.collect::<Option<_>>()?))
        }
        _ => None,
    }
}

/// The members of a set, or else the expression itself.
pub fn members(expression: &Expr) -> &[Expr] {
    match expression.expr_kind() {
        ExprKind::Set(members) => members,
        _ => std::slice::from_ref(expression),
    }
}

fn input_field(expression: &Expr) -> Option<&str> {
    match expression.expr_kind() {
        ExprKind::GetAttr { expr, attr } if is_input(expr) => Some(attr),
        _ => None,
    }
}

fn is_input(expression: &Expr) -> bool {
    context_field(expression) == Some("input")
}
