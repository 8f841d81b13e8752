//! What the decider is asked and told, and that a denial leaves the server untouched.

use std::sync::{Arc, Barrier};

use bulkhead_checkpoint::proto::Ending;

use super::fixture::*;
use crate::connections::Connections;
use crate::decider::{Bus, Decider};
use crate::refusal::Refusal;
use crate::target::Server;
use crate::upstream::admit;

#[test]
fn a_tunnelled_request_takes_three_decisions_and_reports_its_status() {
    let fixture = Fixture::new();
    let mut client = fixture.secured(fixture.tunnel("API.test.:443"), "api.test");
    client.send_head("POST /a?q=1", &[HOST, "Content-Length: 5"]).send("hello");
    assert_eq!(client.message().unwrap().body, "ok");
    assert_eq!(fixture.received().body, "hello");
    let asks = [
        "connect api.test:443 unresolved",
        "connect api.test:443 127.0.0.1",
        "tunnel POST api.test:443/a 5",
    ];
    assert_eq!(fixture.seen().asks, asks);
    let outcome = fixture.outcome();
    assert_eq!(outcome.ending(), Ending::Completed);
    assert_eq!((outcome.status, outcome.body_bytes), (Some(200), Some(5)));
}

#[test]
fn either_connect_denial_opens_no_socket() {
    for (denied, asked) in [("unresolved", 1), ("127.0.0.1", 2)] {
        for line in ["CONNECT api.test:80", "GET http://api.test/"] {
            let fixture = Fixture::new();
            fixture.seen().denied = Some(denied);
            let sentence = format!("denied connect api.test:80 {denied}");
            assert_eq!(fixture.proxy().request(line, &[HOST]).refusal(), Some(&*sentence));
            assert_eq!(fixture.seen().asks.len(), asked);

            // The server accepts in order, so an earlier socket would have been counted by now.
            fixture.seen().denied = None;
            assert_eq!(fixture.proxy().request("GET http://api.test/", &[]).body, "ok");
            assert_eq!(fixture.seen().connections, 1);
        }
    }
}

#[test]
fn a_denied_request_is_not_sent_and_its_command_is_told() {
    let fixture = Fixture::new();
    fixture.seen().denied = Some("DELETE");
    let mut client = fixture.https();
    let sentence = "denied tunnel DELETE api.test:443/a 0";
    let refused = client.request("delete /a", &[HOST]);
    assert_eq!(refused.refusal(), Some(&*format!("http:request gate: {sentence}")));
    assert_eq!(client.request("GET /a", &[HOST]).body, "ok");
    assert_eq!(fixture.seen().heads.len(), 1);
    assert_eq!(fixture.seen().notices, [sentence]);
}

#[test]
fn a_kept_connection_does_not_outlast_its_permit() {
    let fixture = Fixture::new();
    let mut client = fixture.https();
    for _ in 0..2 {
        assert_eq!(client.request("GET /", &[HOST]).body, "ok");
    }
    assert_eq!(fixture.seen().connections, 1);
    fixture.seen().denied = Some("connect");
    assert!(client.request("GET /", &[HOST]).refusal().is_some());
    assert_eq!(fixture.seen().heads.len(), 2);
}

#[test]
fn a_tunnel_carries_no_other_hosts_name() {
    let fixture = Fixture::new();
    let cases: [(_, &[_]); 5] = [
        ("GET /", &["Host: other.test"]),
        ("GET /", &["Host: api.test:444"]),
        ("GET /", &[HOST, "Host: other.test"]),
        ("GET /", &[]),
        ("GET https://other.test/", &[HOST]),
    ];
    for (line, headers) in cases {
        let reply = fixture.https().request(line, headers);
        assert_eq!(reply.refusal(), Some("request authority rejected"), "{line} {headers:?}");
    }
    let mut misnamed = fixture.secured(fixture.tunnel("api.test:443"), "other.test");
    assert!(misnamed.send_head("GET /", &[HOST]).message().is_none());
    let seen = fixture.seen();
    assert_eq!(seen.asks.iter().filter(|ask| ask.ends_with("!authority")).count(), 6);
    assert!(seen.heads.is_empty());
}

#[test]
fn a_client_that_hangs_up_still_leaves_an_outcome() {
    let step = Arc::new(Barrier::new(2));
    let arrived = Arc::clone(&step);
    let silent = move |_, wire: &mut Wire| {
        arrived.wait();
        wire.head()
    };
    let fixture = Fixture::start(silent, Limits::default(), |_| {});
    let mut client = fixture.proxy();
    client.send_head("GET http://api.test/", &[]);
    step.wait();
    drop(client);
    let outcome = fixture.outcome();
    assert_eq!((outcome.ending(), outcome.status), (Ending::Indeterminate, None));
}

#[test]
fn a_reply_is_withheld_if_it_cannot_be_recorded() {
    let fixture = Fixture::new();
    fixture.seen().refuses_outcomes = true;
    let reply = fixture.https().request("GET /", &[HOST]);
    assert_eq!(reply.status(), 502);
    assert!(reply.body.starts_with("the reply is withheld") && reply.body.ends_with("is full"));
}

#[test]
fn a_server_that_fails_verification_gets_no_request() {
    let untrusted = Fixture::start(|_, _| None, Limits::default(), |it| it.extra_roots_pem.clear());
    for (fixture, name) in [(untrusted, "api.test"), (Fixture::new(), "other.test")] {
        let mut client = fixture.secured(fixture.tunnel(&format!("{name}:443")), name);
        let reply = client.request("GET /", &[&format!("Host: {name}")]);
        assert_eq!((reply.status(), reply.refusal()), (502, None));
        assert!(reply.body.contains("invalid peer certificate"), "{}", reply.body);
        assert_eq!(fixture.outcome().ending(), Ending::Failed);
        assert!(fixture.seen().heads.is_empty());
    }
}

#[tokio::test]
async fn without_a_decider_no_address_is_admitted() {
    let folder = tempfile::tempdir().unwrap();
    let connections =
        Connections::start(&format!("{}/egress", folder.path().display()), 1).unwrap();
    let absent = connections.bus.clone();
    let client = connections.register("agent".into());
    let decider = Decider {
        bus: Bus::new(absent).into(),
        guard: client.guard().unwrap(),
        traceparent: String::new(),
        notices: None,
        needs_no_permit: false,
    };
    let server = Server { host: "api.test".into(), port: 443 };
    let admitted = admit(&decider, &server, Some([127, 0, 0, 1].into()), true).await;
    assert!(matches!(admitted, Err(Refusal::Connect(text)) if text.contains("not be evaluated")));
}
