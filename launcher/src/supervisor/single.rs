//! Supervises one service that runs without a box.
//!
//! The service is started, watched and stopped as a box's are. But once it serves, this process gives up the
//! operator's rights, and so could not build its sandbox again. A service that ends is therefore not restarted.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bulkhead_proto::v1::{BuildSandbox, SandboxBuilt, Setup, Stop, Warning, setup};
use bulkhead_proto::{Channel, STANDALONE_VARIABLE, VERSION};
use bulkhead_sandbox::linux::Confinement;
use bulkhead_sandbox::{Enclosure, LandlockAbi, Sandbox};
use bulkhead_service_spec::Service;

use super::children::{Children, Event};
use super::process::ProcessSpec;
use super::supervised::Supervised;
use super::{FLUSH_GRACE, requests};
use crate::Result;
use crate::context::LaunchContext;
use crate::paths::bus_socket;
use crate::plan::Program;

/// What a standalone service is started with.
pub(crate) struct SingleService {
    pub service: Service,
    pub sandbox: Sandbox,
    pub setup: setup::Service,
    pub descriptors: Vec<OwnedFd>,
}

/// Dropping it stops the service.
pub(crate) struct SingleSupervisor<'a> {
    context: &'a LaunchContext<'a>,
    landlock: LandlockAbi,
    enclosure: Enclosure,
    children: Children<'a>,
    service: Service,
    /// The shell checkpoint's channel to its tracer, until it asks for that.
    pub tracer: Option<Channel>,
}

/// Why the supervisor needs its caller.
pub(crate) enum Wakeup {
    /// One of the caller's sources can be read. This is its index.
    Source(usize),
    Warning(String),
}

impl<'a> SingleSupervisor<'a> {
    /// Returns once the service serves, with its warnings.
    pub fn start(
        context: &'a LaunchContext<'a>,
        landlock: LandlockAbi,
        single: SingleService,
    ) -> Result<(Self, Vec<String>)> {
        let SingleService { service, mut sandbox, setup, descriptors } = single;
        let program = Program {
            path: context.host.service(service),
            argv: vec![service.program.into()],
            env: vec![format!("{STANDALONE_VARIABLE}=1").into()],
        };
        sandbox.expose_resolved(&program.path);
        let setup = Setup {
            version: VERSION,
            trace_level: context.host.trace_level.clone(),
            endpoint: bus_socket(service),
            service: Some(setup),
            ..Setup::default()
        };
        let spec = ProcessSpec {
            service,
            sandbox,
            program,
            setup,
            view: None,
            descriptors,
            is_standalone: true,
        };
        let enclosure = Enclosure::standalone(landlock);
        let mut children = Children::new(context)?;
        let mut supervised = Supervised::deferred(spec, None)?;
        supervised.start(&enclosure)?;
        // No successor will need these, and a client must not wait on one that only this process holds.
        supervised.spec.descriptors.clear();
        supervised.spec.setup.service = None;
        if service == Service::DECIDER {
            // Its only request is to have the gateway killed, which is not this process's child.
            supervised.process.iter_mut().for_each(|process| process.requests = None);
        }
        children.services.push(supervised);
        let warnings = children.started(service, None)?.warnings;
        Ok((Self { context, landlock, enclosure, children, service, tracer: None }, warnings))
    }

    /// Leaves this process with only what `sandbox` has, and the right to signal the service.
    pub fn confine(&self, mut sandbox: Sandbox) -> Result<()> {
        sandbox.child = self.children.pids().next();
        Ok(Confinement::from(sandbox).apply(self.landlock)?)
    }

    /// Watches the service and answers its requests. Fails once the service has ended or hung.
    pub fn wait(&mut self, sources: &[BorrowedFd<'_>]) -> Result<Wakeup> {
        loop {
            let mut events = self.children.next_events(&self.enclosure, sources, None)?;
            // The service is heard first, so that no warning is lost when the caller then stops it. An event
            // that is left unread here comes again at the next call.
            events.sort_by_key(|event| matches!(event, Event::Other(_)));
            for event in events {
                match event {
                    Event::Other(index) => return Ok(Wakeup::Source(index)),
                    Event::Request(service) => {
                        requests::serve(service, self.context, &mut self.children)?
                    }
                    Event::Control(service) => {
                        if let Some(warning) = self.read_control(service)? {
                            return Ok(Wakeup::Warning(warning));
                        }
                    }
                }
            }
        }
    }

    /// Reads one message of the service, and returns it if it is a warning.
    fn read_control(&mut self, service: Service) -> Result<Option<String>> {
        let supervised = self.children.get(service)?;
        let Some(process) = supervised.live() else { return Ok(None) };
        let read = match service {
            Service::MCP => process.control.receive().map(|Warning { text }| Some(text)),
            // The only job runs under the tracer, which stands in for the init of a sandbox.
            Service::SHELL if let Some(tracer) = self.tracer.take() => {
                process.control.receive().and_then(|BuildSandbox { caller, id, .. }| {
                    let built = SandboxBuilt { refused: None, caller, id };
                    process.control.send_with(&built, &[tracer.as_fd()]).map(|()| None)
                })
            }
            // Any other message says that the service is failing.
            _ => {
                supervised.read_started();
                return Ok(None);
            }
        };
        Ok(read.unwrap_or_else(|_| {
            supervised.await_exit();
            None
        }))
    }

    /// Lets the decider flush its log, and the gateway its exports. Fails if that may not have been done.
    pub fn stop(mut self) -> Result<()> {
        if matches!(self.service, Service::DECIDER | Service::EGRESS) {
            self.children.stop(&self.enclosure, self.service, &Stop::default(), FLUSH_GRACE)?;
        }
        Ok(())
    }
}

impl Drop for SingleSupervisor<'_> {
    /// Waits for the exit, so that the caller's locks outlast the service.
    fn drop(&mut self) {
        self.children.kill_all_but(|_| false);
        self.children.wait_for_exit(self.service, FLUSH_GRACE);
    }
}
