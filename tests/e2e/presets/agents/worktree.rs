//! Claude Code in a worktree of its own.

use serde_json::json;

use super::{CLAUDE, box_with_agents, call, mock};
use crate::harness::{KEY, Running};

#[test]
fn claude_code_makes_a_worktree_that_the_host_can_use() {
    let mut test_box = box_with_agents();
    test_box
        .write("project/.claude/settings.json", "{}")
        .outside("git add .claude tides.py; git commit -qm Start")
        .ok();
    let work = "echo low >>tides.py && git commit -qam Work";
    let (_mock, flags) = mock(
        test_box.set("ANTHROPIC_API_KEY", KEY),
        &[(call("Bash", json!({ "command": work })), "")],
    );
    let mut command = test_box.in_folder("project", &["run"]);
    let output =
        Running::start(command.args(flags).arg("--").args(CLAUDE).args(["-w", "tides"])).finish();
    output.never_shows("held").never_shows("refused").ok();
    let state = test_box
        .outside("cd .claude/worktrees/tides && git log -1 --format=%s && git status --short");
    assert_eq!(state.ok(), "Work\n");
}
