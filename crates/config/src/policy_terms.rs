//! The part of a config that a policy is written against. It can be read where the box could not start, as in CI.

use std::path::{Path, PathBuf};

use crate::document::Table;
use crate::error::{ConfigError, Diagnostic};
use crate::folders::refusing;
use crate::load::{path_bases, read_part};
use crate::model::{HostEnv, Label, Source};
use crate::{Score, labels, mcp, scores};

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
            fields: labels::names(&top.table("fields")?, "field")?,
            scores: scores::read(&top.table("score")?)?,
            servers: mcp::names(&top.table("mcp")?)?,
            workspace,
        })
    })
}

pub(crate) fn workspace(
    top: &Table<'_>,
    source: &Source,
    host_env: &HostEnv,
) -> Result<PathBuf, Diagnostic> {
    let Some(text) = top.table("agent")?.text("workspace")? else {
        return Ok(host_env.cwd.clone());
    };
    let resolved = path_bases(source, host_env).resolve(text.value);
    Ok(resolved.map_err(|diagnostic| refusing("`[agent]` workspace", &text, diagnostic))?.path)
}
