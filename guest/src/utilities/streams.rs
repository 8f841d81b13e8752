//! Utilities that copy bytes as they come, from a source that may never end.

use std::io::{self, Read, Seek, Write};

use bulkhead_proto::v1::file_call::Purpose;
use rustix::fs::FileType;

use super::{file_path, filters, for_each_operand};
use crate::escape;
use crate::files::{kind, read_whole};
use crate::job::{CHUNK, Job};
use crate::notice::{self, unsupported};
use crate::options::Options;
use crate::poll::write_all;
use crate::view::stream;

/// The most that an endless source gives. bashkit gathers all of a pipe before it calls a function,
/// and all that `$(…)` prints, so memory would otherwise run out.
const ENDLESS_BYTES: usize = 64 << 20;

pub fn is_input(word: &str) -> bool {
    word == "-" || stream(word.as_ref()) == Some(0)
}

pub fn source<'a>(job: &'a Job, word: &str) -> io::Result<Box<dyn Read + 'a>> {
    Ok(if is_input(word) {
        Box::new(job.input())
    } else {
        Box::new(job.files().open(&file_path(job, word)?, Purpose::Read, 0)?)
    })
}

/// Returns the operands, or `-` for standard input if there are none.
pub fn or_input(mut operands: Vec<String>) -> Vec<String> {
    if operands.is_empty() {
        operands.push("-".into());
    }
    operands
}

/// Passes each chunk to `take`, until the source ends or `take` returns false.
pub fn chunks(
    mut from: impl Read,
    mut take: impl FnMut(&[u8]) -> io::Result<bool>,
) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK];
    loop {
        let length = from.read(&mut buffer)?;
        if length == 0 || !take(buffer.get(..length).unwrap_or_default())? {
            return Ok(());
        }
    }
}

pub fn cat(job: &Job, args: &[String]) -> io::Result<i32> {
    let parsed = Options::parse(args, "", &[])?;
    if !parsed.options.is_empty() {
        return filters::run(job, "cat", args);
    }
    let operands = or_input(parsed.operands);
    for_each_operand(job, "cat:", &operands, |word| {
        // A file is read to the length that it had, or `cat a >> a` would fill the disk.
        let found = job.files().quietly().stat(&job.path(word), true).ok();
        let size = found.map(|found| found.size).filter(|size| *size > 0 && !is_input(word));
        let from = source(job, word)?.take(size.unwrap_or(u64::MAX));
        let is_device = found.is_some_and(|found| kind(&found) == FileType::CharacterDevice);
        let mut left = if is_device && !is_input(word) { ENDLESS_BYTES } else { usize::MAX };
        chunks(from, |chunk| {
            left = left.checked_sub(chunk.len()).ok_or_else(too_long)?;
            job.write(chunk).map(|()| true)
        })
    })
}

pub fn head(job: &Job, args: &[String]) -> io::Result<i32> {
    let mut args = args.to_vec();
    let is_count = |word: &&mut String| word.starts_with('-') && word.parse::<i64>().is_ok();
    if let Some(first) = args.first_mut().filter(is_count) {
        first.insert(1, 'n');
    }
    let longs = ["--bytes:c", "--lines:n", "--quiet:q", "--silent:q", "--verbose:v"];
    let parsed = Options::parse(&args, "cn", &longs)?.allow_only("cnqv")?;
    let (unit, count) = parsed.last("cn").unwrap_or(("n", "10"));
    let from_end = count.starts_with('-');
    let count = size(count.trim_start_matches('-'))
        .ok_or_else(|| io::Error::other(format!("invalid number: '{count}'")))?;
    let operands = or_input(parsed.operands.clone());
    let is_titled = parsed.last("qv").map_or(operands.len() > 1, |(option, _)| option == "v");
    let mut gap = "";
    for_each_operand(job, "head: cannot read", &operands, |word| {
        let from = source(job, word)?;
        if is_titled {
            let title = if word == "-" { "standard input" } else { word };
            job.print(&format!("{}==> {title} <==\n", std::mem::replace(&mut gap, "\n")))?;
        }
        let is_end = |byte: &u8| unit == "c" || *byte == b'\n';
        if from_end {
            let all = read_whole(from)?;
            let dropped: usize =
                all.split_inclusive(is_end).rev().take(count).map(<[_]>::len).sum();
            return job.write(all.get(..all.len() - dropped).unwrap_or_default());
        }
        let mut left = count;
        chunks(from.take(if unit == "c" || left == 0 { left as u64 } else { u64::MAX }), |chunk| {
            let pieces = chunk.split_inclusive(is_end).take(left);
            let kept = chunk.get(..pieces.map(<[_]>::len).sum()).unwrap_or_default();
            left -= kept.iter().filter(|byte| is_end(byte)).count();
            if is_input(word) && kept.len() < chunk.len() {
                // The rest of a file is the next command's. A pipe cannot take it back.
                let _ = (&*job.stdin).seek_relative(kept.len() as i64 - chunk.len() as i64);
            }
            job.write(kept).map(|()| left > 0)
        })
    })
}

fn size(text: &str) -> Option<usize> {
    let (digits, suffix) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = match suffix {
        "" => 1,
        "k" | "K" | "KiB" => 1 << 10,
        "M" | "MiB" => 1 << 20,
        "G" | "GiB" => 1 << 30,
        "kB" | "KB" => 1_000,
        "MB" => 1_000_000,
        _ => return None,
    };
    digits.parse::<usize>().ok()?.checked_mul(unit)
}

pub fn tee(job: &Job, args: &[String]) -> io::Result<i32> {
    let parsed = Options::parse(args, "", &["--append:a"])?.allow_only("a")?;
    let purpose = if parsed.has("a") { Purpose::Append } else { Purpose::Replace };
    let mut files = Vec::new();
    let mut streams = vec![&job.stdout];
    let mut status = for_each_operand(job, "tee:", &parsed.operands, |word| {
        match stream(word.as_ref()) {
            Some(1) => streams.push(&job.stdout),
            Some(2) => streams.push(&job.stderr),
            _ => files
                .push((word.to_owned(), job.files().open(&file_path(job, word)?, purpose, 0o666)?)),
        }
        Ok(())
    })?;
    chunks(job.input(), |chunk| {
        files.retain_mut(|(word, file)| {
            let written = file.write_all(chunk).inspect_err(|error| {
                job.print_error(&format!("tee: {word}: {}", notice::reason(error)));
                status = 1;
            });
            written.is_ok()
        });
        streams.iter().try_for_each(|stream| write_all(stream, chunk)).map(|()| true)
    })?;
    Ok(status)
}

/// The host's `yes` would have no limit.
pub fn yes(job: &Job, args: &[String]) -> io::Result<i32> {
    let args = Options::parse(args, "", &[])?.allow_only("")?.operands;
    let line = if args.is_empty() { "y\n".into() } else { args.join(" ") + "\n" };
    let lines = escape::decode(line.repeat(1 + 4096 / line.len()));
    for _ in 0..ENDLESS_BYTES / lines.len() {
        job.write(&lines)?;
    }
    Err(too_long())
}

fn too_long() -> io::Error {
    unsupported("taking over 64 MiB from an endless source")
}
