//! The commands of docs/tutorial.md, typed into one shell, print what the page shows.

use crate::harness::{Running, TestBox, binary};

const TUTORIAL: &str = include_str!("../../docs/tutorial.md");
const END_OF_STEP: &str = "end of the step";

/// Each command, with what it must print. An `sh` block is one command that prints nothing.
fn steps() -> Vec<(&'static str, &'static str)> {
    let mut steps = Vec::new();
    for block in TUTORIAL.split("```").skip(1).step_by(2) {
        if let Some(script) = block.strip_prefix("sh\n") {
            steps.push((script, ""));
        } else {
            let session = block.strip_prefix("console\n$ ").unwrap();
            steps.extend(session.split("\n$ ").map(|step| step.split_once('\n').unwrap()));
        }
    }
    steps
}

/// In `shown`, an ellipsis stands for any text.
fn is_match(shown: &str, printed: &str) -> bool {
    let Some((head, rest)) = shown.split_once('…') else { return shown == printed };
    let Some(tail) = printed.strip_prefix(head) else { return false };
    (0..=tail.len()).filter_map(|start| tail.get(start..)).any(|end| is_match(rest, end))
}

#[test]
fn every_command_prints_what_the_tutorial_shows() {
    let test_box = TestBox::native();
    let steps = steps();
    assert!(steps.len() > 10);

    // Both streams share one pipe, so that they keep the order that a terminal would show.
    let mut script = String::from("exec >&2; bulkhead() { \"$PROGRAM\" \"$@\"; }\n");
    for (command, _) in &steps {
        script.push_str(&format!("{command}\necho {END_OF_STEP}\n"));
    }
    let mut bash = test_box.host("bash");
    let output = Running::start(bash.env("PROGRAM", binary()).args(["-c", &script])).finish();

    let outputs: Vec<&str> = output.stderr.split(END_OF_STEP).collect();
    assert_eq!(outputs.len(), steps.len() + 1, "{}", output.stderr);
    for ((command, shown), printed) in steps.into_iter().zip(outputs) {
        assert!(is_match(shown.trim(), printed.trim()), "`{command}` printed:\n{printed}");
    }
}
