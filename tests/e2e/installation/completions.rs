//! `bulkhead completions`, in a real bash.

use super::{bash, verbs};
use crate::harness::{Running, TestBox, binary};

/// What bash is offered for the last word of the line.
fn offered(test_box: &TestBox, line: &str) -> Vec<String> {
    let script = format!(
        r#"set +e; . <(bulkhead completions bash)
        COMP_WORDS=({line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        _bulkhead bulkhead "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"
        printf '%s\n' "${{COMPREPLY[@]}}""#
    );
    bash(test_box, &script).ok().lines().map(String::from).collect()
}

#[test]
fn every_verb_and_flag_is_offered() {
    let test_box = TestBox::new();
    for (verb, flags) in verbs(&test_box) {
        let last = verb.rsplit(' ').next().unwrap();
        let typed = format!("bulkhead {}", &verb[..verb.len() - 1]);
        assert!(offered(&test_box, &typed).contains(&last.into()), "{verb}");
        let offered = offered(&test_box, &format!("bulkhead {verb} --"));
        assert!(flags.iter().all(|flag| offered.contains(flag)), "{verb}: {offered:?}");
    }
}

#[test]
fn tab_completes_a_verb_a_flag_and_a_file_on_a_terminal() {
    let test_box = TestBox::new();
    let load = format!(". <('{}' completions bash)", binary().display());
    test_box
        .write("bashrc", &format!("{load}\nbulkhead() {{ echo \"ran: $*.\"; }}\nPS1='ready '\n"));
    let mut terminal = test_box.host("script");
    terminal.args(["-qec", "bash --rcfile bashrc -i", "/dev/null"]);
    let mut running = Running::start(&mut terminal);
    running.expect("ready ");
    running.send("bulkhead pol\trel\t--con\tbox.t\t\n");
    running.expect("ran: policy reload --config box.toml.");
    running.send("exit\n");
    running.wait().ok();
}

#[test]
fn an_unknown_shell_is_wrong_usage() {
    bash(&TestBox::new(), "bulkhead completions csh").exits(2).says("bash, elvish, fish");
}
