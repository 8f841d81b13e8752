//! Reads a `HostEnv` from the launcher's own environment.

use std::env;
use std::path::{Path, PathBuf};

use crate::error::{ConfigError, Diagnostic};
use crate::model::{Engine, HostEnv};

const DEFAULT_STATE_HOME: &str = ".local/state";
const DEFAULT_CONFIG_HOME: &str = ".config";
const MACHINE_HOME: &str = "/etc/bulkhead";
const OWN_FOLDER: &str = "bulkhead";

impl HostEnv {
    /// Reads `HOME`, `PATH`, `XDG_CONFIG_HOME`, `XDG_STATE_HOME`, `BULKHEAD_ENGINE` and the current folder.
    pub fn from_environment() -> Result<Self, ConfigError> {
        let unknown_home =
            |cause: String| Diagnostic::new(cause, "set HOME to your home directory");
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
            Diagnostic::new(format!("the current directory is gone: {error}"), "change to another")
        })?;
        // The XDG specification says to ignore a relative value.
        let own_folder = |variable: &str, default: &str| {
            let chosen = env::var_os(variable).map(PathBuf::from).filter(|dir| dir.is_absolute());
            chosen.unwrap_or_else(|| home.join(default)).join(OWN_FOLDER)
        };
        let state_home = own_folder("XDG_STATE_HOME", DEFAULT_STATE_HOME);
        let config_home = own_folder("XDG_CONFIG_HOME", DEFAULT_CONFIG_HOME);
        let path = env::var_os("PATH").map(|path| path.to_string_lossy().into_owned());
        // Tests cannot write to /etc. In a release, no variable may shed the machine's rules.
        let for_tests = env::var_os("BULKHEAD_MACHINE_HOME").filter(|_| cfg!(debug_assertions));
        let machine_home = for_tests.map_or(MACHINE_HOME.into(), PathBuf::from);
        let engine = default_engine()?;
        Ok(Self { home, cwd, path, state_home, config_home, machine_home, engine })
    }

    /// The folders with Bulkhead's rules and state.
    pub fn own_folders(&self) -> [&Path; 3] {
        [&self.machine_home, &self.config_home, &self.state_home]
    }

    /// Returns the environment of a launcher that runs in `home`, with that as its `HOME` and no
    /// XDG variable set.
    pub fn at_home(&self, home: &Path) -> Self {
        Self {
            home: home.into(),
            cwd: home.into(),
            state_home: home.join(DEFAULT_STATE_HOME).join(OWN_FOLDER),
            config_home: home.join(DEFAULT_CONFIG_HOME).join(OWN_FOLDER),
            ..self.clone()
        }
    }
}

/// On Linux the portable engine is never a fallback, since it enforces less of a user's
/// policy.
fn default_engine() -> Result<Engine, Diagnostic> {
    let Ok(name) = env::var("BULKHEAD_ENGINE") else {
        return Ok(if cfg!(target_os = "linux") { Engine::Native } else { Engine::Portable });
    };
    Engine::named(&name).ok_or_else(|| {
        Diagnostic::new(
            format!("BULKHEAD_ENGINE is {name:?}"),
            "set it to native or portable, or unset it",
        )
    })
}
