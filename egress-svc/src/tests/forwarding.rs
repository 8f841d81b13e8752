//! What crosses the gateway, in which form, and when.

use std::sync::{Arc, Barrier};

use super::fixture::*;

#[test]
fn the_server_gets_the_request_that_was_decided() {
    let fixture = Fixture::new();
    let headers = [
        "Host: other.test",
        "Proxy-Authorization: Basic abc",
        "Connection: host, x-private",
        "X-Private: 1",
        "X-Kept: 1",
    ];
    assert_eq!(fixture.proxy().request("get http://API.test/%62?c=%2e", &headers).body, "ok");
    let request = fixture.received();
    assert!(request.head.starts_with("GET /b?c=%2e HTTP/1.1\r\n"), "{}", request.head);
    let mut lines: Vec<_> = request.head.trim().lines().skip(1).collect();
    lines.sort_unstable();
    assert_eq!(lines, ["Host: api.test", "X-Kept: 1"]);
    assert_eq!(fixture.seen().asks[2], "plain GET api.test:80/b 0");
}

#[test]
fn a_path_with_a_dot_segment_is_never_sent() {
    let fixture = Fixture::new();
    for (path, resolved) in [("/a/../b?c=/..", "/b?c=/.."), ("/%2e//other.test", "//other.test")] {
        let reply = fixture.https().request(&format!("GET {path}"), &[HOST]);
        let location = format!("https://api.test{resolved}");
        assert_eq!((reply.status(), reply.header("location")), (303, Some(&*location)));
        let reply = fixture.https().request(&format!("DELETE {path}"), &[HOST]);
        assert!(reply.refusal().unwrap().ends_with("!path"), "{}", reply.body);
    }
    assert!(fixture.seen().heads.is_empty());
}

#[test]
fn a_tunnel_may_carry_plain_http() {
    let fixture = Fixture::new();
    assert_eq!(fixture.tunnel("api.test:80").request("GET /a", &[HOST]).body, "ok");
    assert_eq!(fixture.seen().asks[2], "tunnel GET api.test:80/a 0");
}

#[test]
fn a_server_cannot_pass_for_the_gateway() {
    let fixture = Fixture::replying(
        "HTTP/1.1 403 Forbidden\r\nx-strands-box-egress: refused\r\ncontent-length: 0\r\n\r\n",
    );
    let reply = fixture.https().request("GET /", &[HOST]);
    assert_eq!((reply.status(), reply.refusal()), (403, None));
}

#[test]
fn an_event_arrives_before_the_next_is_written() {
    for path in ["GET /public", "GET /v1"] {
        let step = Arc::new(Barrier::new(2));
        let read = Arc::clone(&step);
        let events = move |head, wire: &mut Wire| {
            wire.send(STREAM).send_chunk("data: one\n\n");
            read.wait();
            wire.send_chunk("data: two\n\n").send_chunk("");
            Some(head)
        };
        let fixture = Fixture::start(events, Limits::default(), |_| {});
        let mut client = fixture.https();
        let head = client.send_head(path, &[HOST, AUTHORIZED]).head().unwrap();
        assert_eq!(client.chunk().unwrap(), "data: one\n\n");
        step.wait();
        assert_eq!(client.with_body(head).unwrap().body, "data: two\n\n");
    }
}

#[test]
fn an_upload_of_known_length_streams() {
    let step = Arc::new(Barrier::new(2));
    let begun = Arc::clone(&step);
    let halves = move |head, wire: &mut Wire| {
        let first = wire.text(3)?;
        begun.wait();
        let body = first + &wire.text(3)?;
        wire.send(OK);
        Some(Message { body, ..head })
    };
    let fixture = Fixture::start(halves, Limits::default(), |_| {});
    let mut client = fixture.https();
    client.send_head("PUT /", &[HOST, "Content-Length: 6"]).send("abc");
    step.wait();
    assert_eq!(client.send("def").message().unwrap().body, "ok");
    assert_eq!(fixture.received().body, "abcdef");
}

#[test]
fn a_client_is_told_to_continue_only_after_the_permit() {
    let fixture = Fixture::new();
    fixture.seen().denied = Some("/closed");
    let headers = [HOST, "Content-Length: 2", "Expect: 100-continue"];
    let mut client = fixture.https();
    assert_eq!(client.request("PUT /open", &headers).status(), 100);
    assert_eq!(client.send("hi").message().unwrap().body, "ok");
    assert_eq!(fixture.received().body, "hi");
    assert_eq!(fixture.https().request("PUT /closed", &headers).status(), 403);
}

#[test]
fn a_reply_that_is_cut_short_does_not_look_whole() {
    let dying = |_, wire: &mut Wire| {
        wire.send(STREAM).send_chunk("half\n");
        None
    };
    let fixture = Fixture::start(dying, Limits::default(), |_| {});
    for line in ["GET /public", "GET /v1"] {
        assert!(fixture.https().send_head(line, &[HOST, AUTHORIZED]).message().is_none());
    }
}

#[test]
fn trailers_cross_in_both_directions() {
    let echo = |head, wire: &mut Wire| {
        wire.chunk()?;
        let last = wire.head()?.head;
        wire.send(STREAM.replacen("\r\n", "\r\ntrailer: x-sum\r\n", 1))
            .send_chunk("ok")
            .send(last.replace("sent", SECRET));
        Some(head)
    };
    let fixture = Fixture::start(echo, Limits::default(), |_| {});
    let mut client = fixture.https();
    client.send_head(
        "PUT /v1",
        &[HOST, AUTHORIZED, "TE: trailers", "Trailer: x-sum", "Transfer-Encoding: chunked"],
    );
    client.send_chunk("hi").send("0\r\nx-sum: sent\r\n\r\n").head().unwrap();
    assert_eq!(client.chunk().unwrap(), "ok");
    assert_eq!(client.head().unwrap().head, "0\r\nx-sum: [REDACTED]\r\n\r\n");
}

#[test]
fn a_stream_in_both_directions_is_not_cut_by_its_record() {
    for ignores_body_bytes in [true, false] {
        let echo = |head, wire: &mut Wire| {
            wire.send(STREAM);
            while let Some(chunk) = Some(wire.chunk()?).filter(|chunk| !chunk.is_empty()) {
                wire.send_chunk(&chunk);
            }
            wire.send_chunk("");
            Some(head)
        };
        let limits =
            Limits { body_pause: std::time::Duration::from_millis(50), ..Limits::default() };
        let fixture = Fixture::start(echo, limits, |_| {});
        fixture.seen().ignores_body_bytes = ignores_body_bytes;
        let mut client = fixture.https();
        client.send_head("POST /", &[HOST, "Transfer-Encoding: chunked"]).head().unwrap();
        for text in ["one", "two", ""] {
            assert_eq!(client.send_chunk(text).chunk().unwrap(), text);
        }
        assert_eq!(fixture.outcome().body_bytes, Some(6).filter(|_| !ignores_body_bytes));
    }
}

#[test]
fn a_server_that_refuses_an_upload_at_its_head_is_not_sent_the_body() {
    let refusing = |head: Message, wire: &mut Wire| {
        wire.send("HTTP/1.1 401 No\r\ncontent-length: 0\r\n\r\n");
        Some(head)
    };
    let fixture = Fixture::start(refusing, Limits::default(), |_| {});
    fixture.seen().ignores_body_bytes = true;
    let reply =
        fixture.https().request("PUT /", &[HOST, "Content-Length: 9", "Expect: 100-continue"]);
    assert_eq!((reply.status(), fixture.received().header("expect")), (401, Some("100-continue")));
}

#[test]
fn an_old_client_needs_no_host_and_an_empty_post_gets_a_length() {
    let fixture = Fixture::new();
    assert_eq!(fixture.https().send("GET / HTTP/1.0\r\n\r\n").message().unwrap().body, "ok");
    assert_eq!(fixture.received().header("host"), Some("api.test"));
    fixture
        .https()
        .send_head("POST /", &[HOST, "Transfer-Encoding: chunked"])
        .send_chunk("")
        .message()
        .unwrap();
    assert_eq!(fixture.received().header("content-length"), Some("0"));
}
