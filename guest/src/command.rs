//! Runs a command that is not a shell builtin: finds it, asks the shell checkpoint, and follows its
//! verdict.

use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use bulkhead_proto::programs::SHELLS;
use bulkhead_proto::v1::file_call::Purpose;
use bulkhead_proto::v1::job_status::Status;
use bulkhead_proto::v1::{
    Attach, Call, Inheritance, JobStatus, ProcessEnded, Recorded, Signal, attach,
};
use bulkhead_proto::{Channel, ChannelError, VERSION, text};
use rustix::event::PollFlags;
use rustix::fs::FileType;
use tempfile::NamedTempFile;

use crate::files::{is_folder, kind};
use crate::job::{FAILED, Job, NOT_FOUND, REFUSED, base_name};
use crate::notice::{RELAY_DESCRIPTOR, RELAY_VARIABLE, Relay};
use crate::poll::{POLL_INTERVAL, is_ready};
use crate::{escape, notice};

pub const SYSTEM_FOLDERS: &[&str] = &["/usr/bin", "/bin", "/usr/sbin", "/sbin"];
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
/// The limit on nested commands, each of which takes a thread.
const MAX_DEPTH: usize = 64;
/// How long a signalled program has to exit before its connection is closed, which kills it.
pub const KILL_GRACE: Duration = Duration::from_secs(5);

/// Numbers the commands. The outermost shell has the number 0.
static NEXT_COMMAND: AtomicU64 = AtomicU64::new(1);

/// Runs the command named `typed`, and returns its exit status. `search_path` is the shell's
/// `PATH`, which need not be exported.
pub fn run(job: &Job, search_path: Option<&str>, typed: &str, args: &[String]) -> i32 {
    if job.depth >= MAX_DEPTH {
        notice::say(&format!("{typed}: commands are nested more than {MAX_DEPTH} deep"));
        return FAILED;
    }
    let command = NEXT_COMMAND.fetch_add(1, Ordering::Relaxed);
    let mut job = Job { depth: job.depth + 1, command, ..job.clone() };
    if let Ok((cwd, _)) = job.files().quietly().find(&job.cwd, true) {
        job.cwd = cwd;
    }
    let search_path = search_path.or(job.variable("PATH"));
    let program = match Program::find(&job, search_path, typed) {
        Ok(program) => program,
        Err(error) => {
            job.print_error(&format!("bash: {typed}: {}", notice::reason(&error)));
            return REFUSED;
        }
    };
    ask_checkpoint(&job, &program, args).unwrap_or_else(|error| {
        notice::say(&format!("{typed}: the shell checkpoint cannot be reached: {error}"));
        FAILED
    })
}

/// Yields each executable file of this name in the folders of `PATH`, without resolving links.
pub fn search<'a>(
    job: &'a Job,
    search_path: Option<&'a str>,
    name: &'a str,
) -> impl Iterator<Item = String> + 'a {
    let candidate = move |folder| match folder {
        "" => format!("./{name}"),
        _ => format!("{}/{name}", str::trim_end_matches(folder, '/')),
    };
    search_path.unwrap_or(DEFAULT_PATH).split(':').map(candidate).filter(|candidate| {
        let found = job.files().quietly().stat(&job.path(candidate), true);
        found.is_ok_and(|found| kind(&found) == FileType::RegularFile && found.mode & 0o111 != 0)
    })
}

/// What a command's name refers to. The paths stay empty if no file has that name.
#[derive(Default)]
struct Program {
    /// The name as the script gives it.
    typed: String,
    /// What a script's `$0` is.
    script_name: String,
    /// The path that the search found, which may be a link.
    located: PathBuf,
    /// The real file behind `located`.
    file: PathBuf,
    embedded: bool,
    /// The base name of a script's interpreter, then its options.
    script_for: Vec<String>,
}

impl Program {
    fn find(job: &Job, search_path: Option<&str>, typed: &str) -> io::Result<Self> {
        let files = job.files().quietly();
        let mut program = Self { typed: typed.to_owned(), ..Self::default() };
        let script_name = match typed.rsplit_once('/') {
            Some((folder, name)) => {
                if SYSTEM_FOLDERS.contains(&folder) && job.process.embedded.contains(name) {
                    name.clone_into(&mut program.typed);
                }
                Some(typed.to_owned())
            }
            None => search(job, search_path, typed).next(),
        };
        program.embedded = job.process.embedded.contains(&program.typed);
        let Some(script_name) = script_name else { return Ok(program) };
        let path = job.path(&script_name);
        let Ok((file, found)) = files.find(&path, true) else { return Ok(program) };
        if is_folder(&found) {
            return Err(rustix::io::Errno::ISDIR.into());
        } else if found.mode & 0o111 == 0 || kind(&found) != FileType::RegularFile {
            return Err(rustix::io::Errno::ACCESS.into());
        }
        program.located = files.find(&path, false).map_or(path, |(located, _)| located);
        if !program.embedded {
            program.script_for = interpreter(job, &file).unwrap_or_default();
        }
        Ok(Self { script_name, file, ..program })
    }
}

/// If the file is a shell or Python script, returns its interpreter's name and options.
fn interpreter(job: &Job, file: &Path) -> Option<Vec<String>> {
    let mut start = Vec::new();
    let opened = job.files().quietly().open(file, Purpose::Read, 0).ok()?;
    opened.take(256).read_to_end(&mut start).ok()?;
    let start = escape::encode(&start);
    let line = start.lines().next().unwrap_or_default();
    let Some(line) = line.strip_prefix("#!") else {
        // A shell runs a text file that the kernel will not.
        return (!start.contains('\0')).then(|| vec!["bash".into()]);
    };
    let mut words = line.split_whitespace();
    let mut name = base_name(words.next()?);
    if name == "env" {
        name = base_name(words.find(|word| *word != "-S")?);
    }
    let is_known = SHELLS.contains(&name) || name.starts_with("python");
    is_known.then(|| std::iter::once(name).chain(words).map(str::to_owned).collect())
}

/// Sends the command to the shell checkpoint with the job's descriptors, and returns its exit
/// status.
fn ask_checkpoint(job: &Job, program: &Program, args: &[String]) -> Result<i32, ChannelError> {
    let socket = job.process.shell_socket.as_ref();
    let socket = socket.ok_or_else(|| io::Error::other("BULKHEAD_SHELL_SOCKET is not set"))?;
    let channel = Channel::from(UnixStream::connect(socket)?);
    let call = Call {
        typed: escape::decode(&program.typed),
        located: text::bytes(&program.located),
        file: text::bytes(&program.file),
        args: args.iter().map(escape::decode).collect(),
        cwd: text::bytes(&job.cwd),
        submitted: job.process.submitted.get().cloned().unwrap_or_default(),
        embedded: program.embedded,
        script_for: program.script_for.first().cloned().unwrap_or_default(),
    };
    let mut env: Vec<_> =
        job.env.iter().map(|(name, value)| escape::decode(format!("{name}={value}"))).collect();
    let others = job
        .substitutions
        .iter()
        .map(|(number, copy)| Ok((*number, substitution_descriptor(copy)?)));
    let mut others = others.collect::<io::Result<Vec<_>>>()?;
    let mut relay = None;
    if base_name(&program.typed).starts_with("python") || call.script_for.starts_with("python") {
        let (reader, writer) = Relay::new()?;
        relay = Some(reader);
        others.push((RELAY_DESCRIPTOR, writer));
        env.push(format!("{RELAY_VARIABLE}=/dev/fd/{RELAY_DESCRIPTOR}").into());
    }
    let mut descriptors = vec![0, 1, 2];
    let mut attached = vec![job.stdin.as_fd(), job.stdout.as_fd(), job.stderr.as_fd()];
    for (number, other) in &others {
        descriptors.push(*number);
        attached.push(other.as_fd());
    }
    let attach = Attach {
        version: VERSION,
        inheritance: Some(Inheritance { descriptors, umask: job.umask, ..Inheritance::default() }),
        env,
        command: Some(attach::Command::Call(call)),
    };
    match channel.send_with(&attach, &attached) {
        Err(ChannelError::TooLarge(_)) => {
            job.print_error(&format!("bash: {}: Argument list too long", program.typed));
            return Ok(REFUSED);
        }
        sent => sent?,
    }
    follow_verdict(job, program, args, &channel, relay)
}

/// Waits for the checkpoint, which refuses the command, runs it in another sandbox, or lets it run
/// here. Meanwhile the job's signals and Python's notices are passed on.
fn follow_verdict(
    job: &Job,
    program: &Program,
    args: &[String],
    channel: &Channel,
    mut relay: Option<Relay>,
) -> Result<i32, ChannelError> {
    let mut signalled: Option<(i32, Instant)> = None;
    let mut has_started = false;
    loop {
        while !is_ready(channel, PollFlags::IN, POLL_INTERVAL) {
            if let Some(relay) = &mut relay {
                relay.pass_on();
            }
            match (job.stop.signal(), signalled) {
                (None, _) => {}
                (Some(number), _) if !has_started => return Ok(128 + number),
                (Some(number), Some((sent, when))) if sent == number => {
                    if when.elapsed() > KILL_GRACE {
                        return Ok(128 + number);
                    }
                }
                (Some(number), _) => {
                    channel.send(&Signal { number })?;
                    signalled = Some((number, Instant::now()));
                }
            }
        }
        return Ok(match channel.receive::<JobStatus>()?.status {
            Some(Status::Started(_) | Status::Stopped(_) | Status::Terminal(_)) => {
                has_started = true;
                continue;
            }
            Some(Status::Exited(status)) => status,
            Some(Status::Killed(signal)) => signal.saturating_add(128),
            Some(Status::Refused(message)) => {
                notice::say(&message);
                REFUSED
            }
            Some(Status::Failed(message)) => {
                notice::say(&message);
                FAILED
            }
            Some(Status::NotFound(_)) => {
                let is_path = program.typed.contains('/');
                let what = if is_path { "No such file or directory" } else { "command not found" };
                job.print_error(&format!("bash: {}: {what}", program.typed));
                NOT_FOUND
            }
            Some(Status::RunIt(is_awaited)) => {
                let status = run_embedded(job, program, args);
                if is_awaited {
                    channel.send(&ProcessEnded { status, ..ProcessEnded::default() })?;
                    channel.receive::<Recorded>()?;
                }
                status
            }
            None => return Err(io::Error::other("its answer is empty").into()),
        });
    }
}

/// Gives a process substitution's content as a pipe. Another sandbox can open a pipe through
/// `/dev/fd`, but perhaps not a file that belongs to this one.
fn substitution_descriptor(substitution: &NamedTempFile) -> io::Result<OwnedFd> {
    if substitution.as_file().metadata()?.len() == 0 {
        return Ok(substitution.as_file().try_clone()?.into());
    }
    let mut file = substitution.reopen()?;
    let (reader, mut writer) = io::pipe()?;
    std::thread::Builder::new().spawn(move || io::copy(&mut file, &mut writer))?;
    Ok(reader.into())
}

fn run_embedded(job: &Job, program: &Program, args: &[String]) -> i32 {
    if let Some(signal) = job.stop.signal() {
        return 128 + signal;
    }
    let run = job.process.embedded.run;
    match program.script_for.split_first() {
        Some((name, options)) if SHELLS.contains(&name.as_str()) => {
            let script = ["--".to_owned(), program.script_name.clone()];
            let options: Vec<String> =
                options.iter().filter(|word| !matches!(&***word, "-" | "--")).cloned().collect();
            run(job, name, &[&options, &script[..], args].concat())
        }
        _ => run(job, &program.typed, args),
    }
}
