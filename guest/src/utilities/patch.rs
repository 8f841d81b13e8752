//! `patch`, for unified diffs. bashkit's rewrites the end of every line.
//!
//! A hunk may have moved, but must match whole. A file with a hunk that does not is left as it was.

use std::io::{self, Write};

use bulkhead_proto::v1::file_call::Purpose;
use rustix::fs::FileType;

use crate::escape;
use crate::files::{kind, read_whole};
use crate::job::{Job, base_name};
use crate::notice::unsupported;
use crate::options::Options;

/// The changes to one file. Here and in `Hunk`, each pair is the old side and then the new.
struct Change {
    names: [String; 2],
    /// Whether the file does not exist on that side.
    is_absent: [bool; 2],
    hunks: Vec<Hunk>,
}

struct Hunk {
    starts: [usize; 2],
    lines: [Vec<String>; 2],
}

pub fn patch(job: &Job, args: &[String]) -> io::Result<i32> {
    #[rustfmt::skip]
    let longs = [
        "--batch:t", "--directory:d", "--force:f", "--forward:N", "--input:i", "--quiet:s",
        "--reverse:R", "--silent:s", "--strip:p", "--unified:u",
    ];
    let parsed = Options::parse(args, "dip", &longs)?;
    let parsed = parsed.allow_only("NRdfipstu --dry-run --no-backup-if-mismatch")?;
    let job = &Job { cwd: job.path(parsed.value("d").unwrap_or(".")), ..job.clone() };
    let text = match parsed.value("i").or(parsed.operands.get(1).map(String::as_str)) {
        None | Some("-") => read_whole(job.input())?,
        Some(file) => job.files().read(&job.path(file))?,
    };
    let mut status = 0;
    for mut change in parse(&escape::encode(&text))? {
        if parsed.has("R") {
            change.is_absent.reverse();
            for hunk in &mut change.hunks {
                hunk.starts.reverse();
                hunk.lines.reverse();
            }
        }
        status |= apply(job, &parsed, &change)?;
    }
    Ok(status)
}

fn parse(text: &str) -> io::Result<Vec<Change>> {
    let malformed = || io::Error::other("**** malformed patch");
    let mut changes = Vec::new();
    let mut lines = text.split_inclusive('\n').peekable();
    while let Some(line) = lines.next() {
        let headers = ["rename from ", "copy from ", "old mode ", "GIT binary patch"];
        if let Some(header) = headers.iter().find(|header| line.starts_with(**header)) {
            return Err(unsupported(&format!("a patch with `{}`", header.trim())));
        }
        let Some(old) = line.strip_prefix("--- ") else { continue };
        let Some(new) = lines.peek().and_then(|line| line.strip_prefix("+++ ")) else { continue };
        let names = [old, new].map(|it| it.split('\t').next().unwrap_or(it).trim_end().to_owned());
        let is_absent = [old, new].map(marks_absence);
        let mut hunks = Vec::new();
        lines.next();
        while let Some(header) = lines.next_if(|line| line.starts_with("@@ -")) {
            let side = |index| -> Option<(usize, usize)> {
                let span: &str = header.split(' ').nth(index)?.get(1..)?;
                let (start, length) = span.split_once(',').unwrap_or((span, "1"));
                Some((start.parse().ok()?, length.parse().ok()?))
            };
            let (old, new) = side(1).zip(side(2)).ok_or_else(malformed)?;
            let mut olds = Vec::new();
            let mut news = Vec::new();
            while olds.len() < old.1 || news.len() < new.1 {
                let line = lines.next().ok_or_else(malformed)?;
                // An editor may have taken the space from an empty line of context.
                let split = if line == "\n" { Some((" ", line)) } else { line.split_at_checked(1) };
                let (mark, line) = split.filter(|it| " +-".contains(it.0)).ok_or_else(malformed)?;
                let end = lines.next_if(|line| line.starts_with('\\')).map_or("\n", |_| "");
                let line = line.strip_suffix('\n').unwrap_or(line).to_owned() + end;
                if mark != "+" {
                    olds.push(line.clone());
                }
                if mark != "-" {
                    news.push(line);
                }
            }
            let starts = [old, new].map(|(start, length)| start.saturating_sub(length.min(1)));
            hunks.push(Hunk { starts, lines: [olds, news] });
        }
        if hunks.is_empty() {
            return Err(malformed());
        }
        changes.push(Change { names, is_absent, hunks });
    }
    if changes.is_empty() {
        return Err(io::Error::other("**** no unified diff was found in the input"));
    }
    Ok(changes)
}

/// git names a missing file `/dev/null`, and `diff -N` dates it at the epoch.
fn marks_absence(header: &str) -> bool {
    let (name, time) = header.trim_end().split_once('\t').unwrap_or((header.trim_end(), ""));
    let time = chrono::DateTime::parse_from_str(time, "%Y-%m-%d %H:%M:%S%.f %z");
    name == "/dev/null" || time.is_ok_and(|time| time.timestamp() == 0)
}

fn apply(job: &Job, parsed: &Options, change: &Change) -> io::Result<i32> {
    let files = job.files();
    let [is_new, is_removed] = change.is_absent;
    let strip = parsed.value("p").map(str::parse::<u8>).transpose().map_err(io::Error::other)?;
    let names =
        change.names.iter().filter(|name| *name != "/dev/null").filter_map(|name| match strip {
            None => Some(base_name(name)),
            Some(count) => name.splitn(usize::from(count) + 1, '/').nth(count.into()),
        });
    let mut names: Vec<_> = names
        .filter(|name| !name.starts_with('/') && !name.split('/').any(|it| it == ".."))
        .collect();
    // As GNU's does, it prefers `main.c` to `main.c.orig`.
    names.sort_by_key(|name| (name.split('/').count(), base_name(name).len(), name.len()));
    let exists = |name: &&str| files.quietly().stat(&job.path(name), true).is_ok();
    let name = parsed.operands.first().map(String::as_str).or(names.iter().copied().find(exists));
    let name =
        name.or(names.first().copied()).ok_or_else(|| io::Error::other("no file to patch"))?;
    let path = job.path(name);
    let is_there = exists(&name);
    if !is_there && change.hunks.iter().any(|hunk| !hunk.lines[0].is_empty()) {
        return job.print(&format!("can't find file to patch: {name}\n")).map(|()| 1);
    }
    if files.quietly().stat(&path, false).is_ok_and(|found| kind(&found) != FileType::RegularFile) {
        return Err(io::Error::other(format!("{name} is not a regular file")));
    }
    let tell = |line: String| if parsed.has("s") { Ok(()) } else { job.print(&line) };
    tell(format!(
        "{} file {name}\n",
        if parsed.has("--dry-run") { "checking" } else { "patching" }
    ))?;
    let old = if is_there { escape::encode(&files.read(&path)?) } else { String::new() };
    let old: Vec<&str> = old.split_inclusive('\n').collect();
    let mut new = String::new();
    let mut done = 0;
    let mut offset = 0;
    for (number, Hunk { starts: [start, _], lines: [before, after] }) in (1..).zip(&change.hunks) {
        let fits =
            |at: &usize| old.get(*at..at + before.len()).is_some_and(|lines| lines == before);
        let expected = start.saturating_add_signed(offset);
        let found = (done..=old.len()).filter(fits).min_by_key(|at| at.abs_diff(expected));
        // The context of a hunk that only adds lines at one of its ends still fits once they are there.
        let is_applied = |at: usize| {
            let earlier = (at + before.len()).checked_sub(after.len());
            let has_new_lines =
                |at: usize| old.get(at..at + after.len()).is_some_and(|lines| lines == after);
            !before.is_empty()
                && after.len() > before.len()
                && ((at + before.len() < old.len()
                    && after.starts_with(before)
                    && has_new_lines(at))
                    || (after.ends_with(before) && earlier.is_some_and(has_new_lines)))
        };
        let found = found.filter(|at| (!is_new || old.is_empty()) && !is_applied(*at));
        let Some(at) = found else {
            let line = start.saturating_add(1);
            return job
                .print(&format!("Hunk #{number} FAILED at {line}. {name} is unchanged.\n"))
                .map(|()| 1);
        };
        new.extend(old.get(done..at).unwrap_or_default().iter().copied());
        offset = (at as isize).wrapping_sub_unsigned(*start);
        if offset != 0 {
            let line = new.lines().count() + 1;
            let plural = if offset == 1 { "" } else { "s" };
            tell(format!("Hunk #{number} succeeded at {line} (offset {offset} line{plural}).\n"))?;
        }
        new.extend(after.iter().map(String::as_str));
        done = at + before.len();
    }
    new.extend(old.get(done..).unwrap_or_default().iter().copied());
    if parsed.has("--dry-run") {
        return Ok(0);
    } else if is_removed && new.is_empty() {
        files.remove_file(&path)?;
        // The folders that this leaves empty go too.
        let mut above = name.rmatch_indices('/').filter_map(|(at, _)| name.get(..at));
        above.all(|folder| {
            let files = files.quietly();
            let folder = job.path(folder);
            folder != job.cwd
                && files.list(&folder).is_ok_and(|it| it.is_empty())
                && files.remove_folder(&folder).is_ok()
        });
        return Ok(0);
    }
    files.make_folders(path.parent().unwrap_or(&path))?;
    files.open(&path, Purpose::Replace, 0o666)?.write_all(&escape::decode(new)).map(|()| 0)
}
