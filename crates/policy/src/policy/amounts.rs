//! Refuses the amounts that would get round a `sum`.
//!
//! In Dogwood a negative amount lowers a sum, and a comparison with an absent one is false. Both keep
//! that meaning here, so such a request must not go ahead. Only a tool's arguments and an HTTP
//! request's `fields` can be negative or absent.

use std::collections::BTreeSet;
use std::sync::Arc;

use cedar_policy_core::ast::{ExprKind, UnaryOp};
use dogwood_language::temporal_ast::{
    AggExprKind, CmpOp, Condition, ConditionKind, Predicate, Term,
};
use dogwood_language::{Event, Value};

use super::Policy;
use super::clause::{Clause, literal};
use super::partial_eval::Text;
use super::rule::Rule;
use crate::action::{Action, Tool};
use crate::decision::{Decision, Mode};
use crate::request::Request;
use crate::subject::clip;

const GATE: &str = "amount";
/// These methods spend nothing, so they need no amount.
const SAFE_METHODS: [&str; 3] = ["GET", "HEAD", "OPTIONS"];

/// The names after `input`.
type Path = Vec<String>;

/// One rule's clause that has a `sum`.
pub struct Cap {
    rule: Arc<Rule>,
    summands: Vec<Summand>,
    /// What the clause reads of the request being decided.
    compared: BTreeSet<Path>,
    /// The hosts that the rule names. A request to another may be no payment at all.
    hosts: Vec<Text>,
    /// The clause lets a request through by being false.
    is_open_if_false: bool,
}

/// A field that is added up, over the events of one predicate.
struct Summand {
    /// `None` for `http:request`.
    tool: Option<Tool>,
    literals: Vec<(Path, Value)>,
    path: Path,
    /// The sum compares it with 0, so its author has said what a negative one does.
    is_signed: bool,
}

pub struct AmountRefusal {
    pub decision: Decision,
    /// The request as history must keep it: a sum over `::request` or `::denied` counts refused ones too.
    pub recorded: Request,
}

pub fn caps(rules: &[Arc<Rule>], clauses: &[Clause]) -> Vec<Cap> {
    let mut caps = Vec::new();
    for rule in rules.iter().filter(|rule| rule.label.mode != Mode::Shadow) {
        for conjunct in &rule.conjuncts {
            let kind = conjunct.expression.expr_kind();
            let is_unless = matches!(kind, ExprKind::UnaryApp { op: UnaryOp::Not, .. });
            let own = conjunct.clauses.iter().filter_map(|(_, index)| clauses.get(*index));
            caps.extend(own.filter_map(|clause| Cap::new(rule, clause, is_unless)));
        }
    }
    caps
}

/// The amounts that a clause adds up with no regard for their sign.
pub struct UnsignedAmounts(Vec<(Option<Tool>, Vec<String>)>);

impl UnsignedAmounts {
    pub fn of(formula: &Condition) -> Self {
        let in_event = |Summand { tool, path, .. }| (tool, [vec!["input".into()], path].concat());
        Self(sums(formula).flatten().filter(|it| !it.is_signed).map(in_event).collect())
    }

    /// Whether the event would lower a sum. Such a request is refused under this clause, but a
    /// shadow run or an earlier policy may have let it through.
    pub fn are_lowered_by(&self, event: &Event) -> bool {
        self.0.iter().any(|(tool, path)| {
            matches!(event.field_path(path), Some(Value::Int(..0)))
                && *tool == Tool::of_event(event.namespace(), event.action())
        })
    }
}

impl Policy {
    /// The refusal, if the request's amounts forbid it even where the rules permit it.
    pub fn amount_refusal(&self, request: &Request) -> Option<AmountRefusal> {
        if self.is_shadow_run || !matches!(request.action, Action::Tool | Action::HttpRequest) {
            return None;
        }
        let mut refusal = None;
        for cap in &self.caps {
            for summand in cap.summands.iter().filter(|summand| summand.counts(request)) {
                let problem = match request.nested_field(&summand.path) {
                    // A larger number has been saturated, so its real size is not known.
                    Some(Value::Int(i64::MAX | i64::MIN)) => "is too large to be counted in",
                    Some(Value::Int(..0)) if !summand.is_signed => "is negative, and would lower",
                    _ => continue,
                };
                let refusal =
                    refusal.get_or_insert_with(|| cap.refuse(request, &summand.path, problem));
                remove(&mut refusal.recorded, &summand.path);
            }
        }
        refusal.or_else(|| {
            self.caps.iter().find_map(|cap| {
                let path = cap.absent(request)?;
                // A rule that tests for the field with `has` does not get this far.
                let reaches_it = self
                    .evaluator
                    .could_match(request, &self.tools, |rule| rule.number == cap.rule.number);
                // A rule on `mcp:call` cannot see a tool's arguments, and so cannot test for one.
                let is_on_calls = request.tool.is_some() && cap.rule.actions == [Action::McpCall];
                (reaches_it || is_on_calls)
                    .then(|| cap.refuse(request, path, "is missing, and is needed for"))
            })
        })
    }
}

impl Cap {
    fn new(rule: &Arc<Rule>, clause: &Clause, is_unless: bool) -> Option<Self> {
        let sums: Vec<_> = sums(clause.formula()).collect();
        let compared = parts(clause.formula()).into_iter().flat_map(terms).filter_map(|term| {
            let Term::ContextField(path) = term else { return None };
            in_input(path)
        });
        if sums.is_empty() {
            return None;
        }
        let in_rule = rule.comparisons(Action::HttpRequest).into_iter();
        let in_rule = in_rule.filter(|it| it.field == "host" && it.favours).map(|it| it.text);
        let in_clause = clause.texts().filter(|(field, ..)| *field == "host");
        Some(Self {
            rule: Arc::clone(rule),
            summands: sums.into_iter().flatten().collect(),
            compared: compared.collect(),
            hosts: in_rule.chain(in_clause.map(|(_, host, _)| Text::literal(host))).collect(),
            is_open_if_false: rule.permits == is_unless,
        })
    }

    /// A field without which the request would not be held to the cap.
    fn absent(&self, request: &Request) -> Option<&Path> {
        let is_absent = |path: &&Path| request.nested_field(path).is_none();
        let text = |name| match request.field(name) {
            Some(Value::String(text)) => text.as_str(),
            _ => "",
        };
        let may_spend = match &request.tool {
            Some(tool) => self.rule.named_tools.contains(tool),
            None => {
                !SAFE_METHODS.contains(&text("method"))
                    && self.hosts.iter().any(|host| host.matches(text("host")))
            }
        };
        if !may_spend {
            return None;
        }
        let compared = self.is_open_if_false.then_some(&self.compared).into_iter().flatten();
        // A server fills in an optional argument that is left out, and the sum would miss that.
        let summed = self.summands.iter().filter(|it| it.tool.is_some() && it.counts(request));
        compared.chain(summed.map(|summand| &summand.path)).find(is_absent)
    }

    fn refuse(&self, request: &Request, path: &Path, problem: &str) -> AmountRefusal {
        let reason = format!(
            "cannot be counted: its `{}` {problem} the sum in {}",
            path.join("."),
            self.rule.name()
        );
        AmountRefusal {
            decision: Decision::Enforced { gate: GATE.into(), reason: clip(&reason) },
            recorded: request.clone(),
        }
    }
}

impl Summand {
    /// Whether an event of this request could be added to the sum.
    fn counts(&self, request: &Request) -> bool {
        self.tool == request.tool
            && self.literals.iter().all(|(path, wanted)| request.nested_field(path) == Some(wanted))
    }
}

/// What each `sum` in the formula adds up.
fn sums(formula: &Condition) -> impl Iterator<Item = Vec<Summand>> {
    parts(formula).into_iter().flat_map(terms).filter_map(|term| {
        let Term::Agg(aggregate) = term else { return None };
        let AggExprKind::Sum { bound_var, body, .. } = &aggregate.kind else { return None };
        Some(summands(bound_var.name(), body))
    })
}

/// The fields that give `variable` its value in the body of a sum.
fn summands(variable: &str, body: &Condition) -> Vec<Summand> {
    let parts = parts(body);
    let mut names = BTreeSet::from([variable]);
    let mut is_signed = false;
    // A variable is bound before it is used, so one pass backwards follows a chain such as `a == b * 100`.
    for part in parts.iter().rev() {
        let ConditionKind::Comparison { op, left, right } = &part.kind else { continue };
        let used: Vec<_> = terms(part).into_iter().filter_map(variable_name).collect();
        if !used.iter().any(|name| names.contains(name)) {
            continue;
        }
        match op {
            CmpOp::Eq => names.extend(used),
            CmpOp::NotEq => {}
            _ => is_signed |= [left, right].contains(&&Term::Integer(0)),
        }
    }
    let mut found = Vec::new();
    for part in parts {
        let ConditionKind::Predicate(predicate) = &part.kind else { continue };
        let Predicate { namespace, action, args, .. } = predicate;
        let tool = Tool::of_event(namespace, action);
        if tool.is_none() && Action::of_event(namespace, action) != Some(Action::HttpRequest) {
            continue;
        }
        let fields = args.iter().filter_map(|it| Some((in_input(&it.field_path())?, &it.value)));
        let literals = fields.clone().filter_map(|(path, term)| Some((path, literal(term)?)));
        for (path, term) in fields {
            let is_a_field = path.first().is_some_and(|name| name == "fields");
            if variable_name(term).is_some_and(|name| names.contains(name))
                && (tool.is_some() || is_a_field)
            {
                let literals = literals.clone().collect();
                found.push(Summand { tool: tool.clone(), literals, path, is_signed });
            }
        }
    }
    found
}

/// The condition and each one inside it, in the order in which they are written.
fn parts(condition: &Condition) -> Vec<&Condition> {
    let mut all = Vec::new();
    let mut waiting = vec![condition];
    while let Some(part) = waiting.pop() {
        all.push(part);
        match &part.kind {
            ConditionKind::And { left, right }
            | ConditionKind::Or { left, right }
            | ConditionKind::Since { left, right, .. } => waiting.extend([&**right, &**left]),
            ConditionKind::Not { inner: body }
            | ConditionKind::Formerly { body, .. }
            | ConditionKind::Previous { body, .. }
            | ConditionKind::Exists { body, .. } => waiting.push(body),
            _ => {}
        }
        for term in terms(part) {
            if let Term::Agg(aggregate) = term
                && let AggExprKind::Sum { body, .. } | AggExprKind::Count { body, .. } =
                    &aggregate.kind
            {
                waiting.push(body);
            }
        }
    }
    all
}

/// The operands of a comparison, through its arithmetic, or the values of a predicate's fields.
fn terms(condition: &Condition) -> Vec<&Term> {
    let mut waiting = match &condition.kind {
        ConditionKind::Comparison { left, right, .. } => vec![left, right],
        ConditionKind::Predicate(predicate) => predicate.args.iter().map(|it| &it.value).collect(),
        _ => Vec::new(),
    };
    let mut all = Vec::new();
    while let Some(term) = waiting.pop() {
        match term {
            Term::Arith { left, right, .. } => waiting.extend([&**left, &**right]),
            _ => all.push(term),
        }
    }
    all
}

fn variable_name(term: &Term) -> Option<&str> {
    match term {
        Term::Var(name) => Some(name),
        _ => None,
    }
}

fn in_input(path: &[String]) -> Option<Path> {
    let (group, below) = path.split_first()?;
    (group == "input" && !below.is_empty()).then(|| below.into())
}

fn remove(request: &mut Request, path: &[String]) {
    fn remove_below(value: &mut Value, path: &[String]) {
        let Value::Object(fields) = value else { return };
        match path {
            [name] => drop(fields.remove(name)),
            [name, below @ ..] => {
                if let Some(inner) = fields.get_mut(name) {
                    remove_below(inner, below);
                }
            }
            [] => {}
        }
    }
    let Some((first, below)) = path.split_first() else { return };
    if below.is_empty() {
        request.input.retain(|(name, _)| name != first);
    } else if let Some((_, value)) = request.input.iter_mut().find(|(name, _)| name == first) {
        remove_below(value, below);
    }
}
