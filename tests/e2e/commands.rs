//! Real bash, with every exec decided.

mod ending;
#[cfg(target_os = "linux")]
mod narrow;

use crate::harness::{BASH_AGENT, EXEC, READ, Running, SECRET, TestBox, WRITE, forbid_program};

#[test]
fn statuses_and_signals_come_through() {
    let test_box = TestBox::new();
    test_box.agent("exit 7").exits(7);
    test_box.agent("kill -KILL $$").exits(137);
    test_box.shell("kill -TERM $$").exits(143);
    test_box.shell("no-such-program").exits(127);
    assert_eq!(
        test_box.agent("bash -c 'exit 9'; echo $?; sh -c 'kill -USR1 $$'; echo $?").ok(),
        "9\n138\n"
    );
}

#[test]
fn the_agents_bash_takes_any_flags_and_inherits_as_usual() {
    let test_box = TestBox::new();
    test_box.write("project/sub/script", "echo script $1\n");
    let output = test_box.agent(
        r#"cd sub; umask 027; export MINE=kept
        /bin/bash -l -c 'echo login'; bash -euo pipefail script one; echo 'echo from stdin' | /bin/sh -s
        bash -c 'echo $MINE ${PWD##*/} $(umask) $0 $1; echo extra >&5' zero first 5>&1
        sh -c '[[ -n $BASH_VERSION ]] && echo sh is bash'; zsh -c 'echo zsh'"#,
    );
    assert_eq!(
        output.ok(),
        "login\nscript one\nfrom stdin\nkept sub 0027 zero first\nextra\nsh is bash\nzsh\n"
    );
}

#[test]
fn input_and_binary_output_stream() {
    let test_box = TestBox::new();
    let mut running = Running::start(
        &mut test_box.command("run", &["--", "bash -c 'read -r a; echo got $a; cat'"]),
    );
    running.send("first\n");
    running.expect("got first\n");
    let mut random = fastrand::Rng::with_seed(1);
    let data: Vec<u8> = (0..12 << 20).map(|_| random.u8(..)).collect();
    running.send(&data);
    assert!(running.finish().exits(0).bytes == [b"got first\n", data.as_slice()].concat());
}

#[test]
fn a_background_job_outlives_its_command_but_not_the_box() {
    let test_box = TestBox::new();
    let mut running = test_box.start();
    running.ask("mkfifo /tmp/go; bash -c '{ cat /tmp/go >later; echo >/tmp/go; sleep 600; } >/dev/null 2>&1 &'");
    assert_eq!(running.ask("echo now >/tmp/go; read -r </tmp/go; cat later"), "now\n[0]");
    let started = crate::harness::processes::descendants(running.pid());
    running.finish().ok();
    assert!(!started.into_iter().any(crate::harness::processes::is_alive));
}

#[test]
fn a_forbidden_program_never_runs_however_it_is_reached() {
    let test_box = TestBox::new();
    test_box
        .write("project/script", "#!/bin/sh\nrm scratch.txt\n")
        .write("project/by-rm", "#!/bin/rm scratch.txt\n");
    let routes = [
        "rm scratch.txt",
        "/usr/bin/../bin/rm scratch.txt",
        "(exec -a cat rm scratch.txt)",
        "ln -sf /bin/rm /tmp/cat && /tmp/cat scratch.txt",
        "echo scratch.txt | xargs rm",
        "find . -name scratch.txt -exec rm {} +",
        "env -i timeout 60 bash -c 'x=$(rm scratch.txt)'",
        "./script",
        "cp by-rm /tmp && /tmp/by-rm",
        r#"python3 -c 'import subprocess; subprocess.run(["rm", "scratch.txt"])'"#,
        r#"python3 -c 'import os; os.execve(os.open("/bin/rm", os.O_RDONLY), ["cat", "scratch.txt"], {})'"#,
        r#"python3 -c 'import os, threading as t; t.Thread(target=os.execv, args=["/bin/rm", ["x", "scratch.txt"]]).start()'"#,
        "setsid -w rm scratch.txt",
    ];
    for route in routes {
        for run in [TestBox::shell, TestBox::agent] {
            run(test_box.also(&[&forbid_program("rm")]), route)
                .says("on 'rm' [policy: no_rm]: Not rm.");
            assert!(test_box.has("project/scratch.txt"), "{route}");
        }
        test_box.also(&[]).shell(route);
        assert!(!test_box.has("project/scratch.txt"), "`{route}` is no route");
        test_box.write("project/scratch.txt", "");
    }
    test_box.also(&[&forbid_program("rm")]).shell("rm scratch.txt").exits(126);
}

#[test]
fn a_program_that_is_no_standard_utility_needs_a_spawn_permit() {
    let test_box = TestBox::new();
    test_box.policy(&[READ, WRITE, EXEC]);
    test_box.shell("git init -q .").exits(126).says("on '/usr/bin/git' [default-deny]");
    test_box
        .shell("cp /bin/touch cat && ./cat made")
        .exits(126)
        .says("on '~/project/cat' [default-deny]");
    assert!(!test_box.has("project/.git") && !test_box.has("project/made"));

    let only_make = r#"@id("make") permit (principal, action == Box::Action::"shell:spawn", resource)
        when { context.input.program == "make" };"#;
    test_box
        .policy(&[READ, WRITE, only_make])
        .write("project/Makefile", "all:\n\t@git init -q .\n")
        .shell("make")
        .ok();
    test_box.assert_logged(&[
        "permit shell shell:spawn /usr/bin/make make",
        "permit shell shell:spawn /usr/bin/git <no-permit-needed>",
    ]);
}

#[test]
fn an_agents_wrapper_of_a_utility_needs_no_permit_and_excuses_nothing() {
    let test_box = TestBox::new();
    test_box.config(&format!("{BASH_AGENT}filesystem = {{ read = ['own'], write = ['own'] }}\n"));
    test_box.policy(&[READ, WRITE, EXEC]);
    let wrapper = "#!/bin/sh\necho wrapped\n\"$@\"\n";
    test_box.write("own/rm", wrapper).write("own/other", wrapper).write("project/rm", wrapper);
    test_box.write("own/cat", "#!/usr/bin/perl\nprint 'wrapped';\n");

    assert_eq!(
        test_box.shell("~/own/rm cat README.md").never_shows("denied").ok(),
        "wrapped\nTides\n"
    );
    test_box.shell("~/own/rm git --version").exits(126).says("git' [default-deny]");
    for other in ["~/own/other", "~/own/cat", "./rm"] {
        test_box.shell(other).exits(126).says("[default-deny]").never_shows("wrapped");
    }
    let no_spawns = r#"forbid (principal, action == Box::Action::"shell:spawn", resource);"#;
    test_box.policy(&[READ, WRITE, EXEC, no_spawns]);
    test_box.shell("~/own/rm").exits(126).never_shows("wrapped");
}

#[test]
fn a_denial_is_printed_once_with_its_rule_on_the_commands_own_stderr() {
    let test_box = TestBox::new();
    let output =
        test_box.agent("bash -c 'cat .env .env README.md' 2>/tmp/errors; echo $?; cat /tmp/errors");
    let expected = "Tides\n1\n\
        bulkhead: policy denied this operation on '~/project/.env' [policy: no_env]: The .env file holds secrets.\n\
        cat: .env: Permission denied\ncat: .env: Permission denied\n";
    assert_eq!(output.ok(), expected);
    assert!(!output.stderr.contains("[policy: no_env]"));
    test_box.agent("bash -c 'cat .env' 2>errors").exits(1);
    assert!(
        test_box.read("project/errors").contains("[policy: no_env]"),
        "even if that is a file in the view"
    );
    test_box.shell("cat .env 2>/dev/null").says("[policy: no_env]");
}

#[test]
fn a_name_stays_text_in_a_denial_and_in_the_log() {
    let test_box = TestBox::new();
    test_box.write("project/\x1b[2J\n/.env", SECRET);
    test_box.shell("cat */.env").says(r"on '~/project/\u{1b}[2J\n/.env'").never_shows("\x1b");
    assert!(test_box.bulkhead("log", &[]).never_shows("\x1b").ok().contains(r"\u{1b}[2J\n/.env"));
}

#[test]
fn an_exit_status_is_in_history_for_the_next_command_and_the_next_run() {
    let test_box = TestBox::new();
    test_box.also(&[r#"@id("test_first") forbid (principal, action == Box::Action::"shell:exec", resource)
        when { context.input.program == "touch" }
        unless temporal { formerly within 1h Box::Action::"shell:exec"::response{ input.program: "grep", output.status: 0 } };"#]);
    test_box.shell("grep -q Waves README.md; touch early").exits(126).says("[policy: test_first]");
    test_box.shell("grep -q Tides README.md; touch one").ok();
    test_box.shell("touch two").ok();
    assert_eq!(
        ["early", "one", "two"].map(|name| test_box.has(&format!("project/{name}"))),
        [false, true, true]
    );
}

#[test]
fn a_script_agent_runs_in_its_own_sandbox_and_what_it_starts_is_decided() {
    let shell = "#!/bin/sh\ncat ~/project/private\nrm scratch.txt\necho rm $?\nbash -c 'cat private'\nexit 3\n";
    let python = r#"#!/usr/bin/env python3
import subprocess, sys
print(open("private").read(), end="", flush=True)
print("rm", subprocess.run(["rm", "scratch.txt"]).returncode, flush=True)
subprocess.run("cat private", shell=True)
sys.exit(3)
"#;
    let agent_only = r#"@id("agent_only") forbid (principal, action == Box::Action::"fs:read", resource)
        when { context.input.path like "*/private" && context.input.caller != "agent" };"#;
    for script in [shell, python] {
        let test_box = TestBox::new();
        test_box.write("agent", script).write("project/private", "mine\n");
        test_box.config("[agent]\ncommand = [\"./agent\"]\nworkspace = \"project\"\n");
        let output = test_box
            .policy(&[READ, WRITE, EXEC, agent_only, &forbid_program("rm")])
            .bulkhead("run", &[]);
        assert_eq!(output.exits(3).stdout, "mine\nrm 126\n");
        assert!(test_box.has("project/scratch.txt"));
        test_box.assert_logged(&[
            "permit agent shell:spawn ~/agent <no-permit-needed>",
            "deny agent shell:exec rm no_rm",
            "deny shell fs:read ~/project/private agent_only",
        ]);
    }
}

#[test]
fn shell_joins_a_running_box() {
    let test_box = TestBox::new();
    let mut running = test_box.start();
    running.ask("echo from the agent >/tmp/note");
    assert_eq!(test_box.shell("cat /tmp/note; exit 4").exits(4).stdout, "from the agent\n");
    test_box.shell("cat .env").exits(1).says("[policy: no_env]").never_shows(SECRET);
    assert_eq!(running.ask("echo still here"), "still here\n[0]");
}

#[test]
fn a_program_cannot_pass_as_the_interpreter_of_a_permitted_script() {
    let test_box = TestBox::new();
    let disguised = "mkdir -p /tmp/usr/bin; cd /tmp; ln -s /usr/bin/make usr/bin/zcat; p=/proc/self/cwd/usr/bin/zcat
        exec -a /usr/bin/cat $p --version $p";
    assert!(test_box.shell(disguised).ok().contains("GNU Make"));
    test_box
        .policy(&[READ, EXEC])
        .shell(disguised)
        .exits(126)
        .says("on '/usr/bin/make' [default-deny]")
        .never_shows("GNU Make");
}

#[test]
fn the_agents_bash_inherits_limits_and_survives_a_deleted_folder() {
    let test_box = TestBox::new();
    let script = "ulimit -n 20 -t 700; nice -n 5 bash -c 'ulimit -n; ulimit -Ht; nice'";
    assert_eq!(test_box.agent(script).ok(), test_box.outside(script).ok());
    let script = "mkdir d; cd d; rmdir ../d; bash -c 'echo *; cd ~/project && ls'
        python3 -c 'import os; print(os.listdir())'";
    assert_eq!(test_box.agent(script).ok(), "*\nREADME.md\nscratch.txt\n[]\n");
}
