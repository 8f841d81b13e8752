//! The gateway, with curl and Python as clients.

use serde_json::json;

use crate::harness::{BASH_AGENT, KEY, Mock, TestBox};

const POST: &str = r#"curl -sS -d '{}' -H "x-api-key: $MODEL_KEY""#;

fn test_box(rules: &[&str]) -> (TestBox, Mock) {
    let mut test_box = TestBox::new();
    let mock = Mock::start(&mut test_box, &json!({ "steps": [], "final": "HELLO" }));
    test_box.config(&format!("{BASH_AGENT}{}", mock.tables())).also(rules);
    (test_box, mock)
}

#[test]
fn the_placeholder_becomes_the_key_at_its_destination_alone() {
    let (test_box, _mock) = test_box(&[&Mock::permit("model.test"), &Mock::permit("other.test")]);
    let output = test_box.shell(&format!(
        "echo $MODEL_KEY; {POST} https://model.test/v1/messages https://other.test/v1/messages"
    ));
    let placeholder = output.never_shows(KEY).ok().lines().next().unwrap();
    assert!(placeholder.starts_with("strands_box_") && output.stdout.contains("HELLO"));
    let keys: Vec<_> = Mock::requests(&test_box)
        .iter()
        .map(|request| request["auth"]["x-api-key"].clone())
        .collect();
    assert_eq!(keys, [KEY, placeholder]);
    test_box.assert_logged(&[
        "permit agent net:connect model.test:443 model.test",
        "permit agent http:request model.test:443/v1/messages model.test",
    ]);
}

#[test]
fn python_trusts_the_runs_authority_and_each_run_has_a_new_one() {
    let (test_box, _mock) = test_box(&[&Mock::permit("other.test")]);
    let fetch = r#"python3 -c 'import urllib.request as u; print(len(u.urlopen("https://other.test/bytes/70000").read()))'"#;
    assert_eq!(test_box.agent(fetch).ok(), "70000\n");
    let first = test_box.read("state/trust/cert.pem");
    test_box.agent("true").ok();
    assert_ne!(test_box.read("state/trust/cert.pem"), first);
}

#[test]
fn large_bodies_and_plain_http_pass() {
    let (test_box, _mock) = test_box(&[&Mock::permit("other.test")]);
    let output = test_box.shell(
        "curl -sS https://other.test/bytes/40000000 | wc -c; curl -sS http://other.test/bytes/5; echo
         head -c 20000000 /dev/zero >/tmp/big; curl -sSo /dev/null --data-binary @/tmp/big https://other.test/up",
    );
    assert_eq!(output.ok(), "40000000\nxxxxx\n");
    assert_eq!(Mock::requests(&test_box)[0]["size"], 20_000_000);
}

#[test]
fn a_refused_request_never_reaches_the_server() {
    let no_admin = r#"@id("no_admin") @description("Not the admin pages.")
        forbid (principal, action == Box::Action::"http:request", resource) when { context.input.path like "/admin*" };"#;
    let (test_box, _mock) =
        test_box(&[&Mock::permit("model.test"), &Mock::permit("wrong.test"), no_admin]);
    test_box
        .shell(&format!("{POST} https://other.test/"))
        .says("on 'other.test:443' [default-deny]");
    test_box
        .shell(&format!("{POST} --path-as-is https://model.test/v1/../admin"))
        .says("[policy: no_admin]: Not the admin pages.");
    for (request, reply) in [
        ("curl -s -H 'x-api-key: guess' https://model.test/".into(), "blocked by egress control"),
        (format!("{POST} http://model.test/"), "credential not permitted on a plaintext request"),
        (format!("{POST} -H 'Host: other.test' https://model.test/"), "request authority rejected"),
        (format!("{POST} https://wrong.test/ 2>&1"), "no reply from wrong.test:443"),
    ] {
        let output = test_box.shell(&request);
        assert!(output.stdout.contains(reply), "{request}: {}{}", output.stdout, output.stderr);
    }
    assert_eq!(Mock::requests(&test_box), Vec::<serde_json::Value>::new());
}

#[test]
fn reading_a_file_can_close_the_network() {
    let offline = r#"@id("offline") forbid (principal, action == Box::Action::"net:connect", resource)
        when temporal { formerly within 1h Box::Action::"fs:read"::response{
          input.path: "~/project/scratch.txt", input.operation: Box::FsReadOperation::"read_content" } };"#;
    let (test_box, _mock) = test_box(&[&Mock::permit("other.test"), offline]);
    test_box.shell("ls -l; curl -s https://other.test/before; read -r <scratch.txt; curl -s https://other.test/after")
        .says("[policy: offline]");
    let paths: Vec<_> =
        Mock::requests(&test_box).iter().map(|request| request["path"].clone()).collect();
    assert_eq!(paths, ["/before"]);
}

#[test]
fn a_wrong_field_is_refused_with_its_cause() {
    let test_box = TestBox::new();
    for (keys, cause) in [
        ("destinations = ['a.test']", "does not say where its value is"),
        ("destinations = ['*']\nform = 'a'", "`[fields.a]` destination \"*\" is refused"),
        ("destinations = ['a.test']\njson = 'amount'", "not a JSON pointer"),
        ("destinations = ['a.test']\nform = 'a'\nscale = 0.01", "not a whole number from 1 to"),
    ] {
        test_box
            .config(&format!("{BASH_AGENT}[fields.a]\n{keys}\n"))
            .shell("true")
            .exits(1)
            .says(cause)
            .says("--> box.toml:");
    }
}

#[test]
fn curl_gets_basic_authentication_and_a_query_key_from_its_placeholder() {
    let (mut test_box, mock) = test_box(&[&Mock::permit("model.test")]);
    let place = |test_box: &TestBox, keys: &str| {
        test_box.config(&format!(
            "{BASH_AGENT}{}",
            mock.tables().replace("secret.header = \"x-api-key\"", keys)
        ));
    };
    place(&test_box, "secret.placement = 'query_param'\nsecret.param = 'key'");
    test_box.shell(r#"curl -s "https://model.test/a?key=$MODEL_KEY&b=1""#).ok();
    place(&test_box, "secret.placement = 'basic_auth'");
    test_box.shell("true").exits(1).says("is `user:password`").never_shows(KEY);
    test_box.variables = vec![("MODEL_KEY".into(), "me:hunter2".into())];
    test_box.shell(r#"curl -su "anyone:$MODEL_KEY" https://model.test/b"#).ok();
    let requests = Mock::requests(&test_box);
    assert_eq!(requests[0]["path"], format!("/a?b=1&key={KEY}"));
    assert_eq!(requests[1]["auth"]["authorization"], "Basic bWU6aHVudGVyMg==");
    test_box.outside(&format!("grep -rlE '{KEY}|hunter2' ../state")).exits(1);

    for (keys, cause) in [
        ("secret.placement = 'query_param'", "param"),
        ("secret.param = 'key'", "does not go with the placement \"header\""),
    ] {
        place(&test_box, keys);
        test_box.shell("true").exits(1).says(cause);
    }
}
