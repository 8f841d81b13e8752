//! bashkit's interpreter, with only bash's own builtins. Any other name leads to [`crate::command`].

mod arguments;
mod bridge;
mod builtins;
mod descriptors;
mod dispatch;
mod external;
mod grammar;
mod lines;
mod listing;
mod redirect;
mod refusals;
mod rewrite;
mod scan;
mod steps;
mod stream;
mod syntax;
mod test;
mod traps;
mod wrapped;

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use bashkit::{
    Bash, BashBuilder, BuiltinRegistry, ExecOptions, ExecutionLimits, MemoryLimits, SessionLimits,
};
use bulkhead_proto::lock;
use rustix::process::Signal;
use tokio::sync::watch;

use self::arguments::{Invocation, Source};
use self::builtins::{BEGIN, FEED, FUNCTION_VARIABLE};
use self::descriptors::{Processes, ROOT};
use self::dispatch::{BUNDLED, CommandNames, Dispatch};
use crate::escape::{self, CharacterSplitter};
use crate::files::substitution;
use crate::job::{BROKEN_PIPE, FAILED, Job, NOT_FOUND, REFUSED};
use crate::notice::{self, unsupported};
use crate::poll::write_all;
use crate::view::{Contents, View};

const VERSION: &str = "bash 5.2, as bashkit 0.20.2 interprets it in Bulkhead's portable engine\n";
/// How bashkit's utilities say that they have met a limit, which `2>/dev/null` must not hide.
const LIMIT_MESSAGES: [&str; 2] = ["output truncated", "limit exceeded"];
/// How much of the outermost script is sent with each command, for the log.
const SUBMITTED_BYTES: usize = 64 << 10;
/// How long a script's background jobs have after its end.
const LINGER: Duration = Duration::from_secs(2);
/// Stands for no limit. It is below the largest number because bashkit adds to its limits.
pub const NO_LIMIT: usize = usize::MAX / 4;
pub const FOREVER: Duration = Duration::from_secs(365 * 24 * 3600);

/// Runs a shell with this command line, and returns its exit status.
pub fn run(job: &Job, name: &str, args: &[String]) -> i32 {
    match Invocation::parse(name, args) {
        Ok(invocation) => invoke(job, invocation),
        Err(what) => Err(unsupported(&what)),
    }
    .unwrap_or_else(|error| job.failure(name, &error))
}

fn invoke(job: &Job, invocation: Invocation) -> io::Result<i32> {
    let Invocation { source, name, args, settings, is_interactive, only_checks } = invocation;
    let text = match source {
        Source::Version => return job.print(VERSION).map(|()| 0),
        Source::Command(text) => {
            let start = text.get(..text.floor_char_boundary(SUBMITTED_BYTES)).unwrap_or_default();
            job.process.submitted.get_or_init(|| start.to_owned());
            text
        }
        Source::File(file) => match read_script(job, &file) {
            Ok(text) => text,
            Err(error) => {
                job.print_error(&format!("bash: {file}: {}", notice::reason(&error)));
                return Ok(if error.kind() == io::ErrorKind::NotFound {
                    NOT_FOUND
                } else {
                    REFUSED
                });
            }
        },
        Source::Input if only_checks => read_script(job, "/dev/stdin")?,
        Source::Input => lines::script(is_interactive || rustix::termios::isatty(&*job.stdin)),
    };
    if only_checks {
        if let Err(error) = bashkit::parser::Parser::new(&text).parse() {
            job.print_error(&format!("{name}: {error}"));
            return Ok(2);
        }
        return Ok(0);
    }
    let mut job = job.clone();
    let level = job.variable("SHLVL").and_then(|level| level.parse::<u16>().ok()).unwrap_or(0);
    job.env.insert("SHLVL".into(), level.saturating_add(1).to_string());
    let (shell, bash) = Shell::new(&job, Contents::Escaped, None);
    // The additions go on the first line, so that line numbers stay the script's.
    let text = shell.names.prepare(&format!("{settings}{text}"));
    let is_function = |name: &&String| {
        name.starts_with(FUNCTION_VARIABLE)
            && name.bytes().all(|it| it == b'_' || it.is_ascii_alphanumeric())
    };
    let functions: String =
        job.env.keys().filter(is_function).map(|name| format!("eval \"${name}\"; ")).collect();
    let text = format!("{BEGIN}; {}; {functions}{text}", traps::INSTALL);
    shell.execute(bash, &text, ExecOptions::new().arg0(name).positional(args))
}

fn read_script(job: &Job, file: &str) -> io::Result<String> {
    let bytes = match crate::view::stream(file.as_ref()) {
        Some(0) => crate::files::read_whole(job.input())?,
        _ => job.files().read(&job.path(file))?,
    };
    if bytes.iter().take(80).take_while(|byte| **byte != b'\n').any(|byte| *byte == 0) {
        return Err(io::Error::other("cannot execute binary file"));
    }
    Ok(escape::encode(&bytes))
}

/// How one of bashkit's utilities gets its standard input.
pub enum Feed {
    Nothing,
    Whole(Vec<u8>),
    Stream,
}

/// Runs bashkit's utility `name`, which has been permitted. Any command that it runs needs its own
/// permit.
pub fn run_bundled(
    job: &Job,
    name: &str,
    args: &[String],
    contents: Contents,
    feed: Feed,
) -> io::Result<i32> {
    let (shell, bash) = Shell::new(job, contents, Some(name));
    shell.view.hide_probe_denials(args);
    // bashkit answers for `/dev/fd` itself.
    let args = args.iter().map(|word| {
        let (before, named) = word.split_at(word.rfind("/dev/fd/").unwrap_or(0));
        let copy = substitution(named.as_ref()).and_then(|number| job.substitutions.get(&number));
        copy.map_or(word.clone(), |copy| before.to_owned() + &escape::word(copy.path()))
    });
    let mut options = ExecOptions::new().positional(args);
    // bashkit streams from a utility only if it is called by its name. This one runs no commands.
    let mut text = if name == "grep" {
        shell.names.registry.remove(name);
        format!("{name} \"$@\"")
    } else {
        format!("{BUNDLED}{name} \"$@\"")
    };
    match feed {
        Feed::Nothing => {}
        Feed::Whole(bytes) => options = options.stdin(contents.encode(bytes)),
        Feed::Stream => text = format!("{FEED} | {text}"),
    }
    shell.execute(bash, &format!("{BEGIN}; {text}"), options)
}

/// Configures bashkit to simulate nothing, and to have no limit that a real shell lacks, except on nesting.
pub fn builder(job: &Job, view: Arc<View>) -> BashBuilder {
    let limits = ExecutionLimits {
        max_work_units: NO_LIMIT as u64,
        max_aggregate_input_bytes: NO_LIMIT as u64,
        max_live_intermediate_bytes: 8 << 30,
        max_commands: NO_LIMIT,
        max_loop_iterations: NO_LIMIT,
        max_total_loop_iterations: NO_LIMIT,
        timeout: FOREVER,
        parser_timeout: FOREVER,
        max_input_bytes: NO_LIMIT,
        max_parser_operations: NO_LIMIT,
        max_stdout_bytes: NO_LIMIT,
        max_stderr_bytes: NO_LIMIT,
        max_word_split_fields: NO_LIMIT,
        max_word_split_bytes: NO_LIMIT,
        max_background_jobs: 512,
        ..ExecutionLimits::default()
    };
    let builder = Bash::builder()
        .fs(view)
        .rootfs(false)
        .cwd(escape::word(&job.cwd))
        .limits(limits)
        .session_limits(SessionLimits::unlimited())
        .memory_limits(MemoryLimits::unlimited());
    let inherited = job.env.iter().filter(|(name, _)| !matches!(name.as_str(), "IFS" | "PWD"));
    inherited.fold(builder, |builder, (name, value)| builder.env(name, value))
}

/// Blocks on `work`. It is never made to yield unasked, since [`bridge`] counts on the order in
/// which a pipeline's stages first run.
pub fn block_on<T>(work: impl Future<Output = T>) -> io::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(tokio::task::unconstrained(work));
    runtime.shutdown_background();
    Ok(result)
}

/// Returns a new shell's `$$`. Nested shells share a process, so theirs lie above every real one.
fn fresh_pid() -> u64 {
    static SHELLS: AtomicU64 = AtomicU64::new(0);
    u64::from(std::process::id()) + (SHELLS.fetch_add(1, Ordering::Relaxed) << 22)
}

/// The state that one bashkit interpreter shares with the builtins added here.
struct Shell {
    job: Job,
    contents: Contents,
    /// Whether it runs one of bashkit's utilities, and not a script.
    is_utility: bool,
    /// Whether it may read a file in order to run it. Of the utilities, only `find` does.
    runs_files: bool,
    view: Arc<View>,
    names: Arc<CommandNames>,
    processes: Mutex<Processes>,
    pid: u64,
    /// Whether it has been stopped at something that it cannot do.
    has_refused: AtomicBool,
    /// The script's status, once its `EXIT` trap has begun.
    ending: Mutex<Option<i32>>,
    /// The status that a step has ended the script with, which bashkit does not know.
    forced: Mutex<Option<i32>>,
    /// The script's status, once only background jobs are left.
    ended: watch::Sender<Option<i32>>,
}

impl Shell {
    fn new(job: &Job, contents: Contents, utility: Option<&str>) -> (Arc<Self>, Bash) {
        let registry = BuiltinRegistry::new();
        let mut built = None;
        let is_utility = utility.is_some();
        let runs_files = utility.is_none_or(|name| name == "find");
        let shell = Arc::new_cyclic(|shell: &Weak<Self>| {
            let names =
                Arc::new(CommandNames::new(shell.clone(), job.process.clone(), registry.clone()));
            let view = Arc::new(View::new(job, contents, Box::new(Dispatch(names.clone()))));
            let hooked = names.clone();
            let utility = utility.map(str::to_owned);
            let bash = builder(job, view.clone())
                .builtin_filter(move |name| {
                    dispatch::is_builtin(name) || utility.as_deref() == Some(name)
                })
                .builtin(dispatch::FOUND, builtins::found(shell))
                .builtin_registry(registry.clone())
                .command_resolver(names.clone())
                .before_tool(Box::new(move |event| hooked.before_builtin(event)));
            let terminals = [&job.stdin, &job.stdout, &job.stderr].map(rustix::termios::isatty);
            let bash = (0..).zip(terminals).fold(bash, |bash, (number, is)| bash.tty(number, is));
            let bash = built.insert(bash.build());
            let job = Job { stop: job.stop.child_with(bash.cancellation_token()), ..job.clone() };
            Self {
                processes: Processes::new(&job).into(),
                pid: if is_utility { 0 } else { fresh_pid() },
                has_refused: AtomicBool::new(false),
                ending: Mutex::default(),
                forced: Mutex::default(),
                ended: watch::Sender::new(None),
                job,
                contents,
                is_utility,
                runs_files,
                view,
                names,
            }
        });
        builtins::register(&shell);
        if is_utility {
            // `find -exec` must not reach bashkit's own.
            for name in ["[", "test"] {
                shell.names.registry.insert(name, shell.names.external(name));
            }
        } else {
            test::register(&shell);
            redirect::register(&shell);
            traps::register(&shell);
            wrapped::register(&shell);
        }
        (shell, built.unwrap_or_default())
    }

    /// Stops the whole script before it goes wrong, and says what to write `instead`.
    fn refuse(&self, what: &str, instead: &str) {
        self.stop_at(&unsupported(what), instead);
    }

    fn stop_at(&self, error: &io::Error, instead: &str) {
        notice::say(&format!("bash: {error}. {instead}"));
        self.has_refused.store(true, Ordering::Relaxed);
        self.job.stop.send(Signal::TERM.as_raw());
    }

    fn execute(
        self: &Arc<Self>,
        mut bash: Bash,
        text: &str,
        options: ExecOptions,
    ) -> io::Result<i32> {
        let mut stdout = self.sink(&self.job.stdout);
        let mut stderr = self.sink(&self.job.stderr);
        let mut is_truncated = false;
        // A script's output comes here only if no step has taken it.
        let pass_on = |number, chunk: Vec<u8>, written: Option<io::Result<()>>| {
            let shell = self.clone();
            async move {
                match written {
                    Some(written) => Ok(written?),
                    None => shell.print(ROOT, number, &chunk).await.or(Ok(())),
                }
            }
        };
        let result = block_on(async {
            let script = bash
                .execute(text)
                .options(options)
                .stdout_fn(|chunk| {
                    let written = self.is_utility.then(|| stdout(&chunk));
                    pass_on(1, chunk, written)
                })
                // A script goes on though no one reads its errors.
                .stderr_fn(|chunk| {
                    let text = String::from_utf8_lossy(&chunk);
                    is_truncated |=
                        self.is_utility && LIMIT_MESSAGES.iter().any(|words| text.contains(words));
                    let written = self.is_utility.then(|| stderr(&chunk).or(Ok(())));
                    pass_on(2, chunk, written)
                });
            tokio::select! {
                result = script.into_future() => result.map(|ended| ended.exit_code),
                status = self.background_timeout() => Ok(status),
            }
        })?;
        // An empty chunk flushes a character that was held back.
        let _ = stdout(&[]);
        let _ = stderr(&[]);
        let signal = self.job.stop.signal();
        self.job.stop.send(Signal::TERM.as_raw());
        let forced = lock(&self.forced).or(self.with(ROOT, |it| it.state.doom).unwrap_or(None));
        Ok(match (result, signal) {
            _ if self.has_refused.load(Ordering::Relaxed) => 2,
            (_, Some(signal)) => 128 + signal,
            (Ok(_), _) if is_truncated => {
                notice::say("a utility's output was cut short by a limit of the portable engine");
                FAILED
            }
            (Ok(status), _) => forced.unwrap_or(status) & 0xFF,
            (Err(bashkit::Error::Io(error)), _) if error.kind() == io::ErrorKind::BrokenPipe => {
                BROKEN_PIPE
            }
            (Err(error @ bashkit::Error::ResourceLimit(_)), _) => {
                notice::say(&format!("the portable engine's shell has stopped: {error}"));
                FAILED
            }
            (Err(error), _) => {
                let message = listing::without_own_lines(&format!("bash: {error}"));
                self.job.print_error(message.trim_end());
                2
            }
        })
    }

    /// Returns a function that unescapes bashkit's output and writes it to `stream`.
    fn sink<'a>(&'a self, stream: &'a File) -> impl FnMut(&[u8]) -> io::Result<()> + Send + 'a {
        let mut splitter = CharacterSplitter::default();
        move |chunk| write_all(stream, &escape::decode(splitter.next(chunk)))
    }

    /// Resolves when background jobs have outlived the script by `LINGER`. They are part of this process, whose caller
    /// is waiting, so they must then be stopped.
    async fn background_timeout(&self) -> i32 {
        let status = self.ended.subscribe().wait_for(Option::is_some).await.ok().and_then(|it| *it);
        tokio::time::sleep(LINGER).await;
        notice::say(
            "a background job was stopped, as none outlives its shell under the portable engine. \
             Use it, or `wait` for it, in the command that starts it.",
        );
        status.unwrap_or(FAILED)
    }
}
