//! Finds rules that load but can never match, and says why.

use std::net::IpAddr;

use cedar_policy_core::ast::{BinaryOp, Expr, ExprKind, Literal, Var};
use dogwood_language::Value;

use crate::action::Action;
use crate::policy::clause::{Clause, Filter};
use crate::policy::partial_eval::{Text, compared};
use crate::policy::rule::Rule;

/// Why a rule, or a part of it, can never match, and the fix.
pub type NeverMatches = (String, &'static str);

pub fn of_rule(rule: &Rule) -> Option<NeverMatches> {
    if rule.condition.subexpressions().any(names_output) {
        let why = "`context.output` is empty while a request is being decided";
        return Some((why.into(), "match `output` on a `::response` event in a temporal clause"));
    }
    if !rule.actions.iter().any(|&action| rule.reaches(action)) {
        return Some((
            "its conditions exclude every action that it names".into(),
            "remove the rule, or correct it",
        ));
    }
    let mut required: Vec<(&str, Vec<Text>)> = Vec::new();
    for (field, texts) in
        rule.conjuncts.iter().filter_map(|conjunct| compared(&conjunct.expression))
    {
        let is_plain = |texts: &[Text]| !texts.iter().any(Text::is_pattern);
        let excludes = |(other, others): &(&str, Vec<Text>)| {
            *other == field && is_plain(others) && !others.iter().any(|text| texts.contains(text))
        };
        let may_be_a_set =
            matches!(field, "args" | "credential_reads") || rule.actions.contains(&Action::Tool);
        if !may_be_a_set && is_plain(&texts) && required.iter().any(excludes) {
            return Some((
                format!("it needs two values of {field} at once"),
                "join them with `||`",
            ));
        }
        required.push((field, texts));
    }
    let operations =
        rule.conjuncts.iter().filter_map(|conjunct| required_entity_type(&conjunct.expression));
    operations.into_iter().find_map(|ty| of_operation(&ty, &rule.actions))
}

/// Why an input field of these actions can never equal this text, if it cannot.
pub fn of_text(field: &str, text: &Text, actions: &[Action]) -> Option<NeverMatches> {
    if actions == [Action::Tool] {
        return None;
    }
    let has =
        |test: fn(&char) -> bool| text.pieces.iter().any(|piece| piece.chars().any(|c| test(&c)));
    let first = text.beginning();
    let is_a_path = matches!(field, "path" | "program_path")
        || Action::ALL.iter().any(|action| action.has_path_in(field));
    let is_a_place = is_a_path || field == "host";
    let is_network = actions.iter().all(|action| Action::NETWORK.contains(action));
    let (why, fix) = match field {
        _ if is_a_place && !text.is_pattern() && first.contains('*') && first != "*" => {
            ("`*` is a wildcard only after `like`", "use `like` or, in a temporal clause, a label")
        }
        "host" if first.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok()) => {
            ("a host has no port", "compare context.input.port")
        }
        "path" if is_network && first.starts_with('~') => {
            ("a URL's path begins with `/`", "name a file action")
        }
        _ if is_a_path
            && text.pieces.iter().any(|piece| piece.contains("/../") || piece.contains("/./")) =>
        {
            ("a path has no `.` or `..` in it", "write the path that it leads to")
        }
        "host" if has(char::is_ascii_uppercase) || has(|c| *c == '/') => {
            ("a host is lowercase, with no scheme or path", "write it as \"api.example.com\"")
        }
        "method" if !actions.contains(&Action::McpCall) && has(char::is_ascii_lowercase) => {
            ("an HTTP method is uppercase", "write it as \"POST\"")
        }
        _ if is_a_path && !first.is_empty() && !first.starts_with(['/', '~', '*']) => {
            ("a path is never relative", "begin it with `/`, `~/` or, in a pattern, `*/`")
        }
        "ip" | "ip4" | "ip6" if !could_be_address(field, text) => (
            "no such address is spelled like that",
            "write ip4 as \"10.0.0.1\" and ip6 as \"2001:db8::1\", and a range with `like`",
        ),
        "cwd" if first.starts_with('~') => ("cwd is absolute", "spell out the home folder"),
        "caller" if !text.is_pattern() && !crate::request::is_caller(first) => (
            "there is no such caller",
            "write \"agent\", \"shell\", \"python\", \"tool.<name>\" or \"mcp.<name>\"",
        ),
        _ => return None,
    };
    Some((format!("it compares {field} with {text}, but {why}"), fix))
}

fn could_be_address(field: &str, text: &Text) -> bool {
    if text.is_pattern() {
        let is_allowed = |character: char| match character {
            '0'..='9' | '.' => true,
            'a'..='f' | ':' => field != "ip4",
            _ => false,
        };
        return text.pieces.iter().all(|piece| piece.chars().all(is_allowed));
    }
    let spelled = match (field, text.beginning().parse::<IpAddr>()) {
        ("ip", Ok(address)) => address.to_canonical(),
        ("ip4", Ok(address @ IpAddr::V4(_))) | ("ip6", Ok(address @ IpAddr::V6(_))) => address,
        _ => return false,
    };
    spelled.to_string() == text.beginning()
}

pub fn of_clause(clause: &Clause) -> Option<NeverMatches> {
    clause.predicates().iter().find_map(|Filter { action, kind, literals, .. }| {
        let action = (*action)?;
        if action.is_process() && kind == "error" {
            let why = format!("{} has no `::error` event", action.name());
            return Some((why, "match `::response` with its `output.status`, or `::denied`"));
        }
        literals.iter().find_map(|(_, value)| match value {
            // Strands Box records this for a write, so a budget from there would count nothing.
            Value::Entity { id, .. } if action == Action::FsWrite && id == "descriptor_issued" => {
                Some((
                    "only an open for reading is `descriptor_issued`".into(),
                    "match `completed`",
                ))
            }
            Value::Entity { ty, .. } => of_operation(ty, &[action]),
            _ => None,
        })
    })
}

fn of_operation(ty: &str, actions: &[Action]) -> Option<NeverMatches> {
    let owner = Action::ALL.into_iter().find(|action| action.operation_type() == Some(ty))?;
    let why = format!("{ty} is an operation of {}, which it does not name", owner.name());
    (!actions.contains(&owner))
        .then_some((why, "name that action, or one of this action's own operations"))
}

fn names_output(expression: &Expr) -> bool {
    matches!(expression.expr_kind(), ExprKind::GetAttr { expr, attr } | ExprKind::HasAttr { expr, attr }
        if attr == "output" && matches!(expr.expr_kind(), ExprKind::Var(Var::Context)))
}

fn required_entity_type(condition: &Expr) -> Option<String> {
    let ExprKind::BinaryApp { op: BinaryOp::Eq, arg1, arg2 } = condition.expr_kind() else {
        return None;
    };
    [arg1, arg2].into_iter().find_map(|side| match side.expr_kind() {
        ExprKind::Lit(Literal::EntityUID(uid)) => Some(uid.entity_type().to_string()),
        _ => None,
    })
}
