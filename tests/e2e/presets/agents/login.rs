//! The real agents with made-up log-ins, against a token server whose refresh tokens work once.

use serde_json::{Value, json};

use super::super::logins::{Agent, CLAUDE, CODEX, OPENCODE, PI, PI_WITH_CHATGPT};
use super::{box_with_agents, call};
use crate::harness::{Mock, Running, TestBox, eventually};

const RENEWALS: usize = 3;

fn granted(test_box: &TestBox) -> usize {
    Mock::renewals(test_box).into_iter().filter(|status| *status == 200).count()
}

/// Two boxes and the host's own agent each wait in a command. Then the token expires, and all go on at once.
fn all_stay_logged_in(agent: &Agent, command: &[&str], run: impl Fn(String) -> Value) {
    let mut test_box = box_with_agents();
    let wait =
        |round| run(format!("touch at-{round}; until [ -e go-{round} ]; do sleep 0.1; done"));
    let mock = Mock::with_logins(
        &mut test_box,
        &json!({ "steps": Vec::from_iter((1..=RENEWALS).map(wait)), "final": "ALL DONE" }),
    );
    agent.store(&test_box, &agent.login(1, false));
    test_box.outside("git init -q ../second; git init -q ../host").ok();

    let in_a_box = |folder| {
        Running::start(
            test_box.in_folder(folder, &["run"]).args(mock.flags()).arg("--").args(command),
        )
    };
    // The mock is its proxy, and dials nothing.
    let mut on_the_host = test_box.host("env");
    on_the_host
        .current_dir(test_box.at("host"))
        .env("HTTPS_PROXY", format!("http://127.0.0.1:{}", mock.port));
    on_the_host.envs(
        ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"].map(|name| (name, test_box.at("mock/root.pem"))),
    );
    on_the_host.env("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1").args(command);
    let mut runs = [in_a_box("project"), in_a_box("second"), Running::start(&mut on_the_host)];
    runs.iter_mut().for_each(Running::close_input);
    let folders = ["project", "second", "host"];
    for round in 1..=RENEWALS {
        for folder in folders {
            eventually(&format!("{folder} is at round {round}"), || {
                test_box.has(&format!("{folder}/at-{round}"))
            });
        }
        assert!(test_box.read(agent.file).contains(&format!("refresh-{round}")));
        agent.store(&test_box, &agent.login(round, true));
        mock.expire(&test_box);
        // In the last round the host goes first, and in the first a box does.
        let first = [Some("project"), None, Some("host")][round - 1];
        if let Some(folder) = first {
            test_box.write(&format!("{folder}/go-{round}"), "");
            eventually("it has renewed", || granted(&test_box) == round);
        }
        folders.iter().for_each(|folder| _ = test_box.write(&format!("{folder}/go-{round}"), ""));
    }
    for run in runs {
        let output = run.finish();
        assert!(
            output.never_shows("bulkhead: refused").ok().trim().ends_with("ALL DONE"),
            "{}",
            output.stdout
        );
    }
    assert_eq!(granted(&test_box), RENEWALS);
    // Codex asks for a token without a lock, so it and a box may both try.
    assert!(agent.name == "codex" || Mock::renewals(&test_box).len() == RENEWALS);
    assert!(test_box.read(agent.file).contains(&format!("refresh-{}", RENEWALS + 1)));
    test_box.outside("grep -rlE 'refresh-[0-9]|access-[0-9]' ~/.local/state/bulkhead").exits(1);
}

#[test]
fn two_boxes_and_the_hosts_claude_code() {
    all_stay_logged_in(&CLAUDE, &["claude", "-p", "go", "--allowedTools", "Bash"], |command| {
        call("Bash", json!({ "command": command }))
    });
}

#[test]
fn two_boxes_and_the_hosts_codex() {
    let command = [
        "codex",
        "exec",
        "--sandbox=danger-full-access",
        "--config=features.plugins=false",
        "--config=analytics.enabled=false",
        "go",
    ];
    all_stay_logged_in(&CODEX, &command, |command| {
        call("exec_command", json!({ "cmd": command, "yield_time_ms": 30_000 }))
    });
}

#[test]
fn pi_and_opencode_take_their_stand_ins() {
    for (agent, command) in [
        (PI, ["pi", "--model=anthropic/claude-sonnet-4-6", "-p", "go"]),
        (PI_WITH_CHATGPT, ["pi", "--model=openai-codex/gpt-5.5", "-p", "go"]),
        (OPENCODE, ["opencode", "run", "--title=Go", "go"]),
    ] {
        let mut test_box = box_with_agents();
        let mock = Mock::with_logins(&mut test_box, &json!({ "steps": [], "final": "ALL DONE" }));
        agent.store(&test_box, &agent.login(1, true));
        let command = command.iter().flat_map(|word| word.split('='));
        let output = Running::start(
            test_box.in_folder("project", &["run"]).args(mock.flags()).arg("--").args(command),
        )
        .finish();
        assert_eq!(output.never_shows("bulkhead: refused").ok().trim(), "ALL DONE");
        assert_eq!(Mock::renewals(&test_box), [200]);
    }
}
