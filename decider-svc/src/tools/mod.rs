//! The tools that MCP servers have listed, and the request for a tool's own action.

mod archive;
mod arguments;
mod number;
pub mod view;

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bulkhead_checkpoint::proto::{Ask, Catalog, CatalogTaken, McpInput, catalog};
use bulkhead_checkpoint::text::printable;
use bulkhead_policy_schema::{Definitions, Record as Arguments};
use dogwood_language::Value;

use crate::action::{Action, Tool};
use crate::memory::Memory;
use crate::policy::{Fit, Policy};
use crate::request::{Exemption, Request};
use crate::ruling::Ruling;
use crate::telemetry::{Log, Record, clip};
use crate::vocabulary::Vocabulary;
use archive::Archive;
use view::{CALLER, View};

/// In one run, for all servers together.
pub const MAX_TOOLS: usize = 16_384;
pub const MAX_BYTES: usize = 32 << 20;
/// A server whose definitions never settle must not fill the log.
const MAX_REPORTS: usize = 4 * MAX_TOOLS;
/// Of a server's text in a message.
const MAX_SHOWN_BYTES: usize = 128;
pub const CATALOG_GATE: &str = "mcp-catalog";

pub struct Tools {
    folder: PathBuf,
    /// By namespace.
    servers: BTreeMap<String, Server>,
    /// For the policy in force.
    fit: Fit,
    hasher: RandomState,
    /// The digests of what has been reported in this run.
    reported: HashSet<u64>,
    /// Gets each definition that is new in this run.
    pub memory: Option<Arc<Memory>>,
}

struct Server {
    /// In this run.
    listed: Definitions,
    archive: Archive,
}

/// The second half of a tool call's decision.
pub struct Gate {
    pub tool: Tool,
    /// The request for the tool's action, or why the call cannot be put to the rules.
    pub request: Result<Request, Ruling>,
}

impl Tools {
    pub fn new(history_folder: PathBuf) -> Self {
        Self {
            folder: history_folder,
            servers: BTreeMap::new(),
            fit: Fit::default(),
            hasher: RandomState::new(),
            reported: HashSet::new(),
            memory: None,
        }
    }

    /// After a refusal, nothing has changed.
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
        let (mut changes, mut is_news, mut concerns_rules) = (Vec::new(), false, false);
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
                let (tool, parts) = (shown(&change.tool), change.parts);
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
            self.fit = self.fit_to(policy, vocabulary);
            notes.extend(self.fit.warnings.iter().cloned());
        }
        warnings.extend(notes.into_iter().filter(|note| self.is_first(note)));
        Ok(CatalogTaken { hidden, warnings })
    }

    /// Checks the policy against the definitions of the tools that it names.
    pub fn fit_to(&self, policy: &Policy, vocabulary: &Vocabulary) -> Fit {
        let declared =
            |tool: &Tool| Some((tool.clone(), Arguments::of_tool(self.definition(tool)?)));
        let mut fit = policy.fit(&policy.named_tools().filter_map(declared).collect(), vocabulary);
        let listed = |namespace: &str| Some(&self.servers.get(namespace)?.listed);
        policy.fit_unscoped(&mut fit, listed, vocabulary);
        fit
    }

    /// For a policy that has just come into force. Returns all of its warnings.
    pub fn install(&mut self, fit: Fit) -> Vec<String> {
        let warnings = fit.warnings.clone();
        self.reported.extend(warnings.iter().map(|warning| self.hasher.hash_one(warning)));
        self.fit = fit;
        warnings
    }

    /// `None` if the policy has nothing to say of this tool.
    pub fn gate(&self, ask: &Ask, call: &McpInput, tool: Tool, policy: &Policy) -> Option<Gate> {
        let definition = self.definition(&tool);
        let misfit = self.fit.unscoped.iter().find(|(rule, _)| policy.judges(rule, &tool));
        let request = if definition.is_none() && policy.names_server(&tool.namespace) {
            Err(refusal(CATALOG_GATE, "is not among the tools that its server has listed"))
        } else if let Some((_, cause)) = misfit {
            Err(refusal("mcp-schema", cause))
        } else if policy.names_tool(&tool) {
            match self.fit.views.get(&tool) {
                Some(Ok(view)) => request(ask, call, &tool, view),
                Some(Err(cause)) => Err(refusal("mcp-schema", cause)),
                None => Err(Ruling::Fault("its tool has not been checked".into())),
            }
        } else {
            return Gate::lenient(ask, call, tool, definition, policy);
        };
        Some(Gate { tool, request })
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
        let Some(memory) = self.memory.as_ref().filter(|_| !tools.is_empty()) else {
            return Ok(());
        };
        memory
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

/// By namespace, the tools that the servers last listed, as far as they can be read.
pub fn stored(history_folder: &Path, vocabulary: &Vocabulary) -> BTreeMap<String, Definitions> {
    let read = |server| {
        let definitions =
            bulkhead_policy_schema::read_definitions(history_folder, server).ok()??;
        Some((vocabulary.namespace(server)?.into(), definitions))
    };
    vocabulary.servers().filter_map(read).collect()
}

/// Checks a policy against the definitions that were last listed.
pub fn stored_fit(history_folder: &Path, policy: &Policy, vocabulary: &Vocabulary) -> Fit {
    let stored = stored(history_folder, vocabulary);
    let declared = |tool: &Tool| {
        Some((tool.clone(), Arguments::of_tool(stored.get(&tool.namespace)?.get(&tool.name)?)))
    };
    let mut fit = policy.fit(&policy.named_tools().filter_map(declared).collect(), vocabulary);
    policy.fit_unscoped(&mut fit, |namespace| stored.get(namespace), vocabulary);
    fit
}

impl Gate {
    /// For a call that is only imagined or recalled, and so may lack arguments that no rule reads.
    pub fn lenient(
        ask: &Ask,
        call: &McpInput,
        tool: Tool,
        definition: Option<&str>,
        policy: &Policy,
    ) -> Option<Self> {
        let declared = definition.map_or_else(Arguments::unknown, Arguments::of_tool);
        let request = request(ask, call, &tool, &View::lenient(declared, policy.reads_of(&tool)?));
        Some(Self { tool, request })
    }

    /// Whether it refuses the call whatever has happened.
    pub fn is_certain_refusal(&self, policy: &Policy) -> bool {
        let is_forbidden =
            |own| matches!(policy.judge(own, |_| Err(String::new())), Ruling::Forbidden(_));
        self.request.as_ref().map_or(true, is_forbidden)
    }
}

fn request(ask: &Ask, call: &McpInput, tool: &Tool, view: &View) -> Result<Request, Ruling> {
    let mut input = arguments::convert(view, call.arguments.as_deref().unwrap_or("{}"))
        .map_err(|reason| refusal("mcp-refinement", &reason))?;
    if !view.declares_caller {
        input.insert(CALLER.into(), Value::String(ask.caller.clone()));
    }
    Ok(Request {
        id: ask.id.clone(),
        action: Action::Tool,
        tool: Some(tool.clone()),
        input: input.into_iter().map(|(name, value)| (name.into(), value)).collect(),
        exemption: Exemption::Always,
        unscored: Vec::new(),
        estimate: None,
        history_labels: Vec::new(),
    })
}

fn refusal(gate: &str, reason: &str) -> Ruling {
    Ruling::Enforced { gate: gate.into(), reason: clip(reason) }
}

fn bytes<'a>(definitions: impl IntoIterator<Item = (&'a String, &'a String)>) -> usize {
    definitions.into_iter().map(|(name, definition)| name.len() + definition.len()).sum()
}

/// A server's text, short and safe for a terminal.
pub fn shown(text: &str) -> String {
    let (kept, rest) = text.split_at(text.floor_char_boundary(MAX_SHOWN_BYTES));
    let kept = printable(&kept.replace('\\', r"\\").replace('"', "\\\""));
    if rest.is_empty() { kept } else { kept + "..." }
}
