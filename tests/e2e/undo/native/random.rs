//! Random changes through real commands, undone to a random step. Each test has its own seed.

use std::time::Duration;

use fastrand::Rng;
use rustix::process::Signal;

use super::super::Tree;
use crate::harness::{Running, TestBox, eventually, processes, seeds};

const STEPS: usize = 24;
const NAMES: [&str; 3] = ["a", "b", "c"];
/// `a/a` is large enough to be saved in parts.
const FIRST_TREE: &str =
    "mkdir -p a/b b; seq 200000 >a/a; seq 20 >a/b/c; seq 9 >b/a; printf '\\0\\1' >b/b; ln -s a/a c
    ln b/a b/c; mkfifo a/c";

/// Few names, so that commands keep meeting each other's work.
fn path(random: &mut Rng) -> String {
    let depth = [1, 2, 2, 2, 3][random.usize(..5)];
    Vec::from_iter((0..depth).map(|_| NAMES[random.usize(..NAMES.len())])).join("/")
}

/// It may well fail, which must change nothing.
fn command(random: &mut Rng) -> String {
    let one = path(random);
    let other = path(random);
    let number = random.u32(..1_500_000);
    // Opening a pipe would wait for ever.
    let unless_a_pipe = |command: String| format!("[ -p {one} ] || {command}");
    match random.u32(..19) {
        0 | 1 => unless_a_pipe(format!("echo {number} >{one}")),
        2 | 3 => unless_a_pipe(format!("echo {number} >>{one}")),
        4 => unless_a_pipe(format!(
            "printf {number} | dd of={one} bs=7 seek={} conv=notrunc",
            number / 7
        )),
        5 => unless_a_pipe(format!("truncate -s {number} {one}")),
        6 => unless_a_pipe(format!("seq {} >{one}", number / 5)),
        7 => unless_a_pipe(format!("sed -i 1s/^/{number}/ {one}")),
        8 => format!("rm -f {one}"),
        9 => format!("rm -rf {one}"),
        10 | 11 => format!("mkdir -p {one}"),
        12 | 13 => format!("mv -fT {one} {other}"),
        14 => format!("cp -aT --remove-destination {one} {other}"),
        15 => unless_a_pipe(format!("ln -T {one} {other}")),
        16 => format!("ln -sfT {other} {one}"),
        17 => format!("chmod {} {one}", ["700", "755", "711", "750"][random.usize(..4)]),
        _ => format!("touch -c -d @{number} {one}"),
    }
}

/// Returns the tree before each step, and after the last.
fn make_changes(
    test_box: &TestBox,
    running: &mut Running,
    random: &mut Rng,
    kills: bool,
) -> Vec<Tree> {
    let mut trees = vec![test_box.tree()];
    for step in 0..STEPS {
        let commands = Vec::from_iter((0..random.usize(1..12)).map(|_| command(random))).join("; ");
        let victim = (kills && step % 2 == 0).then(|| test_box.service("files"));
        // This keeps the service busy, so that a kill is likely to come in the middle of a change.
        let churn =
            "for n in {1..12}; do echo $n >>log; echo $n >t$((n % 3)); mv t$((n % 3)) kept; done";
        let commands = if victim.is_some() { format!("{churn}; {commands}") } else { commands };
        let delay = Duration::from_micros(random.u64(..60_000));
        std::thread::scope(|scope| {
            if let Some(victim) = &victim {
                scope.spawn(move || {
                    std::thread::sleep(delay);
                    processes::signal(victim["pid"].as_i64().unwrap() as i32, Signal::KILL);
                });
            }
            running.ask(&format!("bash -c ': {step}; {commands}' &>/dev/null"));
        });
        if let Some(victim) = victim {
            eventually("it is back", || test_box.restarts("files") > victim["restarts"].as_u64());
        }
        trees.push(test_box.tree());
    }
    trees
}

fn check(seed: u64, kills: bool) {
    let mut random = Rng::with_seed(seed);
    let test_box = TestBox::native();
    test_box.outside(FIRST_TREE).ok();
    let mut running = test_box.start();
    let trees = make_changes(&test_box, &mut running, &mut random, kills);
    let running = random.bool().then_some(running);

    let listed = test_box.bulkhead("runs", &["last"]).stdout;
    let mut steps = test_box.objects("runs", &["last"]);
    assert!(steps.len() > STEPS / 2, "{listed}");
    let mut undone = vec![STEPS];
    for _ in 0..3 {
        if steps.is_empty() {
            break;
        }
        let step = steps.split_off(random.usize(..steps.len())).remove(0);
        let number =
            step["command"].as_str().unwrap().split([' ', ';']).nth(1).unwrap().parse().unwrap();
        let output = test_box.undo(&["--from-step", step["id"].as_str().unwrap()]);
        // Later steps may have cancelled each other.
        if trees[number] != trees[*undone.last().unwrap()] {
            output.ok();
            undone.push(number);
        }
        assert_eq!(
            test_box.tree(),
            trees[number],
            "seed {seed}, step {number}\n{listed}\n{}",
            output.stdout
        );
    }
    for number in undone.into_iter().rev().skip(1) {
        let output = test_box.bulkhead("redo", &[]);
        assert_eq!(
            test_box.tree(),
            trees[number],
            "seed {seed}, redo {number}\n{listed}\n{}",
            output.ok()
        );
    }
    drop(running);
    let output = test_box.undo(&[]);
    assert_eq!(test_box.tree(), trees[0], "seed {seed}\n{listed}\n{}", output.ok());
}

#[test]
fn the_tree_is_as_it_was_at_any_step() {
    seeds().for_each(|seed| check(seed, false));
}

#[test]
fn the_tree_is_as_it_was_at_any_step_though_the_files_service_keeps_being_killed() {
    seeds().for_each(|seed| check(1_000_000 + seed, true));
}

#[test]
fn an_undo_that_is_killed_at_any_moment_can_be_run_again() {
    let mut random = Rng::with_seed(18);
    let test_box = TestBox::native();
    test_box.outside("for n in {1..40}; do mkdir -p old/$n; seq $n | tee old/$n/moved edited$n >removed$n; done").ok();
    test_box.shell("mv old new; rm removed*; sed -i 1s/^/agent/ edited*; for n in {1..40}; do echo >added$n; done").ok();
    test_box.outside("echo mine >>edited40").ok();
    let changed = test_box.tree();
    test_box.undo(&[]).ok();
    let undone = test_box.tree();
    let mut interrupted = 0;
    for _ in 0..6 {
        test_box.bulkhead("redo", &[]).ok();
        assert_eq!(test_box.tree(), changed);
        let top = test_box.at("project");
        let modified = || top.metadata().unwrap().modified().unwrap();
        let untouched = modified();
        let undo = Running::start(&mut test_box.command("undo", &[]));
        eventually("the undo has begun", || modified() != untouched);
        std::thread::sleep(Duration::from_micros(random.u64(..40_000)));
        drop(undo);
        interrupted += usize::from(![&changed, &undone].contains(&&test_box.tree()));
        test_box.undo(&[]);
        assert_eq!(test_box.tree(), undone);
    }
    assert!(interrupted > 0);
}

#[test]
fn an_undo_that_is_killed_after_its_last_change_can_be_redone() {
    let test_box = TestBox::native();
    let before = test_box.tree();
    test_box.shell("rm scratch.txt; mv README.md new; echo >added").ok();
    let changed = test_box.tree();
    test_box.undo(&[]).ok();
    // This is how such a kill leaves its record.
    let mut undo = bulkhead_changes::list_runs(&[test_box.at("state")]).unwrap().pop().unwrap();
    assert!(undo.record.reverted.take().is_some());
    undo.save().unwrap();
    for _ in 0..2 {
        test_box.undo(&[]).ok();
        assert_eq!(test_box.tree(), before);
        test_box.bulkhead("redo", &[]).ok();
        assert_eq!(test_box.tree(), changed);
    }
}
