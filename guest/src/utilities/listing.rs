//! `ls` and `stat`. The files checkpoint tells a file's mode, size and time of modification. For
//! anything else `ls` shows `?`, as GNU's does where it cannot know, and `stat` refuses.

use std::cmp::Reverse;
use std::io;

use bulkhead_proto::v1::file_reply::Attributes;
use chrono::{DateTime, Local, TimeDelta};
use rustix::fs::FileType;

use super::{for_each_operand, join_path};
use crate::escape;
use crate::files::{is_folder, kind};
use crate::job::Job;
use crate::notice::unsupported;
use crate::options::Options;

const FULL_TIME: &str = "%Y-%m-%d %H:%M:%S%.9f %z";

struct Row {
    name: String,
    /// The file's path as an argument would give it, from the working folder.
    word: String,
    found: Attributes,
}

pub fn ls(job: &Job, args: &[String]) -> io::Result<i32> {
    #[rustfmt::skip]
    let longs = [
        "--all:a", "--almost-all:A", "--classify:F", "--dereference:L", "--directory:d",
        "--human-readable:h", "--recursive:R", "--reverse:r", "--time-style=",
    ];
    let mut parsed = Options::parse(args, "", &longs)?
        .allow_only("1AFLRSUadhlprt --color --full-time --group-directories-first --time-style")?;
    if matches!(parsed.value("--color"), Some("always" | "force" | "yes")) {
        return Err(unsupported("colour"));
    } else if parsed.has("l --full-time") {
        check_time_zone(job)?;
    }
    if parsed.operands.is_empty() {
        parsed.operands.push(".".into());
    }
    let files = job.files();
    let mut rows = Vec::new();
    let mut status = for_each_operand(job, "ls: cannot access", &parsed.operands, |word| {
        let mut found = files.stat(&job.path(word), parsed.has("L"))?;
        if kind(&found) == FileType::Symlink && !parsed.has("Fdl") {
            found = files.stat(&job.path(word), true).ok().filter(is_folder).unwrap_or(found);
        }
        rows.push(Row { name: word.into(), word: word.into(), found });
        Ok(())
    })?;
    sort(job, &parsed, &mut rows);
    let (folders, plain): (Vec<_>, Vec<_>) =
        rows.into_iter().partition(|row| is_folder(&row.found) && !parsed.has("d"));
    print(job, &parsed, &plain)?;
    let mut gap = if plain.is_empty() { "" } else { "\n" };
    let mut waiting: Vec<String> = folders.into_iter().rev().map(|row| row.word).collect();
    while let Some(folder) = waiting.pop() {
        status |= for_each_operand(job, "ls: cannot open directory", &[folder], |folder| {
            let rows = entries(job, &parsed, folder)?;
            if parsed.operands.len() > 1 || parsed.has("R") {
                job.print(&format!("{}{folder}:\n", std::mem::replace(&mut gap, "\n")))?;
            }
            if parsed.has("l --full-time") {
                job.print("total ?\n")?;
            }
            print(job, &parsed, &rows)?;
            let below =
                rows.into_iter().rev().filter(|row| parsed.has("R") && is_folder(&row.found));
            waiting
                .extend(below.filter(|row| !matches!(&*row.name, "." | "..")).map(|row| row.word));
            Ok(())
        })?;
    }
    Ok(2 * status)
}

fn entries(job: &Job, parsed: &Options, folder: &str) -> io::Result<Vec<Row>> {
    let stat = |word: &str| job.files().quietly().stat(&job.path(word), true);
    let mut rows = Vec::new();
    if matches!(parsed.last("Aa"), Some(("a", _))) {
        for name in [".", ".."] {
            let word = join_path(folder, name);
            let found =
                stat(&word).unwrap_or(Attributes { mode: 0o040_000, ..Attributes::default() });
            rows.push(Row { name: name.into(), word, found });
        }
    }
    for (name, mut found) in job.files().list(&job.path(folder))? {
        let name = escape::word(name);
        let word = join_path(folder, &name);
        if parsed.has("L") && kind(&found) == FileType::Symlink {
            found = match stat(&word) {
                Err(_) if parsed.has("FRSlpt --group-directories-first") => {
                    return Err(unsupported("-L on a link that leads nowhere"));
                }
                target => target.unwrap_or(found),
            };
        }
        if parsed.has("Aa") || !name.starts_with('.') {
            rows.push(Row { name, word, found });
        }
    }
    sort(job, parsed, &mut rows);
    Ok(rows)
}

fn sort(job: &Job, parsed: &Options, rows: &mut [Row]) {
    rows.sort_by(|one, other| one.name.cmp(&other.name));
    match parsed.last("St") {
        Some(("S", _)) => rows.sort_by_key(|row| Reverse(row.found.size)),
        Some(_) => rows.sort_by_key(|row| Reverse(time(&row.found))),
        None => {}
    }
    if parsed.has("r") {
        rows.reverse();
    }
    if parsed.has("--group-directories-first") {
        let target = |row: &Row| job.files().quietly().stat(&job.path(&row.word), true).ok();
        rows.sort_by_cached_key(|row| {
            let target = if kind(&row.found) == FileType::Symlink { target(row) } else { None };
            !is_folder(&target.unwrap_or(row.found))
        });
    }
}

fn print(job: &Job, parsed: &Options, rows: &[Row]) -> io::Result<()> {
    // An entry whose metadata the policy refuses has only its kind.
    let is_hidden = |it: &Attributes| it.mode & 0o7777 == 0 && it.modified_seconds == 0;
    let size = |found: &Attributes| {
        if is_hidden(found) {
            "?".into()
        } else if parsed.has("h") {
            human(found.size)
        } else {
            found.size.to_string()
        }
    };
    let width = rows.iter().map(|row| size(&row.found).len()).max().unwrap_or(0);
    let is_long = parsed.has("l --full-time");
    let now = Local::now();
    let mut text = String::new();
    for Row { name, word, found } in rows {
        let is_recent = (TimeDelta::zero()..TimeDelta::days(183)).contains(&(now - time(found)));
        let style = match parsed.last("--full-time --time-style") {
            Some(("--full-time", _) | (_, "full-iso")) => FULL_TIME,
            Some((_, "long-iso")) => "%Y-%m-%d %H:%M",
            Some((_, style)) => return Err(unsupported(&format!("the time style {style}"))),
            None if is_recent => "%b %e %H:%M",
            None => "%b %e  %Y",
        };
        if is_long && is_hidden(found) {
            text += &format!("{}????????? ? ? ? {:>width$} {:>12} ", letter(found).0, "?", "?");
        } else if is_long {
            let mode = permissions(found);
            let time = time(found).format(style);
            text += &format!("{mode} ? ? ? {:>width$} {time} ", size(found));
        }
        text += name;
        text += match kind(found) {
            FileType::Symlink if is_long => " -> ",
            FileType::Directory if parsed.has("Fp") => "/",
            _ if !parsed.has("F") => "",
            FileType::Symlink => "@",
            FileType::Fifo => "|",
            FileType::Socket => "=",
            FileType::RegularFile if found.mode & 0o111 != 0 => "*",
            _ => "",
        };
        if is_long && kind(found) == FileType::Symlink {
            text += &job.files().read_link(&job.path(word)).map_or("?".into(), escape::word);
        }
        text.push('\n');
    }
    job.print(&text)
}

/// Times are shown in this process's zone, which a script cannot change.
fn check_time_zone(job: &Job) -> io::Result<()> {
    let own = std::env::var("TZ").ok().filter(|zone| !zone.is_empty());
    let is_utc = job.variable("TZ") == Some("UTC") && Local::now().offset().local_minus_utc() == 0;
    if is_utc || job.variable("TZ") == own.as_deref() {
        Ok(())
    } else {
        Err(unsupported("changing TZ"))
    }
}

fn full_time(found: &Attributes) -> String {
    time(found).format(FULL_TIME).to_string()
}

fn time(found: &Attributes) -> DateTime<Local> {
    let time = DateTime::from_timestamp(found.modified_seconds, found.modified_nanoseconds);
    // The time is kept far from the ends of its range, so that no arithmetic on it overflows.
    time.filter(|time| time.timestamp().abs() < 1 << 40).unwrap_or_default().into()
}

/// Formats a size as `ls -h` does, rounding up.
fn human(size: u64) -> String {
    if size < 1024 {
        return size.to_string();
    }
    let mut scaled = size as f64;
    for unit in "KMGTPE".chars() {
        scaled /= 1024.0;
        if scaled <= 9.9 {
            return format!("{:.1}{unit}", (scaled * 10.0).ceil() / 10.0);
        } else if scaled <= 1023.0 {
            return format!("{}{unit}", scaled.ceil());
        }
    }
    size.to_string()
}

/// Returns the file type's letter for `ls -l`, and its name for `stat`.
fn letter(found: &Attributes) -> (char, &'static str) {
    match kind(found) {
        FileType::RegularFile if found.size == 0 => ('-', "regular empty file"),
        FileType::RegularFile => ('-', "regular file"),
        FileType::Directory => ('d', "directory"),
        FileType::Symlink => ('l', "symbolic link"),
        FileType::Fifo => ('p', "fifo"),
        FileType::Socket => ('s', "socket"),
        FileType::CharacterDevice => ('c', "character special file"),
        FileType::BlockDevice => ('b', "block special file"),
        FileType::Unknown => ('?', "unknown"),
    }
}

fn permissions(found: &Attributes) -> String {
    let mut text = String::from(letter(found).0);
    for (shift, special, mark) in [(6, 0o4000, 's'), (3, 0o2000, 's'), (0, 0o1000, 't')] {
        let has = |bit: u32| found.mode >> shift & bit != 0;
        text.push(if has(4) { 'r' } else { '-' });
        text.push(if has(2) { 'w' } else { '-' });
        text.push(match (found.mode & special != 0, has(1)) {
            (true, true) => mark,
            (true, false) => mark.to_ascii_uppercase(),
            (false, true) => 'x',
            (false, false) => '-',
        });
    }
    text
}

pub fn stat(job: &Job, args: &[String]) -> io::Result<i32> {
    let parsed = Options::parse(args, "c", &["--dereference:L", "--format:c", "--printf="])?;
    let parsed = parsed.allow_only("Lc --printf")?;
    let format = match parsed.last("c --printf") {
        Some(("c", format)) => format!("{format}\n"),
        Some((_, format)) => unescaped(format)?,
        None => "  File: %n\n  Size: %s\t%F\nAccess: (%a/%A)\nModify: %y\n".into(),
    };
    if parsed.operands.is_empty() {
        return Err(io::Error::other("missing operand"));
    } else if format.contains("%y") {
        check_time_zone(job)?;
    }
    for_each_operand(job, "stat: cannot stat", &parsed.operands, |word| {
        let found = job.files().stat(&job.path(word), parsed.has("L"))?;
        let mut text = String::new();
        let mut characters = format.chars();
        while let Some(character) = characters.next() {
            text += &match (character == '%').then(|| characters.next().unwrap_or('%')) {
                None => character.to_string(),
                Some('%') => "%".into(),
                Some('A') => permissions(&found),
                Some('F') => letter(&found).1.into(),
                Some('Y') => found.modified_seconds.to_string(),
                Some('a') => format!("{:o}", found.mode & 0o7777),
                Some('f') => format!("{:x}", found.mode),
                Some('n') => word.into(),
                Some('s') => found.size.to_string(),
                Some('y') => full_time(&found),
                Some(other) => return Err(unsupported(&format!("the field %{other}"))),
            };
        }
        job.print(&text)
    })
}

fn unescaped(format: &str) -> io::Result<String> {
    let mut text = String::new();
    let mut characters = format.chars().peekable();
    while let Some(character) = characters.next() {
        text.push(match (character == '\\').then(|| characters.next().unwrap_or('\\')) {
            None => character,
            Some('\\') => '\\',
            Some('n') => '\n',
            Some('t') => '\t',
            Some('0') if !characters.peek().is_some_and(char::is_ascii_digit) => '\0',
            Some(other) => return Err(unsupported(&format!("the escape \\{other}"))),
        });
    }
    Ok(text)
}
