//! Wraps those of bashkit's builtins that need a step first: `cd` asks for a permit, and `read`
//! takes its input from a real stream.

use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bashkit::{
    Builtin, BuiltinContext, Error, ExecResult, ExecutionPlan, Result, StreamData, SubCommand,
    async_trait,
};
use rustix::event::PollFlags;

use super::Shell;
use super::bridge::exit;
use super::builtins::SimpleBuiltin;
use super::dispatch::BUNDLED;
use super::steps::process_of;
use crate::job::Job;
use crate::options::Options;
use crate::poll::{POLL_INTERVAL, is_ready};
use crate::{escape, notice};

pub fn register(shell: &Arc<Shell>) {
    wrap(shell, &["cd", "mapfile", "pushd", "read", "readarray"]);
    let status =
        |_: &Shell, context: BuiltinContext<'_>| context.args.concat().parse().unwrap_or(1);
    let forget = |_: &Shell, context: BuiltinContext<'_>| {
        context.variables.remove(&context.args.concat());
        0
    };
    shell.names.registry.insert(FORGET, Arc::new(SimpleBuiltin(Arc::downgrade(shell), forget)));
    shell.names.registry.insert(STATUS, Arc::new(SimpleBuiltin(Arc::downgrade(shell), status)));
}

/// Lets the builtins that a loop may consist of end a doomed process. It slows them, so only a
/// script that has such a process pays.
pub fn wrap_printers(shell: &Arc<Shell>) {
    wrap(shell, &[":", "echo", "printf", "true"]);
}

fn wrap(shell: &Arc<Shell>, names: &[&'static str]) {
    for name in names {
        shell
            .names
            .registry
            .insert(*name, Arc::new(Wrapped { shell: Arc::downgrade(shell), name }));
    }
}

struct Wrapped {
    shell: Weak<Shell>,
    name: &'static str,
}

#[async_trait]
impl Builtin for Wrapped {
    async fn execution_plan(&self, context: &BuiltinContext<'_>) -> Result<Option<ExecutionPlan>> {
        let shell = self.shell.upgrade().ok_or(Error::Cancelled)?;
        let id = process_of(context);
        let (mut args, mut stdin) = (context.args.to_vec(), None);
        match self.name {
            _ if shell.doom(id).is_some() => return Ok(None),
            "cd" | "pushd" if !may_enter(&shell, context) => return Ok(None),
            "read" | "mapfile" | "readarray" => {
                let extent = ReadExtent::of(self.name, &mut args);
                match shell.watched(id, extent.take_in_time(&shell, id)).await {
                    Ok(bytes) => stdin = Some(StreamData::from(escape::encode(&bytes))),
                    Err(error) => {
                        let status = failure(&shell, id, self.name, &error).await;
                        let args = vec![status.to_string()];
                        return Ok(Some(run(&shell, context, STATUS.into(), args, None)));
                    }
                }
            }
            _ => {}
        }
        let array = match self.name {
            "read" => args.iter().skip_while(|word| *word != "-a").nth(1),
            "mapfile" | "readarray" if !args.iter().any(|word| word == "-O") => args.last(),
            _ => None,
        };
        let array = array.filter(|name| context.variables.contains_key(*name)).cloned();
        let mut plan = run(&shell, context, format!("{BUNDLED}{}", self.name), args, stdin);
        if let (Some(array), ExecutionPlan::Batch { commands }) = (array, &mut plan) {
            let (name, args) = (FORGET.into(), vec![array]);
            commands.insert(0, SubCommand { name, args, stdin: None, assignments: Vec::new() });
        }
        Ok(Some(plan))
    }

    /// bashkit calls this only if `execution_plan` gave no plan: the process is doomed, or the folder
    /// was denied.
    async fn execute(&self, context: BuiltinContext<'_>) -> Result<ExecResult> {
        let shell = self.shell.upgrade().ok_or(Error::Cancelled)?;
        if let Some(status) = shell.doom(process_of(&context)) {
            return Ok(exit(status));
        }
        let folder = context.args.last().map_or("", String::as_str);
        Ok(ExecResult::err(format!("bash: {}: {folder}: Permission denied\n", self.name), 1))
    }
}

/// A plan that runs one command.
pub fn run(
    shell: &Shell,
    context: &BuiltinContext<'_>,
    name: String,
    args: Vec<String>,
    stdin: Option<StreamData>,
) -> ExecutionPlan {
    let _ = shell.with(process_of(context), |process| process.is_wrapping = true);
    ExecutionPlan::Batch {
        commands: vec![SubCommand { name, args, stdin, assignments: Vec::new() }],
    }
}

/// Reports an input that could not be read, and returns the builtin's status.
async fn failure(shell: &Shell, id: i64, name: &str, error: &io::Error) -> i32 {
    if error.kind() == io::ErrorKind::TimedOut {
        return TIMED_OUT;
    }
    shell.complain(id, &format!("bash: {name}: {}\n", notice::reason(error))).await;
    1
}

/// Drops the plain value of a variable, which would hide the array that `mapfile` makes of it.
const FORGET: &str = "bulkhead-forget";
/// Returns the status in its argument.
pub const STATUS: &str = "bulkhead-status";
/// The status of a `read` that timed out, which is 128 plus SIGALRM.
const TIMED_OUT: i32 = 142;

/// Whether the policy lets `cd` enter its target. Any other failure is left for the builtin to
/// report.
fn may_enter(shell: &Shell, context: &BuiltinContext<'_>) -> bool {
    let variable = |name| context.variables.get(name).or(context.env.get(name));
    let target = match context.args.iter().find(|word| *word == "-" || !word.starts_with('-')) {
        None => variable("HOME"),
        Some(word) if word == "-" => variable("OLDPWD"),
        word => word,
    };
    let Some(target) = target else { return true };
    let path = escape::path(bashkit::normalize_path(&context.cwd.join(target)));
    let entered = shell.job.files().enter(&path);
    !entered.is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
}

/// How much of a real stream a builtin reads. The rest is left for the next command.
pub struct ReadExtent {
    /// The delimiter. Without one, all of the input is read.
    pub end: Option<u8>,
    pub characters: Option<usize>,
    pub is_raw: bool,
    pub seconds: Option<f64>,
    /// How many times the delimiter is read.
    pub records: usize,
    pub descriptor: i32,
}

impl Default for ReadExtent {
    fn default() -> Self {
        Self {
            end: Some(b'\n'),
            characters: None,
            is_raw: false,
            seconds: None,
            records: 1,
            descriptor: 0,
        }
    }
}

impl ReadExtent {
    /// Reads a builtin's options, and takes out of `args` those that only the reading needs.
    fn of(name: &str, args: &mut Vec<String>) -> Self {
        let is_read = name == "read";
        let mut extent = Self { is_raw: !is_read, ..Self::default() };
        extent.records = if is_read { 1 } else { usize::MAX };
        let valued = if is_read { "adinNptu" } else { "CcdnOsu" };
        let Ok(parsed) = Options::leading(args, valued, &[]) else { return extent };
        let mut skipped = 0;
        args.clear();
        for (option, value) in parsed.options {
            match (is_read, option.as_str()) {
                (_, "u") => extent.descriptor = value.parse().unwrap_or(-1),
                (_, "d") => extent.end = Some(value.bytes().next().unwrap_or(0)),
                (true, "r") => extent.is_raw = true,
                (true, "n") => extent.characters = value.parse().ok(),
                (true, "N") => (extent.end, extent.characters) = (None, value.parse().ok()),
                (true, "t") => extent.seconds = value.parse().ok(),
                (false, "n") if value != "0" => extent.records = value.parse().unwrap_or(0),
                (false, "s") => skipped = value.parse().unwrap_or(0),
                _ => {}
            }
            if option != "u" {
                args.push(format!("-{option}"));
                args.extend(valued.contains(&option).then_some(value));
            }
        }
        args.extend(parsed.operands);
        Self { records: extent.records.saturating_add(skipped), ..extent }
    }

    async fn take_in_time(self, shell: &Shell, id: i64) -> io::Result<Vec<u8>> {
        let stdin = shell.stream(id, self.descriptor)?.reader()?;
        if self.seconds == Some(0.0) {
            let is_ready = is_ready(&*stdin, PollFlags::IN, Duration::ZERO);
            return if is_ready { Ok(b"\n".into()) } else { Err(io::ErrorKind::TimedOut.into()) };
        }
        if stdin.metadata()?.is_file() {
            let mut file = BufReader::with_capacity(512, &*stdin);
            let bytes = self.take(&mut file)?;
            // This gives back what was read ahead.
            let used = file.stream_position()?;
            return file.seek(SeekFrom::Start(used)).map(|_| bytes);
        }
        let job = Job { stdin, stop: shell.job.stop.child(), ..shell.job.clone() };
        let _stop = super::bridge::StopOnDrop(job.stop.clone());
        let wait = self.seconds.and_then(|it| Duration::try_from_secs_f64(it).ok());
        let wait = wait.unwrap_or(super::FOREVER).clamp(POLL_INTERVAL, super::FOREVER);
        let taken = tokio::task::spawn_blocking(move || self.take(job.input()));
        tokio::time::timeout(wait, taken).await??
    }

    pub fn take(&self, mut input: impl Read) -> io::Result<Vec<u8>> {
        if self.records == usize::MAX {
            return crate::files::read_whole(input);
        }
        let (mut bytes, mut byte, mut records) = (Vec::new(), [0], 0);
        let (mut is_escaped, mut escapes) = (false, 0);
        let is_enough = |bytes: &[u8], wanted| {
            bytes.len() >= wanted
                && escape::encode(&escape::CharacterSplitter::default().next(bytes)).chars().count()
                    >= wanted
        };
        while records < self.records
            && !self.characters.is_some_and(|it| is_enough(&bytes, it.saturating_add(escapes)))
            && input.read(&mut byte)? == 1
        {
            bytes.extend(byte);
            records += usize::from(self.end.is_some_and(|end| byte == [end]) && !is_escaped);
            is_escaped = !self.is_raw && !is_escaped && byte == *b"\\";
            escapes += usize::from(is_escaped);
        }
        Ok(bytes)
    }
}
