//! What a box's latest run started with, for the commands that come to it later.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use bulkhead_proto::text::as_text;
use serde::{Deserialize, Serialize};

use crate::context::LaunchContext;

/// In the box directory.
const RUN_RECORD: &str = "private/run.json";

#[derive(Serialize, Deserialize)]
pub(crate) struct RunRecord {
    pub config: String,
    pub workspace: String,
    pub engine: String,
    pub shadow: bool,
    pub clock_ahead: Duration,
}

/// The caller holds the box's lock, and has not yet published its pid. So nobody reads half of this.
pub(crate) fn record_run(context: &LaunchContext<'_>) -> io::Result<()> {
    let config = context.config;
    let record = RunRecord {
        config: as_text(&config.source.path),
        workspace: as_text(&config.workspace),
        engine: config.engine.name().into(),
        shadow: context.shadow,
        clock_ahead: context.host.clock_ahead,
    };
    let path = config.box_dir.join(RUN_RECORD);
    let text = serde_json::to_vec(&record)?;
    // Rewriting a file makes some filesystems flush, which most starts can do without.
    if fs::read(&path).is_ok_and(|old| old == text) {
        return Ok(());
    }
    fs::write(path, text)
}

/// The workspace of the box's latest run.
pub fn last_workspace(box_dir: &Path) -> Option<PathBuf> {
    Some(read_record(box_dir)?.workspace.into())
}

pub(crate) fn read_record(box_dir: &Path) -> Option<RunRecord> {
    serde_json::from_slice(&fs::read(box_dir.join(RUN_RECORD)).ok()?).ok()
}
