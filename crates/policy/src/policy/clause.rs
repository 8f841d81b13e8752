//! One temporal clause: its identity, how far back it looks, and which events it needs.
//!
//! Call an event idle if it matches none of the clause's predicates. Most clauses give the same
//! verdicts with or without idle events, and those are never stored for them. The others, such as
//! any with `previous`, get every event.
//!
//! `::allowed` and `::denied` exist only for a clause that names one of them. So `previous` means what
//! it does in Strands Box, whatever other rules are added. Likewise, a tool's events exist only for
//! a clause that names that tool.

use std::collections::BTreeSet;
use std::sync::Arc;

use dogwood_language::temporal_ast::{
    AggExprKind, BinderSlot, Condition, ConditionKind, Interval, Predicate, Term, TimeUnit,
    TypedBinder, WithinSpec,
};
use dogwood_language::{Event, TemporalField, Value};
use dogwood_local_engine::{TickRate, leaf_key};

use super::amounts::UnsignedAmounts;
use super::selector::{Selector, stream};
use crate::action::{ACTION_TYPE, Action, Tool, USAGE};
use crate::event::to_json;
use crate::request::Request;

const KINDS: [&str; 5] = ["request", "response", "error", "allowed", "denied"];
/// The window of a sticky `formerly`. A century still fits a time in nanoseconds.
const FOR_EVER: Interval = Interval { amount: 36_500, unit: TimeUnit::Days };
pub const STICKY_WINDOW: i64 = FOR_EVER.amount * 24 * 60 * 60 * 1_000_000_000;

pub struct Clause {
    field: TemporalField,
    key: Arc<str>,
    window: i64,
    filters: Vec<Filter>,
    selectors: Vec<Selector>,
    unsigned_amounts: UnsignedAmounts,
    /// The id of its rule, if one of its `formerly`s is sticky.
    sticky_rule: Option<String>,
    has_unfit_formerly: bool,
    needs_every_event: bool,
    context_texts: Vec<(String, String)>,
    fields: Vec<(String, Whose)>,
}

/// Says that a clause stands in a `@sticky` forbid.
pub struct Sticky {
    pub rule: String,
    /// The rule matches when the clause fails, as with `unless temporal`.
    pub is_negated: bool,
}

/// Which event an input field is read from.
#[derive(PartialEq)]
enum Whose {
    Request,
    BuiltInEvent,
}

/// The part of a predicate that an event alone can fail.
pub struct Filter {
    action_type: Vec<String>,
    name: String,
    pub action: Option<Action>,
    tool: Option<Tool>,
    pub kind: String,
    pub literals: Vec<Field>,
    /// See [`Selector::details`].
    details: BTreeSet<String>,
    reads_id: bool,
    /// Its events never age out.
    is_sticky: bool,
    reads_usage: bool,
    pub reads_output: bool,
    /// Its events are counted or summed.
    pub is_totalled: bool,
    /// It stands under an odd number of `!`.
    pub is_negated: bool,
}

/// A path such as `input.host`, and its value.
type Field = (Vec<String>, Value);

/// What is known of a formula.
#[derive(Clone, Copy)]
struct Traits {
    /// In nanoseconds.
    reach: i64,
    /// Its value at any event stays the same when other, idle events are taken out.
    ignores_idle: bool,
    /// Its value at every idle event, if that is fixed.
    when_idle: Option<bool>,
}

/// One pass over a clause. It also renames the variables that macros made, whose names hold the
/// call's offset in the file: otherwise an edit further up would make this a new clause.
#[derive(Default)]
struct Visitor {
    filters: Vec<Filter>,
    context_texts: Vec<(String, String)>,
    fields: Vec<(String, Whose)>,
    generated_names: Vec<String>,
    timepoints: Vec<String>,
    /// Variables whose value is looked at.
    read: Vec<String>,
    is_totalled: bool,
    is_negated: bool,
    /// It is inside a look back.
    is_past: bool,
    /// The value of `is_negated` at which a `formerly` is sticky. Elsewhere a longer window would loosen the rule.
    sticks_when_negated: Option<bool>,
    has_unfit_formerly: bool,
}

impl Clause {
    pub fn new(field: &TemporalField, sticky: Option<&Sticky>) -> Self {
        let mut field = field.clone();
        // Each clause has an engine to itself, which reads its position from this name.
        field.id = "policy_0__temporal_0".into();
        let sticks_when_negated = sticky.map(|sticky| sticky.is_negated);
        let mut visitor = Visitor { sticks_when_negated, ..Visitor::default() };
        let traits = visitor.condition(&mut field.condition.condition);
        // Taking events out renumbers the others.
        let reads_timepoints = visitor.timepoints.iter().any(|name| visitor.read.contains(name));
        let has_sticky_events = visitor.filters.iter().any(|filter| filter.is_sticky);
        let sticky_rule =
            if has_sticky_events { sticky.map(|sticky| sticky.rule.clone()) } else { None };
        let mut key = leaf_key(&field);
        // Each sticky rule is reset by itself, so no two share a clause.
        key.extend(sticky_rule.iter().map(|rule| format!(" sticky {rule}")));
        let mut clause = Self {
            key: key.into(),
            unsigned_amounts: UnsignedAmounts::of(&field.condition.condition),
            field,
            window: traits.reach,
            filters: visitor.filters,
            selectors: Vec::new(),
            sticky_rule,
            has_unfit_formerly: visitor.has_unfit_formerly,
            needs_every_event: !traits.ignores_idle || reads_timepoints,
            context_texts: visitor.context_texts,
            fields: visitor.fields,
        };
        clause.selectors = clause.find_selectors().into_iter().collect();
        clause
    }

    fn find_selectors(&self) -> BTreeSet<Selector> {
        let mut selectors: BTreeSet<_> = self.filters.iter().map(Filter::selector).collect();
        if self.needs_every_event {
            let built_in = Action::ALL.map(|action| (ACTION_TYPE.to_owned(), action.name()));
            let tools = self.tools().map(|tool| (tool.action_type(), tool.name.as_str()));
            for (action_type, action) in built_in.into_iter().chain(tools) {
                let kinds = KINDS.iter().filter(|kind| !is_verdict(kind) || self.names_verdicts());
                selectors
                    .extend(kinds.map(|kind| Selector::whole(stream(&action_type, action, kind))));
            }
        }
        selectors
    }

    pub fn field(&self) -> &TemporalField {
        &self.field
    }

    pub fn formula(&self) -> &Condition {
        &self.field.condition.condition
    }

    /// The tools that its predicates name.
    pub fn tools(&self) -> impl Iterator<Item = &Tool> {
        self.filters.iter().filter_map(|filter| filter.tool.as_ref())
    }

    /// The clause's identity, which is stored with history. It is the same for two clauses that say
    /// the same, wherever they stand and however they are laid out.
    pub fn key(&self) -> &Arc<str> {
        &self.key
    }

    /// How long an event can matter, in nanoseconds.
    pub fn reach(&self) -> i64 {
        if self.sticky_rule.is_some() { STICKY_WINDOW } else { self.window }
    }

    /// Its reach as it is written, which leaves `@sticky` out.
    pub fn window(&self) -> i64 {
        self.window
    }

    /// Together they select every event that it needs.
    pub fn selectors(&self) -> &[Selector] {
        &self.selectors
    }

    pub fn sticky_rule(&self) -> Option<&str> {
        self.sticky_rule.as_deref()
    }

    /// The id of its rule, if that must keep this event until it is reset.
    pub fn pinning_rule(&self, event: &Event) -> Option<&str> {
        let rule = self.sticky_rule()?;
        self.filters
            .iter()
            .any(|filter| filter.is_sticky && filter.could_match(event))
            .then_some(rule)
    }

    /// Whether a sticky `formerly` needs more than the latest of several like events, which is all that is pinned.
    pub fn has_unfit_formerly(&self) -> bool {
        self.has_unfit_formerly
    }

    pub fn reads_usage(&self) -> bool {
        self.filters.iter().any(|filter| filter.reads_usage)
    }

    pub fn needs_every_event(&self) -> bool {
        self.needs_every_event
    }

    /// Whether it may need any event of this request.
    pub fn watches(&self, request: &Request) -> bool {
        let names =
            |filter: &Filter| filter.action == Some(request.action) && filter.tool == request.tool;
        (self.needs_every_event && request.tool.is_none()) || self.filters.iter().any(names)
    }

    pub fn needs(&self, event: &Event) -> bool {
        self.needs_all_like(event) && (!is_verdict(event.kind()) || self.names_verdicts())
            || self.names(event)
    }

    /// Whether the event has a negative amount that would refill one of its sums. History then leaves it out.
    pub fn is_refilled_by(&self, event: &Event) -> bool {
        self.unsigned_amounts.are_lowered_by(event)
    }

    /// Whether the event could match one of its predicates.
    pub fn names(&self, event: &Event) -> bool {
        self.filters.iter().any(|filter| filter.could_match(event))
    }

    /// Whether it needs the events of this one's action even if they are idle.
    fn needs_all_like(&self, event: &Event) -> bool {
        self.needs_every_event
            && (Action::of_event(event.namespace(), event.action()) != Some(Action::Tool)
                || self.filters.iter().any(|filter| filter.is_about(event)))
    }

    fn names_verdicts(&self) -> bool {
        self.filters.iter().any(|filter| is_verdict(&filter.kind))
    }

    /// Whether a connection or a request to this host can change its value.
    pub fn sees_traffic_to(&self, host: &Value) -> bool {
        let is_about_others = |filter: &Filter| {
            filter.literals.iter().any(|(path, value)| *path == ["input", "host"] && value != host)
        };
        let is_network = |filter: &&Filter| {
            filter.action.is_some_and(|action| Action::NETWORK.contains(&action))
        };
        self.needs_every_event || !self.filters.iter().filter(is_network).all(is_about_others)
    }

    /// Whether it reads this input field of a built-in action's event or, with `of_request`, of the present request.
    pub fn reads(&self, field: &str, of_request: bool) -> bool {
        self.fields
            .iter()
            .any(|(name, whose)| name == field && (of_request || *whose == Whose::BuiltInEvent))
    }

    pub fn predicates(&self) -> &[Filter] {
        &self.filters
    }

    /// Whether it may need the response or the error that follows this request.
    pub fn needs_outcome(&self, request: &Event) -> bool {
        let passes = |filter: &Filter| {
            matches!(&*filter.kind, "response" | "error") && filter.passes(request, is_restated)
        };
        self.needs_all_like(request) || self.filters.iter().any(passes)
    }

    /// Whether it may read the token counts of the response that follows this request.
    pub fn needs_usage(&self, request: &Event) -> bool {
        self.filters.iter().any(|filter| filter.reads_usage && filter.passes(request, is_restated))
    }

    /// Each input field that it compares with text: the field, the text and, if the field is a
    /// past event's, that event's action.
    pub fn texts(&self) -> impl Iterator<Item = (&str, &str, Option<Action>)> {
        let past = self.filters.iter().flat_map(|filter| {
            filter.literals.iter().filter_map(|(path, value)| match (path.as_slice(), value) {
                ([group, field], Value::String(text)) if group == "input" => {
                    Some((field.as_str(), text.as_str(), filter.action))
                }
                _ => None,
            })
        });
        past.chain(self.context_texts.iter().map(|(field, text)| (&**field, &**text, None)))
    }
}

pub fn literal(term: &Term) -> Option<Value> {
    Some(match term {
        Term::Bool(flag) => Value::Bool(*flag),
        Term::Integer(number) => Value::Int(*number),
        Term::String(text) => Value::String(text.clone()),
        Term::Entity { ty, id } => Value::Entity { ty: ty.clone(), id: id.clone() },
        _ => return None,
    })
}

/// A response restates the input, except that it counts the bytes really delivered.
fn is_restated(path: &[String]) -> bool {
    matches!(path, [group, name, ..] if group == "input" && name != "body_bytes")
}

fn is_verdict(kind: &str) -> bool {
    matches!(kind, "allowed" | "denied")
}

impl Filter {
    fn selector(&self) -> Selector {
        let literal = |(path, value): &Field| (path.join("."), to_json(value).to_string());
        Selector {
            stream: stream(&self.action_type.join("::"), &self.name, &self.kind),
            literals: self.literals.iter().map(literal).collect(),
            details: self.details.clone(),
        }
    }

    fn could_match(&self, event: &Event) -> bool {
        self.kind == event.kind() && self.passes(event, |_| true)
    }

    fn is_about(&self, event: &Event) -> bool {
        self.name == event.action() && self.action_type == event.namespace()
    }

    fn passes(&self, event: &Event, applies: impl Fn(&[String]) -> bool) -> bool {
        let mut literals = self.literals.iter().filter(|(path, _)| applies(path));
        self.is_about(event) && literals.all(|(path, value)| event.field_path(path) == Some(value))
    }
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
    fn condition(&mut self, condition: &mut Condition) -> Traits {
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
                self.note_field(&argument.field_path(), Whose::BuiltInEvent);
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
                self.note_field(path, Whose::Request);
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

    fn note_field(&mut self, path: &[String], whose: Whose) {
        if let [group, field, ..] = path
            && group == "input"
        {
            self.fields.push((field.clone(), whose));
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
