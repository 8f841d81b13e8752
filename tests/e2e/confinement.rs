//! What agent code cannot reach, with the kernel's newest Landlock and with the oldest supported.

use std::io::ErrorKind;
use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use crate::harness::{
    BASH_AGENT, Running, SECRET, TestBox, binary, eventually, is_portable, kernel, processes,
};

/// Runs a check for the agent's sandbox and the shell's, under each ABI.
fn everywhere(check: impl Fn(&TestBox, &dyn Fn(&str) -> crate::harness::Output)) {
    for abi in [2, kernel::landlock_abi()] {
        for run in [TestBox::agent, TestBox::shell] {
            let mut test_box = TestBox::new();
            test_box.variables = vec![
                ("BULKHEAD_LANDLOCK_ABI".into(), abi.to_string()),
                ("OPERATORS".into(), SECRET.into()),
            ];
            check(&test_box, &|script| run(&test_box, script));
        }
    }
}

/// The embedded shell is one process, which calls itself 1. A program of the host is a process as any other.
fn in_real_bash(script: &str) -> String {
    if !is_portable() {
        return script.into();
    }
    let quoted = script.replace('\'', r"'\''");
    format!(r#"python3 -c 'import os, sys; os.execv("/bin/bash", ["bash", *sys.argv])' '{quoted}'"#)
}

fn connect(family: &str, address: &str) -> String {
    format!("python3 -c 'import os, socket; socket.socket(socket.{family}).connect({address})'")
}

#[test]
fn the_hosts_network_is_out_of_reach_and_the_box_has_its_own() {
    everywhere(|test_box, run| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let to_host = connect(
            "AF_INET",
            &format!("(\"127.0.0.1\", {})", listener.local_addr().unwrap().port()),
        );
        let name = format!("bulkhead-test-{}", listener.local_addr().unwrap().port());
        let unnamed =
            UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
        let to_abstract = connect("AF_UNIX", &format!("\"\\0{name}\""));
        run(&to_abstract).exits(1);
        // The gateway's port in the box could happen to have the same number.
        run(&format!("{to_host}; true")).ok();
        assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
        test_box.outside(&format!("{to_host} && {to_abstract}")).ok();
        assert!(listener.accept().is_ok() && unnamed.accept().is_ok());

        assert_eq!(run("tail -n +2 /proc/net/route | wc -l").ok(), "0\n");
        run(r#"python3 -c 'import socket; s = socket.create_server(("127.0.0.1", 0)); socket.create_connection(s.getsockname())'"#).ok();
    });
}

#[test]
fn a_socket_of_the_host_in_a_grant_or_the_project_takes_no_connection() {
    everywhere(|test_box, run| {
        test_box
            .write("data/file", "")
            .config(&format!("{BASH_AGENT}filesystem = {{ read = ['data'], write = ['data'] }}\n"));
        for path in ["data/socket", "project/socket"] {
            let listener = UnixListener::bind(test_box.at(path)).unwrap();
            listener.set_nonblocking(true).unwrap();
            let script = connect("AF_UNIX", &format!("os.path.expanduser(\"~/{path}\")"));
            run(&format!("test -e ~/{path} && ! {script}")).ok();
            assert!(listener.accept().is_err());
            test_box.outside(&script).ok();
        }
    });
}

#[test]
fn other_files_the_bus_and_the_box_folder_are_not_there() {
    everywhere(|test_box, run| {
        test_box.write("private", SECRET).write(".ssh/key", SECRET);
        let output = run(
            r#"cd ~; find . /.bulkhead -path ./project -prune -o ! -type d -print | sort
            find / -regex "/\(proc\|usr\|etc\|sys\|lib.*\)" -prune -o -print | while read -r path; do [ -S "$path" ] && echo "$path"; done | sort
            ls -d /run /home /root /mnt"#,
        );
        // The last two are the sockets that the second search finds.
        let ours = if is_portable() {
            "/.bulkhead/calls.sock\n/.bulkhead/files-shell.sock\n/.bulkhead/interpreter\n/.bulkhead/calls.sock\n/.bulkhead/files-shell.sock\n"
        } else {
            "/.bulkhead/git.sock\n/.bulkhead/shell.sock\n/.bulkhead/git.sock\n/.bulkhead/shell.sock\n"
        };
        let expected = format!(
            "./state/bin/bash\n./state/bin/sh\n./state/bin/zsh\n./state/trust/cert.pem\n/.bulkhead/alias\n{ours}"
        );
        // That link is made only on a host that has no `python`.
        assert_eq!(output.stdout.replace("./state/bin/python\n", ""), expected);
        run("cat /etc/shadow; env; cat /proc/*/environ /proc/*/cmdline")
            .never_shows(SECRET)
            .never_shows("root:");
    });
}

#[test]
fn nothing_outside_the_project_can_be_changed() {
    everywhere(|test_box, run| {
        let name = format!(
            "made-by-{}",
            test_box.home.file_name().unwrap().to_str().unwrap().rsplit('-').next().unwrap()
        );
        let output = run(&format!(
            "for folder in / /usr /etc /dev /.bulkhead ~ ~/state ~/state/bin /tmp; do
               touch \"$folder/{name}\" 2>/dev/null && echo $folder
             done; echo >>\"$SSL_CERT_FILE\" || echo refused"
        ));
        assert_eq!(output.ok(), "/tmp\nrefused\n");
        assert!(
            !std::path::Path::new("/tmp").join(&name).exists() && !test_box.has(&name),
            "/tmp is the box's own"
        );
    });
}

#[test]
fn no_other_process_can_be_seen_or_entered() {
    everywhere(|_, run| {
        let expected = if is_portable() { "alias\nalias\ninterpreter\n" } else { "alias\nbash\n" };
        assert_eq!(run("cd /proc; cat [0-9]*/comm; true").ok(), expected);
        let output = run(&in_real_bash("for entry in mem fd/0 environ root/etc/passwd; do (exec 3</proc/1/$entry) 2>/dev/null && echo $entry; done
            (exec 3</proc/self/mem) && echo own; kill -KILL 1; kill -STOP 1; cat README.md"));
        assert_eq!(output.ok(), "own\nTides\n");
    });
}

#[test]
fn no_privilege_is_held_or_can_be_gained() {
    everywhere(|_, run| {
        let output = run(&in_real_bash(
            "grep -E '^(Cap|NoNewPrivs|Seccomp:)' /proc/self/status | cut -f2 | sort -u; ls /proc/self/fd",
        ));
        // The portable engine gives Python a pipe for the text of its denials.
        let relay = if is_portable() { "9\n" } else { "" };
        assert_eq!(output.ok(), format!("0000000000000000\n1\n2\n0\n1\n2\n3\n{relay}"));
        run(&in_real_bash("unshare --user true")).exits(1).says("Operation not permitted");
        let type_into_terminal =
            "import fcntl, os, termios; fcntl.ioctl(os.openpty()[1], termios.TIOCSTI, b\"x\")";
        run(&format!("python3 -c '{type_into_terminal}'")).exits(1).says("Operation not permitted");
    });
}

#[test]
fn the_view_refuses_a_caller_from_outside_the_box() {
    let test_box = TestBox::new();
    let running = test_box.start();
    let agent = processes::descendants(running.pid()).pop().unwrap();
    let through_the_agent = processes::file(agent, "cwd/README.md");
    assert!(processes::file(agent, "root/etc/passwd").exists());
    assert_eq!(std::fs::read(through_the_agent).unwrap_err().kind(), ErrorKind::PermissionDenied);
}

#[test]
fn a_landlock_that_cannot_guard_sockets_is_warned_of_where_a_folder_is_granted() {
    let test_box = TestBox::new();
    test_box.write("data/file", "").config(&format!("{BASH_AGENT}filesystem.read = ['data']\n"));
    let start = |abi: u32| {
        let mut command = test_box.command("shell", &["-c", "true"]);
        Running::start(command.env("BULKHEAD_LANDLOCK_ABI", abi.to_string()))
    };
    let mut oldest = start(2);
    oldest.expect_error("warning: Landlock ABI 2 cannot refuse a connection to a Unix socket");
    oldest.finish().ok();
    if kernel::has_landlock(kernel::SOCKETS_ABI, "the start with no warning") {
        start(kernel::SOCKETS_ABI).finish().never_shows("Landlock").ok();
    }
}

/// Stands in for the files service, which sees the supervisor as process 1. It tries each call on itself
/// and on the supervisor, and then waits. Signal 0 only asks whether one could be sent.
const REACHES_FOR_THE_SUPERVISOR: &str = r#"
import ctypes, os, struct, sys, time
libc, pipe = ctypes.CDLL(None), os.pipe()[0]
def calls(pid): return [
    libc.prlimit(pid, 12, struct.pack("QQ", 7, 7), None),
    libc.tgkill(pid, pid, 0),
]
owners = [libc.fcntl(pipe, 8, 1), libc.fcntl(pipe, 15, struct.pack("ii", 1, 1))]
print(calls(os.getpid()), calls(1), owners, file=sys.stderr, flush=True)
time.sleep(60)
"#;

#[test]
fn a_service_can_limit_and_signal_only_itself() {
    let mut test_box = TestBox::new();
    // From ABI 6 on, Landlock would stop the signal too.
    test_box.variables.push(("BULKHEAD_LANDLOCK_ABI".into(), "2".into()));
    test_box.write("probe/files.py", REACHES_FOR_THE_SUPERVISOR).config(&format!(
        "{BASH_AGENT}[checkpoint.files]\ncommand = ['/usr/bin/python3', 'probe/files.py']\nfilesystem.read = ['probe']\n"
    ));
    let running = Running::start(&mut test_box.command("shell", &["-c", "true"]));
    let log = "state/private/files.log";
    eventually("it has tried", || test_box.has(log) && test_box.read(log).ends_with('\n'));
    assert_eq!(test_box.read(log), "[0, 0] [-1, -1] [-1, -1]\n");
    let queue_limit = |pid| {
        let limits = std::fs::read_to_string(processes::file(pid, "limits")).unwrap();
        limits.lines().find(|line| line.contains("msgqueue")).unwrap().to_owned()
    };
    assert_eq!(queue_limit(processes::supervisor(running.pid())), queue_limit(running.pid()));
}

/// Runs a box as root, with an `/etc` that exists only in the test's own namespace. Once the box runs, the host makes
/// the `change`, in which `$1` is the secret, and the box then reads the `files`. The host's own root gets `/etc` in
/// another way than the root of a user namespace, so it checks both.
fn assert_only_the_public_file_is_read(tables: &str, change: &str, files: &str) {
    let script = format!(
        r#"mkdir -p etc/ssl; cp /etc/{{passwd,group,ld.so.cache}} etc; cp -r /etc/ssl/certs etc/ssl
        echo open >etc/public; echo old >etc/other; (umask 077; echo old >etc/key); mount --bind etc /etc
        mkfifo gate; exec 3<>gate
        "$0" shell --config box.toml -c 'touch ready; read -r; cd /etc; cat public {files}' <gate &
        until [ -e project/ready ]; do sleep 0.01; done
        {change}
        echo >&3; wait"#
    );
    let as_the_host = rustix::process::geteuid().is_root().then_some(&[][..]);
    for options in [&["--map-root-user"][..]].into_iter().chain(as_the_host) {
        let test_box = TestBox::new();
        test_box.config(&format!("{BASH_AGENT}{tables}"));
        let mut command = test_box.host("unshare");
        command.args(options).args(["--mount", "bash", "-c", &script]).arg(binary()).arg(SECRET);
        assert_eq!(Running::start(&mut command).finish().never_shows(SECRET).ok(), "open\n");
    }
}

#[test]
fn a_private_file_that_the_host_puts_in_etc_during_the_run_stays_unread() {
    let change = r#"umask 027; echo "$1" >etc/new; mv etc/new etc/key; echo "$1" >etc/added
        mkdir etc/closed; umask 022; echo "$1" >etc/closed/inner"#;
    assert_only_the_public_file_is_read("", change, "key added closed/inner");
}

#[test]
fn a_denied_file_in_etc_stays_unread_by_root_when_the_host_replaces_it() {
    let change = r#"umask 022; echo "$1" >etc/new; mv etc/new etc/other"#;
    assert_only_the_public_file_is_read("filesystem.deny = ['/etc/other']\n", change, "other");
}
