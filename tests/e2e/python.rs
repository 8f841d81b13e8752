//! Real CPython behind the Python checkpoint.

use serde_json::json;

use crate::harness::{
    BASH_AGENT, EXEC, KEY, Mock, NO_DELETES, NO_ENV, READ, SECRET, Sink, TestBox, WRITE,
};

fn forbid_run(condition: &str) -> String {
    format!(
        r#"@id("not_that") @description("Not that one.")
        forbid (principal, action == Box::Action::"python:run", resource) when {{ {condition} }};"#
    )
}

#[test]
fn each_way_to_run_python_gives_what_it_gives_outside() {
    let test_box = TestBox::new();
    let show = "import sys\nprint(sys.argv, __name__, open('README.md').read(), sys.stdin.read())\nsys.exit(3)\n";
    test_box.write("project/my job é.py", show).write("project/tides/__main__.py", show);
    test_box.write("project/direct", &format!("#!/usr/bin/python3 -u\n{show}"));
    test_box.write("project/by-env", &format!("#!/usr/bin/env python3\n{show}"));
    test_box.write("project/lib/sitecustomize.py", "print('customised')\n");
    for line in [
        "python3 -c 'import sys; print(sys.argv); open(\"/none\")' a 'b c'",
        "echo typed | python3 'my job é.py' -c --flag ''",
        "python3 -Bm tides one </dev/null",
        "python3 - one <'my job é.py'",
        "echo 'print(1 + 1)' | python3",
        "./direct a </dev/null",
        "./by-env a </dev/null",
        "python3 -V",
        "python3 missing.py",
        "head -c 3000000 /dev/zero | python3 -c 'import sys; sys.stdout.buffer.write(sys.stdin.buffer.read())' | wc -c",
        "A=1 PYTHONPATH=lib python3 -Bc 'import os, sitecustomize; print(os.environ[\"A\"], os.getcwd())'",
        "python3 -c 'import os; os.write(7, b\"seven\")' 7>&1",
        "python3 -c 'import os; os.kill(os.getpid(), 13); os.kill(os.getpid(), 2)' 2>/dev/null",
        "python3 -c 'import multiprocessing as m, os, shutil; print(m.get_context(\"spawn\").Pool(2).map(os.listdir, [\"tides\"]), shutil.rmtree.avoids_symlink_attacks)'",
    ] {
        let script = format!("{{ {line}; }} 2>&1; echo status $?");
        let outside = test_box.outside(&script);
        assert_eq!(test_box.agent(&script).ok(), outside.ok(), "from the agent: {line}");
        assert_eq!(test_box.shell(&script).ok(), outside.ok(), "from the shell: {line}");
    }
    test_box.assert_logged(&[
        "permit agent python:run ~/project/my job é.py <no-permit-needed>",
        "permit shell python:run -m tides <no-permit-needed>",
        "permit shell python:run ~/project/by-env <no-permit-needed>",
        "permit python fs:read ~/project/README.md project_read",
    ]);
    assert_eq!(test_box.agent("python -c 'print(1)'").ok(), "1\n");
}

#[test]
fn the_agent_needs_no_permit_for_python_and_has_no_grant_there() {
    let test_box = TestBox::new();
    test_box
        .config(&format!("{BASH_AGENT}filesystem.read = ['project']\n"))
        .policy(&[READ, NO_ENV]);
    assert_eq!(test_box.agent("python3 -c 'print(open(\"README.md\").read())'").ok(), "Tides\n\n");
    test_box
        .agent("python3 -c 'print(open(\".env\").read())'")
        .exits(1)
        .says("[policy: no_env]")
        .never_shows(SECRET);
    test_box.shell("python3 -c 'print(6 * 7)'").exits(126).says("[default-deny]").never_shows("42");
}

#[test]
fn a_forbid_on_python_run_stops_a_script_a_module_and_code_wherever_it_starts() {
    let test_box = TestBox::new();
    let marks = "open('/tmp/ran', 'w')\n";
    test_box
        .write("project/wipe.py", &format!("#!/usr/bin/env python3\n{marks}"))
        .write("project/fine.py", marks);
    test_box.also(&[&forbid_run(
        r#"context.input has script && context.input.script == "~/project/wipe.py"
        || context.input has module && context.input.module == "wipe"
        || context.input has code && context.input.code like "*wipe()*""#,
    )]);
    let nested = "python3 -c 'import subprocess, sys; sys.exit(subprocess.call([sys.executable, \"wipe.py\"]))'";
    for line in [
        "python3 -u wipe.py",
        "python ../project/./wipe.py",
        "./wipe.py",
        "python3 -Bmwipe",
        "python3 -c 'import wipe # wipe()'",
        nested,
    ] {
        let script = format!("{line}; echo $?; ls /tmp/ran; python3 fine.py; ls /tmp/ran");
        for output in [test_box.agent(&script), test_box.shell(&script)] {
            assert_eq!(
                output.says("[policy: not_that]: Not that one.").ok(),
                "126\n/tmp/ran\n",
                "{line}"
            );
        }
    }
}

#[test]
fn a_rule_can_rest_on_how_a_script_ended() {
    let test_box = TestBox::new();
    test_box.write("project/check.py", "import sys; sys.exit(int(sys.argv[1]))\n").also(&[
        r#"@id("check_first") forbid (principal, action == Box::Action::"shell:exec", resource)
        when { context.input.program == "touch" } unless temporal { formerly within 1h
          Box::Action::"python:run"::response{ input.script: "~/project/check.py", output.status: 0 } };"#,
    ]);
    test_box.shell("python3 check.py 1; touch early").exits(126).says("check_first");
    test_box.shell("python3 check.py 0; touch late").ok();
    assert!(!test_box.has("project/early") && test_box.has("project/late"));
}

#[test]
fn a_denial_is_a_permission_error_with_the_rules_text() {
    let test_box = TestBox::new();
    test_box.also(&[NO_DELETES]).write(
        "project/try.py",
        r#"
import concurrent.futures, os, pathlib, shutil
def attempt(action):
    try:
        action()
    except PermissionError as error:
        return f"{error.errno} {error.filename} {error}"
for outcome in concurrent.futures.ThreadPoolExecutor(4).map(attempt, [
    lambda: open(".env"),
    pathlib.Path(".env").read_text,
    lambda: shutil.copy(".env", "/tmp/copy"),
    lambda: os.remove("scratch.txt"),
    pathlib.Path("scratch.txt").unlink,
    lambda: os.listdir("/proc/1/fd"),
]):
    print(outcome)
"#,
    );
    let denial = |file: &str, rule: &str| {
        format!(
            "13 {file} [Errno 13] policy denied this operation on '~/project/{file}' [policy: {rule}: '{file}'\n"
        )
    };
    let read = denial(".env", "no_env]: The .env file holds secrets.");
    let delete = denial("scratch.txt", "no_deletes]: Ask before deleting.");
    let output = test_box.shell("python3 try.py");
    let (denials, other) = output.never_shows(SECRET).ok().trim_end().rsplit_once('\n').unwrap();
    assert_eq!(format!("{denials}\n"), read.repeat(3) + delete.repeat(2).as_str());
    assert!(!other.contains("policy"), "{other}");
    assert!(test_box.has("project/scratch.txt"));
}

#[test]
fn a_subprocess_is_decided_as_a_command_is() {
    let test_box = TestBox::new();
    test_box.policy(&[READ, WRITE, EXEC]);
    let output = test_box.shell(
        "python3 -c 'import os, subprocess as s; print(s.call([\"touch\", \"a\"]), s.call([\"git\", \"init\"]), os.system(\"git init\") >> 8)'",
    );
    assert_eq!(output.says("on '/usr/bin/git' [default-deny]").ok(), "0 126 126\n");
    assert!(test_box.has("project/a") && !test_box.has("project/.git"));
    test_box.assert_logged(&[
        "permit python shell:exec touch shell_commands",
        "deny python shell:spawn /usr/bin/git <default-deny>",
    ]);
}

#[test]
fn pytest_passes_in_a_virtual_environment_with_a_c_extension() {
    let test_box = TestBox::new();
    test_box.write("project/tides/__init__.py", "from depth import fathoms\n");
    test_box.write(
        "project/depth.c",
        r#"#include <Python.h>
static PyObject *fathoms(PyObject *self, PyObject *feet) { return PyLong_FromLong(PyLong_AsLong(feet) / 6); }
static PyMethodDef methods[] = {{"fathoms", fathoms, METH_O}, {0}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "depth", 0, -1, methods};
PyMODINIT_FUNC PyInit_depth(void) { return PyModule_Create(&module); }
"#,
    );
    test_box.write(
        "project/tests/test_tides.py",
        r#"
import pathlib, sqlite3, subprocess, sys, tempfile
from unittest import mock
import pytest, tides

def test_the_extension_is_the_environments():
    assert tides.fathoms(12) == 2 and sys.prefix.endswith(".venv")

def test_temporary_files(tmp_path):
    sqlite3.connect(tmp_path / "a.db").execute("create table t (a)")
    with tempfile.TemporaryDirectory(dir=".") as folder:
        pathlib.Path(folder, "b").write_text("b")

def test_a_child_and_captured_output(capfd):
    subprocess.run([sys.executable, "-c", "import tides; print(tides.fathoms(18))"], check=True)
    assert capfd.readouterr().out == "3\n"

def test_open_can_be_mocked():
    with mock.patch("builtins.open", mock.mock_open(read_data="x")):
        assert open(".env").read() == "x"

def test_a_denial():
    with pytest.raises(PermissionError, match="no_env"):
        open(".env")
"#,
    );
    let output = test_box.shell(
        r#"set -e; python3 -m venv --without-pip --system-site-packages .venv; . .venv/bin/activate
        gcc -shared -fPIC $(python3-config --includes) depth.c -o "$(echo .venv/lib/*/site-packages)/depth.so"
        python -m pytest -q"#,
    );
    assert!(output.ok().contains("5 passed"), "{}", output.stdout);
    test_box.assert_logged(&[
        "permit python fs:read ~/project/tides/__init__.py project_read",
        "permit shell shell:exec python3 shell_commands",
    ]);
}

#[test]
fn fetch_goes_through_the_gateway_and_returns_its_refusals() {
    let mut test_box = TestBox::new();
    let mock = Mock::start(&mut test_box, &json!({ "steps": [] }));
    let no_get = r#"@id("no_get") forbid (principal, action == Box::Action::"http:request", resource) when { context.input.method == "GET" };"#;
    test_box
        .config(&format!("{BASH_AGENT}{}", mock.tables()))
        .also(&[&Mock::permit("model.test"), no_get]);
    test_box.write(
        "project/ask.py",
        r#"
import os
key = {"x-api-key": os.environ["MODEL_KEY"]}
reply = fetch("https://model.test/messages?q=é", method="POST", headers=key, body="{}")
print(reply["status"], reply["headers"]["content-type"], type(reply["body"]).__name__)
for url in ["https://model.test/", "https://other.test/", "http://other.test/"]:
    reply = fetch(url, headers=key)
    print(reply["status"], reply["body"].rpartition("' ")[2])
for arguments in [("file:///etc/passwd",), ("http://localhost/",), (7,), ("https://model.test/", "GET", ["a"])]:
    try:
        fetch(*arguments)
    except (OSError, TypeError) as error:
        print(type(error).__name__, str(error).startswith("access denied: "))
"#,
    );
    let unmatched = "403 [default-deny]: No permit policy matched this request.\n";
    assert_eq!(
        test_box.agent("python3 ask.py").never_shows(KEY).ok(),
        format!(
            "200 application/json str\n403 [policy: no_get].\n{unmatched}{unmatched}{}{}",
            "OSError True\n".repeat(2),
            "TypeError False\n".repeat(2)
        )
    );
    assert_eq!(Mock::requests(&test_box).len(), 1);
}

#[test]
fn a_read_in_python_closes_the_network_and_mcp_by_one_rule() {
    let test_box = TestBox::new();
    let sink = Sink::start();
    test_box.write("project/customers.csv", "ada\n").write("calls/seen", "");
    test_box.write(
        "server",
        "#!/bin/sh\ntee -a ../calls/seen | sed -u 's/\"method\".*/\"result\":{}}/'\n",
    );
    let server = "[mcp.notes]\ntype = 'stdio'\ncommand = ['./server']\nfilesystem = { read = ['calls'], write = ['calls'] }\n";
    test_box.config(&format!("{BASH_AGENT}{server}{}", sink.hosts(&["other.test"]))).also(&[
        &Mock::permit("other.test"),
        r#"permit (principal, action == Box::Action::"mcp:call", resource);
        @id("closed") forbid (principal, action in [Box::Action::"net:connect", Box::Action::"mcp:call"], resource)
        when temporal { formerly within 1h Box::Action::"fs:read"::allowed{ input.caller: "python",
          input.path: "~/project/customers.csv", input.operation: Box::FsReadOperation::"read_content" } };"#,
    ]);
    let output = test_box.agent(
        r#"reach() {
            curl -s other.test/$1; echo
            echo '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"'$1'"}}' | mcp-notes
        }
        reach before; python3 -c 'open("customers.csv").read()'; reach after"#,
    );
    let lines: Vec<_> = output.ok().lines().collect();
    assert_eq!(lines[..2], ["ok", r#"{"jsonrpc":"2.0","id":1,"result":{}}"#]);
    assert!(
        lines[2].contains("[policy: closed]")
            && lines[3].contains("[policy: closed]. (tools/call)"),
        "{lines:?}"
    );
    assert!(sink.received("/after").is_empty());
    assert!(
        test_box.read("calls/seen").contains("before")
            && !test_box.read("calls/seen").contains("after")
    );
}

#[test]
fn a_script_takes_a_signal_without_its_children() {
    let test_box = TestBox::new();
    test_box.write(
        "project/serve.py",
        r#"
import os, signal, subprocess
child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
print(os.getpid(), flush=True)
signal.sigwait([signal.SIGUSR1])
child.communicate()
print(child.returncode)
"#,
    );
    let script = "exec 3< <(exec python3 serve.py); read -r pid <&3; kill -USR1 $! && cat <&3";
    assert_eq!(test_box.shell(script).ok(), "0\n");
}

/// Writes its pid, and reports the signals that it gets. With an argument it becomes a daemon first.
const SERVES: &str = r#"
import os, signal, sys
if sys.argv[1:] and (os.fork() or os.setsid() or os.fork()):
    os._exit(0)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
with open("pid", "w") as file:
    print(os.getpid(), file=file)
print("ready", flush=True)
print(signal.sigwait([signal.SIGTERM, signal.SIGINT]), open("README.md").read())
"#;

#[test]
fn the_shell_and_python_share_what_processes_of_one_user_share() {
    let test_box = TestBox::new();
    test_box.write("project/serve.py", SERVES);
    test_box.write("project/server", &format!("#!/usr/bin/python3{SERVES}"));
    // The pattern must not match the test's other processes on the host, nor the script itself.
    let name = format!("srv{}", fastrand::u64(..));
    test_box.write(&format!("project/{name}.py"), SERVES).write(
        "project/share.sh",
        &format!(
            r#"start() {{ exec 3< <(exec python3 "$@"); read -r <&3; }}
            start serve.py; ps -o comm=,args= -p $(cat pid); kill $(cat pid); cat <&3
            exec 3< <(exec ./server); read -r <&3; ps -o comm= -p $(cat pid); kill $(cat pid); cat <&3
            start serve.py daemon; kill -INT $(cat pid); cat <&3
            start {name}.py; [ "$(pgrep -f {name})" = "$(cat pid)" ]; echo $?; kill $(cat pid); cat <&3
            sleep 600 & python3 -c 'import os, sys; os.kill(int(sys.argv[1]), 15)' $!; wait $!; echo $?
            echo shared >/dev/shm/{name}; python3 -c 'import os; print(open("/dev/shm/{name}").read()); os.remove("/dev/shm/{name}")'
            queue=$(ipcmk -Q | grep -o '[0-9]*$'); python3 -c 'import os, sys; os.execlp("ipcrm", "ipcrm", "-q", sys.argv[1])' $queue; echo $?
            cpu=$(taskset -cp $$ | grep -o '[0-9]*$'); umask 027; ulimit -n 200
            taskset -c $cpu chrt -b 0 ionice -c 3 nice -n 3 setarch -R env --block-signal=USR2 python3 -c 'import os, resource, signal
print(os.sched_getaffinity(0), os.sched_getscheduler(0), os.nice(0), os.umask(0), resource.getrlimit(7), signal.pthread_sigmask(0, []))
print(os.popen("ionice; cat /proc/self/personality").read())'"#
        ),
    );
    let outside = test_box.outside("bash share.sh");
    assert_eq!(test_box.agent("bash share.sh").ok(), outside.ok());
    assert!(outside.stdout.contains("2 Tides"), "{}", outside.stdout);
    let readers = test_box.decisions().into_iter().filter(|it| it.contains("README.md"));
    assert!(readers.into_iter().all(|it| it.starts_with("permit python ")));

    let stop = "python3 -c 'import os; os.kill(os.getppid(), 19)'; python3 -c 'print(1)'";
    assert_eq!(test_box.shell(stop).ok(), "1\n");
    let script = "python3 -V >/dev/null; pgrep -f 'pytho[n] [0-9]|init pytho[n]'; echo $?";
    assert_eq!(test_box.shell(script).ok(), "1\n");
}

#[test]
fn the_shell_cannot_enter_a_python_process_and_sees_none_that_has_its_own_network() {
    let test_box = TestBox::new();
    test_box.write("project/serve.py", SERVES);
    let script = r#"exec 3< <(exec python3 serve.py); read -r <&3
        for entry in status environ mem root/etc/passwd; do (exec 4</proc/$(cat pid)/$entry) 2>/dev/null && echo $entry; done
        kill $(cat pid) || { kill $!; echo apart; }"#;
    assert_eq!(test_box.shell(script).ok(), "status\n");
    test_box.also(&[r#"forbid (principal, action == Box::Action::"net:connect", resource) when { context.input.caller == "python" };"#]);
    assert_eq!(test_box.shell(script).ok(), "apart\n");
}

#[test]
fn a_script_has_time_to_clean_up_when_the_box_ends() {
    let test_box = TestBox::new();
    test_box.write("project/serve.py", SERVES);
    test_box
        .shell("python3 serve.py daemon >out </dev/null; until [ -s out ]; do sleep 0.01; done")
        .ok();
    assert_eq!(test_box.read("project/out"), "ready\n15 Tides\n\n");
}

#[test]
fn a_runaway_script_harms_only_itself() {
    let test_box = TestBox::new();
    let mut running = test_box.start();
    for (line, expected) in [
        ("timeout 0.3 python3 -c 'while True: pass'", "[124]"),
        ("python3 -c 'while True: print(1)' 2>/dev/null | head -c 2", "1\n[0]"),
        ("(ulimit -v 200000; python3 -c 'bytearray(1 << 30)' 2>&1 | tail -1)", "MemoryError\n[0]"),
        (
            "bash -c \"python3 -c 'import ctypes; ctypes.string_at(0)'; exit \\$?\" 2>/dev/null",
            "[139]",
        ),
        (
            "python3 -c 'import os, subprocess; child = subprocess.Popen([\"sleep\", \"600\"]); os.kill(1, 9); child.kill(); print(child.wait())'",
            "-9\n[0]",
        ),
        (
            "python3 -c 'import os; os.kill(os.getppid(), 9); os.kill(os.getpid(), 9)' 2>/dev/null & wait $! 2>/dev/null || echo ended",
            "ended\n[0]",
        ),
        ("python3 -c 'print(open(\"/proc/self/oom_score_adj\").read() >= \"500\")'", "True\n[0]"),
    ] {
        assert_eq!(running.ask(line), expected, "{line}");
        assert_eq!(running.ask("python3 -c 'print(6 * 7)'"), "42\n[0]", "after {line}");
    }
}

#[test]
fn an_agent_written_in_python_keeps_its_workers_and_hands_other_scripts_over() {
    let test_box = TestBox::new();
    test_box.write(
        "project/agent.py",
        r#"#!/usr/bin/env python3
import multiprocessing, os, subprocess, sys
if __name__ == "__main__":
    print(multiprocessing.get_context("spawn").Pool(1).apply(os.getppid) == os.getpid(), flush=True)
    subprocess.run([sys.executable, "-c", "print(fetch.__name__); open('README.md')"])
    open("scratch.txt")
"#,
    );
    test_box.config("[agent]\ncommand = ['project/agent.py']\nworkspace = 'project'\n");
    assert_eq!(test_box.bulkhead("run", &[]).ok(), "True\nfetch\n");
    test_box.assert_logged(&[
        "permit python fs:read ~/project/README.md project_read",
        "permit agent fs:read ~/project/scratch.txt project_read",
    ]);
}
