//! Node and npm. `make test-agents` installs them, and picks this module by its name.

use super::{DENIED, NO_ADMIN_TEXT, NO_PROXY, connect, denial, test_box, web_box, websocket};
use crate::harness::{BASH_AGENT, Output, TestBox, node_folder};

/// Runs a script with Node on its `PATH`.
fn with_node(test_box: &TestBox, script: &str) -> Output {
    let node = node_folder();
    let config = test_box.read("box.toml");
    // A Node from the distribution lies in a system folder, which needs no grant.
    if !node.starts_with("/usr") && !config.contains(&format!("{node:?}")) {
        let granted =
            format!("{BASH_AGENT}filesystem = {{ read = [{node:?}], exec = [{node:?}] }}\n");
        test_box.reconfigure(|tables| tables.replace(BASH_AGENT, &granted));
    }
    test_box.write("project/fetch.mjs", include_str!("../../fixtures/clients/fetch.mjs"));
    test_box.agent(&format!("PATH='{}/bin':$PATH; {script}", node.display()))
}

#[test]
fn fetch_works_with_and_without_the_proxy_variables() {
    let (test_box, web) = web_box("");
    for start in ["", NO_PROXY] {
        let urls =
            format!("{{https,http}}://api.test/echo https://api.test/admin https://{DENIED}/echo");
        let output = with_node(&test_box, &format!("{start} node fetch.mjs {urls}"));
        assert!(output.ok().starts_with("200 tide\n200 tide\n403 "), "{}", output.stdout);
        output.says(NO_ADMIN_TEXT).says(&denial(443));
    }
    assert_eq!(web.paths(), ["/echo"; 4]);
}

#[test]
fn websocket_works_with_and_without_the_proxy_variables() {
    let test_box = test_box();
    let server = websocket::server(&test_box);
    connect(&test_box, &[("api.test", server.port), ("plain.test", server.plain_port)], "");
    for start in ["", NO_PROXY] {
        let urls = "wss://api.test/chat ws://plain.test/chat wss://api.test/admin";
        let output = with_node(&test_box, &format!("{start} node fetch.mjs {urls}"));
        assert_eq!(output.says(NO_ADMIN_TEXT).ok(), "1000 tide\n1000 tide\nfailed\n");
    }
    assert_eq!(server.paths(), ["/chat"; 4]);
}

#[test]
fn npm_installs_from_a_registry() {
    let (test_box, web) = web_box("");
    test_box.publish_package("files", "https://api.test/files");
    test_box.write("project/package.json", "{}");
    let install = |host: &str| {
        let script = format!(
            r#"npm install --registry https://{host}/files/ --cache /tmp/npm --fetch-retries 0 \
                --no-audit --no-fund --no-update-notifier @sea/tides >&2 &&
            node -p 'require("@sea/tides").high'"#
        );
        with_node(&test_box, &script)
    };
    install(DENIED).exits(1).says(&denial(443));
    web.assert_untouched();
    assert_eq!(install("api.test").ok(), "6\n");
    assert_eq!(web.paths(), ["/files/@sea%2Ftides", "/files/all/@sea/tides/-/tides-1.0.0.tgz"]);
}
