//! What a newcomer sees: one line, clear refusals, and a summary.

use super::test_box;
use crate::harness::{Output, Running, kernel};

#[track_caller]
fn assert_one_line(output: &Output, text: &str) {
    output.exits(1).says(text);
    assert_eq!(output.stderr.lines().count(), 1, "{}", output.stderr);
}

#[test]
fn a_start_is_one_line_and_adds_nothing_to_the_project() {
    let mut test_box = test_box();
    let before = test_box.outside("find . -ls").stdout;
    // On an older kernel too.
    for abi in [kernel::landlock_abi(), 2] {
        let output = test_box.set("BULKHEAD_LANDLOCK_ABI", &abi.to_string()).here(&[
            "run",
            "--",
            "sh",
            "-c",
            "cat README.md; exit 7",
        ]);
        assert_eq!(output.exits(7).stdout, "Tides\n");
        assert_eq!(
            output.stderr,
            "bulkhead: box for ~/project · preset general · no model · native engine\n\
             bulkhead: ran 1 command\n"
        );
    }
    assert_eq!(test_box.script("true").stderr, "");
    assert_eq!(test_box.outside("find . -ls").stdout, before);
    test_box
        .here(&["run", "--verbose", "true"])
        .says("with no policy decision over these paths")
        .says("/box-home\n");
    assert!(test_box.here(&["log"]).ok().contains("~/project/README.md"));
}

#[test]
fn arguments_and_awkward_folder_names_stay_as_they_are() {
    let test_box = test_box();
    for folder in ["a \"b\" [c] {d,e} \\ * ${NAME}", "ünïcode", "line\nbreak"] {
        test_box
            .write(&format!("{folder}/run me"), "#!/bin/sh\nprintf '%s|' \"$@\" >out; cat out .env")
            .write(&format!("{folder}/.env"), "hidden");
        let output = Running::start(
            &mut test_box.in_folder(folder, &["run", "./run me", "${HOME}", "--verbose", "a b"]),
        )
        .finish();
        if folder.contains('\n') {
            assert_one_line(&output, "control character");
        } else {
            assert_eq!(
                output.says("[policy: secrets]").stdout,
                "${HOME}|--verbose|a b|\n",
                "{}",
                output.stderr
            );
        }
    }
}

#[test]
fn a_folder_that_is_no_project_gets_one_line() {
    let test_box = test_box();
    test_box.write(".ssh/id_rsa", "").write(".local/bin/tool", "");
    for (folder, text) in [
        ("", "is your home directory, so it cannot be the project"),
        ("/", "/ contains your home directory"),
        ("/usr", "system directory"),
        (".ssh", "credential store"),
        (".local", "holds Bulkhead's own state"),
    ] {
        for args in [["run", "true"].as_slice(), &["shell"], &["init"]] {
            assert_one_line(&Running::start(&mut test_box.in_folder(folder, args)).finish(), text);
        }
    }
    assert!(!test_box.has(".local/state") && !test_box.has(".config"));
}

#[test]
fn a_missing_agent_an_unset_key_and_a_wrong_flag_get_one_line() {
    let mut test_box = test_box();
    assert_one_line(&test_box.here(&["log"]), "no box has run in ~/project");
    assert_one_line(
        &test_box.here(&["run", "--", "claude"]),
        "claude is not found on your PATH; install it with `npm",
    );
    assert_one_line(&test_box.here(&["run", "./absent"]), "./absent is not found");
    assert_one_line(&test_box.here(&["run", "./README.md"]), "chmod +x");
    assert_one_line(&test_box.here(&["run"]), "name a command");
    for (flag, text) in [
        ("--map-host=a.test=b", "--map-host: "),
        ("--publish=0", "not a port"),
        ("--ca-file=README.md", "no PEM"),
    ] {
        assert_one_line(&test_box.here(&["run", flag, "touch", "ran"]), text);
    }
    test_box.here(&["run", "--allow-host=a\"b", "true"]).exits(2).says("the host holds '\"'");

    test_box
        .set("ANTHROPIC_API_KEY", " ")
        .write(".pi/agent/auth.json", "{}")
        .write("project/agent.py", "import strands\n");
    for (agent, key) in
        [("claude", "ANTHROPIC_API_KEY"), ("codex", "OPENAI_API_KEY"), ("pi", "ANTHROPIC_API_KEY")]
    {
        let output = test_box.stand_in_for(agent).here(&["run", agent, "touch ran"]);
        assert_one_line(&output, &format!("needs a key: set {key}"));
    }
    assert_one_line(&test_box.here(&["run", "python3", "agent.py"]), "A Strands agent needs a key");
    assert!(!test_box.has("project/ran"));
}

#[test]
fn the_summary_says_what_this_run_refused_and_how_to_allow_it() {
    let test_box = test_box();
    test_box
        .write("project/\x1b[2J.key", "a")
        .script("cat .env")
        .says("bulkhead: masked ~/project/.env;");
    let script = "cat ./*.key; git init -q; git add -f ./*.key; git add -f ./*.key; curl -s https://other.test/ >/dev/null; true";
    let output = test_box.here(&["run", "sh", "-c", script]);
    let summary = output.never_shows(".env").stderr.split_once("bulkhead: masked ").unwrap().1;
    let expected = "~/project/\\u{1b}[2J.key; what the box has built may hold stand-ins for your secrets
    to unmask one: pass --read with its path
bulkhead: refused 3 operations (`bulkhead log` has every decision)
  read ~/project/\\u{1b}[2J.key (2 times)
    why: it is masked, and masked text must not be committed; add the file to .gitignore (enforcement:limit)
  connect to other.test:443
    why: no rule permits it
    to allow: bulkhead allow other.test
";
    assert_eq!(summary, expected);
}

#[test]
fn a_shell_joins_the_running_box_and_a_second_run_gets_its_own() {
    let test_box = test_box();
    let mut first = Running::start(
        &mut test_box
            .in_folder("project", &["run", "sh", "-c", "echo first >/tmp/who; echo up; cat"]),
    );
    first.expect("up\n");
    assert_eq!(test_box.script("cat /tmp/who").ok(), "first\n");
    assert!(test_box.here(&["status"]).ok().contains("serving"));
    // A shell with flags of its own cannot be part of that run.
    let beside = test_box.here(&["shell", "--allow-host=a.test", "-c", "cat /tmp/who"]);
    assert_eq!(beside.exits(1).stdout, "");

    let second =
        test_box.here(&["run", "sh", "-c", "cat README.md /tmp/who; curl -s https://other.test/"]);
    assert_eq!(second.says("`bulkhead log` has").stdout, "Tides\n");
    assert!(test_box.here(&["log"]).ok().contains("other.test"));
    first.finish().ok();
}
