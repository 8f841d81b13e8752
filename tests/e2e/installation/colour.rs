//! Colour is for a terminal, and `NO_COLOR` turns all of it off.

use super::{PROGRAMS, bash};
use crate::harness::{BASH_AGENT, TestBox};

const COLOURED: [&str; 4] =
    ["bulkhead doctor", "bulkhead demo", "bulkhead --help", "bulkhead --no-such-flag"];

fn on_a_terminal(test_box: &TestBox, variables: &str, command: &str) -> String {
    let script = format!("TERM=xterm {variables} script -qc '{command}' /dev/null </dev/null");
    let shown = bash(test_box, &script).stdout;
    assert!(!shown.is_empty() && !shown.contains("not found"), "{shown}");
    shown
}

#[test]
fn there_is_colour_on_a_terminal_and_none_in_a_pipe() {
    let test_box = TestBox::new();
    for command in COLOURED {
        assert!(on_a_terminal(&test_box, "NO_COLOR=", command).contains("\x1b["), "{command}");
        bash(&test_box, &format!("TERM=xterm {command}")).never_shows("\x1b");
    }
}

#[test]
fn no_color_holds_for_every_program_and_for_errors_and_logs() {
    let test_box = TestBox::new();
    let assert_plain = |command: &str| {
        let shown = on_a_terminal(&test_box, "NO_COLOR=1 BULKHEAD_LOG=trace", command);
        assert!(!shown.contains('\x1b'), "{command}: {shown:?}");
        shown
    };
    for command in COLOURED {
        assert_plain(command);
    }
    for program in PROGRAMS {
        assert_plain(&format!("{program} --help; {program} --no-such-flag"));
    }
    let shell = r#"bulkhead shell --config box.toml --verbose -c "cat .env""#;
    assert!(assert_plain(shell).contains("[policy: no_env]"));
    assert!(assert_plain("bulkhead log --config box.toml").contains("no_env"));
    assert!(assert_plain("cat state/private/*.log").contains("ruling on an exec"));

    test_box.policy(&[r#"permit (principal, action == Box::Action::"fs:raed", resource);"#]);
    assert!(assert_plain(shell).contains("policy.dw:1:"));
    test_box.config(&BASH_AGENT.replace("workspace", "wrokspace"));
    assert!(assert_plain(shell).contains("unknown key"));
}
