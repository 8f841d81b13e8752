//! Stands where the launcher would: confines the process, starts its service, and stops it on a signal.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use bulkhead_checkpoint::proto::{
    BuildSandbox, SandboxBuilt, Setup, Started, Stop, Warning, setup,
};
use bulkhead_checkpoint::service::{self, Launch, ServiceError};
use bulkhead_checkpoint::{Channel, VERSION, text};
use bulkhead_config::{Config, Limits};
use bulkhead_launcher::alone::{self, StandalonePlan};
use bulkhead_sandbox::linux::{Confinement, sys};
use bulkhead_sandbox::{Sandbox, Service};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, poll};

use crate::{Result, Serve, roll, say};

/// That of a main thread, on which the service runs in a box.
const STACK_BYTES: usize = 8 << 20;
/// Longer only if the client has died before it asked for its job.
const FIRST_REQUEST_TIME: Duration = Duration::from_secs(10);

/// All that a service is started with.
pub(crate) struct Start {
    pub service: Service,
    /// For `bulkhead status`.
    pub name: String,
    pub setup: setup::Service,
    pub descriptors: Vec<OwnedFd>,
    pub sandbox: Sandbox,
    pub serve: Serve,
}

/// Holds back the signals that stop a service, from before it has anything to put in order.
pub(crate) struct Signals(SignalFd);

pub(crate) struct Attendant {
    service: Service,
    control: Channel,
    thread: Option<JoinHandle<std::result::Result<(), ServiceError>>>,
    signals: Signals,
    entry: roll::Entry,
    /// The service manager's socket.
    manager: Option<UnixDatagram>,
}

impl Signals {
    pub fn hold() -> Result<Self> {
        let bit = |signal: Signal| 1 << (signal as i32 - 1);
        let nohup = sys::ignored_signals() & bit(Signal::SIGHUP);
        // A confined process cannot wait for its helpers, so the kernel is to reap them.
        sys::reset_signals(nohup | bit(Signal::SIGPIPE) | bit(Signal::SIGCHLD));
        let hangup = (nohup == 0).then_some(Signal::SIGHUP);
        let stops: SigSet = [Signal::SIGTERM, Signal::SIGINT].into_iter().chain(hangup).collect();
        stops.thread_block()?;
        Ok(Self(SignalFd::with_flags(&stops, SfdFlags::SFD_CLOEXEC)?))
    }
}

impl Attendant {
    /// Returns once the service serves.
    pub fn start(
        config: &Config,
        outfit: &StandalonePlan<'_>,
        signals: Signals,
        start: Start,
    ) -> Result<Self> {
        let Start { service, name, setup, descriptors, sandbox, serve } = start;
        let is_decider = service == Service::Decider;
        if !is_decider && !alone::is_running(&config.box_dir, Service::Decider) {
            let path = config.source.path.display();
            say(
                service,
                &format!(
                    "warning: the decider is not running, and everything is denied until it is\n  \
                 fix: start `bulkhead-decider --config {path}`"
                ),
            );
        }
        let entry = roll::Entry::new(service, name).map_err(|error| {
            format!("box directory {} cannot be prepared: {error}", config.box_dir.display())
        })?;
        let manager = connect_to_manager();
        Confinement::from(sandbox).apply(outfit.landlock())?;

        service::start_tracing(outfit.trace_level());
        let setup = Setup {
            version: VERSION,
            endpoint: if is_decider { String::new() } else { StandalonePlan::endpoint(service) },
            service: Some(setup),
            ..Setup::default()
        };
        let (control, far) = Channel::pair()?;
        let far = Arc::new(far);
        let launch = Launch { setup, descriptors, control: Arc::clone(&far) };
        let thread =
            Builder::new().name("service".into()).stack_size(STACK_BYTES).spawn(move || {
                let served = serve(launch);
                far.close();
                served
            })?;
        let mut attendant =
            Self { service, control, thread: Some(thread), signals, entry, manager };
        let Ok(Started { warnings, .. }) = attendant.control.receive() else {
            return attendant.join().and(Err("the service ended before it had started".into()));
        };
        if config.limits != Limits::default() {
            say(service, "warning: `[limits]` is for a box, and nothing enforces it here");
        }
        if config.checkpoints.contains_key(service.name()) {
            let table = format!("[checkpoint.{}]", service.name());
            say(service, &format!("warning: `{table}` is for a box, and has no effect here"));
        }
        for warning in config.warnings.iter().chain(&warnings) {
            say(service, &format!("warning: {warning}"));
        }
        Ok(attendant)
    }

    /// Prints these lines, and serves until a signal comes or `until` has this event or has ended. Gives the
    /// index of that descriptor, if it was one.
    pub fn attend(
        &mut self,
        lines: &[String],
        until: &[(BorrowedFd<'_>, PollFlags)],
    ) -> Result<Option<usize>> {
        lines.iter().for_each(|line| say(self.service, line));
        // The manager's own time limit reports a message that was lost.
        let _ = self.manager.take().map(|manager| manager.send(b"READY=1"));
        loop {
            let own = [self.signals.0.as_fd(), self.control.as_fd(), self.entry.listener.as_fd()];
            let all =
                own.map(|source| (source, PollFlags::IN)).into_iter().chain(until.iter().copied());
            let mut sources: Vec<_> =
                all.map(|(source, flags)| PollFd::from_borrowed_fd(source, flags)).collect();
            rustix::io::retry_on_intr(|| poll(&mut sources, None))?;
            match sources.iter().position(|source| !source.revents().is_empty()) {
                Some(0) => return Ok(None),
                Some(1) => match self.control.receive() {
                    Ok(Warning { text }) => say(self.service, &format!("warning: {text}")),
                    Err(_) => return self.join().and(Err("the service has ended".into())),
                },
                Some(2) => self.entry.answer(),
                Some(other) => return Ok(Some(other - own.len())),
                None => {}
            }
        }
    }

    /// Answers the shell checkpoint's first request for a sandbox with this link to an init.
    pub fn hand_over(&self, init: Channel) -> Result<()> {
        self.control.set_receive_timeout(Some(FIRST_REQUEST_TIME))?;
        let BuildSandbox { caller, id, .. } = self.control.receive()?;
        Ok(self.control.send_with(&SandboxBuilt { refused: None, caller, id }, &[init.as_fd()])?)
    }

    /// For a service that has something to flush. Any other is stopped by this process's exit.
    pub fn stop(mut self) -> Result<()> {
        // One that has ended already gives its reason next.
        let _ = self.control.send(&Stop::default());
        self.join()
    }

    fn join(&mut self) -> Result<()> {
        let Some(thread) = self.thread.take() else { return Ok(()) };
        let served = thread.join().map_err(|_| "the service met an internal error")?;
        Ok(served.map_err(|error| error.to_string())?)
    }
}

/// As for `sd_notify(3)`.
fn connect_to_manager() -> Option<UnixDatagram> {
    let name = text::bytes(std::env::var_os("NOTIFY_SOCKET")?);
    let address = match name.strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name),
        None => SocketAddr::from_pathname(text::path(&name)),
    };
    let socket = UnixDatagram::unbound().ok()?;
    socket.connect_addr(&address.ok()?).ok().map(|()| socket)
}
