//! One server's definitions as they were last seen, in this run or an earlier one.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;

use bulkhead_policy_schema::{Definitions, DefinitionsError, read_definitions, write_definitions};
use serde_json::Value as Json;

use super::{MAX_BYTES, MAX_TOOLS, bytes};

/// A report names at most this many parts of a definition.
const MAX_PARTS: usize = 8;

pub struct Archive {
    definitions: Definitions,
    /// False if the file is one that could not be read, which is left as it is.
    is_writable: bool,
    is_saved: bool,
    hasher: RandomState,
}

pub struct Change {
    pub tool: String,
    /// The parts that changed, such as `description, inputSchema`.
    pub parts: String,
    /// This is the same when the tool changes in the same way again.
    pub digest: u64,
}

impl Archive {
    pub fn open(folder: &Path, server: &str, warnings: &mut Vec<String>) -> Self {
        let stored = read_definitions(folder, server);
        warnings.extend(stored.as_ref().err().map(|cause| {
            format!("{cause}; changes between runs go unreported until you restore or remove it")
        }));
        Self {
            is_writable: stored.is_ok(),
            is_saved: matches!(stored, Ok(Some(_))),
            definitions: stored.ok().flatten().unwrap_or_default(),
            hasher: RandomState::new(),
        }
    }

    pub fn has(&self, tool: &str) -> bool {
        self.definitions.contains_key(tool)
    }

    /// A tool that is new is no change: an earlier run may not have read every page of the list.
    pub fn note(&mut self, tool: &str, definition: &str) -> Option<Change> {
        let change = match self.definitions.get(tool) {
            Some(old) if old == definition => return None,
            Some(old) => {
                let [old, new] = [old.as_str(), definition].map(value);
                if old == new {
                    return None;
                }
                let digest = self.hasher.hash_one((tool, &old, &new));
                Some(Change { tool: tool.into(), parts: changed_parts(&old, &new), digest })
            }
            None => None,
        };
        self.definitions.insert(tool.into(), definition.into());
        self.is_saved = false;
        change
    }

    /// Tools that this run has not `listed` are forgotten if the file would outgrow a run's limits.
    pub fn save(
        &mut self,
        folder: &Path,
        server: &str,
        listed: &Definitions,
    ) -> Result<(), DefinitionsError> {
        if self.is_writable && !self.is_saved {
            if self.definitions.len() > MAX_TOOLS || bytes(&self.definitions) > MAX_BYTES {
                self.definitions.retain(|tool, _| listed.contains_key(tool));
            }
            write_definitions(folder, server, &self.definitions)?;
            self.is_saved = true;
        }
        Ok(())
    }
}

/// A definition that cannot be parsed, such as one that nests too deeply, is compared as text.
fn value(definition: &str) -> Json {
    serde_json::from_str(definition).unwrap_or_else(|_| definition.into())
}

fn changed_parts(old: &Json, new: &Json) -> String {
    let (Some(old), Some(new)) = (old.as_object(), new.as_object()) else {
        return "definition".into();
    };
    let keys: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    let changed = keys.into_iter().filter(|&key| old.get(key) != new.get(key));
    let mut parts: Vec<_> = changed.map(|key| super::shown(key)).collect();
    if parts.len() > MAX_PARTS {
        parts.truncate(MAX_PARTS);
        parts.push("...".into());
    }
    parts.join(", ")
}
