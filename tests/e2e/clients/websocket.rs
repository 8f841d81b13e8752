//! Python's websockets.

use super::servers::Fixture;
use super::{CREDENTIAL, DENIED, NO_ADMIN_TEXT, connect, denial, site};
use crate::harness::{KEY, TestBox};

const ECHOED: &str = "echo\nhigh tide é\nlarge True\nin three fragments\nclosed 1000\n";

pub fn server(site: &TestBox) -> Fixture {
    Fixture::start(
        site,
        "websocket_echo",
        include_str!("../../fixtures/servers/websocket_echo.py"),
        &[],
    )
}

fn websocket_site(more: &str) -> (TestBox, Fixture) {
    let site = site();
    let server = server(&site);
    let hosts =
        [("api.test", server.port), ("plain.test", server.plain_port), (DENIED, server.port)];
    connect(&site, &hosts, more);
    site.write("project/client.py", include_str!("../../fixtures/clients/use_websockets.py"));
    (site, server)
}

#[test]
fn large_and_fragmented_messages_pass_with_and_without_tls() {
    let (site, server) = websocket_site("");
    for url in ["wss://api.test/chat", "ws://plain.test/chat"] {
        assert_eq!(site.shell(&format!("python3 client.py {url}")).ok(), ECHOED, "{url}");
    }
    assert_eq!(server.paths(), ["/chat"; 2]);
    site.assert_logged(&["permit agent http:request api.test:443/chat api.test"]);
}

#[test]
fn a_refused_handshake_never_reaches_the_server() {
    let (site, server) = websocket_site("");
    site.shell("python3 client.py wss://api.test/admin")
        .exits(1)
        .says("HTTP 403")
        .says(NO_ADMIN_TEXT);
    site.shell("python3 client.py ws://plain.test/admin")
        .exits(1)
        .says("HTTP 403")
        .says(NO_ADMIN_TEXT);
    site.shell(&format!("python3 client.py wss://{DENIED}/chat")).exits(1).says(&denial(443));
    server.assert_untouched();
}

#[test]
fn messages_pass_while_they_are_searched_for_a_secret() {
    let (site, server) = websocket_site(&format!("{CREDENTIAL}secret.inject = 'always'"));
    assert_eq!(site.shell("python3 client.py wss://api.test/chat").ok(), ECHOED);
    assert_eq!(server.header("x-api-key"), [KEY]);
}

/// The client offers compression, which would hide the secret from the gateway.
#[test]
fn an_echoed_secret_is_redacted_in_every_kind_of_frame() {
    let (site, server) = websocket_site(CREDENTIAL);
    site.shell("python3 client.py wss://api.test/reflect guess").exits(1).says("HTTP 403");
    server.assert_untouched();
    let ran = site.shell("python3 client.py wss://api.test/reflect $API_KEY");
    // Stars keep a length that was already announced.
    assert_eq!(
        ran.ok().replace('*', ""),
        "'<[REDACTED]>'\nb'<[REDACTED]>'\n'<[REDACTED]>'\nclosed 1000 <[REDACTED]>\n"
    );
    assert_eq!(server.header("x-api-key"), [KEY]);
}
