//! `bulkhead doctor` on hosts that really lack something. Each lack is made in namespaces, or under a
//! seccomp filter, of the test's own.

use serde_json::Value;

use super::{bash, unshared};
use crate::harness::{Output, TestBox, binary};

/// `refuse CALL ERRNO COMMAND…` runs the command under a filter that fails one system call.
const REFUSE: &str = r#"#!/usr/bin/python3
import ctypes, os, struct, sys
call, errno = map(int, sys.argv[1:3])
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, call), (6, 0, 0, 0x50000 | errno), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
program = struct.pack("HP", len(steps), ctypes.addressof(code))
assert ctypes.CDLL(None).prctl(22, 2, program, 0, 0) == 0
os.execvp(sys.argv[3], sys.argv[3:])
"#;

fn failures(output: &Output) -> Vec<&str> {
    let lines = output.stdout.lines().filter_map(|line| line.strip_prefix("failure"));
    lines.map(|line| line.split_whitespace().next().unwrap()).collect()
}

/// Checks that the doctor blames that check alone, and that no box starts.
#[track_caller]
fn assert_blames(output: &Output, check: &str, texts: &[&str]) {
    assert_eq!(failures(output.exits(1)), [check, "box"], "{}", output.stdout);
    for text in texts.iter().chain(&["This host cannot run a box.\n"]) {
        assert!(output.stdout.contains(text), "no {text:?} in:\n{}", output.stdout);
    }
}

fn after(sabotage: &str) -> Output {
    unshared(&TestBox::native(), &binary(), &format!("{sabotage}\nexec bulkhead doctor"))
}

#[test]
fn a_good_host_passes_and_is_left_as_it_was() {
    let test_box = TestBox::native();
    let listing = || bash(&test_box, "mkdir -p tmp; find . | sort").stdout;
    let before = listing();
    let output = bash(&test_box, "TMPDIR=$PWD/tmp bulkhead doctor");
    assert!(output.ok().ends_with("\nThis host can run a box.\n") && output.stderr.is_empty());
    assert_eq!(listing(), before);

    let report: Value =
        serde_json::from_str(bash(&test_box, "bulkhead doctor --json").ok()).unwrap();
    assert_eq!(report["can_start"], true);
    let checks = report["checks"].as_array().unwrap();
    let names: Vec<_> = checks.iter().map(|check| check["name"].as_str().unwrap()).collect();
    assert_eq!(
        names.join(" "),
        "programs bash namespaces apparmor proc landlock seccomp ptrace fuse nftables cgroup box"
    );
    for (check, line) in checks.iter().zip(output.stdout.lines()) {
        assert!(check["status"] == "ok" || check["name"] == "cgroup", "{check}");
        assert!(line.starts_with(check["status"].as_str().unwrap()), "{line}");
    }
}

#[test]
fn each_kind_of_namespace_is_named_with_its_sysctl() {
    for (kind, name) in
        [("user", "user"), ("mnt", "mount"), ("pid", "pid"), ("ipc", "IPC"), ("net", "network")]
    {
        let limit = format!("max_{kind}_namespaces");
        let output = after(&format!("echo 0 >/proc/sys/user/{limit}"));
        let finding = format!("no {name} namespace: user.{limit} is 0\n");
        assert_blames(
            &output,
            "namespaces",
            &[&finding, &format!("sysctl -w user.{limit}=16384\n")],
        );
    }
}

#[test]
fn the_commands_for_a_sysctl_mend_the_host_when_pasted() {
    let script = "mount -t tmpfs none /etc/sysctl.d
        echo 0 >/proc/sys/user/max_user_namespaces
        bulkhead doctor >before || sed -n 's/^    //p' before | sh -e >/dev/null
        cat /etc/sysctl.d/*
        bulkhead doctor | tail -n 1";
    assert_eq!(
        unshared(&TestBox::native(), &binary(), script).ok(),
        "user.max_user_namespaces = 16384\nThis host can run a box.\n"
    );
}

#[test]
fn fuse_can_be_missing_closed_or_impossible_to_mount() {
    let hidden = after("mount -t tmpfs none /dev; touch /dev/null");
    assert_blames(&hidden, "fuse", &["/dev/fuse is missing\n", "modprobe fuse\n"]);

    let script = "install -m 0400 /dev/null closed; mount --bind closed /dev/fuse
        exec unshare --map-user 1000 --map-group 1000 bulkhead doctor";
    let closed = unshared(&TestBox::native(), &binary(), script);
    let texts = ["has mode 0400\n", "sudo chmod 0666 /dev/fuse\n", "BULKHEAD_ENGINE=portable"];
    assert_blames(&closed, "fuse", &texts);
    let chosen = unshared(&TestBox::portable(), &binary(), script);
    assert!(chosen.ok().contains("warning  fuse "), "{}", chosen.stdout);

    let other_device = after("mount --bind /dev/null /dev/fuse");
    assert_blames(&other_device, "fuse", &["/dev/fuse opens, but cannot be mounted"]);
}

#[test]
fn a_masked_proc_is_named_and_in_a_container_gets_the_shipped_flags() {
    let mask = "mount -t tmpfs none /proc/sys";
    assert_blames(&after(mask), "proc", &["/proc/sys is covered\n", "ProtectKernelTunables"]);

    let script = format!(
        "{mask}; touch /run/.containerenv
        bulkhead doctor >report || sed -n 's/^    //p' report >commands
        podman() {{ if [ $3 = --entrypoint ]; then $4 \"${{@:6}}\"; else printf '%s\\n' \"$@\"; fi; }}
        . ./commands"
    );
    let flags = include_str!("../../../deploy/podman.flags").replace(' ', "\n");
    let flags = flags.replace("deploy/", "bulkhead-");
    let test_box = TestBox::native();
    let output = unshared(&test_box, &binary(), &script);
    assert_eq!(output.ok(), format!("run\n-it\n--user\n0:0\n{flags}IMAGE\n"));
    let profile = include_str!("../../../deploy/seccomp.json");
    assert_eq!(test_box.read("bulkhead-seccomp.json"), profile);
}

#[test]
fn a_landlock_that_is_too_old_fails_and_the_oldest_that_will_do_passes() {
    let output = after("export BULKHEAD_LANDLOCK_ABI=1");
    assert_blames(&output, "landlock", &["ABI 2 is needed", "unset BULKHEAD_LANDLOCK_ABI\n"]);
    assert!(after("export BULKHEAD_LANDLOCK_ABI=2").ok().contains("landlock    ABI 2\n"));
}

#[test]
fn a_refused_system_call_is_found_by_making_it() {
    let test_box = TestBox::native();
    test_box.write("refuse", REFUSE);
    for (call, errno, check) in [
        (libc::SYS_ptrace, libc::EPERM, "ptrace"),
        (libc::SYS_seccomp, libc::EINVAL, "seccomp"),
        (libc::SYS_landlock_create_ruleset, libc::ENOSYS, "landlock"),
        (libc::SYS_landlock_restrict_self, libc::EPERM, "landlock"),
        (libc::SYS_mount, libc::EACCES, "namespaces"),
    ] {
        let output =
            unshared(&test_box, &binary(), &format!("./refuse {call} {errno} bulkhead doctor"));
        assert_blames(&output, check, &["under a seccomp filter"]);
    }
}

#[test]
fn a_service_under_a_unit_that_refuses_openat2_names_the_setting() {
    let test_box = TestBox::native();
    test_box.write("refuse", REFUSE);
    let refuse = format!("setpriv --no-new-privs ./refuse {} {}", libc::SYS_openat2, libc::ENOSYS);
    let output = bash(&test_box, &format!("{refuse} bulkhead-decider --config box.toml"));
    output.exits(1).says("remove RestrictSUIDSGID");
}

#[test]
fn a_launcher_copied_away_from_its_programs_says_which_are_missing() {
    let test_box = TestBox::native();
    let output =
        bash(&test_box, r#"cp "$(command -v bulkhead)"{,-alias,-mcp} .; ./bulkhead doctor"#);
    let missing = ": bulkhead-decider, bulkhead-egress, bulkhead-files, bulkhead-git, bulkhead-python, bulkhead-score, bulkhead-shell\n";
    assert_blames(&output, "programs", &[missing, "symbolic link"]);
}

#[test]
fn what_a_box_can_do_without_is_only_a_warning() {
    let output = after("export BULKHEAD_NO_NFTABLES=1 BULKHEAD_NO_CGROUP=1");
    for text in ["warning  nftables", "warning  cgroup", "unset BULKHEAD_NO_NFTABLES\n"] {
        assert!(output.ok().contains(text), "{}", output.stdout);
    }
}

#[test]
fn a_failure_that_no_check_foresees_is_told_in_the_words_of_the_box() {
    let output = after("export BULKHEAD_LOG=loud");
    assert_eq!(failures(output.exits(1)), ["box"]);
    assert!(
        output.stdout.contains("To fix box:\n  set it to one of error, warn"),
        "{}",
        output.stdout
    );
    after("export TMPDIR=/nonexistent").exits(1).says("fix: set TMPDIR");
}

#[test]
fn a_box_that_the_host_cannot_confine_points_to_the_doctor() {
    let yama = "cd /proc/sys; mount -t tmpfs none kernel; mkdir kernel/yama
        echo 2 >kernel/yama/ptrace_scope; cd";
    for (sabotage, cause) in [
        ("echo 0 >/proc/sys/user/max_user_namespaces", "user namespaces are not available"),
        (yama, "kernel.yama.ptrace_scope is 2"),
    ] {
        let script = format!("{sabotage}; bulkhead run --config box.toml true");
        let output = unshared(&TestBox::native(), &binary(), &script);
        output.exits(1).says(cause).says("\n  fix: run `bulkhead doctor`");
    }
}

#[test]
fn a_limit_of_an_outer_namespace_and_a_root_without_setfcap_are_told_apart() {
    let outer =
        after("echo 1 >/proc/sys/user/max_user_namespaces; exec unshare -r bulkhead doctor");
    assert_blames(&outer, "namespaces", &["user.max_user_namespaces is used up further out"]);
    let dropped = after("exec setpriv --bounding-set -setfcap bulkhead doctor");
    assert_blames(&dropped, "namespaces", &["root needs CAP_SETFCAP", "as an ordinary user"]);
}
