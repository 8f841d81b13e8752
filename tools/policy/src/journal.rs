//! Reads the journal that the decider has written, with its reads in their places among the rest.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bulkhead_log_reader::GzipLines;
use bulkhead_policy::journal::{Entry, Position, ReadsHeader, Series, Setting, VERSION};
use bulkhead_proto::text::printable;

use crate::{Result, moment, remark};

/// A line must hold the bus's largest message, with every byte escaped.
const MAX_LINE_BYTES: u64 = 64 << 20;

/// An entry of a series of reads, with its time and its place in the main series.
type PlacedEntry = (i64, Entry, Position);

/// One series of reads, from its oldest entry on.
struct Reads {
    files: std::vec::IntoIter<(u64, PathBuf)>,
    file: Option<(PathBuf, GzipLines)>,
    next: Option<PlacedEntry>,
}

pub fn exists(folder: &Path) -> bool {
    Series::Main.files().list(folder).is_ok_and(|files| !files.is_empty())
}

/// Gives each entry and its time, in nanoseconds, until `visit` returns false. An unfinished last line is left out.
pub fn read(folder: &Path, mut visit: impl FnMut(i64, Entry) -> Result<bool>) -> Result<()> {
    let files = Series::Main.files().list(folder).unwrap_or_default();
    if files.is_empty() {
        return Err(
            "this box has recorded no run yet\n  fix: run it first, or pass --config".into()
        );
    }
    let mut reads =
        [Reads::open(folder, Series::Reads)?, Reads::open(folder, Series::WatchedReads)?];
    let mut line = Vec::new();
    for (file_number, path) in files {
        // Their part of the main series is gone, and with it the policy that was in force.
        while take_read(&mut reads, Position(file_number, 0))?.is_some() {}
        let unreadable = |error| unreadable(&path, &error);
        let mut file = BufReader::new(File::open(&path).map_err(unreadable)?);
        let mut offset = 0;
        let mut settings = HashMap::new();
        for number in 1.. {
            line.clear();
            let length =
                (&mut file).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).map_err(unreadable)?
                    as u64;
            let is_at_end = !line.ends_with(b"\n") && length < MAX_LINE_BYTES;
            if is_at_end && number == 1 {
                break;
            }
            let here = Position(file_number, if is_at_end { u64::MAX } else { offset });
            while let Some((time, entry, _)) = take_read(&mut reads, here)? {
                if !visit(time, entry)? {
                    return Ok(());
                }
            }
            if is_at_end {
                break;
            }
            offset += length;
            let (time, entry) = parse(&line, number).map_err(|cause| {
                format!(
                    "line {number} of the journal {} {cause}\n  fix: remove that line or that file; no verdict rests on it",
                    shown(&path)
                )
            })?;
            let entry = match entry {
                Entry::Setting(setting) => {
                    let resumed = Setting { beside_others: true, ..Setting::clone(&setting) };
                    settings.insert(setting.run_id.clone(), Arc::new(resumed));
                    Entry::Setting(setting)
                }
                Entry::Resumed(run) if let Some(setting) = settings.get(&run) => {
                    Entry::Setting(Arc::clone(setting))
                }
                entry => entry,
            };
            if !visit(time, entry)? {
                return Ok(());
            }
        }
    }
    Ok(())
}

/// Warns if reads from after this time have been dropped to make room. `consequence` completes "so ...".
pub fn warn_of_dropped_reads(folder: &Path, start: i64, consequence: &str) -> Result<()> {
    let mut kept_from = None;
    for series in Series::OF_READS {
        let files = series.files().list(folder).unwrap_or_default();
        if files.first().is_some_and(|(number, _)| *number > 1) {
            kept_from = kept_from.max(Reads::open(folder, series)?.next.map(|(time, ..)| time));
        }
    }
    if let Some(time) = kept_from.filter(|time| *time > start) {
        remark(&format!(
            "bulkhead: warning: the journal has dropped permitted reads from before {}, so {consequence}.",
            moment(time)
        ));
    }
    Ok(())
}

/// Parses a line of the main series. The error completes "line N of the journal ...".
fn parse(line: &[u8], number: u64) -> Result<(i64, Entry), String> {
    let (time, entry) = serde_json::from_slice(line.trim_ascii_end())
        .map_err(|error| format!("is damaged at column {}", error.column()))?;
    match &entry {
        Entry::Setting(setting) => check_version(setting.version)?,
        _ if number == 1 => return Err("does not say which policy was in force".into()),
        _ => {}
    }
    Ok((time, entry))
}

fn check_version(version: u32) -> Result<(), String> {
    if version != VERSION {
        return Err(format!("has format {version}, and this release reads format {VERSION}"));
    }
    Ok(())
}

/// Takes the earliest read of any series, if it belongs at or before this place.
fn take_read(series: &mut [Reads], place: Position) -> Result<Option<PlacedEntry>> {
    let waiting = series.iter_mut().filter_map(|reads| {
        let (time, _, position) = reads.next.as_ref()?;
        Some(((*position, *time), reads))
    });
    match waiting.min_by_key(|(order, _)| *order) {
        Some(((position, _), reads)) if position <= place => reads.advance(),
        _ => Ok(None),
    }
}

impl Reads {
    fn open(folder: &Path, series: Series) -> Result<Self> {
        let files = series.files().list(folder).map_err(|error| unreadable(folder, &error))?;
        let mut reads = Self { files: files.into_iter(), file: None, next: None };
        reads.advance()?;
        Ok(reads)
    }

    /// Returns the entry that was next.
    fn advance(&mut self) -> Result<Option<PlacedEntry>> {
        let following = self.read()?;
        Ok(std::mem::replace(&mut self.next, following))
    }

    fn read(&mut self) -> Result<Option<PlacedEntry>> {
        loop {
            if let Some((path, lines)) = &mut self.file {
                let refusal = |cause: &str| {
                    let path = shown(path);
                    format!(
                        "the journal {path} {cause}\n  fix: remove that file; no verdict rests on it"
                    )
                };
                let damaged = |_| refusal("is damaged");
                match lines.advance() {
                    Ok(true) if lines.number() == 1 => {
                        let ReadsHeader { version } =
                            serde_json::from_slice(lines.line()).map_err(damaged)?;
                        check_version(version).map_err(|cause| refusal(&cause))?;
                        continue;
                    }
                    Ok(true) => {
                        return Ok(Some(serde_json::from_slice(lines.line()).map_err(damaged)?));
                    }
                    Ok(false) => {}
                    Err(error) if error.kind() == ErrorKind::InvalidData => {
                        return Err(refusal("is damaged").into());
                    }
                    Err(error) => return Err(unreadable(path, &error).into()),
                }
            }
            let Some((_, path)) = self.files.next() else { return Ok(None) };
            let file = File::open(&path).map_err(|error| unreadable(&path, &error))?;
            self.file = Some((path, GzipLines::new(file, u64::MAX)));
        }
    }
}

fn unreadable(path: &Path, error: &io::Error) -> String {
    format!("cannot read the journal {}: {error}", shown(path))
}

fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy())
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use bulkhead_audit_log::Rotation;
    use bulkhead_policy::journal::{Journal, Limits};

    use super::*;

    /// Writes entries of random series, numbered from `first`, as one start of the decider does.
    fn write_run(folder: &Path, limits: Limits, first: u64, random: &mut fastrand::Rng) {
        let mut journal = Journal::new(folder, limits);
        let setting = Setting { version: VERSION, ..Setting::default() };
        journal.append(&[(UNIX_EPOCH, Series::Main, Entry::Setting(setting.into()))]);
        let all = [Series::Main, Series::Reads, Series::WatchedReads];
        let entry = |number: u64| {
            // The clock goes back between two runs.
            let time = UNIX_EPOCH + Duration::from_secs(1000 - first + number % 100);
            (time, random.choice(all).unwrap(), Entry::Abandoned(number.to_string()))
        };
        let entries: Vec<_> = (first..first + 100).map(entry).collect();
        entries.chunks(random.usize(1..20)).for_each(|batch| journal.append(batch));
    }

    fn numbers(folder: &Path) -> Vec<u64> {
        let mut numbers = Vec::new();
        let mut has_setting = false;
        let visit = |_, entry| {
            match entry {
                Entry::Abandoned(id) if has_setting => numbers.push(id.parse().unwrap()),
                other => has_setting = matches!(other, Entry::Setting(_)),
            }
            assert!(has_setting);
            Ok(true)
        };
        read(folder, visit).unwrap();
        numbers
    }

    #[test]
    fn the_series_merge_into_the_order_in_which_they_were_written() {
        let mut random = fastrand::Rng::with_seed(18);
        for _ in 0..10 {
            let folder = tempfile::tempdir().unwrap();
            let folder = folder.path();
            let rotation = Rotation { file_bytes: random.u64(200..2000), kept_bytes: u64::MAX };
            let limits = Limits { main: rotation, reads: rotation, watched_reads: rotation };
            for first in [0, 100, 200] {
                write_run(folder, limits, first, &mut random);
                // A crash has left the start of a further append.
                let (_, last) = Series::Reads.files().list(folder).unwrap().pop().unwrap();
                std::fs::write(&last, [std::fs::read(&last).unwrap(), vec![2]].concat()).unwrap();
            }
            assert!(numbers(folder).into_iter().eq(0..300));

            let main = Series::Main.files().list(folder).unwrap();
            std::fs::remove_file(&main[0].1).unwrap();
            let rest = numbers(folder);
            assert!(rest[0] > 0 && rest.iter().copied().eq(rest[0]..300));

            main[1..].iter().for_each(|(_, path)| std::fs::remove_file(path).unwrap());
            write_run(folder, limits, 300, &mut random);
            assert!(numbers(folder).into_iter().eq(300..400));
        }
    }
}
