//! An agent's own settings and log-in.

use serde_json::json;

use super::{TOKEN, Web, test_box};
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
fn a_key_that_an_agent_has_stored_stays_outside_and_one_in_a_variable_wins() {
    let anthropic = "curl -s -d a https://api.anthropic.com/echo -H x-api-key:";
    let openai = "curl -s -d a https://api.openai.com/echo --oauth2-bearer ";
    let helper = format!("cat ~/vault # {}", "x".repeat(16));
    for (agent, file, content, call, key) in [
        (
            "claude",
            ".claude.json",
            json!({ "primaryApiKey": KEY }),
            anthropic,
            "jq -r .primaryApiKey ~/.claude/.claude.json",
        ),
        (
            "claude",
            ".claude/settings.json",
            json!({ "env": { "ANTHROPIC_API_KEY": KEY } }),
            anthropic,
            "jq -r .env[] ~/.claude/settings.json",
        ),
        (
            "claude",
            ".claude/settings.json",
            json!({ "apiKeyHelper": helper }),
            anthropic,
            "jq -r .[] ~/.claude/settings.json | sh",
        ),
        (
            "codex",
            ".codex/auth.json",
            json!({ "OPENAI_API_KEY": KEY }),
            openai,
            "jq -r .OPENAI_API_KEY ~/.codex/auth.json",
        ),
        (
            "pi",
            ".pi/agent/auth.json",
            json!({ "openai": { "key": "!cat ~/vault" } }),
            openai,
            "jq -r .openai.key ~/.pi/agent/auth.json",
        ),
        (
            "opencode",
            ".local/share/opencode/auth.json",
            json!({ "anthropic": { "key": KEY } }),
            anthropic,
            "jq -r .[].key ~/.local/share/opencode/auth.json",
        ),
    ] {
        let mut test_box = test_box();
        let web = Web::start(&test_box);
        test_box.stand_in_for(agent).write(file, &content.to_string()).write("vault", KEY);
        let search = "grep -Rs sk-fake ~/ >&2; env >&2";
        let output = web.run(&test_box, "run", &[agent, &format!("{call}$({key}); {search}")]);
        assert_eq!(output.never_shows(KEY).never_shows("warning: the box").ok(), "a", "{content}");
        assert!(web.server.requests()[0]["headers"].to_string().contains(KEY));
        if agent == "pi" {
            let script =
                format!("{call}$OPENAI_API_KEY; echo ${{OPENAI_API_KEY:0:3}}; test ! -e ~/{file}");
            assert_eq!(
                web.run(test_box.set("OPENAI_API_KEY", "sk-another"), "run", &[agent, &script])
                    .ok(),
                "ask-\n"
            );
            assert_eq!(web.server.header("authorization")[1], "Bearer sk-another");
        }
    }
}

#[test]
fn a_key_command_that_the_box_could_change_is_not_run() {
    let mut test_box = test_box();
    test_box.stand_in_for("claude").write("project/key.sh", "#!/bin/sh\ntouch ~/ran; echo key");
    test_box.outside("ln -s ../project/key.sh ../bin/get-key").ok();
    for command in ["sh $HOME/project/key.sh", "echo $(~/project/key.sh|cat)", "get-key"] {
        test_box.write(".claude/settings.json", &json!({ "apiKeyHelper": command }).to_string());
        test_box
            .here(&["run", "claude", "true"])
            .exits(1)
            .says("outside the box, and the box can change that");
        assert!(!test_box.has("ran"));
    }
}

#[test]
fn providers_may_share_a_host_or_borrow_the_stored_key() {
    let mut test_box = test_box();
    let web = Web::start(&test_box);
    let provider = |path: &str, key: &str| json!({ "baseUrl": format!("https://other.test/{path}"), "apiKey": key });
    let providers =
        json!({ "providers": { "a": provider("echo", KEY), "b": provider("files", TOKEN) } });
    test_box.stand_in_for("pi").write(".pi/agent/models.json", &providers.to_string());
    let script = r#"cat ~/.pi/agent/models.json; jq -r '.[][] | .baseUrl + " " + .apiKey' ~/.pi/agent/models.json |
        while read -r url key; do curl -s --oauth2-bearer $key $url; done"#;
    web.run(&test_box, "run", &["pi", script]).never_shows(KEY).never_shows(TOKEN).ok();

    let borrowing =
        "[model_providers.own]\nbase_url = 'https://other.test'\nrequires_openai_auth = true";
    test_box.stand_in_for("codex").write(".codex/config.toml", borrowing);
    test_box.write(".codex/auth.json", &json!({ "OPENAI_API_KEY": KEY }).to_string());
    let script = "curl -s --oauth2-bearer $(jq -r .OPENAI_API_KEY ~/.codex/auth.json) https://other.test/echo";
    web.run(&test_box, "run", &["codex", script]).ok();
    assert_eq!(
        web.server.header("authorization"),
        [KEY, TOKEN, KEY].map(|key| format!("Bearer {key}"))
    );
}

#[test]
fn a_setting_that_chooses_a_provider_out_of_reach_stops_the_start() {
    let mut test_box = test_box();
    test_box.set("ANTHROPIC_API_KEY", KEY).set("GEMINI_API_KEY", KEY);
    for (agent, file, settings, said) in [
        (
            "claude",
            ".claude/settings.json",
            json!({ "env": { "CLAUDE_CODE_USE_FOUNDRY": 1 } }),
            "CLAUDE_CODE_USE_FOUNDRY chooses where",
        ),
        (
            "claude",
            ".claude/settings.json",
            json!({ "env": { "CLAUDE_CODE_USE_VERTEX": "true" } }),
            "set ANTHROPIC_VERTEX_PROJECT_ID",
        ),
        (
            "pi",
            ".pi/agent/settings.json",
            json!({ "defaultProvider": "github-copilot" }),
            "choose \"github-copilot\"",
        ),
        (
            "opencode",
            ".config/opencode/opencode.json",
            json!({ "model": "openai/gpt-5" }),
            "choose \"openai\"",
        ),
        (
            "gemini",
            ".gemini/settings.json",
            json!({ "security": { "auth": { "selectedType": "vertex-ai" } } }),
            "choose \"vertex-ai\"",
        ),
    ] {
        test_box.stand_in_for(agent).write(file, &settings.to_string());
        test_box.here(&["run", agent, "touch started"]).exits(1).says(said);
        assert!(!test_box.has("project/started"));
    }
    test_box.here(&["run", "pi", "--provider", "anthropic", "true"]).ok();
    test_box.write("project/pi.json", r#"{ "defaultProvider": "anthropic" }"#);
    test_box.outside("ln -sf ~/project/pi.json ~/.pi/agent/settings.json").ok();
    test_box.here(&["run", "pi", "true"]).exits(1).says("and this box can write it");
    test_box
        .write(".claude/settings.json", r#"{ "env": { "CLAUDE_CODE_USE_FOUNDRY": "0" } }"#)
        .here(&["run", "claude", "true"])
        .ok();
}

#[test]
fn codex_has_its_rules_skills_and_profiles_for_as_long_as_the_user_does() {
    let mut test_box = test_box();
    let web = Web::start(&test_box);
    let profile = "[model_providers.own]\nbase_url = 'https://other.test'\nenv_key = 'OWN_KEY'\nenv_http_headers = { x-team-token = 'TEAM' }";
    test_box
        .stand_in_for("codex")
        .set("OWN_KEY", KEY)
        .set("TEAM", TOKEN)
        .write(".codex/work.config.toml", profile);
    test_box
        .write(".codex/rules/git.rules", "rule ")
        .write(".codex/skills/one/SKILL.md", "one ")
        .write(".agents/skills/two/SKILL.md", "two ");
    let script = r#"cd ~/.codex; cat rules/* skills/*/* ~/.agents/skills/*/*; mkdir -p skills/.system; env >&2
        curl -s --oauth2-bearer $OWN_KEY -H "x-team-token: $TEAM" -d a https://other.test/echo"#;
    test_box.here(&["run", "codex", "true"]).exits(1).says("needs a key");
    assert_eq!(
        web.run(&test_box, "run", &["codex", "--profile=work", script]).never_shows(TOKEN).ok(),
        "rule one two a"
    );
    assert_eq!(web.server.header("x-team-token"), [TOKEN]);
    test_box.outside("rm ~/.codex/rules/git.rules").ok();
    assert_eq!(test_box.here(&["run", "codex", "-p", "work", "ls ~/.codex/rules"]).ok(), "");
}

#[test]
fn a_provider_in_the_settings_is_reached_and_a_secret_that_cannot_be_hidden_is_reported() {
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

    let provider =
        json!({ "baseUrl": "https://other.test", "apiKey": KEY, "headers": { "x-token": TOKEN } });
    test_box
        .stand_in_for("pi")
        .write(".pi/agent/models.json", &json!({ "providers": { "own": provider } }).to_string());
    let call = call.replace(
        "$OWN_KEY",
        "$(jq -r .providers.own.apiKey ~/.pi/agent/models.json | tee /dev/stderr)",
    );
    let output = web.run(&test_box, "run", &["pi", &call]);
    output
        .says("real secret in its copy of ~/.pi/agent/models.json: providers.own.headers.x-token\n")
        .never_shows(KEY)
        .ok();
    assert_eq!(web.server.header("authorization")[1], format!("Bearer {KEY}"));
}
