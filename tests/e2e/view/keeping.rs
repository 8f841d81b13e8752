//! The kernel keeps lookups and listings for an hour. So where these tests wait for a change to show, only the box's own
//! checks can make it show in time.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;

use crate::harness::{Running, TestBox, binary, eventually, processes, seeds};

/// It outlasts the short time for which the kernel caches any other lookup.
const PAUSE: Duration = Duration::from_millis(1100);
/// A file that has changed more recently than this is not kept.
const SETTLING: Duration = Duration::from_millis(120);

const MAP_AND_WRITE: &str = "import mmap, sys
for path in sys.argv[1:]:
    with open(path, \"r+b\") as file:
        mmap.mmap(file.fileno(), 0)[0] ^= 1";

/// A program in a box, and the same program on the host.
struct Sides {
    test_box: TestBox,
    inside: Running,
    outside: Running,
    marks: u32,
}

impl Sides {
    fn start(test_box: TestBox, files: &[&str]) -> Self {
        test_box.write("project/calls.py", include_str!("keeping.py"));
        files.iter().for_each(|path| _ = test_box.write(&format!("project/{path}"), "first"));
        sleep(SETTLING);
        let script = "exec python3 calls.py";
        let inside = Running::start(&mut test_box.command("shell", &["-c", script]));
        let mut on_the_host = test_box.host("bash");
        on_the_host.current_dir(test_box.at("project")).args(["-c", script]);
        Self { outside: Running::start(&mut on_the_host), inside, test_box, marks: 0 }
    }

    fn both(&mut self, line: &str) {
        assert_eq!(self.inside.ask(line), self.outside.ask(line));
    }

    /// How many lookups of such paths have been logged by now.
    fn lookups(&mut self, resource: &str) -> usize {
        self.marks += 1;
        self.inside.ask(&format!("mkdir mark-{}", self.marks));
        let mut log = String::new();
        eventually("the mark is logged", || {
            log = self.test_box.bulkhead("log", &[]).ok().into();
            log.contains(&format!("mark-{}", self.marks))
        });
        log.lines().filter(|it| it.contains(resource) && it.contains("(read_metadata)")).count()
    }

    /// Returns once a look at the files after a pause has needed no lookup of those that match `resource`.
    fn keep(&mut self, paths: &str, resource: &str) {
        self.both(&format!("stat {paths}"));
        eventually("the lookups are kept", || {
            let before = self.lookups(resource);
            sleep(PAUSE);
            self.both(&format!("stat {paths}"));
            assert!(before > 0);
            self.lookups(resource) == before
        });
    }

    /// Waits until the box sees what the host does, but for the files that it may not look up.
    #[track_caller]
    fn agree(&mut self, paths: &str, is_hidden: impl Fn(&str) -> bool) {
        let line = format!("stat {paths}");
        let on_the_host = self.outside.ask(&line);
        let hide = |line: &str| match line.split_once('=') {
            Some((path, found)) if is_hidden(path) && !found.starts_with('E') => {
                format!("{path}=EACCES")
            }
            _ => line.into(),
        };
        let expected = Vec::from_iter(on_the_host.lines().map(hide));
        let mut last = String::new();
        eventually("the box sees what the host does", || {
            let seen = self.inside.ask(&line);
            if seen != last {
                println!(
                    "{:?}",
                    Vec::from_iter(seen.lines().zip(&expected).filter(|(a, b)| a != b))
                );
                last = seen;
            }
            last.lines().eq(&expected)
        });
    }

    fn reload(&self, rules: &[&str]) {
        let mut command = self.test_box.also(rules).host(binary());
        Running::start(command.args(["policy", "reload", "--config", "box.toml"])).finish().ok();
    }
}

fn forbid(action: &str, condition: &str) -> String {
    format!(
        r#"forbid (principal, action == Box::Action::"{action}", resource) when {{ {condition} }};"#
    )
}

fn forbid_reading(operation: &str, condition: &str) -> String {
    let is_it = format!(r#"context.input.operation == Box::FsReadOperation::"{operation}""#);
    forbid("fs:read", &format!("{is_it} && {condition}"))
}

const IS_HIDDEN: &str = r#"context.input.path like "*/hidden""#;

#[test]
fn a_write_that_raises_no_event_is_seen_however_the_file_is_reached() {
    let mut sides = Sides::start(
        TestBox::new(),
        &["top.f", "a/above.f", "a/b/here.f", "a/b/c/below.f", "open/in.f", "open/linked.f"],
    );
    sides.both("hold open");
    sides.both("enter a/b");
    // These two are never reached by way of their folder's name.
    let held = "open:in.f open:linked.f";
    let paths = format!("../../top.f ../above.f here.f c/below.f {held}");
    sides.keep(&paths, ".f ");
    let write_unseen = |sides: &mut Sides| {
        let files = "top.f a/above.f a/b/here.f a/b/c/below.f open/in.f";
        let by_a_link = "ln open/linked.f ../other; echo more >>../other; rm ../other";
        sides.test_box.outside(&format!("python3 -c '{MAP_AND_WRITE}' {files}; {by_a_link}")).ok();
        sides.agree(&paths, |_| false);
    };
    write_unseen(&mut sides);

    sides.keep(&paths, ".f ");
    sides.test_box.restart("files", Signal::KILL);
    sides.agree(&paths, |_| false);
    write_unseen(&mut sides);
}

#[test]
fn an_edit_whose_event_is_lost_is_seen() {
    const FLOOD: &str = "import os
for n in range(int(open(\"/proc/sys/fs/inotify/max_queued_events\").read()) + 9):
    os.utime(\"ab\"[n % 2])";
    let names = ["grows.f", "goes.f", "folder.f", "open.f"];
    let files =
        Vec::from_iter(["1", "2"].iter().flat_map(|it| names.map(|name| format!("{it}/{name}"))));
    let mut sides = Sides::start(TestBox::new(), &Vec::from_iter(files.iter().map(String::as_str)));
    sides.test_box.outside("touch a b").ok();
    sides.keep(&files.join(" "), ".f ");
    for (folder, signal) in [("1", Signal::CONT), ("2", Signal::KILL)] {
        sides.both(&format!("hold {folder}/open.f"));
        sides.both(&format!("list {folder}"));
        let service = sides.test_box.service("files")["pid"].as_i64().unwrap() as i32;
        let supervisor = processes::supervisor(sides.inside.pid());
        // The supervisor would replace a service that stays stopped.
        [supervisor, service].into_iter().for_each(|it| processes::signal(it, Signal::STOP));
        let edits = "echo more >>grows.f; rm goes.f folder.f; mkdir folder.f; touch folder.f/in; \
                     echo new >new; mv new open.f";
        let edited = sides.test_box.outside(&format!("python3 -c '{FLOOD}'; cd {folder}; {edits}"));
        processes::signal(service, signal);
        processes::signal(supervisor, Signal::CONT);
        edited.ok();
        // A look at the folder itself would make the kernel drop the file's name.
        sides.agree(&format!("{folder}/folder.f/in"), |_| false);
        sides.agree(&files.join(" "), |_| false);
        sides.both(&format!("list {folder}"));
    }
}

#[test]
fn a_reload_or_a_rename_ends_what_was_kept() {
    let mut sides = Sides::start(TestBox::new(), &["a/hidden", "a/one.f", "b/two.f", "c/three.f"]);
    let paths = "a/hidden a/one.f b/two.f b/hidden c/three.f vault/three.f";
    sides.keep(paths, ".f ");
    let in_the_vault = r#"context.input.path like "*/vault/*""#;
    let rules = [IS_HIDDEN, in_the_vault].map(|it| forbid_reading("read_metadata", it));
    sides.reload(&[&rules[0], &rules[1]]);
    let is_hidden = |path: &str| path.ends_with("hidden") || path.starts_with("vault");
    sides.agree(paths, is_hidden);

    sides.keep("a/one.f b/two.f c/three.f", ".f ");
    sides.both("pin a/one.f");
    for line in ["move b/two.f b/hidden", "move c vault", "move a/one.f a/moved"] {
        assert_eq!(sides.inside.ask(line), "None.\n[0]");
    }
    // An `O_PATH` descriptor cannot be sent back to look its path up again.
    sides.both("stat a/one.f:");
    sides.agree(paths, is_hidden);
}

#[test]
fn a_lookup_is_not_kept_if_another_caller_may_not_make_it_or_history_watches_it() {
    let not_for_the_agent = format!(r#"{IS_HIDDEN} && context.input.caller == "agent""#);
    let watching = r#"forbid (principal, action == Box::Action::"fs:write", resource)
        when temporal { formerly within 1h Box::Action::"fs:read"::allowed{ input.path: "~/project/a/watched" } };"#;
    let test_box = TestBox::new();
    test_box.also(&[&forbid_reading("read_metadata", &not_for_the_agent), watching]);
    let mut sides = Sides::start(test_box, &["a/hidden", "a/watched", "a/plain.f"]);
    sides.keep("a/hidden a/watched a/plain.f", ".f ");
    for name in ["a/hidden", "a/watched"] {
        assert!(sides.lookups(name) > 1, "{name}");
    }
}

#[test]
fn random_calls_edits_and_reloads_give_the_same_with_nothing_kept() {
    let folders = ["", "d/", "e/", "d/e/"];
    let names = ["a", "b", "c", "hidden", "d", "e"];
    let paths =
        Vec::from_iter(folders.iter().flat_map(|it| names.map(|name| format!("{it}{name}"))));
    let files =
        Vec::from_iter(paths.iter().map(String::as_str).filter(|it| !it.ends_with(['d', 'e'])));
    let all = paths.join(" ");
    let rules = [
        forbid_reading("read_metadata", IS_HIDDEN),
        forbid_reading("read_content", r#"context.input.path like "*/a""#),
        forbid_reading("enumerate", r#"context.input.path like "*/e""#),
        forbid("fs:write", r#"context.input.path like "*/d/b""#),
        forbid("fs:delete", r#"context.input.path like "*/c""#),
    ];
    let verbs = ["read", "list", "write", "append", "remove", "mkdir", "rmdir", "move", "link"];
    for seed in seeds() {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut pair = [false, true].map(|is_switched_off| {
            let mut test_box = TestBox::new();
            test_box
                .variables
                .extend(is_switched_off.then(|| ("BULKHEAD_SHORT_CACHES".into(), "1".into())));
            Sides::start(test_box, &files)
        });
        let mut hides = false;
        let project = pair[0].test_box.at("project");
        // Only a file may be hidden, since for a second its folder's lookup would stand in either box.
        let choose_call = |random: &mut fastrand::Rng, verbs: &[&str]| loop {
            let [path, other] = [(); 2].map(|()| random.choice(&paths).unwrap());
            let verb = *random.choice(verbs).unwrap();
            let makes_a_hidden_folder = verb == "mkdir" && path.ends_with("hidden")
                || verb == "move" && other.ends_with("hidden") && project.join(path).is_dir();
            if !makes_a_hidden_folder {
                return format!("{verb} {path} {other}");
            }
        };
        let agree = |pair: &mut [Sides; 2], hides: bool| {
            pair.iter_mut().for_each(|it| it.agree(&all, |path| hides && path.ends_with("hidden")))
        };
        agree(&mut pair, hides);
        for round in 0..4 {
            for _ in 0..6 {
                let call = choose_call(&mut random, &[&verbs[2..], &["chmod"]].concat());
                pair.iter_mut().for_each(|it| _ = it.outside.ask(&call));
            }
            let path = random.choice(&paths).unwrap();
            let script = format!("ln {path} ../other && echo more >>../other; rm -f ../other");
            pair.iter().for_each(|it| _ = it.test_box.outside(&script).ok());
            if random.u8(..3) > 0 {
                let chosen =
                    Vec::from_iter(rules.iter().map(String::as_str).filter(|_| random.bool()));
                hides = chosen.contains(&&*rules[0]);
                pair.iter().for_each(|it| it.reload(&chosen));
            }
            agree(&mut pair, hides);
            for _ in 0..25 {
                let call = choose_call(&mut random, &verbs);
                let [kept, plain] = pair.each_mut().map(|it| it.inside.ask(&call));
                assert_eq!(kept, plain, "seed {seed}, round {round}: {call}");
            }
            agree(&mut pair, hides);
            let [kept, plain] = pair.each_ref().map(|it| {
                let state = |path: &String| {
                    let path = it.test_box.at("project").join(path);
                    (fs::read(&path).ok(), path.metadata().ok().map(|it| (it.mode(), it.nlink())))
                };
                Vec::from_iter(paths.iter().map(state))
            });
            assert_eq!(kept, plain, "seed {seed}, round {round}");
        }
    }
}

#[test]
fn with_the_switch_every_lookup_after_a_pause_is_decided() {
    let mut test_box = TestBox::new();
    test_box.variables.push(("BULKHEAD_SHORT_CACHES".into(), "1".into()));
    let mut sides = Sides::start(test_box, &["a/one.f"]);
    sides.both("stat a/one.f");
    sleep(PAUSE);
    sides.both("stat a/one.f");
    assert_eq!(sides.lookups(".f "), 2);
}

#[test]
fn a_file_that_is_held_open_follows_an_edit_that_raises_no_event() {
    let test_box = TestBox::new();
    test_box.write("project/logs/a/app.log", "first");
    sleep(SETTLING);
    let follow = "import os, time
file = os.open('logs/a/app.log', os.O_RDONLY)
print(os.pread(file, 5, 0).decode(), os.fstat(file).st_size, flush=True)
while os.fstat(file).st_size == 5:
    time.sleep(0.02)
print(os.pread(file, 5, 5).decode())";
    test_box.write("project/follow.py", follow);
    let mut running = Running::start(&mut test_box.command("shell", &["-c", "python3 follow.py"]));
    running.expect("first 5\n");
    test_box.outside("ln logs/a/app.log ~/other && printf later >>~/other").ok();
    running.expect("later\n");
}
