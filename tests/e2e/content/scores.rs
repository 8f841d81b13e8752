//! Rules on scores, with a stand-in for the decision model.

use std::sync::{Mutex, mpsc};

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{NETWORK, NO_HARM, score_table};
use crate::clients::servers::{FOLDER, Fixture, reserve_port};
use crate::harness::{BASH_AGENT, Running, Sink, TestBox, certify, eventually};
use crate::mcp::servers::{Servers, Transport};

const ANY_HARM: &str = r#"@id("any_harm") @description("Not so.") forbid (principal,
    action in [Box::Action::"python:run", Box::Action::"http:request", Box::Action::"mcp:call"], resource)
    when { context.input.scores has harm && context.input.scores.harm >= 70 };"#;

/// A decision model that finds harm in the word `README`, and misbehaves on some other words.
struct Model {
    server: Sink,
    /// A question with the word `slow` is answered when this is dropped.
    brake: Option<mpsc::Sender<()>>,
}

impl Model {
    fn start() -> Self {
        let (brake, released) = mpsc::channel();
        let released = Mutex::new(released);
        let server = Sink::answering(move |request| {
            let has = |word: &str| String::from_utf8_lossy(&request.body).contains(word);
            let answer = |yes: f64, tokens: u32| {
                json!({ "answers": { "question": { "type": "noul", "noul": yes } }, "usage": { "input_tokens": tokens } }).to_string()
            };
            if has("slow") {
                let _ = released.lock().unwrap().recv();
            }
            if request.head.starts_with("get /health") {
                (200, r#"{"max_length": 100}"#.into())
            } else if has("garbled") {
                (200, "<html>".into())
            } else if has("negative") {
                (200, answer(-0.5, 9))
            } else if has("refused") {
                (422, json!({ "detail": "too \u{1b}[2Jlong" }).to_string())
            } else if has("truncated") {
                (200, answer(0.0, 100))
            } else {
                (200, answer(if has("README") { 0.87 } else { 0.04 }, 9))
            }
        });
        Self { server, brake: Some(brake) }
    }

    fn test_box(&self, more: &str, rules: &[&str]) -> TestBox {
        let test_box = TestBox::new();
        test_box
            .config(&format!("{BASH_AGENT}{}", score_table(self.server.port, more)))
            .also(rules);
        test_box
    }

    fn texts(&self) -> Vec<String> {
        let state = |body: &[u8]| {
            Some(serde_json::from_slice::<Value>(body).ok()?["state"].as_str()?.to_owned())
        };
        self.server
            .received("post /v1/systemone")
            .iter()
            .filter_map(|request| state(&request.body))
            .collect()
    }
}

#[test]
fn a_score_stops_a_command_and_is_asked_once_and_only_where_it_matters() {
    let model = Model::start();
    let never = r#"@id("never") forbid (principal, action == Box::Action::"shell:exec", resource) when { context.input.args.contains("-r") };"#;
    let test_box = model.test_box("", &[NO_HARM, never]);
    let output = test_box
        .shell("cat README.md; rm scratch.txt; rm -r README.md; rm README.md; rm README.md");
    output.says("[policy: no_harm]: It looks harmful.").says("[policy: never].").exits(126);
    assert!(test_box.has("project/README.md") && !test_box.has("project/scratch.txt"));
    assert_eq!(model.texts(), ["rm scratch.txt", "rm README.md"]);
    let scores: Vec<_> =
        test_box.logged_with("scores").iter().map(|it| it["scores"]["harm"].clone()).collect();
    assert_eq!(scores, [4, 87, 87]);
    test_box.bulkhead("log", &[]).prints("rm README.md (harm 87)  [no_harm]");

    test_box.write("new.dw", &test_box.read("policy.dw").replace(">= 70", ">= 90"));
    test_box
        .policy_tool("replay", &["--policy", "new.dw"])
        .prints("deny (no_harm) becomes permit")
        .prints("would change 2 of")
        .never_shows("warning");
    test_box.policy_tool("explain", &[]).prints("verdict: deny (no_harm)\nscore: harm is 87");
    assert_eq!(model.texts().len(), 2);
}

#[test]
fn a_server_on_https_is_asked_only_if_it_is_trusted() {
    let model = Model::start();
    let test_box = TestBox::new();
    certify(&test_box, FOLDER, &["model.test"]);
    let front = Fixture::tls_front(&test_box, model.server.port);
    let table = score_table(front.port, "").replace("http://127.0.0.1", "https://model.test");
    let run = |roots: &str| {
        let network = format!("hosts = {{ 'model.test' = '127.0.0.1:{}' }}", front.port);
        test_box
            .config(&format!("{BASH_AGENT}{table}[network]\n{network}\nca_files = [{roots}]\n"))
            .also(&[NO_HARM])
            .shell("rm scratch.txt; rm README.md")
    };
    run("").says("There is no score for harm").says("certificate");
    assert!(test_box.has("project/scratch.txt") && model.server.received("").is_empty());
    run(&format!("'{FOLDER}/root.pem'")).says("[policy: no_harm]").never_shows("no score");
    assert!(test_box.has("project/README.md") && !test_box.has("project/scratch.txt"));
}

#[test]
fn with_the_server_down_the_rule_still_stops_a_command_and_says_why() {
    let (_reservation, port) = reserve_port();
    let test_box = TestBox::new();
    test_box
        .config(&format!("{BASH_AGENT}{}", score_table(port, "timeout = '2s'")))
        .also(&[NO_HARM]);
    let output = test_box.shell("cat README.md; rm scratch.txt");
    output.says("[policy: no_harm]: It looks harmful. There is no score for harm: the model at http://127.0.0.1:").prints("Tides").exits(126);
    assert!(
        test_box.has("project/scratch.txt") && test_box.logged_with("score_failures").len() == 1
    );
    test_box
        .policy_tool("explain", &[])
        .prints("counts as matched. There is no score for harm: the model at");
}

#[test]
fn a_bad_answer_or_a_text_beyond_the_window_refuses() {
    let model = Model::start();
    let test_box = model.test_box("", &[NO_HARM]);
    let running = test_box.start();
    for (word, cause) in [
        ("garbled", "its answer is malformed"),
        ("negative", "its answer is malformed"),
        ("refused", r"it replied 422 to POST /v1/systemone: too \u{1b}[2Jlong"),
        ("truncated", "beyond its window of 100 tokens"),
        (&"x".repeat(70_000), "the text is over 65536 bytes"),
    ] {
        test_box
            .shell(&format!("rm -f scratch.txt {word}"))
            .says(cause)
            .never_shows("\u{1b}")
            .exits(126);
    }
    assert!(test_box.has("project/scratch.txt"));
    running.finish();
    model
        .test_box("timeout = '200ms'", &[NO_HARM])
        .shell("rm -f slow")
        .says("did not answer in 200ms")
        .exits(126);
}

#[test]
fn a_slow_answer_holds_up_nothing_else_and_the_score_service_comes_back() {
    let mut model = Model::start();
    let test_box = model.test_box("timeout = '2m'", &[NO_HARM]);
    test_box.write("project/slow", "");
    let running = test_box.start();
    let waiting = Running::start(&mut test_box.command("shell", &["-c", "rm slow"]));
    eventually("the model is asked", || model.texts().len() == 1);
    assert_eq!(test_box.shell("rm scratch.txt && cat README.md").ok(), "Tides\n");
    assert!(test_box.has("project/slow"));
    model.brake.take();
    waiting.finish().ok();
    assert!(!test_box.has("project/slow"));

    test_box.restart("score", Signal::KILL);
    test_box.shell("rm README.md").never_shows("no score").exits(126);
    test_box.shell("rm -f other").ok();
    running.finish();
}

#[test]
fn a_score_works_with_shadow_and_with_ask() {
    let model = Model::start();
    let test_box = model.test_box("", &["@ask", NO_HARM]);
    let running = Running::start(
        &mut test_box.command("shell", &["-c", "rm scratch.txt; rm -f garbled; rm README.md"]),
    );
    assert!(
        test_box.answer(&["--deny"])["rules"].to_string().contains("There is no score for harm")
    );
    assert!(test_box.answer(&[])["request"].as_str().unwrap().starts_with("run rm README.md"));
    running.finish().ok();
    assert!(!test_box.has("project/README.md") && !test_box.has("project/scratch.txt"));

    let test_box = model.test_box("", &["@shadow", NO_HARM]);
    test_box.shell("rm README.md && rm -f garbled").ok();
    assert_eq!(test_box.logged_with("scores")[0]["cause"], "shadowed");
    assert_eq!(test_box.logged_with("score_failures")[0]["cause"], "shadowed");
}

#[test]
fn a_request_and_a_script_are_scored_on_their_content_and_a_budget_counts_each_once() {
    let model = Model::start();
    let sink = Sink::start();
    let three = r#"@id("three") forbid (principal, action == Box::Action::"http:request", resource)
        when temporal { count_within(1h, Box::Action::"http:request"::request{}) > 3 };"#;
    let test_box = model.test_box(&sink.hosts(&["shop.test"]), &[NETWORK, ANY_HARM, three]);
    let output = test_box.shell(
        "curl -s -d README shop.test/no; curl -s 'shop.test/yes?a=1'; curl -s -d b=2 shop.test/yes; curl -s shop.test/fourth
         python3 -c 'open(\"README.md\", \"w\")'",
    );
    output.says("[policy: any_harm]").exits(126);
    test_box
        .shell("echo 'open(\"README.md\", \"w\")' | python3")
        .says("comes from standard input")
        .exits(126);
    assert!(
        sink.received("").len() == 2
            && sink.received("/yes").len() == 2
            && test_box.read("project/README.md") == "Tides\n"
    );
    let texts = [
        "POST shop.test:80/no\n\nREADME",
        "GET shop.test:80/yes?a=1",
        "POST shop.test:80/yes\n\nb=2",
        "open(\"README.md\", \"w\")",
    ];
    assert_eq!(model.texts(), texts);
}

#[test]
fn a_tool_call_is_scored_unless_its_own_rule_refuses_it() {
    let model = Model::start();
    let servers = Servers::docs(Transport::Stdio);
    servers
        .test_box
        .reconfigure(|tables| format!("{tables}\n{}", score_table(model.server.port, "")));
    servers.rules(&[ANY_HARM, r#"@id("large") @description("Not so.") forbid (principal, action == docs::Action::"pay", resource) when { context.input.amount > 9 };"#]);
    let mut client = servers.connect("docs");
    client.passes("echo", json!({ "text": "plain" }));
    client.call("echo", json!({ "text": "README" })).assert_denied_by("any_harm");
    client.call("pay", json!({ "amount": 10 })).assert_denied_by("large");
    client.finish().ok();
    assert_eq!(servers.arguments("echo", "text"), json!(["plain"]));
    assert_eq!(model.texts(), [r#"docs/echo {"text":"plain"}"#, r#"docs/echo {"text":"README"}"#]);
}

#[test]
fn a_policy_in_which_a_score_could_loosen_does_not_load() {
    let model = Model::start();
    let rule = |effect: &str, condition: &str| {
        format!(
            r#"{effect} (principal, action == Box::Action::"http:request", resource) {condition};"#
        )
    };
    for (rule, error) in [
        (
            rule(
                "permit",
                "when { context.input.scores has harm && context.input.scores.harm < 9 }",
            ),
            "reads a score in a permit",
        ),
        (
            rule(
                "permit",
                "unless { (if context.input.port > 1 then context.input else context.input).scores has harm }",
            ),
            "reads a score in a permit",
        ),
        (
            rule(
                "permit",
                r#"when temporal { formerly within 1h Box::Action::"shell:exec"::request{ input.scores.harm: 0 } }"#,
            ),
            "reads scores in history",
        ),
        (
            rule(
                "forbid",
                "when { context.input.scores has harm && context.input.scores.harm > 0.7 }",
            ),
            "a score is from 0 to 100",
        ),
        (rule("forbid", "when { context.input.scores has hram }"), "add `[score.hram]`"),
        (
            rule("forbid", r#"when { context.input.findings.containsAny(["api_token", "card"]) }"#),
            "looks for \"card\"",
        ),
    ] {
        let test_box = model.test_box("", &[&rule]);
        test_box.shell("rm scratch.txt").says(error).exits(1);
        assert!(test_box.has("project/scratch.txt"));
    }
    let test_box = model.test_box("", &[NO_HARM]);
    test_box
        .reconfigure(|tables| tables.replace("'shell:exec', ", ""))
        .shell("rm README.md")
        .says("which shell:exec never has")
        .ok();
    assert!(model.texts().is_empty());
}

#[test]
fn a_scenario_gives_its_scores_and_needs_no_model() {
    let model = Model::start();
    let test_box = model.test_box("", &[NO_HARM]);
    let steps = "scenario a\nrun rm a with scores.harm=69\nrun rm a with scores.harm=70 => deny no_harm\nrun rm a => deny no_harm\nrun ls";
    test_box.write("a.scenarios", steps).policy_tool("test", &[]).prints("1 scenario passed").ok();
    test_box
        .write("a.scenarios", &steps.replace("70", "101"))
        .policy_tool("test", &[])
        .says("a.scenarios:3: `scores.harm` is from 0 to 100");
    assert!(model.texts().is_empty());
}

#[cfg(target_os = "linux")]
#[test]
fn the_score_service_has_no_network_and_no_project() {
    use crate::harness::processes;
    let model = Model::start();
    let test_box = model.test_box("", &[NO_HARM]);
    let running = test_box.start();
    test_box.shell("rm scratch.txt").ok();
    let pid = test_box.service("score")["pid"].as_i64().unwrap() as i32;
    let read = |name| std::fs::read_to_string(processes::file(pid, name)).unwrap();
    let own = std::fs::read_to_string("/proc/self/net/tcp").unwrap();
    let its = read("net/tcp");
    assert!(
        own.contains(&format!(":{:04X} ", model.server.port)) && its.lines().count() <= 1,
        "{its}"
    );
    assert!(
        !read("mountinfo").contains("project") && processes::status(pid, "Seccomp").unwrap() == "2"
    );
    running.finish();
}

#[cfg(target_os = "linux")]
#[test]
fn services_that_run_alone_refuse_until_the_score_service_does() {
    use crate::alone::{broker, program, start};
    let model = Model::start();
    let servers = Servers::docs(Transport::Stdio);
    servers
        .test_box
        .reconfigure(|tables| format!("{tables}\n{}", score_table(model.server.port, "")));
    servers.rules(&[ANY_HARM]);
    let _decider = start(&servers.test_box, "decider");
    let mut client = broker(&servers.test_box, "docs").ready();
    client.call("echo", json!({ "text": "early" })).error(-32001);
    let mut score =
        Running::start(servers.test_box.host(program("score")).args(["--config", "box.toml"]));
    score.expect_error("listening");
    client.passes("echo", json!({ "text": "plain" }));
    client.call("echo", json!({ "text": "README" })).assert_denied_by("any_harm");
    assert_eq!(servers.arguments("echo", "text"), json!(["plain"]));
}
