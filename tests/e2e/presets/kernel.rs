//! Debuggers, GPUs, and what else the kernel refuses in a box.

use super::test_box;
use crate::harness::{Running, SECRET, Sink, TestBox, binary, forbid_program, is_portable};

const PROGRAM: &str = "int twice(int n) { return 2 * n; }\nint main(void) { return twice(21); }\n";
/// Calls keyctl, which the host answers and the box refuses, and exits with its argument.
const CALLS: &str = "import ctypes, os, sys; keyctl = dict(aarch64=219, x86_64=250)[os.uname().machine]; \
    ctypes.CDLL(None).syscall(keyctl, 0, -3, 0); sys.exit(int(sys.argv[1]))";

fn denials(test_box: &TestBox) -> String {
    test_box.here(&["log", "--denied"]).ok().into()
}

#[test]
fn a_debugger_is_told_the_grant_and_then_works_as_on_the_host() {
    let test_box = test_box();
    test_box.write("project/twice.c", PROGRAM).outside("gcc -g twice.c -o twice").ok();
    let debuggers = [
        (
            "gdb",
            "gdb -batch -ex 'break twice' -ex run -ex 'print n' -ex 'set var n = 4' -ex finish ./twice | grep -o '[$].*'",
        ),
        (
            "strace",
            "strace -fqq -e trace=exit_group -e signal=none sh -c './twice; exit 3' 2>&1 | grep -o 'exit_group([0-9]*)'",
        ),
    ];
    let mut running = test_box.start_here();
    for (name, command) in debuggers {
        test_box.write("project/debug", command);
        let hint = format!("bulkhead allow --debugger {name}");
        let refused = running.ask("bash debug");
        assert_eq!(refused.matches(&hint).count(), 1, "{refused}");
        test_box.here(&["allow", "--debugger", name]).says("are not decided or logged").ok();
        let outside = test_box.outside(command);
        assert_eq!(outside.ok().lines().count(), 2);
        assert_eq!(running.ask("bash debug 2>/dev/null"), format!("{}[0]", outside.stdout));
        assert_eq!(test_box.script("bash debug").ok(), outside.stdout);
        test_box.here(&["revoke", "--debugger", name]).ok();
        assert!(running.ask("bash debug").contains(&hint));
    }
    running.finish().says("to allow: bulkhead allow --debugger gdb");
    assert!(denials(&test_box).contains("enforcement:debugger"));
}

#[test]
fn a_debugger_gets_no_room_under_a_rule_that_its_children_would_escape() {
    const ON_PYTHON: &str = r#"@id("no_python") forbid (principal, action == Box::Action::"fs:write", resource)
        when { context.input.caller == "python" };"#;
    const SCRIPT: &str = "strace -fo /dev/null sh -c 'touch made; python3 -c \"open(\\\"made\\\", \\\"w\\\")\"'; ls made; rm -f made";
    let test_box = test_box();
    test_box.write(".config/bulkhead/policy.dw", "").here(&["allow", "--debugger", "strace"]).ok();
    let mut running = test_box.start_here();
    assert_eq!(running.ask(SCRIPT), "made\n[0]");
    for rule in [&forbid_program("touch"), ON_PYTHON] {
        test_box.write(".config/bulkhead/policy.dw", rule);
        test_box.here(&["policy", "reload"]).says("would escape the rule no_").ok();
        assert!(running.ask(SCRIPT).contains("cannot access 'made'"));
    }
    running.finish().ok();
    test_box.script(SCRIPT).says("would escape the rule no_python").says("cannot access 'made'");
}

#[test]
fn what_a_debugger_starts_is_still_in_the_box() {
    let test_box = test_box();
    test_box.write("private", SECRET);
    let sink = Sink::start();
    let mapped = format!("--map-host=other.test=127.0.0.1:{}", sink.port);
    let script = "strace -f --seccomp-bpf -e trace=unshare -o /dev/null sh -c \
        'cat .env ../private; unshare -U touch escaped; echo $?; curl -sS other.test'";
    let output = test_box.here(&["shell", "--debugger", "strace", &mapped, "-c", script]);
    output.never_shows(SECRET).says("Operation not permitted").says("[default-deny]");
    assert!(!test_box.has("project/escaped") && sink.received("").is_empty());
    let attach = "sleep 600 & strace -p $!; kill $!";
    test_box.here(&["shell", "--debugger", "strace", "-c", attach]).says("'strace' cannot attach");
}

#[test]
fn a_refused_call_and_an_inner_sandbox_get_a_line_a_record_and_a_summary() {
    let test_box = test_box();
    test_box.outside(&format!("ln '{}' inner || cp '{0}' inner", binary().display())).ok();
    let output = test_box.script(&format!(
        "python3 -c '{CALLS}' 1; unshare -r true 2>&1 | cat; bwrap --ro-bind / / touch made; ./inner shell -c 'touch made'"
    ));
    for line in [
        "' was refused the system call keyctl, which no grant allows.",
        "bulkhead: 'unshare' cannot make a sandbox or a namespace inside the box",
        "bulkhead: 'bwrap' cannot make a sandbox",
        "bulkhead: 'inner' cannot make a sandbox",
        "why: it was refused the system call keyctl",
        "  run bwrap\n",
        "this is inside a box",
    ] {
        assert_eq!(output.stderr.matches(line).count(), 1, "{line} in {}", output.stderr);
    }
    assert!(!test_box.has("project/made"));
    let log = denials(&test_box);
    assert!(
        log.contains("enforcement:system-call") && log.contains("enforcement:nested-sandbox"),
        "{log}"
    );
}

#[test]
fn a_program_that_only_probes_stays_quiet() {
    let test_box = test_box();
    let output = test_box.script(&format!(
        r#"python3 -c '{CALLS}' 0; unshare -r true 2>/dev/null || echo without
        python3 -c 'import subprocess; print(subprocess.run(["unshare", "-r", "true"], capture_output=True).returncode)'
        python3 -c 'import ctypes; ctypes.CDLL(None).syscall(425, 256, 0); exit(1)'; echo $?"#
    ));
    assert_eq!(output.never_shows("refused").never_shows("cannot").ok(), "without\n1\n1\n");
    assert!(!denials(&test_box).contains("enforcement"));
}

/// `/dev/zero` stands in for each device, in a `/dev` that exists only in namespaces of the test's own.
#[test]
fn a_grant_shows_the_gpu_and_no_other_device() {
    let test_box = test_box();
    let script = r#"set -e; mkdir ../dev; mount -t tmpfs none ../dev; cd ../dev; mkdir dri pts shm
        for name in null zero full random urandom tty fuse; do touch $name; mount --bind /dev/$name $name; done
        for name in nvidia0 nvidiactl dri/renderD128 dri/card0 other; do touch $name; mount --bind /dev/zero $name; done
        ln -s /proc/self/fd fd; mount --rbind . /dev; cd ../project
        list='for device in /dev/{nvidia0,nvidiactl,dri/renderD128,dri/card0,other}; do
            head -c 1 2>/dev/null <>$device | wc -c; done 2>/dev/null | tr -d "\n"; ls -d /sys/dev/char 2>/dev/null; echo'
        "$0" $1 -c "$list"; "$0" allow --gpu; "$0" $1 -c "$list"; "$0" revoke --gpu; "$0" $1 -c "$list""#;
    let mut command = test_box.host("unshare");
    command.current_dir(test_box.at("project"));
    command.args(["-cm", "--keep-caps", "bash", "-c", script]).arg(binary());
    // The embedded shell opens no device of the host.
    command.arg(if is_portable() { "run bash" } else { "shell" });
    assert_eq!(Running::start(&mut command).finish().ok(), "00000\n11100/sys/dev/char\n\n00000\n");
    test_box.here(&["allow", "--gpu", "--for", "1m"]).exits(1).says("leave --for out");
}
