//! Several agents in one project at once, and their sessions afterwards.

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{box_with_agents, call, mock};
use crate::harness::{KEY, Running, Sink, eventually, processes};
use crate::presets::sharing::{BUDGET, repository};

#[test]
fn three_agents_in_two_worktrees_share_a_budget_and_a_log_and_each_is_resumed() {
    let mut test_box = box_with_agents();
    test_box.set("ANTHROPIC_API_KEY", KEY);
    repository(&test_box, BUDGET);
    test_box.here(&["allow", "shop.test"]).ok();
    let sink = Sink::start();
    let spend = "curl -s 'http://shop.test/[1-25]' >/dev/null; mktemp spent.XXXX; until [ -e finish ]; do sleep 0.2; done";
    let (_mock, flags) = mock(&mut test_box, &[(call("Bash", json!({ "command": spend })), "")]);
    let mapped = format!("--map-host=shop.test=127.0.0.1:{}", sink.port);
    let start = |folder: &str, args: &[&str]| {
        let mut command = test_box.in_folder(folder, &["run", &mapped]);
        command.args(&flags).args([
            "--",
            "claude",
            "-p",
            "--allowedTools=Bash",
            "--output-format=json",
        ]);
        let mut running = Running::start(command.args(args));
        running.close_input();
        running
    };
    let agents = [("project", 1), ("tree", 2), ("project", 3)]
        .map(|(folder, number)| (folder, format!("00000000-0000-4000-8000-00000000000{number}")));
    let [killed, second, third] = agents
        .each_ref()
        .map(|(folder, id)| start(folder, &["--session-id", id, "count the tides"]));
    eventually("all have spent", || test_box.outside("ls ~/*/spent.*").stdout.lines().count() == 3);
    processes::signal(killed.pid(), Signal::KILL);
    test_box.write("project/finish", "").write("tree/finish", "");
    for run in [second, third] {
        assert!(run.finish().ok().contains("ALL DONE"));
    }
    assert_eq!(sink.received("").len(), 60);
    assert_eq!(
        test_box
            .here(&["log"])
            .ok()
            .lines()
            .filter(|it| it.contains("shell:exec")
                && it.contains("mktemp spent")
                && !it.contains("curl"))
            .count(),
        3
    );

    // In the other order, so that none gets the slot that it had.
    for (folder, id) in agents.iter().rev() {
        let result: Value =
            start(folder, &["--resume", id, "go on"]).finish().ok().parse().unwrap();
        assert_eq!(result["session_id"], **id);
    }
    assert_eq!(sink.received("").len(), 60);
}
