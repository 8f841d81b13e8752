//! A program with a `[tool.*]` table runs in a sandbox of its own.

use crate::harness::{BASH_AGENT, EXEC, READ, SECRET, TestBox, forbid_program};

/// `~/bin/run SCRIPT` evaluates a script as the tool.
fn test_box(table: &str) -> TestBox {
    let mut test_box = TestBox::new();
    test_box.write("bin/run", "#!/bin/bash\neval \"${@: -1}\"\n").write("data/file", "data\n");
    test_box
        .variables
        .push(("PATH".into(), format!("{}:/usr/bin:/bin", test_box.at("bin").display())));
    test_box.config(&format!("{BASH_AGENT}[tool.run]\n{table}"));
    test_box
}

#[test]
fn a_tool_has_its_own_files_and_environment_and_not_its_callers() {
    let test_box =
        test_box("command = [\"run\"]\nenv.OWN = \"table\"\nfilesystem.read = [\"data\"]\n");
    let output = test_box.shell(r#"echo piped | CALLERS=1 run 'cat - ~/data/file; echo $OWN ${CALLERS-none}; ls -A; exit 5'"#);
    assert_eq!(output.exits(5).stdout, "piped\ndata\ntable none\n");
    test_box.shell("cat ~/data/file").exits(1).says("No such file");
    test_box.shell("run 'echo new >~/data/file'").exits(1);
    assert_eq!(test_box.read("data/file"), "data\n");
    test_box.assert_logged(&[
        "permit shell shell:spawn ~/bin/run programs",
        "permit tool.run shell:exec cat shell_commands",
    ]);
}

#[test]
fn a_tool_needs_a_permit_and_a_forbid_stops_what_it_starts() {
    let test_box =
        test_box("command = [\"run\"]\nfilesystem = { read = [\"data\"], write = [\"data\"] }\n");
    test_box.policy(&[READ, EXEC]).shell("run 'rm ~/data/file'").exits(126).says("[default-deny]");
    test_box
        .also(&[&forbid_program("rm")])
        .shell("run 'rm ~/data/file'")
        .exits(126)
        .says("[policy: no_rm]");
    assert!(test_box.has("data/file"));
    test_box.also(&[]).agent("run 'rm ~/data/file'").ok();
    assert!(!test_box.has("data/file"));
}

#[test]
fn other_leading_arguments_are_refused() {
    let test_box = test_box("command = [\"run\", \"fixed\"]\n");
    assert_eq!(test_box.shell("run fixed 'echo ran'").ok(), "ran\n");
    assert_eq!(
        test_box
            .shell("run other 'echo ran'")
            .exits(126)
            .says("no `[tool.<name>] command` matches")
            .stdout,
        ""
    );
}

#[test]
fn with_view_a_tool_sees_the_project_under_the_policy() {
    let test_box = test_box("command = [\"run\"]\nview = true\n");
    let output = test_box.shell("run 'cat README.md .env'");
    assert_eq!(output.exits(1).says("[policy: no_env]").never_shows(SECRET).stdout, "Tides\n");
    test_box.assert_logged(&["deny tool.run fs:read ~/project/.env no_env"]);
}

#[test]
fn an_edit_by_a_tool_with_a_direct_grant_is_seen_whole() {
    let test_box = TestBox::new();
    test_box.config(&format!("{BASH_AGENT}[tool.tee]\ncommand = [\"tee\"]\nfilesystem = {{ read = [\"project\"], write = [\"project\"] }}\n"));
    let output = test_box.shell(
        "for n in 3 5000 1; do seq $n | tee README.md >/dev/null; cat README.md | wc -l; done",
    );
    assert_eq!(
        output.says("[tool.tee] `read` grants").says("so no_env cannot stop it there").ok(),
        "3\n5000\n1\n"
    );
}

#[test]
fn a_grant_that_has_become_a_link_refuses_the_launch() {
    let test_box = test_box("command = [\"run\"]\nfilesystem.read = [\"project/docs\"]\n");
    test_box.write("project/docs/file", "docs\n");
    let output =
        test_box.shell("run 'cat docs/file'; mv docs old; ln -s ../data docs; run 'cat docs/file'");
    assert_eq!(output.exits(125).says("is a symbolic link now").stdout, "docs\n");
}

#[test]
fn a_debugger_works_once_its_table_turns_tracing_off() {
    let trace = "run 'python3 -c \"import ctypes; exit(ctypes.CDLL(None).ptrace(0, 0, 0, 0) != 0)\"; exit $?'";
    test_box("command = [\"run\"]\n").shell(trace).exits(1);
    test_box("command = [\"run\"]\ntrace = false\n").shell(trace).ok();
}

#[test]
fn a_credential_store_is_open_only_to_the_table_that_names_it() {
    let test_box = test_box("command = [\"run\"]\nfilesystem.read = [\"~/.aws\"]\n");
    test_box.write(".aws/credentials", SECRET);
    assert_eq!(
        test_box.shell("run 'cat ~/.aws/credentials'").says("[tool.run]: exposes ").ok(),
        SECRET
    );
    test_box.shell("cat ~/.aws/credentials").exits(1).never_shows(SECRET);
    test_box.also(&[r#"permit (principal, action == Box::Action::"fs:read", resource) when { context.input.path like "~/*" };"#]);
    assert_eq!(test_box.shell("cat ~/data/file ~/.aws/credentials").exits(1).stdout, "data\n");
}

#[test]
fn a_script_in_the_project_runs_with_an_interpreter_that_its_caller_cannot_see() {
    let test_box = test_box("command = ['./project/deploy']\n");
    test_box.outside("cp /bin/bash ../bin/shell").ok();

    // A `#!` line cannot hold the space in the home's path, so the line names a link.
    let link = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(test_box.at("bin/shell"), link.path().join("shell")).unwrap();
    test_box
        .write("project/deploy", &format!("#!{}/shell\necho deployed\n", link.path().display()));
    assert_eq!(
        test_box.shell("./deploy").says("which the box may be able to change").ok(),
        "deployed\n"
    );
}
