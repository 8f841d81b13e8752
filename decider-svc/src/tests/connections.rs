//! Open connections are judged again, and what forbids one waits for it to close.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use bulkhead_bus::proto::{Ask, Cause, Decide, Role, request};

use super::fixture::*;

const OFFLINE: &str = r#"unless { context.input.host == "model.test" }
    when temporal { formerly within 1h Box::Action::"fs:read"::allowed{ input.labels.sensitive: true } }"#;

/// Gives each order's connections, and takes how it went.
fn gateway(fixture: &Fixture) -> (Receiver<Vec<u64>>, Sender<Result<(), String>>) {
    let (ordered, orders) = mpsc::channel();
    let (answer, answers) = mpsc::channel();
    let decider = Arc::clone(&fixture.decider);
    std::thread::spawn(move || {
        decider.connections().serve(|closing| {
            let mut numbers: Vec<_> = closing.iter().map(|closing| closing.connection).collect();
            numbers.sort();
            ordered.send(numbers).unwrap();
            answers.recv().unwrap()
        });
    });
    (orders, answer)
}

fn open(fixture: &Fixture, number: u64, host: &str) -> bool {
    let asks = [connect(host, None), connect(host, Some("192.0.2.1")), post(host, "/", 1)];
    asks.into_iter().all(|ask| fixture.permits(Ask { connection: Some(number), ..ask }))
}

#[test]
fn every_read_waits_for_the_closing_while_other_requests_go_on() {
    for action in ["net:connect", "http:request"] {
        let fixture = Fixture::new(&permit_all_but(&[rule("forbid", "offline", action, OFFLINE)]));
        let (orders, answer) = gateway(&fixture);
        assert!(
            open(&fixture, 1, "a.test")
                && open(&fixture, 2, "model.test")
                && open(&fixture, 3, "a.test")
                && open(&fixture, 4, "b.test")
        );
        fixture.decider.connections().release(3);

        let reads = [(); 2].map(|()| {
            fixture.send(
                Role::Files,
                request::Body::Decide(Decide { asks: vec![read("~/customers/a")] }),
            )
        });
        assert_eq!(orders.recv().unwrap(), [1, 4]);
        assert!(fixture.permits(read("~/plain")));
        // Both reads are on disk by now, so only the gateway holds them.
        let (synced, is_synced) = mpsc::channel();
        fixture.decider.history().when_durable(move |result| synced.send(result).unwrap());
        is_synced.recv().unwrap().unwrap();
        assert!(reads.iter().all(|read| read.try_recv().is_err()));
        answer.send(Ok(())).unwrap();
        assert!(reads.iter().all(|read| verdicts(read)[0].permits()));
        assert!(orders.try_recv().is_err());
        assert_eq!(
            fixture.logged().iter().filter(|decision| decision.rule == "offline").count(),
            2
        );
    }
}

#[test]
fn a_read_is_denied_if_the_connection_cannot_be_closed() {
    let fixture =
        Fixture::new(&permit_all_but(&[rule("forbid", "offline", "net:connect", OFFLINE)]));
    let (_orders, answer) = gateway(&fixture);
    assert!(open(&fixture, 1, "a.test"));
    answer.send(Err("it is still open".into())).unwrap();
    for _ in 0..2 {
        assert_eq!(fixture.ask(read("~/customers/a")).cause(), Cause::InternalFault);
    }
}

#[test]
fn a_spent_budget_closes_nothing_but_traffic_to_another_host_can() {
    let spent =
        r#"when temporal { count_within(1h, Box::Action::"http:request"::allowed{}) >= 3 }"#;
    let after_crm = r#"when { context.input.host == "b.test" }
        when temporal { formerly within 1h Box::Action::"http:request"::allowed{ input.host: "crm.test" } }"#;
    let policy = permit_all_but(&[
        rule("forbid", "budget", "http:request", spent),
        rule("forbid", "crm", "http:request", after_crm),
    ]);
    let fixture = Fixture::new(&policy);
    let (orders, answer) = gateway(&fixture);
    answer.send(Ok(())).unwrap();
    assert!(
        open(&fixture, 1, "a.test")
            && open(&fixture, 2, "b.test")
            && open(&fixture, 3, "crm.test")
            && !open(&fixture, 4, "a.test")
    );
    fixture.reload(&policy);
    assert_eq!(orders.try_iter().collect::<Vec<_>>(), [[2]]);
}

#[test]
fn a_reload_closes_what_it_no_longer_permits() {
    let fixture = Fixture::new(ALLOW_ALL);
    let (orders, answer) = gateway(&fixture);
    answer.send(Ok(())).unwrap();
    assert!(open(&fixture, 1, "a.test") && open(&fixture, 2, "b.test"));
    fixture.reload(r#"permit (principal, action, resource) when { context.input has host && context.input.host == "b.test" };"#);
    assert_eq!(orders.try_recv().unwrap(), [1]);
}

#[test]
fn a_clause_on_traffic_neither_excuses_a_connection_nor_hides_a_read() {
    let read_one = r#"Box::Action::"fs:read"::allowed{ input.labels.sensitive: true }"#;
    let approval = r#"Box::Action::"http:request"::request{ input.path: "/approve" }"#;
    let temporal = |keyword: &str, formula: String| format!("{keyword} temporal {{ {formula} }}");
    let permit_else = r#"permit (principal, action in [Box::Action::"fs:read", Box::Action::"net:connect"], resource);"#;
    for policy in [
        [
            permit_else.into(),
            rule(
                "permit",
                "clean",
                "http:request",
                &temporal("unless", format!("formerly within 1h {read_one}")),
            ),
            rule(
                "permit",
                "approved",
                "http:request",
                &temporal("when", format!("formerly within 1h {approval}")),
            ),
        ]
        .concat(),
        permit_all_but(&[rule(
            "forbid",
            "a",
            "http:request",
            &temporal("when", format!("!{approval} since within 1h {read_one}")),
        )]),
        permit_all_but(&[rule(
            "forbid",
            "a",
            "http:request",
            &temporal("when", format!("previous within 1h {read_one}")),
        )]),
    ] {
        let fixture = Fixture::new(&policy);
        let (orders, answer) = gateway(&fixture);
        answer.send(Ok(())).unwrap();
        assert!(open(&fixture, 1, "a.test") && fixture.permits(read("~/plain")));
        assert!(orders.try_recv().is_err(), "{policy}");
        assert!(fixture.permits(read("~/customers/a")));
        assert_eq!(orders.try_recv(), Ok(vec![1]), "{policy}");
    }
}
