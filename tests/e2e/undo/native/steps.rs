//! A step is one command of the agent, or a burst of its own edits.

use super::super::assert_has;
use crate::harness::{Running, TestBox};

/// The command of each step of the last run.
fn commands(test_box: &TestBox) -> Vec<String> {
    let steps = test_box.objects("runs", &["last"]);
    steps.iter().map(|step| step["command"].as_str().unwrap().into()).collect()
}

#[test]
fn a_command_is_one_step_with_all_that_it_starts_and_the_agents_own_edits_are_others() {
    let test_box = TestBox::native();
    let command = "touch a; (echo >b); python3 -c \"open(\\\"c\\\", \\\"w\\\")\"; ( (sleep 0.1; echo >d) & ) | cat";
    test_box.write(
        "agent",
        &format!("#!/bin/bash\necho >e; echo >f; bash -c '{command}'; cat a; rm e; echo >g\n"),
    );
    test_box.config("[agent]\ncommand = ['./agent']\nworkspace = 'project'\n");
    test_box.bulkhead("run", &[]).ok();
    let commands = commands(&test_box);
    assert!(commands[0] == "(edits by agent)" && commands[3] == commands[0], "{commands:?}");
    assert_eq!(commands[1..3], [command, "rm e"]);
    assert_eq!(commands.len(), 4);

    let paths = |step| {
        Vec::from_iter(
            test_box.objects("diff", &["--step", step]).iter().map(|it| it["path"].to_string()),
        )
    };
    assert_eq!(paths("2").concat(), r#""a""b""c""d""#);
    assert_has(&test_box.diff(&["project/b"]), &[".2  touch a; (echo >b);"]);
}

#[test]
fn each_program_that_an_interactive_shell_starts_is_a_step() {
    let test_box = TestBox::native();
    let mut shell = Running::start(&mut test_box.command("shell", &[]));
    shell.send("rm README.md\nmv scratch.txt 'new name'\n");
    shell.finish().ok();
    assert_eq!(commands(&test_box), ["rm README.md", "mv scratch.txt 'new name'"]);
}

#[test]
fn one_step_is_undone_and_the_later_ones_stay() {
    let test_box = TestBox::native();
    test_box.write("project/poem", super::POEM);
    test_box.agent("sh -c 'sed -i s/one/1/ poem; rm README.md'; sh -c 'sed -i s/ten/10/ poem'; sh -c 'echo >added'; true").ok();
    let step = test_box.objects("runs", &["last"])[0]["id"].as_str().unwrap().to_owned();
    assert_has(
        test_box.undo(&["--step", &step]).ok(),
        &[&format!("Undid step {step}: sed -i s/one/1/")],
    );
    assert_eq!(test_box.read("project/poem"), super::POEM.replace("ten", "10"));
    assert!(test_box.has("project/README.md") && test_box.has("project/added"));
    assert_has(test_box.bulkhead("runs", &[]).ok(), &["(partly undone)"]);

    test_box.undo(&[]).ok();
    assert!(test_box.read("project/poem") == super::POEM && !test_box.has("project/added"));
}
