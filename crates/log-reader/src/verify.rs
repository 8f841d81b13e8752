//! Checks the log's two hash chains, for `bulkhead log --verify`.

use std::fmt::{self, Display, Formatter};
use std::path::Path;
use std::time::SystemTime;

use bulkhead_audit_log::reads::FILES;
use bulkhead_audit_log::{HEAD_NAME, Head, Mark, ReadsHead, decisions_in};
use serde::de::IgnoredAny;

use crate::error::LogError;
use crate::lines::Lines;
use crate::reads::{ReadsLine, ReadsLines};

#[derive(Debug, PartialEq, Eq)]
pub struct Verified {
    pub lines: Kept,
    pub reads: Kept,
}

/// What is left of one chain.
#[derive(Debug, PartialEq, Eq)]
pub struct Kept {
    /// How many of its oldest items have been rotated away.
    pub dropped: u64,
    /// The time of the oldest decision in it.
    pub since: Option<SystemTime>,
    pub last: Mark,
}

/// Checks that no line and no read was changed, removed, added or moved since it was written.
pub fn verify(folder: &Path) -> Result<Verified, LogError> {
    // The head is read first, because a running box updates it only after it has written the rest.
    let head = read_head(folder);
    let lines = Lines::open(folder)?;
    let head = head?;
    let lines = verify_lines(folder, lines, &head)?;
    Ok(Verified { lines, reads: verify_reads(folder, &head.reads)? })
}

fn read_head(folder: &Path) -> Result<Head, LogError> {
    let path = folder.join(HEAD_NAME);
    match Head::read(folder) {
        Ok(Some(head)) => Ok(head),
        Ok(None) => Err(broken(&path, "it is missing or damaged".into())),
        Err(cause) => Err(LogError::Unreadable { path, cause }),
    }
}

fn verify_lines(folder: &Path, mut lines: Lines, head: &Head) -> Result<Kept, LogError> {
    // The oldest file may have been rotated away before it was opened.
    let oldest = read_head(folder)?.first;
    let mut dropped = None;
    let mut since = None;
    let mut last = None::<Mark>;
    while let Some(line) = lines.next()? {
        let marks = Mark::read(line);
        since = since.or_else(|| Some(decisions_in(line).front()?.time));
        let broken = |cause: String| LogError::Broken {
            place: format!("line {} of {}", lines.number, lines.path.display()),
            cause,
        };
        let (previous, own) = marks
            .ok_or_else(|| broken("it has been changed, or was never part of the log".into()))?;
        let expected = last.as_ref().map_or(oldest.min(own.number), |last| last.number + 1);
        if own.number > expected {
            return Err(broken(format!("{} before it", missing(own.number - expected, "line"))));
        }
        if last.is_some_and(|last| last != previous)
            || own.number == head.last.number && own != head.last
        {
            return Err(broken("it is out of place, or from another log".into()));
        }
        dropped.get_or_insert(previous.number);
        last = Some(own);
    }
    // A write that was torn, or is under way, is not yet JSON.
    let mut values =
        serde_json::Deserializer::from_slice(lines.unfinished()).into_iter::<IgnoredAny>();
    if values.next().is_some_and(|value| value.is_ok()) {
        return Err(broken(&lines.path, "its end was never part of the log".into()));
    }
    let last = last.unwrap_or_else(Mark::origin);
    if last.number < head.last.number {
        let count = head.last.number.saturating_sub(last.number.max(head.first.saturating_sub(1)));
        return Err(broken(&lines.path, format!("{} at its end", missing(count, "line"))));
    }
    Ok(Kept { dropped: dropped.unwrap_or(0), since, last })
}

fn verify_reads(folder: &Path, first_head: &ReadsHead) -> Result<Kept, LogError> {
    let mut reads = ReadsLines::new(folder);
    let mut kept = Kept { dropped: 0, since: None, last: Mark::origin() };
    let mut is_first = true;
    // The chain is known to be right up to this read.
    let mut checked = 0;
    while let Some(line) = reads.next().map_err(as_broken)? {
        let stated = match line {
            ReadsLine::Header(header) => Some(header.mark()),
            ReadsLine::Read(_, read) => {
                kept.since.get_or_insert(read.time);
                kept.last = kept.last.followed_by(&[reads.text()]);
                (kept.last.number == first_head.last.number).then(|| first_head.last.clone())
            }
        };
        let may_start_anywhere = std::mem::take(&mut is_first)
            && reads.file_number > 1
            && reads.file_number <= read_head(folder)?.reads.first_file;
        let Some(stated) = stated else { continue };
        if may_start_anywhere {
            kept.dropped = stated.number;
            kept.last = stated;
        } else if stated.number > kept.last.number {
            let count = missing(stated.number - kept.last.number, "read");
            return Err(broken(
                &reads.path(),
                format!("{count} before read {}", stated.number.saturating_add(1)),
            ));
        } else if stated != kept.last {
            let range = format!("{} to {}", checked + 1, kept.last.number);
            let cause = format!("one of reads {range} has been changed, added or moved");
            return Err(broken(&reads.path(), cause));
        }
        checked = kept.last.number;
    }
    if kept.last.number < first_head.last.number {
        let count = missing(first_head.last.number - kept.last.number, "read");
        return Err(broken(
            &FILES.path(folder, first_head.last_file),
            format!("{count} at its end"),
        ));
    }
    // A running box may have added reads meanwhile, and then its head has them by now.
    if kept.last.number > read_head(folder)?.reads.last.number {
        return Err(broken(&reads.path(), "its end was never part of the log".into()));
    }
    Ok(kept)
}

fn as_broken(error: LogError) -> LogError {
    match error {
        LogError::DamagedReads { path, line } => LogError::Broken {
            place: format!("line {line} of {}", path.display()),
            cause: "it has been changed, or was never part of the log".into(),
        },
        other => other,
    }
}

fn broken(path: &Path, cause: String) -> LogError {
    LogError::Broken { place: path.display().to_string(), cause }
}

fn missing(count: u64, noun: &str) -> String {
    if count == 1 { format!("1 {noun} is missing") } else { format!("{count} {noun}s are missing") }
}

impl Display for Verified {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        let chains = [
            (&self.lines, "lines", "denial, command, change or request"),
            (&self.reads, "reads", "permitted read or lookup"),
        ];
        for (Kept { dropped, last: Mark { number, hash }, .. }, items, _) in chains {
            if number > dropped {
                let range = format!("{items} {} to {number}", dropped + 1);
                writeln!(formatter, "{range} are as written; the last has the hash {hash}")?;
            }
        }
        if self.lines.dropped == 0 && self.reads.dropped == 0 {
            return writeln!(formatter, "nothing has been dropped by age");
        }
        for (Kept { dropped, since, .. }, items, contents) in chains {
            if *dropped == 0 {
                writeln!(formatter, "no {contents} has been dropped by age")?;
                continue;
            }
            let time = since.map(humantime::format_rfc3339_seconds);
            let time = time.map(|time| format!(" before {time}")).unwrap_or_default();
            writeln!(
                formatter,
                "dropped by age: {items} 1 to {dropped}, with any {contents}{time}"
            )?;
        }
        Ok(())
    }
}
