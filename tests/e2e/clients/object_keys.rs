//! An object store takes a path as it is, so the gateway must never send it another.

use super::aws::{CREDENTIAL, SECRET_KEY, write_profile};
use super::servers::Fixture;
use super::{S3, connect, permit, test_box};
use crate::harness::TestBox;

/// The gateway signs for [`S3`], and `other.test` is a store for which clients have their own keys.
fn store_box() -> (TestBox, Fixture) {
    let test_box = test_box();
    let source = include_str!("../../fixtures/servers/object_store.py");
    let store = Fixture::start(&test_box, "object_store", source, &[]);
    write_profile(&test_box, SECRET_KEY, None);
    connect(&test_box, &[(S3, store.port), ("other.test", store.port)], CREDENTIAL);
    (test_box, store)
}

/// Runs a line of Python that has `send(method, url)`. Unlike curl, it leaves a path as it is written.
fn python(test_box: &TestBox, line: &str) -> String {
    let prelude = "import urllib.request as u
def send(method, url):
    try:
        return u.urlopen(u.Request(url, b'tide' if method == 'PUT' else None, method=method)).read().decode()
    except u.HTTPError as error:
        return f'{error.code} {error.read().decode()}'
";
    test_box.write("project/send.py", &format!("{prelude}{line}\n"));
    test_box.shell("python3 send.py").ok().into()
}

#[test]
fn boto3_reaches_the_key_that_it_names_or_none() {
    let (test_box, _store) = store_box();
    test_box.write("project/client.py", include_str!("../../fixtures/clients/use_s3_keys.py"));
    for (host, read) in [(S3, 403), ("other.test", 303)] {
        let output = test_box.shell(&format!("python3 client.py https://{host}"));
        assert_eq!(
            output.ok().lines().collect::<Vec<_>>(),
            [
                &format!("a/../b 403 403 {read} 403"),
                &format!("./b 403 403 {read} 403"),
                "/b done done /b done",
                "a/%2E%2E/b done done a/%2E%2E/b done",
                "..b done done ..b done",
                "b",
            ]
        );
        output.says("[enforcement:path]").says("use a path or key without one");
    }
}

#[test]
fn a_web_client_still_reads_through_a_dot_segment_unless_the_gateway_would_sign_it() {
    let (test_box, store) = store_box();
    let printed = python(
        &test_box,
        &format!(
            "send('PUT', 'https://other.test/b')
print(send('GET', 'https://other.test/./b'), send('GET', 'https://other.test/a/%2e%2E/b'))
print(send('GET', 'https://{S3}/a/../b')[:3], send('PUT', 'https://other.test/a/%2e%2E/b')[:3])"
        ),
    );
    assert_eq!(printed, "tide tide\n403 403\n");
    assert_eq!(store.paths(), ["/b"; 3]);
}

#[test]
fn a_key_is_decided_as_it_is_sent_and_a_bare_plus_is_refused() {
    let (test_box, store) = store_box();
    let rule = r#"@id("closed_year") forbid (principal, action == Box::Action::"http:request", resource)
        when { context.input.path like "/year%3D2025/*" };"#;
    permit(&test_box, &[rule]);
    let printed = python(
        &test_box,
        &format!(
            "for key in ['year=2025/a', 'a+b', 'year=2026/a%2Bb']: print(send('PUT', 'https://{S3}/' + key))"
        ),
    );
    let lines: Vec<_> = printed.lines().collect();
    assert!(lines[0].contains("[policy: closed_year]"), "{printed}");
    assert!(lines[1].starts_with("400") && lines[1].contains("write %2B or %20"), "{printed}");
    assert_eq!(store.paths(), ["/year%3D2026/a%2Bb"]);
}
