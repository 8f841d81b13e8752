//! `xargs`. bashkit's gives only its last command's status, and runs one at a time.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Mutex};

use bulkhead_proto::lock;

use crate::files::read_whole;
use crate::job::{self, FAILED, Job, NOT_FOUND, REFUSED};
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
    if ["I", "L", "n"].iter().filter(|option| parsed.has(option)).count() > 1 {
        // `-n1` adds nothing to `-I`, and is often written with it.
        if parsed.has("L") || parsed.value("n") != Some("1") {
            return Err(unsupported("more than one of -I, -L and -n"));
        }
    }
    if parsed.options.iter().any(|(option, value)| matches!(&**option, "L" | "n") && value == "0") {
        return Err(io::Error::other("the value of -L or -n must be at least 1"));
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
                let status = own_status(job, typed, command::run(job, None, typed, args));
                worst.fetch_max(status, Ordering::SeqCst);
            }
        })
    });
    for worker in workers.collect::<io::Result<Vec<_>>>()? {
        worker.join().map_err(|_| io::Error::other("a command failed unexpectedly"))?;
    }
    Ok(shared.2.load(Ordering::SeqCst))
}

/// Returns the status of `xargs` after a command's. One above `SOME_FAILED` ends it.
fn own_status(job: &Job, typed: &str, status: i32) -> i32 {
    let exists = || {
        job.process.embedded.contains(typed)
            || command::search(job, job.variable("PATH"), typed).next().is_some()
            || (typed.contains('/') && job.files().quietly().stat(&job.path(typed), true).is_ok())
    };
    let own = match status {
        0 => return 0,
        NOT_FOUND if !exists() => return NOT_FOUND,
        REFUSED => REFUSED,
        255 => 124,
        // A command that a signal has killed cannot be told from one that exits with such a status.
        129..=159 => FAILED,
        _ => return SOME_FAILED,
    };
    job.print_error(&format!("xargs: {typed}: ended with status {status}; aborting"));
    own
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
        None if input.contains('\0') => {
            return Err(io::Error::other("the input has a NUL; use -0"));
        }
        None => split(input, parsed)?,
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

/// Cuts the input into lines of words, and removes their quoting. With `-I` a line is one word.
fn split(input: &str, parsed: &Options) -> io::Result<Vec<Vec<String>>> {
    let splits = !parsed.has("I");
    let mut lines = Vec::new();
    let mut words = Vec::new();
    let mut word = None::<String>;
    let mut quote = None;
    let mut characters = input.chars();
    while let Some(character) = characters.next() {
        match (quote, character) {
            (Some(_), '\n') => break,
            (Some(open), _) if open == character => quote = None,
            (None, '"' | '\'') => {
                quote = Some(character);
                word.get_or_insert_default();
            }
            (None, '\\') => word.get_or_insert_default().extend(characters.next()),
            (None, ' ' | '\t') if splits || word.is_none() => words.extend(word.take()),
            // A line that ends in a blank goes on in the next.
            (None, '\n') if word.is_none() => {}
            (None, '\n') => {
                words.extend(word.take());
                lines.push(std::mem::take(&mut words));
            }
            (None, '\r' | '\x0b' | '\x0c') if word.is_none() => {}
            _ => word.get_or_insert_default().push(character),
        }
    }
    if quote.is_some() {
        return Err(io::Error::other("unmatched quote; use -0 to take quotes as they are"));
    }
    words.extend(word);
    lines.push(words);
    Ok(lines)
}
