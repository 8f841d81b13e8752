//! Why a clause has its value: the events that it has found, and how its totals stand. It follows the evaluation
//! step by step, and is used only to explain.

use std::collections::BTreeMap;

use bulkhead_policy::event;
use bulkhead_policy::history::incremental::Incremental;
use bulkhead_policy::history::incremental::formula::{
    Demand, Formula, FormulaContext, Lookup, Operand,
};
use bulkhead_policy::history::{Monitor, Transaction};
use bulkhead_policy::policy::Policy;
use bulkhead_policy::request::Request;
use dogwood_language::temporal_ast::{ArithOp, CmpOp};
use dogwood_language::{Event, Value};

/// Events are oldest first, and a window is in nanoseconds.
pub enum Evidence {
    /// The latest event that a `formerly` or a `since` looks for.
    Found {
        event: Box<Event>,
        window: i64,
    },
    /// No event matches this predicate, which is written as in a policy.
    Missing {
        wanted: String,
        window: i64,
    },
    /// These events have followed the one that a `since` has found.
    Broken(Vec<Event>),
    Total {
        is_sum: bool,
        value: i64,
        window: i64,
        events: Vec<Event>,
    },
    /// Totals are compared with a limit. `asked` is what the request adds to them.
    Budget {
        used: i64,
        limit: i64,
        asked: i64,
    },
    /// The events that a clause of another shape sees, which is all that is known of it.
    Sees(Vec<Event>),
}

struct EvidenceCollector<'a> {
    incremental: &'a Incremental,
    context: FormulaContext<'a>,
    past: &'a [&'a Event],
    /// By a place on the stack, the part of its value that comes from totals.
    used: BTreeMap<usize, i64>,
    found: Vec<Evidence>,
}

/// Returns why the clause with this index has its value for the request, and the time now. `past`
/// has each event of earlier transactions, with its number.
pub fn of_clause(
    transaction: &mut Transaction<'_>,
    policy: &Policy,
    index: usize,
    request: &Request,
    past: &[(u64, Event)],
) -> (Vec<Evidence>, i64) {
    let (state, now) = transaction.enter();
    let Some(clause) = policy.clauses().get(index) else { return (Vec::new(), now) };
    let past = past.iter().map(|(_, event)| event);
    let seen: Vec<_> = past.filter(|event| state.sees(clause, event)).collect();
    let evidence = match state.monitors.get_mut(index) {
        Some(Monitor::Incremental(incremental)) => {
            collect(incremental, &event::at(event::request(request), now), &seen)
        }
        Some(Monitor::Dogwood(_)) => {
            let is_in_window = |event: &&Event| {
                now.saturating_sub(event.timestamp()) <= clause.reach() && clause.names(event)
            };
            vec![Evidence::Sees(seen.into_iter().filter(is_in_window).cloned().collect())]
        }
        None => Vec::new(),
    };
    (evidence, now)
}

fn collect(incremental: &mut Incremental, request: &Event, past: &[&Event]) -> Vec<Evidence> {
    incremental.series.iter_mut().for_each(|series| series.expire(request.timestamp()));
    let mut collector = EvidenceCollector {
        incremental,
        context: FormulaContext { event: request, series: &incremental.series, stack: Vec::new() },
        past,
        used: BTreeMap::new(),
        found: Vec::new(),
    };
    collector.follow(&incremental.formula);
    collector.found
}

impl<'a> EvidenceCollector<'a> {
    fn follow(&mut self, formula: &'a Formula) -> bool {
        let depth = self.context.stack.len();
        match formula {
            Formula::And(left, right) => return self.follow(left) && self.follow(right),
            Formula::Not(inner) => {
                let holds = self.follow(inner);
                self.context.stack.truncate(depth);
                self.used.retain(|slot, _| *slot < depth);
                return !holds;
            }
            Formula::Predicate(_) => {}
            Formula::Bind(operand) => {
                let used = self.used_in(operand);
                self.used.extend(used.map(|used| (depth, used)));
            }
            Formula::Compare(operator, left, right) => {
                let sides = match (self.used_in(left), self.used_in(right)) {
                    _ if matches!(operator, CmpOp::Eq | CmpOp::NotEq) => None,
                    (Some(used), None) => Some((used, left, right)),
                    (None, Some(used)) => Some((used, right, left)),
                    _ => None,
                };
                if let Some((used, total, limit)) = sides
                    && let Some(limit) = self.number(limit)
                {
                    let asked = self.number(total).map_or(0, |total| total.saturating_sub(used));
                    self.found.push(Evidence::Budget { used, limit, asked });
                }
            }
            Formula::Since { anchor, breakers } => self.since(anchor, breakers),
        }
        self.context.holds(formula)
    }

    fn since(&mut self, anchor: &'a Lookup, breakers: &'a [Lookup]) {
        let window = self.window(anchor);
        let Some(latest) = self.places(anchor).pop() else {
            let pattern = self.incremental.patterns.get(anchor.series);
            let wanted = pattern.and_then(|pattern| written(&pattern.formula)).unwrap_or_default();
            return self.found.push(Evidence::Missing { wanted, window });
        };
        self.found.extend(
            self.events(&[latest])
                .pop()
                .map(|event| Evidence::Found { event: event.into(), window }),
        );
        let mut later: Vec<_> = breakers
            .iter()
            .flat_map(|breaker| self.places(breaker))
            .filter(|place| *place > latest)
            .collect();
        later.sort_unstable();
        later.dedup();
        if !later.is_empty() {
            self.found.push(Evidence::Broken(self.events(&later)));
        }
    }

    /// Notes each total in the operand. `None` if it has none that adds to its value.
    fn used_in(&mut self, operand: &'a Operand) -> Option<i64> {
        match operand {
            Operand::Slot(slot) => self.used.get(slot).copied(),
            Operand::Count(lookup) | Operand::Sum(lookup) => {
                let value = self.number(operand)?;
                let is_sum = matches!(operand, Operand::Sum(_));
                let window = self.window(lookup);
                let events = self.events(&self.places(lookup));
                self.found.push(Evidence::Total { is_sum, value, window, events });
                Some(value)
            }
            Operand::Arithmetic(operator, left, right) => {
                match (operator, self.used_in(left), self.used_in(right)) {
                    (ArithOp::Add, Some(left), Some(right)) => Some(left.saturating_add(right)),
                    (ArithOp::Sub, Some(left), Some(right)) => Some(left.saturating_sub(right)),
                    (ArithOp::Add | ArithOp::Sub, Some(used), None)
                    | (ArithOp::Add, None, Some(used)) => Some(used),
                    (ArithOp::Mul, Some(used), None) => {
                        Some(used.saturating_mul(self.number(right)?))
                    }
                    (ArithOp::Mul, None, Some(used)) => {
                        Some(used.saturating_mul(self.number(left)?))
                    }
                    _ => None,
                }
            }
            Operand::Literal(_) | Operand::Context(_) | Operand::Scope(..) => None,
        }
    }

    /// The indexes in `past` of the events that the lookup finds.
    fn places(&self, lookup: &'a Lookup) -> Vec<usize> {
        let key = self.context.key(lookup);
        let pattern = self.incremental.patterns.get(lookup.series);
        let oldest = self.context.event.timestamp().saturating_sub(self.window(lookup));
        let is_found = |event: &Event| {
            let mark = pattern.and_then(|pattern| pattern.mark(event));
            mark.is_some_and(|mark| mark.time >= oldest && Some(mark.key) == key)
        };
        (0..).zip(self.past).filter(|(_, event)| is_found(event)).map(|(place, _)| place).collect()
    }

    fn events(&self, places: &[usize]) -> Vec<Event> {
        places.iter().filter_map(|place| self.past.get(*place).copied().cloned()).collect()
    }

    fn window(&self, lookup: &Lookup) -> i64 {
        self.incremental.series.get(lookup.series).map_or(0, |series| series.window())
    }

    fn number(&self, operand: &'a Operand) -> Option<i64> {
        self.context.value(operand)?.as_int()
    }
}

/// The formula's first predicate as text, with the fields that have a fixed value.
fn written(formula: &Formula) -> Option<String> {
    let predicate = match formula {
        Formula::And(left, right) => return written(left).or_else(|| written(right)),
        Formula::Predicate(predicate) => predicate,
        _ => return None,
    };
    let field = |(path, demand): &(Vec<String>, Demand)| {
        let value = match demand {
            Demand::Equal(Operand::Literal(Value::String(text))) => format!("{text:?}"),
            Demand::Equal(Operand::Literal(Value::Entity { id, .. })) => id.clone(),
            Demand::Equal(Operand::Literal(Value::Int(number))) => number.to_string(),
            Demand::Equal(Operand::Literal(Value::Bool(flag))) => flag.to_string(),
            _ => "…".into(),
        };
        format!("{}: {value}", path.join("."))
    };
    let fields: Vec<_> = predicate.fields.iter().map(field).collect();
    Some(format!("{}::{}{{ {} }}", predicate.action, predicate.kind, fields.join(", ")))
}
