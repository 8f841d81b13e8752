//! Whoever waits for a job. Its sandbox's init keeps their descriptors too, for a checkpoint that replaces this one.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use bulkhead_checkpoint::Channel;
use bulkhead_checkpoint::proto::job_status::Status;
use bulkhead_checkpoint::proto::{McpConnection, Signal};

use crate::mcp::Broker;
use crate::sandboxes::Running;
use crate::{Checkpoint, job};

pub(crate) struct Party {
    pub client: Arc<Channel>,
    pub broker: Option<Broker>,
}

impl Party {
    /// From what [`Self::descriptors`] gave a checkpoint before this one.
    pub fn recover(mcp: Option<McpConnection>, kept: Vec<OwnedFd>) -> Option<Self> {
        let mut kept = kept.into_iter();
        let client = Arc::new(kept.next()?.into());
        Some(Self { client, broker: mcp.and_then(|connection| Broker::recover(connection, kept)) })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [self.client.as_fd()].into_iter().chain(self.broker.iter().flat_map(Broker::descriptors))
    }

    /// Who is told of the job's status first.
    pub fn audience(&self) -> Arc<Channel> {
        Arc::clone(self.broker.as_ref().map_or(&self.client, |broker| &broker.link))
    }

    /// Passes the client's signals on, and returns once it has gone.
    pub fn attend(self, checkpoint: &Checkpoint, job: Option<&Running>) {
        let signal = |number| job.iter().for_each(|job| job.signal(number));
        let follow = |broker: &Broker| {
            let status = broker.follow(&checkpoint.setup.mcp_socket, signal);
            signal(libc::SIGKILL);
            broker.link.close();
            job::send(&self.client, status, &[]);
        };
        std::thread::scope(|scope| {
            if let Some(broker) = &self.broker
                && let Err(error) =
                    std::thread::Builder::new().spawn_scoped(scope, || follow(broker))
            {
                job::send(&self.client, Status::Failed(error.to_string()), &[]);
            }
            while let Ok(Signal { number }) = self.client.receive() {
                signal(number);
            }
            // The client was killed in the job's place. This does nothing once the job has ended.
            signal(libc::SIGKILL);
            job.iter().for_each(|job| job.release());
        });
        self.client.close();
    }
}
