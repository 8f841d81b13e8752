//! What is read from the launcher's own environment.

use std::env;
use std::path::PathBuf;

use crate::error::{ConfigError, Problem};
use crate::model::Operator;

impl Operator {
    /// Reads `HOME`, `PATH`, `XDG_CONFIG_HOME`, `XDG_STATE_HOME` and the current folder.
    pub fn from_environment() -> Result<Self, ConfigError> {
        let unknown_home = |cause: String| Problem::new(cause, "set HOME to your home directory");
        let home = env::home_dir()
            .filter(|home| home.is_absolute())
            .ok_or_else(|| unknown_home("HOME is not an absolute path".into()))?;
        let home = home.canonicalize().map_err(|error| {
            unknown_home(format!("the home directory {} is not there: {error}", home.display()))
        })?;
        if home.to_str().is_none() {
            let cause = format!("the path of the home directory {} is not UTF-8", home.display());
            return Err(unknown_home(cause).into());
        }
        let cwd = env::current_dir().map_err(|error| {
            Problem::new(format!("the current directory is gone: {error}"), "change to another")
        })?;
        // The XDG specification says to ignore a relative value.
        let own_folder = |variable: &str, usual: &str| {
            let chosen = env::var_os(variable).map(PathBuf::from).filter(|dir| dir.is_absolute());
            chosen.unwrap_or_else(|| home.join(usual)).join("bulkhead")
        };
        let state_home = own_folder("XDG_STATE_HOME", ".local/state");
        let config_home = own_folder("XDG_CONFIG_HOME", ".config");
        let path = env::var_os("PATH").map(|path| path.to_string_lossy().into_owned());
        Ok(Self { home, cwd, path, state_home, config_home })
    }
}
