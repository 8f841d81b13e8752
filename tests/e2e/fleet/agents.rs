//! The SDK's wheel, built and installed outside the checkout, under a real Strands agent.

use std::net::TcpListener;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{
    KEY, Mock, NO_DELETES, Running, SECRET, TestBox, agents_folder, binary, eventually, processes,
};

const QUIET_AFTER_README: &str = r#"@id("quiet") @description("Nothing is written after the README was read.")
    forbid (principal, action == Box::Action::"fs:write", resource)
    when temporal { formerly within 1h Box::Action::"fs:read"::allowed{
        input.path: "~/project/README.md", input.operation: Box::FsReadOperation::"read_content" } };"#;

fn install(test_box: &TestBox) {
    macro_rules! copy {
        ($($name:literal),*) => { $(test_box.write(concat!("sdk/", $name), include_str!(concat!("../../../deploy/sdk/", $name)));)* };
    }
    copy!(
        "pyproject.toml",
        "bulkhead_sandbox/__init__.py",
        "bulkhead_sandbox/_box.py",
        "bulkhead_sandbox/_job.py",
        "bulkhead_sandbox/_sandbox.py",
        "bulkhead_sandbox/py.typed"
    );
    let script = format!(
        "cd ../sdk && PYTHONPATH='{}/python' python3 -m flit_core.wheel && python3 -m pip install -q --no-index --no-deps --target ../lib dist/*.whl && cd .. && rm -r sdk",
        agents_folder().display()
    );
    test_box.outside(&script).ok();
    assert!(test_box.has("lib/bulkhead_sandbox/py.typed"));
}

fn python(test_box: &TestBox, script: &str) -> Command {
    let mut command =
        test_box.write("main.py", script).host(agents_folder().join("strands/bin/python"));
    command.env("PATH", format!("{}:/usr/bin:/bin", binary().parent().unwrap().display()));
    command.env("PYTHONPATH", test_box.at("lib")).arg("main.py");
    command
}

fn start_model(test_box: &mut TestBox, steps: &[Value]) -> Mock {
    let mock = Mock::start(test_box, &json!({ "steps": steps, "final": "ALL DONE" }));
    test_box.variables.extend([
        ("ANTHROPIC_API_KEY".into(), KEY.into()),
        ("ANTHROPIC_BASE_URL".into(), format!("http://127.0.0.1:{}", mock.port)),
    ]);
    mock
}

fn shell(command: &str) -> Value {
    json!({ "name": "sandbox_shell", "input": { "command": command } })
}

#[test]
fn a_strands_agent_uses_its_shell_and_editor_and_a_history_rule_holds_across_its_calls() {
    let mut test_box = TestBox::new();
    install(&test_box);
    let notes = test_box.at("project/new/notes.md");
    let env = test_box.at("project/.env");
    let editor = |input: Value| json!({ "name": "sandbox_file_editor", "input": input });
    let edit = |old: &str| {
        editor(
            json!({ "command": "str_replace", "path": notes, "old_str": old, "new_str": format!("{old}er") }),
        )
    };
    let steps = [
        editor(json!({ "command": "create", "path": notes, "file_text": "high\n" })),
        edit("high"),
        editor(json!({ "command": "view", "path": env })),
        shell("cat new/notes.md README.md"),
        edit("higher"),
        shell("echo >late"),
    ];
    let _mock = start_model(&mut test_box, &steps);
    let script = "import json
from bulkhead_sandbox import BulkheadSandbox
from strands import Agent
from strands.models.anthropic import AnthropicModel
with BulkheadSandbox('box.toml') as sandbox:
    agent = Agent(model=AnthropicModel(model_id='mock-1', max_tokens=99), sandbox=sandbox, callback_handler=None)
    agent('go')
for block in (block for message in agent.messages for block in message['content']):
    if 'toolResult' in block:
        print(json.dumps(block['toolResult']))";
    let output = Running::start(&mut python(test_box.also(&[QUIET_AFTER_README]), script)).finish();
    let expected =
        ["success", "success", "[policy: no_env]", "Tides", "[policy: quiet]", "[policy: quiet]"];
    assert_eq!(
        output.never_shows(SECRET).ok().lines().count(),
        expected.len(),
        "{}",
        output.stdout
    );
    assert!(
        output.stdout.lines().zip(expected).all(|(result, text)| result.contains(text)),
        "{}",
        output.stdout
    );
    assert!(test_box.read("project/new/notes.md") == "higher\n" && !test_box.has("project/late"));
    test_box.bulkhead("status", &[]).says("not running");
}

#[test]
fn the_sandbox_streams_times_out_cancels_and_moves_files() {
    let test_box = TestBox::new();
    install(&test_box);
    let checks = include_str!("../../fixtures/use_sandbox.py");
    assert_eq!(
        Running::start(&mut python(
            test_box
                .also(&[&NO_DELETES
                    .replace(';', r#" when { context.input.path like "*/scratch.txt" };"#)]),
            checks
        ))
        .finish()
        .ok(),
        "checked\n"
    );
    assert!(test_box.has("project/scratch.txt") && !test_box.has("project/survived"));
}

#[test]
fn the_agentcore_example_has_a_box_for_each_conversation_and_keeps_its_limits() {
    let steps = [shell("echo x >>count"), shell("echo x >>count"), shell("sleep 600")];
    let mut test_box = super::test_box();
    install(&test_box);
    let _mock = start_model(&mut test_box, &steps);
    for (flags, reason, calls) in [
        ("--model-calls 1", "limit_turns", 1),
        ("--tokens 20", "limit_total_tokens", 2),
        ("--tool-calls 1", "limit_tool_calls", 1),
        ("--seconds 5", "limit_time", 2),
    ] {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut command =
            python(&test_box, include_str!("../../../deploy/sdk/examples/agentcore.py"));
        let mut server = Running::start(
            command.args(
                format!("template/box.toml --model mock-1 --conversations 2 --port {port} {flags}")
                    .split(' '),
            ),
        );
        server.expect_error("Uvicorn running");
        let invoke = |session: &str, body: &str| {
            let header = format!("X-Amzn-Bedrock-AgentCore-Runtime-Session-Id: {session}");
            test_box
                .outside(&format!("curl -s -H '{header}' -d '{body}' 127.0.0.1:{port}/invocations"))
        };
        let counts = || {
            test_box.outside("for file in ../tmp/*/project/count; do wc -l <\"$file\"; done").stdout
        };
        invoke("one", r#"{"prompt": "go"}"#).prints(reason);
        assert_eq!(counts(), format!("{calls}\n"), "{flags}");
        if reason == "limit_turns" {
            invoke("two", r#"{"prompt": "go"}"#).prints(reason);
            invoke("one", r#"{"prompt": "go on"}"#).prints(reason);
            assert!(["1\n2\n", "2\n1\n"].contains(&counts().as_str()));
            invoke("three", r#"{"prompt": "go"}"#).prints("too many conversations");
            invoke("one", "[").prints("error");
            test_box
                .outside(&format!("curl -s 127.0.0.1:{port}/ping"))
                .prints(r#"{"status":"Healthy"}"#);
        } else if reason == "limit_tool_calls" {
            let launcher = processes::descendants(server.pid())[0];
            processes::signal(launcher, Signal::KILL);
            eventually("the box is dead", || !processes::is_alive(launcher));
            invoke("one", r#"{"prompt": "go on"}"#).prints("box has stopped");
            assert_eq!(counts(), "");
            invoke("one", r#"{"prompt": "go"}"#).prints(reason);
            assert_eq!(counts(), "1\n");
        }
        processes::signal(server.pid(), Signal::TERM);
        server.wait();
        assert_eq!(test_box.outside("ls ../tmp").ok(), "");
    }
}
