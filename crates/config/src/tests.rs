//! Tests through the public interface, on real files.

mod box_dir;
mod document;
mod egress;
mod grants;
mod limits;
mod mcp;
mod network;
mod paths;
mod process;

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;

use tempfile::TempDir;

use crate::{Config, ConfigError, HostEnv, Process};

/// A folder with `home`, `project` (the current folder), `bin/agent` and `conf` (for the config).
/// In every text, `@` stands for that folder.
struct Fixture {
    _folder: TempDir,
    root: PathBuf,
    host_env: HostEnv,
}

impl Fixture {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().canonicalize().unwrap();
        let host_env = HostEnv {
            machine_home: "/nonexistent".into(),
            config_home: "/nonexistent".into(),
            engine: crate::Engine::Native,
            home: root.join("home"),
            cwd: root.join("project"),
            path: Some(root.join("bin").display().to_string()),
            state_home: root.join("home/.local/state/bulkhead"),
        };
        let fixture = Self { _folder: folder, root, host_env };
        for name in ["home", "project", "conf"] {
            fixture.folder(name);
        }
        fixture.program("bin/agent", "\x7fELF");
        fixture
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    fn expand(&self, text: &str) -> String {
        text.replace('@', self.root.to_str().unwrap())
    }

    fn folder(&self, name: &str) -> PathBuf {
        fs::create_dir_all(self.path(name)).unwrap();
        self.path(name)
    }

    fn file(&self, name: &str, text: &str) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, self.expand(text)).unwrap();
        path
    }

    fn program(&self, name: &str, text: &str) -> PathBuf {
        self.file(name, text);
        self.chmod(name, 0o755);
        self.path(name)
    }

    fn fifo(&self, name: &str) {
        rustix::fs::mkfifoat(rustix::fs::CWD, self.path(name), rustix::fs::Mode::RWXU).unwrap();
    }

    fn chmod(&self, name: &str, mode: u32) {
        fs::set_permissions(self.path(name), Permissions::from_mode(mode)).unwrap();
    }

    fn link(&self, name: &str, target: &str) -> PathBuf {
        symlink(self.expand(target), self.path(name)).unwrap();
        self.path(name)
    }

    fn load_whole(&self, text: &str) -> Result<Config, ConfigError> {
        crate::load(&self.file("conf/box.toml", text), &self.host_env)
    }

    /// `rest` is the config after its `name`.
    fn load(&self, rest: &str) -> Result<Config, ConfigError> {
        self.load_whole(&format!("name = 'test'\n{rest}\n"))
    }

    /// `keys` are those of `[agent]` after its `command`.
    fn load_agent(&self, keys: &str) -> Result<Config, ConfigError> {
        self.load(&format!("[agent]\ncommand = ['agent']\n{keys}"))
    }

    #[track_caller]
    fn assert_refused<T: std::fmt::Debug>(&self, result: Result<T, ConfigError>, expected: &str) {
        let message = result.expect_err(expected).to_string();
        let expected = self.expand(expected);
        assert!(message.contains(&expected), "wanted {expected:?} in:\n{message}");
    }
}

fn agent(config: Result<Config, ConfigError>) -> Process {
    config.unwrap().agent.unwrap()
}
