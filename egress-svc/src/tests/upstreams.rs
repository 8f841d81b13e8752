//! Which socket a request goes out on: pooled ones, and the operator's proxy.

use bulkhead_checkpoint::proto::egress_setup::Proxy;

use super::fixture::*;

/// It returns once the gateway has let go of the client, and so of its server.
fn last_request(fixture: &Fixture, line: &str) -> Message {
    let mut client = fixture.https();
    let reply = client.request(line, &[HOST, "Connection: close"]);
    assert!(client.head().is_none());
    // The gateway has one thread, which by this answer has finished with the client before.
    fixture.proxy().request("GET /relative", &[]);
    reply
}

#[test]
fn a_later_client_reuses_a_socket_under_decisions_of_its_own() {
    let fixture = Fixture::new();
    for _ in 0..3 {
        assert_eq!(last_request(&fixture, "GET /").body, "ok");
    }
    let seen = fixture.seen();
    assert_eq!((seen.connections, seen.asks.len(), &seen.asks[6..]), (1, 9, &seen.asks[..3]));
    drop(seen);
    // The server could be closing it, and a POST is never sent twice.
    assert_eq!(last_request(&fixture, "POST /").body, "ok");
    let seen = fixture.seen();
    assert_eq!((seen.connections, seen.asks.len()), (2, 12));
    drop(seen);
    fixture.seen().denied = Some("127.0.0.1");
    assert!(fixture.proxy().request("CONNECT api.test:443", &[]).refusal().is_some());
}

#[test]
fn only_a_harmless_request_is_sent_again_when_a_kept_connection_ends() {
    let once = |head, wire: &mut Wire| {
        wire.send(OK).head();
        drop(head);
        None
    };
    let fixture = Fixture::start(once, Limits::default(), |_| {});
    let mut client = fixture.https();
    for _ in 0..2 {
        assert_eq!(client.request("GET /", &[HOST]).body, "ok");
    }
    assert!(client.send_head("POST /", &[HOST]).head().is_none());
    assert_eq!(fixture.seen().connections, 2);
}

#[test]
fn surplus_requests_and_sockets_are_told_the_limit_and_the_others_go_on() {
    for (limits, expected) in [
        (Limits { sockets: 2, ..Limits::default() }, "limit of 2 connections to servers"),
        (Limits { requests: 2, ..Limits::default() }, "limit of 2 open requests"),
    ] {
        let fixture = Fixture::limited(OK, limits);
        let mut first = fixture.https();
        let second = fixture.tunnel("api.test:443");
        let reply = fixture.proxy().request("GET http://other.test/", &[]);
        assert!(reply.status() == 503 && reply.body.contains(expected), "{reply:?}");
        drop(second);
        assert!((0..1000).any(|_| first.request("GET /", &[HOST]).body == "ok"));
    }
}

/// The fixture's server plays the proxy. 192.0.2.1 is set aside for documentation, and only named
/// to it.
fn behind_proxy(reply: &str) -> Fixture {
    let reply = reply.to_owned();
    let answer = move |head: Message, wire: &mut Wire| {
        wire.send(format!("{reply}\r\ncontent-length: {}\r\n\r\n{}", head.head.len(), head.head));
        Some(head)
    };
    Fixture::start(answer, Limits::default(), |setup| {
        let url = format!("http://me:p%40ss@127.0.0.1:{}", setup.hosts[0].port.unwrap());
        setup.proxy = Some(Proxy { http: url.clone(), https: url, except: "other.test".into() });
    })
}

#[test]
fn plain_http_goes_to_the_proxy_as_a_url_and_its_password_does_not_come_back() {
    let fixture = behind_proxy("HTTP/1.1 200 OK");
    let reply =
        fixture.proxy().request("GET http://192.0.2.1/a", &["Proxy-Authorization: Basic mine"]);
    let request = fixture.received();
    assert!(request.head.starts_with("GET http://192.0.2.1/a HTTP/1.1"), "{}", request.head);
    assert_eq!(request.header("proxy-authorization"), Some("Basic bWU6cEBzcw=="));
    assert!(reply.body.contains("Basic [REDACTED]=="), "{}", reply.body);
    assert_eq!(fixture.seen().asks[1], "connect 192.0.2.1:80 192.0.2.1");

    fixture.proxy().request("GET http://other.test/b", &[]);
    assert!(fixture.received().head.starts_with("GET /b "));
}

#[test]
fn a_proxys_refusal_names_it_and_the_fix() {
    let fixture = behind_proxy("HTTP/1.1 407 Proxy Authentication Required");
    for url in ["http://192.0.2.1/", "https://192.0.2.1/"] {
        let reply = fixture.proxy().request(&format!("GET {url}"), &[]);
        assert!(
            reply.status() == 502 && reply.body.ends_with("check the user and password in its URL"),
            "{reply:?}"
        );
    }
}

#[test]
fn a_proxy_is_not_asked_for_the_hosts_loopback() {
    let fixture = behind_proxy("HTTP/1.1 200 OK");
    let port = fixture.server_port;
    assert!(
        fixture
            .proxy()
            .request(&format!("GET http://127.0.0.1:{port}/"), &[])
            .refusal()
            .unwrap()
            .ends_with("!address")
    );
    assert_eq!(fixture.seen().connections, 0);
}
