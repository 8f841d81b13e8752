//! Which rules matched a request, and what history showed them.

use bulkhead_policy::action::{Action, FieldKind};
use bulkhead_policy::decision::{Decision, Mode};
use bulkhead_policy::policy::{EvalError, Rule, STICKY_WINDOW};
use bulkhead_policy::request::Request;
use bulkhead_policy::subject::clip;
use dogwood_language::{Event, Value};

use crate::evidence::{self, Evidence};
use crate::simulator::Simulated;
use crate::words::FILE_VERBS;
use crate::{counted, moment, span};

const EVENTS_SHOWN: usize = 3;
const PERMITS_SHOWN: usize = 5;
const CONDITION_CHARACTERS: usize = 140;

/// Writes events, which are dated only if they really happened.
#[derive(Clone, Copy)]
struct EventFormatter {
    now: i64,
    has_dates: bool,
}

pub fn reasons(simulated: &mut Simulated<'_, '_>, has_dates: bool) -> Vec<String> {
    let mut lines = Vec::new();
    if let Decision::Enforced { gate, reason } = simulated.decision {
        lines.extend([
            String::new(),
            format!(
                "'{}' {reason}. This is the hard deny {gate}, which no rule lifts.",
                simulated.subject.resource
            ),
        ]);
    }
    for request in simulated.evaluation.into_iter().flat_map(|evaluation| evaluation.requests()) {
        lines.extend(of_request(simulated, request, has_dates));
    }
    lines
}

/// Their ids.
pub fn matching_permits(simulated: &mut Simulated<'_, '_>) -> Vec<String> {
    let Simulated { policy, transaction, evaluation, .. } = simulated;
    let mut ids = Vec::new();
    for request in evaluation.iter().flat_map(|evaluation| evaluation.requests()) {
        let examined =
            policy.examine(request, |index| transaction.holds(request, index)).into_iter();
        let permits = examined.filter(|(rule, unmet)| rule.permits && matches!(unmet, Ok(None)));
        ids.extend(permits.map(|(rule, _)| rule.label.id.clone()));
    }
    ids
}

fn of_request(
    simulated: &mut Simulated<'_, '_>,
    request: &Request,
    has_dates: bool,
) -> Vec<String> {
    let Simulated { policy, transaction, past, decision, .. } = simulated;
    let examined = policy.examine(request, |index| transaction.holds(request, index));
    let mut lines = Vec::new();
    let mut permits_shown = 0;
    for (rule, unmet) in examined {
        let reached =
            unmet.as_ref().ok().copied().flatten().map_or(rule.conjuncts.len(), |index| index + 1);
        let clauses: Vec<_> =
            rule.conjuncts.iter().take(reached).flat_map(|conjunct| &conjunct.clauses).collect();
        let state = match &unmet {
            Ok(None) => "matches".into(),
            Err(error @ EvalError::Unscored(_)) => format!("counts as matched. {error}"),
            Err(error) => format!("fails to evaluate: {error}"),
            Ok(Some(_)) if !clauses.is_empty() => "does not match".into(),
            Ok(Some(index))
                if rule.permits
                    && **decision == Decision::NoMatch
                    && permits_shown < PERMITS_SHOWN =>
            {
                permits_shown += 1;
                format!(
                    "does not match{}",
                    condition(&rule, *index, policy.source().text).unwrap_or_default()
                )
            }
            Ok(Some(_)) => continue,
        };
        let effect = match rule.label.mode {
            _ if rule.permits => "permit",
            Mode::Enforce => "forbid",
            Mode::Shadow => "@shadow forbid",
            Mode::Ask(_) => "@ask forbid",
            Mode::Mask => "@mask forbid",
            Mode::Review => "@review forbid",
        };
        let place = policy
            .source()
            .line_of(rule.span.start)
            .map_or("added for the run".into(), |(file, line)| format!("{file}:{line}"));
        lines.extend([String::new(), format!("{effect} {} ({place}) {state}", rule.label.id)]);
        lines.extend(rule.label.description.iter().map(|text| format!("  {text}")));
        for (_, index) in clauses {
            let (evidence, now) = evidence::of_clause(transaction, policy, *index, request, past);
            let formatter = EventFormatter { now, has_dates };
            lines.extend(
                evidence
                    .iter()
                    .flat_map(|it| formatter.evidence(it))
                    .map(|line| format!("  {line}")),
            );
        }
        let notices = policy.git_notices(&rule);
        lines.extend(
            notices.iter().map(|notice| format!("  note: {}; {}", notice.text, notice.fix)),
        );
    }
    lines
}

/// The part of the rule that is not met, as it is written.
fn condition(rule: &Rule, index: usize, source: &str) -> Option<String> {
    let place = rule.conjuncts.get(index)?.expression.source_loc()?;
    if !rule.span.contains(&place.start()) {
        return None;
    }
    let written = source.get(place.start()..place.end())?;
    let written = written.split_whitespace().collect::<Vec<_>>().join(" ");
    let is_long = written.chars().count() > CONDITION_CHARACTERS;
    Some(format!(
        " at `{}{}`",
        written.chars().take(CONDITION_CHARACTERS).collect::<String>(),
        if is_long { "…" } else { "" }
    ))
}

impl EventFormatter {
    fn evidence(self, evidence: &Evidence) -> Vec<String> {
        let (heading, events) = match evidence {
            Evidence::Found { event, window: STICKY_WINDOW } => (
                "it found this, which counts until the rule is reset:".into(),
                std::slice::from_ref(&**event),
            ),
            Evidence::Missing { wanted, window: STICKY_WINDOW } => {
                (format!("since its last reset there was no {wanted}"), [].as_slice())
            }
            Evidence::Found { event, window } => {
                let left = span(event.timestamp().saturating_add(*window).saturating_sub(self.now));
                (
                    format!("it found this, which stays in its window for another {left}:"),
                    std::slice::from_ref(&**event),
                )
            }
            Evidence::Missing { wanted, window } => {
                (format!("the last {} had no {wanted}", span(*window)), [].as_slice())
            }
            Evidence::Broken(events) => ("but since then:".into(), events.as_slice()),
            Evidence::Total { is_sum, value, window, events } => {
                let total = if *is_sum {
                    format!("the sum over {} is {value}", counted(events.len(), "event"))
                } else {
                    format!("the count is {value}")
                };
                let next = events.first().map(|oldest| {
                    format!(
                        "; the oldest leaves the window in {}",
                        span(oldest.timestamp().saturating_add(*window).saturating_sub(self.now))
                    )
                });
                (
                    format!("in the last {}, {total}{}", span(*window), next.unwrap_or_default()),
                    events.as_slice(),
                )
            }
            Evidence::Budget { used, limit, asked } => {
                let asked = if *asked == 0 {
                    String::new()
                } else {
                    format!("; this request asks for {asked}")
                };
                (
                    format!(
                        "budget: {used} of {limit} used, {} left{asked}",
                        limit.saturating_sub(*used).max(0)
                    ),
                    [].as_slice(),
                )
            }
            Evidence::Sees(events) => (
                format!("its window has {} that it names", counted(events.len(), "event")),
                events.as_slice(),
            ),
        };
        let hidden = events.len().saturating_sub(EVENTS_SHOWN);
        let earlier = (hidden > 0).then(|| format!("  {hidden} earlier, and then"));
        [heading]
            .into_iter()
            .chain(earlier)
            .chain(events.iter().skip(hidden).map(|event| self.event(event)))
            .collect()
    }

    fn event(self, event: &Event) -> String {
        let field =
            |group: &str, name: &str| match event.field_path(&[group.into(), name.into()])? {
                Value::String(text) | Value::Entity { id: text, .. } => Some(text.clone()),
                Value::Int(number) => Some(number.to_string()),
                _ => None,
            };
        let input = |name| field("input", name);
        let verb = input("operation").and_then(|name| {
            let is_it = |(_, operation): &&(&str, _)| {
                bulkhead_policy::request::file_operation(*operation)
                    .is_some_and(|(_, own)| own == name)
            };
            FILE_VERBS.iter().find(is_it).map(|(verb, _)| verb.to_string())
        });
        let server = input("host")
            .zip(input("port"))
            .map(|(host, port)| format!("{host}:{port}{}", input("path").unwrap_or_default()));
        let plain = Action::of_event(event.namespace(), event.action()).and_then(Action::plain);
        let parts = match (plain, verb, server, input("command")) {
            (Some(plain), ..) => {
                let names = plain.fields().iter().filter(|(_, kind)| *kind != FieldKind::Content);
                let values = names.map(|(name, _)| input(name));
                std::iter::once(Some(event.action().into())).chain(values).collect()
            }
            (_, Some(verb), ..) => vec![Some(verb), input("path")],
            (_, _, Some(server), _) => {
                vec![input("method").or(Some("connect".into())), Some(server)]
            }
            (.., Some(command)) => vec![Some("run".into()), Some(command)],
            _ => vec![Some(event.action().into()), input("server"), input("tool")],
        };
        let words = clip(&parts.into_iter().flatten().collect::<Vec<_>>().join(" "));
        let status = field("output", "status")
            .map(|status| format!(", status {status}"))
            .unwrap_or_default();
        let caller = input("caller").map(|caller| format!(", by {caller}")).unwrap_or_default();
        let date =
            if self.has_dates { format!("{}, ", moment(event.timestamp())) } else { String::new() };
        format!(
            "  {date}{} before: {words} ({}{status}{caller})",
            span(self.now.saturating_sub(event.timestamp())),
            event.kind()
        )
    }
}
