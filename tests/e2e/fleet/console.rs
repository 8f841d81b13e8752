//! The console: who may use it, and what its page shows and does.

use rustix::process::Signal;
use serde_json::{Value, json};

use super::FIVE_STEPS;
use crate::harness::{NO_DELETES, Running, TestBox, binary, eventually, processes};

/// Starts the console, and returns it with the address that it has printed.
fn start(test_box: &TestBox, flags: &[&str]) -> (Running, String) {
    let mut console = Running::start(&mut test_box.command("console", flags));
    let address = console.expect("\n").trim().to_owned();
    (console, address)
}

#[test]
fn nothing_is_shown_or_approved_without_the_token_or_for_another_host_or_origin() {
    let test_box = TestBox::new();
    test_box.also(&[r#"@ask forbid (principal, action == Box::Action::"shell:exec", resource) when { context.input.program == "touch" };"#]);
    let (_console, address) = start(&test_box, &[]);
    let (base, token) = address.split_once("/?token=").unwrap();
    let running = Running::start(&mut test_box.command("shell", &["-c", "touch made; touch more"]));
    eventually("a question is put", || !test_box.questions().is_empty());
    let approval = json!({ "id": test_box.questions()[0]["id"], "answer": "15m", "wider": true });
    let status = |flags: &str| {
        test_box.outside(&format!("curl -s -o /dev/null -w '%{{http_code}}' {flags}")).stdout
    };
    let approve = format!("-d '{approval}' {base}/api/approval");
    let bearer = format!("-H 'authorization: Bearer {token}'");
    for (flags, expected) in [
        (format!("{base}/"), "401"),
        (format!("{base}/?token={}", &token[1..]), "401"),
        (format!("{base}/api/decisions?token={token}"), "401"),
        (approve.clone(), "401"),
        (format!("-H 'host: elsewhere.test' {address}"), "403"),
        (format!("{bearer} -H 'host: 127.0.0.1.elsewhere.test' {approve}"), "403"),
        (format!("{bearer} -H 'origin: http://127.0.0.1:1' {approve}"), "403"),
        (format!("{bearer} -H 'origin: null' {approve}"), "403"),
        (format!("{bearer} -X GET {approve}"), "404"),
        (address.clone(), "200"),
    ] {
        assert_eq!(status(&flags), expected, "{flags}");
    }
    assert!(test_box.questions().len() == 1 && !test_box.has("project/made"));
    assert_eq!(status(&format!("{bearer} -H 'origin: {base}' {approve}")), "200");
    running.finish().ok();
    assert!(test_box.has("project/made") && test_box.has("project/more"));
}

#[test]
fn a_console_that_starts_before_the_folders_first_run_shows_that_run() {
    let test_box = TestBox::new();
    let in_project = |args: &[&str]| {
        Running::start(test_box.host(binary()).current_dir(test_box.at("project")).args(args))
    };
    let mut console = in_project(&["console"]);
    let address = console.expect("\n").trim().to_owned();
    let (base, token) = address.split_once("/?token=").unwrap();
    let ask = format!("curl -s -H 'authorization: Bearer {token}' {base}/api/decisions");
    test_box.outside(&ask).prints("no box has run");
    in_project(&["shell", "-c", "cat README.md"]).finish().ok();
    eventually("it is shown", || test_box.outside(&ask).stdout.contains("README.md"));
}

#[test]
fn the_playground_runs_two_boxes_at_once_though_their_pages_have_gone() {
    let test_box = super::test_box();
    let (_console, address) = start(&test_box, &["--template", "template/box.toml"]);
    let (base, token) = address.split_once("/?token=").unwrap();
    let play = || {
        let mut curl = test_box.host("curl");
        curl.args(["-s", "-H", &format!("authorization: Bearer {token}"), "-d"]);
        Running::start(
            curl.args([test_box.gated_task("a").to_string(), format!("{base}/api/playground")]),
        )
    };
    let kept = play();
    let closed = play();
    eventually("two wait", || test_box.waiting_tasks() == 2);
    processes::signal(closed.pid(), Signal::KILL);
    closed.wait();
    play().finish().prints("two boxes are running in the playground");
    assert_eq!(test_box.waiting_tasks(), 2);
    test_box.open_gate();
    kept.finish().prints(r#""output":"through"#);
    play().finish().prints(r#""output":"through"#);
}

/// `E2E_SCREENSHOTS` names a folder for pictures of each view.
#[test]
fn in_chromium_the_page_filters_explains_approves_and_plays_from_the_keyboard() {
    let test_box = super::test_box();
    let rules = [
        include_str!("../../../examples/recipes/write-budget.dw"),
        r#"@id("ask_first") @description("A person decides on the release notes.") @ask("10m")
           forbid (principal, action == Box::Action::"shell:exec", resource) when { context.input.program == "tee" };"#,
        NO_DELETES,
    ];
    test_box.reconfigure(|tables| format!("{tables}[labels]\ngit = ['.git/**']\n")).also(&rules);
    test_box.tasks([json!({ "steps": FIVE_STEPS })]).start_tasks(&[]).finish().ok();
    test_box.shell("cat '<img src=x onerror=alert(1)>\u{202e}'; for n in $(seq 42); do echo >note-$n.md; done; cat note-*.md note-*.md .env").exits(1);
    let (_console, address) = start(&test_box, &[]);
    let script = "cat README.md .env; rm scratch.txt; echo Tides | tee RELEASE.md; read -r _; true";
    let running = Running::start(&mut test_box.command("shell", &["-c", script]));

    test_box.write("browse.py", include_str!("../../fixtures/clients/use_console.py"));
    let mut browser = test_box.host("python3");
    browser
        .args(["browse.py", &address])
        .args(std::env::var_os("E2E_SCREENSHOTS"))
        .env_remove("TMPDIR");
    let seen: Value = serde_json::from_str(Running::start(&mut browser).finish().ok()).unwrap();
    let says = |key: &str, text: &str| {
        assert!(seen[key].as_str().unwrap().contains(text), "no {text:?} in {key} of {seen:#}")
    };
    says("question", "run tee RELEASE.md");
    says("budgets", "42 of 60 in 1h");
    says("by-rule", "no_env\n2");
    says("services", "decider");
    says("explanation", "forbid no_env (policy.dw:");
    says("older", "Paused");
    says("markup", r"cat '<img src=x onerror=alert(1)>\u{202e}'");
    says("policy", "did you mean `fs:read`");
    says("jobs", "1 of 1");
    says("outcome", "2 denied");
    says("outputs", "<b>given</b>");
    says("played", "no_deletes");
    assert_eq!(
        (&seen["denials"], &seen["elements"], &seen["errors"]),
        (&json!(["no_deletes", "no_env", "no_env"]), &json!(0), &json!([]))
    );
    running.finish().ok();
    assert_eq!(test_box.read("project/RELEASE.md"), "Tides\n");
}
