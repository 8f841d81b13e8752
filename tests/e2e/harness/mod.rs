//! The harness of the end-to-end tests. A [`TestBox`] is a throwaway home with a project, a config
//! and a policy, and has ways to run a box there. Each gives an [`Output`] to assert on.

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
pub use running::{Collector, Output, Running, WAIT_TIMEOUT, eventually};
use serde_json::Value;
pub use sink::Sink;

/// The secret in the project's `.env`.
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

/// An agent whose first argument is a script, which runs in the agent's own sandbox.
pub const BASH_AGENT: &str = "[agent]\ncommand = [\"bash\", \"-c\"]\nworkspace = \"project\"\n";

pub struct TestBox {
    _folder: tempfile::TempDir,
    pub home: PathBuf,
    /// Added to the environment of each program that the test starts.
    pub variables: Vec<(String, String)>,
    /// The value of `BULKHEAD_ENGINE`. It is apart from `variables`, so that no test can lose it.
    engine: Option<&'static str>,
    /// Whether a test that was written for the native engine is running under the portable one.
    is_adapted: bool,
    /// The text that `config` was last given.
    tables: std::sync::Mutex<String>,
}

/// Returns the folder that `variable` names, or else the usual one. `tests/as-user` sets the
/// variable when it shows the folder where an ordinary user can read it.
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

/// The installation of Node that `tests/agents/install` chose, which holds `bin/node` and
/// `bin/npm`.
#[cfg(feature = "agents")]
pub fn node_folder() -> PathBuf {
    folder("E2E_NODE", || {
        agents_folder().join("bin/node").canonicalize().unwrap().ancestors().nth(2).unwrap().into()
    })
}

/// The seeds of a random test. `E2E_SEEDS=100` tries that many.
pub fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("E2E_SEEDS").map_or(2, |count| count.parse().unwrap())
}

/// A rule that stops a program, whichever action it raises.
pub fn forbid_program(program: &str) -> String {
    format!(
        r#"@id("no_{program}") @description("Not {program}.") forbid (principal,
        action in [Box::Action::"shell:exec", Box::Action::"shell:spawn"], resource)
        when {{ context.input.program == "{program}" }};"#
    )
}

/// The current test's full name, which the test runner gives to its thread.
fn test_name() -> String {
    std::thread::current().name().unwrap_or_default().into()
}

impl Drop for TestBox {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.assert_engine_of_every_box();
        }
    }
}

impl TestBox {
    /// Makes a box for the engine that `E2E_ENGINE` names. Its policy permits everything in the
    /// project, except reading `.env`.
    pub fn new() -> Self {
        engine::assert_runs_under_both_engines();
        if is_portable() {
            Self::with(Path::new("/var/tmp"), Some("portable"), true)
        } else {
            Self::native()
        }
    }

    /// Makes a box that has the default engine, whatever `E2E_ENGINE` says.
    pub fn native() -> Self {
        Self::with(&std::env::temp_dir(), None, false)
    }

    /// Makes a box for a test of the portable engine itself. It is not in `/tmp`, where some grants
    /// are refused.
    pub fn portable() -> Self {
        Self::with(Path::new("/var/tmp"), Some("portable"), false)
    }

    fn with(parent: &Path, engine: Option<&'static str>, is_adapted: bool) -> Self {
        // The space and the accent are here so that every test has them.
        let folder = tempfile::Builder::new().prefix("bulkhead é-").tempdir_in(parent).unwrap();
        let home = folder.path().canonicalize().unwrap();
        let test_box = Self {
            _folder: folder,
            home,
            variables: Vec::new(),
            engine,
            is_adapted,
            tables: Default::default(),
        };
        test_box.write("project/README.md", "Tides\n");
        test_box.write("project/.env", &format!("KEY={SECRET}\n"));
        test_box.write("project/scratch.txt", "scratch\n");
        test_box.config(BASH_AGENT).also(&[]);
        test_box
    }

    /// Writes `box.toml`, with these tables after the box's name, directory and policy file.
    pub fn config(&self, tables: &str) -> &Self {
        *self.tables.lock().unwrap() = tables.into();
        let tables = if self.is_adapted { adapted::adapt_config(tables) } else { tables.into() };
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

    /// Writes a policy that has only these rules.
    pub fn policy(&self, rules: &[&str]) -> &Self {
        self.write("policy.dw", &rules.join("\n"))
    }

    /// Writes the usual policy, with these rules added.
    pub fn also(&self, rules: &[&str]) -> &Self {
        self.policy(&[&[READ, WRITE, EXEC, SPAWN, NO_ENV], rules].concat())
    }

    /// Returns the absolute path of a file in the home, which all paths here are relative to.
    pub fn at(&self, path: &str) -> PathBuf {
        self.home.join(path)
    }

    /// Writes a file and its folders. A script is made executable.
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

    /// Prepares a program to run on the host, in this home and with none of the test runner's
    /// variables.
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

    /// Prepares `bulkhead VERB` with this box's config.
    pub fn command(&self, verb: &str, args: &[&str]) -> Command {
        let mut command = self.host(binary());
        command.args([verb, "--config", "box.toml"]).args(args);
        command
    }

    pub fn bulkhead(&self, verb: &str, args: &[&str]) -> Output {
        let output = Running::start(&mut self.command(verb, args)).finish();
        self.assert_engine(&self.at("state"));
        output
    }

    /// Runs a script in the box's shell.
    pub fn shell(&self, script: &str) -> Output {
        self.bulkhead("shell", &["-c", script])
    }

    /// Runs a script as the agent, which by default is [`BASH_AGENT`].
    pub fn agent(&self, script: &str) -> Output {
        if self.is_adapted && self.read("box.toml").contains(r#"["bash", "-c"]"#) {
            self.bulkhead("run", &["--", adapted::HAND_OVER, script])
        } else {
            self.bulkhead("run", &["--", script])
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

    /// Returns a service's entry in `bulkhead status`.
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

    /// Returns how often a service has been restarted, or `None` while it is not serving.
    pub fn restarts(&self, name: &str) -> Option<u64> {
        let service = self.service(name);
        if service["state"] == "serving" { service["restarts"].as_u64() } else { None }
    }

    /// Signals a service, and returns once another serves in its place.
    pub fn restart(&self, name: &str, signal: rustix::process::Signal) {
        let service = self.service(name);
        processes::signal(service["pid"].as_i64().unwrap() as i32, signal);
        eventually("the service is back", || self.restarts(name) > service["restarts"].as_u64());
    }

    /// Returns each logged decision as `<verdict> <caller> <action> <resource> <rule>`.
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

    /// Checks that the log has these decisions. In an adapted test the shell may stand for the
    /// agent.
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
