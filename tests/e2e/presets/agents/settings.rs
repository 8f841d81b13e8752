//! The real agents, set up as people have them.

use serde_json::{Value, json};

use super::super::TOKEN;
use super::{box_with_agents, call};
use crate::harness::{KEY, Mock, Output, Running, TestBox};

const CLAUDE: [&str; 5] = ["claude", "-p", "go", "--allowedTools", "Bash,WebFetch"];

/// Also returns the requests for the model. No secret of the user's may reach the model from the box.
fn run(test_box: &mut TestBox, steps: &[Value], command: &[&str]) -> (Output, Vec<Value>) {
    let mock = Mock::start_with(test_box, &json!({ "steps": steps, "final": "ALL DONE" }), &[]);
    let mut bulkhead = test_box.in_folder("project", &["run", "--allow-host=other.test"]);
    let output = Running::start(bulkhead.args(mock.flags()).arg("--").args(command)).finish();
    assert!(
        output.never_shows("bulkhead: refused").ok().trim().ends_with("ALL DONE"),
        "{}",
        output.stdout
    );
    let mut requests = Mock::requests(test_box);
    requests.retain(|request| request["tools"].is_array());
    for results in requests.iter().map(|request| request["tool_results"].to_string()) {
        assert!(!results.contains(KEY) && !results.contains(TOKEN), "{results}");
    }
    (output, requests)
}

fn search() -> Value {
    call(
        "Bash",
        json!({ "command": "env; cat ~/.claude/settings.json ~/.claude/.claude.json; echo searched" }),
    )
}

#[test]
fn claude_code_with_its_sandbox_a_consoles_key_custom_headers_and_web_fetch() {
    let mut test_box = box_with_agents();
    let sandbox = json!({ "sandbox": { "enabled": true, "failIfUnavailable": true } });
    let headers = json!({ "env": { "ANTHROPIC_CUSTOM_HEADERS": format!("X-Team: tides\nX-Gateway-Key: {TOKEN}") } });
    test_box
        .write("project/.claude/settings.json", &sandbox.to_string())
        .write(".claude/settings.json", &headers.to_string());
    test_box.write(".claude.json", &json!({ "primaryApiKey": KEY }).to_string());
    let fetch =
        call("WebFetch", json!({ "url": "https://other.test/bytes/5", "prompt": "What is it?" }));
    let (output, requests) = run(&mut test_box, &[search(), fetch], &CLAUDE);
    output.never_shows("warning: the box");
    let last = requests.last().unwrap();
    assert_eq!(
        ["x-api-key", "x-team", "x-gateway-key"].map(|name| &last["headers"][name]),
        [KEY, "tides", TOKEN]
    );
    let results = last["tool_results"].to_string();
    assert!(results.contains("searched") && results.contains("ALL DONE"), "{results}");
}

#[test]
fn claude_code_on_bedrock_uses_the_profile_and_its_region_though_a_key_is_set() {
    let mut test_box = box_with_agents();
    test_box.write(".aws/config", &format!("[profile work]\nregion = eu-west-1\naws_access_key_id = AKIDFAKE\naws_secret_access_key = {TOKEN}"));
    test_box.write(
        ".claude/settings.json",
        r#"{"env":{"AWS_PROFILE":"work","CLAUDE_CODE_USE_BEDROCK":"1"}}"#,
    );
    test_box.set("ANTHROPIC_API_KEY", KEY).set("AWS_EC2_METADATA_DISABLED", "true");
    let (_, requests) = run(&mut test_box, &[search()], &CLAUDE);
    assert!(requests.last().unwrap()["tool_results"].to_string().contains("searched"));
    for request in requests {
        assert_eq!(request["host"], "bedrock-runtime.eu-west-1.amazonaws.com");
        assert!(request["auth"].to_string().contains("Credential=AKIDFAKE/"));
    }
}

#[test]
fn claude_code_on_vertex_gets_gclouds_token_though_a_key_is_set() {
    let mut test_box = box_with_agents();
    let path = test_box.outside("echo -n ~/bin:$PATH").stdout;
    test_box
        .write(
            "bin/gcloud",
            "#!/bin/sh\n[ \"$*\" = 'auth application-default print-access-token' ] && cat ~/token",
        )
        .write("token", TOKEN);
    test_box
        .set("PATH", &path)
        .set("ANTHROPIC_API_KEY", KEY)
        .set("CLAUDE_CODE_USE_VERTEX", "1")
        .set("ANTHROPIC_VERTEX_PROJECT_ID", "tides");
    let (_, requests) = run(&mut test_box, &[search()], &CLAUDE);
    assert!(requests.last().unwrap()["tool_results"].to_string().contains("searched"));
    for request in requests {
        assert_eq!(request["host"], "us-east5-aiplatform.googleapis.com");
        assert_eq!(request["auth"], json!({ "authorization": format!("Bearer {TOKEN}") }));
    }
}

#[test]
fn codex_follows_a_profile_and_obeys_the_users_rules() {
    let mut test_box = box_with_agents();
    let profile = "model_provider = 'own'\n[model_providers.own]\nname = 'Own'\nbase_url = 'https://model.test/v1'\nenv_key = 'OWN_KEY'";
    test_box
        .set("OWN_KEY", KEY)
        .set("OPENAI_API_KEY", TOKEN)
        .write(".codex/work.config.toml", profile);
    test_box.write(
        ".codex/rules/mine.rules",
        r#"prefix_rule(pattern = ["touch"], decision = "forbidden")"#,
    );
    let touch = call("exec_command", json!({ "cmd": "touch made" }));
    let (_, requests) = run(&mut test_box, &[touch], &["codex", "exec", "--profile", "work", "go"]);
    assert!(requests.iter().all(
        |request| request["host"] == "model.test" && request["auth"].to_string().contains(KEY)
    ));
    assert!(
        requests.last().unwrap()["tool_results"].to_string().contains("forbid")
            && !test_box.has("project/made")
    );
}
