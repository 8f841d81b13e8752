//! `::allowed` and `::denied`, and history across a reload.

use bulkhead_bus::proto::Role;

use super::fixture::*;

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
fn left(fixture: &Fixture) -> usize {
    (0..1000).take_while(|_| fixture.permits(write("/a"))).count()
}

#[test]
fn a_refusal_spends_nothing_whatever_refused_it() {
    let fixture = Fixture::new(&permit_all_but(&[budget(5), locked()]));
    assert!(!fixture.permits(write("/locked")));
    for before_policy in [false, true] {
        assert!(
            !fixture
                .permits(bulkhead_bus::proto::Ask { floor: floor(before_policy), ..write("/a") })
        );
    }
    assert_eq!(left(&fixture), 5);
    fixture.clock.pass(3601);
    assert_eq!(left(&fixture), 5);
}

#[test]
fn an_operation_spends_all_of_its_steps_or_none() {
    let policy = permit_all_but(&[budget(700), locked()]);
    let mut random = fastrand::Rng::with_seed(4);
    let mut fixture = Fixture::new(&policy);
    let mut spent = 0;
    for round in 0..40 {
        let steps = [1, 2, 3, 20, 300][random.usize(..5)];
        let mut asks: Vec<_> = (0..steps).map(|_| write("/a")).collect();
        let is_locked = random.bool();
        if is_locked {
            asks.insert(random.usize(..=steps), write("/locked"));
        }
        let permitted = fixture.decide(Role::Files, asks).iter().all(|verdict| verdict.permits());
        assert_eq!(permitted, !is_locked && spent + steps <= 700, "round {round}");
        spent += if permitted { steps } else { 0 };
        if round % 10 == 9 {
            fixture = fixture.crash(&policy);
        }
    }
    assert_eq!(left(&fixture), 700 - spent);
}

#[test]
fn denials_can_be_counted() {
    let tries = r#"when temporal { count_within(1h, Box::Action::"fs:write"::denied{}) >= 2 }"#;
    let fixture =
        Fixture::new(&permit_all_but(&[locked(), rule("forbid", "lockout", "fs:read", tries)]));
    for is_open in [true, true, false] {
        assert!(fixture.permits(write("/a")));
        assert_eq!(fixture.permits(read("/a")), is_open);
        assert!(!fixture.permits(write("/locked")));
    }
}

#[test]
fn a_reload_keeps_a_clauses_past_even_if_the_clause_was_away_meanwhile() {
    let fixture = Fixture::new(&permit_all_but(&[budget(5)]));
    assert!(fixture.permits(write("/locked")) && fixture.permits(write("/a")));
    let edited = permit_all_but(&["// a comment\n".into(), locked(), budget(5)]);
    fixture.reload(&edited);
    assert!(!fixture.permits(write("/locked")) && fixture.permits(write("/a")));
    let fixture = fixture.crash(&edited);
    assert_eq!(left(&fixture), 2);

    fixture.reload(&permit_all_but(&[]));
    fixture.reload(&edited);
    assert!(!fixture.permits(write("/a")));
    assert_eq!(left(&fixture.crash(&edited)), 0);
}
