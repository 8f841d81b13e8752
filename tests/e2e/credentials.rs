//! Who may use a credential, and secrets that are kept in files.

use serde_json::json;

use crate::harness::{BASH_AGENT, KEY, Mock, Running, TestBox, binary};

const POST: &str = r#"curl -sS -d '{}' -H "x-api-key: $MODEL_KEY" https://model.test/v1/messages"#;

/// `./run SCRIPT` evaluates a script as `tool.run`.
fn test_box(change: impl Fn(String) -> String) -> (TestBox, Mock) {
    let mut test_box = TestBox::new();
    let mock = Mock::start(&mut test_box, &json!({ "steps": [], "final": "HELLO" }));
    test_box.write("bin/run", "#!/bin/bash\neval \"$1\"\n").write("project/post", POST);
    test_box
        .variables
        .push(("PATH".into(), format!("{}:/usr/bin:/bin", test_box.at("bin").display())));
    let tool = "[tool.run]\ncommand = ['run']\nview = true\n";
    test_box.config(&format!("{BASH_AGENT}{tool}{}", change(mock.tables())));
    test_box.also(&[&Mock::permit("model.test")]);
    (test_box, mock)
}

#[test]
fn only_its_holder_can_use_a_credential() {
    let ways = [("agent", ". ./post"), ("shell", "bash post"), ("tool.run", "run '. ./post'")];
    for (holder, _) in ways {
        let (test_box, _mock) =
            test_box(|tables| format!("{tables}secret.holders = ['{holder}']\n"));
        for (caller, script) in ways {
            let output = test_box.agent(script);
            assert_eq!(
                output.stdout.contains("HELLO"),
                caller == holder,
                "{caller} of {holder}: {}",
                output.stderr
            );
            if caller != holder {
                output.says("whose `secret.holders` does not name this caller");
            }
        }
        assert_eq!(Mock::requests(&test_box).len(), 1);
        test_box.assert_logged(&[&format!(
            "permit {holder} http:request model.test:443/v1/messages model.test"
        )]);
    }
}

#[test]
fn a_caller_that_a_network_rule_names_has_a_network_and_a_tmp_of_its_own() {
    let (test_box, _mock) = test_box(|tables| tables);
    let only_tools = r#"@id("only_tools") forbid (principal, action == Box::Action::"net:connect", resource)
        unless { context.input.caller like "tool.*" };"#;
    let compare = "touch /tmp/mark; run \"ls /tmp/mark && test $(readlink /proc/self/ns/net | tr -dc 0-9) = \\$(readlink /proc/self/ns/net | tr -dc 0-9)\"";
    let mut running = test_box.start();
    assert_eq!(running.ask(compare), "/tmp/mark\n[0]");
    test_box.also(&[&Mock::permit("model.test"), only_tools]);
    let reload = ["policy", "reload", "--config", "box.toml"];
    Running::start(test_box.host(binary()).args(reload))
        .finish()
        .exits(1)
        .says("now names the caller tool.run");
    running.finish().ok();

    test_box.shell(compare).exits(2);
    test_box.shell(POST).says("[policy: only_tools]");
    assert!(Mock::requests(&test_box).is_empty());
    assert!(test_box.shell("run '. ./post'").ok().contains("HELLO"));
}

#[test]
fn a_secret_file_is_read_at_each_request_and_by_nothing_in_the_box() {
    let from_file = "'file://project/keys/token'\nsecret.env = 'MODEL_KEY'";
    let (test_box, _mock) = test_box(|tables| {
        tables.replace("\"env://MODEL_KEY\"", from_file)
            + "[tool.head]\ncommand = ['head']\nfilesystem.read = ['project']\n"
    });
    test_box
        .write("project/keys/token", "one\ntwo\n")
        .shell("true")
        .exits(1)
        .says("has several lines");
    test_box.write("project/keys/token", &format!("\u{feff}{KEY}\r\n"));
    let mut running = test_box.start();
    assert!(running.ask(POST).contains("HELLO"));

    test_box.write("project/keys/new", "renewed-key\n").outside("mv keys/new keys/token").ok();
    running.ask(POST);
    for script in [
        "cat keys/token",
        "head keys/token",
        "ln keys/token t",
        "mv keys k",
        "echo mine >keys/token",
    ] {
        let answer = running.ask(script);
        assert!(!answer.ends_with("[0]") && !answer.contains("renewed-key"), "{script}: {answer}");
    }
    test_box.outside("grep -x renewed-key keys/token && rm keys/token").ok();
    assert_eq!(running.ask(POST), "blocked by egress control[0]");
    running.finish().says("its secret cannot be read");
    let keys: Vec<_> = Mock::requests(&test_box)
        .iter()
        .map(|request| request["auth"]["x-api-key"].clone())
        .collect();
    assert_eq!(keys, [KEY, "renewed-key"]);
}
