//! Edits that are made outside the box raise `inotify` events inside it.

use std::collections::BTreeSet;

use rustix::process::Signal;

use crate::harness::{Running, TestBox};

/// Watches its arguments, and prints each event as the watched path, the name and the kind.
const WATCH: &str = r#"
import ctypes, os, struct, sys
KINDS = {2: "modify", 4: "attrib", 8: "close_write", 0x40: "moved_from", 0x80: "moved_to", 0x100: "create",
         0x200: "delete", 0x400: "delete_self", 0x800: "move_self"}
libc = ctypes.CDLL(None)
events = libc.inotify_init()
paths = {libc.inotify_add_watch(events, path.encode(), sum(KINDS)): path for path in sys.argv[1:]}
assert -1 not in paths
print("watching", flush=True)
while data := os.read(events, 1 << 16):
    while data:
        watch, mask, _, length = struct.unpack_from("iIII", data)
        name, data = data[16:16 + length].rstrip(b"\0").decode(), data[16 + length:]
        for bit, kind in KINDS.items():
            if mask & bit:
                print(f"{paths[watch]}:{name}{'/' if mask & 0x40000000 else ''} {kind}", flush=True)
"#;

struct Watch {
    running: Running,
    marks: u32,
}

impl Watch {
    /// It also watches the folder `marks`.
    fn start(test_box: &TestBox, paths: &str, is_in_the_box: bool) -> Self {
        test_box.write("project/marks/watch.py", WATCH);
        let script = format!("exec python3 marks/watch.py marks {paths}");
        let mut running = if is_in_the_box {
            Running::start(&mut test_box.command("shell", &["-c", &script]))
        } else {
            Running::start(
                test_box.host("bash").current_dir(test_box.at("project")).args(["-c", &script]),
            )
        };
        running.expect("watching\n");
        Self { running, marks: 0 }
    }

    /// The events since the last call. They keep their order, so one that is raised now comes after all of them.
    fn events(&mut self, test_box: &TestBox) -> Vec<String> {
        self.marks += 1;
        std::fs::create_dir(test_box.at(&format!("project/marks/{}", self.marks))).unwrap();
        let text = self.running.expect(&format!("marks:{}/ create\n", self.marks));
        text.lines().filter(|line| !line.starts_with("marks:")).map(String::from).collect()
    }
}

#[test]
fn each_kind_of_edit_raises_the_events_that_it_does_on_the_host() {
    // Edits that follow each other closely are merged, so each of these is one step.
    let edits = [
        "echo more >>src/a",
        "echo new >src/b",
        "chmod 600 src/b",
        "mv src/b src/c",
        "mv src/c lib/c",
        "rm lib/c",
        "touch ../d; mv ../d lib/d",
        "ln -s a src/link",
        "rm src/link",
        "mkdir src/new",
        "mv src/new src/newer",
        "rmdir src/newer",
        "mv src/deep src/deeper",
        "echo more >>src/deeper/f",
        "rm -r src/deeper",
        "mv README.md README.md~",
        "rm README.md~",
        "echo saved >../saved; mv ../saved scratch.txt",
    ];
    let [on_the_host, in_the_box] = [false, true].map(|is_in_the_box| {
        let test_box = TestBox::new();
        test_box.outside("mkdir -p src/deep lib; touch src/a src/deep/f").ok();
        let paths = ". src lib src/deep README.md scratch.txt";
        let mut watch = Watch::start(&test_box, paths, is_in_the_box);
        edits.map(|edit| {
            test_box.outside(edit).ok();
            BTreeSet::from_iter(watch.events(&test_box))
        })
    });
    for ((edit, expected), raised) in edits.iter().zip(on_the_host).zip(in_the_box) {
        assert!(!expected.is_empty(), "{edit}");
        assert_eq!(raised, expected, "{edit}");
    }
}

#[test]
fn a_move_out_of_the_project_is_a_delete() {
    let test_box = TestBox::new();
    let mut watch = Watch::start(&test_box, ".", true);
    test_box.outside("mv README.md ..").ok();
    assert_eq!(watch.events(&test_box), [".:README.md delete"]);
}

#[test]
fn a_replayed_event_changes_no_file_and_is_not_logged() {
    let test_box = TestBox::new();
    let mut watch = Watch::start(&test_box, ".", true);
    let edit =
        "echo more >>README.md; mkdir folder; mv scratch.txt folder; echo new >new; chmod 500 new";
    let state = "stat -c '%n %a %s %y %z' README.md new folder folder/*";
    let before = test_box.outside(&format!("{edit}; {state}")).stdout;
    let events = watch.events(&test_box);
    for event in [".:README.md modify", ".:folder/ create", ".:new create"] {
        assert!(events.iter().any(|it| it == event), "{event} in {events:?}");
    }
    assert_eq!(test_box.outside(state).ok(), before);
    let decisions = test_box.decisions();
    for text in ["README.md", "scratch.txt", "project/new", "project/folder"] {
        assert!(!decisions.iter().any(|it| it.contains(text)), "{decisions:#?}");
    }
    test_box.bulkhead("diff", &["--stat"]).never_shows("README.md");
}

#[test]
fn no_event_names_what_the_box_may_not_list_or_look_up() {
    const HIDDEN: &str = r#"forbid (principal, action == Box::Action::"fs:read", resource) when {
        context.input.path like "*/hidden*" ||
        context.input.path like "*/vault" && context.input.operation == Box::FsReadOperation::"enumerate"
    };"#;
    for (rule, is_told) in [("", true), (HIDDEN, false)] {
        let test_box = TestBox::new();
        test_box.write("project/vault/old", "").also(&[rule]);
        let mut watch = Watch::start(&test_box, ". vault", true);
        test_box.outside("touch hidden vault/new; rm vault/old; mv README.md hidden-too").ok();
        let events = watch.events(&test_box).join("\n");
        for name in [".:hidden ", ".:hidden-too ", "vault:new ", "vault:old "] {
            assert_eq!(events.contains(name), is_told, "{name} in {events}");
        }
        assert!(events.contains(".:README.md "), "{events}");
    }
}

#[test]
fn an_edit_in_the_box_raises_its_events_once() {
    let script = "echo new >a; mv a b; mkdir c; echo more >>README.md; rm scratch.txt; chmod 700 c";
    let [on_the_host, in_the_box] = [false, true].map(|is_in_the_box| {
        let test_box = TestBox::new();
        let mut watch = Watch::start(&test_box, ".", is_in_the_box);
        if is_in_the_box { test_box.shell(script) } else { test_box.outside(script) }.ok();
        watch.events(&test_box)
    });
    assert_eq!(in_the_box, on_the_host);
}

#[test]
fn events_go_on_after_either_service_is_killed() {
    let test_box = TestBox::new();
    let mut watch = Watch::start(&test_box, ".", true);
    watch.events(&test_box);
    for name in ["events", "files"] {
        test_box.restart(name, Signal::KILL);
        test_box.outside(&format!("mkdir {name}")).ok();
        assert_eq!(watch.events(&test_box), [format!(".:{name}/ create")]);
    }
}
