//! Bad input ends its own connection, and nothing grows or waits without a bound.

use std::time::Duration;

use super::fixture::*;
use crate::limits::{HEAD_BYTES, HEADERS, HELD_BYTES, UNMEASURED_BYTES};

const GET: &str = "GET http://api.test/";
const CHUNKED: &str = "Transfer-Encoding: chunked";
const BRIEF: Duration = Duration::from_millis(100);

#[test]
fn a_malformed_or_oversized_request_harms_no_other_connection() {
    let fixture = Fixture::new();
    let mut bystander = fixture.https();
    let with = |headers: &str| format!("{GET} HTTP/1.1\r\n{headers}\r\n");
    let cases = [
        "\0\u{1}\u{2}\r\n\r\n".into(),
        "GET /relative HTTP/1.1\r\n\r\n".into(),
        "GET http://api.test/a/..%2fb HTTP/1.1\r\n\r\n".into(),
        "CONNECT api.test HTTP/1.1\r\n\r\n".into(),
        "connect http://api.test/ HTTP/1.1\r\n\r\n".into(),
        with("no colon\r\n"),
        with("Content-Length: 1\r\nContent-Length: 2\r\n"),
        with("Transfer-Encoding: gzip, chunked\r\n"),
        with(&format!("{CHUNKED}\r\n")) + "zz\r\n",
        with(&format!("x: {}\r\n", "a".repeat(HEAD_BYTES))),
        with(&"x: y\r\n".repeat(HEADERS + 1)),
    ];
    for (served, case) in cases.iter().enumerate() {
        // Closing with input unread can reset the connection before the answer is read.
        let status = fixture.proxy().send(case).head().map(|reply| reply.status());
        assert!(matches!(status, Some(400 | 431) | None), "{case:.80}: {status:?}");
        assert_eq!(fixture.seen().heads.len(), served, "{case:.80}");
        assert_eq!(bystander.request("GET /", &[HOST]).body, "ok");
    }
    let large = format!("x: {}", "a".repeat(HEAD_BYTES - 1024));
    assert_eq!(fixture.proxy().request(GET, &[&large]).body, "ok");
}

#[test]
fn a_tunnel_that_carries_neither_tls_nor_http_is_closed() {
    let fixture =
        Fixture::limited(OK, Limits { silence: Duration::from_secs(1), ..Limits::default() });
    for greeting in ["SSH-2.0-client\r\n", "\0\0\0\u{8}", ""] {
        assert!(fixture.tunnel("api.test:22").send(greeting).head().is_none());
        assert_eq!(
            fixture.seen().notices.pop().unwrap(),
            "denied connect api.test:22 unresolved !tunnel"
        );
    }
    assert!(
        fixture
            .tunnel("api.test:443")
            .send(b"\x16\x03\x01\x00\x04\xff\x00\x00\x00")
            .head()
            .is_none()
    );
    assert!(fixture.seen().heads.is_empty());
}

#[test]
fn a_mangled_request_reaches_the_server_only_as_it_was_decided() {
    let fixture = Fixture::new();
    let sound = b"POST http://api.test/a/%62/.d/c HTTP/1.1\r\nContent-Length: 2\r\nA: b\r\n\r\nhi";
    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..300 {
        let mut bytes = sound.to_vec();
        for _ in 0..random.u8(1..3) {
            // The host stays whole, so that no other name is looked up.
            let at = random.choice((0..4).chain(21..bytes.len() - 6).collect::<Vec<_>>()).unwrap();
            bytes[at] = *random.choice(b" \r\n\0%./:;?#\\a1\xff").unwrap();
        }
        fixture.proxy().send(bytes).send("\r\n".repeat(20)).head();
    }
    let seen = fixture.seen();
    assert!(seen.heads.len() > 30);
    for request in &seen.heads {
        let (method, rest) = request.head.split_once(' ').unwrap();
        let path = rest.split([' ', '?']).next().unwrap();
        let length = request.header("content-length").unwrap_or("0");
        let decided = format!("plain {method} api.test:80{path} {length}");
        assert!(seen.asks.contains(&decided), "{decided}");
    }
}

#[test]
fn a_second_length_smuggles_no_request() {
    let fixture = Fixture::new();
    let mut client = fixture.proxy();
    client.send_head("POST http://api.test/", &["Content-Length: 1", CHUNKED]);
    client.send_chunk("GET /hidden HTTP/1.1\r\n\r\n").send_chunk("");
    assert_eq!(client.message().unwrap().body, "ok");
    let request = fixture.received();
    assert_eq!((request.header("content-length"), request.body.len()), (None, 24));
    assert_eq!(fixture.seen().asks[2], "plain POST api.test:80/ 24");
}

#[test]
fn a_body_too_large_to_measure_is_decided_as_huge_and_recorded_as_sent() {
    let fixture = Fixture::limited(OK, Limits { body_pause: READ_TIMEOUT, ..Limits::default() });
    for (length, decided) in [(HELD_BYTES, HELD_BYTES as u64), (HELD_BYTES + 1, UNMEASURED_BYTES)] {
        let mut client = fixture.proxy();
        client.send_head("PUT http://api.test/", &[CHUNKED]);
        client.send_chunk(&"a".repeat(length)).send_chunk("").message().unwrap();
        assert_eq!(fixture.received().body.len(), length);
        assert_eq!(fixture.seen().asks.pop().unwrap(), format!("plain PUT api.test:80/ {decided}"));
        assert_eq!(fixture.outcome().body_bytes, Some(length as u64));
    }
}

#[test]
fn a_body_that_stalls_is_decided_as_huge() {
    let fixture = Fixture::limited(OK, Limits { body_pause: BRIEF, ..Limits::default() });
    fixture.seen().denied = Some("1099511627776");
    let mut client = fixture.proxy();
    client.send_head("PUT http://api.test/", &[CHUNKED]).send_chunk("a");
    assert!(client.message().unwrap().refusal().is_some());
    assert!(fixture.seen().heads.is_empty());
}

#[test]
fn a_surplus_connection_is_told_the_limit_and_the_others_go_on() {
    let fixture = Fixture::limited(OK, Limits { connections: 2, ..Limits::default() });
    let mut tunnel = fixture.https();
    let _second = fixture.proxy();
    let reply = fixture.proxy().message().unwrap();
    assert_eq!(reply.status(), 503);
    assert!(reply.body.contains("limit of 2 connections"));
    assert_eq!(tunnel.request("GET /", &[HOST]).body, "ok");
}

#[test]
fn a_silent_client_is_closed() {
    let fixture = Fixture::limited(OK, Limits { idle: BRIEF, ..Limits::default() });
    assert!(fixture.proxy().head().is_none());
    assert!(fixture.proxy().send(GET).head().is_none_or(|reply| reply.status() == 408));
    let fixture = Fixture::limited(OK, Limits { handshake: BRIEF, ..Limits::default() });
    assert!(fixture.tunnel("api.test:443").send("\x16").head().is_none());
}

#[test]
fn a_malformed_or_oversized_reply_is_a_bad_gateway() {
    let oversized = OK.replacen("\r\n", &format!("\r\nx: {}\r\n", "a".repeat(HEAD_BYTES)), 1);
    for reply in ["nonsense\r\n\r\n".into(), oversized] {
        let reply = Fixture::replying(reply).https().request("GET /", &[HOST]);
        assert_eq!(reply.status(), 502);
        assert!(reply.body.starts_with("no reply from api.test:443: "), "{}", reply.body);
    }
}

#[test]
fn a_body_that_stops_short_of_its_length_is_given_up() {
    let fixture = Fixture::limited(OK, Limits { idle: 5 * BRIEF, ..Limits::default() });
    let reply = fixture
        .proxy()
        .send("PUT http://api.test/ HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf")
        .message()
        .unwrap();
    assert!(reply.status() == 502 && reply.body.ends_with("has stalled"), "{reply:?}");
}
