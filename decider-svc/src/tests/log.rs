use std::sync::atomic::Ordering::SeqCst;

use bulkhead_bus::proto::ask::Input;
use bulkhead_bus::proto::{Ask, CommandInput, Outcome, Role};
use serde_json::{Value as Json, json};

use super::fixture::*;
use crate::audit::Log;

/// Each attribute as `key=value`, without the usual prefix.
fn attributes(holder: &Json) -> Vec<String> {
    fn text(value: &Json) -> String {
        match value["arrayValue"]["values"].as_array() {
            Some(values) => format!("[{}]", values.iter().map(text).collect::<Vec<_>>().join("|")),
            None if value["intValue"].is_string() => {
                format!("#{}", value["intValue"].as_str().unwrap())
            }
            None => value["stringValue"].as_str().unwrap().into(),
        }
    }
    let pair = |attribute: &Json| {
        let key = attribute["key"].as_str().unwrap().trim_start_matches("strands.box.policy.");
        format!("{key}={}", text(&attribute["value"]))
    };
    holder["attributes"].as_array().unwrap().iter().map(pair).collect()
}

/// The log record and the span of the one decision.
fn logged(policy: &str, ask: Ask) -> (Json, Json) {
    let fixture = Fixture::new(policy);
    fixture.ask(ask);
    let lines = fixture.log_lines();
    assert_eq!(lines.len(), 4);
    let logs = &lines[2]["resourceLogs"][0];
    let spans = &lines[3]["resourceSpans"][0];
    assert_eq!(
        attributes(&logs["resource"]).join(" "),
        "service.name=strands-box strands.box.name=box-1 strands.box.source=box \
         strands.box.run.id=run-1 bulkhead.log.version=1"
    );
    assert_eq!(logs["resource"], spans["resource"]);
    let logs = &logs["scopeLogs"][0];
    let spans = &spans["scopeSpans"][0];
    assert_eq!([&logs["scope"], &spans["scope"]], [&json!({"name": "strands-box.policy"}); 2]);
    (logs["logRecords"][0].clone(), spans["spans"][0].clone())
}

#[test]
fn a_denied_command_has_a_record_and_a_matching_span() {
    let policy = format!("@description(\"No.\") {}", rule("forbid", "a", "shell:spawn", ""))
        + "forbid (principal, action, resource);";
    let command =
        CommandInput { expanded_args: vec![1], ..command_input(&["git", "\"\n", "secret"]) };
    let (record, span) = logged(&policy, ask(Input::Command(command)));
    let expected = [
        "principal=agent:self",
        "action=shell:spawn",
        "resource=/usr/bin/git",
        "verdict=deny",
        "cause=forbidden",
        "reason=a forbid rule matched",
        "rule=a",
        "category=shell",
        "description=No.",
        "process.command=/usr/bin/git",
        "process.command_args=[/usr/bin/git|\"\n|<redacted>]",
        "process.working_directory=/home/user/app",
        "determining.ids=[a|policy_1]",
        "bulkhead.caller=shell",
    ];
    assert_eq!(attributes(&record), expected);
    assert_eq!(record["eventName"], "strands.box.policy.decision");
    assert_eq!((&record["severityNumber"], &record["severityText"]), (&json!(13), &json!("deny")));
    for (key, digits) in [("traceId", 32), ("spanId", 16)] {
        assert_eq!(record[key].as_str().unwrap().len(), digits);
        assert_eq!(record[key], span[key]);
    }
    assert_eq!(attributes(&span), expected);
    assert_eq!((&span["name"], &span["kind"]), (&json!("policy shell:spawn"), &json!(1)));
    assert_eq!(
        [&span["startTimeUnixNano"], &span["endTimeUnixNano"]],
        [&record["timeUnixNano"]; 2]
    );
    assert!(span["status"].is_null());
}

#[test]
fn each_cause_and_kind_of_request_has_its_attributes() {
    let cases = [
        (
            ALLOW_ALL,
            post("a.test", "/v1", 0),
            "cause=permitted rule=all category=http server.address=a.test server.port=#443 http.request.method=POST determining.ids=[all] bulkhead.caller=shell",
        ),
        (
            "",
            read("~/a"),
            "cause=no_match reason=no permit matched rule=<default-deny> category=fs file.path=~/a bulkhead.caller=shell bulkhead.file.operation=read_content",
        ),
        (
            "",
            Ask { floor: floor(true), ..connect("a.test", None) },
            "cause=enforcement reason=is private rule=enforcement:reach-floor category=net server.address=a.test server.port=#443 bulkhead.caller=shell",
        ),
    ];
    for (policy, ask, expected) in cases {
        let all = attributes(&logged(policy, ask).0).join(" ");
        assert_eq!(all.find("cause=").map(|at| &all[at..]), Some(expected));
    }
    let (record, span) = logged(ALLOW_ALL, read("relative"));
    assert_eq!(
        attributes(&record)[4..6],
        ["cause=internal_fault", "error.type=strands.box.policy.evaluation_error"]
    );
    assert_eq!(span["status"]["code"], 2);
}

#[test]
fn more_decisions_than_the_queue_holds_all_arrive_in_order() {
    let fixture = Fixture::new(ALLOW_ALL);
    let path = |number| format!("/{number:04000}");
    assert!((0..1200).all(|number| fixture.permits(read(&path(number)))));
    assert!(fixture.logged().into_iter().map(|decision| decision.resource).eq((0..1200).map(path)));
}

#[test]
fn an_unwritable_log_denies_until_it_can_be_written_and_loses_nothing() {
    let fixture = Fixture::new(ALLOW_ALL);
    let wait_for_health = |healthy| {
        while fixture.log.health().is_ok() != healthy {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
    };
    fixture.log_full.store(true, SeqCst);
    assert!(fixture.permits(read("/before")));
    wait_for_health(false);
    assert!(fixture.ask(read("/during")).denial.contains("the decision log cannot be written"));
    fixture.log_full.store(false, SeqCst);
    wait_for_health(true);
    assert!(fixture.permits(read("/after")));
    let causes: Vec<_> = fixture.logged().into_iter().map(|decision| decision.cause).collect();
    assert_eq!(causes, ["permitted", "internal_fault", "permitted"]);
}

#[test]
fn closing_an_unwritable_log_fails_and_does_not_hang() {
    let fixture = Fixture::new(ALLOW_ALL);
    fixture.log_full.store(true, SeqCst);
    fixture.ask(read("/a"));
    assert!(fixture.log.close().is_err());
}

#[test]
fn a_torn_line_is_dropped_and_a_symlink_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(bulkhead_audit_log::FILE_NAME);
    let target = folder.path().join("other");
    std::fs::write(&path, format!("{{}}\n{{\"torn{}", "x".repeat(9000))).unwrap();
    let log_folder = folder.path().to_str().unwrap().into();
    let setup = bulkhead_bus::proto::DeciderSetup { log_folder, ..Default::default() };
    Log::open(&setup, bulkhead_policy::record::Record::control("box_started", "", None), None)
        .unwrap()
        .close()
        .unwrap();
    assert!(std::fs::read_to_string(&path).unwrap().starts_with("{}\n{\"resourceLogs\""));

    std::fs::remove_file(&path).unwrap();
    std::os::unix::fs::symlink(&target, &path).unwrap();
    assert!(
        Log::open(&setup, bulkhead_policy::record::Record::control("box_started", "", None), None)
            .is_err()
    );
    assert!(!target.exists());
}

#[test]
fn only_the_gateway_can_log_tokens_and_that_ends_no_request() {
    let seen = r#"when temporal { formerly within 1h Box::Action::"http:request"::response{} }"#;
    let fixture = Fixture::new(&permit_all_but(&[rule("forbid", "after", "fs:read", seen)]));
    let id = fixture.ask(post("a.test", "/v1/messages", 2)).id;
    let usage = Outcome { id, input_tokens: Some(7), only_usage: true, ..status(200) };
    assert!(!fixture.report(Role::Files, usage.clone()));
    assert!(fixture.report(Role::Egress, usage.clone()));
    assert!(fixture.permits(read("/a")));
    let lines = fixture.log_lines();
    let records = lines
        .iter()
        .flat_map(|line| line["resourceLogs"][0]["scopeLogs"][0]["logRecords"].as_array());
    let records = records.flatten().map(|record| attributes(record).join(" "));
    let expected =
        format!("subject={} gen_ai.usage.input_tokens=#7 gen_ai.usage.output_tokens=#0", usage.id);
    let counts: Vec<_> = records.filter(|record| record.contains("tokens_used")).collect();
    assert!(matches!(counts.as_slice(), [record] if record.ends_with(&expected)), "{counts:?}");
}
