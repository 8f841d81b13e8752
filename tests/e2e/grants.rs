//! The eight filesystem lists.

use crate::harness::{BASH_AGENT, EXEC, READ, SECRET, TestBox};

/// Prints the name of each operation on `~/data` that works.
const PROBE: &str = r#"try() { local name=$1; shift; (eval "$*") >/dev/null 2>&1 && printf '%s ' $name; }
    try stat 'stat ~/data/file'; try list 'ls ~/data | grep -q tool'; try read 'cat ~/data/file'
    try write 'echo more >>~/data/file'; try create 'echo >~/data/new'; try delete 'rm ~/data/other'; true"#;

fn site(lists: &str) -> TestBox {
    let site = TestBox::new();
    site.write("data/file", "data\n")
        .write("data/other", "")
        .write("data/tool", "#!/bin/sh\necho ran\n");
    site.config(&format!("{BASH_AGENT}[agent.filesystem]\n{lists}\n"));
    site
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
            let site = site(lists);
            assert_eq!(run(&site, PROBE).ok(), expected, "{lists}");
            let effects =
                [site.read("data/file") != "data\n", site.has("data/new"), !site.has("data/other")];
            assert_eq!(
                effects,
                ["write", "create", "delete"].map(|name| expected.contains(name)),
                "{lists}"
            );
            assert!(
                !site
                    .decisions()
                    .iter()
                    .any(|line| line.starts_with("permit") && line.contains("~/data"))
            );
        }
    }
}

#[test]
fn exec_lets_the_agent_run_a_program_without_a_permit() {
    let run = |lists| site(lists).policy(&[READ, EXEC]).agent("~/data/tool");
    assert_eq!(run("exec = ['data']").ok(), "ran\n");
    assert_eq!(run("read = ['data']").exits(126).stdout, "");
}

#[test]
fn in_the_workspace_a_grant_is_the_agents_alone_and_deny_beats_everything() {
    let site = site("read = ['project']\ndeny = ['project/scratch.txt']");
    site.policy(&[EXEC]);
    assert_eq!(site.agent("cat README.md").ok(), "Tides\n");
    assert_eq!(site.agent("bash -c 'cat README.md'").exits(1).says("[default-deny]").stdout, "");
    for route in ["cat scratch.txt", "bash -c 'cat scratch.txt'", "rm -f scratch.txt"] {
        assert_eq!(site.also(&[]).agent(route).exits(1).says("`deny` list").stdout, "");
    }
    assert!(site.has("project/scratch.txt"));
}

#[test]
fn a_grant_above_the_config_has_its_folder_cut_out() {
    let site = TestBox::new();
    site.write("work/open", "open\n")
        .write("work/box/beside", SECRET)
        .write("work/box/policy.dw", EXEC);
    site.write(
        "work/box/box.toml",
        "name = 't'\npolicy = 'policy.dw'\n[agent]\ncommand = ['true']\nworkspace = '~/project'\nfilesystem.read = ['~/work']\n",
    );
    let mut command = site.host(crate::harness::binary());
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
        let site = site(lists);
        site.shell(route);
        assert_eq!(site.has("project/.editor/tasks.json"), filled);
    }
}

#[test]
fn a_grant_that_passes_by_a_forbid_is_warned_of_unless_it_is_the_agents_state() {
    let permit = READ.replace("project", "data");
    let warning = "so no_env cannot stop it there";
    let start = |lists: &str| site(lists).also(&[&permit]).agent("true");
    start("read = ['data']").says(warning);
    start("read = ['project']\nwrite = ['project']").says(warning);
    start("read = ['data']\nwrite = ['data']\n[files]\nroots = ['data']").says(warning);
    start("read = ['data']\nwrite = ['data']").never_shows(warning).ok();
}
