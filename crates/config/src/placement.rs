//! Where and how a config's box would run, if it were started from here.

use std::path::{Path, PathBuf};

use crate::error::ConfigError;
use crate::load::{engine, read_part};
use crate::model::{Engine, HostEnv, Source};
use crate::policy_terms::workspace;

pub struct Placement {
    pub config: Source,
    pub workspace: PathBuf,
    pub engine: Engine,
}

/// Reads only the workspace and the engine. The rest of the config need not be loadable.
pub fn read_placement(path: &Path, host_env: &HostEnv) -> Result<Placement, ConfigError> {
    read_part(path, host_env, |top, source| {
        Ok(Placement {
            config: source.clone(),
            workspace: workspace(top, source, host_env)?,
            engine: engine(&top.table("shell")?, host_env)?,
        })
    })
}
