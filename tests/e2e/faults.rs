//! Processes that die, and peers that send nonsense.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use rustix::process::Signal;

use crate::harness::processes::{self, descendants, is_alive, signal};
use crate::harness::{Running, TestBox, WAIT_TIMEOUT, eventually};

/// A box with readers and writers at work in both sandboxes, and its processes.
fn busy(test_box: &TestBox) -> (Running, Vec<i32>) {
    let mut running = test_box.start();
    let work = "while :; do ls -lR >/dev/null; cat README.md >copy; done";
    running.ask(&format!("({work}) & bash -c 'trap \"\" TERM HUP; setsid sleep 600 & {work}' &"));
    eventually("the work has begun", || {
        test_box.has("project/copy") && processes::find(running.pid(), &["sleep"]).is_some()
    });
    let started = descendants(running.pid());
    (running, started)
}

pub fn assert_all_gone(started: &[i32]) {
    eventually("every process is gone", || !started.iter().copied().any(is_alive));
}

fn assert_nothing_is_left(test_box: &TestBox, started: &[i32]) {
    assert_all_gone(started);
    let mounts = std::fs::read_to_string("/proc/self/mountinfo").unwrap();
    assert!(!mounts.contains(test_box.home.to_str().unwrap().rsplit(' ').next().unwrap()));
    assert_eq!(
        test_box.outside("find .. -type s -o -type p; ls -A . ../state/run").ok(),
        ".:\n.env\nREADME.md\ncopy\nscratch.txt\n\n../state/run:\n"
    );
    assert_eq!(test_box.agent("cat README.md").ok(), "Tides\n", "and the box starts again");
}

#[test]
fn a_crash_loop_stops_the_box_and_says_why() {
    let test_box = TestBox::new();
    let (running, started) = busy(&test_box);
    let supervisor = processes::supervisor(running.pid());
    eventually("the box stops", || {
        let service = processes::find(running.pid(), &["bulkhead-files"]);
        service.inspect(|pid| processes::signal_if_alive(*pid, Signal::KILL));
        !is_alive(supervisor)
    });
    running.wait().exits(125).says("bulkhead: error: the files service has failed 20 times in a row, and last it was killed by signal 9");
    assert_nothing_is_left(&test_box, &started);
}

#[test]
fn nothing_is_left_after_the_launcher_or_its_supervisor_is_killed() {
    for victim in [|launcher| launcher, processes::supervisor] {
        let test_box = TestBox::new();
        let (running, started) = busy(&test_box);
        signal(victim(running.pid()), Signal::KILL);
        assert!(matches!(running.wait().status, None | Some(125)));
        assert_nothing_is_left(&test_box, &started);
    }
}

#[test]
fn a_malformed_or_oversized_message_ends_only_its_connection() {
    let test_box = TestBox::new();
    let mut running = test_box.start();
    let runtime_dir = processes::file(processes::supervisor(running.pid()), "cwd");
    let framed = |length: u32, body: &[u8]| [&length.to_le_bytes(), body].concat();
    let on_the_bus = |length: u64, body: &[u8]| {
        [b"\0SP\0\0\x30\0\0\x01".as_slice(), &length.to_be_bytes(), body].concat()
    };
    let for_a_channel = [framed(3, b"\xff\xff\xff"), framed(u32::MAX, b""), framed(0, b"")];
    let for_the_bus = [
        b"not a handshake".to_vec(),
        on_the_bus(7, b"\x80\0\0\x01\xff\xff\xff"),
        on_the_bus(1 << 40, b""),
    ];
    let sockets = [
        "shell.sock",
        "operator.sock",
        "bus/files/bus.sock",
        "bus/shell/bus.sock",
        "bus/egress/bus.sock",
        "bus/egress/presence.sock",
        "notices.sock",
        "python.sock",
        "mcp-stdio.sock",
        "mcp-http.sock",
    ];
    for socket in sockets {
        for message in if socket.ends_with("bus.sock") { &for_the_bus } else { &for_a_channel } {
            let mut stream = UnixStream::connect(runtime_dir.join(socket)).unwrap();
            stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
            stream.write_all(message).unwrap();
            let ended = stream.read_to_end(&mut Vec::new());
            let reset = |error: std::io::Error| error.kind() == std::io::ErrorKind::ConnectionReset;
            assert!(ended.map_or_else(reset, |_| true), "{socket} kept {message:?} open");
        }
    }
    for request in
        [r"printf 'no\0nsense\r\n\r\n'", r"printf 'GET / HTTP/1.1\r\nx: %099999d\r\n\r\n' 0"]
    {
        let answer = running.ask(&format!(
            "(trap '' PIPE; exec 3<>/dev/tcp/127.0.0.1/${{HTTP_PROXY##*:}}; {request} >&3 2>&-; head -c 10 <&3)"
        ));
        assert!(answer.starts_with("HTTP/1.1 4"), "{answer}");
    }
    assert_eq!(running.ask("bash -c 'cat README.md'"), "Tides\n[0]");
    assert!(running.ask("curl -s http://denied.test/").contains("[default-deny]"));
    running.finish().ok();
}
