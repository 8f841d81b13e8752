//! Follows every thread in the sandbox from its birth to its exit.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use bulkhead_proto::ChannelError;
use bulkhead_proto::v1::job_status::Status;
use bulkhead_proto::v1::{
    ExecRuling, Lineage, ProcessEnded, exec_ruling::Ruling, from_init, to_init,
};
use bulkhead_sandbox::linux::sys;

use super::locate::DenialLinks;
use super::ptrace::{self, Event, Stop};
use super::{Init, Progress, exec};
use crate::client::Ended;
use crate::out_of_reach::{Explainer, Watched};

/// The checkpoint's messages are read after this many events, however busy the sandbox is.
const EVENTS_PER_TURN: usize = 64;
/// How long a new thread may wait for its parent's report of it.
const ADOPTION_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Tracer {
    threads: HashMap<i32, Thread>,
    /// New threads that stopped before their parent reported them. They stay stopped until it does.
    unclaimed: HashMap<i32, Instant>,
    execs: u64,
    pub denial_links: DenialLinks,
    explainer: Explainer,
}

struct Thread {
    job: u64,
    /// The process that started the program which it runs: itself, or an ancestor from which it has only forked.
    program: i32,
    lineage: Lineage,
    /// The serial number of the exec at which the thread is stopped.
    held_at: Option<u64>,
    /// Init has rewritten it to run the alias, so its next exec needs no ruling.
    becoming_alias: bool,
    /// It stands in for a command in another sandbox, and ends as that does.
    is_alias: bool,
    awaited: Vec<String>,
    watched: Watched,
}

impl Tracer {
    pub fn add(&mut self, pid: i32, job: u64, lineage: Lineage) {
        self.threads.insert(
            pid,
            Thread {
                job,
                program: pid,
                lineage,
                held_at: None,
                becoming_alias: false,
                is_alias: false,
                awaited: Vec::new(),
                watched: Watched::default(),
            },
        );
    }

    pub fn job_of(&self, thread: i32) -> Option<u64> {
        Some(self.threads.get(&thread)?.job)
    }

    pub fn program_of(&self, thread: i32) -> Option<i32> {
        let program = self.threads.get(&thread)?.program;
        // A daemon outlives the process that started its program.
        Some(if self.threads.contains_key(&program) { program } else { thread })
    }

    pub fn threads(&self) -> impl Iterator<Item = i32> {
        self.threads.keys().copied()
    }

    /// The processes that are stopped at an exec.
    pub fn held(&self) -> Vec<i32> {
        self.threads
            .iter()
            .filter(|(_, thread)| thread.held_at.is_some())
            .map(|(pid, _)| *pid)
            .collect()
    }

    /// How long init may sleep.
    pub fn poll_timeout(&self) -> Option<Duration> {
        (!self.unclaimed.is_empty()).then_some(ADOPTION_TIMEOUT)
    }

    /// A parent that is killed in the middle of a fork never reports its child.
    fn kill_unclaimed(&mut self) {
        for (thread, _) in self.unclaimed.extract_if(|_, since| since.elapsed() >= ADOPTION_TIMEOUT)
        {
            let _ = sys::kill(thread, libc::SIGKILL);
        }
    }
}

impl Init {
    pub(super) fn follow_processes(&mut self) -> Result<Progress, ChannelError> {
        let progress = self.take_events();
        self.tracer.kill_unclaimed();
        progress
    }

    fn take_events(&mut self) -> Result<Progress, ChannelError> {
        for _ in 0..EVENTS_PER_TURN {
            match ptrace::next_event() {
                Event::Nothing => return Ok(Progress::Idle),
                Event::NoChildren => return Ok(Progress::NoneLeft),
                Event::Stopped(thread, stop) => self.on_stop(thread, stop)?,
                Event::Ended(thread, ended) => self.on_end(thread, ended)?,
            }
        }
        Ok(Progress::More)
    }

    fn on_stop(&mut self, id: i32, stop: Stop) -> Result<(), ChannelError> {
        let Some(thread) = self.tracer.threads.get_mut(&id) else {
            self.tracer.unclaimed.insert(id, Instant::now());
            return Ok(());
        };
        let job = thread.job;
        match stop {
            Stop::Signal(signal) => {
                if !self.setup.ahead_names.is_empty() {
                    ptrace::repeat_interrupted_displacement(id);
                }
                ptrace::resume(id, signal);
            }
            Stop::Trap => ptrace::resume(id, 0),
            Stop::Group(signal) => {
                ptrace::leave_stopped(id);
                if self.jobs.get(&job).is_some_and(|job| job.is_led_by(id)) {
                    self.report(job, Status::Stopped(signal), &[])?;
                }
            }
            Stop::Forked(child) => {
                let Lineage { under_spawn, step, .. } = thread.lineage;
                let lineage = Lineage { under_spawn, step, ..Lineage::default() };
                let watched = thread.watched.for_a_child();
                let program = thread.program;
                self.tracer.add(child, job, lineage);
                self.tracer.threads.entry(child).and_modify(|child| {
                    child.watched = watched;
                    child.program = program;
                });
                self.jobs.entry(job).and_modify(|job| job.threads += 1);
                if self.tracer.unclaimed.remove(&child).is_some() {
                    ptrace::resume(child, 0);
                }
                ptrace::resume(id, 0);
            }
            Stop::Exec { former } => {
                self.last_caller.forget();
                // A thread that calls exec takes over the id of its process.
                if former != id {
                    self.forget(former)?;
                }
                self.on_exec(id)?;
            }
        }
        Ok(())
    }

    pub(super) fn on_exec(&mut self, pid: i32) -> Result<(), ChannelError> {
        let Some(thread) = self.tracer.threads.get_mut(&pid) else { return Ok(()) };
        if std::mem::take(&mut thread.becoming_alias) {
            ptrace::resume(pid, 0);
            return Ok(());
        }
        let link = self.jobs.get_mut(&thread.job).and_then(|job| job.link.take());
        match exec::inspect(pid) {
            Ok(exec) if link.as_ref().is_some_and(|link| !link.has_loaded(&exec)) => {
                self.refuse(pid, "the program was replaced as it started");
            }
            Ok(mut exec) => {
                if link.is_some() {
                    exec.typed.clone_from(&exec.executable);
                    exec.located.clone_from(&exec.executable);
                }
                self.tracer.execs += 1;
                thread.held_at = Some(self.tracer.execs);
                thread.program = pid;
                self.obstacles.note_exec(&exec);
                exec.job = thread.job;
                exec.serial = self.tracer.execs;
                exec.lineage = Some(thread.lineage);
                if self.setup.surroundings.is_some() {
                    thread.watched.note(&exec);
                }
                match self.send(from_init::Body::Exec(exec)) {
                    Err(error @ ChannelError::TooLarge(_)) => self.refuse(pid, &error.to_string()),
                    other => other?,
                }
            }
            // The process has been killed meanwhile, so there is nothing to report.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ESRCH | libc::ENOENT)) => {
                ptrace::exit_refused(pid)
            }
            Err(error) => self
                .refuse(pid, &format!("a program that cannot be inspected may not run: {error}")),
        }
        Ok(())
    }

    pub(super) fn apply_ruling(&mut self, ruling: ExecRuling) {
        let held = self
            .tracer
            .threads
            .get_mut(&ruling.pid)
            .filter(|thread| thread.held_at == Some(ruling.serial));
        let Some(thread) = held else {
            if !ruling.awaited.is_empty() {
                // The process was killed while it waited. Pid 0 says that init expects no acknowledgement.
                let ended = ProcessEnded {
                    awaited: ruling.awaited,
                    status: 128 + libc::SIGKILL,
                    ..ProcessEnded::default()
                };
                let _ = self.send(from_init::Body::Ended(ended));
            }
            return;
        };
        thread.held_at = None;
        thread.awaited.extend(ruling.awaited);
        match ruling.ruling {
            Some(Ruling::Run(lineage)) => {
                thread.lineage = lineage;
                if ruling.is_a_debugger {
                    ptrace::release_children(ruling.pid);
                    self.obstacles.note_release(ruling.pid);
                }
                ptrace::resume(ruling.pid, 0);
            }
            Some(Ruling::HandOver(ticket)) => {
                thread.becoming_alias = true;
                thread.is_alias = true;
                let mut name = format!("{}{ticket}", crate::TICKET_PREFIX);
                if ruling.hides_arguments
                    && exec::arguments(ruling.pid)
                        .is_ok_and(|argv| crate::has_an_operand(argv.iter().skip(1)))
                {
                    name += crate::HAD_AN_OPERAND;
                }
                ptrace::become_alias(ruling.pid, crate::ALIAS_PATH, &name, !ruling.hides_arguments);
            }
            Some(Ruling::Refuse(text)) => self.refuse(ruling.pid, &text),
            None => self.refuse(ruling.pid, "the shell checkpoint gave no ruling"),
        }
    }

    /// Withdraws an exec that awaits approval if its process has been told to end. A stopped process takes no signal,
    /// so Ctrl-C would otherwise not end the wait.
    pub(super) fn check_on(&mut self, pid: i32, serial: u64) -> Result<(), ChannelError> {
        match self.tracer.threads.get_mut(&pid).filter(|thread| thread.held_at == Some(serial)) {
            Some(_) if !exec::has_been_told_to_end(pid) => return Ok(()),
            Some(thread) => {
                thread.held_at = None;
                ptrace::exit_refused(pid);
            }
            None => {}
        }
        self.send(from_init::Body::Withdrawn(serial))
    }

    fn refuse(&mut self, pid: i32, text: &str) {
        self.tell(pid, text);
        ptrace::exit_refused(pid);
    }

    /// The thread is a zombie that its parent cannot see until it is reaped here.
    fn on_end(&mut self, id: i32, ended: Ended) -> Result<(), ChannelError> {
        self.tracer.unclaimed.remove(&id);
        let Some(thread) = self.tracer.threads.get_mut(&id) else {
            ptrace::reap(id);
            return Ok(());
        };
        let job = thread.job;
        let is_alias = thread.is_alias;
        let awaited = std::mem::take(&mut thread.awaited);
        let mut out_of_reach = Vec::new();
        let watched = std::mem::take(&mut thread.watched);
        if let Some(surroundings) = &self.setup.surroundings
            && !is_alias
        {
            for (path, text) in self.tracer.explainer.explain(id, &watched, ended, surroundings) {
                self.tell(id, &text);
                out_of_reach.push(path);
            }
        }
        if !awaited.is_empty() || !out_of_reach.is_empty() {
            let status = ended.status().into();
            self.record(ProcessEnded { pid: id, awaited, status, out_of_reach })?;
        }
        if let Some(reason) = self.limit_notices.explain_end(ended)
            && !is_alias
        {
            self.tell(id, &reason);
        }
        self.explain_failure(id, ended)?;
        ptrace::reap(id);
        if self.jobs.get_mut(&job).is_some_and(|job| job.end_if_led_by(id)) {
            self.report_end(job, ended)?;
        }
        self.forget(id)
    }

    fn record(&mut self, ended: ProcessEnded) -> Result<(), ChannelError> {
        let pid = ended.pid;
        self.send_until_recorded(from_init::Body::Ended(ended), pid)
    }

    pub(super) fn send_until_recorded(
        &mut self,
        body: from_init::Body,
        pid: i32,
    ) -> Result<(), ChannelError> {
        let answer = Some(to_init::Body::Recorded(pid));
        self.send(body.clone())?;
        loop {
            match self.receive()? {
                Some((message, _)) if message.body == answer => return Ok(()),
                Some(other) => self.postponed.push_back(other),
                None => self.send(body.clone())?,
            }
        }
    }

    fn forget(&mut self, id: i32) -> Result<(), ChannelError> {
        self.tracer.denial_links.clear(id);
        self.last_caller.forget();
        let Some(Thread { job: number, .. }) = self.tracer.threads.remove(&id) else {
            return Ok(());
        };
        let Some(job) = self.jobs.get_mut(&number) else { return Ok(()) };
        job.threads -= 1;
        if job.threads > 0 {
            return Ok(());
        }
        self.jobs.remove(&number);
        self.send(from_init::Body::JobGone(number))
    }
}
