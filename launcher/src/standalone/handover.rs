//! The last step of a standalone start: confines this process, and replaces it with the service's binary.
//!
//! `bulkhead_checkpoint::standalone` is the receiving side.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use bulkhead_checkpoint::standalone::{Handover, PREPARED_VARIABLE, Purpose};
use bulkhead_config::{Config, Limits};
use bulkhead_proto::v1::{Setup, setup};
use bulkhead_proto::{Channel, VERSION, text};
use bulkhead_sandbox::linux::{Confinement, sys};
use bulkhead_sandbox::{Sandbox, Service};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use super::entry::say;
use super::{StandalonePlan, is_running, status_socket};
use crate::Result;

/// Blocks the signals that stop a service, from before it has anything to clean up. The service inherits the mask.
pub(super) struct StopSignals(SignalFd);

/// All that a service is started with.
pub(super) struct ServiceStart<'a> {
    service: Service,
    setup: setup::Service,
    sandbox: Sandbox,
    descriptors: Vec<(Purpose, BorrowedFd<'a>)>,
    /// `exec` fills in the set-up, the purposes and the warnings.
    pub handover: Handover,
}

impl StopSignals {
    pub fn block() -> Result<Self> {
        let bit = |signal: Signal| 1 << (signal as i32 - 1);
        let nohup = sys::ignored_signals() & bit(Signal::SIGHUP);
        // A confined process cannot wait for its helpers, so SIGCHLD is ignored and the kernel reaps them.
        sys::reset_signals(nohup | bit(Signal::SIGPIPE) | bit(Signal::SIGCHLD));
        let mut stops = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
        if nohup == 0 {
            stops.add(Signal::SIGHUP);
        }
        stops.thread_block()?;
        Ok(Self(SignalFd::with_flags(&stops, SfdFlags::SFD_CLOEXEC)?))
    }
}

impl<'a> ServiceStart<'a> {
    pub fn new(
        service: Service,
        setup: setup::Service,
        sandbox: Sandbox,
        descriptors: &'a [OwnedFd],
    ) -> Self {
        let descriptors = descriptors.iter().map(|one| (Purpose::Service, one.as_fd())).collect();
        let handover = Handover { status_name: service.name().into(), ..Handover::default() };
        Self { service, setup, sandbox, descriptors, handover }
    }

    /// The exec closes each descriptor that is not passed.
    pub fn pass(&mut self, purpose: Purpose, descriptor: BorrowedFd<'a>) {
        self.descriptors.push((purpose, descriptor));
    }

    /// Returns only if the service cannot be started.
    pub fn exec(
        self,
        config: &Config,
        plan: &StandalonePlan<'_>,
        signals: &StopSignals,
    ) -> Result<Infallible> {
        let Self { service, setup, mut sandbox, descriptors, mut handover } = self;
        let mut endpoint = String::new();
        if service != Service::Decider {
            endpoint = StandalonePlan::endpoint(service);
            warn_if_no_decider(config, service);
        }
        let status_listener = status_socket::listen(service).map_err(|error| {
            format!("box directory {} cannot be prepared: {error}", config.box_dir.display())
        })?;
        let pidfd = pidfd_open(getpid(), PidfdFlags::empty())?;
        let manager = connect_to_manager();

        let mut descriptors: Vec<(Purpose, BorrowedFd<'_>)> = descriptors;
        descriptors.push((Purpose::StopSignals, signals.0.as_fd()));
        descriptors.push((Purpose::StatusListener, status_listener.as_fd()));
        descriptors.push((Purpose::Pidfd, pidfd.as_fd()));
        if let Some(manager) = &manager {
            descriptors.push((Purpose::ServiceManager, manager.as_fd()));
        }
        handover.warnings = config_warnings(config, service);
        handover.setup = Setup {
            version: VERSION,
            endpoint,
            trace_level: plan.trace_level().into(),
            service: Some(setup),
            ..Setup::default()
        };
        let input = queue(handover, &descriptors)?;

        let program = plan.program(service);
        sandbox.expose_resolved(&program);
        Confinement::from(sandbox).apply(plan.landlock())?;
        let arguments: Vec<_> = std::env::args_os().map(text::bytes).collect();
        let environment = [format!("{PREPARED_VARIABLE}=1").into_bytes()];
        let output = io::stdout();
        let errors = io::stderr();
        let stdio = [(0, input.as_fd()), (1, output.as_fd()), (2, errors.as_fd())];
        let Err(error) = sys::exec(&text::bytes(&program), &arguments, &environment, &stdio, || ());
        Err(format!("cannot run {}: {error}", program.display()).into())
    }
}

/// Gives a channel on which the handover and its descriptors wait to be received.
fn queue(mut handover: Handover, descriptors: &[(Purpose, BorrowedFd<'_>)]) -> Result<Channel> {
    handover.purposes = descriptors.iter().map(|&(purpose, _)| purpose.into()).collect();
    let mut file = File::from(memfd_create("bulkhead-handover", MemfdFlags::CLOEXEC)?);
    file.write_all(&handover.to_bytes())?;
    file.rewind()?;
    let mut attached = vec![file.as_fd()];
    attached.extend(descriptors.iter().map(|&(_, descriptor)| descriptor));
    let (sender, receiver) = Channel::pair()?;
    sender.send_with(&(), &attached)?;
    Ok(receiver)
}

fn warn_if_no_decider(config: &Config, service: Service) {
    if !is_running(&config.box_dir, Service::Decider) {
        let path = config.source.path.display();
        let warning = format!(
            "warning: the decider is not running, and everything is denied until it is\n  \
             fix: start `bulkhead-decider --config {path}`"
        );
        say(service, &warning);
    }
}

fn config_warnings(config: &Config, service: Service) -> Vec<String> {
    let name = service.name();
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
