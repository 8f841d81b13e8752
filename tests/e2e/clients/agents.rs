//! Node and npm. `make test-agents` installs them, and picks this module by its name.

use super::{DENIED, NO_ADMIN_TEXT, NO_PROXY, connect, denial, site, web_site, websocket};
use crate::harness::{BASH_AGENT, Output, TestBox, node_folder};

/// Runs a script with Node on its `PATH`.
fn with_node(site: &TestBox, script: &str) -> Output {
    let (node, config) = (node_folder(), site.read("box.toml"));
    // A Node from the distribution lies in a system folder, which needs no grant.
    if !node.starts_with("/usr") && !config.contains(&format!("{node:?}")) {
        let granted =
            format!("{BASH_AGENT}filesystem = {{ read = [{node:?}], exec = [{node:?}] }}\n");
        site.reconfigure(|tables| tables.replace(BASH_AGENT, &granted));
    }
    site.write("project/fetch.mjs", include_str!("../../fixtures/clients/fetch.mjs"));
    site.agent(&format!("PATH='{}/bin':$PATH; {script}", node.display()))
}

#[test]
fn fetch_works_with_and_without_the_proxy_variables() {
    let (site, web) = web_site("");
    for start in ["", NO_PROXY] {
        let urls =
            format!("{{https,http}}://api.test/echo https://api.test/admin https://{DENIED}/echo");
        let ran = with_node(&site, &format!("{start} node fetch.mjs {urls}"));
        assert!(ran.ok().starts_with("200 tide\n200 tide\n403 "), "{}", ran.stdout);
        ran.says(NO_ADMIN_TEXT).says(&denial(443));
    }
    assert_eq!(web.paths(), ["/echo"; 4]);
}

#[test]
fn websocket_works_with_and_without_the_proxy_variables() {
    let site = site();
    let server = websocket::server(&site);
    connect(&site, &[("api.test", server.port), ("plain.test", server.plain_port)], "");
    for start in ["", NO_PROXY] {
        let urls = "wss://api.test/chat ws://plain.test/chat wss://api.test/admin";
        let ran = with_node(&site, &format!("{start} node fetch.mjs {urls}"));
        assert_eq!(ran.says(NO_ADMIN_TEXT).ok(), "1000 tide\n1000 tide\nfailed\n");
    }
    assert_eq!(server.paths(), ["/chat"; 4]);
}

#[test]
fn npm_installs_from_a_registry() {
    let (site, web) = web_site("");
    site.publish_package("files", "https://api.test/files");
    site.write("project/package.json", "{}");
    let install = |host: &str| {
        let script = format!(
            r#"npm install --registry https://{host}/files/ --cache /tmp/npm --fetch-retries 0 \
                --no-audit --no-fund --no-update-notifier @sea/tides >&2 &&
            node -p 'require("@sea/tides").high'"#
        );
        with_node(&site, &script)
    };
    install(DENIED).exits(1).says(&denial(443));
    web.assert_untouched();
    assert_eq!(install("api.test").ok(), "6\n");
    assert_eq!(web.paths(), ["/files/@sea%2Ftides", "/files/tides.tgz"]);
}
