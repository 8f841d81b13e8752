//! One temporal clause: its identity, how far back it looks, and which events it needs.
//!
//! Call an event idle if it matches none of the clause's predicates. Most clauses give the same
//! verdicts with or without idle events, and those are never stored for them. The others, such as
//! any with `previous`, get every event.
//!
//! `::allowed` and `::denied` exist only for a clause that names one of them. So `previous` means what
//! it does in Strands Box, whatever other rules are added. Likewise, a tool's events exist only for
//! a clause that names that tool.

mod visitor;

use std::collections::BTreeSet;
use std::sync::Arc;

use dogwood_language::temporal_ast::{Condition, Interval, Term, TimeUnit};
use dogwood_language::{Event, TemporalField, Value};
use dogwood_local_engine::leaf_key;

use super::amounts::UnsignedAmounts;
use super::selector::{Selector, stream};
use crate::action::COST;
use crate::action::{ACTION_TYPE, Action, Tool};
use crate::event::to_json;
use crate::request::Request;
use visitor::Visitor;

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
    fields: Vec<(String, FieldOwner)>,
}

/// Says that a clause stands in a `@sticky` forbid.
pub struct Sticky {
    pub rule: String,
    /// The rule matches when the clause fails, as with `unless temporal`.
    pub is_negated: bool,
}

/// Which event an input field is read from.
#[derive(PartialEq)]
enum FieldOwner {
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

impl Clause {
    pub fn new(field: &TemporalField, sticky: Option<&Sticky>) -> Self {
        let mut field = field.clone();
        // Each clause has an engine to itself, which reads its position from this name.
        field.id = "policy_0__temporal_0".into();
        let mut visitor = Visitor::new(sticky);
        let traits = visitor.condition(&mut field.condition.condition);
        let reads_timepoints = visitor.reads_timepoints();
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
        self.fields.iter().any(|(name, owner)| {
            name == field && (of_request || *owner == FieldOwner::BuiltInEvent)
        })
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

    /// The same for the cost alone.
    pub fn needs_cost(&self, request: &Event) -> bool {
        self.filters
            .iter()
            .any(|filter| filter.details.contains(COST) && filter.passes(request, is_restated))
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
