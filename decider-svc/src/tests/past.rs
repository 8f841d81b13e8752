//! What a clause sees of the past after an edit, a reset and a wrong date.

use bulkhead_policy::history::SPARE_EVENTS;

use super::fixture::*;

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

fn left(fixture: &Fixture) -> usize {
    (0..100).take_while(|_| fixture.permits(write("/a"))).count()
}

fn is_online(fixture: &Fixture) -> bool {
    fixture.permits(connect("a.test", None))
}

/// Puts the policy in force in one of three ways, and gives the warnings.
fn change(fixture: Fixture, way: usize, policy: &str) -> (Fixture, Vec<String>) {
    let fixture = match way % 3 {
        0 => {
            let warnings = fixture.reload(policy);
            return (fixture, warnings);
        }
        1 => fixture.restart(policy),
        _ => fixture.crash(policy),
    };
    let warnings = fixture.warnings.clone();
    (fixture, warnings)
}

#[test]
fn a_budget_counts_every_event_in_its_window_through_any_series_of_edits() {
    for seed in 0..6 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut fixture = Fixture::new(&budget(5, "1h", ""));
        let mut spent = Vec::new();
        let mut now = 0;
        for round in 0..12 {
            let limit = random.usize(1..20);
            let hours = random.i64(1..30);
            let warnings;
            (fixture, warnings) =
                change(fixture, random.usize(..), &budget(limit, &format!("{hours}h"), ""));
            assert_eq!(warnings, [""; 0], "seed {seed}, round {round}");
            let counted = spent.iter().filter(|time| now - **time <= hours * HOUR).count();
            let expected = limit.saturating_sub(counted);
            assert_eq!(left(&fixture), expected, "seed {seed}, round {round}");
            spent.extend(vec![now; expected]);
            let pause = random.i64(0..10) * HOUR;
            fixture.clock.pass(pause);
            now += pause;
        }
    }
}

#[test]
fn a_clause_that_needs_events_which_were_not_kept_is_named_once() {
    let narrow = budget(5, "1h", r#"input.path: "/a""#);
    for way in 0..3 {
        let fixture = Fixture::new(&narrow);
        assert!(
            fixture.warnings.is_empty()
                && fixture.permits(write("/a"))
                && fixture.permits(write("/b"))
        );
        let (fixture, warnings) = change(fixture, way, &budget(5, "1h", ""));
        let [warning] = &warnings[..] else { panic!("{warnings:?}") };
        assert!(warning.contains("@id(\"budget\") needs earlier events"), "{warning}");
        assert!(warning.ends_with("only from now on"), "{warning}");
        assert_eq!(left(&fixture), 4);

        fixture.clock.pass(2 * HOUR);
        let (fixture, warnings) = change(fixture, way, &budget(6, "2h", ""));
        assert_eq!(warnings, [""; 0]);
        let (fixture, warnings) = change(fixture, way, &budget(6, "3h", ""));
        assert!(warnings[0].ends_with("only for the last 2h"), "{warnings:?}");
        let (fixture, warnings) = change(fixture, way, &budget(6, "3h", ""));
        assert_eq!(warnings, [""; 0]);
        assert_eq!(change(fixture, way, &narrow).1, [""; 0]);
    }
}

#[test]
fn a_window_that_is_widened_over_pruned_events_is_named() {
    let fixture = Fixture::new(&budget(1 << 20, "1h", ""));
    for _ in 0..=SPARE_EVENTS / 2000 {
        fixture.decide(bulkhead_bus::proto::Role::Files, (0..2000).map(|_| write("/a")).collect());
    }
    fixture.clock.pass(2 * HOUR);
    let fixture = fixture.restart(&budget(1 << 20, "1h", ""));
    assert_eq!(fixture.reload(&budget(1 << 20, "90m", "")), [""; 0]);
    assert!(
        fixture.reload(&budget(SPARE_EVENTS as usize + 1, "3h", ""))[0].contains("the last 2h")
    );
    assert_eq!(left(&fixture), 1);
}

#[test]
fn a_sticky_rule_outlasts_its_window_edits_and_its_own_absence_until_it_is_reset() {
    let policy = sticky("offline", "1h") + ALLOW_ALL;
    for way in 0..3 {
        let fixture = Fixture::new(&policy);
        assert!(fixture.permits(read("~/notes")) && is_online(&fixture));
        assert!(fixture.permits(read("~/customers/a")));
        fixture.clock.pass(400 * DAY);
        assert!(!is_online(&fixture));
        let (fixture, _) = change(fixture.restart(&policy), way, ALLOW_ALL);
        assert!(is_online(&fixture));
        let (fixture, _) = change(fixture, way, &(sticky("renamed", "2h") + ALLOW_ALL));
        let denial = fixture.ask(connect("a.test", None)).denial;
        assert!(denial.contains("`bulkhead policy reset renamed`"), "{denial}");

        assert!(
            fixture
                .decider
                .reset("offline")
                .unwrap_err()
                .to_string()
                .contains("name one of renamed")
        );
        fixture.decider.reset("renamed").unwrap();
        assert!(is_online(&fixture));
        let (fixture, _) = change(fixture, way, &(sticky("renamed", "3h") + ALLOW_ALL));
        assert!(is_online(&fixture));
        let (fixture, _) = change(fixture, way, &policy);
        assert!(is_online(&fixture), "the pins of its earlier name are gone too");
        assert!(fixture.permits(read("~/customers/a")));
        assert!(!is_online(&fixture.crash(&policy)));
    }
}

#[test]
fn a_rule_that_becomes_sticky_pins_its_past_and_a_reset_lifts_no_other_rule() {
    let fixture = Fixture::new(&(offline("first", "1h") + ALLOW_ALL));
    assert!(fixture.permits(read("~/customers/a")));
    fixture.clock.pass(DAY);
    assert!(is_online(&fixture));
    let both = permit_all_but(&[sticky("first", "1h"), sticky("second", "1h")]);
    fixture.reload(&both);
    fixture.clock.pass(100 * DAY);
    let fixture = fixture.restart(&both).restart(&both);
    fixture.decider.reset("first").unwrap();
    let denial = fixture.crash(&both).ask(connect("a.test", None)).denial;
    assert!(denial.contains("[policy: second]") && !denial.contains("first"), "{denial}");
}

#[test]
fn only_a_formerly_that_makes_the_rule_match_is_sticky() {
    let tail = format!(
        r#"when temporal {{ formerly within 1h {SENSITIVE} && previous within 1d Box::Action::"fs:write"::allowed{{}} }}
        unless temporal {{ formerly within 1h Box::Action::"fs:write"::allowed{{ input.path: "/ok" }} }}"#
    );
    let policy = format!("@sticky {}{ALLOW_ALL}", rule("forbid", "offline", "net:connect", &tail));
    let fixture = Fixture::new(&policy);
    assert!(
        fixture.permits(read("~/customers/a"))
            && fixture.permits(write("/ok"))
            && is_online(&fixture)
    );
    fixture.clock.pass(50 * DAY);
    assert!(fixture.permits(write("/a")) && !is_online(&fixture));
    let fixture = fixture.restart(&policy);
    assert!(fixture.permits(write("/a")) && !is_online(&fixture));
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
        let refusal = load(&policy).err().unwrap();
        assert!(refusal.contains("`@sticky`") && refusal.contains(cause), "{policy}\n{refusal}");
    }
}

#[test]
fn history_ages_while_the_box_is_stopped_after_a_date_that_was_ahead() {
    let policy = budget(1, "1h", "");
    for boot_id in ["", "one boot"] {
        let mut fixture = Fixture::new(&policy);
        fixture.clock.boot_id = boot_id;
        let fixture = fixture.restart(&policy);
        fixture.clock.step_date(365 * DAY);
        assert_eq!(left(&fixture), 1);
        fixture.clock.step_date(-365 * DAY);
        // Without the boot's clock, the time until the first start with the right date is not known.
        let fixture = if boot_id.is_empty() { fixture.restart(&policy) } else { fixture };
        fixture.clock.pass(HOUR - 1);
        let fixture = fixture.crash(&policy);
        assert_eq!(left(&fixture), 0);
        fixture.clock.pass(2);
        assert_eq!(left(&fixture.crash(&policy)), 1);
    }
}

#[test]
fn a_date_that_was_behind_refills_no_budget_when_it_is_corrected() {
    let policy = budget(1, "1h", "");
    let fixture = Fixture::new(&policy);
    assert_eq!(left(&fixture), 1);
    fixture.clock.step_date(-DAY);
    let fixture = fixture.restart(&policy);
    fixture.clock.step_date(DAY);
    assert_eq!(left(&fixture.restart(&policy)), 0);
}

#[test]
fn within_one_boot_no_step_of_the_date_counts_while_history_is_ahead_of_it() {
    let policy = budget(1, "1h", "");
    let mut fixture = Fixture::new(&policy);
    fixture.clock.boot_id = "one boot";
    let fixture = fixture.restart(&policy);
    assert_eq!(left(&fixture), 1);
    fixture.clock.step_date(-10 * DAY);
    let fixture = fixture.restart(&policy);
    fixture.clock.step_date(9 * DAY);
    assert_eq!(left(&fixture.restart(&policy)), 0);
}
