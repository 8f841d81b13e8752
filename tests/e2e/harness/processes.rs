//! The processes that a test has started, as the host sees them.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};

pub fn file(pid: i32, name: &str) -> PathBuf {
    format!("/proc/{pid}/{name}").into()
}

/// A line of `/proc/<pid>/status`, without its key.
pub fn status(pid: i32, key: &str) -> Option<String> {
    let text = fs::read_to_string(file(pid, "status")).ok()?;
    text.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim().to_owned()))
}

/// Runs `ps`, on a host that has no `/proc`.
fn ps(options: &[&str]) -> String {
    String::from_utf8_lossy(&Command::new("/bin/ps").args(options).output().unwrap().stdout).into()
}

pub fn is_alive(pid: i32) -> bool {
    let state = if cfg!(target_os = "linux") {
        status(pid, "State").unwrap_or_default()
    } else {
        ps(&["-o", "stat=", "-p", &pid.to_string()])
    };
    !state.is_empty() && !state.starts_with('Z')
}

/// Lists every process with its parent.
fn parents() -> Vec<(i32, i32)> {
    if !cfg!(target_os = "linux") {
        let table = ps(&["-A", "-o", "pid=", "-o", "ppid="]);
        let numbers: Vec<i32> =
            table.split_whitespace().map(|word| word.parse().unwrap()).collect();
        return numbers.chunks(2).map(|pair| (pair[0], pair[1])).collect();
    }
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter_map(|pid| Some((pid, status(pid, "PPid")?.parse().ok()?))).collect()
}

fn starts_with(pid: i32, words: &[&str]) -> bool {
    if !cfg!(target_os = "linux") {
        let line = ps(&["-ww", "-o", "args=", "-p", &pid.to_string()]).replace('\n', " ");
        return line.starts_with(&(words.join(" ") + " "));
    }
    let start = words.join("\0") + "\0";
    fs::read(file(pid, "cmdline")).is_ok_and(|line| {
        // The portable engine starts a program by its path.
        line.strip_prefix(b"/usr/bin/").unwrap_or(&line).starts_with(start.as_bytes())
            || line.starts_with(start.as_bytes())
    })
}

/// Lists the processes below `top`, with parents before their children.
pub fn descendants(top: i32) -> Vec<i32> {
    let parents = parents();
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
    descendants(top).into_iter().find(|pid| starts_with(*pid, words))
}

pub fn service(launcher: i32, name: &str) -> i32 {
    // A service that the box does not wait for may start a moment later.
    let found = || find(launcher, &[&format!("bulkhead-{name}")]);
    super::eventually("the service runs", || found().is_some());
    found().unwrap()
}

pub fn supervisor(launcher: i32) -> i32 {
    descendants(launcher)[0]
}

pub fn signal(pid: i32, signal: Signal) {
    kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

pub fn signal_if_alive(pid: i32, signal: Signal) {
    let _ = kill_process(Pid::from_raw(pid).unwrap(), signal);
}
