//! The part of a config that a policy is written against. It can be read where the box could not start, as in CI.

use std::path::{Path, PathBuf};

use crate::document::Table;
use crate::error::{ConfigError, Problem};
use crate::load::{anchors, read_part};
use crate::model::{HostEnv, Label, Source};
use crate::places::refusing;
use crate::{Score, labels, mcp, scores};

pub struct Sketch {
    /// It need not exist.
    pub workspace: PathBuf,
    pub labels: Vec<Label>,
    pub fields: Vec<String>,
    pub scores: Vec<Score>,
    pub servers: Vec<String>,
}

pub fn sketch(path: &Path, operator: &HostEnv) -> Result<Sketch, ConfigError> {
    read_part(path, operator, |top, source| {
        let workspace = workspace(top, source, operator)?;
        Ok(Sketch {
            labels: labels::read(&top.table("labels")?, &workspace, &operator.home)?,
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
    operator: &HostEnv,
) -> Result<PathBuf, Problem> {
    let Some(text) = top.table("agent")?.text("workspace")? else {
        return Ok(operator.cwd.clone());
    };
    let resolved = anchors(source, operator).resolve(text.value);
    Ok(resolved.map_err(|problem| refusing("`[agent]` workspace", &text, problem))?.path)
}
