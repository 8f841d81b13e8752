//! What lets a sandbox outlive its shell checkpoint: the clients of its jobs, and the turn to a new link.

use std::os::fd::{AsFd, OwnedFd};

use bulkhead_proto::v1::job_status::Status;
use bulkhead_proto::v1::{Custody, InitSetup, KeptJob, from_init, to_init};
use bulkhead_proto::{Channel, ChannelError};

use super::Init;

/// Until the checkpoint releases it.
pub(super) struct Kept {
    pub custody: Custody,
    pub descriptors: Vec<OwnedFd>,
    /// Both sides of the job's own, if it has one.
    pub terminal: Vec<OwnedFd>,
    pub ended: Option<Status>,
}

/// The launcher's side of init. It is apart from the checkpoint's link, on standard output.
pub(super) struct Launcher {
    link: Channel,
    /// A link that came before the set-up.
    early: Option<Channel>,
}

impl Launcher {
    /// Also gives the descriptor that comes with a memory limit.
    pub fn greet() -> Result<(Self, InitSetup, Option<OwnedFd>), ChannelError> {
        let mut launcher =
            Self { link: std::io::stdout().as_fd().try_clone_to_owned()?.into(), early: None };
        loop {
            let (setup, mut descriptors) = launcher.link.receive_with::<InitSetup>()?;
            match descriptors.pop() {
                Some(link) if setup.memory_limit.is_none() => launcher.early = Some(link.into()),
                events => return Ok((launcher, setup, events)),
            }
        }
    }

    /// The launcher sends a new link before it ends the old one. So if none is waiting, the checkpoint
    /// itself has ended the old one, and with it the sandbox.
    fn next_link(&mut self) -> Result<Channel, ChannelError> {
        if let Some(link) = self.early.take() {
            return Ok(link);
        }
        if rustix::io::ioctl_fionread(&self.link)? == 0 {
            return Err(ChannelError::Closed);
        }
        let (_, mut descriptors) = self.link.receive_with::<InitSetup>()?;
        descriptors.pop().map(Channel::from).ok_or(ChannelError::Closed)
    }
}

impl Init {
    /// Says again whatever the last checkpoint may have died without acting on.
    pub(super) fn turn_to_next_link(&mut self) -> Result<(), ChannelError> {
        self.link = self.launcher.next_link()?;
        // A job that has not come by now never will.
        self.closing |= self.setup.single_job;
        // The new checkpoint knows nothing of these. Their clients see their connections end.
        self.postponed
            .retain(|(message, _)| !matches!(message.body, Some(to_init::Body::Start(_))));
        for (&job, Kept { custody, descriptors, terminal, ended }) in &self.kept {
            let kept = KeptJob { job, custody: Some(custody.clone()) };
            self.send_with(from_init::Body::Kept(kept), descriptors)?;
            if !terminal.is_empty() {
                self.report(job, Status::Terminal(true), terminal)?;
            }
            ended.iter().try_for_each(|status| self.report(job, status.clone(), &[]))?;
            if !self.jobs.contains_key(&job) {
                self.send(from_init::Body::JobGone(job))?;
            }
        }
        #[cfg(target_os = "linux")]
        self.tracer.held().into_iter().try_for_each(|pid| self.on_exec(pid))?;
        Ok(())
    }
}
