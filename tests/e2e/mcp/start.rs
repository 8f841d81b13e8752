//! The ways to start a server.

use serde_json::json;

use super::{CALLS, Client, Servers, Transport, forbid_call};
use crate::harness::{EXEC, READ};

/// Python starts the words after it, and hands over its input and output.
const FROM_PYTHON: &str =
    "python3 -c 'import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))'";

fn start(servers: &Servers, caller: &str, words: &str) -> Client {
    let mut command = match caller {
        "agent" => servers.test_box.command("run", &["--", words]),
        "shell" => servers.test_box.command("shell", &["-c", words]),
        _ => servers.test_box.command("run", &["--", &format!("{FROM_PYTHON} {words}")]),
    };
    Client::start(&mut command)
}

#[test]
fn every_caller_starts_a_server_by_its_alias_or_by_its_command() {
    let servers = Servers::new(&[("docs", Transport::Stdio, ""), ("wiki", Transport::Stdio, "")]);
    for caller in ["agent", "shell", "python"] {
        for (name, words) in [("docs", "mcp-docs"), ("wiki", "mock-server wiki")] {
            println!("{caller}: {words}");
            let mut client = start(&servers, caller, words).ready();
            client.assert_works();
            client.finish().ok();
            servers.test_box.assert_logged(&[&format!("permit {caller} mcp:call {name}/echo mcp")]);
        }
    }
    assert_eq!(
        servers.starts("docs") + servers.starts("wiki").as_str(),
        "docs\n".repeat(3) + "wiki\n".repeat(3).as_str()
    );
}

#[test]
fn the_agent_starts_a_server_by_a_program_that_no_other_has() {
    let hint = "start the server as `mcp-<name>`";
    let servers = Servers::docs(Transport::Stdio);
    let mut client = start(&servers, "agent", "mock-server --other words").ready();
    client.assert_works();
    client.finish().ok();
    start(&servers, "shell", "mock-server --other words").finish().exits(2).says(hint);
    assert_eq!(servers.starts("docs"), "docs\n");

    let servers = Servers::new(&[("docs", Transport::Stdio, ""), ("wiki", Transport::Stdio, "")]);
    start(&servers, "agent", "mock-server --other words").finish().exits(2).says(hint);
    assert_eq!(servers.starts("docs") + servers.starts("wiki").as_str(), "");
}

#[test]
fn a_start_needs_a_permit() {
    let servers = Servers::docs(Transport::Stdio);
    servers.test_box.policy(&[READ, EXEC, CALLS]);
    for caller in ["agent", "shell", "python"] {
        for words in ["mcp-docs", "mock-server docs"] {
            let output = start(&servers, caller, words).finish();
            output
                .exits(125)
                .says("bulkhead: MCP server \"docs\" may not start: policy denied this operation")
                .says("[default-deny]");
            assert_eq!(output.stdout, "");
        }
    }
    assert_eq!(servers.starts("docs"), "");

    let permit = r#"@id("mock") permit (principal, action == Box::Action::"shell:spawn", resource)
        when { context.input.program == "mock-server" && context.input.args.contains("docs") };"#;
    servers.test_box.policy(&[READ, EXEC, CALLS, permit]);
    servers.connect("docs").assert_works();
}

#[test]
fn each_connection_has_its_own_process_and_its_own_caller() {
    let servers = Servers::docs(Transport::Stdio);
    let condition =
        r#"when { context.input.caller == "shell" && context.input.method == "tools/call" }"#;
    servers.rules(&[&forbid_call("not_the_shell", condition)]);
    let mut agent = servers.connect("docs");
    let mut shell = servers.joining("docs").ready();
    assert_eq!(servers.starts("docs"), "docs\ndocs\n");
    shell.call("echo", json!({ "text": "shell" })).assert_denied_by("not_the_shell");
    shell.finish().ok();
    agent.passes("echo", json!({ "text": "agent" }));
    assert_eq!(servers.arguments("echo", "text"), json!(["agent"]));
}

#[test]
fn a_pipeline_gets_its_replies_after_its_input_has_ended() {
    let servers = Servers::docs(Transport::Stdio);
    let ping = r#"{"jsonrpc": "2.0", "id": 7, "method": "ping"}"#;
    assert_eq!(servers.test_box.shell(&format!("echo '{ping}' | mcp-docs | jq .id")).ok(), "7\n");
    servers.test_box.write("project/ping.json", &format!("{ping}\n"));
    servers.test_box.shell("mcp-docs <ping.json >reply.json").ok();
    assert!(servers.test_box.read("project/reply.json").contains("\"result\""));
}

#[test]
fn a_command_that_two_servers_have_starts_neither() {
    let servers = Servers::docs(Transport::Stdio);
    let config = servers.test_box.read("box.toml");
    let table = config.split_once("[mcp.docs]").unwrap().1.split("\n[").next().unwrap();
    servers.test_box.write("box.toml", &format!("{config}\n[mcp.twin]{table}"));
    start(&servers, "shell", "mock-server docs")
        .finish()
        .exits(125)
        .says("run mcp-docs or mcp-twin");
    assert_eq!(servers.starts("docs"), "");
    start(&servers, "shell", "mcp-twin").ready().assert_works();
}
