//! What the checkpoints are asked, and what comes of their answers.

use crate::checkpoints::ROOT;
use crate::harness::{TestBox, run};

#[test]
fn a_refused_command_has_no_effect_however_it_is_reached() {
    let test_box = TestBox::new();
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
        "cat <(@)",
        "bash -c '@'",
        "echo '@' | sh",
        "c=$(echo '@' | rev); $(echo $c | rev)",
        "c=$(echo '@' | rev); { /usr/bin/$(echo $c | rev); } & wait",
        "f() { @; }; f",
        "printf '#!/bin/sh\\n@' > s; chmod +x s; ./s",
    ];
    for form in forms {
        let output =
            test_box.shell(&format!("exec 2>/dev/null; {}", form.replace('@', "touch forbidden")));
        assert_eq!(output.stderr, "bulkhead: policy denied the command\n", "{form}");
        assert!(test_box.log().contains(&"ask touch forbidden".into()), "{form}");
        assert!(!test_box.path("project/forbidden").exists(), "{form}");
    }
    assert_eq!(test_box.shell("touch forbidden").status, 126);
}

#[test]
fn a_script_or_a_shell_is_asked_about_though_its_name_is_computed() {
    let test_box = TestBox::new();
    let script =
        "d=scr; ${d}ipts/build.sh forbidden; PATH=scripts:$PATH; b=bu; ${b}ild.sh forbidden
        s=s; ${s}h -c 'echo ran' forbidden; command ${d}ipts/build.sh forbidden";
    assert_eq!(test_box.shell(script).stdout, "");
    assert_eq!(test_box.log().iter().filter(|line| line.starts_with("ask")).count(), 4);
}

#[test]
fn builtins_raise_nothing_and_a_status_is_recorded_before_the_script_goes_on() {
    let test_box = TestBox::new();
    test_box.shell(
        "cd src; echo; printf x; test -d .; read x; type ls; grep -q nothing app.py; sleep 0",
    );
    let mut log = test_box.log();
    log.retain(|line| !line.starts_with("open"));
    let grep = "grep -q nothing app.py";
    assert_eq!(
        log,
        [&format!("ask {grep}"), &format!("ended 1 {grep}"), "ask sleep 0", "ended 0 sleep 0"]
    );
}

#[test]
fn nothing_runs_without_the_checkpoint_and_a_restart_is_survived() {
    let test_box = TestBox::new();
    let mut command = test_box.interpreter("bash");
    let output = run(command
        .env("BULKHEAD_SHELL_SOCKET", test_box.path("none"))
        .args(["-c", "rm README.md"]));
    assert_eq!(output.status, 125);
    assert!(test_box.path("project/README.md").exists());
    let output = test_box.shell("echo a >> f; test -e restart; sleep .1; echo b >> f; cat f");
    assert_eq!(output.stdout, "a\nb\n");
}

#[test]
fn a_denial_is_said_once_even_if_errors_are_hidden() {
    let test_box = TestBox::new();
    test_box.bash("echo key > secret; ln -s ../secret src/alias; mkdir -p d/secret; touch d/a d/z");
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
        let output = test_box.shell(&format!("{{ {command}; }} 2>/dev/null"));
        assert_eq!(output.stderr, "bulkhead: policy denied the secret\n", "{command}");
        assert!(output.status != 0 && output.stdout.is_empty(), "{command}");
    }
    assert_eq!(test_box.bash("cat secret; ls d").stdout, "key\nsecret\n");
    let output = test_box.shell("cat secret secret");
    assert_eq!(output.stderr.matches("bulkhead:").count(), 1);
    assert!(output.stderr.ends_with("cat: secret: Permission denied\n"));
    let output = run(test_box.interpreter("python3").args(["-c", "open('secret')"]));
    assert!(
        output.stderr.ends_with("PermissionError: [Errno 2] policy denied the secret: 'secret'\n"),
        "{output:?}"
    );
}

#[test]
fn a_long_output_is_one_open() {
    let test_box = TestBox::new();
    test_box.shell("seq 50000 > a; for i in 1 2 3; do echo $i; done >> b");
    let mut log = test_box.log();
    log.retain(|line| line.starts_with("open"));
    assert_eq!(log, [format!("open Replace {ROOT}/a"), format!("open Append {ROOT}/b")]);
}

#[test]
fn the_folders_above_a_root_exist_and_the_sockets_are_hidden() {
    let output = TestBox::new()
        .shell("cd ..; pwd; ls; ls / | grep bulkhead-test; (set; env) | grep BULKHEAD_");
    assert_eq!(
        (output.stdout.as_str(), output.stderr.as_str()),
        ("/bulkhead-test\nproject\nbulkhead-test\n", "")
    );
}

#[test]
fn what_cannot_be_done_is_said_even_if_errors_are_hidden() {
    let test_box = TestBox::new();
    for command in [
        "stat -c %U README.md",
        "find . -user root",
        "tail -f README.md",
        "awk 1 /dev/urandom",
        "bash --rcfile x",
        "curl -K config",
        "ulimit -n 64",
        "f() { caller; }; f",
        "f() { f; }; f",
    ] {
        let output = test_box.shell(&format!("{{ {command}; }} 2>/dev/null"));
        assert!(
            output.status != 0 && output.stderr.contains("portable engine"),
            "{command}: {}",
            output.stderr
        );
    }
    let output = test_box.shell("sleep 600 & exit 3");
    assert!(
        output.status == 3 && output.stderr.contains("a background job was stopped"),
        "{output:?}"
    );
}

#[test]
fn a_file_that_is_often_sought_is_explained_when_it_is_named() {
    let test_box = TestBox::new();
    test_box.bash("mkdir secret; echo key > secret/.gitignore");
    for command in ["sed -n p", "rg key", "read x <"] {
        let output = test_box.shell(&format!("{command} secret/.gitignore 2>/dev/null"));
        assert!(
            output.stderr.starts_with("bulkhead: policy denied the secret\n"),
            "{command}: {output:?}"
        );
        assert_eq!(output.stdout, "");
    }
}

#[test]
fn a_background_job_is_stopped_whatever_the_exit_trap() {
    let cases = [
        ("trap 'echo bye $?' EXIT INT", 1, "bye 1\n"),
        ("trap 'echo bye; exit 4' 0", 4, "bye\n"),
        ("trap - EXIT", 1, ""),
    ];
    // Each case waits two seconds for its background job, so they wait together.
    std::thread::scope(|scope| {
        for (trap, status, said) in cases {
            scope.spawn(move || {
                let output = TestBox::new().shell(&format!("{trap}; sleep 30 & false"));
                assert_eq!((output.status, output.stdout.as_str()), (status, said), "{trap}");
                assert!(output.stderr.contains("a background job was stopped"), "{output:?}");
            });
        }
    });
}
