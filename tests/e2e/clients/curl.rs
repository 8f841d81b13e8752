//! curl and wget through the gateway, over HTTP/1.1 and HTTP/2.

use super::servers::Daemon;
use super::{CREDENTIAL, DENIED, NO_ADMIN_TEXT, NO_PROXY, connect, denial, test_box, web_box};
use crate::harness::KEY;

/// Prints the body, and then the version that curl spoke and the connections that it opened.
const CURL: &str = r"curl -sS -w ' %{http_version} %{num_connects}\n'";

#[test]
fn http1_keeps_its_connection_and_each_request_is_decided() {
    let (test_box, web) = web_box("");
    let output =
        test_box.shell(&format!("{CURL} --http1.1 -d tide https://api.test/{{echo,admin,echo}}"));
    assert!(output.ok().starts_with("tide 1.1 1\n"), "{}", output.stdout);
    assert!(
        output.stdout.contains(NO_ADMIN_TEXT) && output.stdout.contains("\ntide 1.1 "),
        "{}",
        output.stdout
    );
    assert_eq!(web.paths(), ["/echo", "/echo"]);
    let output =
        test_box.shell(&format!("{CURL} --http1.1 -d tide https://api.test/{{echo,echo}}"));
    assert_eq!(output.ok(), "tide 1.1 1\ntide 1.1 0\n");
}

#[test]
fn http2_is_spoken_on_both_sides_and_each_stream_is_decided() {
    let test_box = test_box();
    let server = Daemon::http2(&test_box);
    connect(&test_box, &[("api.test", server.port), (DENIED, server.port)], CREDENTIAL);
    let curl = format!(r#"{CURL} --http2 -H "x-api-key: $API_KEY" -d tide"#);
    let output = test_box.shell(&format!("{curl} https://api.test/{{one,admin,two}}"));
    assert!(
        output.ok().starts_with("tide 2 1\n") && output.stdout.ends_with("\ntide 2 0\n"),
        "{}",
        output.stdout
    );
    assert!(output.stdout.contains(NO_ADMIN_TEXT), "{}", output.stdout);
    test_box.shell(&format!("{curl} https://{DENIED}/")).says(&denial(443));
    assert_eq!(server.paths(), ["/one", "/two"]);
    assert_eq!(server.logged("x-api-key: "), [KEY, KEY]);
}

#[test]
fn http2_carries_bodies_far_larger_than_its_windows() {
    let test_box = test_box();
    let server = Daemon::http2(&test_box);
    connect(&test_box, &[("api.test", server.port)], "");
    test_box
        .shell(
            "set -e -o pipefail; head -c 20000000 /dev/urandom >/tmp/big
         curl -sS --http2 -T /tmp/big https://api.test/sized | cmp - /tmp/big
         curl -sS --http2 -T - https://api.test/unsized </tmp/big | cmp - /tmp/big",
        )
        .ok();
}

#[test]
fn http2_without_tls_is_carried() {
    let test_box = test_box();
    let server = Daemon::h2c(&test_box);
    connect(&test_box, &[("plain.test", server.port)], "");
    let curl = format!("{CURL} --http2-prior-knowledge -d tide");
    assert_eq!(
        test_box.shell(&format!("{NO_PROXY} {curl} http://plain.test/open")).ok(),
        "tide 2 1\n"
    );
    test_box.shell(&format!("{NO_PROXY} {curl} http://plain.test/admin")).says(NO_ADMIN_TEXT);
    assert_eq!(server.paths(), ["/open"]);
}

#[test]
fn parallel_http2_streams_reach_an_http1_server() {
    let (test_box, web) = web_box("");
    for number in 1..=40 {
        test_box.write(&format!("servers/files/{number}"), &format!("{number}\n").repeat(20_000));
    }
    let output = test_box.shell(
        r"curl --no-progress-meter --http2 --parallel -w '%{http_version} %{http_code}\n' \
            -o 'got/#1' --create-dirs 'https://api.test/files/[1-40]' \
            -o /dev/null https://api.test/admin | sort",
    );
    assert_eq!(output.ok(), "2 200\n".repeat(40) + "2 403\n");
    test_box.outside("diff -r got ../servers/files").ok();
    assert_eq!(web.paths().len(), 40);
}

#[test]
fn curl_needs_no_variable_at_all() {
    let (test_box, web) = web_box("");
    let output = test_box
        .shell("env -i curl -sS -d 'tide ' {https,http}://api.test/echo https://api.test/admin");
    assert!(output.says(NO_ADMIN_TEXT).ok().starts_with("tide tide "), "{}", output.stdout);
    test_box.shell(&format!("env -i curl -fsS https://{DENIED}/")).says(&denial(443));
    let tls: Vec<_> = web.requests().iter().map(|request| request["tls"].clone()).collect();
    assert_eq!(tls, [true, false]);
}

#[test]
fn wget_downloads_with_and_without_the_proxy_variables() {
    let (test_box, web) = web_box("");
    test_box.write("servers/files/tides", "high\n");
    for start in ["", NO_PROXY] {
        let output = test_box
            .shell(&format!("{start} wget -nv -t1 -O- {{https,http}}://api.test/files/tides"));
        assert_eq!(output.ok(), "high\nhigh\n");
        test_box
            .shell(&format!("{start} wget -t1 https://api.test/admin"))
            .exits(8)
            .says(NO_ADMIN_TEXT);
        test_box.shell(&format!("{start} ! wget -t1 https://{DENIED}/")).says(&denial(443)).ok();
    }
    assert_eq!(web.paths(), ["/files/tides"; 4]);
}
