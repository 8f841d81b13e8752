//! Model calls that are under way hold their upper bound of a token budget.

use bulkhead_bus::proto::{Ask, Outcome, Patience, Role, TokenEstimate};

use super::fixture::*;

const RECIPE: &str = include_str!("../../../examples/recipes/token-budget.dw");
const CAP: u64 = 2_000_000;

fn call(most: u64) -> Ask {
    let estimate = TokenEstimate {
        input_tokens: 700_000,
        max_input_tokens: most,
        max_output_tokens: 0,
        ..Default::default()
    };
    Ask {
        estimates: true,
        estimate: Some(estimate),
        patience: Patience::Waits.into(),
        ..post("api.anthropic.com", "/v1/messages", 10)
    }
}

fn end(fixture: &Fixture, id: String, tokens: u64) {
    let outcome = Outcome { id, input_tokens: Some(tokens), output_tokens: Some(0), ..status(200) };
    assert!(fixture.report(Role::Egress, outcome));
}

#[test]
fn calls_in_any_order_pass_the_cap_by_one_call_at_most_and_none_is_refused_under_it() {
    for seed in 0..10 {
        let fixture = Fixture::new(&format!("{RECIPE}{ALLOW_ALL}"));
        let mut random = fastrand::Rng::with_seed(seed);
        let mut under_way = Vec::new();
        let mut spent = 0;
        let mut waits = 0;
        loop {
            let most = random.u64(1..600_000);
            let verdict = fixture.ask(call(most));
            if verdict.permits() {
                let promised: u64 = under_way.iter().map(|(_, most)| most).sum();
                assert!(spent + promised < CAP, "seed {seed}");
                under_way.push((verdict.id, most));
            } else if verdict.hold.is_some() {
                waits += 1;
                let (id, most) = under_way.swap_remove(random.usize(..under_way.len()));
                let tokens = random.u64(..=most);
                end(&fixture, id, tokens);
                spent += tokens;
            } else {
                assert!(verdict.denial.contains("daily_tokens") && spent >= CAP, "seed {seed}");
                break;
            }
        }
        assert!(waits > 0, "seed {seed}");
    }
}

#[test]
fn only_a_counted_call_is_asked_for_its_estimate_and_one_that_cannot_wait_is_told_why() {
    let fixture = Fixture::new(&format!("{RECIPE}{ALLOW_ALL}"));
    assert!(fixture.ask(Ask { estimate: None, ..call(0) }).wants_estimate);
    assert!(fixture.permits(Ask { estimates: true, ..post("other.test", "/", 10) }));
    assert!(fixture.permits(call(CAP)));
    let verdict = fixture.ask(Ask { patience: Patience::None.into(), ..call(1) });
    assert!(verdict.denial.contains("[enforcement:token-budget]"), "{verdict:?}");
}

#[test]
fn a_call_with_no_count_spends_its_estimate_unless_its_server_refused_it() {
    let policy = format!("{RECIPE}{ALLOW_ALL}");
    let fixture = Fixture::new(&policy);
    assert!((0..5).all(|_| fixture.perform(call(1), status(429)).permits()));
    assert!(fixture.perform(call(1), status(200)).permits() && fixture.permits(call(1)));
    let fixture = fixture.crash(&policy);
    // A gateway that gives no estimate is judged by the size of the body.
    assert!(fixture.perform(post("api.anthropic.com", "/", 4 * 600_000), status(200)).permits());
    assert!(fixture.ask(call(1)).denial.contains("daily_tokens"));
}

#[test]
fn a_call_that_a_crash_cuts_off_spends_its_output_limit() {
    let policy = format!("{RECIPE}{ALLOW_ALL}");
    let fixture = Fixture::new(&policy);
    let estimate = TokenEstimate {
        input_tokens: 1,
        max_input_tokens: 1,
        max_output_tokens: CAP,
        ..Default::default()
    };
    assert!(fixture.permits(Ask { estimate: Some(estimate), ..call(0) }));
    assert!(fixture.crash(&policy).ask(call(1)).denial.contains("daily_tokens"));
}
