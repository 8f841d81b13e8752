//! Proves that a folder can be decided ahead: every operation in it is permitted to every caller, no forbid of any
//! kind can match one, and history keeps none.

use std::path::Path;

use bulkhead_policy_schema::Origin;
use dogwood_language::Value;

use super::partial_eval::{Facts, Input};
use super::{Filter, Policy, Rule};
use crate::action::Action;
use crate::vocabulary::Vocabulary;

/// Why the files in a folder must be decided one by one.
#[derive(Debug, thiserror::Error)]
pub enum NotUniform {
    #[error("a shadow run logs every file")]
    ShadowRun,
    #[error("{0} may apply in it")]
    Forbid(String),
    #[error("{0} keeps a history of files that may lie in it")]
    History(String),
    #[error("no rule permits every {0} in it")]
    NoPermit(&'static str),
    #[error("it has git's objects with labelled content")]
    GitObjects,
}

impl Policy {
    /// `folder` is absolute. The proof uses no grant, so none that expires or is revoked can end it.
    pub fn prove_uniform(&self, folder: &str, vocabulary: &Vocabulary) -> Result<(), NotUniform> {
        if self.is_shadow_run {
            return Err(NotUniform::ShadowRun);
        }
        let canonical = vocabulary.home.canonical(folder);
        let overlaps = |other: &str| {
            Path::new(other).starts_with(&canonical) || Path::new(&canonical).starts_with(other)
        };
        if self.extensions.iter().any(|extension| overlaps(&extension.git_folder)) {
            return Err(NotUniform::GitObjects);
        }
        let label = |name: &str| vocabulary.label_below(name, folder);
        let lasts = |rule: &Rule| !matches!(rule.origin, Origin::Grants | Origin::Run);
        for beginning in vocabulary.home.beginnings_below(&canonical) {
            // Without its last `/`, this covers the folder itself too.
            let beginning = beginning.trim_end_matches('/');
            for action in Action::FILES {
                let facts = Facts { input: Input::PathBegins(beginning), ..Facts::of(action) };
                let value = |rule: &Rule| facts.decide_with_labels(&rule.condition, &label);
                let mut rules = self.rules.iter().filter(|rule| rule.actions.contains(&action));
                if let Some(rule) = rules.clone().find(|it| !it.permits && value(it) != Some(false))
                {
                    return Err(NotUniform::Forbid(rule.name()));
                }
                if !rules.any(|rule| rule.permits && lasts(rule) && value(rule) == Some(true)) {
                    return Err(NotUniform::NoPermit(action.name()));
                }
            }
            let watches = |rule: &Rule| {
                rule.clauses().filter_map(|index| self.clauses.get(index)).any(|clause| {
                    clause.needs_every_event()
                        || clause.predicates().iter().any(|it| may_see(it, beginning, &label))
                })
            };
            if let Some(rule) = self.rules.iter().find(|rule| watches(rule)) {
                return Err(NotUniform::History(rule.name()));
            }
        }
        Ok(())
    }
}

/// Whether a predicate could match an event on a file whose path has this beginning.
fn may_see(filter: &Filter, beginning: &str, label: &impl Fn(&str) -> Option<bool>) -> bool {
    let may_fit = |(field, value): &(Vec<String>, Value)| match (
        field.iter().map(String::as_str).collect::<Vec<_>>().as_slice(),
        value,
    ) {
        (["input", "labels", name], Value::Bool(wanted)) => label(name) != Some(!wanted),
        (["input", "path"], Value::String(path)) => path.starts_with(beginning),
        _ => true,
    };
    filter.action.is_some_and(Action::is_file) && filter.literals.iter().all(may_fit)
}
