//! The eight lists of `filesystem` each grant their operations and no others.

use crate::harness::{BASH_AGENT, EXEC, READ, SECRET, TestBox};

/// Prints the name of each operation on `~/data` that works.
const PROBE: &str = r#"try() { local name=$1; shift; (eval "$*") >/dev/null 2>&1 && printf '%s ' $name; }
    try stat 'stat ~/data/file'; try list 'ls ~/data | grep -q tool'; try read 'cat ~/data/file'
    try write 'echo more >>~/data/file'; try create 'echo >~/data/new'; try delete 'rm ~/data/other'; true"#;

fn test_box(lists: &str) -> TestBox {
    let test_box = TestBox::new();
    test_box
        .write("data/file", "data\n")
        .write("data/other", "")
        .write("data/tool", "#!/bin/sh\necho ran\n");
    test_box.config(&format!("{BASH_AGENT}[agent.filesystem]\n{lists}\n"));
    test_box
}

#[test]
fn each_list_grants_its_operations_and_no_other() {
    for (lists, expected) in [
        ("", ""),
        ("read = ['data']", "stat list read "),
        ("write = ['data']", "stat write create delete "),
        ("read = ['data']\nwrite = ['data']", "stat list read write create delete "),
        ("read_file = ['data/file']", "stat read "),
        ("write_file = ['data/file']", "stat write "),
        ("read = ['data']\nwrite_file = ['data/file']", "stat list read write "),
        ("read_file = ['data/file']\nwrite = ['data']", "stat read write create delete "),
        ("list = ['data']", "stat list "),
        ("metadata = ['data']", "stat "),
        ("read = ['data']\nwrite = ['data']\ndeny = ['data/file', 'data/new']", "list delete "),
    ] {
        for run in [TestBox::agent, TestBox::shell] {
            let test_box = test_box(lists);
            assert_eq!(run(&test_box, PROBE).ok(), expected, "{lists}");
            let effects = [
                test_box.read("data/file") != "data\n",
                test_box.has("data/new"),
                !test_box.has("data/other"),
            ];
            assert_eq!(
                effects,
                ["write", "create", "delete"].map(|name| expected.contains(name)),
                "{lists}"
            );
            assert!(
                !test_box
                    .decisions()
                    .iter()
                    .any(|line| line.starts_with("permit") && line.contains("~/data"))
            );
        }
    }
}

#[test]
fn exec_lets_the_agent_run_a_program_without_a_permit() {
    let run = |lists| test_box(lists).policy(&[READ, EXEC]).agent("~/data/tool");
    assert_eq!(run("exec = ['data']").ok(), "ran\n");
    assert_eq!(run("read = ['data']").exits(126).stdout, "");
}

#[test]
fn in_the_workspace_a_grant_is_the_agents_alone_and_deny_beats_everything() {
    let test_box = test_box("read = ['project']\ndeny = ['project/scratch.txt']");
    test_box.policy(&[EXEC]);
    assert_eq!(test_box.agent("cat README.md").ok(), "Tides\n");
    assert_eq!(
        test_box.agent("bash -c 'cat README.md'").exits(1).says("[default-deny]").stdout,
        ""
    );
    for route in ["cat scratch.txt", "bash -c 'cat scratch.txt'", "rm -f scratch.txt"] {
        assert_eq!(test_box.also(&[]).agent(route).exits(1).says("`deny` list").stdout, "");
    }
    assert!(test_box.has("project/scratch.txt"));
}

#[test]
fn a_grant_above_the_config_has_its_folder_cut_out() {
    let test_box = TestBox::new();
    test_box
        .write("work/open", "open\n")
        .write("work/box/beside", SECRET)
        .write("work/box/policy.dw", EXEC);
    test_box.write(
        "work/box/box.toml",
        "name = 't'\npolicy = 'policy.dw'\n[agent]\ncommand = ['true']\nworkspace = '~/project'\nfilesystem.read = ['~/work']\n",
    );
    let mut command = test_box.host(crate::harness::binary());
    command.args([
        "shell",
        "--config",
        "work/box/box.toml",
        "-c",
        "cat ~/work/open; ls ~/work/box",
    ]);
    assert_eq!(crate::harness::Running::start(&mut command).finish().ok(), "open\n");
}

#[test]
fn an_absent_denied_path_cannot_be_filled_through_a_link_above_it() {
    let route = "mkdir x; echo mine >x/tasks.json; ln -s x .editor";
    for (lists, filled) in [("", true), ("deny = ['project/.editor/tasks.json']", false)] {
        let test_box = test_box(lists);
        test_box.shell(route);
        assert_eq!(test_box.has("project/.editor/tasks.json"), filled);
    }
}

#[test]
fn a_grant_that_passes_by_a_forbid_is_warned_of_unless_it_is_the_agents_state() {
    let permit = READ.replace("project", "data");
    let warning = "so no_env cannot stop it there";
    let start = |lists: &str| test_box(lists).also(&[&permit]).agent("true");
    start("read = ['data']").says(warning);
    start("read = ['project']\nwrite = ['project']").says(warning);
    start("read = ['data']\nwrite = ['data']\n[files]\nroots = ['data']").says(warning);
    start("read = ['data']\nwrite = ['data']").never_shows(warning).ok();
}
