//! The processes that a test has started, as the host sees them.

use std::fs;
use std::path::PathBuf;

use rustix::process::{Pid, Signal, kill_process};

pub fn file(pid: i32, name: &str) -> PathBuf {
    format!("/proc/{pid}/{name}").into()
}

/// A line of `/proc/<pid>/status`, without its key.
pub fn status(pid: i32, key: &str) -> Option<String> {
    let text = fs::read_to_string(file(pid, "status")).ok()?;
    text.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim().to_owned()))
}

pub fn is_alive(pid: i32) -> bool {
    status(pid, "State").is_some_and(|state| !state.starts_with('Z'))
}

/// Parents come before their children.
pub fn descendants(top: i32) -> Vec<i32> {
    let pids = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let parents: Vec<(i32, i32)> =
        pids.filter_map(|pid| Some((pid, status(pid, "PPid")?.parse().ok()?))).collect();
    let mut found = vec![top];
    let mut next = 0;
    while let Some(&parent) = found.get(next) {
        found.extend(parents.iter().filter(|(_, of)| *of == parent).map(|(pid, _)| pid));
        next += 1;
    }
    found.split_off(1)
}

/// The descendant whose command line starts with these words.
pub fn find(top: i32, words: &[&str]) -> Option<i32> {
    let start = words.join("\0") + "\0";
    let matches = |pid: &i32| {
        fs::read(file(*pid, "cmdline")).is_ok_and(|line| line.starts_with(start.as_bytes()))
    };
    descendants(top).into_iter().find(matches)
}

pub fn service(launcher: i32, name: &str) -> i32 {
    find(launcher, &[&format!("bulkhead-{name}")]).unwrap()
}

pub fn keeper(launcher: i32) -> i32 {
    descendants(launcher)[0]
}

pub fn signal(pid: i32, signal: Signal) {
    kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

pub fn signal_if_alive(pid: i32, signal: Signal) {
    let _ = kill_process(Pid::from_raw(pid).unwrap(), signal);
}
