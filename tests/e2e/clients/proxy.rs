//! A chain through tinyproxy, which wants a password.

use super::servers::{Daemon, FOLDER, Fixture};
use super::{DENIED, NO_ADMIN_TEXT, NO_PROXY, connect, denial, test_box};
use crate::harness::{TestBox, certify};

pub const PASSWORD: &str = "proxy-password-7e02";

pub fn tinyproxy(test_box: &TestBox) -> Daemon {
    let settings =
        format!(r"Port $PORT\nListen 127.0.0.1\nBasicAuth tester {PASSWORD}\nLogLevel Connect\n");
    Daemon::start(
        test_box,
        &format!("printf \"{settings}\" >tinyproxy.conf\ntinyproxy -d -c tinyproxy.conf"),
    )
}

pub fn url(proxy: &Daemon, password: &str) -> String {
    format!("http://tester:{password}@127.0.0.1:{}", proxy.port)
}

struct Chain {
    test_box: TestBox,
    web: Fixture,
    proxy: Daemon,
}

impl Chain {
    fn start() -> Self {
        Self::in_box(test_box())
    }

    fn in_box(test_box: TestBox) -> Self {
        Self { web: Fixture::web(&test_box), proxy: tinyproxy(&test_box), test_box }
    }

    fn configure(&self, keys: &str) {
        connect(
            &self.test_box,
            &["api.test", "other.test", DENIED].map(|name| (name, self.web.port)),
            keys,
        );
    }

    fn set(&mut self, variable: &str, value: &str) {
        self.test_box.variables.push((variable.into(), value.into()));
    }

    /// What tinyproxy has been asked, as in `CONNECT 127.0.0.1:443 HTTP/1.1`.
    fn asked(&self) -> Vec<String> {
        let lines = self.proxy.logged("Request (file descriptor");
        lines.iter().map(|line| line.split_once("): ").unwrap().1.into()).collect()
    }

    /// Fetches a URL, which must work either way.
    #[track_caller]
    fn is_proxied(&self, origin: &str) -> bool {
        let before = self.asked().len();
        let output = self.test_box.shell(&format!("curl -sS -d tide {origin}/echo"));
        assert_eq!(output.never_shows(PASSWORD).ok(), "tide");
        self.asked().len() > before
    }
}

#[test]
fn https_and_plain_http_go_through_the_proxy_after_the_policy() {
    let chain = Chain::start();
    chain.configure(&format!("upstream_proxy = '{}'", url(&chain.proxy, PASSWORD)));
    chain.test_box.shell(&format!("curl -sS https://{DENIED}/echo")).says(&denial(443));
    assert_eq!(chain.asked(), [""; 0]);

    assert!(chain.is_proxied("https://api.test") && chain.is_proxied("http://api.test"));
    let captured =
        chain.test_box.shell(&format!("{NO_PROXY} curl -sS -d tide https://api.test/echo"));
    assert_eq!(captured.ok(), "tide");
    assert_eq!(chain.asked(), vec![format!("CONNECT 127.0.0.1:{} HTTP/1.1", chain.web.port); 3]);

    chain.test_box.shell("curl -sS https://api.test/admin").says(NO_ADMIN_TEXT);
    assert_eq!(chain.web.paths(), ["/echo"; 3]);
    assert_eq!(chain.web.header("proxy-authorization"), [""; 3]);
}

#[test]
fn a_wrong_password_is_a_502_that_names_the_proxy() {
    let chain = Chain::start();
    chain.configure(&format!("upstream_proxy = '{}'", url(&chain.proxy, "mistyped")));
    for origin in ["https://api.test", "http://api.test"] {
        let output = chain.test_box.shell(&format!("curl -si {origin}/echo"));
        output.never_shows("mistyped");
        let shown = format!("{}{}", output.stdout, output.stderr);
        let proxy = format!("127.0.0.1:{}", chain.proxy.port);
        assert!(output.stdout.contains(" 502 ") && shown.contains(&proxy), "{shown}");
    }
    assert_eq!(chain.asked().len(), 2);
    chain.web.assert_untouched();
}

#[test]
fn a_proxy_on_https_gets_the_password_only_if_its_certificate_is_for_it() {
    for (name, is_its_own) in [("127.0.0.1", true), ("elsewhere.test", false)] {
        let test_box = test_box();
        certify(&test_box, FOLDER, &["api.test", name]);
        let chain = Chain::in_box(test_box);
        let front = Fixture::tls_front(&chain.test_box, chain.proxy.port);
        let proxy = format!("127.0.0.1:{}", front.port);
        chain.configure(&format!("upstream_proxy = 'https://tester:{PASSWORD}@{proxy}'"));
        if is_its_own {
            assert!(chain.is_proxied("https://api.test") && chain.is_proxied("http://api.test"));
        } else {
            let output = chain.test_box.shell("curl -si https://api.test/echo 2>&1");
            output.prints(" 502 ").prints(&proxy).prints("certificate").never_shows(PASSWORD);
            assert_eq!(chain.asked(), [""; 0]);
            chain.web.assert_untouched();
        }
    }
}

#[test]
fn a_proxy_that_hangs_up_is_named() {
    let chain = Chain::start();
    // It speaks TLS, so it closes a plain connection.
    let front = Fixture::tls_front(&chain.test_box, chain.proxy.port);
    let proxy = format!("127.0.0.1:{}", front.port);
    chain.configure(&format!("upstream_proxy = 'http://{proxy}'"));
    chain
        .test_box
        .shell("curl -s https://api.test/echo")
        .prints(&format!("upstream proxy {proxy}"));
}

#[test]
fn an_exception_is_dialled_directly() {
    let mut chain = Chain::start();
    chain.set("COMPANY_PROXY", &url(&chain.proxy, PASSWORD));
    for (except, is_api_proxied) in [("other.test", true), (".test", false)] {
        chain.configure(&format!(
            "upstream_proxy = {{ url = 'env://COMPANY_PROXY', except = ['{except}'] }}"
        ));
        assert_eq!(chain.is_proxied("https://api.test"), is_api_proxied, "{except}");
        assert!(!chain.is_proxied("https://other.test"), "{except}");
    }
}

#[test]
fn the_operators_variables_are_the_default() {
    let mut chain = Chain::start();
    let url = url(&chain.proxy, PASSWORD);
    chain.configure("");
    assert!(!chain.is_proxied("https://api.test"));
    chain.set("HTTPS_PROXY", &url);
    assert!(chain.is_proxied("https://api.test") && !chain.is_proxied("http://api.test"));
    chain.set("HTTP_PROXY", &url);
    chain.set("NO_PROXY", "other.test");
    assert!(chain.is_proxied("http://api.test") && !chain.is_proxied("https://other.test"));
    chain.configure("upstream_proxy = false");
    assert!(!chain.is_proxied("https://api.test"));
}
