//! `bulkhead policy budgets` shows how much of each count and sum has been used.

use std::collections::BTreeMap;

use bulkhead_cli_args::{Budgets, Describe};
use bulkhead_policy::action::Action;
use bulkhead_policy::policy::Rule;
use bulkhead_policy::request::{self, Exemption, Request};
use bulkhead_proto::text::printable_json;
use bulkhead_proto::v1::Ask;
use serde_json::json;

use super::evidence::Evidence;
use super::recording::up_to_now;
use super::{Draft, Outcome, say, span};

pub fn run(Budgets { subject, json }: &Budgets, describe: Describe) -> Outcome {
    let draft = Draft::open(subject, describe, true)?;
    let vocabulary = draft.vocabulary()?;
    let policy = draft.load(&draft.added, &vocabulary)?;
    let checked = |ask: &Ask| {
        Request::check(ask, request::describe(ask, &vocabulary.home, |_| true)?.action, &vocabulary)
            .ok()
    };
    let is_totalled = |rule: &&std::sync::Arc<Rule>| {
        rule.clauses()
            .filter_map(|index| policy.clauses().get(index))
            .any(|clause| clause.predicates().iter().any(|it| it.is_totalled))
    };
    let budgeted: Vec<_> = policy.rules().iter().filter(is_totalled).collect();
    if budgeted.is_empty() {
        return Ok(true);
    }
    // A budget may be for each path or host, so it is shown for the latest request that its rule is about.
    let mut latest = BTreeMap::new();
    let simulator = up_to_now(&draft, |journaled| {
        let Some(request) = checked(&journaled.ask) else { return };
        for rule in budgeted
            .iter()
            .filter(|rule| policy.could_match(&request, |it| it.number == rule.number))
        {
            latest.insert(&rule.label.id, request.clone());
        }
    })?;
    for rule in simulator
        .policy
        .rules()
        .iter()
        .filter(|rule| budgeted.iter().any(|it| it.label.id == rule.label.id))
    {
        let request = latest.remove(&rule.label.id).unwrap_or_else(|| blank(rule));
        let mut window = 0;
        for evidence in rule.clauses().flat_map(|index| simulator.evidence(&request, index)) {
            match evidence {
                Evidence::Total { window: own, .. } => window = own,
                Evidence::Budget { used, limit, .. } if *json => {
                    let id = &rule.label.id;
                    let description = &rule.label.description;
                    let budget = json!({ "rule": id, "description": description, "used": used, "limit": limit, "window": span(window) });
                    say(printable_json(&budget.to_string()));
                }
                Evidence::Budget { used, limit, .. } => say(format!(
                    "{}: {used} of {limit} used in the last {}",
                    rule.label.id,
                    span(window)
                )),
                _ => {}
            }
        }
    }
    Ok(true)
}

/// An empty request, for a rule that no recorded request could match.
fn blank(rule: &Rule) -> Request {
    let action = rule.actions.first().copied().unwrap_or(Action::FsOther);
    let tool = if action == Action::Tool { rule.named_tools.first().cloned() } else { None };
    Request {
        id: String::new(),
        action,
        tool,
        input: Vec::new(),
        exemption: Exemption::None,
        unscored: Vec::new(),
        estimate: None,
        history_labels: Vec::new(),
        file: Default::default(),
    }
}
