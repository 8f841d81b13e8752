//! The life of a standalone service as the operator sees it: its warnings, its status, and the signals that stop it.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use bulkhead_config::{Config, Limits};
use bulkhead_proto::text;
use bulkhead_sandbox::{Sandbox, sys};
use bulkhead_service_spec::{Privileges, Service, Syscalls};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use super::status_socket::StatusSocket;
use crate::plan::standalone::StandalonePlan;
use crate::supervisor::single::{SingleService, SingleSupervisor, Wakeup};
use crate::{Result, output, running};

/// Blocks the signals that stop a service, from before it has anything to clean up.
pub(super) struct StopSignals(SignalFd);

/// A service that has started. Dropping it kills the service.
pub(super) struct Standalone<'a> {
    service: Service,
    pub supervisor: SingleSupervisor<'a>,
    signals: StopSignals,
    pub status: StatusSocket,
    /// What this process keeps while it supervises. By default it can only answer `bulkhead status`.
    pub own_sandbox: Sandbox,
}

impl StopSignals {
    pub fn block() -> Result<Self> {
        let bit = |signal: Signal| 1 << (signal as i32 - 1);
        let nohup = sys::ignored_signals() & bit(Signal::SIGHUP);
        sys::reset_signals(nohup | bit(Signal::SIGPIPE));
        let mut stops = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
        if nohup == 0 {
            stops.add(Signal::SIGHUP);
        }
        stops.thread_block()?;
        Ok(Self(SignalFd::with_flags(&stops, SfdFlags::SFD_CLOEXEC)?))
    }
}

impl<'a> Standalone<'a> {
    /// Returns once the service serves. A stop signal that comes meanwhile waits for [`Self::serve`].
    pub fn start(
        plan: &'a StandalonePlan<'a>,
        single: SingleService,
        signals: StopSignals,
    ) -> Result<Self> {
        let config = plan.context.config;
        let service = single.service;
        if service != Service::DECIDER {
            warn_if_no_decider(config, service);
        }
        // Landlock does not cover what is open already, and a caller may wait for its pipe or lock to close.
        drop(sys::adopt_inherited()?);
        rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
        let status = StatusSocket::listen(service).map_err(|error| {
            format!("box directory {} cannot be prepared: {error}", config.box_dir.display())
        })?;
        let (supervisor, warnings) = SingleSupervisor::start(&plan.context, plan.landlock, single)?;
        for warning in config_warnings(config, service).iter().chain(&warnings) {
            say(service, &format!("warning: {warning}"));
        }
        let own_sandbox = Sandbox::of_service(Privileges::with(&[Syscalls::Accept]));
        Ok(Self { service, supervisor, signals, status, own_sandbox })
    }

    /// Confines this process, and only then says that the service is ready. `output` goes to standard
    /// output, and `lines` to standard error.
    pub fn announce(&self, output: &str, lines: &[String]) -> Result<()> {
        let manager = connect_to_manager();
        self.supervisor.confine(self.own_sandbox.clone())?;
        // The gateway's variables are in a file too, so a closed output loses nothing.
        let _ = io::stdout().write_all(output.as_bytes());
        lines.iter().for_each(|line| say(self.service, line));
        if let Some(manager) = manager {
            // The manager's own time limit reports a message that was lost.
            let _ = manager.send(b"READY=1");
        }
        Ok(())
    }

    /// Serves until a signal comes or one of `endings` can be read, and then stops the service. Returns
    /// the index of that ending, or `None` for a signal.
    pub fn serve(mut self, endings: &[BorrowedFd<'_>]) -> Result<Option<usize>> {
        let sources = [&[self.signals.0.as_fd(), self.status.as_fd()], endings].concat();
        let ending = loop {
            match self.supervisor.wait(&sources)? {
                Wakeup::Source(0) => break None,
                Wakeup::Source(1) => self.status.answer(),
                Wakeup::Source(index) => break Some(index - 2),
                Wakeup::Warning(text) => say(self.service, &format!("warning: {text}")),
            }
        };
        self.supervisor.stop().map(|()| ending)
    }
}

/// Prints on standard error, since a broker's standard output belongs to its client.
pub(super) fn say(service: Service, message: &str) {
    let message = format!("{}: {message}", service.program);
    output::print(&message.lines().map(String::from).collect::<Vec<_>>());
}

fn warn_if_no_decider(config: &Config, service: Service) {
    if !running::is_standalone(&config.box_dir, Service::DECIDER) {
        let path = config.source.path.display();
        let warning = format!(
            "warning: the decider is not running, and everything is denied until it is\n  \
             fix: start `bulkhead-decider --config {path}`"
        );
        say(service, &warning);
    }
}

fn config_warnings(config: &Config, service: Service) -> Vec<String> {
    let name = service.name;
    let mut warnings = Vec::new();
    if config.limits != Limits::default() {
        warnings.push("`[limits]` is for a box, and nothing enforces it here".into());
    }
    if config.checkpoints.contains_key(name) {
        warnings.push(format!("`[checkpoint.{name}]` is for a box, and has no effect here"));
    }
    warnings.extend(config.warnings.iter().cloned());
    warnings
}

/// Connects to the service manager, as `sd_notify(3)` does.
fn connect_to_manager() -> Option<UnixDatagram> {
    let name = text::bytes(std::env::var_os("NOTIFY_SOCKET")?);
    let address = match name.strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name),
        None => SocketAddr::from_pathname(text::path(&name)),
    };
    let socket = UnixDatagram::unbound().ok()?;
    socket.connect_addr(&address.ok()?).ok().map(|()| socket)
}
