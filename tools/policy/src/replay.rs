//! `bulkhead policy replay`.
//!
//! Both policies are run on the journal, and their verdicts compared. So what the journal leaves out of a request shows
//! as no change.

use std::collections::BTreeMap;

use bulkhead_cli_args::{Describe, Replay};
use bulkhead_policy::evaluation::Disposition;
use bulkhead_policy::journal::Entry;
use bulkhead_proto::text::printable_json;
use serde_json::json;

use super::recording::{Replayer, own_disposition};
use super::simulator::{Expectation, deciders};
use super::{Draft, Outcome, counted, journal, moment, remark, say};

const REQUESTS_SHOWN: usize = 5;
/// How many requests each group keeps. The rest are only counted.
const REQUESTS_KEPT: usize = 1000;

#[derive(Default)]
struct Group {
    count: usize,
    /// Each with its count and its last time.
    requests: BTreeMap<String, (usize, i64)>,
}

pub fn run(Replay { subject, json }: &Replay, describe: Describe) -> Outcome {
    let draft = Draft::open(subject, describe, true)?;
    let folder = &draft.described.history_folder;
    let mut old = Replayer::new(folder, None)?;
    let mut new = old.with_draft(&draft)?;
    let mut groups = BTreeMap::<_, Group>::new();
    let mut operations = 0;
    let mut without_signals = 0;
    let mut start = i64::MAX;
    journal::read(folder, |time, entry| {
        start = start.min(time);
        // A request that was held is decided again when its wait ends, and is still one request.
        if matches!(&entry, Entry::Operation(steps) if steps.iter().any(|journaled| journaled.disposition == Disposition::Waiting))
        {
            return Ok(true);
        }
        operations += usize::from(matches!(entry, Entry::Operation(_)));
        let mut before = Vec::new();
        old.play(time, &entry, |simulated, journaled| {
            before.push(simulated.decision.clone());
            journaled.disposition
        })?;
        let mut has_changed = false;
        new.play(time, &entry, |mut simulated, journaled| {
            without_signals += usize::from(simulated.lacks_a_signal());
            let was = before.get(simulated.index).filter(|was| Expectation::of(was) != Expectation::of(simulated.decision));
            if let Some(was) = was.filter(|_| !std::mem::replace(&mut has_changed, true)) {
                let [was, now] = [was, simulated.decision].map(|decision| (Expectation::of(decision), deciders(decision)));
                if *json {
                    let subject = simulated.subject;
                    let change = json!({
                        "time": moment(time), "caller": subject.caller, "action": subject.action.name(),
                        "resource": subject.resource, "request": simulated.words(),
                        "was": was.0.name(), "was_rules": was.1, "now": now.0.name(), "now_rules": now.1,
                    });
                    say(printable_json(&change.to_string()));
                }
                groups.entry((was, now)).or_default().add(simulated.words(), time);
            }
            // With the same verdict the same has happened, in shadow mode too.
            if was.is_some() { own_disposition(&simulated, journaled) } else { journaled.disposition }
        })?;
        Ok(true)
    })?;
    journal::warn_of_dropped_reads(folder, start, "those are not replayed, and no rule sees them")?;
    if new.unknown_statuses > old.unknown_statuses {
        remark(&format!(
            "bulkhead: warning: the policy reads how {} ended, which was not recorded, so they count as having no status. \
             A run with --shadow records every status.",
            counted(new.unknown_statuses, "request"),
        ));
    }
    if without_signals > 0 {
        remark(&format!(
            "bulkhead: warning: the policy reads findings or scores that were not recorded for {}. They count as having \
             no finding, and a missing score refuses. A run with the rule under @shadow records them.",
            counted(without_signals, "request"),
        ));
    }
    if !json {
        for (((was, was_rules), (now, now_rules)), group) in &groups {
            let was = was.name();
            let now = now.name();
            say(format!(
                "{was} ({}) becomes {now} ({}): {}",
                was_rules.join(", "),
                now_rules.join(", "),
                counted(group.count, "operation")
            ));
            group.print();
        }
        let changed: usize = groups.values().map(|group| group.count).sum();
        say(format!(
            "{} would change {changed} of {}",
            draft.path,
            counted(operations, "recorded verdict")
        ));
    }
    Ok(true)
}

impl Group {
    fn add(&mut self, request: String, time: i64) {
        self.count += 1;
        if self.requests.len() < REQUESTS_KEPT || self.requests.contains_key(&request) {
            let (count, last) = self.requests.entry(request).or_default();
            (*count, *last) = (*count + 1, time);
        }
    }

    fn print(&self) {
        let mut rest = self.count;
        for (request, (count, last)) in self.requests.iter().take(REQUESTS_SHOWN) {
            rest -= count;
            let times = if *count == 1 { String::new() } else { format!(" ({count} times)") };
            say(format!("  {}  {request}{times}", moment(*last)));
        }
        if rest > 0 {
            say(format!("  and {rest} more, which --json lists"));
        }
    }
}
