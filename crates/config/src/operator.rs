//! What is read from the launcher's own environment.

use std::env;
use std::path::{Path, PathBuf};

use crate::error::{ConfigError, Problem};
use crate::model::{Engine, HostEnv};

const USUAL_STATE: &str = ".local/state";
const USUAL_CONFIG: &str = ".config";
const OWN_FOLDER: &str = "bulkhead";

impl HostEnv {
    /// Reads `HOME`, `PATH`, `XDG_CONFIG_HOME`, `XDG_STATE_HOME`, `BULKHEAD_ENGINE` and the current folder.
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
            chosen.unwrap_or_else(|| home.join(usual)).join(OWN_FOLDER)
        };
        let state_home = own_folder("XDG_STATE_HOME", USUAL_STATE);
        let config_home = own_folder("XDG_CONFIG_HOME", USUAL_CONFIG);
        let path = env::var_os("PATH").map(|path| path.to_string_lossy().into_owned());
        Ok(Self { home, cwd, path, state_home, config_home, engine: usual_engine()? })
    }

    /// What a launcher would read that ran in `home`, with that as its `HOME` and no XDG variable.
    pub fn at_home(&self, home: &Path) -> Self {
        Self {
            home: home.into(),
            cwd: home.into(),
            state_home: home.join(USUAL_STATE).join(OWN_FOLDER),
            config_home: home.join(USUAL_CONFIG).join(OWN_FOLDER),
            ..self.clone()
        }
    }
}

/// On Linux the portable engine is never a fallback, since a user's own rules bind less under it.
fn usual_engine() -> Result<Engine, Problem> {
    let Ok(name) = env::var("BULKHEAD_ENGINE") else {
        return Ok(if cfg!(target_os = "linux") { Engine::Native } else { Engine::Portable });
    };
    Engine::named(&name).ok_or_else(|| {
        Problem::new(
            format!("BULKHEAD_ENGINE is {name:?}"),
            "set it to native or portable, or unset it",
        )
    })
}
