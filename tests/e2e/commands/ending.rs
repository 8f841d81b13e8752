//! What a job leaves behind when its box ends.

use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;

use crate::harness::{Running, TestBox, processes};

#[test]
fn helpers_that_are_finishing_get_to_finish() {
    let test_box = TestBox::native();
    // The pause stands for a helper that is slower than the box's end.
    let script = "seq 300000 | tee >(sleep 0.2; gzip >o.gz) >(python3 -c 'import sys
open(\"count\", \"w\").write(str(len(sys.stdin.readlines())))') >/dev/null
        exec > >(sleep 0.3; tee log); seq 5000";
    for run in [TestBox::shell, TestBox::agent] {
        let output = run(&test_box, script);
        assert_eq!(output.never_shows("warning").ok().lines().count(), 5000);
        let counts =
            test_box.outside("zcat o.gz | wc -l; wc -l <log; cat count; rm o.gz log count");
        assert_eq!(counts.ok(), "300000\n5000\n300000");
    }
}

#[test]
fn a_daemon_ends_with_the_box_and_is_named_only_if_it_was_working() {
    let test_box = TestBox::native();
    test_box.shell("setsid sleep 600 <&0 &").never_shows("warning").ok();

    let script = "yes >/dev/null & echo started; read -r _; exit 3";
    let mut running = Running::start(&mut test_box.command("shell", &["-c", script]));
    running.expect("started");
    let started = processes::descendants(running.pid());
    running.finish().exits(3).says("so their output may be cut short: yes.");
    assert!(!started.into_iter().any(processes::is_alive));
}

#[test]
fn a_helper_finishes_although_a_daemon_holds_its_input() {
    let test_box = TestBox::native();
    let script = "exec > >(gzip >l.gz); sleep 600 & (trap '' TERM; exec sleep 600) & seq 1000";
    test_box.shell(script).never_shows("cut short").ok();
    assert_eq!(test_box.outside("zcat l.gz | wc -l").ok(), "1000\n");
}

#[test]
fn a_helper_on_a_named_pipe_or_a_socket_finishes() {
    let test_box = TestBox::native();
    let parent = r#"import socket, subprocess
ours, theirs = socket.socketpair()
subprocess.Popen(["sh", "-c", "sleep 0.3; gzip >s.gz"], stdin=theirs)
ours.sendall(b"line\n" * 1000)"#;
    test_box.write("project/parent.py", parent);
    let named = "mkfifo /tmp/p; (sleep 0.3; gzip) </tmp/p >f.gz & seq 1000 >/tmp/p";
    for script in [named, "python3 parent.py"] {
        test_box.shell(script).never_shows("cut short").ok();
    }
    assert_eq!(test_box.outside("zcat f.gz | wc -l; zcat s.gz | wc -l").ok(), "1000\n1000\n");
}

#[test]
fn a_helper_waits_for_an_operator_who_is_not_reading() {
    let test_box = TestBox::native();
    // `sort` has read all of its input by the time that its output is full.
    let script = "exec > >(sort -n); seq 30000; : >ended";
    let mut command = test_box.command("shell", &["-c", script]);
    let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
    crate::harness::eventually("the job ends", || test_box.has("project/ended"));
    // The pause stands for a pager, and is longer than an idle helper gets.
    std::thread::sleep(Duration::from_secs(3));
    let output = child.wait_with_output().unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap().lines().count(), 30000);
    assert!(output.status.success());
}

#[test]
fn an_idle_daemon_on_a_pipe_is_ended_without_a_warning() {
    let test_box = TestBox::native();
    let popen = r#"python3 -c 'import subprocess as s
s.Popen(["python3", "-c", "import time; time.sleep(600)"], stdin=s.PIPE)'"#;
    for script in ["echo | sleep 600 &", popen] {
        test_box.shell(script).never_shows("warning").ok();
    }
}

#[test]
fn a_helper_that_never_finishes_is_ended_and_named() {
    let test_box = TestBox::native();
    // The helper leaves its input unread. It speaks once the box's end has stopped the daemon that feeds it.
    let script = "(echo; exec sleep 600) > >(
        while [ ! -s pid ] || kill -0 $(<pid) 2>/dev/null; do sleep 0.2; done
        echo waiting; sleep 600; cat) & echo $! >pid";
    let mut running = Running::start(&mut test_box.command("shell", &["-c", script]));
    running.expect("waiting");
    processes::signal(running.pid(), Signal::INT);
    running.finish().exits(125).says("may be cut short: bash.");
}

#[test]
fn what_a_killed_program_wrote_through_a_mapping_is_kept() {
    let test_box = TestBox::native();
    let script = r#"import mmap, os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
with open("mapped", "w+b") as file:
    file.truncate(4096)
    memory = mmap.mmap(file.fileno(), 4096)
memory[:] = b"x" * 4096
print(flush=True); time.sleep(600)"#;
    test_box.write("project/map.py", script);
    let output = test_box.shell("read -r _ < <(python3 map.py)");
    assert_eq!(test_box.read("project/mapped").matches('x').count(), 4096);
    output.says("did not end at SIGTERM, and were killed: python3").ok();
}
