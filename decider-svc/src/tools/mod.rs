//! The tools that MCP servers have listed in this run.

mod archive;

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::Arc;

use bulkhead_bus::proto::{Ask, Catalog, CatalogTaken, McpInput, catalog};
use bulkhead_policy::action::Tool;
use bulkhead_policy::policy::{Policy, ToolTypecheck};
use bulkhead_policy::record::Record;
use bulkhead_policy::subject::shown;
use bulkhead_policy::tool_call::{CallError, ToolCall, request};
use bulkhead_policy::vocabulary::Vocabulary;
use bulkhead_policy_schema::Definitions;

use crate::audit::Log;
use crate::restart_state::RestartState;
use archive::Archive;

/// The limit for one run, over all servers.
pub const MAX_TOOLS: usize = 16_384;
pub const MAX_BYTES: usize = 32 << 20;
/// A server whose definitions never settle must not fill the log.
const MAX_REPORTS: usize = 4 * MAX_TOOLS;

#[derive(Debug, thiserror::Error)]
pub enum CatalogError {
    #[error("a catalog names no server of the box")]
    UnknownServer,
    #[error("a run takes at most {MAX_TOOLS} tools, of {} MiB together", MAX_BYTES >> 20)]
    TooLarge,
    #[error("a catalog cannot be kept: {0}")]
    NotKept(std::io::Error),
}

pub struct Tools {
    folder: PathBuf,
    /// The servers by namespace.
    servers: BTreeMap<String, Server>,
    /// The result of checking the policy in force against the listed tools.
    typecheck: ToolTypecheck,
    hasher: RandomState,
    /// The digests of what has been reported in this run.
    reported: HashSet<u64>,
    /// Stores each definition that is new in this run.
    pub restart_state: Option<Arc<RestartState>>,
}

struct Server {
    /// The tools that it has listed in this run.
    listed: Definitions,
    archive: Archive,
}

impl Tools {
    pub fn new(history_folder: PathBuf) -> Self {
        Self {
            folder: history_folder,
            servers: BTreeMap::new(),
            typecheck: ToolTypecheck::default(),
            hasher: RandomState::new(),
            reported: HashSet::new(),
            restart_state: None,
        }
    }

    /// Takes one page of a server's list of tools. After a refusal, nothing has changed.
    pub fn take(
        &mut self,
        Catalog { server: name, tools }: Catalog,
        policy: &Policy,
        vocabulary: &Vocabulary,
        log: &Log,
    ) -> Result<CatalogTaken, CatalogError> {
        let namespace = vocabulary.namespace(&name).ok_or(CatalogError::UnknownServer)?;
        let page: Definitions =
            tools.into_iter().map(|tool| (tool.name, tool.definition)).collect();
        self.check_room(namespace, &page).inspect_err(|refusal| {
            log.push(vec![Record::control("schema_installed", &name, Some(&refusal.to_string()))]);
        })?;
        self.remember(&name, namespace, &page)?;
        let tool = |name: &str| Tool::new(namespace, name);
        let is_hidden = |listed: &&String| policy.always_refuses(&name, &tool(listed));
        let hidden = page.keys().filter(is_hidden).cloned().collect();

        let mut notes = Vec::new();
        let server = self.servers.entry(namespace.into()).or_insert_with(|| Server {
            listed: Definitions::new(),
            archive: Archive::open(&self.folder, &name, &mut notes),
        });
        let mut changes = Vec::new();
        let mut has_changed = false;
        let mut concerns_rules = false;
        for (listed, definition) in page {
            if server.listed.get(&listed) != Some(&definition) {
                changes.extend(server.archive.note(&listed, &definition));
                concerns_rules |= policy.names_tool(&tool(&listed));
                has_changed = true;
                server.listed.insert(listed, definition);
            }
        }
        let mut records = Vec::new();
        if has_changed {
            let detail = format!("{} tools", server.listed.len());
            records.push(Record::detailed("schema_installed", &name, &detail));
            let near_misses =
                policy.near_misses(namespace, &server.listed, |name| server.archive.has(name));
            notes.extend(policy.source().warnings(&near_misses));
        }
        let mut warnings = Vec::new();
        for change in changes {
            if self.reported.len() >= MAX_REPORTS {
                notes.push(format!("the MCP server {name} changes its tools too often to report"));
                break;
            } else if self.reported.insert(change.digest) {
                let tool = shown(&change.tool);
                let parts = change.parts;
                warnings.push(format!(
                    "the MCP server {name} has changed its tool \"{tool}\": {parts}"
                ));
                records.push(Record::detailed(
                    "tool_changed",
                    &format!("{name}/{}", change.tool),
                    &parts,
                ));
            }
        }
        log.push(records);
        if let Err(error) = server.archive.save(&self.folder, &name, &server.listed) {
            notes.push(error.to_string());
        }
        if concerns_rules || policy.tests_any_tool() {
            self.typecheck = self.typecheck(policy, vocabulary);
            notes.extend(policy.source().warnings(&self.typecheck.warnings));
        }
        warnings.extend(notes.into_iter().filter(|note| self.is_first(note)));
        Ok(CatalogTaken { hidden, warnings })
    }

    /// Checks the policy against the definitions of the tools that it names.
    pub fn typecheck(&self, policy: &Policy, vocabulary: &Vocabulary) -> ToolTypecheck {
        policy.typecheck(|namespace| Some(&self.servers.get(namespace)?.listed), vocabulary)
    }

    /// Adopts the result for a policy that has just come into force, and returns all of its
    /// warnings.
    pub fn install(&mut self, typecheck: ToolTypecheck, policy: &Policy) -> Vec<String> {
        let warnings = policy.source().warnings(&typecheck.warnings);
        self.reported.extend(warnings.iter().map(|warning| self.hasher.hash_one(warning)));
        self.typecheck = typecheck;
        warnings
    }

    /// Prepares the request for the tool's own action. `None` if no rule concerns the tool.
    pub fn prepare_call(
        &self,
        ask: &Ask,
        call: &McpInput,
        tool: Tool,
        policy: &Policy,
    ) -> Option<ToolCall> {
        let definition = self.definition(&tool);
        let mismatch = self.typecheck.unscoped.iter().find(|(rule, _)| policy.judges(rule, &tool));
        let request = if definition.is_none() && policy.names_server(&tool.namespace) {
            Err(CallError::Unlisted)
        } else if let Some((_, cause)) = mismatch {
            Err(CallError::PolicyMismatch(cause.clone()))
        } else if policy.names_tool(&tool) {
            match self.typecheck.views.get(&tool) {
                Some(Ok(view)) => request(ask, call, &tool, view),
                Some(Err(cause)) => Err(CallError::PolicyMismatch(cause.clone())),
                None => Err(CallError::Unchecked),
            }
        } else {
            return ToolCall::lenient(ask, call, tool, definition, policy);
        };
        Some(ToolCall { tool, request })
    }

    fn definition(&self, tool: &Tool) -> Option<&str> {
        Some(self.servers.get(&tool.namespace)?.listed.get(&tool.name)?)
    }

    fn remember(
        &self,
        server: &str,
        namespace: &str,
        page: &Definitions,
    ) -> Result<(), CatalogError> {
        let known = self.servers.get(namespace).map(|server| &server.listed);
        let changed = page.iter().filter(|(name, definition)| {
            known.and_then(|known| known.get(*name)) != Some(definition)
        });
        let tools: Vec<_> = changed
            .map(|(name, definition)| catalog::Tool {
                name: name.clone(),
                definition: definition.clone(),
            })
            .collect();
        if tools.is_empty() {
            return Ok(());
        }
        let Some(restart_state) = &self.restart_state else {
            return Ok(());
        };
        restart_state
            .keep_catalog(Catalog { server: server.into(), tools })
            .map_err(CatalogError::NotKept)
    }

    fn check_room(&self, namespace: &str, page: &Definitions) -> Result<(), CatalogError> {
        let staying = self.servers.iter().flat_map(|(other, server)| {
            let stays =
                move |(name, _): &(&String, _)| other != namespace || !page.contains_key(*name);
            server.listed.iter().filter(stays)
        });
        let all = staying.chain(page);
        if all.clone().count() > MAX_TOOLS || bytes(all) > MAX_BYTES {
            return Err(CatalogError::TooLarge);
        }
        Ok(())
    }

    fn is_first(&mut self, warning: &String) -> bool {
        self.reported.insert(self.hasher.hash_one(warning))
    }
}

fn bytes<'a>(definitions: impl IntoIterator<Item = (&'a String, &'a String)>) -> usize {
    definitions.into_iter().map(|(name, definition)| name.len() + definition.len()).sum()
}
