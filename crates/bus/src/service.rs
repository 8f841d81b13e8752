//! The start of every service: read the launcher's set-up, start tracing, say how the start went.

use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bulkhead_proto::v1::{Setup, Started};
use bulkhead_proto::{Channel, ChannelError, STANDALONE_VARIABLE, VERSION};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

pub type ServiceError = Box<dyn std::error::Error + Send + Sync>;

/// A service's own code.
pub type Serve = fn(Launch) -> Result<(), ServiceError>;

static PROBE: OnceLock<Box<dyn Fn() + Send + Sync>> = OnceLock::new();

/// What the launcher gave a service.
pub struct Launch {
    pub setup: Setup,
    pub descriptors: Vec<OwnedFd>,
    /// The service sends `Started` here once it serves, and exits when the channel closes.
    pub control: Arc<Channel>,
}

/// Runs a service. An error from `serve` is passed to the launcher as the reason it cannot run.
pub fn main(name: &str, serve: Serve) -> ExitCode {
    // The launcher gives a service no arguments, so with any a person has started it. Only Linux can
    // confine a service without a box.
    if cfg!(target_os = "linux") && std::env::args_os().len() > 1 {
        eprintln!("{name}: error: {}", exec_launcher(name));
        return ExitCode::FAILURE;
    }
    let is_standalone = std::env::var_os(STANDALONE_VARIABLE).is_some();
    // No namespace hides a standalone service from the user's other programs, and its exec has made it
    // traceable. This must come before it reads its secrets.
    #[cfg(target_os = "linux")]
    if is_standalone {
        use rustix::process::{DumpableBehavior, set_dumpable_behavior};
        if let Err(error) = set_dumpable_behavior(DumpableBehavior::NotDumpable) {
            eprintln!("{name}: error: cannot refuse tracers: {error}");
            return ExitCode::FAILURE;
        }
    }
    let Some(launch) = receive_launch() else {
        eprintln!(
            "{name}: this service is started by `bulkhead run`, from the same release\n  \
             fix: to start it by hand, see `{name} --help`"
        );
        return ExitCode::from(2);
    };
    start_tracing(&launch.setup.trace_level);
    // A release build aborts on a panic. In any other, the service would go on without the thread or the task.
    std::panic::set_hook(Box::new(|panic| fail(panic)));
    let control = Arc::clone(&launch.control);
    match serve(launch) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // A standalone service's supervisor prints the refusal on this same standard error.
            if !is_standalone {
                tracing::error!(%error, "{name} is stopping");
            }
            // The launcher may be gone already.
            let _ =
                control.send(&Started { refused: Some(error.to_string()), ..Started::default() });
            ExitCode::FAILURE
        }
    }
}

/// Replaces this process with the launcher under the service's name. That reads the command line, and
/// starts the service as its child. Returns only if the launcher cannot be run.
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

/// Ends the process from a thread that the service cannot do without, so that the service is started again.
/// Were the thread only to return, the heartbeat would still be answered and nobody would notice.
pub fn fail(cause: impl std::fmt::Display) -> ! {
    tracing::error!(%cause, "a thread has failed, so the service is stopping");
    std::process::exit(1)
}

/// Sends the service's own diagnostics to standard error.
fn start_tracing(level: &str) {
    let level = level.parse().unwrap_or(tracing::Level::WARN);
    // Reporting a failed write would panic, and a full disk must be a denial and not a crash.
    tracing_subscriber::fmt()
        .log_internal_errors(false)
        .with_max_level(level)
        .with_writer(io::stderr)
        .finish()
        // A library's own events can quote a header, and so a secret.
        .with(Targets::new().with_target("bulkhead", level))
        .init();
}

/// Has `probe` run before each answer to the launcher's heartbeat. It should block if the service is stuck, and
/// only then: a service that stops answering is killed.
pub fn set_probe(probe: impl Fn() + Send + Sync + 'static) {
    PROBE.get_or_init(|| Box::new(probe));
}

fn answer_heartbeat(mut heartbeat: UnixStream) -> io::Result<()> {
    let mut byte = [0];
    loop {
        heartbeat.read_exact(&mut byte)?;
        PROBE.get().inspect(|probe| probe());
        heartbeat.write_all(&byte)?;
    }
}

/// Serves each connection on a thread of its own, for ever. One beyond `limit` is turned away.
pub fn accept(
    listener: &UnixListener,
    limit: usize,
    turn_away: impl Fn(&Channel),
    serve: impl Fn(Channel) -> Result<(), ChannelError> + Send + Sync + 'static,
) {
    const BACKOFF: Duration = Duration::from_millis(250);
    // Each connection's thread holds a reference, so the count is the number of connections and one.
    let serve = Arc::new(serve);
    for stream in listener.incoming() {
        let Ok(channel) = stream.map(Channel::from) else {
            // Out of descriptors: let some connections finish.
            std::thread::sleep(BACKOFF);
            continue;
        };
        if Arc::strong_count(&serve) > limit {
            turn_away(&channel);
            continue;
        }
        let serve = Arc::clone(&serve);
        let served = std::thread::Builder::new().name("connection".into()).spawn(move || {
            if let Err(error) = serve(channel) {
                tracing::debug!(%error, "closing a connection");
            }
        });
        if let Err(error) = served {
            tracing::error!(%error, "a connection was turned away");
        }
    }
}

fn receive_launch() -> Option<Launch> {
    if io::stdin().is_terminal() {
        return None;
    }
    let control = Channel::from_stdin().ok()?;
    let (setup, mut descriptors) = control.receive_with::<Setup>().ok()?;
    let heartbeat = descriptors.pop()?.into();
    std::thread::Builder::new()
        .name("heartbeat".into())
        .spawn(|| {
            drop(answer_heartbeat(heartbeat));
            // The launcher has been killed. Where no namespace ends with it, nothing else would end this.
            std::process::exit(1)
        })
        .ok()?;
    (setup.version == VERSION).then(|| Launch { setup, descriptors, control: Arc::new(control) })
}
