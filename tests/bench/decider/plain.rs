//! Decisions that need no history, under a policy whose other actions have temporal rules.

use std::time::{Duration, Instant};

use bulkhead_bus::proto::{Ask, FileOperation};
use bulkhead_decider::policy::event;
use dogwood_local_engine::{DurableError, DurableTemporalEngine, Outcome};
use serde_json::{Value as Json, json};

use crate::Result;
use crate::test_box::{self, TestBox};
use crate::timing::compare;

const TWENTY_RULES: &str = include_str!("twenty.dw");
/// As in the engine's README.
const SNAPSHOT_INTERVAL: u64 = 1000;

pub fn beside_stock() -> Result<Json> {
    let policy = policy(1);
    let events = Some(bulkhead_policy_schema::EVENTS);
    let test_box = TestBox::new(&policy)?;
    let mut stock =
        DurableTemporalEngine::open(test_box.folder.path().join("stock.redb"), SNAPSHOT_INTERVAL)
            .map_err(explain)?;
    stock.install(&policy, &test_box.decider.action_schema(), events, None).map_err(explain)?;
    let submit = |number| {
        let (ask, permits) = nth_read(number);
        let request = test_box.decider.request(&ask).ok_or("an ask has no event")?;
        let event = event::request(&request).into_builder();
        let start = Instant::now();
        let outcome = stock.submit(event).map_err(explain)?.outcome;
        let time = start.elapsed();
        match outcome {
            Outcome::Decision(verdict) if verdict.allowed() == permits => Ok(time),
            other => Err(format!("the stock engine gave {other:?}").into()),
        }
    };
    let pair = compare(10, 500, |number| decide(&test_box, number), submit)?;
    test_box.close()?;
    Ok(pair.row("One history-free decision, 20 rules", "the stock durable Dogwood engine"))
}

pub fn more_rules() -> Result<Json> {
    let large = TestBox::new(&policy(10))?;
    let small = TestBox::new(&policy(1))?;
    let pair = compare(20, 500, |number| decide(&large, number), |number| decide(&small, number))?;
    large.close().and(small.close())?;
    Ok(pair.row("One history-free decision, 200 rules", "20 rules"))
}

pub fn flat() -> Result<Json> {
    let test_box = TestBox::new(&policy(1))?;
    let after = |mut numbers: std::ops::Range<usize>| {
        numbers.try_for_each(|number| decide(&test_box, number).map(drop))?;
        resident_mebibytes()
    };
    let early = after(0..100_000)?;
    let late = after(100_000..1_000_000)?;
    test_box.close()?;
    let remark = format!(
        "RSS is {early:.1} MiB after 100,000 logged history-free decisions, and {late:.1} MiB \
         after 1,000,000"
    );
    Ok(json!({ "remark": remark }))
}

/// Each further copy has its own ids, folders, hosts and clauses, so no two rules are the same.
fn policy(copies: usize) -> String {
    let suffix = |copy| if copy == 0 { String::new() } else { format!("{copy}") };
    (0..copies).map(|copy| TWENTY_RULES.replace('#', &suffix(copy))).collect()
}

/// With whether it is permitted.
fn nth_read(number: usize) -> (Ask, bool) {
    match number % 100 {
        99 => (test_box::file(FileOperation::ReadContent, ".env"), false),
        _ => (test_box::read(number), true),
    }
}

fn decide(test_box: &TestBox, number: usize) -> Result<Duration> {
    let (ask, permits) = nth_read(number);
    test_box.decide(vec![ask], permits)
}

fn explain(error: DurableError) -> String {
    format!("the stock engine failed: {error:?}")
}

fn resident_mebibytes() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    Ok(line.ok_or("the process's status has no VmRSS")?.trim().parse::<f64>()? / 1024.0)
}
