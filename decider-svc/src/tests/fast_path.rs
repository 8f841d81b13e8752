//! A condition that is tested without Cedar must come out as it does with it.

use bulkhead_bus::proto::{Ask, FileOperation};
use bulkhead_policy::event;
use bulkhead_policy::policy::Policy;
use bulkhead_policy::request::{Request, describe};
use dogwood_language::{Authorizer, LoweredPolicySet, PolicySchema, ServiceSchema};
use fastrand::Rng;

use super::fixture::*;

const RULES: usize = 12;

fn text(random: &mut Rng, pieces: &[&str]) -> String {
    (0..random.usize(..5)).map(|_| pieces[random.usize(..pieces.len())]).collect()
}

fn condition(random: &mut Rng, is_file: bool, depth: usize) -> String {
    let pattern = text(random, &["*", "*", "a", "ab", "é", r"\*", "b"]);
    match (depth, random.usize(..4), is_file) {
        (1.., 0, _) => format!("!({})", condition(random, is_file, depth - 1)),
        (1.., choice, _) => {
            let [left, right] = [(); 2].map(|()| condition(random, is_file, depth - 1));
            format!("({left}) {} ({right})", if choice == 1 { "&&" } else { "||" })
        }
        (_, 0 | 1, true) => format!(r#"context.input.path like "*{pattern}""#),
        (_, 2, true) => format!(r#"context.input.path like "/x{pattern}b""#),
        (_, 0, false) => {
            format!(r#"context.input has arg1 && context.input.arg1 like "{pattern}""#)
        }
        (_, _, true) => [
            "context.input.labels.sensitive",
            "context.input.labels has sensitive",
            r#"context.input.path == "/x""#,
            r#"context.input.operation != Box::FsReadOperation::"read_content""#,
            r#"["/xa", "/xé"].contains(context.input.path)"#,
            r#"action == Box::Action::"fs:read""#,
        ][random.usize(..6)]
        .into(),
        (_, _, false) => [
            r#"context.input.args.contains("a")"#,
            "context.input.arg_count == 1",
            "context.input.arg_count > 1",
            "context.input has arg2",
            r#"context.input.caller == "shell""#,
        ][random.usize(..5)]
        .into(),
    }
}

fn some_ask(random: &mut Rng) -> Ask {
    let words = [(); 2].map(|()| text(random, &["a", "b", "ab", "é", "*"]));
    let operation = [FileOperation::ReadContent, FileOperation::Enumerate][random.usize(..2)];
    match random.usize(..5) {
        0 => file(operation, "~/customers/a"),
        1 | 2 => file(operation, &format!("/x{}", words[0])),
        _ => spawn(&["make", &words[0], &words[1]][..random.usize(1..=3)]),
    }
}

#[test]
fn the_rules_that_match_are_those_that_match_for_cedar() {
    let vocabulary = vocabulary();
    let service =
        ServiceSchema::builder().event_schema_str(bulkhead_policy_schema::EVENTS).build().unwrap();
    let schema = PolicySchema::from_cedarschema_str(&vocabulary.action_schema()).unwrap();
    let mut matches = 0;
    let mut with_fast_path = 0;
    let mut without = 0;
    for seed in 0..25 {
        let mut random = Rng::with_seed(seed);
        let rules = (0..RULES).map(|number| {
            let is_file = number % 2 == 0;
            let depth = random.usize(..3);
            let keyword = ["when", "unless"][random.usize(..2)];
            let tail = format!("{keyword} {{ {} }}", condition(&mut random, is_file, depth));
            rule(
                "permit",
                &format!("r{number}"),
                if is_file { "fs:read" } else { "shell:spawn" },
                &tail,
            )
        });
        let text: String = rules.collect();
        let (policy, _) =
            Policy::load("p.dw", &text, &vocabulary).unwrap_or_else(|why| panic!("{why}"));
        for conjunct in policy.rules().iter().flat_map(|rule| &rule.conjuncts) {
            with_fast_path += usize::from(conjunct.fast_path.is_some());
            without += usize::from(conjunct.fast_path.is_none());
        }
        let mut stock =
            Authorizer::new(LoweredPolicySet::from_str(&text, &service, &schema).unwrap());
        for _ in 0..80 {
            let ask = some_ask(&mut random);
            let action = describe(&ask, &vocabulary.home, |_| false).unwrap().action;
            let request = Request::check(&ask, action, &vocabulary).unwrap();
            let response = stock.is_authorized(&event::request(&request)).unwrap();
            let mut theirs: Vec<_> =
                response.diagnostics().reason().map(|rule| rule.rule_index).collect();
            theirs.sort();
            let ours = match policy.decide(&request, |_| unreachable!()) {
                bulkhead_policy::decision::Decision::Permitted(rules) => {
                    rules.iter().map(|rule| rule.id[1..].parse().unwrap()).collect()
                }
                bulkhead_policy::decision::Decision::NoMatch => Vec::<usize>::new(),
                other => panic!("{other:?}"),
            };
            assert_eq!(ours, theirs, "{ask:?}\n{text}");
            matches += ours.len();
        }
    }
    assert!(
        matches > 2000 && with_fast_path > 250 && without > 10,
        "{matches} {with_fast_path} {without}"
    );
}
