//! Utilities that run a command or show its environment (`env`, `printenv`, `nohup`, `timeout`,
//! `which`), and `sleep`.

use std::io;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::command;
use crate::files::is_folder;
use crate::job::{self, Job};
use crate::notice::unsupported;
use crate::options::Options;
use crate::poll::POLL_INTERVAL;

const TIMED_OUT: i32 = 124;

fn launch(job: &Job, words: &[String]) -> io::Result<i32> {
    let (typed, args) = words.split_first().ok_or_else(|| io::Error::other("missing operand"))?;
    Ok(command::run(job, None, typed, args))
}

pub fn env(job: &Job, args: &[String]) -> io::Result<i32> {
    let longs = ["--chdir:C", "--ignore-environment:i", "--null:0", "--unset:u"];
    let parsed = Options::leading(args, "Cu", &longs)?.allow_only("0Ciu")?;
    let mut job = job.clone();
    let mut words = parsed.operands.iter().peekable();
    if words.next_if(|word| *word == "-").is_some() || parsed.has("i") {
        job.env.clear();
    }
    for (_, name) in parsed.options.iter().filter(|(option, _)| option == "u") {
        if name.is_empty() || name.contains('=') {
            return Err(io::Error::other(format!("cannot unset '{name}'")));
        }
        job.env.remove(name);
    }
    while let Some((name, value)) = words.peek().and_then(|word| word.split_once('=')) {
        job.env.insert(name.into(), value.into());
        words.next();
    }
    if let Some(folder) = parsed.value("C") {
        job.cwd = job.path(folder);
        if !is_folder(&job.files().stat(&job.cwd, true)?) {
            return Err(rustix::io::Errno::NOTDIR.into());
        }
        job.files().enter(&job.cwd)?;
    }
    let words: Vec<String> = words.cloned().collect();
    if !words.is_empty() && parsed.has("0") {
        return Err(io::Error::other("cannot specify -0 with a command"));
    } else if !words.is_empty() {
        return launch(&job, &words);
    } else if parsed.has("C") {
        return Err(io::Error::other("must specify a command with -C"));
    }
    let end = if parsed.has("0") { '\0' } else { '\n' };
    job.env.iter().try_for_each(|(name, value)| job.print(&format!("{name}={value}{end}")))?;
    Ok(0)
}

pub fn printenv(job: &Job, args: &[String]) -> io::Result<i32> {
    let names = Options::parse(args, "", &[])?.allow_only("")?.operands;
    if names.is_empty() {
        return env(job, &[]);
    }
    for value in names.iter().filter_map(|name| job.env.get(name)) {
        job.print(&format!("{value}\n"))?;
    }
    Ok(i32::from(names.iter().any(|name| !job.env.contains_key(name))))
}

/// Only runs the command. No job outlives its shell, and the shell says so when it stops one.
pub fn nohup(job: &Job, args: &[String]) -> io::Result<i32> {
    launch(job, &Options::leading(args, "", &[])?.allow_only("")?.operands)
}

pub fn which(job: &Job, args: &[String]) -> io::Result<i32> {
    let parsed = Options::parse(args, "", &[])?.allow_only("as")?;
    let mut status = 0;
    for name in &parsed.operands {
        let found =
            command::search(job, job.variable("PATH"), name).filter(|_| !name.contains('/'));
        let mut found: Vec<_> = found.take(if parsed.has("a") { usize::MAX } else { 1 }).collect();
        let is_program = || {
            let found = job.files().stat(&job.path(name), true);
            found.is_ok_and(|found| found.mode & 0o111 != 0 && !is_folder(&found))
        };
        if found.is_empty()
            && (job.process.embedded.contains(name) || (name.contains('/') && is_program()))
        {
            found.push(name.clone());
        }
        status |= i32::from(found.is_empty());
        if !parsed.has("s") {
            for path in &found {
                job.print(&format!("{path}\n"))?;
            }
        }
    }
    Ok(status)
}

fn interval(text: &str) -> io::Result<Duration> {
    let units = [('s', 1.0), ('m', 60.0), ('h', 3600.0), ('d', 86400.0)];
    let suffixed =
        units.iter().find_map(|(suffix, unit)| Some((text.strip_suffix(*suffix)?, *unit)));
    let (number, unit) = suffixed.unwrap_or((text, 1.0));
    match number.parse::<f64>() {
        Ok(number) if number >= 0.0 => {
            Ok(Duration::try_from_secs_f64(number * unit).unwrap_or(Duration::MAX))
        }
        _ => Err(io::Error::other(format!("invalid time interval '{text}'"))),
    }
}

pub fn sleep(job: &Job, args: &[String]) -> io::Result<i32> {
    if args.is_empty() {
        return Err(io::Error::other("missing operand"));
    }
    let began = Instant::now();
    let mut total = Duration::ZERO;
    for word in args {
        total = total.saturating_add(interval(word)?);
    }
    while let Some(left) = total.checked_sub(began.elapsed()) {
        job.stop.check()?;
        std::thread::sleep(left.min(POLL_INTERVAL));
    }
    Ok(0)
}

pub fn timeout(job: &Job, args: &[String]) -> io::Result<i32> {
    let parsed = Options::leading(args, "ks", &["--kill-after:k", "--signal:s"])?;
    let parsed = parsed.allow_only("ks --foreground --preserve-status")?;
    let name = parsed.value("s").unwrap_or("TERM");
    let signals = [
        ("HUP", Signal::HUP),
        ("INT", Signal::INT),
        ("KILL", Signal::KILL),
        ("QUIT", Signal::QUIT),
        ("TERM", Signal::TERM),
    ];
    let is_named = |(known, signal): &&(&str, Signal)| {
        *known == name.trim_start_matches("SIG") || name.parse() == Ok(signal.as_raw())
    };
    let (_, signal) = signals.iter().find(is_named).ok_or_else(|| unsupported(name))?;
    let grace = parsed.value("k").map(interval).transpose()?;
    let (limit, words) =
        parsed.operands.split_first().ok_or_else(|| io::Error::other("missing operand"))?;
    let limit = Some(interval(limit)?).filter(|limit| !limit.is_zero());

    let stop = job.stop.child();
    let words = words.to_vec();
    let timed = Job { stop: stop.clone(), ..job.clone() };
    let (report, ended) = mpsc::channel();
    job::thread(move || report.send(launch(&timed, &words)))?;
    if let Ok(status) = ended.recv_timeout(limit.unwrap_or(Duration::MAX)) {
        return status;
    }
    stop.send(signal.as_raw());
    let status = ended.recv_timeout(grace.unwrap_or(command::KILL_GRACE)).or_else(|_| {
        stop.send(Signal::KILL.as_raw());
        // A utility in an endless loop is left behind, where it can reach nothing.
        ended.recv_timeout(Duration::from_secs(1))
    });
    let is_killed =
        *signal == Signal::KILL || (grace.is_some() && stop.signal() != Some(signal.as_raw()));
    if is_killed || parsed.has("--preserve-status") {
        status.unwrap_or(Ok(128 + Signal::KILL.as_raw()))
    } else {
        Ok(TIMED_OUT)
    }
}
