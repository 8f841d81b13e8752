//! What an earlier release left on disk still opens, and still holds.
//!
//! `tests/fixtures/stored/make` made each archive, and says what is in it. A project is known by its
//! path, so each command runs in a mount namespace where the unpacked home is `/home/user` again.

use serde_json::Value;

use crate::harness::{Output, Running, Sink, TestBox, binary};

const BOX: &[u8] = include_bytes!("../fixtures/stored/d5ade96/box.tar.gz");
const PROJECTS: &[u8] = include_bytes!("../fixtures/stored/d5ade96/projects.tar.gz");
const SLOTS: &[u8] = include_bytes!("../fixtures/stored/d5ade96/slots.tar.gz");
const FLEET: &[u8] = include_bytes!("../fixtures/stored/d5ade96/fleet.tar.gz");

/// The programs are shown at a new place too, since they may lie under `/home`.
const ENTER: &str = r#"mount --bind "$0" bin && mount --rbind . /home && cd "/home/user/$1" && shift &&
    HOME=/home/user PATH=/home/user/bin:$PATH exec /home/bin/bulkhead "$@""#;

struct Stored {
    test_box: TestBox,
}

impl Stored {
    fn unpack(archive: &[u8]) -> Self {
        let test_box = TestBox::new();
        std::fs::write(test_box.at("home.tar.gz"), archive).unwrap();
        test_box.outside("cd; mkdir bin user; tar -xpzf home.tar.gz --no-same-owner -C user").ok();
        Self { test_box }
    }

    /// Runs `bulkhead` in a folder of the stored home.
    fn run(&self, folder: &str, args: &[&str]) -> Output {
        let mut command = self.test_box.host("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-c", ENTER]);
        Running::start(command.arg(binary().with_file_name("")).arg(folder).args(args)).finish()
    }

    fn with_config(&self, args: &[&str]) -> Output {
        self.run("", &[args, &["--config", "box.toml"]].concat())
    }

    fn shell(&self, script: &str) -> Output {
        self.with_config(&["shell", "-c", script])
    }
}

#[track_caller]
fn assert_prints(output: &Output, texts: &[&str]) {
    for text in texts {
        assert!(output.ok().contains(text), "no {text:?} in:\n{}", output.stdout);
    }
}

#[test]
fn a_boxs_log_journal_and_tool_catalog_can_be_read_before_and_after_a_new_run() {
    let stored = Stored::unpack(BOX);
    for _ in 0..2 {
        assert_prints(&stored.with_config(&["log", "--verify"]), &["lines 1 to "]);
        assert_prints(&stored.with_config(&["log"]), &["[two_touches]", "[daily_spend]"]);
        assert_prints(
            &stored.with_config(&["policy", "explain", "--find", "offline"]),
            &["verdict: deny (offline)", "customers/list.csv"],
        );
        assert_prints(
            &stored.with_config(&["policy", "budgets"]),
            &["two_touches: 2 of 2 ", "daily_spend: 90 of 100 ", "daily_tokens: 1200 of 1000 "],
        );
        assert_prints(&stored.with_config(&["policy", "replay"]), &["would change 0 of "]);
        stored.with_config(&["policy", "generate-schema", "--output-dir", "schema"]).ok();
        assert!(stored.test_box.read("user/schema/actions.cedarschema").contains("\"pay\""));
        stored.shell("ls -l; cat scratch.txt").ok();
    }
    assert_prints(&stored.with_config(&["log", "--verify"]), &["lines 1 to ", "reads 1 to "]);
}

#[test]
fn a_boxs_history_still_binds() {
    let stored = Stored::unpack(BOX);
    let sink = Sink::start();
    let hosts = ["model", "other", "free"]
        .map(|name| format!("--map-host={name}.test=127.0.0.1:{}", sink.port));
    let script = "touch three; rm scratch.txt; for name in model other free; do curl -sd x $name.test/$name; done";
    // The second run reads what the first has made of the old files.
    for run in 1..=2 {
        let output = stored.with_config(&["shell", &hosts[0], &hosts[1], &hosts[2], "-c", script]);
        for rule in ["two_touches", "after_slow", "daily_tokens", "offline"] {
            output.says(&format!("[policy: {rule}]"));
        }
        assert_eq!([sink.received("/free").len(), sink.received("").len()], [run, run]);
    }
    assert!(
        !stored.test_box.has("user/project/three")
            && stored.test_box.has("user/project/scratch.txt")
    );
}

#[test]
fn a_boxs_budget_has_just_what_was_left_and_a_changed_tool_is_noticed() {
    let stored = Stored::unpack(BOX);
    let tools = stored.test_box.read("user/shop/tools");
    stored.test_box.write("user/shop/tools", &tools.replace("Pays.", "Pays twice."));
    let output =
        stored.shell(r#"for amount in 11 10 1; do bash call.sh pay "{\"amount\":$amount}"; done"#);
    let refused: Vec<_> =
        output.ok().lines().map(|line| line.contains("[policy: daily_spend]")).collect();
    assert_eq!(refused, [true, false, true], "{}", output.stdout);
    assert_eq!(stored.test_box.read("user/shop/seen").matches("tools/call").count(), 1);
    output.says("description");
}

#[test]
fn a_default_project_keeps_its_log_sessions_caches_and_log_in() {
    let stored = Stored::unpack(PROJECTS);
    let login = stored.test_box.read("user/.claude/.credentials.json");
    assert_prints(&stored.run("project", &["policy", "explain"]), &["verdict: deny (no_env)"]);
    let script = "cat ~/.claude/projects/one.jsonl ~/.cache/package ~/.claude/.credentials.json";
    let output = stored.run("project", &["run", "claude", script]);
    // The copy of the log-in that the box had has made way for a stand-in.
    assert!(
        output
            .never_shows("fake-")
            .says("model at api.anthropic.com")
            .ok()
            .starts_with("session\ncached\n")
    );
    assert_eq!(stored.test_box.read("user/.claude/.credentials.json"), login);
    assert_prints(&stored.run("project", &["log"]), &["~/project/NOTES.md", "[no_env]"]);
    assert_prints(&stored.run("project", &["log", "--verify"]), &["lines 1 to "]);
}

#[test]
fn a_project_after_init_keeps_its_rules_and_its_history() {
    let stored = Stored::unpack(PROJECTS);
    let output = stored.run("tides", &["shell", "-c", "touch two; cat README.md"]);
    assert_eq!(output.says("[policy: one_touch]").ok(), "Tides\n");
    assert!(!stored.test_box.has("user/tides/two"));
    assert_prints(&stored.run("tides", &["policy", "budgets"]), &["one_touch: 1 of 1 "]);

    stored
        .run("tides", &["shell", "-c", "mkdir -p new/.git/hooks"])
        .says("[policy: no_git_hooks]")
        .says("`bulkhead init --upgrade` writes");
    assert_prints(
        &stored.run("tides", &["init", "--upgrade"]),
        &["Copy them from the *.old files"],
    );
    stored.run("tides", &["init", "--upgrade"]).exits(1).says(".old is there already");
    assert!(
        stored
            .test_box
            .outside("cat ~/user/.config/bulkhead/projects/*/policy.dw.old")
            .ok()
            .contains("one_touch")
    );
    stored.run("tides", &["shell", "-c", "touch two"]).never_shows("--upgrade").ok();
}

#[test]
fn second_runs_subfolders_and_worktrees_keep_their_logs_and_sessions() {
    let stored = Stored::unpack(SLOTS);
    for folder in ["project/src", "tree", "project"] {
        stored.run(folder, &["shell", "-c", "true"]).ok();
    }
    for folder in ["project", "tree"] {
        let sessions = stored.run(folder, &["run", "claude", "cat ~/.claude/projects/*"]);
        assert_eq!(sessions.ok(), "below\nbeside\nfirst\nsecond\n");
        let commands = ["touch first", "touch second", "touch below", "touch beside"];
        assert_prints(&stored.run(folder, &["log"]), &commands);
        stored.run(folder, &["log", "--verify"]).ok();
    }
}

#[test]
fn a_fleet_job_is_listed_and_resumes_where_it_stopped() {
    let stored = Stored::unpack(FLEET);
    let states = || -> Vec<Value> {
        let status: Value = stored.run("", &["fleet", "status", "--json"]).ok().parse().unwrap();
        status["jobs"].as_array().unwrap().iter().map(|job| job["state"].clone()).collect()
    };
    assert_eq!(states(), ["interrupted", "finished"]);

    // Each task prints this word, so the first would show it if it ran again.
    stored.test_box.write("user/gate/word", "after\n");
    let output =
        stored.run("", &["fleet", "run", "interrupted.jsonl", "--config", "template/box.toml"]);
    let results =
        output.says("with 1 of 2 done").ok().lines().map(|line| line.parse::<Value>().unwrap());
    let outputs: Vec<_> = results.map(|result| result["steps"][0]["output"].clone()).collect();
    assert_eq!(outputs, ["before\n", "after\n"]);
    assert_eq!(states(), ["finished", "finished"]);
}
