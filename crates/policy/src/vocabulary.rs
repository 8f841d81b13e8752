//! What the config adds to how a request is described: the home folder, labels, fields, scores and
//! MCP servers.

use std::collections::BTreeMap;
use std::sync::{PoisonError, RwLock, RwLockReadGuard};

use bulkhead_proto::v1::decider_setup::{Label, Score};
use bulkhead_proto::v1::http_input::Field;
use dogwood_language::Value;

use crate::action::{Action, NAMESPACE};
use crate::home::Home;
use crate::labels::Labels;

pub struct Vocabulary {
    pub home: Home,
    /// A grant of a further folder adds patterns while the box runs.
    labels: RwLock<Labels>,
    fields: Vec<String>,
    scores: Vec<Score>,
    /// Each MCP server, with its namespace.
    servers: BTreeMap<String, String>,
}

#[derive(Debug, thiserror::Error)]
pub enum VocabularyError {
    #[error("a label is not valid: {0}")]
    Label(#[from] globset::Error),
    #[error(
        "the MCP server {server:?} would have the namespace {namespace} in the policy, which is \
         taken\n  fix: rename the server"
    )]
    NamespaceTaken { server: String, namespace: String },
}

impl Vocabulary {
    pub fn new(home: &str, labels: &[Label], fields: &[String]) -> Result<Self, VocabularyError> {
        Ok(Self {
            home: Home::new(home),
            labels: Labels::compile(labels)?.into(),
            fields: fields.into(),
            scores: Vec::new(),
            servers: BTreeMap::new(),
        })
    }

    /// The labels must have the names that they had.
    pub fn replace_labels(&self, labels: &[Label]) -> Result<(), VocabularyError> {
        *self.labels.write().unwrap_or_else(PoisonError::into_inner) = Labels::compile(labels)?;
        Ok(())
    }

    pub fn with_servers(mut self, servers: &[String]) -> Result<Self, VocabularyError> {
        for server in servers {
            let namespace = bulkhead_policy_schema::namespace(server);
            if namespace == NAMESPACE || self.has_namespace(&namespace) {
                return Err(VocabularyError::NamespaceTaken { server: server.clone(), namespace });
            }
            self.servers.insert(server.clone(), namespace);
        }
        Ok(self)
    }

    pub fn with_scores(self, scores: &[Score]) -> Self {
        Self { scores: scores.into(), ..self }
    }

    pub fn scores(&self) -> &[Score] {
        &self.scores
    }

    /// The scores that a model may be asked for about this action.
    pub fn scores_of(&self, action: Action) -> impl Iterator<Item = &Score> {
        self.scores
            .iter()
            .filter(move |score| score.actions.iter().any(|name| name == action.name()))
    }

    pub fn namespace(&self, server: &str) -> Option<&str> {
        self.servers.get(server).map(String::as_str)
    }

    pub fn servers(&self) -> impl Iterator<Item = &str> {
        self.servers.keys().map(String::as_str)
    }

    pub fn namespaces(&self) -> impl Iterator<Item = &str> {
        self.servers.values().map(String::as_str)
    }

    pub fn has_namespace(&self, namespace: &str) -> bool {
        self.namespaces().any(|known| known == namespace)
    }

    pub fn action_schema(&self) -> String {
        let scores: Vec<_> = self.scores.iter().map(|score| score.name.clone()).collect();
        bulkhead_policy_schema::actions(self.labels().names(), &self.fields, &scores)
    }

    /// `input.fields`, unless one is unknown or repeated.
    pub fn fields_of(&self, fields: &[Field]) -> Option<Value> {
        let known = fields.iter().filter(|field| self.fields.contains(&field.name));
        let values: BTreeMap<_, _> =
            known.map(|field| (field.name.clone(), Value::Int(field.value))).collect();
        (values.len() == fields.len()).then_some(Value::Object(values))
    }

    /// `input.labels` for an absolute path.
    pub fn labels_of(&self, path: &str) -> Value {
        Value::Object(self.labels().of(path))
    }

    /// The value that a label has for an absolute path and for all that could lie below it, if they surely share one.
    pub fn label_below(&self, name: &str, folder: &str) -> Option<bool> {
        self.labels().below(name, folder)
    }

    fn labels(&self) -> RwLockReadGuard<'_, Labels> {
        self.labels.read().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_covers_what_its_patterns_match_and_all_below() {
        let patterns =
            ["/w/**/.env*", "/w/customers/**", "/w/*.key", "/w/vault"].map(String::from).into();
        let vocabulary = Vocabulary::new(
            "/h",
            &[Label { name: "a".into(), patterns, git_objects: Vec::new() }],
            &[],
        )
        .unwrap();
        let labelled = |path| {
            vocabulary.labels_of(path) == Value::Object([("a".into(), Value::Bool(true))].into())
        };
        for path in [
            "/w/.env",
            "/w/x/y/.env.local",
            "/w/customers",
            "/w/customers/é/\n",
            "/w/a.key",
            "/w/vault/b",
        ] {
            assert!(labelled(path), "{path}");
        }
        for path in ["/w", "/w/env", "/w/customers2/a", "/w/x/a.key", "/w/x/vault", "/v/.env"] {
            assert!(!labelled(path), "{path}");
        }
    }

    #[test]
    fn a_label_that_is_known_below_a_folder_has_that_value_on_every_path_there() {
        let mut random = fastrand::Rng::with_seed(23);
        let parts =
            ["a", "b", "ab", "*", "**", "a*", "?", "{a,b}", "{a/b,b}", "{a,b/a}b", "a[!x]b"];
        let mut known = [0; 2];
        for _ in 0..1000 {
            let mut join = |parts: &[&str], most: usize| -> String {
                let count = random.usize(1..=most);
                (0..count).map(|_| format!("/{}", parts[random.usize(..parts.len())])).collect()
            };
            let patterns = vec![join(&parts, 4)];
            let label = Label { name: "a".into(), patterns, git_objects: Vec::new() };
            let vocabulary = Vocabulary::new("/h", std::slice::from_ref(&label), &[]).unwrap();
            let folder = join(&["a", "b", "ab"], 3);
            let Some(value) = vocabulary.label_below("a", &folder) else { continue };
            known[usize::from(value)] += 1;
            for _ in 0..20 {
                let path = format!("{folder}{}", join(&["a", "b", "ab"], 3));
                let expected = Value::Object([("a".into(), Value::Bool(value))].into());
                assert_eq!(vocabulary.labels_of(&path), expected, "{label:?} {path}");
            }
        }
        assert!(known.iter().all(|count| *count > 100), "{known:?}");
    }
}
