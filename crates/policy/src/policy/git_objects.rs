//! Extends a label to git's objects, for the history rules that watch reads of it.
//!
//! `git show` gives a committed file without opening it. So once labelled content is committed, a read of that
//! repository's objects is recorded with the label. Only events get it: the conditions of permits and forbids still
//! see the path's own labels, so the extension permits nothing.

use std::collections::BTreeMap;

use bulkhead_proto::v1::decider_setup::Label;
use dogwood_language::Value;

use super::Policy;
use super::clause::Filter;
use super::diagnostic::Diagnostic;
use super::polarity::{self, Polarity};
use super::rule::Rule;
use crate::action::Action;
use crate::request::Request;
use crate::vocabulary::Vocabulary;

/// The folders in a git folder that hold the content of files.
const STORES: [&str; 2] = ["objects", "lfs"];
const READ_CONTENT: &str = "read_content";

type Labels = BTreeMap<String, Value>;

pub struct Extension {
    label: String,
    /// The path is in canonical form.
    pub(super) git_folder: String,
    reason: String,
    /// The config already gives them the label `git`, by which a rule can leave them out.
    has_git_label: bool,
    /// The numbers of the rules that watch it.
    rules: Vec<usize>,
}

impl Policy {
    pub fn with_git_objects(mut self, labels: &[Label], vocabulary: &Vocabulary) -> Self {
        for label in labels {
            for objects in &label.git_objects {
                let pack = format!("{}/objects/pack", objects.git_folder);
                let Value::Object(own_labels) = vocabulary.labels_of(&pack) else { continue };
                let rules =
                    self.rules.iter().filter(|it| self.watches(it, &label.name, &own_labels));
                let rules: Vec<_> = rules.map(|rule| rule.number).collect();
                if !rules.is_empty() {
                    self.extensions.push(Extension {
                        label: label.name.clone(),
                        git_folder: vocabulary.home.canonical(&objects.git_folder),
                        reason: objects.reason.clone(),
                        has_git_label: own_labels.get("git") == Some(&Value::Bool(true)),
                        rules,
                    });
                }
            }
        }
        self
    }

    pub fn label_git_objects(&self, request: &mut Request) {
        if self.extensions.is_empty() || !request.field("operation").is_some_and(is_read_content) {
            return;
        }
        let Some(Value::String(path)) = request.field("path") else { return };
        let covering = self.extensions.iter().filter(|extension| extension.covers(path));
        request.history_labels = covering.map(|extension| extension.label.clone()).collect();
    }

    /// What the operator is told of each label that extends to git's objects for this rule.
    pub fn git_notices(&self, rule: &Rule) -> Vec<Diagnostic> {
        let notice = |Extension { label, git_folder, reason, has_git_label, .. }: &Extension| {
            let text = format!(
                "for {}, reading git's objects in {git_folder} counts as reading a file labelled {label}, because \
                 {reason}. Most git commands read them",
                rule.name()
            );
            let label =
                if *has_git_label { "" } else { ", and `git = [\"**/.git\"]` to `[labels]`" };
            let fix = format!(
                "to narrow this, keep those files out of the repository and prune its objects; or, to let git read \
                 them unseen, add `input.labels.git: false` to the event{label}"
            );
            Diagnostic::new(text, Some(rule.span.start), fix)
        };
        self.extensions.iter().filter(|it| it.rules.contains(&rule.number)).map(notice).collect()
    }

    pub fn all_git_notices(&self) -> Vec<Diagnostic> {
        self.rules.iter().flat_map(|rule| self.git_notices(rule)).collect()
    }

    /// Whether a read with this label, of a path that also has `own_labels`, can make the rule refuse more.
    fn watches(&self, rule: &Rule, label: &str, own_labels: &Labels) -> bool {
        let polarities = polarity::of_clauses(&rule.condition);
        rule.conjuncts.iter().flat_map(|conjunct| &conjunct.clauses).any(|(field, index)| {
            let tightens = |filter: &&Filter| match polarities.get(field) {
                _ if filter.is_totalled => true,
                Some(Polarity::Positive) => filter.is_negated == rule.permits,
                Some(Polarity::Negative) => filter.is_negated != rule.permits,
                Some(Polarity::Mixed) | None => true,
            };
            let filters = self.clauses.get(*index).into_iter().flat_map(|it| it.predicates());
            filters.filter(tightens).any(|filter| matches_objects(filter, label, own_labels))
        })
    }
}

impl Extension {
    fn covers(&self, path: &str) -> bool {
        let inside = path.strip_prefix(&self.git_folder).and_then(|rest| rest.strip_prefix('/'));
        // A store that lies outside its git folder has the packs and the loose objects at its top.
        let holds_content = |top: &str| {
            let is_loose = top.len() == 2 && top.bytes().all(|byte| byte.is_ascii_hexdigit());
            STORES.contains(&top) || is_loose || top == "pack" || top.starts_with("pack-")
        };
        inside.and_then(|rest| rest.split('/').next()).is_some_and(holds_content)
    }
}

/// Whether the predicate asks for this label, and would match a read of git's objects if they had it.
fn matches_objects(filter: &Filter, label: &str, own_labels: &Labels) -> bool {
    let mut asks_for_it = false;
    let fits = filter.literals.iter().all(|(path, value)| {
        match path.iter().map(String::as_str).collect::<Vec<_>>().as_slice() {
            ["input", "labels", name] if *name == label => {
                asks_for_it = *value == Value::Bool(true) && own_labels.get(label) != Some(value);
                asks_for_it
            }
            ["input", "labels", name] => own_labels.get(*name) == Some(value),
            ["input", "operation"] => is_read_content(value),
            ["input", "path"] => false,
            _ => true,
        }
    });
    filter.action == Some(Action::FsRead) && fits && asks_for_it
}

fn is_read_content(operation: &Value) -> bool {
    matches!(operation, Value::Entity { id, .. } if id == READ_CONTENT)
}
