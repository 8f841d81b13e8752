//! `xargs`. bashkit's gives only its last command's status, and runs one at a time.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Mutex};

use bulkhead_proto::lock;

use crate::files::read_whole;
use crate::job::{self, FAILED, Job};
use crate::notice::unsupported;
use crate::options::Options;
use crate::{command, escape};

const LINE_BYTES: usize = 128 << 10;
const MOST_AT_ONCE: usize = 32;
const SOME_FAILED: i32 = 123;

pub fn xargs(job: &Job, args: &[String]) -> io::Result<i32> {
    #[rustfmt::skip]
    let longs = [
        "--arg-file:a", "--delimiter:d", "--max-args:n", "--max-procs:P", "--no-run-if-empty:r",
        "--null:0", "--verbose:t",
    ];
    let mut parsed = Options::leading(args, "ILPadn", &longs)?.allow_only("0ILPadnrt")?;
    if parsed.operands.is_empty() {
        parsed.operands.push("echo".into());
    }
    let input = match parsed.value("a") {
        Some(file) => job.files().read(&job.path(file))?,
        None => read_whole(job.input())?,
    };
    let lines = commands(&parsed, &escape::encode(&input))?;
    let at_once = match number(&parsed, "P")? {
        Some(0) => MOST_AT_ONCE,
        given => given.unwrap_or(1).min(MOST_AT_ONCE),
    };
    let job = Job { stdin: Arc::new(File::open("/dev/null")?), ..job.clone() };
    let shared = Arc::new((job, Mutex::new(lines.into_iter()), AtomicI32::new(0)));
    let is_shown = parsed.has("t");
    let workers = (0..at_once).map(|_| {
        let shared = shared.clone();
        job::thread(move || {
            let (job, lines, worst) = &*shared;
            let next = || {
                let line = lock(lines).next();
                if worst.load(Ordering::SeqCst) <= SOME_FAILED { line } else { None }
            };
            while let Some(line) = next() {
                let Some((typed, args)) = line.split_first() else { continue };
                if is_shown {
                    job.print_error(&line.join(" "));
                }
                let status = match command::run(job, None, typed, args) {
                    status @ (0 | 126 | 127) => status,
                    255 => 124,
                    128.. => FAILED,
                    _ => SOME_FAILED,
                };
                worst.fetch_max(status, Ordering::SeqCst);
            }
        })
    });
    for worker in workers.collect::<io::Result<Vec<_>>>()? {
        worker.join().map_err(|_| io::Error::other("a command failed unexpectedly"))?;
    }
    Ok(shared.2.load(Ordering::SeqCst))
}

fn number(parsed: &Options, option: &str) -> io::Result<Option<usize>> {
    parsed.value(option).map(str::parse).transpose().map_err(io::Error::other)
}

/// Turns the input into the command lines to run.
fn commands(parsed: &Options, input: &str) -> io::Result<Vec<Vec<String>>> {
    let end = match parsed.last("0d") {
        None => None,
        Some(("0", _) | (_, "\\0")) => Some('\0'),
        Some((_, "\\n")) => Some('\n'),
        Some((_, "\\t")) => Some('\t'),
        Some((_, other)) => Some(other.parse().map_err(|_| unsupported("this delimiter"))?),
    };
    let mut lines: Vec<Vec<String>> = match end {
        Some(end) => input.split_terminator(end).map(|item| vec![item.into()]).collect(),
        None => input
            .split('\n')
            .map(|line| words(line, !parsed.has("I")))
            .collect::<io::Result<_>>()?,
    };
    lines.retain(|line| !line.is_empty());
    let start = &parsed.operands;
    if let Some(mark) = parsed.value("I") {
        let filled = |item: String| start.iter().map(|word| word.replace(mark, &item)).collect();
        return Ok(lines.into_iter().flatten().map(filled).collect());
    }
    if !parsed.has("L") {
        lines = lines.into_iter().flatten().map(|item| vec![item]).collect();
    }
    let most = number(parsed, "Ln")?.unwrap_or(usize::MAX);
    let mut all = Vec::<Vec<String>>::new();
    let mut taken = 0;
    let mut bytes = 0;
    for line in lines {
        let length: usize = line.iter().map(|item| item.len() + 1).sum();
        if all.is_empty() || taken >= most || bytes + length > LINE_BYTES {
            all.push(start.clone());
            taken = 0;
            bytes = 0;
        }
        taken += 1;
        bytes += length;
        if let Some(last) = all.last_mut() {
            last.extend_from_slice(&line);
        }
    }
    if all.is_empty() && !parsed.has("r") {
        all.push(start.clone());
    }
    Ok(all)
}

/// Removes a line's quoting, and also cuts it at blanks if it `splits`.
fn words(line: &str, splits: bool) -> io::Result<Vec<String>> {
    let mut words = Vec::new();
    let mut word = None::<String>;
    let mut quote = None;
    let mut characters = line.trim_start_matches([' ', '\t']).chars();
    while let Some(character) = characters.next() {
        match (quote, character) {
            (Some(open), _) if open == character => quote = None,
            (None, '"' | '\'') => {
                quote = Some(character);
                word.get_or_insert_default();
            }
            (None, '\\') => word.get_or_insert_default().extend(characters.next()),
            (None, ' ' | '\t') if splits => words.extend(word.take()),
            _ => word.get_or_insert_default().push(character),
        }
    }
    words.extend(word);
    if quote.is_some() {
        return Err(io::Error::other("unmatched quote; use -0 to take quotes as they are"));
    }
    Ok(words)
}
