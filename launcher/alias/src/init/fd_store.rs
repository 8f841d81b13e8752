//! Lets a sandbox outlive its shell checkpoint. Init stores the descriptors of each job's client, and hands them to the
//! next checkpoint.

use std::os::fd::{AsFd, OwnedFd};

use bulkhead_proto::v1::job_status::Status;
use bulkhead_proto::v1::{Custody, InitSetup, KeptJob, from_init, to_init};
use bulkhead_proto::{Channel, ChannelError};

use super::Init;

/// What init stores for a job until the checkpoint releases it.
pub(super) struct StoredJob {
    pub custody: Custody,
    pub descriptors: Vec<OwnedFd>,
    /// Both sides of the job's terminal, if it has one.
    pub terminal: Vec<OwnedFd>,
    pub ended: Option<Status>,
}

/// Init's channel to the supervisor, on standard output. It is separate from the checkpoint's channel.
pub(super) struct SupervisorChannel {
    channel: Channel,
    /// A new checkpoint channel that arrived before the set-up.
    early: Option<Channel>,
}

impl SupervisorChannel {
    /// Receives the set-up, and the `memory.events` descriptor that comes with a memory limit.
    pub fn receive_setup() -> Result<(Self, InitSetup, Option<OwnedFd>), ChannelError> {
        let mut supervisor =
            Self { channel: std::io::stdout().as_fd().try_clone_to_owned()?.into(), early: None };
        loop {
            let (setup, mut descriptors) = supervisor.channel.receive_with::<InitSetup>()?;
            match descriptors.pop() {
                Some(channel) if setup.memory_limit.is_none() => {
                    supervisor.early = Some(channel.into())
                }
                events => return Ok((supervisor, setup, events)),
            }
        }
    }

    /// The supervisor sends a new channel before it closes the old one. So if none is waiting, the checkpoint itself
    /// has closed the old one in order to end the sandbox.
    fn next_channel(&mut self) -> Result<Channel, ChannelError> {
        if let Some(channel) = self.early.take() {
            return Ok(channel);
        }
        if rustix::io::ioctl_fionread(&self.channel)? == 0 {
            return Err(ChannelError::Closed);
        }
        let (_, mut descriptors) = self.channel.receive_with::<InitSetup>()?;
        descriptors.pop().map(Channel::from).ok_or(ChannelError::Closed)
    }
}

impl Init {
    /// Switches to a new checkpoint, and repeats whatever the last one may have died without acting on.
    pub(super) fn switch_channel(&mut self) -> Result<(), ChannelError> {
        self.channel = self.supervisor.next_channel()?;
        // A job that has not come by now never will.
        self.closing |= self.setup.single_job;
        // The new checkpoint knows nothing of these. Their clients see their connections end.
        self.postponed
            .retain(|(message, _)| !matches!(message.body, Some(to_init::Body::Start(_))));
        for (&job, StoredJob { custody, descriptors, terminal, ended }) in &self.kept {
            let kept = KeptJob { job, custody: Some(custody.clone()) };
            self.send_with(from_init::Body::Kept(kept), descriptors)?;
            if !terminal.is_empty() {
                self.report(job, Status::Terminal(true), terminal)?;
            }
            if let Some(status) = ended {
                self.report(job, status.clone(), &[])?;
            }
            if !self.jobs.contains_key(&job) {
                self.send(from_init::Body::JobGone(job))?;
            }
        }
        #[cfg(target_os = "linux")]
        self.tracer.held().into_iter().try_for_each(|pid| self.on_exec(pid))?;
        Ok(())
    }
}
