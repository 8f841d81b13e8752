//! The keeper's children: the services, and the init of each sandbox.

use std::collections::HashSet;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bulkhead_sandbox::linux::{Enclosure, Launch, sys};
use bulkhead_sandbox::{Occupant, Sandbox, Service};
use bulkhead_wire::proto::{Setup, Started, Stop, Warning, setup};
use bulkhead_wire::{Link, VERSION, text};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, WaitOptions, WaitStatus, wait};

use super::Brief;
use super::gateway::Gateway;
use crate::Result;
use crate::plan::services;

/// For a service to start. The decider may have a long history to read.
const START_TIME: Duration = Duration::from_secs(60);
/// For the rest of a message that has begun.
pub(super) const MESSAGE_TIME: Duration = Duration::from_secs(10);
/// For a killed process to be gone.
const EXIT_TIME: Duration = Duration::from_secs(1);

const MAX_WARNINGS: usize = 20;

pub(super) struct Children<'a> {
    brief: &'a Brief<'a>,
    exits: SignalFd,
    services: Vec<Running>,
    removed: Vec<Service>,
    pub inits: HashSet<Pid>,
    /// For the operator, once the agent has left the terminal.
    warnings: Vec<String>,
}

pub(super) enum Request {
    Gateway,
    Sandbox,
    Secret,
    Stop,
}

pub(super) struct Running {
    service: Service,
    pid: Pid,
    pub control: Link,
    /// Its standard error.
    pub diagnostics: File,
    ended: Option<WaitStatus>,
}

impl<'a> Children<'a> {
    pub fn new(brief: &'a Brief<'a>) -> Result<Self> {
        let signals = SigSet::from(Signal::SIGCHLD);
        signals.thread_block()?;
        let exits = SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Ok(Self {
            brief,
            exits,
            services: Vec::new(),
            removed: Vec::new(),
            inits: HashSet::new(),
            warnings: Vec::new(),
        })
    }

    /// Returns at once, so that services start side by side.
    pub fn spawn(
        &mut self,
        enclosure: &Enclosure,
        sandbox: &Sandbox,
        setup: setup::Service,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<()> {
        let Occupant::Service(service) = sandbox.occupant else {
            return Err("a workload's sandbox cannot hold a service".into());
        };
        let mut options = File::options();
        // A replacement adds to what the service before it wrote.
        let is_first = !self.removed.contains(&service);
        options
            .write(true)
            .create(true)
            .truncate(is_first)
            .mode(0o600)
            .custom_flags(libc::O_APPEND);
        let diagnostics = options.open(self.diagnostics_path(service))?;
        let (control, far) = Link::pair()?;
        control.set_send_timeout(Some(MESSAGE_TIME))?;
        control.set_receive_timeout(Some(MESSAGE_TIME))?;

        let program = services::program(service);
        let argv = program.file_name().map(text::bytes).into_iter().collect();
        let stdio = [far.as_fd(), diagnostics.as_fd(), diagnostics.as_fd()];
        let pid = enclosure.spawn(
            sandbox,
            &Launch { program: &program, argv, stdio },
            drop,
            |error| {
                let _ =
                    far.send(&Started { refused: Some(error.to_string()), ..Started::default() });
            },
        )?;
        drop(far);
        let setup = Setup {
            version: VERSION,
            trace_level: self.brief.host.trace_level.clone(),
            endpoint: services::endpoint(service),
            service: Some(setup),
        };
        let sent = control.send_with(&setup, descriptors);
        self.services.push(Running { service, pid, control, diagnostics, ended: None });
        match sent {
            // `started` finds out why.
            Ok(()) | Err(bulkhead_wire::LinkError::Closed) => Ok(()),
            Err(error) => {
                Err(format!("the {} service cannot be set up: {error}", service.name()).into())
            }
        }
    }

    pub fn get(&self, service: Service) -> Result<&Running> {
        let found = self.services.iter().find(|running| running.service == service);
        Ok(found.ok_or_else(|| format!("the {} service was never started", service.name()))?)
    }

    pub fn started(&mut self, service: Service, launcher: &Link) -> Result<Started> {
        let deadline = Instant::now() + START_TIME;
        let control = &self.get(service)?.control;
        let started = match ready([control.as_fd(), launcher.as_fd()], Some(deadline)) {
            [true, _] => control.receive::<Started>().map_err(|_| self.lost(service))?,
            [false, true] => return Err("the start was interrupted".into()),
            [false, false] => return Err(self.failure(service, "did not start in time").into()),
        };
        started.refused.clone().map_or(Ok(started), |reason| Err(reason.into()))
    }

    /// Fails when any service ends.
    pub fn next_request(&mut self, launcher: &Link, gateway: &Gateway) -> Result<Request> {
        loop {
            self.reap()?;
            self.read_warning()?;
            let mcp = self.get(Service::Mcp)?.control.as_fd();
            let shell = self.get(Service::Shell)?.control.as_fd();
            let (decider, secrets) = (gateway.decider.as_fd(), gateway.secrets.as_fd());
            match ready([self.exits.as_fd(), decider, launcher.as_fd(), shell, secrets, mcp], None)
            {
                [false, true, ..] => return Ok(Request::Gateway),
                [false, _, true, ..] => return Ok(Request::Stop),
                [false, .., true, _, _] => return Ok(Request::Sandbox),
                [false, .., true, _] => return Ok(Request::Secret),
                _ => {}
            }
        }
    }

    /// Says whether there was one.
    fn read_warning(&mut self) -> Result<bool> {
        let control = &self.get(Service::Mcp)?.control;
        if ready([control.as_fd()], Some(Instant::now())) == [false] {
            return Ok(false);
        }
        let Warning { text } = control.receive().map_err(|_| self.lost(Service::Mcp))?;
        match self.warnings.len() {
            ..MAX_WARNINGS => self.warnings.push(text),
            MAX_WARNINGS => {
                let logs = self.brief.config.box_dir.join(services::SERVER_LOGS);
                self.warnings.push(format!("further warnings are in {}", logs.display()));
            }
            _ => {}
        }
        Ok(true)
    }

    pub fn last_warnings(&mut self) -> Vec<String> {
        while self.warnings.len() <= MAX_WARNINGS && self.read_warning().unwrap_or(false) {}
        self.warnings.iter().map(|warning| format!("bulkhead: warning: {warning}")).collect()
    }

    /// Kills a service, and returns once it is gone.
    pub fn remove(&mut self, service: Service) -> Result<()> {
        if self.status(service).is_none() {
            signal(self.get(service)?.pid, libc::SIGKILL);
        }
        self.wait_until(MESSAGE_TIME, |children| children.status(service).is_some());
        self.status(service).ok_or_else(|| self.failure(service, "could not be killed"))?;
        let _ = writeln!(
            &self.get(service)?.diagnostics,
            "killed by the launcher, with whatever it had yet to do"
        );
        if !self.removed.contains(&service) {
            self.removed.push(service);
        }
        self.services.retain(|running| running.service != service);
        Ok(())
    }

    /// Fails if a service has ended.
    pub fn reap(&mut self) -> Result<()> {
        self.collect();
        match self.services.iter().find(|running| running.ended.is_some()) {
            Some(running) => Err(self.lost(running.service).into()),
            None => Ok(()),
        }
    }

    /// Says how a service ended, once its link has closed.
    pub fn lost(&mut self, service: Service) -> String {
        self.wait_until(EXIT_TIME, |children| children.status(service).is_some());
        let status = self.status(service);
        let how = match (
            status.and_then(WaitStatus::terminating_signal),
            status.and_then(WaitStatus::exit_status),
        ) {
            (Some(signal), _) => format!("was killed by signal {signal}"),
            (_, Some(code)) => format!("exited with status {code}"),
            _ => "stopped answering".into(),
        };
        self.failure(service, &how)
    }

    pub fn end_workloads(&mut self, grace: Duration) {
        self.inits.iter().for_each(|init| signal(*init, libc::SIGTERM));
        self.wait_until(grace, |children| children.inits.is_empty());
    }

    pub fn kill_all_but(&mut self, is_spared: impl Fn(Service) -> bool) {
        let checkpoints = self.services.iter().filter(|running| !is_spared(running.service));
        let alive =
            checkpoints.filter(|running| running.ended.is_none()).map(|running| running.pid);
        self.inits.iter().copied().chain(alive).for_each(|pid| signal(pid, libc::SIGKILL));
    }

    /// Fails if the service may not have finished its work.
    pub fn stop(&mut self, service: Service, stop: &Stop, grace: Duration) -> Result<()> {
        // If it has ended already, its status says how.
        let _ = self.get(service)?.control.send(stop);
        self.wait_until(grace, |children| children.status(service).is_some());
        if self.status(service).and_then(WaitStatus::exit_status) == Some(0) {
            return Ok(());
        }
        let control = &self.get(service)?.control;
        let has_spoken = ready([control.as_fd()], Some(Instant::now())) == [true];
        let reason = has_spoken.then(|| control.receive::<Started>().ok()?.refused).flatten();
        Err(reason.unwrap_or_else(|| self.lost(service)).into())
    }

    fn status(&self, service: Service) -> Option<WaitStatus> {
        self.get(service).ok()?.ended
    }

    fn collect(&mut self) {
        while let Ok(Some(_)) = self.exits.read_signal() {}
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            self.inits.remove(&pid);
            let alive = self.services.iter_mut().filter(|running| running.ended.is_none());
            alive
                .filter(|running| running.pid == pid)
                .for_each(|running| running.ended = Some(status));
        }
    }

    fn wait_until(&mut self, patience: Duration, done: impl Fn(&Self) -> bool) {
        let deadline = Instant::now() + patience;
        self.collect();
        while !done(self) && ready([self.exits.as_fd()], Some(deadline)) == [true] {
            self.collect();
        }
    }

    fn failure(&self, service: Service, what: &str) -> String {
        let path = self.diagnostics_path(service);
        format!(
            "the {} service {what}, so the box has stopped\n  see: {}",
            service.name(),
            path.display()
        )
    }

    fn diagnostics_path(&self, service: Service) -> PathBuf {
        self.brief.config.box_dir.join(format!("private/{}.log", service.name()))
    }
}

fn signal(pid: Pid, number: i32) {
    // A child that has not been reaped can always be signalled.
    let _ = sys::kill(pid.as_raw_nonzero().get(), number);
}

/// Which sources can be read. None can if the deadline has passed.
fn ready<const N: usize>(sources: [BorrowedFd<'_>; N], deadline: Option<Instant>) -> [bool; N] {
    let mut watched = sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN));
    let left = || Timespec::try_from(deadline?.saturating_duration_since(Instant::now())).ok();
    // Besides an interruption, it fails only for lack of memory. Nothing is then ready.
    let _ = rustix::io::retry_on_intr(|| poll(&mut watched, left().as_ref()));
    watched.map(|source| !source.revents().is_empty())
}
