//! WebSockets through the gateway, with Python's `websockets` at both ends.

use super::servers::Fixture;
use super::{CREDENTIAL, DENIED, NO_ADMIN_TEXT, connect, denial, test_box};
use crate::harness::{KEY, TestBox};

const ECHOED: &str = "echo\nhigh tide é\nlarge True\nin three fragments\nclosed 1000\n";

pub fn server(test_box: &TestBox) -> Fixture {
    Fixture::start(
        test_box,
        "websocket_echo",
        include_str!("../../fixtures/servers/websocket_echo.py"),
        &[],
    )
}

fn websocket_box(more: &str) -> (TestBox, Fixture) {
    let test_box = test_box();
    let server = server(&test_box);
    let hosts =
        [("api.test", server.port), ("plain.test", server.plain_port), (DENIED, server.port)];
    connect(&test_box, &hosts, more);
    test_box.write("project/client.py", include_str!("../../fixtures/clients/use_websockets.py"));
    (test_box, server)
}

#[test]
fn large_and_fragmented_messages_pass_with_and_without_tls() {
    let (test_box, server) = websocket_box("");
    for url in ["wss://api.test/chat", "ws://plain.test/chat"] {
        assert_eq!(test_box.shell(&format!("python3 client.py {url}")).ok(), ECHOED, "{url}");
    }
    assert_eq!(server.paths(), ["/chat"; 2]);
    test_box.assert_logged(&["permit agent http:request api.test:443/chat api.test"]);
}

#[test]
fn a_refused_handshake_never_reaches_the_server() {
    let (test_box, server) = websocket_box("");
    test_box
        .shell("python3 client.py wss://api.test/admin")
        .exits(1)
        .says("HTTP 403")
        .says(NO_ADMIN_TEXT);
    test_box
        .shell("python3 client.py ws://plain.test/admin")
        .exits(1)
        .says("HTTP 403")
        .says(NO_ADMIN_TEXT);
    test_box.shell(&format!("python3 client.py wss://{DENIED}/chat")).exits(1).says(&denial(443));
    server.assert_untouched();
}

#[test]
fn messages_pass_while_they_are_searched_for_a_secret() {
    let (test_box, server) = websocket_box(&format!("{CREDENTIAL}secret.inject = 'always'"));
    assert_eq!(test_box.shell("python3 client.py wss://api.test/chat").ok(), ECHOED);
    assert_eq!(server.header("x-api-key"), [KEY]);
}

/// The client offers compression, which would hide the secret from the gateway.
#[test]
fn an_echoed_secret_is_redacted_in_every_kind_of_frame() {
    let (test_box, server) = websocket_box(CREDENTIAL);
    test_box.shell("python3 client.py wss://api.test/reflect guess").exits(1).says("HTTP 403");
    server.assert_untouched();
    let output = test_box.shell("python3 client.py wss://api.test/reflect $API_KEY");
    // Stars keep a length that was already announced.
    assert_eq!(
        output.ok().replace('*', ""),
        "'<[REDACTED]>'\nb'<[REDACTED]>'\n'<[REDACTED]>'\nclosed 1000 <[REDACTED]>\n"
    );
    assert_eq!(server.header("x-api-key"), [KEY]);
}
