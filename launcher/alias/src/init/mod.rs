//! The first process of a workload's sandbox. It starts jobs for the shell checkpoint, traces
//! everything that they start, and lets no program run its first instruction without a ruling. Under the
//! portable engine it only starts them.
//!
//! It never waits for a traced process to act, as that process may be waiting for it.

#[cfg(target_os = "linux")]
mod displacing;
#[cfg(target_os = "linux")]
mod exec;
mod fd_store;
#[cfg(target_os = "linux")]
mod folder;
mod job;
mod leaders;
#[cfg(target_os = "linux")]
mod locate;
#[cfg(target_os = "linux")]
mod name_link;
mod notice;
#[cfg(target_os = "linux")]
mod obstacles;
#[cfg(target_os = "linux")]
mod ptrace;
#[cfg(target_os = "linux")]
mod tracer;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;
use std::time::Duration;

use bulkhead_proto::v1::job_status::Status;
use bulkhead_proto::v1::{
    FromInit, InitSetup, JobEvent, JobStatus, Noticed, StartJob, ToInit, from_init, to_init,
};
use bulkhead_proto::{Channel, ChannelError};
use bulkhead_sandbox::{JobRules, Signals, sys};
use nix::sys::signal::Signal;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, getppid};

use fd_store::{StoredJob, SupervisorChannel};
use job::Job;

use crate::client::Ended;
use crate::limit_notices::LimitNotices;

/// Nothing tells init when the processes of a sandbox that has joined its own have ended.
const NEIGHBOUR_CHECK: Duration = Duration::from_millis(1);

#[derive(PartialEq, Eq)]
enum Progress {
    Idle,
    More,
    NoneLeft,
}

struct Init {
    channel: Channel,
    supervisor: SupervisorChannel,
    setup: InitSetup,
    rules: JobRules,
    limit_notices: LimitNotices,
    jobs: HashMap<u64, Job>,
    kept: HashMap<u64, StoredJob>,
    #[cfg(target_os = "linux")]
    tracer: tracer::Tracer,
    #[cfg(target_os = "linux")]
    obstacles: obstacles::Obstacles,
    #[cfg(target_os = "linux")]
    last_caller: displacing::LastCaller,
    /// Messages that arrived while an exit status was being recorded.
    postponed: VecDeque<(ToInit, Vec<OwnedFd>)>,
    /// Exit once no process and no client is left.
    closing: bool,
    /// The box is stopping, so no client is waited for.
    terminated: bool,
}

/// Runs init. Standard input is its channel to the shell checkpoint, and standard output is the supervisor's channel,
/// which brings its set-up.
pub fn main() -> ExitCode {
    // When init ends, the kernel kills every process that it traces, and all in its sandbox. So any
    // failure fails closed.
    let Ok(channel) = Channel::from_stdin() else { return ExitCode::FAILURE };
    let run = |mut init: Init| {
        let ended = init.run();
        // Where there is no namespace, the supervisor ends the rest when the box stops.
        init.jobs.values().for_each(|job| job.signal(libc::SIGKILL));
        ended
    };
    match Init::new(channel).and_then(run) {
        Ok(()) | Err(ChannelError::Closed) => ExitCode::SUCCESS,
        Err(error) => {
            crate::client::complain(&format!("a sandbox's init failed: {error}"));
            ExitCode::FAILURE
        }
    }
}

impl Init {
    fn new(channel: Channel) -> Result<Self, ChannelError> {
        let (supervisor, setup, memory_events) = SupervisorChannel::receive_setup()?;
        let limit_notices = LimitNotices::new(&setup, memory_events);
        let rules = JobRules::open(&setup).map_err(io::Error::other)?;
        Ok(Self {
            channel,
            supervisor,
            setup,
            rules,
            limit_notices,
            jobs: HashMap::new(),
            kept: HashMap::new(),
            #[cfg(target_os = "linux")]
            tracer: Default::default(),
            #[cfg(target_os = "linux")]
            obstacles: obstacles::Obstacles::new()?,
            #[cfg(target_os = "linux")]
            last_caller: Default::default(),
            postponed: VecDeque::new(),
            closing: false,
            terminated: false,
        })
    }

    fn run(&mut self) -> Result<(), ChannelError> {
        let signals = Signals::intercept([Signal::SIGCHLD, Signal::SIGTERM].into_iter().collect())?;
        #[cfg(target_os = "linux")]
        if self.has_joined_another() {
            // The kernel gives process 1 both of these by itself.
            rustix::process::set_child_subreaper(Some(rustix::process::getpid()))
                .map_err(io::Error::from)?;
            sys::block_signals(u64::MAX);
        }
        let mut progress = Progress::Idle;
        loop {
            let timeout = match progress {
                Progress::More => Some(Duration::ZERO),
                Progress::NoneLeft if self.terminated => Some(NEIGHBOUR_CHECK),
                _ => None,
            };
            #[cfg(target_os = "linux")]
            let timeout = timeout.or(self.tracer.poll_timeout());
            let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
            let leaders = self.jobs.values().filter_map(|job| Some(job.leader.as_ref()?.as_fd()));
            let sources = [self.channel.as_fd(), signals.as_fd()].into_iter().chain(leaders);
            #[cfg(target_os = "linux")]
            let sources = sources.chain(self.obstacles.calls.as_ref().map(AsFd::as_fd));
            let mut sources: Vec<_> =
                sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            signals
                .during(|| rustix::io::retry_on_intr(|| poll(&mut sources, timeout.as_ref())))?;
            #[cfg(target_os = "linux")]
            let has_a_call = self.obstacles.calls.is_some()
                && sources.last().is_some_and(|calls| calls.revents().contains(PollFlags::IN));
            if sources.first().is_some_and(|channel| !channel.revents().is_empty()) {
                let received = self.receive()?;
                self.postponed.extend(received);
            }
            #[cfg(target_os = "linux")]
            if has_a_call {
                self.answer_refused_call()?;
            }
            while let Some((number, sender)) = signals.take() {
                // For a signal from outside the pid namespace, the sender and the parent are both 0.
                if number == libc::SIGTERM && sender == Pid::as_raw(getppid()) {
                    self.terminate();
                }
            }
            progress = match self.setup.untraced {
                #[cfg(target_os = "linux")]
                false => self.follow_processes()?,
                _ => self.follow_leaders()?,
            };
            while let Some((message, descriptors)) = self.postponed.pop_front() {
                self.handle_message(message, descriptors)?;
            }
            let is_awaited = !self.kept.is_empty() && !self.terminated;
            if progress == Progress::NoneLeft
                && self.closing
                && self.jobs.is_empty()
                && !is_awaited
                && !self.has_neighbours()
            {
                return Ok(());
            }
        }
    }

    fn has_joined_another(&self) -> bool {
        self.setup.shares_processes && std::process::id() != 1
    }

    /// Whether another sandbox's processes would be killed if this init ended now.
    fn has_neighbours(&self) -> bool {
        self.setup.shares_processes && std::process::id() == 1 && sys::kill(-1, 0).is_ok()
    }

    fn terminate(&mut self) {
        self.closing = true;
        self.terminated = true;
        if self.has_joined_another() {
            // That sandbox's init signals the processes of both.
            return;
        }
        for number in [libc::SIGTERM, libc::SIGCONT] {
            // Only for a namespace's first process does -1 mean no more than its sandbox.
            match std::process::id() {
                1 => drop(sys::kill(-1, number)),
                _ => self.jobs.values().for_each(|job| job.signal(number)),
            }
        }
    }

    /// Returns `None` if the checkpoint has been replaced, and init has switched to the new one's channel.
    fn receive(&mut self) -> Result<Option<(ToInit, Vec<OwnedFd>)>, ChannelError> {
        match self.channel.receive_with() {
            Err(ChannelError::Closed) => self.switch_channel().map(|()| None),
            other => other.map(Some),
        }
    }

    fn handle_message(
        &mut self,
        message: ToInit,
        descriptors: Vec<OwnedFd>,
    ) -> Result<(), ChannelError> {
        match message.body {
            Some(to_init::Body::Start(start)) => self.start(&start, descriptors)?,
            Some(to_init::Body::Signal(signal)) => {
                if let Some(job) = self.jobs.get(&signal.job) {
                    job.signal(signal.number);
                }
            }
            #[cfg(target_os = "linux")]
            Some(to_init::Body::Ruling(ruling)) => self.apply_ruling(ruling),
            Some(to_init::Body::Notice(notice)) => {
                match self.setup.untraced {
                    #[cfg(target_os = "linux")]
                    false => self.deliver_to_thread(&notice),
                    _ => self.deliver_to_newest(&notice.text),
                }
                self.send(from_init::Body::Noticed(Noticed { id: notice.id }))?;
            }
            #[cfg(target_os = "linux")]
            Some(to_init::Body::Waiting(exec)) => self.check_on(exec.pid, exec.serial)?,
            Some(to_init::Body::Release(job)) => drop(self.kept.remove(&job)),
            _ => {}
        }
        Ok(())
    }

    fn start(
        &mut self,
        start: &StartJob,
        mut descriptors: Vec<OwnedFd>,
    ) -> Result<(), ChannelError> {
        let inherited =
            start.inheritance.as_ref().map_or(0, |inheritance| inheritance.descriptors.len());
        let to_keep = descriptors.split_off(inherited.min(descriptors.len()));
        self.closing |= self.setup.single_job;
        match Job::start(start, descriptors, &self.rules, &self.setup) {
            Ok((job, terminal)) => {
                #[cfg(target_os = "linux")]
                if !self.setup.untraced {
                    self.tracer.add(job.first(), start.job, start.lineage.unwrap_or_default());
                }
                self.jobs.insert(start.job, job);
                let reported = if terminal.is_empty() {
                    Ok(())
                } else {
                    self.report(start.job, Status::Terminal(true), &terminal)
                };
                if let Some(custody) = start.custody.clone() {
                    let kept = StoredJob { custody, descriptors: to_keep, terminal, ended: None };
                    self.kept.insert(start.job, kept);
                }
                reported
            }
            Err(error) => {
                let error = self.limit_notices.explain_failed_start(&error);
                self.report(
                    start.job,
                    Status::Failed(format!("cannot start the command: {error}")),
                    &[],
                )?;
                self.send(from_init::Body::JobGone(start.job))
            }
        }
    }

    fn report_end(&mut self, job: u64, ended: Ended) -> Result<(), ChannelError> {
        let status = match ended {
            Ended::Exited(status) => Status::Exited(status.into()),
            Ended::Killed(signal) => Status::Killed(signal),
        };
        self.kept.entry(job).and_modify(|kept| kept.ended = Some(status.clone()));
        self.report(job, status, &[])
    }

    fn report(&self, job: u64, status: Status, terminal: &[OwnedFd]) -> Result<(), ChannelError> {
        let event = JobEvent { job, status: Some(JobStatus { status: Some(status) }) };
        self.send_with(from_init::Body::Job(event), terminal)
    }

    fn send(&self, body: from_init::Body) -> Result<(), ChannelError> {
        self.send_with(body, &[])
    }

    fn send_with(
        &self,
        body: from_init::Body,
        descriptors: &[OwnedFd],
    ) -> Result<(), ChannelError> {
        let descriptors: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
        match self.channel.send_with(&FromInit { body: Some(body) }, &descriptors) {
            // The next read sees the closed channel too, and init then repeats what matters to the new checkpoint.
            Err(ChannelError::Closed) => Ok(()),
            other => other,
        }
    }
}
