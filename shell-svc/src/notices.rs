//! Carries another checkpoint's denials to the sandbox of the command that caused them.

use std::os::unix::net::UnixListener;
use std::sync::Arc;

use bulkhead_checkpoint::proto::{Notice, Noticed, notice::Subject, to_init};
use bulkhead_checkpoint::{Channel, ChannelError, DEADLINE, service};

use crate::{Checkpoint, lock};

/// Answers the sender once every sandbox that was asked has printed the notice, or has ended.
pub(crate) struct Receipt {
    sender: Channel,
    id: u64,
}

impl Drop for Receipt {
    fn drop(&mut self) {
        // The sender waits only briefly in any case.
        let _ = self.sender.send(&Noticed { id: self.id });
    }
}

pub(crate) fn accept(checkpoint: Arc<Checkpoint>, listener: &UnixListener) {
    const MAX_SENDERS: usize = 64;
    service::accept(listener, MAX_SENDERS, |_| (), move |sender| route(&checkpoint, sender));
}

fn route(checkpoint: &Checkpoint, sender: Channel) -> Result<(), ChannelError> {
    sender.set_receive_timeout(Some(DEADLINE))?;
    let notice: Notice = sender.receive()?;
    let receipt = Arc::new(Receipt { sender, id: notice.id });
    let sandboxes = match &notice.subject {
        Some(Subject::Process(process)) => {
            checkpoint.sandboxes.get(process.sandbox).into_iter().collect()
        }
        _ if checkpoint.setup.portable.is_some() => {
            checkpoint.sandboxes.with_newest_job().into_iter().collect()
        }
        // The sandboxes share a network, so each looks for the connection among its own processes.
        Some(Subject::ClientPort(_)) => checkpoint.sandboxes.all(),
        None => Vec::new(),
    };
    let id = checkpoint.sandboxes.next_number();
    for sandbox in sandboxes {
        lock(&sandbox.receipts).insert(id, Arc::clone(&receipt));
        sandbox.send(to_init::Body::Notice(Notice { id, ..notice.clone() }));
    }
    Ok(())
}
