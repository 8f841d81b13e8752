//! Wraps those of bashkit's builtins that need a step first: `cd` asks for a permit, and `read`
//! takes its input from a real stream.

use std::io;
use std::sync::{Arc, Weak};

use bashkit::{
    Builtin, BuiltinContext, Error, ExecResult, ExecutionPlan, Result, StreamData, SubCommand,
    async_trait,
};

use super::Shell;
use super::dispatch::BUNDLED;
use crate::job::Job;
use crate::{escape, notice};

pub fn register(shell: &Arc<Shell>) {
    wrap(shell, &["cd", "mapfile", "pushd", "read", "readarray"]);
}

/// Tells the view the umask of the subshell that redirects, and lets earlier output out first, since
/// bashkit queues the two streams apart. It slows each of these, so only a script that needs it pays.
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
        shell.umask(context);
        let mut stdin = context.stdin.cloned();
        match self.name {
            "cd" | "pushd" if !may_enter(&shell, context) => return Ok(None),
            "read" | "mapfile" | "readarray" if stdin.is_none() => {
                let record = ReadExtent::of(self.name, context.args);
                let job = Job { stdin: shell.inherited_input(context)?, ..shell.job.clone() };
                match record.take_in_time(job).await? {
                    Some(data) => stdin = data,
                    None => return Ok(None),
                }
            }
            "echo" | "printf" => tokio::task::yield_now().await,
            _ => {}
        }
        let name = format!("{BUNDLED}{}", self.name);
        let command =
            SubCommand { name, args: context.args.to_vec(), stdin, assignments: Vec::new() };
        Ok(Some(ExecutionPlan::Batch { commands: vec![command] }))
    }

    /// bashkit calls this only if `execution_plan` gave no plan: the folder was denied, or the read
    /// timed out.
    async fn execute(&self, context: BuiltinContext<'_>) -> Result<ExecResult> {
        Ok(match self.name {
            "cd" | "pushd" => {
                let folder = context.args.last().map_or("", String::as_str);
                ExecResult::err(format!("bash: {}: {folder}: Permission denied\n", self.name), 1)
            }
            _ => ExecResult::with_code(String::new(), TIMED_OUT),
        })
    }
}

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
    pub reads_other_descriptor: bool,
}

impl Default for ReadExtent {
    fn default() -> Self {
        Self {
            end: Some(b'\n'),
            characters: None,
            is_raw: false,
            seconds: None,
            reads_other_descriptor: false,
        }
    }
}

impl ReadExtent {
    fn of(name: &str, args: &[String]) -> Self {
        let mut record = Self { end: (name == "read").then_some(b'\n'), ..Self::default() };
        let valued = if name == "read" { "adinNptu" } else { "CcdnOsu" };
        let Ok(parsed) = crate::options::Options::parse(args, valued, &[]) else { return record };
        for (option, value) in &parsed.options {
            match (name, option.as_str()) {
                (_, "u") => record.reads_other_descriptor = value != "0",
                ("read", "r") => record.is_raw = true,
                ("read", "d") => record.end = Some(value.bytes().next().unwrap_or(0)),
                ("read", "n") => record.characters = value.parse().ok(),
                ("read", "N") => {
                    record.end = None;
                    record.characters = value.parse().ok();
                }
                ("read", "t") => record.seconds = value.parse().ok(),
                _ => {}
            }
        }
        record
    }

    /// Returns `None` on a timeout, and `Some(None)` if the builtin reads something other than standard input.
    async fn take_in_time(self, mut job: Job) -> Result<Option<Option<StreamData>>> {
        if self.reads_other_descriptor {
            return Ok(Some(None));
        }
        job.stop = job.stop.child();
        let stop = super::bridge::StopOnDrop(job.stop.clone());
        let wait = self.seconds.and_then(|it| std::time::Duration::try_from_secs_f64(it).ok());
        let taken = tokio::task::spawn_blocking(move || self.take(&job));
        let wait = wait.unwrap_or(super::FOREVER).clamp(crate::poll::POLL_INTERVAL, super::FOREVER);
        let Ok(taken) = tokio::time::timeout(wait, taken).await else { return Ok(None) };
        drop(stop);
        let bytes = taken.map_err(|_| Error::Cancelled)?.unwrap_or_else(|error| {
            notice::say(&format!("read: {}", notice::reason(&error)));
            Vec::new()
        });
        Ok(Some(Some(escape::encode(&bytes).into())))
    }

    pub fn take(&self, job: &Job) -> io::Result<Vec<u8>> {
        if self.end.is_none() && self.characters.is_none() {
            return crate::files::read_whole(job.input());
        }
        let mut bytes = Vec::new();
        let mut byte = [0];
        let mut is_escaped = false;
        let is_enough = |bytes: &[u8], wanted| {
            bytes.len() >= wanted
                && escape::encode(&escape::CharacterSplitter::default().next(bytes)).chars().count()
                    >= wanted
        };
        while !self.characters.is_some_and(|wanted| is_enough(&bytes, wanted))
            && job.read(&mut byte)? == 1
        {
            bytes.extend(byte);
            if self.end.is_some_and(|end| byte == [end]) && !is_escaped {
                break;
            }
            is_escaped = !self.is_raw && !is_escaped && byte == *b"\\";
        }
        Ok(bytes)
    }
}
