//! An agent's own settings and log-in.

use serde_json::json;

use super::{Web, test_box};
use crate::harness::{KEY, SECRET};

#[test]
fn settings_go_into_the_box_and_nothing_comes_back() {
    let mut test_box = test_box();
    let project = test_box.at("project").display().to_string();
    let record = json!({ "theme": "light", "primaryApiKey": SECRET, "projects": { "/other": { "history": SECRET }, project: { "hasTrustDialogAccepted": true } } });
    test_box
        .write(".claude.json", &record.to_string())
        .write("dotfiles/claude/settings.json", "{\"a\":1}")
        .write("dotfiles/skill/SKILL.md", "skill\n");
    test_box.outside("cd; ln -s dotfiles/claude .claude; mkdir .claude/skills; ln -s ../../skill .claude/skills/one").ok();
    test_box
        .write(".claude/CLAUDE.md", "memory\n")
        .write(".claude/projects/other/session.jsonl", SECRET);
    test_box.set("ANTHROPIC_API_KEY", KEY).stand_in_for("claude");
    let run = |script: &str| test_box.here(&["run", "claude", &format!("cd ~/.claude; {script}")]);

    let output = run(
        "cat CLAUDE.md skills/one/SKILL.md settings.json; jq -r '.theme, .projects[][]' .claude.json",
    );
    assert_eq!(
        (output.ok(), output.stderr.lines().count()),
        (
            "memory\nskill\n{\"a\":1}light\ntrue\n",
            if crate::harness::is_portable() { 1 } else { 2 }
        )
    );
    let outside = test_box.at(".claude");
    run(&format!("grep -Rs secret- . {outside:?}; echo x >{outside:?}/settings.json; echo x >CLAUDE.md; echo x >skills/one/SKILL.md; echo own >settings.json"))
        .never_shows(SECRET)
        .ok();
    assert_eq!(
        [".claude/settings.json", ".claude/CLAUDE.md", "dotfiles/skill/SKILL.md"]
            .map(|file| test_box.read(file)),
        ["{\"a\":1}", "memory\n", "skill\n"]
    );

    // The box's own change lasts until the operator makes one.
    assert_eq!(run("cat settings.json").ok(), "own\n");
    test_box.write(".claude/settings.json", "{\"a\":2}");
    assert_eq!(run("cat settings.json").ok(), "{\"a\":2}");
    test_box.script("cat ~/.claude/settings.json").exits(1);

    // What the operator takes away goes from the box too.
    test_box
        .write(".claude.json", &json!({ "mcpServers": { "a": { "env": SECRET } } }).to_string());
    assert!(run("cat .claude.json").ok().contains(SECRET));
    test_box
        .write(".claude.json", "{\"mcpServers\":{}}")
        .outside("rm ~/.claude/settings.json")
        .ok();
    run("cat .claude.json; test ! -e settings.json").never_shows(SECRET).ok();
}

#[test]
fn a_log_in_is_used_only_without_a_key_and_the_start_says_what_it_exposes() {
    for (agent, file, key) in [
        ("claude", ".claude/.credentials.json", "ANTHROPIC_API_KEY"),
        ("codex", ".codex/auth.json", "OPENAI_API_KEY"),
        ("pi", ".pi/agent/auth.json", "ANTHROPIC_API_KEY"),
    ] {
        let mut test_box = test_box();
        let web = Web::start(&test_box);
        let tokens = json!({ "token": SECRET }).to_string();
        let host = if agent == "codex" { "api.openai.com" } else { "api.anthropic.com" };
        test_box.stand_in_for(agent).write(file, &tokens);
        let script = format!("curl -s -d @\"$HOME\"/{file} https://{host}/echo");
        let output = web.run(&test_box, "run", &[agent, &script]);
        assert_eq!(
            output
                .says("warning: ")
                .says(&format!("~/{file}, whose real tokens act as your account"))
                .ok(),
            tokens
        );

        let search = format!("cat ~/{file} {:?}; grep -Rs secret- ~/; true", test_box.at(file));
        test_box.script(&search).never_shows(SECRET).never_shows("warning");
        test_box
            .set(key, KEY)
            .here(&["run", agent, &search])
            .never_shows(SECRET)
            .never_shows("warning")
            .ok();
        assert!(test_box.read(file).contains(SECRET));
    }
}

#[test]
fn a_provider_in_the_settings_is_reached_and_a_written_out_secret_is_reported() {
    let mut test_box = test_box();
    let web = Web::start(&test_box);
    test_box.write(".codex/config.toml", "\u{feff}[model_providers.own]\r\nbase_url = 'https://other.test/v1'\r\nenv_key = 'OWN_KEY'\r\n");
    test_box.stand_in_for("codex").here(&["run", "codex", "true"]).exits(1).says("needs a key");
    let call = r#"curl -s -H "authorization: Bearer $OWN_KEY" -d a https://other.test/echo"#;
    assert_eq!(
        web.run(test_box.set("OWN_KEY", KEY), "run", &["codex", call]).never_shows("warning").ok(),
        "a"
    );
    assert_eq!(web.server.header("authorization"), [format!("Bearer {KEY}")]);
    test_box
        .here(&["run", "codex", "--sandbox=workspace-write", "true"])
        .says("turns on Codex's own sandbox");

    test_box.write(
        ".pi/agent/models.json",
        &json!({ "providers": { "own": { "baseUrl": "https://other.test", "apiKey": KEY } } })
            .to_string(),
    );
    test_box
        .stand_in_for("pi")
        .here(&["run", "pi", "true"])
        .says("real secret in its copy of ~/.pi/agent/models.json: providers.own.apiKey")
        .never_shows(KEY);
}
