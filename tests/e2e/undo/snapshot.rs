//! Under the portable engine, a snapshot at the start covers the run.

use super::assert_has;
use crate::harness::{BASH_AGENT, Running, TestBox, eventually};

/// The agent writes the project directly, so no checkpoint sees its changes.
fn test_box(tables: &str) -> TestBox {
    let test_box = TestBox::portable();
    let grants = "filesystem = { exec = ['/usr'], read = ['project'], write = ['project'] }";
    test_box.config(&format!("{BASH_AGENT}{grants}\n{tables}"));
    test_box
}

#[test]
fn a_run_can_be_seen_and_undone_while_it_goes_on_and_after_its_launcher_was_killed() {
    let test_box = test_box("");
    let before = test_box.tree();
    let mut running = test_box.start();
    running.ask("echo new >README.md; echo new >added");
    assert_has(
        &test_box.diff(&[]),
        &["still running", "from a snapshot", "-Tides\n+new\n", "+++ b/added"],
    );
    test_box.undo(&[]).ok();
    assert_eq!(test_box.tree(), before);

    running.ask("echo again >scratch.txt");
    drop(running);
    eventually("the box has stopped", || test_box.bulkhead("status", &[]).status == Some(1));
    test_box.agent("true").ok();
    test_box.undo(&[]).ok();
    assert_eq!(test_box.tree(), before);
}

#[test]
fn a_change_that_keeps_the_size_and_the_time_is_found() {
    let test_box = test_box("");
    test_box.outside("touch -t 202001010000 README.md").ok();
    test_box.agent("echo Waves >README.md; touch -t 202001010000 README.md").ok();
    test_box.undo(&[]).ok();
    assert_eq!(test_box.read("project/README.md"), "Tides\n");
}

#[test]
fn a_file_that_does_not_fit_is_named_at_the_start_and_the_others_are_covered() {
    let test_box = test_box("[undo]\nmax_size = '1MiB'\n");
    test_box.write("project/large", &"x".repeat(2 << 20));
    let output =
        Running::start(&mut test_box.command("run", &["--", ": >large; : >README.md"])).finish();
    output.exits(0).says("undo does not cover 1 file, such as large");
    assert_has(&test_box.undo(&[]).exits(1).stdout, &["large: too little of it was saved"]);
    assert_eq!(test_box.read("project/README.md"), "Tides\n");
}

#[test]
fn what_is_done_long_after_a_launcher_was_killed_is_not_its_runs_work() {
    let test_box = test_box("");
    let mut running = test_box.start();
    running.ask("echo agent >README.md");
    drop(running);
    eventually("the box has stopped", || test_box.bulkhead("status", &[]).status == Some(1));
    // A box is taken to end within 3 s of its launcher's last sign of life.
    std::thread::sleep(std::time::Duration::from_millis(4100));
    test_box.write("project/scratch.txt", "mine\n").write("project/thesis", "mine\n");
    test_box.agent("true").ok();
    assert_has(
        &test_box.undo(&[]).exits(1).stdout,
        &["restored  README.md", "scratch.txt: it has been changed"],
    );
    assert_eq!(test_box.outside("cat README.md scratch.txt thesis").ok(), "Tides\nmine\nmine\n");
}
