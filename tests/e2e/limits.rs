//! `[limits]`, by whichever means this host and this user have. Every workload stops by itself.

use rustix::process::Signal;

use crate::harness::{BASH_AGENT, Running, TestBox, eventually, kernel, processes};

const KILLED: &str = "bulkhead: the box went over its memory limit of 256 MiB";

fn limited(limits: &str) -> TestBox {
    let test_box = TestBox::new();
    test_box.config(&format!("{BASH_AGENT}[limits]\n{limits}\n"));
    test_box.write("project/greedy.py", include_str!("../fixtures/greedy.py"));
    test_box
}

fn without_cgroup(limits: &str) -> TestBox {
    let mut test_box = limited(limits);
    test_box.variables.push(("BULKHEAD_NO_CGROUP".into(), "1".into()));
    test_box
}

/// For root, a limit on processes may take a pid namespace with a `pid_max` of its own.
fn can_limit_processes(part: &str) -> bool {
    !rustix::process::geteuid().is_root() || kernel::has_linux(6, 14, &format!("{part}, as root"))
}

#[track_caller]
fn children_made(running: &mut Running) -> usize {
    running.expect("made ");
    running.expect(".").trim_end_matches('.').parse().unwrap()
}

#[test]
fn python_shares_the_shells_process_ids_under_a_limit_on_them() {
    if !can_limit_processes("the limit on processes") {
        return;
    }
    let test_box = without_cgroup("processes = 64\nmemory = '1GiB'");
    let script = "sleep 600 & python3 -c \"import os; os.kill($!, 15)\"; wait $!; echo $?";
    assert_eq!(test_box.shell(script).ok(), "143\n");
}

#[test]
fn the_report_names_each_limit_and_its_means() {
    let test_box = without_cgroup("memory = '1.5GB'\ncpus = 1\nwall_time = '30m'");
    test_box.shell("true").exits(0).says(
        "bulkhead: limits: memory 1.5 GB (watchdog) · cpus 1 (affinity) · wall_time 30m (timer)\n",
    );
    if can_limit_processes("the limit on processes") {
        limited("processes = 64").shell("true").exits(0).says("bulkhead: limits: processes 64 (");
    }
}

#[test]
fn a_box_without_limits_has_nothing_for_them() {
    let test_box = limited("");
    let running = test_box.start();
    let supervisor = processes::supervisor(running.pid());
    let name = |pid| processes::status(pid, "Name").unwrap_or_default();
    let others = processes::descendants(supervisor).into_iter().map(name);
    assert_eq!(others.filter(|name| name == "watchdog" || name == "bulkhead").count(), 0);
    assert!(!processes::file(supervisor, "cwd/proc").exists());
    running.finish().exits(0).never_shows("limits");
}

#[test]
fn memory_within_the_limit_is_left_alone() {
    let test_box = limited("memory = '256MiB'");
    for kind in ["heap", "memfd", "shared"] {
        test_box.shell(&format!("python3 greedy.py {kind} 180 0.5")).exits(0).never_shows("killed");
    }
}

#[test]
fn a_page_that_many_have_counts_once() {
    limited("memory = '256MiB'").shell("python3 greedy.py sharing").exits(0).never_shows("killed");
}

#[test]
fn a_process_that_keeps_allocating_is_killed_and_the_box_goes_on() {
    let test_box = limited("memory = '256MiB'");
    for hoard in ["heap 700", "memfd 700", "shared 700", "headless 700", "family"] {
        let output = test_box.agent(&format!("python3 greedy.py {hoard}; echo $?; cat README.md"));
        assert_eq!(output.ok(), "137\nTides\n", "{hoard}");
        output.says("bulkhead: warning: the memory limit of 256 MiB killed ");
        // Only a tracer sees how a command's child has ended.
        if hoard != "family" || !crate::harness::is_portable() {
            output.says(KILLED);
        }
    }
    let output = test_box.agent("python3 greedy.py heap 700; true");
    assert_eq!(output.stderr.matches(KILLED).count(), 1, "{}", output.stderr);
}

#[test]
fn the_limits_outlast_a_restart_of_the_services() {
    let counts = can_limit_processes("the limit on processes");
    let test_box =
        limited(if counts { "memory = '256MiB'\nprocesses = 40" } else { "memory = '256MiB'" });
    let mut running = test_box.start();
    for service in ["files", "shell", "decider"] {
        test_box.restart(service, Signal::KILL);
    }
    assert_eq!(running.ask("cat README.md"), "Tides\n[0]");
    assert!(running.ask("python3 greedy.py heap 700").ends_with("[137]"));
    if counts {
        running.send("python3 greedy.py forks\n");
        assert!((30..40).contains(&children_made(&mut running)));
    }
    running.finish().exits(0);
}

#[test]
fn another_kill_is_not_blamed_on_memory() {
    limited("memory = '256MiB'").shell("kill -9 $$").exits(137).never_shows("memory limit");
}

#[test]
fn temporary_files_count_as_memory_and_cannot_take_it_all() {
    let test_box = limited("memory = '256MiB'");
    for folder in ["/tmp", "/dev/shm"] {
        test_box.shell(&format!("head -c 50M /dev/zero >{folder}/a")).exits(0);
        let output = test_box.shell(&format!("head -c 400M /dev/zero >{folder}/a"));
        output.exits(1).says("No space left on device");
        let script = format!("head -c 60M /dev/zero >{folder}/a; python3 greedy.py heap 210");
        test_box.shell(&script).exits(137).says(KILLED);
    }
}

#[test]
fn memory_is_held_while_the_view_does_not_answer() {
    let test_box = without_cgroup("memory = '256MiB'");
    test_box.write("project/mapped", &"x".repeat(1 << 20));
    // One thread waits for the view with the process's memory locked, and another waits for that lock.
    test_box.write(
        "project/stall.py",
        "import ctypes, os, sys, threading, time\n\
         libc, file, hoard = ctypes.CDLL(None), os.open('mapped', 0), os.memfd_create('hoard')\n\
         libc.mmap.restype = ctypes.c_void_p\n\
         place = ctypes.c_void_p(libc.mmap(None, 1 << 20, 1, 2, file, 0))\n\
         print('ready', flush=True); sys.stdin.readline()\n\
         if os.fork() == 0:\n    \
             time.sleep(0.5); held = [bytearray(b'x' * 2**20) for _ in range(200)]\n    \
             for _ in range(100): os.write(hoard, held[0])\n    \
             time.sleep(20); os._exit(0)\n\
         threading.Timer(0.1, libc.mprotect, [place, 4096, 0]).start()\n\
         libc.mlock(place, 1 << 20); os.wait()\n",
    );
    let mut running = Running::start(&mut test_box.command("shell", &["-c", "python3 stall.py"]));
    running.expect("ready\n");
    let files = processes::service(running.pid(), "files");
    // The supervisor would replace it.
    let supervisor = processes::supervisor(running.pid());
    processes::signal(supervisor, Signal::STOP);
    processes::signal(files, Signal::STOP);
    running.send("\n");
    let events = processes::file(supervisor, "cwd/memory.events");
    eventually("a kill", || std::fs::read_to_string(&events).unwrap().contains("oom_kill"));
    processes::signal(files, Signal::CONT);
    processes::signal(supervisor, Signal::CONT);
    running.finish().says("the memory limit of 256 MiB killed");
}

#[test]
fn the_box_stops_if_its_watchdog_dies() {
    let test_box = without_cgroup("memory = '256MiB'");
    let running = test_box.start();
    let is_watchdog = |pid: &i32| processes::status(*pid, "Name").as_deref() == Some("watchdog");
    let find = || processes::descendants(running.pid()).into_iter().find(is_watchdog);
    eventually("a watchdog", || find().is_some());
    processes::signal(find().unwrap(), Signal::KILL);
    running.wait().exits(125).says("the memory watchdog has ended, so the box has stopped");
}

#[test]
fn processes_that_have_ended_do_not_count() {
    if !can_limit_processes("all of it") {
        return;
    }
    let script =
        "for i in $(seq 400); do (:) || exit; done; for i in $(seq 20); do python3 -c ''; done";
    limited("processes = 12").shell(script).exits(0).never_shows("Resource");
}

#[test]
fn forks_threads_and_zombies_are_refused_at_the_limit() {
    if !can_limit_processes("all of it") {
        return;
    }
    let test_box = limited("processes = 40");
    for kind in ["forks", "zombies", "threads"] {
        let script = format!("python3 greedy.py {kind}");
        let mut running = Running::start(&mut test_box.command("shell", &["-c", &script]));
        // Two inits, the alias and Python itself are the rest.
        assert_eq!(children_made(&mut running), 36, "{kind}");
        running.finish().exits(0);
    }
}

#[test]
fn a_full_box_refuses_commands_and_its_checkpoints_go_on() {
    if !can_limit_processes("all of it") {
        return;
    }
    let test_box = limited("processes = 40");
    let script = "python3 greedy.py forks <&0 & until [ -e go ]; do :; done; \
                  read -r word <README.md; echo $word >copy; wait";
    let mut running = Running::start(&mut test_box.command("run", &["--", script]));
    assert!((30..40).contains(&children_made(&mut running)));
    let refused = test_box.shell("echo ran");
    refused.never_shows("ran").says("the box is at its limit of 40 processes and threads");
    test_box.write("project/go", "");
    eventually("a copy", || {
        test_box.has("project/copy") && test_box.read("project/copy") == "Tides\n"
    });
    running.finish().exits(0);
}

#[test]
fn a_box_full_of_forking_processes_stops_cleanly() {
    if !can_limit_processes("all of it") {
        return;
    }
    let test_box = limited("processes = 40\nmemory = '256MiB'");
    // At most 255 processes, if nothing holds it.
    let script = "trap '' TERM; grow() { if (($1)); then grow $(($1 - 1)) & grow $(($1 - 1)) & fi; \
                  read -t 50 <&3; }; exec 3<&0; grow 7 & read";
    let mut running = Running::start(&mut test_box.command("run", &["--", script]));
    running.expect_error("Resource temporarily unavailable");
    let all = processes::descendants(running.pid());
    let is_bash = |pid: &&i32| processes::status(**pid, "Name").as_deref() == Some("bash");
    assert!(all.iter().filter(is_bash).count() < 40);
    processes::signal(running.pid(), Signal::TERM);
    running.wait().exits(137);
    assert!(!all.into_iter().any(processes::is_alive));
    test_box.bulkhead("log", &["--verify"]).exits(0);
}

#[test]
fn a_workload_cannot_leave_its_cpus_and_the_services_keep_all() {
    let test_box = without_cgroup("cpus = 1");
    let mut running = test_box.start();
    assert_eq!(running.ask("nproc; bash -c nproc"), "1\n1\n[0]");
    assert!(running.ask("taskset ffff true").contains("Operation not permitted"));
    let cpus = |pid| processes::status(pid, "Cpus_allowed");
    assert_eq!(cpus(processes::service(running.pid(), "files")), cpus(running.pid()));
    running.finish().exits(0);
    assert_eq!(without_cgroup("cpus = 1024").shell("nproc").ok(), test_box.outside("nproc").ok());
}

#[test]
fn a_fraction_of_a_cpu_without_a_cgroup_refuses_the_start() {
    let test_box = without_cgroup("cpus = 0.5");
    let output = test_box.shell("echo ran");
    output.exits(1).says("`limits.cpus` = 0.5 cannot be enforced").says("--scope -p Delegate=yes");
    assert!(output.stdout.is_empty() && !test_box.has("state"));
}

#[test]
fn the_box_stops_when_its_wall_time_ends() {
    limited("wall_time = '1h'").agent("exit 3").exits(3).never_shows("has stopped");
    let test_box = limited("wall_time = 1");
    for script in ["sleep 50", "trap '' TERM; sleep 50", "trap 'exit 0' TERM; sleep 50 & wait"] {
        test_box
            .agent(script)
            .exits(124)
            .says("the box has used its wall time of 1s, so it has stopped");
    }
    test_box.bulkhead("log", &["--verify"]).exits(0);
}
