//! `bulkhead policy replay` lists the recorded verdicts that another policy would change.

use serde_json::Value;

use crate::harness::{NO_DELETES, Running, TestBox};
use crate::recipes::repository;

#[test]
fn it_lists_the_verdicts_that_would_change_and_no_others() {
    let test_box = TestBox::new();
    test_box.shell("cat README.md .env; rm scratch.txt").ok();
    test_box.shell("echo >a; echo >b; echo >c").ok();
    test_box.policy_tool("replay", &[]).prints("policy.dw would change 0 of ").ok();

    let two = r#"@id("two") forbid (principal, action == Box::Action::"fs:write", resource)
        when temporal { count_within(1h, Box::Action::"fs:write"::allowed{ input.path: "~/project/a" }) >= 1 }
        when { context.input.path == "~/project/c" };"#;
    let edited = test_box.read("policy.dw").replace("*/.env", "*/.secret");
    test_box.write("new.dw", &[&edited, NO_DELETES, two].concat());
    let output = test_box.policy_tool("replay", &["--policy", "new.dw"]);
    output
        .prints("deny (no_env) becomes permit (project_read): 1 operation\n")
        .prints("  read ~/project/.env\n");
    let changes = test_box.policy_tool("replay", &["--policy", "new.dw", "--json"]);
    let change = |line: &str| {
        let it: Value = serde_json::from_str(line).unwrap();
        [&it["request"], &it["was"], &it["now"], &it["now_rules"][0]]
            .map(|text| text.as_str().unwrap())
            .join(" ")
    };
    let mut changes: Vec<_> = changes.ok().lines().map(change).collect();
    changes.dedup();
    assert_eq!(
        changes,
        [
            "read ~/project/.env deny permit project_read",
            "delete ~/project/scratch.txt permit deny no_deletes",
            "write ~/project/c permit deny two",
        ]
    );
}

#[test]
fn a_new_rule_on_a_status_is_exact_after_a_shadow_run_and_warns_after_another() {
    const WORK: &str = "git push -q; make test; git push -q; git add .; git push -q";
    let test_box = repository("");
    test_box.write("new.dw", &(test_box.read("policy.dw") + super::TESTS_BEFORE_PUSH));
    test_box.shadow(WORK).ok();
    let output = test_box.policy_tool("replay", &["--policy", "new.dw"]);
    output.prints("becomes deny (push_needs_tests): 2 operations").never_shows("warning");
    test_box.shell(WORK).ok();
    test_box.policy_tool("replay", &["--policy", "new.dw"]).says("which was not recorded").ok();
}

#[test]
fn a_held_request_is_one_request_and_a_shadow_run_keeps_its_effects() {
    let test_box = TestBox::new();
    let touch = |head: &str, more: &str| {
        format!(
            r#"{head} forbid (principal, action == Box::Action::"shell:exec", resource) when {{ context.input.program == "touch" }} {more};"#
        )
    };
    let once = touch(
        "@id(\"once\")",
        r#"when temporal { count_within(1h, Box::Action::"shell:exec"::allowed{ input.program: "touch" }) >= 1 }"#,
    );
    test_box.write("new.dw", &(test_box.read("policy.dw") + &once)).also(&[&touch("@ask", "")]);
    let running = Running::start(&mut test_box.command("shell", &["-c", "touch a"]));
    test_box.answer(&[]);
    running.finish().ok();
    test_box
        .policy_tool("replay", &["--policy", "new.dw"])
        .prints("would change 1 of")
        .never_shows("deny");

    let after_env = touch(
        "@id(\"after_env\")",
        r#"when temporal { formerly within 1h Box::Action::"fs:read"::allowed{ input.path: "~/project/.env" } }"#,
    );
    let test_box = TestBox::new();
    test_box
        .write("new.dw", &test_box.read("policy.dw"))
        .also(&[&after_env])
        .shadow("cat .env")
        .ok();
    test_box.shell("touch a").exits(126);
    test_box.policy_tool("replay", &[]).prints("would change 0 of");
    test_box
        .policy_tool("replay", &["--policy", "new.dw"])
        .prints("deny (after_env) becomes permit");
}
