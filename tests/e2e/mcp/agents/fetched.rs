//! Servers that `npx` and `uvx` fetch, from a registry and an index that the test serves.

use serde_json::{Value, json};

use super::{node_grant, python_packages};
use crate::alone;
use crate::harness::{BASH_AGENT, Mock, PATH, Running, TestBox, certify, eventually, node_folder};
use crate::mcp::{CALLS, Client};

const NPM: [&str; 2] = ["ebb", "flow"];
const PYPI: [&str; 2] = ["neap", "spring"];

/// Each package answers any request with its name and the folder of its cache.
const NODE_SERVER: &str = r#"#!/usr/bin/env node
require("readline").createInterface({ input: process.stdin }).on("line", (line) => {
  const result = { name: require("./package.json").name, cache: process.env.npm_config_cache };
  console.log(JSON.stringify({ jsonrpc: "2.0", id: JSON.parse(line).id, result }));
});
"#;
const PYTHON_SERVER: &str = r#"import json, os, sys
def main():
    for line in sys.stdin:
        result = {"name": __name__, "cache": os.environ["UV_CACHE_DIR"]}
        print(json.dumps({"jsonrpc": "2.0", "id": json.loads(line)["id"], "result": result}), flush=True)
"#;

fn publish_tarball(test_box: &TestBox, name: &str) {
    let mut manifest = json!({ "name": name, "version": "1.0.0", "bin": { name: "index.js" } });
    test_box
        .write("servers/package/package.json", &manifest.to_string())
        .write("servers/package/index.js", NODE_SERVER);
    let packed = test_box.outside(&format!(
        "cd ../servers; mkdir -p files; tar cz package | tee files/{name}.tgz | sha1sum"
    ));
    let tarball = format!("https://packages.test/files/{name}.tgz");
    manifest["dist"] = json!({ "tarball": tarball, "shasum": &packed.ok()[..40] });
    let listing = json!({ "name": name, "dist-tags": { "latest": "1.0.0" }, "versions": { "1.0.0": manifest } });
    test_box.write(&format!("servers/files/{name}"), &listing.to_string());
}

fn publish_wheel(test_box: &TestBox, name: &str) {
    let info = format!("wheels/{name}/{name}-1.0.dist-info");
    test_box
        .write(&format!("wheels/{name}/{name}.py"), PYTHON_SERVER)
        .write(
            &format!("{info}/METADATA"),
            &format!("Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"),
        )
        .write(&format!("{info}/WHEEL"), "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        .write(
            &format!("{info}/entry_points.txt"),
            &format!("[console_scripts]\n{name} = {name}:main\n"),
        )
        .write(&format!("{info}/RECORD"), "");
    test_box
        .outside(&format!(
            "cd ../wheels/{name}; index=../../servers/files/{name}; mkdir -p $index
         python3 -m zipfile -c $index/{name}-1.0-py3-none-any.whl *"
        ))
        .ok();
}

/// Makes a box that declares the four servers, and starts the web server that has their packages.
fn test_box() -> (TestBox, Running) {
    let mut test_box = TestBox::new();
    certify(&test_box, "servers", &["packages.test"]);
    test_box
        .write("servers/serving.py", include_str!("../../../fixtures/servers/serving.py"))
        .write("servers/web.py", include_str!("../../../fixtures/servers/web.py"))
        .write("servers/packages.py", include_str!("../../../fixtures/mcp/packages.py"))
        .write("servers/packages.log", "");
    let mut web = Running::start(
        test_box.host("python3").current_dir(test_box.at("servers")).arg("packages.py"),
    );
    let mut tables = format!(
        "[network]\nhosts = {{ 'packages.test' = '127.0.0.1:{}' }}\nca_files = ['servers/root.pem']\n",
        web.expect(" ").trim()
    );
    let index = "https://packages.test/files/";
    for name in NPM {
        publish_tarball(&test_box, name);
        tables += &format!(
            "[mcp.{name}]\ntype = 'stdio'\ncommand = ['npx', '-y', '{name}']\nfilesystem.read = {:?}\n\
             env = {{ npm_config_registry = '{index}', npm_config_fetch_retries = '0', \
             npm_config_audit = 'false', npm_config_update_notifier = 'false' }}\n",
            node_grant()
        );
    }
    for name in PYPI {
        publish_wheel(&test_box, name);
        tables += &format!(
            "[mcp.{name}]\ntype = 'stdio'\ncommand = ['uvx', '{name}']\n\
             env = {{ UV_DEFAULT_INDEX = '{index}', UV_HTTP_RETRIES = '0', UV_PYTHON_DOWNLOADS = 'never' }}\n"
        );
    }
    test_box.config(&format!("{BASH_AGENT}{tables}"));
    let path =
        format!("{}/bin:{}/bin:{PATH}", node_folder().display(), python_packages().display());
    test_box.variables.push(("PATH".into(), path));
    (test_box, web)
}

/// Starts all the servers at once in one box, and returns their answers.
fn ping_all(test_box: &TestBox, commands: &[&str]) -> Vec<Value> {
    let running = test_box.start();
    let start = |command: &&str| {
        let mut client = Client::start(&mut test_box.command("shell", &["-c", command]));
        client.send("ping", json!({}));
        client
    };
    let mut clients: Vec<_> = commands.iter().map(start).collect();
    let answers = clients.iter_mut().map(|client| client.reply().0).collect();
    for client in clients {
        client.finish();
    }
    running.finish().ok();
    answers
}

#[test]
fn two_npx_and_two_uvx_servers_run_at_once_and_each_keeps_a_cache() {
    let (test_box, _web) = test_box();
    test_box.also(&[CALLS, &Mock::permit("packages.test")]);
    let commands = ["mcp-ebb", "npx -y flow", "mcp-neap", "uvx spring"];
    let answers = ping_all(&test_box, &commands);
    let field = |key: &str| -> Vec<_> {
        answers.iter().map(|answer| answer["result"][key].clone()).collect()
    };
    let logs = test_box.outside("tail ../state/private/mcp/*.log");
    assert_eq!(field("name"), [NPM, PYPI].concat(), "{}", logs.stdout);
    assert!(field("cache").iter().all(Value::is_string));

    // With the packages gone from the server, only a cache can start them.
    test_box.outside("cd ../servers/files; rm *.tgz").ok();
    let config = test_box.read("box.toml");
    test_box.write("box.toml", &config.replace("UV_HTTP_RETRIES = '0'", "UV_OFFLINE = '1'"));
    assert_eq!(ping_all(&test_box, &commands), answers);

    // One server's cache is no use to another.
    let config = test_box.read("box.toml");
    test_box.write(
        "box.toml",
        &config.replace("[mcp.flow]", "[mcp.flow2]").replace("[mcp.spring]", "[mcp.spring2]"),
    );
    for answer in ping_all(&test_box, &["mcp-flow2", "mcp-spring2"]) {
        assert_eq!(answer["error"]["code"], -32002, "{answer}");
    }
}

#[test]
fn a_broker_that_runs_alone_fetches_through_the_gateway() {
    let (test_box, _web) = test_box();
    test_box.also(&[CALLS, &Mock::permit("packages.test")]);
    let _running = ["decider", "egress"].map(|service| alone::start(&test_box, service));
    for name in ["ebb", "neap"] {
        let mut client = alone::broker(&test_box, name);
        let answer = client.request("ping", json!({})).0;
        let log = test_box.read(&format!("state/private/mcp/{name}.log"));
        assert_eq!(answer["result"]["name"], name, "{log}");
        client.finish().ok();
        let fetched = format!("permit mcp.{name} http:request");
        eventually(&fetched, || test_box.decisions().iter().any(|line| line.starts_with(&fetched)));
    }
}

#[test]
fn a_download_needs_a_permit() {
    let (test_box, _web) = test_box();
    test_box.also(&[CALLS]);
    for answer in ping_all(&test_box, &["mcp-ebb", "mcp-neap"]) {
        assert_eq!(answer["error"]["code"], -32002, "{answer}");
    }
    assert_eq!(test_box.read("servers/packages.log"), "");
    let denied =
        |line: &String| line.starts_with("deny ") && line.contains("net:connect packages.test");
    assert!(test_box.decisions().iter().any(denied));
}
