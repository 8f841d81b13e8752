//! A throwaway home with a project, a config and a policy, and ways to run a box in it.

mod adapted;
mod certificate;
mod engine;
pub mod kernel;
mod mock;
mod packages;
pub mod processes;
mod running;
mod sink;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

pub use adapted::is_portable;
pub use certificate::certify;
pub use mock::{KEY, Mock};
pub use running::{Collector, Output, PATIENCE, Running, eventually};
use serde_json::Value;
pub use sink::Sink;

/// In the project's `.env`.
pub const SECRET: &str = "secret-4f1d";
pub const PATH: &str = "/usr/bin:/bin";

pub const READ: &str = r#"@id("project_read") permit (principal, action == Box::Action::"fs:read", resource)
    when { context.input.path == "~/project" || context.input.path like "~/project/*" };"#;
pub const WRITE: &str = r#"@id("project_write") permit (principal,
    action in [Box::Action::"fs:write", Box::Action::"fs:move", Box::Action::"fs:delete"], resource)
    when { context.input.path like "~/project/*" };"#;
pub const EXEC: &str =
    r#"@id("shell_commands") permit (principal, action == Box::Action::"shell:exec", resource);"#;
pub const SPAWN: &str =
    r#"@id("programs") permit (principal, action == Box::Action::"shell:spawn", resource);"#;
pub const NO_ENV: &str = r#"@id("no_env") @description("The .env file holds secrets.")
    forbid (principal, action == Box::Action::"fs:read", resource)
    when { context.input.path like "*/.env" && context.input.operation == Box::FsReadOperation::"read_content" };"#;
pub const NO_DELETES: &str = r#"@id("no_deletes") @description("Ask before deleting.")
    forbid (principal, action == Box::Action::"fs:delete", resource);"#;

/// Its first argument is a script, which runs in the agent's own sandbox.
pub const BASH_AGENT: &str = "[agent]\ncommand = [\"bash\", \"-c\"]\nworkspace = \"project\"\n";

pub struct TestBox {
    _folder: tempfile::TempDir,
    pub home: PathBuf,
    pub variables: Vec<(String, String)>,
    /// For `BULKHEAD_ENGINE`. It is apart from `variables`, so that no test can lose it.
    engine: Option<&'static str>,
    /// A test that was written for the native engine is running under the other.
    is_adapted: bool,
    tables: std::sync::Mutex<String>,
}

/// A folder of the machine that `tests/as-user` may have moved to where an ordinary user can read it.
pub fn folder(variable: &str, usual: impl FnOnce() -> PathBuf) -> PathBuf {
    std::env::var_os(variable).map_or_else(usual, PathBuf::from)
}

pub fn binary() -> PathBuf {
    folder("E2E_BINARIES", || Path::new(env!("CARGO_BIN_EXE_bulkhead")).with_file_name(""))
        .join("bulkhead")
}

/// The Rust toolchain, which holds `bin/cargo`.
pub fn rust_folder() -> PathBuf {
    folder("E2E_TOOLCHAIN", || {
        let sysroot = Command::new("rustc").args(["--print", "sysroot"]).output().unwrap();
        String::from_utf8(sysroot.stdout).unwrap().trim().into()
    })
}

/// Where `tests/agents/install` has put the agents.
#[cfg(feature = "agents")]
pub fn agents_folder() -> PathBuf {
    folder("E2E_AGENTS", || Path::new(env!("CARGO_MANIFEST_DIR")).join("target/agents"))
}

/// The installation of Node that it chose, which holds `bin/node` and `bin/npm`.
#[cfg(feature = "agents")]
pub fn node_folder() -> PathBuf {
    folder("E2E_NODE", || {
        agents_folder().join("bin/node").canonicalize().unwrap().ancestors().nth(2).unwrap().into()
    })
}

/// A rule that stops a program, whichever action it raises.
pub fn forbid_program(program: &str) -> String {
    format!(
        r#"@id("no_{program}") @description("Not {program}.") forbid (principal,
        action in [Box::Action::"shell:exec", Box::Action::"shell:spawn"], resource)
        when {{ context.input.program == "{program}" }};"#
    )
}

impl Drop for TestBox {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.assert_engine_of_every_box();
        }
    }
}

impl TestBox {
    /// Everything in the project is permitted, but for reading `.env`.
    pub fn new() -> Self {
        match is_portable() {
            true => Self::with(Path::new("/var/tmp"), Some("portable"), true),
            false => Self::native(),
        }
    }

    /// For a test that chooses no engine.
    pub fn native() -> Self {
        Self::with(&std::env::temp_dir(), None, false)
    }

    /// For a test of the portable engine itself. It is not in `/tmp`, where some grants cannot be had.
    pub fn portable() -> Self {
        Self::with(Path::new("/var/tmp"), Some("portable"), false)
    }

    fn with(parent: &Path, engine: Option<&'static str>, is_adapted: bool) -> Self {
        // The space and the accent are here so that every test has them.
        let folder = tempfile::Builder::new().prefix("bulkhead é-").tempdir_in(parent).unwrap();
        let home = folder.path().canonicalize().unwrap();
        let site = Self {
            _folder: folder,
            home,
            variables: Vec::new(),
            engine,
            is_adapted,
            tables: Default::default(),
        };
        site.write("project/README.md", "Tides\n");
        site.write("project/.env", &format!("KEY={SECRET}\n"));
        site.write("project/scratch.txt", "scratch\n");
        site.config(BASH_AGENT).also(&[]);
        site
    }

    pub fn config(&self, tables: &str) -> &Self {
        *self.tables.lock().unwrap() = tables.into();
        let tables = if self.is_adapted { adapted::tables(tables) } else { tables.into() };
        self.write(
            "box.toml",
            &format!("name = \"test\"\nbox_dir = \"state\"\npolicy = \"policy.dw\"\n{tables}"),
        )
    }

    /// Changes what `config` was last given.
    pub fn reconfigure(&self, change: impl FnOnce(&str) -> String) -> &Self {
        let tables = change(&self.tables.lock().unwrap());
        self.config(&tables)
    }

    pub fn policy(&self, rules: &[&str]) -> &Self {
        self.write("policy.dw", &rules.join("\n"))
    }

    /// The usual policy, and these rules too.
    pub fn also(&self, rules: &[&str]) -> &Self {
        self.policy(&[&[READ, WRITE, EXEC, SPAWN, NO_ENV], rules].concat())
    }

    pub fn at(&self, path: &str) -> PathBuf {
        self.home.join(path)
    }

    /// A script is made executable.
    pub fn write(&self, path: &str, text: &str) -> &Self {
        fs::create_dir_all(self.at(path).parent().unwrap()).unwrap();
        fs::write(self.at(path), text).unwrap();
        if text.starts_with("#!") {
            fs::set_permissions(self.at(path), fs::Permissions::from_mode(0o755)).unwrap();
        }
        self
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.at(path)).unwrap_or_else(|error| panic!("{path}: {error}"))
    }

    pub fn has(&self, path: &str) -> bool {
        self.at(path).symlink_metadata().is_ok()
    }

    /// A program on the host, with this site as its home and no other variable of the test's.
    pub fn host(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.env_clear().env("HOME", &self.home).env("PATH", PATH);
        command.envs(self.engine.map(|engine| ("BULKHEAD_ENGINE", engine)));
        command.envs(kernel::landlock_cap().map(|abi| ("BULKHEAD_LANDLOCK_ABI", abi.to_string())));
        command.envs(self.variables.clone());
        command.current_dir(&self.home);
        command
    }

    /// Runs a script in the project, with no box.
    pub fn outside(&self, script: &str) -> Output {
        Running::start(self.host("bash").current_dir(self.at("project")).args(["-c", script]))
            .finish()
    }

    pub fn command(&self, verb: &str, args: &[&str]) -> Command {
        let mut command = self.host(binary());
        command.args([verb, "--config", "box.toml"]).args(args);
        command
    }

    pub fn bulkhead(&self, verb: &str, args: &[&str]) -> Output {
        let ran = Running::start(&mut self.command(verb, args)).finish();
        self.assert_engine(&self.at("state"));
        ran
    }

    pub fn shell(&self, script: &str) -> Output {
        self.bulkhead("shell", &["-c", script])
    }

    pub fn agent(&self, script: &str) -> Output {
        match self.is_adapted && self.read("box.toml").contains(r#"["bash", "-c"]"#) {
            true => self.bulkhead("run", &["--", adapted::HAND_OVER, script]),
            false => self.bulkhead("run", &["--", script]),
        }
    }

    /// Starts a box whose agent runs each line that it is sent.
    pub fn start(&self) -> Running {
        let serve =
            r#"while IFS= read -r line; do eval "$line" 2>&1 </dev/null; echo "[$?]"; done"#;
        let serve = [if self.is_adapted { adapted::HAND_OVER_SOME } else { "" }, serve].concat();
        let mut running = Running::start(&mut self.command("run", &["--", &serve]));
        running.ask("true");
        running
    }

    /// From `bulkhead status`.
    pub fn service(&self, name: &str) -> Value {
        let status: Value =
            serde_json::from_str(self.bulkhead("status", &["--json"]).ok()).unwrap();
        status["services"]
            .as_array()
            .unwrap()
            .iter()
            .find(|service| service["name"] == name)
            .unwrap()
            .clone()
    }

    /// `None` while the service does not serve.
    pub fn restarts(&self, name: &str) -> Option<u64> {
        Some(self.service(name)).filter(|service| service["state"] == "serving")?["restarts"]
            .as_u64()
    }

    /// Returns once another serves in its place.
    pub fn restart(&self, name: &str, signal: rustix::process::Signal) {
        let service = self.service(name);
        processes::signal(service["pid"].as_i64().unwrap() as i32, signal);
        eventually("the service is back", || self.restarts(name) > service["restarts"].as_u64());
    }

    /// Each as `<verdict> <caller> <action> <resource> <rule>`.
    pub fn decisions(&self) -> Vec<String> {
        let log = self.bulkhead("log", &["--json"]);
        let line = |json: &str| {
            let decision: Value = serde_json::from_str(json).unwrap();
            ["verdict", "caller", "action", "resource", "rule"]
                .map(|key| decision[key].as_str().unwrap())
                .join(" ")
        };
        log.ok().lines().map(line).collect()
    }

    #[track_caller]
    pub fn assert_logged(&self, expected: &[&str]) {
        let decisions = self.decisions();
        for line in expected {
            let by_the_shell = self.is_adapted.then(|| line.replacen(" agent ", " shell ", 1));
            let is_it = |logged: &String| logged == line || Some(logged) == by_the_shell.as_ref();
            assert!(decisions.iter().any(is_it), "no `{line}` in {decisions:#?}");
        }
    }
}
