//! The official client, servers and conformance suite, and servers that `npx` and `uvx` fetch.
//! `make test-agents` installs them, and picks this module by its name.

mod conformance;
mod fetched;
mod official;

use std::path::PathBuf;

use super::CALLS;
use crate::harness::{BASH_AGENT, Mock, Running, TestBox, agents_folder, node_folder};

/// A server's name on the network.
const HOST: &str = "mcp.test";

fn node() -> PathBuf {
    node_folder().join("bin/node")
}

/// The main file of a package of the MCP project.
fn package(name: &str) -> PathBuf {
    agents_folder().join("node_modules/@modelcontextprotocol").join(name).join("dist/index.js")
}

/// The folder of the installed Python packages, for `PYTHONPATH`.
fn python_packages() -> PathBuf {
    agents_folder().join("python")
}

/// What Node needs to read. One from the distribution lies in a system folder, which needs no grant.
fn node_grant() -> Vec<PathBuf> {
    [node_folder()].into_iter().filter(|folder| !folder.starts_with("/usr")).collect()
}

/// The folders that Node and its packages need to be granted.
fn package_grants() -> Vec<PathBuf> {
    [node_grant(), vec![agents_folder().join("node_modules")]].concat()
}

/// Makes a box whose policy permits every MCP call.
fn test_box() -> TestBox {
    let test_box = TestBox::new();
    test_box.write("servers/loopback.mjs", include_str!("../../../fixtures/mcp/loopback.mjs"));
    test_box.also(&[CALLS, &Mock::permit(HOST)]);
    test_box
}

/// An agent that can read all that was installed, followed by `tables`.
fn configure(test_box: &TestBox, tables: &str) {
    let read = [package_grants(), vec![python_packages()]].concat();
    test_box.config(&format!("{BASH_AGENT}filesystem.read = {read:?}\n{tables}"));
}

/// The port that a server has printed.
fn port(server: &mut Running) -> u16 {
    server.expect("port ");
    server.expect("\n").trim().parse().unwrap()
}

/// The tables for a server named `remote`. They end inside `[network]`.
fn remote_tables(port: u16) -> String {
    format!(
        "[mcp.remote]\ntype = 'http'\ndestinations = ['{HOST}']\n\
         [network]\nhosts = {{ '{HOST}' = '127.0.0.1:{port}' }}\n"
    )
}

/// server-everything over plain HTTP, and its port.
fn everything_over_http(test_box: &TestBox) -> (Running, u16) {
    let mut command = test_box.host(node());
    command.args(["--import", "./servers/loopback.mjs"]);
    let mut server =
        Running::start(command.arg(package("server-everything")).arg("streamableHttp"));
    let port = port(&mut server);
    (server, port)
}

/// Shows the first line that differs, since a transcript is long.
#[track_caller]
fn assert_same(direct: &str, brokered: &str) {
    for (direct, brokered) in direct.lines().zip(brokered.lines()) {
        assert!(direct == brokered, "\n  direct: {direct:.3000}\nbrokered: {brokered:.3000}");
    }
    assert_eq!(direct.lines().count(), brokered.lines().count());
}
