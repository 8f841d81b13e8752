//! The agents' terminal interfaces, under tmux.

use serde_json::json;

use super::{box_with_agents, call, mock};
use crate::harness::{KEY, Mock, Sink, TestBox, binary};
use crate::presets::tmux::{NOTICE, PAUSE, QUESTION, Tmux};

impl Tmux<'_> {
    #[track_caller]
    fn wait_for_rule_of(&self, width: usize) {
        self.wait_until("rule of that width", |screen| {
            screen.lines().any(|line| line.trim_end() == "─".repeat(width))
        });
    }
}

#[test]
fn claude_code_follows_a_resize_and_answers_ctrl_c_and_ctrl_z() {
    let mut test_box = box_with_agents();
    let slow = "cat .env; exec 9>lock; flock 9; touch started; tail -f /dev/null";
    let (_mock, flags) = mock(
        test_box.set("ANTHROPIC_API_KEY", KEY),
        &[(call("Bash", json!({ "command": slow })), "")],
    );
    let project = test_box.at("project").display().to_string();
    test_box.write(
        ".claude.json",
        &json!({ "projects": { project: { "hasTrustDialogAccepted": true } } }).to_string(),
    );
    let start = format!(
        "#!/bin/sh\nexec {:?} run {} -- claude --permission-mode default --allowedTools Bash",
        binary(),
        flags.join(" ")
    );
    test_box.write("start", &start);

    let tmux = Tmux(&test_box);
    tmux.run(&["new-session", "-d", "-x", "100", "-y", "40", "env PS1=ready: bash --norc"]);
    tmux.wait_for("ready:");
    tmux.enter("../start");
    tmux.wait_for_rule_of(100);
    tmux.run(&["resize-window", "-x", "130"]);
    tmux.wait_for_rule_of(130);

    tmux.enter("count the tides");
    tmux.wait_until("command", |_| test_box.has("project/started"));
    tmux.run(&["send-keys", "C-c"]);
    tmux.wait_for("Interrupted");
    // The command has ended, and the agent has not.
    test_box.outside("flock lock true").ok();

    tmux.run(&["send-keys", "C-z"]);
    tmux.wait_for("Stopped");
    tmux.run(&["send-keys", "clear; fg; echo status $?", "Enter"]);
    tmux.wait_for("Interrupted");
    tmux.run(&["send-keys", "C-c"]);
    tmux.wait_for("again to exit");
    tmux.run(&["send-keys", "C-c"]);
    tmux.wait_for("status 0");
    tmux.wait_for("bulkhead: masked ~/project/.env");
}

const FETCH: &str = "curl -s http://other.test/tides";

/// The agent's one command needs a new host. `ready` is on the screen once it takes a task.
fn allows_a_host_in_place(
    mut test_box: TestBox,
    command: &str,
    step: serde_json::Value,
    ready: &str,
) {
    let sink = Sink::answering(|_| (200, "high at six".into()));
    let (_mock, flags) = mock(&mut test_box, &[(step, "")]);
    let mapped = format!("--map-host=other.test=127.0.0.1:{}", sink.port);
    test_box.write(
        "start",
        &format!("#!/bin/sh\nexec {:?} run {} {mapped} -- {command}", binary(), flags.join(" ")),
    );
    for is_asked in [true, false] {
        let tmux = Tmux(&test_box);
        tmux.run(&[
            "new-session",
            "-d",
            "-x",
            "100",
            "-y",
            "30",
            "seq -f 'earlier %g' 3; exec ../start",
        ]);
        tmux.wait_for(ready);
        // Codex takes an Enter that follows quickly for part of a paste.
        tmux.run(&["send-keys", "-l", "count the tides"]);
        tmux.wait_for("count the tides");
        std::thread::sleep(PAUSE);
        tmux.run(&["send-keys", "Enter"]);
        if is_asked {
            tmux.open("reach other.test:80");
            assert!(sink.received("").is_empty());
            tmux.run(&["send-keys", "a"]);
        }
        tmux.wait_for("ALL DONE");
        tmux.wait_until("clear screen", |screen| {
            !screen.contains(NOTICE) && !screen.contains(QUESTION)
        });
        tmux.wait_for(ready);
        let screen = tmux.run(&["capture-pane", "-p"]);
        assert!(
            screen.contains("count the tides")
                && !screen.contains("to answer")
                && !screen.contains("[Esc]"),
            "{screen}"
        );
        assert_eq!(sink.received("/tides").len(), if is_asked { 1 } else { 2 });
        let last =
            Mock::requests(&test_box).into_iter().rfind(|it| it["tool_results"][0] != json!(null));
        assert!(last.unwrap()["tool_results"].to_string().contains("high at six"));
    }
}

#[test]
fn claude_code_is_allowed_a_new_host_in_place() {
    let mut test_box = box_with_agents();
    let project = test_box.at("project").display().to_string();
    test_box.set("ANTHROPIC_API_KEY", KEY).write(
        ".claude.json",
        &json!({ "projects": { project: { "hasTrustDialogAccepted": true } } }).to_string(),
    );
    let command = "claude --permission-mode default --allowedTools Bash";
    allows_a_host_in_place(
        test_box,
        command,
        call("Bash", json!({ "command": FETCH })),
        &"─".repeat(100),
    );
}

#[test]
fn codex_is_allowed_a_new_host_in_place() {
    let mut test_box = box_with_agents();
    let trust = format!("[projects.{:?}]\ntrust_level = 'trusted'\n", test_box.at("project"));
    test_box.set("OPENAI_API_KEY", KEY).write(".codex/config.toml", &trust);
    let step = call("exec_command", json!({ "cmd": FETCH, "yield_time_ms": 30000 }));
    allows_a_host_in_place(test_box, "codex", step, "default · ");
}
