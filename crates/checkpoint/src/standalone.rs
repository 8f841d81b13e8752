//! The service's side of running without a box.
//!
//! A person's command passes through three programs in one process, so its pid never changes:
//!
//! 1. The service's binary sees arguments, and execs the launcher under the service's own name.
//! 2. The launcher reads the config, opens the sockets, confines the process, and execs the service's binary again.
//! 3. The service finds a [`Handover`] on standard input, and serves until a signal stops it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use bulkhead_proto::v1::job_status::Status;
use bulkhead_proto::v1::services::{self, State};
use bulkhead_proto::v1::{
    BuildSandbox, JobStatus, Recorded, SandboxBuilt, Services, Setup, Started, Stop, Warning,
};
use bulkhead_proto::{Channel, VERSION, text};
use prost::Message;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use crate::service::{Launch, Serve, ServiceError, start_tracing};

/// The only variable of a service that the launcher has prepared. Its arguments are still the person's.
pub const PREPARED_VARIABLE: &str = "BULKHEAD_STANDALONE";

/// The size of a main thread's stack, on which the service runs in a box.
const STACK_BYTES: usize = 8 << 20;
/// The shell's client asks for its job at once, unless it has died.
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

type Result<T> = std::result::Result<T, ServiceError>;

/// What the launcher leaves for the service. It can exceed a socket's buffer, and nobody reads before the exec,
/// so it is stored in a memory file. That file is the first descriptor of one empty message on standard input.
#[derive(Message)]
pub struct Handover {
    #[prost(message, required, tag = "1")]
    pub setup: Setup,
    /// The purpose of each further descriptor of that message.
    #[prost(enumeration = "Purpose", repeated, tag = "2")]
    pub purposes: Vec<i32>,
    /// The name that `bulkhead status` shows.
    #[prost(string, tag = "3")]
    pub status_name: String,
    /// Warnings about the config, printed once the service has started.
    #[prost(string, repeated, tag = "4")]
    pub warnings: Vec<String>,
    /// Text for standard output, written once the service is ready.
    #[prost(string, tag = "5")]
    pub output: String,
    /// Lines for standard error, printed once the service is ready.
    #[prost(string, repeated, tag = "6")]
    pub ready_lines: Vec<String>,
    /// The service has something to flush, so it is sent `Stop` and awaited. Any other ends with the process.
    #[prost(bool, tag = "7")]
    pub stops_gracefully: bool,
    /// The name of the stdio MCP server that the [`Purpose::Guardian`] watches.
    #[prost(string, tag = "8")]
    pub server_name: String,
    /// The path of that server's log.
    #[prost(string, tag = "9")]
    pub server_log: String,
}

/// What a descriptor of a [`Handover`] is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum Purpose {
    /// One of [`Launch::descriptors`].
    Service = 0,
    /// Only kept open, as a lock must be.
    KeepOpen = 1,
    /// A signalfd for the signals that stop the service. The launcher has blocked them.
    StopSignals = 2,
    /// The socket that `bulkhead status` connects to.
    StatusListener = 3,
    /// This process's pidfd, which `bulkhead status` is sent.
    Pidfd = 4,
    /// The service manager's socket, as for `sd_notify(3)`.
    ServiceManager = 5,
    /// A helper that records the decider's start in the box directory, where the decider cannot write.
    StartRecorder = 6,
    /// The shell's client. It is told how the start went, and the service ends with it.
    Parent = 7,
    /// The shell's tracer, which answers the checkpoint's first request for a sandbox.
    Tracer = 8,
    /// The parent of a stdio MCP server. The service exits with the status that it reports.
    Guardian = 9,
    /// A helper that unmounts the view when it is sent `Stop`.
    Unmounter = 10,
}

impl Handover {
    pub fn to_bytes(&self) -> Vec<u8> {
        self.encode_to_vec()
    }
}

/// Runs a service that was given arguments.
pub(crate) fn main(name: &str, serve: Serve) -> ExitCode {
    let outcome = if std::env::var_os(PREPARED_VARIABLE).is_some() {
        run(name, serve)
    } else {
        Err(exec_launcher(name))
    };
    outcome.unwrap_or_else(|error| {
        say(name, &format!("error: {error}"));
        ExitCode::FAILURE
    })
}

/// Prints on standard error, since a broker's standard output belongs to its client.
pub fn say(name: &str, message: &str) {
    let message = format!("{name}: {message}");
    let lines: String = message.lines().map(|line| text::printable(line) + "\n").collect();
    // There is nowhere left to say that standard error is closed.
    let _ = io::stderr().write_all(lines.as_bytes());
}

/// Returns only if the launcher cannot be run.
fn exec_launcher(name: &str) -> ServiceError {
    let program = match std::env::current_exe() {
        Ok(program) => program,
        Err(error) => return format!("cannot find this program's folder: {error}").into(),
    };
    let launcher = program.with_file_name("bulkhead");
    let error = Command::new(&launcher)
        .arg0(program.with_file_name(name))
        .args(std::env::args_os().skip(1))
        .exec();
    let fix = "keep all of Bulkhead's programs in one folder";
    format!("cannot run {}: {error}\n  fix: {fix}", launcher.display()).into()
}

fn run(name: &str, serve: Serve) -> Result<ExitCode> {
    // The exec has made the process traceable again. This must come before the secrets are read.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let (mut handover, mut descriptors) = receive_handover()?;
    let _kept_open = descriptors.take_all(Purpose::KeepOpen);
    let _unmounter = descriptors.take(Purpose::Unmounter).map(Helper::from);
    let guardian = descriptors.take(Purpose::Guardian).map(Helper::from);
    let parent = descriptors.take(Purpose::Parent).map(Channel::from);

    let started = RunningService::start(name, serve, &mut handover, &mut descriptors);
    if let Some(parent) = &parent {
        let refused = started.as_ref().err().map(ToString::to_string);
        let is_reported = parent.send(&Started { refused, ..Started::default() }).is_ok();
        if !is_reported || started.is_err() {
            // The parent prints the error.
            return Ok(ExitCode::FAILURE);
        }
    }
    let mut service = started?;
    if let Some(recorder) = descriptors.take(Purpose::StartRecorder) {
        record_start(&recorder.into())?;
    }
    if let Some(tracer) = descriptors.take(Purpose::Tracer) {
        service.answer_first_sandbox_request(tracer)?;
    }
    announce_ready(name, &handover, descriptors.take(Purpose::ServiceManager));

    let guardian = guardian.as_ref().map(|guardian| &guardian.0);
    let ending = service.wait(guardian, parent.as_ref())?;
    if let (Ending::ServerEnded, Some(guardian)) = (ending, guardian) {
        return server_exit_code(name, &handover, guardian);
    }
    if handover.stops_gracefully {
        service.stop()?;
    }
    Ok(ExitCode::SUCCESS)
}

fn receive_handover() -> Result<(Handover, Descriptors)> {
    let missing = || format!("the launcher left no set-up\n  fix: unset {PREPARED_VARIABLE}");
    let ((), descriptors) = Channel::from_stdin()?.receive_with().map_err(|_| missing())?;
    let mut descriptors = descriptors.into_iter();
    let mut bytes = Vec::new();
    File::from(descriptors.next().ok_or_else(missing)?).read_to_end(&mut bytes)?;
    let handover = Handover::decode(bytes.as_slice())?;
    if handover.setup.version != VERSION {
        let fix = "keep the programs of one release in one folder";
        return Err(format!("the launcher is from another release\n  fix: {fix}").into());
    }
    let descriptors = Descriptors(handover.purposes().zip(descriptors).collect());
    Ok((handover, descriptors))
}

fn record_start(recorder: &Channel) -> Result<()> {
    recorder.send(&Recorded {})?;
    let Started { refused, .. } = recorder.receive()?;
    refused.map_or(Ok(()), |refusal| Err(refusal.into()))
}

fn announce_ready(name: &str, handover: &Handover, manager: Option<OwnedFd>) {
    // The gateway's variables are in a file too, so a closed output loses nothing.
    let _ = io::stdout().write_all(handover.output.as_bytes());
    for line in &handover.ready_lines {
        say(name, line);
    }
    if let Some(manager) = manager {
        // The manager's own time limit reports a message that was lost.
        let _ = UnixDatagram::from(manager).send(b"READY=1");
    }
}

fn server_exit_code(name: &str, handover: &Handover, guardian: &Channel) -> Result<ExitCode> {
    let Handover { server_name, server_log, .. } = handover;
    let status = match guardian.receive::<JobStatus>().map(|ended| ended.status) {
        Ok(Some(Status::Exited(status))) => status,
        Ok(Some(Status::Killed(signal))) => 128 + signal,
        _ => return Err(format!("the process that watched \"{server_name}\" has ended").into()),
    };
    if status != 0 {
        say(name, &format!("\"{server_name}\" ended with status {status}; see {server_log}"));
    }
    Ok(u8::try_from(status).map_or(ExitCode::FAILURE, ExitCode::from))
}

struct Descriptors(Vec<(Purpose, OwnedFd)>);

impl Descriptors {
    fn take_all(&mut self, purpose: Purpose) -> Vec<OwnedFd> {
        let taken = self.0.extract_if(.., |(other, _)| *other == purpose);
        taken.map(|(_, descriptor)| descriptor).collect()
    }

    fn take(&mut self, purpose: Purpose) -> Option<OwnedFd> {
        self.take_all(purpose).pop()
    }

    fn require(&mut self, purpose: Purpose) -> Result<OwnedFd> {
        Ok(self.take(purpose).ok_or(format!("the launcher left no descriptor for {purpose:?}"))?)
    }
}

/// The channel to a child process that cleans up after the service. Dropping it waits for that work.
struct Helper(Channel);

impl From<OwnedFd> for Helper {
    fn from(channel: OwnedFd) -> Self {
        Self(channel.into())
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        // Either call fails only if the helper has finished, or the launcher's time limit for it has passed.
        let _ = self.0.send(&Stop::default());
        let _ = self.0.receive_frame();
    }
}

enum Ending {
    /// A signal came, or the client has gone.
    Stopped,
    ServerEnded,
}

/// A service on a thread of its own. The main thread does for it what a box's supervisor would.
struct RunningService<'a> {
    name: &'a str,
    control: Channel,
    thread: Option<JoinHandle<Result<()>>>,
    stop_signals: OwnedFd,
    status_listener: UnixListener,
    status_name: String,
    pidfd: OwnedFd,
}

impl<'a> RunningService<'a> {
    /// Returns once the service serves.
    fn start(
        name: &'a str,
        serve: Serve,
        handover: &mut Handover,
        descriptors: &mut Descriptors,
    ) -> Result<Self> {
        start_tracing(&handover.setup.trace_level);
        let (control, service_end) = Channel::pair()?;
        let mut service = Self {
            name,
            control,
            thread: None,
            stop_signals: descriptors.require(Purpose::StopSignals)?,
            status_listener: descriptors.require(Purpose::StatusListener)?.into(),
            status_name: handover.status_name.clone(),
            pidfd: descriptors.require(Purpose::Pidfd)?,
        };
        let service_end = Arc::new(service_end);
        let launch = Launch {
            setup: std::mem::take(&mut handover.setup),
            descriptors: descriptors.take_all(Purpose::Service),
            control: Arc::clone(&service_end),
        };
        let builder = Builder::new().name("service".into()).stack_size(STACK_BYTES);
        service.thread = Some(builder.spawn(move || {
            let served = serve(launch);
            service_end.close();
            served
        })?);
        let Ok(Started { warnings, .. }) = service.control.receive() else {
            service.join()?;
            return Err("the service ended before it had started".into());
        };
        for warning in handover.warnings.iter().chain(&warnings) {
            say(name, &format!("warning: {warning}"));
        }
        Ok(service)
    }

    fn answer_first_sandbox_request(&self, tracer: OwnedFd) -> Result<()> {
        self.control.set_receive_timeout(Some(FIRST_REQUEST_TIMEOUT))?;
        let BuildSandbox { caller, id, .. } = self.control.receive()?;
        let built = SandboxBuilt { refused: None, caller, id };
        Ok(self.control.send_with(&built, &[tracer.as_fd()])?)
    }

    /// Prints the service's warnings and answers `bulkhead status`, until there is a reason to end.
    fn wait(&mut self, guardian: Option<&Channel>, parent: Option<&Channel>) -> Result<Ending> {
        #[derive(Clone, Copy)]
        enum Event {
            Stop,
            Control,
            Status,
            ServerEnded,
        }
        let output = io::stdout();
        loop {
            let mut sources = vec![
                (Event::Stop, self.stop_signals.as_fd(), PollFlags::IN),
                (Event::Control, self.control.as_fd(), PollFlags::IN),
                (Event::Status, self.status_listener.as_fd(), PollFlags::IN),
            ];
            if let Some(guardian) = guardian {
                sources.push((Event::ServerEnded, guardian.as_fd(), PollFlags::IN));
                // A broker's client that has closed its end of the output is gone, even if a call is open.
                sources.push((Event::Stop, output.as_fd(), PollFlags::empty()));
            }
            if let Some(parent) = parent {
                sources.push((Event::Stop, parent.as_fd(), PollFlags::IN));
            }
            let mut polled: Vec<_> = sources
                .iter()
                .map(|&(_, descriptor, flags)| PollFd::from_borrowed_fd(descriptor, flags))
                .collect();
            rustix::io::retry_on_intr(|| poll(&mut polled, None))?;
            let ready =
                sources.iter().zip(&polled).find(|(_, polled)| !polled.revents().is_empty());
            match ready.map(|(&(event, ..), _)| event) {
                Some(Event::Stop) => return Ok(Ending::Stopped),
                Some(Event::ServerEnded) => return Ok(Ending::ServerEnded),
                Some(Event::Control) => self.print_warning()?,
                Some(Event::Status) => self.answer_status(),
                None => {}
            }
        }
    }

    fn print_warning(&mut self) -> Result<()> {
        let Ok(Warning { text }) = self.control.receive() else {
            self.join()?;
            return Err("the service has ended".into());
        };
        say(self.name, &format!("warning: {text}"));
        Ok(())
    }

    fn answer_status(&self) {
        let Ok((operator, _)) = self.status_listener.accept() else { return };
        let service = services::Service {
            name: self.status_name.clone(),
            state: State::Serving.into(),
            has_answered: true,
            ..Default::default()
        };
        // The reply fits the socket's buffer. A caller that only checked for a sign of life has left already.
        let _ = Channel::from(operator)
            .send_with(&Services { services: vec![service] }, &[self.pidfd.as_fd()]);
    }

    fn stop(&mut self) -> Result<()> {
        // If the service has ended already, joining it gives the reason.
        let _ = self.control.send(&Stop::default());
        self.join()
    }

    fn join(&mut self) -> Result<()> {
        let Some(thread) = self.thread.take() else { return Ok(()) };
        thread.join().map_err(|_| "the service met an internal error")?
    }
}
