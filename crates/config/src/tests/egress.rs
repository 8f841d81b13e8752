//! Credentials and `[network]`.

use std::ffi::OsString;

use super::*;

fn route(fixture: &Fixture, keys: &str) -> Result<Config, ConfigError> {
    fixture
        .load(&format!("[egress.a]\ndestinations = ['a.test']\nsecret.ref = 'env://KEY'\n{keys}"))
}

#[test]
fn the_prefix_follows_the_header() {
    let fixture = Fixture::new();
    for (keys, header, prefix) in [
        ("protocol = 'http'\nsecret.placement = 'header'", "Authorization", "Bearer "),
        ("secret.header = 'authorization'", "authorization", "Bearer "),
        ("secret.header = 'x-api-key'", "x-api-key", ""),
        ("secret.prefix = 'token '", "Authorization", "token "),
    ] {
        let route = route(&fixture, keys).unwrap().routes.remove(0);
        assert_eq!((&*route.header, &*route.prefix, route.inject_always), (header, prefix, false));
    }
    let config = route(&fixture, "secret.inject = 'always'").unwrap();
    assert!(
        config.routes[0].inject_always && config.warnings[0].contains("every permitted request")
    );
}

#[test]
fn a_wrong_route_is_refused() {
    let fixture = Fixture::new();
    let second =
        |list: &str| format!("[egress.b]\nsecret.ref = 'env://B'\ndestinations = [{list}]");
    route(&fixture, &second("'a.test:8443', '*.a.test'")).unwrap();
    for (keys, expected) in [
        ("protocol = 'tcp'", "fix: write \"http\""),
        ("secret.inject = 'never'", "fix: write \"phantom\" or \"always\""),
        ("secret.header = 'x key'", "it is not a header's name"),
        ("secret.prefix = 'Bearer {key}'", "it holds a brace"),
        ("secret.prefix = \"a\\r\\n\"", "or a control character"),
        ("secret.phantom_prefix = ''", "write 1 to 64 of"),
        ("secret.phantom_prefix = 'a b'", "write 1 to 64 of"),
        ("[egress.b]\ndestinations = ['b.test']", "missing key `egress.b.secret`"),
        ("[egress.b]\nsecret.ref = 'env://LD_X'", "LD_X, which is set by the box itself"),
        ("[egress.b]\nsecret.ref = 'env://PATH'", "PATH, which is set by the box itself"),
        ("[egress.b]\nsecret.ref = 'env://'", "must refer to a secret"),
        (&second(""), "`egress.b.destinations` has 0 entries"),
        (&second("'*'"), "`[egress.b]` destination \"*\" is refused"),
        (&second("'A.test/v1'"), "it overlaps \"a.test\" of `[egress.a]`"),
        (&second("'b.test', 'b.test:443'"), "it overlaps \"b.test\" of `[egress.b]`"),
    ] {
        fixture.assert_refused(route(&fixture, keys), expected);
    }
}

#[test]
fn a_pasted_secret_is_not_repeated() {
    let fixture = Fixture::new();
    for line in [
        "secret.ref = 'hunter2'",
        "secret.ref = hunter2",
        "secret = 'hunter2'",
        "secret.value = 'hunter2'",
        "secret = { header = 1, ref = 'hunter2' }",
        "token = 'hunter2'",
    ] {
        let message = fixture.load(&format!("[egress.a]\n{line}")).unwrap_err().to_string();
        assert!(message.contains("box.toml:3:") && !message.contains("hunter2"), "{message}");
    }
}

#[test]
fn routes_that_share_a_variable_share_a_fresh_placeholder() {
    let fixture = Fixture::new();
    let others = "[egress.z]\ndestinations = ['z.test']\nsecret = { ref = 'env://Z', phantom_prefix = 'sk-' }\n\
                  [egress.b]\ndestinations = ['b.test']\nsecret.ref = 'env://KEY'";
    let config = route(&fixture, others).unwrap();
    let read = || {
        config.secrets_from(|name| Some(format!("real {name}").into()), |_| unreachable!()).unwrap()
    };
    let credentials = read();
    let [a, z, b] = &credentials[..] else { panic!("{credentials:?}") };
    assert_eq!([&a.secret, &z.secret, &b.secret], ["real KEY", "real Z", "real KEY"]);
    assert_eq!(a.placeholder, b.placeholder);
    assert_eq!(a.placeholder.strip_prefix("strands_box_").unwrap().len(), 64);
    assert!(z.placeholder.starts_with("sk-"));
    assert_ne!(a.placeholder, read()[0].placeholder);
    assert_eq!(format!("{a:?}"), "Credential { .. }");
}

#[test]
fn an_unusable_secret_is_refused() {
    let fixture = Fixture::new();
    let config = route(&fixture, "").unwrap();
    let unset =
        "credential setup failed: credential variable KEY is not set, or holds only whitespace";
    for (value, expected) in
        [(None, unset), (Some(" \n"), unset), (Some("k\r"), "control character")]
    {
        fixture.assert_refused(
            config.secrets_from(|_| value.map(OsString::from), |_| unreachable!()),
            expected,
        );
    }
}

#[test]
fn hosts_map_names_to_addresses() {
    let fixture = Fixture::new();
    let load = |entries: &str| fixture.load(&format!("[network.hosts]\n{entries}"));
    let hosts = load("'A.test.' = '192.0.2.1:81'\nb = '2001:db8::1'\nc = '[::ffff:192.0.2.2]:82'");
    let hosts = hosts.unwrap().network.hosts.into_iter();
    let hosts: Vec<_> =
        hosts.map(|host| format!("{} {} {:?}", host.name, host.ip, host.port)).collect();
    assert_eq!(hosts, ["a.test 192.0.2.1 Some(81)", "b 2001:db8::1 None", "c 192.0.2.2 Some(82)"]);
    for (entries, expected) in [
        ("a.test = '192.0.2.1'", "put the whole name in quotes"),
        ("'*.test' = '192.0.2.1'", "the host holds '*'"),
        ("'192.0.2.1' = '192.0.2.2'", "it is an address"),
        ("a = '192.0.2.1'\nA = '192.0.2.2'", "a is mapped twice"),
        ("a = 'b.test'", "is not an IP address"),
        ("a = '192.0.2.1:0'", "is not an IP address"),
    ] {
        fixture.assert_refused(load(entries), expected);
    }
}

#[test]
fn ca_files_are_read() {
    let fixture = Fixture::new();
    let load = |files: &str| fixture.load(&format!("[network]\nca_files = [{files}]"));
    let pem = format!("-----BEGIN CERTIFICATE-----\n{}", "A".repeat(1_000_000));
    fixture.file("conf/ca.pem", &pem);
    fixture.file("conf/key.pem", "not a certificate");
    assert!(load("'ca.pem'").unwrap().network.extra_roots_pem == [pem]);
    fixture.assert_refused(load("'key.pem'"), "@/conf/key.pem holds no PEM certificate");
    fixture.assert_refused(load("'absent'"), "certificate file @/conf/absent will not load");
    fixture.assert_refused(load(&"'ca.pem',".repeat(5)), "more than 4 MiB");
}
