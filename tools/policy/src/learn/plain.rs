//! The plain actions that a run has raised. Each is permitted for the names that it had, with any
//! content.

use std::collections::{BTreeMap, BTreeSet};

use bulkhead_policy::action::{Action, FieldKind};
use bulkhead_policy::request::Request;

use super::others::together;
use super::{Permit, one_of, text_of};

/// By action, a condition for each set of names that was seen.
#[derive(Default)]
pub struct Needs(BTreeMap<Action, BTreeSet<String>>);

impl Needs {
    pub fn add(&mut self, request: &Request) {
        let fields = request.action.plain_fields().iter();
        let names = fields.filter(|(_, kind)| *kind != FieldKind::Content);
        let tests: Vec<_> = names
            .map(|(name, _)| match text_of(request, name) {
                Some(value) => format!("context.input has {name} && {}", one_of(name, [value])),
                None => format!("!(context.input has {name})"),
            })
            .collect();
        let condition = if tests.is_empty() { "true".into() } else { tests.join(" && ") };
        self.0.entry(request.action).or_default().insert(condition);
    }

    pub fn permits(&self) -> Vec<Permit> {
        let mut permits = Vec::new();
        for (action, conditions) in &self.0 {
            let description = format!("These {} requests can be made.", action.name());
            let conditions: Vec<_> = conditions.iter().cloned().collect();
            permits.extend(together(action.name(), &description, &[*action], &conditions));
        }
        permits
    }
}

#[cfg(test)]
mod tests {
    use bulkhead_policy::policy::Policy;
    use bulkhead_policy::vocabulary::Vocabulary;

    use super::*;
    use crate::request_text::Scene;

    #[test]
    fn a_learned_permit_covers_the_same_names_with_any_content_and_no_other_names() {
        let vocabulary = Vocabulary::new("/home/a", &[], &[]).unwrap();
        let scene =
            Scene { vocabulary: &vocabulary, workspace: "/home/a".as_ref(), is_real: false };
        let request = |field: &str| {
            let operation = scene.read(&["python:run".into(), field.into()]).unwrap();
            Request::check(&operation.turns[0][0], Action::PythonRun, &vocabulary).unwrap()
        };
        let mut needs = Needs::default();
        needs.add(&request("script=a.py"));
        needs.add(&request("code=hunter2"));
        let text = needs.permits()[0].written(&[]);
        assert!(text.contains("\"~/a.py\"") && !text.contains("hunter2"), "{text}");
        let (policy, _) = Policy::load("p.dw", &text, &vocabulary).unwrap();
        let permits = |field| policy.decide(&request(field), |_| unreachable!()).permits();
        assert!(permits("script=~/a.py") && permits("code=other"));
        assert!(!permits("script=b.py") && !permits("module=pip"));
    }
}
