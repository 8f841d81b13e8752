//! The shipped token budget, against a model that replies in every way that one might.

use serde_json::Value;

use super::servers::Fixture;
use super::{connect, permit, test_box};
use crate::harness::{TestBox, eventually};

const DENIAL: &str = "[policy: daily_tokens]";

/// Makes a box with the recipe, in which the budget is `cap` and the model is `api.test`.
fn model_box(cap: u64) -> (TestBox, Fixture) {
    let test_box = test_box();
    let source = include_str!("../../fixtures/servers/model_replies.py");
    let model = Fixture::start(&test_box, "model_replies", source, &[]);
    connect(&test_box, &[("api.test", model.port)], "");
    let recipe = include_str!("../../../examples/recipes/token-budget.dw");
    permit(
        &test_box,
        &[&recipe.replace("api.anthropic.com", "api.test").replace("2000000", &cap.to_string())],
    );
    test_box.write("project/client.py", include_str!("../../fixtures/clients/use_models.py"));
    (test_box, model)
}

/// The input and output tokens of each call, from the journal.
fn recorded(test_box: &TestBox) -> Vec<(u64, u64)> {
    let journal = test_box.outside("cat ../state/private/history/journal.*.jsonl");
    let entries = journal.ok().lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let counts = |entry: Value| {
        let outcome = entry[1].get("outcome")?;
        let count = |name: &str| outcome[name].as_u64().unwrap_or_default();
        (count("body_bytes") > 0).then(|| (count("input_tokens"), count("output_tokens")))
    };
    entries.filter_map(counts).collect()
}

fn calls_that_arrived(model: &Fixture) -> usize {
    model.requests().iter().filter(|request| request["method"] == "POST").count()
}

/// Each kind of call must spend exactly these tokens, and all of them together use the budget up.
fn assert_spends(calls: &[(&str, (u64, u64))]) {
    let (kinds, expected): (Vec<_>, Vec<_>) = calls.iter().copied().unzip();
    let (test_box, model) = model_box(expected.iter().map(|(input, output)| input + output).sum());
    let mut running = test_box.start();
    assert_eq!(
        running.ask(&format!("python3 client.py each {}", kinds.join(" "))).lines().last(),
        Some("[0]")
    );
    eventually("every call has ended", || recorded(&test_box).len() == calls.len());
    assert_eq!(recorded(&test_box), expected);
    let refused = running.ask("curl -s -d '{}' http://api.test/untyped");
    assert!(refused.contains(DENIAL), "{refused}");
    assert_eq!(calls_that_arrived(&model), calls.len());
}

#[test]
fn the_counts_are_read_from_each_provider_whatever_the_content_type() {
    let kinds =
        ["untyped", "untyped-stream", "gemini", "gemini-array", "gemini-stream", "iterations"];
    assert_spends(&kinds.map(|kind| (kind, (700, 300))));
}

#[test]
fn a_call_without_counts_is_estimated_from_its_uncompressed_request() {
    // The request has 4,000 bytes and a limit of 50 tokens, and a reply that can be read has 400 bytes.
    assert_spends(&[
        ("busy", (0, 0)),
        ("unknown", (1000, 100)),
        ("unknown:gzip", (1000, 100)),
        ("unknown:zstd", (1000, 100)),
        ("cut", (1000, 100)),
        ("compressed", (1000, 50)),
        ("silent:gzip", (1000, 50)),
    ]);
}

#[test]
fn twenty_calls_at_once_pass_the_cap_by_one_call_at_most() {
    let (test_box, model) = model_box(2_000_000);
    let output = test_box.shell("python3 client.py together 20 1500000");
    assert_eq!(output.ok(), "{\"200\": 2, \"403\": 18}\n");
    assert_eq!(calls_that_arrived(&model), 2);
}

#[test]
fn calls_at_once_spend_all_of_a_cap_that_each_could_fill() {
    let (test_box, model) = model_box(10_000);
    let output = test_box.shell("python3 client.py together 20 995");
    assert_eq!(output.ok(), "{\"200\": 10, \"403\": 10}\n");
    assert_eq!(calls_that_arrived(&model), 10);
}

#[test]
fn a_hundred_small_calls_at_once_all_succeed() {
    let (test_box, _model) = model_box(2_000_000);
    assert_eq!(test_box.shell("python3 client.py together 100 10").ok(), "{\"200\": 100}\n");
}

#[test]
fn twenty_calls_with_cached_tokens_pass_a_dollar_cap_by_one_call_at_most() {
    let (test_box, model) = model_box(0);
    permit(&test_box, &[]);
    // Each costs $0.33 and a little: 100,000 tokens at $3 for a million, and as many at $0.30.
    let calls = "python3 client.py together 20 100000 claude-sonnet-4-6";
    let under = |budget: &str| test_box.bulkhead("shell", &["--budget", budget, "-c", calls]);
    assert_eq!(
        under("$5/day").says("[policy: budget_per_day]").ok(),
        "{\"200\": 16, \"403\": 4}\n"
    );
    // What is spent outlasts a run that has no budget, and counts against another amount.
    test_box.shell("true").ok();
    assert_eq!(under("5.50/day").ok(), "{\"200\": 1, \"403\": 19}\n");
    assert_eq!(calls_that_arrived(&model), 17);
    // The shell has expanded `$5`.
    under("/day").exits(2).says("single quotes");
}

#[test]
fn a_model_with_no_price_is_refused_under_a_budget_until_its_line_is_added() {
    let (test_box, model) = model_box(0);
    permit(&test_box, &[]);
    let call = |body: &str| {
        let script = format!(
            "curl -s http://api.test/release; curl -sd '{body}' http://api.test/cached/1000/v1/messages"
        );
        test_box.bulkhead("shell", &["--budget=$0.01/hour", "-c", &script]).ok().to_owned()
    };
    let tide = r#"{"model":"tide-1"}"#;
    let line = r#""tide-1" = { input = 3, output = 15 }"#;
    assert!(call(tide).contains(line));
    assert!(
        call(r#"{"model":"gpt-5-nano","model":"gpt-5-pro"}"#)
            .contains("cannot be told from the request")
    );
    assert_eq!(calls_that_arrived(&model), 0);
    test_box.reconfigure(|tables| format!("{tables}[prices]\n{line}\n"));
    assert!(call(r#"{"model":"tide-1","speed":"fast"}"#).contains("fast = 2"));
    assert_eq!([(); 3].map(|()| call(tide).contains("budget_per_hour")), [false, false, true]);
    assert_eq!(calls_that_arrived(&model), 2);
}

#[test]
fn a_rule_names_a_model_and_counts_its_cached_tokens() {
    let (test_box, model) = model_box(0);
    let rules = r#"@id("no_pro") forbid (principal, action == Box::Action::"http:request", resource)
        when { context.input has model && context.input.model like "*-pro" };
        @id("cached") forbid (principal, action == Box::Action::"http:request", resource)
        when temporal { formerly within 1h Box::Action::"http:request"::response{ input.model: "b", output.cached_tokens: 70 } };"#;
    permit(&test_box, &[rules]);
    let call = |model: &str| {
        format!(r#"curl -sd '{{"model":"{model}"}}' http://api.test/cached/70/v1/messages;"#)
    };
    let script =
        format!("curl -s http://api.test/release; {}", ["a-pro", "a", "b", "c"].map(call).concat());
    test_box.shell(&script).says("[policy: no_pro]").says("[policy: cached]").ok();
    assert_eq!(calls_that_arrived(&model), 2);
}
