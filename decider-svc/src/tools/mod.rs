//! The tools that MCP servers have listed in this run.

mod archive;

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::Arc;

use bulkhead_checkpoint::proto::{Ask, Catalog, CatalogTaken, McpInput, catalog};
use bulkhead_policy::action::Tool;
use bulkhead_policy::decision::Decision;
use bulkhead_policy::policy::{Policy, ToolTypecheck};
use bulkhead_policy::record::Record;
use bulkhead_policy::subject::shown;
use bulkhead_policy::tool_call::{ToolCall, refusal, request};
use bulkhead_policy::vocabulary::Vocabulary;
use bulkhead_policy_schema::{Definitions, Record as Arguments};

use crate::audit::Log;
use crate::restart_state::RestartState;
use archive::Archive;

/// The limit for one run, over all servers.
pub const MAX_TOOLS: usize = 16_384;
pub const MAX_BYTES: usize = 32 << 20;
/// A server whose definitions never settle must not fill the log.
const MAX_REPORTS: usize = 4 * MAX_TOOLS;
pub const CATALOG_GATE: &str = "mcp-catalog";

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
    ) -> Result<CatalogTaken, String> {
        let namespace =
            vocabulary.namespace(&name).ok_or("a catalog names no server of the box")?;
        let page: Definitions =
            tools.into_iter().map(|tool| (tool.name, tool.definition)).collect();
        self.check_room(namespace, &page).inspect_err(|refusal| {
            log.push(vec![Record::control("schema_installed", &name, Some(refusal))]);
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
        let mut is_news = false;
        let mut concerns_rules = false;
        for (listed, definition) in page {
            if server.listed.get(&listed) != Some(&definition) {
                changes.extend(server.archive.note(&listed, &definition));
                concerns_rules |= policy.names_tool(&tool(&listed));
                is_news = true;
                server.listed.insert(listed, definition);
            }
        }
        let mut records = Vec::new();
        if is_news {
            let detail = format!("{} tools", server.listed.len());
            records.push(Record::detailed("schema_installed", &name, &detail));
            notes.extend(policy.near_misses(namespace, &server.listed, |t| server.archive.has(t)));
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
        notes.extend(server.archive.save(&self.folder, &name, &server.listed).err());
        if concerns_rules || policy.tests_any_tool() {
            self.typecheck = self.typecheck(policy, vocabulary);
            notes.extend(self.typecheck.warnings.iter().cloned());
        }
        warnings.extend(notes.into_iter().filter(|note| self.is_first(note)));
        Ok(CatalogTaken { hidden, warnings })
    }

    /// Checks the policy against the definitions of the tools that it names.
    pub fn typecheck(&self, policy: &Policy, vocabulary: &Vocabulary) -> ToolTypecheck {
        let declared =
            |tool: &Tool| Some((tool.clone(), Arguments::of_tool(self.definition(tool)?)));
        let mut typecheck =
            policy.typecheck(&policy.named_tools().filter_map(declared).collect(), vocabulary);
        let listed = |namespace: &str| Some(&self.servers.get(namespace)?.listed);
        policy.typecheck_unscoped(&mut typecheck, listed, vocabulary);
        typecheck
    }

    /// Adopts the result for a policy that has just come into force, and returns all of its
    /// warnings.
    pub fn install(&mut self, typecheck: ToolTypecheck) -> Vec<String> {
        let warnings = typecheck.warnings.clone();
        self.reported.extend(warnings.iter().map(|warning| self.hasher.hash_one(warning)));
        self.typecheck = typecheck;
        warnings
    }

    /// `None` if the policy has nothing to say of this tool.
    pub fn gate(
        &self,
        ask: &Ask,
        call: &McpInput,
        tool: Tool,
        policy: &Policy,
    ) -> Option<ToolCall> {
        let definition = self.definition(&tool);
        let mismatch = self.typecheck.unscoped.iter().find(|(rule, _)| policy.judges(rule, &tool));
        let request = if definition.is_none() && policy.names_server(&tool.namespace) {
            Err(refusal(CATALOG_GATE, "is not among the tools that its server has listed"))
        } else if let Some((_, cause)) = mismatch {
            Err(refusal("mcp-schema", cause))
        } else if policy.names_tool(&tool) {
            match self.typecheck.views.get(&tool) {
                Some(Ok(view)) => request(ask, call, &tool, view),
                Some(Err(cause)) => Err(refusal("mcp-schema", cause)),
                None => Err(Decision::Fault("its tool has not been checked".into())),
            }
        } else {
            return ToolCall::lenient(ask, call, tool, definition, policy);
        };
        Some(ToolCall { tool, request })
    }

    fn definition(&self, tool: &Tool) -> Option<&str> {
        Some(self.servers.get(&tool.namespace)?.listed.get(&tool.name)?)
    }

    fn remember(&self, server: &str, namespace: &str, page: &Definitions) -> Result<(), String> {
        let known = self.servers.get(namespace).map(|server| &server.listed);
        let news = page.iter().filter(|(name, definition)| {
            known.and_then(|known| known.get(*name)) != Some(definition)
        });
        let tools: Vec<_> = news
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
            .map_err(|error| format!("a catalog cannot be kept: {error}"))
    }

    fn check_room(&self, namespace: &str, page: &Definitions) -> Result<(), String> {
        let staying = self.servers.iter().flat_map(|(other, server)| {
            let stays =
                move |(name, _): &(&String, _)| other != namespace || !page.contains_key(*name);
            server.listed.iter().filter(stays)
        });
        let all = staying.chain(page);
        if all.clone().count() > MAX_TOOLS || bytes(all) > MAX_BYTES {
            let size = MAX_BYTES >> 20;
            return Err(format!("a run takes at most {MAX_TOOLS} tools, of {size} MiB together"));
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
