//! Reads single parts of a config. The rest need not be loadable, so the log can be read after a
//! granted path is gone, and a policy can be tested where its box could not start, as in CI.

use std::path::{Path, PathBuf};

use crate::document::{self, Table, policy_names, refusing};
use crate::error::{ConfigError, Diagnostic};
use crate::load::{KEYS, engine, name_and_box_dir, path_bases, policy, read_config};
use crate::model::{Engine, HostEnv, Label, Source};
use crate::scores::{self, Score};
use crate::{labels, mcp};

/// The value of `preset`, which must be one of `known`, and whether `[agent]` has a `command`.
pub fn read_preset(
    path: &Path,
    host_env: &HostEnv,
    known: &[&str],
) -> Result<(Option<String>, bool), ConfigError> {
    read_part(path, host_env, |top, _| {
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

/// The folder of the box that a config describes.
pub fn locate_box_dir(path: &Path, host_env: &HostEnv) -> Result<PathBuf, ConfigError> {
    read_part(path, host_env, |top, source| Ok(name_and_box_dir(top, source, host_env)?.1.path))
}

/// The policy that a config names.
pub fn read_policy(path: &Path, host_env: &HostEnv) -> Result<Option<Source>, ConfigError> {
    read_part(path, host_env, |top, source| {
        Ok(policy(top, &path_bases(source, host_env))?.map(|(policy, _)| policy))
    })
}

/// The names of the labels, the fields and the scores.
pub fn read_names(path: &Path, host_env: &HostEnv) -> Result<[Vec<String>; 3], ConfigError> {
    read_part(path, host_env, |top, _| {
        Ok([
            policy_names(&top.table("labels")?, "label")?,
            policy_names(&top.table("fields")?, "field")?,
            policy_names(&top.table("score")?, "score")?,
        ])
    })
}

/// The names of the MCP servers.
pub fn read_server_names(path: &Path, host_env: &HostEnv) -> Result<Vec<String>, ConfigError> {
    read_part(path, host_env, |top, _| mcp::names(&top.table("mcp")?))
}

/// Where and how a config's box would run, if it were started from here.
pub struct Placement {
    pub config: Source,
    pub workspace: PathBuf,
    pub engine: Engine,
}

pub fn read_placement(path: &Path, host_env: &HostEnv) -> Result<Placement, ConfigError> {
    read_part(path, host_env, |top, source| {
        Ok(Placement {
            config: source.clone(),
            workspace: workspace(top, source, host_env)?,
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

pub fn policy_terms(path: &Path, host_env: &HostEnv) -> Result<PolicyTerms, ConfigError> {
    read_part(path, host_env, |top, source| {
        let workspace = workspace(top, source, host_env)?;
        Ok(PolicyTerms {
            labels: labels::read(&top.table("labels")?, &workspace, &host_env.home)?,
            fields: policy_names(&top.table("fields")?, "field")?,
            scores: scores::read(&top.table("score")?)?,
            servers: mcp::names(&top.table("mcp")?)?,
            workspace,
        })
    })
}

fn workspace(top: &Table<'_>, source: &Source, host_env: &HostEnv) -> Result<PathBuf, Diagnostic> {
    let Some(text) = top.table("agent")?.text("workspace")? else {
        return Ok(host_env.cwd.clone());
    };
    let resolved = path_bases(source, host_env).resolve(text.value);
    Ok(resolved.map_err(|diagnostic| refusing("`[agent]` workspace", &text, diagnostic))?.path)
}

fn read_part<T>(
    path: &Path,
    host_env: &HostEnv,
    read: impl FnOnce(&Table<'_>, &Source) -> Result<T, Diagnostic>,
) -> Result<T, ConfigError> {
    let (source, _) = read_config(path, host_env)?;
    let read = || {
        let document = document::parse(&source.text)?;
        let top = Table::top(&document);
        top.allow_only(KEYS).and_then(|()| read(&top, &source))
    };
    read().map_err(|diagnostic| diagnostic.in_file(path, &source.text))
}
