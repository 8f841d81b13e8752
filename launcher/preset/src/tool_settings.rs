//! Writes the operator's package settings into the box's home.
//!
//! They are put back at every start, whatever an earlier run left in their place. A tool that has lost its registry would
//! ask the public one for a private package.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use serde_json::Value;

use crate::folder::{Folder, split};

/// The stamp that lists what the last start wrote.
const WRITTEN: &str = "written";

/// By the path below the home, with `~/` before it.
pub(crate) type ToolSettings = BTreeMap<String, Setting>;

pub(crate) enum Setting {
    Text(String),
    /// A link to something of the operator's.
    Link(PathBuf),
}

/// What the operator no longer has is taken away again.
pub(crate) fn put(settings: &ToolSettings, home: &Folder, stamps: &Folder) -> io::Result<()> {
    let earlier: Vec<String> =
        serde_json::from_str(&stamps.read(WRITTEN).unwrap_or_default()).unwrap_or_default();
    for path in earlier.iter().filter(|path| !settings.contains_key(*path)) {
        let (above, name) = split(path.trim_start_matches("~/"));
        // This fails only if the box has put something of its own there.
        drop(home.enter(above).and_then(|folder| folder.remove(name)));
    }
    stamps.write(WRITTEN, &Value::from_iter(settings.keys().cloned()).to_string())?;
    for (path, setting) in settings {
        let (above, name) = split(path.trim_start_matches("~/"));
        let folder = home.enter_by_force(above)?;
        match setting {
            Setting::Text(text) => {
                if folder.is_folder(name.as_ref()) {
                    folder.move_aside(name.as_ref())?;
                }
                folder.write(name, text)?;
            }
            Setting::Link(target) => folder.link(name, target)?,
        }
    }
    Ok(())
}
