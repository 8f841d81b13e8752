//! Joins a command's real pipes to bashkit's streams, and escapes what crosses.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use bashkit::{
    Builtin, BuiltinContext, BuiltinRegistry, Command, CommandContext, CommandInput, CommandOutput,
    CommandStatus, Error, ExecResult, ExecutionPlan, Result, async_trait,
};
use rustix::process::Signal;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;

use super::Shell;
use crate::escape::{self, Whole};
use crate::job::{self, CHUNK, FAILED, Job, Stop, lock};

/// Names the pipe of the compound stage that a command is in. As a variable it ends with the
/// stage's subshell, and bashkit hides a name that begins so.
const PIPE_VARIABLE: &str = "_ULIMIT_bulkhead_pipe";
/// More than a pipe holds. What a finished command's descendants go on writing is not awaited.
const LEFT_IN_PIPE: usize = 1 << 20;

#[derive(Default)]
pub struct OwnedPipes {
    made: u64,
    open: BTreeMap<String, (Arc<File>, JoinHandle<()>)>,
}

impl Shell {
    /// Standard input, for a command to which bashkit gives none.
    pub fn inherited_input(&self, context: &BuiltinContext<'_>) -> io::Result<Arc<File>> {
        let Some(key) = context.variables.get(PIPE_VARIABLE) else {
            return Ok(self.job.stdin.clone());
        };
        lock(&self.pipes).open.get(key).map_or_else(nothing, |(pipe, _)| Ok(pipe.clone()))
    }

    /// Also tells the view, which makes the files of redirections.
    pub fn umask(&self, context: &BuiltinContext<'_>) -> u32 {
        let set = context.variables.get("_UMASK").and_then(|mask| u32::from_str_radix(mask, 8).ok());
        let umask = set.unwrap_or(self.job.umask);
        self.view.set_umask(umask);
        umask
    }
}

fn nothing() -> io::Result<Arc<File>> {
    File::open("/dev/null").map(Arc::new)
}

/// Only a [`Command`] is given streams, and only a [`Builtin`] the shell's variables.
async fn with_streams(
    context: BuiltinContext<'_>,
    command: impl Command + 'static,
) -> Result<ExecResult> {
    let registry = BuiltinRegistry::new();
    registry.insert_command("bash", command);
    registry.lookup("bash").ok_or(Error::Cancelled)?.execute(context).await
}

/// Makes a compound stage's pipe a real one, for its commands to share.
pub struct OwnPipe(pub Weak<Shell>);

#[async_trait]
impl Builtin for OwnPipe {
    fn streams_io(&self) -> bool {
        true
    }

    async fn execute(&self, context: BuiltinContext<'_>) -> Result<ExecResult> {
        let shell = self.0.upgrade().ok_or(Error::Cancelled)?;
        if context.stdin.is_some() {
            return Ok(ExecResult::default());
        }
        let key = {
            let mut pipes = lock(&shell.pipes);
            // The stage's end is not seen, but a spent pipe reads as a missing one does.
            let is_spent = |pipe: &File| rustix::io::ioctl_fionread(pipe) == Ok(0);
            pipes.open.retain(|_, (pipe, filler)| !filler.is_finished() || !is_spent(pipe));
            pipes.made += 1;
            pipes.made.to_string()
        };
        context.variables.insert(PIPE_VARIABLE.into(), key.clone());
        with_streams(context, Owning { shell, key }).await
    }
}

struct Owning {
    shell: Arc<Shell>,
    key: String,
}

#[async_trait]
impl Command for Owning {
    async fn execute(&self, context: CommandContext<'_>) -> Result<CommandStatus> {
        let (pipe, sender) = input_pipe()?;
        let filler = tokio::spawn(fill(sender, Vec::new(), context.stdin));
        lock(&self.shell.pipes).open.insert(self.key.clone(), (pipe, filler));
        Ok(CommandStatus::success())
    }
}

pub enum Naming {
    Own(String),
    /// The first argument is the name.
    Given,
    /// The first argument is the file that bashkit found.
    Found,
}

/// A command that is no builtin.
pub struct External {
    pub shell: Weak<Shell>,
    pub naming: Naming,
}

#[async_trait]
impl Builtin for External {
    fn streams_io(&self) -> bool {
        true
    }

    /// This is the last call before the redirections are opened.
    async fn execution_plan(&self, context: &BuiltinContext<'_>) -> Result<Option<ExecutionPlan>> {
        let shell = self.shell.upgrade().ok_or(Error::Cancelled)?;
        shell.umask(context);
        shell.view.release();
        Ok(None)
    }

    async fn execute(&self, context: BuiltinContext<'_>) -> Result<ExecResult> {
        let shell = self.shell.upgrade().ok_or(Error::Cancelled)?;
        let searched = context.variables.get("PATH").or(context.env.get("PATH")).cloned();
        let (typed, args) = match (&self.naming, context.args.split_first()) {
            (Naming::Own(name), _) => (name.as_str(), context.args),
            (Naming::Found, Some((file, args))) => {
                let (folder, name) = file.rsplit_once('/').unwrap_or_default();
                let mut folders = searched.iter().flat_map(|searched| searched.split(':'));
                let first = crate::command::search(&shell.job, searched.as_deref(), name).next();
                let is_searched = folders.any(|it| it == folder) && first.as_ref() == Some(file);
                (if is_searched { name } else { file.as_str() }, args)
            }
            (_, Some((name, args))) => (name.as_str(), args),
            (_, None) => return Ok(ExecResult::default()),
        };
        let mut job = Job {
            process: shell.job.process.clone(),
            env: context.env.iter().map(|(name, value)| (name.clone(), value.clone())).collect(),
            cwd: escape::path(&*context.cwd),
            umask: shell.umask(&context),
            depth: shell.job.depth,
            stdin: shell.inherited_input(&context)?,
            stdout: shell.job.stdout.clone(),
            stderr: shell.job.stderr.clone(),
            stop: shell.job.stop.child(),
        };
        if context.stdin.is_some() {
            job.stdin = nothing()?;
        }
        let running = Running { job, searched, typed: typed.to_owned(), args: args.to_vec() };
        let result = with_streams(context, running).await;
        shell.view.release();
        result
    }
}

struct Running {
    job: Job,
    searched: Option<String>,
    typed: String,
    args: Vec<String>,
}

/// bashkit ends a killed job by dropping it.
pub struct StopOnDrop(pub Stop);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.send(Signal::TERM.as_raw());
    }
}

#[async_trait]
impl Command for Running {
    async fn execute(&self, context: CommandContext<'_>) -> Result<CommandStatus> {
        let mut job = self.job.clone();
        // bashkit runs a pipe's reader before its writer, so an input that has ended already is
        // no pipe at all.
        let first = pin!(context.stdin.read_chunk()).poll(&mut Context::from_waker(Waker::noop()));
        let mut input = None;
        if let Some(first) = match first {
            Poll::Ready(chunk) => chunk?,
            Poll::Pending => Some(Vec::new()),
        } {
            let (pipe, sender) = input_pipe()?;
            job.stdin = pipe;
            input = Some(fill(sender, first, context.stdin.clone()));
        }
        let (stdout, stderr);
        (job.stdout, stdout) = output_pipe()?;
        (job.stderr, stderr) = output_pipe()?;

        let _stop = StopOnDrop(job.stop.clone());
        let (report, status) = oneshot::channel();
        let (searched, typed, args) = (self.searched.clone(), self.typed.clone(), self.args.clone());
        job::thread(move || {
            let status = crate::command::run(&job, searched.as_deref(), &typed, &args);
            drop(job);
            report.send(status)
        })?;
        let (end, ended) = watch::channel(false);
        let status = async {
            let filled = async {
                if let Some(input) = input {
                    input.await;
                }
                std::future::pending().await
            };
            let status = tokio::select! { biased; status = status => status, never = filled => never };
            end.send_replace(true);
            status.unwrap_or(FAILED)
        };
        let (status, out, err) = tokio::join!(
            biased;
            status,
            empty(stdout, &context.stdout, ended.clone()),
            empty(stderr, &context.stderr, ended),
        );
        match out.and(err) {
            // The command met the same error, and its status is its own answer to it.
            Err(Error::Io(error)) if error.kind() == io::ErrorKind::BrokenPipe => {}
            carried => carried?,
        }
        Ok(CommandStatus::with_code(status))
    }
}

fn input_pipe() -> io::Result<(Arc<File>, Sender)> {
    let (reader, writer) = io::pipe()?;
    Ok((Arc::new(OwnedFd::from(reader).into()), Sender::from_owned_fd(writer.into())?))
}

fn output_pipe() -> io::Result<(Arc<File>, Receiver)> {
    let (reader, writer) = io::pipe()?;
    Ok((Arc::new(OwnedFd::from(writer).into()), Receiver::from_owned_fd(reader.into())?))
}

async fn fill(mut pipe: Sender, first: Vec<u8>, input: CommandInput) {
    let mut whole = Whole::default();
    let mut piece = whole.next(&first);
    while pipe.write_all(&escape::decode(piece)).await.is_ok() {
        match input.read_chunk().await {
            Ok(Some(chunk)) => piece = whole.next(&chunk),
            _ => {
                let _ = pipe.write_all(&whole.next(&[])).await;
                return;
            }
        }
    }
}

async fn empty(pipe: Receiver, to: &CommandOutput, mut ended: watch::Receiver<bool>) -> Result<()> {
    let (mut whole, mut buffer, mut left) = (Whole::default(), vec![0; CHUNK], LEFT_IN_PIPE);
    loop {
        let has_ended = *ended.borrow();
        // Once it has ended, the kernel is asked: tokio may not have heard of the last bytes.
        let read = match has_ended {
            true => rustix::io::read(&pipe, &mut buffer).unwrap_or(0),
            false => match pipe.try_read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    tokio::select! { _ = pipe.readable() => {}, _ = ended.changed() => {} }
                    continue;
                }
                read => read?,
            },
        };
        let text = escape::encode(&whole.next(buffer.get(..read).unwrap_or_default()));
        let mut rest = text.as_str();
        while !rest.is_empty() {
            // bashkit would cut a longer write to a file, perhaps inside an escape.
            let (piece, after) = rest.split_at(rest.floor_char_boundary(4096));
            to.write_all(piece.as_bytes()).await?;
            rest = after;
        }
        left = left.saturating_sub(if has_ended { read } else { 0 });
        if read == 0 || left == 0 {
            return Ok(());
        }
    }
}
