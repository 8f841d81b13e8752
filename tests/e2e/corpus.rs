//! Commands that agents really send give the same result in a box as in plain bash.

use serde_json::Value;

use crate::harness::{EXEC, READ, SPAWN, TestBox, WRITE};

const LISTING: &str =
    r"find . -printf '%p %y %m %l\n' | sort; find . -type f -print0 | sort -z | xargs -0 sha256sum";

#[test]
fn every_command_matches_bash_in_output_status_and_files() {
    let differences = differences(&TestBox::new());
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

/// The box has no grant, so nothing here is done by a program of the host that sees the project.
#[test]
fn the_portable_engine_differs_in_one() {
    let differences = differences(&TestBox::portable());
    // With no locale, the real `tree` draws in ASCII.
    assert!(
        differences.len() == 1 && differences[0].starts_with("\"tree\""),
        "{}",
        differences.join("\n")
    );
}

/// Runs each command in a box and in plain bash, and describes those whose results differ.
fn differences(test_box: &TestBox) -> Vec<String> {
    let corpus: Vec<Value> =
        serde_json::from_str(include_str!("../fixtures/shell-commands.json")).unwrap();
    assert_eq!(corpus.len(), 61);
    test_box
        .policy(&[READ, WRITE, EXEC, SPAWN])
        .write("tree.sh", include_str!("../fixtures/shell-tree.sh"));
    test_box.outside("mkdir ../tree && cd ../tree && bash ../tree.sh && command -v bc column jq rg tree >/dev/null").ok();
    // The agent hands each command to bash, as a real one does.
    test_box.write("agent.sh", "#!/bin/sh\nexec /bin/bash -c \"$1\" </dev/null\n");
    test_box
        .config("[agent]\ncommand = [\"./agent.sh\"]\nworkspace = \"project\"\n")
        .agent("true")
        .ok();

    let mut differences = Vec::new();
    for case in &corpus {
        let command = case["command"].as_str().unwrap();
        let [plain, boxed] = [false, true].map(|in_box| {
            test_box.outside("cd .. && rm -rf project && cp -a tree project").ok();
            let output = if in_box {
                test_box.agent(command)
            } else {
                test_box.outside(&format!("exec </dev/null; {command}"))
            };
            // A box's first line is its start-up report, and its summary comes last.
            let lines = output.stderr.split_inclusive('\n').skip(in_box.into());
            let is_summary = |line: &str| {
                ["bulkhead: changed ", "bulkhead: ran "].iter().any(|it| line.starts_with(it))
            };
            let stderr: String = lines.take_while(|line| !is_summary(line)).collect();
            (output.status, output.stdout, output.bytes, stderr, test_box.outside(LISTING).stdout)
        });
        // A program that this machine lacks would fail the same way twice.
        assert!(!plain.3.contains("command not found"), "{}", plain.3);
        if plain != boxed {
            differences.push(format!("{}:\n  bash {plain:?}\n  box  {boxed:?}", case["name"]));
        }
    }
    differences
}
