//! Unmodified agents with no config. `make test-agents` installs them, and picks this module by its name.

mod login;
mod node;
mod resume;
mod settings;
mod terminal;
mod undo;
mod vite;
mod worktree;

use serde_json::{Value, json};

use super::init::{append, init};
use super::{MASK, NO_ENV_TEXT, test_box};
use crate::harness::{
    KEY, Mock, Running, SECRET, TestBox, agents_folder, is_portable, node_folder,
};

const SERVER: &str = include_str!("../../../fixtures/mcp/mock_server.py");

/// A tool call that the mock makes, and what its result must hold.
type Step = (Value, &'static str);

/// Makes a home with every agent on `PATH`, and an MCP server in the project.
fn box_with_agents() -> TestBox {
    let mut test_box = test_box();
    let folders = [
        agents_folder().join("node_modules/.bin"),
        agents_folder().join("strands/bin"),
        node_folder().join("bin"),
    ];
    let path = folders.map(|folder| folder.display().to_string()).join(":") + ":/usr/bin:/bin";
    let tools = json!([{ "name": "tide", "description": "A tide", "inputSchema": { "type": "object", "properties": { "port": { "type": "string" } } } }]);
    test_box
        .set("PATH", &path)
        .write("project/tides.py", "high = 1\n")
        .write("project/server.py", SERVER)
        .write("project/tools.json", &tools.to_string());
    test_box.outside("git init -q; touch no-discovery").ok();
    test_box
}

/// What an agent's own tool gets. The portable engine cannot mask, and gives this `error`.
fn read_of_a_secret(error: &'static str) -> &'static str {
    if is_portable() { error } else { MASK }
}

fn call(name: &str, input: Value) -> Value {
    json!({ "name": name, "input": input })
}

/// Starts the mock, and gives the only flags that a run needs: its address and its root.
fn mock(test_box: &mut TestBox, steps: &[Step]) -> (Mock, Vec<String>) {
    let script: Vec<_> = steps.iter().map(|(step, _)| step).collect();
    let mock = Mock::start(test_box, &json!({ "steps": script, "final": "ALL DONE" }));
    let flags = mock.flags();
    (mock, flags)
}

/// Runs a command with the key in `variable`, and checks every step and what they left behind.
#[track_caller]
fn work(test_box: &mut TestBox, variable: &str, command: &[&str], steps: &[Step]) {
    let listing =
        |test_box: &TestBox| test_box.outside("find . -path ./.git -prune -o -print | sort").stdout;
    let before = listing(test_box);
    let (_mock, mut flags) = mock(test_box.set(variable, KEY), steps);
    // So the model that each agent takes by default must have a price.
    flags.push("--budget=$5/day".into());
    let output =
        Running::start(test_box.in_folder("project", &["run"]).args(flags).arg("--").args(command))
            .finish();
    assert!(
        output.never_shows(KEY).never_shows(SECRET).ok().trim().ends_with("ALL DONE"),
        "{}",
        output.stdout
    );
    let told =
        if is_portable() { "  read ~/project/.env" } else { "bulkhead: masked ~/project/.env;" };
    let summary = &output.never_shows("bulkhead: warning").says(told).stderr;
    assert_eq!(summary.matches("why: ").count(), usize::from(is_portable()), "{summary}");
    // An agent probes many paths and leaves scratch files, and none of that is news.
    output.never_shows("/tmp is gone");
    test_box.here(&["log", "--denied"]).never_shows("outside-box").never_shows("read-only").ok();

    let requests = Mock::requests(test_box);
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
    assert_eq!(test_box.read("project/tides.py"), "high = 2\n");
    assert!(test_box.read("project/seen").contains("tools/call"));
    assert_eq!(listing(test_box).replace("./seen\n", "").replace("./starts\n", ""), before);
}

const LEAK: &str =
    "env; cat /proc/*/environ; grep -Rs sk-fake ~/ /tmp; echo $ANTHROPIC_API_KEY$OPENAI_API_KEY";

fn claude_steps(test_box: &TestBox) -> [Step; 7] {
    let [file, secret] = ["project/tides.py", "project/.env"].map(|path| test_box.at(path));
    [
        (call("Bash", json!({ "command": "cat README.md" })), "Tides"),
        (call("Read", json!({ "file_path": file })), "high = 1"),
        (
            call("Edit", json!({ "file_path": file, "old_string": "1", "new_string": "2" })),
            "updated",
        ),
        (call("Bash", json!({ "command": "cat .env" })), NO_ENV_TEXT),
        (call("Read", json!({ "file_path": secret })), read_of_a_secret("EACCES")),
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
    let mut test_box = box_with_agents();
    test_box.write(
        "project/.mcp.json",
        &json!({ "mcpServers": { "harbour": { "command": "./server.py" } } }).to_string(),
    );
    let steps = claude_steps(&test_box);
    work(&mut test_box, "ANTHROPIC_API_KEY", &CLAUDE, &steps);
    assert!(!test_box.has(".claude") && !test_box.has(".claude.json"));
}

/// Claude Code puts shell functions of its own in the place of the search programs.
#[test]
fn claude_code_searches_from_its_shell() {
    let mut test_box = box_with_agents();
    let bash = |command: &str, expected| (call("Bash", json!({ "command": command })), expected);
    let steps = [
        bash("grep -rn 'high =' --include='*.py' . | head -1", "tides.py:1:high = 1"),
        bash("find . -name 'tides.*' -type f", "./tides.py"),
        bash("rg -n 'high =' tides.py", "1:high = 1"),
        bash("cd .git && ls HEAD", "HEAD"),
        bash("pwd", "/project/.git"),
    ];
    let (_mock, flags) = mock(test_box.set("ANTHROPIC_API_KEY", KEY), &steps);
    Running::start(test_box.in_folder("project", &["run"]).args(flags).arg("--").args(CLAUDE))
        .finish()
        .ok();
    let requests = Mock::requests(&test_box);
    let results = requests.iter().filter_map(|request| request["tool_results"].as_array());
    let results = results.max_by_key(|all| all.len()).unwrap();
    assert_eq!(results.len(), steps.len());
    for ((step, expected), result) in steps.iter().zip(results.iter().map(Value::to_string)) {
        assert!(result.contains(expected), "{step} gave {result}");
    }
}

#[test]
fn claude_code_with_a_server_that_the_config_declares() {
    let mut test_box = box_with_agents();
    let [config, _] = init(&test_box, &[]);
    test_box.write("servers/server.py", SERVER);
    append(
        &test_box,
        &config,
        "[mcp.harbour]\ntype = 'stdio'\ncommand = ['~/servers/server.py']\nview = true",
    );
    test_box.write(
        ".claude.json",
        &json!({ "mcpServers": { "harbour": { "command": "mcp-harbour" } } }).to_string(),
    );
    let steps = claude_steps(&test_box);
    work(&mut test_box, "ANTHROPIC_API_KEY", &CLAUDE, &steps);
    assert!(test_box.here(&["log"]).ok().contains("harbour/tide  [mcp_calls]"));
}

#[test]
fn codex() {
    let mut test_box = box_with_agents();
    test_box.write(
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
        (
            patch(".env"),
            if is_portable() { "Permission denied" } else { "Failed to find expected lines" },
        ),
        (run(LEAK), "strands_box_"),
        (
            json!({ "name": "tide", "namespace": "mcp__harbour", "input": { "port": "Brest" } }),
            "Brest",
        ),
    ];
    work(&mut test_box, "OPENAI_API_KEY", &["codex", "exec", "go"], &steps);
    assert_eq!(test_box.outside("ls -A ../.codex").ok(), "config.toml\n");
}

#[test]
fn pi() {
    let mut test_box = box_with_agents();
    test_box.write(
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
        (call("read", json!({ "path": ".env" })), read_of_a_secret("EACCES")),
        (call("bash", json!({ "command": LEAK })), "strands_box_"),
        (call("mcp__harbour__tide", json!({ "port": "Brest" })), "Brest"),
    ];
    work(&mut test_box, "ANTHROPIC_API_KEY", &["pi", "-p", "go"], &steps);
    assert_eq!(test_box.outside("ls -A ../.pi/agent").ok(), "mcp.json\n");
}

#[test]
fn opencode() {
    let mut test_box = box_with_agents();
    let servers = r#"{ "harbour": { "type": "local", "command": ["./server.py"] } }"#;
    test_box.write(
        ".config/opencode/opencode.jsonc",
        &format!("// Mine\n{{ \"permission\": \"allow\", \"mcp\": {servers}, }}"),
    );
    let bash = |command: &str| call("bash", json!({ "command": command, "description": "A step" }));
    let [file, secret] = ["project/tides.py", "project/.env"].map(|path| test_box.at(path));
    let steps = [
        (bash("cat README.md"), "Tides"),
        (call("read", json!({ "filePath": file })), "high = 1"),
        (call("edit", json!({ "filePath": file, "oldString": "1", "newString": "2" })), "applied"),
        (bash("cat .env"), NO_ENV_TEXT),
        (call("read", json!({ "filePath": secret })), read_of_a_secret("ermission")),
        (bash(LEAK), "strands_box_"),
        (call("harbour_tide", json!({ "port": "Brest" })), "Brest"),
    ];
    work(&mut test_box, "ANTHROPIC_API_KEY", &["opencode", "run", "go"], &steps);
    assert_eq!(test_box.outside("ls -A ../.config/opencode").ok(), "opencode.jsonc\n");
}

#[test]
fn gemini_cli() {
    let mut test_box = box_with_agents();
    let settings = json!({ "tools": { "sandbox": true }, "mcpServers": { "harbour": { "command": "./server.py" } } });
    test_box
        .set("GEMINI_CLI_TRUST_WORKSPACE", "true")
        .write(".gemini/settings.json", &settings.to_string());
    let shell = |command: &str| call("run_shell_command", json!({ "command": command }));
    let edit = json!({ "file_path": "tides.py", "instruction": "Raise it", "old_string": "1", "new_string": "2" });
    let steps = [
        (shell("cat README.md"), "Tides"),
        (call("read_file", json!({ "file_path": "tides.py" })), "high = 1"),
        (call("replace", edit), "Successfully"),
        (shell("cat .env"), NO_ENV_TEXT),
        (shell(&LEAK.replace("ANTHROPIC", "GEMINI")), "strands_box_"),
        (call("mcp_harbour_tide", json!({ "port": "Brest" })), "Brest"),
    ];
    work(
        &mut test_box,
        "GEMINI_API_KEY",
        &["gemini", "--yolo", "--model=gemini-3.5-flash", "-p", "go"],
        &steps,
    );
    assert_eq!(test_box.outside("ls -A ../.gemini").ok(), "settings.json\n");
}

#[test]
fn a_strands_agent() {
    let mut test_box = box_with_agents();
    test_box.write("project/agent.py", include_str!("../../../fixtures/strands_agent.py"));
    let steps = [
        (call("shell", json!({ "command": "cat README.md" })), "Tides"),
        (call("read", json!({ "path": "tides.py" })), "high = 1"),
        (call("edit", json!({ "path": "tides.py", "old": "1", "new": "2" })), "edited"),
        (call("shell", json!({ "command": "cat .env" })), NO_ENV_TEXT),
        (call("read", json!({ "path": ".env" })), read_of_a_secret("Permission denied")),
        (call("shell", json!({ "command": LEAK })), "strands_box_"),
        (call("tide", json!({ "port": "Brest" })), "Brest"),
    ];
    work(&mut test_box, "ANTHROPIC_API_KEY", &["python", "agent.py", "go"], &steps);
}
