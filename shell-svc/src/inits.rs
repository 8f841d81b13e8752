//! Gets sandboxes from the launcher, starts jobs in them, and handles what each one's init reports.

use std::collections::HashMap;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use bulkhead_checkpoint::proto::job_status::Status;
use bulkhead_checkpoint::proto::{
    BuildSandbox, Custody, FromInit, JobEvent, KeptJob, SandboxBuilt, StartJob, ToInit, from_init,
    to_init,
};
use bulkhead_checkpoint::{Channel, ChannelError, DEADLINE};

use crate::error::{SandboxEnded, SandboxError};
use crate::job::{Job, Place, Submitted};
use crate::sandboxes::{RunningJob, Sandbox};
use crate::waiter::Waiter;
use crate::{Checkpoint, lock};

impl Checkpoint {
    pub(crate) fn start_job(
        self: &Arc<Self>,
        place: &Place,
        job: Arc<Job>,
        mut start: StartJob,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<RunningJob, SandboxError> {
        let sandbox = self.sandbox_for(place, start.cwd.first().cloned().unwrap_or_default())?;
        let number = self.sandboxes.next_number();
        start.job = number;
        lock(&sandbox.jobs).as_mut().map_err(|ended| ended.clone())?.insert(number, job);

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
                Err(SandboxError::SendJob(error))
            }
        }
    }

    /// The shell's sandbox and Python's are built on first use. Any other job gets a new one.
    fn sandbox_for(
        self: &Arc<Self>,
        place: &Place,
        cwd: Vec<u8>,
    ) -> Result<Arc<Sandbox>, SandboxError> {
        let shared = || {
            self.sandboxes
                .all()
                .into_iter()
                .find(|sandbox| place.is_shared() && sandbox.place == *place)
        };
        if *place == Place::Python && self.setup.python_joins_shell {
            self.sandbox_for(&Place::Shell, cwd.clone())?;
        }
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
        let (built, channel) = ask_launcher(&launcher, &request)?;
        let channel =
            channel.ok_or_else(|| SandboxError::NotBuilt(built.refused.unwrap_or_default()))?;
        // One that was built ahead has an id of its own.
        self.register(place, built.id, channel)
    }

    /// Takes over the sandboxes of the checkpoint that this one replaces.
    pub(crate) fn adopt_sandboxes(self: &Arc<Self>) -> Result<(), SandboxError> {
        let launcher = lock(&self.sandboxes.launcher);
        while let (built, Some(channel)) =
            ask_launcher(&launcher, &BuildSandbox { adopt: true, ..BuildSandbox::default() })?
        {
            let place = Place::of(&built.caller).ok_or(SandboxError::UnknownCaller)?;
            self.register(&place, built.id, channel)?;
        }
        Ok(())
    }

    /// Adds a sandbox to the table, and starts the thread that reads its init's messages.
    fn register(
        self: &Arc<Self>,
        place: &Place,
        id: u64,
        channel: Channel,
    ) -> Result<Arc<Sandbox>, SandboxError> {
        channel.set_send_timeout(Some(2 * DEADLINE))?;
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
            return Err(error.into());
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
                        let ruling =
                            checkpoint.rule((id, &answer_to.place), &submitted, &exec, &waiting);
                        lock(&answer_to.undecided).remove(&exec.serial);
                        answer_to.send(to_init::Body::Ruling(ruling));
                    });
                }
                Some(from_init::Body::Withdrawn(serial)) => {
                    _ = lock(&sandbox.undecided).remove(&serial)
                }
                Some(from_init::Body::Ended(ended)) => self.workers.run(move || {
                    checkpoint.record(ended.awaited, ended.status);
                    checkpoint.log_out_of_reach(&answer_to.place, &ended.out_of_reach);
                    answer_to.send(to_init::Body::Recorded(ended.pid));
                }),
                Some(from_init::Body::KernelRefusal(refusal)) => self.workers.run(move || {
                    let pid = refusal.pid;
                    checkpoint.log_kernel_refusal(&answer_to.place, refusal);
                    answer_to.send(to_init::Body::Recorded(pid));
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
        let jobs = std::mem::replace(&mut *lock(&sandbox.jobs), Err(SandboxEnded(reason.clone())));
        for job in jobs.unwrap_or_default().into_values() {
            job.finish(self, Status::Failed(reason.clone()));
        }
    }

    /// Takes over a job that init has kept running while this checkpoint was restarted.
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

fn ask_launcher(
    launcher: &Channel,
    request: &BuildSandbox,
) -> Result<(SandboxBuilt, Option<Channel>), SandboxError> {
    let answer = launcher.send(request).and_then(|()| launcher.receive_with());
    let (built, mut descriptors) = answer.map_err(SandboxError::LauncherUnreachable)?;
    Ok((built, descriptors.pop().map(Channel::from)))
}
