//! What a server can reach from its own sandbox.

use super::{Client, Servers, Transport};
use crate::harness::{Mock, SECRET, Sink, forbid_program};

#[test]
fn a_server_has_its_own_files_and_environment_and_no_others() {
    let mut servers = Servers::new(&[
        ("docs", Transport::Stdio, "env.OWN = 'table'"),
        ("wiki", Transport::Stdio, ""),
    ]);
    servers.test_box.variables.push(("OPERATORS".into(), "1".into()));
    let mut client =
        Client::start(&mut servers.test_box.command("run", &["--", "AGENTS=1 mcp-docs"])).ready();
    assert_eq!(client.sh("echo $OWN ${OPERATORS-none} ${AGENTS-none}"), "table none none\n");
    assert_eq!(client.sh("echo kept >note; cat note"), "kept\n");
    assert_eq!(servers.test_box.read("servers/docs/note"), "kept\n");

    let others =
        ["project/README.md", "servers/wiki/tools.json", "policy.dw", "state/private/mcp/docs.log"];
    for path in others {
        let before = servers.test_box.read(path);
        let said =
            client.sh(&format!("exec 2>&1; cat '../../{path}'; echo changed >'../../{path}'"));
        assert!(said.starts_with("cat: ") && said.contains("No such file"), "{path}: {said}");
        assert_eq!(servers.test_box.read(path), before);
    }
    let commands = client.sh(r"cat /proc/[0-9]*/cmdline | tr '\0' ' '");
    assert!(commands.contains("mock-server docs") && !commands.contains("mcp-docs"), "{commands}");
    client.sh("mcp-wiki; mock-server wiki");
    assert_eq!(servers.starts("wiki"), "");
    client.finish().ok();
    servers.test_box.shell("cat ~/servers/docs/note").exits(1).says("No such file");
}

#[test]
fn with_view_a_server_sees_the_project_under_the_policy() {
    let servers = Servers::new(&[("docs", Transport::Stdio, "view = true")]);
    let mut client = servers.connect("docs");
    assert_eq!(client.sh("cd ../../project; cat README.md .env"), "Tides\n");
    client.finish().never_shows(SECRET).ok();
    assert!(!servers.log("docs").contains(SECRET));
    servers.test_box.assert_logged(&["deny mcp.docs fs:read ~/project/.env no_env"]);
}

#[test]
fn a_servers_commands_and_requests_are_decided() {
    let servers = Servers::docs(Transport::Stdio);
    let sink = Sink::start();
    let config = servers.test_box.read("box.toml");
    let hosts = sink.hosts(&["open.test", "closed.test"]);
    servers.test_box.write("box.toml", &config.replace("[network]\nhosts = {  }\n", &hosts));
    servers.rules(&[&Mock::permit("open.test"), &forbid_program("rm")]);
    let mut client = servers.connect("docs");
    assert_eq!(client.sh("curl -s http://open.test/"), "ok");
    assert!(client.sh("curl -s http://closed.test/").contains("[default-deny]"));
    assert!(sink.received("closed.test").is_empty());
    assert_eq!(client.sh("rm tools.json; echo $?"), "126\n");
    assert!(servers.test_box.has("servers/docs/tools.json"));
    client.finish().ok();
    assert!(servers.log("docs").contains("[policy: no_rm]"));
    servers.test_box.assert_logged(&["deny mcp.docs shell:exec rm no_rm"]);
}
