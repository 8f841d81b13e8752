//! The time between the end of a box's job and the end of the box, in which what the job has left behind may finish.
//!
//! Outside a box nobody waits for `gzip` in `tee >(gzip >out.gz)`, and nothing stops it either. Here such a helper
//! must be told from a daemon, which would never end. A helper is a process whose input every writer has closed.
//!
//! A daemon may hold a helper's input open. So the box ends in rounds: each waits for what is working, and then ends
//! the processes that are not waiting for more input, which closes the input of the others.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use bulkhead_proto::text::printable;
use bulkhead_sandbox::{Signals, sys};
use nix::sys::signal::Signal;

use super::GRACE;
use super::children::Children;
use super::process_scan::{Family, Leftover, ProcessScanner};
use super::streams::Input;

const SCAN_INTERVAL: Duration = Duration::from_millis(4);
/// The interval while the operator is not reading, which can last for hours.
const BLOCKED_SCAN_INTERVAL: Duration = Duration::from_millis(50);
/// A box without a helper is at rest once nothing in it has been busy for this long.
const REST_TIME: Duration = Duration::from_millis(50);
/// The longest round in a box without a helper.
const BUSY_TIMEOUT: Duration = Duration::from_secs(2);
/// A box with a helper is at rest once it has been busy in under a tenth of the scans of this period. The tenth
/// leaves out the services' heartbeats and a daemon's timers.
const HELPER_REST_TIME: Duration = Duration::from_secs(1);
/// The longest that a helper gets after it last read some input, or last waited for the operator.
const HELPER_TIMEOUT: Duration = Duration::from_secs(10);
/// A process that was seen busy this recently is still working. One that uses the view is mostly seen waiting.
const WORKING_TIME: Duration = Duration::from_millis(300);
const MAX_ROUNDS: u32 = 8;
const MAX_NAMES: usize = 8;

pub(super) struct Finishing {
    scanner: ProcessScanner,
    round: u32,
    /// When this round began, or a helper last made progress.
    since: Instant,
    next_scan: Instant,
    last_busy: Instant,
    /// The time of each recent scan, and whether it found the box busy.
    recent_scans: VecDeque<(Instant, bool)>,
    seen_busy: HashMap<i32, Instant>,
    /// The helpers that were seen with unread input, and how many bytes each has left. Such a helper has work to
    /// do, however idle it looks.
    unread: HashMap<i32, u64>,
    /// The processes that got SIGTERM in an earlier round, and when they are due for SIGKILL.
    terminated: HashSet<i32>,
    kill_at: Option<Instant>,
    cut_helpers: BTreeSet<String>,
    cut_others: BTreeSet<String>,
    killed: BTreeSet<String>,
}

/// What the operator is told about the processes that the job left behind.
#[derive(Default)]
pub struct LeftoverReport {
    pub warnings: Vec<String>,
    /// Present if a helper was cut short. The job's own status would then hide a loss.
    pub failure: Option<String>,
}

impl Finishing {
    pub fn begin(scanner: ProcessScanner) -> Self {
        let now = Instant::now();
        Self {
            scanner,
            round: 1,
            since: now,
            next_scan: now,
            last_busy: now,
            recent_scans: VecDeque::new(),
            seen_busy: HashMap::new(),
            unread: HashMap::new(),
            terminated: HashSet::new(),
            kill_at: None,
            cut_helpers: BTreeSet::new(),
            cut_others: BTreeSet::new(),
            killed: BTreeSet::new(),
        }
    }

    pub fn next_scan(&self) -> Instant {
        self.next_scan
    }

    /// Takes the next step if it is due, and says whether there is nothing more to wait for.
    pub fn advance(&mut self, family: &impl Family) -> bool {
        let now = Instant::now();
        if now < self.next_scan {
            return false;
        }
        let scan = self.scanner.scan(family);
        let leftovers = &scan.leftovers;
        if leftovers.is_empty() && !scan.is_unsettled {
            return true;
        }
        // The first scans come sooner, since most of what is left is just exiting.
        self.next_scan = Instant::now() + SCAN_INTERVAL.min(self.since.elapsed());
        // A process sleeps while a service or its init works for it.
        let is_busy = scan.is_unsettled
            || leftovers.iter().any(|process| process.is_busy)
            || family.members().into_iter().any(|pid| self.scanner.is_busy(pid));
        self.record_activity(leftovers, is_busy, now);
        if self.awaits_terminated(leftovers, now) {
            return false;
        }

        let has_helper = leftovers.iter().any(|process| self.is_helper(process));
        if has_helper && leftovers.iter().any(|process| process.has_full_output) {
            self.since = now;
            self.next_scan = now + BLOCKED_SCAN_INTERVAL;
            return false;
        }
        let timeout = if has_helper { HELPER_TIMEOUT } else { BUSY_TIMEOUT };
        let is_at_rest = self.is_at_rest(has_helper, now);
        let has_work = leftovers.iter().any(|process| self.has_work(process));
        if (has_work || !is_at_rest) && now - self.since < timeout {
            return false;
        }
        if is_at_rest {
            self.seen_busy.clear();
        }
        self.end_round(leftovers, now)
    }

    /// Gives up the wait, for an operator who has asked for that or a wall time that has ended.
    pub fn interrupt(&mut self, family: &impl Family) {
        for process in self.scanner.scan(family).leftovers {
            if self.is_helper(&process) {
                self.cut_helpers.insert(process.name);
            } else {
                self.note_if_unfinished(&process);
            }
        }
    }

    fn record_activity(&mut self, leftovers: &[Leftover], is_busy: bool, now: Instant) {
        if is_busy {
            self.last_busy = now;
        }
        self.recent_scans.retain(|(time, _)| now - *time < HELPER_REST_TIME);
        self.recent_scans.push_back((now, is_busy));
        self.seen_busy.retain(|_, seen| now - *seen < WORKING_TIME);
        for process in leftovers {
            if process.is_busy {
                self.seen_busy.insert(process.pid, now);
            }
            if let Input::Closed { unread } = process.input
                && (unread > 0 || self.unread.contains_key(&process.pid))
                && self.unread.insert(process.pid, unread).is_some_and(|before| unread < before)
            {
                self.since = now;
            }
        }
    }

    fn is_at_rest(&self, has_helper: bool, now: Instant) -> bool {
        if !has_helper {
            return now - self.last_busy >= REST_TIME;
        }
        let busy_scans = self.recent_scans.iter().filter(|(_, was_busy)| *was_busy).count();
        now - self.since >= HELPER_REST_TIME
            && now - self.last_busy >= REST_TIME
            && busy_scans * 10 < self.recent_scans.len()
    }

    fn is_helper(&self, process: &Leftover) -> bool {
        matches!(process.input, Input::Closed { .. }) && !self.terminated.contains(&process.pid)
    }

    fn has_work(&self, process: &Leftover) -> bool {
        self.is_helper(process) && self.unread.contains_key(&process.pid)
    }

    /// Ends the processes that may be holding another's input open. Says whether this was the last round instead.
    fn end_round(&mut self, leftovers: &[Leftover], now: Instant) -> bool {
        let to_end: Vec<_> = leftovers
            .iter()
            .filter(|process| !process.awaits_input && !process.is_stand_in)
            .filter(|process| !self.terminated.contains(&process.pid))
            .collect();
        let has_reader = leftovers.iter().any(|process| process.awaits_input);
        if !has_reader || to_end.is_empty() || self.round == MAX_ROUNDS {
            leftovers.iter().for_each(|process| self.note_if_unfinished(process));
            return true;
        }
        for process in to_end {
            self.note_if_unfinished(process);
            self.terminated.insert(process.pid);
            // It may have ended since the scan.
            let _ = sys::kill(process.pid, libc::SIGTERM);
            let _ = sys::kill(process.pid, libc::SIGCONT);
        }
        self.round += 1;
        self.kill_at = Some(now + GRACE);
        false
    }

    /// Says whether the next round must still wait for what the last one ended, and starts it otherwise.
    fn awaits_terminated(&mut self, leftovers: &[Leftover], now: Instant) -> bool {
        let Some(kill_at) = self.kill_at else { return false };
        for process in leftovers.iter().filter(|process| self.terminated.contains(&process.pid)) {
            if now < kill_at {
                return true;
            }
            let _ = sys::kill(process.pid, libc::SIGKILL);
            self.killed.insert(process.name.clone());
        }
        self.kill_at = None;
        self.since = now;
        self.last_busy = now;
        false
    }

    fn note_if_unfinished(&mut self, process: &Leftover) {
        let is_working = self.has_work(process) || self.seen_busy.contains_key(&process.pid);
        // A stand-in's command is named itself.
        if !is_working || process.is_stand_in || self.terminated.contains(&process.pid) {
            return;
        }
        if self.is_helper(process) {
            self.cut_helpers.insert(process.name.clone());
        } else {
            self.cut_others.insert(process.name.clone());
        }
    }

    /// Called once the last SIGTERM has had its time, so whatever is left needs SIGKILL.
    pub fn report_after_grace(mut self, children: &Children<'_>) -> LeftoverReport {
        if !children.inits.is_empty() {
            let left = self.scanner.scan(children).leftovers.into_iter();
            self.killed.extend(left.filter(|it| !it.is_stand_in).map(|it| it.name));
        }
        self.report()
    }

    fn report(self) -> LeftoverReport {
        let cut_short = |names: &BTreeSet<String>| {
            format!(
                "the box ended before these had finished, so their output may be cut short: {}.",
                list(names)
            )
        };
        let mut report = LeftoverReport::default();
        if !self.cut_others.is_empty() {
            let cut = cut_short(&self.cut_others);
            report.warnings.push(format!("{cut} End the command with `wait` to let them finish."));
        }
        let killed = &(&self.killed - &self.cut_others) - &self.cut_helpers;
        if !killed.is_empty() {
            let names = list(&killed);
            report.warnings.push(format!("these did not end at SIGTERM, and were killed: {names}"));
        }
        if !self.cut_helpers.is_empty() {
            let cut = cut_short(&self.cut_helpers);
            report.failure = Some(format!(
                "{cut} Close their input and then wait for them, as in `exec >&- 2>&-; wait`."
            ));
        }
        report
    }
}

/// Takes the signals with which the operator gives up the wait for helpers. One that is ignored, as under `nohup`,
/// stays so.
pub(crate) fn intercept_interrupts() -> std::io::Result<Signals> {
    let ignored = sys::ignored_signals();
    let signals = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM].into_iter();
    Signals::intercept(signals.filter(|signal| ignored & 1 << (*signal as u32 - 1) == 0).collect())
}

/// Waits in the same way for what is left below a tracer, where there is no box.
#[cfg(target_os = "linux")]
pub(crate) fn await_helpers(tracer: rustix::process::Pid) -> LeftoverReport {
    use std::os::fd::AsFd;

    use super::children::ready;

    let own = vec![tracer.as_raw_nonzero().get()];
    let interrupts = match intercept_interrupts() {
        Ok(interrupts) => interrupts,
        Err(error) => {
            let failure = Some(format!("cannot wait for the command's helpers: {error}"));
            return LeftoverReport { failure, ..LeftoverReport::default() };
        }
    };
    let mut finishing = Finishing::begin(ProcessScanner::of_host());
    while !finishing.advance(&own) {
        let next_scan = Some(finishing.next_scan());
        if interrupts.during(|| ready(&[interrupts.as_fd()], next_scan)) == [true] {
            finishing.interrupt(&own);
            break;
        }
    }
    finishing.report()
}

fn list(names: &BTreeSet<String>) -> String {
    let others = names.len().saturating_sub(MAX_NAMES);
    let shown: Vec<_> = names.iter().take(MAX_NAMES).map(|name| printable(name)).collect();
    let shown = shown.join(", ");
    if others == 0 { shown } else { format!("{shown} and {others} more") }
}
