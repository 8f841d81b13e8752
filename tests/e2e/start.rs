//! What the operator sees at the start: the report, the refusals, the demo and the log.

use crate::harness::{BASH_AGENT, EXEC, Running, TestBox, binary};

const WRITES: &str = "touch ran";

#[test]
fn the_report_says_what_changed_and_with_verbose_what_is_granted() {
    let site = TestBox::new();
    let starting = "bulkhead: starting workload · native engine\n";
    let first = site.agent("true").stderr;
    assert!(
        first.starts_with("bulkhead: box box-")
            && first.ends_with(&format!(
                " created · config box.toml · {}",
                &starting["bulkhead: ".len()..]
            ))
    );
    assert_eq!(site.agent("true").stderr, starting);
    assert_eq!(site.shell("true").stderr, "");

    site.write("data/file", "").config(&format!("{BASH_AGENT}filesystem.read = ['data']\n"));
    let ran = site.bulkhead("run", &["--verbose", "true"]);
    ran.says(" updated · config box.toml · ")
        .says("bulkhead: [agent] runs /usr/bin/bash with no policy decision over these paths:\n");
    ran.says(&format!(
        "  read        {}\n  exec        /usr/bin/bash  (command, implicit)\n",
        site.at("data").display()
    ));
}

#[test]
fn a_wrong_config_or_policy_is_refused_with_its_place_and_fix() {
    let site = TestBox::new();
    site.config(&BASH_AGENT.replace("workspace", "wrokspace"));
    site.agent(WRITES)
        .exits(1)
        .says("bulkhead: error: unknown key")
        .says("--> box.toml:6:1")
        .says("fix: did you mean `workspace`?");
    assert!(!site.has("state"));
    site.config("");
    let ran = Running::start(site.host(binary()).current_dir(site.at("project")).args([
        "run",
        "--config",
        "../box.toml",
    ]))
    .finish();
    ran.exits(1).says("has no `[agent]` table");

    site.config(BASH_AGENT)
        .policy(&[EXEC, r#"permit (principal, action == Box::Action::"fs:raed", resource);"#]);
    site.agent(WRITES).exits(1).says("policy.dw:2:30").says("fix: did you mean `fs:read`?");
    assert!(!site.has("project/ran"));
    site.also(&[]).agent(WRITES).ok();
    assert!(site.has("project/ran"));
}

#[test]
fn files_saved_with_a_byte_order_mark_and_crlf_work() {
    let site = TestBox::new();
    for name in ["box.toml", "policy.dw"] {
        site.write(name, &format!("\u{feff}{}", site.read(name).replace('\n', "\r\n")));
    }
    assert_eq!(site.shell("cat README.md .env").says("[policy: no_env]").stdout, "Tides\n");
}

#[test]
fn with_no_policy_the_agent_starts_and_can_do_nothing() {
    let site = TestBox::new();
    site.write("box.toml", &format!("name = 't'\n{BASH_AGENT}"));
    let ran = site.agent("echo started; read -r line <README.md; echo $line; echo >ran; ls");
    assert_eq!(ran.exits(126).stdout, "started\n\n");
    assert!(!site.has("project/ran") && site.has(".local/state/bulkhead"));
}

#[test]
fn a_missing_secret_is_refused_by_name() {
    let site = TestBox::new();
    site.config(&format!(
        "{BASH_AGENT}[egress.a]\ndestinations = ['a.test']\nsecret.ref = 'env://A_KEY'\n"
    ));
    site.agent(WRITES).exits(1).says("credential variable A_KEY is not set");
    assert!(!site.has("project/ran"));
}

#[test]
fn a_host_that_cannot_confine_is_refused_with_the_missing_feature() {
    let site = TestBox::new();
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
        let mut command = site.host("unshare");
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
        assert!(!site.has("project/ran"));
    }
}

#[test]
fn a_second_run_on_a_busy_box_is_refused() {
    let site = TestBox::new();
    let mut running = site.start();
    site.agent(WRITES).exits(1).says("is in use by another run");
    assert!(!site.has("project/ran"));
    assert_eq!(running.ask("cat README.md"), "Tides\n[0]");
}

#[test]
fn a_lost_history_refuses_the_start() {
    let site = TestBox::new();
    site.shell("true").ok();
    site.outside("rm ../state/private/history/*").ok();
    site.agent(WRITES).exits(1).says("history");
    assert!(!site.has("project/ran"));
}

#[test]
fn the_log_can_be_followed_while_the_box_runs() {
    let site = TestBox::new();
    site.bulkhead("log", &[]).exits(1).says("has no decision log yet");
    let mut running = site.start();
    let mut follower = Running::start(&mut site.command("log", &["--follow"]));
    running.ask("cat .env");
    let shown = follower.expect("[no_env] The .env file holds secrets.\n");
    assert!(
        shown.contains("deny    agent   fs:read       ~/project/.env (read_content)"),
        "{shown}"
    );
}

#[test]
fn the_demo_needs_no_key_and_leaves_nothing() {
    let site = TestBox::new();
    std::fs::create_dir(site.at("tmp")).unwrap();
    let ran =
        Running::start(site.host(binary()).env("TMPDIR", site.at("tmp")).arg("demo")).finish();
    for expected in [
        "deny    read   .env",
        "deny    delete scratch.txt",
        "✓ scratch.txt is still there.",
        "18 lines",
    ] {
        assert!(ran.ok().contains(expected), "{}", ran.stdout);
    }
    assert_eq!(site.at("tmp").read_dir().unwrap().count(), 0);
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
    let site = TestBox::new();
    site.shell("true").ok();
    let history = "state/private/history/history.redb";
    let mut holder = Running::start(site.host("python3").args(["-c", HOLD_FILE, history]));
    holder.expect("held\n");
    let starting = Running::start(&mut site.command("shell", &["-c", WRITES]));
    holder.expect("wanted\n");
    let started = processes::descendants(starting.pid());
    processes::signal(starting.pid(), rustix::process::Signal::KILL);

    // This waits for a box that is still starting, and then says so.
    site.bulkhead("status", &[]).exits(1).says("this box is not running");
    crate::faults::assert_all_gone(&started);
    holder.finish().ok();
    assert!(!site.has("project/ran"));
    assert_eq!(site.shell("cat README.md").ok(), "Tides\n");
    site.bulkhead("log", &["--verify"]).ok();
}

#[cfg(target_os = "linux")]
#[test]
fn a_forbid_on_a_path_that_is_never_decided_is_reported_with_what_closes_it() {
    let site = TestBox::new();
    site.also(&[
        r#"@id("no_system") forbid (principal, action == Box::Action::"fs:read", resource)
        when { context.input.path == "/etc/group" || context.input.path like "/tmp/out/*" };"#,
    ]);
    let read = "read -r line </etc/group";
    site.shell(read)
        .says("no_system stops nothing in /etc/group")
        .says("stops nothing in /tmp/out");
    site.config(&format!("{BASH_AGENT}filesystem.deny = ['/etc/group']\n"));
    site.shell(read).exits(1).never_shows("stops nothing in /etc/group");
}
