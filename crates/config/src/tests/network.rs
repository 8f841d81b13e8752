//! Tunnels, published ports, the upstream proxy, and secrets outside the environment.

use super::*;
use crate::PublishedPort;

const ROUTE: &str = "[egress.a]\ndestinations = ['a.test']\n";

#[test]
fn tunnels_and_ports_are_read_or_refused_with_their_cause() {
    let fixture = Fixture::new();
    let config = fixture
        .load("[network]\ntunnels = ['*.db.test:5432', 'b.test:443']\npublish = [3000, '8080:80']")
        .unwrap();
    assert_eq!(
        config.network.published,
        [(3000, 3000), (8080, 80)].map(|(host, inside)| PublishedPort { host, inside })
    );
    assert_eq!(config.warnings, ["no `http:request` rule sees what goes to the tunnel b.test:443"]);
    for (keys, cause) in [
        ("tunnels = ['git.test']", "is not a host with a port"),
        ("tunnels = ['*:22']", "is not a host with a port"),
        ("tunnels = ['git.test:0']", "the port is not a number from 1"),
        (
            &format!("tunnels = ['a.test:443']\n{ROUTE}secret.ref = 'env://K'"),
            "`[egress.a]` needs to read",
        ),
        (
            "tunnels = ['*.test:443']\n[fields.f]\ndestinations = ['a.test/pay']\nform = 'a'",
            "`[fields.f]` needs to read",
        ),
        ("publish = 3000", "must be an array of ports"),
        ("publish = [70000]", "from 1 to 65535"),
        ("publish = ['0.0.0.0:80:80']", "is not a port"),
        ("publish = [80, '80:81']", "published twice"),
    ] {
        fixture.assert_refused(fixture.load(&format!("[network]\n{keys}")), cause);
    }
}

#[test]
fn the_upstream_proxy_is_the_operators_unless_the_config_names_another() {
    let fixture = Fixture::new();
    let resolve = |keys: &str, https: &str| {
        let variables =
            [("HTTPS_PROXY", https), ("NO_PROXY", "*.Corp.test"), ("MINE", "https://c.test")];
        let variable = |name: &str| {
            variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string())
        };
        let proxy = fixture
            .load(&format!("[network]\n{keys}"))?
            .network
            .upstream_proxy
            .resolve(variable)?;
        Ok::<_, ConfigError>(format!("{} {} {}", proxy.http, proxy.https, proxy.except))
    };
    for (keys, expected) in [
        ("", " http://a.test:1 .corp.test"),
        ("upstream_proxy = false", "  "),
        ("upstream_proxy = 'http://b.test/'", "http://b.test/ http://b.test/ "),
        (
            "upstream_proxy = { url = 'env://MINE', except = ['x.test'] }",
            "https://c.test https://c.test x.test",
        ),
        ("upstream_proxy.except = ['x.test']", " http://a.test:1 x.test,.corp.test"),
    ] {
        assert_eq!(resolve(keys, "a.test:1").unwrap(), expected);
    }
    for (keys, cause) in [
        ("", "your HTTPS_PROXY is not"),
        ("upstream_proxy = 'socks5://u:hunter2/x'", "`upstream_proxy` is not"),
        ("upstream_proxy = 'http://u:hunter2", "not valid TOML"),
        ("upstream_proxy = 'env://UNSET'", "the variable UNSET is not"),
    ] {
        let message = resolve(keys, "socks5://u:hunter2@a.test").unwrap_err().to_string();
        assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
    }
}

#[test]
fn a_key_that_does_not_fit_its_secret_is_refused() {
    let fixture = Fixture::new();
    for (keys, cause) in [
        (
            "ref = 'aws://p', inject = 'always'",
            "`secret.inject` does not go with an `aws://` secret",
        ),
        ("ref = 'env://K', env = 'L'", "`secret.env` does not go with an `env://` secret"),
        ("ref = 'file://k', env = 'PATH'", "is set by the box itself"),
        ("ref = 'file://'", "must refer to a secret"),
        ("ref = 'env://K', holders = []", "`secret.holders` is empty"),
        ("ref = 'env://K', holders = ['git']", "name any of agent, shell"),
    ] {
        fixture.assert_refused(fixture.load(&format!("{ROUTE}secret = {{ {keys} }}")), cause);
    }
}
