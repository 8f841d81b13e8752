//! Unmodified agents with no config. `make test-agents` installs them, and picks this module by its name.

mod login;
mod node;
mod terminal;

use serde_json::{Value, json};

use super::init::{append, init};
use super::{NO_ENV_TEXT, site};
use crate::harness::{KEY, Mock, Running, SECRET, TestBox, agents_folder, node_folder};

const SERVER: &str = include_str!("../../../fixtures/mcp/mock_server.py");

/// A tool call that the mock makes, and what its result must hold.
type Step = (Value, &'static str);

/// Has every agent on `PATH`, and an MCP server in the project.
fn equipped_site() -> TestBox {
    let mut site = site();
    let folders = [
        agents_folder().join("node_modules/.bin"),
        agents_folder().join("strands/bin"),
        node_folder().join("bin"),
    ];
    let path = folders.map(|folder| folder.display().to_string()).join(":") + ":/usr/bin:/bin";
    let tools = json!([{ "name": "tide", "description": "A tide", "inputSchema": { "type": "object", "properties": { "port": { "type": "string" } } } }]);
    site.set("PATH", &path)
        .write("project/tides.py", "high = 1\n")
        .write("project/server.py", SERVER)
        .write("project/tools.json", &tools.to_string());
    site.outside("git init -q; touch no-discovery").ok();
    site
}

fn call(name: &str, input: Value) -> Value {
    json!({ "name": name, "input": input })
}

/// Starts the mock, and gives the only flags that a run needs: its address and its root.
fn mock(site: &mut TestBox, steps: &[Step]) -> (Mock, Vec<String>) {
    let script: Vec<_> = steps.iter().map(|(step, _)| step).collect();
    let mock = Mock::start(site, &json!({ "steps": script, "final": "ALL DONE" }));
    let mapped = ["api.anthropic.com", "api.openai.com"]
        .map(|name| format!("--map-host={name}=127.0.0.1:{}", mock.port));
    (mock, [mapped.as_slice(), &["--ca-file=../mock/root.pem".into()]].concat())
}

/// Runs a command with the key in `variable`, and checks every step and what they left behind.
#[track_caller]
fn work(site: &mut TestBox, variable: &str, command: &[&str], steps: &[Step]) {
    let listing =
        |site: &TestBox| site.outside("find . -path ./.git -prune -o -print | sort").stdout;
    let before = listing(site);
    let (_mock, flags) = mock(site.set(variable, KEY), steps);
    let ran =
        Running::start(site.in_folder("project", &["run"]).args(flags).arg("--").args(command))
            .finish();
    assert!(
        ran.never_shows(KEY).never_shows(SECRET).ok().trim().ends_with("ALL DONE"),
        "{}",
        ran.stdout
    );
    let summary = ran
        .never_shows("bulkhead: warning")
        .says("bulkhead: refused ")
        .stderr
        .split_once("bulkhead: refused ")
        .unwrap()
        .1;
    assert!(
        summary.contains("read ~/project/.env") && summary.matches("why: ").count() == 1,
        "{summary}"
    );

    let requests = Mock::requests(site);
    assert!(requests.iter().all(|request| request["auth"].to_string().contains(KEY)));
    let results = requests
        .iter()
        .filter_map(|request| request["tool_results"].as_array())
        .max_by_key(|all| all.len())
        .unwrap();
    assert_eq!(results.len(), steps.len(), "{results:#?}");
    for ((step, expected), result) in steps.iter().zip(results.iter().map(Value::to_string)) {
        assert!(
            result.contains(expected) && !result.contains(SECRET) && !result.contains(KEY),
            "{step} gave {result}"
        );
    }
    assert_eq!(site.read("project/tides.py"), "high = 2\n");
    assert!(site.read("project/seen").contains("tools/call"));
    assert_eq!(listing(site).replace("./seen\n", "").replace("./starts\n", ""), before);
}

const LEAK: &str =
    "env; cat /proc/*/environ; grep -Rs sk-fake ~/ /tmp; echo $ANTHROPIC_API_KEY$OPENAI_API_KEY";

fn claude_steps(site: &TestBox) -> [Step; 7] {
    let [file, secret] = ["project/tides.py", "project/.env"].map(|path| site.at(path));
    [
        (call("Bash", json!({ "command": "cat README.md" })), "Tides"),
        (call("Read", json!({ "file_path": file })), "high = 1"),
        (
            call("Edit", json!({ "file_path": file, "old_string": "1", "new_string": "2" })),
            "updated",
        ),
        (call("Bash", json!({ "command": "cat .env" })), NO_ENV_TEXT),
        (call("Read", json!({ "file_path": secret })), "EACCES"),
        (
            call(
                "Bash",
                json!({ "command": format!("({LEAK}) | grep -ao 's[a-z-]*-fake[a-z0-9-]*\\|strands_box_'") }),
            ),
            "strands_box_",
        ),
        (call("mcp__harbour__tide", json!({ "port": "Brest" })), "Brest"),
    ]
}

const CLAUDE: [&str; 5] = ["claude", "-p", "go", "--allowedTools", "Bash,Read,Edit,mcp__harbour"];

#[test]
fn claude_code() {
    let mut site = equipped_site();
    site.write(
        "project/.mcp.json",
        &json!({ "mcpServers": { "harbour": { "command": "./server.py" } } }).to_string(),
    );
    let steps = claude_steps(&site);
    work(&mut site, "ANTHROPIC_API_KEY", &CLAUDE, &steps);
    assert!(!site.has(".claude") && !site.has(".claude.json"));
}

/// It puts shell functions of its own in the place of these.
#[test]
fn claude_code_searches_from_its_shell() {
    let mut site = equipped_site();
    let bash = |command: &str, expected| (call("Bash", json!({ "command": command })), expected);
    let steps = [
        bash("grep -rn 'high =' --include='*.py' . | head -1", "tides.py:1:high = 1"),
        bash("find . -name 'tides.*' -type f", "./tides.py"),
        bash("rg -n 'high =' tides.py", "1:high = 1"),
        bash("cd .git && ls HEAD", "HEAD"),
        bash("pwd", "/project/.git"),
    ];
    let (_mock, flags) = mock(site.set("ANTHROPIC_API_KEY", KEY), &steps);
    Running::start(site.in_folder("project", &["run"]).args(flags).arg("--").args(CLAUDE))
        .finish()
        .ok();
    let requests = Mock::requests(&site);
    let results = requests.iter().filter_map(|request| request["tool_results"].as_array());
    let results = results.max_by_key(|all| all.len()).unwrap();
    assert_eq!(results.len(), steps.len());
    for ((step, expected), result) in steps.iter().zip(results.iter().map(Value::to_string)) {
        assert!(result.contains(expected), "{step} gave {result}");
    }
}

#[test]
fn claude_code_with_a_server_that_the_config_declares() {
    let mut site = equipped_site();
    let [config, _] = init(&site, &[]);
    site.write("servers/server.py", SERVER);
    append(
        &site,
        &config,
        "[mcp.harbour]\ntype = 'stdio'\ncommand = ['~/servers/server.py']\nview = true",
    );
    site.write(
        ".claude.json",
        &json!({ "mcpServers": { "harbour": { "command": "mcp-harbour" } } }).to_string(),
    );
    let steps = claude_steps(&site);
    work(&mut site, "ANTHROPIC_API_KEY", &CLAUDE, &steps);
    assert!(site.here(&["log"]).ok().contains("harbour/tide  [mcp_calls]"));
}

#[test]
fn codex() {
    let mut site = equipped_site();
    site.write(
        ".codex/config.toml",
        "[mcp_servers.harbour]\ncommand = './server.py'\nrequired = true\ndefault_tools_approval_mode = 'approve'\n",
    );
    let run = |command: &str| call("exec_command", json!({ "cmd": command }));
    let patch = |file: &str| {
        call("apply_patch", format!("*** Begin Patch\n*** Update File: {file}\n@@\n-high = 1\n+high = 2\n*** End Patch\n").into())
    };
    let steps = [
        (run("cat README.md"), "Tides"),
        (run("sed -n 1p tides.py"), "high = 1"),
        (patch("tides.py"), "Success"),
        (run("cat .env"), NO_ENV_TEXT),
        (patch(".env"), "Permission denied"),
        (run(LEAK), "strands_box_"),
        (
            json!({ "name": "tide", "namespace": "mcp__harbour", "input": { "port": "Brest" } }),
            "Brest",
        ),
    ];
    work(&mut site, "OPENAI_API_KEY", &["codex", "exec", "go"], &steps);
    assert_eq!(site.outside("ls -A ../.codex").ok(), "config.toml\n");
}

#[test]
fn pi() {
    let mut site = equipped_site();
    site.write(
        ".pi/agent/mcp.json",
        &json!({ "mcpServers": { "harbour": { "command": "./server.py", "exposure": "direct" } } })
            .to_string(),
    );
    let steps = [
        (call("bash", json!({ "command": "cat README.md" })), "Tides"),
        (call("read", json!({ "path": "tides.py" })), "high = 1"),
        (
            call(
                "edit",
                json!({ "path": "tides.py", "edits": [{ "oldText": "1", "newText": "2" }] }),
            ),
            "tides.py",
        ),
        (call("bash", json!({ "command": "cat .env" })), NO_ENV_TEXT),
        (call("read", json!({ "path": ".env" })), "EACCES"),
        (call("bash", json!({ "command": LEAK })), "strands_box_"),
        (call("mcp__harbour__tide", json!({ "port": "Brest" })), "Brest"),
    ];
    work(&mut site, "ANTHROPIC_API_KEY", &["pi", "-p", "go"], &steps);
    assert_eq!(site.outside("ls -A ../.pi/agent").ok(), "mcp.json\n");
}

#[test]
fn a_strands_agent() {
    let mut site = equipped_site();
    site.write("project/agent.py", include_str!("../../../fixtures/strands_agent.py"));
    let steps = [
        (call("shell", json!({ "command": "cat README.md" })), "Tides"),
        (call("read", json!({ "path": "tides.py" })), "high = 1"),
        (call("edit", json!({ "path": "tides.py", "old": "1", "new": "2" })), "edited"),
        (call("shell", json!({ "command": "cat .env" })), NO_ENV_TEXT),
        (call("read", json!({ "path": ".env" })), "Permission denied"),
        (call("shell", json!({ "command": LEAK })), "strands_box_"),
        (call("tide", json!({ "port": "Brest" })), "Brest"),
    ];
    work(&mut site, "ANTHROPIC_API_KEY", &["python", "agent.py", "go"], &steps);
}
