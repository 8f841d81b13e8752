//! The supervisor's children: the services, and the init of each sandbox.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bulkhead_config::{Config, Limits};
use bulkhead_proto::v1::{Setup, Started, Stop, setup};
use bulkhead_proto::{Channel, VERSION};
use bulkhead_sandbox::{Enclosure, Sandbox, Signals};
use bulkhead_service_spec::Service;
use nix::sys::signal::Signal;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, WaitOptions, kill_process, wait};

use super::ahead::Ahead;
use super::early::EarlyStarts;
use super::process::{Process, ProcessSpec, View, signal};
use super::supervised::{Cause, HEARTBEAT_INTERVAL, Phase, Supervised, open_diagnostics};
use super::workloads::Init;
use crate::Result;
use crate::context::LaunchContext;
use crate::plan::{Program, services};

/// How long a killed process gets to exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

/// How soon a files service that dies is replaced while the workloads end.
const VIEW_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// How long deferred services get to start, while the operator waits for their status.
const WAKE_TIMEOUT: Duration = Duration::from_secs(2);

/// After this many messages a service waits for the next heartbeat, so that a flood cannot keep the supervisor busy.
const MESSAGES_PER_HEARTBEAT: u32 = 2_000;

pub(super) struct Children<'a> {
    context: &'a LaunchContext<'a>,
    exits: Signals,
    pub services: Vec<Supervised>,
    pub inits: HashMap<Pid, Init>,
    pub ahead: Ahead,
    early: EarlyStarts,
    next_heartbeat: Instant,
}

/// What a box gives one of its services.
pub(super) struct NewService {
    pub service: Service,
    pub sandbox: Sandbox,
    /// `None` for a service that needs no more than its endpoint.
    pub setup: Option<setup::Service>,
    pub view: Option<View>,
    pub descriptors: Vec<OwnedFd>,
}

/// A channel of a serving service, or another source, that is ready to be read.
#[derive(Clone, Copy)]
pub(super) enum Event {
    Control(Service),
    Request(Service),
    /// One of the caller's own sources, by its index.
    Other(usize),
}

impl<'a> Children<'a> {
    pub fn new(context: &'a LaunchContext<'a>) -> Result<Self> {
        let exits = Signals::intercept(Signal::SIGCHLD.into())?;
        Ok(Self {
            context,
            exits,
            services: Vec::new(),
            inits: HashMap::new(),
            ahead: Ahead::default(),
            early: EarlyStarts::default(),
            next_heartbeat: Instant::now() + HEARTBEAT_INTERVAL,
        })
    }

    /// Adds a service. Returns at once, so that services start side by side. One that can wait starts when it is first
    /// needed.
    pub fn spawn(&mut self, enclosure: &Enclosure, new: NewService) -> Result<()> {
        let NewService { service, mut sandbox, setup, view, descriptors } = new;
        let can_wait = can_wait(self.context.config, service, setup.as_ref());
        let setup = Setup {
            version: VERSION,
            trace_level: self.context.host.trace_level.clone(),
            endpoint: services::endpoint(self.context, service),
            restarts: 0,
            notices: services::notices(self.context, service),
            service: setup,
        };
        let program = Program::install(self.context, service, &mut sandbox);
        let spec = ProcessSpec {
            service,
            sandbox,
            program,
            setup,
            view,
            descriptors,
            is_standalone: false,
        };
        let mut supervised = Supervised::deferred(spec, Some(self.diagnostics_path(service)))?;
        if let Some(launched) = self.early.take(&supervised.spec) {
            supervised.set_up(launched)?;
        } else if !can_wait {
            supervised.start(enclosure)?;
        }
        self.services.push(supervised);
        Ok(())
    }

    /// Starts the program of a service that will be added later, in the sandbox that it is likely to get. Whatever that
    /// mounts must exist already.
    pub fn start_early(
        &mut self,
        enclosure: &Enclosure,
        service: Service,
        sandbox: Sandbox,
    ) -> Result<()> {
        let diagnostics = open_diagnostics(&self.diagnostics_path(service))?;
        self.early.add(enclosure, self.context, (service, sandbox), &diagnostics)
    }

    fn diagnostics_path(&self, service: Service) -> PathBuf {
        self.context.config.box_dir.join(format!("private/{}.log", service.name))
    }

    /// Restarts a service with another sandbox and set-up, and returns once it serves.
    pub fn renew(
        &mut self,
        enclosure: &Enclosure,
        service: Service,
        mut sandbox: Sandbox,
        setup: setup::Service,
    ) -> Result<()> {
        let program = Program::install(self.context, service, &mut sandbox);
        let supervised = self.get(service)?;
        supervised.spec.program = program;
        supervised.spec.sandbox = sandbox;
        supervised.spec.setup.service = Some(setup);
        supervised.kill(Cause::Renewed);
        if !self.wait_for_exit(service, EXIT_TIMEOUT) {
            return Err(format!("the {} service is busy", service.name).into());
        }
        self.get(service)?.restart(enclosure);
        self.started(service, None).map(drop)
    }

    /// Returns once every service has had its first start, whatever came of it.
    pub fn wake_all(&mut self, enclosure: &Enclosure) {
        self.services.iter_mut().for_each(|supervised| supervised.wake(enclosure));
        let deadline = Instant::now() + WAKE_TIMEOUT;
        let is_new =
            |it: &&mut Supervised| it.restarts() == 0 && matches!(it.phase, Phase::Starting { .. });
        for supervised in self.services.iter_mut().filter(is_new) {
            let has_spoken = |process: &Process| ready(&[process.control.as_fd()], Some(deadline));
            if supervised.live().is_some_and(|process| has_spoken(process) == [true]) {
                supervised.read_started();
            }
        }
    }

    pub fn get(&mut self, service: Service) -> Result<&mut Supervised> {
        let found = self.services.iter_mut().find(|supervised| supervised.service() == service);
        Ok(found.ok_or_else(|| format!("the {} service was never started", service.name))?)
    }

    /// Waits for a service's first start. One that fails then is not tried again. The wait ends early if
    /// the launcher says anything, or goes.
    pub fn started(&mut self, service: Service, launcher: Option<&Channel>) -> Result<Started> {
        let supervised = self.get(service)?;
        if let Some(process) = supervised.live() {
            let sources: Vec<_> =
                [&process.control].into_iter().chain(launcher).map(AsFd::as_fd).collect();
            match ready(&sources, supervised.next_deadline())[..] {
                [false, true] => return Err("the start was interrupted".into()),
                [false, ..] => supervised.kill(Cause::Hung("did not start in time")),
                _ => {}
            }
        }
        if let Some(started) = supervised.read_started() {
            return Ok(started);
        }
        self.wait_for_exit(service, EXIT_TIMEOUT);
        Err(self.get(service)?.failure("").into())
    }

    /// Keeps the services running until something needs the caller. Fails for a crash loop.
    pub fn next_events(
        &mut self,
        enclosure: &Enclosure,
        others: &[BorrowedFd<'_>],
        until: Option<Instant>,
    ) -> Result<Vec<Event>> {
        enum Source {
            Exits,
            Heartbeat(Service),
            Started(Service),
            Client(Service),
            Event(Event),
        }
        let mut sources = vec![(Source::Exits, self.exits.as_fd())];
        sources.extend(
            others.iter().enumerate().map(|(place, fd)| (Source::Event(Event::Other(place)), *fd)),
        );
        for (supervised, process) in self.services.iter().filter_map(|it| Some((it, it.live()?))) {
            let service = supervised.service();
            if process.unanswered > 0 {
                sources.push((Source::Heartbeat(service), process.heartbeat.as_fd()));
            }
            if process.messages >= MESSAGES_PER_HEARTBEAT {
                continue;
            }
            let control = if supervised.phase == Phase::Serving {
                Source::Event(Event::Control(service))
            } else {
                Source::Started(service)
            };
            sources.push((control, process.control.as_fd()));
            sources.extend(
                process
                    .requests
                    .iter()
                    .map(|channel| (Source::Event(Event::Request(service)), channel.as_fd())),
            );
        }
        for supervised in self.services.iter().filter(|it| it.is_deferred()) {
            let listeners = supervised.spec.descriptors.iter();
            sources.extend(listeners.map(|it| (Source::Client(supervised.service()), it.as_fd())));
        }
        let (sources, descriptors): (Vec<_>, Vec<_>) = sources.into_iter().unzip();
        let moments = self.services.iter().filter_map(Supervised::next_deadline);
        let deadline = moments.chain(until).chain([self.next_heartbeat]).min();
        let is_ready = self.exits.during(|| ready(&descriptors, deadline));

        let mut events = Vec::new();
        for (source, _) in sources.into_iter().zip(is_ready).filter(|(_, is_ready)| *is_ready) {
            match source {
                Source::Exits => self.collect(),
                Source::Client(service) => self.get(service)?.wake(enclosure),
                Source::Started(service) => drop(self.get(service)?.read_started()),
                Source::Heartbeat(service) => {
                    let supervised = self.get(service)?;
                    if supervised.process.as_mut().is_some_and(|process| !process.read_heartbeat())
                    {
                        supervised.read_started();
                    }
                }
                Source::Event(event) => events.push(event),
            }
        }
        // An event is about the process that was running, and must not reach its successor.
        events.retain(|event| match *event {
            Event::Control(service) | Event::Request(service) => self.count_message(service),
            Event::Other(_) => true,
        });
        let is_heartbeat_due = self.take_due_heartbeat();
        for supervised in &mut self.services {
            supervised.advance(enclosure, is_heartbeat_due)?;
        }
        Ok(events)
    }

    /// Counts a message against the service's quota. Returns false if the service is no longer running.
    fn count_message(&mut self, service: Service) -> bool {
        let Ok(supervised) = self.get(service) else { return false };
        if supervised.live().is_none() {
            return false;
        }
        if let Some(process) = &mut supervised.process {
            process.messages += 1;
        }
        true
    }

    /// The pids of the services and the inits.
    pub fn pids(&self) -> impl Iterator<Item = i32> {
        let services = self.services.iter().filter_map(|it| Some(it.process.as_ref()?.pid));
        services.chain(self.inits.keys().copied()).map(|pid| pid.as_raw_nonzero().get())
    }

    /// Signals every init, and says whether all have ended in time. The view is served meanwhile, because a process
    /// writes its shared mappings back as it exits.
    pub fn end_workloads(&mut self, enclosure: &Enclosure, number: i32, grace: Duration) -> bool {
        self.inits.keys().for_each(|init| signal(*init, number));
        let deadline = Instant::now() + grace;
        while !self.wait_until(VIEW_CHECK_INTERVAL, |children| children.inits.is_empty()) {
            if self.supervise_files(enclosure).is_err() || deadline <= Instant::now() {
                return false;
            }
        }
        true
    }

    /// Supervises the files service as `next_events` does every service, but without waiting.
    fn supervise_files(&mut self, enclosure: &Enclosure) -> Result<()> {
        let is_heartbeat_due = self.take_due_heartbeat();
        let files = self.get(Service::FILES)?;
        let can_read = |source: BorrowedFd<'_>| ready(&[source], Some(Instant::now())) == [true];
        if files.live().is_some_and(|process| can_read(process.control.as_fd())) {
            files.read_started();
        }
        if let Some(process) = files.process.as_mut().filter(|it| can_read(it.heartbeat.as_fd())) {
            process.read_heartbeat();
        }
        files.advance(enclosure, is_heartbeat_due)
    }

    fn take_due_heartbeat(&mut self) -> bool {
        let is_heartbeat_due = self.next_heartbeat <= Instant::now();
        if is_heartbeat_due {
            self.next_heartbeat = Instant::now() + HEARTBEAT_INTERVAL;
        }
        is_heartbeat_due
    }

    /// Tells a service that is serving to stop, and does not wait for that.
    pub fn dismiss(&mut self, service: Service, stop: &Stop) -> bool {
        let Ok(supervised) = self.get(service) else { return false };
        let is_serving = supervised.phase == Phase::Serving;
        if is_serving {
            supervised.dismiss(stop);
        }
        is_serving
    }

    /// Kills the inits and every service that is not spared. The view is released first, so that killing its server
    /// frees whatever waits on it.
    pub fn kill_all_but(&mut self, is_spared: impl Fn(Service) -> bool) {
        self.inits.keys().for_each(|pid| signal(*pid, libc::SIGKILL));
        self.early.kill_all();
        for supervised in self.services.iter_mut().filter(|it| !is_spared(it.service())) {
            supervised.spec.give_up_view();
            if let Some(process) = &supervised.process {
                process.signal(libc::SIGKILL);
            }
            supervised.phase = Phase::Dismissed;
        }
    }

    /// Stops a service, and fails if it may not have finished its work. One that is down is restarted to finish it.
    pub fn stop(
        &mut self,
        enclosure: &Enclosure,
        service: Service,
        stop: &Stop,
        grace: Duration,
    ) -> Result<()> {
        self.collect();
        if matches!(self.get(service)?.phase, Phase::Leaving { .. } | Phase::Ending) {
            self.wait_for_exit(service, EXIT_TIMEOUT);
        }
        let supervised = self.get(service)?;
        if matches!(supervised.phase, Phase::Down { .. }) && stop.failure.is_none() {
            supervised.restart(enclosure);
        }
        supervised.dismiss(stop);
        self.wait_for_exit(service, grace);
        let supervised = self.get(service)?;
        if supervised.phase == Phase::Finished {
            Ok(())
        } else {
            Err(supervised.failure("").into())
        }
    }

    pub fn wait_for_exit(&mut self, service: Service, timeout: Duration) -> bool {
        self.wait_until(timeout, |children| {
            children.services.iter().all(|it| it.service() != service || it.process.is_none())
        })
    }

    fn collect(&mut self) {
        while self.exits.take().is_some() {}
        let options = WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED;
        while let Ok(Some((pid, status))) = wait(options) {
            if status.exited() || status.signaled() {
                self.inits.remove(&pid);
                self.early.forget(pid);
            } else if status.stopped() && self.inits.contains_key(&pid) {
                // Python's is not the first process of its namespace, so the box can stop it.
                let _ = kill_process(pid, rustix::process::Signal::CONT);
            }
            let is_its = |it: &&mut Supervised| {
                it.process.as_ref().is_some_and(|process| process.pid == pid)
            };
            self.services
                .iter_mut()
                .filter(is_its)
                .for_each(|supervised| supervised.record_status(status));
        }
    }

    fn wait_until(&mut self, timeout: Duration, done: impl Fn(&Self) -> bool) -> bool {
        let deadline = Instant::now() + timeout;
        self.collect();
        while !done(self)
            && self.exits.during(|| ready(&[self.exits.as_fd()], Some(deadline))) == [true]
        {
            self.collect();
        }
        done(self)
    }
}

/// Whether a service's start can be deferred. It must be Bulkhead's own program, nothing in its set-up may be
/// refusable, and no limit may leave it without room later.
fn can_wait(config: &Config, service: Service, setup: Option<&setup::Service>) -> bool {
    let is_plain = match setup {
        Some(setup::Service::Egress(egress)) => {
            egress.routes.is_empty()
                && egress.hosts.is_empty()
                && egress.extra_roots_pem.is_empty()
                && egress.targets.is_empty()
                && egress.proxy.iter().all(|proxy| proxy.http.is_empty() && proxy.https.is_empty())
        }
        _ => service.starts_on_demand,
    };
    is_plain && !config.checkpoints.contains_key(service.name) && config.limits == Limits::default()
}

/// Waits for any source to be readable, and says which are. All are false if the deadline passed first.
pub(super) fn ready(sources: &[BorrowedFd<'_>], deadline: Option<Instant>) -> Vec<bool> {
    let mut watched: Vec<_> =
        sources.iter().map(|source| PollFd::from_borrowed_fd(*source, PollFlags::IN)).collect();
    let left = || Timespec::try_from(deadline?.saturating_duration_since(Instant::now())).ok();
    // Besides an interruption, it fails only for lack of memory. Nothing is then ready.
    let _ = rustix::io::retry_on_intr(|| poll(&mut watched, left().as_ref()));
    watched.iter().map(|source| !source.revents().is_empty()).collect()
}
