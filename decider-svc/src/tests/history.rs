use std::sync::atomic::Ordering::SeqCst;

use bulkhead_bus::proto::{Ask, Cause, Decide, Ending, Outcome, Role, request};

use super::fixture::*;
use crate::session::REMEMBERED_ASKS;

const PUSH_NEEDS_TESTS: &str = r#"
    when { context.input.program == "git" && context.input has arg1 && context.input.arg1 == "push" }
    unless temporal {
        !Box::Action::"shell:spawn"::response{ input.program: "git", input.arg1: "add" }
        since within 15m
        Box::Action::"shell:spawn"::response{ input.arg1: "test", output.status: 0 }
    }"#;

fn tests_before_push() -> String {
    rule("forbid", "tests", "shell:spawn", PUSH_NEEDS_TESTS) + ALLOW_ALL
}

fn budget(limit: usize, window: &str) -> String {
    let count = format!(r#"count_within({window}, Box::Action::"fs:write"::request{{}})"#);
    let tail = format!("when temporal {{ bind(n, {count}, n > {limit}) }}");
    rule("forbid", "budget", "fs:write", &tail) + ALLOW_ALL
}

/// No connection after the given `fs:read` event.
fn offline_after(event: &str) -> String {
    let tail = format!(r#"when temporal {{ formerly within 1h Box::Action::"fs:read"::{event} }}"#);
    rule("forbid", "offline", "net:connect", &tail) + ALLOW_ALL
}

fn can_push(fixture: &Fixture) -> bool {
    fixture.permits(spawn(&["git", "push"]))
}

fn is_online(fixture: &Fixture) -> bool {
    fixture.permits(connect("a.test", None))
}

#[test]
fn a_push_needs_recent_passing_tests_and_no_later_add() {
    let fixture = Fixture::new(&tests_before_push());
    assert!(!can_push(&fixture));
    fixture.perform(spawn(&["make", "test"]), status(2));
    assert!(!can_push(&fixture));
    fixture.perform(spawn(&["make", "test"]), status(0));
    assert!(can_push(&fixture));
    fixture.perform(spawn(&["git", "add"]), status(0));
    assert!(!can_push(&fixture));
    fixture.perform(spawn(&["make", "test"]), status(0));
    fixture.clock.pass(15 * 60);
    assert!(can_push(&fixture));
    fixture.clock.pass(1);
    assert!(!can_push(&fixture));
}

#[test]
fn only_what_a_predicate_can_match_is_awaited_or_synced() {
    let fixture = Fixture::new(&tests_before_push());
    let syncs = fixture.disk.syncs.load(SeqCst);
    for ask in [read("/a"), spawn(&["git", "status"]), spawn(&["git", "push"])] {
        assert!(!fixture.ask(ask).awaits_outcome);
    }
    assert!(!fixture.ask(Ask { no_outcome: true, ..spawn(&["make", "test"]) }).awaits_outcome);
    assert_eq!(fixture.disk.syncs.load(SeqCst), syncs);
    assert!(fixture.ask(spawn(&["make", "test"])).awaits_outcome);
}

#[test]
fn a_sum_counts_the_bytes_that_were_delivered() {
    let sum = r#"sum_within(b, 1h, Box::Action::"http:request"::response{ input.body_bytes: b })"#;
    let tail = format!("when temporal {{ bind(sent, {sum}, sent >= 100) }}");
    let fixture = Fixture::new(&(rule("forbid", "upload", "http:request", &tail) + ALLOW_ALL));
    let upload = |delivered| {
        let outcome = Outcome { body_bytes: Some(delivered), ..status(200) };
        fixture.perform(post("a.test", "/", 1000), outcome).permits()
    };
    assert_eq!([upload(99), upload(1), upload(0)], [true, true, false]);
}

#[test]
fn racing_requests_spend_a_budget_exactly() {
    let fixture = Fixture::new(&budget(60, "1h"));
    let spend = || (0..25).filter(|_| fixture.permits(write("/a"))).count();
    let permitted: usize = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..8).map(|_| scope.spawn(spend)).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    assert_eq!(permitted, 60);
}

#[test]
fn replies_wait_for_the_disk_together_and_others_do_not_wait() {
    let fixture = Fixture::new(&budget(100, "1h"));
    let syncs = fixture.disk.syncs.load(SeqCst);
    let stall = fixture.disk.stall.lock().unwrap();
    let decide = || request::Body::Decide(Decide { asks: vec![write("/a")] });
    let replies: Vec<_> = (0..50).map(|_| fixture.send(Role::Files, decide())).collect();
    assert!(fixture.permits(read("/a")));
    assert!(replies.iter().all(|reply| reply.try_recv().is_err()));
    drop(stall);
    assert!(replies.iter().all(|reply| verdicts(reply)[0].permits()));
    assert!(fixture.disk.syncs.load(SeqCst) - syncs <= 4);
}

#[test]
fn a_repeated_ask_counts_once_and_its_id_fits_no_other() {
    let fixture = Fixture::new(&budget(2, "1h"));
    let first = write("/a");
    assert!((0..5).all(|_| fixture.permits(first.clone())));
    assert_eq!(fixture.ask(Ask { id: first.id, ..write("/other") }).cause(), Cause::InternalFault);
    assert_eq!([fixture.permits(write("/a")), fixture.permits(write("/a"))], [true, false]);
    assert_eq!(fixture.logged().len(), 4);
}

#[test]
fn old_ids_are_forgotten_but_an_open_request_is_not() {
    let fixture = Fixture::new(&offline_after(r#"response{ input.path: "/secret" }"#));
    let plain = fixture.ask(read("/a"));
    let open = fixture.ask(read("/secret"));
    assert!(
        (0..REMEMBERED_ASKS).all(|_| fixture.permits(Ask { intermediate: true, ..read("/a") }))
    );
    assert!(!fixture.report(Role::Files, Outcome { id: plain.id, ..ended(Ending::Completed) }));
    assert!(fixture.report(Role::Files, Outcome { id: open.id, ..ended(Ending::Completed) }));
    assert!(!is_online(&fixture));
}

#[test]
fn an_outcome_counts_once_and_only_from_the_role_that_was_permitted() {
    let fixture = Fixture::new(&tests_before_push());
    let id = fixture.ask(spawn(&["make", "test"])).id;
    let denied = fixture.ask(spawn(&["git", "push"])).id;
    assert!(!fixture.report(Role::Files, Outcome { id: id.clone(), ..status(0) }));
    assert!(!fixture.report(Role::Shell, Outcome { id: "unknown".into(), ..status(0) }));
    assert!(!fixture.report(Role::Shell, Outcome { id: denied, ..status(0) }));
    assert!(!fixture.report(Role::Shell, Outcome { id: id.clone(), ..ended(Ending::Unspecified) }));
    assert!(fixture.report(Role::Shell, Outcome { id: id.clone(), ..status(1) }));
    assert!(fixture.report(Role::Shell, Outcome { id, ..status(0) }));
    assert!(!can_push(&fixture));
}

#[test]
fn each_ending_has_its_event() {
    let result = |name| format!(r#"response{{ output.result: Box::FsResponseResult::"{name}" }}"#);
    let events = [
        (Ending::Completed, result("completed")),
        (Ending::DescriptorIssued, result("descriptor_issued")),
        (Ending::Indeterminate, result("indeterminate")),
        (Ending::Failed, "error{}".into()),
    ];
    for (matching, event) in &events {
        let fixture = Fixture::new(&offline_after(event));
        let others = events.iter().map(|(ending, _)| *ending).filter(|ending| ending != matching);
        for ending in others.chain([Ending::Withdrawn]) {
            assert!(fixture.perform(read("/a"), ended(ending)).awaits_outcome);
        }
        assert!(is_online(&fixture), "{event}");
        fixture.perform(read("/a"), ended(*matching));
        assert!(!is_online(&fixture), "{event}");
    }
}

#[test]
fn a_floor_after_the_policy_records_an_error_and_one_before_it_nothing() {
    for event in ["request{}", "error{}"] {
        let fixture = Fixture::new(&offline_after(event));
        assert!(!fixture.permits(Ask { floor: floor(true), ..read("/a") }));
        assert!(is_online(&fixture));
        assert!(!fixture.ask(Ask { floor: floor(false), ..read("/a") }).awaits_outcome);
        assert!(!is_online(&fixture));
    }
}

#[test]
fn an_open_request_becomes_indeterminate_at_a_stop_or_a_crash() {
    let policy =
        offline_after(r#"response{ output.result: Box::FsResponseResult::"indeterminate" }"#);
    for start_again in [Fixture::restart, Fixture::crash] {
        let fixture = Fixture::new(&policy);
        fixture.perform(read("/a"), ended(Ending::Completed));
        let fixture = start_again(fixture, &policy);
        assert!(fixture.ask(read("/a")).awaits_outcome && is_online(&fixture));
        let fixture = start_again(fixture, &policy);
        assert!(!is_online(&fixture));
        fixture.clock.pass(3601);
        assert!(is_online(&start_again(fixture, &policy)));
    }
}

#[test]
fn windows_close_on_time_while_the_date_is_behind() {
    for restart in [false, true] {
        let mut fixture = Fixture::new(&tests_before_push());
        fixture.perform(spawn(&["make", "test"]), status(0));
        fixture.clock.step_date(-86_400);
        if restart {
            fixture = fixture.restart(&tests_before_push());
        }
        fixture.clock.pass(14 * 60);
        assert!(can_push(&fixture));
        fixture.clock.pass(2 * 60);
        assert!(!can_push(&fixture));
    }
}

#[test]
fn a_failed_append_denies_that_request_and_all_later_ones() {
    let fixture = Fixture::new(&budget(9, "1h"));
    assert!(fixture.permits(write("/a")));
    fixture.disk.full.store(true, SeqCst);
    let verdict = fixture.ask(write("/a"));
    assert!(verdict.denial.contains("history cannot be written"), "{verdict:?}");
    fixture.disk.full.store(false, SeqCst);
    assert_eq!(fixture.ask(read("/a")).cause(), Cause::InternalFault);
    let causes: Vec<_> = fixture.logged().into_iter().map(|decision| decision.cause).collect();
    assert_eq!(causes, ["permitted", "internal_fault", "internal_fault"]);
    assert!(fixture.decider.stop().is_err());
}

#[test]
fn judged_requests_do_not_pile_up_in_a_clause_nor_displace_its_events() {
    let count = r#"count_within(1h, Box::Action::"fs:write"::request{})"#;
    let tail = format!("when temporal {{ bind(n, {count}, n == 20) }}");
    let fixture = Fixture::new(&(rule("forbid", "twenty", "fs:read", &tail) + ALLOW_ALL));
    for writes in 1..=21 {
        assert!(fixture.permits(write("/a")));
        assert!((0..60).all(|_| fixture.permits(read("/a")) == (writes != 20)));
    }
    // An event takes 17 bytes or more, and there have been 1,281.
    assert!(fixture.decider.history().state_bytes() < 300 * 20);
}
