//! The official Python client gets the same from a server in a box as it does with no box.

use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use super::{
    HOST, assert_same, configure, everything_over_http, node, package, package_grants, port,
    python_packages, remote_tables, site,
};
use crate::alone;
use crate::harness::{Output, Running, SECRET, TestBox, certify};
use crate::mcp::{CALLS, Client};

/// A script that takes the client on a tour. `target` is a URL or a command.
fn tour(site: &TestBox, name: &str, mode: &str, target: &str) -> String {
    site.write("project/sdk_client.py", include_str!("../../../fixtures/mcp/sdk_client.py"));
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
fn everything_on_stdio(site: &TestBox) -> String {
    let command = [node(), package("server-everything")];
    let read = package_grants();
    configure(
        site,
        &format!("[mcp.all]\ntype = 'stdio'\ncommand = {command:?}\nfilesystem.read = {read:?}\n"),
    );
    format!("{:?} {:?}", command[0], command[1])
}

#[test]
fn server_everything_behind_a_broker_that_runs_alone() {
    let site = site();
    let direct = site.outside(&tour(&site, "everything", "auto", &everything_on_stdio(&site)));
    let _decider = alone::start(&site, "decider");
    let broker = format!("{:?} --config ../box.toml all", alone::program("mcp"));
    compare(&direct, || site.outside(&tour(&site, "everything", "auto", &broker)), EVERYTHING);
}

#[test]
fn server_everything_on_stdio() {
    let site = site();
    let direct = site.outside(&tour(&site, "everything", "auto", &everything_on_stdio(&site)));
    compare(&direct, || site.agent(&tour(&site, "everything", "auto", "mcp-all")), EVERYTHING);
    site.assert_logged(&[
        "permit python mcp:call all/get-sum mcp",
        "permit python mcp:call all/sampling/createMessage mcp",
    ]);
}

#[test]
fn server_everything_over_http() {
    let site = site();
    let (_server, port) = everything_over_http(&site);
    configure(&site, &remote_tables(port));
    let script = |host: &str| tour(&site, "everything", "auto", &format!("http://{host}/mcp"));
    let direct = site.outside(&script(&format!("127.0.0.1:{port}")));
    compare(&direct, || site.agent(&script(HOST)), EVERYTHING);
    site.assert_logged(&[
        "permit agent mcp:call remote/get-sum mcp",
        "permit agent mcp:call remote/sampling/createMessage mcp",
    ]);
}

#[test]
fn server_filesystem() {
    let site = site();
    let large: String = (0..200_000).map(|number| format!("line {number}\n")).collect();
    site.write("data/tides.txt", "High at six\n").write("data/large.txt", &large);
    let command = [node(), package("server-filesystem"), site.at("data")];
    let read = [package_grants(), vec![site.at("data")]].concat();
    configure(
        &site,
        &format!(
            "[mcp.files]\ntype = 'stdio'\ncommand = {command:?}\n\
             filesystem = {{ read = {read:?}, write = ['data'] }}\n"
        ),
    );
    // The declared command is also what the client runs in the box.
    let words = command.map(|word| format!("'{}'", word.display())).join(" ");
    let script = tour(&site, "filesystem", "auto", &words);
    let direct = site.outside(&script);
    std::fs::remove_dir_all(site.at("data/notes")).unwrap();
    let parts = ["High at six", "+high é", "Access denied", "line 199999"];
    compare(direct.never_shows(SECRET), || site.agent(&script), &parts);
    assert_eq!(site.read("data/notes/final.txt"), "high é\n");
    site.assert_logged(&["permit python mcp:call files/write_file mcp"]);
}

#[test]
fn a_rule_on_a_real_servers_argument_reaches_the_official_client() {
    let site = site();
    everything_on_stdio(&site);
    let rule = r#"@id("small_sums") forbid (principal, action == all::Action::"get-sum", resource)
        when { context.input.b < 0 };"#;
    site.also(&[CALLS, rule]);
    let ran = site.agent(&tour(&site, "everything", "auto", "mcp-all"));
    let refused = ran.ok().lines().find(|line| line.starts_with("get-sum ")).unwrap();
    assert!(refused.contains("-32001") && refused.contains("[policy: small_sums]"), "{refused}");
    assert!(EVERYTHING.iter().all(|part| ran.stdout.contains(part)), "{}", ran.stdout);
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

fn sdk_server(site: &TestBox) -> PathBuf {
    site.write("servers/sdk_server.py", include_str!("../../../fixtures/mcp/sdk_server.py"));
    site.at("servers/sdk_server.py")
}

#[test]
fn the_newest_protocol_on_stdio() {
    let site = site();
    let (server, packages) = (sdk_server(&site), python_packages());
    // A table may not set `PYTHONPATH`, and `-c` puts the working folder on the path.
    let run = "import runpy, sys; runpy.run_path(sys.argv.pop())";
    let command = ["/usr/bin/python3", "-c", run, server.to_str().unwrap()];
    configure(
        &site,
        &format!(
            "[mcp.tides]\ntype = 'stdio'\ncommand = {command:?}\nworkspace = {packages:?}\n\
             filesystem.read = [{packages:?}, 'servers']\n"
        ),
    );
    let unboxed = format!("env PYTHONPATH={packages:?} python3 ../servers/sdk_server.py");
    for (mode, parts) in MODES {
        let direct = site.outside(&tour(&site, "tides", mode, &unboxed));
        let brokered = || site.agent(&tour(&site, "tides", mode, "mcp-tides"));
        compare(&direct, brokered, &[TIDES, parts].concat());
    }
    site.assert_logged(&["permit python mcp:call tides/interview mcp"]);
}

#[test]
fn the_newest_protocol_over_https() {
    let site = site();
    certify(&site, "servers", &[HOST, "127.0.0.1"]);
    let mut command = site.host("python3");
    command.current_dir(site.at("servers")).env("PYTHONPATH", python_packages());
    let mut server = Running::start(command.arg(sdk_server(&site)).arg("https"));
    let port = port(&mut server);
    configure(&site, &(remote_tables(port) + "ca_files = ['servers/root.pem']\n"));
    for (mode, parts) in MODES {
        let script = |host: &str| tour(&site, "tides", mode, &format!("https://{host}/mcp"));
        let unboxed = script(&format!("127.0.0.1:{port}"));
        let direct = site.outside(&format!("SSL_CERT_FILE=../servers/root.pem {unboxed}"));
        compare(&direct, || site.agent(&script(HOST)), &[TIDES, parts].concat());
    }
    site.assert_logged(&["permit agent mcp:call remote/interview mcp"]);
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
    let site = site();
    let compare = |unboxed: &str, boxed: &str| {
        let direct =
            converse(site.host("bash").current_dir(site.at("project")).args(["-c", unboxed]));
        assert_eq!(direct, converse(&mut site.command("run", &["--", boxed])));
    };
    compare(&everything_on_stdio(&site), "mcp-all");

    let (_server, port) = everything_over_http(&site);
    configure(&site, &remote_tables(port));
    site.write("project/bridge.py", include_str!("../../../fixtures/mcp/bridge.py"));
    let bridge = |host: &str| format!("python3 bridge.py http://{host}/mcp");
    compare(&bridge(&format!("127.0.0.1:{port}")), &bridge(HOST));
}
