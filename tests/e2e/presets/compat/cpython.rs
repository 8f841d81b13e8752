//! CPython's own tests of the system's interface, run in the project.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use super::super::test_box;
use crate::harness::Running;

const MANUAL: &str = include_str!("../../../../docs/files.md");
/// Prints an empty line after each test, so that no wait is long. Then it prints each test's name and outcome.
const RUN: &str = r#"
import os, sys, unittest
results = open(os.dup(1), "w", buffering=1)
os.dup2(2, 1)
os.environ["TMPDIR"] = os.getcwd()
def cases(suite):
    for test in suite:
        yield from cases(test) if isinstance(test, unittest.TestSuite) else [test]
class Result(unittest.TextTestResult):
    def stopTest(self, test):
        super().stopTest(test)
        print(file=results)
suite = unittest.defaultTestLoader.loadTestsFromName("test." + sys.argv[1])
outcomes = {test.id(): "passes" for test in cases(suite)}
result = unittest.TextTestRunner(resultclass=Result).run(suite)
for outcome, tests in ("is skipped", result.skipped), ("fails", result.failures + result.errors):
    for test, _ in tests:
        outcomes[getattr(test, "test_case", test).id()] = outcome
for name, outcome in outcomes.items():
    print(name.removeprefix("test."), outcome, file=results)
print("end", file=results)
"#;

/// Also returns what the tests have printed.
fn outcomes(command: &mut Command) -> (BTreeMap<String, String>, String) {
    let mut running = Running::start(command);
    running.close_input();
    let lines = std::iter::repeat_with(|| running.expect("\n")).take_while(|line| line != "end\n");
    let split = |line: String| line.trim().split_once(' ').map(|(a, b)| (a.into(), b.into()));
    let outcomes = lines.filter_map(split).collect();
    (outcomes, running.wait().stderr)
}

/// Checks that the tests whose outcome is not the host's are exactly those that the manual lists.
fn compare(module: &str) {
    let [host, test_box] = [test_box(), test_box()];
    let words = ["/usr/bin/python3.11", "run.py", module];
    host.write("project/run.py", RUN);
    test_box.write("project/run.py", RUN);
    let (expected, _) = outcomes(host.host("env").current_dir(host.at("project")).args(words));
    let (got, printed) =
        outcomes(&mut test_box.in_folder("project", &["shell", "-c", &words.join(" ")]));
    assert!(expected.values().any(|outcome| outcome == "passes"), "{expected:?}");

    let names = expected.keys().chain(got.keys());
    let differing = names.filter(|name| expected.get(*name) != got.get(*name));
    let differing: BTreeSet<_> = differing.map(String::as_str).collect();
    let prefix = format!("{module}.");
    let mut listed: BTreeSet<_> =
        MANUAL.split('`').filter(|code| code.starts_with(&prefix)).collect();
    // The test of a second group does not run for a user who has only one.
    listed.retain(|name| !name.ends_with(".test_chown_gid") || expected[*name] != "is skipped");
    assert_eq!(differing, listed, "{printed}");
}

#[test]
fn test_os() {
    compare("test_os");
}

#[test]
fn test_posix() {
    compare("test_posix");
}

#[test]
fn test_shutil() {
    compare("test_shutil");
}

#[test]
fn test_fcntl() {
    compare("test_fcntl");
}

#[test]
fn test_mmap() {
    compare("test_mmap");
}

#[test]
fn test_subprocess() {
    compare("test_subprocess");
}
