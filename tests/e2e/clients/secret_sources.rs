//! A secret that a program prints.

use super::servers::Fixture;
use super::{connect, test_box};
use crate::harness::{KEY, TestBox};

const CALL: &str = r#"curl -s --oauth2-bearer "$TOKEN" -d a https://api.test/echo"#;

/// `script` is the source's program, and `keys` go into its table.
fn with_source(script: &str, keys: &str, reference: &str) -> (TestBox, Fixture) {
    let test_box = test_box();
    let web = Fixture::web(&test_box);
    test_box.write("bin/vault", &format!("#!/bin/sh\n{script}"));
    let tables = format!(
        "[secret-source.vault]\nprotocol = 'box.secret-source.v1'\ncommand = ['~/bin/vault', '--item={{ref}}']\n{keys}\n\
         [egress.api]\ndestinations = ['api.test']\nsecret = {{ ref = 'vault://{reference}', env = 'TOKEN' }}"
    );
    connect(&test_box, &[("api.test", web.port)], &tables);
    (test_box, web)
}

#[test]
fn it_runs_once_outside_with_only_its_variables_and_its_files_are_hidden() {
    let script = r#"(echo "$1 $(pwd) $VAULT_HOST $VAULT_PIN $OTHER."; cat) >>~/calls; cat ~/project/vault/key; echo"#;
    let keys = "pass-env = ['VAULT_H*']\npass-secret-env = ['VAULT_PIN']\ndeny = ['~/project/vault', '~/project/absent']";
    let (mut test_box, web) = with_source(script, keys, "my key; $(id)");
    test_box.variables.extend(
        [("VAULT_HOST", "a"), ("VAULT_PIN", "b"), ("OTHER", "c")]
            .map(|(name, value)| (name.into(), value.into())),
    );
    test_box.write("project/vault/key", KEY);
    let output = test_box.shell(&format!("{CALL}; {CALL}; env >&2; cat vault/key"));
    assert_eq!(output.never_shows(KEY).never_shows("VAULT_").exits(1).stdout, "aa");
    assert_eq!(web.header("authorization"), [0, 1].map(|_| format!("Bearer {KEY}")));
    assert_eq!(test_box.read("calls"), "--item=my key; $(id) / a b .\n");
}

#[test]
fn a_field_of_a_json_object_is_picked() {
    let (test_box, web) = with_source(
        &format!(r#"echo '{{"user": "me", "key": "{KEY}"}}'"#),
        "output = 'json'",
        "api#key",
    );
    test_box.shell(CALL).ok();
    assert_eq!(web.header("authorization"), [format!("Bearer {KEY}")]);
}

#[test]
fn a_failure_stops_the_start_and_shows_no_output() {
    let print = format!("echo {KEY}; echo {KEY} >&2");
    for (script, reference, said) in [
        (format!("{print}; exit 3"), "api", "`[secret-source.vault]` has failed with status 3"),
        (format!("{print}; {print}"), "api", "printed nothing, or several lines"),
        (print.clone(), "api#key", "printed no JSON object with the string `key`"),
        (format!("{print}; head -c 2000000 /dev/zero"), "api", "has printed more than 1 MiB"),
        (format!("{print}; sleep 60"), "api", "`[secret-source.vault]` did not answer within 2s"),
        (print.clone(), "--help", "starts with `-`"),
    ] {
        let (mut test_box, _web) = with_source(&script, "", reference);
        test_box.variables.push(("BULKHEAD_HELPER_TIMEOUT".into(), "2000".into()));
        test_box.shell("touch started").exits(1).says(said).never_shows(KEY);
        assert!(!test_box.has("project/started"));
    }
}

#[test]
fn a_program_or_script_that_the_box_could_change_is_not_run() {
    let (test_box, _web) = with_source("touch ~/ran; echo key", "", "api");
    test_box.outside("cp ../bin/vault .; ln -s ../project/vault ../bin/link").ok();
    let config = test_box.read("box.toml");
    for command in [
        "'~/project/vault'",
        "'~/bin/link'",
        &format!("'/bin/sh', {:?}", test_box.at("project/vault")),
    ] {
        test_box.write("box.toml", &config.replace("'~/bin/vault'", command));
        test_box.shell("true").exits(1).says("the box can change that");
        assert!(!test_box.has("ran"));
    }
}
