//! With every kind of secret in use, none is anywhere that the box can look.

use super::servers::Fixture;
use super::{CREDENTIAL, NO_ADMIN_TEXT, S3, aws, connect, proxy, test_box, web_box};
use crate::harness::{KEY, TestBox};

const QUERY_KEY: &str = "query-key-88a0";
const PASSWORD: &str = "basic-password-c7f3";
/// `me:` and the password, as Basic authentication sends them.
const ENCODED_LOGIN: &str = "bWU6YmFzaWMtcGFzc3dvcmQtYzdmMw";

const SECRETS: [&str; 7] =
    [KEY, QUERY_KEY, PASSWORD, ENCODED_LOGIN, aws::SECRET_KEY, aws::TOKEN, proxy::PASSWORD];

const TABLES: &str = "
[egress.query]
destinations = ['other.test']
secret = { ref = 'env://QUERY_KEY', placement = 'query_param', param = 'key' }
[egress.basic]
destinations = ['git.test']
secret = { ref = 'env://LOGIN', placement = 'basic_auth' }
[tool.dump]
command = ['./bin/dump']
[telemetry.copy]
kind = 'file'
destination = '~/project/telemetry.jsonl'
";

#[track_caller]
fn assert_clean(place: &str, text: &str) {
    for secret in SECRETS {
        let line = text.split(['\n', '\0']).find(|line| line.contains(secret));
        assert_eq!(line, None, "in {place}");
    }
}

fn add_secrets(test_box: &mut TestBox, proxy_url: &str) {
    let login = format!("me:{PASSWORD}");
    for (name, value) in [("QUERY_KEY", QUERY_KEY), ("LOGIN", &login), ("HTTPS_PROXY", proxy_url)] {
        test_box.variables.push((name.into(), value.into()));
    }
    aws::write_profile(test_box, aws::SECRET_KEY, Some(aws::TOKEN));
}

#[test]
fn no_reply_file_environment_or_log_holds_a_secret() {
    let mut test_box = test_box();
    let web = Fixture::web(&test_box);
    let tinyproxy = proxy::tinyproxy(&test_box);
    add_secrets(&mut test_box, &proxy::url(&tinyproxy, proxy::PASSWORD));
    let hosts = ["api.test", "other.test", "git.test", S3].map(|name| (name, web.port));
    connect(&test_box, &hosts, &format!("{CREDENTIAL}{}{TABLES}", aws::CREDENTIAL));
    let dump = include_str!("../../fixtures/clients/dump.sh");
    test_box.write("bin/dump", dump).write("project/dump.sh", dump);
    test_box
        .variables
        .push(("PATH".into(), format!("{}:/usr/bin:/bin", test_box.at("bin").display())));

    let mut running = test_box.start();
    for request in [
        r#"-H "x-api-key: $API_KEY" https://api.test/PAGE"#,
        r#""https://other.test/PAGE?key=$QUERY_KEY""#,
        r#"-u "me:$LOGIN" https://git.test/PAGE"#,
        &format!("https://{S3}/PAGE"),
    ] {
        for version in ["--http1.1", "--http2"] {
            let mut fetch = |page| {
                running.ask(&format!("curl -sSi {version} {} 2>&1", request.replace("PAGE", page)))
            };
            let reflected = fetch("reflect");
            let refused = fetch("admin");
            assert_clean(request, &format!("{reflected}{refused}"));
            // Once in a header and once in the body.
            assert_eq!(reflected.matches("[REDACTED]").count(), 2, "{reflected}");
            assert!(refused.contains(NO_ADMIN_TEXT), "{refused}");
        }
    }
    let received = test_box.read("servers/web.log");
    for secret in [KEY, QUERY_KEY, ENCODED_LOGIN, aws::TOKEN] {
        assert!(received.contains(secret), "{secret} was never used");
    }

    for (sandbox, command) in
        [("agent", "(. ./dump.sh)"), ("shell", "bash dump.sh"), ("tool", "dump")]
    {
        running.send(format!("{command}; echo END OF $((6 * 7))\n"));
        let seen = running.expect("END OF 42\n[0]\n");
        for sign in
            ["\nAPI_KEY=strands_box_", "\0API_KEY=strands_box_", "root:x:0:0", "trust/cert.pem\n"]
        {
            assert!(seen.contains(sign), "the dump of the {sandbox} lacks {sign:?}");
        }
        assert_eq!(seen.contains("Tides\n"), sandbox != "tool", "the project in the {sandbox}");
        assert_clean(sandbox, &seen);
    }

    assert_clean("the launcher's output", &running.finish().stderr);
    assert_clean("the log", test_box.bulkhead("log", &["--json"]).ok());
    assert_clean(
        "the box's folder",
        test_box.outside("find . ../state -type f -exec cat {} +").ok(),
    );
}

#[test]
fn a_redirect_does_not_take_the_secret_along() {
    let (test_box, web) = web_box(CREDENTIAL);
    let follow = |target: &str| {
        test_box.shell(&format!(
            r#"curl -sSL -H "x-api-key: $API_KEY" 'https://api.test/redirect?{target}'"#
        ))
    };
    let elsewhere = follow("https://other.test/reflect");
    assert!(elsewhere.never_shows(KEY).ok().contains("strands_box_"), "{}", elsewhere.stdout);
    let plain = follow("http://api.test/reflect");
    assert!(
        plain.ok().contains("credential not permitted on a plaintext request"),
        "{}",
        plain.stdout
    );
    let had_key: Vec<_> = web.header("x-api-key").iter().map(|key| key == KEY).collect();
    assert_eq!(had_key, [true, false, true]);
}
