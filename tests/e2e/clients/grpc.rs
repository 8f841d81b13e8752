//! gRPC's own Python client and server.

use super::servers::Fixture;
use super::{CREDENTIAL, DENIED, NO_ADMIN_TEXT, NO_PROXY, connect, denial, test_box};
use crate::harness::{KEY, TestBox};

const TLS: &str = "python3 client.py tls api.test:443";
const INSECURE: &str = "python3 client.py insecure plain.test:50051";

fn grpc_box(more: &str) -> (TestBox, Fixture) {
    let test_box = test_box();
    let server = Fixture::start(
        &test_box,
        "grpc_echo",
        include_str!("../../fixtures/servers/grpc_echo.py"),
        &[],
    );
    let hosts =
        [("api.test", server.port), ("plain.test", server.plain_port), (DENIED, server.port)];
    connect(&test_box, &hosts, more);
    test_box.write("project/client.py", include_str!("../../fixtures/clients/use_grpc.py"));
    (test_box, server)
}

fn every_kind_of_call_passes(client: &str, more: &str) {
    let (test_box, _server) = grpc_box(more);
    for start in ["", NO_PROXY] {
        assert_eq!(
            test_box.shell(&format!("{start} {client} Say Spell Chat Fail")).ok(),
            "True 3000000\nt i d e end\nEBB FLOW SLACK OK\ntide OUT_OF_RANGE no more tides\n",
            "{start}"
        );
    }
}

#[test]
fn calls_pass_over_tls() {
    every_kind_of_call_passes(TLS, "");
}

#[test]
fn calls_pass_without_tls() {
    every_kind_of_call_passes(INSECURE, "");
}

#[test]
fn calls_pass_while_replies_are_searched_for_a_secret() {
    every_kind_of_call_passes(TLS, &format!("{CREDENTIAL}secret.inject = 'always'"));
}

#[test]
fn a_refused_method_is_permission_denied_and_leaves_the_channel_working() {
    let (test_box, server) = grpc_box("");
    for client in [TLS, INSECURE] {
        let output = test_box.shell(&format!("{client} Admin Spell"));
        let (refusal, rest) = output.ok().split_once('\n').unwrap();
        assert!(
            refusal.starts_with("PERMISSION_DENIED ") && refusal.contains(NO_ADMIN_TEXT),
            "{refusal}"
        );
        assert_eq!(rest, "t i d e end\n");
    }
    test_box.shell(&format!("python3 client.py tls {DENIED}:443 Say")).says(&denial(443));
    assert_eq!(server.paths(), ["/test.Echo/Spell"; 2]);
}

#[test]
fn an_echoed_secret_is_redacted_in_metadata_messages_and_trailers() {
    let (test_box, server) = grpc_box(CREDENTIAL);
    // Stars keep the length that a message begins with.
    assert_eq!(
        test_box.shell(&format!("{TLS} Reflect")).ok().replace('*', ""),
        "[REDACTED] <[REDACTED]> UNAUTHENTICATED <[REDACTED]>\n"
    );
    assert_eq!(server.header("x-api-key"), [KEY]);
}
