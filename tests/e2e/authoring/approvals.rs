//! An `@ask` rule holds a request until the operator answers, and an approval covers only what was
//! shown.

use rustix::process::Signal;

use super::AWKWARD;
use crate::harness::{
    BASH_AGENT, NO_DELETES, Running, SECRET, Sink, TestBox, eventually, processes,
};
use crate::recipes::repository;

const WAITS: &str = "waits for the operator to run `bulkhead approve ";
const ASK_TOUCH: &str = r#"@id("ask") @description("Ask first.") @ask
    forbid (principal, action == Box::Action::"shell:exec", resource) when { context.input.program == "touch" };"#;

fn start(test_box: &TestBox, script: &str) -> Running {
    let mut running =
        Running::start(&mut test_box.command("shell", &["-c", &format!("echo up; {script}")]));
    running.expect("up\n");
    running
}

#[test]
fn a_push_is_held_and_goes_through_once_when_approved_and_is_refused_when_unanswered() {
    let test_box = repository(super::ASK_BEFORE_PUSH);
    let arrived = || test_box.outside("git -C ../remote log -1 --format=%s main").stdout;
    let push =
        |name: &str| format!("git commit -q --allow-empty -m {name}; git push -q; echo \"[$?]\"");
    let mut running =
        start(&test_box, &format!("{}; {}; read; {}", push("one"), push("two"), push("three")));
    running.expect_error(WAITS);
    assert_eq!(test_box.shell("cat README.md").ok(), "Tides\n");
    assert_eq!(arrived(), "first\n");
    let question = test_box.answer(&[]);
    assert!(
        question["request"].as_str().unwrap().starts_with("run git push -q with cwd=")
            && question["waiting"] == true
    );
    running.expect("[0]");

    running.expect_error(WAITS);
    test_box.answer(&["--deny"]);
    running.expect("[126]");

    test_box
        .write("policy.dw", &test_box.read("policy.dw").replace("\"5m\"", "\"1s\""))
        .policy_tool("reload", &[])
        .ok();
    running.send("\n");
    running
        .finish()
        .prints("[126]")
        .says("[policy: ask_before_push]: A person approves each push. It was not approved.");
    assert_eq!(arrived(), "one\n");
    assert_eq!(test_box.logged_as("approved"), ["permit /usr/bin/git ask_before_push"]);
    assert_eq!((test_box.logged_as("held").len(), test_box.logged_as("forbidden").len()), (3, 2));
}

#[test]
fn a_wider_approval_covers_its_rule_and_resource_until_a_reload() {
    let test_box = TestBox::new();
    test_box
        .also(&[&ASK_TOUCH
            .replace("== \"touch\"", "like \"touch\" || context.input.program == \"mkdir\"")]);
    let mut running = start(&test_box, "touch a; touch b; mkdir c; echo done; read; touch d");
    running.expect_error(WAITS);
    let scope = "touch with any arguments, in any folder, from any caller";
    assert_eq!(test_box.answer(&["--for", "1h", "--wider"])["wider_scope"], scope);
    running.expect_error(WAITS);
    assert_eq!(test_box.answer(&["--deny"])["resource"], "mkdir");
    running.expect("done");
    test_box.policy_tool("reload", &[]).ok();
    running.send("\n");
    test_box.answer(&["--deny"]);
    running.finish().exits(126);
    assert_eq!(
        ["a", "b", "c", "d"].map(|name| test_box.has(&format!("project/{name}"))),
        [true, true, false, false]
    );
    let log = test_box.read("state/private/telemetry/records.jsonl");
    assert!(log.contains(&format!("for 1h, wider: {scope}")));
}

#[test]
fn a_file_is_refused_at_once_and_an_approval_admits_one_retry() {
    let test_box = TestBox::new();
    let ask = r#"@id("ask") @ask forbid (principal, action == Box::Action::"fs:read", resource) when { context.input.path like "*/secret" };"#;
    test_box.also(&[ask, "@ask", NO_DELETES]).write("project/secret", SECRET);
    let running = start(&test_box, "read");
    test_box
        .shell("cat secret; cat secret")
        .never_shows(SECRET)
        .says("Try again once the operator has run `bulkhead approve ");
    assert_eq!(test_box.answer(&[])["request"], "read ~/project/secret");
    assert_eq!(test_box.shell("cat secret; cat secret").exits(1).stdout, SECRET);
    test_box.answer(&["--deny"]);

    test_box.shell("rm scratch.txt").exits(1);
    test_box.answer(&[]);
    test_box.shell("rm README.md; rm scratch.txt").ok();
    assert!(test_box.has("project/README.md") && !test_box.has("project/scratch.txt"));
    running.finish();
}

#[test]
fn a_request_waits_at_the_gateway_and_one_approval_covers_its_connection_and_itself() {
    let test_box = TestBox::new();
    let sink = Sink::start();
    let network = r#"(principal, action in [Box::Action::"net:connect", Box::Action::"http:request"], resource)"#;
    test_box.config(&format!("{BASH_AGENT}{}", sink.hosts(&["ask.test", "free.test"])));
    test_box.also(&[&format!(r#"permit {network}; @id("ask") @ask forbid {network} when {{ context.input.host == "ask.test" }};"#)]);
    let mut running = start(&test_box, "curl -s ask.test/one ask.test/two");
    running.expect_error(WAITS);
    assert_eq!(test_box.shell("curl -s free.test").ok(), "ok");
    assert!(sink.received("ask.test").is_empty());
    assert_eq!(test_box.answer(&[])["request"], "connect ask.test:80");
    eventually("the first has arrived", || !sink.received("/one").is_empty());
    test_box.answer(&["--deny"]);
    running.finish().says("It was not approved.");
    assert!(sink.received("/two").is_empty());
}

#[test]
fn no_approval_lifts_another_forbid_and_a_request_is_decided_again() {
    let test_box = TestBox::new();
    let closed = r#"@id("closed") forbid (principal, action == Box::Action::"shell:exec", resource)
        when { context.input.program == "touch" }
        when temporal { formerly within 1h Box::Action::"fs:read"::allowed{ input.path: "~/project/scratch.txt" } };"#;
    test_box.also(&[ASK_TOUCH, closed]);
    let mut running = start(&test_box, "touch a; touch b");
    running.expect_error(WAITS);
    test_box.shell("cat scratch.txt").ok();
    test_box.answer(&[]);
    running.finish().says("[policy: closed]").exits(126);
    assert!(!test_box.has("project/a") && test_box.logged_as("held").len() == 1);
}

#[test]
fn the_prompt_shows_an_agents_words_as_text_and_nothing_in_the_box_can_answer() {
    let test_box = TestBox::new();
    test_box.also(&[ASK_TOUCH]);
    let mut running =
        start(&test_box, &format!("touch a --date='{AWKWARD}'; touch b; touch c; touch d"));
    running.expect_error(WAITS);
    let status: serde_json::Value =
        serde_json::from_str(test_box.bulkhead("status", &["--json"]).ok()).unwrap();
    let socket = status["admin_socket"].as_str().unwrap().replace("admin", "approvals");
    let look = format!(
        "for s in '{socket}' /.bulkhead/bus/approvals.sock ../state/run/bus/approvals.sock; do test -e \"$s\" && echo seen; done; true"
    );
    assert_eq!((test_box.outside(&look).ok(), test_box.shell(&look).ok()), ("seen\n", ""));
    test_box.bulkhead("approve", &["zzzz"]).exits(1).says("no request \"zzzz\" is waiting");

    let mut operator = Running::start(&mut test_box.command("approve", &["--follow"]));
    let shown = operator.expect("Approve?");
    assert!(shown.contains("rule ask: Ask first.") && shown.lines().count() == 5, "{shown}");
    operator.send("n\n");
    operator.expect("run touch b");
    operator.send("y\n");
    operator.expect("run touch c");
    operator.send("wider 1m\n");
    running.finish().ok();
    operator.wait().is_plain_text().ok();
    assert!(!test_box.has("project/a") && test_box.has("project/b") && test_box.has("project/d"));
}

#[test]
fn a_question_goes_with_its_caller_and_a_restarted_decider_refuses_what_waits() {
    let test_box = TestBox::new();
    test_box.also(&[ASK_TOUCH]);
    let mut running = start(&test_box, "read; touch b");
    let mut joined = start(&test_box, "touch a");
    joined.expect_error(WAITS);
    processes::signal(joined.pid(), Signal::TERM);
    joined.finish();
    eventually("the question is withdrawn", || test_box.questions().is_empty());

    running.send("\n");
    running.expect_error(WAITS);
    processes::signal(test_box.service("decider")["pid"].as_i64().unwrap() as i32, Signal::KILL);
    running.finish().exits(126);
    assert!(!test_box.has("project/a") && !test_box.has("project/b"));
}

#[test]
fn a_timed_approval_of_a_push_admits_that_push_and_no_other() {
    let test_box = repository(super::ASK_BEFORE_PUSH);
    test_box.outside("git branch x && git push -q origin main:release").ok();
    let mut running = start(
        &test_box,
        "git push -q origin x && git push -q origin x && echo twice; git push --force origin :release",
    );
    test_box.answer(&["--for", "15m"]);
    running.expect("twice");
    let question = test_box.answer(&["--deny"]);
    assert!(question["request"].as_str().unwrap().contains("--force origin :release"));
    running.finish().exits(126);
    test_box.outside("git -C ../remote rev-parse release x").ok();
}

#[test]
fn a_timed_approval_of_a_file_or_of_code_admits_only_what_was_shown() {
    let test_box = TestBox::new();
    test_box.also(&[r#"@ask forbid (principal, action in [Box::Action::"fs:write", Box::Action::"fs:delete"], resource)
        when { context.input.path == "~/project/scratch.txt" };
        @ask forbid (principal, action == Box::Action::"python:run", resource);"#]);
    let running = start(&test_box, "read");
    test_box.shell("echo a > scratch.txt").exits(1);
    test_box.answer(&["--for", "15m"]);
    test_box.shell("echo a > scratch.txt; echo b >> scratch.txt; rm scratch.txt").exits(1);
    assert_eq!(test_box.answer(&["--deny"])["request"], "delete ~/project/scratch.txt");
    assert_eq!(test_box.read("project/scratch.txt"), "a\nb\n");

    let mut scripts = start(
        &test_box,
        "for n in 1 1; do python3 -c \"print($n)\"; done; python3 -c 'print(6 * 7)'",
    );
    test_box.answer(&["--for", "15m"]);
    scripts.expect("1\n1\n");
    test_box.answer(&["--deny"]);
    assert!(!scripts.finish().says("It was not approved.").stdout.contains("42"));
    running.finish();
}

#[test]
fn a_timed_approval_of_a_connection_or_a_request_admits_no_other_request() {
    let test_box = TestBox::new();
    let sink = Sink::start();
    let network = r#"(principal, action in [Box::Action::"net:connect", Box::Action::"http:request"], resource)"#;
    test_box.config(&format!("{BASH_AGENT}{}", sink.hosts(&["ask.test"])));
    test_box.also(&[&format!("permit {network}; @ask forbid {network};")]);
    let mut running = start(
        &test_box,
        "curl -s ask.test/first; curl -s ask.test/item; curl -s ask.test/item; echo twice
         curl -s -X DELETE ask.test/item; curl -s 'ask.test/item?all'",
    );
    assert_eq!(test_box.answer(&["--for", "15m"])["request"], "connect ask.test:80");
    assert_eq!(test_box.answer(&["--for", "15m"])["request"], "GET ask.test:80/item");
    running.expect("twice");
    assert_eq!(test_box.answer(&["--deny"])["request"], "DELETE ask.test:80/item");
    test_box.answer(&["--deny"]);
    running.finish();
    assert_eq!([sink.received("/first").len(), sink.received("/item").len()], [1, 2]);
}
