//! Dependency and cache folders that are decided once, and mounted natively.

mod escapes;
mod random;

use super::init::{append, init};
use super::test_box;
use crate::harness::{Running, TestBox, eventually};

const INDEX: &str = "project/node_modules/tides/index.js";

/// A project with a package, which is deeper than `rm` keeps descriptors for.
fn with_packages() -> TestBox {
    let test_box = test_box();
    test_box
        .write(INDEX, "high\n")
        .write("project/node_modules/tides/a/b/c/d/e/f/deep.js", "low\n");
    test_box
}

/// A command that succeeds if the folder has another device than the project.
fn is_native(folder: &str) -> String {
    format!("[ $(stat -c %d {folder}) != $(stat -c %d .) ]")
}

#[track_caller]
fn assert_native(agent: &mut Running, folder: &str, expected: bool) {
    assert_eq!(agent.ask(&is_native(folder)), if expected { "[0]" } else { "[1]" }, "{folder}");
}

impl TestBox {
    /// The lines of the project's log that have this text.
    fn log_lines(&self, text: &str) -> Vec<String> {
        let found =
            self.outside(&format!("grep -rhF --include='*.jsonl' '{text}' ~/.local/state; true"));
        found.stdout.lines().map(String::from).collect()
    }

    /// Returns the pid of a process that has run these commands in the box, and goes on with each line of `in`.
    fn start_holder(&self, agent: &mut Running, commands: &str) -> String {
        let holder = format!(
            "mkfifo /tmp/in /tmp/out; (exec 8<>/tmp/in 9<>/tmp/out; {commands}; echo >&9; \
             while read -r line <&8; do echo \"$(eval \"$line\" 2>&1)\" >&9; done) >/dev/null 2>&1 & \
             read </tmp/out; printf %s $!"
        );
        agent.ask(&holder).strip_suffix("[0]").unwrap().into()
    }
}

fn ask_holder(agent: &mut Running, line: &str) -> String {
    agent.ask(&format!("echo '{line}' >/tmp/in; head -1 /tmp/out"))
}

#[test]
fn a_dependency_folder_is_decided_once_and_reported() {
    let test_box = with_packages();
    let script = format!("cat node_modules/tides/index.js; {}", is_native("node_modules"));
    let output = test_box.here(&["shell", "--verbose", "-c", &script]);
    assert_eq!(output.ok(), "high\n");
    output.says(&format!("decided ahead: {}\n", test_box.at("project/node_modules").display()));
    assert!(!has_logged_a_read(&test_box));
    let logged = test_box.log_lines("folder_decided_ahead");
    assert!(logged.iter().any(|line| line.contains("~/project/node_modules")), "{logged:?}");
    assert!(!test_box.here(&["diff"]).stdout.contains("node_modules"));

    // What the view would have done at once is done at the end.
    test_box
        .script("cd node_modules/tides; echo ebb >>a/b/c/d/e/f/deep.js; chmod 6755 index.js")
        .ok();
    assert!(
        test_box
            .here(&["diff", "--run", &last_run(&test_box)])
            .ok()
            .contains("changed node_modules/")
    );
    assert_eq!(test_box.outside("stat -c %a node_modules/tides/index.js").ok(), "755\n");

    let [config, _] = init(&test_box, &[]);
    append(&test_box, &config, "[files]\ndecide_ahead = false\n");
    test_box.script(&script).exits(1);
    assert!(has_logged_a_read(&test_box));
}

fn has_logged_a_read(test_box: &TestBox) -> bool {
    let log = test_box.here(&["log", "--json"]);
    log.ok().lines().any(|line| line.contains("read_content") && line.contains("tides/index.js"))
}

fn last_run(test_box: &TestBox) -> String {
    let runs = test_box.here(&["runs", "--json"]);
    let last: serde_json::Value = runs.ok().lines().next().unwrap().parse().unwrap();
    last["id"].as_str().unwrap().into()
}

#[test]
fn each_kind_of_folder_is_covered_when_it_appears_and_build_output_is_not() {
    let test_box = test_box();
    test_box.write("project/Cargo.toml", "").outside("rm .env; git init -q").ok();
    let mut agent = test_box.start_here();
    for (folder, expected) in [
        ("node_modules", true),
        ("apps/web/node_modules", true),
        (".venv/lib/python3.11/site-packages", true),
        ("target/debug", true),
        (".next", false),
        ("src/debug", false),
    ] {
        assert_eq!(agent.ask(&format!("mkdir -p {folder}/a && echo made >{folder}/a/file")), "[0]");
        assert_native(&mut agent, &format!("{folder}/a"), expected);
        assert_eq!(test_box.read(&format!("project/{folder}/a/file")), "made\n");
    }
    assert_eq!(agent.ask("git -C node_modules/a rev-parse --show-cdup"), "../../\n[0]");
    let from_python =
        "python3 -c \"import os; print(os.stat('node_modules').st_dev != os.stat('.').st_dev)\"";
    assert_eq!(agent.ask(from_python), "True\n[0]");
}

#[test]
fn the_box_removes_renames_and_remakes_such_a_folder() {
    let rmtree = "python3 -c \"import shutil; shutil.rmtree('node_modules')\"";
    for removal in ["rm -r node_modules", rmtree, "find node_modules -delete"] {
        let test_box = with_packages();
        test_box.script(removal).ok();
        assert!(!test_box.has("project/node_modules"), "{removal}");
    }

    let test_box = with_packages();
    let mut agent = test_box.start_here();
    let rename =
        |from: &str, to: &str| format!("python3 -c \"import os; os.rename('{from}', '{to}')\"");
    assert!(agent.ask("rmdir node_modules").contains("Directory not empty"));
    assert_native(&mut agent, "node_modules", true);
    assert_eq!(agent.ask(&rename("node_modules", "old")), "[0]");
    assert_native(&mut agent, "old", false);
    assert_eq!(agent.ask(&format!("mkdir app && {}", rename("old", "app/node_modules"))), "[0]");
    // The kernel keeps the lookup that it made under the old name.
    eventually("it is mounted again", || agent.ask(&is_native("app/node_modules")) == "[0]");
    assert_eq!(agent.ask(&rename("app", "web")), "[0]");
    eventually("it is mounted again", || agent.ask(&is_native("web/node_modules")) == "[0]");
    assert_eq!(test_box.read("project/web/node_modules/tides/index.js"), "high\n");

    // A program that runs from it, as `npx rimraf` does, does not stand in the way.
    assert_eq!(
        agent.ask("cp /bin/rm web/node_modules && web/node_modules/rm -r web/node_modules"),
        "[0]"
    );
    assert_eq!(agent.ask("mkdir web/node_modules"), "[0]");
    assert_native(&mut agent, "web/node_modules", true);
    assert_eq!(
        agent.ask(&format!("mkdir new && echo >new/file && {}", rename("new", "web/node_modules"))),
        "[0]"
    );
    assert!(test_box.has("project/web/node_modules/file"));
}

#[test]
fn any_call_may_be_the_first_on_such_a_folder() {
    let test_box = with_packages();
    let calls = [
        "os.mkdir('F/new')",
        "os.symlink('tides', 'F/new')",
        "os.link('F/tides/index.js', 'F/new')",
        "os.rename('F/tides', 'F/new')",
        "open('F/new', 'x').close()",
        "os.unlink('F/tides/index.js')",
        "os.chmod('F/tides', 0o700)",
        "assert not os.path.exists('F/absent')",
        "shutil.rmtree('F/tides')",
        "os.makedirs('F', exist_ok=True)",
    ];
    let mut script = "import os, shutil\n".to_owned();
    for (number, call) in calls.iter().enumerate() {
        let folder = format!("{number}/node_modules");
        test_box.outside(&format!("mkdir {number}; cp -r node_modules {folder}")).ok();
        script += &format!("{call}\nassert os.stat('F').st_dev != os.stat('.').st_dev\n")
            .replace("'F", &format!("'{folder}"));
    }
    test_box.write("project/calls.py", &script).script("python3 calls.py").ok();
}

#[test]
fn the_host_removes_renames_and_remakes_such_a_folder() {
    let test_box = with_packages();
    let mut agent = test_box.start_here();
    for (round, removal) in ["rm -r node_modules", "mv node_modules old"].into_iter().enumerate() {
        assert_native(&mut agent, "node_modules", true);
        test_box.outside(removal).ok();
        eventually("the box sees it gone", || agent.ask("test -e node_modules") == "[1]");
        test_box.write(INDEX, &format!("{round}\n"));
        eventually("the box sees the new one", || {
            agent.ask("cat node_modules/tides/index.js") == format!("{round}\n[0]")
        });
    }
    assert_native(&mut agent, "node_modules", true);
    assert_native(&mut agent, "old", false);
}

#[test]
fn a_rule_or_a_setting_that_says_anything_of_a_folder_keeps_it_in_the_view() {
    let forbid = |annotation: &str, condition: &str| {
        format!(
            r#"@id("mine") {annotation} forbid (principal, action == Box::Action::"fs:read", resource) when {condition};"#
        )
    };
    let after_a_read = |label: &str| {
        format!(
            r#"@id("mine") forbid (principal, action == Box::Action::"shell:exec", resource)
               when {{ context.input.program == "id" }}
               when temporal {{ formerly within 1h Box::Action::"fs:read"::request{{ input.labels.{label}: true }} }};"#
        )
    };
    let test_box = with_packages();
    let [config, policy] = init(&test_box, &[]);
    let labels = "[labels]\nscripts = ['**/*.js']\ncustomers = ['customers', '*.csv']";
    let plain = test_box.read(&config).replace("[labels]", labels);
    test_box.write(&config, &plain);
    let script = format!(
        "cat node_modules/tides/index.js; id >/dev/null; echo $?; {}",
        is_native("node_modules")
    );
    for (rule, output, status) in [
        (forbid("", r#"{ context.input.path like "*/index.js" }"#), "0\n", 1),
        (forbid("", "{ context.input.labels.scripts }"), "0\n", 1),
        (forbid("@shadow", "{ context.input.labels.scripts }"), "high\n0\n", 1),
        (forbid("", "{ context.input.labels.customers }"), "high\n0\n", 0),
        (forbid("", r#"{ context.input.path like "~/project/src/*" }"#), "high\n0\n", 0),
        (after_a_read("customers"), "high\n0\n", 0),
        (after_a_read("scripts"), "high\n126\n", 1),
    ] {
        test_box.write(&policy, &rule);
        assert_eq!(test_box.script(&script).exits(status).stdout, output, "{rule}");
    }
    assert!(test_box.log_lines("folder_decided_ahead").iter().any(|line| line.contains("mine")));

    test_box.write(&policy, "");
    test_box.here(&["shell", "--shadow", "-c", &script]).exits(1);
    test_box.write(
        &config,
        &plain.replace("[agent]", "[agent]\nfilesystem.deny = ['~/project/node_modules/tides']"),
    );
    test_box.script(&script).exits(1).never_shows("high");
}

#[test]
fn a_signal_does_not_interrupt_a_rename() {
    let test_box = test_box();
    test_box.write(
        "project/renames.py",
        // The signal comes at a random moment of each round, however fast the machine is.
        "import os, random, signal, time\n\
         signal.signal(signal.SIGALRM, lambda *_: None)\n\
         random.seed(1)\n\
         quickest = 1\n\
         for _ in range(2000):\n    start = time.monotonic()\n    \
             signal.setitimer(signal.ITIMER_REAL, random.uniform(0, 2 * quickest))\n    \
             os.mkdir('/tmp/a')\n    os.rename('/tmp/a', '/tmp/b')\n    os.rmdir('/tmp/b')\n    \
             quickest = min(quickest, time.monotonic() - start)\n\
         signal.setitimer(signal.ITIMER_REAL, 0)\n",
    );
    test_box.script("python3 renames.py").ok();
}
