//! The secret reaches the server that it is bound to, and nobody else.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bulkhead_checkpoint::proto::egress_setup::Route;

use super::fixture::*;
use crate::credential::Credentials;

#[test]
fn the_placeholder_is_swapped_only_on_its_route() {
    let fixture = Fixture::new();
    let mut client = fixture.https();
    let headers = [HOST, AUTHORIZED, "Accept-Encoding: gzip"];
    assert_eq!(client.request("GET /v1/chat", &headers).body, "ok");
    let request = fixture.received();
    assert_eq!(request.header("authorization"), Some(&*format!("Bearer {SECRET}")));
    assert_eq!(request.header("accept-encoding"), Some("identity"));
    assert!(!request.head.contains(PLACEHOLDER));

    for line in ["GET /v10", "GET /x?/v1"] {
        client.request(line, &headers);
        let request = fixture.received();
        assert!(request.head.contains(AUTHORIZED) && !request.head.contains(SECRET), "{line}");
    }
    fixture.proxy().request("GET http://other.test/v1/chat", &[AUTHORIZED]);
    assert!(fixture.received().head.contains(AUTHORIZED));
}

#[test]
fn a_route_refuses_all_but_exactly_one_placeholder() {
    let fixture = Fixture::new();
    let cases: [&[_]; 5] = [
        &[HOST],
        &[HOST, "Authorization: Bearer the-agents-own-key"],
        &[HOST, "Authorization: placeholder-77"],
        &[HOST, AUTHORIZED, "Authorization: Bearer the-agents-own-key"],
        &[HOST, AUTHORIZED, "Connection: authorization"],
    ];
    for headers in cases {
        let reply = fixture.https().request("GET /v1", headers);
        assert_eq!(reply.refusal(), Some("blocked by egress control"), "{headers:?}");
    }
    assert!(fixture.seen().heads.is_empty());
}

#[test]
fn inject_always_needs_no_placeholder_and_replaces_any_other_key() {
    let answer = |head, wire: &mut Wire| wire.send(OK).with_body(head);
    let fixture = Fixture::start(answer, Limits::default(), |it| it.routes[0].inject_always = true);
    for headers in [&[HOST][..], &[HOST, "Authorization: own-key", "Authorization: own-key"]] {
        fixture.https().request("GET /v1", headers);
        let head = fixture.received().head;
        assert!(head.contains(SECRET) && !head.contains("own-key"), "{head}");
    }
}

#[test]
fn a_secret_never_travels_in_plain_text() {
    let fixture = Fixture::new();
    for reply in [
        fixture.proxy().request("GET http://api.test/v1", &[AUTHORIZED]),
        fixture.proxy().request("GET http://api.test:443/v1", &[AUTHORIZED]),
        fixture.tunnel("api.test:443").request("GET /v1", &[HOST, AUTHORIZED]),
    ] {
        assert_eq!(reply.refusal(), Some("credential not permitted on a plaintext request"));
    }
    assert!(fixture.seen().heads.is_empty());
}

#[test]
fn an_echoed_secret_is_redacted_from_every_part_of_the_reply() {
    let (start, end) = SECRET.split_at(6);
    let fixture = Fixture::replying(format!(
        "HTTP/1.1 401 {SECRET}\r\nx-echo: {SECRET}\r\nx-{SECRET}: 1\r\n\
         transfer-encoding: chunked\r\n\r\n8\r\n<<{start}\r\ne\r\n{end}>>\r\n0\r\n\r\n"
    ));
    let reply = fixture.https().request("GET /v1", &[HOST, AUTHORIZED]);
    assert_eq!((reply.status(), reply.header("x-echo")), (401, Some("[REDACTED]")));
    assert_eq!(reply.body, "<<[REDACTED]>>");
    assert!(!reply.head.contains(SECRET));

    let fixture =
        Fixture::replying(format!("HTTP/1.1 200 OK\r\ncontent-length: 19\r\n\r\n{SECRET}."));
    assert_eq!(fixture.https().request("GET /v1", &[HOST, AUTHORIZED]).body, "[REDACTED].");
}

#[test]
fn a_compressed_reply_is_refused_only_if_it_could_hide_the_secret() {
    let fixture = Fixture::replying(OK.replacen("\r\n", "\r\ncontent-encoding: gzip\r\n", 1));
    let reply = fixture.https().request("GET /v1", &[HOST, AUTHORIZED]);
    assert_eq!(reply.refusal(), Some("response blocked by egress control"));
    assert_eq!(fixture.https().request("GET /public", &[HOST]).body, "ok");
}

#[test]
fn an_unusable_secret_is_refused_without_being_quoted() {
    for secret in [" ".into(), format!("{SECRET}\r\nx: y")] {
        let error = Credentials::new(vec![Route { secret, ..route() }], unused_channel().into())
            .err()
            .unwrap()
            .to_string();
        assert!(error.starts_with("`[egress.model]`: ") && !error.contains(SECRET), "{error}");
    }
}

/// A gateway with one changed route, and a server that echoes the head of each request and the secret.
fn echoing(route: Route) -> Fixture {
    let secret = route.secret.clone();
    let echo = move |head: Message, wire: &mut Wire| {
        let body = format!("{}\n{secret}\n{}", head.head, secret.rsplit(':').next().unwrap());
        wire.send(format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len()));
        Some(head)
    };
    Fixture::start(echo, Limits::default(), |setup| setup.routes = vec![route])
}

#[test]
fn basic_authentication_takes_any_user_and_only_the_placeholder() {
    let basic = |pair: &str| format!("Authorization: Basic {}", STANDARD.encode(pair));
    let secret = format!("me:{SECRET}");
    let fixture = echoing(Route { basic_auth: true, secret: secret.clone(), ..route() });
    for wrong in [
        basic("anyone:guess"),
        basic(PLACEHOLDER),
        AUTHORIZED.into(),
        "Authorization: Basic !".into(),
    ] {
        assert_eq!(
            fixture.https().request("GET /v1", &[HOST, &wrong]).refusal(),
            Some("blocked by egress control")
        );
    }
    assert!(fixture.seen().heads.is_empty());
    let reply =
        fixture.https().request("GET /v1", &[HOST, &basic(&format!("anyone:{PLACEHOLDER}"))]);
    assert!(fixture.received().head.contains(&basic(&secret)));
    assert!(
        reply.body.contains("Basic [REDACTED]") && reply.body.ends_with("\n[REDACTED]\n[REDACTED]"),
        "{}",
        reply.body
    );
    assert!(
        Credentials::new(vec![Route { basic_auth: true, ..route() }], unused_channel().into())
            .is_err()
    );
}

#[test]
fn a_query_parameter_is_swapped_and_the_others_stay_as_they_are() {
    let fixture =
        echoing(Route { param: Some("key".into()), secret: "a&b=c/d e".into(), ..route() });
    for query in ["", "?key=guess", "?other=placeholder-77", "?key=placeholder-77&%6bey=mine"] {
        let reply = fixture.https().request(&format!("GET /v1{query}"), &[HOST]);
        assert_eq!(reply.refusal(), Some("blocked by egress control"), "{query}");
    }
    assert!(fixture.seen().heads.is_empty());
    let reply = fixture.https().request("GET /v1?q=%7e+x&key=placeholder-77&z", &[HOST]);
    assert!(fixture.received().head.starts_with("GET /v1?q=%7e+x&z&key=a%26b%3Dc%2Fd+e "));
    assert!(
        reply.body.contains("&key=[REDACTED] ") && !reply.body.contains("a&b"),
        "{}",
        reply.body
    );
    assert!(!fixture.seen().asks.concat().contains("key="));
}

#[test]
fn a_redirect_is_handed_back_without_the_secret_and_is_not_followed() {
    let fixture = Fixture::replying(format!(
        "HTTP/1.1 307 Moved\r\nlocation: http://other.test/?key={SECRET}\r\ncontent-length: 0\r\n\r\n"
    ));
    let reply = fixture.https().request("GET /v1", &[HOST, AUTHORIZED]);
    assert_eq!(reply.header("location"), Some("http://other.test/?key=[REDACTED]"));
    assert_eq!(fixture.seen().heads.len(), 1);
}

#[test]
fn a_grpc_message_keeps_its_length_and_is_passed_on_as_soon_as_it_ends() {
    let head = STREAM.replacen("\r\n", "\r\ncontent-type: application/grpc\r\n", 1);
    let fixture = Fixture::replying(format!("{head}18\r\n\0\0\0\0\x13{SECRET}!\r\n"));
    let mut client = fixture.https();
    client.send_head("GET /v1", &[HOST, AUTHORIZED]).head().unwrap();
    assert_eq!(client.chunk().unwrap(), "\0\0\0\0\x13[REDACTED]********!");

    let fixture = Fixture::replying(format!("{head}6\r\n\x01\0\0\0\x01z\r\n0\r\n\r\n"));
    assert!(fixture.https().send_head("GET /v1", &[HOST, AUTHORIZED]).message().is_none());
}
