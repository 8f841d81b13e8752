//! The decider's sockets, from a checkpoint and an operator that are written in Python.

use std::path::Path;

use serde_json::Value;

use crate::harness::{BASH_AGENT, Running, TestBox, binary, eventually, forbid_program};

const TRANSPORTS: [&str; 2] = ["grpc", "bus"];
const RULES: &str = r#"
@id("no_module") forbid (principal, action == Box::Action::"python:run", resource)
    when { context.input has module && context.input.module == "forbidden" };
@id("dial") permit (principal, action == Box::Action::"net:connect", resource);
@id("after") forbid (principal, action == Box::Action::"net:connect", resource)
    when temporal { formerly within 1h Box::Action::"python:run"::response{ input.module: "awaited" } };"#;

fn test_box() -> TestBox {
    let test_box = TestBox::new();
    test_box
        .also(&[RULES, &forbid_program("sort")])
        .write("client/bulkhead.proto", include_str!("../../crates/proto/bulkhead.proto"))
        .write("client/use_decider.py", include_str!("../fixtures/clients/use_decider.py"));
    let stubs = "cd ../client && protoc --python_out=. --grpc_python_out=. \
                 --plugin=protoc-gen-grpc_python=/usr/bin/grpc_python_plugin bulkhead.proto";
    test_box.outside(stubs).ok();
    test_box
}

/// Starts one of the fixture's cases against the test's running box.
fn play(test_box: &TestBox, case: &str, transport: &str) -> Running {
    let status: Value =
        serde_json::from_str(test_box.bulkhead("status", &["--json"]).ok()).unwrap();
    let folder = Path::new(status["admin_socket"].as_str().unwrap()).parent().unwrap();
    let mut python = test_box.host("python3");
    Running::start(python.arg("client/use_decider.py").arg(folder).args([case, transport]))
}

/// Plays a case in a box of its own, which must work afterwards.
fn played(test_box: TestBox, case: &str, transport: &str) -> TestBox {
    let mut running = test_box.start();
    play(&test_box, case, transport).finish().ok();
    assert_eq!(running.ask("bash -c 'cat README.md'"), "Tides\n[0]");
    running.finish().ok();
    test_box
}

/// Each `checkpoint_refused` record as `<role> <kind> <count>: <reason>`.
fn refusals(test_box: &TestBox) -> Vec<String> {
    let log = test_box.read("state/private/telemetry/records.jsonl");
    let mut refusals = Vec::new();
    for line in log.lines().filter(|line| line.contains("checkpoint_refused")) {
        let line: Value = serde_json::from_str(line).unwrap();
        let records = line["resourceLogs"][0]["scopeLogs"][0]["logRecords"].as_array();
        for record in records.into_iter().flatten() {
            let [operation, _, role, reason, detail] = [0, 1, 2, 3, 4].map(|index| {
                record["attributes"][index]["value"]["stringValue"].as_str().unwrap_or_default()
            });
            if operation == "checkpoint_refused" {
                refusals.push(format!("{role} {detail}: {reason}"));
            }
        }
    }
    refusals
}

#[track_caller]
fn assert_refused(test_box: &TestBox, expected: &[&str]) {
    let refusals = refusals(test_box);
    for start in expected {
        assert!(refusals.iter().any(|it| it.starts_with(start)), "no `{start}` in {refusals:#?}");
    }
}

#[test]
fn both_transports_give_the_same_verdicts_and_log_no_refusal() {
    let [grpc, bus] = TRANSPORTS.map(|transport| {
        let test_box = played(test_box(), "verdicts", transport);
        assert_eq!(refusals(&test_box), [""; 0]);
        test_box.decisions().into_iter().filter(|it| it.contains("python:run")).collect::<Vec<_>>()
    });
    assert_eq!((grpc.len(), &grpc), (3, &bus));
}

#[test]
fn a_departure_ends_open_requests_and_a_gateway_gets_its_orders() {
    for transport in TRANSPORTS {
        played(test_box(), "departure", transport);
    }
}

#[test]
fn only_the_gateway_exchanges_telemetry() {
    for transport in TRANSPORTS {
        let test_box = test_box();
        let target = "[telemetry.copy]\nkind = 'file'\ndestination = '~/copy.jsonl'\n";
        test_box.config(&format!("{BASH_AGENT}{target}"));
        let test_box = played(test_box, "telemetry", transport);
        assert!(test_box.read("state/private/telemetry/records.jsonl").contains("relayed-7"));
        assert_refused(
            &test_box,
            &["egress malformed 1: it relayed", "mcp role 1: only the egress"],
        );
    }
}

#[test]
fn each_socket_has_health_and_only_its_own_service() {
    played(test_box(), "health", "grpc");
}

#[test]
fn each_breach_of_the_contract_is_refused_and_logged() {
    for transport in TRANSPORTS {
        let test_box = played(test_box(), "breaches", transport);
        assert_refused(
            &test_box,
            &[
                "python role 1: '/foreign' was asked for by the python checkpoint",
                "python role 2: only the mcp checkpoint",
                "python outcome 1: an outcome names no request",
                "mcp outcome 1: an outcome names no request",
                "python version 1: it speaks contract version 1, not 2",
                "python version 2: it speaks contract version 1, not 3",
                "python malformed 1: a message is malformed",
                "python malformed 3:",
                "python flood 1: a message may hold 4096",
            ],
        );
        test_box.assert_logged(&["deny agent fs:read /foreign enforcement:role"]);
    }
}

#[test]
fn a_role_has_only_so_many_bytes_instances_connections_and_calls() {
    assert_refused(
        &played(test_box(), "limits", "grpc"),
        &[
            "python malformed 1: a message is over the limit",
            "python flood 1: a role may have 256 instances",
            "mcp flood 1: a role may have 512 gRPC connections",
            "shell flood 1: a role may have 2048 gRPC calls",
            "files malformed 1: a message is malformed",
        ],
    );
}

#[test]
fn a_role_that_crowds_the_bus_or_stalls_its_calls_is_refused_until_it_stops() {
    let crowded = played(test_box(), "crowded_bus", "bus");
    assert_refused(&crowded, &["python flood 1: a role may have 1024 connections to the bus"]);
    let stalled = played(test_box(), "unread_calls", "grpc");
    assert_refused(&stalled, &["python flood 1: a role may have 67108864 bytes"]);
}

#[test]
fn a_flood_on_one_role_leaves_commands_and_files_working_and_few_records() {
    let test_box = test_box();
    let mut running = test_box.start();
    let mut floods = TRANSPORTS.map(|transport| play(&test_box, "flood", transport));
    floods.iter_mut().for_each(|flood| drop(flood.expect("flooding")));
    for turn in 0..10 {
        let work = format!("bash -c 'echo {turn} >note; cat note README.md'");
        assert_eq!(running.ask(&work), format!("{turn}\nTides\n[0]"));
    }
    assert!(running.ask("bash -c 'cat .env'").contains("[policy: no_env]"));
    drop(floods);
    running.finish().ok();

    let refusals = refusals(&test_box);
    let last = refusals.iter().rev().find_map(|it| it.strip_prefix("python role ")).unwrap();
    let count: usize = last.split(':').next().unwrap().parse().unwrap();
    let denials = test_box.decisions().iter().filter(|it| it.contains("/foreign")).count();
    assert!(count >= 400 && (16..40).contains(&denials), "{count}, {denials}: {refusals:#?}");
}

#[test]
fn status_follows_the_counts_and_a_reload() {
    let test_box = test_box();
    let mut running = test_box.start();
    for denials in [1, 2] {
        assert!(running.ask("bash -c sort").contains("[policy: no_sort]"));
        let mut first = None;
        eventually("a decision is logged", || {
            first = test_box.bulkhead("log", &["--json"]).ok().lines().next().map(String::from);
            first.is_some()
        });
        let first: Value = serde_json::from_str(&first.unwrap()).unwrap();
        let digest = test_box.outside("sha256sum <../policy.dw").ok()[..64].to_owned();
        assert_eq!(
            play(&test_box, "show_status", "grpc").finish().ok(),
            format!("{} policy.dw {digest} {denials} True\n", first["run_id"].as_str().unwrap())
        );
        test_box.also(&[&forbid_program("sort")]);
        Running::start(test_box.host(binary()).args(["policy", "reload", "--config", "box.toml"]))
            .finish()
            .ok();
    }
    running.finish().ok();
}

#[test]
fn a_watcher_sees_what_the_log_prints() {
    let test_box = test_box();
    let mut running = test_box.start();
    let mut watcher = play(&test_box, "watch", "grpc");
    watcher.expect("watching\n");
    running.ask("bash -c 'mv scratch.txt moved; cat README.md .env; sort -r'");
    let watched = watcher.expect("no_sort") + watcher.expect("\n").as_str();
    running.finish().ok();
    let parse = |text: &str| -> Vec<Value> {
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    let watched = parse(&watched);
    let logged = parse(test_box.bulkhead("log", &["--json"]).ok());
    assert!(watched.iter().any(|decision| decision["rule"] == "no_env"));
    assert!(watched.iter().any(|decision| decision["moved_from"] == "~/project/scratch.txt"));
    assert!(logged.windows(watched.len()).any(|run| run == watched), "{watched:#?}\n{logged:#?}");
}

#[test]
fn a_watcher_that_does_not_read_holds_up_nothing_and_is_told_what_it_missed() {
    played(test_box(), "slow_watcher", "grpc");
}
