//! A caller that reads through a folder gets a lease, which permits its next reads in advance.
//! Verdicts and the log must be the same as without one.

use rustix::process::Signal;

use crate::harness::{Running, SECRET, TestBox, processes};

const FILES: usize = 40;
/// Reads every file again and again, and says when it has begun and when it is first refused.
const READER: &str = r#"bash -c 'cat data/* >/dev/null; echo reading; while cat data/* >/dev/null 2>&1; do :; done; echo refused'"#;
const NO_DATA: &str = r#"@id("no_data") forbid (principal, action == Box::Action::"fs:read", resource)
    when { context.input.path like "*/data/*" };"#;

fn test_box() -> TestBox {
    let test_box = TestBox::new();
    for number in 0..FILES {
        test_box.write(&format!("project/data/{number}"), "open\n");
    }
    test_box
}

fn reads(test_box: &TestBox, path: &str) -> usize {
    let log = test_box.bulkhead("log", &[]);
    let is_one = |line: &&str| {
        line.contains(" permit ") && line.contains(path) && line.contains("(read_content)")
    };
    log.ok().lines().filter(is_one).count()
}

#[test]
fn every_open_is_logged_and_a_forbidden_neighbour_is_refused() {
    let test_box = test_box();
    test_box.write("project/data/.env", SECRET);
    let output = test_box.shell("for n in 1 2 3; do cat data/* data/.env; done; date >/dev/null");
    assert_eq!(output.says("[policy: no_env]").ok(), "open\n".repeat(3 * FILES));
    assert_eq!(reads(&test_box, "project/data/"), 3 * FILES);
    assert!(test_box.decisions().last().unwrap().contains("date"));
}

#[test]
fn a_budget_on_reads_stays_exact() {
    let test_box = test_box();
    test_box.also(&[r#"@id("reads") forbid (principal, action == Box::Action::"fs:read", resource)
        when { context.input.operation == Box::FsReadOperation::"read_content" }
        when temporal { count_within(1h, Box::Action::"fs:read"::allowed{ input.operation: Box::FsReadOperation::"read_content" }) >= 25 };"#]);
    assert_eq!(test_box.shell("cat data/*").says("[policy: reads]").stdout, "open\n".repeat(25));
}

#[test]
fn one_labelled_file_among_many_still_enters_history() {
    let test_box = test_box();
    test_box.config(&format!("{}[labels]\nsensitive = ['data/39']", crate::harness::BASH_AGENT));
    test_box.also(&[r#"@id("tainted") forbid (principal, action == Box::Action::"fs:write", resource)
        when temporal { formerly within 1h Box::Action::"fs:read"::allowed{
            input.labels.sensitive: true, input.operation: Box::FsReadOperation::"read_content" } };"#]);
    test_box
        .shell("cat data/{0..38}; echo >before; cat data/39; echo >after")
        .says("[policy: tainted]");
    assert!(test_box.has("project/before") && !test_box.has("project/after"));
}

#[test]
fn once_a_reload_has_returned_no_read_passes_by_the_old_policy() {
    let test_box = test_box();
    let mut running = test_box.start();
    for _ in 0..3 {
        let reload = |rules: &[&str]| {
            let mut command = test_box.also(rules).host(crate::harness::binary());
            Running::start(command.args(["policy", "reload", "--config", "box.toml"]))
                .finish()
                .ok();
        };
        reload(&[]);
        running.send(format!("{READER}; bash -c 'cat data/* 2>&-' 2>&- | wc -l\n"));
        running.expect("reading\n");
        reload(&[NO_DATA]);
        assert_eq!(test_box.shell("cat data/*").stdout, "");
        running.expect("refused\n");
        assert_eq!(running.expect("]\n"), "0\n[0]\n");
    }
}

#[test]
fn no_logged_use_is_lost_with_the_files_checkpoint() {
    let test_box = test_box();
    let mut running = test_box.start();
    running.ask("cat data/* data/*");
    processes::signal(processes::service(running.pid(), "files"), Signal::KILL);
    running.finish().ok();
    assert_eq!(reads(&test_box, "project/data/"), 2 * FILES);
}

#[test]
fn every_listing_is_logged_and_a_forbidden_folder_among_many_is_refused() {
    let test_box = TestBox::new();
    test_box
        .also(&[r#"@id("no_vault") forbid (principal, action == Box::Action::"fs:read", resource)
        when { context.input.path like "*/vault" };"#]);
    for folder in (0..FILES).map(|number| number.to_string()).chain(["vault".into()]) {
        test_box.write(&format!("project/data/{folder}/inside"), "");
    }
    let output =
        test_box.shell(&format!("for n in 1 2; do ls data/{{0..{}}} data/vault; done", FILES - 1));
    assert_eq!(output.says("[policy: no_vault]").stdout.matches("inside").count(), 2 * FILES);
    let log = test_box.bulkhead("log", &[]);
    let is_one = |line: &&str| {
        line.contains(" permit ") && line.contains("project/data/") && line.contains("(enumerate)")
    };
    assert_eq!(log.ok().lines().filter(is_one).count(), 2 * FILES);
}
