//! What a newcomer sees: one line, clear refusals, and a summary.

use super::site;
use crate::harness::{Output, Running, kernel};

#[track_caller]
fn assert_one_line(ran: &Output, text: &str) {
    ran.exits(1).says(text);
    assert_eq!(ran.stderr.lines().count(), 1, "{}", ran.stderr);
}

#[test]
fn a_start_is_one_line_and_adds_nothing_to_the_project() {
    let mut site = site();
    let before = site.outside("find . -ls").stdout;
    // On an older kernel too.
    for abi in [kernel::landlock_abi(), 2] {
        let ran = site.set("BULKHEAD_LANDLOCK_ABI", &abi.to_string()).here(&[
            "run",
            "--",
            "sh",
            "-c",
            "cat README.md; exit 7",
        ]);
        assert_eq!(ran.exits(7).stdout, "Tides\n");
        assert_eq!(
            ran.stderr,
            "bulkhead: box for ~/project · preset general · no model · native engine\n"
        );
    }
    assert_eq!(site.script("true").stderr, "");
    assert_eq!(site.outside("find . -ls").stdout, before);
    site.here(&["run", "--verbose", "true"])
        .says("with no policy decision over these paths")
        .says("/box-home\n");
    assert!(site.here(&["log"]).ok().contains("~/project/README.md"));
}

#[test]
fn arguments_and_awkward_folder_names_stay_as_they_are() {
    let site = site();
    for folder in ["a \"b\" [c] {d,e} \\ * ${NAME}", "ünïcode", "line\nbreak"] {
        site.write(
            &format!("{folder}/run me"),
            "#!/bin/sh\nprintf '%s|' \"$@\" >out; cat out .env",
        )
        .write(&format!("{folder}/.env"), "hidden");
        let ran = Running::start(
            &mut site.in_folder(folder, &["run", "./run me", "${HOME}", "--verbose", "a b"]),
        )
        .finish();
        if folder.contains('\n') {
            assert_one_line(&ran, "control character");
        } else {
            assert_eq!(
                ran.says("[policy: no_env]").stdout,
                "${HOME}|--verbose|a b|",
                "{}",
                ran.stderr
            );
        }
    }
}

#[test]
fn a_folder_that_is_no_project_gets_one_line() {
    let site = site();
    site.write(".ssh/id_rsa", "").write(".local/bin/tool", "");
    for (folder, text) in [
        ("", "is your home directory, so it cannot be the project"),
        ("/", "/ contains your home directory"),
        ("/usr", "system directory"),
        (".ssh", "credential store"),
        (".local", "holds Bulkhead's own state"),
    ] {
        for args in [["run", "true"].as_slice(), &["shell"], &["init"]] {
            assert_one_line(&Running::start(&mut site.in_folder(folder, args)).finish(), text);
        }
    }
    assert!(!site.has(".local/state") && !site.has(".config"));
}

#[test]
fn a_missing_agent_an_unset_key_and_a_wrong_flag_get_one_line() {
    let mut site = site();
    assert_one_line(&site.here(&["log"]), "no box has run in ~/project");
    assert_one_line(
        &site.here(&["run", "--", "claude"]),
        "claude is not found on your PATH; install it with `npm",
    );
    assert_one_line(&site.here(&["run", "./absent"]), "./absent is not found");
    assert_one_line(&site.here(&["run", "./README.md"]), "chmod +x");
    assert_one_line(&site.here(&["run"]), "name a command");
    for (flag, text) in [
        ("--map-host=a.test=b", "--map-host: "),
        ("--publish=0", "not a port"),
        ("--ca-file=README.md", "no PEM"),
    ] {
        assert_one_line(&site.here(&["run", flag, "touch", "ran"]), text);
    }
    site.here(&["run", "--allow-host=a\"b", "true"]).exits(2).says("the host holds '\"'");

    site.set("ANTHROPIC_API_KEY", " ")
        .write(".pi/agent/auth.json", "{}")
        .write("project/agent.py", "import strands\n");
    for (agent, key) in
        [("claude", "ANTHROPIC_API_KEY"), ("codex", "OPENAI_API_KEY"), ("pi", "ANTHROPIC_API_KEY")]
    {
        let ran = site.stand_in_for(agent).here(&["run", agent, "touch ran"]);
        assert_one_line(&ran, &format!("needs a key: set {key}"));
    }
    assert_one_line(&site.here(&["run", "python3", "agent.py"]), "A Strands agent needs a key");
    assert!(!site.has("project/ran"));
}

#[test]
fn the_summary_says_what_this_run_refused_and_how_to_allow_it() {
    let site = site();
    site.write("project/\x1b[2J.key", "").script("cat .env").says("refused 1 operation ");
    let ran = site.here(&[
        "run",
        "sh",
        "-c",
        "cat ./*.key ./*.key; curl -s https://other.test/ >/dev/null; true",
    ]);
    let summary = ran.never_shows(".env").stderr.split_once("bulkhead: refused ").unwrap().1;
    let expected = "3 operations (`bulkhead log` has every decision)
  read ~/project/\\u{1b}[2J.key (2 times)
    why: the rule no_private_keys: A file with such a name holds a private key.
    to allow: run `bulkhead init`, and change no_private_keys in the policy that it writes
  connect to other.test:443
    why: no rule permits it
    to allow: --allow-host other.test
";
    assert_eq!(summary, expected);
}

#[test]
fn a_shell_joins_the_running_box_and_a_second_run_gets_its_own() {
    let site = site();
    let mut first = Running::start(
        &mut site.in_folder("project", &["run", "sh", "-c", "echo first >/tmp/who; echo up; cat"]),
    );
    first.expect("up\n");
    assert_eq!(site.script("cat /tmp/who").ok(), "first\n");
    assert!(site.here(&["status"]).ok().contains("serving"));
    assert_one_line(
        &site.here(&["shell", "--allow-host=other.test", "-c", "true"]),
        "join it without those flags",
    );

    let second = site.here(&["run", "cat", "README.md", "/tmp/who", ".env"]);
    assert_eq!(second.says("`bulkhead log --config ~/.local/state/").stdout, "Tides\n");
    first.finish().ok();
}
