//! What the checkpoints are asked, and what comes of their answers.

use crate::checkpoints::ROOT;
use crate::site::{TestBox, run};

#[test]
fn a_refused_command_has_no_effect_however_it_is_reached() {
    let site = TestBox::new();
    let forms = [
        "@",
        "echo $(@) `@`",
        "eval '@'",
        "echo '@' > s; source s",
        "trap '@' EXIT",
        "echo | xargs @",
        "find README.md -exec @ \\;",
        "awk 'BEGIN { system(\"@\") }'",
        "env timeout 5 nohup @",
        "command @",
        "(exec @)",
        "exec -c @",
        "/bin/@",
        "true | @ | true",
        "@ & wait",
        "coproc @; wait",
        "cat <(@)",
        "bash -c '@'",
        "echo '@' | sh",
        "c=$(echo '@' | rev); $(echo $c | rev)",
        "c=$(echo '@' | rev); { /usr/bin/$(echo $c | rev); } & wait",
        "f() { @; }; f",
        "printf '#!/bin/sh\\n@' > s; chmod +x s; ./s",
    ];
    for form in forms {
        let ran =
            site.shell(&format!("exec 2>/dev/null; {}", form.replace('@', "touch forbidden")));
        assert_eq!(ran.stderr, "bulkhead: policy denied the command\n", "{form}");
        assert!(site.log().contains(&"ask touch forbidden".into()), "{form}");
        assert!(!site.path("project/forbidden").exists(), "{form}");
    }
    assert_eq!(site.shell("touch forbidden").status, 126);
}

#[test]
fn a_script_or_a_shell_is_asked_about_though_its_name_is_computed() {
    let site = TestBox::new();
    let script =
        "d=scr; ${d}ipts/build.sh forbidden; PATH=scripts:$PATH; b=bu; ${b}ild.sh forbidden
        s=s; ${s}h -c 'echo ran' forbidden; command ${d}ipts/build.sh forbidden";
    assert_eq!(site.shell(script).stdout, "");
    assert_eq!(site.log().iter().filter(|line| line.starts_with("ask")).count(), 4);
}

#[test]
fn builtins_raise_nothing_and_a_status_is_recorded_before_the_script_goes_on() {
    let site = TestBox::new();
    site.shell(
        "cd src; echo; printf x; test -d .; read x; type ls; grep -q nothing app.py; sleep 0",
    );
    let mut log = site.log();
    log.retain(|line| !line.starts_with("open"));
    let grep = "grep -q nothing app.py";
    assert_eq!(
        log,
        [&format!("ask {grep}"), &format!("ended 1 {grep}"), "ask sleep 0", "ended 0 sleep 0"]
    );
}

#[test]
fn nothing_runs_without_the_checkpoint_and_a_restart_is_survived() {
    let site = TestBox::new();
    let mut command = site.interpreter("bash");
    let ran =
        run(command.env("BULKHEAD_SHELL_SOCKET", site.path("none")).args(["-c", "rm README.md"]));
    assert_eq!(ran.status, 125);
    assert!(site.path("project/README.md").exists());
    let ran = site.shell("echo a >> f; test -e restart; sleep .1; echo b >> f; cat f");
    assert_eq!(ran.stdout, "a\nb\n");
}

#[test]
fn a_denial_is_said_once_even_if_errors_are_hidden() {
    let site = TestBox::new();
    site.bash("echo key > secret; ln -s ../secret src/alias; mkdir -p d/secret; touch d/a d/z");
    for command in [
        "cat secret",
        "grep key src/alias",
        "read x < secret",
        "echo > secret",
        "source secret",
        "cd d/secret",
        "rm -rf d",
        "ln -sf $PWD/secret $TMPDIR/l; sort $TMPDIR/l",
        "python3 -c 'open(\"secret\", \"w\")'",
    ] {
        // The stand-in needs `/proc` to carry Python's notices.
        if command.starts_with("python") && !cfg!(target_os = "linux") {
            continue;
        }
        let ran = site.shell(&format!("{{ {command}; }} 2>/dev/null"));
        assert_eq!(ran.stderr, "bulkhead: policy denied the secret\n", "{command}");
        assert!(ran.status != 0 && ran.stdout.is_empty(), "{command}");
    }
    assert_eq!(site.bash("cat secret; ls d").stdout, "key\nsecret\n");
    let ran = site.shell("cat secret secret");
    assert_eq!(ran.stderr.matches("bulkhead:").count(), 1);
    assert!(ran.stderr.ends_with("cat: secret: Permission denied\n"));
    let ran = run(site.interpreter("python3").args(["-c", "open('secret')"]));
    assert!(
        ran.stderr.ends_with("PermissionError: [Errno 2] policy denied the secret: 'secret'\n"),
        "{ran:?}"
    );
}

#[test]
fn a_long_output_is_one_open() {
    let site = TestBox::new();
    site.shell("seq 50000 > a; for i in 1 2 3; do echo $i >> b; done");
    let mut log = site.log();
    log.retain(|line| line.starts_with("open"));
    assert_eq!(log, [format!("open Replace {ROOT}/a"), format!("open Append {ROOT}/b")]);
}

#[test]
fn the_folders_above_a_root_exist_and_the_sockets_are_hidden() {
    let ran = TestBox::new()
        .shell("cd ..; pwd; ls; ls / | grep bulkhead-test; (set; env) | grep BULKHEAD_");
    assert_eq!(
        (ran.stdout.as_str(), ran.stderr.as_str()),
        ("/bulkhead-test\nproject\nbulkhead-test\n", "")
    );
}

#[test]
fn what_cannot_be_done_is_said_even_if_errors_are_hidden() {
    let site = TestBox::new();
    for command in [
        "stat -c %U README.md",
        "find . -user root",
        "tail -f README.md",
        "wc -c < /dev/zero",
        "sort /dev/urandom",
        "seq -s, 200000",
        "bash --rcfile x",
        "curl -K config",
        "ulimit -n 64",
        "f() { f; }; f",
    ] {
        let ran = site.shell(&format!("{{ {command}; }} 2>/dev/null"));
        assert!(
            ran.status != 0 && ran.stderr.contains("portable engine"),
            "{command}: {}",
            ran.stderr
        );
    }
    let ran = site.shell("sleep 600 & exit 3");
    assert!(ran.status == 3 && ran.stderr.contains("a background job was stopped"), "{ran:?}");
}

#[test]
fn a_file_that_is_often_sought_is_explained_when_it_is_named() {
    let site = TestBox::new();
    site.bash("mkdir secret; echo key > secret/.gitignore");
    for command in ["sed -n p", "rg key", "read x <"] {
        let ran = site.shell(&format!("{command} secret/.gitignore 2>/dev/null"));
        assert!(
            ran.stderr.starts_with("bulkhead: policy denied the secret\n"),
            "{command}: {ran:?}"
        );
        assert_eq!(ran.stdout, "");
    }
}

#[test]
fn a_background_job_is_stopped_whatever_the_exit_trap() {
    let site = TestBox::new();
    for (trap, status, said) in [
        ("trap 'echo bye $?' EXIT INT", 1, "bye 1\n"),
        ("trap 'echo bye; exit 4' 0", 4, "bye\n"),
        ("trap - EXIT", 1, ""),
    ] {
        let ran = site.shell(&format!("{trap}; sleep 30 & false"));
        assert_eq!((ran.status, ran.stdout.as_str()), (status, said), "{trap}");
        assert!(ran.stderr.contains("a background job was stopped"), "{ran:?}");
    }
}
