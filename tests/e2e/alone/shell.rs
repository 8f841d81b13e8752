//! The shell checkpoint around a command that has no sandbox.

use super::*;

fn test_box() -> TestBox {
    let test_box = TestBox::new();
    test_box.config("[tool.touch]\ncommand = ['touch', 'only-this']\n");
    test_box.write("policy.dw", example("// policy.dw: commands"));
    test_box
}

fn begin(test_box: &TestBox, script: &str) -> Running {
    let mut command = command(test_box, "shell", &["-c", script]);
    Running::start(command.current_dir(test_box.at("project")).env("TIDE", "high"))
}

fn run(test_box: &TestBox, script: &str) -> Output {
    begin(test_box, script).finish()
}

#[test]
fn a_command_has_its_callers_folder_variables_input_and_status() {
    let test_box = test_box();
    let _decider = start(&test_box, "decider");
    let script =
        "cat README.md - | tr a-z A-Z; touch made; python3 -c 'print(6 * 7)'; echo $TIDE; exit 7";
    let mut shell = test_box.host("sh");
    shell.current_dir(test_box.at("project")).env("TIDE", "high");
    shell.args(["-c", r#"echo typed | "$0" --config ../box.toml -c "$1""#]);
    let output = Running::start(shell.arg(program("shell")).arg(script)).finish();
    output.exits(7).says("NOT confined");
    assert_eq!(output.stdout, "TIDES\nTYPED\n42\nhigh\n");
    assert!(test_box.has("project/made"));
}

#[test]
fn a_forbidden_program_does_not_run_however_it_is_started() {
    let test_box = test_box();
    let decider = start(&test_box, "decider");
    for script in ["rm scratch.txt", "env bash -c 'exec -a ls rm scratch.txt'"] {
        run(&test_box, script).exits(126).says("[policy: no_rm]");
    }
    run(&test_box, "echo scratch.txt | xargs rm").says("[policy: no_rm]");
    run(&test_box, r#"python3 -c 'import os; os.system("rm scratch.txt")'"#)
        .says("[policy: no_rm]");
    stop(decider, Signal::TERM).ok();
    test_box.assert_logged(&["deny shell shell:exec rm no_rm"]);

    run(&test_box, "mv scratch.txt moved").exits(126).says(NO_DECIDER);
    assert!(test_box.has("project/scratch.txt"));
}

#[test]
fn one_commands_status_counts_for_the_next() {
    let test_box = test_box();
    let _decider = start(&test_box, "decider");
    test_box.write("project/Makefile", "test:\n\t@grep -q $(WORD) README.md\n");
    let push = || run(&test_box, "git -C repo push");
    run(&test_box, "git init -q repo").ok();
    push().exits(126).says("[policy: tested]");
    run(&test_box, "WORD=Storms make test").exits(2);
    push().exits(126).says("[policy: tested]");
    run(&test_box, "WORD=Tides make test").ok();
    push().exits(128).says("No configured push destination");
}

#[test]
fn nothing_is_left_whichever_process_ends() {
    let test_box = test_box();
    let _decider = start(&test_box, "decider");
    for ending in ["command", "term", "client", "checkpoint", "tracer"] {
        let mut shell = begin(&test_box, "setsid sleep 600 >/dev/null 2>&1 & echo $PPID.; read -r");
        let tracer = shell.expect(".\n").trim_end_matches(".\n").parse().unwrap();
        let checkpoint = test_box.service("shell")["pid"].as_i64().unwrap() as i32;
        assert_confined(checkpoint);
        let family = processes::descendants(shell.pid());
        assert!(family.len() >= 4 && family.contains(&tracer), "{ending}: {family:?}");
        match ending {
            "command" => drop(shell.finish().exits(1)),
            "term" => drop(stop(shell, Signal::TERM).exits(143)),
            "client" => drop(stop(shell, Signal::KILL)),
            _ => {
                let victim = if ending == "tracer" { tracer } else { checkpoint };
                processes::signal(victim, Signal::KILL);
                shell.wait().exits(125);
            }
        }
        eventually(ending, || !family.iter().copied().any(processes::is_alive));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn neither_an_untraced_child_nor_a_link_on_the_path_gets_round_a_rule() {
    let test_box = test_box();
    let _decider = start(&test_box, "decider");
    let untraced = format!(
        "import ctypes, os\nchild = ctypes.CDLL(None).syscall({}, {}, 0, 0, 0, 0)\n\
         child or os.execvp('rm', ['rm', 'scratch.txt'])\nchild < 0 or os.wait()\nprint(child)",
        libc::SYS_clone,
        libc::CLONE_UNTRACED | libc::SIGCHLD
    );
    test_box.write("project/untraced.py", &untraced);
    assert_eq!(run(&test_box, "python3 untraced.py").ok(), "-1\n");

    test_box.write("own-bin/.keep", "");
    let mut linked = command(
        &test_box,
        "shell",
        &["-c", "ln -s /bin/rm own-bin/list; list project/scratch.txt"],
    );
    let path = format!("{}:/usr/bin:/bin", test_box.at("own-bin").display());
    Running::start(linked.current_dir(&test_box.home).env("PATH", path))
        .finish()
        .says("[policy: no_rm]");
    assert!(test_box.has("project/scratch.txt"));
}

#[test]
fn its_caller_may_ignore_its_children() {
    let test_box = test_box();
    let _decider = start(&test_box, "decider");
    let mut caller = test_box.host("env");
    caller.arg("--ignore-signal=CHLD").arg(program("shell"));
    caller.args(["--config", "box.toml", "-c", "cat project/README.md"]);
    assert_eq!(Running::start(&mut caller).finish().ok(), "Tides\n");
}

#[test]
fn a_helper_gets_to_finish() {
    let test_box = test_box();
    let _decider = start(&test_box, "decider");
    run(&test_box, "seq 3 | tee >(sleep 0.3; cat > copy) >/dev/null").ok();
    assert_eq!(test_box.read("project/copy"), "1\n2\n3\n");
}
