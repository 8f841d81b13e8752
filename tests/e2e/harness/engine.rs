//! Checks that a test's boxes really had the engine that the test is counted under.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::TestBox;

/// From the home to a default project's further box, `.local/state/bulkhead/projects/*/2/box`.
const DEEPEST_BOX: usize = 7;

impl TestBox {
    /// Each box records the engine of its last start. A config that names one has chosen for itself.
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

/// A project is passed over, since it may be large, or a view whose server is gone.
fn subfolders(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let wanted = entries.filter(|entry| {
        entry.file_name() != "project" && entry.file_type().is_ok_and(|kind| kind.is_dir())
    });
    wanted.map(|entry| entry.path()).collect()
}

#[cfg(target_os = "linux")]
#[test]
#[should_panic(expected = "the engine that ran")]
fn a_test_fails_if_its_box_had_the_other_engine() {
    let other = if super::is_portable() { "native" } else { "portable" };
    let site = TestBox::new();
    let mut command = site.command("shell", &["-c", "true"]);
    super::Running::start(command.env("BULKHEAD_ENGINE", other)).finish().ok();
}
