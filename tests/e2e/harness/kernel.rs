//! What this host's kernel has, and the report of each test, or part of one, that needs more.
//!
//! `E2E_LANDLOCK_ABI` holds every box to an older Landlock ABI, and the tests then act as on a kernel
//! that has no newer one.

use std::io::Write;
use std::process::Command;
use std::sync::LazyLock;

/// The first ABI that can refuse a connection to a Unix socket. A box without namespaces needs it.
pub const SOCKETS_ABI: u32 = 9;

pub fn landlock_cap() -> Option<u32> {
    std::env::var("E2E_LANDLOCK_ABI").ok().map(|abi| abi.parse().unwrap())
}

/// The ABI that a box gets. A Mac counts as the newest, since Seatbelt lacks nothing that a test
/// needs.
pub fn landlock_abi() -> u32 {
    static OFFERED: LazyLock<u32> = LazyLock::new(offered_abi);
    landlock_cap().map_or(*OFFERED, |cap| cap.min(*OFFERED))
}

/// Asks the kernel and not Bulkhead, so that a fault in Bulkhead's detection cannot excuse a test.
#[cfg(target_os = "linux")]
fn offered_abi() -> u32 {
    let call = libc::SYS_landlock_create_ruleset;
    let code =
        format!("import ctypes; print(max(0, ctypes.CDLL(None).syscall({call}, None, 0, 1)))");
    let output = Command::new("/usr/bin/python3").args(["-I", "-c", &code]).output().unwrap();
    String::from_utf8(output.stdout).unwrap().trim().parse().unwrap()
}

#[cfg(not(target_os = "linux"))]
fn offered_abi() -> u32 {
    u32::MAX
}

/// Whether the host has this ABI. If it has not, `part` of the current test is reported as not run.
pub fn has_landlock(abi: u32, part: &str) -> bool {
    let found = landlock_abi();
    if found < abi {
        report_not_run(part, &format!("Landlock ABI {abi}, and has {found}"));
    }
    found >= abi
}

/// Whether the host has this release of Linux. If it has not, `part` of the current test is reported as not run.
pub fn has_linux(major: u32, minor: u32, part: &str) -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|it| it.parse().unwrap());
    let is_new_enough = (numbers.next(), numbers.next()) >= (Some(major), Some(minor));
    if !is_new_enough {
        report_not_run(part, &format!("Linux {major}.{minor}, and has {}", release.trim()));
    }
    is_new_enough
}

/// Whether the tests run as root. If they do not, `part` of the current test is reported as not run.
pub fn is_root(part: &str) -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        report_not_run(part, "root, as in `make test-root`");
    }
    is_root
}

/// `tests/stages` gathers these lines. They do not go through `eprintln!`, whose output is hidden
/// for a test that passes.
pub fn report_not_run(part: &str, need: &str) {
    let line = format!("NOT RUN: {} ({part}): the host needs {need}\n", super::test_name());
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Removes the warning that an older Landlock causes for any granted folder. One test checks it.
pub fn without_socket_warning(stderr: String) -> String {
    let is_warning = |line: &str| {
        line.starts_with("bulkhead: warning: Landlock ABI ") && landlock_abi() < SOCKETS_ABI
    };
    stderr.split_inclusive('\n').filter(|line| !is_warning(line)).collect()
}
