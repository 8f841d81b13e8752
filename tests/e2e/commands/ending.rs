//! What a job leaves behind when its box ends.

use crate::harness::{Running, TestBox, processes};

#[test]
fn helpers_that_are_finishing_get_to_finish() {
    let site = TestBox::native();
    // The pause stands for a helper that is slower than the box's end.
    let script = "seq 300000 | tee >(sleep 0.2; gzip >o.gz) >(python3 -c 'import sys
open(\"count\", \"w\").write(str(len(sys.stdin.readlines())))') >/dev/null
        exec > >(sleep 0.3; tee log); seq 5000";
    for run in [TestBox::shell, TestBox::agent] {
        let ran = run(&site, script);
        assert_eq!(ran.never_shows("warning").ok().lines().count(), 5000);
        let counts = site.outside("zcat o.gz | wc -l; wc -l <log; cat count; rm o.gz log count");
        assert_eq!(counts.ok(), "300000\n5000\n300000");
    }
}

#[test]
fn a_daemon_ends_with_the_box_and_is_named_only_if_it_was_working() {
    let site = TestBox::native();
    site.shell("setsid sleep 600 <&0 &").never_shows("warning").ok();

    let script = "yes >/dev/null & echo started; read -r _; exit 3";
    let mut running = Running::start(&mut site.command("shell", &["-c", script]));
    running.expect("started");
    let started = processes::descendants(running.pid());
    running.finish().exits(3).says("so their output may be cut short: yes.");
    assert!(!started.into_iter().any(processes::is_alive));
}

#[test]
fn a_helper_that_never_finishes_is_ended_and_named() {
    TestBox::native().shell("echo | sleep 600 &").says("may be cut short: sleep.").ok();
}

#[test]
fn what_a_killed_program_wrote_through_a_mapping_is_kept() {
    let site = TestBox::native();
    let script = r#"import mmap, os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
with open("mapped", "w+b") as file:
    file.truncate(4096)
    memory = mmap.mmap(file.fileno(), 4096)
memory[:] = b"x" * 4096
print(flush=True); time.sleep(600)"#;
    site.write("project/map.py", script);
    let ran = site.shell("read -r _ < <(python3 map.py)");
    assert_eq!(site.read("project/mapped").matches('x').count(), 4096);
    ran.says("did not end at SIGTERM, and were killed: python3").ok();
}
