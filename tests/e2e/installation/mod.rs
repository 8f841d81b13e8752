//! What surrounds a box: `doctor`, completions, the manual page, colour and the release archive.

#[cfg(target_os = "linux")]
mod apparmor;
mod archive;
mod colour;
mod completions;
#[cfg(target_os = "linux")]
mod doctor;
mod manual;
#[cfg(target_os = "linux")]
mod wsl;

use std::path::Path;

use crate::harness::{Output, Running, TestBox, binary};

const PROGRAMS: [&str; 17] = [
    "bulkhead",
    "bulkhead-alias",
    "bulkhead-ask",
    "bulkhead-changes",
    "bulkhead-console",
    "bulkhead-credential",
    "bulkhead-decider",
    "bulkhead-egress",
    "bulkhead-files",
    "bulkhead-fleet",
    "bulkhead-git",
    "bulkhead-interpreter",
    "bulkhead-mcp",
    "bulkhead-policy",
    "bulkhead-python",
    "bulkhead-score",
    "bulkhead-shell",
];

/// Runs a script in the test's home, with the built programs first on PATH.
fn bash(test_box: &TestBox, script: &str) -> Output {
    start(test_box, &["bash"], &binary(), script)
}

/// The same as root of a user and a mount namespace of its own, so the host is never changed. There,
/// nothing says that the tests run in a container or under systemd.
fn unshared(test_box: &TestBox, launcher: &Path, script: &str) -> Output {
    let plain = "mount -t tmpfs none /run
        if test -e /.dockerenv; then mount --bind /dev/null /.dockerenv; fi";
    let shell = ["unshare", "--map-root-user", "--mount", "bash"];
    start(test_box, &shell, launcher, &format!("{plain}\n{script}"))
}

fn start(test_box: &TestBox, shell: &[&str], launcher: &Path, script: &str) -> Output {
    let path = format!("{}:/usr/bin:/bin:/usr/sbin:/sbin", launcher.parent().unwrap().display());
    let mut command = test_box.host(shell[0]);
    command.args(&shell[1..]).args(["-eo", "pipefail", "-c", script]).env("PATH", path);
    Running::start(&mut command).finish()
}

/// Each verb that `--help` lists, as in `policy reload`, with the long flags that its own help lists.
fn verbs(test_box: &TestBox) -> Vec<(String, Vec<String>)> {
    let mut found = Vec::new();
    let mut pending = vec![String::new()];
    while let Some(verb) = pending.pop() {
        let help = bash(test_box, &format!("bulkhead {verb} -h")).ok().to_owned();
        let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
        let names = listed.map_while(|line| line.split_whitespace().next());
        let below: Vec<_> = names.filter(|name| *name != "help").collect();
        if below.is_empty() {
            let options = help.lines().map(str::trim).filter(|line| line.starts_with('-'));
            let flags = options
                .filter_map(|line| line.split(' ').take(2).find(|word| word.starts_with("--")));
            found.push((
                verb.clone(),
                flags.filter(|it| *it != "--help").map(String::from).collect(),
            ));
        }
        pending.extend(below.iter().map(|name| format!("{verb} {name}").trim().to_owned()));
    }
    let has = |verb: &str, flag: &str| {
        found.iter().any(|(name, flags): &(String, Vec<String>)| {
            name == verb && flags.contains(&flag.into())
        })
    };
    assert!(has("run", "--config") && has("policy generate-schema", "--output-dir"), "{found:?}");
    found
}
