//! A shell that joins a running box gets what it asks for, or is told why it cannot.

use std::process::Command;

use crate::harness::{BASH_AGENT, NO_DELETES, Output, Running, TestBox, binary, is_portable};

const EVERYTHING: &str = "permit (principal, action, resource);";

fn shell_in(site: &TestBox, folder: &str, config: &str, args: &[&str]) -> Command {
    let mut command = site.host(binary());
    command
        .current_dir(site.at(folder))
        .args(["shell", "--config"])
        .arg(site.at(config))
        .args(args);
    command
}

fn hold(site: &TestBox, folder: &str, flags: &[&str]) -> Running {
    let args = [flags, &["-c", "echo up; cat"]].concat();
    let mut running = Running::start(&mut shell_in(site, folder, "box.toml", &args));
    running.expect("up\n");
    running
}

fn touch_from(site: &TestBox, folder: &str, config: &str) -> Output {
    Running::start(&mut shell_in(site, folder, config, &["-c", "touch x"])).finish()
}

#[test]
fn a_config_with_no_workspace_is_joined_only_from_the_folder_where_it_runs() {
    let site = TestBox::new();
    site.config("").policy(&[EVERYTHING]).write("a/below/file", "").write("b/file", "");
    let running = hold(&site, "a", &[]);
    for folder in ["b", "a/below"] {
        touch_from(&site, folder, "box.toml")
            .exits(1)
            .says(&format!("this box is running in ~/a, and not in ~/{folder}\n"));
    }
    assert_eq!(site.outside("find .. -name x").ok(), "");
    assert_eq!(touch_from(&site, "a", "box.toml").exits(0).stderr, "");
    assert!(site.has("a/x"));

    running.finish().ok();
    touch_from(&site, "b", "box.toml").ok();
    assert!(site.has("b/x"));
}

#[test]
fn another_config_engine_or_clock_is_refused() {
    let site = TestBox::new();
    site.write("strict.toml", &site.read("box.toml").replace("policy = \"policy.dw\"\n", ""));
    let _running = hold(&site, "", &[]);
    touch_from(&site, "", "strict.toml").exits(1).says("is running with the config ~/box.toml");
    let other = if is_portable() { "native" } else { "portable" };
    for (variable, value, cause) in [
        ("BULKHEAD_ENGINE", other, format!("engine, and not the {other} one")),
        ("BULKHEAD_CLOCK_AHEAD", "1h", "keeps its clock".into()),
    ] {
        let mut command = site.command("shell", &["-c", "touch x"]);
        Running::start(command.env(variable, value)).finish().exits(1).says(&cause);
    }
    assert!(!site.has("project/x"));

    // A config that names its workspace means that one from anywhere, and under any of its names.
    site.outside("ln -s box.toml ../link.toml; mkdir ../b").ok();
    touch_from(&site, "b", "link.toml").ok();
    assert!(site.has("project/x"));
}

#[test]
fn the_rules_that_init_writes_do_not_seem_to_hold_in_a_box_that_started_before() {
    let site = TestBox::new();
    let start = |args: &[&str]| {
        Running::start(site.host(binary()).current_dir(site.at("project")).args(args))
    };
    let mut running = start(&["shell", "-c", "echo up; cat"]);
    running.expect("up\n");
    start(&["init"]).finish().ok();
    start(&["shell", "-c", "touch x"]).finish().exits(1).says("is running with the config");
    assert!(!site.has("project/x"));
}

#[test]
fn a_shell_is_told_of_shadow_mode_and_of_an_edit_that_is_not_in_force() {
    let site = TestBox::new();
    let _running = hold(&site, "", &["--shadow"]);
    site.shell("true").says("SHADOW MODE").never_shows("has changed").ok();
    site.bulkhead("shell", &["--verbose", "-c", "true"]).says("running in ~/project").ok();
    site.also(&[NO_DELETES]).shell("true").says("warning: ~/policy.dw has changed").ok();
    Running::start(site.host(binary()).args(["policy", "reload", "--config", "box.toml"]))
        .finish()
        .ok();
    site.shell("true").never_shows("has changed").ok();
    site.config(&format!("{BASH_AGENT}[limits]\nwall_time = '1h'\n"));
    site.shell("true").says("warning: ~/box.toml has changed").ok();
}
