//! `list` and `clean`, and undo in a box with no config.

use serde_json::Value;

use super::test_box;
use crate::harness::{Running, TestBox, eventually};

fn listed(test_box: &TestBox) -> Vec<Value> {
    let output = test_box.here(&["list", "--json"]);
    output.ok().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn clean_frees_caches_and_earlier_changes_and_keeps_the_rest_unless_told() {
    let test_box = test_box();
    test_box.write("project/large", &"x".repeat(1 << 20)).write("mine/pkg/mod/file", "mine\n");
    test_box.script("rm large").ok();
    let script =
        "rm README.md; mkdir -p ~/.npm/a; seq 99999 >~/.npm/a/b; chmod 555 ~/.npm/a; echo >~/notes";
    test_box.script(script).ok();
    test_box.outside("ln -s ~/mine $(echo ../.local/state/bulkhead/projects/*/box-home)/go").ok();
    let bytes = |part: &str| listed(&test_box)[0]["bytes"][part].as_u64().unwrap();
    assert!(bytes("changes") > 1 << 20 && bytes("caches") > 500_000 && bytes("log") > 0);
    assert!(test_box.here(&["list"]).ok().contains("\n~/project  20"));

    assert!(test_box.here(&["clean"]).ok().starts_with("~/project: freed 1."));
    assert!(
        bytes("changes") < 100_000 && bytes("caches") == 0 && test_box.has("mine/pkg/mod/file")
    );
    assert!(test_box.here(&["log"]).ok().contains("~/project/large"));
    test_box.here(&["undo"]).ok();
    assert_eq!(test_box.read("project/README.md"), "Tides\n");
    test_box.here(&["undo"]).exits(1);

    test_box.here(&["clean", "--changes", "--log"]).ok();
    assert_eq!([bytes("changes"), bytes("log")], [0, 0]);
    test_box.script("cat ~/notes").ok();
    test_box.here(&["log", "--verify"]).ok();
}

#[test]
fn a_project_that_is_gone_can_be_cleaned_and_one_that_is_running_cannot() {
    let test_box = test_box();
    test_box.write("other/file", "").script_in("other", "true").ok();
    test_box.outside("rm -r ../other").ok();
    let running =
        Running::start(&mut test_box.in_folder("project", &["shell", "-c", "touch ready; cat"]));
    eventually("it runs", || test_box.has("project/ready"));
    assert!(test_box.here(&["list"]).ok().contains("~/other (gone)"));

    let output = test_box.here(&["clean", "--all-projects", "--everything"]);
    output.exits(1).says("~/project was not cleaned: its box is running");
    assert!(matches!(&listed(&test_box)[..], [project] if project["running"] == true));
    running.finish().ok();
    test_box.here(&["clean", "../other"]).exits(1).says("no box has run in");
    test_box.here(&["clean", "--everything", "."]).ok();
    assert_eq!(test_box.here(&["list"]).ok(), "No project has a box yet.\n");
    assert!(test_box.has("project/ready"));
}

#[test]
fn undo_works_from_a_subfolder_and_sees_a_run_that_was_started_beside_another() {
    let test_box = test_box();
    test_box.write("project/src/a", "a\n").write("project/src/b", "b\n");
    let mut first = Running::start(
        &mut test_box.in_folder("project", &["run", "--", "bash", "-c", "echo up; read -r"]),
    );
    first.expect("up\n");
    test_box
        .here(&["run", "--", "bash", "-c", "rm src/a src/b"])
        .exits(0)
        .says("`bulkhead undo --run ");
    Running::start(&mut test_box.in_folder("project/src", &["undo", "a"])).finish().ok();
    assert!(test_box.has("project/src/a") && !test_box.has("project/src/b"));
    first.send("\n");
}
