//! The view comes back when the files service is killed, with all that the box had open in it.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::processes::{self, signal};
use crate::harness::{Running, SECRET, TestBox, eventually, kernel};

/// Returns the files service's process and its count of restarts, if it is serving.
fn serving(test_box: &TestBox) -> Option<(i32, u64)> {
    let status: Value =
        serde_json::from_str(test_box.bulkhead("status", &["--json"]).ok()).unwrap();
    let files = status["services"].as_array()?.iter().find(|service| service["name"] == "files")?;
    let found = (files["pid"].as_i64()? as i32, files["restarts"].as_u64()?);
    (files["state"] == "serving").then_some(found)
}

/// Kills the service, and does `meanwhile` before the next one can start.
fn restart_with(test_box: &TestBox, running: &Running, meanwhile: impl FnOnce()) {
    let (pid, restarts) = serving(test_box).unwrap();
    let supervisor = processes::supervisor(running.pid());
    signal(supervisor, Signal::STOP);
    signal(pid, Signal::KILL);
    eventually("it is gone", || {
        !processes::is_alive(pid)
            && processes::status(pid, "Threads").is_none_or(|count| count == "1")
    });
    meanwhile();
    signal(supervisor, Signal::CONT);
    eventually("it is back", || serving(test_box).is_some_and(|(_, now)| now > restarts));
}

fn restart(test_box: &TestBox, running: &Running) {
    restart_with(test_box, running, || ());
}

/// Starts a box whose agent is a Python script, run by the real interpreter.
fn start_python(test_box: &TestBox, script: &str) -> Running {
    test_box.write("project/script.py", script);
    test_box.config(
        "[agent]\ncommand = [\"python3\", \"-u\", \"script.py\"]\nworkspace = \"project\"\n",
    );
    Running::start(&mut test_box.command("run", &[]))
}

#[test]
fn the_current_folder_and_open_files_follow_a_renamed_folder() {
    let test_box = TestBox::new();
    test_box.write("project/a/b/c/lines", "one\ntwo\nthree\n");
    let mut running = test_box.start();
    running.ask(
        "top=$PWD; cd a/b/c; exec 3<lines 4>>log 5>frozen; read -r <&3; echo 1 >&4; echo 1 >&5",
    );
    assert_eq!(running.ask(r#"chmod 0444 frozen && mv "$top/a" "$top/z""#), "[0]");
    let inodes = running.ask("stat -c %i . lines log");
    for (round, line) in [(2, "two"), (3, "three")] {
        restart(&test_box, &running);
        let script = format!("read -r got <&3; echo $got; echo {round} >&4 && echo {round} >&5");
        assert_eq!(running.ask(&script), format!("{line}\n[0]"));
        assert_eq!(running.ask("ls; cat lines"), "frozen\nlines\nlog\none\ntwo\nthree\n[0]");
        assert_eq!(running.ask("stat -c %i . lines log"), inodes);
    }
    assert_eq!(test_box.outside("cat z/b/c/log z/b/c/frozen").ok(), "1\n2\n3\n1\n2\n3\n");
    test_box.assert_logged(&["permit agent fs:read ~/project/z/b/c/lines project_read"]);
}

#[test]
fn a_forbidden_file_stays_unread() {
    let test_box = TestBox::new();
    test_box.outside("ln .env alias").ok();
    let mut running = test_box.start();
    running.ask("stat .env alias; exec 3<README.md");
    restart_with(&test_box, &running, || {
        test_box.outside("rm README.md && ln .env README.md").ok();
    });
    assert!(running.ask("cat <&3").contains("Stale file handle"));
    for name in [".env", "alias", "README.md", "/proc/self/fd/3"] {
        let answer = running.ask(&format!("cat {name}"));
        assert!(answer.ends_with("[1]") && !answer.contains(SECRET), "{answer}");
    }
    assert_eq!(running.ask("cat scratch.txt"), "scratch\n[0]");
}

#[test]
fn a_handle_never_passes_to_a_file_that_took_its_place() {
    let test_box = TestBox::new();
    let mut running = test_box.start();
    running.ask("exec 3>>scratch.txt");
    // On many filesystems the new file gets the old one's inode number.
    restart_with(&test_box, &running, || {
        test_box.outside("rm scratch.txt; echo new >scratch.txt").ok();
    });
    assert!(running.ask("exec 4>>other; echo stray >&3").contains("Stale file handle"));
    assert_eq!(running.ask("cat scratch.txt other"), "new\n[0]");
}

#[test]
fn a_lock_is_held_throughout_and_ends_with_its_file() {
    let test_box = TestBox::new();
    let mut running = test_box.start();
    assert_eq!(running.ask("exec 3>lock; flock 3"), "[0]");
    for _ in 0..2 {
        restart_with(&test_box, &running, || {
            test_box.outside("flock -n lock true").exits(1);
        });
        test_box.outside("flock -n lock true").exits(1);
        assert_eq!(running.ask("echo held >&3 && flock -n lock true"), "[1]");
    }
    running.ask("exec 3>&-");
    assert_eq!(test_box.outside("flock lock cat lock").ok(), "held\nheld\n");
}

#[test]
fn a_lock_that_could_not_be_kept_fails_its_handle() {
    let test_box = TestBox::new();
    let mut running = start_python(
        &test_box,
        "import errno, fcntl
files = [open(f'lock-{number}', 'wb', 0) for number in range(260)]
for file in files: fcntl.flock(file, fcntl.LOCK_EX)
input('ready\\n')
files[0].write(b'first')
try: files[-1].write(b'last')
except OSError as error: print(errno.errorcode[error.errno])",
    );
    running.expect("ready");
    restart(&test_box, &running);
    running.send("\n");
    assert_eq!(running.finish().ok(), "ready\nESTALE\n");
    assert_eq!(test_box.outside("cat lock-0 lock-259").ok(), "first");
}

#[test]
fn a_program_from_the_view_goes_on_running() {
    let test_box = TestBox::new();
    test_box.outside("cp /usr/bin/bash worker").ok();
    let script = r#"./worker -c 'echo ready; read -r; printf "%(%Y)T\n" 99999999; help cd'"#;
    let mut running = Running::start(&mut test_box.command("run", &["--", script]));
    running.expect("ready");
    restart(&test_box, &running);
    // Its pages must now come through the handle that it was started with.
    test_box.outside("touch worker").ok();
    test_box.shell("cat worker >/dev/null").ok();
    running.send("\n");
    assert!(running.finish().ok().contains("1973\ncd: cd"));
}

#[test]
fn deleted_files_mappings_and_listings_carry_on() {
    let test_box = TestBox::new();
    test_box.outside("mkdir many && cd many && touch $(seq -f entry-%g 3000)").ok();
    let mut running = start_python(
        &test_box,
        "import mmap, os, tempfile
deleted = tempfile.TemporaryFile(dir='.', buffering=0)
deleted.write(b'one ')
replaced = open('README.md', 'rb', 0)
os.rename('scratch.txt', 'README.md')
with open('mapped', 'w+b') as file:
    file.truncate(8192)
    mapping = mmap.mmap(file.fileno(), 0)
mapping[:3] = b'low'
listing = os.scandir('many')
for _ in range(50): os.unlink(next(listing))
input('ready\\n')
deleted.write(b'two')
print(os.pread(deleted.fileno(), 99, 0), os.fstat(deleted.fileno()).st_size, replaced.read())
mapping[-4:] = b'high'
mapping.flush()
print(len(list(listing)))",
    );
    running.expect("ready");
    restart(&test_box, &running);
    restart(&test_box, &running);
    running.send("\n");
    assert_eq!(running.finish().ok(), "ready\nb'one two' 7 b'Tides\\n'\n2950\n");
    assert_eq!(test_box.read("project/mapped").replace('\0', ""), "lowhigh");
}

#[test]
fn edits_from_outside_are_seen_whole_afterwards() {
    let test_box = TestBox::new();
    let mut running = test_box.start();
    running.ask("cat README.md scratch.txt");
    restart_with(&test_box, &running, || {
        test_box
            .write("project/README.md", "a much longer text\n")
            .write("project/scratch.txt", "SCRATCH\n");
    });
    assert_eq!(running.ask("cat README.md scratch.txt"), "a much longer text\nSCRATCH\n[0]");
    let (pid, _) = serving(&test_box).unwrap();
    eventually("the project is watched again", || {
        let mut descriptors = fs::read_dir(processes::file(pid, "fdinfo")).unwrap().flatten();
        descriptors.any(|info| {
            fs::read_to_string(info.path()).is_ok_and(|text| text.contains("inotify wd"))
        })
    });
}

#[test]
fn no_acknowledged_write_is_lost_over_many_kills() {
    const WRITER: &str = "import fcntl, itertools, os, select, sys
os.makedirs('a/deep')
top = os.open('.', os.O_PATH)
os.chdir('a/deep')
log = os.open('log', os.O_WRONLY | os.O_CREAT | os.O_APPEND)
def append(number): os.write(log, b'%d\\n' % number)
def create(number):
    with open(f'{number}.new', 'wb', 0) as file: file.write(b'%d' % number)
    os.rename(f'{number}.new', f'{number}')
def lock(number):
    with open('lock', 'ab') as file: fcntl.flock(file, fcntl.LOCK_EX)
def remove(number):
    with open('brief', 'wb'): os.unlink('brief')
def move(number):
    names = ('a', 'b') if 'a' in os.listdir(f'/proc/self/fd/{top}') else ('b', 'a')
    os.rename(*names, src_dir_fd=top, dst_dir_fd=top)
for number in itertools.count():
    for step in [append] * 20 + [lock] * LOCKS + [create, remove, move]:
        try: step(number)
        except OSError as error: print('failed', step.__name__, error)
        else: print(step.__name__, number)
    print('round')
    if select.select([sys.stdin], [], [], 0)[0]: break
for step in [append, lock, create, remove, move]: step(-1)";

    let test_box = TestBox::new();
    // An older kernel cannot repeat the close of a locked file, and the lock then stays.
    let locks =
        if kernel::has_linux(6, 9, "locks that are taken during the kills") { 5 } else { 0 };
    let mut running = start_python(&test_box, &format!("LOCKS = {locks}\n{WRITER}"));
    let mut random = fastrand::Rng::with_seed(6);
    running.expect("round");
    for _ in 0..12 {
        std::thread::sleep(std::time::Duration::from_micros(random.u64(..20_000)));
        restart(&test_box, &running);
    }
    let output = running.finish();
    let folder = if test_box.has("project/a") { "project/a/deep" } else { "project/b/deep" };
    let log = test_box.read(&format!("{folder}/log"));
    let mut logged = log.lines();
    for line in output.ok().lines() {
        match line.split_once(' ') {
            Some(("append", number)) => assert!(logged.any(|found| found == number), "{line}"),
            Some(("create", number)) => {
                assert_eq!(test_box.read(&format!("{folder}/{number}")), number)
            }
            _ => {}
        }
    }
    let attempts = output.stdout.lines().filter(|line| line.contains("append")).count();
    assert!(log.lines().count() <= attempts + 1, "an append was made twice");
}
