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
