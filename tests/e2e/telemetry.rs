//! The log's chain, its targets and the agent's own telemetry, read with the OTLP types.

use bulkhead_proto::text::hex;
use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest as Logs;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest as Metrics;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest as Spans;
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value};
use opentelemetry_proto::tonic::logs::v1::LogRecord;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use rustix::process::Signal;
use serde_json::json;

use crate::clients::servers::{FOLDER, Fixture};
use crate::harness::{
    BASH_AGENT, KEY, Mock, SECRET, Sink, TestBox, certify, eventually, processes,
};

const LOG: &str = "state/private/telemetry/records.jsonl";
const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";

#[derive(Default)]
struct Export {
    logs: Vec<Logs>,
    spans: Vec<Spans>,
    metrics: Vec<Metrics>,
}

impl Export {
    fn in_file(test_box: &TestBox, path: &str) -> Self {
        let mut export = Self::default();
        for line in test_box.read(path).lines() {
            match line.split('"').nth(1).unwrap() {
                "resourceLogs" => export.logs.push(serde_json::from_str(line).unwrap()),
                "resourceSpans" => export.spans.push(serde_json::from_str(line).unwrap()),
                _ => export.metrics.push(serde_json::from_str(line).unwrap()),
            }
        }
        export
    }

    fn posted(sink: &Sink, base: &str) -> Self {
        fn decoded<T: Message + Default>(sink: &Sink, path: String) -> Vec<T> {
            let requests = sink.received(&format!("post {path} "));
            assert!(
                requests
                    .iter()
                    .all(|request| request.head.contains("content-type: application/x-protobuf"))
            );
            requests.iter().map(|request| T::decode(request.body.as_slice()).unwrap()).collect()
        }
        let path = |signal: &str| format!("{base}/v1/{signal}");
        Self {
            logs: decoded(sink, path("logs")),
            spans: decoded(sink, path("traces")),
            metrics: decoded(sink, path("metrics")),
        }
    }

    fn records(&self) -> Vec<&LogRecord> {
        let scopes =
            self.logs.iter().flat_map(|logs| &logs.resource_logs).flat_map(|logs| &logs.scope_logs);
        scopes.flat_map(|scope| &scope.log_records).collect()
    }

    fn spans(&self) -> Vec<&Span> {
        let scopes = self
            .spans
            .iter()
            .flat_map(|spans| &spans.resource_spans)
            .flat_map(|spans| &spans.scope_spans);
        scopes.flat_map(|scope| &scope.spans).collect()
    }

    fn values(&self, key: &str) -> Vec<&str> {
        self.records().iter().filter_map(|record| text(&record.attributes, key)).collect()
    }
}

fn text<'a>(attributes: &'a [KeyValue], key: &str) -> Option<&'a str> {
    match attributes
        .iter()
        .find(|attribute| attribute.key == key)?
        .value
        .as_ref()?
        .value
        .as_ref()?
    {
        any_value::Value::StringValue(text) => Some(text),
        _ => None,
    }
}

#[test]
fn every_target_gets_what_it_includes_by_the_time_the_box_has_stopped() {
    let mut test_box = TestBox::new();
    let sink = Sink::start();
    test_box.variables.push(("COLLECTOR_KEY".into(), KEY.into()));
    test_box.config(&format!(
        "{BASH_AGENT}[telemetry.all]\nkind = 'file'\ndestination = '~/new/all.jsonl'\n\
         [telemetry.denials]\nkind = 'file'\ndestination = '~/project/denials.jsonl'\ninclude = ['deny']\n\
         [telemetry.collector]\nkind = 'otlp'\ndestination = 'http://127.0.0.1:{}/base/'\nsecret.ref = 'env://COLLECTOR_KEY'\n",
        sink.port
    ));
    let output = test_box
        .shell("env; for n in {1..400}; do : <README.md; done; cat .env; rm -f denials.jsonl");
    output.says("is a copy of this box's log").never_shows(KEY);

    let own = Export::in_file(&test_box, LOG);
    let all = Export::in_file(&test_box, "new/all.jsonl");
    assert!(all.records().len() > 400 && all.records().len() == all.spans().len());
    assert_eq!(all.values("strands.box.policy.verdict").len(), test_box.decisions().len());
    assert_eq!(
        own.values("strands.box.control.operation"),
        ["box_started", "policy_installed", "discovery_complete", "box_stopped"]
    );
    assert!(own.records().iter().all(|record| all.records().contains(record)));
    assert!(own.spans().iter().all(|span| all.spans().contains(span)));
    let posted = Export::posted(&sink, "/base");
    assert!(posted.records() == all.records() && posted.spans() == all.spans());
    assert!(
        sink.received("post")
            .iter()
            .all(|request| request.head.contains(&format!("authorization: bearer {KEY}")))
    );
    let denials = Export::in_file(&test_box, "project/denials.jsonl");
    let mut denied = own.records();
    denied.retain(|record| record.severity_text == "deny");
    assert!(
        denied.len() >= 2 && denials.records() == denied && denials.spans().len() == denied.len()
    );
}

#[test]
fn a_collector_on_https_gets_the_key_and_the_records_only_if_it_is_trusted() {
    let mut test_box = TestBox::new();
    let sink = Sink::start();
    test_box.variables.push(("COLLECTOR_KEY".into(), KEY.into()));
    certify(&test_box, FOLDER, &["collector.test"]);
    let front = Fixture::tls_front(&test_box, sink.port);
    let run = |roots: &str| {
        test_box.config(&format!(
            "{BASH_AGENT}[network]\nhosts = {{ 'collector.test' = '127.0.0.1:{}' }}\nca_files = [{roots}]\n\
             [telemetry.a]\nkind = 'otlp'\ndestination = 'https://collector.test'\nsecret.ref = 'env://COLLECTOR_KEY'\n",
            front.port
        ));
        test_box.shell("cat .env").exits(1);
    };
    run("");
    assert!(sink.received("").is_empty());
    assert!(test_box.read("state/private/egress.log").contains("certificate"));
    run(&format!("'{FOLDER}/root.pem'"));
    assert!(Export::posted(&sink, "").records().iter().any(|it| it.severity_text == "deny"));
    assert_eq!(sink.received(&format!("bearer {KEY}")).len(), sink.received("").len());
}

#[test]
fn a_collector_that_never_answers_holds_up_no_decision() {
    let test_box = TestBox::new();
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    test_box.config(&format!(
        "{BASH_AGENT}[telemetry.a]\nkind = 'otlp'\ndestination = 'http://{}'\n",
        silent.local_addr().unwrap()
    ));
    test_box.shell("for n in {1..3000}; do : <README.md || exit; done").ok();
    assert_eq!(
        test_box.decisions().iter().filter(|line| line.contains("README.md")).count() / 1000,
        3
    );
    assert!(test_box.read("state/private/egress.log").contains("not yet exported"));
}

#[test]
fn a_wrong_target_is_refused_with_its_cause() {
    let test_box = TestBox::new();
    for (table, cause) in [
        (
            "kind = 'file'\ndestination = '~/a'\ninclude = []",
            "the target names no signal, so nothing would reach it",
        ),
        (
            "kind = 'file'\ndestination = '~/a'\ninclude = ['deny', 'deny']",
            "the target names deny twice",
        ),
        ("kind = 'file'\ndestination = '~/b/../a'", "carries a `..` component"),
        ("kind = 'file'\ndestination = '~/state/trust/a'", "but outside its private tree"),
        ("kind = 'file'\ndestination = '~/state/private/history/a.jsonl'", "its own files"),
        ("kind = 'file'\ndestination = '~/policy.dw'", "config or policy"),
        ("kind = 'syslog'\ndestination = 'a'", "write \"file\" or \"otlp\""),
        (
            "kind = 'otlp'\ndestination = 'https://me:hunter2@a.test'",
            "not a plain http or https URL",
        ),
        ("kind = 'otlp'\ndestination = 'http://a.test'\nsecret.ref = 'env://K'", "in the clear"),
        (
            "kind = 'otlp'\ndestination = 'https://a.test'\nsecret.ref = 'env://K'",
            "credential variable K is not set",
        ),
    ] {
        test_box
            .config(&format!("{BASH_AGENT}[telemetry.a]\n{table}\n"))
            .shell("true")
            .exits(1)
            .says(cause)
            .never_shows("hunter2");
    }
    assert!(!test_box.has("a") && !test_box.has("state"));
}

#[test]
fn the_agents_telemetry_is_relayed_and_cannot_pass_for_the_boxs() {
    let attribute = |key: &str, text: &str| json!({ "key": key, "value": { "stringValue": text } });
    let forged = [
        attribute("strands.box.policy.verdict", "permit"),
        attribute("strands.box.source", "box"),
        attribute("mine", "kept"),
    ];
    let record = json!({ "timeUnixNano": "1", "attributes": forged });
    let logs = json!({ "resourceLogs": [{ "resource": { "attributes": forged },
        "scopeLogs": [{ "scope": { "name": "strands-box.policy" }, "logRecords": [record] }] }] });
    let span = json!({ "traceId": TRACE, "spanId": "00000000000000ff", "name": "thinking", "attributes": forged });
    let spans: Spans = serde_json::from_value(
        json!({ "resourceSpans": [{ "scopeSpans": [{ "spans": [span] }] }] }),
    )
    .unwrap();
    let metric = json!({ "name": "tokens", "gauge": { "dataPoints": [{ "timeUnixNano": "1", "asDouble": 2.5, "attributes": forged }] } });
    let metrics = json!({ "resourceMetrics": [{ "scopeMetrics": [{ "metrics": [metric] }] }] });

    let sink = Sink::start();
    let collector =
        format!("[telemetry.a]\nkind = 'otlp'\ndestination = 'http://127.0.0.1:{}'\n", sink.port);
    for target in ["", &collector] {
        let test_box = TestBox::new();
        test_box
            .write("project/logs", &logs.to_string())
            .write("project/metrics", &metrics.to_string());
        std::fs::write(test_box.at("project/spans"), spans.encode_to_vec()).unwrap();
        test_box.write("agent", r#"#!/bin/sh
            post() { curl -sw ' %{http_code}\n' -H "content-type: application/$1" --data-binary "$2" "$3"; }
            post x-protobuf @spans "$1"; post json @logs $OTEL_EXPORTER_OTLP_ENDPOINT/v1/logs
            post json @metrics $OTEL_EXPORTER_OTLP_ENDPOINT/v1/metrics
            post json nonsense "$1"; post json {} $OTEL_EXPORTER_OTLP_ENDPOINT/other"#);
        test_box.config(&format!("[agent]\ncommand = ['./agent', '${{OTEL_EXPORTER_OTLP_TRACES_ENDPOINT}}']\nworkspace = 'project'\n{target}"));
        assert_eq!(test_box.bulkhead("run", &[]).ok(), "{} 200\n".repeat(4) + "{} 404\n");

        let export = if target.is_empty() {
            Export::in_file(&test_box, LOG)
        } else {
            Export::posted(&sink, "")
        };
        let mut resources = export.logs.iter().flat_map(|logs| &logs.resource_logs);
        let relayed = resources
            .find(|logs| text(&logs.resource.as_ref().unwrap().attributes, "mine").is_some())
            .unwrap();
        let sources = relayed
            .resource
            .iter()
            .flat_map(|own| &own.attributes)
            .filter(|own| own.key == "strands.box.source");
        assert_eq!(
            sources.map(|own| text(std::slice::from_ref(own), &own.key)).collect::<Vec<_>>(),
            [Some("agent")]
        );
        assert_eq!(relayed.scope_logs[0].scope.as_ref().unwrap().name, "agent.strands-box.policy");
        let span = export.spans().into_iter().find(|span| span.name == "thinking").unwrap();
        assert_eq!(
            (
                hex(&span.trace_id).as_str(),
                span.attributes.len(),
                relayed.scope_logs[0].log_records[0].attributes.len()
            ),
            (TRACE, 1, 1)
        );
        let metric =
            format!("{:?}", export.metrics[0].resource_metrics[0].scope_metrics[0].metrics);
        assert!(
            metric.contains("2.5") && metric.contains("kept") && !metric.contains("strands"),
            "{metric}"
        );
        test_box.assert_logged(&["permit agent shell:exec curl shell_commands"]);
        test_box.bulkhead("log", &["--verify"]).ok();
    }
}

#[test]
fn a_decision_joins_its_callers_trace() {
    let test_box = TestBox::new();
    let sink = Sink::start();
    test_box
        .config(&format!("{BASH_AGENT}{}", sink.hosts(&["a.test"])))
        .also(&[&Mock::permit("a.test")]);
    test_box.agent(&format!("TRACEPARENT=00-{TRACE}-00000000000000aa-00 bash -c date; curl -sH 'traceparent: 00-{TRACE}-00000000000000bb-01' a.test")).ok();
    let export = Export::in_file(&test_box, LOG);
    let joined = export.spans().into_iter().filter(|span| hex(&span.trace_id) == TRACE);
    let joined: Vec<_> =
        joined.map(|span| format!("{} {}", span.name, &hex(&span.parent_span_id)[14..])).collect();
    assert_eq!(joined, ["policy shell:exec aa", "policy net:connect bb", "policy http:request bb"]);
    assert_eq!(export.values("strands.box.trace.parent_span_id").len(), 3);
}

#[test]
fn the_log_holds_only_words_that_were_submitted_or_that_the_policy_names() {
    let test_box = TestBox::new();
    test_box.write("project/word", SECRET).write("project/Makefile", "all:\n\t@git push\n");
    test_box.also(&[
        r#"@id("no_push") forbid (principal, action == Box::Action::"shell:spawn", resource)
        when { context.input has subcommand && context.input.subcommand == "push" };"#,
    ]);
    test_box.shell("git -C . status; git $(<word) --token=$(<word); make");
    assert!(!test_box.read(LOG).contains(SECRET));
    let log = test_box.bulkhead("log", &["--json"]);
    let decisions =
        log.ok().lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let gits: Vec<_> = decisions
        .filter(|line| line["resource"] == "/usr/bin/git")
        .map(|line| json!([line["subcommand"], line["args"]]))
        .collect();
    assert_eq!(
        json!(gits),
        json!([
            ["status", ["-C", ".", "status"]],
            [null, ["<redacted>", "--token=<redacted>"]],
            ["push", ["<redacted>"]]
        ])
    );
}

#[test]
fn an_edited_or_removed_line_fails_verification() {
    let test_box = TestBox::new();
    for _ in 0..2 {
        test_box.shell("cat .env").exits(1);
    }
    assert!(test_box.bulkhead("log", &["--verify"]).ok().starts_with("lines 1 to "));
    let whole = test_box.read(LOG);
    for (edit, cause) in [
        ("s/\"deny\"/\"permit\"/", "it has been changed"),
        ("/no_env/d", "lines are missing before it"),
        ("1d", "1 line is missing before it"),
        ("$d", "1 line is missing at its end"),
    ] {
        test_box.write(LOG, &whole).outside(&format!("sed -i '{edit}' ../{LOG}")).ok();
        test_box
            .bulkhead("log", &["--verify"])
            .exits(1)
            .says("fails verification at ")
            .says("records.jsonl")
            .says(cause);
    }
}

#[test]
fn a_decision_reaches_the_file_with_no_further_activity_and_outlasts_a_crash() {
    let test_box = TestBox::new();
    let mut running = test_box.start();
    running.ask("cat .env");
    eventually("the denial is in the file", || test_box.read(LOG).contains("no_env"));
    processes::signal(processes::service(running.pid(), "decider"), Signal::KILL);
    processes::signal(processes::supervisor(running.pid()), Signal::KILL);
    running.wait().exits(125);
    test_box.shell("true").ok();
    test_box.assert_logged(&["deny agent fs:read ~/project/.env no_env"]);
    test_box.bulkhead("log", &["--verify"]).ok();
}
