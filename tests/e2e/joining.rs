//! A shell that joins a running box gets what it asks for, or is told why it cannot.

use std::process::Command;

use crate::harness::{BASH_AGENT, NO_DELETES, Output, Running, TestBox, binary, is_portable};

const EVERYTHING: &str = "permit (principal, action, resource);";

fn shell_in(test_box: &TestBox, folder: &str, config: &str, args: &[&str]) -> Command {
    let mut command = test_box.host(binary());
    command
        .current_dir(test_box.at(folder))
        .args(["shell", "--config"])
        .arg(test_box.at(config))
        .args(args);
    command
}

fn hold(test_box: &TestBox, folder: &str, flags: &[&str]) -> Running {
    let args = [flags, &["-c", "echo up; cat"]].concat();
    let mut running = Running::start(&mut shell_in(test_box, folder, "box.toml", &args));
    running.expect("up\n");
    running
}

fn touch_from(test_box: &TestBox, folder: &str, config: &str) -> Output {
    Running::start(&mut shell_in(test_box, folder, config, &["-c", "touch x"])).finish()
}

#[test]
fn a_config_with_no_workspace_is_joined_only_from_the_folder_where_it_runs() {
    let test_box = TestBox::new();
    test_box.config("").policy(&[EVERYTHING]).write("a/below/file", "").write("b/file", "");
    let running = hold(&test_box, "a", &[]);
    for folder in ["b", "a/below"] {
        touch_from(&test_box, folder, "box.toml")
            .exits(1)
            .says(&format!("this box is running in ~/a, and not in ~/{folder}\n"));
    }
    assert_eq!(test_box.outside("find .. -name x").ok(), "");
    assert_eq!(touch_from(&test_box, "a", "box.toml").exits(0).stderr, "");
    assert!(test_box.has("a/x"));

    running.finish().ok();
    touch_from(&test_box, "b", "box.toml").ok();
    assert!(test_box.has("b/x"));
}

#[test]
fn another_config_engine_or_clock_is_refused() {
    let test_box = TestBox::new();
    test_box
        .write("strict.toml", &test_box.read("box.toml").replace("policy = \"policy.dw\"\n", ""));
    let _running = hold(&test_box, "", &[]);
    touch_from(&test_box, "", "strict.toml").exits(1).says("is running with the config ~/box.toml");
    let other = if is_portable() { "native" } else { "portable" };
    for (variable, value, cause) in [
        ("BULKHEAD_ENGINE", other, format!("engine, and not the {other} one")),
        ("BULKHEAD_CLOCK_AHEAD", "1h", "keeps its clock".into()),
    ] {
        let mut command = test_box.command("shell", &["-c", "touch x"]);
        Running::start(command.env(variable, value)).finish().exits(1).says(&cause);
    }
    assert!(!test_box.has("project/x"));

    // A config that names its workspace means that one from anywhere, and under any of its names.
    test_box.outside("ln -s box.toml ../link.toml; mkdir ../b").ok();
    touch_from(&test_box, "b", "link.toml").ok();
    assert!(test_box.has("project/x"));
}

#[test]
fn the_rules_that_init_writes_do_not_seem_to_hold_in_a_box_that_started_before() {
    let test_box = TestBox::new();
    let start = |args: &[&str]| {
        Running::start(test_box.host(binary()).current_dir(test_box.at("project")).args(args))
    };
    let mut running = start(&["shell", "-c", "echo up; cat"]);
    running.expect("up\n");
    start(&["init"]).finish().ok();
    start(&["shell", "-c", "touch x"]).finish().exits(1).says("is running with the config");
    assert!(!test_box.has("project/x"));
}

#[test]
fn a_shell_is_told_of_shadow_mode_and_of_an_edit_that_is_not_in_force() {
    let test_box = TestBox::new();
    let _running = hold(&test_box, "", &["--shadow"]);
    test_box.shell("true").says("SHADOW MODE").never_shows("has changed").ok();
    test_box.bulkhead("shell", &["--verbose", "-c", "true"]).says("running in ~/project").ok();
    test_box.also(&[NO_DELETES]).shell("true").says("warning: ~/policy.dw has changed").ok();
    Running::start(test_box.host(binary()).args(["policy", "reload", "--config", "box.toml"]))
        .finish()
        .ok();
    test_box.shell("true").never_shows("has changed").ok();
    test_box.config(&format!("{BASH_AGENT}[limits]\nwall_time = '1h'\n"));
    test_box.shell("true").says("warning: ~/box.toml has changed").ok();
}
