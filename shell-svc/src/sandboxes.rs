//! The running sandboxes, each reached through one channel to its init.

use std::collections::{HashMap, HashSet};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use bulkhead_checkpoint::proto::job_status::Status;
use bulkhead_checkpoint::proto::{
    BuildSandbox, Custody, FromInit, JobEvent, KeptJob, SandboxBuilt, SignalJob, StartJob, ToInit,
    from_init, to_init,
};
use bulkhead_checkpoint::{Channel, ChannelError, DEADLINE};

use crate::job::{Job, Place, Submitted};
use crate::notices::Receipt;
use crate::waiter::Waiter;
use crate::{Checkpoint, lock};

pub(crate) struct Sandboxes {
    /// Locked from a request to its answer.
    launcher: Mutex<Arc<Channel>>,
    running: Mutex<HashMap<u64, Arc<Sandbox>>>,
    /// Numbers sandboxes and jobs.
    next_number: AtomicU64,
}

pub(crate) struct Sandbox {
    pub place: Place,
    channel: Channel,
    /// The jobs by number or, once the sandbox has ended, the reason why.
    jobs: Mutex<Result<HashMap<u64, Arc<Job>>, String>>,
    /// Notices that init has yet to print.
    pub receipts: Mutex<HashMap<u64, Arc<Receipt>>>,
    /// The serials of the execs that await a ruling.
    pub undecided: Mutex<HashSet<u64>>,
}

/// A job that init was asked to start.
pub(crate) struct RunningJob {
    sandbox: Arc<Sandbox>,
    job: u64,
}

impl Sandboxes {
    /// Sandboxes and jobs outlive this process, so each restart uses its own range of numbers.
    pub fn new(launcher: Arc<Channel>, restarts: u32) -> Self {
        Self {
            launcher: Mutex::new(launcher),
            running: Mutex::default(),
            next_number: AtomicU64::new(u64::from(restarts) << 40 | 1),
        }
    }

    pub fn get(&self, id: u64) -> Option<Arc<Sandbox>> {
        lock(&self.running).get(&id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        lock(&self.running).values().cloned().collect()
    }

    /// The portable engine traces nothing, so the newest job is the best guess at who made a request. MCP servers are
    /// left out, since their errors go to a log.
    pub fn with_newest_job(&self) -> Option<Arc<Sandbox>> {
        let newest =
            |sandbox: &Arc<Sandbox>| lock(&sandbox.jobs).as_ref().ok()?.keys().max().copied();
        self.all()
            .into_iter()
            .filter(|sandbox| !matches!(sandbox.place, Place::Mcp(_)))
            .max_by_key(newest)
    }

    pub fn next_number(&self) -> u64 {
        self.next_number.fetch_add(1, Ordering::Relaxed)
    }
}

impl Sandbox {
    pub fn send(&self, body: to_init::Body) {
        if self.channel.send(&ToInit { body: Some(body) }).is_err() {
            // Init then exits, and the kernel ends every process that was waiting on it.
            self.channel.close();
        }
    }

    fn job(&self, number: u64) -> Option<Arc<Job>> {
        lock(&self.jobs).as_ref().ok()?.get(&number).cloned()
    }
}

impl RunningJob {
    pub fn release(&self) {
        self.sandbox.send(to_init::Body::Release(self.job));
    }

    pub fn signal(&self, number: i32) {
        if self.sandbox.job(self.job).is_some() {
            self.sandbox.send(to_init::Body::Signal(SignalJob { job: self.job, number }));
        }
    }
}

impl Checkpoint {
    pub(crate) fn start_job(
        self: &Arc<Self>,
        place: &Place,
        job: Arc<Job>,
        mut start: StartJob,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<RunningJob, String> {
        let sandbox = self.sandbox_for(place, start.cwd.first().cloned().unwrap_or_default())?;
        let number = self.sandboxes.next_number();
        start.job = number;
        lock(&sandbox.jobs).as_mut().map_err(|reason| reason.clone())?.insert(number, job);

        match sandbox
            .channel
            .send_with(&ToInit { body: Some(to_init::Body::Start(start)) }, descriptors)
        {
            // Its reader is about to fail the job with the sandbox's own reason.
            Ok(()) | Err(ChannelError::Closed) => Ok(RunningJob { sandbox, job: number }),
            Err(error) => {
                // Only a message that was refused before its first byte leaves the channel usable.
                if !place.is_shared()
                    || !matches!(
                        error,
                        ChannelError::TooLarge(_) | ChannelError::TooManyDescriptors
                    )
                {
                    sandbox.channel.close();
                }
                if let Ok(jobs) = lock(&sandbox.jobs).as_mut() {
                    jobs.remove(&number);
                }
                Err(format!("cannot start the command: {error}"))
            }
        }
    }

    /// The shell's sandbox and Python's are built on first use. Any other job gets a new one.
    fn sandbox_for(self: &Arc<Self>, place: &Place, cwd: Vec<u8>) -> Result<Arc<Sandbox>, String> {
        let shared = || {
            self.sandboxes
                .all()
                .into_iter()
                .find(|sandbox| place.is_shared() && sandbox.place == *place)
        };
        let launcher = lock(&self.sandboxes.launcher);
        if let Some(sandbox) = shared() {
            return Ok(sandbox);
        }
        let request = BuildSandbox {
            caller: place.caller(),
            id: self.sandboxes.next_number(),
            cwd,
            adopt: false,
        };
        let (built, channel) = ask(&launcher, &request)?;
        self.register(place, request.id, channel.ok_or_else(|| built.refused.unwrap_or_default())?)
    }

    /// Takes over the sandboxes of the checkpoint that this one replaces.
    pub(crate) fn adopt_sandboxes(self: &Arc<Self>) -> Result<(), String> {
        let launcher = lock(&self.sandboxes.launcher);
        while let (built, Some(channel)) =
            ask(&launcher, &BuildSandbox { adopt: true, ..BuildSandbox::default() })?
        {
            self.register(
                &Place::of(&built.caller).ok_or("a sandbox has an unknown caller")?,
                built.id,
                channel,
            )?;
        }
        Ok(())
    }

    fn register(
        self: &Arc<Self>,
        place: &Place,
        id: u64,
        channel: Channel,
    ) -> Result<Arc<Sandbox>, String> {
        channel.set_send_timeout(Some(2 * DEADLINE)).map_err(|error| error.to_string())?;
        let jobs = Mutex::new(Ok(HashMap::new()));
        let sandbox = Arc::new(Sandbox {
            place: place.clone(),
            channel,
            jobs,
            receipts: Mutex::default(),
            undecided: Mutex::default(),
        });
        lock(&self.sandboxes.running).insert(id, Arc::clone(&sandbox));
        let checkpoint = Arc::clone(self);
        let watched = Arc::clone(&sandbox);
        if let Err(error) = crate::spawn("sandbox", move || checkpoint.watch(id, &watched)) {
            lock(&self.sandboxes.running).remove(&id);
            return Err(error.to_string());
        }
        Ok(sandbox)
    }

    /// Reads init's messages until the sandbox ends. Never writes to init, which may be writing.
    fn watch(self: &Arc<Self>, id: u64, sandbox: &Arc<Sandbox>) {
        let mut reason = format!("the sandbox of {} ended", sandbox.place.caller());
        while let Ok((message, descriptors)) = sandbox.channel.receive_with::<FromInit>() {
            let checkpoint = Arc::clone(self);
            let answer_to = Arc::clone(sandbox);
            match message.body {
                Some(from_init::Body::Exec(exec)) => {
                    let submitted =
                        sandbox.job(exec.job).map(|job| job.submitted.clone()).unwrap_or_default();
                    lock(&sandbox.undecided).insert(exec.serial);
                    self.workers.run(move || {
                        let waiting = |notice: Option<&str>| answer_to.still_wants(&exec, notice);
                        let ruling = checkpoint.rule(&answer_to.place, &submitted, &exec, &waiting);
                        lock(&answer_to.undecided).remove(&exec.serial);
                        answer_to.send(to_init::Body::Ruling(ruling));
                    });
                }
                Some(from_init::Body::Withdrawn(serial)) => {
                    _ = lock(&sandbox.undecided).remove(&serial)
                }
                Some(from_init::Body::Ended(ended)) => self.workers.run(move || {
                    checkpoint.record(ended.awaited, ended.status);
                    answer_to.send(to_init::Body::Recorded(ended.pid));
                }),
                Some(from_init::Body::Job(event)) => {
                    self.forward_status(sandbox, event, &descriptors)
                }
                Some(from_init::Body::JobGone(job)) => {
                    if let Ok(jobs) = lock(&sandbox.jobs).as_mut() {
                        jobs.remove(&job);
                    }
                }
                Some(from_init::Body::Noticed(noticed)) => {
                    drop(lock(&sandbox.receipts).remove(&noticed.id))
                }
                Some(from_init::Body::Kept(kept)) => self.resume(sandbox, kept, descriptors),
                Some(from_init::Body::Failed(failure)) => reason = failure,
                None => {}
            }
        }
        sandbox.channel.close();
        lock(&self.sandboxes.running).remove(&id);
        lock(&sandbox.receipts).clear();
        lock(&sandbox.undecided).clear();
        let jobs = std::mem::replace(&mut *lock(&sandbox.jobs), Err(reason.clone()));
        for job in jobs.unwrap_or_default().into_values() {
            job.finish(self, Status::Failed(reason.clone()));
        }
    }

    fn resume(self: &Arc<Self>, sandbox: &Arc<Sandbox>, kept: KeptJob, descriptors: Vec<OwnedFd>) {
        let Custody { traceparent, awaited, mcp } = kept.custody.unwrap_or_default();
        let Some(waiter) = Waiter::recover(mcp, descriptors) else { return };
        let job = Job::new(
            waiter.status_channel(),
            Submitted { traceparent, ..Submitted::default() },
            awaited,
        );
        if let Ok(jobs) = lock(&sandbox.jobs).as_mut() {
            jobs.insert(kept.job, job.into());
        }
        let checkpoint = Arc::clone(self);
        let running = RunningJob { sandbox: Arc::clone(sandbox), job: kept.job };
        if let Err(error) =
            crate::spawn("client", move || waiter.wait_for_client(&checkpoint, Some(&running)))
        {
            tracing::error!(%error, "a client's signals will not reach its job");
        }
    }

    fn forward_status(self: &Arc<Self>, sandbox: &Sandbox, event: JobEvent, terminal: &[OwnedFd]) {
        match (sandbox.job(event.job), event.status.and_then(|status| status.status)) {
            (Some(job), Some(status @ (Status::Stopped(_) | Status::Terminal(_)))) => {
                job.inform(status, terminal)
            }
            (Some(job), Some(status)) => {
                job.finish(self, status);
                if matches!(sandbox.place, Place::Mcp(_)) {
                    // Init then exits, which ends whatever the server has left behind.
                    sandbox.channel.close();
                }
            }
            _ => {}
        }
    }
}

fn ask(
    launcher: &Channel,
    request: &BuildSandbox,
) -> Result<(SandboxBuilt, Option<Channel>), String> {
    let answer = launcher.send(request).and_then(|()| launcher.receive_with());
    let (built, mut descriptors) =
        answer.map_err(|error| format!("the launcher did not answer: {error}"))?;
    Ok((built, descriptors.pop().map(Channel::from)))
}
