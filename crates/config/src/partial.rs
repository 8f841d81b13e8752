//! Reads single parts of a config. The rest need not be loadable, so the log can be read after a
//! granted path is gone, and a policy can be tested where its box could not start, as in CI.

use std::path::{Path, PathBuf};

use crate::document::{self, Table, policy_names, refusing};
use crate::error::{ConfigError, Diagnostic};
use crate::layer::{ConfigFile, LayerStack};
use crate::load::{KEYS, engine, name_and_box_dir, policy, read_config, workspace_in};
use crate::model::{Engine, HostEnv, Label};
use crate::scores::{self, Score};
use crate::source::Source;
use crate::{labels, mcp};

/// The value of `preset`, which must be one of `known`, and whether `[agent]` has a `command`.
pub fn read_preset(
    file: &ConfigFile,
    host_env: &HostEnv,
    known: &[&str],
) -> Result<(Option<String>, bool), ConfigError> {
    read_part(file, host_env, |top, _| {
        let preset = top.text("preset")?;
        if let Some(text) = preset.as_ref().filter(|text| !known.contains(&text.value)) {
            let diagnostic = Diagnostic::new(
                "no preset has that name",
                format!("write one of {}", known.join(", ")),
            );
            return Err(refusing("`preset`", text, diagnostic));
        }
        Ok((preset.map(|text| text.value.into()), top.table("agent")?.get("command").is_some()))
    })
}

/// The folder of the box that a config describes. No other file need load.
pub fn locate_box_dir(path: &Path, host_env: &HostEnv) -> Result<PathBuf, ConfigError> {
    let (source, _) = read_config(path, host_env)?;
    let read = || {
        let document = document::parse(&source.text)?;
        let top = Table::top(&document);
        top.allow_only(KEYS)
            .and_then(|()| name_and_box_dir(&top, &source, host_env))
            .map(|(_, box_dir)| box_dir.path)
    };
    read().map_err(|diagnostic| diagnostic.in_file(path, &source.text))
}

/// The policy that a config names.
pub fn read_policy(file: &ConfigFile, host_env: &HostEnv) -> Result<Option<Source>, ConfigError> {
    let policy = read_part(file, host_env, policy)?;
    policy.map(|(policy, _)| file.mapped(policy, host_env)).transpose()
}

/// The machine's, the user's and the default rules, as far as the config takes them.
pub fn read_shared_rules(file: &ConfigFile, host_env: &HostEnv) -> Result<String, ConfigError> {
    read_part(file, host_env, |top, stack| Ok(stack.shared_rules(top)))?
}

/// The names of the labels, the fields and the scores.
pub fn read_names(file: &ConfigFile, host_env: &HostEnv) -> Result<[Vec<String>; 3], ConfigError> {
    read_part(file, host_env, |top, _| {
        Ok([
            policy_names(&top.table("labels")?, "label")?,
            policy_names(&top.table("fields")?, "field")?,
            policy_names(&top.table("score")?, "score")?,
        ])
    })
}

/// The names of the MCP servers.
pub fn read_server_names(
    file: &ConfigFile,
    host_env: &HostEnv,
) -> Result<Vec<String>, ConfigError> {
    read_part(file, host_env, |top, _| mcp::names(&top.table("mcp")?))
}

/// Where and how a config's box would run, if it were started from here.
pub struct Placement {
    pub config: Source,
    pub workspace: PathBuf,
    pub engine: Engine,
}

pub fn read_placement(file: &ConfigFile, host_env: &HostEnv) -> Result<Placement, ConfigError> {
    read_part(file, host_env, |top, stack| {
        Ok(Placement {
            config: stack.own.clone(),
            workspace: workspace_in(&top_folder(top, stack, host_env)?, file, host_env),
            engine: engine(&top.table("shell")?, host_env)?,
        })
    })
}

/// The part of a config that a policy is written against.
pub struct PolicyTerms {
    /// The workspace, which need not exist.
    pub workspace: PathBuf,
    pub labels: Vec<Label>,
    pub fields: Vec<String>,
    pub scores: Vec<Score>,
    pub servers: Vec<String>,
}

pub fn policy_terms(file: &ConfigFile, host_env: &HostEnv) -> Result<PolicyTerms, ConfigError> {
    read_part(file, host_env, |top, stack| {
        let top_folder = top_folder(top, stack, host_env)?;
        let workspace = workspace_in(&top_folder, file, host_env);
        Ok(PolicyTerms {
            labels: labels::read(&top.table("labels")?, stack, &top_folder, &workspace)?,
            fields: policy_names(&top.table("fields")?, "field")?,
            scores: scores::read(&top.table("score")?)?,
            servers: mcp::names(&top.table("mcp")?)?,
            workspace,
        })
    })
}

fn top_folder(
    top: &Table<'_>,
    stack: &LayerStack<'_>,
    host_env: &HostEnv,
) -> Result<PathBuf, Diagnostic> {
    let Some(text) = top.table("agent")?.text("workspace")? else {
        return Ok(stack.file.checkout.as_ref().map_or(&host_env.cwd, |it| &it.top).clone());
    };
    let resolved = stack.bases(&text.span).resolve(text.value);
    Ok(resolved.map_err(|diagnostic| refusing("`[agent]` workspace", &text, diagnostic))?.path)
}

fn read_part<T>(
    file: &ConfigFile,
    host_env: &HostEnv,
    read: impl FnOnce(&Table<'_>, &LayerStack<'_>) -> Result<T, Diagnostic>,
) -> Result<T, ConfigError> {
    let (source, _) = read_config(&file.path, host_env)?;
    let stack = LayerStack::new(file, &source, host_env, &[])?;
    let read = || {
        let document = stack.parse()?;
        let top = Table::top(&document);
        top.allow_only(KEYS).and_then(|()| read(&top, &stack))
    };
    read().map_err(|diagnostic| stack.locate(diagnostic))
}
