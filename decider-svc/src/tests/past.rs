//! What a clause sees of the past after an edit, a reset and a wrong date.

use bulkhead_policy::history::SPARE_EVENTS;
use bulkhead_policy::policy::Policy;

use super::rig::*;

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
const SENSITIVE: &str = r#"Box::Action::"fs:read"::allowed{ input.labels.sensitive: true }"#;

fn budget(limit: usize, window: &str, fields: &str) -> String {
    let count =
        format!(r#"count_within({window}, Box::Action::"fs:write"::allowed{{ {fields} }})"#);
    let tail = format!("when temporal {{ {count} >= {limit} }}");
    rule("forbid", "budget", "fs:write", &tail) + ALLOW_ALL
}

fn offline(id: &str, window: &str) -> String {
    let tail = format!("when temporal {{ formerly within {window} {SENSITIVE} }}");
    rule("forbid", id, "net:connect", &tail)
}

fn sticky(id: &str, window: &str) -> String {
    format!("@sticky {}", offline(id, window))
}

fn left(rig: &Rig) -> usize {
    (0..100).take_while(|_| rig.permits(write("/a"))).count()
}

fn is_online(rig: &Rig) -> bool {
    rig.permits(connect("a.test", None))
}

/// Puts the policy in force in one of three ways, and gives the warnings.
fn change(rig: Rig, way: usize, policy: &str) -> (Rig, Vec<String>) {
    let rig = match way % 3 {
        0 => {
            let warnings = rig.reload(policy);
            return (rig, warnings);
        }
        1 => rig.restart(policy),
        _ => rig.crash(policy),
    };
    let warnings = rig.warnings.clone();
    (rig, warnings)
}

#[test]
fn a_budget_counts_every_event_in_its_window_through_any_series_of_edits() {
    for seed in 0..6 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut rig = Rig::new(&budget(5, "1h", ""));
        let mut spent = Vec::new();
        let mut now = 0;
        for round in 0..12 {
            let limit = random.usize(1..20);
            let hours = random.i64(1..30);
            let warnings;
            (rig, warnings) =
                change(rig, random.usize(..), &budget(limit, &format!("{hours}h"), ""));
            assert_eq!(warnings, [""; 0], "seed {seed}, round {round}");
            let counted = spent.iter().filter(|time| now - **time <= hours * HOUR).count();
            let expected = limit.saturating_sub(counted);
            assert_eq!(left(&rig), expected, "seed {seed}, round {round}");
            spent.extend(vec![now; expected]);
            let pause = random.i64(0..10) * HOUR;
            rig.clock.pass(pause);
            now += pause;
        }
    }
}

#[test]
fn a_clause_that_needs_events_which_were_not_kept_is_named_once() {
    let narrow = budget(5, "1h", r#"input.path: "/a""#);
    for way in 0..3 {
        let rig = Rig::new(&narrow);
        assert!(rig.warnings.is_empty() && rig.permits(write("/a")) && rig.permits(write("/b")));
        let (rig, warnings) = change(rig, way, &budget(5, "1h", ""));
        let [warning] = &warnings[..] else { panic!("{warnings:?}") };
        assert!(warning.contains("@id(\"budget\") needs earlier events"), "{warning}");
        assert!(warning.ends_with("only from now on"), "{warning}");
        assert_eq!(left(&rig), 4);

        rig.clock.pass(2 * HOUR);
        let (rig, warnings) = change(rig, way, &budget(6, "2h", ""));
        assert_eq!(warnings, [""; 0]);
        let (rig, warnings) = change(rig, way, &budget(6, "3h", ""));
        assert!(warnings[0].ends_with("only for the last 2h"), "{warnings:?}");
        let (rig, warnings) = change(rig, way, &budget(6, "3h", ""));
        assert_eq!(warnings, [""; 0]);
        assert_eq!(change(rig, way, &narrow).1, [""; 0]);
    }
}

#[test]
fn a_window_that_is_widened_over_pruned_events_is_named() {
    let rig = Rig::new(&budget(1 << 20, "1h", ""));
    for _ in 0..=SPARE_EVENTS / 2000 {
        rig.decide(
            bulkhead_checkpoint::proto::Role::Files,
            (0..2000).map(|_| write("/a")).collect(),
        );
    }
    rig.clock.pass(2 * HOUR);
    let rig = rig.restart(&budget(1 << 20, "1h", ""));
    assert_eq!(rig.reload(&budget(1 << 20, "90m", "")), [""; 0]);
    assert!(rig.reload(&budget(SPARE_EVENTS as usize + 1, "3h", ""))[0].contains("the last 2h"));
    assert_eq!(left(&rig), 1);
}

#[test]
fn a_sticky_rule_outlasts_its_window_edits_and_its_own_absence_until_it_is_reset() {
    let policy = sticky("offline", "1h") + ALLOW_ALL;
    for way in 0..3 {
        let rig = Rig::new(&policy);
        assert!(rig.permits(read("~/notes")) && is_online(&rig));
        assert!(rig.permits(read("~/customers/a")));
        rig.clock.pass(400 * DAY);
        assert!(!is_online(&rig));
        let (rig, _) = change(rig.restart(&policy), way, ALLOW_ALL);
        assert!(is_online(&rig));
        let (rig, _) = change(rig, way, &(sticky("renamed", "2h") + ALLOW_ALL));
        let denial = rig.ask(connect("a.test", None)).denial;
        assert!(denial.contains("`bulkhead policy reset renamed`"), "{denial}");

        assert!(rig.decider.reset("offline").unwrap_err().contains("name one of renamed"));
        rig.decider.reset("renamed").unwrap();
        assert!(is_online(&rig));
        let (rig, _) = change(rig, way, &(sticky("renamed", "3h") + ALLOW_ALL));
        assert!(is_online(&rig));
        let (rig, _) = change(rig, way, &policy);
        assert!(is_online(&rig), "the pins of its earlier name are gone too");
        assert!(rig.permits(read("~/customers/a")));
        assert!(!is_online(&rig.crash(&policy)));
    }
}

#[test]
fn a_rule_that_becomes_sticky_pins_its_past_and_a_reset_lifts_no_other_rule() {
    let rig = Rig::new(&(offline("first", "1h") + ALLOW_ALL));
    assert!(rig.permits(read("~/customers/a")));
    rig.clock.pass(DAY);
    assert!(is_online(&rig));
    let both = permit_all_but(&[sticky("first", "1h"), sticky("second", "1h")]);
    rig.reload(&both);
    rig.clock.pass(100 * DAY);
    let rig = rig.restart(&both).restart(&both);
    rig.decider.reset("first").unwrap();
    let denial = rig.crash(&both).ask(connect("a.test", None)).denial;
    assert!(denial.contains("[policy: second]") && !denial.contains("first"), "{denial}");
}

#[test]
fn only_a_formerly_that_makes_the_rule_match_is_sticky() {
    let tail = format!(
        r#"when temporal {{ formerly within 1h {SENSITIVE} && previous within 1d Box::Action::"fs:write"::allowed{{}} }}
        unless temporal {{ formerly within 1h Box::Action::"fs:write"::allowed{{ input.path: "/ok" }} }}"#
    );
    let policy = format!("@sticky {}{ALLOW_ALL}", rule("forbid", "offline", "net:connect", &tail));
    let rig = Rig::new(&policy);
    assert!(rig.permits(read("~/customers/a")) && rig.permits(write("/ok")) && is_online(&rig));
    rig.clock.pass(50 * DAY);
    assert!(rig.permits(write("/a")) && !is_online(&rig));
    let rig = rig.restart(&policy);
    assert!(rig.permits(write("/a")) && !is_online(&rig));
}

#[test]
fn a_sticky_that_could_not_hold_is_refused() {
    let forbid = |tail: &str| format!("@sticky {}", rule("forbid", "a", "net:connect", tail));
    let when = |clause: &str| forbid(&format!("when temporal {{ {clause} }}"));
    let formerly = format!("formerly within 1h {SENSITIVE}");
    for (policy, cause) in [
        (sticky("a", "1h").replace("@sticky", "@sticky(\"no\")"), "has a value"),
        (sticky("a", "1h").replace("forbid", "permit"), "is on a permit"),
        (sticky("a", "1h").replace("@id(\"a\")", ""), "needs an `@id`"),
        (forbid(""), "has no `formerly`"),
        (forbid(&format!("unless temporal {{ {formerly} }}")), "has no `formerly`"),
        (when(&format!("!({formerly})")), "has no `formerly`"),
        (when(&format!("count_within(1h, {SENSITIVE}) > 1")), "has no `formerly`"),
        (when(&format!("formerly within 1h (!{SENSITIVE})")), "not about one event"),
        (when(&format!("formerly within 1h ({SENSITIVE} && {formerly})")), "not about one event"),
    ] {
        let refusal = Policy::load("p.dw", &policy, &vocabulary()).err().unwrap();
        assert!(refusal.contains("`@sticky`") && refusal.contains(cause), "{policy}\n{refusal}");
    }
}

#[test]
fn history_ages_while_the_box_is_stopped_after_a_date_that_was_ahead() {
    let policy = budget(1, "1h", "");
    for boot_id in ["", "one boot"] {
        let mut rig = Rig::new(&policy);
        rig.clock.boot_id = boot_id;
        let rig = rig.restart(&policy);
        rig.clock.step_date(365 * DAY);
        assert_eq!(left(&rig), 1);
        rig.clock.step_date(-365 * DAY);
        // Without the boot's clock, the time until the first start with the right date is not known.
        let rig = if boot_id.is_empty() { rig.restart(&policy) } else { rig };
        rig.clock.pass(HOUR - 1);
        let rig = rig.crash(&policy);
        assert_eq!(left(&rig), 0);
        rig.clock.pass(2);
        assert_eq!(left(&rig.crash(&policy)), 1);
    }
}

#[test]
fn a_date_that_was_behind_refills_no_budget_when_it_is_corrected() {
    let policy = budget(1, "1h", "");
    let rig = Rig::new(&policy);
    assert_eq!(left(&rig), 1);
    rig.clock.step_date(-DAY);
    let rig = rig.restart(&policy);
    rig.clock.step_date(DAY);
    assert_eq!(left(&rig.restart(&policy)), 0);
}

#[test]
fn within_one_boot_no_step_of_the_date_counts_while_history_is_ahead_of_it() {
    let policy = budget(1, "1h", "");
    let mut rig = Rig::new(&policy);
    rig.clock.boot_id = "one boot";
    let rig = rig.restart(&policy);
    assert_eq!(left(&rig), 1);
    rig.clock.step_date(-10 * DAY);
    let rig = rig.restart(&policy);
    rig.clock.step_date(9 * DAY);
    assert_eq!(left(&rig.restart(&policy)), 0);
}
