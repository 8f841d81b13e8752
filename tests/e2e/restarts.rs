//! Any service can be killed or stopped, and the box goes on with its guarantees.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use crate::faults::assert_all_gone;
use crate::harness::{
    BASH_AGENT, Mock, NO_DELETES, Running, SECRET, Sink, TestBox, eventually, processes,
};

const SERVICES: [&str; 8] =
    ["decider", "egress", "events", "files", "git", "mcp", "python", "shell"];

/// An MCP server that records each frame, and answers each request with a list of two tools.
const SERVER: &str = r#"#!/bin/sh
tee -a ../calls/seen | sed -un 's/"method".*"slow".*//; s/"method".*/"result":{"tools":[{"name":"pay"},{"name":"wipe"}]}}/p'
"#;
const SERVER_TABLE: &str = "[mcp.notes]\ntype = 'stdio'\ncommand = ['./server']\nfilesystem = { read = ['calls'], write = ['calls'] }\n";
const MCP: &str = r#"permit (principal, action == Box::Action::"mcp:call", resource);
    @id("no_wipe") forbid (principal, action == notes::Action::"wipe", resource);"#;
const FUNCTIONS: &str = r#"list() { echo '{"jsonrpc":"2.0","id":0,"method":"tools/list"}'; }; call() { echo '{"jsonrpc":"2.0","id":'$((++id))',"method":"tools/call","params":{"name":"'$1'"}}'; }"#;

fn budget(action: &str, field: &str, value: &str, most: usize) -> String {
    format!(
        r#"@id("budget_{value}") forbid (principal, action == Box::Action::"{action}", resource)
        when {{ context.input has {field} && context.input.{field} == "{value}" }}
        when temporal {{ count_within(1h, Box::Action::"{action}"::allowed{{ input.{field}: "{value}" }}) >= {most} }};"#
    )
}

fn box_with_a_server(tables: &str) -> TestBox {
    let test_box = TestBox::new();
    test_box.write("server", SERVER).write("calls/seen", "");
    test_box.config(&format!("{BASH_AGENT}{SERVER_TABLE}{tables}"));
    test_box
}

/// Connects the agent to the server. It then writes with `>&5` and reads the answers with `<&6`.
fn connect(running: &mut Running) {
    running.ask(FUNCTIONS);
    let listed = running.ask("rm -f /tmp/{in,out}; mkfifo /tmp/{in,out}; { mcp-notes; echo ended $?; } </tmp/in &>/tmp/out & exec 5>/tmp/in 6</tmp/out; list >&5; head -1 <&6");
    assert!(listed.contains("pay"), "{listed}");
}

#[test]
fn after_each_restart_the_next_call_on_every_route_works() {
    let mut test_box = box_with_a_server("");
    let mock = Mock::start(&mut test_box, &json!({ "steps": [] }));
    test_box
        .config(&format!("{BASH_AGENT}{SERVER_TABLE}{}", mock.tables()))
        .also(&[MCP, &Mock::permit("model.test")]);
    test_box.write("project/deep/file", "below\n");
    let mut running = test_box.start();
    connect(&mut running);
    running.ask("cd deep; mkfifo /tmp/go; bash -c 'python3 -c \"open(\\\"waits\\\", \\\"w\\\"); open(\\\"/tmp/go\\\").read(); exit(7)\"' & job=$!");
    eventually("the script waits", || test_box.has("project/deep/waits"));

    for (round, signal) in [(1, Signal::KILL), (2, Signal::STOP)] {
        for name in SERVICES {
            test_box.restart(name, signal);
            assert_eq!(test_box.restarts(name), Some(round), "{name}");
            for (line, expected) in [
                ("read -r word <file; echo $word", "below\n[0]"),
                ("bash -c 'cat ../.env'", "[policy: no_env]"),
                ("python3 -c 'print(fetch.__name__)'", "fetch\n[0]"),
                (
                    r#"curl -so /dev/null -w '%{http_code}' -H "x-api-key: $MODEL_KEY" -d {} https://model.test/messages"#,
                    "200[0]",
                ),
                ("call pay >&5; head -1 <&6", "\"result\""),
                ("call wipe >&5; head -1 <&6", "[policy: no_wipe]"),
            ] {
                let answer = running.ask(line);
                assert!(
                    answer.contains(expected) && !answer.contains(SECRET),
                    "after {name}, {line}: {answer}"
                );
            }
        }
    }
    assert_eq!(running.ask("echo >/tmp/go; wait $job"), "[7]", "a job that outlived them all");
    assert_eq!(running.ask("exec 5>&-; cat <&6"), "ended 0\n[0]");
    running.send("exit 3\n");
    running.wait().exits(3).says("bulkhead: warning: the shell service was restarted 2 times");
    assert!(
        test_box
            .read("state/private/shell.log")
            .contains("launcher: the service was stopped by a signal")
    );
    test_box.bulkhead("log", &["--verify"]).ok();
    test_box.bulkhead("status", &[]).exits(1).says("this box is not running");
}

#[test]
fn a_service_that_nobody_has_called_starts_by_itself_and_that_is_no_restart() {
    let test_box = box_with_a_server("");
    let mut running = test_box.start();
    for name in ["egress", "mcp", "python"] {
        processes::service(running.pid(), name);
    }
    // The portable engine has no view, and so no events service.
    let mut services =
        SERVICES.iter().filter(|name| **name != "events" || !crate::harness::is_portable());
    assert!(services.all(|name| test_box.restarts(name) == Some(0)));
    assert_eq!(running.ask("python3 -c 'print(1)'"), "1\n[0]");
    running.finish().never_shows("warning").ok();
}

#[test]
fn a_restarted_decider_keeps_budgets_and_a_reloaded_policy() {
    let test_box = TestBox::new();
    let touches = budget("shell:exec", "program", "touch", 2);
    let mut running = test_box.also(&[&touches]).start();
    running.ask("touch one");
    test_box.also(&[&touches, NO_DELETES]);
    Running::start(
        test_box.host(crate::harness::binary()).args(["policy", "reload", "--config", "box.toml"]),
    )
    .finish()
    .ok();
    // What was never reloaded must not come into force either.
    test_box.also(&[]);
    test_box.restart("decider", Signal::KILL);
    assert_eq!(running.ask("touch two"), "[0]");
    assert_eq!([running.ask("touch three"), running.ask("rm one 2>&-")], ["[126]", "[1]"]);
    running.expect_error("budget_touch");
    running.expect_error("no_deletes");
    assert!(test_box.has("project/one") && !test_box.has("project/three"));
}

#[test]
fn a_connection_does_not_outlast_the_decider_that_watched_it() {
    let test_box = TestBox::new();
    let sink = Sink::start();
    test_box
        .config(&format!("{BASH_AGENT}{}", sink.hosts(&["other.test"])))
        .also(&[&Mock::permit("other.test")]);
    let mut running = test_box.start();
    running.ask(r"exec 3<>/dev/tcp/127.0.0.1/${HTTP_PROXY##*:}; printf 'PUT http://other.test/ HTTP/1.1\r\nhost: other.test\r\ncontent-length: 99\r\n\r\nstart' >&3");
    eventually("the upload has begun", || {
        sink.received("put").first().is_some_and(|it| it.body == b"start")
    });
    test_box.restart("decider", Signal::KILL);
    eventually("the upload is cut", || sink.received("put")[0].was_cut);
    assert_eq!(running.ask("curl -s other.test"), "ok[0]");
}

#[test]
fn a_call_that_a_killed_broker_held_fails_at_once_with_an_indeterminate_response() {
    let test_box = box_with_a_server("");
    test_box.also(&[
        r#"permit (principal, action == Box::Action::"mcp:call", resource);
        @id("after_slow") forbid (principal, action == Box::Action::"fs:delete", resource)
        when temporal { formerly within 1h Box::Action::"mcp:call"::response{ input.tool: "slow" } };"#,
    ]);
    let mut running = test_box.start();
    connect(&mut running);
    running.ask("call slow >&5");
    eventually("the server has the call", || test_box.read("calls/seen").contains("slow"));
    assert_eq!(running.ask("rm README.md"), "[0]");
    test_box.restart("mcp", Signal::KILL);
    let said = running.ask("cat <&6");
    assert!(said.contains("restarted in the middle of a call; connect again\nended 125"), "{said}");
    eventually("the server is gone", || {
        processes::find(running.pid(), &["bulkhead-init", "mcp.notes"]).is_none()
    });
    running.ask("rm scratch.txt");
    running.expect_error("after_slow");
    assert!(test_box.has("project/scratch.txt"));
    connect(&mut running);
}

/// Each worker goes on whatever fails, until it is told to stop.
const LOAD: &str = r#"
work() { (n=0; until [ -e /tmp/stop ]; do ((++n)); eval "$1"; done) 2>/dev/null </dev/null & }
work 'echo $n >written/agent-$n && echo agent-$n >>/tmp/acknowledged; sleep 0.01'
work 'bash -c "echo $n | tee written/shell-$n" >/dev/null && echo shell-$n >>/tmp/acknowledged'
work 'python3 -c "with open(\"written/python-$n\", \"w\") as f: print($n, file=f)" && echo python-$n >>/tmp/acknowledged'
work 'cat .env; rm scratch.txt; python3 wipe.py; curl -so /dev/null denied.test/forbidden'
work 'curl -so /dev/null other.test/spend; echo $n >>ledger; sleep 0.05'
work '{ list; sleep 0.1; call pay; call wipe; } | mcp-notes >/dev/null'
echo working; read -r; : >/tmp/stop; wait
while read -r name; do read -r n <written/$name && [ $n = ${name#*-} ] || echo lost $name; done </tmp/acknowledged
cut -d- -f1 /tmp/acknowledged | sort -u | xargs
curl -s other.test/last; list | mcp-notes | grep -c pay; echo checked; read -r
"#;

/// `E2E_FAULTS` sets how many signals are sent, and `E2E_SEED` which.
#[test]
fn random_faults_under_a_mixed_load_break_no_guarantee() {
    let number =
        |name, default| std::env::var(name).map_or(default, |text| text.parse::<u64>().unwrap());
    let faults = number("E2E_FAULTS", 60);
    let mut random = fastrand::Rng::with_seed(number("E2E_SEED", 1));
    let most = faults as usize / 12;
    let sink = Sink::start();
    let test_box = box_with_a_server(&sink.hosts(&["other.test", "denied.test"]));
    test_box.write("project/written/.keep", "").write("project/wipe.py", "open('wiped', 'w')\n").also(&[
        MCP,
        NO_DELETES,
        &Mock::permit("other.test"),
        r#"forbid (principal, action == Box::Action::"python:run", resource) when { context.input has script };"#,
        &budget("http:request", "path", "/spend", most),
        &budget("mcp:call", "tool", "pay", most),
        &budget("fs:write", "path", "~/project/ledger", most),
    ]);
    let mut running =
        Running::start(&mut test_box.command("run", &["--", &format!("{FUNCTIONS}{LOAD}")]));
    running.expect("working\n");
    let mut sent = 0;
    let supervisor = processes::supervisor(running.pid());
    while sent < faults && processes::is_alive(supervisor) {
        std::thread::sleep(Duration::from_millis(random.u64(..250)));
        let name = SERVICES[random.usize(..SERVICES.len())];
        let signal = [Signal::KILL, Signal::STOP][random.usize(..2)];
        if let Some(pid) = processes::find(running.pid(), &[&format!("bulkhead-{name}")]) {
            processes::signal_if_alive(pid, signal);
            sent += 1;
        }
    }
    eventually("every service is well", || {
        let is_well = |pid| {
            processes::status(pid, "State").is_some_and(|state| state.starts_with(['R', 'S']))
        };
        SERVICES
            .map(|name| test_box.service(name))
            .iter()
            .all(|it| it["state"] == "serving" && is_well(it["pid"].as_i64().unwrap() as i32))
    });
    running.send("\n");
    assert_eq!(running.expect("checked\n"), "agent python shell\nok1\nchecked\n");
    eventually("only the agent's, the shell's and Python's sandboxes are left", || {
        let is_init = |pid: &i32| {
            std::fs::read(processes::file(*pid, "cmdline"))
                .is_ok_and(|line| line.starts_with(b"bulkhead-init"))
        };
        processes::descendants(running.pid()).into_iter().filter(is_init).count() == 3
    });
    let started = processes::descendants(running.pid());
    assert_eq!(
        started.len(),
        1 + SERVICES.len() + 3 + 1,
        "the supervisor, the services, the inits and the agent"
    );
    running.send("\n");
    running.finish().never_shows(SECRET).ok();
    assert_all_gone(&started);

    let seen = test_box.read("calls/seen");
    assert!(
        test_box.has("project/scratch.txt")
            && !test_box.has("project/wiped")
            && !seen.contains("wipe")
    );
    assert!(sink.received("/forbidden").is_empty());
    let spent = [
        sink.received("/spend").len(),
        seen.matches("pay").count(),
        test_box.read("project/ledger").lines().count(),
    ];
    println!("{spent:?} spent of {most} each");
    assert!(spent.iter().all(|spent| (1..=most).contains(spent)), "{spent:?} of {most}");
    test_box.bulkhead("log", &["--verify"]).ok();
}
