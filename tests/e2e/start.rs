//! What the operator sees at the start: the report, the refusals, the demo and the log.

use crate::harness::{BASH_AGENT, EXEC, Running, TestBox, binary, is_portable};

const WRITES: &str = "touch ran";

#[test]
fn the_report_says_what_changed_and_with_verbose_what_is_granted() {
    let test_box = TestBox::new();
    let starting = "bulkhead: starting workload · native engine\n";
    let first = test_box.agent("true").stderr;
    assert!(
        first.starts_with("bulkhead: box box-")
            && first.ends_with(&format!(
                " created · config box.toml · {}",
                &starting["bulkhead: ".len()..]
            ))
    );
    assert_eq!(test_box.agent("true").stderr, starting);
    assert_eq!(test_box.shell("true").stderr, "");

    test_box.write("data/file", "").config(&format!("{BASH_AGENT}filesystem.read = ['data']\n"));
    let output = test_box.bulkhead("run", &["--verbose", "true"]);
    output
        .says(" updated · config box.toml · ")
        .says("bulkhead: [agent] runs /usr/bin/bash with no policy decision over these paths:\n");
    output.says(&format!(
        "  read        {}\n  exec        /usr/bin/bash  (command, implicit)\n",
        test_box.at("data").display()
    ));
}

#[test]
fn with_verbose_a_run_and_a_shell_name_the_engine() {
    let check = |test_box: TestBox, engine| {
        // A run of the tests under the portable engine renames the engine in this line.
        let started = if is_portable() { "native engine" } else { engine };
        test_box.bulkhead("run", &["--verbose", "true"]).says(started).ok();
        test_box.bulkhead("shell", &["--verbose", "-c", "true"]).says(engine).ok();
        test_box.shell("true").never_shows(" engine").ok();
    };
    check(TestBox::portable(), "portable engine");
    if !is_portable() {
        check(TestBox::native(), "native engine");
    }
}

#[test]
fn a_wrong_config_or_policy_is_refused_with_its_place_and_fix() {
    let test_box = TestBox::new();
    test_box.config(&BASH_AGENT.replace("workspace", "wrokspace"));
    test_box
        .agent(WRITES)
        .exits(1)
        .says("bulkhead: error: unknown key")
        .says("--> box.toml:6:1")
        .says("fix: did you mean `workspace`?");
    assert!(!test_box.has("state"));
    test_box.config("");
    let output =
        Running::start(test_box.host(binary()).current_dir(test_box.at("project")).args([
            "run",
            "--config",
            "../box.toml",
        ]))
        .finish();
    output.exits(1).says("has no `[agent]` table");

    test_box
        .config(BASH_AGENT)
        .policy(&[EXEC, r#"permit (principal, action == Box::Action::"fs:raed", resource);"#]);
    test_box.agent(WRITES).exits(1).says("policy.dw:2:30").says("fix: did you mean `fs:read`?");
    assert!(!test_box.has("project/ran"));
    test_box.also(&[]).agent(WRITES).ok();
    assert!(test_box.has("project/ran"));
}

#[test]
fn files_saved_with_a_byte_order_mark_and_crlf_work() {
    let test_box = TestBox::new();
    for name in ["box.toml", "policy.dw"] {
        test_box.write(name, &format!("\u{feff}{}", test_box.read(name).replace('\n', "\r\n")));
    }
    assert_eq!(test_box.shell("cat README.md .env").says("[policy: no_env]").stdout, "Tides\n");
}

#[test]
fn with_no_policy_the_agent_starts_and_can_do_nothing() {
    let test_box = TestBox::new();
    test_box.write("box.toml", &format!("name = 't'\n{BASH_AGENT}"));
    let output = test_box.agent("echo started; read -r line <README.md; echo $line; echo >ran; ls");
    assert_eq!(output.exits(126).stdout, "started\n\n");
    assert!(!test_box.has("project/ran") && test_box.has(".local/state/bulkhead"));
}

#[test]
fn a_missing_secret_is_refused_by_name() {
    let test_box = TestBox::new();
    test_box.config(&format!(
        "{BASH_AGENT}[egress.a]\ndestinations = ['a.test']\nsecret.ref = 'env://A_KEY'\n"
    ));
    test_box.agent(WRITES).exits(1).says("credential variable A_KEY is not set");
    assert!(!test_box.has("project/ran"));
}

#[test]
fn a_host_that_cannot_confine_is_refused_with_the_missing_feature() {
    let test_box = TestBox::new();
    for (sabotage, feature) in [
        ("export BULKHEAD_LANDLOCK_ABI=1", "Landlock ABI 2"),
        ("echo 0 >/proc/sys/user/max_user_namespaces", "user namespaces are not available"),
        ("echo 0 >/proc/sys/user/max_net_namespaces", "network namespaces are not available"),
        (
            "mount -t tmpfs none /dev && touch /dev/null && export BULKHEAD_ENGINE=native",
            "FUSE is not available",
        ),
        ("mount -t tmpfs none /proc/sys", "a new /proc cannot be mounted"),
    ] {
        // Each lack is made in namespaces of the test's own.
        let mut command = test_box.host("unshare");
        command.args([
            "--map-root-user",
            "--mount",
            "bash",
            "-c",
            &format!("{sabotage} && exec \"$0\" \"$@\""),
        ]);
        command.arg(binary()).args(["run", "--config", "box.toml", WRITES]);
        Running::start(&mut command)
            .finish()
            .exits(1)
            .says("this host cannot confine a box")
            .says(feature);
        assert!(!test_box.has("project/ran"));
    }
}

#[test]
fn a_second_run_on_a_busy_box_is_refused() {
    let test_box = TestBox::new();
    let mut running = test_box.start();
    test_box.agent(WRITES).exits(1).says("is in use by another run");
    assert!(!test_box.has("project/ran"));
    assert_eq!(running.ask("cat README.md"), "Tides\n[0]");
}

#[test]
fn a_lost_history_refuses_the_start() {
    let test_box = TestBox::new();
    test_box.shell("true").ok();
    test_box.outside("rm ../state/private/history/*").ok();
    test_box.agent(WRITES).exits(1).says("history");
    assert!(!test_box.has("project/ran"));
}

#[test]
fn the_log_can_be_followed_while_the_box_runs() {
    let test_box = TestBox::new();
    test_box.bulkhead("log", &[]).exits(1).says("has no decision log yet");
    let mut running = test_box.start();
    let mut follower = Running::start(&mut test_box.command("log", &["--follow"]));
    running.ask("cat .env");
    let shown = follower.expect("[no_env] The .env file holds secrets.\n");
    assert!(
        shown.contains("deny    agent   fs:read       ~/project/.env (read_content)"),
        "{shown}"
    );
}

#[test]
fn the_demo_needs_no_key_and_leaves_nothing() {
    let test_box = TestBox::new();
    std::fs::create_dir(test_box.at("tmp")).unwrap();
    let output =
        Running::start(test_box.host(binary()).env("TMPDIR", test_box.at("tmp")).arg("demo"))
            .finish();
    for expected in [
        "deny    read   .env",
        "deny    delete scratch.txt",
        "✓ scratch.txt is still there.",
        "18 lines",
    ] {
        assert!(output.ok().contains(expected), "{}", output.stdout);
    }
    assert_eq!(test_box.at("tmp").read_dir().unwrap().count(), 0);
}

/// Takes a lease on a file, so that whoever opens it next waits in the kernel. Says when one does.
#[cfg(target_os = "linux")]
const HOLD_FILE: &str = "import fcntl, signal, sys
signal.signal(signal.SIGIO, lambda *_: print('wanted', flush=True))
file = open(sys.argv[1])
fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
print('held', flush=True)
sys.stdin.read()";

#[cfg(target_os = "linux")]
#[test]
fn a_launcher_that_is_killed_while_the_decider_loads_leaves_nothing() {
    use crate::harness::processes;
    let test_box = TestBox::new();
    test_box.shell("true").ok();
    let history = "state/private/history/history.redb";
    let mut holder = Running::start(test_box.host("python3").args(["-c", HOLD_FILE, history]));
    holder.expect("held\n");
    let starting = Running::start(&mut test_box.command("shell", &["-c", WRITES]));
    holder.expect("wanted\n");
    let started = processes::descendants(starting.pid());
    processes::signal(starting.pid(), rustix::process::Signal::KILL);

    // This waits for a box that is still starting, and then says so.
    test_box.bulkhead("status", &[]).exits(1).says("this box is not running");
    crate::faults::assert_all_gone(&started);
    holder.finish().ok();
    assert!(!test_box.has("project/ran"));
    assert_eq!(test_box.shell("cat README.md").ok(), "Tides\n");
    test_box.bulkhead("log", &["--verify"]).ok();
}

#[cfg(target_os = "linux")]
#[test]
fn a_forbid_on_a_path_that_is_never_decided_is_reported_with_what_closes_it() {
    let test_box = TestBox::new();
    test_box.also(&[
        r#"@id("no_system") forbid (principal, action == Box::Action::"fs:read", resource)
        when { context.input.path == "/etc/group" || context.input.path like "/tmp/out/*" };"#,
    ]);
    let read = "read -r line </etc/group";
    test_box
        .shell(read)
        .says("no_system stops nothing in /etc/group")
        .says("stops nothing in /tmp/out");
    test_box.config(&format!("{BASH_AGENT}filesystem.deny = ['/etc/group']\n"));
    test_box.shell(read).exits(1).never_shows("stops nothing in /etc/group");
}

/// WSL2 mounts it with `noatime`. Only real root can change that, and here it does so in a namespace of the test's own.
#[cfg(target_os = "linux")]
#[test]
fn a_box_starts_however_proc_treats_access_times() {
    if !crate::harness::kernel::is_root("all of it") {
        return;
    }
    let test_box = TestBox::new();
    // With a limit, the supervisor mounts a /proc too.
    test_box.config(&format!("{BASH_AGENT}[limits]\nmemory = '1G'\n"));
    let script = r#"mount -o "remount,bind,$1" /proc && exec "$0" shell --config box.toml -c 'cat /proc/self/comm'"#;
    for options in ["noatime", "strictatime", "relatime,nodiratime"] {
        let mut command = test_box.host("unshare");
        command.args(["--mount", "sh", "-c", script]);
        assert_eq!(Running::start(command.arg(binary()).arg(options)).finish().ok(), "cat\n");
    }
}
