//! Who may use a credential, and secrets that are kept in files.

use serde_json::json;

use crate::harness::{BASH_AGENT, KEY, Mock, Running, TestBox, binary};

const POST: &str = r#"curl -sS -d '{}' -H "x-api-key: $MODEL_KEY" https://model.test/v1/messages"#;

/// `./run SCRIPT` evaluates a script as `tool.run`.
fn site(change: impl Fn(String) -> String) -> (TestBox, Mock) {
    let mut site = TestBox::new();
    let mock = Mock::start(&mut site, &json!({ "steps": [], "final": "HELLO" }));
    site.write("bin/run", "#!/bin/bash\neval \"$1\"\n").write("project/post", POST);
    site.variables.push(("PATH".into(), format!("{}:/usr/bin:/bin", site.at("bin").display())));
    let tool = "[tool.run]\ncommand = ['run']\nview = true\n";
    site.config(&format!("{BASH_AGENT}{tool}{}", change(mock.tables())));
    site.also(&[&Mock::permit("model.test")]);
    (site, mock)
}

#[test]
fn only_its_holder_can_use_a_credential() {
    let ways = [("agent", ". ./post"), ("shell", "bash post"), ("tool.run", "run '. ./post'")];
    for (holder, _) in ways {
        let (site, _mock) = site(|tables| format!("{tables}secret.holders = ['{holder}']\n"));
        for (caller, script) in ways {
            let ran = site.agent(script);
            assert_eq!(
                ran.stdout.contains("HELLO"),
                caller == holder,
                "{caller} of {holder}: {}",
                ran.stderr
            );
            if caller != holder {
                ran.says("whose `secret.holders` does not name this caller");
            }
        }
        assert_eq!(Mock::requests(&site).len(), 1);
        site.assert_logged(&[&format!(
            "permit {holder} http:request model.test:443/v1/messages model.test"
        )]);
    }
}

#[test]
fn a_caller_that_a_network_rule_names_has_a_network_and_a_tmp_of_its_own() {
    let (site, _mock) = site(|tables| tables);
    let only_tools = r#"@id("only_tools") forbid (principal, action == Box::Action::"net:connect", resource)
        unless { context.input.caller like "tool.*" };"#;
    let compare = "touch /tmp/mark; run \"ls /tmp/mark && test $(readlink /proc/self/ns/net | tr -dc 0-9) = \\$(readlink /proc/self/ns/net | tr -dc 0-9)\"";
    let mut running = site.start();
    assert_eq!(running.ask(compare), "/tmp/mark\n[0]");
    site.also(&[&Mock::permit("model.test"), only_tools]);
    let reload = ["policy", "reload", "--config", "box.toml"];
    Running::start(site.host(binary()).args(reload))
        .finish()
        .exits(1)
        .says("now names the caller tool.run");
    running.finish().ok();

    site.shell(compare).exits(2);
    site.shell(POST).says("[policy: only_tools]");
    assert!(Mock::requests(&site).is_empty());
    assert!(site.shell("run '. ./post'").ok().contains("HELLO"));
}

#[test]
fn a_secret_file_is_read_at_each_request_and_by_nothing_in_the_box() {
    let from_file = "'file://project/keys/token'\nsecret.env = 'MODEL_KEY'";
    let (site, _mock) = site(|tables| {
        tables.replace("\"env://MODEL_KEY\"", from_file)
            + "[tool.head]\ncommand = ['head']\nfilesystem.read = ['project']\n"
    });
    site.write("project/keys/token", "one\ntwo\n").shell("true").exits(1).says("has several lines");
    site.write("project/keys/token", &format!("\u{feff}{KEY}\r\n"));
    let mut running = site.start();
    assert!(running.ask(POST).contains("HELLO"));

    site.write("project/keys/new", "renewed-key\n").outside("mv keys/new keys/token").ok();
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
    site.outside("grep -x renewed-key keys/token && rm keys/token").ok();
    assert_eq!(running.ask(POST), "blocked by egress control[0]");
    running.finish().says("its secret cannot be read");
    let keys: Vec<_> =
        Mock::requests(&site).iter().map(|request| request["auth"]["x-api-key"].clone()).collect();
    assert_eq!(keys, [KEY, "renewed-key"]);
}
