//! `::allowed` and `::denied`, and history across a reload.

use bulkhead_checkpoint::proto::Role;

use super::rig::*;

fn budget(limit: u32) -> String {
    let spent = r#"count_within(1h, Box::Action::"fs:write"::allowed{})"#;
    rule(
        "forbid",
        "budget",
        "fs:write",
        &format!("when temporal {{ bind(n, {spent}, n >= {limit}) }}"),
    )
}

fn locked() -> String {
    rule("forbid", "locked", "fs:write", r#"when { context.input.path == "/locked" }"#)
}

/// Spends what is left of the budget.
fn left(rig: &Rig) -> usize {
    (0..1000).take_while(|_| rig.permits(write("/a"))).count()
}

#[test]
fn a_refusal_spends_nothing_whatever_refused_it() {
    let rig = Rig::new(&permit_all_but(&[budget(5), locked()]));
    assert!(!rig.permits(write("/locked")));
    for before_policy in [false, true] {
        assert!(!rig.permits(bulkhead_checkpoint::proto::Ask {
            floor: floor(before_policy),
            ..write("/a")
        }));
    }
    assert_eq!(left(&rig), 5);
    rig.clock.pass(3601);
    assert_eq!(left(&rig), 5);
}

#[test]
fn an_operation_spends_all_of_its_steps_or_none() {
    let policy = permit_all_but(&[budget(700), locked()]);
    let mut random = fastrand::Rng::with_seed(4);
    let mut rig = Rig::new(&policy);
    let mut spent = 0;
    for round in 0..40 {
        let steps = [1, 2, 3, 20, 300][random.usize(..5)];
        let mut asks: Vec<_> = (0..steps).map(|_| write("/a")).collect();
        let is_locked = random.bool();
        if is_locked {
            asks.insert(random.usize(..=steps), write("/locked"));
        }
        let permitted = rig.decide(Role::Files, asks).iter().all(|verdict| verdict.permits());
        assert_eq!(permitted, !is_locked && spent + steps <= 700, "round {round}");
        spent += if permitted { steps } else { 0 };
        if round % 10 == 9 {
            rig = rig.crash(&policy);
        }
    }
    assert_eq!(left(&rig), 700 - spent);
}

#[test]
fn denials_can_be_counted() {
    let tries = r#"when temporal { count_within(1h, Box::Action::"fs:write"::denied{}) >= 2 }"#;
    let rig = Rig::new(&permit_all_but(&[locked(), rule("forbid", "lockout", "fs:read", tries)]));
    for is_open in [true, true, false] {
        assert!(rig.permits(write("/a")));
        assert_eq!(rig.permits(read("/a")), is_open);
        assert!(!rig.permits(write("/locked")));
    }
}

#[test]
fn a_reload_keeps_a_clauses_past_even_if_the_clause_was_away_meanwhile() {
    let rig = Rig::new(&permit_all_but(&[budget(5)]));
    assert!(rig.permits(write("/locked")) && rig.permits(write("/a")));
    let edited = permit_all_but(&["// a comment\n".into(), locked(), budget(5)]);
    rig.reload(&edited);
    assert!(!rig.permits(write("/locked")) && rig.permits(write("/a")));
    let rig = rig.crash(&edited);
    assert_eq!(left(&rig), 2);

    rig.reload(&permit_all_but(&[]));
    rig.reload(&edited);
    assert!(!rig.permits(write("/a")));
    assert_eq!(left(&rig.crash(&edited)), 0);
}
