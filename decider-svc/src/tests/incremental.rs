//! The incremental monitor must agree with Dogwood's engine, on the same clauses and events.

use std::path::Path;

use bulkhead_policy::history::Monitor;
use bulkhead_policy::policy::{Clause, ClauseError, Policy};
use bulkhead_policy::vocabulary::Vocabulary;
use dogwood_language::{Event, Value};
use fastrand::Rng;

use super::fixture::*;

const SECOND: i64 = 1_000_000_000;

/// `@kind{` is a predicate on `http:request`, and `%x` is `context.input.x`.
const RUNNING: &[&str] = &[
    "count_within(3s, @allowed{}) >= 4",
    "count_within(2s, @request{ input.host: \"a\" }) == 2",
    "count_within(5s, @allowed{ input.path: %path }) > 2",
    "count_within(9s, @allowed{ input.path: %path, input.host: %host }) != 1",
    "count_within(9s, @allowed{ input.fields.amount: %fields.amount }) < 1",
    "count_within(9s, @allowed{ input.path: %path, input.host: %path }) < 1",
    "count_within(3s, @allowed{ input.fields.amount: * }) <= 2",
    "count_within(3s, @allowed{}) > 2 * count_within(4s, @denied{}) - 1",
    "count_within(3s, !(!@denied{} && !@response{})) > 3",
    "count_within(4s, @allowed{} && !@allowed{ input.host: \"a\" }) > 2",
    "count_within(4s, exists (a: Long). (@allowed{ input.body_bytes: a } && a > 1)) > 1",
    "(count for (t: Timepoint). where (formerly within 3s (tp(t) && @allowed{}))) > 3",
    "(count for (p: String), (t: Timepoint). where (formerly within 3s \
     (@allowed{ input.path: p } && tp(t)))) > 3",
    "(count for (p: String). where (exists (t: Timepoint). formerly within 3s \
     (@allowed{ input.path: p } && tp(t)))) > 2",
    "count_distinct_within(p, 3s, @allowed{ input.path: p }) >= 3",
    "count_distinct_within(p, 5s, @request{ input.path: p, input.host: %host }) == 2",
    "count_distinct_within(p, 5s, @allowed{ input.path: p, input.host: p }) == 1",
    "sum_within(a, 3s, @allowed{ input.body_bytes: a }) > 5",
    "sum_within(a, 4s, @allowed{ input.fields.amount: a }) == 9223372036854775807",
    "sum_within(a, 4s, @allowed{ input.fields.amount: a }) - 1 < 0 - 9223372036854775807",
    "sum_within(a, 4s, @allowed{ input.fields.amount: a, input.host: %host }) * 2 > %body_bytes",
    "bind(spent, sum_within(a, 3s, @allowed{ input.fields.amount: a }), \
     spent + %fields.amount > 4)",
    "!bind(n, sum_within(n, 3s, @allowed{ input.body_bytes: n }), n > %fields.amount)",
    "bind(x, sum_within(a, 3s, @allowed{ input.body_bytes: a }), \
     bind(y, sum_within(a, 2s, @response{ input.body_bytes: a }), x + y >= 7))",
    "(sum a for (a: Long). where (formerly within 4s @allowed{ input.body_bytes: a })) > 3",
    "bind(n, count_within(2s, @denied{}), formerly within 3s @allowed{ input.body_bytes: n })",
    "formerly within 1s @denied{}",
    "formerly within 2s @allowed{ input.path: %path }",
    "formerly within 3s @request{ input.host: \"a\", input.body_bytes: 1 }",
    "formerly within 9s @response{ input.fields.amount: %fields.amount }",
    "!(formerly within 2s @denied{}) && formerly within 2s @allowed{ input.host: %host }",
    "!(!(formerly within 1s @denied{}) && !(count_within(2s, @allowed{}) > 3))",
    "exists (a: Long). formerly within 2s (@allowed{ input.fields.amount: a } && a + 1 > 3)",
    "exists (p: String). (@request{ input.host: p } && formerly within 3s @allowed{ input.path: p })",
    "@request{ input.host: %path } && formerly within 3s @allowed{}",
    "!@denied{} since within 3s @allowed{ input.host: \"a\" }",
    "!@allowed{ input.host: \"a\" } since within 4s @allowed{ input.path: \"b\" }",
    "!@allowed{ input.path: %path } since within 4s @response{ input.path: %path }",
    "!@request{ input.host: \"a\" } since within 4s @allowed{ input.host: %host }",
    "!@allowed{ input.fields.amount: %fields.amount } since within 4s @denied{}",
    "(!@denied{ input.host: %host } && !@allowed{ input.body_bytes: 0 } && !@error{}) \
     since within 6s @request{ input.path: \"a\" }",
];

const LEFT_TO_THE_LIBRARY: &[&str] = &[
    "previous within 3s @allowed{}",
    "@allowed{} since within 3s @denied{}",
    "formerly within 3s (!@allowed{})",
    "formerly within 3s (@allowed{} && formerly within 3s @denied{})",
    "formerly within 3s (@allowed{} && !@allowed{ input.path: %path })",
    "exists (a: Long). formerly within 3s (@allowed{ input.body_bytes: a } && a > %body_bytes)",
    "exists (p: String). (formerly within 3s @allowed{ input.path: p } \
     && formerly within 3s @denied{ input.path: p })",
    "exists (p: String). (!@denied{ input.path: p } since within 3s @allowed{ input.path: p })",
];

fn load(shape: &str) -> Policy {
    let clause =
        shape.replace('@', r#"Box::Action::"http:request"::"#).replace('%', "context.input.");
    let text = rule("forbid", "r", "http:request", &format!("when temporal {{ {clause} }}"));
    Policy::load("p.dw", &text, &vocabulary()).unwrap_or_else(|text| panic!("{text}")).0
}

fn is_running(policy: &Policy, clause: &Clause) -> bool {
    matches!(Monitor::new(clause, policy.schema()).unwrap(), Monitor::Incremental(_))
}

fn event(kind: &str, time: i64, input: &Value) -> Event {
    let event = Event::builder_for(&["Box", "Action"], "http:request", kind).timestamp(time);
    event.logged_field("input", input.clone()).request_context_field("input", input.clone()).build()
}

fn record<const N: usize>(fields: [(&str, Option<Value>); N]) -> Value {
    let fields = fields.into_iter().filter_map(|(name, value)| Some((name.into(), value?)));
    Value::Object(fields.collect())
}

/// Any field can be missing, and an amount can be huge or not a number.
fn input(random: &mut Rng) -> Value {
    let mut text = || random.choice(["a", "b", "c"]).map(|text| Value::String(text.into()));
    let host = text();
    let path = text();
    let amount = match random.u32(..10) {
        0 | 1 => None,
        2 => Some(Value::String("1".into())),
        3 | 4 => random.choice([i64::MAX, i64::MIN, i64::MAX - 1]).map(Value::Int),
        _ => Some(Value::Int(random.i64(-1..4))),
    };
    record([
        ("host", host.filter(|_| random.u32(..12) > 0)),
        ("path", path.filter(|_| random.u32(..12) > 0)),
        ("body_bytes", Some(Value::Int(random.i64(..).rem_euclid(4)))),
        ("fields", Some(record([("amount", amount)]))),
    ])
}

/// Plays random steps as the decider would. Returns how often the clause was false, and true.
fn compare(shape: &str, policy: &Policy, seed: u64) -> [usize; 2] {
    let clause = &policy.clauses()[0];
    let schema = policy.schema();
    let mut monitors =
        [Monitor::new(clause, schema).unwrap(), Monitor::of_dogwood(clause, schema).unwrap()];
    let mut random = Rng::with_seed(seed);
    let mut now = 0;
    let mut verdicts = [0, 0];
    for step in 0..150 {
        // Whole seconds land on the edge of a window, and a nanosecond moves either side of it.
        let pauses = [0, 0, 0, 1, SECOND - 1, SECOND, SECOND, SECOND, 2 * SECOND];
        now += if random.u32(..40) == 0 { 20 * SECOND } else { random.choice(pauses).unwrap() };
        let mut check = |[ours, theirs]: [Result<bool, ClauseError>; 2]| {
            assert_eq!(ours, theirs, "seed {seed}, step {step}: {shape}");
            verdicts[usize::from(ours.unwrap())] += 1;
        };
        let feed =
            |monitors: &mut [Monitor; 2], event: &Event, record: fn(&mut Monitor, &Event)| {
                if clause.needs(event) {
                    monitors.iter_mut().for_each(|monitor| record(monitor, event));
                }
            };
        for _ in 0..random.choice([0, 1, 1, 1, 2, 5]).unwrap() {
            let input = input(&mut random);
            let request = event("request", now, &input);
            feed(&mut monitors, &request, Monitor::record);
            check(monitors.each_mut().map(|monitor| monitor.verdict(clause, &request)));
            let kinds = ["allowed", "allowed", "allowed", "denied", "response"];
            let next = event(random.choice(kinds).unwrap(), now, &input);
            let how = if random.bool() { Monitor::record } else { Monitor::record_provisionally };
            feed(&mut monitors, &next, how);
        }
        let end = if random.bool() { Monitor::confirm } else { Monitor::withdraw };
        monitors.iter_mut().for_each(end);
        let request = event("request", now, &input(&mut random));
        check(monitors.each_mut().map(|monitor| monitor.trial(clause, &request)));
    }
    verdicts
}

#[test]
fn each_running_shape_gives_the_librarys_verdicts() {
    let seeds = std::env::var("BULKHEAD_TEST_SEEDS").map_or(2, |seeds| seeds.parse().unwrap());
    for shape in RUNNING {
        let policy = load(shape);
        assert!(is_running(&policy, &policy.clauses()[0]), "{shape}");
        let add = |[a, b]: [usize; 2], [c, d]: [usize; 2]| [a + c, b + d];
        let verdicts = (0..seeds).map(|seed| compare(shape, &policy, seed)).fold([0, 0], add);
        assert!(verdicts.iter().all(|count| *count >= 10), "{verdicts:?}: {shape}");
    }
}

#[test]
fn other_shapes_are_left_to_the_library() {
    for shape in LEFT_TO_THE_LIBRARY {
        let policy = load(shape);
        assert!(!is_running(&policy, &policy.clauses()[0]), "{shape}");
    }
}

#[test]
fn the_recipes_and_the_documented_rules_keep_running_totals() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let read = |path: &Path| std::fs::read_to_string(root.join(path)).unwrap();
    let recipes = root.join("examples/recipes").read_dir().unwrap().map(|it| it.unwrap().path());
    let boxes = ["git-credential", "python-gateway"];
    let files = recipes
        .filter(|path| path.extension().is_some_and(|extension| extension == "dw"))
        .chain(boxes.map(|name| root.join("examples").join(name).join("policy.dw")));
    let page = read(Path::new("docs/policy.md"));
    let blocks = page.split("```cedar").skip(1).map(|rest| rest.split("```").next().unwrap());

    let labels = ["sensitive", "git", "git_runs"].map(|name| {
        bulkhead_bus::proto::decider_setup::Label { name: name.into(), ..Default::default() }
    });
    let vocabulary = Vocabulary::new(HOME, &labels, &["amount".into()]).unwrap();
    let vocabulary = vocabulary.with_servers(&["bank".into()]).unwrap();
    let mut clauses = 0;
    for text in files.map(|path| read(&path)).chain(blocks.map(String::from)) {
        let (policy, _) = Policy::load("p.dw", &text, &vocabulary).unwrap();
        for clause in policy.clauses().iter() {
            assert!(is_running(&policy, clause), "{}", clause.key());
            clauses += 1;
        }
    }
    assert!(clauses >= 9, "{clauses}");
}

#[test]
fn memory_is_small_for_each_event_and_is_given_back_after_the_window() {
    const EVENTS: usize = 4096;
    for (shape, bytes_each) in [
        ("sum_within(a, 9s, @allowed{ input.body_bytes: a }) > 5", 32),
        ("count_within(9s, @allowed{ input.path: %path }) > 5", 128),
        ("count_distinct_within(p, 9s, @allowed{ input.path: p }) > 5", 64),
        ("!@denied{} since within 9s @allowed{}", 0),
    ] {
        let policy = load(shape);
        let clause = &policy.clauses()[0];
        let mut monitor = Monitor::new(clause, policy.schema()).unwrap();
        for number in 0..EVENTS {
            let path = Value::String(format!("/{number}"));
            let input = record([("path", Some(path)), ("body_bytes", Some(Value::Int(1)))]);
            monitor.record(&event("allowed", 0, &input));
        }
        assert!(monitor.state_bytes() <= EVENTS * bytes_each + 1024, "{shape}");
        assert_eq!(monitor.verdict(clause, &event("request", 10 * SECOND, &record([]))), Ok(false));
        assert!(monitor.state_bytes() <= 1024, "{shape}");
    }
}
