//! The official Python client gets the same from a server in a box as it does with no box.

use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use super::{
    HOST, assert_same, configure, everything_over_http, node, package, package_grants, port,
    python_packages, remote_tables, test_box,
};
use crate::alone;
use crate::harness::{Output, Running, SECRET, TestBox, certify};
use crate::mcp::{CALLS, Client};

/// A script that takes the client on a tour. `target` is a URL or a command.
fn tour(test_box: &TestBox, name: &str, mode: &str, target: &str) -> String {
    test_box.write("project/sdk_client.py", include_str!("../../../fixtures/mcp/sdk_client.py"));
    format!("PYTHONPATH={:?} python3 -u sdk_client.py {name} {mode} {target}", python_packages())
}

/// Both runs must succeed alike, and show each of `parts`.
#[track_caller]
fn compare(direct: &Output, brokered: impl FnOnce() -> Output, parts: &[&str]) {
    for part in parts {
        assert!(direct.ok().contains(part), "no {part:?} in:\n{:.20000}", direct.stdout);
    }
    assert_same(direct.ok(), brokered().ok());
}

const EVERYTHING: &[&str] = &[
    "protocol \"2025-11-25\"",
    "Echo: é 🌊",
    "progress [[1.0, 3.0], [2.0, 3.0], [3.0, 3.0]]",
    "at six",
    "Name: Ada",
    "URI: file:///harbour",
    "The sum of 19 and 1 is 20.",
    "weather in Brest",
    "Resource 7: This is a plaintext resource",
    "cancelled true",
    "Echo: still here",
];

/// Declares server-everything, and returns the command that starts it with no box.
fn everything_on_stdio(test_box: &TestBox) -> String {
    let command = [node(), package("server-everything")];
    let read = package_grants();
    configure(
        test_box,
        &format!("[mcp.all]\ntype = 'stdio'\ncommand = {command:?}\nfilesystem.read = {read:?}\n"),
    );
    format!("{:?} {:?}", command[0], command[1])
}

#[test]
fn server_everything_behind_a_broker_that_runs_alone() {
    let test_box = test_box();
    let direct =
        test_box.outside(&tour(&test_box, "everything", "auto", &everything_on_stdio(&test_box)));
    let _decider = alone::start(&test_box, "decider");
    let broker = format!("{:?} --config ../box.toml all", alone::program("mcp"));
    compare(
        &direct,
        || test_box.outside(&tour(&test_box, "everything", "auto", &broker)),
        EVERYTHING,
    );
}

#[test]
fn server_everything_on_stdio() {
    let test_box = test_box();
    let direct =
        test_box.outside(&tour(&test_box, "everything", "auto", &everything_on_stdio(&test_box)));
    compare(
        &direct,
        || test_box.agent(&tour(&test_box, "everything", "auto", "mcp-all")),
        EVERYTHING,
    );
    test_box.assert_logged(&[
        "permit python mcp:call all/get-sum mcp",
        "permit python mcp:call all/sampling/createMessage mcp",
    ]);
}

#[test]
fn server_everything_over_http() {
    let test_box = test_box();
    let (_server, port) = everything_over_http(&test_box);
    configure(&test_box, &remote_tables(port));
    let script = |host: &str| tour(&test_box, "everything", "auto", &format!("http://{host}/mcp"));
    let direct = test_box.outside(&script(&format!("127.0.0.1:{port}")));
    compare(&direct, || test_box.agent(&script(HOST)), EVERYTHING);
    test_box.assert_logged(&[
        "permit agent mcp:call remote/get-sum mcp",
        "permit agent mcp:call remote/sampling/createMessage mcp",
    ]);
}

#[test]
fn server_filesystem() {
    let test_box = test_box();
    let large: String = (0..200_000).map(|number| format!("line {number}\n")).collect();
    test_box.write("data/tides.txt", "High at six\n").write("data/large.txt", &large);
    let command = [node(), package("server-filesystem"), test_box.at("data")];
    let read = [package_grants(), vec![test_box.at("data")]].concat();
    configure(
        &test_box,
        &format!(
            "[mcp.files]\ntype = 'stdio'\ncommand = {command:?}\n\
             filesystem = {{ read = {read:?}, write = ['data'] }}\n"
        ),
    );
    // The declared command is also what the client runs in the box.
    let words = command.map(|word| format!("'{}'", word.display())).join(" ");
    let script = tour(&test_box, "filesystem", "auto", &words);
    let direct = test_box.outside(&script);
    std::fs::remove_dir_all(test_box.at("data/notes")).unwrap();
    let parts = ["High at six", "+high é", "Access denied", "line 199999"];
    compare(direct.never_shows(SECRET), || test_box.agent(&script), &parts);
    assert_eq!(test_box.read("data/notes/final.txt"), "high é\n");
    test_box.assert_logged(&["permit python mcp:call files/write_file mcp"]);
}

#[test]
fn a_rule_on_a_real_servers_argument_reaches_the_official_client() {
    let test_box = test_box();
    everything_on_stdio(&test_box);
    let rule = r#"@id("small_sums") forbid (principal, action == all::Action::"get-sum", resource)
        when { context.input.b < 0 };"#;
    test_box.also(&[CALLS, rule]);
    let output = test_box.agent(&tour(&test_box, "everything", "auto", "mcp-all"));
    let refused = output.ok().lines().find(|line| line.starts_with("get-sum ")).unwrap();
    assert!(refused.contains("-32001") && refused.contains("[policy: small_sums]"), "{refused}");
    assert!(EVERYTHING.iter().all(|part| output.stdout.contains(part)), "{}", output.stdout);
}

const TIDES: &[&str] = &[
    "Brest é is by the sea",
    "Ada, at six, file:///harbour",
    "progress [[1.0, 3.0], [2.0, 3.0], [3.0, 3.0]]",
    "High tide in Brest",
    "the wait was cancelled",
];

/// The client's modes, and what shows that each had its effect.
const MODES: [(&str, &[&str]); 2] = [
    ("auto", &["protocol \"2026-07-28\"", "heard \"ToolsListChanged\""]),
    ("legacy", &["protocol \"2025-11-25\""]),
];

fn sdk_server(test_box: &TestBox) -> PathBuf {
    test_box.write("servers/sdk_server.py", include_str!("../../../fixtures/mcp/sdk_server.py"));
    test_box.at("servers/sdk_server.py")
}

#[test]
fn the_newest_protocol_on_stdio() {
    let test_box = test_box();
    let server = sdk_server(&test_box);
    let packages = python_packages();
    // A table may not set `PYTHONPATH`, and `-c` puts the working folder on the path.
    let run = "import runpy, sys; runpy.run_path(sys.argv.pop())";
    let command = ["/usr/bin/python3", "-c", run, server.to_str().unwrap()];
    configure(
        &test_box,
        &format!(
            "[mcp.tides]\ntype = 'stdio'\ncommand = {command:?}\nworkspace = {packages:?}\n\
             filesystem.read = [{packages:?}, 'servers']\n"
        ),
    );
    let unboxed = format!("env PYTHONPATH={packages:?} python3 ../servers/sdk_server.py");
    for (mode, parts) in MODES {
        let direct = test_box.outside(&tour(&test_box, "tides", mode, &unboxed));
        let brokered = || test_box.agent(&tour(&test_box, "tides", mode, "mcp-tides"));
        compare(&direct, brokered, &[TIDES, parts].concat());
    }
    test_box.assert_logged(&["permit python mcp:call tides/interview mcp"]);
}

#[test]
fn the_newest_protocol_over_https() {
    let test_box = test_box();
    certify(&test_box, "servers", &[HOST, "127.0.0.1"]);
    let mut command = test_box.host("python3");
    command.current_dir(test_box.at("servers")).env("PYTHONPATH", python_packages());
    let mut server = Running::start(command.arg(sdk_server(&test_box)).arg("https"));
    let port = port(&mut server);
    configure(&test_box, &(remote_tables(port) + "ca_files = ['servers/root.pem']\n"));
    for (mode, parts) in MODES {
        let script = |host: &str| tour(&test_box, "tides", mode, &format!("https://{host}/mcp"));
        let unboxed = script(&format!("127.0.0.1:{port}"));
        let direct = test_box.outside(&format!("SSL_CERT_FILE=../servers/root.pem {unboxed}"));
        compare(&direct, || test_box.agent(&script(HOST)), &[TIDES, parts].concat());
    }
    test_box.assert_logged(&["permit agent mcp:call remote/interview mcp"]);
}

#[test]
fn the_oldest_protocol() {
    let converse = |command: &mut Command| {
        let mut client = Client::start(command);
        let hello = client.initialize("2024-11-05");
        let sum = client.call("get-sum", json!({ "a": 1, "b": 2 }));
        assert_eq!(sum.text(), "The sum of 1 and 2 is 3.");
        let replies = (hello, sum, client.tools(), client.request("resources/list", json!({})));
        client.finish().ok();
        replies
    };
    let test_box = test_box();
    let compare = |unboxed: &str, boxed: &str| {
        let direct = converse(
            test_box.host("bash").current_dir(test_box.at("project")).args(["-c", unboxed]),
        );
        assert_eq!(direct, converse(&mut test_box.command("run", &["--", boxed])));
    };
    compare(&everything_on_stdio(&test_box), "mcp-all");

    let (_server, port) = everything_over_http(&test_box);
    configure(&test_box, &remote_tables(port));
    test_box.write("project/bridge.py", include_str!("../../../fixtures/mcp/bridge.py"));
    let bridge = |host: &str| format!("python3 bridge.py http://{host}/mcp");
    compare(&bridge(&format!("127.0.0.1:{port}")), &bridge(HOST));
}
