//! The shell checkpoint around a command that has no sandbox.

use super::*;

fn site() -> TestBox {
    let site = TestBox::new();
    site.config("[tool.touch]\ncommand = ['touch', 'only-this']\n");
    site.write("policy.dw", example("// policy.dw: commands"));
    site
}

fn begin(site: &TestBox, script: &str) -> Running {
    let mut command = command(site, "shell", &["-c", script]);
    Running::start(command.current_dir(site.at("project")).env("TIDE", "high"))
}

fn run(site: &TestBox, script: &str) -> Output {
    begin(site, script).finish()
}

#[test]
fn a_command_has_its_callers_folder_variables_input_and_status() {
    let site = site();
    let _decider = start(&site, "decider");
    let script =
        "cat README.md - | tr a-z A-Z; touch made; python3 -c 'print(6 * 7)'; echo $TIDE; exit 7";
    let mut shell = site.host("sh");
    shell.current_dir(site.at("project")).env("TIDE", "high");
    shell.args(["-c", r#"echo typed | "$0" --config ../box.toml -c "$1""#]);
    let ran = Running::start(shell.arg(program("shell")).arg(script)).finish();
    ran.exits(7).says("NOT confined");
    assert_eq!(ran.stdout, "TIDES\nTYPED\n42\nhigh\n");
    assert!(site.has("project/made"));
}

#[test]
fn a_forbidden_program_does_not_run_however_it_is_started() {
    let site = site();
    let decider = start(&site, "decider");
    for script in ["rm scratch.txt", "env bash -c 'exec -a ls rm scratch.txt'"] {
        run(&site, script).exits(126).says("[policy: no_rm]");
    }
    run(&site, "echo scratch.txt | xargs rm").says("[policy: no_rm]");
    run(&site, r#"python3 -c 'import os; os.system("rm scratch.txt")'"#).says("[policy: no_rm]");
    stop(decider, Signal::TERM).ok();
    site.assert_logged(&["deny shell shell:exec rm no_rm"]);

    run(&site, "mv scratch.txt moved").exits(126).says(NO_DECIDER);
    assert!(site.has("project/scratch.txt"));
}

#[test]
fn one_commands_status_counts_for_the_next() {
    let site = site();
    let _decider = start(&site, "decider");
    site.write("project/Makefile", "test:\n\t@grep -q $(WORD) README.md\n");
    let push = || run(&site, "git -C repo push");
    run(&site, "git init -q repo").ok();
    push().exits(126).says("[policy: tested]");
    run(&site, "WORD=Storms make test").exits(2);
    push().exits(126).says("[policy: tested]");
    run(&site, "WORD=Tides make test").ok();
    push().exits(128).says("No configured push destination");
}

#[test]
fn nothing_is_left_whichever_process_ends() {
    let site = site();
    let _decider = start(&site, "decider");
    for ending in ["command", "term", "client", "checkpoint", "tracer"] {
        let mut shell = begin(&site, "setsid sleep 600 >/dev/null 2>&1 & echo $PPID.; read -r");
        let tracer = shell.expect(".\n").trim_end_matches(".\n").parse().unwrap();
        let checkpoint = site.service("shell")["pid"].as_i64().unwrap() as i32;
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
    let site = site();
    let _decider = start(&site, "decider");
    let untraced = format!(
        "import ctypes, os\nchild = ctypes.CDLL(None).syscall({}, {}, 0, 0, 0, 0)\n\
         child or os.execvp('rm', ['rm', 'scratch.txt'])\nchild < 0 or os.wait()\nprint(child)",
        libc::SYS_clone,
        libc::CLONE_UNTRACED | libc::SIGCHLD
    );
    site.write("project/untraced.py", &untraced);
    assert_eq!(run(&site, "python3 untraced.py").ok(), "-1\n");

    site.write("own-bin/.keep", "");
    let mut linked =
        command(&site, "shell", &["-c", "ln -s /bin/rm own-bin/list; list project/scratch.txt"]);
    let path = format!("{}:/usr/bin:/bin", site.at("own-bin").display());
    Running::start(linked.current_dir(&site.home).env("PATH", path))
        .finish()
        .says("[policy: no_rm]");
    assert!(site.has("project/scratch.txt"));
}

#[test]
fn its_caller_may_ignore_its_children() {
    let site = site();
    let _decider = start(&site, "decider");
    let mut caller = site.host("env");
    caller.arg("--ignore-signal=CHLD").arg(program("shell"));
    caller.args(["--config", "box.toml", "-c", "cat project/README.md"]);
    assert_eq!(Running::start(&mut caller).finish().ok(), "Tides\n");
}

#[test]
fn a_helper_gets_to_finish() {
    let site = site();
    let _decider = start(&site, "decider");
    run(&site, "seq 3 | tee >(sleep 0.3; cat > copy) >/dev/null").ok();
    assert_eq!(site.read("project/copy"), "1\n2\n3\n");
}
