//! Boxes with no config: `bulkhead run -- COMMAND` in a project's folder.

mod account;
#[cfg(feature = "agents")]
mod agents;
#[cfg(target_os = "linux")]
mod ahead;
mod allow;
mod asking;
#[cfg(all(feature = "agents", target_os = "linux"))]
mod compat;
mod files;
mod git;
mod init;
mod kernel;
mod keys;
mod layers;
mod logins;
mod masking;
mod network;
mod out_of_reach;
mod pointers;
mod projects;
mod random_git;
mod registries;
mod remotes;
mod review;
mod settings;
mod sharing;
mod space;
mod start;
mod tmux;
mod unreviewed;

use std::process::Command;

use crate::clients::servers::{FOLDER, Fixture};
use crate::harness::{Output, Running, TestBox, binary, certify};

const NO_ENV_TEXT: &str = "[policy: secrets]: This file holds secrets.";
const MASK: &str = "masked-by-bulkhead";
/// It is long enough to be taken for a secret in an agent's settings.
const TOKEN: &str = "secret-of-a-gateway-70c3";
const NAMES: [&str; 24] = [
    "api.anthropic.com",
    "api.openai.com",
    "bedrock-runtime.us-west-2.amazonaws.com",
    "files.pythonhosted.org",
    "github.com",
    "index.crates.io",
    "index.rubygems.org",
    "nodejs.org",
    "other.test",
    "plugins.gradle.org",
    "proxy.golang.org",
    "pypi.org",
    "registry.npmjs.org",
    "registry.yarnpkg.com",
    "release-assets.githubusercontent.com",
    "repo.maven.apache.org",
    "repo.yarnpkg.com",
    "rubygems.org",
    "services.gradle.org",
    "static.crates.io",
    "static.rust-lang.org",
    "storage.googleapis.com",
    "sum.golang.org",
    "www.other.test",
];

/// A home with a project and a git identity, and nothing of Bulkhead's.
fn test_box() -> TestBox {
    let test_box = TestBox::new();
    test_box.outside("rm ../box.toml ../policy.dw").ok();
    test_box.write(".gitconfig", "[user]\nname = Test User\nemail = test@example.com\n");
    test_box
}

impl TestBox {
    fn set(&mut self, name: &str, value: &str) -> &mut Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// Prepares `bulkhead` with no config, in a folder of the home.
    fn in_folder(&self, folder: &str, args: &[&str]) -> Command {
        let mut command = self.host(binary());
        command.current_dir(self.at(folder)).args(args);
        command
    }

    fn here(&self, args: &[&str]) -> Output {
        Running::start(&mut self.in_folder("project", args)).finish()
    }

    fn script_in(&self, folder: &str, script: &str) -> Output {
        Running::start(&mut self.in_folder(folder, &["shell", "-c", script])).finish()
    }

    fn script(&self, script: &str) -> Output {
        self.script_in("project", script)
    }

    /// Starts the default box with an agent that runs each line that it is sent.
    fn start_here(&self) -> Running {
        self.start_in("project", &[] as &[&str])
    }

    fn start_in(&self, folder: &str, flags: &[impl AsRef<std::ffi::OsStr>]) -> Running {
        let serve =
            r#"while IFS= read -r line; do eval "$line" 2>&1 </dev/null; echo "[$?]"; done"#;
        let mut running = Running::start(
            self.in_folder(folder, &["run"]).args(flags).args(["bash", "-c", serve]),
        );
        running.ask("true");
        running
    }

    /// Each held change, as its verb and its path. This counts as showing them.
    fn held(&self) -> Vec<String> {
        let output = self.here(&["diff", "--json"]);
        let objects = output.ok().lines().map(|line| line.parse::<serde_json::Value>().unwrap());
        let held = objects.filter(|object| object["kind"] == "held");
        held.map(|it| {
            format!("{} {}", it["change"].as_str().unwrap(), it["path"].as_str().unwrap())
        })
        .collect()
    }

    /// Puts a script on `PATH` under an agent's name, so that it gets that agent's preset.
    fn stand_in_for(&mut self, agent: &str) -> &mut Self {
        self.write(&format!("bin/{agent}"), "#!/bin/bash\neval \"${@: -1}\"\n");
        let path = format!("{}:/usr/bin:/bin", self.at("bin").display());
        self.set("PATH", &path)
    }
}

/// One server, and the flags that make it answer for each of [`NAMES`]. So no test dials a real host.
struct Web {
    server: Fixture,
    flags: Vec<String>,
}

impl Web {
    fn start(test_box: &TestBox) -> Self {
        certify(test_box, FOLDER, &NAMES);
        let server = Fixture::web(test_box);
        let mapped = NAMES.map(|name| format!("--map-host={name}=127.0.0.1:{}", server.port));
        let root = format!("--ca-file={}", test_box.at(FOLDER).join("root.pem").display());
        Self { server, flags: [mapped.as_slice(), &[root]].concat() }
    }

    fn run(&self, test_box: &TestBox, verb: &str, args: &[&str]) -> Output {
        Running::start(test_box.in_folder("project", &[verb]).args(&self.flags).args(args)).finish()
    }

    fn script(&self, test_box: &TestBox, script: &str) -> Output {
        self.run(test_box, "shell", &["-c", script])
    }
}
