//! Claude Code's terminal interface, under tmux.

use serde_json::json;

use super::{box_with_agents, call, mock};
use crate::harness::{KEY, Running, TestBox, WAIT_TIMEOUT, binary};

struct Tmux<'a>(&'a TestBox);

impl Tmux<'_> {
    fn run(&self, args: &[&str]) -> String {
        let mut command = self.0.host("tmux");
        command
            .current_dir(self.0.at("project"))
            .env("LANG", "C.UTF-8")
            .args(["-S", "../tmux.sock"]);
        Running::start(command.args(args)).finish().stdout
    }

    #[track_caller]
    fn wait_until(&self, what: &str, holds: impl Fn(&str) -> bool) {
        let started = std::time::Instant::now();
        loop {
            let screen = self.run(&["capture-pane", "-pJ"]);
            if holds(&screen) {
                return;
            }
            assert!(started.elapsed() < WAIT_TIMEOUT, "no {what} in:\n{screen}");
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
    }

    #[track_caller]
    fn wait_for(&self, text: &str) {
        self.wait_until(text, |screen| screen.contains(text));
    }

    /// Keys that arrive together are taken for a paste, so Enter follows once the text is shown.
    #[track_caller]
    fn enter(&self, text: &str) {
        self.run(&["send-keys", "-l", text]);
        self.wait_for(text);
        self.run(&["send-keys", "Enter"]);
    }

    #[track_caller]
    fn wait_for_rule_of(&self, width: usize) {
        self.wait_until("rule of that width", |screen| {
            screen.lines().any(|line| line.trim_end() == "─".repeat(width))
        });
    }
}

impl Drop for Tmux<'_> {
    fn drop(&mut self) {
        self.run(&["kill-server"]);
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
