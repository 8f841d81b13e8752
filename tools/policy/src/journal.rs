//! Reads the journal that the decider has written.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use bulkhead_policy::journal::{Entry, VERSION, list};
use bulkhead_proto::text::printable;

use crate::Result;

/// A line must hold the bus's largest message, with every byte escaped.
const MAX_LINE_BYTES: u64 = 64 << 20;

pub fn exists(folder: &Path) -> bool {
    list(folder).is_ok_and(|files| !files.is_empty())
}

/// Gives each entry and its time, in nanoseconds, until `visit` returns false. An unfinished last line is left out.
pub fn read(folder: &Path, mut visit: impl FnMut(i64, Entry) -> Result<bool>) -> Result<()> {
    let files = list(folder).unwrap_or_default();
    if files.is_empty() {
        return Err(
            "this box has recorded no run yet\n  fix: run it first, or pass --config".into()
        );
    }
    let mut line = Vec::new();
    for (_, path) in files {
        let place = printable(&path.to_string_lossy());
        let unreadable = |error| format!("cannot read the journal {place}: {error}");
        let mut file = BufReader::new(File::open(&path).map_err(unreadable)?);
        for number in 1.. {
            line.clear();
            let length = (&mut file)
                .take(MAX_LINE_BYTES)
                .read_until(b'\n', &mut line)
                .map_err(unreadable)?;
            if !line.ends_with(b"\n") && (length as u64) < MAX_LINE_BYTES {
                break;
            }
            let damaged = |cause: &str| {
                format!(
                    "line {number} of the journal {place} {cause}\n  fix: remove that line or that file; no verdict rests on it"
                )
            };
            let (time, entry) = serde_json::from_slice(line.trim_ascii_end())
                .map_err(|error| damaged(&format!("is damaged at column {}", error.column())))?;
            match &entry {
                Entry::Setting(setting) if setting.version != VERSION => {
                    return Err(damaged(&format!(
                        "has format {}, and this release reads format {VERSION}",
                        setting.version
                    ))
                    .into());
                }
                Entry::Setting(_) => {}
                _ if number == 1 => {
                    return Err(damaged("does not say which policy was in force").into());
                }
                _ => {}
            }
            if !visit(time, entry)? {
                return Ok(());
            }
        }
    }
    Ok(())
}
