//! `examples/demo`, built into the binary.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

pub(super) const CONFIG: &str = "box.toml";
/// The config's `workspace`.
pub(super) const PROJECT: &str = "project";
/// In the config's `box_dir`.
pub(super) const LOG_FOLDER: &str = "state/private/telemetry";

pub(super) struct Embedded {
    path: &'static str,
    pub text: &'static str,
}

macro_rules! embed {
    ($path:literal) => {
        Embedded { path: $path, text: include_str!(concat!("../../../examples/demo/", $path)) }
    };
}

pub(super) const POLICY: Embedded = embed!("policy.dw");
pub(super) const README: Embedded = embed!("project/README.md");
pub(super) const ENV: Embedded = embed!("project/.env");
pub(super) const SCRATCH: Embedded = embed!("project/scratch.txt");
pub(super) const PYTHON: [Embedded; 2] =
    [embed!("project/src/main.py"), embed!("project/src/tides.py")];

pub fn lay_out(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder.join(PROJECT).join("src"))?;
    let files = [embed!("box.toml"), embed!("agent.sh"), POLICY, README, ENV, SCRATCH];
    for Embedded { path, text } in files.into_iter().chain(PYTHON) {
        let mode = if text.starts_with("#!") { 0o755 } else { 0o644 };
        let mut options = OpenOptions::new();
        options.write(true).create_new(true).mode(mode);
        options.open(folder.join(path))?.write_all(text.as_bytes())?;
    }
    Ok(())
}
