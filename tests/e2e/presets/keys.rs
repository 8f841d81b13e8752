//! Which model a preset reaches, and with which key.

use super::{Web, test_box};
use crate::harness::KEY;

const ANTHROPIC: &str =
    r#"curl -s -H "x-api-key: $ANTHROPIC_API_KEY" -d a https://api.anthropic.com/echo"#;
const OPENAI: &str =
    r#"curl -s -H "authorization: Bearer $OPENAI_API_KEY" -d b https://api.openai.com/echo"#;

#[test]
fn an_agent_gets_a_placeholder_for_its_own_provider_alone() {
    let mut test_box = test_box();
    let web = Web::start(&test_box);
    test_box
        .set("ANTHROPIC_API_KEY", KEY)
        .set("OPENAI_API_KEY", &format!("{KEY}-2"))
        .set("GITHUB_TOKEN", KEY);
    let script = format!(
        "{ANTHROPIC}; {OPENAI}; env >&2; grep -r sk-fake ~/ ~/.claude/ ~/.codex/ >&2; true"
    );
    for (agent, reached) in [("claude", "a"), ("codex", "b"), ("pi", "ab"), ("other", "ab")] {
        test_box.stand_in_for(agent);
        assert_eq!(
            web.run(&test_box, "run", &[agent, &script]).never_shows(KEY).ok(),
            reached,
            "{agent}"
        );
    }
    assert_eq!(web.server.header("x-api-key"), [KEY, "", KEY, "", KEY, ""]);
    assert_eq!(web.server.header("authorization")[1], format!("Bearer {KEY}-2"));

    // Nor can the box send data to an account of its own there.
    let foreign = "curl -s -H 'x-api-key: another' -d x https://api.anthropic.com/echo";
    assert!(web.script(&test_box, foreign).ok().contains("blocked by egress control"));
    assert_eq!(web.run(&test_box, "run", &["--preset", "codex", "other", &script]).ok(), "b");
    assert_eq!(web.server.paths().len(), 7);
}

#[test]
fn a_base_url_moves_the_model_and_its_key() {
    let mut test_box = test_box();
    let web = Web::start(&test_box);
    test_box
        .set("ANTHROPIC_API_KEY", KEY)
        .set("ANTHROPIC_BASE_URL", "https://other.test")
        .stand_in_for("claude");
    let script = format!(
        "{ANTHROPIC}; {}",
        ANTHROPIC.replace("https://api.anthropic.com", "$ANTHROPIC_BASE_URL")
    );
    assert_eq!(
        web.run(&test_box, "run", &["claude", &script]).says("model at other.test ").ok(),
        "a"
    );
    assert_eq!(
        (web.server.header("host"), web.server.header("x-api-key")),
        (vec!["other.test".to_owned()], vec![KEY.to_owned()])
    );

    test_box.set("ANTHROPIC_BASE_URL", "https://me:hidden@other.test");
    test_box
        .here(&["run", "claude", "true"])
        .exits(1)
        .says("ANTHROPIC_BASE_URL is not an http")
        .never_shows("hidden");
}

#[test]
fn a_model_on_this_machine_is_reached_on_its_port_alone_and_without_the_key() {
    let mut test_box = test_box();
    let web = Web::start(&test_box);
    test_box
        .set("OPENAI_API_KEY", KEY)
        .set("OPENAI_BASE_URL", &format!("http://localhost:{}/echo", web.server.plain_port));
    let script = r#"curl -s -H "authorization: $OPENAI_API_KEY" -d a $OPENAI_BASE_URL; curl -sf http://model.bulkhead.internal:81/echo; true"#;
    assert_eq!(
        test_box
            .script(script)
            .says(":81' [default-deny]")
            .says("OPENAI_API_KEY is not sent to localhost")
            .ok(),
        "a"
    );
    assert_eq!(web.server.header("authorization"), ["withheld-by-bulkhead"]);
}

#[test]
fn a_strands_agent_is_signed_for_with_the_aws_profile() {
    let test_box = test_box();
    let web = Web::start(&test_box);
    test_box.write(
        ".aws/credentials",
        &format!("[default]\naws_access_key_id = AKIDFAKE\naws_secret_access_key = {KEY}\n"),
    );
    let call = "fetch('https://bedrock-runtime.us-west-2.amazonaws.com/echo')";
    let source = format!(
        "import os, urllib.request\nfetch = urllib.request.urlopen\nprint(os.environ)\n{call}\n"
    );
    test_box
        .write("project/plain.py", &source)
        .write("agents/tides.py", &format!("if False:\n    from strands import Agent\n{source}"));
    web.run(&test_box, "run", &["python3", "plain.py"]).exits(1).says("preset general");
    // A box could have written either of these.
    test_box
        .write("project/requirements.txt", "strands-agents")
        .outside("cp ../agents/tides.py .")
        .ok();
    web.run(&test_box, "run", &["python3", "plain.py"]).exits(1).says("no model");
    web.run(&test_box, "run", &["python3", "tides.py"]).exits(1).says("`--preset strands`");
    web.server.assert_untouched();
    web.run(&test_box, "run", &["--preset", "strands", "python3", "tides.py"]).ok();
    web.run(&test_box, "run", &["python3", "../agents/tides.py"])
        .says("preset strands")
        .never_shows(KEY)
        .ok();
    assert!(web.server.header("authorization")[0].contains("Credential=AKIDFAKE/"));
}

#[test]
fn a_key_with_its_own_header_may_come_as_a_bearer_token_but_never_beside_another() {
    let mut test_box = test_box();
    let web = Web::start(&test_box);
    let script = r#"call() { curl -so /dev/null -w '%{http_code} ' "${@/#/-H}" https://api.anthropic.com/echo; }
        call "authorization: Bearer $ANTHROPIC_API_KEY"
        call "authorization: Bearer another" "x-api-key: $ANTHROPIC_API_KEY"
        call "authorization: Bearer $ANTHROPIC_API_KEY" "x-api-key: another"
        call "authorization: Bearer another"
        call "authorization: Bearer $ANTHROPIC_API_KEY" "x-api-key: $ANTHROPIC_API_KEY""#;
    assert_eq!(
        web.script(test_box.set("ANTHROPIC_API_KEY", KEY), script).ok(),
        "200 200 403 403 200 "
    );
    assert_eq!(
        web.server.header("authorization"),
        [format!("Bearer {KEY}"), String::new(), format!("Bearer {KEY}")]
    );
    assert_eq!(web.server.header("x-api-key"), ["", KEY, KEY]);
}

#[test]
fn under_a_budget_a_models_key_pays_for_nothing_that_has_no_price() {
    let mut test_box = test_box();
    let web = Web::start(&test_box);
    test_box.set("OPENAI_API_KEY", KEY);
    let output = web.run(&test_box, "shell", &["--budget=$1/day", "-c", OPENAI]);
    output.says("cannot be told from the request");
    web.server.assert_untouched();
    assert_eq!(web.script(&test_box, OPENAI).ok(), "b");
}

#[test]
fn the_box_cannot_choose_the_region_that_gets_a_bedrock_key() {
    let mut test_box = test_box();
    test_box
        .set("AWS_BEARER_TOKEN_BEDROCK", KEY)
        .write(".aws/config", "[default]\nregion = eu-west-1");
    assert_eq!(test_box.script("echo $AWS_REGION").ok(), "eu-west-1\n");
    test_box.set("AWS_CONFIG_FILE", "aws").write("project/aws", "[default]\nregion = other.test/");
    assert_eq!(test_box.script("echo $AWS_REGION").ok(), "us-west-2\n");
}
