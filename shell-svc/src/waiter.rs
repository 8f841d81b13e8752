//! The client that waits for a job, and its MCP broker if it has one. The sandbox's init stores their descriptors too,
//! so that they survive a restart of this checkpoint.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use bulkhead_checkpoint::Channel;
use bulkhead_checkpoint::proto::job_status::Status;
use bulkhead_checkpoint::proto::{McpConnection, Signal};

use crate::mcp::Broker;
use crate::sandboxes::RunningJob;
use crate::{Checkpoint, job};

pub(crate) struct Waiter {
    pub client: Arc<Channel>,
    pub broker: Option<Broker>,
}

impl Waiter {
    /// Rebuilds a waiter from the [`Self::descriptors`] that were stored before a restart.
    pub fn recover(mcp: Option<McpConnection>, kept: Vec<OwnedFd>) -> Option<Self> {
        let mut kept = kept.into_iter();
        let client = Arc::new(kept.next()?.into());
        Some(Self { client, broker: mcp.and_then(|connection| Broker::recover(connection, kept)) })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [self.client.as_fd()].into_iter().chain(self.broker.iter().flat_map(Broker::descriptors))
    }

    /// The channel that gets the job's status first.
    pub fn status_channel(&self) -> Arc<Channel> {
        Arc::clone(self.broker.as_ref().map_or(&self.client, |broker| &broker.channel))
    }

    /// Passes the client's signals on, and returns once it has gone.
    pub fn wait_for_client(self, checkpoint: &Checkpoint, job: Option<&RunningJob>) {
        let signal = |number| {
            if let Some(job) = job {
                job.signal(number);
            }
        };
        let follow = |broker: &Broker| {
            let status = broker.follow(&checkpoint.setup.mcp_socket, signal);
            signal(libc::SIGKILL);
            broker.channel.close();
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
            // The client is gone, so its job is killed. This does nothing once the job has ended.
            signal(libc::SIGKILL);
            if let Some(job) = job {
                job.release();
            }
        });
        self.client.close();
    }
}
