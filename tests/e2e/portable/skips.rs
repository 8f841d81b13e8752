//! The tests that are left out under the portable engine must each be excused by the manual.

use std::process::Command;

#[test]
fn each_skipped_test_exists_and_stands_under_a_row_of_the_engines_table() {
    let listed = Command::new(std::env::current_exe().unwrap()).arg("--list").output().unwrap();
    let listed = String::from_utf8(listed.stdout).unwrap();
    let manual = include_str!("../../../docs/engines.md");
    let mut row = None;
    for line in include_str!("../../portable.skip").lines().filter(|line| !line.is_empty()) {
        if let Some(name) = line.strip_prefix("# ") {
            assert!(
                manual.contains(&format!("\n| {name} | ")),
                "docs/engines.md has no row `{name}`"
            );
            row = Some(name);
        } else {
            let is_built = cfg!(all(target_os = "linux", feature = "agents"));
            let matches = listed.lines().filter(|test| test.contains(line)).count();
            let is_exact = matches == 1 || matches > 1 && line.ends_with("::");
            assert!(
                row.is_some() && (is_exact || matches == 0 && !is_built),
                "{line} names {matches} tests"
            );
        }
    }
}
