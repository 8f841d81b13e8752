//! The time between the end of a box's job and SIGTERM, in which what the job has left behind may finish.
//!
//! Outside a box nobody waits for `gzip` in `tee >(gzip >out.gz)`, and nothing stops it either. Here it must be told
//! from a daemon, which would never end.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use bulkhead_proto::text::printable;

use super::census::{Census, Family, Leftover};
use super::children::Children;

const LOOK_INTERVAL: Duration = Duration::from_millis(4);
/// The box is at rest once nothing in it has been busy for this long.
const REST_TIME: Duration = Duration::from_millis(50);
/// The most that a busy process gets. A helper may be idle for as long, as it is while it waits for a server.
const BUSY_TIME: Duration = Duration::from_secs(2);
/// The most that a helper gets.
const HELPER_TIME: Duration = Duration::from_secs(10);
/// A process that was seen busy this lately is still working. One that uses the view is mostly seen waiting.
const WORKING_TIME: Duration = Duration::from_millis(300);
const MAX_NAMES: usize = 8;

pub(super) struct Finishing {
    census: Census,
    since: Instant,
    next_look: Instant,
    last_busy: Instant,
    seen_busy: HashMap<i32, Instant>,
    /// The names of those whose time ran out.
    unfinished: BTreeSet<String>,
}

impl Finishing {
    pub fn begin(census: Census) -> Self {
        let now = Instant::now();
        Self {
            census,
            since: now,
            next_look: now,
            last_busy: now,
            seen_busy: HashMap::new(),
            unfinished: BTreeSet::new(),
        }
    }

    pub fn next_look(&self) -> Instant {
        self.next_look
    }

    /// Whether there is nothing more to wait for.
    pub fn is_over(&mut self, family: &impl Family) -> bool {
        let now = Instant::now();
        if now < self.next_look {
            return false;
        }
        let count = self.census.count(family);
        if count.leftovers.is_empty() && !count.is_unsettled {
            return true;
        }
        self.seen_busy.retain(|_, seen| now - *seen < WORKING_TIME);
        let busy = count.leftovers.iter().filter(|process| process.is_busy);
        self.seen_busy.extend(busy.clone().map(|process| (process.pid, now)));
        // A process sleeps while a service or its init works for it.
        if count.is_unsettled
            || busy.count() > 0
            || family.members().into_iter().any(|pid| self.census.is_busy(pid))
        {
            self.last_busy = now;
        }
        // The first looks come sooner, since most of what is left is just exiting.
        self.next_look = Instant::now() + LOOK_INTERVAL.min(self.since.elapsed());

        let has_helper = count.leftovers.iter().any(|process| process.is_helper);
        let (rest_time, most) =
            if has_helper { (BUSY_TIME, HELPER_TIME) } else { (REST_TIME, BUSY_TIME) };
        let is_at_rest = now - self.last_busy >= rest_time;
        if !is_at_rest && now - self.since < most {
            return false;
        }
        let is_working = |process: &Leftover| {
            process.is_helper || !is_at_rest && self.seen_busy.contains_key(&process.pid)
        };
        self.unfinished = names(count.leftovers.into_iter().filter(is_working));
        true
    }

    /// For the operator, once SIGTERM has had its time.
    pub fn warnings(&self, children: &Children<'_>) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.cut_short());
        let left = if children.inits.is_empty() {
            Vec::new()
        } else {
            self.census.count(children).leftovers
        };
        let killed = &names(left.into_iter()) - &self.unfinished;
        if !killed.is_empty() {
            warnings.push(format!(
                "these did not end at SIGTERM, and were killed: {}",
                list(killed.iter())
            ));
        }
        warnings
    }

    fn cut_short(&self) -> Option<String> {
        (!self.unfinished.is_empty()).then(|| {
            format!(
                "the box ended before these had finished, so their output may be cut short: {}. \
                 Use `wait` to let them finish.",
                list(self.unfinished.iter())
            )
        })
    }
}

/// Waits in the same way for what is left below this process's children, and returns the warning.
pub fn await_helpers() -> Option<String> {
    let listed = std::fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
    let own: Vec<i32> = listed.split_whitespace().filter_map(|pid| pid.parse().ok()).collect();
    let mut finishing = Finishing::begin(Census::of_host());
    while !finishing.is_over(&own) {
        std::thread::sleep(finishing.next_look().saturating_duration_since(Instant::now()));
    }
    finishing.cut_short()
}

/// Without the stand-ins, whose commands are named themselves.
fn names(processes: impl Iterator<Item = Leftover>) -> BTreeSet<String> {
    processes.map(|process| process.name).filter(|name| name != crate::plan::ALIAS).collect()
}

fn list<'a>(names: impl ExactSizeIterator<Item = &'a String>) -> String {
    let others = names.len().saturating_sub(MAX_NAMES);
    let shown = names.take(MAX_NAMES).map(|name| printable(name)).collect::<Vec<_>>().join(", ");
    if others == 0 { shown } else { format!("{shown} and {others} more") }
}
