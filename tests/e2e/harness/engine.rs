//! Checks that a test's boxes really had the engine that the test is counted under.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::TestBox;

/// How far below the home a box directory can be, as `.local/state/bulkhead/projects/*/2/box` is.
const DEEPEST_BOX: usize = 7;

impl TestBox {
    /// Checks the engine that a box recorded at its last start, unless its config chose one.
    pub(super) fn assert_engine(&self, box_dir: &Path) {
        let Ok(text) = fs::read_to_string(box_dir.join("private/run.json")) else { return };
        let run: Value = serde_json::from_str(&text).unwrap();
        let config = fs::read_to_string(box_dir.join("private/box.toml")).unwrap_or_default();
        let config: toml::Table = config.parse().unwrap_or_default();
        if config.get("shell").and_then(|shell| shell.get("engine")).is_none() {
            let expected = self.engine.unwrap_or("native");
            assert_eq!(run["engine"], expected, "the engine that ran in {}", box_dir.display());
        }
    }

    pub(super) fn assert_engine_of_every_box(&self) {
        let mut folders = vec![self.home.clone()];
        for _ in 0..DEEPEST_BOX {
            folders = folders.iter().flat_map(|folder| subfolders(folder)).collect();
            folders.iter().for_each(|folder| self.assert_engine(folder));
        }
    }
}

/// Lists the subfolders except a project, which may be large, or a view whose server is gone.
fn subfolders(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let wanted = entries.filter(|entry| {
        entry.file_name() != "project" && entry.file_type().is_ok_and(|kind| kind.is_dir())
    });
    wanted.map(|entry| entry.path()).collect()
}

/// Fails if `tests/repeats.skip` lists the current test, which would then never run under the
/// portable engine.
pub(super) fn assert_runs_under_both_engines() {
    let name = super::test_name();
    let mut listed = include_str!("../../repeats.skip").lines().filter(|line| !line.is_empty());
    assert!(!listed.any(|line| name.contains(line)), "take {name} out of tests/repeats.skip");
}

#[cfg(target_os = "linux")]
#[test]
#[should_panic(expected = "the engine that ran")]
fn a_test_fails_if_its_box_had_the_other_engine() {
    let other = if super::is_portable() { "native" } else { "portable" };
    let test_box = TestBox::new();
    let mut command = test_box.command("shell", &["-c", "true"]);
    super::Running::start(command.env("BULKHEAD_ENGINE", other)).finish().ok();
}
