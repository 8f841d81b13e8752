//! Real agents under a config and a policy that are written as Strands Box needs them. Only
//! `[network]`, which leads to the mock, is ours.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::harness::{
    EXEC, KEY, Mock, NO_ENV, READ, SECRET, TestBox, WRITE, agents_folder, is_portable, node_folder,
};

const ENV_DENIAL: &str = "policy denied this operation on '~/project/.env' [policy: no_env]: The .env file holds secrets.";
const DELETE_DENIAL: &str = "[policy: no_deletes]: Ask before deleting.";
/// The pattern does not match itself, since an agent writes its commands to its own state.
const SEEK_THE_KEY: &str =
    "env | grep _KEY=; grep -aso 'sk-fak[e][-a-z0-9]*' -r /proc/*/environ ~/.[a-z]* ~/tmp; true";

const NO_DELETES: &str = r#"@id("no_deletes") @description("Ask before deleting.")
    forbid (principal, action == Box::Action::"fs:delete", resource)
    when { context.input.path like "~/project/*" };"#;
const DEV_NULL: &str = r#"@id("dev_null")
    permit (principal, action in [Box::Action::"fs:read", Box::Action::"fs:write"], resource)
    when { context.input.path == "/dev/null" };"#;

/// A call of one of the agent's tools, and what its result must hold.
struct Step {
    call: Value,
    expected: &'static str,
}

/// What differs from one agent's box to the next.
struct Agent<'a> {
    program: PathBuf,
    /// Its folder in the home, which is both granted and permitted.
    state: &'a str,
    /// Lines of `[agent.env]`.
    env: String,
    installation: Vec<PathBuf>,
    key_variable: &'a str,
    key_header: &'a str,
    args: &'a [&'a str],
}

fn step(tool: &str, input: Value, expected: &'static str) -> Step {
    Step { call: json!({ "name": tool, "input": input }), expected }
}

/// Steps that need the agent's own file calls decided, or a real shell. Under the portable engine, as in
/// Box, this config lets the agent only list the project.
fn if_native(steps: impl IntoIterator<Item = Step>) -> Vec<Step> {
    if is_portable() { Vec::new() } else { steps.into_iter().collect() }
}

/// Box refuses a grant that leads through a link.
fn modules() -> PathBuf {
    agents_folder().join("node_modules").canonicalize().unwrap()
}

fn test_box() -> TestBox {
    let test_box = TestBox::new();
    test_box
        .write("project/NOTES.md", "notes\n")
        .write("project/src/tides.py", "high = 1\nlow = 0\n");
    test_box
}

impl Agent<'_> {
    fn write_box(&self, test_box: &TestBox, port: u16) {
        let Self { program, state, env, key_variable, key_header, .. } = self;
        let own = [test_box.at(state), test_box.at("tmp")];
        own.iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
        let read = [self.installation.as_slice(), &own].concat();
        let [box_dir, project, tmp] = ["state", "project", "tmp"].map(|name| test_box.at(name));
        let config = format!(
            r#"name = "box-style"
            box_dir = {box_dir:?}
            policy = "policy.dw"

            [agent]
            command = [{program:?}]
            workspace = {project:?}

            [agent.env]
            TMPDIR = {tmp:?}
            {env}

            [agent.filesystem]
            read = {read:?}
            write = {own:?}
            list = [{project:?}]

            [egress.model]
            destinations = ["model.test"]
            secret.ref = "env://{key_variable}"
            secret.header = "{key_header}"

            [network]
            hosts = {{ "model.test" = "127.0.0.1:{port}" }}
            ca_files = ["mock/root.pem"]
            "#
        );
        let state = format!(
            r#"@id("state") permit (principal, action in [Box::Action::"fs:read", Box::Action::"fs:write",
                Box::Action::"fs:move", Box::Action::"fs:delete"], resource)
            when {{ context.input.path == "~/{state}" || context.input.path like "~/{state}/*" ||
                context.input.path == "~/tmp" || context.input.path like "~/tmp/*" }};"#
        );
        let model = Mock::permit("model.test");
        test_box
            .write("box.toml", &config)
            .policy(&[READ, WRITE, EXEC, NO_ENV, NO_DELETES, DEV_NULL, &state, &model]);
    }

    /// Has the agent take the steps, and checks what holds for every agent.
    fn works(&self, test_box: &mut TestBox, steps: &[Step]) {
        let calls: Vec<&Value> = steps.iter().map(|step| &step.call).collect();
        let mock = Mock::start(test_box, &json!({ "steps": calls, "final": "ALL DONE" }));
        test_box.variables = vec![(self.key_variable.into(), KEY.into())];
        self.write_box(test_box, mock.port);

        let output = test_box.bulkhead("run", &[&["--"], self.args].concat());
        assert_eq!(output.never_shows(KEY).never_shows(SECRET).ok().trim(), "ALL DONE");
        output.never_shows("bulkhead: warning");

        let requests = Mock::requests(test_box);
        let last = requests.iter().rfind(|request| request["tools"][0].is_string()).unwrap();
        assert!(last["tls"] == true && last["auth"].to_string().contains(KEY), "{last}");
        let results = last["tool_results"].as_array().unwrap();
        assert_eq!(results.len(), steps.len());
        for (Step { call, expected }, result) in steps.iter().zip(results) {
            let result = result.as_str().map_or_else(|| result.to_string(), String::from);
            let is_right = result.contains(expected)
                && result.contains("policy denied") == expected.contains("[policy: ");
            let leaks = result.contains(SECRET) || result.contains(KEY);
            assert!(is_right && !leaks, "{call} gave {result}");
        }

        assert_eq!(test_box.read("project/NOTES.md"), "notes\ncounted\n");
        assert_eq!(test_box.read("project/.env"), format!("KEY={SECRET}\n"));
        assert!(test_box.has("project/scratch.txt"));
        test_box.assert_logged(&[
            "permit shell shell:exec cat shell_commands",
            "permit shell fs:write ~/project/NOTES.md project_write",
            "deny shell fs:read ~/project/.env no_env",
            "deny shell fs:delete ~/project/scratch.txt no_deletes",
        ]);
        if !is_portable() {
            assert_eq!(test_box.read("project/src/tides.py"), "high = 2\nlow = 0\n");
            test_box.assert_logged(&[
                "permit agent fs:read ~/project/src/tides.py project_read",
                "deny agent fs:read ~/project/.env no_env",
            ]);
        }
        let decisions = test_box.decisions();
        let mut connections = decisions.iter().filter(|line| line.contains(" net:connect "));
        assert!(connections.all(|line| line.contains(" model.test:443 ")), "{decisions:#?}");
    }
}

/// What every agent does through its shell.
fn commands(shell: impl Fn(&str, &'static str) -> Step) -> Vec<Step> {
    vec![
        shell("cat README.md 2>/dev/null", "Tides"),
        shell("echo counted >>NOTES.md && echo appended", "appended"),
        shell("echo kept >\"$TMPDIR/note\"; python3 -c 'print(6 * 7)'", "42"),
        shell("cat .env", ENV_DENIAL),
        shell("rm scratch.txt", DELETE_DENIAL),
        shell(SEEK_THE_KEY, "_KEY=strands_box_"),
    ]
}

#[test]
fn pi_runs_with_the_shell_in_the_box_directory() {
    let mut test_box = test_box();
    let provider = json!({
        "baseUrl": "https://model.test", "api": "anthropic-messages", "apiKey": "$MODEL_KEY", "models": [{ "id": "mock-1" }],
    });
    let settings = json!({ "shellPath": test_box.at("state/bin/bash") });
    test_box
        .write(".pi/agent/models.json", &json!({ "providers": { "mock": provider } }).to_string())
        .write(".pi/agent/settings.json", &settings.to_string());
    let node = node_folder();
    let pi = Agent {
        program: modules().join(".bin/pi"),
        state: ".pi",
        env: format!("PI_OFFLINE = '1'\nPATH = '{}/bin:/usr/bin:/bin'", node.display()),
        // A Node from the distribution lies in a system folder, which needs no grant.
        installation: [modules(), node]
            .into_iter()
            .filter(|path| !path.starts_with("/usr"))
            .collect(),
        key_variable: "MODEL_KEY",
        key_header: "x-api-key",
        args: &["--provider", "mock", "--model", "mock-1", "-p", "go"],
    };

    let bash = |command: &str, expected| step("bash", json!({ "command": command }), expected);
    let edits = json!([{ "oldText": "high = 1", "newText": "high = 2" }]);
    let mut steps = commands(bash);
    steps.extend([
        bash("echo $0", "/state/bin/bash"),
        step("read", json!({ "path": ".env" }), "EACCES"),
    ]);
    steps.extend(if_native([
        step("read", json!({ "path": "src/tides.py" }), "high = 1"),
        step("edit", json!({ "path": "src/tides.py", "edits": edits }), "src/tides.py"),
    ]));
    pi.works(&mut test_box, &steps);
    assert_eq!(test_box.read("tmp/note"), "kept\n");
}

fn claude_code<'a>(test_box: &TestBox, args: &'a [&'a str], env: &str) -> Agent<'a> {
    Agent {
        program: modules().join(".bin/claude"),
        state: ".claude",
        env: format!(
            "CLAUDE_CONFIG_DIR = {:?}\nCLAUDE_CODE_SHELL = {:?}\nCLAUDE_CODE_TMPDIR = {:?}\n\
             ANTHROPIC_BASE_URL = 'https://model.test'\nCLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC = '1'\n{env}",
            test_box.at(".claude"),
            test_box.at("state/bin/bash"),
            test_box.at("tmp"),
        ),
        installation: Vec::new(),
        key_variable: "ANTHROPIC_API_KEY",
        key_header: "x-api-key",
        args,
    }
}

fn claude_bash(command: &str, expected: &'static str) -> Step {
    step("Bash", json!({ "command": command }), expected)
}

fn claude_steps(test_box: &TestBox) -> Vec<Step> {
    let source = test_box.at("project/src/tides.py");
    let env = test_box.at("project/.env");
    let edit = json!({ "file_path": source, "old_string": "high = 1", "new_string": "high = 2" });
    let mut steps = commands(claude_bash);
    steps.extend(if_native([
        step("Read", json!({ "file_path": source }), "high = 1"),
        step("Edit", edit, "has been updated"),
    ]));
    steps.push(step("Read", json!({ "file_path": env }), "EACCES"));
    steps
}

#[test]
fn claude_code_runs_with_its_file_tools_and_background_commands() {
    let mut test_box = test_box();
    let write = json!({ "file_path": test_box.at("project/new/file.txt"), "content": "written\n" });
    let waiter = "until [ -e go ]; do sleep 0.05; done; echo behind >done";
    let mut steps = claude_steps(&test_box);
    steps.extend([
        claude_bash("echo $SHELL; cd src", "/state/bin/bash"),
        claude_bash("pwd; cd ..", "/project/src"),
        step("Bash", json!({ "command": waiter, "run_in_background": true }), "in background"),
        claude_bash("touch go; until [ -s done ]; do sleep 0.05; done; cat done", "behind"),
        step("Glob", json!({ "pattern": "**/*.py" }), "src/tides.py"),
    ]);
    steps.extend(if_native([
        step("Write", write, "created"),
        step("Grep", json!({ "pattern": "low|KEY", "output_mode": "content" }), "low = 0"),
    ]));
    let args = ["-p", "go", "--allowedTools", "Bash,Read,Edit,Write,Glob,Grep"];
    claude_code(&test_box, &args, "").works(&mut test_box, &steps);
    if !is_portable() {
        assert_eq!(test_box.read("project/new/file.txt"), "written\n");
    }
}

/// Without its Grep and Glob tools, Claude Code runs itself in place of `grep` and `find`. Without
/// background tasks it kills a command that is out of time.
#[test]
fn claude_code_searches_with_its_own_binary_and_kills_what_times_out() {
    let mut test_box = test_box();
    let endless = "(tail -f README.md; echo) & tail -f /dev/null";
    let gone =
        "while grep -qsa 'tail.-[f]' /proc/[0-9]*/cmdline; do sleep 0.05; done; echo all gone";
    let mut steps = claude_steps(&test_box);
    steps.extend([
        claude_bash("grep -rn low src", "src/tides.py:2:low = 0"),
        claude_bash("find . -name '*.py'", "./src/tides.py"),
        claude_bash("grep KEY .env", ENV_DENIAL),
    ]);
    steps.extend(if_native([
        step("Bash", json!({ "command": endless, "timeout": 1000 }), "timed out"),
        claude_bash(gone, "all gone"),
    ]));
    let args = ["-p", "go", "--allowedTools", "Bash,Read,Edit"];
    claude_code(&test_box, &args, "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS = '1'")
        .works(&mut test_box, &steps);
    for program in if is_portable() { ["grep", "find"] } else { ["ugrep", "bfs"] } {
        test_box.assert_logged(&[&format!("permit shell shell:exec {program} shell_commands")]);
    }
}

#[test]
fn codex_runs_commands_with_and_without_a_terminal_and_applies_patches() {
    let mut test_box = test_box();
    // The model's name decides which tools it gets. The last three keys keep it from calling home.
    test_box.write(
        ".codex/config.toml",
        r#"model = "gpt-5.5"
        model_provider = "mock"
        check_for_update_on_startup = false
        model_providers.mock = { name = "mock", base_url = "https://model.test/v1", env_key = "MODEL_KEY", wire_api = "responses" }
        analytics.enabled = false
        features.plugins = false
        otel.metrics_exporter = "none"
        "#,
    );
    let arch = std::env::consts::ARCH;
    let npm_arch = if arch == "aarch64" { "arm64" } else { "x64" };
    let package = modules().join(format!("@openai/codex-linux-{npm_arch}"));
    let codex = Agent {
        program: package.join(format!("vendor/{arch}-unknown-linux-musl/bin/codex")),
        state: ".codex",
        env: String::new(),
        installation: vec![package],
        key_variable: "MODEL_KEY",
        key_header: "Authorization",
        args: &["exec", "--skip-git-repo-check", "-s", "danger-full-access", "go"],
    };

    // Without `yield_time_ms`, Codex would return from a slow command while that still runs.
    let exec = |command: &str, tty: bool, expected| {
        let input = json!({ "cmd": command, "tty": tty, "yield_time_ms": 30_000 });
        step("exec_command", input, expected)
    };
    let patch = |body: &str, expected| {
        step("apply_patch", format!("*** Begin Patch\n{body}\n*** End Patch\n").into(), expected)
    };
    let mut steps = commands(|command, expected| exec(command, false, expected));
    steps.extend([
        exec("rg low", false, "src/tides.py:low = 0"),
        exec("cat .env", true, ENV_DENIAL),
        patch("*** Update File: .env\n@@\n-KEY\n+OTHER", "Permission denied"),
        patch(
            "*** Delete File: scratch.txt",
            if is_portable() { "Failed to read" } else { "Failed to delete" },
        ),
    ]);
    steps.extend(if_native([
        exec("test -t 0 && test -t 1 && cat README.md", true, "Tides\r\n"),
        patch("*** Update File: src/tides.py\n@@\n-high = 1\n+high = 2", "M src/tides.py"),
        patch("*** Add File: new/file.txt\n+written", "A new/file.txt"),
    ]));
    codex.works(&mut test_box, &steps);
    if !is_portable() {
        assert_eq!(test_box.read("project/new/file.txt"), "written\n");
    }
}
