//! `fcntl` locks hold between the box and the host, and each gives the file as the last holder left it.

use rustix::process::Signal;

use crate::harness::{Running, TestBox, eventually};

/// A Python program that runs each line that it is sent, and prints its value or the name of its
/// error.
const PEER: &str = r#"import errno, mmap, os, signal, sqlite3, struct, sys, threading
from fcntl import *
def describe(kind, start, length): return struct.pack("hhqqi4x", kind, 0, start, length, 0)
def lock(file, kind, start=0, length=0, how=F_SETLK): fcntl(file, how, describe(kind, start, length))
def holder(file, start=0, length=0):
    kind, _, start, length, pid = struct.unpack("hhqqi4x", fcntl(file, F_GETLK, describe(F_WRLCK, start, length)))
    return "nobody" if kind == F_UNLCK else (["read", "write"][kind == F_WRLCK], start, length)
def new(name="data", flags=os.O_RDWR | os.O_CREAT): return os.open(name, flags)
def connect(): return sqlite3.connect("db", timeout=0, isolation_level=None)
for line in sys.stdin:
    try:
        try: code = compile(line, "", "eval")
        except SyntaxError: code = compile(line, "", "exec")
        value = eval(code)
    except OSError as error: value = errno.errorcode[error.errno]
    except Exception as error: value = error
    print("" if value is None else value, "[0]", flush=True)
"#;

pub struct Peer(Running);

impl Peer {
    pub fn on_the_host(test_box: &TestBox) -> Self {
        test_box.write("project/host_peer.py", PEER);
        let mut command = test_box.host("python3");
        Self(Running::start(command.arg("host_peer.py").current_dir(test_box.at("project"))))
    }

    /// Starts a peer in the box. The first one starts the box, and the others join it.
    pub fn in_the_box(test_box: &TestBox) -> Self {
        test_box.write("project/peer.py", PEER);
        let mut peer =
            Self(Running::start(&mut test_box.command("shell", &["-c", "python3 peer.py"])));
        peer.does("pass");
        peer
    }

    #[track_caller]
    pub fn ask(&mut self, line: &str) -> String {
        self.0.ask(line).trim_end_matches("[0]").trim().into()
    }

    #[track_caller]
    pub fn does(&mut self, line: &str) {
        assert_eq!(self.ask(line), "", "{line}");
    }
}

#[test]
fn a_lock_binds_the_other_side_whichever_takes_it() {
    let test_box = TestBox::new();
    let mut peers =
        [Peer::in_the_box(&test_box), Peer::on_the_host(&test_box), Peer::in_the_box(&test_box)];
    for (first, second) in [(0, 1), (1, 0), (0, 2)] {
        let [first, second] = peers.get_disjoint_mut([first, second]).unwrap();
        for how in ["F_SETLK", "F_OFD_SETLK"] {
            first.does(&format!("f = new(); lock(f, F_WRLCK, 10, 10, {how})"));
            second.does("f = new(); lock(f, F_WRLCK, 0, 10); lock(f, F_UNLCK)");
            assert_eq!(second.ask("lock(f, F_RDLCK, 19, 5)"), "EAGAIN");
            assert_eq!(second.ask("holder(f)"), "('write', 10, 10)");

            first.does(&format!("lock(f, F_RDLCK, 10, 10, {how}); lock(f, F_UNLCK, 10, 4, {how})"));
            assert_eq!(second.ask("holder(f)"), "('read', 14, 6)");
            second.does("lock(f, F_RDLCK); lock(f, F_UNLCK)");

            // Any close ends a process's locks, but only the last ends those of an open file.
            first.does("os.close(os.dup(f))");
            assert_eq!(second.ask("holder(f)") == "nobody", how == "F_SETLK");
            first.does("os.close(f)");
            second.does("lock(f, F_WRLCK, how=F_SETLKW); os.close(f)");
        }
    }
}

#[test]
fn a_reader_keeps_its_lock_when_another_process_of_the_box_lets_go() {
    let test_box = TestBox::new();
    let mut reader = Peer::in_the_box(&test_box);
    let mut writer = Peer::in_the_box(&test_box);
    let mut host = Peer::on_the_host(&test_box);
    host.does("f = new()");
    reader.does("f = new(flags=os.O_RDONLY); lock(f, F_RDLCK, 0, 5)");
    writer.does("f = new(); lock(f, F_RDLCK, 0, 9); lock(f, F_WRLCK, 9, 1)");
    assert_eq!(host.ask("holder(f, 9)"), "('write', 9, 1)");
    writer.does("os.close(f)");
    assert_eq!(host.ask("holder(f)"), "('read', 0, 5)");
    reader.0.send("os.kill(os.getpid(), signal.SIGKILL)\n");
    host.does("lock(f, F_WRLCK, how=F_SETLKW)");
}

#[test]
fn a_waiter_gets_the_lock_or_its_signal_or_word_of_a_deadlock() {
    let test_box = TestBox::new();
    let mut one = Peer::in_the_box(&test_box);
    let mut other = Peer::in_the_box(&test_box);
    let mut host = Peer::on_the_host(&test_box);
    host.does("f = new(); lock(f, F_WRLCK)");
    one.does("f = new(); signal.signal(signal.SIGALRM, lambda *_: 1 / 0)");
    let interrupted = one.ask("signal.setitimer(0, 0.2); lock(f, F_WRLCK, how=F_SETLKW)");
    assert_eq!(interrupted, "division by zero");
    one.0.send("lock(f, F_WRLCK, 0, 1, F_SETLKW)\n");
    host.does("lock(f, F_UNLCK)");
    assert_eq!(one.0.expect("]\n").trim(), "[0]");

    other.does("f = new(); lock(f, F_WRLCK, 1, 1)");
    for (peer, wanted) in [(&mut one, 1), (&mut other, 0)] {
        peer.0.send(format!("lock(f, F_WRLCK, {wanted}, 1, F_SETLKW)\nlock(f, F_UNLCK)\n"));
    }
    let mut answers = [&mut one, &mut other].map(|peer| peer.0.expect("]\n").contains("EDEAD"));
    answers.sort();
    assert_eq!(answers, [false, true]);
}

#[test]
fn each_lock_gives_what_the_last_holder_wrote_also_through_a_mapping() {
    let test_box = TestBox::new();
    test_box.write("project/data", "0000");
    let mut peers = [Peer::in_the_box(&test_box), Peer::on_the_host(&test_box)];
    peers.iter_mut().for_each(|peer| peer.does("f = new(); memory = mmap.mmap(f, 4)"));
    let mut size = 4;
    for call in ["lockf", "flock"] {
        for turn in (0..2).cycle().take(8) {
            let peer = &mut peers[turn];
            peer.does(&format!("{call}(f, LOCK_EX)"));
            assert_eq!(
                peer.ask("int(memory[:]) + 4, os.fstat(f).st_size"),
                format!("({size}, {size})")
            );
            peer.does(&format!("os.pwrite(f, b'.', {size}); memory[:] = b'{:04}'", size - 3));
            peer.does(&format!("{call}(f, LOCK_UN)"));
            size += 1;
        }
    }
}

#[test]
fn no_byte_is_lost_when_both_sides_append_under_a_lock() {
    const ROUNDS: usize = 300;
    let test_box = TestBox::new();
    let mut peers = [Peer::in_the_box(&test_box), Peer::on_the_host(&test_box)];
    for call in ["lockf", "flock"] {
        for peer in &mut peers {
            peer.does(&format!("import time; f = new('{call}')"));
        }
        for peer in &mut peers {
            peer.0.send(format!(
                "for _ in range({ROUNDS}): {call}(f, LOCK_EX); os.lseek(f, 0, os.SEEK_END); \
                 os.write(f, b'x'); {call}(f, LOCK_UN); time.sleep(0.001)\n"
            ));
        }
        for peer in &mut peers {
            assert_eq!(peer.0.expect("]\n").trim(), "[0]");
        }
        assert_eq!(peers[1].ask("os.fstat(f).st_size"), (2 * ROUNDS).to_string(), "{call}");
    }
}

#[test]
fn locks_last_through_a_restart_of_the_files_service() {
    let test_box = TestBox::new();
    let mut holder = Peer::in_the_box(&test_box);
    let mut other = Peer::in_the_box(&test_box);
    let mut host = Peer::on_the_host(&test_box);
    holder.does("f = new(); lock(f, F_WRLCK, 0, 4); lock(f, F_RDLCK, 8, 2, F_OFD_SETLK)");
    other.does("f = new()");
    host.does("f = new()");
    for _ in 0..2 {
        test_box.restart("files", Signal::KILL);
        for peer in [&mut other, &mut host] {
            assert_eq!(
                peer.ask("holder(f, 0, 8), holder(f, 8)"),
                "(('write', 0, 4), ('read', 8, 2))"
            );
        }
    }
    holder.does("os.close(f)");
    eventually("the close lets go", || host.ask("holder(f)") == "nobody");
}

#[test]
fn a_lock_that_could_not_be_kept_in_a_restart_fails_its_file() {
    let test_box = TestBox::native();
    let mut peer = Peer::in_the_box(&test_box);
    peer.does("files = [new(f'lock-{number}') for number in range(260)]");
    peer.does("for file in files: lock(file, F_WRLCK)");
    test_box.restart("files", Signal::KILL);
    assert_eq!(peer.ask("os.write(files[0], b'first')"), "5");
    assert_eq!(peer.ask("os.write(files[-1], b'last')"), "ESTALE");
    assert_eq!(test_box.outside("cat lock-0 lock-259").ok(), "first");
}
