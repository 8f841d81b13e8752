//! Temporal rules and a restart, with a long history beside a short one.

use std::time::Duration;

use bulkhead_bus::proto::Ask;
use serde_json::Value as Json;

use crate::Result;
use crate::test_box::{TestBox, delete, read, upload, write};
use crate::timing::{Pair, compare};

const MANY: usize = 100_000;
const FEW: usize = 1_000;
/// A timed decision that spends adds an event, so there are far fewer of them than `FEW`.
const SPENDING_TURNS: usize = 10;
const RUNS: usize = 20;
const UPLOAD_BYTES: u64 = 7;

pub fn count() -> Result<Json> {
    budget("count", write_budget, write)
}

pub fn sum() -> Result<Json> {
    let policy = |uploads: usize| {
        let sent =
            r#"sum_within(b, 24h, Box::Action::"http:request"::allowed{ input.body_bytes: b })"#;
        let cap = uploads as u64 * UPLOAD_BYTES;
        let clause = format!("bind(sent, {sent}, sent + context.input.body_bytes > {cap})");
        forbid("http:request", "when", &clause)
    };
    budget("sum", policy, |_| upload(UPLOAD_BYTES))
}

/// Only a file that has been read can be deleted. Each event has another path.
pub fn formerly() -> Result<Json> {
    let clause = format!("formerly within 24h {}", same_path("fs:read"));
    lookup("formerly", &forbid("fs:delete", "unless", &clause), read, |number, events| {
        number < events
    })
}

/// Only a file that has been read since its last write can be deleted.
pub fn since() -> Result<Json> {
    let clause = format!("!{} since within 24h {}", same_path("fs:write"), same_path("fs:read"));
    // In each four events, an even file is written and then read, and an odd one the other way.
    let event = |number: usize| if matches!(number % 4, 0 | 3) { write } else { read }(number / 2);
    lookup("since", &forbid("fs:delete", "unless", &clause), event, |number, events| {
        number < events / 2 && number % 2 == 0
    })
}

pub fn restart() -> Result<Json> {
    let restarts = |events| -> Result<_> {
        let test_box = TestBox::new(&write_budget(events))?;
        test_box.fill(events, write)?;
        Ok(Some(test_box))
    };
    let restart = |place: &mut Option<TestBox>| -> Result<Duration> {
        let (test_box, time) = place.take().ok_or("the decider is lost")?.restart()?;
        // The budget is spent only if every event has come back.
        Ok(time + place.insert(test_box).decide(vec![write(0)], false)?)
    };
    let mut long = restarts(MANY)?;
    let mut short = restarts(MANY / 10)?;
    let pair = compare(9, 1, |_| restart(&mut long), |_| restart(&mut short))?;
    [long, short].into_iter().flatten().try_for_each(TestBox::close)?;
    Ok(pair.row("Restart to the first verdict, 100,000 stored events", "10,000 events"))
}

/// Times permits, which wait for the disk. They use the budget up exactly, and the refusals that
/// follow show the cost without the disk.
fn budget(name: &str, policy: fn(usize) -> String, ask: fn(usize) -> Ask) -> Result<Json> {
    let filled = |events| -> Result<TestBox> {
        let test_box = TestBox::new(&policy(events + SPENDING_TURNS * RUNS))?;
        test_box.fill(events, ask).map(|()| test_box)
    };
    let long = filled(MANY)?;
    let short = filled(FEW)?;
    let time = |turns, permits| {
        let decide = |test_box: &TestBox, number| test_box.decide(vec![ask(number)], permits);
        compare(turns, RUNS, |number| decide(&long, number), |number| decide(&short, number))
    };
    let mut line = row(name, &time(SPENDING_TURNS, true)?);
    let Pair { ours: [_, ours, _], theirs: [_, theirs, _] } = time(100, false)?;
    long.close().and(short.close())?;
    let ours = ours * 1e6;
    let theirs = theirs * 1e6;
    let remark =
        format!("a refusal, which needs no sync, takes {ours:.1} µs beside {theirs:.1} µs");
    line.as_object_mut().ok_or("a row is not an object")?.insert("remark".into(), remark.into());
    Ok(line)
}

/// Times deletions, which no clause records, of files from all over history and beyond it.
fn lookup(
    name: &str,
    policy: &str,
    event: fn(usize) -> Ask,
    permits: fn(usize, usize) -> bool,
) -> Result<Json> {
    /// A prime, so that the steps visit every file.
    const STRIDE: usize = 7919;
    let long = TestBox::new(policy)?;
    let short = TestBox::new(policy)?;
    long.fill(MANY, event).and(short.fill(FEW, event))?;
    let decide = |test_box: &TestBox, events: usize, run: usize| {
        let number = run * STRIDE % (events + events / 10);
        test_box.decide(vec![delete(number)], permits(number, events))
    };
    let pair = compare(100, RUNS, |run| decide(&long, MANY, run), |run| decide(&short, FEW, run))?;
    long.close().and(short.close())?;
    Ok(row(name, &pair))
}

fn row(name: &str, pair: &Pair) -> Json {
    pair.row(&format!("A `{name}` rule after 100,000 matching events"), "after 1,000")
}

fn write_budget(writes: usize) -> String {
    let clause = format!(r#"count_within(24h, Box::Action::"fs:write"::allowed{{}}) >= {writes}"#);
    forbid("fs:write", "when", &clause)
}

fn same_path(action: &str) -> String {
    format!("Box::Action::{action:?}::allowed{{ input.path: context.input.path }}")
}

/// With a permit for everything else.
fn forbid(action: &str, keyword: &str, clause: &str) -> String {
    format!(
        "permit (principal, action, resource);\n\
         forbid (principal, action == Box::Action::{action:?}, resource)\n\
         {keyword} temporal {{ {clause} }};"
    )
}
