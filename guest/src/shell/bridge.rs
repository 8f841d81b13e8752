//! Joins a command's real pipes to bashkit's streams, and escapes what crosses.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use bashkit::{
    Builtin, BuiltinContext, BuiltinRegistry, Command, CommandContext, CommandInput, CommandOutput,
    CommandStatus, ControlFlow, Error, ExecResult, ExecutionPlan, Result, async_trait,
};
use bulkhead_proto::lock;
use rustix::process::Signal;
use tempfile::NamedTempFile;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;

use super::Shell;
use crate::escape::{self, CharacterSplitter};
use crate::files::{read_whole, substitution};
use crate::job::{self, CHUNK, FAILED, Job};
use crate::stop::Stop;

/// Names the pipe of the compound stage that a command is in. As a variable it ends with the
/// stage's subshell, and bashkit hides a name that begins so.
pub const PIPE_VARIABLE: &str = "_ULIMIT_bulkhead_pipe";
/// The most that is read after a command has ended, which is more than a pipe holds. Whatever its
/// descendants go on writing is not awaited.
const LEFT_IN_PIPE: usize = 1 << 20;
const RETIRED_INPUTS: usize = 64;

/// The real inputs that the commands in a compound command share, by key.
#[derive(Default)]
pub struct OwnedPipes {
    last_key: u64,
    /// Each input, with the task that fills it if it is a pipe.
    open: BTreeMap<String, (Arc<File>, Option<JoinHandle<()>>)>,
    /// The files whose commands have ended, oldest first.
    retired: VecDeque<String>,
}

impl OwnedPipes {
    /// Returns an unused key, and drops the pipes that have been read to their end.
    pub fn fresh_key(&mut self) -> String {
        // bashkit does not report a stage's end. But a finished, empty pipe reads as a missing one
        // does.
        let is_empty = |pipe: &File| rustix::io::ioctl_fionread(pipe) == Ok(0);
        self.open.retain(|_, (pipe, filler)| {
            !filler.as_ref().is_some_and(JoinHandle::is_finished) || !is_empty(pipe)
        });
        self.last_key += 1;
        self.last_key.to_string()
    }

    pub fn insert(&mut self, key: &str, input: Arc<File>, filler: Option<JoinHandle<()>>) {
        self.open.insert(key.to_owned(), (input, filler));
    }

    /// Marks an input as finished. It is kept a while, for any background job that its command has started.
    pub fn retire(&mut self, key: &str) {
        self.retired.push_back(key.to_owned());
        if self.retired.len() > RETIRED_INPUTS
            && let Some(oldest) = self.retired.pop_front()
        {
            self.open.remove(&oldest);
        }
    }
}

impl Shell {
    /// Returns the standard input of a command to which bashkit gives none.
    pub fn inherited_input(&self, context: &BuiltinContext<'_>) -> io::Result<Arc<File>> {
        let Some(key) = context.variables.get(PIPE_VARIABLE) else {
            return Ok(self.job.stdin.clone());
        };
        self.input(key)
    }

    pub fn input(&self, key: &str) -> io::Result<Arc<File>> {
        lock(&self.pipes).open.get(key).map_or_else(dev_null, |(pipe, _)| Ok(pipe.clone()))
    }

    /// Returns the shell's umask, and passes it to the view, which creates the files of redirections.
    pub fn umask(&self, context: &BuiltinContext<'_>) -> u32 {
        let set =
            context.variables.get("_UMASK").and_then(|mask| u32::from_str_radix(mask, 8).ok());
        let umask = set.unwrap_or(self.job.umask);
        self.view.set_umask(umask);
        umask
    }
}

fn dev_null() -> io::Result<Arc<File>> {
    File::open("/dev/null").map(Arc::new)
}

/// Runs `command` from inside a builtin. Only a [`Command`] is given streams, and only a
/// [`Builtin`] the shell's variables, so what needs both takes two steps.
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
        let key = lock(&shell.pipes).fresh_key();
        context.variables.insert(PIPE_VARIABLE.into(), key.clone());
        with_streams(context, AdoptPipe { shell, key }).await
    }
}

/// The step of [`OwnPipe`] that has the streams.
struct AdoptPipe {
    shell: Arc<Shell>,
    key: String,
}

#[async_trait]
impl Command for AdoptPipe {
    async fn execute(&self, context: CommandContext<'_>) -> Result<CommandStatus> {
        let first = first_chunk(&context.stdin)?;
        let (pipe, sender) = input_pipe()?;
        let filler = tokio::spawn(fill_pipe(sender, first.unwrap_or_default(), context.stdin));
        lock(&self.shell.pipes).insert(&self.key, pipe, Some(filler));
        Ok(CommandStatus::success())
    }
}

/// Where an [`External`] finds the name of its command.
pub enum Naming {
    /// It was registered under this name.
    Own(String),
    /// The first argument is the name.
    Given,
    /// The first argument is the name, and the shell ends with the command, as for `exec`.
    Last,
    /// The first argument is the file that bashkit found.
    Found,
}

/// Stands in bashkit's registry for a command that is not a builtin, and runs it as a job.
pub struct External {
    pub shell: Weak<Shell>,
    pub naming: Naming,
}

#[async_trait]
impl Builtin for External {
    fn streams_io(&self) -> bool {
        true
    }

    /// bashkit calls this just before it opens the command's redirections.
    async fn execution_plan(&self, context: &BuiltinContext<'_>) -> Result<Option<ExecutionPlan>> {
        let shell = self.shell.upgrade().ok_or(Error::Cancelled)?;
        shell.umask(context);
        shell.view.release();
        shell.view.take_joined();
        Ok(None)
    }

    async fn execute(&self, context: BuiltinContext<'_>) -> Result<ExecResult> {
        let shell = self.shell.upgrade().ok_or(Error::Cancelled)?;
        let is_joined = shell.view.take_joined();
        let search_path = context.variables.get("PATH").or(context.env.get("PATH")).cloned();
        let (typed, args) = match (&self.naming, context.args.split_first()) {
            (Naming::Own(name), _) => (name.as_str(), context.args),
            (Naming::Found, Some((file, args))) => {
                let (folder, name) = file.rsplit_once('/').unwrap_or_default();
                let mut folders = search_path.iter().flat_map(|search_path| search_path.split(':'));
                let first = crate::command::search(&shell.job, search_path.as_deref(), name).next();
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
            command: shell.job.command,
            stdin: shell.inherited_input(&context)?,
            stdout: shell.job.stdout.clone(),
            stderr: shell.job.stderr.clone(),
            substitutions: shell.job.substitutions.clone(),
            stop: shell.job.stop.child(),
        };
        if context.stdin.is_some() {
            job.stdin = dev_null()?;
        }
        let empty = copy_substitutions(&context, &mut job).await?;
        let running = RunningCommand {
            job,
            search_path,
            typed: typed.to_owned(),
            args: args.to_vec(),
            is_joined,
        };
        let files = context.fs.clone();
        let result = with_streams(context, running).await;
        shell.view.release();
        let mut result = result?;
        for (path, copy) in empty {
            let written = escape::encode(&read_whole(copy.reopen()?)?);
            if !written.is_empty() {
                files.write_file(&path, written.as_bytes()).await?;
            }
        }
        if matches!(self.naming, Naming::Last) {
            result.control_flow = ControlFlow::Exit(result.exit_code);
        }
        Ok(result)
    }
}

/// bashkit keeps a process substitution in its own memory, so each that an argument names is copied
/// to a temporary file. Gives those that were empty, which may be for writing.
async fn copy_substitutions(
    context: &BuiltinContext<'_>,
    job: &mut Job,
) -> Result<Vec<(PathBuf, Arc<NamedTempFile>)>> {
    let mut empty = Vec::new();
    for named in context.args.iter().filter_map(|word| word.get(word.rfind("/dev/fd/")?..)) {
        let Some(number) = substitution(named.as_ref()) else { continue };
        let Ok(text) = context.fs.read_file(named.as_ref()).await else { continue };
        let copy = Arc::new(NamedTempFile::new()?);
        copy.reopen()?.write_all(&escape::decode(&text))?;
        if text.is_empty() {
            empty.push((named.into(), copy.clone()));
        }
        job.substitutions.insert(number, copy);
    }
    Ok(empty)
}

/// The step of [`External`] that has the streams. It runs the job on a thread, and copies its input
/// and output.
struct RunningCommand {
    job: Job,
    search_path: Option<String>,
    typed: String,
    args: Vec<String>,
    /// Both outputs lead to one place, so one pipe keeps their order.
    is_joined: bool,
}

/// Stops a job when dropped, which is how bashkit ends a killed one.
pub struct StopOnDrop(pub Stop);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.send(Signal::TERM.as_raw());
    }
}

#[async_trait]
impl Command for RunningCommand {
    async fn execute(&self, context: CommandContext<'_>) -> Result<CommandStatus> {
        let mut job = self.job.clone();
        let mut input = None;
        if let Some(first) = first_chunk(&context.stdin)? {
            let (pipe, sender) = input_pipe()?;
            job.stdin = pipe;
            input = Some(fill_pipe(sender, first, context.stdin.clone()));
        }
        let (stdout_writer, stdout) = output_pipe()?;
        let (stderr_writer, stderr) = output_pipe()?;
        job.stdout = stdout_writer;
        job.stderr = stderr_writer;
        if self.is_joined {
            job.stderr = job.stdout.clone();
        }

        let _stop = StopOnDrop(job.stop.clone());
        let (report, status) = oneshot::channel();
        let search_path = self.search_path.clone();
        let typed = self.typed.clone();
        let args = self.args.clone();
        job::thread(move || {
            let status = crate::command::run(&job, search_path.as_deref(), &typed, &args);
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
            let status =
                tokio::select! { biased; status = status => status, never = filled => never };
            end.send_replace(true);
            status.unwrap_or(FAILED)
        };
        let (status, out, err) = tokio::join!(
            biased;
            status,
          drain_pipe(stdout, &context.stdout, ended.clone()),
          drain_pipe(stderr, &context.stderr, ended),
        );
        match out.and(err) {
            // The command has met the same error, and its status already reflects that.
            Err(Error::Io(error)) if error.kind() == io::ErrorKind::BrokenPipe => {}
            copied => copied?,
        }
        Ok(CommandStatus::with_code(status))
    }
}

/// Returns what input is ready, or `None` if there is no input. bashkit runs a pipe's reader before
/// its writer, so an input that has already ended is not a pipe.
fn first_chunk(input: &CommandInput) -> Result<Option<Vec<u8>>> {
    match pin!(input.read_chunk()).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(chunk) => chunk,
        Poll::Pending => Ok(Some(Vec::new())),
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

/// Copies bashkit's stream into a command's input, unescaped.
async fn fill_pipe(mut pipe: Sender, first: Vec<u8>, input: CommandInput) {
    let mut splitter = CharacterSplitter::default();
    let mut piece = splitter.next(&first);
    while pipe.write_all(&escape::decode(piece)).await.is_ok() {
        match input.read_chunk().await {
            Ok(Some(chunk)) => piece = splitter.next(&chunk),
            _ => {
                let _ = pipe.write_all(&splitter.next(&[])).await;
                return;
            }
        }
    }
}

/// Copies a command's output into bashkit's stream, escaped, until the command has ended.
async fn drain_pipe(
    pipe: Receiver,
    to: &CommandOutput,
    mut ended: watch::Receiver<bool>,
) -> Result<()> {
    let mut splitter = CharacterSplitter::default();
    let mut buffer = vec![0; CHUNK];
    let mut left = LEFT_IN_PIPE;
    loop {
        let has_ended = *ended.borrow();
        // Once the command has ended the pipe is read directly, since tokio may not have seen the
        // last bytes.
        let read = if has_ended {
            rustix::io::read(&pipe, &mut buffer).unwrap_or(0)
        } else {
            match pipe.try_read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    tokio::select! { _ = pipe.readable() => {}, _ = ended.changed() => {} }
                    continue;
                }
                read => read?,
            }
        };
        let text = escape::encode(&splitter.next(buffer.get(..read).unwrap_or_default()));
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
