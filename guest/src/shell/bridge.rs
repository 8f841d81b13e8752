//! Runs the commands that bashkit finds. One that a utility of bashkit's starts has its real pipes
//! joined to bashkit's streams, and what crosses is escaped.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use bashkit::{
    Builtin, BuiltinContext, BuiltinRegistry, Command, CommandContext, CommandInput, CommandOutput,
    CommandStatus, ControlFlow, Error, ExecResult, Result, async_trait,
};
use rustix::process::Signal;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::sync::{oneshot, watch};

use super::steps::process_of;
use super::{Shell, dispatch, external};
use crate::escape::{self, CharacterSplitter};
use crate::job::{self, CHUNK, FAILED, Job};
use crate::notice;
use crate::stop::Stop;

/// The most that is read after a command has ended, which is more than a pipe holds. Whatever its
/// descendants go on writing is not awaited.
const LEFT_IN_PIPE: usize = 1 << 20;

impl Shell {
    pub fn umask(&self, context: &BuiltinContext<'_>) -> u32 {
        let set =
            context.variables.get("_UMASK").and_then(|mask| u32::from_str_radix(mask, 8).ok());
        set.unwrap_or(self.job.umask)
    }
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
        self.shell.upgrade().is_some_and(|shell| shell.is_utility)
    }

    async fn execute(&self, context: BuiltinContext<'_>) -> Result<ExecResult> {
        let shell = self.shell.upgrade().ok_or(Error::Cancelled)?;
        let id = process_of(&context);
        if let Some(status) = shell.doom(id) {
            return Ok(exit(status));
        }
        let replaced;
        let search_path = context.variables.get("PATH").or(context.env.get("PATH")).cloned();
        let (typed, args) = match (&self.naming, context.args.split_first()) {
            (Naming::Own(name), _) => (name.as_str(), context.args),
            (Naming::Last, _) => {
                replaced = dispatch::exec_arguments(&shell, context.args);
                let Some((name, args)) = replaced.split_first() else {
                    return Ok(ExecResult::default());
                };
                (name.as_str(), args)
            }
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
        let exported = context.env.iter().filter(|(name, _)| !name.starts_with("_TTY_bulkhead"));
        let mut job = Job {
            process: shell.job.process.clone(),
            env: exported.map(|(name, value)| (name.clone(), value.clone())).collect(),
            cwd: escape::path(&*context.cwd),
            umask: shell.umask(&context),
            depth: shell.job.depth,
            command: shell.job.command,
            stdin: shell.job.stdin.clone(),
            stdout: shell.job.stdout.clone(),
            stderr: shell.job.stderr.clone(),
            substitutions: shell.job.substitutions.clone(),
            stop: shell.job.stop.child(),
        };
        if context.stdin.is_some() {
            job.stdin = File::open("/dev/null")?.into();
        }
        let command =
            RunningCommand { job, search_path, typed: typed.to_owned(), args: args.to_vec() };
        shell.view.release();
        if shell.is_utility {
            return with_streams(context, command).await;
        }
        let status = match shell.watched(id, external::run(&shell, id, command)).await {
            Ok(status) => status,
            Err(error) => {
                shell.complain(id, &format!("{typed}: {}\n", notice::reason(&error))).await;
                1
            }
        };
        Ok(match self.naming {
            Naming::Last => exit(status),
            _ => ExecResult::with_code(String::new(), status),
        })
    }
}

/// The result of a builtin that ends its shell or subshell.
pub fn exit(status: i32) -> ExecResult {
    let control_flow = ControlFlow::Exit(status);
    ExecResult { control_flow, ..ExecResult::with_code(String::new(), status) }
}

#[derive(Clone)]
pub struct RunningCommand {
    pub job: Job,
    search_path: Option<String>,
    typed: String,
    pub args: Vec<String>,
}

impl RunningCommand {
    /// Runs the job on a thread, and returns its status once it has closed its streams.
    pub async fn run(self) -> io::Result<i32> {
        let _stop = StopOnDrop(self.job.stop.clone());
        let (report, status) = oneshot::channel();
        job::thread(move || {
            let Self { job, search_path, typed, args } = self;
            let status = crate::command::run(&job, search_path.as_deref(), &typed, &args);
            drop(job);
            report.send(status)
        })?;
        Ok(status.await.unwrap_or(FAILED))
    }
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
        let mut command = self.clone();
        let job = &mut command.job;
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
        let (end, ended) = watch::channel(false);
        let status = async {
            let filled = async {
                if let Some(input) = input {
                    input.await;
                }
                std::future::pending().await
            };
            let status = tokio::select! { biased; status = command.run() => status, never = filled => never };
            end.send_replace(true);
            status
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
        Ok(CommandStatus::with_code(status?))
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

pub fn output_pipe() -> io::Result<(Arc<File>, Receiver)> {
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
    ended: watch::Receiver<bool>,
) -> Result<()> {
    let mut splitter = CharacterSplitter::default();
    let mut drain = Drain::new(pipe, ended);
    loop {
        let chunk = drain.next().await?;
        let text = escape::encode(&splitter.next(chunk));
        let mut rest = text.as_str();
        while !rest.is_empty() {
            // bashkit would cut a longer write to a file, perhaps inside an escape.
            let (piece, after) = rest.split_at(rest.floor_char_boundary(4096));
            to.write_all(piece.as_bytes()).await?;
            rest = after;
        }
        if chunk.is_empty() {
            return Ok(());
        }
    }
}

/// Reads a command's output until the command has ended.
pub struct Drain {
    pipe: Receiver,
    ended: watch::Receiver<bool>,
    buffer: Vec<u8>,
    left: usize,
}

impl Drain {
    pub fn new(pipe: Receiver, ended: watch::Receiver<bool>) -> Self {
        Self { pipe, ended, buffer: vec![0; CHUNK], left: LEFT_IN_PIPE }
    }

    /// Returns the next chunk, which is empty at the end.
    pub async fn next(&mut self) -> io::Result<&[u8]> {
        let Self { pipe, ended, buffer, left } = self;
        let read = loop {
            // Once the command has ended the pipe is read directly, since tokio may not have seen
            // the last bytes.
            if *ended.borrow() {
                let read = rustix::io::read(&*pipe, buffer.as_mut_slice()).unwrap_or(0).min(*left);
                *left -= read;
                break read;
            }
            match pipe.try_read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    tokio::select! { _ = pipe.readable() => {}, _ = ended.changed() => {} }
                }
                read => break read?,
            }
        };
        // A command that never pauses must not keep the script's other parts from running.
        tokio::task::yield_now().await;
        Ok(buffer.get(..read).unwrap_or_default())
    }
}
