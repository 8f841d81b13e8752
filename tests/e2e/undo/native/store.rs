//! What the store takes, and what happens when it is full.

use super::super::assert_has;
use crate::harness::{BASH_AGENT, TestBox};

fn stored_kilobytes(test_box: &TestBox) -> u64 {
    let sizes = test_box.outside("find ../state/private/changes -type f -printf '%s\\n'");
    sizes.ok().lines().map(|size| size.parse::<u64>().unwrap()).sum::<u64>() >> 10
}

#[test]
fn a_large_file_is_not_copied_for_an_append_a_small_write_a_move_or_their_undo() {
    let test_box = TestBox::native();
    test_box.outside("mkdir data; seq 2000000 >data/large").ok();
    let before = test_box.tree();
    let script = "sh -c 'echo more >>data/large'; sh -c 'chmod 600 data/large; mv data moved'
        sh -c 'printf oops | dd of=moved/large bs=1 seek=5000000 conv=notrunc; truncate -s -9000 moved/large'; true";
    test_box.agent(script).ok();
    let after = test_box.tree();
    for step in ["3", "2", "1"] {
        test_box.undo(&["--step", step]).ok();
    }
    assert_eq!(test_box.tree(), before);
    for _ in 0..3 {
        test_box.bulkhead("redo", &[]).ok();
    }
    assert_eq!(test_box.tree(), after);
    test_box.undo(&[]).ok();
    assert_eq!(test_box.tree(), before);
    assert!(stored_kilobytes(&test_box) < 200, "{}", stored_kilobytes(&test_box));
}

#[test]
fn equal_content_is_stored_once_and_a_steps_own_temporary_file_not_at_all() {
    let test_box = TestBox::native();
    test_box.outside("head -c 100K /dev/urandom >../small; head -c 1M /dev/urandom >../large").ok();
    for _ in 0..2 {
        test_box.outside("for n in 1 2 3; do cp ../small small$n; cp ../large large$n; done").ok();
        test_box.shell("rm small? large?; head -c 5M /dev/zero >temporary; rm temporary").ok();
    }
    assert!((1124..1150).contains(&stored_kilobytes(&test_box)), "{}", stored_kilobytes(&test_box));
}

#[test]
fn the_oldest_runs_make_room_and_what_cannot_fit_is_refused_with_the_way_to_allow_it() {
    let test_box = TestBox::native();
    test_box.config(&format!("{BASH_AGENT}[undo]\nmax_size = '2MiB'\n"));
    test_box.outside("for n in 1 2 3 4; do head -c 600K /dev/urandom >file$n; done; head -c 3M /dev/urandom >large").ok();
    for number in 1..=4 {
        test_box.shell(&format!("rm file{number}")).ok();
        assert!(stored_kilobytes(&test_box) <= 2048);
    }
    let kept = test_box.bulkhead("runs", &[]);
    assert!(kept.ok().contains("rm file4") && !kept.ok().contains("rm file1"), "{}", kept.ok());

    let before = test_box.tree();
    for script in [
        "rm large",
        "echo >large",
        "mv README.md large",
        "truncate -s 9 large",
        "dd if=/dev/zero of=large bs=3M count=1 conv=notrunc",
    ] {
        let output = test_box.shell(script);
        output
            .exits(1)
            .says("cannot be saved for undo, since it does not fit")
            .says("raise `[undo] max_size`");
        if !script.starts_with("dd") {
            assert_eq!(test_box.tree(), before, "{script}");
        }
    }
    test_box.assert_logged(&["deny shell fs:delete ~/project/large enforcement:limit"]);
    // The overwrite was stopped part of the way, and that part can be had again.
    test_box.undo(&[]).ok();
    assert_eq!(test_box.tree(), before);
    test_box.bulkhead("shell", &["--no-undo", "-c", "rm large"]).ok();
}

#[test]
fn the_box_cannot_reach_the_store_even_under_a_root_that_holds_it() {
    let test_box = TestBox::native();
    test_box.write("box.toml", &test_box.read("box.toml").replace("\"state\"", "\"around/state\""));
    test_box.write("box.toml", &(test_box.read("box.toml") + "[files]\nroots = ['around']\n"));
    test_box.write("around/file", "").policy(&["permit (principal, action, resource);"]);
    let output = test_box.shell("rm README.md ~/around/file; rm -rf ~/around/state; grep -r Tides ~/around /.bulkhead/changes");
    output.exits(2).never_shows("Tides").says("belongs to the box itself");
    assert_has(test_box.undo(&[]).ok(), &["restored  README.md", "around/file"]);
}

#[test]
fn two_commands_that_write_one_file_in_turn_do_not_keep_copying_it() {
    let test_box = TestBox::native();
    test_box.outside("head -c 100K /dev/urandom >shared; mkfifo ping pong").ok();
    let before = test_box.tree();
    let writer = |first: &str, last: &str| {
        format!(
            "bash -c 'for n in {{1..100}}; do {first}; echo $n >>shared; {last}; done 3<>ping 4<>pong'"
        )
    };
    let script = format!(
        "{} & {}; wait",
        writer("read <&3", "echo >&4"),
        writer("true", "echo >&3; read <&4")
    );
    test_box.agent(&script).ok();
    assert!(stored_kilobytes(&test_box) < 3000, "{}", stored_kilobytes(&test_box));
    test_box.undo(&[]).ok();
    assert_eq!(test_box.tree(), before);
}
