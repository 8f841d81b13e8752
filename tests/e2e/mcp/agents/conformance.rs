//! The conformance suite scores server-everything the same from a box as with no box.

use serde_json::Value;

use super::{
    HOST, assert_same, configure, everything_over_http, node, package, remote_tables, test_box,
};
use crate::harness::TestBox;

/// A line for each check that the suite has saved: its scenario, its id and its status.
fn scores(test_box: &TestBox, folder: &str) -> String {
    let mut lines = Vec::new();
    for entry in test_box.at("project").join(folder).read_dir().unwrap() {
        let path = entry.unwrap().path();
        // The folder's name ends with the date.
        let scenario = path.file_name().unwrap().to_str().unwrap().split("-20").next().unwrap();
        let checks = std::fs::read(path.join("checks.json")).unwrap();
        let checks: Vec<Value> = serde_json::from_slice(&checks).unwrap();
        let scored = checks.iter().filter(|check| check["status"] != "INFO");
        lines.extend(scored.map(|check| format!("{scenario} {} {}", check["id"], check["status"])));
    }
    lines.sort();
    lines.join("\n")
}

/// Most scenarios want tools that server-everything does not have, so many fail on both sides. Both
/// sides use a name, since the one about DNS rebinding tries nothing unless the URL is `localhost`.
#[test]
fn every_scenario_scores_the_same() {
    let test_box = test_box();
    let (_server, port) = everything_over_http(&test_box);
    configure(&test_box, &remote_tables(port));
    let suite = |options: &str, host: &str, folder: &str| {
        let program = format!("{:?} {options} {:?}", node(), package("conformance"));
        format!("{program} server --suite all --url http://{host}/mcp --output-dir {folder}")
    };
    let unboxed = suite("--import ../servers/loopback.mjs", &format!("{HOST}:{port}"), "direct");
    let total =
        |output: &str| output.lines().find(|line| line.starts_with("Total: ")).map(String::from);

    let direct_total = total(&test_box.outside(&unboxed).exits(1).stdout);
    let direct = scores(&test_box, "direct");
    println!("direct: {direct_total:?}\n{direct}");
    assert!(direct.matches("SUCCESS").count() >= 12);

    let brokered_total = total(&test_box.agent(&suite("", HOST, "brokered")).exits(1).stdout);
    println!("brokered: {brokered_total:?}");
    assert_same(&direct, &scores(&test_box, "brokered"));
    assert_eq!(direct_total.unwrap(), brokered_total.unwrap());
    test_box.assert_logged(&["permit agent mcp:call remote/test_simple_text mcp"]);
}
