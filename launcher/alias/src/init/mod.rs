//! The first process of a workload's sandbox. It starts jobs for the shell checkpoint, traces
//! everything that they start, and lets no program run its first instruction without a ruling.
//!
//! It never waits for a traced process to act, as that process may be waiting for it.

mod custody;
mod exec;
mod job;
mod notice;
mod ptrace;
mod tracer;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;
use std::time::Duration;

use bulkhead_sandbox::linux::{JobRules, sys};
use bulkhead_wire::proto::job_status::Status;
use bulkhead_wire::proto::{
    FromInit, InitSetup, JobEvent, JobStatus, Notice, Noticed, StartJob, ToInit, from_init,
    notice::Subject, to_init,
};
use bulkhead_wire::{Link, LinkError};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use custody::{Kept, Launcher};
use job::Job;
use tracer::Tracer;

use crate::shortage::Shortages;

/// How long a new thread may wait for its parent's report of it.
const ADOPTION_TIME: Duration = Duration::from_secs(2);

struct Init {
    link: Link,
    launcher: Launcher,
    setup: InitSetup,
    rules: JobRules,
    shortages: Shortages,
    jobs: HashMap<u64, Job>,
    kept: HashMap<u64, Kept>,
    tracer: Tracer,
    left: notice::LeftDenials,
    /// Messages that arrived while an exit status was being recorded.
    postponed: VecDeque<(ToInit, Vec<OwnedFd>)>,
    /// Exit once no process and no client is left.
    closing: bool,
    /// The box is stopping, so no client is waited for.
    terminated: bool,
}

/// Has its checkpoint's link as standard input, and as standard output the link that brings its set-up.
pub fn main() -> ExitCode {
    // When init ends, the kernel kills every process that it traces, and all in its sandbox. So any
    // failure fails closed.
    let Ok(link) = Link::from_stdin() else { return ExitCode::FAILURE };
    match Init::new(link).and_then(Init::run) {
        Ok(()) | Err(LinkError::Closed) => ExitCode::SUCCESS,
        Err(error) => {
            crate::client::complain(&format!("a sandbox's init failed: {error}"));
            ExitCode::FAILURE
        }
    }
}

impl Init {
    fn new(link: Link) -> Result<Self, LinkError> {
        let (launcher, setup, memory_events) = Launcher::greet()?;
        let shortages = Shortages::new(&setup, memory_events);
        let rules = JobRules::open(&setup).map_err(io::Error::other)?;
        let (jobs, kept, tracer, left, postponed) = Default::default();
        Ok(Self {
            link,
            launcher,
            setup,
            rules,
            shortages,
            jobs,
            kept,
            tracer,
            left,
            postponed,
            closing: false,
            terminated: false,
        })
    }

    fn run(mut self) -> Result<(), LinkError> {
        let set: SigSet = [Signal::SIGCHLD, Signal::SIGTERM].into_iter().collect();
        set.thread_block().map_err(io::Error::from)?;
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let signals = SignalFd::with_flags(&set, flags).map_err(io::Error::from)?;
        let mut more_events = false;
        loop {
            let timeout = match more_events {
                true => Some(Duration::ZERO),
                false => self.tracer.has_unclaimed().then_some(ADOPTION_TIME),
            };
            let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
            let mut sources =
                [PollFd::new(&self.link, PollFlags::IN), PollFd::new(&signals, PollFlags::IN)];
            rustix::io::retry_on_intr(|| poll(&mut sources, timeout.as_ref()))?;
            let [message, signal] = sources.map(|source| !source.revents().is_empty());
            if message {
                let received = self.receive()?;
                self.postponed.extend(received);
            }
            while signal && let Ok(Some(info)) = signals.read_signal() {
                // A sender outside this pid namespace, the launcher, shows as pid 0. Only for a
                // namespace's first process does -1 mean no more than its sandbox.
                if info.ssi_signo == libc::SIGTERM as u32
                    && info.ssi_pid == 0
                    && std::process::id() == 1
                {
                    (self.closing, self.terminated) = (true, true);
                    let _ =
                        sys::kill(-1, libc::SIGTERM).and_then(|()| sys::kill(-1, libc::SIGCONT));
                }
            }
            let progress = self.follow_processes()?;

            more_events = progress == tracer::Progress::More;
            while let Some((message, descriptors)) = self.postponed.pop_front() {
                self.obey(message, descriptors)?;
            }
            let is_awaited = !self.kept.is_empty() && !self.terminated;
            if progress == tracer::Progress::NoneLeft
                && self.closing
                && self.jobs.is_empty()
                && !is_awaited
            {
                return Ok(());
            }
            self.tracer.kill_unclaimed(ADOPTION_TIME);
        }
    }

    /// `None` if the checkpoint has been replaced instead.
    fn receive(&mut self) -> Result<Option<(ToInit, Vec<OwnedFd>)>, LinkError> {
        match self.link.receive_with() {
            Err(LinkError::Closed) => self.turn_to_next_link().map(|()| None),
            other => other.map(Some),
        }
    }

    fn obey(&mut self, message: ToInit, descriptors: Vec<OwnedFd>) -> Result<(), LinkError> {
        match message.body {
            Some(to_init::Body::Start(start)) => self.start(&start, descriptors)?,
            Some(to_init::Body::Signal(signal)) => {
                if let Some(job) = self.jobs.get(&signal.job) {
                    job.signal(signal.number);
                }
            }
            Some(to_init::Body::Ruling(ruling)) => self.carry_out(ruling),
            Some(to_init::Body::Notice(notice)) => {
                self.deliver(&notice);
                self.send(from_init::Body::Noticed(Noticed { id: notice.id }))?;
            }
            Some(to_init::Body::Release(job)) => drop(self.kept.remove(&job)),
            Some(to_init::Body::Recorded(_)) | None => {}
        }
        Ok(())
    }

    fn start(&mut self, start: &StartJob, mut descriptors: Vec<OwnedFd>) -> Result<(), LinkError> {
        let inherited =
            start.inheritance.as_ref().map_or(0, |inheritance| inheritance.descriptors.len());
        let to_keep = descriptors.split_off(inherited.min(descriptors.len()));
        self.closing |= self.setup.single_job;
        match Job::start(start, descriptors, &self.rules, self.setup.trace_descendants) {
            Ok((job, terminal)) => {
                self.tracer.add(job.first(), start.job, start.lineage.unwrap_or_default());
                self.jobs.insert(start.job, job);
                let reported = match terminal.is_empty() {
                    true => Ok(()),
                    false => self.report(start.job, Status::Terminal(true), &terminal),
                };
                if let Some(custody) = start.custody.clone() {
                    let kept = Kept { custody, descriptors: to_keep, terminal, ended: None };
                    self.kept.insert(start.job, kept);
                }
                reported
            }
            Err(error) => {
                let error = self.shortages.explain_failed_start(&error);
                self.report(
                    start.job,
                    Status::Failed(format!("cannot start the command: {error}")),
                    &[],
                )?;
                self.send(from_init::Body::JobGone(start.job))
            }
        }
    }

    fn deliver(&mut self, notice: &Notice) {
        let thread = match &notice.subject {
            Some(Subject::Process(process)) => Some(process.thread),
            Some(Subject::ClientPort(port)) => notice::owner_of_port(*port, self.tracer.threads()),
            None => None,
        };
        if let Some(Subject::Process(process)) =
            notice.subject.filter(|_| self.setup.leaves_denials)
        {
            self.left.leave(process.thread, &notice.text);
        }
        if let Some(thread) = thread {
            self.tell(thread, &notice.text);
        }
    }

    /// Prints a denial for the job that a thread belongs to.
    fn tell(&mut self, thread: i32, text: &str) {
        // An untraced tool's children are unknown, but its sandbox has only the one job.
        let only_job = self.jobs.keys().next().copied().filter(|_| !self.setup.trace_descendants);
        if let Some(job) =
            self.tracer.job_of(thread).or(only_job).and_then(|id| self.jobs.get_mut(&id))
        {
            job.denials.print(thread, text);
        }
    }

    fn report(&self, job: u64, status: Status, terminal: &[OwnedFd]) -> Result<(), LinkError> {
        let event = JobEvent { job, status: Some(JobStatus { status: Some(status) }) };
        self.send_with(from_init::Body::Job(event), terminal)
    }

    fn send(&self, body: from_init::Body) -> Result<(), LinkError> {
        self.send_with(body, &[])
    }

    fn send_with(&self, body: from_init::Body, descriptors: &[OwnedFd]) -> Result<(), LinkError> {
        let descriptors: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
        match self.link.send_with(&FromInit { body: Some(body) }, &descriptors) {
            // The next read finds that out too, and what matters is then said again.
            Err(LinkError::Closed) => Ok(()),
            other => other,
        }
    }
}
