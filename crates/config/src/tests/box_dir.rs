//! The box's folder, its record and its lock.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use super::*;
use crate::{BoxDir, BoxDirError, Change, running_pid};

fn config(fixture: &Fixture) -> Config {
    fixture.load("box_dir = '@/state'").unwrap()
}

#[track_caller]
fn assert_will_not_open(config: &Config, expected: &str) {
    let message = BoxDir::open(config).unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

#[test]
fn a_new_folder_is_private_and_complete() {
    let fixture = Fixture::new();
    let config = fixture.load("").unwrap();
    let opened = BoxDir::open(&config).unwrap();
    assert_eq!(
        (opened.change(), opened.has_history(), opened.id().len()),
        (Change::Created, false, 20)
    );
    assert_eq!(config.box_dir.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    for name in ["bin", "run", "trust", "private/history", "private/telemetry"] {
        assert_eq!(fs::read_dir(config.box_dir.join(name)).unwrap().count(), 0, "{name}");
    }
    assert_eq!(
        fs::read_to_string(config.box_dir.join("private/box.toml")).unwrap(),
        config.source.text
    );
}

#[test]
fn the_id_and_the_history_outlast_every_edit() {
    let fixture = Fixture::new();
    let mut first = BoxDir::open(&config(&fixture)).unwrap();
    first.mark_history().unwrap();
    let id = first.id().to_owned();
    drop(first);
    let with_policy = "box_dir = '@/state'\npolicy = 'policy.dw'";
    for (rest, policy, change) in [
        ("box_dir = '@/state'", "", Change::Unchanged),
        (with_policy, "", Change::Updated),
        (with_policy, "", Change::Unchanged),
        (with_policy, "// edited", Change::Updated),
        ("box_dir = '@/state'", "", Change::Updated),
        ("box_dir = '@/state'", "", Change::Unchanged),
    ] {
        fixture.file("conf/policy.dw", policy);
        let opened = BoxDir::open(&fixture.load(rest).unwrap()).unwrap();
        assert_eq!((opened.id(), opened.has_history(), opened.change()), (&*id, true, change));
    }
}

#[test]
fn one_run_at_a_time() {
    let fixture = Fixture::new();
    let config = config(&fixture);
    assert_eq!(running_pid(&config.box_dir).unwrap(), None);
    let first = BoxDir::open(&config).unwrap();
    first.publish_pid(42).unwrap();
    let edited = fixture.load("box_dir = '@/state' # edited").unwrap();
    assert!(matches!(BoxDir::open(&edited), Err(BoxDirError::Busy { .. })));
    assert_eq!(running_pid(&config.box_dir).unwrap(), Some(42));
    drop(first);
    assert_eq!(running_pid(&config.box_dir).unwrap(), None);
    assert_eq!(BoxDir::open(&config).unwrap().change(), Change::Unchanged);
}

#[test]
fn a_starting_box_is_awaited_and_the_last_pid_is_forgotten() {
    let fixture = Fixture::new();
    let config = config(&fixture);
    BoxDir::open(&config).unwrap().publish_pid(1).unwrap();
    let starting = BoxDir::open(&config).unwrap();
    thread::scope(|scope| {
        let asker = scope.spawn(|| running_pid(&config.box_dir).unwrap());
        thread::sleep(std::time::Duration::from_millis(20));
        starting.publish_pid(2).unwrap();
        assert_eq!(asker.join().unwrap(), Some(2));
    });
}

#[test]
fn asking_never_turns_a_run_away() {
    let fixture = Fixture::new();
    let config = config(&fixture);
    let done = AtomicBool::new(false);
    let refusals = thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                running_pid(&config.box_dir).unwrap();
            }
        });
        let runs = (0..500).map(|pid| BoxDir::open(&config).map(|opened| opened.publish_pid(pid)));
        let refusals = runs.filter(Result::is_err).count();
        done.store(true, Ordering::Relaxed);
        refusals
    });
    assert_eq!(refusals, 0);
}

#[test]
fn a_creation_that_stopped_anywhere_is_finished() {
    let record = "version = 1\nid = 'box-0123456789abcdef'\nhas_history = false\n";
    let states: [&[(&str, &str)]; 6] = [
        &[],
        &[("pid.new", "")],
        &[("pid", ""), ("record.new", "vers")],
        &[("pid", ""), ("record.toml", record)],
        &[("record.toml", record), ("policy.dw", "// to")],
        &[("record.toml", record), ("box.toml", "")],
    ];
    for files in states {
        let fixture = Fixture::new();
        fixture.folder("state/private");
        fixture.chmod("state", 0o700);
        for (name, text) in files {
            fixture.file(&format!("state/private/{name}"), text);
        }
        assert_ne!(BoxDir::open(&config(&fixture)).unwrap().change(), Change::Unchanged);
        assert_eq!(BoxDir::open(&config(&fixture)).unwrap().change(), Change::Unchanged);
    }
}

#[test]
fn a_folder_that_is_not_a_boxs_is_left_alone() {
    let no_record = "not empty and contains no valid private record";
    for (name, text, expected) in [
        ("notes.txt", "mine", no_record),
        ("private", "mine", no_record),
        ("private/box.toml", "mine", no_record),
        ("private/record.toml", "version = 1\nid = '../x'\nhas_history = true", no_record),
        ("private/record.toml", "version = 2", "its record has version 2"),
    ] {
        let fixture = Fixture::new();
        let file = fixture.file(&format!("state/{name}"), text);
        fixture.chmod("state", 0o700);
        assert_will_not_open(&config(&fixture), expected);
        assert_eq!(fs::read_to_string(&file).unwrap(), text);
        assert_eq!(fs::read_dir(file.parent().unwrap()).unwrap().count(), 1);
    }
}

#[test]
fn a_link_or_a_shared_folder_is_refused() {
    let fixture = Fixture::new();
    let config = config(&fixture);
    fixture.link("state", "home");
    assert_will_not_open(&config, "it is a symbolic link");
    fs::remove_file(&config.box_dir).unwrap();
    fixture.folder("state");
    fixture.chmod("state", 0o750);
    assert_will_not_open(&config, "its mode is 0750");
    fixture.chmod("state", 0o700);
    BoxDir::open(&config).unwrap();
    fs::remove_dir(fixture.path("state/trust")).unwrap();
    fixture.link("state/trust", "@/home");
    assert_will_not_open(&config, "its `trust` is not a directory");
}
