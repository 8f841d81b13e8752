//! The gateway's AWS signatures (Signature Version 4), as checked by botocore.

use super::servers::Fixture;
use super::{BEDROCK, LAMBDA, NO_ADMIN_TEXT, S3, connect, test_box};
use crate::harness::TestBox;

const KEY_ID: &str = "AKIDTESTER";
pub const SECRET_KEY: &str = "fake/aws+secret-key-3b9a";
pub const TOKEN: &str = "fake/aws+session-token-d41c==";

pub const CREDENTIAL: &str =
    "[egress.aws]\ndestinations = ['*.amazonaws.com']\nsecret.ref = 'aws://tides'\n";

/// Gives the operator the profile `tides`, after one that must not be used.
pub fn write_profile(test_box: &TestBox, secret_key: &str, token: Option<&str>) {
    let token = token.map(|token| format!("aws_session_token = {token}\n")).unwrap_or_default();
    test_box.write(
        ".aws/credentials",
        &format!(
            "[default]\naws_access_key_id = AKIDOTHER\naws_secret_access_key = other\n\n\
             [tides]\naws_access_key_id = {KEY_ID}\naws_secret_access_key = {secret_key}\n{token}"
        ),
    );
}

fn aws_box(token: Option<&str>) -> (TestBox, Fixture) {
    let test_box = test_box();
    let keys: Vec<_> = [KEY_ID, SECRET_KEY].into_iter().chain(token).collect();
    let server =
        Fixture::start(&test_box, "sigv4", include_str!("../../fixtures/servers/sigv4.py"), &keys);
    write_profile(&test_box, SECRET_KEY, token);
    connect(
        &test_box,
        &[BEDROCK, LAMBDA, S3, "other.test"].map(|name| (name, server.port)),
        CREDENTIAL,
    );
    (test_box, server)
}

fn boto3_is_accepted(token: Option<&str>) {
    let (test_box, _server) = aws_box(token);
    test_box.write("project/client.py", include_str!("../../fixtures/clients/use_boto3.py"));
    let output = test_box.shell("python3 client.py");
    assert_eq!(
        output.never_shows(SECRET_KEY).ok().lines().collect::<Vec<_>>(),
        [
            "us-east-1/s3 /a%20b/%C3%A9%2B%281%29%3D%26%25~%2A.txt 4",
            "us-east-1/s3 /a//b/ 0",
            "us-east-1/s3 /large 20000000",
            "us-east-1/s3 /a?versionId=x%2Fy%20z%2B%3D 0",
            "eu-west-1/lambda /2015-03-31/functions/tides%3Alive/invocations 17",
        ]
    );
}

#[test]
fn boto3_is_accepted_with_long_term_keys() {
    boto3_is_accepted(None);
}

#[test]
fn boto3_is_accepted_with_a_session_token() {
    boto3_is_accepted(Some(TOKEN));
}

#[test]
fn curl_is_accepted_without_signing_anything() {
    let (test_box, _server) = aws_box(Some(TOKEN));
    let json = r#"--json '{"max_tokens": 5}'"#;
    let cases = [
        (json, BEDROCK, "/model/vendor.model-v1:0/invoke", "us-west-2/bedrock", 17),
        (json, BEDROCK, "/model/arn%3Aaws%3Aa%2Fb/converse", "us-west-2/bedrock", 17),
        ("-T - -X POST <README.md", BEDROCK, "/without/length", "us-west-2/bedrock", 6),
        ("", BEDROCK, "/models?z=1&a=b%20c&a=a&empty=&bare&path=x/y", "us-west-2/bedrock", 0),
        ("-H 'x-amz-meta-a:  b   c' -H 'x-amz-meta-a: d'", S3, "/?list-type=2", "us-east-1/s3", 0),
        ("-H 'x-amz-security-token: forged' -H 'x-amz-date: 1'", S3, "/a", "us-east-1/s3", 0),
        ("-T README.md", S3, "/a%20b/%C3%A9%2B.txt", "us-east-1/s3", 6),
        ("-T README.md", S3, "/year=2026/report(1).txt", "us-east-1/s3", 6),
    ];
    let mut running = test_box.start();
    for version in ["--http1.1", "--http2"] {
        for (options, host, target, scope, length) in cases {
            let answer =
                running.ask(&format!("curl -sSi {version} {options} 'https://{host}{target}'"));
            // A key is sent as S3 spells it when it checks a signature.
            let sent = target.replace("year=2026/report(1)", "year%3D2026/report%281%29");
            let verified = format!("etag: {scope} {sent} {length}\r\n");
            assert!(answer.contains(&verified), "{version} {options} {target}: {answer}");
        }
    }
}

#[test]
fn the_server_rejects_a_signature_by_another_key() {
    let (test_box, _server) = aws_box(None);
    write_profile(&test_box, "another-secret-key", None);
    let output = test_box.shell(&format!("curl -sS https://{S3}/a"));
    assert!(output.ok().starts_with("another signature"), "{}", output.stdout);
}

#[test]
fn only_permitted_https_requests_to_the_destinations_are_signed() {
    let (test_box, server) = aws_box(Some(TOKEN));
    test_box.shell(&format!("curl -sS https://{S3}/admin")).says(NO_ADMIN_TEXT);
    let plain = test_box.shell(&format!("curl -sS http://{S3}/a"));
    assert!(
        plain.ok().contains("credential not permitted on a plaintext request"),
        "{}",
        plain.stdout
    );
    server.assert_untouched();
    assert_eq!(test_box.shell("curl -sS https://other.test/a").ok(), "no signature\n");
    assert_eq!(server.header("x-amz-security-token"), [""]);
}
