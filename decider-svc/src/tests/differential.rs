//! The decider skips events, evaluates lazily and rebuilds its state from disk. Dogwood's own
//! engines, which are given every event and never restart, must agree with it.

use bulkhead_bus::proto::{Ask, Cause, Ending, Outcome};
use bulkhead_policy::event;
use bulkhead_policy::policy::Policy;
use bulkhead_policy::request::{Request, describe};
use dogwood_language::{Authorizer, Event, LoweredPolicySet, PolicySchema, ServiceSchema};
use dogwood_local_engine::LocalTemporalEngine;
use fastrand::Rng;

use super::fixture::*;

const RULES: usize = 8;

fn pick<'a>(random: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[random.usize(..choices.len())]
}

fn predicate(random: &mut Rng) -> String {
    let choices = [
        r#""fs:read"::request{ input.path: "/a" }"#,
        r#""fs:read"::response{ input.path: context.input.path }"#,
        r#""fs:read"::error{}"#,
        r#""fs:read"::allowed{ input.labels.sensitive: true }"#,
        r#""fs:write"::denied{}"#,
        r#""fs:write"::request{}"#,
        r#""fs:write"::response{ input.path: "/b", output.result: Box::FsResponseResult::"completed" }"#,
        r#""shell:spawn"::response{ input.arg1: "test", output.status: 0 }"#,
        r#""http:request"::response{ input.body_bytes: 1 }"#,
    ];
    format!("Box::Action::{}", pick(random, &choices))
}

fn formula(random: &mut Rng, depth: usize) -> String {
    if depth == 0 {
        return predicate(random);
    }
    let first = random.usize(..depth);
    let second = random.usize(..depth);
    let a = formula(random, first);
    let b = formula(random, second);
    let window = random.u32(1..12);
    let limit = random.u32(1..4);
    let event = predicate(random);
    match random.u32(..11) {
        0 | 1 => format!("formerly within {window}s ({a})"),
        2 => format!("previous within {window}s ({a})"),
        3 => format!("({a}) since within {window}s ({b})"),
        4 | 5 => format!("!({a}) since within {window}s ({b})"),
        6 => format!("formerly within {window}s (({a}) && !({b}))"),
        7 => format!("formerly within {window}s (!({a}))"),
        8 => format!("bind(n, count_within({window}s, {event}), n >= {limit})"),
        9 => format!(
            "bind(n, (count for (t: Timepoint). where (formerly within {window}s \
             (tp(t) && !{event}))), n > {limit} + 4)"
        ),
        _ => format!(
            "bind(n, sum_within(a, {window}s, Box::Action::\"http:request\"::response{{ \
             input.body_bytes: a }}), n >= {limit})"
        ),
    }
}

fn policy(random: &mut Rng) -> String {
    let mut text = ALLOW_ALL.to_string();
    for index in 0..RULES {
        let action = pick(random, &["fs:read", "fs:write", "http:request"]);
        let guard = pick(random, &["", "", r#"when { context.input.path == "/a" }"#]);
        let keyword = pick(random, &["when", "when", "unless"]);
        let depth = random.usize(1..=2);
        let tail = format!("{guard} {keyword} temporal {{ {} }}", formula(random, depth));
        text.push_str(&rule("forbid", &format!("r{index}"), action, &tail));
    }
    text
}

fn operation(random: &mut Rng) -> (Ask, Outcome) {
    let path = pick(random, &["/a", "/b", "/home/user/customers/c"]);
    let ending = [Ending::Completed, Ending::Completed, Ending::Failed, Ending::Indeterminate];
    let outcome = ended(ending[random.usize(..4)]);
    match random.u32(..7) {
        0 | 1 => (read(path), outcome),
        2 | 3 => (write(path), outcome),
        4 => (spawn(&["make", pick(random, &["test", "all"])]), status(random.i64(0..2))),
        5 => (post("a.test", path, 9), Outcome { body_bytes: Some(random.u64(..3)), ..outcome }),
        _ => (connect("a.test", None), outcome),
    }
}

fn stock(policy: &str) -> [Authorizer; 2] {
    let service =
        ServiceSchema::builder().event_schema_str(bulkhead_policy_schema::EVENTS).build().unwrap();
    let schema = PolicySchema::from_cedarschema_str(&vocabulary().action_schema()).unwrap();
    let lowered = || LoweredPolicySet::from_str(policy, &service, &schema).unwrap();
    let local = Authorizer::builder(lowered()).temporal_engine(LocalTemporalEngine::new());
    [Authorizer::new(lowered()), local.build().unwrap()]
}

/// The forbids that matched.
fn submit(engine: &mut Authorizer, event: &Event) -> Vec<usize> {
    let Some(response) = engine.is_authorized(event) else { return Vec::new() };
    assert_eq!(response.diagnostics().errors().next(), None);
    let rules = response.diagnostics().reason().filter_map(|rule| rule.rule_index.checked_sub(1));
    let mut rules: Vec<_> = rules.collect();
    rules.sort();
    rules
}

#[test]
fn verdicts_and_rules_equal_the_stock_engines() {
    let vocabulary = vocabulary();
    let mut permits = 0;
    let mut denials = 0;
    let mut skipping = 0;
    let mut complete = 0;
    for seed in 0..20 {
        let mut random = Rng::with_seed(seed);
        let policy = policy(&mut random);
        for clause in Policy::load("p.dw", &policy, &vocabulary).unwrap().0.clauses().iter() {
            *if clause.needs_every_event() { &mut complete } else { &mut skipping } += 1;
        }
        // A rule has a verdict's event in its history only if it names one.
        let names_verdicts = |index: usize| {
            ["::allowed", "::denied"]
                .iter()
                .any(|kind| policy.lines().nth(index).unwrap().contains(kind))
        };
        let mut fixture = Fixture::new(&policy);
        let mut engines = [stock(&policy), stock(&policy)];
        let mut now = 0;
        for step in 0..100 {
            match step {
                40 => fixture = fixture.restart(&policy),
                55 => drop(fixture.reload(&format!("// moved down\n{policy}"))),
                70 => fixture = fixture.crash(&policy),
                _ => {}
            }
            let pause = [0, 0, 1, 1, 1, 2, 5][random.usize(..7)];
            now += pause;
            fixture.clock.pass(pause);
            let (ask, outcome) = operation(&mut random);
            let request = Request::check(
                &ask,
                describe(&ask, &vocabulary.home, |_| false).unwrap().action,
                &vocabulary,
            )
            .unwrap();
            let verdict = fixture.perform(ask, outcome.clone());
            assert_ne!(verdict.cause(), Cause::InternalFault, "{}", verdict.denial);
            let cited = |index: &usize| verdict.denial.contains(&format!("[policy: r{index}]"));
            let ours: Vec<_> = (0..RULES).filter(cited).collect();
            assert_eq!(verdict.permits(), ours.is_empty());
            for (engines, with_verdicts) in engines.iter_mut().zip([false, true]) {
                let own = |rules: &[usize]| -> Vec<_> {
                    rules
                        .iter()
                        .copied()
                        .filter(|index| names_verdicts(*index) == with_verdicts)
                        .collect()
                };
                for engine in engines {
                    let theirs = submit(engine, &event::at(event::request(&request), now));
                    assert_eq!(own(&ours), own(&theirs), "seed {seed}, step {step}:\n{policy}");
                    let kind = if verdict.permits() { event::allowed } else { event::denied };
                    let ending =
                        event::ending(&request, &outcome).unwrap().filter(|_| verdict.permits());
                    for event in with_verdicts.then(|| kind(&request)).into_iter().chain(ending) {
                        submit(engine, &event::at(event, now));
                    }
                }
            }
            *if verdict.permits() { &mut permits } else { &mut denials } += 1;
        }
    }
    assert!(permits > 400 && denials > 400, "{permits} permits, {denials} denials");
    assert!(skipping > 40 && complete > 40, "{skipping} clauses skip events, {complete} do not");
}
