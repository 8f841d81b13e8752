//! The gateway's AWS signatures (Signature Version 4), as checked by botocore.

use serde_json::json;

use super::servers::{FOLDER, Fixture};
use super::{BEDROCK, LAMBDA, NO_ADMIN_TEXT, S3, connect, test_box};
use crate::harness::{Sink, TestBox, certify, eventually};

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

/// A `credential_process` whose keys last for `seconds`.
fn write_process(test_box: &TestBox, seconds: u32) {
    let keys = format!(
        r#""AccessKeyId": "{KEY_ID}", "SecretAccessKey": "{SECRET_KEY}", "SessionToken": "{TOKEN}""#
    );
    let script = format!(
        "#!/bin/sh\necho >>~/runs; printf '{{\"Version\": 1, {keys}, \"Expiration\": \"%s\"}}' $(date -ud '{seconds} seconds' +%FT%TZ)"
    );
    test_box.write("bin/keys", &script).write(".aws/credentials", "");
    test_box.write(
        ".aws/config",
        "\u{feff}; Mine\r\n[profile tides]\r\ncredential_process = ~/bin/keys\r\n",
    );
}

#[test]
fn a_credential_process_runs_again_only_when_its_keys_expire() {
    let (test_box, _server) = aws_box(Some(TOKEN));
    let call = format!("curl -fsS https://{S3}/a");
    write_process(&test_box, 3600);
    test_box.shell(&format!("{call} && {call}")).ok();
    assert_eq!(test_box.read("runs").len(), 1);
    write_process(&test_box, 30);
    let mut running = test_box.start();
    eventually("it has run again", || {
        running.ask(&call).contains("us-east-1/s3") && test_box.read("runs").len() > 2
    });
}

#[test]
fn a_role_and_an_sso_session_are_asked_for_in_the_profiles_region() {
    let (test_box, server) = aws_box(Some(TOKEN));
    let aws = Sink::answering(|request| {
        let role = format!(
            "<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>{KEY_ID}</AccessKeyId><SecretAccessKey>{SECRET_KEY}</SecretAccessKey>\
             <SessionToken>{TOKEN}</SessionToken><Expiration>2099-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>"
        );
        let keys = json!({ "accessKeyId": "AKIDSSO", "secretAccessKey": "sso", "sessionToken": "sso", "expiration": 4_000_000_000_000_u64 });
        (
            200,
            if request.head.contains("/federation/") {
                json!({ "roleCredentials": keys }).to_string()
            } else {
                role
            },
        )
    });
    let [sts, portal] = ["sts.eu-north-1.amazonaws.com", "portal.sso.eu-west-3.amazonaws.com"];
    test_box.outside("cp ../servers/root.pem ../first.pem").ok();
    certify(&test_box, FOLDER, &[sts, portal]);
    let front = Fixture::tls_front(&test_box, aws.port);
    test_box.outside("cat ../first.pem >>../servers/root.pem").ok();
    connect(&test_box, &[(S3, server.port), (sts, front.port), (portal, front.port)], CREDENTIAL);
    test_box.write(".aws/credentials", "").write(
        ".aws/config",
        "[profile tides]\nregion = eu-north-1\nrole_arn = arn:aws:iam::1:role/tides\nsource_profile = me\n\
         [profile me]\nsso_session = work\nsso_account_id = 1\nsso_role_name = Me\n\
         [sso-session work]\nsso_region = eu-west-3\nsso_start_url = https://work.test/start\n",
    );
    let call = format!("curl -fsS https://{S3}/a");
    test_box.shell(&call).exits(1).says("run `aws sso login --profile tides` outside the box");
    let token = r#"{"accessToken": "sso-token", "expiresAt": "2099-01-01T00:00:00Z"}"#;
    test_box.outside(&format!("mkdir -p ~/.aws/sso/cache; echo '{token}' >~/.aws/sso/cache/$(printf work | sha1sum | cut -c-40).json")).ok();
    test_box.shell(&call).ok();
    assert_eq!(
        [aws.received("sso-token").len(), aws.received("credential=akidsso/").len()],
        [1, 1]
    );
    assert_eq!(aws.received("/eu-north-1/sts/").len(), 1);
}

#[test]
fn a_profile_that_gives_no_keys_stops_the_start_and_quotes_nothing() {
    let (mut test_box, _server) = aws_box(None);
    test_box.variables.push(("BULKHEAD_HELPER_TIMEOUT".into(), "2000".into()));
    test_box.write(".aws/credentials", "");
    for (settings, said) in [
        ("region = eu-west-1".to_owned(), "the AWS profile tides has no keys"),
        (SECRET_KEY.into(), "could not parse profile file"),
        (
            format!("credential_process = echo {SECRET_KEY} | tee /dev/stderr; false"),
            "the AWS profile tides gave no keys",
        ),
        ("credential_process = sleep 60".into(), "the AWS profile tides did not answer within 2s"),
    ] {
        test_box.write(".aws/config", &format!("[profile tides]\n{settings}\n"));
        test_box.shell("true").exits(1).says(said).never_shows(SECRET_KEY);
    }
    // A box could have written either of these.
    test_box.write("project/keys", "#!/bin/sh\ntouch ~/ran");
    let role = "[profile tides]\nrole_arn = a\nsource_profile = b\n[profile b]\ncredential_process = ~/project/keys";
    test_box.write(".aws/config", role).shell("true").exits(1).says("the box can change");
    test_box.variables.push(("AWS_CONFIG_FILE".into(), "project/aws".into()));
    test_box.write("project/aws", "[profile tides]\ncredential_process = touch ~/ran\n");
    test_box.shell("true").exits(1).says("has `credential_process`, and the box can write it");
    assert!(!test_box.has("ran"));
}

#[test]
fn the_clients_signing_name_is_kept_and_its_content_md5_is_signed() {
    let (test_box, server) = aws_box(None);
    let call = format!(
        "curl -sS --aws-sigv4 aws:amz:eu-west-1:other -u a:b -H 'content-md5: DMF1ucDxtqgxw5niaXcmYQ==' -d a https://{LAMBDA}/a"
    );
    assert_eq!(test_box.shell(&call).ok(), "eu-west-1/other /a 1\n");
    assert!(server.header("authorization")[0].contains("content-md5;"));
}
