//! Real agents wreck a project, and one `bulkhead undo` brings it back.

use serde_json::{Value, json};

use super::{Step, box_with_agents, call, mock};
use crate::harness::{KEY, Running, TestBox, eventually, is_portable};

/// People run it like this in a sandbox. It would otherwise ask before it removes `.git`.
const CLAUDE: [&str; 4] = ["claude", "-p", "go", "--dangerously-skip-permissions"];
const WRECK: &str = "git checkout -- . && git clean -fd -e .env";
const STATE: &str =
    "git fsck --no-dangling && git log --format=%s && git diff tides.py && cat untracked";

/// The commands of the last run's steps.
fn commands(test_box: &TestBox) -> Vec<String> {
    let command = |line: &str| {
        serde_json::from_str::<Value>(line).unwrap()["command"].as_str().unwrap().into()
    };
    test_box.here(&["runs", "last", "--json"]).ok().lines().map(command).collect()
}

fn box_with_work() -> TestBox {
    let test_box = box_with_agents();
    test_box.write("project/notes", "one\ntwo\nthree\nfour\nfive\n");
    let script = "git add tides.py notes README.md; git commit -qm first; echo 'low = 0' >>tides.py; echo work >untracked";
    test_box.outside(script).ok();
    test_box
}

#[test]
fn claude_code_wrecks_the_work_and_the_repository_and_an_edit_from_outside_is_kept() {
    let mut test_box = box_with_work();
    let before = test_box.outside(STATE).ok().to_owned();
    let notes = test_box.at("project/notes");
    let bash = |command: &str| (call("Bash", json!({ "command": command })), "");
    let steps: [Step; 5] = [
        bash(WRECK),
        (call("Read", json!({ "file_path": notes })), ""),
        (
            call("Edit", json!({ "file_path": notes, "old_string": "one", "new_string": "agent" })),
            "",
        ),
        bash("touch waiting; until [ -e edited ]; do sleep 0.05; done"),
        bash("rm -rf .git"),
    ];
    let (_mock, flags) = mock(test_box.set("ANTHROPIC_API_KEY", KEY), &steps);
    let running =
        Running::start(test_box.in_folder("project", &["run"]).args(flags).arg("--").args(CLAUDE));
    let edit = || test_box.outside("sed -i s/five/mine/ notes").ok().to_owned();
    eventually("the agent waits", || test_box.has("project/waiting"));
    // A snapshot cannot tell who made a change during the run.
    if !is_portable() {
        edit();
    }
    test_box.write("project/edited", "");
    let output = running.finish();
    if is_portable() {
        edit();
    }
    output.exits(0).says("bulkhead: changed ").says("`bulkhead undo` takes them back");
    assert!(!test_box.has("project/untracked") && !test_box.has("project/.git/HEAD"));
    if !is_portable() {
        let commands = commands(&test_box);
        assert_eq!([&commands[0], commands.last().unwrap()], [WRECK, "rm -rf .git"]);
        assert_eq!(commands[1], "(edits by claude)");
    }

    test_box.here(&["undo"]).ok();
    assert_eq!(test_box.outside(STATE).ok(), before);
    assert_eq!(test_box.read("project/notes"), "one\ntwo\nthree\nfour\nmine\n");
}

#[test]
fn codexs_commands_are_shown_as_the_model_gave_them() {
    let mut test_box = box_with_work();
    let before = test_box.outside(STATE).ok().to_owned();
    let command = format!("{WRECK} && echo \"it's\" >'a b'");
    let steps = [(call("exec_command", json!({ "cmd": command })), "")];
    let (_mock, flags) = mock(test_box.set("OPENAI_API_KEY", KEY), &steps);
    let mut run = test_box.in_folder("project", &["run"]);
    Running::start(run.args(flags).args(["--", "codex", "exec", "go"])).finish().ok();
    assert_eq!(commands(&test_box), [if is_portable() { "codex exec go" } else { &command }]);
    test_box.here(&["undo"]).ok();
    assert_eq!(test_box.outside(STATE).ok(), before);
}
