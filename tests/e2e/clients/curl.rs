//! curl and wget.

use super::servers::Daemon;
use super::{CREDENTIAL, DENIED, NO_ADMIN_TEXT, NO_PROXY, connect, denial, site, web_site};
use crate::harness::KEY;

/// Prints the body, and then the version that curl spoke and the connections that it opened.
const CURL: &str = r"curl -sS -w ' %{http_version} %{num_connects}\n'";

#[test]
fn http1_keeps_its_connection_and_each_request_is_decided() {
    let (site, web) = web_site("");
    let ran = site.shell(&format!("{CURL} --http1.1 -d tide https://api.test/{{echo,admin,echo}}"));
    assert!(ran.ok().starts_with("tide 1.1 1\n"), "{}", ran.stdout);
    assert!(
        ran.stdout.contains(NO_ADMIN_TEXT) && ran.stdout.contains("\ntide 1.1 "),
        "{}",
        ran.stdout
    );
    assert_eq!(web.paths(), ["/echo", "/echo"]);
    let ran = site.shell(&format!("{CURL} --http1.1 -d tide https://api.test/{{echo,echo}}"));
    assert_eq!(ran.ok(), "tide 1.1 1\ntide 1.1 0\n");
}

#[test]
fn http2_is_spoken_on_both_sides_and_each_stream_is_decided() {
    let site = site();
    let server = Daemon::http2(&site);
    connect(&site, &[("api.test", server.port), (DENIED, server.port)], CREDENTIAL);
    let curl = format!(r#"{CURL} --http2 -H "x-api-key: $API_KEY" -d tide"#);
    let ran = site.shell(&format!("{curl} https://api.test/{{one,admin,two}}"));
    assert!(
        ran.ok().starts_with("tide 2 1\n") && ran.stdout.ends_with("\ntide 2 0\n"),
        "{}",
        ran.stdout
    );
    assert!(ran.stdout.contains(NO_ADMIN_TEXT), "{}", ran.stdout);
    site.shell(&format!("{curl} https://{DENIED}/")).says(&denial(443));
    assert_eq!(server.paths(), ["/one", "/two"]);
    assert_eq!(server.logged("x-api-key: "), [KEY, KEY]);
}

#[test]
fn http2_carries_bodies_far_larger_than_its_windows() {
    let site = site();
    let server = Daemon::http2(&site);
    connect(&site, &[("api.test", server.port)], "");
    site.shell(
        "set -e -o pipefail; head -c 20000000 /dev/urandom >/tmp/big
         curl -sS --http2 -T /tmp/big https://api.test/sized | cmp - /tmp/big
         curl -sS --http2 -T - https://api.test/unsized </tmp/big | cmp - /tmp/big",
    )
    .ok();
}

#[test]
fn http2_without_tls_is_carried() {
    let site = site();
    let server = Daemon::h2c(&site);
    connect(&site, &[("plain.test", server.port)], "");
    let curl = format!("{CURL} --http2-prior-knowledge -d tide");
    assert_eq!(site.shell(&format!("{NO_PROXY} {curl} http://plain.test/open")).ok(), "tide 2 1\n");
    site.shell(&format!("{NO_PROXY} {curl} http://plain.test/admin")).says(NO_ADMIN_TEXT);
    assert_eq!(server.paths(), ["/open"]);
}

#[test]
fn parallel_http2_streams_reach_an_http1_server() {
    let (site, web) = web_site("");
    for number in 1..=40 {
        site.write(&format!("servers/files/{number}"), &format!("{number}\n").repeat(20_000));
    }
    let ran = site.shell(
        r"curl --no-progress-meter --http2 --parallel -w '%{http_version} %{http_code}\n' \
            -o 'got/#1' --create-dirs 'https://api.test/files/[1-40]' \
            -o /dev/null https://api.test/admin | sort",
    );
    assert_eq!(ran.ok(), "2 200\n".repeat(40) + "2 403\n");
    site.outside("diff -r got ../servers/files").ok();
    assert_eq!(web.paths().len(), 40);
}

#[test]
fn curl_needs_no_variable_at_all() {
    let (site, web) = web_site("");
    let ran = site
        .shell("env -i curl -sS -d 'tide ' {https,http}://api.test/echo https://api.test/admin");
    assert!(ran.says(NO_ADMIN_TEXT).ok().starts_with("tide tide "), "{}", ran.stdout);
    site.shell(&format!("env -i curl -fsS https://{DENIED}/")).says(&denial(443));
    let tls: Vec<_> = web.requests().iter().map(|request| request["tls"].clone()).collect();
    assert_eq!(tls, [true, false]);
}

#[test]
fn wget_downloads_with_and_without_the_proxy_variables() {
    let (site, web) = web_site("");
    site.write("servers/files/tides", "high\n");
    for start in ["", NO_PROXY] {
        let ran =
            site.shell(&format!("{start} wget -nv -t1 -O- {{https,http}}://api.test/files/tides"));
        assert_eq!(ran.ok(), "high\nhigh\n");
        site.shell(&format!("{start} wget -t1 https://api.test/admin"))
            .exits(8)
            .says(NO_ADMIN_TEXT);
        site.shell(&format!("{start} ! wget -t1 https://{DENIED}/")).says(&denial(443)).ok();
    }
    assert_eq!(web.paths(), ["/files/tides"; 4]);
}
