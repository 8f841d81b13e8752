//! A WebSocket is one request, whose body is all that the client sends.

use super::fixture::*;
use crate::limits::UNMEASURED_BYTES;

const UPGRADE: [&str; 5] = [
    HOST,
    AUTHORIZED,
    "Connection: Upgrade",
    "Upgrade: websocket",
    "Sec-WebSocket-Extensions: permessage-deflate",
];
const SWITCH: &str =
    "HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n";

/// Its server sends `greeting`, reads four bytes and hangs up.
fn fixture(switch: String, greeting: Vec<u8>) -> Fixture {
    let converse = move |head, wire: &mut Wire| {
        let body = wire.send(&switch).send(&greeting).text(4)?;
        wire.send("\x02\0");
        Some(Message { body, ..head })
    };
    Fixture::start(converse, Limits::default(), |_| {})
}

#[test]
fn it_is_decided_as_huge_and_recorded_as_sent() {
    let fixture = fixture(SWITCH.into(), Vec::new());
    let mut client = fixture.https();
    let reply = client.request("GET /public", &UPGRADE);
    assert_eq!((reply.status(), reply.header("upgrade")), (101, Some("websocket")));
    assert_eq!(client.send("ping").text(2).unwrap(), "\x02\0");
    assert!(fixture.received().head.contains("permessage-deflate"));
    assert_eq!(
        fixture.seen().asks[2],
        format!("tunnel GET api.test:443/public {UNMEASURED_BYTES}")
    );
    drop(client);
    assert_eq!(fixture.outcome().body_bytes, Some(4));

    fixture.seen().denied = Some("1099511627776");
    assert!(fixture.https().request("GET /public", &UPGRADE).refusal().is_some());
    assert_eq!(fixture.seen().heads.len(), 1);
}

#[test]
fn a_secret_is_found_across_fragments() {
    let (start, end) = SECRET.split_at(7);
    let greeting = [b"\x01\x07", start.as_bytes(), b"\x80\x0b", end.as_bytes()].concat();
    let fixture = fixture(SWITCH.into(), greeting);
    let mut client = fixture.https();
    assert_eq!(client.request("GET /v1", &UPGRADE).status(), 101);
    assert_eq!(client.bytes(14).unwrap(), b"\x01\0\x80\x0a[REDACTED]");
    assert!(!fixture.seen().heads[0].head.contains("permessage-deflate"));
}

#[test]
fn frames_that_could_hide_a_secret_are_not_passed_on() {
    let deflating =
        SWITCH.replacen("\r\n", "\r\nsec-websocket-extensions: permessage-deflate\r\n", 1);
    let reply = fixture(deflating, Vec::new()).https().request("GET /v1", &UPGRADE);
    assert_eq!(reply.refusal(), Some("response blocked by egress control"));
    let fixture = fixture(SWITCH.into(), b"\xc1\x01a".into());
    let mut client = fixture.https();
    client.request("GET /v1", &UPGRADE);
    assert_eq!(client.bytes(1), None);
}

#[test]
fn no_other_switch_of_protocol_opens_a_raw_stream() {
    for (switch, headers) in
        [(SWITCH.into(), &UPGRADE[..2]), (SWITCH.replace("websocket", "h2c"), &UPGRADE[..])]
    {
        assert_eq!(
            fixture(switch, Vec::new()).https().request("GET /public", headers).status(),
            502
        );
    }
}

#[test]
fn a_model_whose_tokens_are_counted_is_sent_back_to_plain_requests() {
    let fixture = fixture(SWITCH.into(), Vec::new());
    fixture.seen().awaits_usage = true;
    assert_eq!(fixture.https().request("GET /v1/responses", &UPGRADE).status(), 426);
    assert!(fixture.seen().heads.is_empty());
    assert_eq!(fixture.https().request("GET /v1/chat", &UPGRADE).status(), 101);
}

#[test]
fn each_reply_of_a_model_is_counted_for_the_log_however_it_is_divided() {
    let message = r#"{"type":"response.completed","response":{"usage":{"input_tokens":7,"output_tokens":9}}}"#;
    let frame = |first: u8, text: &str| [&[first, text.len() as u8], text.as_bytes()].concat();
    let mut random = fastrand::Rng::with_seed(18);
    let mut frames = Vec::new();
    for _ in 0..20 {
        let (start, end) = message.split_at(random.usize(..=message.len()));
        let parts = [(0x81, r#"{"delta":"Hi"}"#), (0x01, start), (0x89, "ping"), (0x80, end)];
        frames.extend(parts.into_iter().flat_map(|(first, text)| frame(first, text)));
    }
    // This frame is compressed, so the counting ends and the relay goes on.
    frames.extend(frame(0xc1, "a"));
    let sent = frames.clone();
    let converse = move |head, wire: &mut Wire| {
        wire.send(SWITCH);
        sent.chunks(7).for_each(|chunk| _ = wire.send(chunk));
        Some(head)
    };
    let fixture = Fixture::start(converse, Limits::default(), |_| {});
    let mut client = fixture.https();
    assert_eq!(client.request("GET /api/responses", &UPGRADE).status(), 101);
    assert_eq!(client.bytes(frames.len()).unwrap(), frames);
    assert!(!fixture.received().head.contains("permessage-deflate"));
    for _ in 0..20 {
        let outcome = fixture.outcome();
        assert_eq!((outcome.input_tokens, outcome.output_tokens), (Some(7), Some(9)));
    }
    drop(client);
    assert!(!fixture.outcome().only_usage);
}
